"""The loop that all steppers share: ask the policy, step the envs, record the rows.

A stepper has three parts. Its `PolicyRunner` chooses actions, its `Backend` steps one kind of env, and the backend's
`RowBuilder` makes the rows. All that a checkpoint needs to restore the envs is in `resume/`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from ..core import timers
from ..core.checks import check_callable, check_float, check_int
from ..core.layout import Rows
from ..core.pipe import Pipe, State, derived
from ..core.rows import ONE_STEP, Outbox, Want
from ..core.seeding import Stream, seeded_generator
from ..core.settings import KeptSetting, Setting, or_none
from ..core.spec import Spec
from ..system import processes
from ..system.processes import LoaderWorker
from .action_limits import ActionLimits, check_limits
from .backends.protocol import Backend
from .episode_counter import Lanes
from .metronome import Metronome
from .options import option_setting
from .policy_runner import Policy, PolicyOptions, PolicyRunner
from .resume.env_names import joined
from .resume.env_saver import EnvSaver

ResetOptions = Callable[[int, int], Any]
_LOWEST_RATE = 1e-3
_STEPS_IN_TIME_ORDER = Spec("steps", "time")


class Phase(Enum):
    """What must happen to a stepper's envs before their next step.

    from           on                                    to
    NEEDS_RESET    the next item, which resets the envs  CALLING_ENVS
    READY          a step or a reset of some envs        CALLING_ENVS
    CALLING_ENVS   the envs' answer being recorded       READY
    CALLING_ENVS   an exception or Ctrl-C                stays, and counts as NEEDS_RESET
    NEEDS_RESTORE  the next item, or the end of a load   READY after an exact replay, or else NEEDS_RESET
    any            reset()                               NEEDS_RESET
    any            reset(state)                          NEEDS_RESTORE
    """

    NEEDS_RESET = auto()  # All envs must begin new episodes. A new stepper starts here.
    READY = auto()  # The envs are at the row builder's last observations.
    CALLING_ENVS = auto()  # The envs may be ahead of the row builder.
    NEEDS_RESTORE = auto()  # The envs have yet to be taken to `_fb_pending_state`.


# Every step reads these, and a global is quicker to read than an enum's member.
_READY = Phase.READY
_CALLING_ENVS = Phase.CALLING_ENVS
_NEEDS_RESTORE = Phase.NEEDS_RESTORE


@dataclass(slots=True)
class _Status:
    """A stepper's `Phase`. It changes several times a step, and a stage's own attributes are slow to assign."""

    phase: Phase


class Stepper(Pipe):
    """The base of the steppers. A subclass calls this constructor, and then gives its envs to `_fb_use_backend`."""

    _fb_shown: ClassVar[tuple[str, ...]] = ("steps",)
    _fb_steps_envs = True
    _fb_policy_version: int | None = None  # In a Ray actor, the version of the policy's weights.
    _fb_reset_options: ResetOptions | None = None
    _fb_metronome: Metronome | None = None
    late_steps = 0
    _step_scope = "env.step"  # The timers' name for the time that a backend's `step` takes.

    def __init__(
        self,
        policy: Policy | None,
        seed: int | None,
        max_steps: int | None,
        first_env_id: int,
        hidden: Any,
        limits: ActionLimits | None,
        policy_options: PolicyOptions,
        reset_options: ResetOptions | None,
        rate: float | None,
    ) -> None:
        super().__init__()
        if reset_options is not None:
            self._fb_reset_options = check_callable("reset_options", reset_options)
        self._fb_set_rate(rate)
        self.max_steps = max_steps
        self._fb_outbox = Outbox()  # The rows of the pull that is under way, or that an exception has stopped.
        self._steps_at_reset = 0  # `max_steps` counts from here.
        self._first_env_id = first_env_id
        self._seed = None if seed is None else check_int("seed", seed, 0)
        self._limits = check_limits(limits)
        self._hidden = hidden
        self._rng = seeded_generator(seed, Stream.RANDOM_ACTIONS, first_env_id)
        self._fb_runner = PolicyRunner(policy, hidden, self._rng, policy_options.checked())

        self._fb_status = _Status(Phase.NEEDS_RESET)
        self._failures = 0  # See `_fb_reseed`.
        self._next_seed = self._fb_fresh_seed()  # For the next reset of all envs.
        self._resume = EnvSaver(())  # How the envs are saved and restored. A subclass replaces it.
        self._fb_pending_state: State | None = None

    def _fb_use_backend(self, envs: Backend) -> None:
        schema = envs.builder.schema
        self._clip = self._limits._fb_clipper(schema.actions, schema.env_device) if self._limits else None
        envs.builder.reset_options = self._fb_reset_options
        self._fb_runner.bind(envs.builder)
        self._envs = envs

    # Stepping

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """Takes as many steps as the caller wants, and at least one that has rows. If one raises, the rows wait."""
        while True:
            outbox = self._fb_outbox
            if not outbox.queued and outbox.stop == outbox.start:
                if self._fb_has_ended():
                    self._envs.builder.info_watch.finish()
                    raise StopIteration
                try:
                    self._fb_take_steps(want)
                except StopIteration as error:  # It would pass for the end of the stream.
                    raise RuntimeError("an env raised StopIteration") from error
            elif (rows := outbox.take()).count:
                return rows

    def _fb_take_steps(self, want: Want) -> None:
        status, outbox = self._fb_status, self._fb_outbox
        if status.phase is _NEEDS_RESTORE:
            self._fb_restore_envs()
        most_rows, until_episode_end = want
        if self._fb_metronome is not None:  # In real time, the later stages must see each step as it is taken.
            most_rows = 1
        while True:
            needs_reset, status.phase = status.phase is not _READY, _CALLING_ENVS
            if needs_reset:
                self._fb_reset_envs(self._envs.builder.counter.next_episode_ids(), self._next_seed)
            builder = self._envs.builder
            builder.outbox = outbox
            count = self._step(self._envs.prepare_step())
            status.phase = _READY

            num_lanes = builder.schema.num_lanes
            after_next = outbox.stop + num_lanes
            if after_next - outbox.start > most_rows or after_next > outbox.capacity or outbox.queued:
                return
            if self._fb_has_ended() or not self._fb_ready or status is not self._fb_status:
                return
            if until_episode_end and builder.has_seen_episode_end():
                return
            # Where `env_id` does not rise, another step begins. That holds only after a step that has the last lane.
            if 0 < count < num_lanes and outbox.newest(1).numpy("env_id")[0] != builder.counter.ids[0, -1]:
                return

    def _fb_has_ended(self) -> bool:
        return self.max_steps is not None and self._fb_outbox.total - self._steps_at_reset >= self.max_steps

    def _step(self, lanes: Lanes) -> int:
        """Takes one step in these lanes, and returns the count of its rows."""
        envs = self._envs
        schema = envs.builder.schema

        self._fb_status.phase = _READY  # An error in the policy must not force a reset.
        runner = self._fb_runner
        action, extras = runner.act(lanes, self._fb_policy_version)
        row_action = schema.actions.copy_for_rows(action)
        env_action = schema.actions.copy_for_env(action if self._clip is None else self._clip(action))
        if self._fb_metronome is not None:
            self.late_steps += self._fb_metronome.wait()

        self._fb_status.phase = _CALLING_ENVS
        replays = self._resume.replays
        if replays:
            self._resume.log_action(env_action, lanes)
        if timers.running is None:
            result = envs.step(env_action, lanes)
        else:
            result = timers.within(self._step_scope, envs.step, env_action, lanes)
        if runner.initial_hidden or runner.remembers:
            runner.advance(extras, lanes)
        count = envs.record(row_action, result, extras, lanes)
        if replays and count:
            self._resume.log_reward(envs.builder.outbox.newest(count), lanes)
        return count

    # Resetting

    @property
    def _fb_needs_reset(self) -> bool:
        """Whether the next item begins new episodes in all lanes."""
        return self._fb_status.phase in (Phase.NEEDS_RESET, Phase.CALLING_ENVS)

    def _fb_reset_envs(self, episode_ids: np.ndarray | Tensor, seed: int | None) -> Backend:
        """Breaks off all episodes, and begins new ones with these ids. Returns the backend, which may be a new one."""
        builder = self._envs.builder
        builder.counter.break_off_all(episode_ids)
        seed = self._resume.before_reset(builder, seed, self._fb_fresh_seed)
        replacement = self._envs.reset_all(seed)
        if replacement is not None:
            self._fb_use_backend(replacement)
        self._next_seed = None
        if self._fb_metronome is not None:
            self._fb_set_rate(self._fb_metronome.rate)
        return self._envs

    def _fb_fresh_seed(self) -> int | None:
        """Returns a seed for the first lane. It depends on `steps`, or a resume would repeat its first episodes."""
        if self._seed is None:
            return None
        if not self.steps and not self._failures:
            return self._seed + self._first_env_id
        position = [self._first_env_id, self.steps]
        if self._failures:
            position.append(self._failures)
        return int(seeded_generator(self._seed, Stream.ENV_RESTARTS, *position).integers(2**30))

    def _fb_reset_with_fresh_seed(self) -> None:
        """Makes the next item begin new episodes from a fresh seed."""
        self._next_seed = self._fb_fresh_seed()
        self._fb_status.phase = Phase.NEEDS_RESET

    def _fb_reseed(self, failures: int) -> None:
        """Reseeds the envs after `failures` failures from this state. After the first, restored episodes go on."""
        self._failures = failures
        self._fb_restore_envs()
        if self._fb_needs_reset or failures > 1:
            self._fb_reset_with_fresh_seed()

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Gives this copy of the stepper seeds and lanes that no other worker of the DataLoader has.

        A `sharding_filter` takes items from the workers in turn, so under one all workers make the same stream.
        """
        vector_env = getattr(self._envs, "env", None)
        if isinstance(getattr(vector_env, "unwrapped", None), AsyncVectorEnv):
            worker.refuse("an AsyncVectorEnv's processes")
        self._fb_restore_envs()
        processes.branch(self._rng, worker.epoch_seed if worker.filtered else worker.seed)
        self._seed = int(self._rng.integers(2**30))
        self._fb_reset_with_fresh_seed()
        if not worker.filtered:
            self._envs.builder.counter.interleave_lanes(worker.number, worker.workers)

    def reset(self, initial_state: State | None = None) -> None:
        """Begins new episodes after a break, and allows `max_steps` more rows. Given a state, it goes back to that."""
        num_lanes = self._envs.builder.schema.num_lanes
        if initial_state is not None and len(initial_state["episode_id"]) != num_lanes:
            raise ValueError(
                f"the state is of {len(initial_state['episode_id'])} lanes, but num_envs is {self.num_envs}, "
                f"with {num_lanes}"
            )
        super().reset(initial_state)
        if initial_state is None:
            self._fb_restore_envs()
            self._fb_status, self._fb_outbox = _Status(Phase.NEEDS_RESET), Outbox(total=self.steps)
            self._steps_at_reset = self.steps
        else:  # No env is touched yet, so a load that fails elsewhere in the graph can be undone.
            steps, self._steps_at_reset = initial_state["steps"]
            unsent = initial_state.get("unsent", [])
            waiting = map(Rows.of, [unsent] if isinstance(unsent, dict) else unsent)  # Version 2 has one item at most.
            self._fb_outbox = Outbox(tuple(waiting), steps)
            self._fb_pending_state = {key: part for key, part in initial_state.items() if key != "unsent"}
            self._fb_status = _Status(Phase.NEEDS_RESTORE)
            self._rng.bit_generator.state = initial_state["rng"]

    def close(self) -> None:
        """Closes the envs, also those that were passed in."""
        if not self._fb_closed:
            super().close()
            self._envs.close()

    # Checkpoints

    def get_state(self) -> State:
        state: State = {"steps": (self.steps, self._steps_at_reset), "rng": self._rng.bit_generator.state}
        if waiting := self._fb_outbox.waiting():
            state["unsent"] = [rows.copy().leaves() for rows in waiting]
        if self._fb_status.phase is Phase.NEEDS_RESTORE:
            assert self._fb_pending_state is not None
            return self._fb_pending_state | state
        return state | self._resume.save(self._envs.builder, self._fb_runner, self._fb_needs_reset, self._next_seed)

    def _fb_restore_envs(self) -> None:
        """Takes the envs to the state that `reset` was given, if that is still to be done."""
        if self._fb_status.phase is not Phase.NEEDS_RESTORE:
            return
        assert self._fb_pending_state is not None
        restored = self._resume.restore(
            self._fb_pending_state, self._envs, self._fb_runner, self._fb_reset_envs, self._fb_fresh_seed
        )
        if restored.needs_reset:
            self._envs.builder.counter.break_off_all(self._fb_pending_state["episode_id"])
        self._next_seed = restored.next_seed
        self._fb_status.phase = Phase.NEEDS_RESET if restored.needs_reset else Phase.READY
        self._fb_pending_state = None
        if restored.restore_note is not None:
            warnings.warn(restored.restore_note, stacklevel=3)

    def _fb_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"env": joined(self._resume.env_names), "num_envs": self.num_envs}
        settings |= self._envs.builder.schema.settings()
        if settings["lanes"] == self.num_envs:
            del settings["lanes"]
        return settings | self._fb_runner.settings() | {"stateful wrappers": self._resume.stateful_classes()}

    def _fb_lane_ids(self) -> list[int]:
        return list(self._envs.builder.counter.ids[0].tolist())

    def _fb_is_endless(self) -> bool:
        return self.max_steps is None

    def _fb_replays_whole_run(self) -> bool:
        """Whether a state holds every action since the start, and so grows without bound."""
        return self._resume.replays_whole_run

    # Settings

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space of one env or agent."""
        return self._envs.builder.schema.observations.space

    @property
    def action_space(self) -> Space[Any]:
        """The action space of one env or agent."""
        return self._envs.builder.schema.actions.space

    @derived
    def spec(self) -> Spec:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return _STEPS_IN_TIME_ORDER.replace(fps=self.rate, **spaces)

    @property
    def steps(self) -> int:
        """The rows that it has made."""
        return self._fb_outbox.total

    @steps.setter
    def steps(self, steps: int) -> None:
        self._fb_outbox.total = check_int("steps", steps, 0)

    def _set_policy(self, policy: Policy | None) -> None:
        self._fb_runner.set_policy(policy)

    def _set_limits(self, limits: ActionLimits | None) -> None:
        schema = self._envs.builder.schema
        limits = check_limits(limits)
        self._clip = limits._fb_clipper(schema.actions, schema.env_device) if limits else None
        self._limits = limits

    def _fb_set_rate(self, rate: float | None) -> None:
        """The next step is the first beat."""
        self._fb_metronome = None if rate is None else Metronome(check_float("rate", rate, _LOWEST_RATE))

    max_steps = Setting(or_none(check_int))
    policy = KeptSetting("_fb_runner.policy", lambda self, policy: self._set_policy(policy))
    previous = KeptSetting("_fb_runner.options.previous")
    obs_history = KeptSetting("_fb_runner.options.obs_history")
    action_chunk = KeptSetting("_fb_runner.options.action_chunk")
    reset_options = KeptSetting("_fb_reset_options")
    rate = KeptSetting(
        lambda self: self._fb_metronome and self._fb_metronome.rate, assign=lambda self, rate: self._fb_set_rate(rate)
    )
    num_envs = KeptSetting("_envs.builder.schema.num_lanes", shown=True)
    seed = KeptSetting("_seed")
    hidden = KeptSetting("_hidden")
    limits = KeptSetting("_limits", assign=_set_limits)
    first_env_id = option_setting("first_env_id")
    info = option_setting("info")
    float_dtype = option_setting("float_dtype")
    device = option_setting("device")
    action_from_info = option_setting("action_from_info")
    action_mask = option_setting("action_mask")
    render = option_setting("render")
    sync_reset = option_setting("sync_reset")
    resume = KeptSetting("_resume.name")
