"""The examples in the manual, the docstrings and the notebook run, and the public surface is the documented one."""

import copy
import doctest
import re
from unittest import mock

import pytest
import torch

import accel
from accel._ops.losses import tiled

from ..support import ROOT

MANUAL = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
# The page for contributors points to the examples in these modules' docstrings.
GUIDES = ROOT / "accel/_kernels/__init__.py", ROOT / "accel/optim/_base.py"
PAGES = [*(page for page in MANUAL if "```python" in page.read_text()), *GUIDES]
TRAINING = ROOT / "docs/training.md"
PUBLIC = accel, accel.nn, accel.nn.functional, accel.optim, accel.comm, accel.distributed


def own_names(module):
    names = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {
        name: value for name, value in names.items() if (getattr(value, "__module__", None) or "").startswith("accel")
    }


def blocks_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [compile(block, str(page), "exec") for block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if page != TRAINING], ids=lambda page: page.name)
def test_examples_in_the_manual(page):
    names = {"__name__": "manual"}
    for block in blocks_of(page):
        exec(block, names)
    assert len(names) > 2


@pytest.mark.filterwarnings("ignore", "error:step_in_backward")
def test_each_training_loop_trains_with_the_logits_in_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (preamble, *loops), names, models = blocks_of(TRAINING), {"__name__": "manual"}, []
    exec(preamble, names)
    first = names["load_model"]()
    names["load_model"] = lambda: (models.append(copy.deepcopy(first)), models[-1])[1]
    batch = next(iter(names["loader"]))
    for loop in loops:
        with mock.patch.object(tiled, "linear_backward", wraps=tiled.linear_backward) as in_pieces:
            exec(loop, names)
        assert in_pieces.call_count == 4
        assert models[-1].cpu()(**batch).loss < first(**batch).loss - 0.05
    assert len(models) == 4


def test_links_lead_somewhere():
    links = [
        (page, *link) for page in MANUAL for link in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 30
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (page, anchor)


def test_the_files_that_the_manual_names_exist():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("how-it-works.md", "contributing.md"))
    paths = re.findall(r"`(\w+/[\w/]+\.pyx?)`", text)
    assert len(paths) > 10
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "accel" / path).exists())] == []


def test_examples_in_docstrings():
    runner = doctest.DocTestRunner()
    for module in PUBLIC:
        for name, value in own_names(module).items():
            names = {"torch": torch, "accel": accel}
            runner.run(doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0))
    assert runner.tries > 15 and not runner.failures


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_every_public_name_is_in_the_manual(module):
    manual = (ROOT / "docs/api.md").read_text()
    assert [name for name in own_names(module) if not re.search(rf"`[\w.]*\b{name}[`(]", manual)] == []


@pytest.mark.slow
def test_the_notebook(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/tour.ipynb", as_version=4), timeout=240)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert kinds.count("image/png") == 2 and "text/html" in kinds
    assert any(output.get("data", {}).get("text/plain", "").startswith("OK") for output in outputs)
    assert float(re.search(r"([\d.]+)%", outputs[-1]["text"])[1]) > 90
