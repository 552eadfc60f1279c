"""RowBuilder: joins each step's result with the observation before it, which makes a row of the step stream."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import NUMPY_DTYPES, Key, Layout, as_array, as_tensors, checked_rows, take_rows
from ..core.rows import Outbox
from ..core.steps import FLAGS, IDS, MARKS, next_key
from ..core.user_code import call_without_grad
from .episode_counter import EpisodeCounter, Lanes
from .info_warnings import InfoWatch
from .row_schema import Extras, RowSchema
from .spaces import cast, checked_array

Scalars = np.ndarray | tuple[Any, ...]  # A step's rewards and flags are all arrays, or tuples of floats and of bools.
REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)
_dtype_of = attrgetter("dtype")


class RowBuilder:
    """Keeps each lane's last observation, and makes rows of the steps that follow it.

    A backend calls `begin` after it has reset some envs, and `record` after it has stepped some. Here an observation
    is a list of arrays with lanes first, in the order of `schema.all_obs_keys`: the leaves of `obs`, and then the
    `extra_obs`, such as `pixels`.
    """

    on_step: Callable[[list[Any], Any, Lanes], None] | None = None  # It is given each step's action, reward and lanes.
    reset_options: Callable[[int, int], Any] | None = None  # The stepper's argument.
    pending: Any = None  # The `PendingActions` of a backend that has them. A replay restores their extras.
    _layout: Layout  # Of the last step's rows, as numpy holds them.
    _tensor_layout: Layout | None = None  # Of the last step's rows, if they were made in torch.
    _flags: tuple[Scalars, Scalars] = (), ()  # The last step's.
    _signature: list[Any] | None = None  # What may change from step to step: dtypes, the extras, the reward's shape.
    _exact_casts: list[tuple[int, np.dtype]]  # The values that must fit another dtype exactly, by position.

    def __init__(self, schema: RowSchema) -> None:
        self.schema = schema
        self.outbox = Outbox()  # Where rows go. A stepper puts its own here.
        self.counter = EpisodeCounter(schema.num_lanes, schema.options.first_env_id)
        self.info_watch = InfoWatch(schema.info_keys())
        self.last_obs: list[Any] = [
            np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.observations.leaves
        ]

    def begin(self, lanes: Any, obs: Sequence[Any]) -> None:
        """Begins new episodes in the lanes at these positions. `obs` has one row for each of them."""
        rows = slice(lanes.item(), lanes.item() + 1) if len(lanes) == 1 else lanes  # numpy takes a slice far faster.
        for first, last in zip(self.copy_obs(obs), self.last_obs):
            last[rows] = first
        self.counter.begin(lanes)

    def options_for(self, lanes: np.ndarray) -> list[Any]:
        """Returns the `options` for the reset that begins each lane's next episode."""
        if self.reset_options is None:
            return [None] * len(lanes)
        ids = as_array("env_id", self.counter.ids[0]), as_array("episode_id", self.counter.next_episode_ids())
        options = [
            call_without_grad("reset_options", self.reset_options, *(int(i[lane]) for i in ids)) for lane in lanes
        ]
        for each in options:
            if not isinstance(each, Mapping | None):
                raise TypeError(f"reset_options must return a dict or None, not {type(each).__name__}")
        return options

    def record(
        self,
        action: list[np.ndarray],
        next_obs: list[np.ndarray],
        reward: Scalars,
        terminated: Scalars,
        truncated: Scalars,
        info: list[np.ndarray],
        extras: Extras,
        lanes: Lanes = None,
    ) -> int:
        """Puts the rows for one step of the lanes into the `outbox`, and returns their count.

        A lane that is waiting for its next episode gets no row. `action` and `info` must have the rows' dtypes. The
        `extras` must be copies.
        """
        schema = self.schema
        if schema.extra_obs:
            self._check_extra_obs(next_obs)
        if self.on_step is not None:
            self.on_step(action, reward, lanes)
        obs = self.last_obs if lanes is None else [leaf[lanes] for leaf in self.last_obs]
        values: list[Any] = [*obs, *action, *next_obs, *info]
        signature = [*map(_dtype_of, values)]
        values += reward, terminated, truncated
        if type(reward) is not tuple:
            signature += *map(_dtype_of, values[-3:]), reward.shape[1:]  # type: ignore[union-attr]

        # Rows stay in numpy wherever numpy can hold them, since that is quicker.
        in_numpy = not (schema.device or schema.is_bfloat16)
        if extras and in_numpy and Tensor in map(type, extras.values()):
            in_numpy = all(tensor.dtype in NUMPY_DTYPES for tensor in as_tensors(extras).values())
            if in_numpy:
                extras = {key: as_array(key, extra) for key, extra in extras.items()}
        further: dict[Key, np.ndarray] = {}  # The columns that follow the ids.
        if schema.lane_labels:
            further = {key: labels if lanes is None else labels[lanes] for key, labels in schema.lane_labels.items()}
        if extras and in_numpy:
            for key, extra in extras.items():
                further[key] = extra
                signature += key, extra.dtype, extra.shape[1:]
        if signature != self._signature:
            self._plan_for(values, further, signature)
        for position, dtype in self._exact_casts:
            values[position] = cast(self._layout.keys[position], values[position], dtype)

        self._flags = terminated, truncated
        if in_numpy:
            outbox = self.outbox
            if outbox.layout is not self._layout or outbox.stop + len(terminated) > outbox.capacity:
                outbox.make_room(self._layout, len(terminated))
            counted = self._write(outbox.columns, outbox.stop, values, further, next_obs, lanes)
            count = len(terminated if counted is None else counted)
            outbox.stop += count
            return count
        columns = self._layout.empty_arrays((len(terminated),))
        counted = self._write(columns, 0, values, further, next_obs, lanes)
        tensors = as_tensors(extras)
        if counted is not None:
            columns = [column[: len(counted)] for column in columns]
            tensors = {key: take_rows(leaf, torch.from_numpy(counted)) for key, leaf in tensors.items()}
        return self.put_tensors(schema.to_tensors(self._layout.keys, columns) | tensors)

    def put_tensors(self, leaves: dict[Key, Tensor]) -> int:
        """Puts one step's rows into the `outbox`, on the rows' device, and returns their count."""
        if self.schema.device is not None:
            leaves = {key: leaf.to(self.schema.device) for key, leaf in leaves.items()}
        rows = checked_rows(leaves, len(leaves["reward"]), (), self._tensor_layout)
        self._tensor_layout = rows.layout
        self.outbox.put(rows)
        return rows.count

    def has_seen_episode_end(self) -> bool:
        """Whether the last step had a flag."""
        return _has_flag(self._flags[0]) or _has_flag(self._flags[1])

    def _plan_for(self, values: list[np.ndarray], further: dict[Key, np.ndarray], signature: list[Any]) -> None:
        """Works out the layout and the casts for steps like this one. Its `values` are the columns up to the flags."""
        schema = self.schema
        values = [*map(np.asarray, values)]
        leaves: dict[Key, Any] = dict(zip(schema.row_keys, values))
        leaves.update(zip(map(next_key, schema.all_obs_keys), self.last_obs))  # These have the rows' dtypes.
        leaves["reward"] = leaves["reward"].astype(REWARD_DTYPE)
        stored = Layout.of({key: leaf for key, leaf in leaves.items() if key not in FLAGS} | further).fields
        fields = {key: stored.get(key) or MARKS.fields[key] for key in (*schema.row_keys, *further)}
        if self._signature is None or [*fields.items()] != [*self._layout.fields.items()]:
            self._layout = Layout(fields)

        # Writing to a column casts the value. Floats may be rounded there, but integers and bools need a check.
        dtypes = [NUMPY_DTYPES[field.dtype] for field in fields.values()]
        casts = [(i, dtypes[i]) for i, value in enumerate(values) if dtypes[i].kind != "f" and value.dtype != dtypes[i]]
        self._exact_casts, self._signature = casts, signature

    def _write(
        self,
        columns: Sequence[np.ndarray],
        start: int,
        values: list[np.ndarray],
        further: dict[Key, np.ndarray],
        next_obs: list[np.ndarray],
        lanes: Lanes,
    ) -> np.ndarray | None:
        """Writes a step into the columns from row `start` on, and moves the lanes on to its `next_obs`.

        If some lanes get no row, it closes the gaps, and returns the places of the others among the lanes.
        """
        first_id = len(values)
        rows = slice(start, start + len(values[-1]))
        for column, value in zip(columns, values):
            column[rows] = value
        if further:
            for column, value in zip(columns[first_id + len(IDS) :], further.values()):
                column[rows] = value
        for last, leaf in zip(self.last_obs, next_obs):
            last[... if lanes is None else lanes] = leaf

        counted = self.counter.advance(lanes, columns[first_id - 2 : first_id + 3], start)
        if counted is None:
            return None
        for column in columns:
            column[start : start + len(counted)] = column[counted]
        return counted - start

    def copy_obs(self, obs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns a copy of an observation in the rows' dtypes."""
        if not self.schema.extra_obs:
            return self.schema.observations.copy_for_rows(obs)
        self._check_extra_obs(obs)
        return [*map(cast, self.schema.all_obs_keys, obs, map(_dtype_of, self.last_obs))]

    def _check_extra_obs(self, obs: Sequence[np.ndarray]) -> None:
        """An extra observation has no space, so its first value fixes its shape, and later ones are held to that."""
        schema = self.schema
        for i, key in enumerate(schema.extra_obs, len(schema.obs_keys)):
            if i == len(self.last_obs):
                self.last_obs.append(np.zeros((schema.num_lanes, *obs[i].shape[1:]), schema.stored_dtype(obs[i])))
            checked_array(key, obs[i], (len(obs[0]), *self.last_obs[i].shape[1:]))


def _has_flag(flags: Scalars) -> bool:
    return bool(any(flags) if type(flags) is tuple else np.count_nonzero(flags))
