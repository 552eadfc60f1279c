"""Implements `resume="replay"`: envs are restored exactly, by a reset and then the same actions as before."""

import copy
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.leaves import as_array, as_objects, as_tensors
from ...core.outbox import Outbox
from ...core.pipe import State
from ...core.ragged import Kind, Ragged
from ...core.rows import Rows
from ..backends.base import Backend
from ..backends.single import SingleEnvs
from ..entries import as_ragged
from ..lanes import Lanes, LaneTracker
from ..spaces import SpaceCodec, reward_array
from ..writer import writer_for
from .env_saver import EnvSaver, FreshSeed, ResetEnvs

_CHUNK_BYTES = 1 << 20
_DIVERGED = "a replay of its actions did not lead to the saved observation and rewards"


class ActionLog:
    """The actions that an env was given since a reset, with one row for each action of a lane.

    The rows are kept in chunks, and none is written twice. So a saved state can refer to them without a copy.
    """

    def __init__(self, actions: SpaceCodec, start: State | None) -> None:
        self.start = start  # What is needed to repeat the reset.
        self.reward = 0.0  # The sum of all rewards since, with which a replay is checked.
        self._full_chunks: tuple[np.ndarray, ...] = ()
        self._chunk = np.empty(
            16,
            [(str(i), np.bool_ if leaf.kind else leaf.own_dtype, leaf.shape) for i, leaf in enumerate(actions.leaves)],
        )
        self._count = 0  # The rows of `_chunk` that are written.
        # By the number of each ragged leaf, whose field in the chunks is unused.
        self._entries = {i: _EntryLog(leaf.kind) for i, leaf in enumerate(actions.leaves) if leaf.kind}

    def append(self, action: Sequence[np.ndarray]) -> None:
        rows = len(action[0])
        if self._count + rows > len(self._chunk):
            self._full_chunks += (self._chunk[: self._count],)
            size = min(4 * len(self._chunk), _CHUNK_BYTES // max(1, self._chunk.itemsize))
            self._chunk = np.empty(max(size, rows), self._chunk.dtype)
            self._count = 0
        for i, leaf in enumerate(action):
            self._chunk[str(i)][self._count : self._count + rows] = False if i in self._entries else leaf
            if i in self._entries:
                self._entries[i].append(leaf)
        self._count += rows

    def get_state(self) -> State:
        state = {
            "start": self.start,
            "reward": self.reward,
            "actions": [*self._full_chunks, self._chunk[: self._count]],
        }
        return state | ({"entries": {str(i): log.chunks for i, log in self._entries.items()}} if self._entries else {})


class _EntryLog:
    """The entries of one ragged leaf, in chunks that are replaced and never written to."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self.chunks: tuple[Any, ...] = ()

    def append(self, objects: np.ndarray) -> None:
        chunks, new = self.chunks, as_ragged(objects, self._kind)
        while chunks and len(chunks[-1]) <= len(new) and chunks[-1].nbytes < _CHUNK_BYTES:  # So there are only few.
            chunks, new = chunks[:-1], torch.cat([chunks[-1], new])  # type: ignore[assignment]
        self.chunks = (*chunks, new)


class EpisodeReplay(EnvSaver):
    """Replays single envs, each from the reset that began its current episode."""

    name = "replay"
    replays = True

    def __init__(self, envs: SingleEnvs) -> None:
        super().__init__(envs.envs)
        self._tracker = envs.tracker
        self._logs = [ActionLog(envs.schema.actions, None) for _ in envs.envs]
        self._was_reset = [False] * len(envs.envs)
        envs.before_reset = self._begin_log

    def _begin_log(self, lane: int, seed: int | None, options: Any) -> None:
        env_state = self._env_states[lane]
        start = {"seed": seed, "carried": env_state.save(self._was_reset[lane]), "chance": env_state.save_rng()}
        if options is not None:
            start["options"] = copy.deepcopy(options)
        self._logs[lane] = ActionLog(self._tracker.schema.actions, start)
        self._was_reset[lane] = True

    def log_action(self, action: Sequence[Any], lanes: Lanes) -> None:
        stepped = range(len(self._logs)) if lanes is None else lanes.tolist()
        for row, lane in enumerate(stepped):
            self._logs[lane].append([leaf[row : row + 1] for leaf in action])

    def log_reward(self, rows: Rows, lanes: Lanes) -> None:
        stepped = range(len(self._logs)) if lanes is None else lanes.tolist()
        for lane, reward in zip(stepped, _sum_each_row(rows["reward"]).tolist()):
            self._logs[lane].reward += reward

    def _save_envs(self, envs: Backend, needs_reset: bool) -> State:
        saved_envs = super()._save_envs(envs, needs_reset)
        if needs_reset:
            return saved_envs | {"chance": [env_state.save_rng() for env_state in self._env_states]}
        return saved_envs | {"episodes": [log.get_state() for log in self._logs], "position": _position(envs.tracker)}

    def load_lasting_state(self, saved_envs: State) -> None:
        super().load_lasting_state(saved_envs)
        for env_state, rng_state in zip(self._env_states, saved_envs.get("chance", ())):
            env_state.load_rng(rng_state)

    def _replay(self, saved_envs: State, envs: Backend, reset_envs: ResetEnvs) -> dict[int, str]:
        assert isinstance(envs, SingleEnvs)
        position = saved_envs["position"]
        failed = {}
        self._started = True
        for lane, saved_log in enumerate(saved_envs["episodes"]):
            try:
                obs = self._replay_episode(envs, lane, saved_log)
                saved_obs = [leaf[lane : lane + 1] for leaf in position["seen"]]
                if not _all_equal([*obs, self._logs[lane].reward], [*saved_obs, saved_log["reward"]]):
                    failed[lane] = _DIVERGED
            except Exception as error:
                failed[lane] = f"a replay of its actions raised {error!r}"
        _move_to(self._tracker, position)
        for lane in failed:
            self._env_states[lane].load(saved_envs["carried"][lane])
            self._tracker.break_off(lane)
        return failed

    def _replay_episode(self, envs: SingleEnvs, lane: int, saved_log: State) -> list[np.ndarray]:
        """Replays one env, and returns its last observation. If its episode ends too early, the list is empty."""
        start, actions = saved_log["start"], _logged_actions(saved_log)
        lanes = np.array([lane])
        self._env_states[lane].load(start["carried"])
        self._env_states[lane].load_rng(start["chance"])
        seed = None if start["seed"] is None else start["seed"] - lane  # `reset` adds the lane.
        obs = envs.reset(lanes, seed, [copy.deepcopy(start.get("options"))])
        log = self._logs[lane]  # The reset has begun a new one.
        count = len(actions[0])
        if count:
            log.append(actions)
        for t in range(count):
            results = envs.step([leaf[t : t + 1].copy() for leaf in actions], lanes)
            _, reward, terminated, truncated, _ = results[0]
            log.reward += _sum_each_row(reward_array([reward], 1)).item()
            if t == count - 1:
                obs = envs.stack(results, [], {}, lanes).next_obs
            elif terminated or truncated:
                return []
        return _as_saved(self._tracker, self._tracker.copy_obs(obs))


class RunReplay(EnvSaver):
    """Replays envs whose lanes cannot be stepped apart, from the last reset of all lanes. That reset has a seed."""

    name = "replay"
    replays = True
    replays_whole_run = True
    _log: ActionLog  # The first reset makes it.

    def before_reset(self, envs: Backend, seed: int | None, fresh_seed: FreshSeed) -> int:
        if seed is None:
            seed = fresh_seed()
        if seed is None:
            seed = secrets.randbits(30)
        start = {"seed": seed, "episode_id": as_array("episode_id", envs.tracker.next_episode_ids())}
        self._log = ActionLog(envs.schema.actions, start | super()._save_envs(envs, needs_reset=True))
        self._started = True
        return seed

    def log_action(self, action: Sequence[Any], lanes: Lanes) -> None:
        self._log.append([as_array("action", leaf) if isinstance(leaf, Tensor) else leaf for leaf in action])

    def log_reward(self, rows: Rows, lanes: Lanes) -> None:
        self._log.reward += _sum_each_row(rows["reward"]).sum().item()

    def _save_envs(self, envs: Backend, needs_reset: bool) -> State:
        saved_envs = super()._save_envs(envs, needs_reset)
        if needs_reset:
            return saved_envs
        if envs.pending is not None:
            saved_envs["pending"] = as_tensors(envs.pending.extras)
        return saved_envs | {"run": self._log.get_state(), "position": _position(envs.tracker)}

    def _replay(self, saved_envs: State, envs: Backend, reset_envs: ResetEnvs) -> dict[int, str]:
        lanes = range(envs.schema.num_lanes)
        try:
            start = saved_envs["run"]["start"]
            self.load_lasting_state(start)
            envs = reset_envs(start["episode_id"], start["seed"])
            self._take_steps(envs, _logged_actions(saved_envs["run"]))
            if envs.pending is not None:
                device = envs.schema.device or "cpu"
                envs.pending.extras = {key: leaf.to(device) for key, leaf in saved_envs["pending"].items()}
            if self._has_arrived(envs.tracker, saved_envs):
                return {}
            envs.prepare_step()  # The run may have been saved after this call, if its policy was interrupted.
            return {} if self._has_arrived(envs.tracker, saved_envs) else dict.fromkeys(lanes, _DIVERGED)
        except Exception as error:
            return dict.fromkeys(lanes, f"a replay of its actions raised {error!r}")

    def _take_steps(self, envs: Backend, actions: list[np.ndarray]) -> None:
        """Runs the stepper's loop with the logged actions in place of the policy's, and logs them again."""
        schema, writer, outbox = envs.schema, writer_for(envs.tracker), Outbox()  # These rows went out before the save.
        done = 0
        while done < len(actions[0]):
            lanes = envs.prepare_step()
            count = schema.num_lanes if lanes is None else len(lanes)
            action: list[Any] = [leaf[done : done + count].copy() for leaf in actions]
            self.log_action(action, lanes)
            if schema.env_device is not None:
                action = [torch.from_numpy(leaf).to(schema.env_device) for leaf in action]
            row_action = schema.actions.copy_for_rows(action)
            step = envs.read(envs.step(action, lanes), row_action, {}, lanes)
            if step is not None and writer.write(step, outbox):
                self.log_reward(outbox.take(), lanes)
            outbox.queued.clear()
            done += count

    def _has_arrived(self, tracker: LaneTracker, saved_envs: State) -> bool:
        """Whether the ids, the observations and the sum of rewards are the saved ones."""
        current, saved = _position(tracker), saved_envs["position"]
        return _all_equal(
            [current["ids"], current["waiting"], *current["seen"], self._log.reward],
            [saved["ids"], saved["waiting"], *saved["seen"], saved_envs["run"]["reward"]],
        )


def _position(tracker: LaneTracker) -> State:
    """Returns copies on the host of each lane's ids and last observation."""
    return {
        "ids": as_array("episode_id", tracker.ids).copy(),
        "waiting": as_array("waiting", tracker.waiting).copy(),
        "seen": _as_saved(tracker, tracker.last_obs),
    }


def _as_saved(tracker: LaneTracker, obs: Sequence[Any]) -> list[Any]:
    """Returns a copy of an observation, with an array or a Ragged for each leaf."""
    kinds = map(tracker.schema.kinds.get, tracker.schema.all_obs_keys)
    return [as_array("obs", leaf).copy() if kind is None else as_ragged(leaf, kind) for leaf, kind in zip(obs, kinds)]


def _move_to(tracker: LaneTracker, position: State) -> None:
    tracker.ids[:] = position["ids"]
    tracker.waiting[:] = position["waiting"]
    tracker.last_obs = [as_objects("obs", leaf) if type(leaf) is Ragged else leaf.copy() for leaf in position["seen"]]


def _logged_actions(saved_log: State) -> list[np.ndarray]:
    """Returns all actions in the state of an `ActionLog`, as one array for each leaf."""
    rows = np.concatenate(saved_log["actions"])
    entries = {name: torch.cat(chunks) for name, chunks in saved_log.get("entries", {}).items() if chunks}
    return [as_objects("action", entries[name]) if name in entries else rows[name] for name in rows.dtype.names or ()]


def _sum_each_row(reward: Any) -> np.ndarray:
    """Returns the sum of each row's rewards, once they are rounded to float32 as in the rows."""
    return as_array("reward", reward).astype(np.float32).sum(tuple(range(1, reward.ndim)), np.float64)


def _all_equal(values: Sequence[Any], saved: Sequence[Any]) -> bool:
    return len(values) == len(saved) and all(
        torch.equal(a, b) if type(a) is Ragged else np.array_equal(a, b, equal_nan=True) for a, b in zip(values, saved)
    )
