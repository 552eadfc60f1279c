"""A stepper's argument `hidden`: the recurrent state at the start of an episode."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.layout import Key, as_tensor, flatten, key_path
from ..core.steps import next_key


def hidden_leaves(hidden: Any, policy: Any) -> dict[Key, Tensor]:
    """Returns `hidden` as tensors by key. A tuple of tensors, such as an LSTM's `(h, c)`, has the keys "0" and "1"."""
    leaves: dict[Key, Tensor] = {}
    for key, leaf in ({} if hidden is None else flatten({"hidden": hidden})).items():
        if not _holds_arrays(leaf):
            leaves[key] = as_tensor(key, leaf)
        elif (stacked := _stacked_for(policy, key, leaf)) is not None:
            leaves[key] = stacked
        else:
            leaves |= {part: as_tensor(part, value) for part, value in flatten({key: _by_place(leaf)}).items()}
    return leaves


def _holds_arrays(value: Any) -> bool:
    """Whether the value is a tuple or list of tensors, and not one of numbers."""
    is_sequence = isinstance(value, tuple | list)
    return is_sequence and any(isinstance(part, Tensor | np.ndarray) or _holds_arrays(part) for part in value)


def _by_place(value: Any) -> Any:
    return {str(place): _by_place(part) for place, part in enumerate(value)} if _holds_arrays(value) else value


def _stacked_for(policy: Any, key: Key, parts: Any) -> Tensor | None:
    """A policy that names none of a tuple's parts is given them stacked into one tensor, if they can be."""
    first, second = (*key_path(key), "0"), (*key_path(key), "1")
    if any(key_path(name)[: len(first)] == first for name in getattr(policy, "in_keys", ())):
        return None
    try:
        stacked = as_tensor(key, parts)
    except TypeError:
        return None
    warnings.warn(
        f"{key!r} is a {type(parts).__name__} of tensors, which are stacked: the policy gets one tensor with lanes "
        f"first, in which a lane has the shape {list(stacked.shape)}. To keep them apart, have the policy read {first} "
        f"and {second} and write {next_key(first)} and {next_key(second)}. If one tensor is meant, use torch.stack",
        stacklevel=6,
    )
    return stacked


def check_next_hidden(hidden: dict[Key, Tensor], extras: Mapping[Key, Tensor]) -> None:
    for key, leaf in hidden.items():
        written = extras.get(next_key(key))
        if written is None or (written.shape, written.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"policy must write {next_key(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
            )
