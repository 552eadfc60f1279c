"""A ring's rows as segments: runs of serial numbers whose files stand alone, and never change.

A save writes only the segments that the folder does not have yet, so its cost follows the rows that are new.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..replay.ring import Ring
from ..storage.table import Segment
from .folder import Checkpoint, Draft

_SEGMENTS = 32  # A segment is this share of the rows held, as far as the two limits below allow.
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 24
_FOLDERS = 16  # A ring remembers its segments in this many folders.
SegmentEntry = dict[str, Any]  # In a manifest: `start`, `stop`, and `files`, which has one for each exported blob.


class FileBlob(NamedTuple):
    """One of a checkpoint's files, as a table absorbs it."""

    checkpoint: Checkpoint
    name: str

    def read(self) -> np.ndarray:
        return self.checkpoint.read(self.name)

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        self.checkpoint.read_into(self.name, targets)


def write_segments(ring: Ring, draft: Draft) -> list[SegmentEntry]:
    """Entries for the rows held, in new files or in reused ones. The first may begin with rows that have left."""
    position, written = ring.serial_range()
    if position == written:
        return []
    size = _rows_per_segment(ring.table.nbytes, written - position)
    entries: list[SegmentEntry] = []
    for entry, revision in _reusable(ring, draft.folder, size):
        start, stop = entry["start"], entry["stop"]
        if stop > position and revision == ring.revision(start, stop) and draft.reuse(entry["files"]):
            entries += [*_write_new(ring, position, start, size, draft), entry]
            position = stop
    return entries + _write_new(ring, position, written, size, draft)


def _rows_per_segment(nbytes: int, rows: int) -> int:
    row_bytes = max(1, nbytes / rows)
    return math.ceil(min(max(row_bytes * rows / _SEGMENTS, _LEAST_BYTES), _MOST_BYTES) / row_bytes)


def _reusable(ring: Ring, folder: Path, size: int) -> list[tuple[SegmentEntry, int]]:
    """The segments that the ring has saved to this folder, each with its revision at that time."""
    known = ring.saved_segments.get(str(folder.resolve()), [])
    if known:
        last, _ = known[-1]
        if last["stop"] < ring.counters.written and last["stop"] - last["start"] < size / 8:
            return known[:-1]  # It is written again with the new rows, or frequent saves would leave many small files.
    return known


def _write_new(ring: Ring, first: int, stop: int, size: int, draft: Draft) -> list[SegmentEntry]:
    entries = []
    for start in range(first, stop, size):
        end = min(stop, start + size)
        files = [draft.put(*arrays) for arrays in ring.table.export(start, end)]
        entries.append({"start": start, "stop": end, "files": files})
    return entries


def remember_segments(ring: Ring, folder: Path, entries: list[SegmentEntry]) -> None:
    """Notes that these segments hold the ring's rows as they are now. Only files that a manifest names are reused."""
    name = str(folder.resolve())
    others = [item for item in ring.saved_segments.items() if item[0] != name]
    with_revisions = [(entry, ring.revision(entry["start"], entry["stop"])) for entry in entries]
    ring.saved_segments = dict([*others[1 - _FOLDERS :], (name, with_revisions)])


def read_segments(
    entries: list[SegmentEntry], checkpoint: Checkpoint, oldest: int, written: int, capacity: int
) -> list[Segment]:
    """The segments for a table to absorb. It raises unless they cover the rows `oldest:written` without a gap."""
    position, segments = oldest, []
    for entry in entries:
        start, stop = entry["start"], entry["stop"]
        if not (start <= position < stop <= written and stop - start <= capacity):
            raise ValueError(f"its rows {start} to {stop} do not follow row {position}")
        segments.append(Segment(start, position, stop, [FileBlob(checkpoint, name) for name in entry["files"]]))
        position = stop
    if position != written:
        raise ValueError(f"its rows end at {position}, not at {written}")
    return segments
