"""The backend for a vector env that returns tensors, as GPU simulators do. Everything stays on the env's device.

Lanes are chosen by masks and never by positions, which only the host could count. So under SAME_STEP autoreset,
where each lane has a row at each step, nothing waits for the device.
"""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper, VectorWrapper
from torch import Tensor

from ...core import timers
from ...core.devices import send, send_floats
from ...core.dtypes import NUMPY_DTYPES
from ...core.leaves import CPU, Key, as_tensor, take_rows
from ...core.steps import FLAGS
from ..info import InfoWatch, VectorInfo, lookup, lost_entry, names_in_vector
from ..lane_values import where_lanes
from ..lanes import Lanes, TensorTracker
from ..row_schema import RowSchema
from ..spaces import TensorCodec, cast_tensor, checked_tensor, reward_shape, stack_frames
from ..writer import FLAG_DTYPE, REWARD_DTYPE, StepColumns
from .base import check_step_result
from .kinds import AutoresetBackend, FinalObsCheck, has_one_object_per_lane, maniskill_auto_reset, overwritten_final_obs


def device_of(obs: Any) -> torch.device | None:
    """Returns the device of an observation that is made of tensors, or None for any other observation."""
    if isinstance(obs, Mapping | tuple):
        return next(filter(None, map(device_of, obs.values() if isinstance(obs, Mapping) else obs)), None)
    return obs.device if isinstance(obs, Tensor) else None


def takes_tensors(env: Any) -> bool:
    """Whether an env that returns tensors takes them as actions too. It does not if only a wrapper makes them."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return False
    wrappers = []
    while isinstance(env, VectorWrapper):
        wrappers.append(env)
        env = env.env
    converts_actions = any(base.__name__ == "ArrayConversion" for wrapper in wrappers for base in type(wrapper).__mro__)
    converts_obs = any(isinstance(wrapper, VectorObservationWrapper) for wrapper in wrappers)
    return converts_actions or hasattr(inner, "device") or not converts_obs


def _is_same_memory(first: Any, second: Any) -> bool:
    """Whether two observations are, leaf for leaf, the same tensors or views of them."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or first.data_ptr() == second.data_ptr() != 0  # A subclass may have no address.
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_is_same_memory(first.get(key), leaf) for key, leaf in second.items())
    return isinstance(first, tuple) and isinstance(second, tuple) and all(map(_is_same_memory, first, second))


