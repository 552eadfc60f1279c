"""Copies between columns and a table of packed rows. With `objects`, this is what follows raw addresses.

    table     uint8 `[capacity, width]`. The row with serial number s lies in slot `s % capacity`, so no serial number
              can point outside the table.
    values    One tensor or numpy array `[rows, ...]` for each column: all tensors, or all arrays.
    columns   int64 `[columns, 2]`: each column's offset within a row, and its size, in bytes.

The caller guarantees that each value is on the CPU, is contiguous, and holds its column's size in bytes for every row.
The values of a `core.layout.Rows` have been checked for that.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import neg
from struct import Struct
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import inlined, kernel, prefetch
from .threads import SHARE, share

OLDEST, WRITTEN = 0, 1  # A table's counters: the serial numbers of its oldest row, and of the next row to be written.
_OFFSET, _SIZE = 0, 1  # The two entries of each column in `columns`.
_BLOCK = 32  # This many rows are copied column by column while they are in the first-level cache.
ADDRESSES = -1  # See `handles_of`.
# In numpy's C ABI, an array's pointers to its data and to its strides lie this far from its start.
ARRAY_DATA, _STRIDES = object.__basicsize__, object.__basicsize__ + 24
_data_ptr = torch.Tensor.data_ptr
_pack_one = Struct("q").pack


class FixedArrays(tuple[np.ndarray, ...]):
    """Arrays that are copied to or from many times, and whose handles are therefore worked out once."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self.handles = handles_of([*self])

    def __reduce__(self) -> tuple[Any, ...]:
        """The handles are addresses, so a copy must work out its own."""
        return FixedArrays, ([*self],)


def handles_from_row(handles: bytes, row: int) -> bytes:
    """Returns the handles of some arrays from this row on, given those from any other."""
    return handles[:-8] + _pack_one(row)


def with_handle(handles: bytes, column: int, array: np.ndarray) -> bytes:
    """Returns the handles of arrays with another in the place of one, or after the last. It is taken from row 0 on."""
    return handles[: 8 * column] + _pack_one(-id(array)) + handles[8 * column + 8 : -8] + handles[-8:]


def with_handles_of(handles: bytes, values: Sequence[Any]) -> bytes:
    """Returns the handles with those of more values of the same kind after them, which are taken from row 0 on."""
    numbers = map(neg, map(id, values)) if type(values[0]) is np.ndarray else map(_data_ptr, values)
    return handles[:-8] + _packer(len(values) - 1)(*numbers) + handles[-8:]


def scatter(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, values: Sequence[Any]) -> None:
    """Writes row i of the values to the table's row `serials[i]`."""
    _copy(table, serials, columns, handles_of(values), True, 0)


def gather(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, values: Sequence[Any]) -> None:
    """Reads the table's row `serials[i]` into row i of the values. A large read uses several threads."""
    if len(serials) * table.shape[1] < SHARE:
        return _copy(table, serials, columns, handles_of(values), False, 0)
    nbytes = len(serials) * int(columns[:, _SIZE].sum())
    share(
        lambda start, stop: _copy(table, serials[start:stop], columns, handles_of(values), False, start),
        len(serials),
        nbytes,
    )


def handles_of(values: Sequence[Any]) -> bytes:
    """Tells a kernel where the values' data lies, as int64s: one handle for each value, and then a row or `ADDRESSES`.

    In the latter case each handle is the address of the data. But Python is slow to give that of an array. So otherwise
    each handle is the `id` of an array, whose data counts from that row on, or from row 0 if the handle is negated.
    """
    if type(values) is FixedArrays:
        return values.handles
    if values and type(values[0]) is np.ndarray:
        return _packer(len(values))(*map(id, values), 0)
    return _packer(len(values))(*map(_data_ptr, values), ADDRESSES)


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return Struct(f"{count + 1}q").pack


