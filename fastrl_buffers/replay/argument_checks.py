"""Checks of the `index`, `error` and `values` that users hand to a buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_int
from ..core.leaves import Key, as_array, as_tensor, flatten
from ..kernels.sumtree import unissued

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class UnknownKey(ValueError):
    def __init__(self, key: Key, present: list[Key], owner: str = "the buffer") -> None:
        super().__init__(key, present, owner)

    def of_buffer(self, number: int) -> "UnknownKey":
        """Returns the same error, which says which of a Mixer's buffers lacks the key."""
        return UnknownKey(self.args[0], self.args[1], f"buffer {number}")

    def __str__(self) -> str:
        key, present, owner = self.args
        return f"keys names {key!r}, but {owner} has only {present}"


def check_batch_shape(batch_size: Any) -> tuple[int, ...]:
    """A `batch_size`, which is one number or the pair `(updates, batch)`, as a shape."""
    if not isinstance(batch_size, tuple | list):
        return (check_int("batch_size", batch_size),)
    if len(batch_size) not in (1, 2):
        raise ValueError(f"batch_size must be a number or the pair (updates, batch), not {batch_size!r}")
    return tuple(check_int("batch_size", size) for size in batch_size)


def as_integers(name: str, value: Any) -> np.ndarray:
    """`value` as contiguous int64 of any shape. It may share its memory."""
    array = np.arange(value.start, value.stop, value.step) if type(value) is range else as_array(name, value)
    if array.dtype is _INT64 and array.flags.c_contiguous:
        return array
    if array.dtype.kind not in "iu" and array.size:
        example = ", like a sample's 'index'" if name == "index" else ""
        raise TypeError(f"{name} must hold integers{example}, not {array.dtype}")
    return array.astype(np.int64, "C")


def check_index(index: Any, dimensions: int) -> np.ndarray:
    """`index` as contiguous int64, with at least one dimension and at most `dimensions`. It may share its memory."""
    array = as_integers("index", index)
    if array.ndim > dimensions:
        allowed = "one dimension" if dimensions == 1 else "one or two dimensions"
        raise ValueError(f"index must have {allowed}, like a sample's 'index', not the shape {list(array.shape)}")
    return array if array.ndim else array.reshape(1)


def as_one_batch(index: Any, per_entry: Any, dimensions: int) -> tuple[np.ndarray, Any]:
    """As `check_index`. That of a sample `(updates, batch)` becomes one batch, and so do its errors or its values."""
    array = as_integers("index", index)
    if array.ndim == dimensions + 1:
        batches = array.shape[:2]
        if isinstance(per_entry, Mapping | TensorDictBase):
            leaves = check_values(per_entry, array.shape)
            return array.reshape(-1, *array.shape[2:]), {key: leaf.flatten(0, 1) for key, leaf in leaves.items()}
        errors = as_array("error", per_entry)
        if errors.shape in (batches, (*batches, 1)):
            return array.reshape(-1, *array.shape[2:]), errors.reshape(-1)
    return (array if 0 < array.ndim <= dimensions else check_index(array, dimensions)), per_entry


def check_shift(index: Any, steps: Any) -> list[np.ndarray]:
    """The arguments of `shift`, broadcast to one shape."""
    arrays = as_integers("index", index), as_integers("steps", steps)
    try:
        return [array.copy() for array in np.broadcast_arrays(*arrays)]
    except ValueError:
        raise ValueError(
            f"steps must be a number, or one for each row, but it has shape {list(arrays[1].shape)} and index "
            f"{list(arrays[0].shape)}"
        ) from None


def require_issued(serials: np.ndarray, written: int) -> None:
    """Raises unless each serial number is that of a row that was once added."""
    if unissued(serials, written) >= 0:
        require_held(serials.ravel(), serials.ravel(), 0, written)


def require_held(serials: np.ndarray, index: np.ndarray, oldest: int, written: int) -> None:
    """Raises unless these rows are held. `index` is what the user calls them."""
    place = unissued(serials - oldest, written - oldest)
    if place < 0:
        return
    if 0 <= serials[place] < oldest:
        raise IndexError(f"index {index[place]} has left the buffer; `indices` lists the rows that it holds")
    remedy = "pass a sample's 'index'" if serials[place] >= 0 else "a Mixer's indices go back to the Mixer"
    raise IndexError(f"index {index[place]} was never issued: this buffer has been given {written} rows; {remedy}")


def serials_at(position: Any, oldest: int, written: int) -> np.ndarray:
    """The serial numbers that `buffer[position]` stands for, in a buffer that holds the rows `oldest:written`."""
    if isinstance(position, slice):
        return as_integers("position", range(oldest, written)[position])
    if isinstance(position, int):  # It may be too large for an array.
        positions = np.array(int(position))
    elif isinstance(position, Tensor | np.ndarray | np.integer | list | range):
        positions = as_integers("a buffer's position", position)
    elif hasattr(position, "__index__"):
        positions = np.array(position.__index__())
    else:
        kind = type(position).__name__
        raise TypeError(f"a buffer's position must be an integer or a slice, or a tensor of integers, not {kind}")
    count = written - oldest
    is_outside = (positions < -count) | (positions >= count)
    if np.any(is_outside):
        raise IndexError(f"position {positions[is_outside].flat[0]} is outside a buffer of {count} rows")
    return np.array(oldest + positions + count * (positions < 0))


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
    if np.count_nonzero(repeats):
        return np.where(np.insert(repeats, start, False, axis=1), -1, serials)
    return serials


def check_values(values: Mapping[Any, Any], shape: tuple[int, ...]) -> dict[Key, Any]:
    """The leaves of `values`, each of which must start with the index's `shape`."""
    if type(values) is not dict and not isinstance(values, Mapping | TensorDictBase):
        raise TypeError(f"values must be a TensorDict or a mapping of arrays, not {type(values).__name__}")
    leaves = {key: as_tensor(key, leaf) for key, leaf in flatten(values).items()}
    for key, leaf in leaves.items():
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(f"{key!r} has shape {list(leaf.shape)}, but must start with index's {list(shape)}")
    return leaves
