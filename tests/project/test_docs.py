"""The code in the README, the docs and the notebooks runs. A page's blocks share one namespace."""

import re
import runpy
import sys
from collections import Counter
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
MARKS = {"cluster.md": [pytest.mark.xdist_group("ray"), pytest.mark.long], "ragged_recipes.md": [pytest.mark.long]}
REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=MARKS.get(name, [])) for name in CODE if CODE[name]],
)
def test_a_pages_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": "page"})


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors_of(page):
    """As GitHub makes them: in lower case, without punctuation, and with a number after one that repeats."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", without_code_blocks(page), re.M):
        anchor = re.sub(r"[^\w -]", "", re.sub(r"\]\(.*?\)", "", heading).strip().lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and not (target.suffix == ".md" and anchor in anchors_of(target))):
            yield link


def test_every_link_and_anchor_resolves():
    pages = [*PAGES.values(), ROOT / "CHANGELOG.md"]
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `fill`, and more\n## Twice\n## Twice\n```python\n# Comment\n```\n")
    sound = ["#own-title", "other.md", "other.md#fill-and-more", "other.md#twice-1", "https://example.invalid/#x"]
    broken = ["#twice", "gone.md", "other.md#twice-2", "other.md#comment", "other.md#Twice"]
    (page := tmp_path / "page.md").write_text("# Own title\n" + " ".join(f"[`x`]({each})" for each in sound + broken))
    assert list(broken_links(page)) == broken


def test_the_readme_lists_every_page():
    index = PAGES["README.md"].read_text("utf-8").partition("\n## Guides\n")[2]
    assert [name for name in PAGES if name != "README.md" and f"(docs/{name})" not in index] == []


def test_every_public_name_is_in_a_guide_and_has_one_topic():
    guides = "".join(page.read_text("utf-8") for name, page in PAGES.items() if name != "api.md")
    assert [name for name in fb.__all__ if not re.search(rf"`(fb\.)?{name}\b", guides)] == []
    assert sorted(" ".join(REFERENCE["TOPICS"].values()).split()) == sorted(fb.__all__), "see docs/reference.py"


def test_the_api_reference_is_current():
    assert REFERENCE["page"]() == PAGES["api.md"].read_text("utf-8"), "make api"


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
