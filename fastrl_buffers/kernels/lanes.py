"""Time order in a table of rows from interleaved lanes: who follows whom, windows and episodes.

A table is an array of `MARK` records in arrival order. For all stages, `following` tells lanes
apart and `continues` knows a break; a buffer keeps what these come to in `links`. Whatever must be
remembered of a lane between items is a row put in front of the next table.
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
    log: np.ndarray, pending: np.ndarray, start: int, stop: int, n: int, stride: int, flush: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts windows of up to `n` steps from the rows `pending` and `start:stop` of `log`.

    Returns the rows `[windows, n]` and span of each window that can grow no more (with `flush`, of
    all), and the rows that the others still need. Windows come in the order of the rows that
    settled them, so the result does not depend on how the stream was cut into items.
    """
    count = len(pending) + stop - start
    place = np.empty(count, np.int64)
    marks = np.empty(count, log.dtype)
    for i in range(count):
        place[i] = pending[i] if i < len(pending) else start + i - len(pending)
        marks[i] = log[place[i]]
    after = following(marks)

    settled_by = np.empty(count, np.int64)  # -1: no window to emit starts here.
    needed = np.zeros(count, np.int64)
    ahead = np.zeros(count + 2, np.int64)  # A counting sort by `settled_by`.
    window = np.empty(n, np.int64)
    for i in range(count):
        settled_by[i] = -1
        if marks[i]["step_id"] % stride == 0:
            last, span = _window(marks, after, i, window)
            if span == n or ends(marks[last]):
                settled_by[i] = last
            elif after[last] >= 0:
                settled_by[i] = after[last]
            elif flush:
                settled_by[i] = count
            else:
                for row in window:
                    needed[row] = 1
                continue
            ahead[settled_by[i] + 1] += 1
    for i in range(count + 1):
        ahead[i + 1] += ahead[i]

    rows = np.empty((ahead[count + 1], n), np.int64)
    spans = np.empty(ahead[count + 1], np.int64)
    kept = 0
    for i in range(count):
        if settled_by[i] >= 0:
            w = ahead[settled_by[i]]
            ahead[settled_by[i]] += 1
            spans[w] = _window(marks, after, i, window)[1]
            for k in range(n):
                rows[w, k] = place[window[k]]
        if needed[i]:
            needed[kept] = place[i]
            kept += 1
    return rows, spans, needed[:kept]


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
def cut_unrolls(marks: np.ndarray, length: int, most: int, flush: bool, cross: bool) -> tuple[np.ndarray, np.ndarray]:
    """Up to `most` runs of `length` rows of one lane, as they fill up, and with `flush` then the shorter ones.

    Without `cross`, a flag fills a run up.
    Returns rows `[unrolls, length]`, padded with the last real one, and their spans.
    """
    after = following(marks)
    first, span = np.arange(len(marks)), np.ones(len(marks), np.int64)
    full = np.empty(len(marks), np.bool_)
    for i in range(len(marks)):
        full[i] = span[i] == length or (ends(marks[i]) and not cross)
        if after[i] >= 0 and not full[i]:
            first[after[i]], span[after[i]] = first[i], span[i] + 1
    lasts = np.concatenate((np.flatnonzero(full), np.flatnonzero(~full & (after < 0) & flush)))[:most]
    rows = np.empty((len(lasts), length), np.int64)
    for u, last in enumerate(lasts):
        row = first[last]
        for k in range(length):
            rows[u, k], row = row, row if row == last else after[row]
    return rows, span[lasts]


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
    running: np.ndarray, sums: np.ndarray, fresh: np.ndarray, rewards: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Adds `fresh` rows and their `rewards` `[rows, K]` to episodes in progress: their newest rows and returns.

    Returns the same pair for the episodes still in progress, then for those that ended. An episode is
    followed only from its step 0, and up to a break.
    """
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
    return marks[:going], totals[:going], ended[:done], returns[:done]
