"""Finds the rows that a ring might splice, where two streams share a lane. `links` explains the open ends."""

from typing import Any

import numpy as np

from .jit import inlined, kernel
from .lanes import hash_of_lane
from .links import OPEN_END, WENT_BACK, at, lap_of, newest_of, newest_open_end
from .memory import numbers_in

_MOST_BITS, _MOST_PROBES = 17, 8  # Of the hash table of the lanes among new rows.
_LONGEST_CHAIN = 1024  # Of open ends that are looked at. Rows that are added again and again leave many alike.


@inlined
def _ids(handles: Any, places: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        numbers_in(handles, places[0], count, np.int64),
        numbers_in(handles, places[1], count, np.int64),
        numbers_in(handles, places[2], count, np.int64),
    )


@inlined
def _open_ends(links: np.ndarray, heads: np.ndarray, oldest: int, ids: tuple[int, int, int], found: np.ndarray) -> int:
    """Lists in `found` the open ends that have these ids, and returns their count."""
    serial, lap, count = newest_open_end(heads, ids), lap_of(oldest, len(links)), 0
    for _ in range(len(found)):
        if serial < oldest:
            break
        row = at(links, lap, serial)
        found[count] = serial
        count += (row["env_id"], row["episode_id"], row["step_id"]) == ids
        serial = row["chain"]
    return count


@kernel
def _survey(
    links: np.ndarray, heads: np.ndarray, oldest: int, handles: Any, places: np.ndarray, count: int
) -> tuple[bool, bool]:
    """Whether a lane goes back in time with one of the new rows, and whether one of them leaves an open end."""
    env_id, episode_id, step_id = _ids(handles, places, count)
    terminated = numbers_in(handles, places[3], count, np.uint8)
    truncated = numbers_in(handles, places[4], count, np.uint8)
    goes_back = leaves_open_end = False
    bits = min(_MOST_BITS, int(np.log2(count)) + 2)
    newest = np.full(1 << bits, -1, np.int64)  # Each lane's newest row. If it is crowded, later lanes take over.
    for i in range(count):
        bucket = (env_id[i] + hash_of_lane(env_id[i] >> bits, bits)) & (len(newest) - 1)
        for _ in range(_MOST_PROBES):
            if newest[bucket] < 0 or env_id[newest[bucket]] == env_id[i]:
                break
            bucket = (bucket + 1) & (len(newest) - 1)
        last, newest[bucket] = newest[bucket], i
        if last >= 0 and env_id[last] == env_id[i]:
            has_flag, before = (terminated[last] | truncated[last]) != 0, (episode_id[last], step_id[last])
        else:
            serial = newest_of(links, heads, oldest, env_id[i])
            if serial < 0:
                continue
            row = links[serial % len(links)]
            has_flag, before = row["ended"], (row["episode_id"], row["step_id"])
        goes_back |= (episode_id[i], step_id[i]) <= before
        leaves_open_end |= not has_flag and (episode_id[i], step_id[i] - 1) != before
    return goes_back, leaves_open_end


@kernel
def may_splice(links: np.ndarray, heads: np.ndarray, oldest: int, handles: Any, places: np.ndarray, count: int) -> bool:
    """Whether a new row may go on from an open end. That takes a lane which has gone back in time."""
    env_id, episode_id, step_id = _ids(handles, places, count)
    is_one_step, goes_back = True, False
    for i in range(1, count):
        is_one_step &= env_id[i] > env_id[i - 1]
    if not is_one_step:
        goes_back, leaves_open_end = _survey(links, heads, oldest, handles, places, count)
        if goes_back and leaves_open_end:
            return True
    if heads[OPEN_END] > oldest and (goes_back or heads[WENT_BACK] > oldest):
        found = np.empty(_LONGEST_CHAIN, np.int64)
        for i in range(count):
            if _open_ends(links, heads, oldest, (env_id[i], episode_id[i], step_id[i] - 1), found):
                return True
    return False


@kernel
def rows_before(
    links: np.ndarray, heads: np.ndarray, oldest: int, handles: Any, places: np.ndarray, count: int
) -> set[int]:
    """The held rows that the new ones may go on from: the newest of their lanes, and open ends."""
    env_id, episode_id, step_id = _ids(handles, places, count)
    serials, found = set(), np.empty(_LONGEST_CHAIN, np.int64)
    for i in range(count):
        newest = newest_of(links, heads, oldest, env_id[i])
        if newest >= 0:
            serials.add(newest)
        for j in range(_open_ends(links, heads, oldest, (env_id[i], episode_id[i], step_id[i] - 1), found)):
            serials.add(found[j])
    return serials
