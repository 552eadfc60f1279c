"""How a stepper's envs come back from a state: in new episodes, or by replaying the actions that they were given."""

import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...core.layout import as_array, leaves_and_count
from ..backends.single import SingleEnvs
from ..row_builder import Item, Lanes, RowBuilder
from ..spaces import rewards
from ..subprocess.backend import WorkerEnvs
from .env_state import EnvState, state_out_of_reach

_CHUNK_BYTES = 1 << 20
_ELSEWHERE = "a replay of its actions did not lead to the saved observation and rewards"


class ActionLog:
    """Actions, one lane's a row, in arrays of which no row is written twice. So a state only refers to them."""

    def __init__(self, ledger: RowBuilder, start: Any) -> None:
        fields = [(str(i), leaf.space.dtype, leaf.shape) for i, leaf in enumerate(ledger.actions.leaves)]
        self.start, self.reward = start, 0.0  # What the env began from, and all that it has paid since.
        self._full: tuple[np.ndarray, ...] = ()
        self._chunk, self._count = np.empty(16, fields), 0

    def append(self, action: Sequence[np.ndarray]) -> None:
        stop, size = self._count + len(action[0]), len(self._chunk)
        if stop > size:
            self._full += (self._chunk[: self._count],)
            size = min(4 * size, _CHUNK_BYTES // max(1, self._chunk.itemsize))
            self._chunk = np.empty(max(size, len(action[0])), self._chunk.dtype)
            self._count, stop = 0, len(action[0])
        for i, leaf in enumerate(action):
            self._chunk[str(i)][self._count : stop] = leaf
        self._count = stop

    def get_state(self) -> dict[str, Any]:
        return {"start": self.start, "reward": self.reward, "actions": [*self._full, self._chunk[: self._count]]}


def _actions(tape: dict[str, Any]) -> list[np.ndarray]:
    rows = np.concatenate(tape["actions"])
    return [rows[name] for name in rows.dtype.names or ()]


def _paid(reward: Any) -> np.ndarray:
    """Each row's rewards, summed."""
    return as_array("reward", reward).astype(np.float32).sum(tuple(range(1, reward.ndim)), np.float64)


def _same(found: Sequence[Any], saved: Sequence[Any]) -> bool:
    return len(found) == len(saved) and all(np.array_equal(a, b, equal_nan=True) for a, b in zip(found, saved))


class Restart:
    """`resume="restart"`. The envs begin new episodes, with what they carry from one to the next."""

    records = False
    _left_out: Sequence[str] = ()  # What has state in other processes, until a warning has named it.

    def __init__(self, envs: Sequence[Any]) -> None:
        self._carries, self._started = [EnvState(env) for env in envs], False
        if not self.records:  # A replay works that state out again, or warns.
            self._left_out = [kind for env in envs for kind in state_out_of_reach(env)]

    def kinds(self) -> list[str]:
        return sorted({kind for carry in self._carries for kind in carry.kinds()})

    def restarting(self, ledger: RowBuilder, seed: int | None, fresh: Callable[[], int | None]) -> int | None:
        """Called before all envs are reset. It returns the seed to use; `fresh` gives one that was never used."""
        self._started = True
        return seed

    def acted(self, action: Sequence[Any], lanes: Lanes) -> None: ...

    def rewarded(self, rows: Item, lanes: Lanes) -> None: ...

    def get_state(self, ledger: RowBuilder, lost: bool) -> dict[str, Any]:
        if self._left_out and self._started:
            kinds, self._left_out = ", ".join(self._left_out), ()
            warnings.warn(
                f"the state of {kinds} lies in worker processes and is not saved, so it starts anew after a load. "
                "To keep it, give GymStepper a list of envs or a SyncVectorEnv. AsyncStepper keeps that of "
                "gymnasium's own NormalizeObservation and NormalizeReward",
                stacklevel=2,
            )
        return {"carried": [carry.take(self._started) for carry in self._carries]}

    def give(self, state: dict[str, Any]) -> None:
        """Before a restart."""
        for carry, carried in zip(self._carries, state["carried"], strict=True):
            carry.give(carried)

    def replay(self, stepper: Any, state: dict[str, Any]) -> dict[int, str]:
        """Brings the envs and the ledger back. Returns, by lane, why those that must restart did not come back."""
        raise NotImplementedError


class WorkerRestart(Restart):
    """For envs in an AsyncStepper's workers, which share the statistics of their normalisers at every step.

    So a state never waits for a worker, and can be taken when one is stuck or dead.
    """

    def __init__(self, workers: WorkerEnvs) -> None:
        super().__init__(())
        self._workers, self._kinds = workers, [report.kinds for report in workers.normalisers]
        self._left_out = sorted({kind for report in workers.normalisers for kind in report.left_out})

    def get_state(self, ledger: RowBuilder, lost: bool) -> dict[str, Any]:
        state = super().get_state(ledger, lost)
        if any(self._kinds):
            state |= {"normalisers": self._kinds, "statistics": self._workers.statistics.copy()}
        return state

    def give(self, state: dict[str, Any]) -> None:
        saved, statistics = state.get("normalisers", []), self._workers.statistics
        if saved == self._kinds and state["statistics"].shape == statistics.shape:
            statistics[:] = state["statistics"]
        elif saved or any(self._kinds):
            theirs, ours = (sorted({kind for lane in each for kind in lane}) for each in (saved, self._kinds))
            warnings.warn(
                f"the statistics of the envs' normalisers are not restored: the state has those of {theirs}, and the "
                f"envs here need those of {ours}. It was saved with other wrappers, or by an older version",
                stacklevel=2,
            )


class EpisodeReplay(Restart):
    """For single envs: each from the reset that began its episode."""

    records = True

    def __init__(self, envs: SingleEnvs) -> None:
        super().__init__(envs.envs)
        self._ledger, self._tapes = envs.ledger, [ActionLog(envs.ledger, None) for _ in envs.envs]
        self._begun = [False] * len(envs.envs)
        envs.before_reset = self._begin

    def _begin(self, lane: int, seed: int | None) -> None:
        carry = self._carries[lane]
        start = {"seed": seed, "carried": carry.take(self._begun[lane]), "chance": carry.take_chance()}
        self._tapes[lane], self._begun[lane] = ActionLog(self._ledger, start), True

    def acted(self, action: Sequence[Any], lanes: Lanes) -> None:
        for row, lane in enumerate(range(len(self._tapes)) if lanes is None else lanes.tolist()):
            self._tapes[lane].append([leaf[row : row + 1] for leaf in action])

    def rewarded(self, rows: Item, lanes: Lanes) -> None:
        for lane, paid in zip(
            range(len(self._tapes)) if lanes is None else lanes, _paid(leaves_and_count(rows)[0]["reward"]).tolist()
        ):
            self._tapes[lane].reward += paid

    def get_state(self, ledger: RowBuilder, lost: bool) -> dict[str, Any]:
        if lost:
            return super().get_state(ledger, lost) | {"chance": [carry.take_chance() for carry in self._carries]}
        tapes = [tape.get_state() for tape in self._tapes]
        return super().get_state(ledger, lost) | {"episodes": tapes, "position": ledger.position()}

    def give(self, state: dict[str, Any]) -> None:
        super().give(state)
        for carry, chance in zip(self._carries, state.get("chance", ())):
            carry.give_chance(chance)

    def replay(self, stepper: Any, state: dict[str, Any]) -> dict[int, str]:
        position, failed = state["position"], {}
        self._started = True
        for lane, tape in enumerate(state["episodes"]):
            try:
                seen = self._replay(stepper._envs, lane, tape)
                found = [*seen, self._tapes[lane].reward]
                if not _same(found, [*(leaf[lane : lane + 1] for leaf in position["seen"]), tape["reward"]]):
                    failed[lane] = _ELSEWHERE
            except Exception as error:
                failed[lane] = f"a replay of its actions raised {error!r}"
        self._ledger.move_to(position)
        for lane in failed:
            self._carries[lane].give(state["carried"][lane])
            self._ledger.waiting[lane] = True
        return failed

    def _replay(self, envs: SingleEnvs, lane: int, tape: dict[str, Any]) -> list[np.ndarray]:
        """What the env then sees. An episode that ends early is not stepped on."""
        lanes, seed, actions = np.array([lane]), tape["start"]["seed"], _actions(tape)
        self._carries[lane].give(tape["start"]["carried"])
        self._carries[lane].give_chance(tape["start"]["chance"])
        seen = envs.reset(lanes, None if seed is None else seed - lane)
        own = self._tapes[lane]
        own.append(actions)
        for t in range(count := len(actions[0])):
            results = envs.step([leaf[t : t + 1].copy() for leaf in actions], lanes)
            own.reward += _paid(rewards([results[0][1]], 1)).item()
            if t == count - 1:
                seen = envs.read(results, lanes)[0]
            elif results[0][2] or results[0][3]:
                return []
        return self._ledger.store(seen)


class RunReplay(Restart):
    """For envs whose lanes cannot be told apart: all from the last reset of all, which is always seeded."""

    records = True
    _tape: ActionLog

    def restarting(self, ledger: RowBuilder, seed: int | None, fresh: Callable[[], int | None]) -> int:
        seed = next(each for each in (seed, fresh(), secrets.randbits(30)) if each is not None)
        ids = as_array("episode_id", ledger.next_episode_ids())
        self._tape = ActionLog(ledger, {"seed": seed, "episode_id": ids} | super().get_state(ledger, True))
        self._started = True
        return seed

    def acted(self, action: Sequence[Any], lanes: Lanes) -> None:
        self._tape.append([as_array("action", leaf) for leaf in action])

    def rewarded(self, rows: Item, lanes: Lanes) -> None:
        self._tape.reward += _paid(leaves_and_count(rows)[0]["reward"]).sum().item()

    def get_state(self, ledger: RowBuilder, lost: bool) -> dict[str, Any]:
        replay = {} if lost else {"run": self._tape.get_state(), "position": ledger.position()}
        return super().get_state(ledger, lost) | replay

    def replay(self, stepper: Any, state: dict[str, Any]) -> dict[int, str]:
        try:
            cause = None if self._replay(stepper, state["run"], state["position"]) else _ELSEWHERE
        except Exception as error:
            cause = f"a replay of its actions raised {error!r}"
        return {} if cause is None else dict.fromkeys(range(stepper._envs.ledger.count), cause)

    def _replay(self, stepper: Any, tape: dict[str, Any], position: dict[str, Any]) -> bool:
        self.give(tape["start"])
        stepper._restart(tape["start"]["episode_id"], tape["start"]["seed"])
        envs, actions, at = stepper._envs, _actions(tape), 0
        ledger = envs.ledger
        while at < len(actions[0]):
            lanes = envs.ready()
            count = ledger.count if lanes is None else len(lanes)
            action: list[Any] = [leaf[at : at + count].copy() for leaf in actions]
            self.acted(action, lanes)
            if ledger.place is not None:
                action = [torch.from_numpy(leaf).to(ledger.place) for leaf in action]
            stored = ledger.actions.store(action)
            self.rewarded(envs.record(stored, envs.step(action, lanes), {}, lanes), lanes)
            at += count

        def there() -> bool:
            flat = [[each["ids"], each["waiting"], *each["seen"]] for each in (ledger.position(), position)]
            return _same([*flat[0], self._tape.reward], [*flat[1], tape["reward"]])

        if there():
            return True
        envs.ready()  # The policy may have been interrupted after it.
        return there()
