"""`Pipe`, the base class of every stage."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from time import perf_counter
from types import MethodType
from typing import Any, ClassVar, Self, TypeVar

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe
from torchdata.nodes import BaseNode

from ..system import processes
from ..system.processes import LoaderWorker
from . import timers
from .dataloader import PipeAsDataPipe, loader_worker
from .graph import GRAPH_TYPES, GraphNode, graph_of, upstream
from .layout import Arrays, as_item
from .private_apis import stop_threads
from .settings import HasSettings, warn_if_stray

T = TypeVar("T")
State = dict[str, Any]
_NO_SOURCE: Any = object()


class Pipe(GraphNode, HasSettings):
    """A stage of a graph. Subclass it and write `next()`, pulling from `self.source`:

        class ClipReward(fb.Pipe):
            def next(self):
                steps = next(self.source)
                return steps.clone(False).set("reward", steps["reward"].clamp(-1, 1))

    The source is another pipe, a torchdata node, or any iterable of TensorDicts. A stage with state of
    its own extends `get_state` and `reset`, and one that holds a resource extends `close`. This class's
    private names all begin with `_fb_`, so a subclass may use any other.
    """

    _fb_shown: ClassVar[tuple[str, ...]] = ()  # The attributes that the repr lists.
    _fb_in_checkpoint: ClassVar[bool] = True  # Whether a checkpoint lists it among the graph's stages.
    _fb_timed: ClassVar[bool] = True  # Whether it has a scope of its own in the timers.
    _fb_steps_envs: ClassVar[bool] = False  # If so, it counts their rows in `steps`.
    _fb_threaded: ClassVar[bool] = False  # Whether another thread pulls from its source.
    _fb_emitted, _fb_timed_items, _fb_seconds = 0, 0, 0.0  # For its view. The last two count while timers run.
    _fb_process: processes.Process | None = None  # Where it last ran.
    _fb_names = 0  # How many attributes it had when their names were last looked at.
    _fb_checkpoints: Mapping[Path, Path] = {}  # By folder, its newest checkpoint at this pipe's last save or load.
    source: Any = None
    _fb_ready = _fb_starting = _fb_halted = _fb_closed = False

    def __init__(self, source: Iterable[Any] = _NO_SOURCE) -> None:
        super().__init__()
        self._fb_ready, self._fb_process = False, processes.current
        if source is _NO_SOURCE:
            return
        if isinstance(source, Mapping | str) or not isinstance(source, Iterable):
            raise TypeError(
                f"source must be a pipe or an iterable of TensorDicts, not {type(source).__name__}; "
                "put a single TensorDict in a list, and an env in a GymStepper"
            )
        source = source.pipe if isinstance(source, PipeIterator) else source
        if isinstance(source, Pipe) and type(source).__iter__ is not Pipe.__iter__:
            warnings.warn(
                f"{type(source).__name__} overrides __iter__, but stages pull from it through next(); override that",
                stacklevel=3,
            )
        from .iterable_source import _IterableSource  # It is a Pipe too, so its module imports this one.

        self.source = source if isinstance(source, BaseNode) else _IterableSource(source)

    def next(self) -> TensorDictBase:
        """Returns the next item, or raises StopIteration."""
        raise NotImplementedError(f"{type(self).__name__} must define next(), which pulls from self.source")

    def __iter__(self) -> Iterator[TensorDictBase]:
        return PipeIterator(self)

    def __next__(self) -> TensorDictBase:
        return _advance(self, self.next)

    def _fb_inputs(self) -> list[Any]:
        return [] if self.source is None else [self.source]

    def _fb_settings(self) -> dict[str, Any]:
        """The settings that a graph must share with the saved one. Their keys are part of the checkpoint format."""
        return {}

    def _fb_changed(self) -> set[str]:
        """The settings that may differ from those that it was built with. A checkpoint restores them."""
        return set(self._fb_assigned)

    def _fb_unsaved(self) -> str | None:
        """What a checkpoint cannot carry of this stage, and the remedy."""
        return None

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Before its first item in a DataLoader's worker. A source sees to it that no other repeats its items."""

    def _fb_look_around(self) -> None:
        """Before an item, if the pipe is in another process or has new attributes."""
        if self._fb_process is not processes.current:
            if (worker := loader_worker()) is not None:
                self._fb_enter_worker(worker)
            self._fb_process = processes.current
        names, known = list(vars(self)), self._fb_names
        self._fb_names = len(names) + ("_fb_names" not in names)
        for name in names[known:]:
            warn_if_stray(self, name)

    def _fb_start(self) -> None:
        """torchdata's reset on first use, kept from reaching a source that may be running already."""
        if self._fb_closed or self._fb_halted:
            raise RuntimeError(f"this {type(self).__name__} is closed; build a new one")
        self._fb_starting = True
        try:
            self.reset(None)
        finally:
            self._fb_starting = False
        self._fb_ready = True

    def reset(self, initial_state: State | None = None) -> None:
        """Restarts the graph, or takes it back to a `state_dict()`. RNGs and episode ids go on."""
        super().reset(initial_state)
        if self.source is not None and not self._fb_starting:
            self.source.reset(None if initial_state is None else initial_state["source"])
        self._fb_ready = not (self._fb_closed or self._fb_starting)

    def get_state(self) -> State:
        """What `reset` needs to continue from here. Later steps do not change it."""
        return {"source": None if self.source is None else self.source.state_dict()}

    def state_dict(self) -> State:
        """`get_state()`, of a graph that is started first if need be."""
        if not (self._fb_ready or self._fb_closed or self._fb_halted):
            self._fb_start()
        return self.get_state()

    def close(self) -> None:
        """Releases everything upstream, through foreign nodes too. Buffers are left alone."""
        if not self._fb_closed:
            self._fb_closed, self._fb_ready = True, False
            for node in upstream(self, lambda node: not isinstance(node, Pipe))[1:]:
                stop_threads(node)
                if isinstance(node, GRAPH_TYPES) and hasattr(node, "close"):
                    node.close()

    def _fb_halt(self) -> None:
        """Before a close: makes the graph refuse further items, so that a thread that is inside it soon leaves."""
        for node in graph_of(self):
            if isinstance(node, Pipe):
                node._fb_halted, node._fb_ready = True, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def find(self, cls: type[T]) -> T | None:
        """The nearest stage of this class, from this one upstream, or None."""
        return next((node for node in graph_of(self) if isinstance(node, cls)), None)

    def as_datapipe(self) -> IterDataPipe:
        """This pipe as a torch `IterDataPipe`. Like the pipe, it continues where it stopped."""
        return PipeAsDataPipe(self)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name.lstrip('_')}={getattr(self, name)!r}" for name in self._fb_shown)
        source = repr(self.source) if isinstance(self.source, Pipe) else type(self.source).__name__
        return f"{'' if self.source is None else f'{source} -> '}{type(self).__name__}({settings})"


