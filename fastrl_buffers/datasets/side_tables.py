"""Renumbers the rows of a parquet or JSON Lines table that lies beside a dataset, and refers to its episodes."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..core.files import BadFile, import_optional, read_json_lines, reading

_EPISODE_COLUMNS = ("episode_index", "episode_id", "episode")


class Renumbering(NamedTuple):
    """Where a source's episodes and tasks are in its copy."""

    numbers: Mapping[int, list[int]]  # The new numbers of each episode. One may be copied more than once.
    row_shifts: Mapping[int, int]  # By new number, what is added to the `index` that counts all rows of a dataset.
    tasks: Mapping[int, int]  # The new number of each task.

    @classmethod
    def of(cls, episodes: list[int], first: int, row_shifts: Sequence[int], tasks: Mapping[int, int]) -> Self:
        """That of `episodes` which get the numbers from `first` on."""
        numbers: dict[int, list[int]] = {}
        for new, old in enumerate(episodes, first):
            numbers.setdefault(old, []).append(new)
        return cls(numbers, dict(enumerate(row_shifts, first)), tasks)


class SideTable(NamedTuple):
    file: Path
    columns: list[str]
    is_numbered: bool  # Whether a column holds, or may hold, the numbers of the dataset's episodes, rows or tasks.
    episode_column: str | None  # The one that has each row's episode, if no other column's numbers are in doubt.

    @classmethod
    def open(cls, file: Path, episodes: Collection[int]) -> Self | None:
        """Returns None for any other kind of file. `episodes` has the numbers of all the dataset's."""
        with suppress(BadFile), reading(file):
            if file.suffix in (".parquet", ".jsonl"):
                columns = _column_names(file)
                values = {name: _column(file, name) for name in columns if "episode" in name.lower()}
                known = {name for name, own in values.items() if all(type(n) is int and n in episodes for n in own)}
                doubtful = {name for name, own in values.items() if any(_may_be_one_of(n, episodes) for n in own)}
                column = next((name for name in _EPISODE_COLUMNS if name in known), None)
                doubtful = {name for name in doubtful - {column} if not name.endswith(("length", "return", "reward"))}
                is_numbered = bool(column or doubtful or {"index", "task_index"} & set(columns))
                return cls(file, columns, is_numbered, None if doubtful else column)
        return None

    def write(self, earlier: Path | None, target: Path, renumbering: Renumbering) -> None:
        """Writes the rows of the copied episodes, behind those of the table `earlier`."""
        assert self.episode_column
        with reading(self.file, passing=(OSError,)):
            old_numbers = enumerate(_column(self.file, self.episode_column))
            kept = sorted((new, row) for row, old in old_numbers for new in renumbering.numbers.get(old, ()))
            changed: dict[str, list[Any]] = {self.episode_column: [new for new, _ in kept]}
            if {"index", "frame_index"} <= set(self.columns) and renumbering.row_shifts:
                indices = _column(self.file, "index")
                changed["index"] = [indices[row] + renumbering.row_shifts[new] for new, row in kept]
            if "task_index" in self.columns:
                tasks = _column(self.file, "task_index")
                changed["task_index"] = [renumbering.tasks.get(tasks[row], tasks[row]) for _, row in kept]
            write = _write_json_lines if self.file.suffix == ".jsonl" else _write_parquet
            write(self.file, [row for _, row in kept], changed, earlier, target)


def _may_be_one_of(value: Any, episodes: Collection[int]) -> bool:
    if isinstance(value, list):
        return any(_may_be_one_of(entry, episodes) for entry in value)
    with suppress(TypeError, ValueError, OverflowError):
        return not isinstance(value, bool) and float(value).is_integer() and int(float(value)) in episodes
    return False


def _parquet() -> Any:
    return import_optional("pyarrow.parquet", "lerobot")


def _column_names(file: Path) -> list[str]:
    if file.suffix == ".parquet":
        return list(_parquet().read_schema(file).names)
    return list(dict.fromkeys(name for row in read_json_lines(file) for name in dict.keys(row)))


def _column(file: Path, name: str) -> list[Any]:
    if file.suffix == ".parquet":
        return list(_parquet().ParquetFile(file).read([name])[name].to_pylist())
    return [row.get(name) for row in read_json_lines(file)]


def _write_json_lines(file: Path, rows: list[int], changed: dict[str, Any], earlier: Path | None, target: Path) -> None:
    own, lines = list(read_json_lines(file)), list(read_json_lines(earlier)) if earlier else []
    lines += [own[row] | {name: values[i] for name, values in changed.items()} for i, row in enumerate(rows)]
    target.write_text("".join(f"{json.dumps(line)}\n" for line in lines), "utf-8")


def _write_parquet(file: Path, rows: list[int], changed: dict[str, Any], earlier: Path | None, target: Path) -> None:
    pa = import_optional("pyarrow", "lerobot")
    table = _parquet().ParquetFile(file).read().take(pa.array(rows, pa.int64()))
    for name, values in changed.items():
        field = table.schema.field(name)
        table = table.set_column(table.column_names.index(name), field, pa.array(values, field.type))
    tables = [_parquet().ParquetFile(earlier).read(), table] if earlier else [table]
    _parquet().write_table(pa.concat_tables(tables, promote_options="permissive"), target)
