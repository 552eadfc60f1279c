"""The adapters that let a stage pull from a torchdata node, a list, a generator, a DataPipe or any other iterable."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any

from tensordict import TensorDictBase
from torch.utils.data.datapipes.iter import Shuffler
from torchdata.nodes import BaseNode, Loader

from ..system.processes import LoaderWorker
from .graph import graph_of, is_foreign, upstream
from .leaves import copied
from .pipe import Pipe, State, derived, next_rows
from .rows import ONE_STEP, Rows, Want
from .spec import Spec, joined, spec_of
from .tally import call_with_listener


def spec_behind(foreign: object) -> Spec:
    """Returns the spec of a pipe or a buffer, or of the pipes that a foreign node is known to pull from."""
    if isinstance(foreign, Pipe) or not isinstance(foreign, Iterable):
        return spec_of(foreign)
    nodes = upstream(foreign, through=is_foreign)
    spec = joined([spec_of(node) for node in nodes if isinstance(node, Pipe)])
    is_shuffled = spec.order != "drawn" and any(isinstance(node, Shuffler) for node in nodes)
    return spec.replace(order="shuffled") if is_shuffled else spec


class ForeignSource(Pipe):
    """The base of the two adapters. It hears of the pipes that its foreign object pulls from, for a save to judge.

    Attributes:
        foreign: The node or the iterable.
        hidden_kinds: The classes of the stages that it has pulled from, and that no walk of the graph finds.
        hidden_pipe: The last of those that it has pulled from itself.
        rows_inside: The rows that it has taken from the other pipes, less those that it has given.
    """

    _fb_timed = False
    foreign: Any
    hidden_kinds: frozenset[type] = frozenset()
    hidden_pipe: Pipe | None = None

    def __init__(self, foreign: Any) -> None:
        super().__init__()
        self.foreign = foreign
        self._visible = [node for node in graph_of(foreign) if isinstance(node, Pipe)]
        self._rows = [0, 0]  # Taken and given. A list is quicker to update than two attributes.

    @property
    def rows_inside(self) -> int:
        return self._rows[0] - self._rows[1]

    @derived
    def spec(self) -> Spec:
        return spec_behind(self.foreign)

    def _take(self, take: Callable[[Any], Any], argument: Any) -> Any:
        """Returns the item that `take(argument)` gets from the foreign object."""
        if type(self.foreign) in (list, tuple):
            return take(argument)
        item = call_with_listener(self._hear, take, argument)
        if self._visible:
            self._rows[1] += _count_rows(item)
        return item

    def _hear(self, pipe: Pipe, item: Any) -> None:
        for visible in self._visible:
            if pipe is visible:
                self._rows[0] += _count_rows(item)
                return
        if pipe is not self.hidden_pipe:
            self.hidden_kinds |= set(map(type, graph_of(pipe)))
            self.hidden_pipe = pipe

    def __repr__(self) -> str:
        return type(self.foreign).__name__


def _count_rows(item: Any) -> int:
    if type(item) is Rows:
        return item.count
    return item.batch_size[0] if isinstance(item, TensorDictBase) and item.batch_size else 1


class _NodeSource(ForeignSource):
    """Gives a torchdata node a `pull` and a `spec`. In all else, and in checkpoints, the node stands for itself."""

    def next(self) -> TensorDictBase:
        return self._take(next, self.foreign)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        return self._fb_tally.copies.copy_of(next_rows(self, _NodeSource.next))

    def _fb_as_input(self) -> Any:
        return self.foreign

    def get_state(self) -> State:
        return self.foreign.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if not self._fb_starting:
            self.foreign.reset(initial_state)


@dataclass(slots=True)
class _Progress:
    """What changes with each item. A stage's own attributes are too slow to assign that often."""

    count: int = 0  # The position.
    has_failed: bool = False  # Whether the last call to `next` raised an exception.


