"""The backend for a gymnasium vector env that returns numpy arrays. `kinds.py` explains the three modes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from ...core import timers
from ...core.leaves import Key, as_array, key_path
from ...core.private_apis import call_with_each_info
from ...kernels.objects import Plan, Wanted, are_columns
from ..info import InfoWatch, VectorInfo, lookup, overwrite_actions
from ..lanes import Lanes
from ..options import Options
from ..row_schema import Extras, RowSchema
from ..spaces import checked_array, reward_array, stack_frames
from ..writer import StepColumns
from .base import GymBackend, check_render_mode, check_step_result
from .kinds import AutoresetBackend, FinalObsCheck, autoreset_mode, has_one_object_per_lane, is_ale, is_pool
from .pool import PoolEnvs
from .tensor import TensorEnvs, device_of, takes_tensors


class VectorEnvs(AutoresetBackend):
    """Steps a vector env. Only real transitions get rows, and an episode's last row has its true `next_obs`."""

    def __init__(self, env: VectorEnv[Any, Any, Any], options: Options) -> None:
        schema = RowSchema(env.num_envs, (env.single_observation_space, env.single_action_space), options)
        super().__init__(env, schema, autoreset_mode(env))
        check_render_mode([env], options)
        if options.render and self.resets_within_step:
            raise ValueError("render=True cannot see an episode's last frame under SAME_STEP autoreset; use NEXT_STEP")
        self._info = VectorInfo(env)
        self._finished = np.zeros(env.num_envs, np.bool_)  # Under `sync_reset`, the lanes that wait for the others.
        self._filler_is_due = np.zeros(env.num_envs, np.bool_)  # Under NEXT_STEP, the lanes that have just ended.
        self._stepping = False  # It stays True if `env.step` does not return.
        self._none_is_due, self._no_lane = self._filler_is_due, bytes(env.num_envs)  # Masks without a lane.
        self._reads_info = bool(options.info or options.action_from_info or options.action_mask)
        self._is_plain = not (self._reads_info or schema.extra_obs)
        self._first_form: Plan | None = None  # The dtypes and shapes of its results, if they are four plain arrays.

        self._is_ale = is_ale(env)
        self._game_start: np.ndarray | None = None  # For ALE, the frame at which each lane's game began.
        self._gives_tensors = False  # Whether a wrapper makes tensors of the arrays in its info too.
        self._final_obs_check = FinalObsCheck(schema.obs_keys)
        self._final_obs_check.is_done = self._is_ale
        self._guard: InfoGuard | None = None
        if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and (
            schema.info_keys() or self.resets_within_step
        ):
            self._guard = InfoGuard(schema, self.info_watch)

    # Stepping

    def step(self, action: list[np.ndarray], lanes: Lanes) -> Any:
        batch = self.schema.actions.nest(action)
        self._stepping = True
        result = self._call_guarded(self.env.step, batch) if self._guard else self.env.step(batch)
        self._stepping = False
        return result

    def read(self, result: Any, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns:
        schema = self.schema
        options, waiting = schema.options, self.tracker.waiting

        obs, reward, terminated, truncated, infos = check_step_result(result)
        if self._gives_tensors:
            infos = _with_arrays(infos)
        if (self._reads_info or self.resets_within_step) and type(infos) is not dict and not isinstance(infos, Mapping):
            raise TypeError("env must give its info as one dict for all lanes; remove the wrapper DictInfoToList")
        next_obs, reward, terminated, truncated = self._checked((obs, reward, terminated, truncated))
        if self._is_plain and self._no_lane == terminated.tobytes() == truncated.tobytes() == waiting.tobytes():
            if self._game_start is None and self._is_ale:
                self._new_games(infos)
            self._filler_is_due = self._none_is_due
            return StepColumns(None, action, extras, next_obs, reward, terminated, truncated, [])  # No episode changes.

        ended = np.logical_or(terminated, truncated)
        new_games = self._new_games(infos) if self._is_ale else None

        autoreset = None  # The lanes that ended and were reset within this step, if there are any.
        if self.resets_within_step and np.count_nonzero(ended):
            autoreset = ended if new_games is None else ended & new_games
            next_obs = self._with_final_obs(next_obs, infos, autoreset)

        info_columns = []
        for key, default in schema.info_defaults.items():
            info_columns.append(self._info.column(key, default, infos, autoreset))
        if options.action_from_info is not None:
            overwrite_actions(schema, action, self._info.entries(options.action_from_info, infos, autoreset, waiting))
        if self.info_watch.missing:
            names = self._info.names(infos, autoreset, waiting)
            self.info_watch.note_step(names, int((~waiting).sum()), bool(ended.any()))

        if self.takes_filler_steps:
            self._filler_is_due = ended
            if new_games is not None:  # ALE plays on after a lost life, so this was no filler step.
                self.tracker.begin((waiting & ~new_games & ~self._finished).nonzero()[0])
        step = StepColumns(None, action, extras, next_obs, reward, terminated, truncated, info_columns)
        was_reset = self._lanes_reset_by_step(ended)
        if options.sync_reset:
            self._finished |= ended
            was_reset = None if was_reset is None else was_reset & ~self._finished
        if schema.extra_obs:
            idle = waiting if was_reset is None else waiting & ~was_reset
            step.next_obs += self._extra_obs(infos, ended | idle, autoreset)
        if was_reset is not None and len(began := was_reset.nonzero()[0]):
            step.began = began
            if self.resets_within_step:
                step.obs_after = self.tracker.copy_obs(self._first_obs(was_reset, obs, infos))
        return step

    def _checked(self, values: tuple[Any, ...]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
        """Returns a result's observation, reward and flags as arrays. One like the first takes one kernel to check."""
        obs, reward, terminated, truncated = values
        count = self.schema.num_lanes
        if self._first_form is not None and are_columns(self._first_form.table, id(values), count):
            return [obs], reward if reward.dtype.kind == "f" else reward.astype(np.float32), terminated, truncated
        reward = reward_array(reward, count)
        flags = checked_array("terminated", terminated, (count,)), checked_array("truncated", truncated, (count,))
        leaves = self.schema.observations.split(obs, count)
        if self._first_form is None and all(
            type(given) is np.ndarray and given.shape == checked.shape and given.dtype.kind in "biuf"
            for given, checked in zip(values, (leaves[0], reward, *flags))
        ):
            self._first_form = Plan([Wanted((), value.dtype, value.shape[1:]) for value in values], {})
        return leaves, reward, *flags

    def _extra_obs(
        self, infos: Mapping[str, Any], ended: np.ndarray, autoreset: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Returns all lanes' action masks and frames, as far as the options ask for them."""
        schema = self.schema
        extra_obs = []
        if schema.options.action_mask is not None:
            masks = schema.choices.read_vector(infos, ended)
            if autoreset is not None:
                final_masks = schema.choices.read_vector(infos.get("final_info", {}), np.ones_like(ended))
                masks[autoreset] = final_masks[autoreset]
            extra_obs.append(masks)
        if schema.options.render:
            with timers.timed("env.render"):
                extra_obs.append(stack_frames(self.env.render()))
        return extra_obs

    def _call_guarded(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls the env's `step` or `reset`. Any guard sees each single env's info before gymnasium merges them."""
        if self._guard is None:
            return method(*arguments, **keywords)
        self._info.guarded = True
        self._final_obs_check.is_done |= isinstance(self.env.unwrapped, SyncVectorEnv)
        return call_with_each_info(self.env.unwrapped, self._guard, partial(method, *arguments, **keywords))

    # Resetting

    def reset_all(self, seed: int | None) -> TensorEnvs | None:
        try:
            with timers.timed("env.reset"):
                obs, infos = self._call_guarded(self.env.reset, seed=seed)
        except gym.error.AlreadyPendingCallError as error:
            raise RuntimeError(
                "env is an AsyncVectorEnv that was interrupted in mid-step and cannot go on; close this "
                "GymStepper and build a new one"
            ) from error
        if (successor := self._tensor_backend(obs, infos, seed)) is not None:
            return successor
        infos = _with_arrays(infos)
        self._stepping = False
        self._finished[:] = False
        if self.reset_options is not None:
            self._reset_waiting(seed)
            return None
        self._after_reset(np.ones_like(self._finished), obs, infos)
        if self._is_ale:
            self._new_games(infos)
        return None

    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> GymBackend | None:
        successor = self._tensor_backend(obs, {}, None) if mask is None else None
        return successor or super().follow_reset(obs, mask, info)

    def _tensor_backend(self, obs: Any, infos: Any, seed: int | None) -> TensorEnvs | None:
        """Returns the backend that takes over if a reset of all lanes has shown that the env works on tensors."""
        device = device_of(obs)
        self._gives_tensors = device is not None
        if device is None or self._is_ale or not takes_tensors(self.env):
            return None
        return TensorEnvs(self, device, obs, infos, seed)

    def _reset_masked(self, mask: np.ndarray, seed: int | None, options: dict[str, Any]) -> None:
        seeds = {} if seed is None else {"seed": seed}
        with timers.timed("env.reset"):
            obs, infos = self._call_guarded(self.env.reset, **seeds, options={**options, "reset_mask": mask.copy()})
        self._begin(mask, obs, _with_arrays(infos))

    def _all_finished(self) -> bool:
        return bool(self._finished.all())

    def _after_reset(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        inner = self.env.unwrapped
        if isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
            # Such workers still take the filler step of an env that has ended, even if it was reset since.
            mask = mask & ~self._filler_is_due
        self._begin(mask, obs, infos)
        self._game_start = None

    def _begin(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        """Begins episodes in the lanes of the mask, from the observation and the info of all lanes."""
        if self.schema.options.sync_reset:
            mask = mask & ~self._finished
        lanes = mask.nonzero()[0]
        if len(lanes):
            self.tracker.begin(lanes, [leaf[lanes] for leaf in self._first_obs(mask, obs, infos)])

    def _first_obs(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> list[np.ndarray]:
        """Returns the observation of all lanes, after those of the mask have been reset."""
        leaves = self.schema.observations.split(obs, len(mask))
        return leaves + self._extra_obs(infos, ~mask) if self.schema.extra_obs else leaves

    # Final observations under SAME_STEP

    def _with_final_obs(self, obs: list[np.ndarray], infos: Mapping[str, Any], mask: np.ndarray) -> list[np.ndarray]:
        """Returns `obs` with `info["final_obs"]` in the lanes of the mask."""
        codec = self.schema.observations
        lanes = mask.nonzero()[0]
        if not len(lanes):
            return obs
        if "final_obs" not in infos:
            raise ValueError(
                "env declares SAME_STEP autoreset, but an episode ended without info['final_obs']; "
                "provide it, or correct the env's `autoreset_mode`"
            )
        reported = infos["final_obs"]
        if has_one_object_per_lane(reported):
            final_obs = codec.stack([reported[lane] for lane in lanes])
        else:  # ALE gives a whole batch, with garbage in the other lanes.
            final_obs = [leaf[lanes] for leaf in codec.split(reported, len(mask))]
        obs = codec.copy_for_rows(obs)
        final_obs = codec.copy_for_rows(final_obs)
        if not self._final_obs_check.is_done:
            previous, first = ([leaf[lanes] for leaf in leaves] for leaves in (self.tracker.last_obs, obs))
            self._final_obs_check.look_at(previous, final_obs, first)
        for leaf, final in zip(obs, final_obs, strict=True):
            leaf[lanes] = final
        return obs

    # ALE's vector env. With `life_loss_info`, it reports a lost life as `terminated`, but plays on without a reset.

    def _new_games(self, infos: Mapping[str, Any]) -> np.ndarray | None:
        """Returns a mask of the lanes that ALE has really reset since the last call, or None if that is unknown."""
        if "frame_number" not in infos:
            return None
        previous = self._game_start
        self._game_start = infos["frame_number"] - infos["episode_frame_number"]
        return None if previous is None else self._game_start != previous

    def close(self) -> None:
        inner = self.env.unwrapped
        if self._stepping and isinstance(inner, AsyncVectorEnv) and not inner.closed:
            # Its own `close` would wait for answers that were half read, or that dead workers never send.
            for process in inner.processes:
                process.kill()  # A fork inherits signal handlers, and SDL's ignores SIGTERM.
                process.join()
            inner.closed = True
        super().close()


def vector_backend(env: VectorEnv[Any, Any, Any], options: Options) -> VectorEnvs | PoolEnvs:
    """Returns the backend that a vector env starts with. Only its first reset shows whether it works on tensors."""
    return PoolEnvs(env, options) if is_pool(env) else VectorEnvs(env, options)


def _with_arrays(infos: Any) -> Any:
    """Returns a vector env's info with arrays in the place of its tensors."""
    if isinstance(infos, Mapping):
        return {name: _with_arrays(entry) for name, entry in infos.items()}
    return as_array("info", infos) if isinstance(infos, Tensor) else infos


class InfoGuard:
    """Repairs one env's info before a SyncVectorEnv or an AsyncVectorEnv merges it with the others'.

    They store each entry in the dtype of the first env to report it. So one env's int cuts the others' floats down, a
    bool does that to their ints, and a None becomes NaN or an error. A SyncVectorEnv also keeps no copy of a final
    observation, which the env's reset may overwrite.
    """

    def __init__(self, schema: RowSchema, info_watch: InfoWatch) -> None:
        self._floats = [key for key, default in schema.info_defaults.items() if default.dtype.kind == "f"]
        self._ints = [key for key, default in schema.info_defaults.items() if default.dtype.kind in "iu"]
        name = schema.options.action_from_info
        if name:
            self._floats += [("info", name, *leaf.route) for leaf in schema.actions.leaves if leaf.dtype.kind == "f"]
        self._routes = [key_path(key)[1:] for key in schema.info_keys()]
        self._info_watch = info_watch

    def __call__(self, info: Any) -> Any:
        if "final_info" in info:
            info = {**info, "final_info": self._repaired(info["final_info"])}
        if "final_obs" in info:
            info = {**info, "final_obs": copy.deepcopy(info["final_obs"])}
        return self._repaired(info)

    def _repaired(self, info: Any) -> Any:
        """Returns the info with each recorded entry in its column's kind of number, or left out if it is None."""
        for route in self._routes:
            stripped = _without_none(info, route)
            if stripped is not info:
                self._info_watch.appeared.add(route)  # The env knows the name, so it is not misspelt.
                info = stripped
        if self._floats:
            info = _widened(info, self._floats, float)
        if self._ints:
            info = _widened(info, self._ints, int)
        return info


def _without_none(info: Any, route: tuple[str, ...]) -> Any:
    """Returns a copy of the info without the None that lies on this route, or the info itself if there is none."""
    if not route or not isinstance(info, dict) or route[0] not in info:
        return info
    value = info[route[0]]
    if value is None:
        return {name: entry for name, entry in info.items() if name != route[0]}
    inner = _without_none(value, route[1:])
    return info if inner is value else {**info, route[0]: inner}


def _widened(info: Any, keys: Sequence[Key], number_type: type) -> Any:
    """Returns the info with narrower numbers under these keys made floats or ints. The env's own dicts stay as is."""
    narrower = "biu" if number_type is float else "b"
    for key in keys:
        value, _ = lookup(info, key)
        if isinstance(value, int | np.integer | np.bool_ | np.ndarray) and np.asarray(value).dtype.kind in narrower:
            info = _replaced(info, key_path(key)[1:], value * number_type(1))
    return info


def _replaced(info: Mapping[str, Any], route: tuple[str, ...], value: Any) -> dict[str, Any]:
    """Returns a copy of the info with this value at the end of the route."""
    name, rest = route[0], route[1:]
    return {**info, name: _replaced(info[name], rest, value) if rest else value}
