"""Time order in a ring: links between the rows of a lane.

Each row has a `LINK` record. A link is a serial number, and one below `oldest` leads nowhere, so nothing has to be done
when a row leaves. A row's `next` is younger than it, and so never leaves first.

Each lane's newest row is found through a hash table. `heads` holds the serial number of a bucket's newest row plus 1,
and `chain` leads on to the newest rows of the bucket's other lanes, ever older. So a lane that ends costs nothing.

A row without a flag, which its lane's next row does not continue, is an open end. As many further buckets of `heads`
find those by their three ids, in the same way. The last three entries of `heads` are no buckets, and are named below.

`origin` is the `step_id` at which a row's episode began, as in `count_ages`. A row's age is its `step_id` minus
that. `window` is how far back the sequence that ends at the row starts, in serial numbers. If it is negative, it is
how many steps that sequence lacks.
"""

from typing import Any

import numpy as np

from .jit import inlined, kernel, prefetch
from .lanes import hash_of_lane
from .memory import flat, numbers_in

LINK = np.dtype(
    [(name, np.int64) for name in ("env_id", "episode_id", "step_id", "origin", "next", "previous", "chain")]
    + [("window", np.int32), ("ended", np.bool_)],
    align=True,
)
LATE_ORIGINS = -1  # Whether any row's origin is not 0.
WENT_BACK = -2  # The serial number plus 1 of the last row with which a lane went back in time.
OPEN_END = -3  # The same of the newest open end.
_NO_BUCKETS = 3
_AHEAD_BYTES = 1024  # Of the links that are prefetched for the rows to come.


@inlined
def lap_of(serial: int, capacity: int) -> int:
    """The serial number in slot 0, on this row's lap of the ring."""
    return serial - serial % capacity


@inlined
def at(by_slot: np.ndarray, lap: int, serial: int) -> Any:
    """A row's entry in an array by slot."""
    return by_slot[slot_of(len(by_slot), lap, serial)]


@inlined
def slot_of(capacity: int, lap: int, serial: int) -> np.uint64:
    """A row on this `lap` or the next needs no slow division. From the oldest row's, that is each row held."""
    slot = np.uint64(serial - lap - capacity * (serial - lap >= capacity))
    return slot if slot < np.uint64(capacity) else np.uint64(serial) % np.uint64(capacity)


def size_of_heads(buckets: int) -> int:
    return 2 * buckets + _NO_BUCKETS


@inlined
def _bucket_of_lane(heads: np.ndarray, env_id: int) -> int:
    buckets = (len(heads) - _NO_BUCKETS) >> 1
    bucket = (hash_of_lane(env_id >> 4, 32) * buckets >> 32) + (env_id & 15)  # Neighbours stay close.
    return bucket if bucket < buckets else bucket % buckets


@inlined
def _bucket_of_open_end(heads: np.ndarray, ids: tuple[int, int, int]) -> int:
    buckets = (len(heads) - _NO_BUCKETS) >> 1
    mixed = hash_of_lane(hash_of_lane(hash_of_lane(ids[0], 32) + ids[1], 32) + ids[2], 32)
    return buckets + (mixed * buckets >> 32)


@inlined
def newest_open_end(heads: np.ndarray, ids: tuple[int, int, int]) -> int:
    """The start of the chain that has the open ends with these ids, or -1."""
    return heads[_bucket_of_open_end(heads, ids)] - 1


@kernel
def newest_of(links: np.ndarray, heads: np.ndarray, oldest: int, env_id: int) -> int:
    """The newest row of a lane, or -1."""
    serial = heads[_bucket_of_lane(heads, env_id)] - 1
    while serial >= oldest and links[serial % len(links)]["env_id"] != env_id:
        serial = links[serial % len(links)]["chain"]
    return serial if serial >= oldest else -1


@inlined
def _replace_newest(links: np.ndarray, lap: int, heads: np.ndarray, oldest: int, serial: int, row: Any) -> int:
    """Makes this row its lane's newest. It returns the row that was the newest before, or -1."""
    bucket = _bucket_of_lane(heads, row["env_id"])
    row["chain"], heads[bucket] = heads[bucket] - 1, serial + 1
    younger = row
    while younger["chain"] >= oldest:
        found = younger["chain"]
        older = at(links, lap, found)
        if older["env_id"] == row["env_id"]:
            younger["chain"] = older["chain"]
            return found
        younger = older
    return -1


