"""Time order among rows from interleaved lanes: which row follows which, and how rows form windows and episodes.

A lane is the sequence of rows with one `env_id`. `marks` is an array `[rows]` of `MARK` records, each row's ids and
flags, in order of arrival. Every stage tells lanes apart with `following`, and finds breaks with `continues`. A buffer
stores the same two facts in `links`. To remember a lane between items, a stage puts that lane's last row in front of
the next item's marks.

A flag (terminated or truncated) ends an episode, whatever the ids say. So a row's age, the number of steps since its
episode began, is not always its `step_id`: a stage that flags each lost life may let the ids run on. `count_ages`
works out the ages.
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
# What `count_ages` remembers of a lane: its newest row, and as `origin` the `step_id` at which that episode began.
CLOCK = np.dtype([("origin", np.int64), *MARK.descr])
_ENDED_LANES = 256  # A clock remembers this many lanes whose newest row has a flag, or as many as one item had rows.

# The columns of the int64 arrays that describe windows. `cut_windows` explains them.
AGE, NEXT = 0, 1  # Of `order`.
FIRST, SPAN, NEWEST = 0, 1, 2  # Of `growing`. A list of windows has only the first two.

# The kinds of window. They are plain ints, since numba is slow to take an enum as an argument.
SLIDING = 0  # One starts at each age that is a multiple of the stride, and ends at a flag or a break.
WITHIN_EPISODES = 1  # One starts where the last ended, goes on across breaks, and ends at a flag.
ACROSS_EPISODES = 2  # One starts where the last ended, and goes on across breaks and flags.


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
def count_ages(clock: np.ndarray, marks: np.ndarray, counted: bool) -> np.ndarray:
    """Replaces each `step_id` in `marks` by the row's age, in place. Returns the `clock` to pass with the next rows.

        age = step_id - origin, where origin is the `step_id` at which the row's episode began

    `clock` is an array of `CLOCK` records. It has one only for the lanes that need one: those whose episode has just
    ended, and those whose origin is not 0. `counted` says whether the episode ids were counted from the flags.
    """
    flags = 0
    for i in range(len(marks)):
        flags += ends(marks[i])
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
            marks[i - known]["step_id"] -= rows[i]["origin"]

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
def cut_windows(
    log: np.ndarray, order: np.ndarray, growing: np.ndarray, start: int, stop: int, rule: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Adds the rows `start:stop` of a log to their lanes' windows, and returns the windows that can grow no more.

    A window is given by the log index of its `FIRST` row, and by its `SPAN`, the number of its rows.

    Args:
        log: The `MARK` records of all rows in the log, `[capacity]`.
        order: `[capacity, 2]`. Each row's `AGE`, and the `NEXT` row of its window, which is filled in here.
        growing: `[lanes, 3]`, with an entry for each lane that has a window that can still grow: the `FIRST` row and
            the `SPAN` of its oldest such window, and the lane's `NEWEST` row.
        rule: The windows' length, stride and kind.

    Returns:
        The finished windows `[windows, 2]`, and `growing` for the next call. The windows are in the order of the rows
        that finished them, so the result does not depend on how the stream was cut into items.
    """
    length, stride, kind = rule

    # `states` has an entry like those of `growing` for each lane that is known, and then for each new row.
    known = len(growing)
    count = known + stop - start
    marks = np.empty(count, log.dtype)
    states = np.zeros((count, 3), np.int64)
    most_windows = stop - start
    for i in range(count):
        if i < known:
            states[i, FIRST], states[i, SPAN] = growing[i, FIRST], growing[i, SPAN]
            most_windows += growing[i, SPAN] // stride + 1
        states[i, NEWEST] = growing[i, NEWEST] if i < known else start + i - known
        marks[i] = log[states[i, NEWEST]]
    after = following(marks)
    before = np.full(count, -1)
    for i in range(count):
        if after[i] >= 0:
            before[after[i]] = i

    finished = np.empty((most_windows, 2), np.int64)
    done = 0
    for i in range(known, count):
        row = states[i, NEWEST]
        first, span = row, 0
        previous = before[i]
        if previous >= 0 and states[previous, SPAN]:
            if kind != SLIDING or continues(marks[previous], marks[i]):  # The row extends its lane's windows.
                order[states[previous, NEWEST], NEXT] = row
                first, span = states[previous, FIRST], states[previous, SPAN] + 1
            else:  # A break finishes them all.
                _, _, done = _finish(order, states[previous, FIRST], states[previous, SPAN], stride, 0, finished, done)
        if not span and (kind != SLIDING or order[row, AGE] % stride == 0):  # The row starts a window.
            span = 1
        longest_left = 0 if ends(marks[i]) and kind != ACROSS_EPISODES else length - 1
        states[i, FIRST], states[i, SPAN], done = _finish(order, first, span, stride, longest_left, finished, done)

    # Each lane's last state is its new entry in `growing`.
    kept = 0
    for i in range(count):
        if after[i] < 0 and states[i, SPAN]:
            for column in range(3):
                states[kept, column] = states[i, column]
            kept += 1
    return finished[:done], states[:kept]


