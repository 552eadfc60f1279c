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
    start: int,
    real: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    env_id: np.ndarray,
    episode_id: np.ndarray,
    step_id: np.ndarray,
) -> int:
    """Counts a step on those `lanes` that are not waiting. Returns their count, and lists their rows in `real`.

    The last five arrays are columns, in which the step's rows begin at `start`. It reads the flags and writes the ids.
    """
    count = 0
    for place, i in enumerate(lanes):
        row = start + place
        if not waiting[i]:
            env_id[row], episode_id[row], step_id[row] = ids[0, i], ids[1, i], ids[2, i]
            ids[2, i] += 1
            waiting[i] = terminated[row] or truncated[row]
            real[count] = row
            count += 1
    return count
