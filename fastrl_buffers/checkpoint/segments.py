"""A ring's rows as segments: runs of serial numbers whose files stand alone, and never change."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..core.layout import Layout, key_of, key_path
from ..replay.ring import Ring
from ..storage.allocators import Ram
from ..storage.deduplicated import DeduplicatedTable
from ..storage.table import PackedTable, batches_of, runs, serial_range
from .folder import Checkpoint, Draft

_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 24  # Of a whole segment. Between them, it is a share of the rows held.
_SHARES = 32
_FOLDERS = 16  # A ring remembers its segments in this many.
Segment = dict[str, Any]  # `start`, `stop`, and `files`: the rows, and then the frames of each pool.


def pools_of(ring: Ring, frame_axis: int | None) -> dict[str, Any] | None:
    """Which keys are stored as numbers of frames."""
    if not isinstance(ring.table, DeduplicatedTable):
        return None
    return {"frame_axis": frame_axis, "keys": [[[*key_path(key)] for key in keys] for keys in ring.table.pooled_keys]}


def remember(ring: Ring, folder: Any, segments: list[Segment]) -> None:
    """Notes that these segments hold the ring's rows as they are now. Only files that a manifest names are reused."""
    stamped = [(segment, ring.revision(segment["start"], segment["stop"])) for segment in segments]
    others = [entry for entry in ring.saved.items() if entry[0] != str(folder.resolve())]
    ring.saved = dict([*others[1 - _FOLDERS :], (str(folder.resolve()), stamped)])


def write(ring: Ring, draft: Draft) -> list[Segment]:
    """Segments for the rows held. The first may begin with some that have left."""
    table = ring.table
    at, written = serial_range(table.counters, ring.capacity)
    if at == written:
        return []
    width = max(1, table.nbytes / (written - at) if isinstance(table, DeduplicatedTable) else table.layout.width)
    size = math.ceil(min(max(width * (written - at) / _SHARES, _LEAST_BYTES), _MOST_BYTES) / width)
    known = ring.saved.get(str(draft.folder.resolve()), [])
    if known and known[-1][0]["stop"] < written and known[-1][0]["stop"] - known[-1][0]["start"] < size / 8:
        known = known[:-1]  # Frequent saves are not to leave ever more small files.
    segments: list[Segment] = []

    def write_up_to(stop: int) -> None:
        for start in range(at, stop, size):
            end = min(stop, start + size)
            segments.append({"start": start, "stop": end, "files": _put(table, start, end, draft)})

    for segment, revision in known:
        start, stop = segment["start"], segment["stop"]
        if stop > at and revision == ring.revision(start, stop) and draft.reuse(segment["files"]):
            write_up_to(start)
            segments.append(segment)
            at = stop
    write_up_to(written)
    return segments


def _put(table: Any, start: int, stop: int, draft: Draft) -> list[str]:
    if isinstance(table, DeduplicatedTable):
        return [draft.put(array) for array in table.export(start, stop)]
    if isinstance(table, PackedTable):
        return [draft.put(*runs(table.data, start, stop))]
    host = PackedTable(Layout(table.layout.fields), stop - start)
    host.append(host.layout.check(table.read(np.arange(start, stop)), stop - start))
    return [draft.put(host.data)]


def read(ring: Ring, saved: dict[str, Any], checkpoint: Checkpoint, same_kind: bool) -> None:
    """Fills the table of a new ring, whose counters are at the oldest row. It may store rows in another way."""
    oldest, written, at, parts = saved["oldest"], saved["written"], saved["oldest"], []
    for segment in saved["segments"]:
        start, stop = segment["start"], segment["stop"]
        if not (start <= at < stop <= written and stop - start <= ring.capacity):
            raise ValueError(f"its rows {start} to {stop} do not follow row {at}")
        parts.append((segment, at))
        at = stop
    if at != written:
        raise ValueError(f"its rows end at {at}, not at {written}")
    if not same_kind:
        for segment, at in parts:
            _convert(ring.table, saved, checkpoint, segment, at)
    elif isinstance(ring.table, DeduplicatedTable):
        for segment, at in parts:
            _fill(ring.table, checkpoint, segment, at, (segment["stop"] - oldest) / ring.capacity)
    else:
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
            list(threads.map(lambda part: _fill(ring.table, checkpoint, *part), parts))


def _convert(target: Any, saved: dict[str, Any], checkpoint: Checkpoint, segment: Segment, at: int) -> None:
    """Appends a segment's rows from `at` on, by way of a table of the kind that was saved."""
    layout, pools, stop = Layout.from_json(saved["layout"]), saved["pools"], segment["stop"]
    table: Any = PackedTable(layout, stop - at)
    if pools is not None:
        table = DeduplicatedTable(layout, stop - at, table.counters, Ram(), pools["frame_axis"])
        if table.pooled_keys != [[*map(key_of, keys)] for keys in pools["keys"]]:
            raise ValueError(f"it pools the keys {pools['keys']}")
    _fill(table, checkpoint, segment, at)
    for first, last in batches_of(at, stop, 1 + _MOST_BYTES // max(1, layout.width)):
        leaves = table.read(np.arange(first, last), layout.select(target.layout.keys))
        target.append(target.layout.check(leaves, last - first))


def _fill(table: Any, checkpoint: Checkpoint, segment: Segment, at: int, fullness: float = 1.0) -> None:
    """Puts a segment's rows from `at` on in their slots."""
    start, stop, files = segment["start"], segment["stop"], segment["files"]
    if isinstance(table, PackedTable):
        left = np.empty((at - start, table.layout.width), np.uint8)
        checkpoint.read_into(files[0], [left, *runs(table.data, at, stop)])
        return
    rows = checkpoint.read(files[0]).reshape(stop - start, table.numbered.layout.width)[at - start :]
    table.absorb(rows, [checkpoint.read(name) for name in files[1:]], fullness)
    before, after = runs(table.numbered.data, at, stop)
    before[:], after[:] = rows[: len(before)], rows[len(before) :]
