"""The tables with a tensor for each key: for rows on a device, and for large rows that are read key by key."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import as_signed, copy_into, send
from ..core.layout import Layout
from ..core.leaves import CPU, Key, take_rows, with_batch_size
from ..core.rows import Rows
from ..kernels import memory
from .allocators import Allocator
from .packed import PackedTable
from .serials import Counters
from .table import Into, Table, tensors_to_fill


class TensorTable(Table):
    """Keeps each key's column `[capacity, ...]` on the layout's device. It exports packed rows.

    The keys with one number a row, such as ids and flags, share a stack `[keys, capacity]` for each dtype. On a GPU, to
    start a kernel costs more than to gather those numbers, and one kernel reads a whole stack.
    """

    _unfinished: tuple[Tensor, dict[Key, Tensor]] | None = None  # The slots and values of a write that is under way.
    _stacks: Mapping[torch.dtype, Tensor] = MappingProxyType({})
    _places: Mapping[Key, int] = MappingProxyType({})  # Of each key within its stack. The other keys are in `_columns`.

    def __init__(
        self, layout: Layout, capacity: int, counters: Counters | None = None, columns: dict[Key, Tensor] | None = None
    ) -> None:
        super().__init__(layout, capacity, counters)
        self._columns = columns or {}
        if not columns:
            with torch.inference_mode(False):  # Tensors made in inference mode could not be written outside it.
                self._allocate()

    def _allocate(self) -> None:
        device = self.layout.device
        places, heights = {}, Counter[torch.dtype]()
        for key, (dtype, shape) in self.layout.fields.items():
            if shape:
                self._columns[key] = torch.empty((self.capacity, *shape), dtype=dtype, device=device)
            else:
                places[key] = heights[dtype]
                heights[dtype] += 1
        self._places = places
        self._stacks = {
            dtype: torch.empty((height, self.capacity), dtype=dtype, device=device) for dtype, height in heights.items()
        }

    def _column(self, key: Key) -> Tensor:
        if key in self._columns:
            return self._columns[key]
        return self._stacks[self.layout.fields[key].dtype][self._places[key]]

    def append(self, rows: Rows) -> None:
        oldest, written = self.counters.serial_range(self.capacity)
        self.counters.oldest = min(max(oldest, written + rows.count - self.capacity), written)
        start = max(0, rows.count - self.capacity)
        while start < rows.count:
            slot = (written + start) % self.capacity
            count = min(rows.count - start, self.capacity - slot)
            targets = [self._column(key)[slot : slot + count] for key in rows.layout.keys]
            sources = rows.tensors if count == rows.count else [leaf[start : start + count] for leaf in rows.tensors]
            copy_into(targets, sources)
            start += count
        self.counters.written = written + rows.count

    def read(self, serials: Any, part: Layout | None = None) -> dict[Key, Tensor]:
        """The serial numbers are an array, or a tensor on the device."""
        self.repair()  # A signal handler may read while a write is between two keys.
        slots = self._slots(serials.ravel())
        leaves, taken = {}, {}
        for key, (dtype, _) in (part or self.layout).fields.items():
            if key in self._columns:
                leaves[key] = take_rows(self._columns[key], slots)
                continue
            if dtype not in taken:
                taken[dtype] = as_signed(self._stacks[dtype]).index_select(1, slots).view(dtype)
            # Without `.data` the keys would share autograd's count of writes, and a write to one would void all.
            leaves[key] = taken[dtype][self._places[key]].data
        return leaves if serials.ndim == 1 else with_batch_size(leaves, serials.shape)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        self._unfinished = self._slots(serials), rows.leaves()
        self.repair()

    def repair(self) -> None:
        """Finishes a write, which may have been stopped between two keys."""
        if self._unfinished is not None:
            slots, leaves = self._unfinished
            for key, tensor in leaves.items():
                as_signed(self._column(key))[slots] = as_signed(tensor)
            self._unfinished = None

    def _slots(self, serials: np.ndarray | Tensor) -> Tensor:
        return send(serials % self.capacity, self.layout.device)


class KeptRows(TensorTable):
    """A full table whose columns are the tensors of some `Rows`."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.layout, rows.count, columns=rows.leaves())
        self.counters.written = rows.count

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a packed table, since torch cannot unpickle tensors of some dtypes, such as uint16."""
        if self.layout.ragged_keys:
            return KeptRows, (Rows(self.layout, self.capacity, [*self._columns.values()]),)
        return PackedTable, (self.layout, self.capacity, self.counters, self.export(0, self.capacity)[0][0])


# ColumnTable: the table for large rows whose small keys are read at many steps, as chunks of actions are.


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
        layout = part or self.layout
        return self._fill(dict(zip(layout.keys, layout.empty(serials.shape))), serials.ravel())

    def read_into(self, serials: np.ndarray, part: Layout, into: Into) -> dict[Key, Tensor]:
        return self._fill(tensors_to_fill(part, serials.shape, into), serials.ravel())

    def _fill(self, leaves: dict[Key, Tensor], flat: np.ndarray) -> dict[Key, Tensor]:
        if self._unfinished is not None:  # A signal handler may read while a write is between two keys.
            self.repair()
        for key, leaf in leaves.items():
            data, columns = self._bytes[key]
            memory.gather(data, flat, columns, [leaf])
        return leaves
