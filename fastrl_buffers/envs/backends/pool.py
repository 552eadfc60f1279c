"""The backend for envpool and ALE with `batch_size < num_envs`, whose steps return the lanes that are done first."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ...core import timers
from ...core.leaves import Key
from ..info import VectorInfo, names_in_vector
from ..lanes import Lanes
from ..options import Options
from ..row_schema import Extras, RowSchema
from ..spaces import checked_array, reward_array
from ..writer import StepColumns
from .base import GymBackend, PendingActions, check_step_result
from .kinds import autoreset_mode, batch_size_of, is_ale

REMEDY = "make the env with batch_size=num_envs"


class PoolEnvs(GymBackend):
    """Each result's `info["env_id"]` says which lanes it is of. Those lanes act next.

    Such a pool is reset only once, since the results of earlier steps would still come after a reset. When the stepper
    is reset, each lane plays its episode out without rows.
    """

    resets_by_itself = True

    def __init__(self, env: Any, options: Options) -> None:
        unfit = [name for name in ("action_from_info", "action_mask", "render", "sync_reset") if getattr(options, name)]
        if env is not env.unwrapped:
            unfit.append("a wrapper")
        if autoreset_mode(env) is not AutoresetMode.NEXT_STEP:
            unfit.append("an autoreset mode other than NEXT_STEP")
        if unfit:
            raise ValueError(f"{unfit[0]} needs all lanes in each step; {REMEDY}")
        super().__init__(RowSchema(env.num_envs, (env.single_observation_space, env.single_action_space), options))
        self.env, self._batch_size = env, batch_size_of(env)
        self.pending = self._pending = PendingActions(self.schema)
        self._info = VectorInfo(env, self._batch_size)
        self._is_ale = is_ale(env)
        self._has_ended = np.ones(env.num_envs, np.bool_)  # Whether a lane's next result is a first observation.
        self._game_start = np.full(env.num_envs, -1)  # For ALE, the frame at which each lane's game began.
        self._ended_at = [leaf.copy() for leaf in self.tracker.last_obs]  # For ALE, each lane's last final observation.
        self._was_reset = False
        self._acting: np.ndarray | None = None  # The last result's lanes, in its order. None until that is read.

    def reset_all(self, seed: int | None) -> None:
        if not self._was_reset:
            with timers.timed("env.reset"):
                self._after_reset(*self.env.reset(seed=seed))
        elif self._acting is None:
            raise RuntimeError("env was interrupted in mid-step and cannot go on; close it, and make a new one")

    def _after_reset(self, obs: Any, infos: Mapping[str, Any]) -> None:
        if self._was_reset:
            raise RuntimeError(f"after a second reset, the results of earlier steps would still come; {REMEDY}")
        self._was_reset = True
        lanes = np.array(infos["env_id"], np.int64)
        self._new_games(lanes, infos)
        self.tracker.begin(lanes, self.schema.observations.split(obs, len(lanes)))
        self._has_ended[lanes], self._acting = False, lanes

    def prepare_step(self) -> np.ndarray:
        assert self._acting is not None
        return np.sort(self._acting)

    def step(self, action: list[np.ndarray], lanes: Lanes) -> Any:
        assert self._acting is not None
        acting, self._acting = self._acting, None
        batch = self.schema.actions.nest([leaf[acting.argsort().argsort()] for leaf in action])
        return self.env.step(batch) if self._is_ale else self.env.step(batch, acting.astype(np.int32))

    def read(self, result: Any, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns:
        """`action` is that of the `lanes`, whereas the `result` may be of any."""
        assert lanes is not None
        count = self._batch_size
        self._pending.put(lanes, action, extras)
        obs, reward, terminated, truncated, infos = check_step_result(result)
        done = np.array(infos["env_id"], np.int64)
        order = done.argsort()
        lanes = done[order]
        next_obs = [leaf[order] for leaf in self.schema.observations.split(obs, count)]
        terminated = checked_array("terminated", terminated, (count,))[order]
        truncated = checked_array("truncated", truncated, (count,))[order]
        ended = np.logical_or(terminated, truncated)
        info = [
            self._info.column(key, default, infos, None)[order] for key, default in self.schema.info_defaults.items()
        ]
        if self.info_watch.missing:
            self.info_watch.note_step(names_in_vector(infos), count, bool(ended.any()))

        is_first = self._has_ended[lanes] & self._new_games(done, infos)[order]
        if self._is_ale:  # It flags a lost life, and plays on without a reset.
            plays_on = lanes[self._has_ended[lanes] & ~is_first]
            self.tracker.begin(plays_on, [leaf[plays_on] for leaf in self._ended_at])
            for kept, leaf in zip(self._ended_at, next_obs):
                kept[lanes[ended]] = leaf[ended]
        action, extras = self._pending.take(lanes)
        reward = reward_array(reward, count)[order]
        self._has_ended[lanes], self._acting = ended & ~is_first, done
        return StepColumns(lanes, action, extras, next_obs, reward, terminated, truncated, info, lanes[is_first])

    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> None:
        if info is None or mask is not None:
            raise ValueError("with batch_size < num_envs, give the reset's info, which names the lanes, and no mask")
        self._after_reset(obs, info)

    def follow_step(self, result: Any, action: Any, extras: dict[Key, Any]) -> StepColumns:
        schema, count = self.schema, self._batch_size
        row_action = schema.actions.copy_for_rows(schema.actions.split(action, count))
        return self.read(result, row_action, schema.copy_extras(extras, count), self._acting)

    def _new_games(self, lanes: np.ndarray, infos: Mapping[str, Any]) -> np.ndarray:
        """Marks the lanes that may have been reset since their last result."""
        if not self._is_ale:
            return np.ones(len(lanes), np.bool_)
        previous = self._game_start[lanes]
        self._game_start[lanes] = infos["frame_number"] - infos["episode_frame_number"]
        return np.asarray(self._game_start[lanes] != previous)

    def close(self) -> None:
        self.env.close()
