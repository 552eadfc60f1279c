"""`Outbox`, in which a stage that makes rows gathers them until they are pulled."""

from collections import deque
from typing import Any

from ..kernels.memory import append_to_columns, handles_from_row, handles_of
from .layout import Layout
from .rows import Rows

_BYTES = 1 << 18  # Of an outbox's columns. At this size they stay in the cache.
_FEW_STEPS = 32  # Columns for fewer than this take a notable share of the time to allocate.
_LEAST_SHARERS = 8  # Columns pay for copies only if this many fit into them.


class Outbox:
    """The rows that a stage has made, and has not handed over yet.

    To allocate columns for each step would cost more than the step. So the stage writes into `columns` from row `stop`
    on, and then moves `stop`. Each row is written once, so those that were handed over belong to their receiver.
    """

    __slots__ = ("_least_bytes", "_passed", "capacity", "columns", "handles", "layout", "queued", "start", "stop")

    def __init__(self, first: tuple[Rows, ...] = (), total: int = 0, least_bytes: int = _BYTES) -> None:
        self.queued = deque(first)  # Rows that go out before those in the columns.
        self._least_bytes = least_bytes  # Of its columns.
        self.layout: Any = None
        self.columns: list[Any] = []
        self.handles = b""  # Those of the columns.
        self.capacity = self.start = self.stop = 0
        self._passed = total  # The rows that it has been given, apart from those in the present columns.

    def __reduce__(self) -> tuple[Any, ...]:
        return Outbox, (self.waiting(), self.total)

    @property
    def total(self) -> int:
        """How many rows it has ever been given."""
        return self._passed + self.stop

    @total.setter
    def total(self, total: int) -> None:
        self._passed = total - self.stop

    def make_room(self, layout: Layout, count: int) -> None:
        """Sees to it that the columns have this layout, and room for `count` more rows."""
        if layout is not self.layout or self.stop + count > self.capacity:
            self._queue_written()
            capacity = max(1, count, self._least_bytes // max(1, layout.nbytes))
            if 2 * count < capacity < _FEW_STEPS * count:  # Its rows share columns anyway, so more of them may.
                capacity = min(_FEW_STEPS * count, 8 * capacity)
            columns = layout.empty_arrays((capacity,))
            fresh = layout, columns, handles_of(columns), capacity, self.total, 0, 0
            self.layout, self.columns, self.handles, self.capacity, self._passed, self.start, self.stop = fresh

    def put(self, rows: Rows) -> None:
        """Takes rows that were made elsewhere."""
        self._queue_written()
        self.queued.append(rows)
        self._passed += rows.count

    def copy_of(self, rows: Rows) -> Rows:
        """Returns a copy of rows that are made elsewhere. Nothing may be waiting."""
        layout, count = rows.layout, rows.count
        if not (layout.fits_numpy and 0 < _LEAST_SHARERS * count * layout.nbytes <= _BYTES):
            return rows.copy()
        if layout is not self.layout or self.stop + count > self.capacity:
            self.make_room(layout, count)
        start = self.stop
        self.start = self.stop = start + count
        handles = handles_from_row(self.handles, start)
        append_to_columns(layout.columns, rows.handles, handles, 0, count)
        return Rows(layout, count, self.columns, start, handles, True)

    def written(self, start: int) -> Rows:
        """Returns the rows of the columns from `start` on, without handing them over."""
        count = self.stop - start
        is_shared = 2 * count < self.capacity  # If so, a TensorDict gets a copy, or it would pin the whole columns.
        return Rows(self.layout, count, self.columns, start, handles_from_row(self.handles, start), is_shared)

    def newest(self, count: int) -> Rows:
        """Returns the `count` rows that it has just been given, without handing them over."""
        return self.written(self.stop - count) if self.stop > self.start else self.queued[-1]

    def waiting(self) -> tuple[Rows, ...]:
        return (*self.queued, self.written(self.start)) if self.stop > self.start else tuple(self.queued)

    def take(self) -> Rows:
        """Hands over the oldest of the waiting rows."""
        if self.queued:
            return self.queued.popleft()
        rows = self.written(self.start)
        self.start = self.stop
        return rows

    def _queue_written(self) -> None:
        if self.stop > self.start:
            rows = self.written(self.start)
            self.start = self.stop
            self.queued.append(rows)
