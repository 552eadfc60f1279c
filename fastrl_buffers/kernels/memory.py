"""Copies between tensors and a table of packed rows. The only module that handles raw addresses.

`table` is uint8 `[capacity, width]`. `columns` gives each tensor's (offset, size) within a row. Serial
numbers are taken modulo the capacity, so none can point outside the table. Callers vouch that each
tensor is on the CPU, contiguous, and holds `size` bytes for every row: `_layout.Rows` is that proof.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import inlined, kernel, prefetch

OLDEST, WRITTEN = 0, 1  # The places in a table's counters.
_data_ptr = torch.Tensor.data_ptr
_BLOCK = 32  # Rows copied column by column while they are in the first-level cache.


def append(
    table: np.ndarray, counters: np.ndarray, columns: np.ndarray, tensors: Sequence[torch.Tensor], count: int
) -> None:
    """Writes `count` rows from serial `counters[WRITTEN]` on, and moves the counters, in one call."""
    _append(table, counters, columns, array("Q", [*map(_data_ptr, tensors)]), count)


def scatter(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, tensors: Sequence[torch.Tensor]) -> None:
    """Writes row i of the tensors to `serials[i]`."""
    _copy(table, serials, columns, array("Q", [*map(_data_ptr, tensors)]), True)


def gather(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, tensors: Sequence[torch.Tensor]) -> None:
    """Reads `serials[i]` into row i of the tensors."""
    _copy(table, serials, columns, array("Q", [*map(_data_ptr, tensors)]), False)


@intrinsic
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@inlined
def _move(rows: np.ndarray, count: int, offset: int, first: int, step: int, size: int, store: Any) -> None:
    """Copies `size` bytes between each row, at `offset`, and a column."""
    if store:
        for i in range(count):
            _memcpy(rows[i] + offset, first + i * step, size)
    else:
        for i in range(count):
            _memcpy(first + i * step, rows[i] + offset, size)


@kernel
def _check(width: int, columns: np.ndarray, addresses: Any, count: int) -> None:
    if len(addresses) != len(columns):
        raise ValueError("each column needs one tensor")
    for c in range(len(columns)):
        if columns[c, 0] + columns[c, 1] > width:
            raise ValueError("a column lies outside the table")
        if addresses[c] == 0 and columns[c, 1] * count > 0:
            raise ValueError("a tensor's memory has been freed")


@kernel
def _copy(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, addresses: Any, store: bool | np.bool_) -> None:
    capacity, width = table.shape
    _check(width, columns, addresses, len(serials))
    rows, upcoming, lap = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64), 0
    for start in range(-_BLOCK, len(serials), _BLOCK):  # Each block is on its way while the one before is copied.
        rows, upcoming, count = upcoming, rows, min(_BLOCK, len(serials) - start) if start >= 0 else 0
        for i in range(min(_BLOCK, len(serials) - start - _BLOCK)):
            serial = serials[start + _BLOCK + i]
            if np.uint64(serial - lap) >= np.uint64(capacity):  # Rows are often near each other, and division is slow.
                lap = serial - serial % capacity
            upcoming[i] = np.int64(table.ctypes.data) + (serial - lap) * width
            for line in range(upcoming[i] & -64, upcoming[i] + min(width, 256), 64):
                prefetch(line)
        for c in range(len(columns)):
            offset, size = columns[c, 0], columns[c, 1]
            first = np.int64(addresses[c]) + start * size
            if size == 4:  # With a constant size, memcpy compiles to a plain load and store.
                _move(rows, count, offset, first, 4, 4, store)
            elif size == 1:
                _move(rows, count, offset, first, 1, 1, store)
            elif size == 8:
                _move(rows, count, offset, first, 8, 8, store)
            elif 16 <= size < 32:  # Pieces of a constant size, of which the last may overlap, also beat a call.
                for at in range(0, size - 15, max(1, size - 16)):
                    _move(rows, count, offset + at, first + at, size, 16, store)
            elif 32 <= size <= 128:
                for piece in range(0, size, 32):
                    at = min(piece, size - 32)
                    _move(rows, count, offset + at, first + at, size, 32, store)
            else:
                _move(rows, count, offset, first, size, size, store)


@kernel
def _append(table: np.ndarray, counters: np.ndarray, columns: np.ndarray, addresses: Any, count: int) -> None:
    _check(table.shape[1], columns, addresses, count)
    written, serials = counters[WRITTEN], np.empty(count, np.int64)
    for i in range(count):
        serials[i] = written + i
    counters[OLDEST] = min(max(counters[OLDEST], written + count - len(table)), written)
    _copy(table, serials, columns, addresses, np.bool_(True))
    counters[WRITTEN] = written + count
