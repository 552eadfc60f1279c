"""The code in the README, the docs and the notebooks runs. A page's blocks share one namespace."""

import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import fastrl_buffers as fb

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
CODE = {
    name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for name, page in PAGES.items()
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.xdist_group("ray"), pytest.mark.long] if name == "cluster.md" else [])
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


def run_cells(path, order, folder):
    """Runs a notebook's code cells in one kernel, as `order` arranges them. A cell that raises fails the test."""
    notebook = nbformat.read(path, 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in order(sources)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
        patch.delenv("MPLBACKEND", raising=False)  # Importing envpool sets it, which would hide the plots.
        return NotebookClient(notebook, timeout=300).execute(cwd=folder).cells


def has_picture(cell):
    shown = [output.get("data", {}) for output in cell.outputs]
    return any("image/png" in data or "<img" in data.get("text/html", "") for data in shown)


def test_the_quickstart_runs_and_shows_a_picture(tmp_path):
    assert any(map(has_picture, run_cells(ROOT / "nbs/1_quickstart.ipynb", list, tmp_path)))


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/*.ipynb")), ids=lambda path: path.name)
def test_every_cell_runs_again_at_once_and_after_the_later_cells(path, tmp_path):
    def twice_and_then_backwards(sources):
        return [source for source in sources for _ in range(2)] + sources[-2::-1]

    first_runs = {}
    for cell in run_cells(path, twice_and_then_backwards, tmp_path):
        assert has_picture(cell) == has_picture(first_runs.setdefault(cell.source, cell)), cell.source
        assert not [output for output in cell.outputs if "Warning" in output.get("text", "")], cell.source
    assert any(map(has_picture, first_runs.values()))
