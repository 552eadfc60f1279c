"""StepMerger's whole work on new steps, as one kernel. To call a kernel costs more than to merge a few rows."""

import numpy as np

from . import memory
from .jit import for_kernels, kernel
from .returns import n_step, sum_windows
from .windows import SLIDING, cut_windows

_cut_windows = for_kernels(cut_windows)


@kernel
def merge_steps(
    table: np.ndarray,
    counters: np.ndarray,
    marks: np.ndarray,
    rewards: np.ndarray,
    env_rewards: np.ndarray,
    missing: np.ndarray,
    columns: np.ndarray,
    steps: bytes,
    order: np.ndarray,
    growing: np.ndarray,
    first_unassigned: int,
    count: int,
    n: int,
    gamma: np.ndarray,
    endless: np.ndarray,
    end_columns: np.ndarray,
    merged: bytes,
) -> tuple[np.ndarray, int]:
    """Appends `count` steps to a log, adds them to their windows, and writes the n-step row of each that they finish.

    `steps` and `merged` are the handles of the columns that it reads and writes. The merged columns end with any
    `env_reward`, `reward`, `span` and `discount`, and have room for a row for each step that is new or in a window. The
    other arguments are those of the kernels that it calls. Returns the windows that are still growing, and the number
    of merged rows.
    """
    memory.append(table, counters, columns, steps, count)
    stop = counters[memory.WRITTEN]
    finished, growing = _cut_windows(marks, missing, order, growing, first_unassigned, stop, (n, 1, SLIDING))

    size = len(finished) * len(gamma)
    reward = memory.numbers_in(merged, -3, size, np.float32)
    span = memory.numbers_in(merged, -2, len(finished), np.int64)
    discount = memory.numbers_in(merged, -1, size, np.float32)
    ends = n_step(marks, rewards, order, finished, gamma, endless, reward, span, discount)
    if env_rewards.shape[1]:
        sums = memory.numbers_in(merged, -4, len(finished) * env_rewards.shape[1], np.float32)
        sum_windows(env_rewards, order, finished, gamma, sums)
    memory.gather_ends(table, ends, end_columns, merged)
    return growing, len(finished)
