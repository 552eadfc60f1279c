"""JournaledTable: the table for files that processes share. Its rows stay whole when a writer is killed."""

import numpy as np

from ..core.layout import Layout
from ..core.rows import Rows
from ..kernels import memory
from .allocators import Allocator
from .packed import PackedTable
from .serials import Counters

_JOURNAL_BYTES = 1 << 18


class JournaledTable(PackedTable):
    """A write goes to a journal first, some rows at a time. `repair` finishes the rows that were under way."""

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