class TensorEnvs(AutoresetBackend):
    """Takes over from the `host` backend, whose first reset has returned `obs` and `infos` as tensors."""

    def __init__(self, host: AutoresetBackend, device: torch.device, obs: Any, infos: Any, seed: int | None) -> None:
        super().__init__(host.env, host.schema.for_tensors(device), host.mode)
        lanes_may_wait = self.takes_filler_steps or self.schema.options.sync_reset
        self.tracker = TensorTracker(host.tracker, self.schema, lanes_may_wait)
        self.info_watch, self.reset_options = host.info_watch, host.reset_options
        schema = self.schema
        self._device = device
        self._info = TensorInfo(self.env, schema, device)
        self._every_lane = torch.ones(schema.num_lanes, dtype=torch.bool, device=device)
        self._no_lane = ~self._every_lane
        self._final_obs_check = FinalObsCheck(schema.obs_keys)
        if self.resets_within_step:
            schema.reserved = schema.reserved | {"final_obs_missing"}
        self._begin_all(obs, infos, seed)

    def reset_all(self, seed: int | None) -> None:
        with timers.timed("env.reset"):
            obs, infos = self.env.reset(seed=seed)
        self._begin_all(obs, infos, seed)

    def _begin_all(self, obs: Any, infos: Any, seed: int | None) -> None:
        if self.reset_options is None:
            self.tracker.begin(self._every_lane, self._copy_obs(obs, infos))
        else:
            self._reset_waiting(seed)

    def _after_reset(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        self.tracker.begin(send(mask, self._device), self._copy_obs(obs, infos))

    def _reset_masked(self, mask: Tensor, seed: int | None, options: dict[str, Any]) -> None:
        seeds = {} if seed is None else {"seed": seed}
        lanes = (
            {"reset_mask": mask.clone()}
            if maniskill_auto_reset(self.env) is None
            else {"env_idx": mask.nonzero()[:, 0]}
        )
        with timers.timed("env.reset"):
            obs, infos = self.env.reset(**seeds, options={**options, **lanes})
        beginning = torch.zeros_like(mask) if self.schema.options.sync_reset else mask
        self.tracker.begin(beginning, self._copy_obs(obs, infos))

    def _all_finished(self) -> bool:
        return bool(self.tracker.waiting.all())

    def step(self, action: list[Tensor], lanes: Lanes) -> Any:
        return self.env.step(self.schema.actions.nest(action))

    def read(self, result: Any, action: list[Tensor], extras: dict[Key, Tensor], lanes: Lanes) -> StepColumns:
        options, count, device = self.schema.options, self.schema.num_lanes, self._device

        env_obs, reward, terminated, truncated, infos = check_step_result(result)
        reward = as_tensor("reward", reward)
        reward = checked_tensor("reward", reward, reward_shape(reward.shape, count), device)
        reward = cast_tensor("reward", reward, REWARD_DTYPE)
        flags = [
            cast_tensor(name, checked_tensor(name, flag, (count,), device), FLAG_DTYPE, copy=False)
            for name, flag in zip(FLAGS, (terminated, truncated))
        ]
        terminated, truncated, no_lane = torch.stack([*flags, self._no_lane]).unbind()  # One operation copies all.
        ended = terminated | truncated
        obs = self._copy_obs(env_obs, infos)

        reported = infos.get("final_obs", infos.get("final_observation")) if isinstance(infos, Mapping) else None
        if self.resets_within_step:
            autoreset = ended
            final_obs = self._final_obs(reported, obs, infos)
            next_obs = [where_lanes(ended, final, leaf) for final, leaf in zip(final_obs, obs)]
            if reported is not None and _is_same_memory(reported, env_obs) and ended.any():
                raise overwritten_final_obs("obs")
            if reported is not None and ended.is_cpu and not self._final_obs_check.is_done and ended.any():
                moments = self.tracker.last_obs, final_obs, obs
                self._final_obs_check.look_at(
                    *([take_rows(leaf, ended.nonzero()[:, 0]) for leaf in leaves] for leaves in moments)
                )
            extras = extras | {"final_obs_missing": ended if reported is None else no_lane}
        elif reported is None:
            autoreset = None
            next_obs = obs
        else:
            raise ValueError(
                f"env gives final observations in its info, so it resets within the step, but it counts as "
                f"{self.mode.name}; set env.unwrapped.autoreset_mode = AutoresetMode.SAME_STEP"
            )

        info_columns = self._info.columns(infos, autoreset)
        if options.action_from_info is not None:
            action = self._info.executed_action(action, infos, autoreset)
        if self.info_watch.missing:
            self._info.note_names(self.info_watch, infos, ended)

        step = StepColumns(None, action, extras, next_obs, reward, terminated, truncated, info_columns)
        if not options.sync_reset:
            step.began = self._lanes_reset_by_step(ended)
            step.obs_after = obs if self.resets_within_step else None
        return step

    def _copy_obs(self, obs: Any, infos: Any) -> list[Tensor]:
        """Returns a copy of the observation's leaves, followed by any action masks and frames."""
        schema = self.schema
        leaves: list[Any] = schema.observations.copy_for_rows(schema.observations.split(obs, schema.num_lanes))
        if schema.options.action_mask is not None:
            schema.choices.check_present(schema.options.action_mask in infos)
            leaves.append(self._info.action_mask(infos))
        if schema.options.render:
            with timers.timed("env.render"):
                images: Any = self.env.render()
            if not isinstance(images, Tensor):
                images = stack_frames(images)
            leaves.append(as_tensor("pixels", images).to(self._device, copy=True))
        return leaves

    def _final_obs(self, reported: Any, obs: list[Tensor], infos: Any) -> list[Tensor]:
        """Returns the final observation and action mask. Only the rows of the lanes that have ended mean anything."""
        schema = self.schema
        codec = schema.observations
        leaves: list[Tensor]
        if reported is None:  # The observation before the step stands in for it.
            leaves = cast(list[Tensor], self.tracker.last_obs[: len(codec.leaves)])
        elif has_one_object_per_lane(reported):
            leaves = [leaf.clone() for leaf in obs[: len(codec.leaves)]]
            lanes = [lane for lane, final in enumerate(reported) if final is not None]
            if lanes:
                for leaf, final in zip(leaves, codec.stack([reported[lane] for lane in lanes])):
                    leaf[lanes] = as_tensor("final_obs", final).to(leaf)
        else:
            try:
                leaves = cast(TensorCodec, codec).cast_for_rows(codec.split(reported, schema.num_lanes))
            except ValueError as error:
                raise ValueError(f"info['final_obs'] must be like obs, with a row for every lane: {error}") from error
        if schema.options.action_mask is not None:
            leaves.append(self._info.action_mask(infos.get("final_info")))
        return leaves


# Reads the info of a vector env that returns tensors, without waiting for its device.


class TensorInfo:
    """Makes columns on the device of a tensor env's info. `VectorInfo` explains the argument `autoreset`."""

    def __init__(self, env: VectorEnv[Any, Any, Any], schema: RowSchema, device: torch.device) -> None:
        self._schema = schema
        self._device = device
        self._vector_info = VectorInfo(env)
        self._every_lane = torch.ones(schema.num_lanes, dtype=torch.bool, device=device)
        self._defaults = {key: send_floats(default.copy(), device) for key, default in schema.info_defaults.items()}
        self._action_keys: list[Key] = []  # Where `action_from_info` finds each leaf of an action.
        name = schema.options.action_from_info
        if name is not None:
            self._action_keys = [("info", name, *leaf.route) for leaf in schema.actions.leaves]
        self._has_ended = _Latch(device)
        self._was_lost = {key: _Latch(device) for key in (*self._defaults, *self._action_keys)}

    def columns(self, infos: Any, autoreset: Tensor | None) -> list[Tensor]:
        """Returns the columns that the option `info` names."""
        columns = []
        for key, default in self._defaults.items():
            columns.append(self._entry(key, infos, autoreset, default.expand(self._schema.num_lanes, *default.shape)))
        return columns

    def executed_action(self, action: list[Tensor], infos: Any, autoreset: Tensor | None) -> list[Tensor]:
        """Returns the entry that `action_from_info` names, and the policy's `action` in the lanes that lack it."""
        return [self._entry(key, infos, autoreset, leaf) for key, leaf in zip(self._action_keys, action)]

    def action_mask(self, infos: Any) -> Tensor:
        """Returns the action masks. That of a lane which has none allows everything."""
        allow_all = self._every_lane[:, None].expand(-1, self._schema.choices.size)
        return self._entry(("info", str(self._schema.options.action_mask)), infos, None, allow_all)

    def note_names(self, watch: InfoWatch, infos: Any, ended: Tensor) -> None:
        """Tells the watch which names a step's info has."""
        final_info, _ = lookup(infos, ("info", "final_info"))
        names = names_in_vector(infos) | names_in_vector(final_info)
        watch.note_step(names, self._schema.num_lanes, self._has_ended.update(ended))

    def _entry(self, key: Key, infos: Any, autoreset: Tensor | None, default: Tensor) -> Tensor:
        """Returns the step's own entry of the info, or else the `default`, which has a row for each lane."""
        if autoreset is not None and self._vector_info.may_lose(key, infos):
            _, present = lookup(infos, key)
            if self._was_lost[key].update(self._lanes_with_entry(autoreset, key, present)):
                raise lost_entry(key)
        column = default.clone(memory_format=torch.contiguous_format)
        for source, source_lanes in self._vector_info.sources(key, infos, autoreset, self._every_lane):
            value, present = lookup(source, key)
            if value is not None:
                value = as_tensor(key, value)
                if not value.ndim:  # One number for all lanes, as in Isaac Lab's "log".
                    value = value.expand(len(column))
                value = checked_tensor(key, value, column.shape, self._device)
                value = cast_tensor(key, value, NUMPY_DTYPES[column.dtype])
                column = where_lanes(self._lanes_with_entry(source_lanes, key, present), value, column)
        return column

    def _lanes_with_entry(self, lanes: Tensor, key: Key, present: Any) -> Tensor:
        """Narrows a mask of lanes to those that have the entry. `present` is the entry's own mask, or True."""
        return lanes if present is True else lanes & checked_tensor(key, present, lanes.shape, self._device)


class _Latch:
    """Tells the host whether a mask on the device has ever held a True. It never waits, so its answer may be late."""

    def __init__(self, device: torch.device) -> None:
        self._on_device = torch.zeros((), dtype=torch.bool, device=device)
        with torch.inference_mode(False):  # Or it could not be written outside inference mode.
            self._on_host = torch.zeros((), dtype=torch.bool, device=CPU, pin_memory=device.type == "cuda")
        self._is_set = self._on_host.numpy()

    def update(self, mask: Tensor) -> bool:
        if not self._is_set:
            self._on_device = self._on_device | mask.any()
            self._on_host.copy_(self._on_device, non_blocking=True)
        return bool(self._is_set)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts unset, since a copied array would not share its tensor's memory."""
        return _Latch, (self._on_device.device,)
