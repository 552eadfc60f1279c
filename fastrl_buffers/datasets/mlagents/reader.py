"""read_demo: ML-Agents demonstrations, in the layout of 0.9 and in the current one."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, PathLike, as_path, reading, require_file
from ...core.layout import Key
from ...core.steps import next_key
from ...system.escaping import errors_escaped
from ..base_reader import Dataset, Episode, pair
from ..wrong_format import foreign_file
from .protobuf import Message, framed
from .records import Brain, Record

_BRAIN_OFFSET = 33


def read_demo(
    path: PathLike, episodes: Iterable[int] | None = None, *, keys: Iterable[Key] | None = None, env_id: int = -1
) -> Dataset:
    """The steps of an ML-Agents `.demo` file, or of all in a folder, an episode an item.

    Args:
        path: The file or folder.
        episodes: The numbers of those to read, counted over all files. By default all.
        keys: The observations and masks to keep. By default all.
        env_id: The lane.
    """
    where = as_path("path", path)
    with errors_escaped():
        if where.is_file() and where.suffix.lower() != ".demo" and not _begins_as_demo(require_file(where)):
            raise foreign_file(where)
        return DemoDataset(where, episodes, keys, env_id)


def _begins_as_demo(file: Path) -> bool:
    """The format has no signature, but its header is followed by the settings of the actions."""
    try:
        with _mapped(file) as data:
            Message(framed(data, 0)[0])
            settings, at = framed(data, _BRAIN_OFFSET)
            Brain.of(Message(settings), Message(framed(data, at)[0]))
    except BadFile:
        return False
    return True


def demo_files(where: Path) -> list[Path]:
    """Hidden files are left out: macOS puts a `._name` beside each file on a foreign disk."""
    return sorted(file for file in where.iterdir() if file.suffix.lower() == ".demo" and file.name[0] != ".")


class _Span(NamedTuple):
    """An episode's records, of which the last begins no step."""

    file: Path
    offset: int
    records: int
    brain: Brain


@contextmanager
def _mapped(file: Path) -> Iterator[Any]:
    with reading(file), file.open("rb") as handle, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


class DemoDataset(Dataset):
    format = "ML-Agents demonstration"

    def __init__(self, where: Path, episodes: Iterable[int] | None, keys: Iterable[Key] | None, env_id: int) -> None:
        super().__init__(where, env_id)
        files = demo_files(where) if where.is_dir() else [where]
        if not files:
            raise FileNotFoundError(f"{where} holds no .demo file; name a file, or the folder that has them")
        self._masked = False
        self._spans = [span for file in files for span in self._scan(require_file(file, "check the path"))]
        self._choose_episodes(episodes, {number: span.records - 1 for number, span in enumerate(self._spans)})
        firsts = {span.file: span for span in reversed(self._spans)}
        kinds = {file: self._kind(firsts[file]) for file in files if file in firsts}
        first = next(iter(kinds.values()), {})
        for file, kind in kinds.items():
            if kind != first:
                raise BadFile(file, f"it has {kind}, but the files before it have {first}; read them apart")
        self._keys = set(self._choose_keys(keys, {key: key for key in first}))

    def _scan(self, file: Path) -> Iterator[_Span]:
        with _mapped(file) as data:
            meta = Message(framed(data, 0)[0])
            if meta.number(1) not in (0, 1):
                raise BadFile(file, f"its api_version {meta.number(1)} is unknown, so it is no demo or a newer one")
            settings, at = framed(data, _BRAIN_OFFSET)
            if (total := meta.number(3)) < 1:
                raise BadFile(file, "its header counts no steps, so the recording was not closed; record it again")
            brain, start, records = Brain.of(Message(settings), Message(framed(data, at)[0])), at, 0
            for i in range(total):
                if at >= len(data):
                    raise BadFile(file, f"it is cut off after {i:,} of the {total:,} records in its header")
                body, at = framed(data, at)
                record, records = Record(body, brain), records + 1
                self._masked |= record.masked
                if record.done or i == total - 1:
                    if records > 1:
                        yield _Span(file, start, records, brain)
                    start, records = at, 0

    def _kind(self, span: _Span) -> dict[Key, str]:
        leaves = self._steps(span._replace(records=2))
        return {key: f"{leaf.dtype}{list(leaf.shape[1:])}" for key, leaf in leaves.items()}

    def _read(self, number: int, start: int) -> Episode:
        return Episode({key: leaf for key, leaf in self._steps(self._spans[number]).items() if key in self._keys})

    def _steps(self, span: _Span) -> dict[Key, np.ndarray]:
        with _mapped(span.file) as data:
            records, at = [], span.offset
            for _ in range(span.records):
                body, at = framed(data, at)
                records.append(Record(body, span.brain))
            last, length = records[-1], span.records - 1

            # A done record's observation can be the next episode's first, so it is not read.
            seen = [record.observations() for record in (records[:-1] if last.done else records)]
            columns = [np.stack(column) for column in zip(*seen, *seen[-1:] * last.done, strict=True)]
            leaves: dict[Key, np.ndarray] = {}
            for i, column in enumerate(columns):
                leaves |= pair("obs" if len(columns) == 1 else ("obs", str(i)), column)
            actions = [record.action() for record in (records[1:] if span.brain.old else records[:-1])]
            leaves |= {key: np.stack([action[key] for action in actions]) for key in actions[0]}
            if self._masked:
                leaves |= pair("action_mask", np.stack([record.allowed() for record in records]))
                leaves[next_key("action_mask")][-1] |= last.done
            ends = (np.arange(length) == length - 1) & last.done
            return leaves | {
                "reward": np.array([record.reward for record in records[1:]], np.float32),
                "terminated": ends & (not last.timed_out),
                "truncated": ends & last.timed_out,
                "final_obs_missing": ends,
            }
