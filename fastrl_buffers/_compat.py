"""All that exists only so that old pickles load. Nothing else in the package depends on it.

A pickle names each class by its module, and holds each object's attributes. This module makes the old names lead to
today's classes, and has those classes upgrade the old attributes.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from .adapters.sb3_intake import Inbox
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.preemption import HeldSignals
from .core.blocks import Block
from .core.iterable_source import _IterableSource
from .core.layout import Layout, to_tensordict
from .core.pipe import Pipe
from .core.steps import StepReader
from .core.unpickling import setstate_of
from .distributed.actor_pool import ActorPool, ActorSlot, Weights
from .distributed.ray_replay import RayReplay
from .distributed.ray_stepper import RayStepper
from .envs.action_limits import ActionLimits
from .envs.action_masks import Branch, Choices
from .envs.backends.autoreset import AutoresetBackend
from .envs.backends.single import SingleEnvs
from .envs.backends.sync_guard import SyncGuard
from .envs.backends.tensor import TensorEnvs
from .envs.backends.tensor_info import TensorInfo
from .envs.backends.tensor_rows import TensorCodec
from .envs.backends.vector import VectorEnvs
from .envs.episode_counter import EpisodeCounter
from .envs.info import VectorInfo
from .envs.info_warnings import InfoWatch
from .envs.loop import Phase, Stepper
from .envs.multiagent.backend import ParallelEnvs
from .envs.policy_runner import PolicyRunner
from .envs.random_policy import RandomActions, find_masks
from .envs.resume.action_replay import ActionLog, EpisodeReplay
from .envs.resume.env_saver import EnvSaver
from .envs.row_builder import RowBuilder
from .envs.row_schema import RowSchema
from .kernels import lanes
from .replay.buffer import ReplayBuffer
from .replay.internals import BufferInternals
from .replay.pickling import ArrayBlob
from .replay.ring import Ring, RingSettings
from .replay.saved_ring import restore_ring_state
from .signals.gail import GAIL
from .signals.network_inputs import SpaceInputs
from .signals.networks import _ImageEncoder
from .signals.reward_signals import RewardSignals
from .stages.advantage_buffer import AdvantageBuffer
from .stages.experience_replay import ExperienceReplay
from .stages.joined_sources import SourceLanes
from .stages.nan_guard import NanGuard
from .stages.rollout_entries import RolloutEntries
from .stages.step_merger import StepMerger
from .stages.unroller import Unroller
from .stages.window_stage import Windows
from .storage.allocators import Ram
from .storage.packed import PackedTable
from .storage.pending_steps import StepLog
from .storage.rollout_log import RolloutLog
from .storage.serials import Counters, slot_views
from .storage.table import Segment
from .storage.tensors import TensorTable

State = dict[str, Any]
Upgrade = Callable[[Any, State], State]

_MOVED_MODULES = {
    "_files": "core.files",
    "_layout": "core.layout",
    "_tables": "storage.packed",
    "_torchrl": "adapters.torchrl",
    "_windows": "storage.pending_steps",
    "checkpoint.periodic": "checkpoint.checkpointer",
    "distributed.limiter": "distributed.rate_limiter",
    "distributed.replay": "distributed.ray_replay",
    "distributed.stepper": "distributed.ray_stepper",
    "envs.actor": "envs.policy_runner",
    "envs.agents": "envs.multiagent.stepper",
    "envs.carry": "envs.resume.env_state",
    "envs.chance": "envs.random_policy",
    "envs.choices": "envs.action_masks",
    "envs.ledger": "envs.row_builder",
    "envs.limits": "envs.action_limits",
    "envs.parallel": "envs.subprocess.stepper",
    "envs.resume": "envs.resume.action_replay",
    "envs.recorder": "envs.loop_recorder",
    "envs.roster": "envs.multiagent.padding",
    "envs.single": "envs.backends.single",
    "envs.stepper": "envs.gym_stepper",
    "envs.teams": "envs.multiagent.backend",
    "envs.tensor": "envs.backends.tensor",
    "envs.vector": "envs.backends.vector",
    "pipe": "core.pipe",
    "replay.arena": "storage.allocators",
    "replay.pooled": "storage.deduplicated",
    "signals.inputs": "signals.network_inputs",
    "signals.stage": "signals.reward_signals",
    "stages.advantage": "stages.advantage_buffer",
    "stages.augment": "stages.random_shift",
    "stages.estimators": "returns",
    "stages.guard": "stages.nan_guard",
    "stages.merger": "stages.step_merger",
    "stages.minibatch": "stages.minibatcher",
    "stages.replay": "stages.experience_replay",
    "stages.skip": "stages.frame_skip",
    "stages.stats": "stages.episode_stats",
    "stages.unroll": "stages.unroller",
    "steps": "core.steps",
    "timers": "core.timers",
}
_MOVED_NAMES = {  # Those that were renamed, or that left their module.
    "_tables.TensorTable": "storage.tensors.TensorTable",
    "distributed.stepper._Post": "distributed.actor_pool.ActorSlot",
    "envs.actor.Actor": "envs.policy_runner.PolicyRunner",
    "envs.carry.Carry": "envs.resume.env_state.EnvState",
    "envs.ledger.Ledger": "envs.row_builder.RowBuilder",
    "envs.ledger.Options": "envs.options.Options",
    "envs.resume.Restart": "envs.resume.env_saver.EnvSaver",
    "envs.resume.Tape": "envs.resume.action_replay.ActionLog",
    "envs.roster.Roster": "envs.multiagent.padding.PaddedSpaces",
    "envs.teams._Report": "envs.multiagent.backend.AgentResult",
    "envs.tensor._TensorCodec": "envs.backends.tensor_rows.TensorCodec",
    "envs.tensor._TensorLedger": "envs.backends.tensor_rows.TensorRowBuilder",
    "envs.vector._Guard": "envs.backends.sync_guard.SyncGuard",
    "pipe._DataPipe": "core.dataloader.PipeAsDataPipe",
    "pipe._IterableSource": "core.iterable_source._IterableSource",
    "pipe._Loop": "core.pipe.PipeIterator",
    "replay.arena.Folder": "storage.memmap.SharedFolder",
    "replay.pooled.PooledTable": "_compat._OldObject",
    "replay.pooled._Pool": "_compat._OldObject",
    "replay.ring.Settings": "replay.ring.RingSettings",
    "replay.samplers.Draws": "_compat._OldObject",
    "replay.samplers._TreeDraws": "_compat._OldObject",
    "signals.inputs.Inputs": "signals.network_inputs.SpaceInputs",
    "signals.learned._Pixels": "signals.networks._ImageEncoder",
    "signals.learned._Standardise": "signals.networks._RunningNorm",
    "signals.networks._Pixels": "signals.networks._ImageEncoder",
    "signals.networks._Standardise": "signals.networks._RunningNorm",
    "stages.interleave._Lanes": "stages.joined_sources.SourceLanes",
    "stages.minibatch._Item": "stages.rollout_entries.RolloutEntries",
    "stages.replay.Batches": "stages.buffer_batches.Batches",
    "stages.replay.Store": "stages.store.Store",
    "steps.StepLog": "storage.pending_steps.StepLog",
}


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _restore_old_names() -> None:
    for old, new in _MOVED_MODULES.items():
        module = sys.modules.setdefault(f"{__package__}.{old}", ModuleType(f"{__package__}.{old}"))
        module.__dict__.update({name: value for name, value in vars(_module(new)).items() if not name.startswith("__")})
    for old, new in _MOVED_NAMES.items():
        (old_module, old_name), (new_module, new_name) = old.rsplit(".", 1), new.rsplit(".", 1)
        setattr(_module(old_module), old_name, getattr(_module(new_module), new_name))


def _upgrades(kind: Any) -> Callable[[Upgrade], Upgrade]:
    """Has a class pass each state that it unpickles through this function, which returns a current one as it is."""

    def install(upgrade: Upgrade) -> Upgrade:
        set_state = setstate_of(kind)

        def upgrade_and_set_state(instance: Any, state: Any) -> None:
            if isinstance(state, dict):
                state = upgrade(instance, state)
            elif isinstance(state, tuple) and isinstance(state[0], dict):  # The class has `__slots__` too.
                state = upgrade(instance, state[0]), *state[1:]
            set_state(instance, state)

        kind.__setstate__ = upgrade_and_set_state
        return upgrade

    return install


def _renamed(state: State, names: dict[str, str]) -> State:
    return {names.get(name, name): value for name, value in state.items()}


def _renames_attributes(kind: type, names: dict[str, str]) -> None:
    _upgrades(kind)(lambda instance, state: _renamed(state, names))


# Stages


@_upgrades(Pipe)
def _upgrade_pipe(pipe: Pipe, state: State) -> State:
    if "_fb_ready" in state:
        return state
    unprefixed = ("_ready", "_starting", "_halted", "_closed", "_emitted", "_timed_items", "_seconds")
    return _renamed(state, {name: f"_fb{name}" for name in unprefixed})


_renames_attributes(_IterableSource, {"_owed": "_to_skip"})


@_upgrades(Windows)
def _upgrade_windows(stage: Windows, state: State) -> State:
    """An old state lists the rows of its log that wait in windows. They are cut into windows afresh."""
    if "_first_unassigned" in state:
        return state
    log = state["_log"]
    if log is not None:
        waiting = np.append(state["_pending"], np.arange(state["_seen"], log.count))
        log = StepLog.of(log.table.read(waiting))
    stage._fb_use_log(log)
    replaced = ("_log", "_pending", "_seen", "_parts")
    return {name: value for name, value in state.items() if name not in replaced}


@_upgrades(StepMerger)
def _upgrade_step_merger(merger: StepMerger, state: State) -> State:
    if "_gamma_is_default" in state:
        return state
    added: State = {"_fb_signals": None, "_fb_all_signals": [], "_per_signal_key": ()}
    return added | _renamed(state, {"_by_default": "_gamma_is_default"})


@_upgrades(Unroller)
def _upgrade_unroller(unroller: Unroller, state: State) -> State:
    if "_cross_episodes" in state:
        return state
    return {"_cross_episodes": True} | _renamed(state, {"_cross": "_cross_episodes"})


@_upgrades(AdvantageBuffer)
def _upgrade_advantage_buffer(rollouts: AdvantageBuffer, state: State) -> State:
    if "_critic_chunk_size" in state:
        return state
    added: State = {"_fb_signals": None, "_fb_all_signals": []}
    log = None if state["_log"] is None else RolloutLog.of(state["_log"].read())
    return added | _renamed(state, {"_chunk": "_critic_chunk_size"}) | {"_log": log}


@_upgrades(ExperienceReplay)
def _upgrade_experience_replay(replay: ExperienceReplay, state: State) -> State:
    if "_credit_per_row" in state:
        return state
    return _renamed(
        state, {"_pay": "_credit_per_row", "_price": "_credit_per_batch", "_patience": "_rows_until_stalled"}
    )


@_upgrades(NanGuard)
def _upgrade_nan_guard(guard: NanGuard, state: State) -> State:
    return {"_checked_ignore": None} | state


_renames_attributes(SourceLanes, {"_place": "_source_index", "_places": "_source_count"})
_renames_attributes(RolloutEntries, {"hidden": "left_out", "_part": "_batch_layout"})


@_upgrades(Checkpointer)
def _upgrade_checkpointer(checkpointer: Checkpointer, state: State) -> State:
    if "_saved_interval" in state:
        return state
    names = {"_round": "_saved_interval", "_unsaved": "_has_unsaved_items"}
    return {"_held_signals": HeldSignals(())} | _renamed(state, names)


_renames_attributes(ActorSlot, {"asked": "orders"})


@_upgrades(RayStepper)
def _upgrade_ray_stepper(stepper: RayStepper, state: State) -> State:
    if "_fb_actors" in state:
        return state
    state = {"_ray_options": None, "_on_weights": None} | _renamed(state, {"_staleness": "_max_staleness"})
    actors = state["_fb_actors"] = ActorPool(
        state.pop("_recipe"),
        num_actors=0,
        lanes_per_actor=state.pop("_lanes_per_actor"),
        chunk_size=state.pop("_chunk_size"),
        in_flight=state.pop("_in_flight"),
        seed=state.pop("_seed"),
        ray_options=state.pop("_placing"),
    )
    actors.slots = state.pop("_posts")
    actors.weights = Weights(*state.pop("_published"))
    actors.num_shards = state.pop("_shards")
    actors.drop_orders()  # The actors' next chunks bring back all that the following attributes held.
    for name in ("_stored", "_arrived", "_about", "_owners"):
        del state[name]
    return state


_renames_attributes(RayReplay, {"_layout": "_checked_layout", "_warm": "_warmed_up", "_waited": "_rows_without_batch"})


# Streams and signals


@_upgrades(StepReader)
def _upgrade_step_reader(reader: StepReader, state: State) -> State:
    if "_item_layout" in state:
        return state
    names = {
        "given": "_item_layout",
        "supplied": "missing_ids",
        "_full": "_layout_with_ids",
        "_unmerged": "_remedy_for_merged",
        "_newest": "_last_marks",
        "_next_obs": "_last_next_obs",
        "_disturbed": "_rows_may_be_lost",
    }
    return {"clock": StepReader("").clock, "_block": Block()} | _renamed(state, names)


@_upgrades(RewardSignals)
def _upgrade_reward_signals(stage: RewardSignals, state: State) -> State:
    if "_fb_unscored" in state:
        return state
    return {"_fb_initial_settings": {}} | _renamed(state, {"_held": "_fb_unscored"})


@_upgrades(GAIL)
def _upgrade_gail(signal: GAIL, state: State) -> State:
    if "_fb_discriminator_inputs" in state:
        return state
    return _renamed(state, {"_seen": "_fb_discriminator_inputs", "_penalty": "_fb_penalty_weight"})


_renames_attributes(SpaceInputs, {"_clips": "_clips_to_bounds"})
_renames_attributes(_ImageEncoder, {"_last": "_channels_last"})


# Envs


_renames_attributes(ActionLimits, {"_given": "_arguments"})
_renames_attributes(ActionLog, {"_full": "_full_chunks"})
_renames_attributes(PolicyRunner, {"_initial": "initial_hidden", "_ledger": "_builder", "_module": "_is_module"})
_renames_attributes(SingleEnvs, {"ledger": "builder"})
_renames_attributes(TensorCodec, {"_place": "_device"})
_renames_attributes(
    ParallelEnvs,
    {
        "ledger": "builder",
        "roster": "padding",
        "_size": "_num_agents",
        "_state": "records_state",
        "_reports": "_results",
    },
)
# An old SingleEnvs holds this method, which a pickle finds by its name.
setattr(EpisodeReplay, "_begin", vars(EpisodeReplay)["_begin_log"])  # noqa: B010 - mypy knows no such attribute.


@_upgrades(Stepper)
def _upgrade_stepper(stepper: Stepper, state: State) -> State:
    if "_fb_phase" in state:
        return state
    state = _renamed(state, {"_actor": "_fb_runner", "_due": "_fb_pending_state", "_version": "_fb_policy_version"})
    needs_reset = state.pop("_lost")
    if state["_fb_pending_state"] is not None:
        phase = Phase.NEEDS_RESTORE
    else:
        phase = Phase.NEEDS_RESET if needs_reset else Phase.READY
    initial_hidden = state["_fb_runner"].initial_hidden
    hidden = to_tensordict(dict(initial_hidden), ())["hidden"] if initial_hidden else None
    return {"_fb_phase": phase, "_failures": 0, "_hidden": hidden} | state


@_upgrades(RowBuilder)
def _upgrade_row_builder(builder: RowBuilder, state: State) -> State:
    """Deals the attributes of a Ledger out to the builder, its schema and its counter."""
    if "schema" in state:
        return state
    schema = object.__new__(RowSchema)
    vars(schema).update(
        num_lanes=state["count"],
        options=state["options"],
        device=state["device"],
        env_device=state.get("place"),
        is_bfloat16=state["_bfloat"],
        float_dtype=state["_floats"],
        observations=state["observations"],
        actions=state["actions"],
        choices=state["choices"],
        extra_obs=state["views"],
        info_defaults=state["info_defaults"],
        lane_labels=state["labels"],
        obs_keys=state["_obs_keys"],
        all_obs_keys=state["_seen_keys"],
        row_keys=state["_keys"],
        reserved=state["reserved"],
    )
    counter = EpisodeCounter(state["count"], state["options"].first_env_id)
    if isinstance(state["_ids"], torch.Tensor):
        counter.ids = state["_ids"].numpy(force=True)
        counter.move_to(state["_ids"].device)
    counter.ids = state["_ids"]
    counter.waiting = state["waiting"]
    return {"schema": schema, "counter": counter, "info_watch": InfoWatch(()), "last_obs": state["seen"]}


@_upgrades(Choices)
def _upgrade_choices(choices: Choices, state: State) -> State:
    if "branches" in state:
        return state
    return {"name": state["name"], "size": state["size"], "branches": [Branch(*entry) for entry in state["entries"]]}


@_upgrades(RandomActions)
def _upgrade_random_actions(policy: RandomActions, state: State) -> State:
    if "_builder" in state:
        return state
    return _renamed(state, {"_ledger": "_builder"}) | {"_masks": find_masks(state["_ledger"].schema)}


def _autoreset_attributes(backend: AutoresetBackend, state: State) -> State:
    """Returns what AutoresetBackend's constructor makes of an old vector or tensor backend's attributes."""
    AutoresetBackend.__init__(backend, state["env"], state["ledger"], state["mode"])
    return dict(vars(backend))


@_upgrades(VectorEnvs)
def _upgrade_vector_envs(backend: VectorEnvs, state: State) -> State:
    if "builder" in state:
        return state
    names = {"ledger": "builder", "_held": "_finished", "_stale": "_filler_is_due"}
    return _renamed(state, names) | _autoreset_attributes(backend, state)


@_upgrades(TensorEnvs)
def _upgrade_tensor_envs(backend: TensorEnvs, state: State) -> State:
    if "builder" in state:
        return state
    return _autoreset_attributes(backend, state) | {
        "_device": state["_place"],
        "_info": TensorInfo(state["env"], state["ledger"].schema, state["_place"]),
        "_every_lane": state["_all"],
    }


@_upgrades(VectorInfo)
def _upgrade_vector_info(info: VectorInfo, state: State) -> State:
    if "guarded" in state:
        return state
    return _renamed(state, {"_kinds": "_came_as_floats"}) | {
        "guarded": False,
        "_is_merged": False,
        "_final_info_is_complete": False,
        "_checked_for_loss": set(),
        "_warned": set(),
    }


@_upgrades(SyncGuard)
def _upgrade_sync_guard(guard: SyncGuard, state: State) -> State:
    return {"_ints": [], "_routes": []} | state


@_upgrades(EnvSaver)
def _upgrade_env_saver(saver: EnvSaver, state: State) -> State:
    names = {
        "_carries": "_env_states",
        "_ledger": "_builder",
        "_tapes": "_logs",
        "_tape": "_log",
        "_begun": "_was_reset",
    }
    return {"_unsaved": []} | _renamed(state, names)


# Buffers


class _OldObject:
    """Stands in for a class that is gone. It only holds the attributes, for an upgrade to read."""


@_upgrades(PackedTable)
@_upgrades(TensorTable)
def _upgrade_table(table: PackedTable | TensorTable, state: State) -> State:
    if isinstance(state["counters"], Counters):
        return state
    counters = Counters.new()
    counters.array[: len(state["counters"])] = state["counters"]
    return state | {"counters": counters}


def _upgrade_replay_buffer(buffer: ReplayBuffer, state: State) -> State:
    """Turns the attributes that version 1 pickled into a state of version 2, which keeps the old ring for later."""
    if "_arena" not in state or "_settings" not in state:
        return state
    state = dict(state)
    ring = state.pop("_ring")
    folder = getattr(state.pop("_arena"), "path", None)
    state["_fb_pickled"] = state.pop("_settings")._asdict() | {
        "version": 2,
        "device": state.pop("_device"),
        "seed": None,
        "freeze_when_full": state.pop("_freeze"),
        "memmap_dir": None if folder is None else folder.parent,
        "folder": None if folder is None else str(folder),
        "closed": state.pop("_closed"),
        "rng": state.pop("_rng").bit_generator.state,
        "contents": None,
        "old_ring": ring if folder is None else None,
    }
    for name in ("_capacity", "_process", "_remove", "_counters"):
        del state[name]
    return state


class _OldArrays(Ram):
    """Gives a new ring an old ring's rows and frames, so that a large buffer is not held twice."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        return self._arrays.pop(name) if name in self._arrays else super().array(name, shape, dtype, growing)


