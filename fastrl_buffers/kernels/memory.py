"""Copies between columns and a table of packed rows. The only module that handles raw addresses.

`table` is uint8 `[capacity, width]`. `values` are all tensors or all numpy arrays, and `columns` gives each one's
(offset, size) within a row. Serial numbers are taken modulo the capacity, so none can point outside the table.
Callers vouch that each value is on the CPU, contiguous, and holds `size` bytes for every row: `_layout.Rows` is
that proof.
"""

from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import inlined, kernel, prefetch
from .threads import SHARE, share

OLDEST, WRITTEN = 0, 1  # The places in a table's counters.
_data_ptr = torch.Tensor.data_ptr
_DATA = object.__basicsize__  # In numpy's C ABI, an array's data pointer follows the object's head.
_BLOCK = 16  # Rows copied column by column while they are in the first-level cache.


def append(table: np.ndarray, counters: np.ndarray, columns: np.ndarray, values: Sequence[Any], count: int) -> None:
    """Writes `count` rows from serial `counters[WRITTEN]` on, and moves the counters, in one call."""
    _append(table, counters, columns, _handles(values), count)


def scatter(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, values: Sequence[Any]) -> None:
    """Writes row i of the values to `serials[i]`."""
    _copy(table, serials, columns, _handles(values), True, 0)


def gather(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, values: Sequence[Any]) -> None:
    """Reads `serials[i]` into row i of the values."""
    if len(serials) * table.shape[1] < SHARE:
        return _copy(table, serials, columns, _handles(values), False, 0)
    nbytes = len(serials) * int(columns[:, 1].sum())
    share(
        lambda start, stop: _copy(table, serials[start:stop], columns, _handles(values), False, start),
        len(serials),
        nbytes,
    )


@cache
def _int64s(count: int) -> Callable[..., bytes]:
    return Struct(f"{count + 1}q").pack


def _handles(values: Sequence[Any]) -> bytes:
    """Each tensor's address and then 0, or each array's id and then 1. Python gives an array's address too slowly."""
    if values and type(values[0]) is np.ndarray:
        return _int64s(len(values))(*map(id, values), 1)
    return _int64s(len(values))(*map(_data_ptr, values), 0)


@intrinsic
def _load(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.intp_t.as_pointer()))

    return types.int64(types.int64), emit


@intrinsic
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@inlined
def _move(rows: Any, count: int, offset: int, first: int, step: int, size: int, store: Any) -> None:
    """Copies `size` bytes between a column and each row, at `offset`. `rows` points to their addresses."""
    if store:
        for i in range(count):
            _memcpy(_load(rows + 8 * i) + offset, first + i * step, size)
    else:
        for i in range(count):
            _memcpy(first + i * step, _load(rows + 8 * i) + offset, size)


@inlined
def _address(handles: np.ndarray, column: int) -> int:
    return _load(handles[column] + _DATA) if handles[-1] else handles[column]


@inlined
def _check(width: int, columns: np.ndarray, handles: np.ndarray, count: int) -> None:
    if len(handles) != len(columns) + 1:
        raise ValueError("each column needs one tensor")
    for c in range(len(columns)):
        if columns[c, 0] + columns[c, 1] > width:
            raise ValueError("a column lies outside the table")
        if _address(handles, c) == 0 and columns[c, 1] * count > 0:
            raise ValueError("a tensor's memory has been freed")


@kernel
def _copy(
    table: np.ndarray,
    serials: np.ndarray,
    columns: np.ndarray,
    packed: bytes,
    store: bool | np.bool_,
    skip: int | np.int64,
) -> None:
    """Row `skip + i` of the values goes with `serials[i]`."""
    (capacity, width), handles = table.shape, np.frombuffer(packed, np.int64)
    _check(width, columns, handles, len(serials))
    places, lap, asked = np.empty(len(serials), np.int64), 0, 0
    for i in range(len(serials)):
        if np.uint64(serials[i] - lap) >= np.uint64(capacity):  # Rows are often near each other, and division is slow.
            lap = serials[i] - serials[i] % capacity
        places[i] = np.int64(table.ctypes.data) + (serials[i] - lap) * width
    for start in range(0, len(serials), _BLOCK):
        count = min(_BLOCK, len(serials) - start)
        rows = np.int64(places.ctypes.data) + 8 * start
        for c in range(len(columns)):
            offset, size = columns[c, 0], columns[c, 1]
            due = min(len(serials), start + _BLOCK + (c + 1) * _BLOCK // len(columns))
            while asked < due:  # The next block is on its way, bit by bit, while this one is copied.
                for at in (0, 64, 128, 192):
                    prefetch(places[asked] + min(at, width - 1))
                asked += 1
            first = _address(handles, c) + (skip + start) * size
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
def _append(table: np.ndarray, counters: np.ndarray, columns: np.ndarray, packed: bytes, count: int) -> None:
    _check(table.shape[1], columns, np.frombuffer(packed, np.int64), count)
    written, serials = counters[WRITTEN], np.empty(count, np.int64)
    for i in range(count):
        serials[i] = written + i
    counters[OLDEST] = min(max(counters[OLDEST], written + count - len(table)), written)
    _copy(table, serials, columns, packed, np.bool_(True), np.int64(0))
    counters[WRITTEN] = written + count
    coming = np.int64(table.ctypes.data) + (written + count) % len(table) * table.shape[1]
    for line in range(coming, coming + min(count * table.shape[1], 4096), 64):
        prefetch(line)
