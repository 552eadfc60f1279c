"""Adds rows to a ring that has a unit in one call: it counts their missing ids, appends them, and links them in.

These kernels take only rows that go on as usual. They decline any others before they have changed anything.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import kernel, kernel_with_gil
from .lanes import MARK, add_ids_in_place, ends, has_equal_bytes
from .links import LINK
from .memory import ADDRESSES, OLDEST, WRITTEN, address_in, append, copy_memory, numbers_in
from .objects import find_values
from .splices import may_splice
from .starts import link_and_count


class RingArrays(NamedTuple):
    """Kernels are given the handles of these arrays, and then of the last `next_obs` for each of the `obs_pairs`."""

    links: np.ndarray
    heads: np.ndarray
    rules: np.ndarray  # As `link_and_count` takes them.
    places: np.ndarray  # Of the marks among the table's columns, of which any counted ids are the last.
    given_places: np.ndarray  # The same among the columns of the rows that are added.
    last_marks: np.ndarray  # Of each lane, from which ids are counted on. They are updated in place.
    obs_pairs: np.ndarray  # For rows without any id, `[pairs, 2]`: the columns of a leaf of `obs` and of `next_obs`.
    sizes: np.ndarray  # The lengths of `heads`, `last_marks` and `obs_pairs`, and the number of counted ids.


_LINKS, _HEADS, _RULES, _PLACES, _GIVEN_PLACES, _LAST_MARKS, _OBS_PAIRS, _SIZES, _LAST_NEXT_OBS = range(9)


@kernel
def append_and_link(
    table: np.ndarray, counters: np.ndarray, columns: np.ndarray, arrays: bytes, tree: bytes, given: Any, count: int
) -> tuple[int, int]:
    """Takes the handles of `count` rows. Returns the range of their serial numbers, which is empty if it declines."""
    sizes = numbers_in(arrays, _SIZES, 4, np.int64)
    links, heads = numbers_in(arrays, _LINKS, len(table), LINK), numbers_in(arrays, _HEADS, sizes[0], np.int64)
    rules, places = numbers_in(arrays, _RULES, 8, np.int64), numbers_in(arrays, _PLACES, 5, np.int64)
    given_columns = len(columns) - sizes[3]

    scratch = np.empty(len(columns) + 1 + sizes[3] * count, np.int64)  # The handles, and then the counted ids.
    handles, ids = scratch[: len(columns) + 1], np.int64(scratch.ctypes.data) + 8 * (len(columns) + 1)
    for c in range(len(columns)):
        handles[c] = address_in(given, c) if c < given_columns else ids + 8 * count * (c - given_columns)
        if handles[c] == 0:  # It has no bytes, or its memory has been freed.
            return 0, 0
    handles[-1] = ADDRESSES

    oldest_before = max(counters[OLDEST], counters[WRITTEN] - len(table))
    if sizes[3]:
        if not _count_ids(arrays, columns, handles, count, rules[0] != 0):
            return 0, 0
    elif may_splice(links, heads, oldest_before, handles, places, count):
        return 0, 0
    first = append(table, counters, columns, handles, count)
    link_and_count(links, heads, counters, tree, rules, handles, places, first, count, oldest_before, np.bool_(False))
    return first, first + count


@kernel
def _count_ids(arrays: bytes, columns: np.ndarray, handles: Any, count: int, episodes: bool) -> bool:
    """Fills the last columns with the ids that the rows lack, as a StepReader would."""
    sizes, places = numbers_in(arrays, _SIZES, 4, np.int64), numbers_in(arrays, _GIVEN_PLACES, 5, np.int64)
    last, pairs = (
        numbers_in(arrays, _LAST_MARKS, sizes[1], MARK),
        numbers_in(arrays, _OBS_PAIRS, (sizes[2], 2), np.int64),
    )
    flags = numbers_in(handles, places[3], count, np.uint8), numbers_in(handles, places[4], count, np.uint8)
    for p in range(len(pairs)):
        obs, next_obs, size = handles[pairs[p, 0]], handles[pairs[p, 1]], columns[pairs[p, 1], 1]
        if not has_equal_bytes(obs, next_obs, address_in(arrays, _LAST_NEXT_OBS + p), size, flags, ends(last[0])):
            return False
    if not add_ids_in_place(last, handles, places, count, episodes, handles[-1 - sizes[3] :]):
        return False
    for p in range(len(pairs)):
        next_obs, size = handles[pairs[p, 1]], columns[pairs[p, 1], 1]
        copy_memory(address_in(arrays, _LAST_NEXT_OBS + p), next_obs + (count - 1) * size, size)
    return True


@kernel_with_gil
def append_values_and_link(
    plan: np.ndarray,
    item: int,
    is_list_of_rows: bool,
    table: np.ndarray,
    counters: np.ndarray,
    columns: np.ndarray,
    arrays: bytes,
    tree: bytes,
) -> tuple[int, int]:
    """As `append_and_link`, for a small item that `objects.find_values` reads."""
    handles, count = find_values(plan, item, is_list_of_rows, table.shape[1])
    return append_and_link(table, counters, columns, arrays, tree, handles, count) if count else (0, 0)
