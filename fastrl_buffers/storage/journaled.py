"""A table whose rows stay whole when a process is killed while it overwrites some."""

import numpy as np

from ..core.layout import Layout, Rows
from ..kernels import memory
from .allocators import Files
from .table import PackedTable

_JOURNAL_BYTES = 1 << 18


class JournaledTable(PackedTable):
    """A write goes to a journal first, some rows at a time. `repair` finishes the part that was under way."""

    def __init__(self, layout: Layout, capacity: int, counters: np.ndarray, arena: Files) -> None:
        super().__init__(layout, capacity, counters, arena.array("rows", (capacity, layout.width), np.uint8))
        size = min(capacity, 1 + _JOURNAL_BYTES // max(8, layout.width))
        self._journal = arena.array("journal", (size, layout.width), np.uint8)
        self._serials = arena.array("journal-serials", (size,), np.int64)
        self._columns = arena.array("journal-columns", (len(layout.keys), 2), np.int64)  # Offsets and sizes.
        self._pending = arena.array("journal-pending", (1,), np.int64)  # The rows that the table may lack.

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        columns, size = rows.layout.columns, len(self._journal)
        self._columns[: len(columns)], self._columns[len(columns) :] = columns, 0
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
