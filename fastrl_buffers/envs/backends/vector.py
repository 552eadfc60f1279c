"""Vector envs in each autoreset mode, as lanes of one `RowBuilder`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from ...core import timers
from ...core.layout import Key, key_path
from ..info import VectorInfo, widened, without_none
from ..row_builder import Item, Lanes, Options, RowBuilder
from ..spaces import frames, numbers, rewards
from .single import five_results, require_frames
from .tensor import TensorEnvs, place_of, takes_tensors


class VectorEnvs:
    """A gymnasium vector env. Only real transitions are recorded, each with its true successor."""

    def __init__(self, env: VectorEnv[Any, Any, Any], options: Options) -> None:
        self.env = env
        self.ledger = RowBuilder(env.num_envs, (env.single_observation_space, env.single_action_space), options)
        # `metadata` can be one dict that all classes share, so the attribute is the better witness.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        require_frames([env], options)
        if options.render and self.mode is AutoresetMode.SAME_STEP:
            raise ValueError("render=True cannot see an episode's last frame under SAME_STEP autoreset; use NEXT_STEP")
        self._held = np.zeros(env.num_envs, np.bool_)  # Under `sync_reset`, the lanes that have finished.
        self._is_ale = type(env.unwrapped).__module__.startswith("ale_py.")
        self._game_start: np.ndarray | None = None
        self._stale = np.zeros(env.num_envs, np.bool_)  # Lanes whose next step is a filler.
        self._stepping = False  # It stays set if a step does not return.
        self._final_obs_checked = self._is_ale
        self._info, self._guards = VectorInfo(env), []
        if isinstance(env.unwrapped, SyncVectorEnv) and (
            self.ledger.info_keys() or self.mode is AutoresetMode.SAME_STEP
        ):
            self._guards = [_Guard(single, self.ledger) for single in env.unwrapped.envs]

    def _guarded(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls the env's `step` or `reset`, with any guards in the place of its envs."""
        if not self._guards:
            return method(*arguments, **options)
        inner: Any = self.env.unwrapped
        envs = inner.envs
        self._final_obs_checked = self._info.guarded = True
        try:
            inner.envs = self._guards
            return method(*arguments, **options)
        finally:
            inner.envs = envs

    def restart(self, seed: int | None) -> TensorEnvs | None:
        try:
            with timers.timed("env.reset"):
                obs, info = self._guarded(self.env.reset, seed=seed)
        except gym.error.AlreadyPendingCallError as error:
            raise RuntimeError(
                "env is an AsyncVectorEnv that was interrupted in mid-step and cannot go on; close this "
                "GymStepper and build a new one"
            ) from error
        if (place := place_of(obs)) is not None and not self._is_ale and takes_tensors(self.env):
            return TensorEnvs(self.env, self.mode, self.ledger, place, obs, info)
        self._stepping = self._held[:] = False
        self.was_reset(obs, info, np.ones(self.ledger.count, np.bool_))
        self._new_games(info)
        return None

    def was_reset(self, obs: Any, infos: Mapping[str, Any], mask: np.ndarray) -> None:
        """Takes note of a call to `env.reset`."""
        inner = self.env.unwrapped
        # Without shared memory, gymnasium's workers still autoreset a finished env that was reset by hand.
        stubborn = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        self._begin(mask & ~(self._stale & stubborn), obs, infos)
        self._game_start = None

    def _begin(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        """Opens episodes on the lanes in `mask`, from an observation and info of all lanes."""
        ledger = self.ledger
        if ledger.options.sync_reset:
            mask = mask & ~self._held
        lanes = mask.nonzero()[0]
        if len(lanes):
            seen = ledger.observations.split(obs, len(mask)) + (self._views(infos, ~mask) if ledger.views else [])
            ledger.begin(lanes, [leaf[lanes] for leaf in seen])

    def _views(self, infos: Mapping[str, Any], over: np.ndarray, renewed: np.ndarray | None = None) -> list[np.ndarray]:
        ledger, views = self.ledger, []
        if ledger.options.action_mask is not None:
            views.append(ledger.choices.of_vector(infos, over))
            if renewed is not None:
                views[0][renewed] = ledger.choices.of_vector(infos.get("final_info", {}), over | True)[renewed]
        if ledger.options.render:
            with timers.timed("env.render"):
                views.append(frames(self.env.render()))
        return views

    def ready(self) -> None:
        waiting = self.ledger.waiting
        if self.ledger.options.sync_reset and self._held.all():
            self.restart(None)
        elif self.mode is AutoresetMode.DISABLED and waiting.any():
            with timers.timed("env.reset"):
                obs, infos = self._guarded(self.env.reset, options={"reset_mask": waiting.copy()})
            self._begin(waiting, obs, infos)

    def step(self, action: list[np.ndarray], lanes: Lanes) -> Any:
        self._stepping = True
        result = self._guarded(self.env.step, self.ledger.actions.nest(action))
        self._stepping = False
        return result

    def _new_games(self, info: Mapping[str, Any]) -> np.ndarray | None:
        """Which of ALE's lanes were really reset: with `life_loss_info` it says terminated and plays on."""
        if not self._is_ale or "frame_number" not in info:
            return None
        before, self._game_start = self._game_start, info["frame_number"] - info["episode_frame_number"]
        return None if before is None else self._game_start != before

    def record(self, action: list[Any], result: Any, extras: dict[Key, Tensor], lanes: Lanes) -> Item:
        ledger, each, options = self.ledger, (self.ledger.count,), self.ledger.options
        obs, reward, terminated, truncated, infos = five_results(result)
        reads_info = (
            options.info or options.action_from_info or options.action_mask or self.mode is AutoresetMode.SAME_STEP
        )
        if reads_info and not isinstance(infos, Mapping):
            raise TypeError("env must give its info as one dict for all lanes; remove the wrapper DictInfoToList")
        reward = rewards(reward, ledger.count)
        terminated, truncated = (numbers("terminated", terminated, each), numbers("truncated", truncated, each))
        next_obs, new_games = ledger.observations.split(obs, ledger.count), self._new_games(infos)
        ended, renewed = np.logical_or(terminated, truncated), None
        if self.mode is AutoresetMode.SAME_STEP and ended.any():
            renewed = ended if new_games is None else ended & new_games
            next_obs = self._with_final_obs(next_obs, infos, renewed)
        info = [self._info.column(key, default, infos, renewed) for key, default in ledger.info_defaults.items()]
        if options.action_from_info is not None:
            ledger.executed(action, self._info.entries(options.action_from_info, infos, renewed, ledger.waiting))
        if ledger.info_watch.missing:
            names = self._info.names(infos, renewed, ledger.waiting)
            ledger.info_watch.see(names, int((~ledger.waiting).sum()), bool(ended.any()))
        if ledger.views:
            next_obs += self._views(infos, ended | ledger.waiting, renewed)

        if self.mode is AutoresetMode.NEXT_STEP and new_games is not None:
            ledger.play_on(ledger.waiting & ~new_games & ~self._held)
        fillers = ledger.waiting.copy()
        if options.sync_reset:
            self._held |= ended
        rows = ledger.record(action, next_obs, reward, terminated, truncated, info, extras)
        if self.mode is AutoresetMode.NEXT_STEP:
            self._stale = ended
            self._begin(fillers, obs, infos)
        elif self.mode is AutoresetMode.SAME_STEP:
            self._begin(ended, obs, infos)
        return rows

    def _with_final_obs(self, obs: list[np.ndarray], infos: Mapping[str, Any], mask: np.ndarray) -> list[np.ndarray]:
        """gymnasium's `final_obs` is an array of objects. ALE's is dense, with garbage in the other lanes."""
        codec, lanes = self.ledger.observations, mask.nonzero()[0]
        if not len(lanes):
            return obs
        if "final_obs" not in infos:
            raise ValueError(
                "env declares SAME_STEP autoreset, but an episode ended without info['final_obs']; "
                "provide it, or correct the env's `autoreset_mode`"
            )
        final = infos["final_obs"]
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            finals = codec.stack([final[i] for i in lanes])
        else:
            finals = [leaf[lanes] for leaf in codec.split(final, len(mask))]
        patched, finals = codec.store(obs), codec.store(finals)
        if not self._final_obs_checked:
            self._check_final_obs(lanes, patched, finals)
        for leaf, last in zip(patched, finals, strict=True):
            leaf[lanes] = last
        return patched

    def _check_final_obs(self, lanes: np.ndarray, obs: list[np.ndarray], finals: list[np.ndarray]) -> None:
        """Where `_Guard` cannot be put, the first end at which the observation changes must tell."""
        for leaf, before, first, last in zip(self.ledger.observations.leaves, self.ledger.seen, obs, finals):
            if leaf.shape and not np.array_equal(before[lanes], last):
                self._final_obs_checked = True
                if np.array_equal(first[lanes], last):
                    warnings.warn(
                        f"info['final_obs'] equals the next episode's first {leaf.key!r}. If the env reuses one array, "
                        "SAME_STEP autoreset has overwritten it: make the env return copies, or use NEXT_STEP",
                        stacklevel=2,
                    )
                    return

    def close(self) -> None:
        inner = self.env.unwrapped
        if self._stepping and isinstance(inner, AsyncVectorEnv) and not inner.closed:
            # Its own `close` waits for answers that were half read, or that dead workers never send.
            for process in inner.processes:
                process.kill()  # A fork inherits handlers, and SDL's ignores SIGTERM.
                process.join()
            inner.closed = True
        self.env.close()
        self.ledger.info_watch.finish()


class _Guard(gym.Wrapper[Any, Any, Any, Any]):
    """Stands in for an env of a SyncVectorEnv during a step or a reset, and saves what that would lose.

    It keeps no copy of a final observation, which the env's reset may overwrite. And it stores an info in
    the dtype of the first env to report it, so that an int there cuts the others' floats down, a bool their
    ints, and a None becomes nan or an error.
    """

    _ints: Sequence[Key] = ()
    _routes: Sequence[tuple[str, ...]] = ()

    def __init__(self, env: gym.Env[Any, Any], ledger: RowBuilder) -> None:
        super().__init__(env)
        self._floats = [key for key, default in ledger.info_defaults.items() if default.dtype.kind == "f"]
        self._ints = [key for key, default in ledger.info_defaults.items() if default.dtype.kind in "iu"]
        if name := ledger.options.action_from_info:
            self._floats += [("info", name, *leaf.route) for leaf in ledger.actions.leaves if leaf.dtype.kind == "f"]
        self._routes, self._watch = [key_path(key)[1:] for key in ledger.info_keys()], ledger.info_watch

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, self._mended(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, self._mended(info)

    def _mended(self, info: Any) -> Any:
        for route in self._routes:
            if (rest := without_none(info, route)) is not info:
                self._watch.appeared.add(route)  # The env knows the name, so it is not misspelt.
                info = rest
        if self._floats:
            info = widened(info, self._floats, float)
        if self._ints:
            info = widened(info, self._ints, int)
        return info
