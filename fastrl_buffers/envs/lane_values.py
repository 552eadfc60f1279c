"""Values `[lanes, ...]` that are kept from step to step. Each is an array, or a tensor where numpy cannot hold it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import as_signed, send
from ..core.leaves import Key, as_tensor, take_rows
from ..core.ragged import Ragged, empty_entries

Lanes = np.ndarray | None  # The positions of some lanes in rising order, or None for all lanes.
Leaves = dict[Key, Any]


def copy_of(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value.clone()


def tensor_copy(value: Any) -> Tensor:
    return torch.from_numpy(value.copy()) if type(value) is np.ndarray else value.clone()


def zeros_for(lanes: int, rows: Any) -> Any:
    """Returns zeros or empty entries `[lanes, ...]`, like these rows in all but their count."""
    shape = (lanes, *rows.shape[1:])
    if type(rows) is Ragged:
        return empty_entries(rows.kind, shape, rows.device)
    return rows.new_zeros(shape) if isinstance(rows, Tensor) else np.zeros(shape, rows.dtype)


def joined_in_time(*parts: Any) -> Any:
    """Concatenates values `[lanes, time, ...]`."""
    return np.concatenate(parts, 1) if type(parts[0]) is np.ndarray else torch.cat(parts, 1)


def where_lanes(mask: Any, chosen: Any, others: Any) -> Any:
    """Returns a copy of `others` with `chosen` in the lanes of the mask. `chosen` is broadcast, and may be 0."""
    if type(others) is np.ndarray:
        result = others.copy()
        if np.count_nonzero(mask):
            np.copyto(result, chosen, "unsafe", mask.reshape(-1, *[1] * (others.ndim - 1)))
        return result
    mask = send(mask, others.device).view(-1, *[1] * (others.ndim - 1))
    if type(others) is Ragged:
        return torch.where(
            mask, chosen if isinstance(chosen, Tensor) else empty_entries(others.kind, (), others.device), others
        )
    chosen = chosen if isinstance(chosen, Tensor) else others.new_zeros(())
    return torch.where(mask, as_signed(chosen), as_signed(others)).view(others.dtype).contiguous()


def take(leaves: Leaves, lanes: Lanes) -> Leaves:
    """Returns copies of the lanes' rows."""
    if lanes is None:
        return {key: copy_of(leaf) for key, leaf in leaves.items()}
    return {
        key: leaf.take(lanes, 0) if type(leaf) is np.ndarray else take_rows(leaf, send(lanes, leaf.device))
        for key, leaf in leaves.items()
    }


def with_rows(leaves: Leaves, lanes: Lanes, rows: Leaves, num_lanes: int) -> Leaves:
    """Returns the leaves with these rows in the lanes. A key that they lacked has zeros in the other lanes."""
    if lanes is None:
        return take(rows, None)
    merged: Leaves = {}
    for key, new in rows.items():
        old = leaves.get(key)
        if old is None:
            old = zeros_for(num_lanes, new)
        if type(old) is not type(new):
            old, new = as_tensor(key, old), as_tensor(key, new)
        if (old.shape[1:], old.dtype, type(old)) != (new.shape[1:], new.dtype, type(new)):
            raise ValueError(f"policy gave {key!r} another shape or dtype than before; keep them alike")
        if type(old) in (np.ndarray, Ragged):
            merged[key] = copy_of(old)
            merged[key][lanes] = new
        else:
            merged[key] = as_signed(old).index_put((send(lanes, new.device),), as_signed(new)).view(new.dtype)
    return merged
