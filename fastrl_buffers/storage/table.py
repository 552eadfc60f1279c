"""Rings of rows, addressed by serial number: row s lives in slot s % capacity.

A table's int64 `counters` start with the oldest serial number that is whole, and the next to be written.
An append moves the first before it overwrites anything and the second when it is done, so wherever it is
stopped, the rows between them are whole.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import CPU, Key, Layout, Rows
from ..kernels import memory
from ..kernels.memory import OLDEST, WRITTEN


def serial_range(counters: np.ndarray, capacity: int) -> tuple[int, int]:
    """The serial numbers of the oldest row, and of the next one to be added."""
    oldest, written = counters.item(OLDEST), counters.item(WRITTEN)
    return (oldest if oldest > written - capacity else written - capacity), written


def runs(by_slot: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
    """Views of the entries of the serial numbers `start:stop`: before the ring wraps, and after."""
    first = by_slot[start % len(by_slot) :][: stop - start]
    return [first, by_slot[: stop - start - len(first)]]


def batches_of(start: int, stop: int, size: int = 1 << 16) -> list[tuple[int, int]]:
    """The range, cut at the multiples of `size`, so that work on it needs little memory."""
    return [(max(start, at), min(stop, at + size)) for at in range(start - start % size, stop, size) if start < stop]


class PackedTable:
    """Rows on the host with their columns side by side, so that reading one touches few cache lines."""

    def __init__(
        self, layout: Layout, capacity: int, counters: np.ndarray | None = None, data: np.ndarray | None = None
    ) -> None:
        self.layout, self.capacity = layout, capacity
        self.counters = np.zeros(2, np.int64) if counters is None else counters
        self.data = np.empty((capacity, layout.width), np.uint8) if data is None else data

    def append(self, rows: Rows) -> None:
        memory.append(self.data, self.counters, rows.layout.columns, rows.values, rows.count)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        """Overwrites the columns that `rows` has, at distinct serial numbers, one a row."""
        memory.scatter(self.data, serials.reshape(rows.count), rows.layout.columns, rows.values)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        """New tensors of all columns, or of those in `part`, for int64 `serials` of any batch shape."""
        layout = part or self.layout
        tensors = layout.empty(serials.shape)
        memory.gather(self.data, serials if serials.ndim == 1 else serials.reshape(-1), layout.columns, tensors)
        return dict(zip(layout.keys, tensors))

    def read_arrays(self, serials: np.ndarray, part: Layout) -> list[np.ndarray]:
        """The same for one dimension of `serials` and a `plain` part, as a list of arrays."""
        arrays = part.empty_arrays(serials.shape)
        memory.gather(self.data, serials, part.columns, arrays)
        return arrays

    def repair(self) -> None:
        """Finishes a write that was stopped. One call to a kernel cannot be."""

    def copy_used(self, memo: dict[int, Any]) -> None:
        """Gives `copy.deepcopy` copies of the large arrays, whose unused parts take no memory."""
        span = serial_range(self.counters, self.capacity)
        memo[id(self.data)] = data = np.zeros(self.data.shape, np.uint8)
        for target, source in zip(runs(data, *span), runs(self.data, *span)):
            target[:] = source


class TensorTable:
    """The same as one tensor a column, which keeps them on any device."""

    _unfinished: tuple[Tensor, dict[Key, Tensor]] | None = None

    def __init__(self, layout: Layout, capacity: int, counters: np.ndarray | None = None) -> None:
        self.layout, self.capacity = layout, capacity
        self.counters = np.zeros(2, np.int64) if counters is None else counters
        with torch.inference_mode(False):  # Or they could not be written outside it.
            self._columns = {
                key: torch.empty((capacity, *field.shape), dtype=field.dtype, device=layout.device)
                for key, field in layout.fields.items()
            }

    def append(self, rows: Rows) -> None:
        oldest, written = serial_range(self.counters, self.capacity)
        self.counters[OLDEST] = min(max(oldest, written + rows.count - self.capacity), written)
        start = max(0, rows.count - self.capacity)
        while start < rows.count:
            slot = (written + start) % self.capacity
            count = min(rows.count - start, self.capacity - slot)
            for key, tensor in rows.leaves().items():
                self._columns[key][slot : slot + count] = tensor[start : start + count]
            start += count
        self.counters[WRITTEN] = written + rows.count

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        self._unfinished = self._slots(serials), rows.leaves()
        self.repair()

    def repair(self) -> None:
        """Finishes a write, which may have been stopped between two columns."""
        if self._unfinished is not None:
            slots, leaves = self._unfinished
            for key, tensor in leaves.items():
                self._columns[key][slots] = tensor
            self._unfinished = None

    def copy_used(self, memo: dict[int, Any]) -> None:
        """A device gives no memory back for unused rows, so `copy.deepcopy` may copy them all."""

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        slots = self._slots(serials)
        return {key: self._columns[key][slots] for key in (part or self.layout).keys}

    def _slots(self, serials: np.ndarray) -> Tensor:
        return torch.from_numpy(serials % self.capacity).to(self.layout.device)


Table = PackedTable | TensorTable


def new_table(layout: Layout, capacity: int) -> Table:
    """A table that keeps rows on the layout's device."""
    return (PackedTable if layout.device == CPU else TensorTable)(layout, capacity)
