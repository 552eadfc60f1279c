"""Intake: turns the steps that Stable-Baselines3 pushes, one at a time, into rows of a ReplayBuffer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.leaves import Key, to_tensordict
from ..core.pipe import Pipe, State
from ..core.steps import count_ids, find_jumps, next_key
from ..kernels import lanes
from ..replay.buffer import ReplayBuffer
from ..replay.pickling import require_known_version
from ..stages.step_merger import StepMerger

VERSION = 2  # Of `Intake.to_state`. `replay/old_pickles.py` upgrades the pickles of version 1.
_MOST_STAGED = 32


class Column(NamedTuple):
    """How one array of a step is stored."""

    key: Key
    shape: tuple[int, ...]
    dtype: Any


class _NoMoreSteps(Exception):
    """Says that SB3 has pushed nothing more. A StopIteration would have the StepMerger cut its windows short."""


class Inbox(Pipe):
    """A source with room for one item, since SB3 pushes steps and a stage pulls them."""

    item: TensorDictBase | None = None
    has_ended = False

    def next(self) -> TensorDictBase:
        item, self.item = self.item, None
        if item is None:
            raise StopIteration if self.has_ended else _NoMoreSteps
        return item


class Intake:
    """Steps wait in `staged`, and go into `rows` together, which costs far less than adding each by itself."""

    def __init__(
        self,
        rows: ReplayBuffer,
        observations: Sequence[Column],
        action: Column,
        num_envs: int,
        n_steps: int,
        gamma: float | None,
    ) -> None:
        self.rows = rows
        self.observations = observations
        self.staged: list[tuple[Any, ...]] = []
        self._action = action
        self._inbox = Inbox()
        self._merger = StepMerger(self._inbox, n_steps, gamma=gamma) if n_steps > 1 else None
        self._begin_lanes(num_envs, first_episode=0)

    def _begin_lanes(self, num_envs: int, first_episode: int) -> None:
        self._num_envs = num_envs
        self._last_marks = np.zeros(num_envs, lanes.MARK)  # Of each env's last row, from which ids are counted on.
        self._last_marks["episode_id"] = first_episode - 1
        self._last_marks["terminated"] = True
        self._last_next_obs: list[np.ndarray] = []

    def stage(self, step: tuple[Any, ...], handle_timeouts: bool) -> None:
        """Takes over a step: `action, reward, done, timed_out`, and then `obs, next_obs` for each observation."""
        self.staged.append(step)
        if len(self.staged) >= _MOST_STAGED:
            self.flush(handle_timeouts)

    def flush(self, handle_timeouts: bool) -> None:
        """Adds the staged steps to the rows. Unless it is to `handle_timeouts`, a time limit terminates an episode."""
        if not self.staged:
            return
        steps, self.staged = self.staged, []
        action, reward, done, timed_out, *observations = map(np.array, zip(*steps))  # Each is `[steps, envs, ...]`.
        count = done.size
        done = done.astype(bool).reshape(count)
        truncated = done & timed_out.reshape(count).astype(bool) & handle_timeouts

        arrays: dict[Key, np.ndarray] = {"env_id": np.arange(count) % self._num_envs}
        for (key, shape, dtype), obs, next_obs in zip(self.observations, observations[::2], observations[1::2]):
            arrays[key] = np.asarray(obs, dtype).reshape(count, *shape)
            arrays[next_key(key)] = np.asarray(next_obs, dtype).reshape(count, *shape)
        arrays["action"] = np.asarray(action, self._action.dtype).reshape(count, *self._action.shape)
        arrays["reward"] = np.asarray(reward, np.float32).reshape(count)
        arrays["terminated"] = done & ~truncated
        arrays["truncated"] = truncated

        if self._merger is None:
            self.rows.add(arrays)
            return
        arrays |= self._count_ids(done, arrays)
        self._inbox.item = to_tensordict({key: torch.from_numpy(array) for key, array in arrays.items()}, (count,))
        with suppress(_NoMoreSteps):
            self.rows.add(next(self._merger))

    def _count_ids(self, done: np.ndarray, arrays: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """A new `learn` resets the envs with no flag. That shows only as a jump in the observations."""
        envs = self._num_envs
        marks = np.concatenate([self._last_marks, np.zeros(len(done), lanes.MARK)])
        marks["env_id"] = np.arange(len(marks)) % envs
        marks["terminated"][envs:] = done
        keys = [column.key for column in self.observations]
        for key, last in zip(keys, self._last_next_obs or [arrays[key][:envs] for key in keys]):
            next_obs_before = np.concatenate([last, arrays[next_key(key)][:-envs]])
            marks["truncated"][:-envs] |= find_jumps(next_obs_before, arrays[key])
        count_ids(marks, known=envs)
        self._last_marks = marks[-envs:].copy()
        self._last_next_obs = [arrays[next_key(key)][-envs:] for key in keys]
        return {name: marks[name][envs:].copy() for name in ("episode_id", "step_id")}

    def change_envs(self, num_envs: int, handle_timeouts: bool) -> None:
        """Stores all that the envs so far have given, with their open windows cut short, and begins new episodes."""
        self.flush(handle_timeouts)
        if self._merger is not None:
            self._inbox.has_ended = True
            for rows in self._merger:
                self.rows.add(rows)
            self._inbox.has_ended = False
        self._begin_lanes(num_envs, first_episode=self._last_marks["episode_id"].max() + 1)

    def drop_open_windows(self) -> None:
        if self._merger is not None:
            self._merger.reset()

    def to_state(self) -> State:
        """Plain data for a pickle, which names no private class."""
        merger = self._merger
        return {
            "version": VERSION,
            "rows": self.rows,
            "observations": [tuple(column) for column in self.observations],
            "action": tuple(self._action),
            "num_envs": self._num_envs,
            "n_steps": 1 if merger is None else merger.n,
            "gamma": None if merger is None else merger.gamma,
            "merger": None if merger is None else merger.state_dict(),
            "staged": list(self.staged),
            "last_marks": self._last_marks,
            "last_next_obs": self._last_next_obs,
        }

    @classmethod
    def from_state(cls, state: State) -> "Intake":
        require_known_version(state, VERSION, "sb3.ReplayBuffer")
        observations = [Column(*column) for column in state["observations"]]
        action = Column(*state["action"])
        intake = cls(state["rows"], observations, action, state["num_envs"], state["n_steps"], state["gamma"])
        if intake._merger is not None:
            intake._merger.reset(state["merger"])
        intake.staged = state["staged"]
        intake._last_marks = state["last_marks"]
        intake._last_next_obs = state["last_next_obs"]
        return intake
