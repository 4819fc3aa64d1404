"""Imports point one way and form no circle, and each class has a name of its own."""

import ast
import collections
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
    "_core",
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
# Each compiled module of the core may import from those before it.
CORE = [
    "trace", "solver", "scaling", "graph", "replay", "nodes", "ledger", "calls", "accounts", "policy", "following",
    "operands", "signs", "results", "describe", "opaque", "record",
]  # fmt: skip


def imports():
    """For each module of the package, Cython's too, those that it imports at any point."""
    sources = {path.relative_to(ROOT / "accel").with_suffix("").parts: path for path in ROOT.glob("accel/**/*.py")}
    for suffix in ("pxd", "pyx"):  # some have only the first
        sources |= {(path.parent.name, path.stem): path for path in ROOT.glob(f"accel/*/*.{suffix}")}

    def module_of(parts):
        return parts if parts in sources else (*parts, "__init__") if (*parts, "__init__") in sources else None

    found = {}
    for module, path in sources.items():
        text = path.read_text()
        if path.suffix != ".py":
            text = "".join(each.read_text() for each in path.parent.glob(f"{path.stem}.p[xy][dx]"))
            statements = re.findall(r"^ *(from (?:accel|\.)\S*) c?import (\([^)]*\)|.*)", text, re.MULTILINE)
            text = "\n".join(f"{source} import {names}" for source, names in statements)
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


def test_the_modules_of_the_core_import_one_way():
    assert sorted(CORE) == sorted(path.stem for path in ROOT.glob("accel/_core/*.pyx"))
    assert sorted(CORE) == sorted(path.stem for path in ROOT.glob("accel/_core/*.pxd"))
    graph = imports()
    uses = {
        name: {other for folder, other, *_ in graph["_core", name] - {("_torch",)} if folder == "_core"}
        for name in CORE
    }
    assert {"describe", "policy"} <= uses["record"]
    for position, name in enumerate(CORE):
        assert not uses[name] & set(CORE[position:]), name
    assert not graph["_core", "trace"] and len(graph["_core", "solver"]) == 1  # they know nothing of tensors
    for name in set(CORE) - {"solver", "scaling", "accounts", "policy", "following"}:  # nor these of budgets
        assert not uses[name] & {"trace", "solver", "accounts", "following"}, name


def test_no_compiled_module_includes_another_file():
    sources = [*ROOT.glob("accel/*/*.pyx"), *ROOT.glob("accel/*/*.pxd")]
    assert len(sources) > 30
    assert [path.name for path in sources if re.search(r"^\s*include ", path.read_text(), re.MULTILINE)] == []


def test_only_the_graph_changes_the_state_of_a_value():
    assignment = re.compile(r"^[^=#\n]*\.(state|readers|tensor_version|unserved)\b[^=#\n]* [-+]?= ", re.MULTILINE)
    writers = {path.stem for path in ROOT.glob("accel/_core/*.pyx") if assignment.search(path.read_text())}
    assert writers - {"trace"} == {"graph"}  # a trace has records of its own


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path in (*ROOT.glob("accel/**/*.py"), *ROOT.glob("accel/*/*.pyx")):
        for name in re.findall(r"^(?:cdef )?class _?(\w+)", path.read_text(), re.MULTILINE):
            homes[name].append(path.name)
    assert len(homes) > 200
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
