"""Time order among rows from interleaved lanes: which row follows which.

A lane is the sequence of rows with one `env_id`. `marks` is an array `[rows]` of `MARK` records, each row's ids and
flags, in order of arrival. Every stage tells lanes apart with `following`, and finds breaks with `continues`. A buffer
stores the same two facts in `links`. To remember a lane between items, a stage puts that lane's last row in front of
the next item's marks.
"""

from typing import Any

import numpy as np

from .frames import are_equal
from .jit import inlined, kernel
from .memory import bytes_at, numbers_in

MARK = np.dtype(
    [
        ("env_id", np.int64),
        ("episode_id", np.int64),
        ("step_id", np.int64),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
    ]
)


@inlined
def hash_of_lane(number: int, bits: int) -> Any:
    """A number of that many bits."""
    return np.int64(np.uint64(number) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))


@kernel
def following(marks: np.ndarray) -> np.ndarray:
    """Returns for each row the index of the next row of its lane, or -1."""
    bits = 1
    while 1 << bits < 2 * len(marks):
        bits += 1
    # Each lane's newest row so far. Lane ids may be any int64, so this is a hash table, with double hashing. Lanes with
    # neighbouring ids get neighbouring buckets, so the usual ones never collide.
    newest = np.empty(1 << bits, np.int64)
    for bucket in range(len(newest)):
        newest[bucket] = -1
    after = np.empty(len(marks), np.int64)
    for i in range(len(marks)):
        lane = marks[i]["env_id"]
        bucket = (lane + hash_of_lane(lane >> bits, bits)) & (len(newest) - 1)
        while newest[bucket] >= 0 and marks[newest[bucket]]["env_id"] != lane:
            bucket = (bucket + (hash_of_lane(lane, bits) | 1)) & (len(newest) - 1)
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
def read_marks(handles: bytes, places: np.ndarray, marks: np.ndarray) -> None:
    """Fills `marks` from some rows' columns. `places` says which hold the three ids and the two flags.

    An id that the rows lack has the place -1, and becomes 0.
    """
    count = len(marks)
    env_id = numbers_in(handles, max(0, places[0]), count, np.int64)
    episode_id = numbers_in(handles, max(0, places[1]), count, np.int64)
    step_id = numbers_in(handles, max(0, places[2]), count, np.int64)
    terminated = numbers_in(handles, places[3], count, np.uint8)
    truncated = numbers_in(handles, places[4], count, np.uint8)
    has_env_id, has_episode_id, has_step_id = places[0] >= 0, places[1] >= 0, places[2] >= 0
    for i in range(count):
        row = marks[i]
        row["env_id"] = env_id[i] if has_env_id else 0
        row["episode_id"] = episode_id[i] if has_episode_id else 0
        row["step_id"] = step_id[i] if has_step_id else 0
        row["terminated"], row["truncated"] = terminated[i] != 0, truncated[i] != 0


@kernel
def add_ids(
    last: np.ndarray, handles: bytes, places: np.ndarray, count: int, episodes: bool, gap: bool | np.bool_, added: Any
) -> np.ndarray:
    """Counts the ids that `count` new rows lack, on from each lane's `last` marks. Returns the new last marks.

    `handles` and `places` are as for `read_marks`, and `added` are the handles of the ids that the rows lack. With
    `gap`, rows may have been lost before these.
    """
    known = len(last)
    marks, gaps = np.empty(known + count, last.dtype), np.empty(known + count, np.bool_)
    for i in range(len(marks)):
        gaps[i] = gap and i < known
    for i in range(known):
        marks[i] = last[i]
    read_marks(handles, places, marks[known:])
    after = number(marks, known, episodes, places[2] < 0, gaps)

    column = 0
    for k in range(3):
        if places[k] < 0:
            ids = numbers_in(added, column, count, np.int64)
            for i in range(count):
                row = marks[known + i]
                ids[i] = row["env_id"] if k == 0 else row["episode_id"] if k == 1 else row["step_id"]
            column += 1

    kept = 0
    for i in range(len(marks)):
        marks[i]["step_id"] += gaps[i]  # A lane that is not among the new rows may have lost some too.
        if after[i] < 0 and (episodes or not ends(marks[i])):  # After a flag, the steps count from 0 again.
            marks[kept] = marks[i]
            kept += 1
    return marks[:kept] if 2 * kept >= len(marks) else marks[:kept].copy()


@kernel
def add_ids_in_place(
    last: np.ndarray, handles: bytes, places: np.ndarray, count: int, episodes: bool, added: np.ndarray
) -> bool:
    """As `add_ids` without a gap, but it updates `last`. If that would change its length, it only returns False."""
    marks = add_ids(last, handles, places, count, episodes, np.bool_(False), added)
    if len(marks) == len(last):
        for i in range(len(last)):
            last[i] = marks[i]
    return len(marks) == len(last)


@kernel
def has_equal_bytes(obs: int, next_obs: int, last: int, size: int, flags: tuple[Any, Any], has_ended: bool) -> bool:
    """Whether each row of one lane begins with the bytes of the `next_obs` before it, unless that ended an episode.

    The first three are the addresses of two columns with rows of `size` bytes, and of the `next_obs` before them.
    """
    for i in range(len(flags[0])):
        if not has_ended and not are_equal(bytes_at(last, size), bytes_at(obs + i * size, size)):
            return False
        last, has_ended = next_obs + i * size, flags[0][i] != 0 or flags[1][i] != 0
    return True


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


@kernel
def number_one_lane(ends: np.ndarray, episode_id: np.ndarray, step_id: np.ndarray) -> None:
    """Counts on from the first entries of both ids. They have one more than `ends`, for the row that will follow."""
    for i in range(len(ends)):
        episode_id[i + 1], step_id[i + 1] = episode_id[i] + ends[i], 0 if ends[i] else step_id[i] + 1
