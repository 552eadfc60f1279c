"""Serial numbers: the n-th row ever added has the serial number n, and lives in slot `n % capacity` of a ring."""

import ctypes
from typing import Any, Self

import numpy as np

_FIELDS = ("oldest", "written", "dirty", "copies", "generation")  # The first two are where `kernels.memory` expects.


class Counters(ctypes.Structure):
    """Named int64 fields that lie in `array`, so that kernels and other processes can share them.

    An append raises `oldest` before it overwrites anything, and `written` when it is done. So wherever it is
    stopped, the rows from `oldest` up to `written` are whole.
    """

    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS)
    SHAPE = (len(_FIELDS),)

    oldest: int  # No row below this serial number is held.
    written: int  # The serial number of the next row.
    dirty: int  # 1 while a change to a buffer is under way. If a caller finds it so, that change was stopped.
    copies: int  # How many copies of a shared buffer have taken a random stream of their own.
    generation: int  # It changes whenever a load replaces a buffer's contents.
    array: np.ndarray

    @classmethod
    def new(cls, array: np.ndarray | None = None) -> Self:
        """Counters that lie in this int64 array, or else in a new one of zeros."""
        array = np.zeros(cls.SHAPE, np.int64) if array is None else array
        counters = cls.from_buffer(array.data)
        counters.array = array
        return counters

    def serial_range(self, capacity: int) -> tuple[int, int]:
        """The serial numbers of the oldest row that is held, and of the next row to be added."""
        oldest, written = self.oldest, self.written
        return (oldest if oldest > written - capacity else written - capacity), written

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters.new, (self.array,)


def slot_views(by_slot: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
    """Two views of the entries for the serial numbers `start:stop`: before the ring wraps around, and after."""
    before = by_slot[start % len(by_slot) :][: stop - start]
    return [before, by_slot[: stop - start - len(before)]]


def batches_of(start: int, stop: int, size: int = 1 << 16) -> list[tuple[int, int]]:
    """The range `start:stop`, cut at the multiples of `size`, so that work on each piece needs little memory."""
    if start >= stop:
        return []
    return [(max(start, cut), min(stop, cut + size)) for cut in range(start - start % size, stop, size)]
