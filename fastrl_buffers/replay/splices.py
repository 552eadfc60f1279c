"""Refuses rows that would join two streams of steps, which take turns under one `env_id`.

An open end is a row without a flag that its lane's next row does not continue. A splice is a row whose ids follow both
an open end and its lane's last row, and whose `obs` follows only the open end.
"""

from collections import defaultdict

import numpy as np
from torch import Tensor

from ..core.leaves import Key, keys_under
from ..core.rows import Rows
from ..core.steps import MARKS, find_jumps, marks_of, next_key
from ..storage.table import Table


def obs_jumps(earlier: dict[Key, Tensor], row: Rows) -> np.ndarray:
    """For each of the `earlier` rows, whether its `next_obs` is not the `obs` of `row`."""
    jumps = np.zeros(len(next(iter(earlier.values()), ())), np.bool_)
    for key in keys_under(row.keys(), "obs"):
        next_obs = earlier.get(next_key(key))
        if next_obs is not None and next_obs.shape[1:] == row[key].shape[1:]:
            jumps |= find_jumps(next_obs, row[key].expand(next_obs.shape))
    return jumps


def refuse_splices(table: Table, held: np.ndarray, rows: Rows) -> None:
    """`held` has the rising serial numbers of the table's rows that the new `rows` may go on from."""
    next_obs = table.layout.select(keys_under(table.layout.keys, "next_obs"))
    if not next_obs.keys:
        return

    def follows(row: Rows, places: list[int]) -> bool:
        """Whether its `obs` follows one of these rows. The held ones are counted first, and then the new ones."""
        old, new = [place for place in places if place < len(held)], [p - len(held) for p in places if p >= len(held)]
        parts = ([table.read(held[old], next_obs)] if old else []) + ([rows.take(new).leaves()] if new else [])
        return not all(obs_jumps(part, row).all() for part in parts)

    part = table.layout.select(MARKS.keys)
    marks = marks_of(part.check(table.read(held, part), len(held))).tolist() + marks_of(rows).tolist()
    last_of_lane: dict[int, int] = {}
    open_ends: dict[tuple[int, ...], list[int]] = defaultdict(list)  # By their ids.
    for place, (lane, episode, step, _, _) in enumerate(marks):
        last, last_of_lane[lane] = last_of_lane.get(lane), place
        if last is None:
            continue
        ids_before, has_flag = (lane, episode, step - 1), any(marks[last][3:])
        counts_on = has_flag and step > 1 and marks[last][2] == step - 1  # As after a lost life, it opens an episode.
        goes_on = place >= len(held) and (counts_on or marks[last][:3] == ids_before)
        if not (goes_on or has_flag):
            open_ends[marks[last][:3]].append(last)
        elif goes_on and ids_before in open_ends:
            row = rows.take([place - len(held)])
            if not follows(row, [last]) and follows(row, open_ends[ids_before]):
                raise ValueError(
                    f"two streams of steps take turns under env_id {lane}, and this buffer would splice them; give "
                    "each stepper its own first_env_id, or each stream its own env_id"
                )
