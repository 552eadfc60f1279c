"""The backend for a list of single gymnasium envs, each of which is one lane."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...core import timers
from ...core.leaves import Key, as_tensor
from ..info import names_in, overwrite_actions, single_column
from ..lanes import Lanes
from ..options import Options
from ..results import ResultReader
from ..row_schema import Extras, RowSchema, Spaces
from ..spaces import reward_array, stack, stack_frames
from ..writer import StepColumns
from .base import GymBackend, check_render_mode, check_step_result, common_spaces


class SingleEnvs(GymBackend):
    """Steps envs one after another in this process. An env that has ended is reset just before its next step."""

    resets_by_itself = False

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], options: Options) -> None:
        super().__init__(RowSchema(len(envs), common_spaces([spaces_of(env) for env in envs]), options))
        self.envs = envs
        self.before_reset: Callable[[int, int | None, Any], None] | None = None  # It gets the lane, seed and options.
        check_render_mode(envs, options)

        schema = self.schema
        self._has_nested_actions = schema.actions.is_nested
        self.gives_envs_scalars = not (self._has_nested_actions or schema.actions.leaves[0].shape)
        self._reader = ResultReader(schema.observations.leaves, schema.info_defaults, len(envs))
        self._usual_step = None if schema.extra_obs else self._as_step(self._reader.columns, [], {}, None)

    def reset_all(self, seed: int | None) -> None:
        lanes = np.arange(len(self.envs))
        self.tracker.begin(lanes, self.reset(lanes, seed))

    def prepare_step(self) -> Lanes:
        if True in self.tracker.waiting.tobytes():  # This is many times as quick as `any`.
            ended = self.tracker.waiting.nonzero()[0]
            if self.schema.options.sync_reset and len(ended) < len(self.envs):
                return (~self.tracker.waiting).nonzero()[0]
            self.tracker.begin(ended, self.reset(ended))
        return None  # All lanes.

    def reset(self, lanes: np.ndarray, seed: int | None = None, options: list[Any] | None = None) -> list[np.ndarray]:
        """Resets the envs of the lanes, each with `seed + lane` and its `options`, and returns their observation."""
        options = options or self.options_for(lanes)
        if timers.running is None:
            results = self._reset_envs(lanes, seed, options)
        else:
            results = timers.within("env.reset", self._reset_envs, lanes, seed, options)
        schema = self.schema
        obs = schema.observations.stack([result[0] for result in results])
        if schema.extra_obs:
            obs += self._extra_obs(lanes, [result[1] for result in results], np.zeros(len(lanes), np.bool_))
        return obs

    def _reset_envs(self, lanes: np.ndarray, seed: int | None, options: list[Any]) -> list[Any]:
        results = []
        for lane, own in zip(lanes.tolist(), options):
            lane_seed, env = None if seed is None else seed + lane, self.envs[lane]
            if self.before_reset is not None:
                self.before_reset(lane, lane_seed, own)
            results.append(env.reset(seed=lane_seed) if own is None else env.reset(seed=lane_seed, options=own))
        return results

    def step(self, action: list[np.ndarray], lanes: Lanes) -> list[Any]:
        envs = self.envs if lanes is None else self._envs_of(lanes)
        if self._has_nested_actions:
            return [env.step(self.schema.actions.nest([leaf[i] for leaf in action])) for i, env in enumerate(envs)]
        return [env.step(own_action) for env, own_action in zip(envs, action[0])]

    def read(self, results: list[Any], action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns:
        step = self._usual_step
        if step is not None and lanes is None and self._reader.fill(results):
            step.action, step.extras = action, extras
        else:
            step = self.stack(results, action, extras, lanes)
        if self.info_watch.missing:
            self.info_watch.note_step(names_in(infos_of(results)), len(results), step.has_flag())
        if self.schema.options.action_from_info is not None:
            overwrite_actions(self.schema, action, self.executed_actions(results))
        return step

    def stack(self, results: list[Any], action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns:
        """Turns the envs' results into columns, which are valid until the next call."""
        step = self._as_step(self._reader.read(results) or self._stack_any(results), action, extras, lanes)
        if self.schema.extra_obs:
            step.next_obs += self._extra_obs(lanes, infos_of(results), np.logical_or(step.terminated, step.truncated))
        return step

    def _as_step(
        self, columns: list[np.ndarray], action: list[np.ndarray], extras: Extras, lanes: Lanes
    ) -> StepColumns:
        leaves = len(self.schema.obs_keys)
        reward, terminated, truncated, *info = columns[leaves:]
        return StepColumns(lanes, action, extras, columns[:leaves], reward, terminated, truncated, info)

    def _stack_any(self, results: list[Any]) -> list[np.ndarray]:
        """Converts results that the kernel has declined, or says what is wrong with them."""
        obs, reward, terminated, truncated, infos = check_step_result([*zip(*results)])
        flags = stack("terminated", terminated, ()), stack("truncated", truncated, ())
        info = [single_column(key, default, infos) for key, default in self.schema.info_defaults.items()]
        return [*self.schema.observations.stack(obs), reward_array(reward, len(results)), *flags, *info]

    def executed_actions(self, results: list[Any]) -> list[Any]:
        """Returns each env's entry for `action_from_info`, if that is set."""
        name = self.schema.options.action_from_info
        return [] if name is None else [info.get(name) for info in infos_of(results)]

    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> None:
        if mask is not None:
            raise ValueError("mask chooses lanes of a vector env; leave it out for a single env")
        self.tracker.begin(np.arange(1), self.schema.observations.stack([obs]))

    def follow_step(self, result: Any, action: Any, extras: dict[Key, Any]) -> StepColumns:
        schema = self.schema
        row_action = schema.actions.copy_for_rows(schema.actions.stack([action]))
        extras = {key: as_tensor(key, leaf)[None] for key, leaf in extras.items()}
        return self.read([result], row_action, schema.copy_extras(extras, 1), None)

    def _extra_obs(self, lanes: Lanes, infos: Sequence[Any], ended: np.ndarray) -> list[np.ndarray]:
        """Returns the lanes' action masks and frames, as far as the options ask for them."""
        schema = self.schema
        extra_obs = []
        if schema.options.action_mask is not None:
            extra_obs.append(np.array([*map(schema.choices.read_single, infos, ended)]))
        if schema.options.render:
            with timers.timed("env.render"):
                extra_obs.append(stack_frames([env.render() for env in self._envs_of(lanes)]))
        return extra_obs

    def _envs_of(self, lanes: Lanes) -> Sequence[gym.Env[Any, Any]]:
        return self.envs if lanes is None else [self.envs[lane] for lane in lanes.tolist()]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def spaces_of(env: gym.Env[Any, Any]) -> Spaces:
    return env.observation_space, env.action_space


def infos_of(results: list[Any]) -> list[Any]:
    return [info for *_, info in results]
