"""What a checkpoint is taken of: pipes, and the buffers, mixers and learners that they use."""

import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from torch.nn import Module
from torchdata.nodes import BaseNode, Loader

from ..core.graph import among_attributes, graph_of
from ..core.models import Learner
from ..core.pipe import Pipe
from ..core.private_apis import stop_threads
from ..core.settings import settings_of
from ..envs.loop import Stepper
from ..replay.buffer import RemoteBuffer, ReplayBuffer
from ..replay.mixer import Mixer
from ..stages.batches import Batches
from ..stages.experience_replay import ExperienceReplay
from ..stages.prefetch import Prefetch
from ..stages.store import Store
from .buffer_saver import BufferSaver
from .differences import stage_differences

_HELD = (ReplayBuffer, Mixer, RemoteBuffer, Learner)


def _distinct(values: list[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


class Graph:
    def __init__(self, target: Any) -> None:
        given = list(target) if isinstance(target, list | tuple) else [target]
        for each in given:
            if not isinstance(each, (BaseNode, Loader, *_HELD)):
                raise TypeError(
                    f"pipe_or_buffer must be a pipe, a buffer, a Mixer, a Cloning or a list of these, not "
                    f"{type(each).__name__}; the path comes second"
                )
        self.roots = [each for each in given if isinstance(each, BaseNode | Loader)]
        self.nodes = _distinct([node for root in self.roots for node in graph_of(root)])
        for node in self.nodes:
            if isinstance(node, Loader):
                raise TypeError("a Loader reads ahead of its state, and cannot be saved; use its root in its place")
            if isinstance(node, ExperienceReplay | Store | Batches) and not isinstance(
                node.buffer, ReplayBuffer | Mixer | RemoteBuffer
            ):
                raise TypeError(f"a {type(node.buffer).__name__} cannot be saved; use a ReplayBuffer or a Mixer")
            if isinstance(node, Pipe) and node._fb_closed:
                raise RuntimeError(f"this {type(node).__name__} is closed; save and load before the graph is closed")
        ordered = [node for root in self.roots for node in sorted(graph_of(root), key=_depth)]
        held = [value for node in ordered for value in among_attributes(node, _HELD)] + given
        held += [each for value in held if isinstance(value, Learner) for each in among_attributes(value, _HELD)]
        self.learners: list[Learner] = _distinct([value for value in held if isinstance(value, Learner)])
        self.mixers: list[Mixer] = _distinct([value for value in held if isinstance(value, Mixer)])
        held += [buffer for mixer in self.mixers for buffer in mixer.buffers]
        self.buffers = _distinct([value for value in held if isinstance(value, ReplayBuffer | RemoteBuffer)])
        self.keepers = [
            each._keeper() if isinstance(each, RemoteBuffer) else BufferSaver(each) for each in self.buffers
        ]

    def _stage_nodes(self) -> list[Any]:
        """Those that a checkpoint describes, sources first."""
        return [
            node
            for node in reversed(self.nodes)
            if (node._fb_in_checkpoint if isinstance(node, Pipe) else _is_foreign_stage(node))
        ]

    def stages(self) -> list[dict[str, Any]]:
        """Each stage's kind and the settings that a load must find. It restores those that were assigned."""
        stages = []
        for node in self._stage_nodes():
            settings = json.loads(json.dumps(node._fb_settings())) if isinstance(node, Pipe) else {}
            stages.append({"kind": type(node).__name__} | _without(settings, _changed(node)))
        return stages

    def warn_of_unsaved(self) -> None:
        for node in (*self.nodes, *self.buffers, *self.mixers):
            if (lost := _unsaved(node)) is not None:
                warnings.warn(f"a checkpoint cannot carry {lost}", stacklevel=3)

    def interrupts_a_buffer(self) -> bool:
        """Whether this thread is inside a call to one of the buffers, as a signal handler may be."""
        return any(isinstance(buffer, ReplayBuffer) and buffer._calls_under_way() for buffer in self.buffers)

    def reads_ahead(self) -> bool:
        return any(isinstance(node, Prefetch) for node in self.nodes)

    def mixed(self) -> list[list[int]]:
        return [[self.buffers.index(buffer) for buffer in mixer.buffers] for mixer in self.mixers]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No Prefetch pulls meanwhile. The outermost is stopped first, since it may be waiting for the others."""
        with ExitStack() as stack:
            for node in sorted(self.nodes, key=_depth, reverse=True):
                if isinstance(node, Prefetch):
                    stack.enter_context(node._fb_pause())
            yield

    def _stop(self) -> None:
        """Ends the threads that read ahead, before a `reset`."""
        for node in self.nodes:
            if isinstance(node, Prefetch):
                node._fb_stop_thread()
            stop_threads(node)

    def get_state(self) -> dict[str, Any]:
        state: dict[str, list[Any]] = {
            "pipes": [root.state_dict() for root in self.roots],
            "mixers": [m._get_state() for m in self.mixers],
        }
        state["assigned"] = [_values(node, _changed(node)) for node in self._stage_nodes()]
        return state | {"learners": [learner.state_dict() for learner in self.learners]}

    def learning(self) -> list[str]:
        return [type(learner).__name__ for learner in self.learners]

    def reset(self, state: dict[str, Any]) -> None:
        for node, settings in zip(self._stage_nodes(), state.get("assigned", ())):
            for name, value in settings.items():
                setattr(node, name, value)
        for learner, own in zip(self.learners, state["learners"]):
            learner.load_state_dict(own)
        for mixer, own in zip(self.mixers, state["mixers"]):
            mixer._reset(own)
        for root, own in zip(self.roots, state["pipes"]):
            root.reset(own)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """For the keepers' `install` and a `reset`."""
        for root in self.roots:
            root.state_dict()  # It starts torchdata's threads, which `_stop` must find.
        self._stop()
        state = self.get_state()
        state["learners"] = deepcopy(state["learners"])
        state["assigned"] = [_values(node, _assignable(node)) for node in self._stage_nodes()]
        attributes = [(stepper, dict(vars(stepper))) for stepper in self.steppers()]
        try:
            yield
        except BaseException:
            self._stop()
            for keeper in reversed(self.keepers):  # Buffers may share a sampler.
                keeper.undo()
            try:
                self.reset(state)
            finally:
                for stepper, own in attributes:  # A reset touches no env, so the episodes can go on.
                    stepper.__dict__.update(own)
            raise

    def steppers(self) -> list[Stepper]:
        return [node for node in self.nodes if isinstance(node, Stepper)]

    def steppers_within_reach(self) -> list[Stepper]:
        """Those that no thread of a foreign node can be using."""
        threaded = [node for node in self.nodes if _may_have_threads(node)]
        beyond = [id(node) for each in threaded for node in graph_of(each)]
        return [stepper for stepper in self.steppers() if id(stepper) not in beyond]

    def differences(self, content: dict[str, Any]) -> Iterator[str]:
        """In words, how this differs from what was saved. Buffers may be taken from a graph without the rest."""
        if self.roots:
            changed = [*map(_changed, self._stage_nodes()), *[set[str]()] * len(content["stages"])]
            yield from stage_differences([*map(_without, content["stages"], changed)], self.stages())
            if content["pipes"] != len(self.roots):
                yield f"it has {content['pipes']} pipe(s), and here are {len(self.roots)}"
        if (self.roots or self.learners) and content["learners"] != self.learning():
            yield f"it has the learners {content['learners']}, and here are {self.learning()}"
        if len(content["buffers"]) != len(self.buffers):
            yield f"it has {len(content['buffers'])} buffer(s), and here are {len(self.buffers)}"
            return
        if (self.roots or self.mixers) and content["mixers"] != self.mixed():
            yield f"its mixers hold the buffers {content['mixers']}, and those here {self.mixed()}"
        for i, (keeper, saved) in enumerate(zip(self.keepers, content["buffers"])):
            yield from keeper.differences(f"buffer {i}" if self.buffers[1:] else "the buffer", saved)


def _changed(node: Any) -> set[str]:
    return node._fb_changed() if isinstance(node, Pipe) else set()


def _assignable(node: Any) -> set[str]:
    return {name for name, setting in settings_of(type(node)).items() if not setting.fixed}


def _without(settings: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _values(node: Any, names: set[str]) -> dict[str, Any]:
    """Those of these settings that are plain values. Functions and limits are the program's to set again."""
    settings = settings_of(type(node))
    values = {name: settings[name].in_effect(node) for name in sorted(names) if name in settings}
    return {name: value for name, value in values.items() if isinstance(value, int | float | tuple | list | None)}


def _unsaved(node: Any) -> str | None:
    kind = type(node)
    if not isinstance(node, Pipe):
        if isinstance(node, ReplayBuffer | Mixer) and (hasattr(kind, "state_dict") or hasattr(kind, "get_state")):
            return f"the state that {kind.__name__} adds to its base class; put that in extra"
        return None
    overrides = {name for name in ("get_state", "state_dict", "reset", "load_state_dict") if _is_users(kind, name)}
    if overrides and "reset" not in overrides and not isinstance(node, Module):
        return f"the state of {kind.__name__}, since a load gives it to reset(state) alone; extend that and get_state"
    return node._fb_unsaved()


def _is_users(kind: type, method: str) -> bool:
    return hasattr(kind, method) and not getattr(kind, method).__module__.startswith("fastrl_buffers.")


def _depth(node: Any) -> int:
    """Larger than that of all that is upstream."""
    return len(graph_of(node))


def _may_have_threads(node: Any) -> bool:
    return isinstance(node, BaseNode) and not isinstance(node, Pipe) and getattr(node, "num_workers", 1) != 0


def _is_foreign_stage(node: Any) -> bool:
    """torchdata's nodes make others inside them when they start."""
    inner = type(node).__module__.startswith("torchdata.") and type(node).__name__.startswith("_")
    return isinstance(node, BaseNode) and not inner
