"""A ring's rows as segments: runs of serial numbers whose files stand alone, and never change.

A save writes only the segments that the folder does not have yet, so its cost follows the rows that are new.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..replay.internals import BufferInternals
from ..replay.ring import Ring
from ..storage.table import Segment
from .folder import Checkpoint, Draft

_SEGMENTS = 32  # A segment is this share of the rows held, as far as the two limits below allow.
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 24
_ROUNDS_AHEAD = 4  # Each writes the rows that have come or changed during the one before.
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
    plan = _plan(ring, draft)
    draft.reuse([name for _, _, entry in plan if entry for name in entry["files"]])
    return [entry or _write(ring, start, stop, draft) for start, stop, entry in plan]


def _plan(ring: Ring, draft: Draft) -> list[tuple[int, int, SegmentEntry | None]]:
    """The `start` and `stop` of each segment that the rows held need, with its entry if that can be reused."""
    position, written = ring.serial_range()
    if position == written:
        return []
    size = _rows_per_segment(ring.table.nbytes, written - position)

    def new(first: int, stop: int) -> list[tuple[int, int, SegmentEntry | None]]:
        return [(start, min(stop, start + size), None) for start in range(first, stop, size)]

    plan = []
    for entry, revision in _reusable(ring, draft.folder, size):
        start, stop = entry["start"], entry["stop"]
        if stop > position and revision == ring.revision(start, stop) and draft.has(entry["files"]):
            plan += [*new(position, start), (start, stop, entry)]
            position = stop
    return plan + new(position, written)


def write_ahead(internals: BufferInternals, draft: Draft) -> None:
    """Writes most of the segments that a save will need, and locks the buffer only while it copies each one."""
    ring = internals.use(lambda ring: ring)

    def plan(current: Ring | None) -> list[tuple[int, int, SegmentEntry | None]]:
        return _plan(current, draft) if current is not None and current is ring else []

    def copy(start: int, stop: int, current: Ring | None) -> tuple[int, int, list[np.ndarray]] | None:
        if current is None or current is not ring or (start := max(start, current.serial_range()[0])) >= stop:
            return None
        return (
            start,
            current.revision(start, stop),
            [np.concatenate(views) for views in current.table.export(start, stop)],
        )

    for _ in range(_ROUNDS_AHEAD):
        missing = [(start, stop) for start, stop, entry in internals.use(plan) if entry is None]
        if ring is None or len(missing) < 2:
            return
        written = []
        for start, stop in missing:
            if (copied := internals.use(partial(copy, start, stop))) is not None:
                first, revision, blobs = copied
                written.append(({"start": first, "stop": stop, "files": [*map(draft.put_ahead, blobs)]}, revision))
        name = str(draft.folder.resolve())
        kept = [
            (entry, revision)
            for entry, revision in ring.saved_segments.get(name, [])
            if not any(start < entry["stop"] and entry["start"] < stop for start, stop in missing)
        ]
        ring.saved_segments = ring.saved_segments | {name: sorted(kept + written, key=lambda pair: pair[0]["start"])}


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


def _write(ring: Ring, start: int, stop: int, draft: Draft) -> SegmentEntry:
    return {"start": start, "stop": stop, "files": [draft.put(*arrays) for arrays in ring.table.export(start, stop)]}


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
