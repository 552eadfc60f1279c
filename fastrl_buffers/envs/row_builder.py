"""RowBuilder: joins each step's result with the observation before it, which makes a row of the step stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.blocks import Block
from ..core.layout import NUMPY_DTYPES, Key, Layout, Rows, to_tensordict
from ..core.pipe import Item
from ..core.steps import FLAGS, MARKS, next_key
from .episode_counter import EpisodeCounter, Lanes
from .info_warnings import InfoWatch
from .row_schema import RowSchema
from .spaces import cast, checked_array

REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)


class RowBuilder:
    """Keeps each lane's last observation, and makes rows of the steps that follow it.

    A backend calls `begin` after it has reset some envs, and `record` after it has stepped some. Here an observation
    is a list of arrays with lanes first, in the order of `schema.all_obs_keys`: the leaves of `obs`, and then the
    `extra_obs`, such as `pixels`.
    """

    block: Block | None = None  # While the stepper has been lent one, `record` puts rows there if it can.
    _layout: Layout  # Of the last step's rows.
    _layout_key: Any = None  # What may differ from step to step: the shapes of the reward and the extras.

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
        """Makes the rows for one step of the lanes. A lane that is waiting for its next episode gets no row.

        It returns the `block` if it has put them there. `action` and `info` must have the rows' dtypes. The `extras`
        must be copies.
        """
        schema = self.schema
        if schema.extra_obs:
            self._check_extra_obs(next_obs)
        obs = self.last_obs if lanes is None else [leaf[lanes] for leaf in self.last_obs]
        values = [*obs, *action, *next_obs, *info, reward, terminated, truncated]

        # Rows stay in numpy wherever numpy can hold them, since that is quicker.
        in_numpy = not (schema.device or schema.is_bfloat16 or (extras and not _fit_numpy(extras)))
        further: dict[Key, np.ndarray] = {}  # The columns after the ids.
        for key, labels in schema.lane_labels.items():
            further[key] = labels if lanes is None else labels[lanes]
        layout_key = [reward.shape[1:]]
        for key, extra in extras.items() if in_numpy else ():
            array = further[key] = extra.numpy()
            layout_key += key, array.dtype, array.shape[1:]  # type: ignore[arg-type]
        if layout_key != self._layout_key:
            self._layout, self._layout_key = self._layout_of(values, further), layout_key
        layout = self._layout

        block = self.block if in_numpy else None
        if block is not None and self._fits(block, terminated, truncated):
            block.count += self._write(block.columns, block.count, values, further, lanes)[0]
            return block
        columns = layout.empty_arrays(terminated.shape)
        count, counted = self._write(columns, 0, values, further, lanes)
        if counted is not None:
            columns = [column[:count] for column in columns]
        if in_numpy:
            return Rows(layout, count, columns)
        if counted is not None:
            kept = torch.from_numpy(counted)
            extras = {key: leaf.index_select(0, kept.to(leaf.device)) for key, leaf in extras.items()}
        return to_tensordict(schema.to_tensors(layout.keys, columns) | extras, (count,), schema.device)

    def _layout_of(self, values: list[np.ndarray], further: dict[Key, np.ndarray]) -> Layout:
        """Returns the layout of a step's rows, given their `values` up to the flags, and their `further` columns."""
        schema = self.schema
        leaves: dict[Key, Any] = dict(zip(schema.row_keys, values))
        leaves.update(zip(map(next_key, schema.all_obs_keys), self.last_obs))  # These have the rows' dtypes.
        leaves["reward"] = leaves["reward"].astype(REWARD_DTYPE)
        fields = Layout.of({key: leaf for key, leaf in leaves.items() if key not in FLAGS} | further).fields
        return Layout({key: fields.get(key) or MARKS.fields[key] for key in (*schema.row_keys, *further)})

    def _fits(self, block: Block, terminated: np.ndarray, truncated: np.ndarray) -> bool:
        """Whether this step can go into the block. An empty block is given the columns that the step needs."""
        if block.skips_episode_ends and (np.count_nonzero(terminated) or np.count_nonzero(truncated)):
            return False
        if block.layout is not self._layout and not block.count:
            block.allocate(self._layout, self.schema.num_lanes)
        return block.layout is self._layout and block.count + len(terminated) <= block.capacity

    def _write(
        self,
        columns: list[np.ndarray],
        start: int,
        values: list[np.ndarray],
        further: dict[Key, np.ndarray],
        lanes: Lanes,
    ) -> tuple[int, np.ndarray | None]:
        """Writes a step into the columns from row `start` on, and moves the lanes on to its `next_obs`.

        Returns the number of its rows, and if some lanes have none, where the others lay among the lanes.
        """
        count = len(values[-1])
        rows = slice(start, start + count)
        for key, column, value in zip(self._layout.keys, columns, values):
            if value.dtype is not column.dtype and column.dtype.kind != "f":
                value = cast(key, value, column.dtype)  # It raises unless the values fit exactly.
            column[rows] = value
        first_id = len(values)
        if further:
            for column, value in zip(columns[first_id + 3 :], further.values()):
                column[rows] = value

        first_next = len(self.last_obs) + len(self.schema.actions.leaves)
        for last, leaf in zip(self.last_obs, values[first_next:]):
            last[... if lanes is None else lanes] = leaf
        counted = self.counter.advance(lanes, columns[first_id - 2 : first_id + 3], start)
        if counted is None:
            return count, None
        for column in columns:
            column[start : start + len(counted)] = column[counted]
        return len(counted), counted - start

    def copy_obs(self, obs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns a copy of an observation in the rows' dtypes."""
        if self.schema.extra_obs:
            self._check_extra_obs(obs)
        return [*map(cast, self.schema.all_obs_keys, obs, [last.dtype for last in self.last_obs])]

    def _check_extra_obs(self, obs: Sequence[np.ndarray]) -> None:
        """An extra observation has no space, so its first value fixes its shape, and later ones are held to that."""
        schema = self.schema
        for i, key in enumerate(schema.extra_obs, len(schema.obs_keys)):
            if i == len(self.last_obs):
                self.last_obs.append(np.zeros((schema.num_lanes, *obs[i].shape[1:]), schema.stored_dtype(obs[i])))
            checked_array(key, obs[i], (len(obs[0]), *self.last_obs[i].shape[1:]))


def _fit_numpy(tensors: dict[Key, Tensor]) -> bool:
    return all(tensor.dtype in NUMPY_DTYPES for tensor in tensors.values())
