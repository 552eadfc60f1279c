"""Looks for NaN and inf in columns of floats."""

from typing import Any

import numpy as np

from .jit import inlined, kernel
from .memory import address_in, numbers_at


@kernel
def are_finite(handles: bytes, columns: np.ndarray, rows: int) -> bool:
    """Whether some columns have no NaN or inf. Each is given by its place, its floats' size and a row's count."""
    has_others = False
    for c in range(len(columns)):
        address, count = address_in(handles, columns[c, 0]), rows * columns[c, 2]
        if columns[c, 1] == 4:
            has_others |= _has_full_exponent(numbers_at(address, count, np.uint32), np.uint32(0x7F80_0000))
        elif columns[c, 1] == 8:
            has_others |= _has_full_exponent(numbers_at(address, count, np.uint64), np.uint64(0x7FF0 << 48))
        else:
            has_others |= _has_full_exponent(numbers_at(address, count, np.uint16), np.uint16(0x7C00))
    return not has_others


@inlined
def _has_full_exponent(words: np.ndarray, exponent: Any) -> bool:
    found = words.dtype.type(0)
    for i in range(len(words)):
        found = words.dtype.type(found | (words.dtype.type(words[i] & exponent) == exponent))
    return found != 0
