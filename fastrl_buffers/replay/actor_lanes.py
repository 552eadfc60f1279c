"""ActorLanes: keeps the rows of processes that attach to one buffer apart, though each counts its ids from 0.

An actor keeps an `env_id` unless a living actor has it. A restarted actor thus takes over its old lane, so that
restarts add no lanes, and its episodes are numbered on from the last one there.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..core.leaves import Field, keys_under
from ..core.rows import Rows
from ..core.steps import IDS
from ..storage.memmap import SharedFolder
from ..storage.serials import batches_of
from .ring import Ring
from .splices import obs_jumps

SPARE_LANES = 10**9  # What is added to an `env_id` that is taken, as often as need be.
_ID = Field(torch.int64, ())


class _Shift(NamedTuple):
    """What is added to the ids of one of an actor's lanes."""

    env_id: int
    episode_id: int


class ActorLanes:
    """The lanes of one attached copy of a buffer. They are its own until it is closed or its process ends."""

    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder
        self._shifts: dict[int, _Shift] = {}  # By the actor's own `env_id`.
        self._newest: dict[int, int] = {}  # By lane, the serial number of its newest row among those searched.
        self._searched = (-1, 0)  # A ring's generation, and the serial number up to which it was searched.

    def as_stored(self, rows: Rows, ring: Ring) -> Rows:
        """Returns rows of the ring's layout with the ids that they are to be stored under. Call it under the locks."""
        fields = rows.layout.fields
        if fields.get("env_id") != _ID:
            return rows
        lanes = rows.array("env_id").tolist()
        if new_lanes := set(lanes) - self._shifts.keys():
            self._find_newest_rows(ring)
            for place, lane in enumerate(lanes):
                if lane in new_lanes and lane not in self._shifts:
                    self._shifts[lane] = self._claim(lane, rows, place, ring)
        shifts = [self._shifts[lane] for lane in lanes]
        if not any(map(any, shifts)):
            return rows
        by_key = zip(_Shift._fields, np.array(shifts).T)
        return ring.layout.adopt(rows.replace({key: rows.array(key) + by for key, by in by_key if by.any()}))

    def _claim(self, own_lane: int, rows: Rows, place: int, ring: Ring) -> _Shift:
        """Finds a lane for the actor's own, whose first row is at that `place`."""
        lane = own_lane
        while not self._folder.claim_lane(lane, self):
            lane += SPARE_LANES
        newest = self._newest.get(lane)
        if newest is None or rows.layout.fields.get("episode_id") != _ID:
            return _Shift(lane - own_lane, 0)
        return _Shift(lane - own_lane, _episodes_to_skip(ring, newest, rows.take([place])))

    def _find_newest_rows(self, ring: Ring) -> None:
        (generation, start), (oldest, written) = self._searched, ring.serial_range()
        if generation != ring.generation:
            self._newest, start = {}, 0
        newest = {lane: serial for lane, serial in self._newest.items() if serial >= oldest}
        layout = ring.layout.select(["env_id"])
        for first, stop in batches_of(max(start, oldest), written):
            lanes = ring.table.read(np.arange(first, stop), layout)["env_id"]
            newest.update(zip(lanes.tolist(), range(first, stop)))
        self._newest, self._searched = newest, (ring.generation, written)


def _episodes_to_skip(ring: Ring, newest: int, row: Rows) -> int:
    """It is 0 if the row follows its lane's newest as it is, as when a running actor has attached again."""
    keys = [key for top in (*IDS, "next_obs") for key in keys_under(ring.layout.keys, top)]
    last = ring.table.read(np.array([newest]), ring.layout.select(keys))
    behind = int(last["episode_id"] - row["episode_id"])
    is_later_step = "step_id" not in last or bool((row["step_id"] > last["step_id"]).all())
    if behind < 0 or (behind == 0 and is_later_step and not obs_jumps(last, row).any()):
        return 0
    return behind + 1
