"""Follows each lane's episodes from item to item: their rows' ages, and their returns.

A flag (terminated or truncated) ends an episode, whatever the ids say. So a row's age, the number of steps since its
episode began, is not always its `step_id`: a stage that flags each lost life may let the ids run on.
"""

from typing import Any

import numpy as np

from .jit import kernel
from .lanes import MARK, continues, ends, following

# What `count_ages` remembers of a lane: its newest row, and as `origin` the `step_id` at which that episode began.
CLOCK = np.dtype([("origin", np.int64), *MARK.descr])
_ENDED_LANES = 256  # A clock remembers this many lanes whose newest row has a flag, or as many as one item had rows.


@kernel
def _origin(before: Any, row: Any, counted: bool) -> int:
    """Returns the `step_id` at which the episode of `row` began. `before` is the `CLOCK` of its lane's previous row.

    If the episode ids were `counted` from the flags, they tell nothing about the source's own episodes.
    """
    step = row["step_id"]
    same_id = row["episode_id"] == before["episode_id"]
    if step == 0:
        return 0
    if not ends(before):
        return before["origin"] if same_id else 0
    if same_id and step > before["step_id"]:
        return before["step_id"] + 1
    # Step 1 of another episode, after a step 0, is taken for an episode whose first row was lost.
    return step if step == before["step_id"] + 1 and (counted or step > 1) else 0


@kernel
def count_ages(clock: np.ndarray, marks: np.ndarray, counted: bool, ages: np.ndarray) -> np.ndarray:
    """Fills in the rows' `ages`, which may be their `step_id` itself. Returns the `clock` for the next rows.

        age = step_id - origin, where origin is the `step_id` at which the row's episode began

    `clock` is an array of `CLOCK` records. It has one only for the lanes that need one: those whose episode has just
    ended, and those whose origin is not 0. `counted` says whether the episode ids were counted from the flags.
    """
    flags = 0
    for i in range(len(marks)):
        flags += ends(marks[i])
        ages[i] = marks[i]["step_id"]
    if not flags and not len(clock):
        return clock

    # The clock's rows, and then the new ones.
    known = len(clock)
    rows = np.empty(known + len(marks), clock.dtype)
    ended_before = 0
    for i in range(known):
        rows[i] = clock[i]
        ended_before += ends(clock[i])
    for i in range(len(marks)):
        row, mark = rows[known + i], marks[i]
        row["env_id"] = mark["env_id"]
        row["episode_id"] = mark["episode_id"]
        row["step_id"] = mark["step_id"]
        row["terminated"] = mark["terminated"]
        row["truncated"] = mark["truncated"]
        row["origin"] = 0

    # Each row passes its origin on to the next of its lane.
    after = following(rows)
    ended = 0
    for i in range(len(rows)):
        if after[i] >= 0:
            rows[after[i]]["origin"] = _origin(rows[i], rows[after[i]], counted)
        else:
            ended += ends(rows[i])
        if i >= known:
            ages[i - known] -= rows[i]["origin"]

    # The new clock keeps the newest row of each lane that needs one, except for the lanes that ended longest ago.
    to_forget = ended - max(_ENDED_LANES, len(marks), ended_before)
    kept = 0
    for i in range(len(rows)):
        if after[i] < 0 and ends(rows[i]) and to_forget > 0:
            to_forget -= 1
        elif after[i] < 0 and (ends(rows[i]) or rows[i]["origin"] != 0):
            rows[kept] = rows[i]
            kept += 1
    return rows[:kept]


@kernel
def sum_episodes(
    running: np.ndarray, sums: np.ndarray, fresh: np.ndarray, rewards: np.ndarray, clock: np.ndarray, counted: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Adds new rows' rewards to the undiscounted returns of their episodes.

    An episode is followed only if its first step is seen, and is dropped at a break.

    Args:
        running: The newest `MARK` of each episode in progress, `[episodes]`.
        sums: Those episodes' returns so far, `[episodes, K]`.
        fresh: The new rows' marks `[rows]`. Each `step_id` is replaced by the row's age.
        rewards: The new rows' rewards, `[rows, K]`.
        clock, counted: As for `count_ages`.

    Returns:
        The new `running` and `sums`, the last marks and the returns of the episodes that ended, and the new `clock`.
    """
    clock = count_ages(clock, fresh, counted, fresh["step_id"])
    count = len(running) + len(fresh)
    signals = rewards.shape[1]
    marks = np.empty(count, fresh.dtype)
    totals = np.empty((count, signals), np.float64)
    followed = np.empty(count, np.bool_)  # Whether the row's episode has been seen from its first step to this row.
    for i in range(count):
        old = i < len(running)
        marks[i] = running[i] if old else fresh[i - len(running)]
        for k in range(signals):
            totals[i, k] = sums[i, k] if old else rewards[i - len(running), k]
        followed[i] = old or marks[i]["step_id"] == 0
    after = following(marks)
    ended = np.empty(count, fresh.dtype)
    returns = np.empty((count, signals), np.float64)
    in_progress = done = 0
    for i in range(count):
        if not followed[i]:
            continue
        if ends(marks[i]):
            ended[done] = marks[i]
            for k in range(signals):
                returns[done, k] = totals[i, k]
            done += 1
        elif after[i] < 0:
            marks[in_progress] = marks[i]
            for k in range(signals):
                totals[in_progress, k] = totals[i, k]
            in_progress += 1
        elif continues(marks[i], marks[after[i]]):
            followed[after[i]] = True
            for k in range(signals):
                totals[after[i], k] += totals[i, k]
    return marks[:in_progress], totals[:in_progress], ended[:done], returns[:done], clock
