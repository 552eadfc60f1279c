"""Copies values out of Python's own dicts, lists, numbers and arrays, and checks them on the way.

In Python, to find a small value, check it and copy it takes a microsecond. Here it takes a fiftieth of that. These
kernels know only the usual forms of a value. They decline any other, which their caller then converts or refuses.

An object is given by its `id`, and the caller keeps it alive. It is read through the C API of CPython, and by the C
layout of numpy's arrays, which all versions of numpy 2 share.
"""

import ctypes
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .jit import address_constant, c_function, inlined, kernel, kernel_with_gil
from .memory import ADDRESSES, ARRAY_DATA, append, copy_memory, load, new_word, numbers_at

Route = tuple[Any, ...]  # The subscripts that lead to a value: keys of dicts, and places in lists and tuples.


class Wanted(NamedTuple):
    """One value that a kernel is to find, with the dtype and the shape of one row of it."""

    route: Route
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    rounds: bool = False  # Whether a float64 array may be rounded to float32. A single number always may.
    default: np.ndarray | None = None  # What stands in where a dict lacks the value, or has None.


# A plan has a row for each wanted value. These come first, then its shape, and then for each subscript of its route
# the key, the place or -1, and the length that the container must have or -1.
_KIND, _ITEMSIZE, _SCALAR_TYPE, _NBYTES, _ROUNDS, _DEFAULT, _NDIM, _DEPTH, _SHAPE = range(9)


