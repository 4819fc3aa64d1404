"""The examples in the manual, the docstrings and the notebook run, and the public surface is the documented one."""

import doctest
import re

import pytest
import torch

import accel

from ..support import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PUBLIC = accel, accel.nn, accel.nn.functional, accel.optim, accel.comm, accel.distributed


def own_names(module):
    names = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {
        name: value for name, value in names.items() if (getattr(value, "__module__", None) or "").startswith("accel")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_in_the_manual(page):
    names = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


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


def test_the_notebook(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/tour.ipynb", as_version=4), timeout=240)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert kinds.count("image/png") == 2 and "text/html" in kinds
    assert float(re.search(r"([\d.]+)%", outputs[-1]["text"])[1]) > 90
