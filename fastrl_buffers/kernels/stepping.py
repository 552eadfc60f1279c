"""Writes the rows of a stepper's step, and keeps the counters of its lanes.

`ids` is int64 `[3, lanes]`: the env, episode and step of each lane's next row. A lane is `waiting` from the end of an
episode until the next one begins.
"""

import numpy as np

from .jit import inlined, kernel, kernel_with_gil
from .memory import copy_memory, move_memory, numbers_at
from .objects import copy_value, data_of, entry_of, length_of, row_bytes

DECLINED = -1


@kernel
def begin_episodes(ids: np.ndarray, waiting: np.ndarray, lanes: np.ndarray) -> None:
    """Opens new episodes on the `lanes`, given as positions. An episode without rows does not use up an id."""
    for i in lanes:
        ids[1, i] += ids[2, i] > 0
        ids[2, i], waiting[i] = 0, False


@inlined
def _address(plan: np.ndarray, columns: int, places: np.ndarray, value: int, row: int) -> int:
    return data_of(entry_of(columns, places[value])) + row * row_bytes(plan, value)


@kernel_with_gil
def write_step(
    plan: np.ndarray,
    values: int,
    columns: int,
    places: np.ndarray,
    start: int,
    last_obs: int,
    ids: np.ndarray,
    waiting: np.ndarray,
    lanes: np.ndarray,
    kept: np.ndarray,
) -> int:
    """Writes a step of the `lanes` into a list of columns from row `start` on, and moves those lanes on.

    A lane that is waiting gets no row. It returns the number of rows, and lists in `kept` their places among the lanes.
    If it returns `DECLINED`, no lane has moved.

    Args:
        plan, values: As for `objects.copy_values`. The values are the leaves of the observation, those of the next one,
            the two flags, and then any others.
        places: The column of each value, and then of the three ids.
        last_obs: The list of the arrays of each lane's last observation. It is given the next one.
    """
    count, obs_leaves = len(lanes), length_of(last_obs)
    for value in range(len(plan)):
        if not copy_value(plan, value, values, False, count, entry_of(columns, places[value]), start):
            return DECLINED
    for leaf in range(obs_leaves):
        size, last = row_bytes(plan, leaf), data_of(entry_of(last_obs, leaf))
        following = _address(plan, columns, places, obs_leaves + leaf, start)
        if count == len(waiting):
            copy_memory(last, following, count * size)
        else:
            for place in range(count):
                copy_memory(last + lanes[place] * size, following + place * size, size)

    terminated = numbers_at(_address(plan, columns, places, 2 * obs_leaves, start), count, np.uint8)
    truncated = numbers_at(_address(plan, columns, places, 2 * obs_leaves + 1, start), count, np.uint8)
    rows = 0
    for place in range(count):
        kept[rows] = place
        rows += not waiting[lanes[place]]
    for k in range(3):
        column = numbers_at(data_of(entry_of(columns, places[len(plan) + k])) + 8 * start, rows, np.int64)
        for row in range(rows):
            column[row] = ids[k, lanes[kept[row]]]
    for row in range(rows):
        ids[2, lanes[kept[row]]] += 1
        waiting[lanes[kept[row]]] = terminated[kept[row]] or truncated[kept[row]]

    row = 0 if rows < count else rows
    while row < rows:  # Each run of rows moves up, to close the gaps that the waiting lanes leave.
        run = 1
        while row + run < rows and kept[row + run] == kept[row] + run:
            run += 1
        for c in range(len(plan)):
            first, size = _address(plan, columns, places, c, start), row_bytes(plan, c)
            move_memory(first + row * size, first + kept[row] * size, run * size)
        row += run
    return rows
