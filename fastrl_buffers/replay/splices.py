"""Refuses rows that would join two streams of steps, which take turns under one `env_id`.

An open end is a row without a flag that its lane's next row does not continue. A splice is a row whose ids follow both
an open end and its lane's last row, and whose `obs` follows only the open end.
"""

from collections import defaultdict
from itertools import compress

import numpy as np
from torch import Tensor

from ..core.leaves import Key, keys_under
from ..core.rows import Rows, concatenated
from ..core.steps import MARKS, find_jumps, marks_of, next_key
from ..storage.serials import batches_of
from ..storage.table import Table

_BATCH_BYTES = 1 << 22  # Of the rows that are compared at once.
_RECENT_ROWS = 128  # So many of the newest show whether the stream's `next_obs` is always its next `obs`.


def obs_jumps(earlier: dict[Key, Tensor], rows: Rows) -> np.ndarray:
    """For each of the `earlier` rows, whether its `next_obs` is not the `obs` of the one row, or of its own row."""
    jumps = np.zeros(len(next(iter(earlier.values()), ())), np.bool_)
    for key in keys_under(rows.keys(), "obs"):
        next_obs = earlier.get(next_key(key))
        if next_obs is not None and next_obs.shape[1:] == rows[key].shape[1:]:
            jumps |= find_jumps(next_obs, rows[key].expand(next_obs.shape))
    return jumps


def refuse_splices(table: Table, links: np.ndarray, held: np.ndarray, rows: Rows) -> None:
    """`held` has the rising serial numbers of the table's rows that the new `rows` may go on from.

    Here the new rows are known by the serial numbers that they are about to get.
    """
    oldest, first = table.counters.serial_range(table.capacity)
    part = table.layout.select(MARKS.keys)
    marks = marks_of(part.check(table.read(held, part), len(held))).tolist() + marks_of(rows).tolist()
    serials = [*held.tolist(), *range(first, first + rows.count)]

    last_of_lane: dict[int, tuple[int, tuple[int, ...], bool]] = {}  # Its serial number, its ids and any flag.
    open_ends: dict[tuple[int, ...], list[int]] = defaultdict(list)  # By their ids.
    steps, doubts = [], []  # The pairs of rows that go on as usual, and those that an open end has a claim on.
    for serial, (lane, episode, step, terminated, truncated) in zip(serials, marks):
        if lane in last_of_lane:
            last, ids, has_flag = last_of_lane[lane]
            if serial < first or ids != (lane, episode, step - 1):
                open_ends[ids] += [] if has_flag else [last]
            elif open_ends.get(ids):
                doubts.append((last, serial, ids))
            elif not has_flag:
                steps.append((last, serial))
        last_of_lane[lane] = serial, (lane, episode, step), terminated or truncated

    jumps = _jumps(table, rows, [(last, serial) for last, serial, _ in doubts])
    doubts = [*compress(doubts, jumps)]
    if not doubts:
        return
    for serial in range(max(oldest, first - _RECENT_ROWS), first):
        before = int(links["previous"][serial % len(links)])
        if before >= oldest and not links["ended"][before % len(links)]:
            steps.append((before, serial))
    first_doubt = doubts[0][1]
    if _jumps(table, rows, [pair for pair in steps if first_doubt - _RECENT_ROWS <= pair[1] < first_doubt]).any():
        return  # With noise or flicker in the observations, a match would be mere chance.
    for last, serial, ids in doubts:
        if not _jumps(table, rows, [(open_end, serial) for open_end in open_ends[ids] if open_end < last]).all():
            raise ValueError(
                f"two streams of steps take turns under env_id {ids[0]}, and this buffer would splice them; give each "
                "stepper its own first_env_id, or each stream its own env_id"
            )


def _jumps(table: Table, rows: Rows, pairs: list[tuple[int, int]]) -> np.ndarray:
    """For each pair of rows, whether the first one's `next_obs` is not the second one's `obs`."""
    first, jumps = table.counters.written, np.zeros(len(pairs), np.bool_)
    for start, stop in batches_of(0, len(pairs), 1 + _BATCH_BYTES // table.layout.width):
        serials, places = np.unique(pairs[start:stop], return_inverse=True)
        held, new, places = serials[serials < first], serials[serials >= first] - first, places.reshape(-1, 2)
        parts = [table.layout.check(table.read(held), len(held))] if len(held) else []
        both = concatenated(parts + ([table.as_stored(rows.take(new))] if len(new) else []))
        jumps[start:stop] = obs_jumps(both.take(places[:, 0]).leaves(), both.take(places[:, 1]))
    return jumps
