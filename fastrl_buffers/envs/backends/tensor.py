"""The backend for a vector env that returns tensors, as GPU simulators do. Everything stays on the env's device.

Lanes are chosen by masks and never by positions, which only the host could count. So under SAME_STEP autoreset,
where each lane has a row at each step, nothing waits for the device.
"""

import warnings
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorObservationWrapper, VectorWrapper
from torch import Tensor

from ...core import timers
from ...core.devices import send
from ...core.leaves import Key, as_tensor
from ...core.steps import FLAGS
from ..lanes import Lanes, TensorTracker
from ..spaces import TensorCodec, cast_tensor, checked_tensor, reward_shape, stack_frames, where_lanes
from ..writer import FLAG_DTYPE, REWARD_DTYPE, StepColumns
from .autoreset import AutoresetBackend, declares_autoreset_mode, has_one_object_per_lane
from .base import check_step_result
from .tensor_info import TensorInfo

_NO_FINAL_OBS = (
    "env truncated an episode without info['final_obs'], so that row's next_obs repeats its obs, and its bootstrap is "
    "only approximate. Give the observation before the reset there; in Isaac Lab, set cfg.compute_final_obs = True"
)
_FINAL_OBS_IS_OBS = (
    "info['final_obs'] is the very tensor that env returns as obs, so it holds the next episode's first observation, "
    "and bootstraps are wrong. Make the env clone it before it resets"
)


def device_of(obs: Any) -> torch.device | None:
    """Returns the device of an observation that is made of tensors, or None for any other observation."""
    while isinstance(obs, Mapping | tuple) and len(obs):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs))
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
        if not declares_autoreset_mode(self.env):
            warnings.warn(
                "env declares no autoreset mode, so it counts as NEXT_STEP. If it resets within the step, as most "
                "simulators do, set env.unwrapped.autoreset_mode = AutoresetMode.SAME_STEP",
                stacklevel=2,
            )
        schema = self.schema
        self._device = device
        self._info = TensorInfo(self.env, schema, device)
        self._every_lane = torch.ones(schema.num_lanes, dtype=torch.bool, device=device)
        self._no_lane = ~self._every_lane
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
        with timers.timed("env.reset"):
            obs, infos = self.env.reset(**seeds, options={**options, "reset_mask": mask.clone()})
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
            if reported is None:
                self._info.warn_if_any(truncated, _NO_FINAL_OBS)
            elif _is_same_memory(reported, env_obs):
                self._info.warn_if_any(ended, _FINAL_OBS_IS_OBS)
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
