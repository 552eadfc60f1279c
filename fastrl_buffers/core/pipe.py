"""`Pipe`, the base class of every stage, and `RowPipe`, for stages that hand each other `Rows`.

A graph is a chain of stages. Each call to `next()` on the last stage pulls items from the stages upstream of it. An
item is a TensorDict of rows.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter
from types import MethodType
from typing import Any, ClassVar, Self, SupportsIndex, TypeAlias, TypeVar

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe
from torchdata.nodes import BaseNode

from ..system import processes
from ..system.call_stack import calls_to
from ..system.processes import LoaderWorker
from . import timers
from .blocks import Block
from .dataloader import PipeAsDataPipe, loader_worker
from .graph import GRAPH_TYPES, GraphNode, graph_of, is_foreign, upstream
from .layout import Rows, as_item
from .private_apis import stop_threads
from .setting_property import HasSettings, warn_if_misspelt

T = TypeVar("T")
State = dict[str, Any]
Item: TypeAlias = Rows | TensorDictBase | Block  # What one of our stages hands to the next. See `RowPipe`.
_NO_SOURCE: Any = object()


class Pipe(GraphNode, HasSettings):
    """The base class of every stage of a graph. Subclass it and write `next()`, pulling from `self.source`:

        class ClipReward(fb.Pipe):
            def next(self):
                steps = next(self.source)
                return steps.clone(False).set("reward", steps["reward"].clamp(-1, 1))

    The source is another pipe, a torchdata node, or any iterable of TensorDicts. A stage with state of
    its own extends `get_state` and `reset`, and one that holds a resource extends `close`. This class's
    private names all begin with `_fb_`, so a subclass may use any other.
    """

    source: Any = None

    # What each class of stage declares about itself.
    _fb_shown: ClassVar[tuple[str, ...]] = ()  # The attributes that the repr lists.
    _fb_in_checkpoint: ClassVar[bool] = True  # Whether a checkpoint lists it among the graph's stages.
    _fb_timed: ClassVar[bool] = True  # Whether it has a scope of its own in the timers.
    _fb_steps_envs: ClassVar[bool] = False  # Whether it steps envs. If so, its `steps` counts their rows.
    _fb_threaded: ClassVar[bool] = False  # Whether another thread pulls from its source.

    # Where the stage is in its life.
    _fb_ready = False  # It has been started, and is neither halted nor closed.
    _fb_starting = False  # It is inside the reset of its first use.
    _fb_halted = False  # It refuses further items, since a close is coming.
    _fb_closed = False

    # Figures for the notebook view.
    _fb_emitted = 0  # The items that it has returned.
    _fb_timed_items = 0  # The items that it has returned while timers ran.
    _fb_seconds = 0.0  # The time that those items took.

    _fb_process: processes.Process | None = None  # The process in which it last ran.
    _fb_attribute_count = 0  # How many attributes it had when they were last checked for misspelt settings.
    _fb_checkpoints: Mapping[Path, Any] = {}  # By checkpoint folder, the `Place` of the graph that ends here.

    def __init__(self, source: Iterable[Any] = _NO_SOURCE) -> None:
        super().__init__()
        self._fb_ready = False
        self._fb_process = processes.current
        if source is not _NO_SOURCE:
            self.source = _as_node(source)

    def next(self) -> TensorDictBase:
        """Returns the next item, or raises StopIteration."""
        raise NotImplementedError(f"{type(self).__name__} must define next(), which pulls from self.source")

    def __iter__(self) -> Iterator[TensorDictBase]:
        return PipeIterator(self)

    def __next__(self) -> TensorDictBase:
        return _advance(self, False, None)

    def reset(self, initial_state: State | None = None) -> None:
        """Restarts the graph, or restores a `state_dict()`. A restart resets neither RNGs nor episode ids."""
        super().reset(initial_state)
        if self.source is not None and not self._fb_starting:
            self.source.reset(None if initial_state is None else initial_state["source"])
        self._fb_ready = not (self._fb_closed or self._fb_starting)

    def get_state(self) -> State:
        """Returns the state that `reset` needs to continue from here. Later steps do not change that state."""
        return {"source": None if self.source is None else self.source.state_dict()}

    def state_dict(self) -> State:
        """Starts the graph if it has not run yet, and returns `get_state()`."""
        settle_blocks()
        if not (self._fb_ready or self._fb_closed or self._fb_halted):
            self._fb_start()
        return self.get_state()

    def close(self) -> None:
        """Closes this stage and everything upstream, also beyond other libraries' nodes. Buffers stay open."""
        if self._fb_closed:
            return
        self._fb_closed, self._fb_ready = True, False
        for node in upstream(self, through=is_foreign)[1:]:  # A pipe closes its own sources.
            stop_threads(node)
            if isinstance(node, GRAPH_TYPES) and hasattr(node, "close"):
                node.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def find(self, cls: type[T]) -> T | None:
        """Returns the nearest stage of class `cls`, searching from this stage upstream, or None."""
        return next((node for node in graph_of(self) if isinstance(node, cls)), None)

    def as_datapipe(self) -> IterDataPipe:
        """Wraps this pipe as a torch `IterDataPipe`. As with the pipe, a new loop continues where the last stopped."""
        return PipeAsDataPipe(self)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name.lstrip('_')}={getattr(self, name)!r}" for name in self._fb_shown)
        own = f"{type(self).__name__}({settings})"
        if self.source is None:
            return own
        source = repr(self.source) if isinstance(self.source, Pipe) else type(self.source).__name__
        return f"{source} -> {own}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        settle_blocks()
        return super().__reduce_ex__(protocol)

    def _fb_before_change(self) -> None:
        settle_blocks()

    # Hooks that the package's own stages override.

    def _fb_settle(self, block: Block | None) -> None:
        """Does now what the stage would do with its source's block at the end of this pull. `block` is lent to it."""

    def _fb_is_between_rows(self) -> bool:
        """Whether this is a stepper that waits for its policy or its envs, so that its block can be settled."""
        return False

    def _fb_end_block(self) -> None:
        """Makes a stepper return its block after the step under way. Any thread may call it."""

    def _fb_inputs(self) -> list[Any]:
        return [] if self.source is None else [self.source]

    def _fb_settings(self) -> dict[str, Any]:
        """Returns the settings that must equal a checkpoint's for it to load. The keys are part of its format."""
        return {}

    def _fb_changed(self) -> set[str]:
        """Returns the names of the settings that may have changed since construction. A checkpoint restores them."""
        return set(self._fb_assigned)

    def _fb_unsaved(self) -> str | None:
        """Describes any state of this stage that a checkpoint cannot hold, with the remedy."""
        return None

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Runs before the first item in a DataLoader's worker. Here a source keeps workers from repeating items."""

    # Starting and stopping.

    def _fb_start(self) -> None:
        """Does the reset that torchdata requires on first use. The source is not reset, as it may be running."""
        if self._fb_closed or self._fb_halted:
            raise RuntimeError(f"this {type(self).__name__} is closed; build a new one")
        self._fb_starting = True
        try:
            self.reset(None)
        finally:
            self._fb_starting = False
        self._fb_ready = True

    def _fb_notice_changes(self) -> None:
        """Runs before an item if the pipe has moved to another process, or has been given new attributes."""
        if self._fb_process is not processes.current:
            worker = loader_worker()
            if worker is not None:
                self._fb_enter_worker(worker)
            self._fb_process = processes.current
        checked = self._fb_attribute_count
        self._fb_attribute_count = checked  # This creates the attribute, so that the next line lists it too.
        names = list(vars(self))
        self._fb_attribute_count = len(names)
        for name in names[checked:]:
            warn_if_misspelt(self, name)

    def _fb_halt(self) -> None:
        """Makes the whole graph refuse further items, so that a thread inside it leaves soon and a close can follow."""
        for node in graph_of(self):
            if isinstance(node, Pipe):
                node._fb_halted, node._fb_ready = True, False