@inlined
def _add_open_end(links: np.ndarray, lap: int, heads: np.ndarray, serial: int) -> None:
    """Its chain stays in order, so that a row which has left hides none that is held."""
    row = at(links, lap, serial)
    bucket = _bucket_of_open_end(heads, (row["env_id"], row["episode_id"], row["step_id"]))
    heads[OPEN_END] = max(heads[OPEN_END], serial + 1)
    if heads[bucket] <= serial:
        row["chain"], heads[bucket] = heads[bucket] - 1, serial + 1
        return
    younger = at(links, lap, heads[bucket] - 1)
    while younger["chain"] > serial:
        younger = at(links, lap, younger["chain"])
    row["chain"], younger["chain"] = younger["chain"], serial


@inlined
def age_of(row: Any) -> int:
    return row["step_id"] - row["origin"]


@inlined
def _origin(before: Any, row: Any, counted: bool) -> int:
    """The origin of a new row, from the link of its lane's row `before`. It is the rule of `lanes._origin`."""
    step, same_id = row["step_id"], row["episode_id"] == before["episode_id"]
    if step == 0:
        return 0
    if not before["ended"]:
        return before["origin"] if same_id else 0
    if same_id and step > before["step_id"]:
        return before["step_id"] + 1
    return step if step == before["step_id"] + 1 and (counted or step > 1) else 0


@kernel
def extend(
    links: np.ndarray,
    heads: np.ndarray,
    oldest: int,
    first: int,
    count: int,
    handles: bytes,
    places: np.ndarray,
    cross: bool,
    counted: bool,
    again: bool | np.bool_,
) -> None:
    """Links in `count` rows from serial `first` on, each to the one that it `lanes.continues`.

    Args:
        oldest: The oldest row that was held before them.
        handles, places: The handles of their columns, and which are those of the three ids and the two flags.
        cross: Whether an episode's end also leads to the next one's first step.
        counted: Whether the episode ids were counted from the flags.
        again: Whether these rows have been linked before. A lane's oldest row then keeps its origin, which no older
            row can tell.
    """
    env_id = numbers_in(handles, places[0], count, np.int64)
    episode_id = numbers_in(handles, places[1], count, np.int64)
    step_id = numbers_in(handles, places[2], count, np.int64)
    terminated = numbers_in(handles, places[3], count, np.uint8)
    truncated = numbers_in(handles, places[4], count, np.uint8)
    lap = lap_of(oldest, len(links))
    for i in range(count):
        slot = slot_of(len(links), lap, first + i)
        prefetch(np.int64(links.ctypes.data) + np.int64(slot) * links.itemsize + _AHEAD_BYTES)
        row = links[slot]
        same_lane = row["env_id"] == env_id[i]
        if not (again and same_lane and row["episode_id"] == episode_id[i] and row["step_id"] == step_id[i]):
            row["origin"] = 0
        row["env_id"], row["episode_id"], row["step_id"] = env_id[i], episode_id[i], step_id[i]
        row["ended"], row["next"], row["previous"] = terminated[i] != 0 or truncated[i] != 0, -1, -1
        serial = _replace_newest(links, lap, heads, max(oldest, first + i + 1 - len(links)), first + i, row)
        if serial >= 0:
            before = at(links, lap, serial)
            row["origin"] = _origin(before, row, counted)
            goes_on = row["episode_id"] == before["episode_id"] and row["step_id"] == before["step_id"] + 1
            if (cross and age_of(row) == 0) if before["ended"] else goes_on:
                before["next"], row["previous"] = first + i, serial
            elif not before["ended"]:
                _add_open_end(links, lap, heads, serial)
            if (episode_id[i], step_id[i]) <= (before["episode_id"], before["step_id"]):
                heads[WENT_BACK] = first + i + 1
        if row["origin"]:
            heads[LATE_ORIGINS] = 1


