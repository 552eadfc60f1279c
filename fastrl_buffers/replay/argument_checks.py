"""Checks of the `index`, `error` and `values` that users hand to a buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.layout import Key, as_array, as_tensor, flatten
from ..kernels.sumtree import unissued
from .units import Unit

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def check_index(index: Any, dimensions: int) -> np.ndarray:
    """`index` as contiguous int64, with at least one dimension and at most `dimensions`. It may share its memory."""
    array = as_array("index", index)
    if array.ndim > dimensions:
        allowed = "one dimension" if dimensions == 1 else "one or two dimensions"
        raise ValueError(f"index must have {allowed}, like a sample's 'index', not the shape {list(array.shape)}")
    if array.dtype is _INT64 and array.ndim and array.flags.c_contiguous:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"index must hold integers, like a sample's 'index', not {array.dtype}")
    return array.astype(np.int64, "C") if array.ndim else np.array([array], np.int64)


def dimensions_under(unit: Unit | None) -> int:
    """How many dimensions a sample's `index` has under this unit: `[batch]`, or `[batch, time]`."""
    return 1 if unit is None or unit._fb_start_step is None else 2


def require_issued(serials: np.ndarray, written: int) -> None:
    """Raises unless each serial number is that of a row that was once added."""
    place = unissued(serials, written)
    if place >= 0:
        wrong = serials.flat[place]
        remedy = "pass a sample's 'index'" if wrong >= 0 else "a Mixer's indices go back to the Mixer"
        raise IndexError(f"index {wrong} was never issued: this buffer has been given {written} rows; {remedy}")


def serials_at(position: int | slice, oldest: int, written: int) -> np.ndarray:
    """The serial numbers that `buffer[position]` stands for, in a buffer that holds the rows `oldest:written`."""
    if not isinstance(position, slice) and not (hasattr(position, "__index__") and np.ndim(position) == 0):
        raise TypeError(f"a buffer's position must be an integer or a slice, not {type(position).__name__}")
    try:
        chosen = range(oldest, written)[position]
    except IndexError:
        raise IndexError(f"position {position} is outside a buffer of {written - oldest} rows") from None
    return np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else np.array([chosen])


def check_errors(error: Any, count: int) -> np.ndarray:
    """One error for each of `count` rows or sequences, as contiguous float32 or float64. It may share their memory."""
    array = as_array("error", error)
    if array.dtype is _FLOAT32 and array.shape == (count,) and array.flags.c_contiguous:
        return array
    if array.shape not in ((count,), (count, 1)) and (array.ndim or count != 1):
        raise ValueError(
            f"error needs one number for each of {count} rows or sequences, but has shape {list(array.shape)}"
        )
    if array.dtype.kind not in "fiu":
        raise TypeError(f"error must hold real numbers, not {array.dtype}")
    return array.astype(np.float64).ravel()


def without_padding(serials: np.ndarray, start: int) -> np.ndarray:
    """Serial numbers `[batch, time]`, with -1 in place of the padding, which repeats its neighbour nearer the start."""
    repeats = serials[:, 1:] == serials[:, :-1]
    return np.where(np.insert(repeats, start, False, axis=1), -1, serials)


def check_values(values: Mapping[Any, Any], shape: tuple[int, ...]) -> dict[Key, Any]:
    """The leaves of `values`, each of which must start with the index's `shape`."""
    if not isinstance(values, Mapping | TensorDictBase):
        raise TypeError(f"values must be a TensorDict or a mapping of arrays, not {type(values).__name__}")
    leaves = {key: as_tensor(key, leaf) for key, leaf in flatten(values).items()}
    for key, leaf in leaves.items():
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(f"{key!r} has shape {list(leaf.shape)}, but must start with index's {list(shape)}")
    return leaves
