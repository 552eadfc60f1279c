"""The Table protocol: all that code outside this folder knows of how rows are stored.

A new way to store rows is a class that implements it, which `factory.py` chooses by a buffer's settings, and
recognises by the `encoding` of its exports.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..core.layout import Key, Layout, Rows
from .serials import Counters

Encoding = dict[str, Any] | None  # How exported rows are to be read, as JSON. None stands for plain packed rows.


class Blob(Protocol):
    """Exported bytes, which lie in a checkpoint's file or in a pickle."""

    def read(self) -> np.ndarray:
        """All the bytes, in a uint8 array that the caller may write to."""

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        """Fills these contiguous arrays, one after the other. Together they have just as many bytes."""


class Segment(NamedTuple):
    """What `Table.export(start, stop)` gave. The rows before `first` have left the table since, and are skipped."""

    start: int
    first: int
    stop: int
    blobs: Sequence[Blob]


class Table(Protocol):
    """Holds the newest `capacity` rows of one `layout`, which are addressed by serial number.

    Wherever an `append` is stopped, by Ctrl-C or a kill, the rows that `counters` says are held are whole.
    """

    layout: Layout
    capacity: int
    counters: Counters
    encoding: Encoding = None
    packed_rows: np.ndarray | None = None  # Its bytes, if `kernels.memory` can read rows straight from them.
    appends_atomically: bool = True  # If not, an append that was stopped must be followed by `repair`.

    def append(self, rows: Rows) -> None:
        """Adds rows under the next serial numbers. Once the table is full, they replace the oldest."""

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        """New tensors of these rows, in the batch shape of `serials`. `part` is `layout.select` of the keys to read."""

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        """Overwrites the keys that `rows` has. The serial numbers are distinct, and there is one for each row."""

    def repair(self) -> None:
        """Makes the table sound again after an `append` or a `write` that was stopped."""

    @property
    def nbytes(self) -> int:
        """The bytes that the rows held take."""
        oldest, written = self.counters.serial_range(self.capacity)
        return (written - oldest) * self.layout.width

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        """The rows `start:stop` as blobs that need no other rows to be read. Each blob is a list of arrays to join.

        The arrays may be views of the table, so they must be used before it changes.
        """

    def absorb(self, segments: Sequence[Segment]) -> None:
        """Fills an empty table with consecutive segments from a table of the same layout and encoding.

        Both `counters.oldest` and `counters.written` are at the first row beforehand.
        """
