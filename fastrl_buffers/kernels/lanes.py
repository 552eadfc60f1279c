"""Time order in a table of rows from interleaved lanes: who follows whom, windows and episodes.

A table is an array of `MARK` records in arrival order. For all stages, `following` tells lanes
apart and `continues` knows a break; a buffer keeps what these come to in `links`. Whatever must be
remembered of a lane between items is a row put in front of the next table.

A flag ends an episode, whatever the ids say. So a row's age, the steps since its episode began, is not always its
`step_id`: a stage that flags each lost life may let the ids run on. `count_ages` works it out.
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
CLOCK = np.dtype([("origin", np.int64), *MARK.descr])  # A lane's newest row, and the `step_id` that began its episode.
_ENDED_LANES = 256  # A clock remembers this many lanes whose newest row has a flag, or as many as one item had rows.
AGE, NEXT = 0, 1  # The columns of `order` in `cut_windows`.
FIRST, SPAN, NEWEST = 0, 1, 2  # Those of `growing`.
# The kinds of window. A sliding one starts at each age that is a multiple of the stride, and ends at a flag or a break.
# The others start where the last one ended and go on across breaks, and the last kind also across flags.
SLIDING, WITHIN_EPISODES, ACROSS_EPISODES = 0, 1, 2


@kernel
def following(marks: np.ndarray) -> np.ndarray:
    """For each row, the next row of its lane, or -1. Lane ids may be any int64, so they are hashed."""
    bits = 1
    while 1 << bits < 2 * len(marks):
        bits += 1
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
    return row["terminated"] or row["truncated"]


@kernel
def continues(before: Any, row: Any) -> bool:
    """Whether `row` is the very next step after `before`, the row before it in its lane."""
    return not ends(before) and row["episode_id"] == before["episode_id"] and row["step_id"] == before["step_id"] + 1


@kernel
def number(marks: np.ndarray, known: int, episodes: bool, steps: bool, gap: np.ndarray) -> np.ndarray:
    """Counts `episodes`, `steps` or both in place, from row `known` on. Returns `following(marks)`.

    The ids to count start as 0. A step number is skipped after each row where `gap` is set.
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
def _origin(before: Any, row: Any, counted: bool) -> int:
    """The `step_id` at which the episode of `row` began, given the `CLOCK` record of the row before it in its lane.

    If the episode ids were `counted` from the flags, they tell nothing of the source's own episodes.
    """
    step, same_id = row["step_id"], row["episode_id"] == before["episode_id"]
    if step == 0:
        return 0
    if not ends(before):
        return before["origin"] if same_id else 0
    if same_id and step > before["step_id"]:
        return before["step_id"] + 1
    # Step 1 of another episode, after a step 0, is taken for an episode whose first row was lost.
    return step if step == before["step_id"] + 1 and (counted or step > 1) else 0


@kernel
def count_ages(clock: np.ndarray, marks: np.ndarray, counted: bool) -> np.ndarray:
    """Replaces each `step_id` in `marks` by the row's age. Returns the `clock` for the next rows.

    A clock has only the lanes that need one: those that have just ended, and those whose origin is not 0.
    """
    flags = ended_before = 0
    for i in range(len(marks)):
        flags += ends(marks[i])
    if not flags and not len(clock):
        return clock
    known = len(clock)
    rows = np.empty(known + len(marks), clock.dtype)
    for i in range(known):
        rows[i] = clock[i]
        ended_before += ends(clock[i])
    for i in range(len(marks)):
        row, mark = rows[known + i], marks[i]
        row["env_id"], row["episode_id"], row["step_id"] = mark["env_id"], mark["episode_id"], mark["step_id"]
        row["terminated"], row["truncated"], row["origin"] = mark["terminated"], mark["truncated"], 0
    after, ended = following(rows), 0
    for i in range(len(rows)):
        if after[i] >= 0:
            rows[after[i]]["origin"] = _origin(rows[i], rows[after[i]], counted)
        else:
            ended += ends(rows[i])
        if i >= known:
            marks[i - known]["step_id"] -= rows[i]["origin"]
    to_forget, kept = ended - max(_ENDED_LANES, len(marks), ended_before), 0
    for i in range(len(rows)):
        if after[i] < 0 and ends(rows[i]) and to_forget > 0:
            to_forget -= 1
        elif after[i] < 0 and (ends(rows[i]) or rows[i]["origin"] != 0):
            rows[kept] = rows[i]
            kept += 1
    return rows[:kept]


