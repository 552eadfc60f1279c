"""The files in a dataset's folder that its format does not name, such as a README, a licence or annotations.

A copy carries them along. Those that refer to episodes by their numbers are renumbered with the episodes.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64

from ..core.files import MARKERS, BadFile, Folder, import_optional, read_json_lines, reading
from .draft import Draft

_CLUTTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|lost\+found|\.fastrl-buffers\..*")
_EPISODE_IN_NAME = re.compile(r"(?<![a-z])(episode[-_]?)(\d{1,18})", re.IGNORECASE)
_EPISODE_COLUMNS = ("episode_index", "episode_id", "episode")
_EPISODE_IN_TEXT = re.compile(  # A field or a name of an episode, or else a map from numbers.
    rb"\bepisode(_index|_id|[-_]?\d|s?\"?\s*[:,;\t])|\A\s*\{\s*\"\d+\"\s*:", re.IGNORECASE
)
_TEXT_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml")
_BYTES_SEARCHED = 1 << 16


def files_in(root: Path) -> Iterator[str]:
    """Yields the names of the files and links in a folder and below it.

    Hidden folders, such as `.git`, and the files that operating systems strew about are no part of any dataset.
    """
    for folder, folders, files in os.walk(root):
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        folders[:] = sorted(name for name in folders if name[0] != "." and not _CLUTTER.fullmatch(name))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (prefix + name for name in sorted(files + links) if not _CLUTTER.fullmatch(name))


class Renumbering(NamedTuple):
    """Where a source's episodes are in its copy."""

    numbers: Mapping[int, list[int]]  # The new numbers of each episode. One may be copied more than once.
    row_shifts: Mapping[int, int]  # By new number, what is added to the `index` that counts all rows of a dataset.

    @classmethod
    def of(cls, episodes: list[int], first: int, row_shifts: Sequence[int] = ()) -> Self:
        """That of `episodes` which get the numbers from `first` on."""
        numbers: dict[int, list[int]] = {}
        for new, old in enumerate(episodes, first):
            numbers.setdefault(old, []).append(new)
        return cls(numbers, dict(enumerate(row_shifts, first)))


class SideFiles:
    """Those of one dataset. `is_own` says whether a file's name is one of the format's."""

    def __init__(self, folder: Folder, is_own: Callable[[str], bool]) -> None:
        self.folder = folder
        names = [name for name in files_in(folder.root) if not is_own(name)]
        markers = tuple(f"/{marker}" for marker in MARKERS)
        inner_datasets = tuple(f"{name.rsplit('/', 2)[0]}/" for name in names if name.endswith(markers))
        self.names = [name for name in names if not name.startswith(inner_datasets) and (folder.root / name).is_file()]
        self._name_set = set(self.names)
        self.by_episode = [name for name in self.names if _refers_to_episodes(folder / name, name)]

    def accounts_for(self, file: Path, name: str) -> bool:
        """Whether the copy carries this file of the dataset that it replaces."""
        return name in self._name_set and file.is_file() and filecmp.cmp(self.folder / name, file, shallow=False)

    def copy_to(self, draft: Draft, renumbering: Renumbering | None) -> None:
        """Without `renumbering`, every file is copied as it is."""
        by_episode = set(self.by_episode)
        for name in self.by_episode if renumbering else ():
            if not (_EPISODE_IN_NAME.search(name) or _episode_column(self.folder / name)):
                raise ValueError(
                    f"{self.folder / name} refers to episodes, whose numbers change in the copy; move it out of the "
                    "dataset and renumber it yourself, or pass rows_only=True to write just the rows"
                )
        for name in self.names:
            source = self.folder / name
            if renumbering is None or name not in by_episode:
                _copy_beside_namesakes(source, draft, name)
            elif match := _EPISODE_IN_NAME.search(name):
                for number in renumbering.numbers.get(int(match[2]), ()):
                    new_name = _EPISODE_IN_NAME.sub(rf"\g<1>{number:0{len(match[2])}d}", name)
                    _copy_episodes_of(source, draft, new_name, renumbering._replace(numbers={int(match[2]): [number]}))
            else:
                _copy_episodes_of(source, draft, name, renumbering)


