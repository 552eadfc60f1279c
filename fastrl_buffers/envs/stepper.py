"""Stepper: the loop that all steppers share. Each step goes through three parts:

    PolicyRunner.act          chooses the actions, from each lane's last observation and the runner's memories
    Backend.step and .read    step one kind of env, and return what it gave as `StepColumns`
    RowWriter.write           makes rows of those in the stepper's outbox, from which `pull` hands them over

All three know where each lane stands from the backend's `LaneTracker`. An `EnvSaver` restores the envs after a load.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from ..core import timers
from ..core.checks import check_bool, check_callable, check_float, check_int
from ..core.outbox import Outbox
from ..core.pipe import Pipe, State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.seeding import Stream, seeded_generator
from ..core.settings import KeptSetting, Setting, WrongType, or_none
from ..core.spec import Spec
from ..system import processes
from ..system.processes import LoaderWorker
from .action_limits import ActionLimits, check_limits, clipper_for
from .backends.base import Backend, ResetOptions
from .lanes import Lanes
from .memories import memories_for
from .options import option_setting
from .policy_runner import Policy, PolicyRunner
from .resume.env_names import joined
from .resume.env_saver import EnvSaver
from .scoring import give_up_games
from .writer import StepColumns, writer_for

_LOWEST_RATE = 1e-3
_MOST_STEPS = 10_000  # Of a history or a chunk.
_STEPS_IN_TIME_ORDER = Spec("steps", "time")
# By the `id` of an env, the stepper that has last reset it. If another resets it, the first one's episodes break off.
_USERS: WeakValueDictionary[int, "Stepper"] = WeakValueDictionary()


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
    READY = auto()  # The envs are at the tracker's last observations.
    CALLING_ENVS = auto()  # The envs may be ahead of the tracker.
    NEEDS_RESTORE = auto()  # The envs have yet to be taken to a loaded state.


# Every step reads these, and a global is quicker to read than an enum's member.
_READY = Phase.READY
_CALLING_ENVS = Phase.CALLING_ENVS
_NEEDS_RESTORE = Phase.NEEDS_RESTORE


@dataclass(slots=True)
class Run:
    """A stepper's state since its last `reset`, which replaces this object. So a load that fails can be undone."""

    phase: Phase
    outbox: Outbox  # The rows of the pull that is under way, or that an exception has stopped.
    steps_before: int  # `max_steps` counts from here.
    loaded: State | None = None  # In the phase NEEDS_RESTORE, the state that `reset` was given.

    @property
    def needs_reset(self) -> bool:
        """Whether the next item begins new episodes in all lanes."""
        return self.phase in (Phase.NEEDS_RESET, Phase.CALLING_ENVS)