@kernel
def _window(marks: np.ndarray, after: np.ndarray, start: int, rows: np.ndarray) -> tuple[int, int]:
    """Fills `rows` with the steps from `start` on, repeating the last real one. Returns it and their count."""
    last, span = start, 1
    rows[0] = start
    for k in range(1, len(rows)):
        if after[last] >= 0 and continues(marks[last], marks[after[last]]):
            last, span = after[last], span + 1
        rows[k] = last
    return last, span


@kernel
def cut_windows(
    log: np.ndarray, order: np.ndarray, growing: np.ndarray, start: int, stop: int, rule: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Takes the rows `start:stop` of `log` into windows. `rule` is their length, their stride and their kind.

    `order` holds, beside each row of the log, its `AGE` and the `NEXT` row of its window, which is filled in here.
    `growing` has a line for each lane with a window that can still grow: the `FIRST` row of its oldest window,
    the lane's `NEWEST` row, and the `SPAN` between them.

    Returns the first row and span of each window that can grow no more, and `growing` for the next call. Windows come
    in the order of the rows that settled them, so the result does not depend on how the stream was cut into items.
    """
    length, stride, kind = rule
    known, count = len(growing), len(growing) + stop - start
    marks, lines = np.empty(count, log.dtype), np.zeros((count, 3), np.int64)
    most = stop - start
    for i in range(count):
        if i < known:
            lines[i, FIRST], lines[i, SPAN] = growing[i, FIRST], growing[i, SPAN]
            most += growing[i, SPAN] // stride + 1
        lines[i, NEWEST] = growing[i, NEWEST] if i < known else start + i - known
        marks[i] = log[lines[i, NEWEST]]
    after, before = following(marks), np.full(count, -1)
    for i in range(count):
        if after[i] >= 0:
            before[after[i]] = i

    settled, done = np.empty((most, 2), np.int64), 0
    for i in range(known, count):
        row, first, span = lines[i, NEWEST], lines[i, NEWEST], 0
        b = before[i]
        if b >= 0 and lines[b, SPAN]:
            if kind != SLIDING or continues(marks[b], marks[i]):
                order[lines[b, NEWEST], NEXT] = row
                first, span = lines[b, FIRST], lines[b, SPAN] + 1
            else:
                _, _, done = _settle(order, lines[b, FIRST], lines[b, SPAN], stride, 0, settled, done)
        if not span and (kind != SLIDING or order[row, AGE] % stride == 0):
            span = 1
        longest_left = 0 if ends(marks[i]) and kind != ACROSS_EPISODES else length - 1
        lines[i, FIRST], lines[i, SPAN], done = _settle(order, first, span, stride, longest_left, settled, done)

    kept = 0
    for i in range(count):
        if after[i] < 0 and lines[i, SPAN]:
            for column in range(3):
                lines[kept, column] = lines[i, column]
            kept += 1
    return settled[:done], lines[:kept]


@kernel
def _settle(
    order: np.ndarray, first: int, span: int, stride: int, longest_left: int, settled: np.ndarray, done: int
) -> tuple[int, int, int]:
    """Lists a lane's windows that are longer than `longest_left` in `settled`, from the place `done` on.

    Returns the first row and span of the oldest window that is left, and the next free place.
    """
    while span > longest_left:
        settled[done, 0], settled[done, 1] = first, span
        span, done = max(0, span - stride), done + 1
        if span:
            for _ in range(stride):
                first = order[first, NEXT]
    return first, span, done


@kernel
def cut_short(order: np.ndarray, growing: np.ndarray, stride: int) -> np.ndarray:
    """The first row and span of each window that is still `growing`, lane by lane."""
    settled, done = np.empty((growing[:, SPAN].sum(), 2), np.int64), 0
    for i in range(len(growing)):
        _, _, done = _settle(order, growing[i, FIRST], growing[i, SPAN], stride, 0, settled, done)
    return settled[:done]


@kernel
def window_rows(order: np.ndarray, windows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows `[windows, length]` of windows that were cut, padded with the last real one, and their spans."""
    rows, spans = np.empty((len(windows), length), np.int64), np.empty(len(windows), np.int64)
    for w in range(len(windows)):
        row, spans[w] = windows[w, 0], windows[w, 1]
        for k in range(length):
            rows[w, k] = row
            if k + 1 < spans[w]:
                row = order[row, NEXT]
    return rows, spans


@kernel
def all_rows(order: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The real rows of these windows, one window after another."""
    rows, count = np.empty(windows[:, 1].sum(), np.int64), 0
    for w in range(len(windows)):
        row = windows[w, 0]
        for _ in range(windows[w, 1]):
            rows[count], row, count = row, order[row, NEXT], count + 1
    return rows


@kernel
def cut_sequences(marks: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Deals every row into one sequence of up to `length` steps. Returns rows `[sequences, length]`, spans."""
    after = following(marks)
    position = np.zeros(len(marks), np.int64)
    count = 0
    for i in range(len(marks)):
        count += position[i] == 0
        if after[i] >= 0 and continues(marks[i], marks[after[i]]):
            position[after[i]] = (position[i] + 1) % length
    rows = np.empty((count, length), np.int64)
    spans = np.empty(count, np.int64)
    s = 0
    for i in range(len(marks)):
        if position[i] == 0:
            spans[s] = _window(marks, after, i, rows[s])[1]
            s += 1
    return rows, spans


@kernel
def breaks(marks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which of the `rows` `[unrolls, length]` have no flag, and are not continued by the one beside them."""
    broken = np.zeros(rows.shape, np.bool_)
    for u in range(len(rows)):
        for k in range(rows.shape[1] - 1):
            broken[u, k] = not ends(marks[rows[u, k]]) and not continues(marks[rows[u, k]], marks[rows[u, k + 1]])
    return broken


@kernel
def successors(marks: np.ndarray, span: np.ndarray) -> np.ndarray:
    """For each unflagged row, the later one of its lane and episode at `step_id + span`, or -1.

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
def tally(
    running: np.ndarray, sums: np.ndarray, fresh: np.ndarray, rewards: np.ndarray, clock: np.ndarray, counted: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Adds `fresh` rows and their `rewards` `[rows, K]` to episodes in progress: their newest rows and returns.

    Returns the same pair for the episodes still in progress, then for those that ended, and the `clock` of
    `count_ages`. Each `step_id` becomes an age. An episode is followed only from its first step, and up to a break.
    """
    clock = count_ages(clock, fresh, counted)
    count, signals = len(running) + len(fresh), rewards.shape[1]
    marks = np.empty(count, fresh.dtype)
    totals = np.empty((count, signals), np.float64)
    whole = np.empty(count, np.bool_)
    for i in range(count):
        old = i < len(running)
        marks[i] = running[i] if old else fresh[i - len(running)]
        for k in range(signals):
            totals[i, k] = sums[i, k] if old else rewards[i - len(running), k]
        whole[i] = old or marks[i]["step_id"] == 0
    after = following(marks)
    ended, returns = np.empty(count, fresh.dtype), np.empty((count, signals), np.float64)
    going = done = 0
    for i in range(count):
        if not whole[i]:
            continue
        if ends(marks[i]):
            ended[done] = marks[i]
            for k in range(signals):
                returns[done, k] = totals[i, k]
            done += 1
        elif after[i] < 0:
            marks[going] = marks[i]
            for k in range(signals):
                totals[going, k] = totals[i, k]
            going += 1
        elif continues(marks[i], marks[after[i]]):
            whole[after[i]] = True
            for k in range(signals):
                totals[after[i], k] += totals[i, k]
    return marks[:going], totals[:going], ended[:done], returns[:done], clock
