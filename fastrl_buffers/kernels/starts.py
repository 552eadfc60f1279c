"""Eligible starts: the rows of a ring at which a sequence or an episode can be read."""

from typing import Any, NamedTuple

import numpy as np

from .jit import inlined, kernel
from .links import age_of, at, extend, lap_of, slot_of, walk
from .memory import OLDEST, WRITTEN, borrowed
from .sumtree import catch_up, tree_from


class StartRule(NamedTuple):
    """Which rows are eligible. The first four are as the arguments of Sequences."""

    length: int
    stride: int = 1
    pad: bool = False
    prioritize_ends: bool = False
    whole_episodes: bool = False  # If so, a start is the first step of a whole episode of `length` steps or more.
    history: int = 0  # The steps that must be held before a start. It goes only with `length`.
    cross_episodes: bool = False  # Whether an episode's end leads on to its lane's next episode.

    @property
    def least_rows(self) -> int:
        """The fewest rows in which a start can be eligible."""
        return 1 if self.pad else self.history + self.length


@kernel
def link_and_count(
    links: np.ndarray,
    heads: np.ndarray,
    counters: np.ndarray,
    tree: bytes,
    rules: np.ndarray,
    handles: Any,
    places: np.ndarray,
    first: int,
    count: int,
    oldest_before: int,
    again: bool | np.bool_,
) -> None:
    """Links in `count` rows, counts the starts that they make eligible, and brings the sum tree up to date.

    `counters` are the table's. `rules` is `counted`, followed by a `StartRule`. `oldest_before` is the
    oldest row that was held before these came. The other arguments are those of `links.extend`.
    """
    counted, length, stride, pad = rules[0], rules[1], rules[2], rules[3]
    ends, whole_episodes, history, cross = rules[4], rules[5], rules[6], rules[7]
    links, heads, written = borrowed(links), borrowed(heads), counters[WRITTEN]
    oldest = max(counters[OLDEST], written - len(links))
    counts, stop = tree_from(tree)[3], first + count
    start = min(max(first, oldest), stop)
    if history:  # This comes first, since the new rows' links replace those of the rows that have left.
        dropped = _drop_starts_without_history(links, counts, oldest_before, min(oldest, first), history)
        catch_up(tree, oldest, written, dropped)
    extend(links, heads, oldest_before, first, count, handles, places, cross != 0, counted != 0, again)
    if whole_episodes:
        changed = _count_episode_starts(links, counts, oldest, start, stop, length)
    elif history:
        changed = _count_starts_with_history(links, counts, oldest, start, stop, length, history)
    else:
        changed = _count_sequence_starts(links, counts, oldest, start, stop, length, stride, pad != 0, ends != 0)
    catch_up(tree, oldest, written, changed)


@inlined
def _is_on_stride(row: Any, stride: int) -> bool:
    return stride == 1 or age_of(row) % stride == 0


@inlined
def _window_start(links: np.ndarray, lap: int, oldest: int, serial: int, length: int) -> int:
    """The first of the `length` steps that end at this row, or -1. Mostly the row before tells it without a walk."""
    row, start = at(links, lap, serial), -1
    if row["previous"] >= oldest:
        window = at(links, lap, row["previous"])["window"]
        if window < -1:
            row["window"] = window + 1
            return -1
        if window >= 0 and row["previous"] - window >= oldest:
            start = at(links, lap, row["previous"] - window)["next"]
    if start < 0:
        start, taken = walk(links, lap, oldest, serial, 1 - length)
        if taken < length - 1:
            row["window"] = taken - (length - 1)
            return -1
    row["window"] = serial - start if serial - start < 2**31 else -1
    return start


@kernel
def _count_sequence_starts(
    links: np.ndarray,
    counts: np.ndarray,
    oldest: int,
    first: int,
    stop: int,
    length: int,
    stride: int,
    pad: bool,
    ends: bool,
) -> np.ndarray:
    """Counts the starts that the new rows `first:stop` make eligible. Returns the older rows whose count changed.

    A start's age is a multiple of `stride`, and needs `length` steps or `pad`. With `ends`, the starts that
    are too late for a whole window in their episode count for its last whole window.
    """
    late_rows, lap = 0, lap_of(oldest, len(links))
    for serial in range(first, stop if ends else first):
        late_rows += length * at(links, lap, serial)["ended"]
    # Each new row counts one start at most. A row is uncounted only if it had a count, from before or from such a row.
    changed, found = np.empty(2 * (stop - first) + min(late_rows, len(links)) + 1, np.int64), 0
    for serial in range(first, stop):
        counts[slot_of(len(links), lap, serial)] = pad and _is_on_stride(at(links, lap, serial), stride)
        moves = ends and at(links, lap, serial)["ended"]
        start = _window_start(links, lap, oldest, serial, length)
        if start >= 0 and (moves or not pad):
            count, late = int(_is_on_stride(at(links, lap, start), stride)), start
            while moves and late != serial:
                late = at(links, lap, late)["next"]
                count += _is_on_stride(at(links, lap, late), stride)
                changed[found] = late
                found += late < first and counts[slot_of(len(links), lap, late)] != 0
                counts[slot_of(len(links), lap, late)] = 0
            counts[slot_of(len(links), lap, start)] = count
            changed[found] = start
            found += start < first
    return changed[:found]


@kernel
def _count_starts_with_history(
    links: np.ndarray, counts: np.ndarray, oldest: int, first: int, stop: int, length: int, history: int
) -> np.ndarray:
    """The same, where a start needs `history` steps before it, and `length` from it on. It returns the new rows too."""
    changed, found, lap = np.empty(2 * (stop - first), np.int64), 0, lap_of(oldest, len(links))
    for serial in range(first, stop):
        counts[slot_of(len(links), lap, serial)] = 0
        changed[found], found = serial, found + 1
        earliest = _window_start(links, lap, oldest, serial, history + length)
        if earliest >= 0:
            start, _ = walk(links, lap, oldest, earliest, history)
            counts[slot_of(len(links), lap, start)] = 1
            changed[found], found = start, found + 1
    return changed[:found]


@kernel
def _drop_starts_without_history(
    links: np.ndarray, counts: np.ndarray, oldest_before: int, oldest: int, history: int
) -> np.ndarray:
    """Uncounts the starts whose history began among the rows `oldest_before:oldest`, which have left. Returns them."""
    changed, found = np.empty(max(0, oldest - oldest_before), np.int64), 0
    lap = lap_of(oldest_before, len(links))
    for serial in range(oldest_before, oldest):
        start, taken = walk(links, lap, oldest_before, serial, history)
        if taken == history:
            counts[slot_of(len(links), lap, start)] = 0
            changed[found], found = start, found + 1
    return changed[:found]


@kernel
def _count_episode_starts(
    links: np.ndarray, counts: np.ndarray, oldest: int, first: int, stop: int, min_length: int
) -> np.ndarray:
    """The same, where a start is the first step of a whole episode of `min_length` steps or more."""
    changed, found, lap = np.empty(stop - first, np.int64), 0, lap_of(oldest, len(links))
    for serial in range(first, stop):
        counts[slot_of(len(links), lap, serial)] = 0
        if at(links, lap, serial)["ended"]:
            start, taken = walk(links, lap, oldest, serial, -len(links))
            if taken + 1 >= min_length and age_of(at(links, lap, start)) == 0:
                counts[slot_of(len(links), lap, start)] = 1
                changed[found] = start
                found += start < first
    return changed[:found]