@kernel
def walk(links: np.ndarray, lap: int, oldest: int, serial: int, steps: int) -> tuple[int, int]:
    """Follows up to `steps` links, backwards if negative. It returns the row that it reached, and the steps taken."""
    taken = 0
    while taken < abs(steps):
        ahead = at(links, lap, serial)["next"] if steps > 0 else at(links, lap, serial)["previous"]
        if ahead < oldest:
            break
        serial, taken = ahead, taken + 1
    return serial, taken


AHEAD, BEHIND = 0, 1  # The two jumps of a row.


@inlined
def _jump_length(age: int) -> int:
    """The largest power of two that divides the age."""
    return age & -age


@kernel
def add_jumps(links: np.ndarray, jumps: np.ndarray, oldest: int, first: int, stop: int) -> None:
    """Gives the rows `first:stop` their jumps, and the rows before them those that lead to these.

    `jumps` is int32 `[capacity, 2]`. A row's two jumps go `_jump_length` steps along its episode, as in a Fenwick tree,
    so that a few dozen reach any step. Each is a distance in serial numbers, or 0 if there is no such row.
    """
    lap = lap_of(oldest, len(links))
    for serial in range(first, stop):
        row, own = at(links, lap, serial), at(jumps, lap, serial)
        own[AHEAD] = own[BEHIND] = 0
        earlier, steps = row["previous"], 1
        if earlier < oldest or at(links, lap, earlier)["ended"]:
            continue
        while oldest <= earlier and serial - earlier < 2**31 and steps <= _jump_length(age_of(row)):
            theirs = at(jumps, lap, earlier)
            if steps == _jump_length(age_of(row)):
                own[BEHIND] = serial - earlier
            else:
                theirs[AHEAD] = serial - earlier
            earlier, steps = earlier - theirs[BEHIND] if theirs[BEHIND] else -1, 2 * steps


