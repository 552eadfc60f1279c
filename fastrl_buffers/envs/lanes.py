"""LaneTracker: where each lane stands, which is its last observation and the ids of its next row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.leaves import as_array
from ..kernels.stepping import begin_episodes
from .lane_values import Lanes as Lanes
from .lane_values import where_lanes
from .row_schema import RowSchema
from .spaces import cast, checked_array

_ENV, _EPISODE, _STEP = range(3)  # The rows of `LaneTracker.ids`.


class LaneTracker:
    """Keeps each lane's last observation, and counts its episodes and the steps of the current one.

    A lane is `waiting` from the end of an episode until the next one begins, and its steps meanwhile do not count:

        event         begin  a step   a step with a flag    a step   begin  a step
        episode_id           0        0                     no row          1
        step_id              0        1                     no row          0
        then waiting  no     no       yes                   yes      no     no

    An episode without a step does not use up an id. An observation is a list of arrays with lanes first, in the order
    of `schema.all_obs_keys`: the leaves of `obs`, and then the `extra_obs`, such as `pixels`.
    """

    def __init__(self, schema: RowSchema) -> None:
        count = schema.num_lanes
        self.schema = schema
        self.last_obs: list[Any] = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in schema.observations.leaves]
        self.ids: Any = np.zeros((3, count), np.int64)  # The `env_id`, `episode_id` and `step_id` of the next rows.
        self.ids[_ENV] = schema.options.first_env_id + np.arange(count)
        self.waiting: Any = np.ones(count, np.bool_)

    @property
    def env_ids(self) -> Any:
        return self.ids[_ENV]

    @property
    def at_first_step(self) -> Any:
        """A mask of the lanes that have taken no step in their episode."""
        return self.ids[_STEP] == 0

    def next_episode_ids(self) -> Any:
        """Returns the id that each lane's next episode will have."""
        return self.ids[_EPISODE] + ~self.at_first_step

    def begin(self, lanes: Any, obs: Sequence[Any] | None = None) -> None:
        """Begins new episodes in the lanes at these positions: at `obs`, with a row for each, or where they are."""
        if obs is not None:
            rows = slice(lanes.item(), lanes.item() + 1) if len(lanes) == 1 else lanes  # A slice is far faster.
            for last, first in zip(self.last_obs, self.copy_obs(obs)):
                last[rows] = first
        begin_episodes(self.ids, self.waiting, lanes)

    def continue_from(self, lanes: Lanes, obs: Sequence[Any]) -> None:
        """Has the lanes act on this observation next."""
        for last, leaf in zip(self.last_obs, obs):
            last[... if lanes is None else lanes] = leaf

    def break_off(self, lanes: int | slice) -> None:
        """Ends the episodes of these lanes without a flag, which makes a break in their rows."""
        self.waiting[lanes] = True

    def break_off_all(self, next_episode_ids: np.ndarray | Tensor) -> None:
        """Ends all episodes without a flag, and sets the ids of the next ones."""
        self.ids[_EPISODE] = as_array("episode_id", next_episode_ids)
        self.ids[_STEP] = 0
        self.waiting[:] = True

    def interleave(self, source: int, num_sources: int) -> None:
        """Renumbers the lanes as Interleave renumbers those of its source number `source`."""
        self.ids[_ENV] = self.ids[_ENV] * num_sources + source

    def copy_obs(self, obs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns a copy of an observation in the rows' dtypes."""
        if not self.schema.extra_obs:
            return self.schema.observations.copy_for_rows(obs)
        self.check_extra_obs(obs)
        return [cast(key, leaf, last.dtype) for key, leaf, last in zip(self.schema.all_obs_keys, obs, self.last_obs)]

    def check_extra_obs(self, obs: Sequence[np.ndarray]) -> None:
        """An extra observation has no space, so its first value fixes its shape, and later ones are held to that."""
        schema = self.schema
        for i, key in enumerate(schema.extra_obs, len(schema.obs_keys)):
            if i == len(self.last_obs):
                self.last_obs.append(np.zeros((schema.num_lanes, *obs[i].shape[1:]), schema.stored_dtype(obs[i])))
            checked_array(key, obs[i], (len(obs[0]), *self.last_obs[i].shape[1:]))


class TensorTracker(LaneTracker):
    """Takes over from the `host` tracker for an env that returns tensors, and keeps everything on its device.

    Lanes are given as masks, since to find positions would wait for the device. Its tensors are replaced and never
    written to, so rows may share them. `lanes_may_wait` says whether a lane can be waiting during a step.
    """

    def __init__(self, host: LaneTracker, schema: RowSchema, lanes_may_wait: bool) -> None:
        self.schema = schema
        self.lanes_may_wait = lanes_may_wait
        self.last_obs = []
        self.ids = torch.tensor(host.ids, device=schema.env_device)
        self.waiting = torch.tensor(host.waiting, device=schema.env_device)
        first, *others = host.env_ids.tolist()
        stride = others[0] - first if others else 1
        self.env_id_range = range(first, first + stride * len(others) + 1, stride)  # The host knows it without a wait.
        self._one_step = torch.tensor([[0], [0], [1]], device=schema.env_device)

    def begin(self, lanes: Tensor, obs: Sequence[Tensor] | None = None) -> None:
        """Here `obs` has a row for every lane."""
        if obs is not None:
            self.last_obs = [where_lanes(lanes, first, last) for first, last in zip(obs, self.last_obs or obs)]
        env_id, episode_id, step_id = self.ids
        self.ids = torch.stack([env_id, episode_id + (lanes & ~self.at_first_step), step_id * ~lanes])
        self.waiting = self.waiting & ~lanes

    def advance_all(self, obs: list[Tensor], ended: Tensor) -> None:
        """Moves all lanes one step on, to `obs`."""
        env_id, episode_id, step_id = self.ids
        self.ids = torch.stack([env_id, episode_id, step_id + ~self.waiting])
        self.last_obs, self.waiting = obs, self.waiting | ended

    def advance_and_begin(self, obs: list[Tensor], ended: Tensor) -> None:
        """As `advance_all` and then `begin(ended)`, if no lane is waiting, in a third of the operations."""
        ids = self.ids + self._one_step
        ids[_EPISODE].add_(ended)
        ids[_STEP].masked_fill_(ended, 0)
        self.last_obs, self.ids = obs, ids

    def break_off_all(self, next_episode_ids: np.ndarray | Tensor) -> None:
        self.ids = self.ids.clone()
        self.ids[_EPISODE] = torch.as_tensor(next_episode_ids)
        self.ids[_STEP].zero_()
        self.waiting = torch.ones_like(self.waiting)

    def interleave(self, source: int, num_sources: int) -> None:
        self.ids = self.ids.clone()
        super().interleave(source, num_sources)
        old = self.env_id_range
        start, stop = (bound * num_sources + source for bound in (old.start, old.stop))
        self.env_id_range = range(start, stop, old.step * num_sources)