def _as_node(source: Iterable[Any]) -> BaseNode:
    """Checks a stage's `source`, and wraps it if it is a plain iterable."""
    from .iterable_source import _IterableSource  # It is a Pipe too, so its module imports this one.

    if isinstance(source, Mapping | str) or not isinstance(source, Iterable):
        raise TypeError(
            f"source must be a pipe or an iterable of TensorDicts, not {type(source).__name__}; "
            "put a single TensorDict in a list, and an env in a GymStepper"
        )
    if isinstance(source, PipeIterator):
        source = source.pipe
    if isinstance(source, Pipe) and type(source).__iter__ is not Pipe.__iter__:
        warnings.warn(
            f"{type(source).__name__} overrides __iter__, but stages pull from it through next(); override that",
            stacklevel=4,
        )
    return source if isinstance(source, BaseNode) else _IterableSource(source)


def _advance(pipe: Any, as_rows: bool, block: Block | None) -> Any:
    """Returns the pipe's next item, from `next` or `_fb_next_rows`. It starts the pipe, and counts and times it."""
    if not pipe._fb_ready:
        pipe._fb_start()
    if pipe._fb_process is not processes.current or pipe._fb_attribute_count != len(pipe.__dict__):
        pipe._fb_notice_changes()
    if timers.running is None or not pipe._fb_timed:
        item = pipe._fb_next_rows(block) if as_rows else pipe.next()
    else:
        start = perf_counter()
        item = timers.within(type(pipe).__name__, partial(pipe._fb_next_rows, block) if as_rows else pipe.next)
        pipe._fb_seconds += perf_counter() - start
        pipe._fb_timed_items += 1
    pipe._fb_emitted += 1
    return item


