"""Table: all that code outside this folder knows of how rows are stored.

`factory.py` chooses one of our own by a buffer's settings, and recognises it by the `encoding` of its exports.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Key, with_batch_size
from ..core.rows import Rows
from ..kernels import memory
from .serials import Counters

Encoding = dict[str, Any] | None  # How exported rows are to be read, as JSON. None stands for plain packed rows.
Into = Mapping[Key, Tensor]  # For some keys, a contiguous tensor on the CPU with the dtype and shape of what is read.


class Blob(Protocol):
    """Exported bytes, which lie in a checkpoint's file or in a pickle."""

    def read(self) -> np.ndarray:
        """All the bytes, in a uint8 array that the caller may write to."""

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        """Fills these contiguous arrays, one after the other. Together they have just as many bytes."""


class ArrayBlob(NamedTuple):
    array: np.ndarray

    def read(self) -> np.ndarray:
        return self._bytes().copy()

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        rest = self._bytes()
        for target in targets:
            target.reshape(-1).view(np.uint8)[:] = rest[: target.nbytes]
            rest = rest[target.nbytes :]

    def _bytes(self) -> np.ndarray:
        return self.array.reshape(-1).view(np.uint8)


class Segment(NamedTuple):
    """What `Table.export(start, stop)` gave. The rows before `first` have left the table since, and are skipped."""

    start: int
    first: int
    stop: int
    blobs: Sequence[Blob]


class Table:
    """The base class of the ways to store rows. Subclass it, and write `write` and `read`.

    It holds the newest `capacity` rows. A row's index is its serial number, so it can lie in slot `index % capacity`.
    `layout.fields` has each key's `dtype`, and its `shape` in one row. A buffer calls only those two methods of a
    table of yours, and its `nbytes`.
    """

    # Wherever an `append` is stopped, by Ctrl-C or a kill, the rows that `counters` says are held are whole.

    encoding: Encoding = None
    packed_rows: np.ndarray | None = None  # Its bytes, if `kernels.memory` can read rows straight from them.
    is_only_packed_rows = False  # Whether those are all that it has, and no other process shares them.
    appends_atomically: bool = True  # If not, an append that was stopped must be followed by `repair`.

    def __init__(self, layout: Layout, capacity: int, counters: Counters | None = None) -> None:
        self.layout = layout
        self.capacity = capacity
        self.counters = Counters.new() if counters is None else counters

    def write(self, index: np.ndarray, rows: Rows, /) -> None:
        """Stores the keys that `rows` has, which in an update are not all. The `index` has no slot twice."""
        raise NotImplementedError(f"{type(self).__name__} must define write(index, rows)")

    def read(self, index: np.ndarray, part: Any = None, /) -> dict[Key, Tensor]:
        """Returns a new tensor of these rows for each key of the layout `part`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(index, part)")

    @property
    def nbytes(self) -> int:
        """The bytes that the rows held take. By default it counts them in the layout's dtypes."""
        oldest, written = self.counters.serial_range(self.capacity)
        return (written - oldest) * self.layout.width

    # For the package. These work through `write` and `read`, and our own tables have quicker ways.

    def read_into(self, serials: np.ndarray, part: Layout, into: Into) -> dict[Key, Tensor]:
        """As `read`. A table that can fills the tensors of `into`, and returns those in the place of new ones."""
        return self.read(serials, part)

    def append(self, rows: Rows) -> None:
        """Adds rows under the next serial numbers. Once the table is full, they replace the oldest."""
        oldest, written = self.counters.serial_range(self.capacity)
        stop = written + rows.count
        self.counters.oldest = min(max(oldest, stop - self.capacity), written)
        kept = rows if rows.count <= self.capacity else rows.take(slice(-self.capacity, None))
        self.write(np.arange(stop - kept.count, stop), kept)
        self.counters.written = stop

    def as_stored(self, rows: Rows) -> Rows:
        """Returns the rows as a read would give them back, which differs only if the table is lossy."""
        return rows

    def bytes_of_entries(self) -> dict[tuple[Key, ...], int]:
        """For each group of ragged keys that share a log, the bytes of that log."""
        return {}

    def repair(self) -> None:
        """Makes the table sound again after an `append` or a `write` that was stopped."""

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        """The rows `start:stop` as blobs that need no other rows to be read. Each blob is a list of arrays to join.

        The arrays may be views of the table, so they must be used before it changes.
        """
        packed = Layout(self.layout.fields)
        rows = packed.check(self.read(np.arange(start, stop), self.layout), stop - start)
        data = np.empty((rows.count, packed.width), np.uint8)
        memory.scatter(data, np.arange(rows.count), packed.columns, rows.values)
        return [[data]]

    def absorb(self, segments: Sequence[Segment]) -> None:
        """Fills an empty table with consecutive segments from a table of the same layout and encoding.

        Both `counters.oldest` and `counters.written` are at the first row beforehand.
        """
        packed = Layout(self.layout.fields)
        for start, first, stop, blobs in segments:
            tensors, data = packed.empty((stop - first,)), blobs[0].read().reshape(stop - start, packed.width)
            memory.gather(data, np.arange(first - start, stop - start), packed.columns, tensors)
            self.append(self.layout.check(dict(zip(packed.keys, tensors)), stop - first))


def tensors_to_fill(layout: Layout, size: tuple[int, ...], into: Into) -> dict[Key, Tensor]:
    """Returns a tensor `[*size, ...]` for each key of the layout: the one in `into`, or else a new one."""
    others = layout.select(key for key in layout.keys if key not in into)
    new = dict(zip(others.keys, others.empty(size))) if others.keys else {}
    for key in layout.fields.keys() & into.keys():  # Kernels write by address.
        dtype, shape = layout.fields[key]
        assert (into[key].dtype, into[key].shape, into[key].is_contiguous()) == (dtype, (*size, *shape), True)
    return {key: into[key] if key in into else new[key] for key in layout.keys}


NewTable = Callable[[Layout, int], Table]  # Such as a subclass of Table. It is given the layout and the capacity.


# CheckedTable: how a buffer uses a user's own table.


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
