"""The package is built as docs/architecture.md says."""

import ast
import graphlib
import pkgutil
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "fastrl_buffers"


def section(title):
    return (ROOT / "docs/architecture.md").read_text("utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_the_files_of_the_tour_are_under_6000_lines():
    files = re.findall(r"`([\w/]+\.py)`", section("A tour"))
    assert len(files) >= 10
    assert sum(len((PACKAGE / file).read_text("utf-8").splitlines()) for file in files) < 6000


def test_the_files_and_functions_that_the_architecture_page_names_exist():
    files = re.findall(r"`([\w/]+(?:\.py|/))`", section("Where new code goes"))
    assert [file for file in files if not ((PACKAGE / file).exists() or (ROOT / file).exists())] == []
    names = re.findall(r"`(\w+(?:\.\w+)+)`", section("Private APIs of dependencies"))
    assert len([pkgutil.resolve_name(f"{PACKAGE.name}.{name}") for name in names]) >= 10


def imported(file):
    """The parts of the package that a file imports from, also inside functions."""
    place = file.relative_to(PACKAGE).parts
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = (*place[: -node.level], *filter(None, (node.module or "").split(".")))
            yield from ((*module, alias.name)[0] for alias in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from ("__init__" for name in names if name.startswith(PACKAGE.name))


def test_a_layer_imports_only_from_the_rows_above_its_own():
    rows = re.findall(r"^\| (`.*?) \|", section("The layers"), re.M)
    rank = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    wrong = [
        (str(file.relative_to(PACKAGE)), other)
        for file in PACKAGE.rglob("*.py")
        for own in [Path(file.relative_to(PACKAGE).parts[0]).stem]
        for other in imported(file)
        if other not in (own, "__version__") and rank[other] >= rank[own]
    ]
    assert wrong == []


def imported_modules(file):
    """The modules of the package that a file imports from, as paths."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            candidates = [base, *(base / alias.name for alias in node.names)]
            yield from (path.with_suffix(".py") for path in candidates if path.with_suffix(".py").is_file())


def test_no_modules_import_each_other_in_a_cycle():
    graph = {file: set(imported_modules(file)) for file in PACKAGE.rglob("*.py")}
    # Pipe builds its own subclasses for lists and functions.
    graph[PACKAGE / "core/pipe.py"] -= {PACKAGE / "core/iterable_source.py", PACKAGE / "core/functions.py"}
    graph[PACKAGE / "core/rows.py"].remove(PACKAGE / "core/layout.py")  # Rows have a Layout, which makes Rows.
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises at a cycle.
    assert order.index(PACKAGE / "replay/units.py") < order.index(PACKAGE / "replay/ring.py")


def test_only_storage_knows_the_kinds_of_table():
    kinds = {
        file
        for file in (PACKAGE / "storage").glob("*.py")
        if re.search(r"^class \w+\(\w*Table\)", file.read_text("utf-8"), re.M) and file.name != "table.py"
    }
    users = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py") if kinds & {*imported_modules(file)}}
    assert users == {"storage"}


def test_each_private_member_that_ruff_lets_the_package_share_is_used():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    allowed = config["tool"]["ruff"]["lint"]["flake8-self"]["extend-ignore-names"]
    source = "".join(file.read_text("utf-8") for file in [*PACKAGE.rglob("*.py"), *ROOT.glob("benchmarks/*.py")])
    assert [name for name in allowed if not re.search(rf"(?<!\bself)\.{name}\b", source)] == []


def test_no_code_reads_the_call_stack():
    readers = re.compile(r"_getframe|currentframe|_current_frames|f_locals|gi_frame|inspect\.stack")
    assert [file.name for file in PACKAGE.rglob("*.py") if readers.search(file.read_text("utf-8"))] == []
