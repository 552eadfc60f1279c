"""The adapters that let a stage pull from a torchdata node, a list, a generator, a DataPipe or any other iterable."""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

from tensordict import TensorDictBase
from torch.utils.data.datapipes.iter import Shuffler
from torchdata.nodes import BaseNode, Loader

from ..system.processes import LoaderWorker
from .graph import is_foreign, upstream
from .layout import Rows
from .pipe import Pipe, PipeIterator, State, derived, next_rows
from .rows import ONE_STEP, Want
from .spec import Spec, joined, spec_of


def spec_behind(foreign: object) -> Spec:
    """Returns the spec of a pipe or a buffer, or of the pipes that a foreign node is known to pull from."""
    if isinstance(foreign, Pipe) or not isinstance(foreign, Iterable):
        return spec_of(foreign)
    nodes = upstream(foreign, through=is_foreign)
    spec = joined([spec_of(node) for node in nodes if isinstance(node, Pipe)])
    is_shuffled = spec.order != "drawn" and any(isinstance(node, Shuffler) for node in nodes)
    return spec.replace(order="shuffled") if is_shuffled else spec


class _NodeSource(Pipe):
    """Gives a torchdata node a `pull` and a `spec`. In all else, and in checkpoints, the node stands for itself."""

    _fb_timed = False

    def __init__(self, node: BaseNode) -> None:
        super().__init__()
        self._node = node

    def next(self) -> TensorDictBase:
        return next(self._node)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        return next_rows(self, _NodeSource.next).copy()

    @derived
    def spec(self) -> Spec:
        return spec_behind(self._node)

    def _fb_as_input(self) -> Any:
        return self._node

    def get_state(self) -> State:
        return self._node.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if not self._fb_starting:
            self._node.reset(initial_state)

    def __repr__(self) -> str:
        return type(self._node).__name__


class _IterableSource(Pipe):
    """Wraps an iterable as a pipe, whose position can be saved and restored.

    The position is the number of items taken. If the iterable itself pulls from nodes, as a DataPipe may, the position
    is the state of those nodes.
    """

    _fb_timed = False
    _fb_in_checkpoint = False
    iterable: Iterable[Any]

    def __init__(self, iterable: Iterable[Any]) -> None:
        super().__init__()
        self.iterable = iterable
        # The search stops at a Loader, since that resets its own graph each time it is iterated.
        nearest = upstream(self, through=lambda node: not isinstance(node, BaseNode | Loader))[1:]
        self._nodes = [node for node in nearest if isinstance(node, BaseNode)]
        self._items: Iterator[Any] | None = None
        self._count = 0  # The position.
        self._to_skip = 0  # The items that an iterator must still skip to reach a restored position.
        self._failed = False  # Whether the last call to `next` raised an exception.

    def _fb_inputs(self) -> list[Any]:
        return [self.iterable]

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        if isinstance(self.iterable, list | tuple):
            worker.warn_of_repeats(f"a {type(self.iterable).__name__}")

    def _fb_unsaved(self) -> str | None:
        frame = getattr(self.iterable, "gi_frame", None)
        if frame is None:
            return None
        for value in frame.f_locals.values():
            pipe = value.pipe if isinstance(value, PipeIterator) else value
            if isinstance(pipe, Pipe):
                return (
                    f"the {type(pipe).__name__} inside the generator {frame.f_code.co_name}, which a load runs again "
                    "from its start; write the generator as a subclass of Pipe"
                )
        return None

    @derived
    def spec(self) -> Spec:
        return spec_behind(self.iterable)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """A list cannot write to its items between two pulls, as a generator can."""
        rows = next_rows(self, _IterableSource.next)
        return rows.shared() if type(self.iterable) in (list, tuple) else rows.copy()

    def next(self) -> TensorDictBase:
        failed_before = self._failed
        self._failed = True  # Until this call succeeds.
        if self._items is None:
            self._items = self._iterate_from_position()
        try:
            while self._to_skip:
                next(self._items)
                self._to_skip -= 1
            item = next(self._items)
        except StopIteration:
            self._failed = False
            # An exception ends a generator. If the iterable made that generator, its items may not have run out.
            ended_early = failed_before and isinstance(self._items, GeneratorType) and self._items is not self.iterable
            if not ended_early:
                raise
            if not self._nodes:
                raise RuntimeError(
                    f"the source, a {type(self.iterable).__name__}, cannot go on after an exception ended its "
                    "generator; call reset() to start it again"
                ) from None
            self._items = None
            return self.next()
        self._count += 1
        self._failed = False
        return item

    def _iterate_from_position(self) -> Iterator[Any]:
        items = iter(self.iterable)
        if not self._nodes:  # Nodes keep their own position.
            next(islice(items, self._count, self._count), None)  # It skips that many items.
        return items

    def get_state(self) -> State:
        return {"count": self._count, "nodes": [node.state_dict() for node in self._nodes]}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if self._fb_starting:
            return
        if isinstance(self.iterable, Iterator):
            if initial_state is not None:
                self._skip_to(self.iterable, initial_state["count"])
            return
        for i, node in enumerate(self._nodes):
            node.reset(None if initial_state is None else initial_state["nodes"][i])
        self._items = None
        self._failed = False
        self._count = 0 if initial_state is None else initial_state["count"]

    def _skip_to(self, iterator: Iterator[Any], position: int) -> None:
        """Restores the position of an iterator, which can skip ahead but cannot go back."""
        taken = self._count - self._to_skip
        if position < taken:
            raise ValueError("source is an iterator that has passed this state; pass a fresh one, or a list")
        self._items = iterator
        self._count = position
        self._to_skip = position - taken

    def __repr__(self) -> str:
        return type(self.iterable).__name__
