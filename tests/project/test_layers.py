"""Imports point one way: down the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "fastrl_buffers"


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


def test_a_part_imports_only_from_the_rows_above_its_own():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    rank = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    wrong = [
        (str(file.relative_to(PACKAGE)), other)
        for file in PACKAGE.rglob("*.py")
        for own in [Path(file.relative_to(PACKAGE).parts[0]).stem]
        for other in imported(file)
        if other not in (own, "__version__") and rank[other] >= rank[own]
    ]
    assert wrong == []
