"""Makes n-step rows: of the steps that come to a StepMerger, and of the windows that `first_last` is given."""

import numpy as np

from . import memory
from .jit import inlined, kernel
from .returns import n_step, sum_windows
from .windows import SLIDING, cut_windows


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
    start: int,
    still_growing: np.ndarray,
) -> tuple[int, int]:
    """Appends `count` steps to a log, adds them to their windows, and writes the n-step row of each that they finish.

    `steps` and `merged` are the handles of the columns that it reads and writes. The merged columns end with any
    `env_reward`, `reward`, `span` and `discount`. From row `start` on, they have room for a row for each step that is
    new or in a window. The other arguments are those of the kernels that it calls. Returns the number of merged rows,
    and that of the entries which it has written into `still_growing`.
    """
    stop = memory.append(table, counters, columns, steps, count) + count
    finished, growing = cut_windows(marks, missing, order, growing, first_unassigned, stop, (n, 1, SLIDING))
    for lane in range(len(growing)):
        for column in range(3):
            still_growing[lane, column] = growing[lane, column]

    end = start + len(finished)
    reward = memory.numbers_in(merged, -3, (end, len(gamma)), np.float32)[start:]
    span = memory.numbers_in(merged, -2, end, np.int64)[start:]
    discount = memory.numbers_in(merged, -1, (end, len(gamma)), np.float32)[start:]
    ends = n_step(marks, rewards, order, finished, gamma, endless, reward, span, discount)
    if env_rewards.shape[1]:
        sums = memory.numbers_in(merged, -4, (end, env_rewards.shape[1]), np.float32)[start:]
        sum_windows(env_rewards, order, finished, gamma, memory.flat(sums))
    memory.gather_ends(table, ends, end_columns, merged, start)
    return len(finished), len(growing)


FROM_FIRST, FROM_LAST, SUMMED, LEFT_OUT = range(4)  # What becomes of a column of windows.


@kernel
def merge_windows(
    steps: bytes,
    roles: np.ndarray,
    places: np.ndarray,
    count: int,
    n: int,
    gamma: np.ndarray,
    endless: np.ndarray,
    merged: bytes,
) -> bool:
    """Writes the n-step row of each of `count` windows `[count, n]`, as `first_last` describes it.

    It returns False, for its caller to deal with, at a window that has no real step, or has a dead end.

    Args:
        steps, merged: The handles of the windows' columns, and of the rows'. The latter end with `span` and `discount`.
        roles: For each column of the windows, what becomes of it, and the bytes of one step.
        places: The columns of `mask`, `terminated` and `final_obs_missing`. The last may be -1.
    """
    mask = memory.numbers_in(steps, places[0], (count, n), np.uint8)
    terminated = memory.numbers_in(steps, places[1], (count, n), np.uint8)
    missing = memory.numbers_in(steps, max(places[2], 0), (count, n), np.uint8)
    span = memory.numbers_in(merged, -2, count, np.int64)
    discount = memory.numbers_in(merged, -1, (count, len(gamma)), np.float32)
    ends = np.empty((2, count), np.int64)  # Each window's first and last real step, among all steps.
    for w in range(count):
        span[w] = 0
        for t in range(n):
            if mask[w, t]:
                if places[2] >= 0 and missing[w, t] and not terminated[w, t]:
                    return False
                ends[FROM_FIRST, w], ends[FROM_LAST, w] = ends[FROM_FIRST, w] if span[w] else w * n + t, w * n + t
                span[w] += 1
        if not span[w]:
            return False
        for s in range(len(gamma)):
            is_final = terminated[w, ends[FROM_LAST, w] - w * n] and not endless[s]
            discount[w, s] = 0.0 if is_final else gamma[s] ** span[w]

    target = 0
    for c in range(len(roles)):
        role, size = roles[c, 0], roles[c, 1]
        source, column = memory.address_in(steps, c), memory.address_in(merged, target)
        target += role != LEFT_OUT
        if role == SUMMED:
            rewards = memory.numbers_at(source, (count, n, size // 4), np.float32)
            _sum_real_steps(rewards, mask, gamma, memory.numbers_at(column, (count, size // 4), np.float32))
        elif role != LEFT_OUT:
            for w in range(count):
                memory.copy_memory(column + w * size, source + ends[role, w] * size, size)
    return True


@inlined
def _sum_real_steps(rewards: np.ndarray, mask: np.ndarray, gamma: np.ndarray, sums: np.ndarray) -> None:
    """Unless each of the rewards `[windows, n, K]` has a gamma, all take the first."""
    count, n, signals = rewards.shape
    for w in range(count):
        for s in range(signals):
            total, scale = 0.0, 1.0
            for t in range(n):
                if mask[w, t]:
                    total, scale = total + scale * rewards[w, t, s], scale * gamma[s if signals == len(gamma) else 0]
            sums[w, s] = total