def settle_blocks() -> None:
    """If called from a stepper's policy or envs, passes the finished rows of its block through the stages that pull."""
    is_settling = False
    for call in calls_to([_advance], inspect.currentframe()):  # The calls come in the order in which rows flow.
        pipe = call["pipe"]
        if pipe._fb_steps_envs:
            is_settling = pipe._fb_is_between_rows()
        if is_settling:
            pipe._fb_settle(call["block"])


class PipeIterator(Iterator[TensorDictBase]):
    """The iterator of a pipe. Unlike the pipe it has no `close`, which `yield from` would call when a loop breaks."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe

    def __next__(self) -> TensorDictBase:
        return next(self.pipe)


class RowPipe(Pipe):
    """A stage that makes its items as `Rows` where it can, in `_fb_next_rows`.

    A stage downstream that asks through `pull` gets them as they are. Every other caller gets a TensorDict.
    """

    def _fb_next_rows(self, block: Block | None) -> Item:
        """Returns the next item, which is the caller's to keep.

        If it is lent a `block`, it may put rows there. It then returns the block, or an item that follows those rows.
        """
        raise NotImplementedError

    def next(self) -> TensorDictBase:
        return as_item(self._fb_next_rows(None))


# A user's override or patch of these methods must be called, and with TensorDicts. `pull` compares with the originals.
_ORIGINAL_NEXT = RowPipe.next
_ORIGINAL_DUNDER_NEXT = Pipe.__next__


def is_not_overridden(owner: object, name: str, original: Callable[..., Any]) -> bool:
    """Whether the method `name` of `owner` is still the function `original`."""
    return getattr(owner, name, None) == MethodType(original, owner)


def pull(source: Any, block: Block | None = None) -> Any:
    """Returns `next(source)`, but through `_fb_next_rows` if the source is a `RowPipe` that no user has overridden."""
    cls = type(source)
    is_original = getattr(cls, "next", None) is _ORIGINAL_NEXT and cls.__next__ is _ORIGINAL_DUNDER_NEXT
    return _advance(source, True, block) if is_original and "next" not in source.__dict__ else next(source)
