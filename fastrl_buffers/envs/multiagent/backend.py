"""Envs of PettingZoo's parallel API in a `RowBuilder`: a lane for each agent, or for each env."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core import timers
from ...core.layout import Key, as_array
from ..backends.single import five_results, require_frames
from ..info import single_column
from ..info_warnings import names_in
from ..row_builder import Item, Lanes, Options, RowBuilder
from ..spaces import frames, rewards, stack
from .padding import PaddedSpaces


class _Report(NamedTuple):
    """What an env last said of one agent. `alive` means that it is to act next."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any
    alive: bool


class _Teams:
    """Agent `a` of env `i` has the seat `i * size + a`."""

    ledger: RowBuilder

    def __init__(self, envs: Sequence[Any], options: Options, state: bool) -> None:
        self.envs, self.roster = envs, PaddedSpaces(envs[0], options.action_mask)
        for i, env in enumerate(envs):
            if list(env.possible_agents) != self.roster.names or PaddedSpaces(env, None).spaces != self.roster.spaces:
                raise ValueError(f"env {i} has other agents or spaces than env 0; make all envs alike")
        require_frames(envs, options)
        self._size, self._options, self._state = len(self.roster.names), options, state
        self._views = ["action_mask"] * self.roster.masked + ["pixels"] * options.render + ["state"] * state
        self._reports = [_Report(None, None, False, False, None, False)] * (len(envs) * self._size)

    def _alive(self) -> Any:
        return np.array([report.alive for report in self._reports]).reshape(-1, self._size)

    def _hear(self, i: int, obs: Any, reward: Any, terminated: Any, truncated: Any, infos: Any) -> None:
        listed = set(self.envs[i].agents)
        if strangers := listed.difference(self.roster.names):
            raise ValueError(
                f"env has the agents {sorted(strangers)}, which are not in possible_agents; list them there"
            )
        for seat, name in enumerate(self.roster.names, i * self._size):
            own, flags = obs.get(name), (terminated.get(name, False), truncated.get(name, False))
            alive = name in listed and own is not None and not any(flags)
            vanished = self._reports[seat].alive and not alive and not any(flags)
            self._reports[seat] = _Report(own, reward.get(name), flags[0], flags[1] or vanished, infos.get(name), alive)

    def _reset(self, envs: np.ndarray, seed: int | None) -> None:
        for i in envs.tolist():
            with timers.timed("env.reset"):
                obs, infos = self.envs[i].reset(seed=None if seed is None else seed + i)
            self._hear(i, obs, {}, {}, {}, infos)
            if not self._alive()[i].any():
                raise ValueError(f"env {i} has no agent with an observation after its reset; it needs at least one")

    def _seats(self, envs: np.ndarray) -> np.ndarray:
        return (envs[:, None] * self._size + np.arange(self._size)).reshape(-1)

    def _reset_finished(self) -> np.ndarray:
        finished = (~self._alive().any(1)).nonzero()[0]
        if self._options.sync_reset and len(finished) < len(self.envs):
            return finished[:0]
        self._reset(finished, None)
        return finished

    def _play(self, action: Sequence[np.ndarray], seats: np.ndarray) -> None:
        """Steps the envs of the `seats`, for each of which `action` has a row."""
        actions: dict[int, dict[Any, Any]] = {}
        for row, seat in enumerate(seats.tolist()):
            if self._reports[seat].alive:
                i, agent = divmod(seat, self._size)
                actions.setdefault(i, {})[self.roster.names[agent]] = self.roster.action(
                    agent, [leaf[row] for leaf in action]
                )
        for i, given in actions.items():
            self._hear(i, *five_results(self.envs[i].step(given)))

    def _of_agents(self, seats: np.ndarray) -> list[np.ndarray]:
        """What each agent sees by itself."""
        agents, reports = (seats % self._size).tolist(), [self._reports[seat] for seat in seats]
        seen = self.roster.observations(agents, [report.obs for report in reports])
        if self.roster.masked:
            seen.append(
                self.roster.masks(agents, [each.info for each in reports], [not each.alive for each in reports])
            )
        return seen

    def _of_envs(self, envs: np.ndarray) -> list[np.ndarray]:
        """The views that all agents of an env share."""
        if not (self._options.render or self._state):
            return []
        distinct, places = np.unique(envs, return_inverse=True)
        views = []
        if self._options.render:
            with timers.timed("env.render"):
                views.append(frames([self.envs[i].render() for i in distinct]))
        if self._state:
            states = [as_array("state", self.envs[i].state()) for i in distinct]
            views.append(stack("state", states, states[0].shape))
        return [view[places] for view in views]

    def _outcome(self, seats: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each agent's reward, its two flags and its info, in a step that gives so many rows."""
        _, reward, terminated, truncated, infos, _ = zip(*(self._reports[seat] for seat in seats))
        if self.ledger.info_watch.missing:
            self.ledger.info_watch.see(names_in(infos), rows, any(terminated) or any(truncated))
        nothing = np.zeros_like(next((each for each in reward if each is not None), 0.0))
        return (
            rewards([nothing if each is None else each for each in reward], len(seats)),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            [single_column(key, default, infos) for key, default in self.ledger.info_defaults.items()],
        )

    def close(self) -> None:
        for env in self.envs:
            env.close()
        self.ledger.info_watch.finish()


class AgentLanes(_Teams):
    """Each stay of an agent is an episode of its lane."""

    def __init__(self, envs: Sequence[Any], options: Options, state: bool) -> None:
        super().__init__(envs, options, state)
        self.ledger = RowBuilder(len(self._reports), self.roster.spaces, options, self._views)
        self.ledger.labels["agent_id"] = np.arange(self.ledger.count) % self._size
        self.ledger.reserved |= {"agent_id", "final_obs_missing"}

    def _seen(self, seats: np.ndarray) -> list[np.ndarray]:
        return self._of_agents(seats) + self._of_envs(seats // self._size)

    def restart(self, seed: int | None) -> None:
        self._reset(np.arange(len(self.envs)), seed)

    def ready(self) -> np.ndarray:
        self._reset_finished()
        alive = self._alive().reshape(-1)
        if len(newcomers := (alive & self.ledger.waiting).nonzero()[0]):
            self.ledger.begin(newcomers, self._seen(newcomers))
        return alive.nonzero()[0]

    def step(self, action: list[np.ndarray], lanes: Any) -> None:
        self._play(action, lanes)

    def record(self, action: list[Any], result: None, extras: dict[Key, Tensor], lanes: Any) -> Item:
        ledger, seen = self.ledger, self._seen(lanes)
        missing = np.array([self._reports[seat].obs is None for seat in lanes])
        for leaf, before in zip(seen[: len(ledger.observations.leaves)], ledger.seen):
            leaf[missing] = before[lanes[missing]]
        extras = extras | {"final_obs_missing": torch.from_numpy(missing)}
        return ledger.record(action, seen, *self._outcome(lanes, len(lanes)), extras, lanes)


class JointLanes(_Teams):
    """An env's episode lasts as long as any of its agents."""

    def __init__(self, envs: Sequence[Any], options: Options, state: bool) -> None:
        super().__init__(envs, options, state)
        self.ledger = RowBuilder(len(envs), self.roster.spaces, options, [*self._views, "alive"], (self._size,))
        self.ledger.reserved |= {"final_obs_missing"}

    def _by_env(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [array.reshape(len(array) // self._size, self._size, *array.shape[1:]) for array in arrays]

    def _seen(self, envs: np.ndarray) -> list[np.ndarray]:
        return [*self._by_env(self._of_agents(self._seats(envs))), *self._of_envs(envs), self._alive()[envs]]

    def restart(self, seed: int | None) -> None:
        self._reset(envs := np.arange(len(self.envs)), seed)
        self.ledger.begin(envs, self._seen(envs))

    def ready(self) -> np.ndarray:
        if len(envs := self._reset_finished()):
            self.ledger.begin(envs, self._seen(envs))
        return (~self.ledger.waiting).nonzero()[0]

    def step(self, action: list[np.ndarray], lanes: Any) -> None:
        self._play([leaf.reshape(len(leaf) * self._size, *leaf.shape[2:]) for leaf in action], self._seats(lanes))

    def record(self, action: list[Any], result: None, extras: dict[Key, Tensor], lanes: Lanes) -> Item:
        assert lanes is not None
        seats, seen = self._seats(lanes), self._seen(lanes)
        reward, terminated, truncated, info = self._outcome(seats, len(lanes))
        if reward.ndim > 1:
            raise ValueError("joint=True needs one 'reward' an agent; for several signals each, use a lane per agent")
        observed = np.array([self._reports[seat].obs is not None for seat in seats])
        reward, cut, observed, *info = self._by_env([reward, truncated & ~terminated, observed, *info])
        ledger, alive = self.ledger, seen[-1]
        over, cut = ~self._alive()[lanes].any(1), cut & ledger.seen[-1][lanes]
        missing = cut & ~observed & over[:, None]
        for leaf, before in zip(seen[: len(ledger.observations.leaves)], ledger.seen):
            leaf[missing] = before[lanes][missing]
        seen[-1] = alive | (cut & observed) | missing  # A time limit kills no one, so their values are bootstrapped.
        reward, truncated = reward if self._size > 1 else reward[:, 0], over & cut.any(1)
        extras = extras | {"final_obs_missing": torch.from_numpy(missing.any(1))}
        rows = ledger.record(action, seen, reward, over & ~truncated, truncated, info, extras, lanes)
        ledger.seen[-1][lanes] = alive
        return rows
