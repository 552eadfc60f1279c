"""The usual tables, whose rows are packed into bytes on the host: in RAM, or in files that processes share."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Key
from ..core.rows import Rows
from ..kernels import memory
from .allocators import Allocator
from .serials import Counters, slot_views
from .table import Into, Segment, Table, tensors_to_fill

_THREADS = 4  # This many segments are absorbed at once.


class PackedTable(Table):
    """Each row's keys lie side by side in `data`, uint8 `[capacity, width]`, so a read touches few cache lines.

    It needs no `repair`: each change is one call to a kernel, which Ctrl-C cannot stop halfway.
    """

    is_only_packed_rows = True

    def __init__(
        self, layout: Layout, capacity: int, counters: Counters | None = None, data: np.ndarray | None = None
    ) -> None:
        super().__init__(layout, capacity, counters)
        self.data = self.packed_rows = np.empty((capacity, layout.width), np.uint8) if data is None else data

    def append(self, rows: Rows) -> None:
        memory.append(self.data, self.counters.array, rows.layout.columns, rows.handles, rows.count)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        layout = part or self.layout
        tensors = layout.empty(serials.shape)
        memory.gather(self.data, serials if serials.ndim == 1 else serials.ravel(), layout.columns, tensors)
        return dict(zip(layout.keys, tensors))

    def read_into(self, serials: np.ndarray, part: Layout, into: Into) -> dict[Key, Tensor]:
        leaves = tensors_to_fill(part, serials.shape, into)
        memory.gather(self.data, serials.ravel(), part.columns, list(leaves.values()))
        return leaves

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        memory.scatter(self.data, serials.reshape(rows.count), rows.layout.columns, rows.values)

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        return [slot_views(self.data, start, stop)]

    def absorb(self, segments: Sequence[Segment]) -> None:
        if len(segments) > 1:
            with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
                list(threads.map(self._absorb_one, segments))
        elif segments:
            self._absorb_one(segments[0])
        self.counters.written += sum(segment.stop - segment.first for segment in segments)

    def _absorb_one(self, segment: Segment) -> None:
        skipped = np.empty((segment.first - segment.start, self.layout.width), np.uint8)
        segment.blobs[0].read_into([skipped, *slot_views(self.data, segment.first, segment.stop)])


# JournaledTable: the table for files that processes share. Its rows stay whole when a writer is killed.


_JOURNAL_BYTES = 1 << 18


class JournaledTable(PackedTable):
    """A write goes to a journal first, some rows at a time. `repair` finishes the rows that were under way."""

    is_only_packed_rows = False

    def __init__(self, layout: Layout, capacity: int, counters: Counters, allocator: Allocator) -> None:
        super().__init__(layout, capacity, counters, allocator.array("rows", (capacity, layout.width), np.uint8))
        size = min(capacity, 1 + _JOURNAL_BYTES // max(8, layout.width))
        self._journal = allocator.array("journal", (size, layout.width), np.uint8)
        self._serials = allocator.array("journal-serials", (size,), np.int64)
        # The offset and size of each key that is being written.
        self._columns = allocator.array("journal-columns", (len(layout.keys), 2), np.int64)
        # How many of the journal's rows may not have reached the table.
        self._pending = allocator.array("journal-pending", (1,), np.int64)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        columns, size = rows.layout.columns, len(self._journal)
        self._columns[: len(columns)] = columns
        self._columns[len(columns) :] = 0
        for start in range(0, rows.count, size):
            part = serials[start : start + size]
            values = rows.values if rows.count <= size else [value[start : start + size] for value in rows.values]
            memory.scatter(self._journal, np.arange(len(part)), columns, values)
            self._serials[: len(part)] = part
            self._pending[0] = len(part)
            memory.scatter(self.data, part, columns, values)
            self._pending[0] = 0

    def repair(self) -> None:
        count = self._pending.item()
        slots = self._serials[:count] % self.capacity
        for offset, size in self._columns.tolist():
            self.data[slots, offset : offset + size] = self._journal[:count, offset : offset + size]
        self._pending[0] = 0


def new_packed_table(layout: Layout, capacity: int, counters: Counters, allocator: Allocator) -> PackedTable:
    """Packed rows in the allocator's memory, with a journal if other processes share that memory."""
    if allocator.is_shared:
        return JournaledTable(layout, capacity, counters, allocator)
    return PackedTable(layout, capacity, counters, allocator.array("rows", (capacity, layout.width), np.uint8))