@kernel
def _finish(
    order: np.ndarray, first: int, span: int, stride: int, longest_left: int, finished: np.ndarray, done: int
) -> tuple[int, int, int]:
    """Writes a lane's windows that are longer than `longest_left` into `finished`, from index `done` on.

    `first` and `span` give the lane's oldest window. Returns them for the oldest that is left, and the next free index.
    """
    while span > longest_left:
        finished[done, FIRST], finished[done, SPAN] = first, span
        done += 1
        span = max(0, span - stride)
        if span:
            for _ in range(stride):
                first = order[first, NEXT]
    return first, span, done


@kernel
def cut_short(order: np.ndarray, growing: np.ndarray, stride: int) -> np.ndarray:
    """Finishes every window that is still `growing`, lane by lane. Returns them as `[windows, 2]`."""
    finished = np.empty((growing[:, SPAN].sum(), 2), np.int64)
    done = 0
    for i in range(len(growing)):
        _, _, done = _finish(order, growing[i, FIRST], growing[i, SPAN], stride, 0, finished, done)
    return finished[:done]


@kernel
def window_rows(order: np.ndarray, windows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log indices `[windows, length]` of the windows' rows, and their spans `[windows]`.

    A short window is padded with its last real row.
    """
    rows = np.empty((len(windows), length), np.int64)
    spans = np.empty(len(windows), np.int64)
    for w in range(len(windows)):
        row = windows[w, FIRST]
        spans[w] = windows[w, SPAN]
        for k in range(length):
            rows[w, k] = row
            if k + 1 < spans[w]:
                row = order[row, NEXT]
    return rows, spans


@kernel
def all_rows(order: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Returns the log indices of the windows' real rows as one flat array, window after window."""
    rows = np.empty(windows[:, SPAN].sum(), np.int64)
    count = 0
    for w in range(len(windows)):
        row = windows[w, FIRST]
        for _ in range(windows[w, SPAN]):
            rows[count] = row
            count += 1
            row = order[row, NEXT]
    return rows


@kernel
def _fill_sequence(marks: np.ndarray, after: np.ndarray, start: int, rows: np.ndarray, crossing: bool) -> int:
    """Fills `rows` with the consecutive steps from `start` on, repeating the last. Returns how many are real."""
    last, span = start, 1
    rows[0] = start
    for k in range(1, len(rows)):
        if after[last] >= 0 and (crossing or continues(marks[last], marks[after[last]])):
            last = after[last]
            span += 1
        rows[k] = last
    return span


@kernel
def cut_sequences(marks: np.ndarray, length: int, crossing: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the rows into sequences of up to `length` consecutive steps, so that each row is in exactly one.

    If `crossing`, a sequence goes on across flags and breaks.
    Returns the row indices `[sequences, length]`, padded with the last real row, and the spans `[sequences]`.
    """
    after = following(marks)
    position = np.zeros(len(marks), np.int64)  # Each row's index within its sequence.
    count = 0
    for i in range(len(marks)):
        count += position[i] == 0
        if after[i] >= 0 and (crossing or continues(marks[i], marks[after[i]])):
            position[after[i]] = (position[i] + 1) % length
    rows = np.empty((count, length), np.int64)
    spans = np.empty(count, np.int64)
    s = 0
    for i in range(len(marks)):
        if position[i] == 0:
            spans[s] = _fill_sequence(marks, after, i, rows[s], crossing)
            s += 1
    return rows, spans


@kernel
def breaks(marks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a mask of the `rows` `[unrolls, length]` that a break follows.

    Such a row has no flag, and the next row of its unroll does not continue it.
    """
    broken = np.zeros(rows.shape, np.bool_)
    for u in range(len(rows)):
        for k in range(rows.shape[1] - 1):
            broken[u, k] = not ends(marks[rows[u, k]]) and not continues(marks[rows[u, k]], marks[rows[u, k + 1]])
    return broken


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
    clock = count_ages(clock, fresh, counted)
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
