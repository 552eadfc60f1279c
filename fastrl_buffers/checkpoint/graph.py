"""Finds everything that a checkpoint covers, and gets and restores its state."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from torch.nn import Module
from torchdata.nodes import BaseNode, Loader

from ..core.graph import among_attributes, graph_of, is_foreign
from ..core.pipe import Pipe
from ..core.private_apis import stop_threads
from ..core.settings import Setting, is_ours
from ..core.spec import DEFAULT_GAMMA
from ..core.tally import ENDED
from ..core.user_code import Learner
from ..envs.stepper import Stepper
from ..replay.buffer import ReplayBuffer
from ..replay.mixer import Mixer
from ..replay.protocol import RemoteBuffer
from ..stages.batches import Batches
from ..stages.discounted import Discounted
from ..stages.experience_replay import ExperienceReplay
from ..stages.prefetch import Prefetch
from ..stages.store import Store
from .buffer_saver import BufferSaver
from .mismatches import differences, stage_differences

T = TypeVar("T")
_SAVED_BESIDE_STAGES = (ReplayBuffer, Mixer, RemoteBuffer, Learner)


class Graph:
    """The pipes that were given to `save` or `load`, and the buffers, Mixers and learners that they use.

    A checkpoint matches its entries to these objects by position, so the order of each list is part of the format.

    Attributes:
        roots: The pipes that were given, each the last stage of its chain.
        nodes: The roots and everything upstream of them, nearest first.
        learners: The reward signals and Clonings.
        savers: For each of `buffers`, the object that writes and restores its rows.
    """

    def __init__(self, pipe_or_buffer: Any) -> None:
        targets = list(pipe_or_buffer) if isinstance(pipe_or_buffer, list | tuple) else [pipe_or_buffer]
        for target in targets:
            if not isinstance(target, (BaseNode, Loader, *_SAVED_BESIDE_STAGES)):
                raise TypeError(
                    f"pipe_or_buffer must be a pipe, a buffer, a Mixer, a Cloning or a list of these, not "
                    f"{type(target).__name__}; the path comes second"
                )
        self.roots = [target for target in targets if isinstance(target, BaseNode | Loader)]
        self.nodes = _distinct(node for root in self.roots for node in graph_of(root))
        for node in self.nodes:
            _require_saveable(node)

        sources_first = [node for root in self.roots for node in sorted(graph_of(root), key=_depth)]
        members = _saved_attributes(sources_first) + targets
        members += _saved_attributes([member for member in members if isinstance(member, Learner)])
        self.learners = _distinct(member for member in members if isinstance(member, Learner))
        self.mixers = _distinct(member for member in members if isinstance(member, Mixer))
        members += [buffer for mixer in self.mixers for buffer in mixer.buffers]
        self.buffers = _distinct(member for member in members if isinstance(member, ReplayBuffer | RemoteBuffer))
        self.savers: list[BufferSaver] = [
            each._fb_saver() if isinstance(each, RemoteBuffer) else BufferSaver(each) for each in self.buffers
        ]

    # What the graph holds

    def _stages(self) -> list[Any]:
        """Returns the nodes that a manifest lists as stages, sources first."""
        return [node for node in reversed(self.nodes) if _is_stage(node)]

    def last_stage(self) -> Any:
        """Returns the node that stands for this graph with or without a Checkpointer, or None if it has no pipe."""
        return next(filter(_is_stage, self.nodes), self.nodes[0] if self.nodes else None)

    def steppers(self) -> list[Stepper]:
        return [node for node in self.nodes if isinstance(node, Stepper)]

    def steppers_outside_foreign_threads(self) -> list[Stepper]:
        """Returns the steppers that no thread of a foreign node, such as torchdata's Prefetcher, can be running."""
        threaded = [node for node in self.nodes if _may_have_foreign_threads(node)]
        in_threads = {id(upstream) for node in threaded for upstream in graph_of(node)}
        return [stepper for stepper in self.steppers() if id(stepper) not in in_threads]

    def prefetches(self) -> list[Prefetch]:
        """The most downstream comes first."""
        return sorted((node for node in self.nodes if isinstance(node, Prefetch)), key=_depth, reverse=True)

    def subclasses(self) -> list[Any]:
        """Returns the buffers and Mixers to which a user's subclass adds state of its own."""
        methods = ("state_dict", "load_state_dict")
        return [each for each in (*self.buffers, *self.mixers) if all(is_defined_by_user(each, m) for m in methods)]

    def interrupts_a_buffer(self) -> bool:
        """Returns whether this thread is inside a call to one of the buffers, as a signal handler may be."""
        return any(
            isinstance(buffer, ReplayBuffer) and buffer._fb_internals.calls_under_way() for buffer in self.buffers
        )

    # Its description in a manifest

    def stage_entries(self) -> list[dict[str, Any]]:
        """Returns each stage's class name, and the settings that a load must find unchanged."""
        return [stage_entry(stage) for stage in self._stages()]

    def mixer_entries(self) -> list[list[int]]:
        """Returns, for each Mixer, the positions of its buffers in `buffers`."""
        return [[self.buffers.index(buffer) for buffer in mixer.buffers] for mixer in self.mixers]

    def mixer_settings(self) -> list[dict[str, Any]]:
        return [mixer._fb_describe() for mixer in self.mixers]

    def learner_entries(self) -> list[str]:
        """Returns each learner's class name."""
        return [type(learner).__name__ for learner in self.learners]

    def differences(self, content: dict[str, Any]) -> Iterator[str]:
        """Yields a sentence for each way in which this graph differs from a manifest's `content`.

        If no pipe was given, only the objects that were given are compared, so buffers load without their graph.
        """
        if self.roots:
            saved_stages = list(content["stages"])
            for i, stage in enumerate(self._stages()[: len(saved_stages)]):
                saved_stages[i] = without_assigned(saved_stages[i], stage)
            yield from stage_differences(saved_stages, self.stage_entries())
            if content["pipes"] != len(self.roots):
                yield f"it has {content['pipes']} pipe(s), and here are {len(self.roots)}"
        if (self.roots or self.learners) and content["learners"] != self.learner_entries():
            yield f"it has the learners {content['learners']}, and here are {self.learner_entries()}"
        if len(content["buffers"]) != len(self.buffers):
            yield f"it has {len(content['buffers'])} buffer(s), and here are {len(self.buffers)}"
            return
        if (self.roots or self.mixers) and content["mixers"] != self.mixer_entries():
            yield f"its mixers hold the buffers {content['mixers']}, and those here {self.mixer_entries()}"
        for saved, current in zip(content["mixer_settings"], self.mixer_settings()):
            yield from differences("the Mixer", {name: saved[name] for name in saved if name in current}, current)
        for i, (saver, entry) in enumerate(zip(self.savers, content["buffers"])):
            yield from saver.differences(f"buffer {i}" if len(self.buffers) > 1 else "the buffer", entry)

    def followed_gamma_differences(self, content: dict[str, Any]) -> Iterator[str]:
        """The same for stages that now follow their stream's gamma, which is known only once the graph is restored.

        A saved 0.99 is passed over, since up to version 2 a stage recorded that if it had been given none.
        """
        for saved, stage in zip(content["stages"], self._stages()):
            if isinstance(stage, Discounted) and saved.get("gamma", DEFAULT_GAMMA) != DEFAULT_GAMMA:
                in_use = without_assigned({"gamma": stage.gamma}, stage)
                if in_use and np.not_equal(saved["gamma"], stage.gamma).any():
                    yield f"{saved['kind']}'s gamma was {saved['gamma']}, and is {stage.gamma} here"

    # Its state

    def get_state(self) -> dict[str, Any]:
        """Returns the state of everything but the buffers, which the `savers` write."""
        return {
            "pipes": [root.state_dict() for root in self.roots],
            "mixers": [mixer._fb_get_state() for mixer in self.mixers],
            "assigned": [assigned_settings(stage) for stage in self._stages()],
            "learners": [learner.state_dict() for learner in self.learners],
            "subclasses": [buffer.state_dict() for buffer in self.subclasses()],
            "ended": [isinstance(stage, Pipe) and stage._fb_tally.activity is ENDED for stage in self._stages()],
        }

    def reset(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        for stage, settings in _each_with(self._stages(), state["assigned"]):
            # A None comes last, since of settings that stand in for each other, one must have a value at all times.
            for name, value in sorted(settings.items(), key=lambda setting: setting[1] is None):
                setattr(stage, name, value)
        for learner, learner_state in _each_with(self.learners, state["learners"]):
            learner.load_state_dict(learner_state)
        for mixer, mixer_state in _each_with(self.mixers, state["mixers"]):
            mixer._fb_set_state(mixer_state)
        for root, root_state in _each_with(self.roots, state["pipes"]):
            root.reset(root_state)
        if state["subclasses"]:
            for buffer, own_state in _each_with(self.subclasses(), state["subclasses"]):
                buffer.load_state_dict(own_state)
        for stage, has_ended in _each_with(self._stages(), state["ended"]):
            if has_ended:
                stage._fb_tally.activity = ENDED

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses every Prefetch for the block. The most downstream goes first, as it may be waiting for the others."""
        with ExitStack() as stack:
            for prefetch in self.prefetches():
                stack.enter_context(prefetch.paused())
            yield

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Wraps the savers' `install` and a `reset`. If the block raises, the graph is put back as it was."""
        for root in self.roots:
            root.state_dict()  # This starts torchdata's threads, so that `_stop_threads` finds them.
        self._stop_threads()
        state = self.get_state()
        state |= {name: deepcopy(state[name]) for name in ("learners", "subclasses")}
        state["assigned"] = [assignable_settings(stage) for stage in self._stages()]
        stepper_attributes = [(stepper, dict(vars(stepper))) for stepper in self.steppers()]
        try:
            yield
        except BaseException:
            self._stop_threads()
            for saver in reversed(self.savers):  # In reverse, since buffers may share a sampler.
                saver.undo()
            try:
                self.reset(state)
            finally:
                for stepper, attributes in stepper_attributes:  # A reset touches no env, so the episodes can go on.
                    stepper.__dict__.update(attributes)
            raise

    def _stop_threads(self) -> None:
        """Ends the threads that read ahead, which must not run during a `reset`."""
        for node in self.nodes:
            if isinstance(node, Prefetch):
                node._fb_stop_thread()
            if is_foreign(node):
                stop_threads(node)


def is_defined_by_user(owner: object, name: str) -> bool:
    """Whether it has a method of that name which comes neither from this package nor from `nn.Module`."""
    method = getattr(type(owner), name, None)
    return callable(method) and not is_ours(method) and method is not getattr(Module, name, None)


def _require_saveable(node: object) -> None:
    if isinstance(node, Loader):
        raise TypeError("a Loader reads ahead of its state, and cannot be saved; use its root in its place")
    if isinstance(node, ExperienceReplay | Store | Batches) and not isinstance(
        node.buffer, ReplayBuffer | Mixer | RemoteBuffer
    ):
        raise TypeError(f"a {type(node.buffer).__name__} cannot be saved; use a ReplayBuffer or a Mixer")
    if isinstance(node, Pipe) and node._fb_closed:
        raise RuntimeError(f"this {type(node).__name__} is closed; save and load before the graph is closed")


def _each_with(objects: list[T], states: list[Any]) -> Iterable[tuple[T, Any]]:
    """Pairs objects with their states. There may be no objects, as buffers load without their graph."""
    if objects and len(states) != len(objects):
        raise ValueError(f"the checkpoint has {len(states)} states for {len(objects)} objects; load an older one")
    return zip(objects, states)


def _saved_attributes(owners: Iterable[object]) -> list[Any]:
    """Returns the buffers, Mixers and learners among the attributes of these objects."""
    return [attribute for owner in owners for attribute in among_attributes(owner, _SAVED_BESIDE_STAGES)]


def _distinct(values: Iterable[T]) -> list[T]:
    """Returns each object once, in the order of first appearance."""
    return list({id(value): value for value in values}.values())


def _depth(node: object) -> int:
    """Returns a sort key that is larger for a node than for any node upstream of it."""
    return len(graph_of(node))


def _is_stage(node: object) -> bool:
    """Returns whether a manifest lists this node. The private nodes that torchdata adds on starting are left out."""
    if isinstance(node, Pipe):
        return node._fb_in_checkpoint
    cls = type(node)
    is_torchdata_internal = cls.__module__.startswith("torchdata.") and cls.__name__.startswith("_")
    return isinstance(node, BaseNode) and not is_torchdata_internal


def _may_have_foreign_threads(node: object) -> bool:
    return isinstance(node, BaseNode) and not isinstance(node, Pipe) and getattr(node, "num_workers", 1) != 0


# A stage's settings in a checkpoint.
#
# A setting that still has the value it was built with goes into the stage's manifest entry, and a load requires the
# same value. A setting that the user has assigned since goes into the graph's state, and a load restores it.


_CODE = ("policy", "on_episode", "where")  # These may be None for a while, and a program sets them as it needs.


def stage_entry(stage: object) -> dict[str, Any]:
    """Returns a stage's manifest entry: the name of its class, and the settings that a load must find unchanged."""
    entry = {"kind": type(stage).__name__}
    if isinstance(stage, Pipe):
        as_loaded = json.loads(json.dumps(stage._fb_settings()))  # Tuples become lists, as they are in a manifest.
        entry |= without_assigned(as_loaded, stage)
    return entry


def without_assigned(settings: dict[str, Any], stage: object) -> dict[str, Any]:
    """Returns `settings` without those that have been assigned to the stage since it was built."""
    assigned = _assigned_names(stage)
    return {name: value for name, value in settings.items() if name not in assigned}


def assigned_settings(stage: object) -> dict[str, Any]:
    """Returns the settings that have been assigned to the stage since it was built."""
    return _plain_values(stage, _assigned_names(stage))


def assignable_settings(stage: object) -> dict[str, Any]:
    """Returns all the settings that a load could assign, so that a failed load can put them back."""
    names = {name for name, setting in _settings_of(stage).items() if not setting.fixed}
    return _plain_values(stage, names)


def _settings_of(stage: object) -> Mapping[str, Setting]:
    """A stepper's `max_steps` is left out, so that a resumed run can be given more."""
    declared = stage._fb_declared if isinstance(stage, Pipe) else {}
    return {name: setting for name, setting in declared.items() if name != "max_steps"}


def _assigned_names(stage: object) -> set[str]:
    return stage._fb_changed() if isinstance(stage, Pipe) else set()


def _plain_values(stage: object, names: set[str]) -> dict[str, Any]:
    """Returns those of the named settings that are plain data. The program must set functions and limits again."""
    values = {name: getattr(stage, name) for name in sorted(names & _settings_of(stage).keys())}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | tuple | list | None)}
    return {name: value for name, value in plain.items() if name not in _CODE}
