"""The loop that all steppers share: ask the policy, step the envs, record the rows."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from ..core import timers
from ..core.checks import check_int
from ..core.layout import Arrays, Key
from ..core.pipe import ArrayPipe, State
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from ..core.steps import VERSION
from ..system import processes
from ..system.processes import LoaderWorker
from .action_limits import ActionLimits
from .policy_runner import PolicyRunner
from .resume.action_replay import Restart, RunReplay
from .row_builder import Item, Lanes, RowBuilder


class Envs(Protocol):
    """Some kind of envs, as the lanes of a ledger."""

    @property
    def ledger(self) -> RowBuilder: ...

    def restart(self, seed: int | None) -> "Envs | None":
        """Resets all envs. If that shows them to be of another kind, it returns what takes its place."""

    def ready(self) -> Lanes:
        """Resets what is due, and returns the lanes that need an action."""

    def step(self, action: list[Any], lanes: Lanes) -> Any: ...

    def record(self, action: list[Any], result: Any, extras: dict[Key, Tensor], lanes: Lanes) -> Item: ...

    def close(self) -> None: ...


def replays(resume: Any) -> bool:
    if resume not in ("restart", "replay"):
        raise ValueError(f"resume must be 'restart' or 'replay', not {resume!r}")
    return bool(resume == "replay")


def _check_limits(limits: ActionLimits | None) -> ActionLimits | None:
    if not isinstance(limits, ActionLimits | None):
        raise TypeError(f"limits must be an ActionLimits, such as fb.ActionLimits(), not {limits!r}")
    return limits


def option(name: str) -> Setting:
    """One of the `Options`, as a setting of what has a ledger in its `_envs`."""
    return Setting(f"_envs.ledger.options.{name}")


class Stepper(ArrayPipe):
    """A subclass opens its envs once the arguments here have passed, and hands them to `_use`."""

    _fb_shown: ClassVar[tuple[str, ...]] = ("num_envs", "steps")
    _step_scope, _fb_steps_envs = "env.step", True
    _failures = 0
    _fb_policy_version: int | None = None  # In a Ray actor, that of the policy's weights.

    def __init__(
        self,
        policy: Callable[[Any], Any] | None,
        seed: int | None,
        max_steps: int | None,
        first_env_id: int,
        hidden: Any,
        limits: ActionLimits | None,
    ) -> None:
        super().__init__()
        self.max_steps = None if max_steps is None else check_int("max_steps", max_steps)
        self._first_env_id, self._seed = first_env_id, None if seed is None else check_int("seed", seed, 0)
        self._rng, self._limits, self._hidden = (
            seeded_generator(seed, Stream.RANDOM_ACTIONS, first_env_id),
            _check_limits(limits),
            hidden,
        )
        self._actor = PolicyRunner(policy, hidden, self._rng)
        self.steps = self._steps_at_reset = 0
        self._next_seed = self._reset_seed()
        self._lost = True  # The envs' state is not the ledger's, so they must start anew.
        self._resume = Restart(())
        self._due: State | None = None  # A state that the envs have yet to come back to.

    def _use(self, envs: Envs) -> None:
        ledger = envs.ledger
        self._clip = self._limits._clipper(ledger.actions, ledger.place) if self._limits else None
        self._actor.bind(ledger)
        self._envs = envs

    def _set_policy(self, policy: Callable[[Any], Any] | None) -> None:
        self._actor.use(policy)

    def _set_limits(self, limits: ActionLimits | None) -> None:
        ledger = self._envs.ledger
        limits = _check_limits(limits)
        self._clip = limits._clipper(ledger.actions, ledger.place) if limits else None
        self._limits = limits

    num_envs = Setting("_envs.ledger.count", shared=True)
    seed = Setting("_seed")
    hidden = Setting("_hidden")
    limits = Setting("_limits", assign=_set_limits)
    first_env_id, info, float_dtype, device = map(option, ("first_env_id", "info", "float_dtype", "device"))
    action_from_info, action_mask = option("action_from_info"), option("action_mask")
    render, sync_reset = option("render"), option("sync_reset")
    resume = Setting(lambda self: "replay" if self._resume.records else "restart")
    observation_space = property(lambda self: self._envs.ledger.observations.space, doc="That of one env or agent.")
    action_space = property(lambda self: self._envs.ledger.actions.space, doc="That of one env or agent.")
    policy = property(lambda self: self._actor.policy, lambda self, policy: self._set_policy(policy))

    def _reset_seed(self) -> int | None:
        """The first lane's seed. A resumed run gets another, or it would repeat its first episodes."""
        if self._seed is None:
            return None
        if self.steps or self._failures:
            stream = (self._first_env_id, self.steps, *[self._failures] * (self._failures > 0))
            return int(seeded_generator(self._seed, Stream.ENV_RESTARTS, *stream).integers(2**30))
        return self._seed + self._first_env_id

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Its envs begin new episodes from seeds of this worker's, on lanes that no other worker has.

        A `sharding_filter` takes items from the workers in turn, so there they all make the same stream.
        """
        if isinstance(getattr(getattr(self._envs, "env", None), "unwrapped", None), AsyncVectorEnv):
            worker.refuse("an AsyncVectorEnv's processes")
        self._fb_restore_envs()
        processes.branch(self._rng, worker.epoch_seed if worker.filtered else worker.seed)
        self._seed = int(self._rng.integers(2**30))
        self._lost, self._next_seed = True, self._reset_seed()
        if not worker.filtered:
            self._envs.ledger.interleave_lanes(worker.number, worker.workers)

    def _fb_is_endless(self) -> bool:
        return self.max_steps is None

    def _fb_replays_whole_run(self) -> bool:
        """Whether a state holds every action since the start, and so grows without bound."""
        return isinstance(self._resume, RunReplay)

    def _fb_reseed(self, failures: int) -> None:
        """It has failed that often from where it is. So its envs get other seeds, and a replay is only tried once."""
        self._failures = failures
        self._fb_restore_envs()
        if self._lost or failures > 1:
            self._lost, self._next_seed = True, self._reset_seed()

    def _fb_next_arrays(self) -> Item:
        if self.max_steps is not None and self.steps - self._steps_at_reset >= self.max_steps:
            self._envs.ledger.info_watch.finish()
            raise StopIteration
        if self._due is not None:
            self._fb_restore_envs()
        count = 0
        try:
            while not count:
                lost, self._lost = self._lost, True
                if lost:
                    self._restart(self._envs.ledger.next_episode_ids(), self._next_seed)
                rows = self._step(self._envs.ready())
                self._lost, count = False, rows.size if type(rows) is Arrays else len(rows)
        except StopIteration as error:
            raise RuntimeError("an env raised StopIteration") from error
        self.steps += count
        return rows

    def _restart(self, episode_ids: Any, seed: int | None) -> None:
        ledger = self._envs.ledger
        ledger.abandon(episode_ids)
        if (envs := self._envs.restart(self._resume.restarting(ledger, seed, self._reset_seed))) is not None:
            self._use(envs)
        self._next_seed = None

    def _fb_restore_envs(self) -> None:
        """Takes the envs to the state that `reset` was given: exactly, if they can be, or else behind a break."""
        if (state := self._due) is None:
            return
        resume, envs, failed = self._resume, state["envs"], {}
        replays = resume.records and "position" in envs
        lanes = range(self._envs.ledger.count)
        try:
            if replays:
                failed = resume.replay(self, envs)
                self._actor.reset(state["hidden"])
            elif resume.records and self.steps and not state["replay"]:
                failed = dict.fromkeys(lanes, "it was saved without resume='replay'")
            if not replays or len(failed) == len(lanes):
                resume.give(envs)
        except Exception as error:
            failed = dict.fromkeys(lanes, f"taking its state raised {error!r}")
        if restarts := not replays or len(failed) == len(lanes):
            self._envs.ledger.abandon(state["episode_id"])
        goes_on = resume.records and state["replay"] and not replays  # It was saved just before a restart.
        self._next_seed = state["next_seed"] if goes_on else self._reset_seed() if restarts else None
        self._lost, self._due = restarts, None
        if failed:
            named = ", ".join(
                [*(str(self._first_env_id + lane) for lane in list(failed)[:8]), *["..."] * (len(failed) > 8)]
            )
            warnings.warn(
                f"env_id {named} did not come back, and restarts behind a break: {next(iter(failed.values()))}. An env "
                "whose state is more than its np_random needs state_dict() and load_state_dict(state)",
                stacklevel=3,
            )

    def _step(self, lanes: Lanes) -> Item:
        envs, actions = self._envs, self._envs.ledger.actions
        self._lost = False  # A policy that fails loses nothing.
        given, extras = self._actor.act(lanes)
        if self._fb_policy_version is not None:
            extras = extras | envs.ledger.copy_extras(
                {VERSION: np.full(len(given[0]), self._fb_policy_version)}, len(given[0])
            )
        action, for_env = actions.store(given), actions.for_env(given if self._clip is None else self._clip(given))
        self._lost = True
        if records := self._resume.records:
            self._resume.acted(for_env, lanes)
        if timers.running is None:
            result = envs.step(for_env, lanes)
        else:
            result = timers.within(self._step_scope, envs.step, for_env, lanes)
        self._actor.advance(extras, lanes)
        rows = envs.record(action, result, extras, lanes)
        if records:
            self._resume.rewarded(rows, lanes)
        return rows

    def _fb_settings(self) -> dict[str, Any]:
        settings = {"num_envs": self.num_envs} | self._envs.ledger.settings()
        if settings["lanes"] == self.num_envs:
            del settings["lanes"]
        return settings | {"hidden": self._actor.settings(), "stateful wrappers": self._resume.kinds()}

    def get_state(self) -> State:
        state = {"steps": (self.steps, self._steps_at_reset), "rng": self._rng.bit_generator.state}
        if self._due is not None:
            return self._due | state
        ledger, replay = self._envs.ledger, self._resume.records
        return state | {
            "episode_id": ledger.next_episode_ids(),
            "replay": replay,
            "next_seed": self._next_seed,
            "hidden": self._actor.get_state() if replay else {},
            "envs": self._resume.get_state(ledger, self._lost),
        }

    def reset(self, initial_state: State | None = None) -> None:
        """Starts new episodes behind a break, with a new allowance of `max_steps`. Or it goes back to a state."""
        ledger = self._envs.ledger
        if initial_state is not None and (count := len(initial_state["episode_id"])) != ledger.count:
            raise ValueError(f"the state is of {count} lanes, but num_envs is {self.num_envs}, with {ledger.count}")
        super().reset(initial_state)
        if initial_state is None:
            self._fb_restore_envs()
            self._lost, self._steps_at_reset = True, self.steps
        else:
            self._due, (self.steps, self._steps_at_reset) = initial_state, initial_state["steps"]
            self._rng.bit_generator.state = initial_state["rng"]

    def close(self) -> None:
        """Closes the envs, also those that were passed in."""
        if not self._fb_closed:
            super().close()
            self._envs.close()
