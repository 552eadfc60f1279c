"""`Pipe`, the base class of every stage.

A graph is a chain of stages. Stages hand each other `Rows`, through `pull`. A user's loop gets TensorDicts, through
`next`. A class writes either method, and is given the other.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from threading import get_ident
from time import perf_counter
from types import MethodType
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe
from torchdata.nodes import BaseNode

from ..system import processes
from ..system.processes import LoaderWorker
from . import timers
from .dataloader import PipeAsDataPipe, loader_worker
from .graph import GRAPH_TYPES, GraphNode, can_repeat, graph_of, is_foreign, upstream
from .layout import rows_of
from .private_apis import stop_threads
from .rows import ONE_STEP, Rows, Want, as_item
from .settings import HasSettings, is_ours, saved_values, shown_values
from .spec import Spec, spec_of, unfit_spaces
from .tally import BUSY, ENDED, IDLE, Tally, listeners, take_and_tell

T = TypeVar("T")
P = ParamSpec("P")
State = dict[str, Any]
Pull = Callable[[Any, Want], Rows]
_NO_SOURCE: Any = object()


class derived(Generic[T]):
    """A property that is worked out whenever it is read, unless the object has been assigned a value of its own."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._function(instance)  # type: ignore[return-value]


class Pipe(GraphNode, HasSettings):
    """The base class of every stage of a graph. Subclass it and write `pull`, which takes rows from `self.source`:

        class Clip(fb.Pipe):
            def pull(self, want):
                rows = self.source.pull(want)
                return rows.replace({"reward": rows.numpy("reward").clip(-1, 1)})

    Or write `next`, which is given TensorDicts one step at a time by `next(self.source)`. The source is another pipe,
    a torchdata node, or any iterable of TensorDicts. A stage with state of its own extends `get_state` and `reset`, and
    one that holds a resource extends `close`. This class's private names are mangled or begin with `_fb_`, so a
    subclass may use any other.
    """

    source: Any = None

    # What each class of stage declares about itself.
    _fb_in_checkpoint: ClassVar[bool] = True  # Whether a checkpoint lists it among the graph's stages.
    _fb_timed: ClassVar[bool] = True  # Whether it has a scope of its own in the timers.
    _fb_steps_envs: ClassVar[bool] = False  # Whether it steps envs. If so, its `steps` counts their rows.
    _fb_way_to_end: ClassVar[str] = "give a stepper max_steps"  # The remedy, where `_fb_is_endless` is a fault.
    _fb_keeps_spaces: ClassVar[bool] = True  # Whether its `obs` and `action` are known to be like its source's.

    # Where the stage is in its life.
    _fb_ready = False  # It has been started, and is neither halted nor closed.
    _fb_starting = False  # It is inside the reset of its first use.
    _fb_halted = False  # It refuses further items, since a close is coming.
    _fb_closed = False
    _fb_tally: Tally

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        pipe = super().__new__(cls)
        pipe._fb_tally = Tally()  # Here, since a subclass need not call our constructor.
        return pipe

    def __init__(self, source: Iterable[Any] = _NO_SOURCE) -> None:
        super().__init__()
        for setting in self._fb_declared.values():  # A subclass may have assigned some before it came here.
            setting.forget(self)
        self._fb_ready = False
        if source is not _NO_SOURCE:
            self.source = _as_pipe(source)

    def __init_subclass__(cls, **options: Any) -> None:
        """Gives a class that defines one of `pull` and `next` the other, so that an override is always called."""
        super().__init_subclass__(**options)
        if cls.__iter__ is not Pipe.__iter__:
            raise TypeError(f"{cls.__name__} overrides __iter__, which other stages would not call; override next")
        if not is_ours(cls):
            cls._fb_keeps_spaces = False
        nearest = next(base for base in cls.__mro__ if vars(base).keys() & {"pull", "next"})
        if nearest is cls or not issubclass(nearest, Pipe):
            pull, take_next = vars(nearest).get("pull"), vars(nearest).get("next")
            pull = _pull_from_next(take_next) if pull is None else _checked_pull(pull)
            cls.pull = Pipe.__counted(pull)  # type: ignore[method-assign]
            if take_next is None:
                cls.next = _next_from_pull(pull)  # type: ignore[method-assign]
        if cls.__next__ is not Pipe.__next__:
            cls.pull = _pull_from_next(cls.__next__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        """Connects a new `source`. A `next` that is assigned to one pipe, as a spy is, gets its `pull` too."""
        if name[0] == "_":  # Stages assign such names at every step.
            return object.__setattr__(self, name, value)
        if name == "pull":
            raise AttributeError("pull cannot be assigned, since a loop would not call it; use a subclass, or map")
        if name == "source" and value is not None and is_ours(type(self)):
            value = _as_pipe(value)
        super().__setattr__(name, value)
        # Only a user's stage loops over its source, which `__iter__` must not take for the user's own loop.
        if name == "source" and isinstance(value, Pipe):
            if value._fb_tally.consumer is None or not is_ours(type(self)):
                value._fb_tally.consumer = self._fb_tally
        elif name == "next":
            super().__setattr__("pull", MethodType(Pipe.pull, self))

    # Giving rows

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """Returns the next Rows, or raises StopIteration. `want` says how many the caller will take."""
        return Rows.of(next(self))

    def next(self) -> TensorDictBase:
        """Returns the next item as a TensorDict, or raises StopIteration."""
        raise NotImplementedError(f"{type(self).__name__} must define pull(want) or next(), which reads self.source")

    def __iter__(self) -> Iterator[TensorDictBase]:
        """A loop goes on where the last one stopped. After the end of Epochs or a reader, it begins a new pass."""
        consumer = self._fb_tally.consumer
        is_within_a_stage = consumer is not None and consumer.activity is BUSY  # As in `for item in self.source`.
        if not is_within_a_stage and (ended := self.__ended_parts()) and can_repeat(self):
            for pipe in ended:
                pipe.reset()
        return PipeIterator(self)

    def __ended_parts(self) -> list["Pipe"]:
        """Returns this pipe if it has ended. If it has yet to start, it returns those of its sources."""
        if self._fb_tally.activity is ENDED:
            return [self]
        if self._fb_ready:
            return []
        return [part for source in self._fb_inputs() if isinstance(source, Pipe) for part in source.__ended_parts()]  # noqa: SLF001

    def __next__(self) -> TensorDictBase:
        if listeners and get_ident() in listeners:
            return take_and_tell(Pipe.__next__, self)
        tally = self._fb_tally
        if not self._fb_ready or tally.process is not processes.current:
            self._fb_wake()
        try:
            tally.activity = BUSY
            item = self.next() if timers.running is None else self.__timed(self.next)
            tally.activity = IDLE
        except BaseException as error:
            tally.activity = ENDED if isinstance(error, StopIteration) else IDLE
            raise
        if not tally.items:
            self.__note_first(item)
        tally.items += 1
        return item

    @staticmethod
    def __counted(pull: Pull) -> Any:
        """Does for `pull` what `__next__` does for `next`. To share their code would cost each step a call."""

        @functools.wraps(pull)
        def counted(self: Pipe, want: Want = ONE_STEP) -> Rows:
            if type(self).pull is not counted:  # A subclass has called this through `super()`.
                return pull(self, want)
            if want is not ONE_STEP and not isinstance(want, Want):
                raise TypeError(f"pull takes a Want, such as fb.Want(rows=4), not {want!r}")
            if listeners and get_ident() in listeners:
                return take_and_tell(counted, self, want)
            tally = self._fb_tally
            if not self._fb_ready or tally.process is not processes.current:
                self._fb_wake()
            try:
                tally.activity = BUSY
                rows = pull(self, want) if timers.running is None else self.__timed(pull, self, want)
                tally.activity = IDLE
            except BaseException as error:
                tally.activity = ENDED if isinstance(error, StopIteration) else IDLE
                raise
            if not tally.items:
                self.__note_first(rows)
            tally.items += 1
            return rows

        own: Any = counted
        own.__code__ = own.__code__.replace()  # Python tunes code to the class that it meets, so each gets a copy.
        return counted

    @derived
    def spec(self) -> Spec:
        """What the stream is. Unless a stage overrides this, it is its source's."""
        spec, unfit = spec_of(self.source), self._fb_tally.unfit_spaces
        return spec.replace(**unfit) if unfit else spec

    @property
    def _fb_unfit_spaces(self) -> Mapping[str, None]:
        return self._fb_tally.unfit_spaces

    # Composing

    def map(self, function: Callable[[TensorDictBase], Mapping[Any, Any]], **spec: Any) -> "Pipe":
        """Adds a stage that calls `function(item)`, without gradients, on a TensorDict that may hold many steps.

        The function returns the new item, or a dict of keys to set. Keywords such as `fps=10` change the `spec`.
        """
        from .functions import Map  # It is a Pipe too, so its module imports this one.

        return Map(self, function, **spec)

    def filter(self, function: Callable[[TensorDictBase], Any]) -> "Pipe":
        """Adds a stage that keeps the rows for which `function(item)` gives True. The others leave a break."""
        from .functions import Filter

        return Filter(self, function)

    def demux(
        self, branches: int, function: Callable[[TensorDictBase], Any], *, max_rows: int = 100_000
    ) -> tuple["Pipe", ...]:
        """Returns that many pipes, and gives each row to the one whose number `function(item)` gives for it.

        Rows wait until their branch takes them. If more than `max_rows` wait for one branch, the others raise.
        """
        from .functions import Demux

        return Demux(self, branches, function, max_rows).branches

    def pipe(self, stage: Callable[Concatenate[Self, P], T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Returns `stage(self, *arguments, **keywords)`, so that a graph reads in the order in which its rows flow."""
        return stage(self, *arguments, **keywords)

    def find(self, cls: type[T]) -> T | None:
        """Returns the nearest stage of class `cls`, searching from this stage upstream, or None."""
        return next((node for node in graph_of(self) if isinstance(node, cls)), None)

    def as_datapipe(self, *, share_out: bool | None = None) -> IterDataPipe:
        """Wraps this pipe as a torch `IterDataPipe`. A loop over it is a loop over the pipe.

        A DataLoader's workers share out the rows of its readers, Epochs and lists. A class of your own in the graph, or
        a DataPipe's `filter`, might do that too. Then say `share_out=True`, or False to give each worker all rows.
        """
        return PipeAsDataPipe(self, share_out)

    # State

    def reset(self, initial_state: State | None = None) -> None:
        """Restarts the graph, or restores a `state_dict()`. A restart resets neither RNGs nor episode ids."""
        super().reset(initial_state)
        self._fb_tally.resets_its_source = True
        if self.source is not None and not self._fb_starting:
            self.source.reset(None if initial_state is None else initial_state["source"])
        self._fb_ready = not (self._fb_closed or self._fb_starting)
        if self._fb_tally.activity is ENDED:
            self._fb_tally.activity = IDLE

    def get_state(self) -> State:
        """Returns the state that `reset` needs to continue from here. Later steps do not change that state."""
        return {"source": None if self.source is None else self.source.state_dict()}

    def state_dict(self) -> State:
        """Starts the graph if it has not run yet, and returns `get_state()`."""
        if not (self._fb_ready or self._fb_closed or self._fb_halted):
            self._fb_start()
        return self.get_state()

    def close(self) -> None:
        """Closes this stage and everything upstream, also beyond other libraries' nodes. Buffers stay open."""
        if self._fb_closed:
            return
        self._fb_closed, self._fb_ready = True, False
        for node in upstream(self, through=is_foreign)[1:]:  # A pipe closes its own sources.
            if is_foreign(node):
                stop_threads(node)
            if isinstance(node, GRAPH_TYPES) and hasattr(node, "close"):
                node.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in shown_values(self).items())
        own = f"{type(self).__name__}({settings})"
        if self.source is None:
            return own
        source = repr(self.source) if isinstance(self.source, Pipe) else type(self.source).__name__
        return f"{source} -> {own}"

    # Hooks that the package's own stages override.

    def _fb_inputs(self) -> list[Any]:
        if self.source is None:
            return []
        return [self.source._fb_as_input() if isinstance(self.source, Pipe) else self.source]

    def _fb_as_input(self) -> Any:
        """Returns the node that a walk of the graph finds in this one's place."""
        return self

    def _fb_settings(self) -> dict[str, Any]:
        """Returns the settings that must equal a checkpoint's for it to load. The keys are part of its format."""
        return saved_values(self)

    def _fb_changed(self) -> set[str]:
        """Returns the names of the settings that may have changed since construction. A checkpoint restores them."""
        return set(self._fb_assigned)

    def _fb_is_endless(self) -> bool:
        """Whether this source is known never to end."""
        return False

    def _fb_unsaved(self) -> str | None:
        """Describes any state of this stage that a checkpoint cannot hold, with the remedy."""
        return None

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Runs before the first item in a DataLoader's worker. Here a source keeps workers from repeating items."""

    # Starting and stopping.

    def _fb_wake(self) -> None:
        """Runs before the first item, and before the first in each other process."""
        if not self._fb_ready:
            self._fb_start()
        tally = self._fb_tally
        if tally.is_from_another_process:
            worker = loader_worker()
            if worker is not None:
                self._fb_enter_worker(worker)
                tally.visits.note(worker, tally.items)
            tally.process = processes.current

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

    def _fb_halt(self) -> None:
        """Makes the whole graph refuse further items, so that a thread inside it leaves soon and a close can follow."""
        self._fb_halted, self._fb_ready = True, False
        for node in upstream(self, through=is_foreign)[1:]:
            if isinstance(node, Pipe):
                node._fb_halt()

    def __timed(self, method: Callable[..., T], *arguments: Any) -> T:
        if not self._fb_timed:
            return method(*arguments)
        start, tally = perf_counter(), self._fb_tally
        result = timers.within(type(self).__name__, method, *arguments)
        tally.seconds += perf_counter() - start
        tally.timed_items += 1
        return result

    def __note_first(self, item: Any) -> None:
        """Notes which of its source's spaces its rows do not fit."""
        if self._fb_keeps_spaces:
            return
        with suppress(TypeError, ValueError):  # An item that a user's loop gets may be anything.
            self._fb_tally.unfit_spaces = dict.fromkeys(unfit_spaces(spec_of(self), rows_of(item).layout))


class PipeIterator(Iterator[TensorDictBase]):
    """The iterator of a pipe. Unlike the pipe it has no `close`, which `yield from` would call when a loop breaks."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe

    def __next__(self) -> TensorDictBase:
        return next(self.pipe)


def _as_pipe(source: Iterable[Any]) -> Pipe:
    """Checks a stage's `source`, and wraps it unless it is a pipe."""
    from .iterable_source import _IterableSource, _NodeSource

    if isinstance(source, Mapping | str) or not isinstance(source, Iterable):
        raise TypeError(
            f"source must be a pipe or an iterable of TensorDicts, not {type(source).__name__}; "
            "put a single TensorDict in a list, and an env in a GymStepper"
        )
    if isinstance(source, list | tuple) and source and isinstance(source[0], BaseNode):
        raise TypeError(
            "source must be one pipe, not a list of them; Interleave joins several, and a Checkpointer takes the "
            "others as also=[...]"
        )
    if isinstance(source, Pipe | PipeIterator):
        return source if isinstance(source, Pipe) else source.pipe
    return _NodeSource(source) if isinstance(source, BaseNode) else _IterableSource(source)


# Pairing `pull` with `next`


def next_rows(pipe: Pipe, take_next: Callable[[Any], Any]) -> Rows:
    """Returns the first item with rows that `take_next(pipe)` gives, checked, and not copied."""
    tally = pipe._fb_tally
    while True:
        rows = rows_of(take_next(pipe), tally.layout)
        if rows.count:
            tally.layout = rows.layout
            return rows


def _pull_from_next(take_next: Any) -> Any:
    """A user's items are copied, since their code may write to the same tensors again."""
    copies = not is_ours(take_next)

    def pull(self: Pipe, want: Want = ONE_STEP) -> Rows:
        rows = next_rows(self, take_next)
        return self._fb_tally.copies.copy_of(rows) if copies else rows

    return pull


def _next_from_pull(pull: Pull) -> Any:
    def next(self: Pipe) -> TensorDictBase:
        return as_item(pull(self, ONE_STEP))

    return next


def _checked_pull(pull: Any) -> Pull:
    """A user's stage may keep the Rows that it returns, so a TensorDict of them must be a copy."""
    if is_ours(pull):
        return pull
    try:
        inspect.signature(pull).bind(None, ONE_STEP)
    except TypeError:
        raise TypeError("a stage's pull must be a method pull(self, want); give anything else another name") from None

    @functools.wraps(pull)
    def checked(self: Pipe, want: Want) -> Rows:
        rows = pull(self, want)
        if type(rows) is not Rows:
            raise TypeError(
                f"{type(self).__name__}.pull must return Rows, not {type(rows).__name__}; fb.Rows.of(item) makes them"
            )
        return rows if rows.is_shared else rows.shared()

    return checked
