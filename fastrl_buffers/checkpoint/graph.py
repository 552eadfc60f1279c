"""What a checkpoint is taken of: pipes, and the buffers and mixers that they use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchdata.nodes import BaseNode, Loader

from .._layout import Layout
from ..envs.base import Stepper
from ..pipe import Pipe, graph_of, stop_threads
from ..replay.buffer import ReplayBuffer
from ..replay.mixer import Mixer
from ..stages.prefetch import Prefetch
from ..stages.replay import Batches, ExperienceReplay, Store
from . import buffers
from .buffers import Contents

_MISSING = "missing"


def _distinct(values: list[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


class Graph:
    def __init__(self, target: Any) -> None:
        given = list(target) if isinstance(target, list | tuple) else [target]
        for each in given:
            if not isinstance(each, BaseNode | Loader | ReplayBuffer | Mixer):
                raise TypeError(
                    f"pipe_or_buffer must be a pipe, a buffer, a Mixer or a list of these, not {type(each).__name__}; "
                    "the path comes second"
                )
        self.roots = [each for each in given if isinstance(each, BaseNode | Loader)]
        self.nodes = _distinct([node for root in self.roots for node in graph_of(root)])
        for node in self.nodes:
            if isinstance(node, Loader) and node not in self.roots:
                raise TypeError("a Loader inside a graph hides the state of its source; give the next stage its root")
            if isinstance(node, ExperienceReplay | Store | Batches) and not isinstance(
                node.buffer, ReplayBuffer | Mixer
            ):
                raise TypeError(f"a {type(node.buffer).__name__} cannot be saved; use a ReplayBuffer or a Mixer")
            if isinstance(node, Pipe) and node._closed:
                raise RuntimeError(f"this {type(node).__name__} is closed; save and load before the graph is closed")
        held = [value for node in self.nodes for value in getattr(node, "__dict__", {}).values()] + given
        held += [member for value in held if type(value) in (list, tuple) for member in value[:64]]
        self.mixers: list[Mixer] = _distinct([value for value in held if isinstance(value, Mixer)])
        held += [buffer for mixer in self.mixers for buffer in mixer.buffers]
        self.buffers: list[ReplayBuffer] = _distinct([value for value in held if isinstance(value, ReplayBuffer)])

    def stages(self) -> list[dict[str, Any]]:
        """Each stage's kind and settings, sources first."""
        return [
            {"kind": type(node).__name__} | (node._settings() if isinstance(node, Pipe) else {})
            for node in reversed(self.nodes)
            if (node._fixed is not None if isinstance(node, Pipe) else _is_foreign_stage(node))
        ]

    def mixed(self) -> list[list[int]]:
        return [[self.buffers.index(buffer) for buffer in mixer.buffers] for mixer in self.mixers]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No Prefetch pulls meanwhile. The outermost is stopped first, since it may be waiting for the others."""
        with ExitStack() as stack:
            for node in self.nodes:
                if isinstance(node, Prefetch):
                    stack.enter_context(node._pause())
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No thread or process uses a buffer meanwhile. All take the locks in one order."""
        with ExitStack() as stack:
            for buffer in sorted(self.buffers, key=lambda each: (str(getattr(each._arena, "path", "")), id(each))):
                stack.enter_context(buffer._arena.threads)
                stack.enter_context(buffer._arena.processes)
            yield

    def _stop(self) -> None:
        """Ends the threads that read ahead, before a `reset`."""
        for node in self.nodes:
            if isinstance(node, Prefetch):
                node._stop()
            stop_threads(node)

    def get_state(self) -> dict[str, Any]:
        return {"pipes": [root.state_dict() for root in self.roots], "mixers": [m._get_state() for m in self.mixers]}

    def reset(self, state: dict[str, Any]) -> None:
        for mixer, own in zip(self.mixers, state["mixers"]):
            mixer._reset(own)
        for root, own in zip(self.roots, state["pipes"]):
            (root.load_state_dict if isinstance(root, Loader) else root.reset)(own)

    def install(self, contents: list[Contents]) -> None:
        with self.locked():
            for each in contents:
                each.install()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """For an `install` and a `reset`. A Loader only takes note of a state, and needs no undoing."""
        pipes = [root for root in self.roots if not isinstance(root, Loader)]
        for root in pipes:
            root.state_dict()  # It starts torchdata's threads, which `_stop` must find.
        self._stop()
        states = [(root.reset, root.state_dict()) for root in pipes]
        states += [(mixer._reset, mixer._get_state()) for mixer in self.mixers]
        attributes = [(stepper, dict(vars(stepper))) for stepper in self.steppers()]
        with self.locked():
            old = [Contents.of(buffer) for buffer in self.buffers]
        try:
            yield
        except BaseException:
            self._stop()
            self.install(old)
            try:
                for reset, state in states:
                    reset(state)
            finally:
                for stepper, own in attributes:  # A reset touches no env, so the episodes can go on.
                    stepper.__dict__.update(own)
            raise
        for contents in old:
            contents.discard()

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
            yield from _stage_differences(content["stages"], self.stages())
            if content["pipes"] != len(self.roots):
                yield f"it has {content['pipes']} pipe(s), and here are {len(self.roots)}"
        if len(content["buffers"]) != len(self.buffers):
            yield f"it has {len(content['buffers'])} buffer(s), and here are {len(self.buffers)}"
            return
        if (self.roots or self.mixers) and content["mixers"] != self.mixed():
            yield f"its mixers hold the buffers {content['mixers']}, and those here {self.mixed()}"
        for i, (buffer, saved) in enumerate(zip(self.buffers, content["buffers"])):
            name = f"buffer {i}" if self.buffers[1:] else "the buffer"
            yield from differences(name, saved["settings"], buffers.settings_of(buffer))
            if (ring := buffer._settled()) is not None and saved["layout"] is not None:
                keys = [
                    {"key": buffers.keys_of(layout)}
                    for layout in (buffers.given_layout(saved), Layout(ring.layout.fields))
                ]
                yield from differences(name, *keys)


