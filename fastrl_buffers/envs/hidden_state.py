"""A stepper's argument `hidden`: the recurrent state at the start of an episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.layout import Key, as_tensor, flatten
from ..core.steps import next_key


def hidden_leaves(hidden: Any) -> dict[Key, Tensor]:
    """Returns `hidden` as tensors by key. A tuple of tensors, such as an LSTM's `(h, c)`, has the keys "0" and "1"."""
    leaves = {} if hidden is None else flatten({"hidden": hidden})
    by_place = flatten({key: _by_place(leaf) for key, leaf in leaves.items()})
    return {key: as_tensor(key, leaf) for key, leaf in by_place.items()}


def _holds_arrays(value: Any) -> bool:
    """Whether the value is a tuple or list of tensors, and not one of numbers."""
    is_sequence = isinstance(value, tuple | list)
    return is_sequence and any(isinstance(part, Tensor | np.ndarray) or _holds_arrays(part) for part in value)


def _by_place(value: Any) -> Any:
    return {str(place): _by_place(part) for place, part in enumerate(value)} if _holds_arrays(value) else value


def check_next_hidden(hidden: dict[Key, Tensor], extras: Mapping[Key, Tensor]) -> None:
    for key, leaf in hidden.items():
        written = extras.get(next_key(key))
        if written is None or (written.shape, written.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"policy must write {next_key(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
            )
