"""ColumnTable: the table for large rows whose small keys are read at many steps, as chunks of actions are."""

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import CPU, Key
from ..kernels import memory
from .allocators import Allocator
from .serials import Counters
from .tensors import TensorTable


class ColumnTable(TensorTable):
    """Each key has an array in RAM, in which its steps lie side by side. In packed rows, images lie between them."""

    def __init__(self, layout: Layout, capacity: int, counters: Counters, allocator: Allocator) -> None:
        self._bytes: dict[Key, tuple[np.ndarray, np.ndarray]] = {}  # A `table` and its `columns`, as in `memory`.
        columns = {}
        for i, (key, field) in enumerate(layout.fields.items()):
            data = allocator.array(f"column{i}", (capacity, field.nbytes), np.uint8)
            self._bytes[key] = data, np.array([[0, field.nbytes]])
            with torch.inference_mode(False):
                flat = torch.from_numpy(data.ravel()) if data.size else torch.empty(0, dtype=torch.uint8, device=CPU)
                columns[key] = flat.view(field.dtype).view(len(data), *field.shape)
        super().__init__(layout, capacity, counters, columns)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        if self._unfinished is not None:  # A signal handler may read while a write is between two keys.
            self.repair()
        layout, flat = part or self.layout, serials.ravel()
        leaves = dict(zip(layout.keys, layout.empty(serials.shape)))
        for key, leaf in leaves.items():
            data, columns = self._bytes[key]
            memory.gather(data, flat, columns, [leaf])
        return leaves
