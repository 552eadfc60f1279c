"""The code in the README, the docs and the notebooks runs. A page's blocks share one namespace."""

import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import fastrl_buffers as fb

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
CODE = {
    name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for name, page in PAGES.items()
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.xdist_group("ray")] * (name == "cluster.md"))
        for name in CODE
        if CODE[name]
    ],
)
def test_a_pages_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": "page"})


def test_links_lead_somewhere_and_every_export_is_described():
    texts = {page: page.read_text("utf-8") for page in PAGES.values() if page.name != "api.md"}
    for page, text in texts.items():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (page.parent / target).exists(), (page, target)
    assert [name for name in fb.__all__ if not any(f"`{name}" in text for text in texts.values())] == []


def test_the_api_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/reference.py"))["page"]() == PAGES["api.md"].read_text("utf-8"), "make api"


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = NotebookClient(nbformat.read(path, 4), timeout=300).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert any("image/png" in data or "<svg" in data.get("text/html", "") for data in shown)
