"""Imports point one way, and form no circle."""

import ast
import graphlib
import re

from ..support import ROOT

# Each may import from the rows below it, and from itself.
LAYERS = [
    "__init__ __main__",
    "_cli",
    "_report",
    "nn optim comm distributed _models",
    "_entry",
    "_convert",
    "_ops",
    "_comm",
    "_runtime",
    "_cpu cuda",
    "_cache",
    "_kernels",
    "_rules",
    "_lanes",
    "_host _torch",
]
HEIGHTS = {name: -row for row, names in enumerate(LAYERS) for name in names.split()}


def imports():
    """For each module of the package, Cython's too, those that it imports at any point."""
    sources = {path.relative_to(ROOT / "accel").with_suffix("").parts: path for path in ROOT.glob("accel/**/*.py")}
    sources |= {("_host", path.stem): path for path in ROOT.glob("pyx/*.pyx")}

    def module_of(parts):
        return parts if parts in sources else (*parts, "__init__") if (*parts, "__init__") in sources else None

    found = {}
    for module, path in sources.items():
        text = path.read_text()
        if path.suffix == ".pyx":
            text = "\n".join(re.findall(r"^from accel\S* import .*", text, re.MULTILINE))
        found[module] = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("accel")):
                named = tuple(node.module.split(".")) if node.module else ()
                base = (*module[: -node.level], *named) if node.level else named[1:]
                found[module] |= {module_of((*base, alias.name)) or module_of(base) for alias in node.names}
    return found


def test_imports_point_down():
    pairs = {(module[0], other[0]) for module, others in imports().items() for other in others}
    assert ("_convert", "_ops") in pairs and ("_host", "_torch") in pairs
    level = {(upper, lower) for upper, lower in pairs if upper != lower and HEIGHTS[upper] <= HEIGHTS[lower]}
    # The demo is a user of the package; and of the two at the bottom, each module knows only one of the other's.
    assert level <= {("_cli", "__init__"), ("_host", "_torch"), ("_torch", "_host")}


def test_there_is_no_circle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100
