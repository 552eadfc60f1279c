"""Time order among rows from interleaved lanes: which row follows which.

A lane is the sequence of rows with one `env_id`. `marks` is an array `[rows]` of `MARK` records, each row's ids and
flags, in order of arrival. Every stage tells lanes apart with `following`, and finds breaks with `continues`. A buffer
stores the same two facts in `links`. To remember a lane between items, a stage puts that lane's last row in front of
the next item's marks.
"""

from typing import Any

import numpy as np

from .jit import kernel

MARK = np.dtype(
    [
        ("env_id", np.int64),
        ("episode_id", np.int64),
        ("step_id", np.int64),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
    ]
)


@kernel
def following(marks: np.ndarray) -> np.ndarray:
    """Returns for each row the index of the next row of its lane, or -1."""
    bits = 1
    while 1 << bits < 2 * len(marks):
        bits += 1
    # Each lane's newest row so far. Lane ids may be any int64, so this is a hash table, with linear probing.
    newest = np.empty(1 << bits, np.int64)
    for bucket in range(len(newest)):
        newest[bucket] = -1
    after = np.empty(len(marks), np.int64)
    for i in range(len(marks)):
        lane = marks[i]["env_id"]
        bucket = int(np.int64(np.uint64(lane) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)))
        while newest[bucket] >= 0 and marks[newest[bucket]]["env_id"] != lane:
            bucket = (bucket + 1) & (len(newest) - 1)
        if newest[bucket] >= 0:
            after[newest[bucket]] = i
        newest[bucket] = i
        after[i] = -1
    return after


@kernel
def ends(row: Any) -> bool:
    """Whether the row is the last of its episode."""
    return row["terminated"] or row["truncated"]


@kernel
def continues(before: Any, row: Any) -> bool:
    """Whether `row` is the very next step after `before`, the previous row of its lane: no flag or break between."""
    return not ends(before) and row["episode_id"] == before["episode_id"] and row["step_id"] == before["step_id"] + 1


@kernel
def number(marks: np.ndarray, known: int, episodes: bool, steps: bool, gap: np.ndarray) -> np.ndarray:
    """Fills in the ids that a stream lacks, in place, from row `known` on. Returns `following(marks)`.

    With `episodes` it counts `episode_id` from the flags, and with `steps` it counts `step_id`. Those ids must come in
    as 0. After each row where `gap` `[rows]` is set, one `step_id` is skipped, which leaves a break.
    """
    after = following(marks)
    for i in range(len(marks)):
        if after[i] >= known:
            before, row = marks[i], marks[after[i]]
            if episodes:
                row["episode_id"] = before["episode_id"] + ends(before)
            if steps and not ends(before) and row["episode_id"] == before["episode_id"]:
                row["step_id"] = before["step_id"] + 1 + gap[i]
    return after


@kernel
def successors(marks: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Returns for each row the index of the row that starts where it ends, or -1.

    That is the later row of its lane and episode at `step_id + span`, with `span` `[rows]`. A flagged row has none.
    The search stops at a restart: another episode, or a `step_id` that does not rise.
    """
    after = following(marks)
    successor = np.empty(len(marks), np.int64)
    for i in range(len(marks)):
        goal = marks[i]["step_id"] + span[i]
        successor[i] = -1
        at = i
        while not ends(marks[i]) and after[at] >= 0 and marks[at]["step_id"] < goal:
            row = marks[after[at]]
            if row["episode_id"] != marks[i]["episode_id"] or row["step_id"] <= marks[at]["step_id"]:
                break
            at = after[at]
            if row["step_id"] == goal:
                successor[i] = at
    return successor


# The counters of a fixed set of lanes. `ids` is int64 `[3, lanes]`: env, episode and step.
#
# A lane is `waiting` from the end of an episode until the next one begins.


@kernel
def begin_episodes(ids: np.ndarray, waiting: np.ndarray, lanes: np.ndarray) -> None:
    """Opens new episodes on the `lanes`, given as positions. An episode without rows does not use up an id."""
    for i in lanes:
        ids[1, i] += ids[2, i] > 0
        ids[2, i], waiting[i] = 0, False


@kernel
def advance_ids(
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
