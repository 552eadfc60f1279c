"""Completes the arrays of one recorded episode into the rows of the step stream."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.leaves import Key, as_array, flatten, keys_under
from ..core.steps import FLAGS, IDS, next_key


def complete_steps(arrays: Mapping[Any, Any], length: int) -> dict[Key, Any]:
    """Adds what an episode of `length` steps lacks: `next_obs`, a reward of 0, and the flags.

    With one more observation than steps, that is the final one. Otherwise the last `next_obs` repeats `obs`, under
    `final_obs_missing`. The last step is truncated if it has no flag, and nothing shows that the episode went on.
    """
    leaves = {key: as_array(key, leaf) for key, leaf in flatten(arrays).items() if key not in IDS}
    is_last = np.zeros(length, np.bool_)
    is_last[-1:] = True
    is_cut_off = "truncated" not in leaves
    for key in keys_under(leaves, "obs"):
        values = leaves[key]
        if next_key(key) not in leaves and values.ndim:
            if len(values) == length:
                values = np.concatenate([values, values[-1:]])
                leaves["final_obs_missing"], is_cut_off = is_last, True
            leaves[key], leaves[next_key(key)] = values[:-1], values[1:].copy()

    zeros = np.zeros(length, np.bool_)
    reward = leaves.get("reward", zeros)
    leaves["reward"] = (reward[:, 0] if reward.shape[1:] == (1,) else reward).astype(np.float32)
    for name in FLAGS:
        flags = leaves.get(name, zeros)
        leaves[name] = (flags[:, 0] if flags.shape[1:] == (1,) else flags).astype(np.bool_)
    for key, leaf in leaves.items():
        if leaf.shape[:1] != (length,) or (key in FLAGS and leaf.ndim > 1):
            raise ValueError(f"{key!r} has the shape {list(leaf.shape)}, but the episode has {length} steps")
    if is_cut_off:
        leaves["truncated"] |= is_last & ~leaves["terminated"]
    return leaves
