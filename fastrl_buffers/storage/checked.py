"""CheckedTable: how a buffer uses a user's own table."""

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Key, with_batch_size
from ..core.rows import Rows
from .serials import Counters
from .table import NewTable, Table


class CheckedTable(Table):
    """Stands before a user's table, which then needs to know only flat indices, and whose results are checked."""

    _unfinished: tuple[np.ndarray, Rows] | None = None  # A write that is under way.

    def __init__(self, new_table: NewTable, layout: Layout, capacity: int, counters: Counters) -> None:
        super().__init__(layout, capacity, counters)
        self._own = new_table(layout, capacity)
        if not isinstance(self._own, Table):
            raise TypeError(f"table(layout, capacity) must return a Table, not {type(self._own).__name__}")

    def write(self, index: np.ndarray, rows: Rows) -> None:
        self._unfinished = index, rows.copy()  # The table may keep them, and the caller may write to its own.
        try:
            self.repair()
        except Exception:  # The table has refused these rows, and would do so again.
            self._unfinished = None
            raise

    def append(self, rows: Rows) -> None:
        try:
            super().append(rows)
        finally:  # Rows that have not gone in need not be finished.
            self._unfinished = None

    def repair(self) -> None:
        """Finishes a write, which may have been stopped between two keys."""
        if self._unfinished is not None:
            self._own.write(*self._unfinished)
            self._unfinished = None

    def read(self, index: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        self.repair()
        part, name = part or self.layout, f"{type(self._own).__name__}.read"
        if not (part.keys and index.size):
            return dict(zip(part.keys, part.empty(index.shape)))
        leaves = self._own.read(index.ravel(), part)
        try:
            return with_batch_size(part.check(leaves, index.size).leaves(), index.shape)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} must return {index.size} rows of each key of its `part`: {error}") from error

    @property
    def nbytes(self) -> int:
        self._own.counters = self.counters
        return self._own.nbytes
