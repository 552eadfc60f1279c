"""Turns what users hand to `add` and `add_one` into leaves with a row dimension, and Python's numbers into tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, as_tensor, flatten, nest
from ..core.ragged import Ragged, is_text
from .argument_checks import as_integers

_NUMBERS = (int, float, np.number, np.bool_)


def one_row(row: Any, values: dict[str, Any]) -> Any:
    """Returns the row that the arguments of `add_one` stand for."""
    if row is None and values:
        return values
    if not isinstance(row, Mapping | TensorDictBase):
        raise TypeError(f"add_one takes a row as keywords, a mapping or a TensorDict, not {type(row).__name__}")
    if isinstance(row, TensorDictBase) and row.batch_size:
        raise ValueError(f"add_one takes one row, but this TensorDict has the batch_size {list(row.shape)}; use add")
    if twice := values.keys() & row.keys():
        raise TypeError(f"add_one was given {min(twice)!r} both in the row and as a keyword; leave one out")
    return {**row, **values} if values else row


def as_batch(row: Mapping[Any, Any], layout: Layout | None) -> dict[str, Any]:
    """Returns one row as a batch of one. Its numbers get the dtypes of the buffer's `layout`, or of a new one."""
    leaves = flatten(row)
    while tuples := [key for key, leaf in leaves.items() if _is_of_a_tuple_space(key, leaf, layout)]:
        leaves = flatten(leaves | {key: {str(i): part for i, part in enumerate(leaves[key])} for key in tuples})
    for key, leaf in leaves.items():
        if _is_plain_entry(key, leaf, layout):
            leaves[key] = _as_entries(key, [leaf], layout)
        else:
            leaves[key] = _as_column(key, [leaf], layout) if _is_numbers(leaf) else as_tensor(key, leaf)[None]
    return nest(leaves)


def batch_leaves(steps: Any, layout: Layout | None) -> tuple[dict[Key, Any], int]:
    """Returns the leaves of `add`'s argument and their rows. `layout` is the buffer's, or None for a new buffer."""
    if isinstance(steps, TensorDictBase) and not steps.batch_size:
        raise _one_row_error("its batch_size is []", "or give it batch_size=[rows]")
    if type(steps) is not dict and (isinstance(steps, TensorDictBase) or not isinstance(steps, Mapping)):
        return leaves_and_count(steps)
    leaves = flatten(steps)
    for key, leaf in leaves.items():
        if isinstance(leaf, np.ndarray) and leaf.dtype == object and leaf.ndim == 1:  # As `sample_numpy` gives it.
            leaf = list(leaf) if _is_plain_entry(key, leaf, layout) else leaf
        if not isinstance(leaf, np.ndarray | Tensor):
            if isinstance(leaf, list | tuple) and _is_plain_entry(key, leaf, layout):
                leaf = leaves[key] = _as_entries(key, leaf, layout)
            elif is_text(leaf):
                leaf = leaves[key] = as_tensor(key, leaf)
            elif _is_numbers(leaf):
                leaf = leaves[key] = _as_column(key, leaf, layout)
            elif isinstance(leaf, list | tuple) and all(isinstance(row, Tensor) for row in leaf):
                leaf = leaves[key] = _stacked(key, leaf)
        if getattr(leaf, "ndim", 1) == 0:
            raise _one_row_error(f"{key!r} is a scalar", "or give every key a first dimension that counts rows")
    if layout and all(getattr(leaves.get(key), "shape", None) == shape for key, (_, shape) in layout.fields.items()):
        raise _one_row_error("each key has the shape of one", "or give every key a first dimension")
    return leaves_and_count(leaves)


def with_entries(values: Any, index: Any, layout: Layout | None) -> Any:
    """Returns the `values` of an update, with a Ragged for each key that has plain entries in the shape of `index`."""
    if (
        layout is None
        or not layout.ragged_keys
        or isinstance(values, TensorDictBase)
        or not isinstance(values, Mapping)
    ):
        return values
    leaves, rows = flatten(values), as_integers("index", index).shape or (1,)
    for key, leaf in leaves.items():
        if _is_plain_entry(key, leaf, layout) and _is_list(leaf):
            entries, shape = [leaf], rows + layout.fields[key].shape
            for size in shape:
                if not all(_is_list(part) and len(part) == size for part in entries):
                    raise ValueError(f"{key!r} needs lists of the shape {list(shape)}, with an entry for each index")
                entries = [entry for part in entries for entry in part]
            leaves[key] = _as_entries(key, entries, layout).reshape(shape)
    return nest(leaves)


def _is_list(value: Any) -> bool:
    """An array of objects, as `sample_numpy` gives it, is one too."""
    return isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    )


def _is_plain_entry(key: Key, value: Any, layout: Layout | None) -> bool:
    """Whether the value is of a key that the buffer stores as ragged numbers, and is no Ragged yet."""
    return layout is not None and key in layout.ragged_keys and type(value) is not Ragged and not is_text(value)


def _as_entries(key: Key, entries: Any, layout: Any) -> Tensor:
    """Numbers in lists take their column's dtype."""
    try:
        return Ragged(
            [_as_column(key, each, layout) if _is_numbers(each) else as_tensor(key, each) for each in entries]
        )
    except ValueError as error:
        raise ValueError(f"{key!r} is stored as {layout.fields[key]}, and {error}") from None


def _is_of_a_tuple_space(key: Key, value: Any, layout: Layout | None) -> bool:
    """Such a value nests as a stepper's does. In a new buffer, a tuple of mere numbers is taken for a vector."""
    if not isinstance(value, tuple) or not value:
        return False
    return not _is_numbers(value) or not all(map(np.isscalar, value)) if layout is None else key not in layout.fields


def _one_row_error(cause: str, other_remedy: str) -> ValueError:
    return ValueError(f"add takes a batch of rows, but {cause}; pass a single row to add_one, {other_remedy}")


def _is_numbers(value: Any) -> bool:
    """Whether it is a number or lists of them, as opposed to an array, which has a dtype of its own."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, _NUMBERS) or (isinstance(value, list | tuple) and not value)


def _stacked(key: Key, rows: Any) -> Tensor:
    try:
        return torch.stack([as_tensor(key, row) for row in rows])
    except RuntimeError as error:
        raise ValueError(
            f"{key!r} lists rows that differ ({error}); make them alike, or give fb.Ragged(rows)"
        ) from None


def _as_column(key: Key, numbers: Any, layout: Layout | None) -> Tensor:
    """Gives numbers their column's dtype. In a new buffer, Python's floats become float32, and so does any reward."""
    given = as_tensor(key, numbers)
    if layout is not None and key in layout.fields:
        dtype = layout.fields[key].dtype
    else:
        dtype = torch.float32 if given.dtype is torch.float64 or key == "reward" else given.dtype
    if dtype is given.dtype or given.is_complex():
        return given
    column = given.to(dtype)
    misfits = column.isinf() != given.isinf() if dtype.is_floating_point else column.to(given.dtype) != given
    if misfits.any():
        raise TypeError(
            f"{key!r} holds {given[misfits][0].item()}, which does not fit its column's {dtype}; the first row fixes "
            "that dtype, so give it there as a float, or as an array of a wider dtype"
        )
    return column
