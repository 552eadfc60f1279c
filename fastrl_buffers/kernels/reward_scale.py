"""Scales rewards by the running standard deviation of each lane's discounted return."""

import numpy as np

from .jit import kernel
from .lanes import continues, ends, following
from .moments import EPS, merge_numbers

MEAN, VAR, COUNT = range(3)  # The rows of `moments`.


@kernel
def scale_rewards(
    running: np.ndarray,
    returns: np.ndarray,
    moments: np.ndarray,
    fresh: np.ndarray,
    rewards: np.ndarray,
    gamma: np.ndarray,
    clip: float,
    scaled: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fills in the `scaled` rewards of new rows, and returns the new `running`, `returns` and `moments`.

    The rows are taken in rounds, in each of which `env_id` rises. A round's returns enter the moments together, and
    its rewards are then scaled. So one step of a vector env is one round.

    Args:
        running: The newest `MARK` of each episode in progress, `[episodes]`.
        returns: Those episodes' discounted returns so far, `[episodes, K]`.
        moments: Of all returns so far, `[3, K]`.
        fresh: The new rows' marks `[rows]`.
        rewards, scaled: `[rows, K]`.
    """
    known, signals = len(running), len(gamma)
    count = known + len(fresh)
    marks, totals = np.empty(count, fresh.dtype), np.empty((count, signals), np.float64)
    for i in range(count):
        marks[i] = running[i] if i < known else fresh[i - known]
        for k in range(signals):
            totals[i, k] = returns[i, k] if i < known else rewards[i - known, k]
    after = following(marks)
    for i in range(count):
        if after[i] >= 0 and continues(marks[i], marks[after[i]]):
            for k in range(signals):
                totals[after[i], k] += gamma[k] * totals[i, k]

    moments, start = moments.copy(), known
    while start < count:
        stop = start + 1
        while stop < count and marks[stop]["env_id"] > marks[stop - 1]["env_id"]:
            stop += 1
        for k in range(signals):
            rows, mean, var = stop - start, 0.0, 0.0
            for i in range(start, stop):
                mean += totals[i, k]
            mean /= rows
            for i in range(start, stop):
                var += (totals[i, k] - mean) * (totals[i, k] - mean)
            moments[COUNT, k] += rows
            share = rows / moments[COUNT, k]
            moments[MEAN, k], moments[VAR, k] = merge_numbers(
                moments[MEAN, k], moments[VAR, k], mean, var / rows, share
            )
            std = np.sqrt(moments[VAR, k] + EPS)
            for i in range(start - known, stop - known):
                scaled[i, k] = min(max(rewards[i, k] / std, -clip), clip)
        start = stop

    kept = 0
    for i in range(count):
        if after[i] < 0 and not ends(marks[i]):
            marks[kept] = marks[i]
            for k in range(signals):
                totals[kept, k] = totals[i, k]
            kept += 1
    return marks[:kept], totals[:kept], moments