def _advance(pipe: Pipe, make: Callable[[], T]) -> T:
    """The pipe's next item, from `make`, counted and timed."""
    if not pipe._fb_ready:
        pipe._fb_start()
    if pipe._fb_process is not processes.current or pipe._fb_names != len(pipe.__dict__):
        pipe._fb_look_around()
    if timers.running is None or not pipe._fb_timed:
        item = make()
    else:
        start = perf_counter()
        item = timers.within(type(pipe).__name__, make)
        pipe._fb_seconds, pipe._fb_timed_items = pipe._fb_seconds + perf_counter() - start, pipe._fb_timed_items + 1
    pipe._fb_emitted += 1
    return item


class ArrayPipe(Pipe):
    """A stage that works on arrays. They become a TensorDict, unless the next stage takes them through `pull`."""

    def _fb_next_arrays(self) -> Arrays | TensorDictBase:
        raise NotImplementedError

    def next(self) -> TensorDictBase:
        return as_item(self._fb_next_arrays())


# As they are before anyone patches them: a user's method is owed TensorDicts.
_NEXT, _ADVANCE = ArrayPipe.next, Pipe.__next__


def is_not_overridden(owner: Any, name: str, ours: Any) -> bool:
    """Whether the owner's method of that name is this function of ours."""
    return getattr(owner, name, None) == MethodType(ours, owner)


def pull(source: Any) -> Any:
    """`next(source)`, for a caller that takes `Arrays` too."""
    if is_not_overridden(source, "next", _NEXT) and type(source).__next__ is _ADVANCE:
        return _advance(source, source._fb_next_arrays)
    return next(source)


class PipeIterator(Iterator[TensorDictBase]):
    """A pipe's iterator has no `close`, which `yield from` would call when a loop breaks."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe

    def __next__(self) -> TensorDictBase:
        return next(self.pipe)