def _ring_from_old(old: Any, settings: RingSettings) -> Ring:
    packed = getattr(old.table, "numbered", old.table)
    arrays = {"rows": packed.data} if isinstance(packed, PackedTable) else {}
    for _, pool in getattr(old.table, "_groups", ()):
        arrays |= {f"{pool._name}-{part}": getattr(pool, f"_{part}") for part in ("state", "frames", "refs", "recent")}
    counters = Counters.new()
    oldest, written = packed.counters.serial_range(settings.capacity)
    counters.oldest, counters.written = oldest, written
    ring = Ring(Layout(old.layout.fields), settings, counters, _OldArrays(arrays))
    if isinstance(ring.table, TensorTable):
        ring.table._columns = packed._columns
    ring.table.repair()

    def as_segments(by_row: np.ndarray) -> list[Segment]:
        return [Segment(oldest, oldest, written, [ArrayBlob(by_row)])]

    by_row: dict[str, list[Segment]] = {"counts": []}  # Counts that cannot be trusted are worked out from the rows.
    highest = 0.0
    if hasattr(old.draws, "_tree"):
        _, _, priorities, counts, _, capacity = old.draws._tree
        highest = old.draws._highest.item()
        if len(priorities):
            priorities = np.concatenate(slot_views(priorities[:capacity], oldest, written))
            priorities[max(0, old.draws._known.item() - oldest) :] = max(1.0, highest)  # Not in the tree yet.
            by_row["priorities"] = as_segments(priorities)
        if len(counts) and not packed.counters.dirty:
            by_row["counts"] = as_segments(np.concatenate(slot_views(counts, oldest, written)))
    restore_ring_state(ring, {"reader": old._reader.get_state(), "cleared": old._cleared, "highest": highest}, by_row)
    return ring


