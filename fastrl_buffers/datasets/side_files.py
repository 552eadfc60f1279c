"""The files in a dataset's folder that its format does not name, such as a README, a licence or annotations.

A copy carries them along. Those that refer to episodes by their numbers are renumbered with the episodes.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64

from ..core.files import DATASET_FOLDERS, MARKERS, BadFile, Folder, import_optional, read_json, read_json_lines, reading
from .draft import Draft

# Renumbers the rows of a parquet or JSON Lines table that lies beside a dataset, and refers to its episodes.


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


# Side files


RECORD = ".fastrl-buffers.carried.json"  # The checksums of the side files that a copy has written.
_CLUTTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|lost\+found|\.fastrl-buffers\..*")
_EPISODE_IN_NAME = re.compile(r"((?<![a-z])ep(?:isode)?[-_]?|^data/(?=\d+/))(\d{1,18})", re.IGNORECASE)
_NUMBER_AS_NAME = re.compile(r"(?:^|/)(\d{1,18})(?=[./])")
_TEXT_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml")
_NUMBERS_IN_TEXT = re.compile(  # A field that may hold numbers of episodes or tasks, or a map from numbers.
    rb"(?<!total_)(?<!num_)(?<!max_)(?<!per_)episode(?!_(time|len|step))|task_index|\A\s*\{\s*\"\d+\"\s*:",
    re.IGNORECASE,
)
_BYTES_SEARCHED = 1 << 16
_LEAVE_OUT = "or pass rows_only=True to leave it out"


def files_in(root: Path) -> Iterator[str]:
    """Yields the names of the files and links in a folder and below it.

    Hidden folders, such as `.git`, and the files that operating systems strew about are no part of any dataset.
    """
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] != "." and not _CLUTTER.fullmatch(name))
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (prefix + name for name in sorted(files + links) if not _CLUTTER.fullmatch(name))


class SideFiles:
    """Those of one dataset.

    Args:
        is_own: Whether a file's name is one of the format's.
        episodes: The numbers of all the dataset's episodes.
        rows_only: Whether to leave out the files that are `numbered`, and those that cannot be copied.

    Attributes:
        numbered: The files that refer, or may refer, to episodes, rows or tasks by their numbers.
    """

    def __init__(
        self, folder: Folder, is_own: Callable[[str], bool], episodes: Collection[int], rows_only: bool
    ) -> None:
        self._folder, self._episodes, self._rows_only = folder, episodes, rows_only
        names = [name for name in files_in(folder.root) if not is_own(name)]
        markers = tuple(f"/{marker}" for marker in MARKERS)
        inner_datasets = tuple(f"{name.rsplit('/', 2)[0]}/" for name in names if name.endswith(markers))
        names = [name for name in names if not name.startswith(inner_datasets)]
        for name in names:
            if (folder.root / name).is_dir() and name.split("/")[0] not in DATASET_FOLDERS and not rows_only:
                raise BadFile(
                    folder.root / name, f"it is a link to a folder; put the folder in its place, {_LEAVE_OUT}"
                )
        self._names = dict.fromkeys(name for name in names if (folder.root / name).is_file())
        self.numbered = [name for name in self._names if self._is_numbered(name)]

    def _episode_in(self, name: str) -> int | None:
        match = _EPISODE_IN_NAME.search(name)
        return int(match[2]) if match and int(match[2]) in self._episodes else None

    def _is_numbered(self, name: str) -> bool:
        if self._episode_in(name) is not None:
            return True
        if any(int(number) in self._episodes for number in _NUMBER_AS_NAME.findall(name)):
            return True
        table = SideTable.open(self._folder / name, self._episodes)
        return table.is_numbered if table else _may_hold_numbers(self._folder / name, by_name=True)

    def accounts_for(self, file: Path, name: str) -> bool:
        """Whether this file of the dataset that a copy replaces is one of these, or equals it."""
        return name in self._names and file.is_file() and filecmp.cmp(self._folder / name, file, shallow=False)

    def copy_to(self, draft: Draft, renumbering: Renumbering | None) -> None:
        """Without `renumbering`, every file is copied as it is."""
        numbered, written = set(self.numbered), []
        for name in self._names:
            if name not in numbered or (renumbering is None and not self._rows_only):
                written += self._copy(self._folder / name, draft, name)
            elif renumbering is not None and not self._rows_only:
                written += self._copy_renumbered(name, draft, renumbering)
        if written:
            checksums = _read_record(_existing(draft, RECORD)) | {n: _checksum(draft.folder / n) for n in written}
            _new_file(draft, RECORD).write_text(json.dumps(checksums), "utf-8")
            draft.updated.add(RECORD)

    def _copy(self, source: Path, draft: Draft, name: str) -> list[str]:
        """Returns the name that it has written, if any. A different file of the same name is kept beside the first."""
        namesake = _existing(draft, name)
        if namesake is None:
            shutil.copyfile(source, target := _new_file(draft, name))
            target.chmod(target.stat().st_mode | source.stat().st_mode & 0o111)
            return [name]
        if filecmp.cmp(source, namesake, shallow=False) or (name.startswith("meta/") and self._rows_only):
            return []
        if name.startswith("meta/"):
            cause = f"it differs from the other dataset's {name}, and the rows of each may refer to their own"
            raise BadFile(source, f"{cause}; make the two equal, {_LEAVE_OUT}")
        stem, suffix = os.path.splitext(name)
        return self._copy(source, draft, f"{stem}-{_checksum(source)[:8]}{suffix}")

    def _copy_renumbered(self, name: str, draft: Draft, renumbering: Renumbering) -> list[str]:
        source, episode = self._folder / name, self._episode_in(name)
        table = SideTable.open(source, self._episodes)
        if table and table.is_numbered:
            can_renumber = table.episode_column is not None
        else:
            can_renumber = episode is not None and not _may_hold_numbers(source, by_name=False)
        if not can_renumber:
            cause = "it refers to episodes or tasks, whose numbers change in the copy"
            raise BadFile(source, f"{cause}; move it out of the dataset and renumber it yourself, {_LEAVE_OUT}")

        parts = {name: renumbering}
        if episode is not None:
            numbers = renumbering.numbers.get(episode, ())
            parts = {_with_number(name, new): renumbering._replace(numbers={episode: [new]}) for new in numbers}
        written = []
        for new_name, part in parts.items():
            if table and table.is_numbered:
                table.write(_existing(draft, new_name), _new_file(draft, new_name), part)
                draft.updated.add(new_name)
                written.append(new_name)
            else:
                written += self._copy(source, draft, new_name)
        return written


def carried_into(root: Path) -> Callable[[str], bool]:
    """Returns a test of whether a side file of the dataset at `root` is still as a copy has written it."""
    record = _read_record(root / RECORD)
    return lambda name: name in record and (root / name).is_file() and record[name] == _checksum(root / name)


def _read_record(file: Path | None) -> dict[str, str]:
    with suppress(BadFile, FileNotFoundError), reading(file or Path()):
        return dict(read_json(file)) if file else {}
    return {}


def _checksum(file: Path) -> str:
    checksum = xxh3_64()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum.update(block)
    return checksum.hexdigest()


def _may_hold_numbers(file: Path, by_name: bool) -> bool:
    if file.suffix not in _TEXT_TABLES:
        return False
    with file.open("rb") as stream:
        return (by_name and "episode" in file.name.lower()) or bool(
            _NUMBERS_IN_TEXT.search(stream.read(_BYTES_SEARCHED))
        )


def _with_number(name: str, number: int) -> str:
    return _EPISODE_IN_NAME.sub(
        lambda match: f"{match[1]}{number:0{len(match[2]) if match[2][0] == '0' else 1}d}", name
    )


def _existing(draft: Draft, name: str) -> Path | None:
    """The file that the new dataset has under this name so far."""
    if (draft.folder / name).exists():
        return draft.folder / name
    return draft.root / name if name not in draft.removed and (draft.root / name).exists() else None


def _new_file(draft: Draft, name: str) -> Path:
    (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
    return draft.folder / name