@kernel
def shift(
    links: np.ndarray, jumps: np.ndarray, oldest: int, serials: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Moves each row up to its `steps` along its episode. It returns the rows reached, and the signed steps taken.

    `jumps` is as in `add_jumps`, or empty. The rows move in turns, so that their cache misses overlap.
    """
    reached, moved, lap = serials.copy(), np.empty(len(serials), np.int64), lap_of(oldest, len(links))
    ages, moving, count = np.empty(len(serials), np.int64), np.empty(len(serials), np.int64), 0
    for i in range(len(serials)):
        moved[i], ages[i], moving[count] = 0, age_of(at(links, lap, serials[i])), i
        count += steps[i] != 0
    while count:
        still_moving = 0
        for i in moving[:count]:
            sign, length = 1 if steps[i] > 0 else -1, _jump_length(ages[i] + moved[i])
            jump = at(jumps, lap, reached[i])[AHEAD if sign > 0 else BEHIND] if len(jumps) else 0
            target = reached[i] + sign * jump
            if jump == 0 or target < oldest or length > abs(steps[i] - moved[i]):
                row = at(links, lap, reached[i])
                target, length = row["next"] if sign > 0 else row["previous"], 1
                if target < oldest or (row if sign > 0 else at(links, lap, target))["ended"]:
                    continue
            reached[i], moving[still_moving] = target, i
            moved[i] += sign * length
            still_moving += moved[i] != steps[i]
        count = still_moving
    return reached, moved


@kernel
def shift_within(
    links: np.ndarray, oldest: int, first: np.ndarray, last: np.ndarray, lengths: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Finds the row `steps` after each `first`, given that `last` is `lengths` after it. A row that it misses is -1.

    It looks where the row would lie if the lanes took turns evenly. Any row of its lane there is of the same run.
    """
    found, lap = np.empty(len(first), np.int64), lap_of(oldest, len(links))
    for i in range(len(first)):
        guess = first[i] + steps[i] * ((last[i] - first[i]) // max(1, lengths[i]))
        start, row = at(links, lap, first[i]), at(links, lap, guess)
        found[i] = guess if row["env_id"] == start["env_id"] and row["step_id"] == start["step_id"] + steps[i] else -1
    return found


@kernel
def runs(
    links: np.ndarray, counts: np.ndarray, oldest: int, starts: np.ndarray, n: int, last: np.ndarray, span: np.ndarray
) -> np.ndarray:
    """The serial numbers of up to `n` steps from each start, run after run. It fills in `last` and `span`.

    If there are `counts`, a run stops before a row that has 0 there.
    """
    _, moved = shift(links, np.empty((0, 2), np.int32), oldest, starts, np.full(len(starts), n - 1, np.int64))
    rows, count, lap = np.empty(moved.sum() + len(starts), np.int64), 0, lap_of(oldest, len(links))
    for w, serial in enumerate(starts):
        for step in range(moved[w] + 1):
            if step and len(counts) and not counts[serial % len(counts)]:
                break
            rows[count], last[w], span[w] = serial, serial, step + 1
            serial, count = at(links, lap, serial)["next"], count + 1
    return rows[:count]


@inlined
def _are_neighbours(links: np.ndarray, lap: int, start: int, age: int, length: int) -> bool:
    """Whether the `length` rows from `start` on are steps of one episode, as where one env fills the buffer.

    A positive `window` was worked out for sequences of at least this length. Episodes leave it at 0.
    """
    end = start + length - 1
    last = at(links, lap, end)
    is_unbroken = last["previous"] == end - 1 and last["window"] == length - 1
    return is_unbroken and age >= 0 and age_of(last) == age + length - 1


@kernel
def windows(
    links: np.ndarray,
    oldest: int,
    starts: np.ndarray,
    before: int,
    rows: np.ndarray,
    real: np.ndarray,
    opening: np.ndarray,
) -> bool:
    """Fills in the serial numbers `rows`, `[starts, time]`, from `before` steps ahead of each start on.

    Where the links end, the nearest row is repeated, and `real` is False. `opening` marks the first steps of episodes.
    Returns whether any row was repeated.
    """
    length, lap = rows.shape[1] - before, lap_of(oldest, len(links))
    scattered = np.empty(len(starts), np.int64)  # The windows whose links must be followed.
    scattered_count = 0
    for start in starts:
        for row in (start, start + length - 1):
            prefetch(np.int64(links.ctypes.data) + row % len(links) * links.itemsize)
    for w, start in enumerate(starts):
        age = age_of(at(links, lap, start))
        rows[w, before], real[w, before], opening[w, before] = start, True, age == 0
        if _are_neighbours(links, lap, start, age, length):
            for k in range(1, length):
                rows[w, before + k], real[w, before + k], opening[w, before + k] = start + k, True, False
        else:
            scattered[scattered_count] = w
            scattered_count += 1
    columns = flat(rows), flat(real), flat(opening)
    is_padded = _follow(links, lap, oldest, scattered[:scattered_count] * rows.shape[1] + before, length - 1, *columns)
    if before:
        is_padded |= _follow(links, lap, oldest, np.arange(len(starts)) * rows.shape[1] + before, -before, *columns)
    return is_padded


@kernel
def _follow(
    links: np.ndarray,
    lap: int,
    oldest: int,
    places: np.ndarray,
    steps: int,
    rows: np.ndarray,
    real: np.ndarray,
    opening: np.ndarray,
) -> bool:
    """Fills in `steps` entries after each of the `places` in the flat windows, or before them if negative."""
    sign, is_padded = 1 if steps > 0 else -1, False
    coming = np.empty(len(places), np.int64)  # For each window, the row that its last one leads to.
    for i in range(len(places)):
        row = at(links, lap, rows[places[i]])
        coming[i] = row["next"] if steps > 0 else row["previous"]
    for step in range(sign, steps + sign, sign):  # Time is the outer loop, so that the cache misses of a batch overlap.
        for i in range(len(places)):
            place, serial = np.uint64(places[i] + step), coming[i]
            if serial < oldest:
                rows[place], real[place], opening[place] = rows[places[i] + step - sign], False, False
                is_padded = True
                continue
            slot = slot_of(len(links), lap, serial)
            row = links[slot]
            rows[place], real[place], opening[place] = serial, True, age_of(row) == 0
            coming[i] = row["next"] if steps > 0 else row["previous"]
            guess = np.int64(slot) + 4 * (coming[i] - serial)  # Lanes tend to take turns evenly.
            prefetch(np.int64(links.ctypes.data) + guess * links.itemsize)
    return is_padded
