"""Single envs, as lanes of one `RowBuilder`."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from ...core import timers
from ...core.layout import Key
from ..info import single_column
from ..info_warnings import names_in
from ..row_builder import Item, Lanes, Options, RowBuilder
from ..spaces import frames, rewards, stack

Spaces = tuple[gym.Space[Any], gym.Space[Any]]


class SingleEnvs:
    """Envs stepped one after another in this process, each reset just before it is next needed."""

    before_reset: Callable[[int, int | None], None] | None = None  # It is told the lane and its seed.

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], options: Options) -> None:
        self.envs = envs
        self.ledger = RowBuilder(len(envs), common_spaces([spaces_of(env) for env in envs]), options)
        require_frames(envs, options)

    def restart(self, seed: int | None) -> None:
        lanes = np.arange(len(self.envs))
        self.ledger.begin(lanes, self.reset(lanes, seed))

    def ready(self) -> Lanes:
        ledger = self.ledger
        lanes = ledger.waiting.nonzero()[0]
        if len(lanes):
            if ledger.options.sync_reset and len(lanes) < ledger.count:
                return ledger.playing()
            ledger.begin(lanes, self.reset(lanes))
        return None

    def reset(self, lanes: np.ndarray, seed: int | None = None) -> list[np.ndarray]:
        """Resets the envs, and returns what is seen."""
        with timers.timed("env.reset"):
            results = [self._reset(i, None if seed is None else seed + i) for i in lanes.tolist()]
        seen = self.ledger.observations.stack([result[0] for result in results])
        if self.ledger.views:
            seen += self._views(lanes, [result[1] for result in results], np.zeros(len(lanes), np.bool_))
        return seen

    def _reset(self, lane: int, seed: int | None) -> Any:
        if self.before_reset is not None:
            self.before_reset(lane, seed)
        return self.envs[lane].reset(seed=seed)

    def _chosen(self, lanes: Lanes) -> Sequence[gym.Env[Any, Any]]:
        return self.envs if lanes is None else [self.envs[i] for i in lanes.tolist()]

    def _views(self, lanes: Lanes, infos: Sequence[Any], over: np.ndarray) -> list[np.ndarray]:
        options, views = self.ledger.options, []
        if options.action_mask is not None:
            views.append(np.array([*map(self.ledger.choices.of_one, infos, over)]))
        if options.render:
            with timers.timed("env.render"):
                views.append(frames([env.render() for env in self._chosen(lanes)]))
        return views

    def step(self, action: list[np.ndarray], lanes: Lanes) -> list[Any]:
        actions, envs = self.ledger.actions, self.envs if lanes is None else self._chosen(lanes)
        if actions.leaves[0].route:
            return [env.step(actions.nest([leaf[i] for leaf in action])) for i, env in enumerate(envs)]
        each = action[0]
        return [env.step(each[i]) for i, env in enumerate(envs)]

    def read(self, results: list[Any], lanes: Lanes) -> tuple[Any, ...]:
        """What is seen, the rewards, the two flags, the info's columns, what `action_from_info` names, the infos."""
        ledger, name = self.ledger, self.ledger.options.action_from_info
        obs, reward, terminated, truncated, infos = five_results(tuple(zip(*results, strict=True)))
        info = [single_column(key, default, infos) for key, default in ledger.info_defaults.items()]
        terminated, truncated = stack("terminated", terminated, ()), stack("truncated", truncated, ())
        seen = ledger.observations.stack(obs)
        if ledger.views:
            seen += self._views(lanes, infos, np.logical_or(terminated, truncated))
        executed = () if name is None else [entries.get(name) for entries in infos]
        return seen, rewards(reward, len(results)), terminated, truncated, info, executed, infos

    def record(self, action: list[Any], results: Any, extras: dict[Key, Tensor], lanes: Lanes) -> Item:
        seen, reward, terminated, truncated, info, executed, infos = self.read(results, lanes)
        if self.ledger.info_watch.missing:
            self.ledger.info_watch.see(names_in(infos), len(infos), bool(terminated.any() or truncated.any()))
        if executed:
            self.ledger.executed(action, executed)
        return self.ledger.record(action, seen, reward, terminated, truncated, info, extras, lanes)

    def close(self) -> None:
        for env in self.envs:
            env.close()
        self.ledger.info_watch.finish()


def spaces_of(env: gym.Env[Any, Any]) -> Spaces:
    return env.observation_space, env.action_space


def common_spaces(each: Sequence[Spaces]) -> Spaces:
    for i, (obs, action) in enumerate(each):
        if i and not (gym.spaces.utils.is_space_dtype_shape_equiv(obs, each[0][0]) and action == each[0][1]):
            raise ValueError(
                f"env {i} has the spaces {obs} and {action}, but env 0 has {each[0][0]} and {each[0][1]}; "
                "wrap them to match"
            )
    return each[0]


def require_frames(envs: Sequence[Any], options: Options) -> None:
    for env in envs if options.render else ():
        if (mode := getattr(env, "render_mode", None)) != "rgb_array":
            raise ValueError(f"render=True needs envs made with render_mode='rgb_array', not {mode!r}")


def five_results(result: Any) -> Any:
    if len(result) != 5:
        raise ValueError(
            f"env.step must return (obs, reward, terminated, truncated, info), not {len(result)} values; "
            "wrap an env of the old gym API with shimmy"
        )
    return result
