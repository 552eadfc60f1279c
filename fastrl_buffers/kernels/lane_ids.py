"""The counters of a fixed set of lanes. `ids` is int64 `[3, lanes]`: env, episode and step.

A lane is `waiting` from the end of an episode until the next one begins.
"""

import numpy as np

from .jit import kernel


@kernel
def begin(ids: np.ndarray, waiting: np.ndarray, lanes: np.ndarray) -> None:
    """Opens new episodes on the `lanes`, given as positions. An episode without rows does not use up an id."""
    for i in lanes:
        ids[1, i] += ids[2, i] > 0
        ids[2, i], waiting[i] = 0, False


@kernel
def advance(
    ids: np.ndarray,
    waiting: np.ndarray,
    lanes: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    real: np.ndarray,
) -> int:
    """Counts a step on those `lanes` that are not waiting. Returns their count, and lists their places in `real`."""
    count = 0
    for place, i in enumerate(lanes):
        if not waiting[i]:
            ids[2, i] += 1
            waiting[i] = terminated[place] or truncated[place]
            real[count] = place
            count += 1
    return count
