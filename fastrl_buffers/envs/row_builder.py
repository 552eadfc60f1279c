"""RowBuilder: joins each step's result with the observation before it, which makes a row of the step stream."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.layout import NUMPY_DTYPES, Arrays, Key, to_tensordict
from .episode_counter import EpisodeCounter, Lanes
from .info_warnings import InfoWatch
from .row_schema import RowSchema
from .spaces import cast, checked_array

Item: TypeAlias = Arrays | TensorDictBase  # The rows of one step.
REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)


class RowBuilder:
    """Keeps each lane's last observation, and makes rows of the steps that follow it.

    A backend calls `begin` after it has reset some envs, and `record` after it has stepped some. Here an observation
    is a list of arrays with lanes first, in the order of `schema.all_obs_keys`: the leaves of `obs`, and then the
    `extra_obs`, such as `pixels`.
    """

    def __init__(self, schema: RowSchema) -> None:
        self.schema = schema
        self.counter = EpisodeCounter(schema.num_lanes, schema.options.first_env_id)
        self.info_watch = InfoWatch(schema.info_keys())
        self.last_obs: list[Any] = [
            np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.observations.leaves
        ]

    def begin(self, lanes: Any, obs: Sequence[Any]) -> None:
        """Begins new episodes in the lanes at these positions. `obs` has one row for each of them."""
        for first, last in zip(self.copy_obs(obs), self.last_obs):
            last[lanes] = first
        self.counter.begin(lanes)

    def record(
        self,
        action: list[np.ndarray],
        next_obs: list[np.ndarray],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: list[np.ndarray],
        extras: dict[Key, Tensor],
        lanes: Lanes = None,
    ) -> Item:
        """Returns the rows for one step of the lanes. A lane that is waiting for its next episode gets no row.

        `action`, `info` and `extras` go into the rows as they are, so they must be copies in the rows' dtypes.
        """
        schema = self.schema
        next_obs = self.copy_obs(next_obs)
        reward = reward.astype(REWARD_DTYPE, "C")
        terminated = cast("terminated", terminated, FLAG_DTYPE)
        truncated = cast("truncated", truncated, FLAG_DTYPE)

        if lanes is None:
            obs = self.last_obs
            self.last_obs = list(map(np.ndarray.copy, next_obs))
        else:
            obs = [leaf[lanes] for leaf in self.last_obs]
            for last, leaf in zip(self.last_obs, next_obs):
                last[lanes] = leaf
        ids, counted = self.counter.advance(lanes, terminated, truncated)

        columns = dict(zip(schema.row_keys, (*obs, *action, *next_obs, *info, reward, terminated, truncated, *ids)))
        if schema.lane_labels:
            for key, labels in schema.lane_labels.items():
                columns[key] = labels.copy() if lanes is None else labels[lanes]
        count = len(terminated)
        if counted is not None:
            count = len(counted)
            columns = {key: column[counted] for key, column in columns.items()}
            extras = {
                key: leaf.index_select(0, torch.from_numpy(counted).to(leaf.device)) for key, leaf in extras.items()
            }

        # Arrays are quicker to make than a TensorDict, so the rows stay in numpy wherever numpy can hold them.
        if (
            schema.device
            or schema.is_bfloat16
            or (extras and any(leaf.dtype not in NUMPY_DTYPES for leaf in extras.values()))
        ):
            return to_tensordict(schema.to_tensors([*columns], columns.values()) | extras, (count,), schema.device)
        for key, extra in extras.items():
            columns[key] = extra.numpy()
        return Arrays(columns, count)

    def copy_obs(self, obs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns a copy of an observation in the rows' dtypes."""
        schema = self.schema
        copies = schema.observations.copy_for_rows(obs)
        for i, key in enumerate(schema.extra_obs, len(copies)):
            if i == len(self.last_obs):  # An extra observation has no space, so its first value fixes its shape.
                self.last_obs.append(np.zeros((schema.num_lanes, *obs[i].shape[1:]), schema.stored_dtype(obs[i])))
            last = self.last_obs[i]
            copies.append(cast(key, checked_array(key, obs[i], (len(obs[0]), *last.shape[1:])), last.dtype))
        return copies