def _unpickle_with_old_ring(buffer: ReplayBuffer) -> BufferInternals:
    old_ring = vars(buffer).get("_fb_pickled", {}).get("old_ring")
    internals = _unpickle(buffer)
    if old_ring is not None:
        ring = _ring_from_old(old_ring, internals.settings)
        internals.install(ring, ring.counters.array)
    return internals


def _upgrade_sb3_buffer(buffer: Any, state: State) -> State:
    if "_inbox" not in state or "_staged" not in state:
        return state
    state = dict(state)
    merger, episode, step = state.pop("_merger"), state.pop("_episode"), state.pop("_step")
    last_marks = np.zeros(state["n_envs"], lanes.MARK)  # The old state has the ids of each env's next row.
    last_marks["terminated"] = step == 0
    last_marks["episode_id"] = episode - (step == 0)
    last_marks["step_id"] = np.maximum(step - 1, 0)
    fields = state.pop("_fields")
    state["_fb_pickled"] = {
        "version": 2,
        "rows": state.pop("_buffer"),
        "observations": [(key, shape, dtype) for _, key, shape, dtype in fields],
        "action": ("action", (state["action_dim"],), state.pop("_action_dtype")),
        "num_envs": state["n_envs"],
        "n_steps": 1 if merger is None else merger.n,
        "gamma": None if merger is None else merger.gamma,
        "merger": None if merger is None else merger.state_dict(),
        "staged": state.pop("_staged"),
        "last_marks": last_marks,
        "last_next_obs": [
            np.asarray(seen, dtype).reshape(-1, *shape)
            for seen, (_, _, shape, dtype) in zip(state.pop("_seen"), fields)
        ],
    }
    del state["_inbox"]
    return state


def _upgrade_before_unpickling(kind: Any, upgrade: Upgrade) -> None:
    """Has a buffer's class upgrade its attributes before it rebuilds its insides from them."""

    def after_upgrade(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def upgrade_and_call(buffer: Any) -> Any:
            attributes = dict(upgrade(buffer, buffer.__dict__))
            buffer.__dict__.clear()
            buffer.__dict__.update(attributes)
            return method(buffer)

        return upgrade_and_call

    kind._fb_finish_unpickling = after_upgrade(kind._fb_finish_unpickling)
    kind._fb_unpickle = after_upgrade(kind._fb_unpickle)


def upgrade_old_sb3_pickles(kind: type) -> None:
    """Has the buffer for SB3 load its old pickles. Its module calls this, since importing it imports SB3."""
    _upgrade_before_unpickling(kind, _upgrade_sb3_buffer)
    vars(sys.modules[f"{__package__}.sb3"])["_Inbox"] = Inbox


_unpickle = ReplayBuffer._fb_unpickle
ReplayBuffer._fb_unpickle = _unpickle_with_old_ring  # type: ignore[assignment]
_upgrade_before_unpickling(ReplayBuffer, _upgrade_replay_buffer)
_restore_old_names()