def _refers_to_episodes(file: Path, name: str) -> bool:
    if _EPISODE_IN_NAME.search(name) or _episode_column(file):
        return True
    if file.suffix not in _TEXT_TABLES:
        return False
    with file.open("rb") as stream:
        return "episode" in file.name.lower() or bool(_EPISODE_IN_TEXT.search(stream.read(_BYTES_SEARCHED)))


def _episode_column(file: Path) -> str | None:
    """Returns the column with each row's episode, if the file is a parquet or JSON Lines table that has one."""
    columns: Any = ()
    with suppress(BadFile), reading(file):
        if file.suffix == ".parquet":
            columns = import_optional("pyarrow.parquet", "lerobot").read_schema(file).names
        elif file.suffix == ".jsonl":
            columns = row if isinstance(row := next(read_json_lines(file), None), dict) else ()
    return next((name for name in _EPISODE_COLUMNS if name in columns), None)


def _existing(draft: Draft, name: str) -> Path | None:
    """The file that the new dataset has under this name so far."""
    if (draft.folder / name).exists():
        return draft.folder / name
    return draft.root / name if name not in draft.removed and (draft.root / name).exists() else None


def _new_file(draft: Draft, name: str) -> Path:
    (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
    return draft.folder / name


def _copy_beside_namesakes(source: Path, draft: Draft, name: str) -> None:
    """Where datasets are merged, a different file of the same name is kept too, with its checksum in its name."""
    namesake = _existing(draft, name)
    if namesake is None:
        shutil.copyfile(source, _new_file(draft, name))
        (draft.folder / name).chmod((draft.folder / name).stat().st_mode | source.stat().st_mode & 0o111)
    elif not filecmp.cmp(source, namesake, shallow=False):
        if name.startswith("meta/"):
            raise ValueError(
                f"{source} differs from the other dataset's {name}, and the rows of each may refer to their own; "
                "make the two equal, or pass rows_only=True to leave it out"
            )
        checksum = xxh3_64()
        with source.open("rb") as stream:
            while block := stream.read(1 << 20):
                checksum.update(block)
        stem, suffix = os.path.splitext(name)
        _copy_beside_namesakes(source, draft, f"{stem}-{checksum.hexdigest()[:8]}{suffix}")


def _copy_episodes_of(source: Path, draft: Draft, name: str, renumbering: Renumbering) -> None:
    """Adds a table's renumbered rows to those that the new dataset has so far. Any other file is copied as it is."""
    column = _episode_column(source)
    if column is None:
        _copy_beside_namesakes(source, draft, name)
        return
    earlier, target = _existing(draft, name), _new_file(draft, name)
    draft.updated.add(name)
    with reading(source, passing=(OSError,)):
        if source.suffix == ".jsonl":
            rows = list(read_json_lines(earlier)) if earlier else []
            kept = [(row, new) for row in read_json_lines(source) for new in renumbering.numbers.get(row[column], ())]
            rows += [row | {column: new} for row, new in sorted(kept, key=lambda pair: pair[1])]
            target.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
        else:
            pa, parquet = import_optional("pyarrow", "lerobot"), import_optional("pyarrow.parquet", "lerobot")
            tables = [parquet.ParquetFile(earlier).read()] if earlier else []
            tables.append(_renumbered(pa, parquet.ParquetFile(source).read(), column, renumbering))
            parquet.write_table(pa.concat_tables(tables, promote_options="permissive"), target)


def _renumbered(pa: Any, table: Any, column: str, renumbering: Renumbering) -> Any:
    old_numbers = table[column].to_pylist()
    kept = sorted((new, row) for row, old in enumerate(old_numbers) for new in renumbering.numbers.get(old, ()))
    table = table.take(pa.array([row for _, row in kept], pa.int64()))
    changed = {column: [new for new, _ in kept]}
    if renumbering.row_shifts and "index" in table.column_names and "frame_index" in table.column_names:
        shifts = (renumbering.row_shifts[new] for new, _ in kept)
        changed["index"] = [index + shift for index, shift in zip(table["index"].to_pylist(), shifts)]
    for name, values in changed.items():
        field = table.schema.field(name)
        table = table.set_column(table.column_names.index(name), field, pa.array(values, field.type))
    return table
