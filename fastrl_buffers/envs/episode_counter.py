"""EpisodeCounter: the `env_id`, `episode_id` and `step_id` of each lane. Every backend counts with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import as_array
from ..kernels import lane_ids

Lanes = np.ndarray | None  # The positions of some lanes in rising order, or None for all lanes.
_ENV, _EPISODE, _STEP = range(3)  # The rows of `EpisodeCounter.ids`.


class EpisodeCounter:
    """Counts the episodes of each lane, and the steps of its current episode.

    A lane is `waiting` from the end of an episode until the next one begins, and its steps meanwhile do not count:

        call          begin  advance  advance, with a flag  advance  begin  advance
        episode_id           0        0                     no row          1
        step_id              0        1                     no row          0
        then waiting  no     no       yes                   yes      no     no

    An episode without a step does not use up an id. `begin` and `advance` take the lanes' positions. After `move_to`,
    `begin_masked` and `advance_masked` take their place, since to find positions would wait for the device.
    """

    def __init__(self, num_lanes: int, first_env_id: int) -> None:
        self.ids: Any = np.zeros((3, num_lanes), np.int64)  # Those of each lane's next row. An array or a tensor.
        self.ids[_ENV] = first_env_id + np.arange(num_lanes)
        self.waiting: Any = np.ones(num_lanes, np.bool_)
        self._all_lanes = np.arange(num_lanes)
        self._counted = np.empty(num_lanes, np.int64)  # Room for a result of `advance`.

    @property
    def at_first_step(self) -> Any:
        """A mask of the lanes that have taken no step in their episode."""
        return self.ids[_STEP] == 0

    def next_episode_ids(self) -> Any:
        """Returns the id that each lane's next episode will have."""
        return self.ids[_EPISODE] + ~self.at_first_step

    def begin(self, lanes: np.ndarray) -> None:
        """Begins a new episode in each of the lanes."""
        lane_ids.begin(self.ids, self.waiting, lanes)

    def advance(self, lanes: Lanes, marks: Sequence[np.ndarray], start: int) -> np.ndarray | None:
        """Counts a step of the lanes. Returns the rows that count, or None if all do.

        `marks` are the columns of the two flags, which it reads, and of the three ids, which it writes. They have a row
        for each of the lanes, from `start` on.
        """
        if lanes is None:
            lanes = self._all_lanes
        count = lane_ids.advance(self.ids, self.waiting, lanes, start, self._counted, *marks)
        return None if count == len(lanes) else self._counted[:count]

    def break_off(self, lanes: int | slice) -> None:
        """Ends the episodes of these lanes without a flag, which makes a break in their rows."""
        self.waiting[lanes] = True

    def break_off_all(self, next_episode_ids: np.ndarray | Tensor) -> None:
        """Ends all episodes without a flag, and sets the ids of the next ones."""
        if isinstance(self.ids, Tensor):
            self.ids[_EPISODE] = torch.as_tensor(next_episode_ids)
            self.ids[_STEP].zero_()
            self.waiting = torch.ones_like(self.waiting)
        else:
            self.ids[_EPISODE] = as_array("episode_id", next_episode_ids)
            self.ids[_STEP] = 0
            self.waiting[:] = True

    def interleave_lanes(self, source: int, num_sources: int) -> None:
        """Renumbers the lanes as Interleave renumbers those of its source number `source`."""
        self.ids[_ENV] = self.ids[_ENV] * num_sources + source

    def move_to(self, device: torch.device) -> None:
        """Turns the counters into tensors on the device."""
        with torch.inference_mode(False):  # Or the ids could not be written outside inference mode.
            self.ids = torch.tensor(self.ids, device=device)
            self.waiting = torch.tensor(self.waiting, device=device)

    def begin_masked(self, mask: Tensor) -> None:
        """Begins a new episode in each lane of the mask."""
        self.ids[_EPISODE] += mask & ~self.at_first_step
        self.ids[_STEP] *= ~mask
        self.waiting = self.waiting & ~mask

    def advance_masked(self, ended: Tensor) -> tuple[list[Tensor], Tensor]:
        """Counts a step of all lanes. Returns its three columns of ids, and a mask of the rows that count."""
        columns = list(map(Tensor.clone, self.ids))
        counted = ~self.waiting
        self.ids[_STEP] += counted
        self.waiting = self.waiting | ended
        return columns, counted
