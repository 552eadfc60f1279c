"""The backend for a list of single gymnasium envs, each of which is one lane."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...core import timers
from ..episode_counter import Lanes
from ..info import overwrite_actions, single_column
from ..info_warnings import names_in
from ..options import Options
from ..row_builder import RowBuilder
from ..row_schema import Extras, RowSchema, Spaces
from ..spaces import reward_array, stack, stack_frames
from .checks import check_render_mode, check_step_result, common_spaces

_BOOLS = frozenset((bool, np.bool_))
_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64))


class SingleEnvs:
    """Steps envs one after another in this process. An env that has ended is reset just before its next step."""

    before_reset: Callable[[int, int | None, Any], None] | None = None  # It is given the lane, seed and options.

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], options: Options) -> None:
        self.envs = envs
        spaces = common_spaces([spaces_of(env) for env in envs])
        self.builder = RowBuilder(RowSchema(len(envs), spaces, options))
        check_render_mode(envs, options)

    def reset_all(self, seed: int | None) -> None:
        lanes = np.arange(len(self.envs))
        self.builder.begin(lanes, self.reset(lanes, seed))

    def prepare_step(self) -> Lanes:
        builder = self.builder
        ended = builder.counter.waiting.nonzero()[0]
        if len(ended):
            if builder.schema.options.sync_reset and len(ended) < len(self.envs):
                return (~builder.counter.waiting).nonzero()[0]
            builder.begin(ended, self.reset(ended))
        return None  # All lanes.

    def reset(self, lanes: np.ndarray, seed: int | None = None, options: list[Any] | None = None) -> list[np.ndarray]:
        """Resets the envs of the lanes, each with `seed + lane` and its `options`, and returns their observation."""
        options = options or self.builder.options_for(lanes)
        if timers.running is None:
            results = self._reset_envs(lanes, seed, options)
        else:
            results = timers.within("env.reset", self._reset_envs, lanes, seed, options)
        schema = self.builder.schema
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
        actions = self.builder.schema.actions
        envs = self.envs if lanes is None else self._envs_of(lanes)
        if actions.leaves[0].route:  # The action is nested.
            return [env.step(actions.nest([leaf[i] for leaf in action])) for i, env in enumerate(envs)]
        return [env.step(own_action) for env, own_action in zip(envs, action[0])]

    def record(self, action: list[np.ndarray], results: list[Any], extras: Extras, lanes: Lanes) -> int:
        builder = self.builder
        next_obs, reward, terminated, truncated, info_columns, executed_actions, infos = self.read(results, lanes)
        if builder.info_watch.missing:
            builder.info_watch.note_step(names_in(infos), len(infos), any(terminated) or any(truncated))
        if executed_actions:
            overwrite_actions(builder.schema, action, executed_actions)
        return builder.record(action, next_obs, reward, terminated, truncated, info_columns, extras, lanes)

    def read(self, results: list[Any], lanes: Lanes) -> tuple[Any, ...]:
        """Turns the results of `step` into columns. They are a plain tuple, which is quicker to make than a named one.

        It holds the next observation, the reward, the two flags, the columns from info, each lane's entry for
        `action_from_info`, and the infos themselves. Rewards and flags that are plain scalars stay in tuples.
        """
        schema = self.builder.schema
        obs, reward, terminated, truncated, infos = check_step_result((*zip(*results, strict=True),))
        info_columns = []
        if schema.info_defaults:
            info_columns = [single_column(key, default, infos) for key, default in schema.info_defaults.items()]
        if not (_BOOLS.issuperset(map(type, terminated + truncated)) and _NUMBERS.issuperset(map(type, reward))):
            terminated = stack("terminated", terminated, ())
            truncated = stack("truncated", truncated, ())
            reward = reward_array(reward, len(results))
        next_obs = schema.observations.stack(obs)
        if schema.extra_obs:
            next_obs += self._extra_obs(lanes, infos, np.logical_or(terminated, truncated))
        name = schema.options.action_from_info
        executed_actions = () if name is None else [info.get(name) for info in infos]
        return next_obs, reward, terminated, truncated, info_columns, executed_actions, infos

    def _extra_obs(self, lanes: Lanes, infos: Sequence[Any], ended: np.ndarray) -> list[np.ndarray]:
        """Returns the lanes' action masks and frames, as far as the options ask for them."""
        schema = self.builder.schema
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
        self.builder.info_watch.finish()


def spaces_of(env: gym.Env[Any, Any]) -> Spaces:
    return env.observation_space, env.action_space
