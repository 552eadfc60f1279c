"""The row builder for envs that return tensors. Everything stays on the env's device."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.devices import as_signed, send_floats
from ...core.layout import CPU, NUMPY_DTYPES, Key, as_array, as_tensor
from ...core.whole_steps import note_whole_step
from ..row_builder import RowBuilder
from ..spaces import SpaceCodec, as_scalars, cast

_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}


def checked_tensor(name: Key, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns the value as a tensor on the device, which must have this shape. It may share the value's memory."""
    tensor = as_tensor(name, value)
    if tensor.shape != shape:
        tensor = as_scalars(name, tensor, shape)
    return tensor if tensor.device == device else send_floats(tensor, device)


def cast_tensor(name: Key, tensor: Tensor, dtype: np.dtype, copy: bool = True) -> Tensor:
    """Returns a contiguous copy in the dtype. Floats become integers only on the CPU, where they can be checked."""
    if tensor.is_floating_point() and dtype.kind != "f":
        if tensor.is_cpu:
            return torch.from_numpy(cast(name, as_array(name, tensor), dtype))
        raise TypeError(f"{name!r} is {tensor.dtype}, but needs the dtype {dtype}; cast it")
    return tensor.to(_TORCH_DTYPES[dtype], memory_format=torch.contiguous_format, copy=copy)


def where_lanes(mask: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Returns the leaves of `chosen` in the lanes of the mask, and those of `others` in the other lanes."""
    return [
        torch.where(mask.view(-1, *[1] * (leaf.ndim - 1)), as_signed(leaf), as_signed(other))
        .view(leaf.dtype)
        .contiguous()
        for leaf, other in zip(chosen, others)
    ]


class TensorCodec(SpaceCodec):
    """A `SpaceCodec` whose leaves are tensors on a device."""

    def __init__(self, codec: SpaceCodec, device: torch.device) -> None:
        self.name = codec.name
        self.space = codec.space
        self.leaves = codec.leaves
        self._device = device

    def split(self, batch: Any, count: int) -> list[Any]:
        return [
            checked_tensor(leaf.key, self._pick(leaf, batch), (count, *leaf.shape), self._device)
            for leaf in self.leaves
        ]

    def copy_for_rows(self, arrays: Sequence[Any]) -> list[Any]:
        return [cast_tensor(leaf.key, tensor, leaf.dtype) for leaf, tensor in zip(self.leaves, arrays)]

    def cast_for_rows(self, tensors: Sequence[Any]) -> list[Tensor]:
        """As `copy_for_rows`, but the results may share the tensors' memory."""
        return [cast_tensor(leaf.key, tensor, leaf.dtype, copy=False) for leaf, tensor in zip(self.leaves, tensors)]

    def copy_for_env(self, arrays: Sequence[Any]) -> list[Any]:
        return [cast_tensor(leaf.key, tensor, leaf.space.dtype) for leaf, tensor in zip(self.leaves, arrays)]


class TensorRowBuilder(RowBuilder):
    """Takes over from a `RowBuilder` on the host. Its arguments are copies already, with a row for every lane."""

    def __init__(self, host: RowBuilder, env_device: torch.device) -> None:
        schema = copy.copy(host.schema)
        schema.env_device = env_device
        row_device = env_device if schema.options.device is None else schema.device or CPU
        schema.device = None if row_device == env_device == CPU else row_device
        schema.observations = TensorCodec(schema.observations, env_device)
        schema.actions = TensorCodec(schema.actions, env_device)
        self.schema = schema
        self.counter = copy.copy(host.counter)
        self.counter.move_to(env_device)
        self.outbox = host.outbox
        self.info_watch = host.info_watch
        self.reset_options = host.reset_options
        self.last_obs = []

    def begin(self, lanes: Tensor, obs: Sequence[Tensor]) -> None:
        """Begins new episodes in the `lanes`, which are given as a mask."""
        self.last_obs = where_lanes(lanes, obs, self.last_obs or obs)
        self.counter.begin_masked(lanes)

    def record_tensors(
        self,
        action: list[Tensor],
        next_obs: list[Tensor],
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        info: list[Tensor],
        extras: dict[Key, Tensor],
        *,
        ended: Tensor,
        every_lane_has_a_row: bool,
        obs_after_resets: list[Tensor] | None = None,
    ) -> int:
        """As `record`. Unless every lane is known to have a row, it waits for the device.

        With `obs_after_resets`, no lane is ever waiting: those that have `ended` begin their next episodes there.
        """
        schema = self.schema
        if self.on_step is not None:
            self.on_step(action, reward, None)
        obs = self.last_obs
        if obs[0].is_inference() and not torch.is_inference_mode_enabled():
            obs = list(map(Tensor.clone, obs))  # Or autograd would refuse these rows.
        if obs_after_resets is None:
            self.last_obs = list(map(Tensor.clone, next_obs))
            ids, counted = self.counter.advance_masked(ended)
        else:
            self.last_obs = obs_after_resets
            ids = self.counter.advance_and_begin(ended)

        leaves = [*obs, *action, *next_obs, *info, reward, terminated, truncated, *ids]
        columns = schema.to_tensors(schema.row_keys, leaves) | extras
        if not every_lane_has_a_row:
            kept = counted.nonzero()[:, 0]
            if len(kept) < schema.num_lanes:
                columns = {key: column.index_select(0, kept.to(column.device)) for key, column in columns.items()}
        elif schema.device is not None:
            columns["env_id"] = columns["env_id"].to(schema.device)
            note_whole_step(columns["env_id"], self.counter.lanes)
        return self.put_tensors(columns)
