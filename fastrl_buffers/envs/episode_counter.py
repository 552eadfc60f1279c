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

    lanes: range  # After `move_to`, the `env_id` of each lane.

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
            self.ids = self.ids.clone()
            self.ids[_EPISODE] = torch.as_tensor(next_episode_ids)
            self.ids[_STEP].zero_()
            self.waiting = torch.ones_like(self.waiting)
        else:
            self.ids[_EPISODE] = as_array("episode_id", next_episode_ids)
            self.ids[_STEP] = 0
            self.waiting[:] = True

    def interleave_lanes(self, source: int, num_sources: int) -> None:
        """Renumbers the lanes as Interleave renumbers those of its source number `source`."""
        if isinstance(self.ids, Tensor):
            self.ids = self.ids.clone()
            start, stop, step = (num_sources * each for each in (self.lanes.start, self.lanes.stop, self.lanes.step))
            self.lanes = range(start + source, stop + source, step)
        self.ids[_ENV] = self.ids[_ENV] * num_sources + source

    def move_to(self, device: torch.device) -> None:
        """Turns the counters into tensors on the device. These are never written to, so rows may share them."""
        env_ids = self.ids[_ENV].tolist()
        self.lanes = range(env_ids[0], env_ids[-1] + 1, env_ids[1] - env_ids[0] if env_ids[1:] else 1)
        self.ids = torch.tensor(self.ids, device=device)
        self.waiting = torch.tensor(self.waiting, device=device)
        self._one_step = torch.tensor([[0], [0], [1]], device=device)

    def begin_masked(self, mask: Tensor) -> None:
        """Begins a new episode in each lane of the mask."""
        env_id, episode_id, step_id = self.ids
        self.ids = torch.stack([env_id, episode_id + (mask & ~self.at_first_step), step_id * ~mask])
        self.waiting = self.waiting & ~mask

    def advance_masked(self, ended: Tensor) -> tuple[list[Tensor], Tensor]:
        """Counts a step of all lanes. Returns its three columns of ids, and a mask of the rows that count."""
        (env_id, episode_id, step_id), counted = self._columns(), ~self.waiting
        self.ids = torch.stack([env_id, episode_id, step_id + counted])
        self.waiting = self.waiting | ended
        return [env_id, episode_id, step_id], counted

    def advance_and_begin(self, ended: Tensor) -> list[Tensor]:
        """As `advance_masked` and then `begin_masked(ended)`, if no lane is waiting, in a third of the operations."""
        columns, ids = self._columns(), self.ids + self._one_step
        ids[_EPISODE].add_(ended)
        ids[_STEP].masked_fill_(ended, 0)
        self.ids = ids
        return columns

    def _columns(self) -> list[Tensor]:
        is_refused_by_autograd = self.ids.is_inference() and not torch.is_inference_mode_enabled()
        return list((self.ids.clone() if is_refused_by_autograd else self.ids).unbind())
