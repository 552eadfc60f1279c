"""The backend for envs of PettingZoo's AEC API, in which agents take turns.

A row runs from an agent's turn to its next turn or its end, and has all that the agent earned between:

    move       X: 0      O: 3      X: 1      O: 4      X: 2, which wins
    finishes             X's 0     O's 3     X's 1     X's 2, reward 1, and O's 4, reward -1
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.base import PendingActions
from ..lanes import Lanes
from ..options import Options
from ..row_schema import Extras
from ..writer import StepColumns
from .backend import AgentLanes, AgentResult

_VANISHED = AgentResult(obs=None, reward=None, terminated=False, truncated=True, info=None, alive=False)


class TurnLanes(AgentLanes):
    """Gives each agent a lane. Only the agent whose turn it is counts as alive."""

    def __init__(self, envs: Sequence[Any], options: Options, records_state: bool) -> None:
        super().__init__(envs, options, records_state)
        self.pending = self._pending = PendingActions(self.schema)
        self._is_open = np.zeros(len(self._results), np.bool_)  # By slot, whether an action waits for its result.
        self._finished: list[int] = []  # The slots whose rows this step has finished.

    def _reset_env(self, i: int, arguments: dict[str, Any]) -> None:
        self.envs[i].reset(**arguments)
        for slot in self._slots(np.array([i])):
            self._results[slot], self._is_open[slot] = _VANISHED, False
        self._go_to_next_turn(i)

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        assert lanes is not None
        self._finished = []
        for row, slot in enumerate(lanes.tolist()):
            i, agent = divmod(slot, self._num_agents)
            self.envs[i].step(self.padding.unpad_action(agent, [leaf[row] for leaf in action]))
            self._results[slot], self._is_open[slot] = _VANISHED, True
            self._go_to_next_turn(i)

    def _go_to_next_turn(self, i: int) -> None:
        """Steps the agents that have ended out of the game, as the API asks, until one is to act or none is left."""
        env, names = self.envs[i], self.padding.names
        while env.agents:
            if env.agent_selection not in names:
                raise ValueError(f"env has the agent {env.agent_selection!r}, which is not in possible_agents; list it")
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self._finish(i, env.agent_selection, AgentResult(obs, reward, False, False, info, alive=True))
                break
            obs, info = copy.deepcopy((obs, info))  # The env steps on before they are recorded.
            self._finish(i, env.agent_selection, AgentResult(obs, reward, terminated, truncated, info, alive=False))
            env.step(None)
        for slot, name in enumerate(names, i * self._num_agents):
            if self._is_open[slot] and name not in env.agents:
                self._finish(i, name, _VANISHED)

    def _finish(self, i: int, name: Any, result: AgentResult) -> None:
        slot = i * self._num_agents + self.padding.names.index(name)
        self._results[slot] = result
        if self._is_open[slot]:
            self._is_open[slot] = False
            self._finished.append(slot)

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        assert lanes is not None
        self._pending.put(lanes, action, extras)
        if not self._finished:
            return None
        finished = np.sort(self._finished)
        action, extras = self._pending.take(finished)
        return super().read(None, action, extras, finished)


def as_turn_based(env: Any) -> Any:
    """Takes an AEC env out of `turn_based_aec_to_parallel`, which would put every move into every agent's lane."""
    layer = env
    while layer is not None and type(layer).__name__ != "turn_based_aec_to_parallel_wrapper":
        layer = getattr(layer, "__dict__", {}).get("env")
    if layer is None:
        return env
    if layer is not env:
        raise TypeError("env is a turn-based game inside turn_based_aec_to_parallel; pass the AEC env itself")
    return env.aec_env