class Plan:
    """The values that are wanted of an item. `lengths` says how many entries some containers must have, by route."""

    __slots__ = ("lengths", "table", "wanted")

    def __init__(self, wanted: Sequence[Wanted], lengths: Mapping[Route, int]) -> None:
        self.wanted, self.lengths = wanted, lengths  # This keeps alive the objects whose addresses the table has.
        rows = []
        for route, dtype, shape, rounds, default in wanted:
            row = [ord(dtype.kind), dtype.itemsize, id(dtype.type), dtype.itemsize * math.prod(shape)]
            row += rounds and dtype == np.float32, 0 if default is None else id(default), len(shape), len(route), *shape
            for depth, key in enumerate(route):
                row += id(key), key if type(key) is int and 0 <= key < 2**31 else -1, lengths.get(route[:depth], -1)
            rows.append(row)
        self.table = np.zeros((len(rows), max(map(len, rows), default=0)), np.int64)
        for target, row in zip(self.table, rows):
            target[: len(row)] = row

    @classmethod
    def of_all(cls, wanted: Sequence[Wanted]) -> "Plan":
        """The plan for an item that must hold these values, and nothing else."""
        routes = {each.route[: depth + 1] for each in wanted for depth in range(len(each.route))}
        return cls(wanted, Counter(route[:-1] for route in routes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.wanted, self.lengths)


# Where things lie, in bytes from an object's start.
_BODY = object.__basicsize__  # What follows the header. A numpy scalar has its value there.
_TYPE = _BODY - 8
_ND, _DIMENSIONS, _DESCR, _FLAGS = (_BODY + offset for offset in (8, 16, 40, 48))  # Of `PyArrayObject`.
_DESCR_KIND, _DESCR_ORDER, _DESCR_SIZE = _BODY + 8, _BODY + 10, _BODY + 24  # Of `PyArray_Descr`.
_READABLE, _WRITABLE = 0x101, 0x501  # An array's flags: contiguous and aligned, and with those writeable.

_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_FLOAT, _INTEGER, _BOOL = map(ord, "fib")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
SMALL_BYTES = 1 << 18  # Up to this size, an item is copied without letting other threads run.

_dict, _ordered_dict, _list, _tuple = map(address_constant, (dict, OrderedDict, list, tuple))
_ndarray, _float, _float64, _int, _bool = map(address_constant, (np.ndarray, float, np.float64, int, bool))
_none = address_constant(None)
length_of = c_function(ctypes.pythonapi.PyObject_Size, 1)
_dict_entry = c_function(ctypes.pythonapi.PyDict_GetItem, 2)
_list_entry = c_function(ctypes.pythonapi.PyList_GetItem, 2)
_tuple_entry = c_function(ctypes.pythonapi.PyTuple_GetItem, 2)
_as_integer = c_function(ctypes.pythonapi.PyLong_AsLongLongAndOverflow, 2)
_as_float = c_function(ctypes.pythonapi.PyFloat_AsDouble, 1, returns_float=True)


@inlined
def _type_of(value: int) -> int:
    return load(value + _TYPE)


@inlined
def _is_sequence(value: int) -> bool:
    return _type_of(value) == _list() or _type_of(value) == _tuple()


@inlined
def entry_of(sequence: int, place: int) -> int:
    """Returns an entry of a list or a tuple, which must have it."""
    return _list_entry(sequence, place) if _type_of(sequence) == _list() else _tuple_entry(sequence, place)


@inlined
def data_of(array: int) -> int:
    return load(array + ARRAY_DATA)


@kernel
def _find(wanted: int, item: int) -> int:
    """Returns the value at the end of a route, or 0. `wanted` is the address of a plan's row."""
    subscript = wanted + 8 * (_SHAPE + _field(wanted, _NDIM))
    for _ in range(_field(wanted, _DEPTH)):
        key, place, length = _field(subscript, 0), _field(subscript, 1), _field(subscript, 2)
        is_dict = _type_of(item) == _dict() or _type_of(item) == _ordered_dict()
        if not (is_dict or (_is_sequence(item) and 0 <= place < length_of(item))):
            return 0
        if length >= 0 and length_of(item) != length:
            return 0
        item = _dict_entry(item, key) if is_dict else entry_of(item, place)
        if item == 0 or item == _none():
            return _field(wanted, _DEFAULT)
        subscript += 8 * 3
    return item


@inlined
def _field(wanted: int, field: int) -> int:
    return load(wanted + 8 * field)


@inlined
def _row_of(plan: np.ndarray, column: int) -> Any:
    return np.int64(plan.ctypes.data) + column * plan.strides[0]


@inlined
def row_bytes(plan: np.ndarray, column: int) -> int:
    return plan[column, _NBYTES]


@kernel
def _rows_in(wanted: int, array: int, leading: int, flags: int) -> int:
    """Returns the rows of an array with the wanted shape behind `leading` dimensions, which are 0 or 1. Or else -1."""
    if _type_of(array) != _ndarray() or numbers_at(array + _FLAGS, 1, np.int32)[0] & flags != flags:
        return -1
    if numbers_at(array + _ND, 1, np.int32)[0] != leading + _field(wanted, _NDIM):
        return -1
    dimensions = load(array + _DIMENSIONS)
    for axis in range(_field(wanted, _NDIM)):
        if _field(dimensions, leading + axis) != _field(wanted, _SHAPE + axis):
            return -1
    return _field(dimensions, 0) if leading else 1


@inlined
def _has_dtype(array: int, kind: int, itemsize: int) -> bool:
    descr = load(array + _DESCR)
    letters = numbers_at(descr, _DESCR_SIZE, np.uint8)
    return letters[_DESCR_KIND] == kind and load(descr + _DESCR_SIZE) == itemsize and letters[_DESCR_ORDER] != _SWAPPED


@inlined
def _has_own_dtype(wanted: int, array: int) -> bool:
    return _has_dtype(array, _field(wanted, _KIND), _field(wanted, _ITEMSIZE))


@kernel
def _copy_array(wanted: int, array: int, rows: int, target: int) -> bool:
    size = rows * _field(wanted, _NBYTES)
    if _has_own_dtype(wanted, array):
        copy_memory(target, data_of(array), size)
        return True
    if not (_field(wanted, _ROUNDS) and _has_dtype(array, _FLOAT, 8)):
        return False
    exact, rounded = numbers_at(data_of(array), size // 4, np.float64), numbers_at(target, size // 4, np.float32)
    overflows = False
    for i in range(size // 4):
        rounded[i] = exact[i]
        overflows |= _overflows(exact[i])
    return not overflows


@inlined
def _overflows(number: float) -> bool:
    return (abs(number) > _LARGEST_FLOAT32) & (abs(number) < np.inf)


@kernel
def _copy_row(wanted: int, value: int, target: int) -> bool:
    """Copies one row, which is an array or a number."""
    own_type, kind, itemsize = _type_of(value), _field(wanted, _KIND), _field(wanted, _ITEMSIZE)
    if own_type == _ndarray() or _field(wanted, _NDIM):
        return _rows_in(wanted, value, 0, _READABLE) == 1 and _copy_array(wanted, value, 1, target)
    if own_type == _field(wanted, _SCALAR_TYPE):
        copy_memory(target, value + _BODY, itemsize)
        return True

    if own_type == _float() or own_type == _float64():
        number = _as_float(value)
    elif own_type == _int() or own_type == _bool():
        whole, too_large = _whole_number(value)
        if too_large:
            return False
        if kind == _INTEGER and itemsize == 8:
            numbers_at(target, 1, np.int64)[0] = whole
            return True
        if kind == _BOOL and 0 <= whole <= 1:
            numbers_at(target, 1, np.uint8)[0] = whole
            return True
        number = np.float64(whole)
    else:
        return False

    if kind == _FLOAT and itemsize == 4 and not _overflows(number):
        numbers_at(target, 1, np.float32)[0] = number
        return True
    if kind == _FLOAT and itemsize == 8:
        numbers_at(target, 1, np.float64)[0] = number
        return True
    return False


@inlined
def _whole_number(value: int) -> tuple[int, int]:
    """Returns a Python int, and whether it is too large for 64 bits."""
    too_large = new_word()
    return _as_integer(value, too_large), load(too_large)


@kernel
def _copy_column(wanted: int, item: int, is_list_of_rows: bool, count: int, target: int) -> bool:
    """Copies `count` rows of one value. Either the item holds all as an array, a list or a tuple, or it lists items."""
    rows = item if is_list_of_rows else _find(wanted, item)
    if rows == 0:
        return False
    if not _is_sequence(rows):
        return _rows_in(wanted, rows, 1, _READABLE) == count and _copy_array(wanted, rows, count, target)
    if length_of(rows) != count:
        return False
    for i in range(count):
        row = _find(wanted, entry_of(rows, i)) if is_list_of_rows else entry_of(rows, i)
        if row == 0 or not _copy_row(wanted, row, target + i * _field(wanted, _NBYTES)):
            return False
    return True


@kernel_with_gil
def copy_values(plan: np.ndarray, item: int, is_list_of_rows: bool, count: int, columns: int, start: int) -> bool:
    """Copies `count` rows of the wanted values into a list of arrays, from their row `start` on.

    With `is_list_of_rows`, `item` is a list or a tuple with an item for each row. If it returns False, it has declined
    a value, and may have written the others.
    """
    if length_of(columns) < len(plan):
        raise ValueError("each wanted value needs a column")
    for c in range(len(plan)):  # noqa: SIM110
        if not copy_value(plan, c, item, is_list_of_rows, count, entry_of(columns, c), start):
            return False
    return True


@inlined
def copy_value(plan: np.ndarray, c: int, item: int, is_list_of_rows: bool, count: int, column: int, start: int) -> bool:
    """As `copy_values`, for the plan's value number `c` and its column."""
    wanted = _row_of(plan, c)
    if _rows_in(wanted, column, 1, _WRITABLE) < start + count or not _has_own_dtype(wanted, column):
        raise ValueError("a column has no room for the wanted value")
    return _copy_column(wanted, item, is_list_of_rows, count, data_of(column) + start * row_bytes(plan, c))


@kernel_with_gil
def are_columns(plan: np.ndarray, values: int, count: int) -> bool:
    """Whether a list or a tuple has for each wanted value a plain array of `count` rows, in its very dtype."""
    if length_of(values) != len(plan):
        return False
    for c in range(len(plan)):
        wanted, value = _row_of(plan, c), entry_of(values, c)
        if _rows_in(wanted, value, 1, _WRITABLE) != count or not _has_own_dtype(wanted, value):
            return False
    return True


@kernel_with_gil
def count_rows(plan: np.ndarray, item: int, is_list_of_rows: bool) -> int:
    """Returns the rows that an item has, going by its first value, or -1."""
    rows = item if is_list_of_rows else _find(_row_of(plan, 0), item)
    if rows == 0:
        return -1
    return length_of(rows) if _is_sequence(rows) else _rows_in(_row_of(plan, 0), rows, 1, _READABLE)


@kernel_with_gil
def find_values(plan: np.ndarray, item: int, is_list_of_rows: bool, width: int) -> tuple[np.ndarray, int]:
    """For other kernels: the handles of a small item's values, and its rows, or 0 if it has declined the item.

    The handles keep alive the values that it had to convert. `width` is at least the bytes of a row.
    """
    count = count_rows(plan, item, is_list_of_rows)
    count = count if 0 < count * width <= SMALL_BYTES else 0
    # The handles come first, and then room for the values that must be converted, each at a multiple of 8 bytes.
    scratch = np.empty(2 * len(plan) + 1 + count * width // 8, np.int64)
    handles = scratch[: len(plan) + 1]
    free: Any = np.int64(scratch.ctypes.data) + 8 * len(handles)
    handles[-1] = ADDRESSES
    for c in range(len(plan) if count else 0):
        wanted = _row_of(plan, c)
        value = 0 if is_list_of_rows else _find(wanted, item)
        if value and _rows_in(wanted, value, 1, _READABLE) == count and _has_own_dtype(wanted, value):
            handles[c] = data_of(value)
        elif _copy_column(wanted, item, is_list_of_rows, count, free):
            handles[c] = free
            free += (count * row_bytes(plan, c) + 7) // 8 * 8
        else:
            return handles, 0
    return handles, count


@kernel_with_gil
def append_values(
    plan: np.ndarray, item: int, is_list_of_rows: bool, table: np.ndarray, counters: np.ndarray, columns: np.ndarray
) -> tuple[int, int]:
    """Appends a small item to a table as `memory.append` does. Returns the range of its serial numbers.

    If that is empty, it has declined the item, and has changed nothing.
    """
    handles, count = find_values(plan, item, is_list_of_rows, table.shape[1])
    first = append(table, counters, columns, handles, count) if count else 0
    return first, first + count