@intrinsic
def load(typing: Any, address: Any) -> Any:
    """`load(address)` reads the pointer that is stored at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.intp_t.as_pointer()))

    return types.int64(types.int64), emit


@intrinsic
def copy_memory(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """`copy_memory(target, source, size)` copies bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def move_memory(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """As `copy_memory`, for bytes that may overlap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def new_word(typing: Any) -> Any:
    """`new_word()` returns the address of eight bytes of zeros on the stack, into which a C function may write."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, cgutils.intp_t(0)), cgutils.intp_t)

    return types.int64(), emit


@inlined
def _move(rows: Any, count: int, offset: int, first: int, size: int, piece: int, store: Any) -> None:
    """Copies `size` bytes for each of `count` rows: into the table if `store`, and otherwise out of it.

    `rows` points to the addresses of the table's rows, in which the bytes lie at `offset`. In the column, they lie at
    the address `first + i * size`. They go in one piece, or in two that may overlap.
    """
    for i in range(count):
        in_table, in_column = load(rows + 8 * i) + offset, first + i * size
        target, source = (in_table, in_column) if store else (in_column, in_table)
        if size > piece:
            copy_memory(target, source, piece)
        copy_memory(target + size - piece, source + size - piece, piece)


@inlined
def _address(handles: np.ndarray, column: int) -> int:
    """Returns the address of a column's data. `handles_of` describes the handles."""
    handle, row = handles[column], handles[-1]
    if row == ADDRESSES:
        return handle
    data = load(abs(handle) + ARRAY_DATA)
    return data + row * load(load(handle + _STRIDES)) if row and handle > 0 else data


@intrinsic
def numbers_at(typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """`numbers_at(address, shape, dtype)` returns the memory there as an array. numba's `carray` compiles slower."""
    sizes = types.UniTuple(types.intp, len(shape)) if isinstance(shape, types.BaseTuple) else types.intp
    array_type = types.Array(dtype.dtype, getattr(sizes, "count", 1), "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        dimensions = [arguments[1]] if sizes is types.intp else cgutils.unpack_tuple(builder, arguments[1])
        element = context.get_data_type(array_type.dtype)
        strides = [cgutils.intp_t(context.get_abi_sizeof(element))]
        for size in dimensions[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(arguments[0], element.as_pointer())
        context.populate_array(array, data=data, shape=dimensions, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()  # noqa: SLF001

    return array_type(types.int64, sizes, dtype), emit


@inlined
def address_in(packed: bytes, column: int) -> int:
    """Returns the address of a column's data, given the handles. A negative `column` counts from the last."""
    handles = np.frombuffer(packed, np.int64)
    return _address(handles, column % (len(handles) - 1))


@inlined
def numbers_in(packed: bytes, column: int, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns a column as an array of this shape, given the handles."""
    return numbers_at(address_in(packed, column), shape, dtype)


@inlined
def bytes_at(address: int, size: int) -> np.ndarray:
    """Returns the memory at an address as a uint8 array."""
    return numbers_at(address, size, np.uint8)


@inlined
def borrowed(array: np.ndarray) -> np.ndarray:
    """Returns a view of a contiguous array that the caller keeps alive. Handing it on needs no count of references."""
    return numbers_at(np.int64(array.ctypes.data), array.shape, array.dtype)


@inlined
def flat(array: np.ndarray) -> np.ndarray:
    """As `borrowed`, with one dimension."""
    return numbers_at(np.int64(array.ctypes.data), array.size, array.dtype)


@inlined
def copy_bytes(target: np.ndarray, source: np.ndarray) -> int:
    """Copies as many bytes as both contiguous uint8 arrays have, and returns their count. They must not overlap."""
    size = min(len(target), len(source))
    copy_memory(np.int64(target.ctypes.data), np.int64(source.ctypes.data), size)
    return size


@intrinsic
def _call(typing: Any, function: Any, source: Any, target: Any, source_size: Any, target_size: Any) -> Any:
    """Calls the C function `int f(char *source, char *target, int source_size, int target_size)` at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, integer = cgutils.voidptr_t, cgutils.int32_t
        function_type = ir.FunctionType(integer, [pointer, pointer, integer, integer])
        pointers = [builder.inttoptr(address, pointer) for address in arguments[1:3]]
        sizes = [builder.trunc(size, integer) for size in arguments[3:]]
        result = builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), pointers + sizes)
        return builder.sext(result, cgutils.intp_t)

    return types.int64(types.int64, types.int64, types.int64, types.int64, types.int64), emit


@inlined
def call_codec(function: int, source: np.ndarray, target: np.ndarray) -> int:
    """Calls one of LZ4's functions on two uint8 arrays. It returns the bytes written, or at most 0 if that failed."""
    return _call(function, np.int64(source.ctypes.data), np.int64(target.ctypes.data), len(source), len(target))


@inlined
def _check(width: int, columns: np.ndarray, handles: np.ndarray, count: int) -> None:
    if len(handles) <= len(columns):
        raise ValueError("each column needs one tensor")
    for c in range(len(columns)):
        if columns[c, _OFFSET] + columns[c, _SIZE] > width:
            raise ValueError("a column lies outside the table")
        if _address(handles, c) == 0 and columns[c, _SIZE] * count > 0:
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
    """Copies row `skip + i` of the values to the table's row `serials[i]` if `store`, and otherwise the other way."""
    capacity, width = table.shape
    handles = np.frombuffer(packed, np.int64)
    _check(width, columns, handles, len(serials))

    row_addresses = np.empty(len(serials), np.int64)
    lap_start = 0  # The serial number in slot 0, on the last row's lap of the ring.
    for i in range(len(serials)):
        if np.uint64(serials[i] - lap_start) >= np.uint64(capacity):  # Rows often share a lap, and division is slow.
            lap_start = serials[i] - serials[i] % capacity
        row_addresses[i] = np.int64(table.ctypes.data) + (serials[i] - lap_start) * width

    prefetched = 0
    rows_per_column = _BLOCK // max(1, len(columns)) + 2
    first_byte, last_byte = width, 0  # Of the columns within a row.
    for c in range(len(columns)):
        first_byte = min(first_byte, columns[c, _OFFSET])
        last_byte = max(last_byte, columns[c, _OFFSET] + columns[c, _SIZE] - 1)
    lines = (
        first_byte,
        min(first_byte + 64, last_byte),
        min(first_byte + 128, last_byte),
        min(first_byte + 192, last_byte),
    )
    for start in range(0, len(serials), _BLOCK):
        count = min(_BLOCK, len(serials) - start)
        rows = np.int64(row_addresses.ctypes.data) + 8 * start
        for c in range(len(columns)):
            offset, size = columns[c, _OFFSET], columns[c, _SIZE]
            # With each column of this block, a part of the next block is prefetched.
            prefetch_until = min(len(serials), start + 2 * _BLOCK, prefetched + rows_per_column)
            while prefetched < prefetch_until:
                address = row_addresses[np.uint64(prefetched)]
                for line in lines:
                    prefetch(address + line)
                prefetched += 1
            first = _address(handles, c) + (skip + start) * size
            if store and size <= 128:  # The column's next block too, since the processor follows only a few streams.
                for line in range(first + _BLOCK * size, first + 2 * _BLOCK * size, 64):
                    prefetch(line)
            if size == 4:  # A piece of a constant size is a plain load and store, which beats a call.
                _move(rows, count, offset, first, 4, 4, store)
            elif size == 1:
                _move(rows, count, offset, first, 1, 1, store)
            elif size == 8:
                _move(rows, count, offset, first, 8, 8, store)
            elif 16 <= size < 32:
                _move(rows, count, offset, first, size, 16, store)
            elif 32 <= size < 64:
                _move(rows, count, offset, first, size, 32, store)
            elif 64 <= size <= 128:
                _move(rows, count, offset, first, size, 64, store)
            elif size:
                _move(rows, count, offset, first, size, size, store)


@inlined
def gather_by_handles(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, handles: bytes) -> None:
    """As `gather`, for other kernels. The handles may go on beyond the columns."""
    if len(columns):
        _copy(table, serials, columns, handles, np.bool_(False), np.int64(0))


@inlined
def gather_ends(table: np.ndarray, serials: np.ndarray, columns: np.ndarray, handles: bytes, start: int) -> None:
    """Fills row `start + i` of the values from two of the table's rows: `serials[0, i]` and `serials[1, i]`.

    `columns` is `[2, columns, 2]`: those to read from the first row, and from the second. One of size 0 is skipped.
    """
    for end in range(2):
        _copy(table, serials[end], columns[end], handles, np.bool_(False), start)


@kernel
def append_to_columns(columns: np.ndarray, source: bytes, target: bytes, start: int, count: int) -> None:
    """Copies `count` rows of each column to the row `start` of another, given the handles of both sets of columns."""
    from_handles, to_handles = np.frombuffer(source, np.int64), np.frombuffer(target, np.int64)
    _check(sys.maxsize, columns, from_handles, count)
    for c in range(len(columns)):
        size = columns[c, _SIZE]
        copy_memory(_address(to_handles, c) + start * size, _address(from_handles, c), count * size)


@kernel
def append(table: np.ndarray, counters: np.ndarray, columns: np.ndarray, packed: Any, count: int) -> int:
    """Writes `count` rows from serial number `counters[WRITTEN]` on, given their columns' handles. Returns that number.

    `OLDEST` moves before the copy and `WRITTEN` after, so the rows between them are always whole.
    """
    capacity, width = table.shape
    _check(width, columns, np.frombuffer(packed, np.int64), count)
    written = counters[WRITTEN]
    serials = np.empty(count, np.int64)
    for i in range(count):
        serials[i] = written + i
    counters[OLDEST] = min(max(counters[OLDEST], written + count - capacity), written)
    _copy(table, serials, columns, packed, np.bool_(True), np.int64(0))
    counters[WRITTEN] = written + count

    next_row = np.int64(table.ctypes.data) + (written + count) % capacity * width
    for cache_line in range(next_row, next_row + min(count * width, 4096), 64):  # For the next append.
        prefetch(cache_line)
    return written
