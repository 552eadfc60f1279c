"""Rings of rows, addressed by serial number: row s lives in slot s % capacity."""

import numpy as np
import torch
from torch import Tensor

from ._layout import CPU, Key, Layout, Rows
from .kernels import memory


class PackedTable:
    """Rows in RAM with their columns side by side, so that reading one touches few cache lines."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        self.data = np.empty((capacity, layout.width), np.uint8)
        self._written = np.zeros(1, np.int64)

    @property
    def written(self) -> int:
        """How many rows were ever appended."""
        return self._written.item()

    def append(self, rows: Rows) -> None:
        memory.append(self.data, self._written, rows.layout.columns, rows.tensors, rows.count)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        """Overwrites the columns that `rows` has, one serial number a row."""
        memory.scatter(self.data, serials.reshape(rows.count), rows.layout.columns, rows.tensors)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        """New tensors of all columns, or of those in `part`, for int64 `serials` `[n]`."""
        layout = part or self.layout
        tensors = layout.empty(len(serials))
        memory.gather(self.data, serials, layout.columns, tensors)
        return dict(zip(layout.keys, tensors))


class TensorTable:
    """Rows as one tensor a column, which keeps them on any device. It is filled once, and never wraps."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity, self.written = layout, capacity, 0
        self._columns = {
            key: torch.empty((capacity, *field.shape), dtype=field.dtype, device=layout.device)
            for key, field in layout.fields.items()
        }

    def append(self, rows: Rows) -> None:
        for key, tensor in rows.leaves().items():
            self._columns[key][self.written : self.written + rows.count] = tensor.detach()
        self.written += rows.count

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        index = torch.from_numpy(serials).to(self.layout.device)
        return {key: self._columns[key][index] for key in (part or self.layout).keys}


Table = PackedTable | TensorTable


def new_table(layout: Layout, capacity: int) -> Table:
    """A table that keeps rows on the layout's device."""
    return (PackedTable if layout.device == CPU else TensorTable)(layout, capacity)
