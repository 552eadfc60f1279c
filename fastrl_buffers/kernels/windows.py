"""Windows: runs of a lane's consecutive steps, from each of which a stage makes one row or one unroll."""

from typing import Any

import numpy as np

from .jit import inlined, kernel
from .lanes import continues, ends, following

# The columns of the int64 arrays that describe windows. `cut_windows` explains them.
AGE, NEXT = 0, 1  # Of `order`.
FIRST, SPAN, NEWEST = 0, 1, 2  # Of `growing`. A list of windows has only the first two.

# The kinds of window. They are plain ints, since numba is slow to take an enum as an argument.
SLIDING = 0  # One starts at each age that is a multiple of the stride, and ends at a flag or a break.
WITHIN_EPISODES = 1  # One starts where the last ended, goes on across breaks, and ends at a flag.
ACROSS_EPISODES = 2  # One starts where the last ended, and goes on across breaks and flags.
_BLOCK = 32


@kernel
def cut_windows(
    log: np.ndarray,
    missing: np.ndarray,
    order: np.ndarray,
    growing: np.ndarray,
    start: int,
    stop: int,
    rule: tuple[int, int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Adds the rows `start:stop` of a log to their lanes' windows, and returns the windows that can grow no more.

    A window is given by the log index of its `FIRST` row, and by its `SPAN`, the number of its rows.

    Args:
        log: The `MARK` records of all rows in the log, `[capacity]`.
        missing: Their `final_obs_missing` as `[capacity, 1]`, if windows are to stop before a row that has no
            successor, and to leave it out. Otherwise `[capacity, 0]`.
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
    states, before = np.empty((count, 3), np.int64), np.empty(count, np.int64)
    most_windows = stop - start
    for i in range(count):
        states[i, FIRST], states[i, SPAN], before[i] = 0, 0, -1
        if i < known:
            states[i, FIRST], states[i, SPAN] = growing[i, FIRST], growing[i, SPAN]
            most_windows += growing[i, SPAN] // stride + 1
        states[i, NEWEST] = growing[i, NEWEST] if i < known else start + i - known
        marks[i] = log[states[i, NEWEST]]
    after = following(marks)
    for i in range(count):
        if after[i] >= 0:
            before[after[i]] = i

    finished = np.empty((most_windows, 2), np.int64)
    done = 0
    for i in range(known, count):
        row = states[i, NEWEST]
        first, span = row, 0
        previous = before[i]
        is_left_out = missing.shape[1] > 0 and missing[row, 0] and not marks[i]["terminated"]
        if previous >= 0 and states[previous, SPAN]:
            if not is_left_out and (kind != SLIDING or continues(marks[previous], marks[i])):  # It extends them.
                order[states[previous, NEWEST], NEXT] = row
                first, span = states[previous, FIRST], states[previous, SPAN] + 1
            else:  # A break finishes them all.
                _, _, done = _finish(order, states[previous, FIRST], states[previous, SPAN], stride, 0, finished, done)
        if not (span or is_left_out) and (kind != SLIDING or order[row, AGE] % stride == 0):  # It starts a window.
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


@inlined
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
def complete_windows(marks: np.ndarray, order: np.ndarray, windows: np.ndarray, length: int) -> np.ndarray:
    """Returns those of the windows that have `length` steps, or end with a flag."""
    complete, count = np.empty((len(windows), 2), np.int64), 0
    for w in range(len(windows)):
        last = windows[w, FIRST]
        for _ in range(windows[w, SPAN] - 1 if windows[w, SPAN] < length else 0):
            last = order[last, NEXT]
        complete[count, FIRST], complete[count, SPAN] = windows[w, FIRST], windows[w, SPAN]
        count += windows[w, SPAN] == length or ends(marks[last])
    return complete[:count]


@kernel
def last_episode(marks: np.ndarray, order: np.ndarray, rows: np.ndarray) -> tuple[int, int]:
    """Finds the episodes among a lane's consecutive rows. Returns where the last begins, and how many came before it.

    Unless the last one is whole, it counts among those, and the place is -1.
    """
    first = earlier = 0
    for i in range(1, len(rows)):
        before, row = rows[i - 1], rows[i]
        if marks[row]["episode_id"] != marks[before]["episode_id"] or order[row, AGE] <= order[before, AGE]:
            first, earlier = i, earlier + 1
    is_whole = ends(marks[rows[-1]]) and order[rows[-1], AGE] == len(rows) - first - 1
    return (first, earlier) if is_whole else (-1, earlier + 1)


@kernel
def count_rounds(marks: np.ndarray, start: int, stop: int) -> int:
    """Counts the runs of these rows in which `env_id` rises. No lane has more steps among them."""
    rounds = 1
    for i in range(start + 1, stop):
        rounds += marks[i]["env_id"] <= marks[i - 1]["env_id"]
    return rounds


@kernel
def longest_span(growing: np.ndarray) -> int:
    longest = 0
    for i in range(len(growing)):
        longest = max(longest, growing[i, SPAN])
    return longest


@kernel
def window_rows(order: np.ndarray, windows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log indices `[windows, length]` of the windows' rows, and the mask of the real ones.

    A short window is padded with its last real row.
    """
    rows, real = np.empty((len(windows), length), np.int64), np.empty((len(windows), length), np.bool_)
    for first in range(0, len(windows), _BLOCK):
        for k in range(length):  # The windows of a block take turns, since their steps tend to lie side by side.
            for w in range(first, min(first + _BLOCK, len(windows))):
                real[w, k] = k < windows[w, SPAN]
                if k == 0:
                    rows[w, k] = windows[w, FIRST]
                else:
                    rows[w, k] = order[rows[w, k - 1], NEXT] if real[w, k] else rows[w, k - 1]
    return rows, real


@kernel
def unroll_flags(
    marks: np.ndarray, order: np.ndarray, rows: np.ndarray, real: np.ndarray, is_first: np.ndarray, is_cut: np.ndarray
) -> None:
    """Marks those `rows` `[unrolls, length]` that begin an episode, and those that are truncated or precede a break."""
    count, length = rows.shape
    for first in range(0, count, _BLOCK):
        for k in range(length):
            for u in range(first, min(first + _BLOCK, count)):
                row = marks[rows[u, k]]
                is_first[u, k] = real[u, k] and order[rows[u, k], AGE] == 0
                is_cut[u, k] = row["truncated"] or (k + 1 < length and _breaks_off(row, marks[rows[u, k + 1]]))


@inlined
def _breaks_off(row: Any, following_row: Any) -> bool:
    return not ends(row) and not continues(row, following_row)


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


# Cuts a finished rollout into sequences, and finds the breaks inside them.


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
            broken[u, k] = _breaks_off(marks[rows[u, k]], marks[rows[u, k + 1]])
    return broken
