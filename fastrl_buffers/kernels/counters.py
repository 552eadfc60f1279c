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
    ids: np.ndarray, waiting: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, real: np.ndarray
) -> int:
    """Counts a step on each lane that is not waiting. Returns how many there are, and lists them in `real`."""
    count = 0
    for i in range(len(waiting)):
        if not waiting[i]:
            ids[2, i] += 1
            waiting[i] = terminated[i] or truncated[i]
            real[count] = i
            count += 1
    return count