def _may_have_threads(node: Any) -> bool:
    return isinstance(node, BaseNode | Loader) and not isinstance(node, Pipe) and getattr(node, "num_workers", 1) != 0


def _is_foreign_stage(node: Any) -> bool:
    """torchdata's nodes make others inside them when they start."""
    name = type(node).__name__
    inner = type(node).__module__.startswith("torchdata.") and (name.startswith("_") or name == "LoaderIterator")
    return isinstance(node, BaseNode | Loader) and not inner


def _stage_differences(saved: list[dict[str, Any]], here: list[dict[str, Any]]) -> Iterator[str]:
    kinds = [" -> ".join(stage["kind"] for stage in stages) or "none" for stages in (saved, here)]
    if kinds[0] != kinds[1]:
        yield "its stages are {}, and here they are {}".format(*kinds)
    else:
        for theirs, ours in zip(saved, here):
            yield from differences(ours["kind"], theirs, ours)


def differences(owner: str, saved: dict[str, Any], here: dict[str, Any]) -> Iterator[str]:
    """A setting that the saved version did not have is not compared."""
    for name, theirs in saved.items():
        yield from _differences(f"{owner}'s {name}", theirs, here.get(name))


def _differences(name: str, theirs: Any, ours: Any) -> Iterator[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.get("kind") == ours.get("kind"):
        for key in theirs if "kind" in theirs else theirs | ours:
            yield from _differences(f"{name} {key}", theirs.get(key, _MISSING), ours.get(key, _MISSING))
    elif theirs != ours:
        theirs, ours = (each.get("kind", each) if isinstance(each, dict) else each for each in (theirs, ours))
        yield f"{name} was {theirs}, and is {ours} here"