class _IterableSource(ForeignSource):
    """Wraps an iterable as a pipe, whose position can be saved and restored.

    The position is the number of items taken. If the iterable itself pulls from nodes, as a DataPipe may, the position
    is the state of those nodes.
    """

    _fb_in_checkpoint = False

    def __init__(self, iterable: Iterable[Any]) -> None:
        super().__init__(iterable)
        # The search stops at a Loader, since that resets its own graph each time it is iterated.
        nearest = upstream(self, through=lambda node: not isinstance(node, BaseNode | Loader))[1:]
        self._nodes = [node for node in nearest if isinstance(node, BaseNode)]
        self._items: Iterator[Any] | None = None
        self._progress = _Progress()
        self._to_skip = 0  # The items that an iterator must still skip to reach a restored position.
        self._has_ended = False  # If so, a new iterator would begin a new pass of the nodes.
        self._is_another_workers = False

    def _fb_inputs(self) -> list[Any]:
        return [self.foreign]

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """To divide a list's items would cut its lanes apart, so the first worker reads all of them."""
        if isinstance(self.foreign, list | tuple) and worker.takes_a_share_of(f"a {type(self.foreign).__name__}"):
            self._is_another_workers = worker.number > 0

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """A list cannot write to its items between two pulls, as a generator can."""
        rows = next_rows(self, _IterableSource._next_item)
        return rows.shared() if type(self.foreign) in (list, tuple) else self._fb_tally.copies.copy_of(rows)

    def next(self) -> TensorDictBase:
        """A list's items are copied, since a stage may change what it is given."""
        item = self._next_item()
        return copied(item) if type(self.foreign) in (list, tuple) else item

    def _next_item(self) -> Any:
        if self._is_another_workers or (self._has_ended and self._items is None):
            raise StopIteration
        return self._take(_IterableSource._advance, self)

    def _advance(self) -> Any:
        failed_before = self._progress.has_failed
        self._progress.has_failed = True  # Until this call succeeds.
        if self._items is None:
            self._items = self._iterate_from_position()
        try:
            while self._to_skip:
                next(self._items)
                self._to_skip -= 1
            item = next(self._items)
        except StopIteration:
            self._progress.has_failed = False
            # An exception ends a generator. If the iterable made that generator, its items may not have run out.
            ended_early = failed_before and isinstance(self._items, GeneratorType) and self._items is not self.foreign
            if not ended_early:
                self._has_ended = True
                raise
            if not self._nodes:
                raise RuntimeError(
                    f"the source, a {type(self.foreign).__name__}, cannot go on after an exception ended its "
                    "generator; call reset() to start it again"
                ) from None
            self._items = None
            return self._advance()
        self._progress.count += 1
        self._progress.has_failed = False
        return item

    def _iterate_from_position(self) -> Iterator[Any]:
        items = iter(self.foreign)
        if not self._nodes:  # Nodes keep their own position.
            next(islice(items, self._progress.count, self._progress.count), None)  # It skips that many items.
        return items

    def get_state(self) -> State:
        nodes = [node.state_dict() for node in self._nodes]
        return {"count": self._progress.count, "nodes": nodes, "ended": self._has_ended and bool(nodes)}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if self._fb_starting:
            return
        self._rows = [0, 0]
        self._has_ended = bool(initial_state and initial_state.get("ended"))
        if isinstance(self.foreign, Iterator) and not self._nodes:
            if initial_state is not None:
                self._skip_to(self.foreign, initial_state["count"])
            return
        for i, node in enumerate(self._nodes):
            node.reset(None if initial_state is None else initial_state["nodes"][i])
        self._items = None
        self._progress.has_failed = False
        self._progress.count = 0 if initial_state is None else initial_state["count"]

    def _skip_to(self, iterator: Iterator[Any], position: int) -> None:
        """Restores the position of an iterator, which can skip ahead but cannot go back."""
        taken = self._progress.count - self._to_skip
        if position < taken:
            raise ValueError("source is an iterator that has passed this state; pass a fresh one, or a list")
        self._items = iterator
        self._progress.count = position
        self._to_skip = position - taken