class Stepper(Pipe):
    """The base of the steppers. A subclass calls this constructor, and then gives its envs to `_fb_use`."""

    _fb_shown: ClassVar[tuple[str, ...]] = ("steps",)
    _fb_steps_envs = True
    _fb_policy_version: int | None = None  # In a Ray actor, the version of the policy's weights.
    _fb_step_scope = "env.step"  # The timers' name for the time that a backend's `step` takes.
    late_steps: int

    def __init__(
        self,
        policy: Policy | None,
        *,
        seed: int | None,
        max_steps: int | None,
        hidden: Any,
        limits: ActionLimits | bool | None,
        previous: bool,
        obs_history: int | None,
        action_chunk: int | None,
        reset_options: ResetOptions | None,
        rate: float | None,
    ) -> None:
        super().__init__()
        self.seed, self.max_steps, self.limits, self.reset_options = seed, max_steps, limits, reset_options
        self.hidden, self.previous, self.obs_history, self.action_chunk = hidden, previous, obs_history, action_chunk
        self.rate, self.late_steps = rate, 0
        self.__start_metronome(self.rate)

        self.__run = Run(Phase.NEEDS_RESET, Outbox(), 0)
        self.__rng = seeded_generator(seed, Stream.RANDOM_ACTIONS)
        self._fb_runner = PolicyRunner(policy, self.__rng)
        self.__seed = self.seed  # A DataLoader's worker replaces it.
        self.__failures = 0  # See `_fb_reseed`.

    def _fb_use(self, backend: Backend, saver: EnvSaver) -> None:
        """Makes it step this backend's envs, and save them in that way."""
        self._fb_saver = saver
        self.__bind(backend)
        random_actions = seeded_generator(self.seed, Stream.RANDOM_ACTIONS, self.first_env_id)
        self.__rng.bit_generator.state = random_actions.bit_generator.state
        self.__next_seed = self.__fresh_seed()  # For the next reset of all envs.

    def __bind(self, backend: Backend) -> None:
        self._fb_backend = backend
        backend.reset_options = self.reset_options
        memories = memories_for(backend.tracker, self.hidden, self.previous, self.obs_history, self.action_chunk)
        self._fb_runner.bind(backend.tracker, memories)
        self.__writer = writer_for(backend.tracker)
        self.__apply_limits(self.limits)

    # Stepping

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """Takes as many steps as the caller wants, and at least one that has rows. If one raises, the rows wait."""
        while True:
            run = self.__run
            outbox = run.outbox
            if outbox.stop == outbox.start and not outbox.queued:
                if self.max_steps is not None and self.__has_ended():
                    self._fb_backend.info_watch.finish()
                    raise StopIteration
                if run.phase is _NEEDS_RESTORE:
                    self._fb_restore_envs()
                try:
                    self.__take_steps(run, want)
                except StopIteration as error:  # It would pass for the end of the stream.
                    raise RuntimeError("an env raised StopIteration") from error
                if run is not self.__run:  # The policy has reset this stepper.
                    continue
            if (outbox.stop > outbox.start or outbox.queued) and (rows := outbox.take()).count:
                return rows

    def __take_steps(self, run: Run, want: Want) -> None:
        """Takes steps for as long as their rows can go out together."""
        most_rows, until_episode_end = want
        if self.__metronome is not None:  # In real time, the later stages must see each step as it is taken.
            most_rows = 1
        outbox = run.outbox
        while True:
            needs_reset, run.phase = run.phase is not _READY, _CALLING_ENVS
            if needs_reset:
                self.__reset_envs(self._fb_backend.tracker.next_episode_ids(), self.__next_seed)
            backend = self._fb_backend
            lanes = backend.prepare_step()
            step = self._fb_step(run, lanes)
            count = 0
            if step is not None:
                for memory in self._fb_runner.memories:
                    memory.observe(step)
                count = self.__writer.write(step, outbox)
                if count and self._fb_saver.replays:
                    self._fb_saver.log_reward(outbox.newest(count), lanes)
            run.phase = _READY

            if most_rows == 1:
                return
            num_lanes = backend.schema.num_lanes
            after_next = outbox.stop + num_lanes
            if after_next - outbox.start > most_rows or after_next > outbox.capacity or outbox.queued:
                return
            if run is not self.__run or not self._fb_ready or (self.max_steps is not None and self.__has_ended()):
                return
            if until_episode_end and count and step is not None and step.has_flag():
                return
            # Later stages tell the steps of one pull apart by where `env_id` stops rising. After a step that lacks the
            # last lane, the next one might begin with a higher `env_id`, and so it must wait for the next pull.
            if 0 < count < num_lanes and outbox.newest(1).numpy("env_id")[0] != backend.tracker.env_ids[-1]:
                return

    def _fb_step(self, run: Run, lanes: Lanes) -> StepColumns | None:
        """Asks the policy about these lanes, gives its actions to their envs, and returns what has come back."""
        backend, runner = self._fb_backend, self._fb_runner
        actions = backend.schema.actions

        run.phase = _READY  # An error in the policy must not force a reset.
        action, extras = runner.act(lanes, self._fb_policy_version)
        env_action = row_action = actions.copy_for_rows(action)
        if not self.__shares_action:
            env_action = actions.copy_for_env(action if self.__clip is None else self.__clip(action))
        if self.__metronome is not None:
            self.late_steps += self.__metronome.wait()

        run.phase = _CALLING_ENVS
        if self._fb_saver.replays:
            self._fb_saver.log_action(env_action, lanes)
        if timers.running is None:
            result = backend.step(env_action, lanes)
        else:
            result = timers.within(self._fb_step_scope, backend.step, env_action, lanes)
        for memory in runner.memories:
            memory.advance()
        return backend.read(result, row_action, extras, lanes)

    def __has_ended(self) -> bool:
        return self.max_steps is not None and self.steps - self.__run.steps_before >= self.max_steps

    @property
    def _fb_outbox(self) -> Outbox:
        return self.__run.outbox

    # Resetting

    def reset(self, initial_state: State | None = None) -> None:
        """Begins new episodes after a break, and allows `max_steps` more rows. Given a state, it goes back to that."""
        num_lanes = self._fb_backend.schema.num_lanes
        if initial_state is not None and len(initial_state["episode_id"]) != num_lanes:
            raise ValueError(
                f"the state is of {len(initial_state['episode_id'])} lanes, but num_envs is {self.num_envs}, "
                f"with {num_lanes}"
            )
        if initial_state is not None:
            self._fb_saver.require_fit(initial_state)
        super().reset(initial_state)
        if initial_state is None:
            self._fb_restore_envs()
            self.__run = Run(Phase.NEEDS_RESET, Outbox(total=self.steps), self.steps)
        else:  # No env is touched yet, so a load that fails elsewhere in the graph can be undone.
            steps, steps_before = initial_state["steps"]
            unsent = initial_state.get("unsent", [])
            waiting = map(Rows.of, [unsent] if isinstance(unsent, dict) else unsent)  # Version 2 has one item at most.
            loaded = {key: part for key, part in initial_state.items() if key != "unsent"}
            self.__run = Run(Phase.NEEDS_RESTORE, Outbox(tuple(waiting), steps), steps_before, loaded)
            self.__rng.bit_generator.state = initial_state["rng"]

    def __reset_envs(self, episode_ids: np.ndarray | Tensor, seed: int | None) -> Backend:
        """Breaks off all episodes, and begins new ones with these ids. Returns the backend, which may be a new one."""
        for other in self._fb_other_users().values():
            if other.__run.phase is _READY:  # noqa: SLF001
                other.__reset_with_fresh_seed()  # noqa: SLF001
        _USERS.update(dict.fromkeys(map(id, self._fb_saver.base_envs), self))
        backend = self._fb_backend
        backend.tracker.break_off_all(episode_ids)
        if self._fb_saver.scoring.spans_lives:
            give_up_games(self._fb_saver.envs)
        successor = backend.reset_all(self._fb_saver.before_reset(backend, seed, self.__fresh_seed))
        if successor is not None:
            self.__bind(successor)
        self.__next_seed = None
        self.__start_metronome(self.rate)
        return self._fb_backend

    def _fb_other_users(self) -> dict[int, "Stepper"]:
        """Returns the entries of `_USERS` for those of its envs that another stepper has reset since this one did."""
        users = {id(env): _USERS.get(id(env), self) for env in self._fb_saver.base_envs}
        return {number: user for number, user in users.items() if user is not self}

    @contextmanager
    def _fb_lent_for_evaluation(self) -> Iterator[None]:
        """Has it play new episodes from other seeds. A run on its envs then goes on as it was, behind a break."""
        self._fb_restore_envs()
        run, others, consumer = self.__run, self._fb_other_users(), self._fb_tally.consumer
        random_actions = self.__rng.bit_generator.state
        lasting = self._fb_saver.lasting_state() if self.steps or others else None
        if (state := self._fb_saver.out_of_reach) and any(user.steps for user in (self, *others.values())):
            raise ValueError(
                f"a run is training on these envs, and evaluate would change the state of {', '.join(state)} in their "
                "worker processes; give it envs of its own, or train on a SyncVectorEnv or with an AsyncStepper"
            )
        try:
            self.reset()
            if self.__seed is not None:
                seeds = seeded_generator(self.__seed, Stream.EVALUATION_ENVS, self.first_env_id, self.steps + 1)
                self.__next_seed = int(seeds.integers(2**30))
            yield
        finally:
            self.__run, self._fb_tally.consumer, self.__rng.bit_generator.state = run, consumer, random_actions
            self.__reset_with_fresh_seed()
            _USERS.update(others)
            if lasting is not None:
                self._fb_saver.load_lasting_state(lasting)

    def __fresh_seed(self) -> int | None:
        """Returns a seed for the first lane. It depends on `steps`, or a resume would repeat its first episodes."""
        if self.__seed is None:
            return None
        if not self.steps and not self.__failures:
            return self.__seed + self.first_env_id
        position = [self.first_env_id, self.steps]
        if self.__failures:
            position.append(self.__failures)
        return int(seeded_generator(self.__seed, Stream.ENV_RESTARTS, *position).integers(2**30))

    def __reset_with_fresh_seed(self) -> None:
        """Makes the next item begin new episodes from a fresh seed."""
        self.__next_seed = self.__fresh_seed()
        self.__run.phase = Phase.NEEDS_RESET

    def _fb_reseed(self, failures: int) -> None:
        """Reseeds the envs after `failures` failures from this state. After the first, restored episodes go on."""
        self.__failures = failures
        self._fb_restore_envs()
        if self.__run.needs_reset or failures > 1:
            self.__reset_with_fresh_seed()

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Gives this copy of the stepper seeds and lanes that no other worker of the DataLoader has.

        A `sharding_filter` takes items from the workers in turn, so under one all workers make the same stream.
        """
        vector_env = getattr(self._fb_backend, "env", None)
        if isinstance(getattr(vector_env, "unwrapped", None), AsyncVectorEnv):
            worker.refuse("an AsyncVectorEnv's processes")
        self._fb_restore_envs()
        processes.branch(self.__rng, worker.epoch_seed if worker.filtered else worker.seed)
        self.__seed = int(self.__rng.integers(2**30))
        self.__reset_with_fresh_seed()
        if not worker.filtered:
            self._fb_backend.tracker.interleave(worker.number, worker.workers)

    def close(self) -> None:
        """Closes the envs, also those that were passed in."""
        if not self._fb_closed:
            super().close()
            self._fb_backend.close()

    # Checkpoints

    def get_state(self) -> State:
        run = self.__run
        state: State = {"steps": (self.steps, run.steps_before), "rng": self.__rng.bit_generator.state}
        if waiting := run.outbox.waiting():
            state["unsent"] = [rows.copy().leaves() for rows in waiting]
        if run.loaded is not None:
            return run.loaded | state
        return state | self._fb_saver.save(self._fb_backend, self._fb_runner, run.needs_reset, self.__next_seed)

    def _fb_restore_envs(self) -> None:
        """Takes the envs to the state that `reset` was given, if that is still to be done."""
        run = self.__run
        state = run.loaded
        if state is None:
            return
        restored = self._fb_saver.restore(
            state, self._fb_backend, self._fb_runner, self.__reset_envs, self.__fresh_seed
        )
        if restored.needs_reset:
            self._fb_backend.tracker.break_off_all(state["episode_id"])
        self.__next_seed = restored.next_seed
        run.phase, run.loaded = Phase.NEEDS_RESET if restored.needs_reset else Phase.READY, None
        if restored.restore_note is not None:
            warnings.warn(restored.restore_note, stacklevel=3)

    def _fb_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"env": joined(self._fb_saver.env_names), "num_envs": self.num_envs}
        settings |= self._fb_backend.schema.settings()
        if settings["lanes"] == self.num_envs:
            del settings["lanes"]
        return settings | self._fb_runner.settings() | {"stateful wrappers": self._fb_saver.stateful_classes()}

    def _fb_unsaved(self) -> str | None:
        if not self._fb_saver.out_of_reach:
            return None
        return (
            f"the state of {', '.join(self._fb_saver.out_of_reach)} in worker processes; give GymStepper a list of "
            "envs or a SyncVectorEnv. AsyncStepper keeps that of gymnasium's NormalizeObservation and NormalizeReward"
        )

    @property
    def _fb_env_device(self) -> torch.device | None:
        """Where a simulator's tensors lie. Before its first reset, only its attribute `device` can tell."""
        if self._fb_backend.schema.env_device is not None:
            return self._fb_backend.schema.env_device
        declared = (getattr(env, "device", None) for env in (*self._fb_saver.envs, *self._fb_saver.base_envs))
        return next((torch.device(device) for device in declared if isinstance(device, str | torch.device)), None)

    def _fb_is_endless(self) -> bool:
        return self.max_steps is None

    # Settings

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space of one env or agent."""
        return self._fb_backend.schema.observations.space

    @property
    def action_space(self) -> Space[Any]:
        """The action space of one env or agent."""
        return self._fb_backend.schema.actions.space

    @derived
    def spec(self) -> Spec:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return _STEPS_IN_TIME_ORDER.replace(fps=self.rate, **spaces)

    @property
    def steps(self) -> int:
        """The rows that it has made."""
        return self.__run.outbox.total

    @steps.setter
    def steps(self, steps: int) -> None:
        try:
            self.__run.outbox.total = check_int("steps", steps, 0)
        except TypeError as error:
            raise WrongType(str(error)) from None

    def __apply_limits(self, limits: ActionLimits | bool | None) -> None:
        schema = self._fb_backend.schema
        self.__clip = clipper_for(limits, schema.actions, schema.env_device)
        leaf = schema.actions.leaves[0]
        is_as_in_rows = self.__clip is None and leaf.dtype == leaf.space.dtype
        self.__shares_action = is_as_in_rows and self._fb_backend.gives_envs_scalars and not self._fb_saver.replays

    def __start_metronome(self, rate: float | None) -> None:
        self.__metronome = None if rate is None else _Metronome(rate)

    def _fb_set_rate(self, rate: float | None) -> None:
        self.__start_metronome(rate)

    policy = KeptSetting("_fb_runner.policy", lambda self, policy: self._fb_runner.set_policy(policy))
    max_steps = Setting(or_none(check_int))
    limits = Setting(check_limits, on_change=__apply_limits)
    rate = Setting(
        or_none(lambda name, rate: check_float(name, rate, _LOWEST_RATE)),
        on_change=lambda self, rate: self._fb_set_rate(rate),
    )
    seed = Setting(or_none(lambda name, seed: check_int(name, seed, 0)), fixed=True)
    reset_options = Setting(or_none(check_callable), fixed=True)
    hidden = Setting(fixed=True)
    previous = Setting(check_bool, fixed=True)
    obs_history = Setting(or_none(lambda name, steps: check_int(name, steps, 1, _MOST_STEPS)), fixed=True)
    action_chunk = Setting(or_none(lambda name, steps: check_int(name, steps, 1, _MOST_STEPS)), fixed=True)
    num_envs = KeptSetting("_fb_backend.schema.num_lanes", shown=True)
    resume = KeptSetting("_fb_saver.name")
    first_env_id = option_setting("first_env_id")
    info = option_setting("info")
    float_dtype = option_setting("float_dtype")
    device = option_setting("device")
    action_from_info = option_setting("action_from_info")
    action_mask = option_setting("action_mask")
    render = option_setting("render")
    sync_reset = option_setting("sync_reset")


class _Metronome:
    """The beats lie on a fixed grid, so the time that a step takes, or that a sleep overshoots, does not add up.

    A step that misses its beat is taken at once. If it has missed the next beat too, the grid begins anew, so that no
    burst of steps makes up for a pause.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._next_beat: float | None = None

    def wait(self) -> bool:
        """Sleeps until the next beat. Returns whether that had passed already."""
        now, period = time.monotonic(), 1 / self.rate
        beat = now if self._next_beat is None else self._next_beat
        if beat > now:
            with timers.timed("rate"):
                time.sleep(beat - now)
        self._next_beat = (beat if now - beat < period else now) + period
        return now > beat

    def __reduce__(self) -> tuple[type["_Metronome"], tuple[float]]:
        """A copy may be in another process, with another clock."""
        return _Metronome, (self.rate,)
