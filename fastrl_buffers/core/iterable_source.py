"""The adapter that lets a stage pull from a list, a generator, a DataPipe or any other iterable."""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

from tensordict import TensorDictBase
from torchdata.nodes import BaseNode, Loader

from ..system.processes import LoaderWorker
from .graph import upstream
from .pipe import Pipe, PipeIterator, State


class _IterableSource(Pipe):
    """Any iterable as a pipe. If it draws from nodes, as a DataPipe may, its position is theirs."""

    _fb_timed = _fb_in_checkpoint = False

    def __init__(self, iterable: Iterable[Any]) -> None:
        super().__init__()
        self.iterable = iterable
        # A Loader resets its own graph each time it is iterated.
        found = upstream(self, lambda node: not isinstance(node, BaseNode | Loader))
        self._nodes = [node for node in found[1:] if isinstance(node, BaseNode)]
        self._items: Iterator[Any] | None = None
        self._count = self._owed = 0  # The place, and the items to skip to get there.
        self._failed = False

    def _fb_inputs(self) -> list[Any]:
        return [self.iterable]

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        if isinstance(self.iterable, list | tuple):
            worker.warn_of_repeats(f"a {type(self.iterable).__name__}")

    def _fb_unsaved(self) -> str | None:
        if (frame := getattr(self.iterable, "gi_frame", None)) is None:
            return None
        inside = [value.pipe if isinstance(value, PipeIterator) else value for value in frame.f_locals.values()]
        if hidden := [type(value).__name__ for value in inside if isinstance(value, Pipe)]:
            return (
                f"the {hidden[0]} inside the generator {frame.f_code.co_name}, which a load runs again from its start; "
                "write the generator as a subclass of Pipe"
            )
        return None

    def next(self) -> TensorDictBase:
        failed, self._failed = self._failed, True
        if self._items is None:
            items, skipped = iter(self.iterable), 0 if self._nodes else self._count
            next(islice(items, skipped, skipped), None)
            self._items = items
        try:
            while self._owed:
                next(self._items)
                self._owed -= 1
            item = next(self._items)
        except StopIteration:
            self._failed = False
            if not (failed and isinstance(self._items, GeneratorType)) or self._items is self.iterable:
                raise
            if not self._nodes:
                raise RuntimeError(
                    f"the source, a {type(self.iterable).__name__}, cannot go on after an exception ended its "
                    "generator; call reset() to start it again"
                ) from None
            self._items = None
            return self.next()
        self._count, self._failed = self._count + 1, False
        return item

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if self._fb_starting:
            return
        if isinstance(self.iterable, Iterator):  # It cannot go back, only skip ahead.
            if initial_state is not None:
                if initial_state["count"] < self._count - self._owed:
                    raise ValueError("source is an iterator that has passed this state; pass a fresh one, or a list")
                self._owed += initial_state["count"] - self._count
                self._items, self._count = self.iterable, initial_state["count"]
            return
        for i, node in enumerate(self._nodes):
            node.reset(None if initial_state is None else initial_state["nodes"][i])
        self._items, self._failed = None, False
        self._count = 0 if initial_state is None else initial_state["count"]

    def get_state(self) -> State:
        return {"count": self._count, "nodes": [node.state_dict() for node in self._nodes]}

    def __repr__(self) -> str:
        return type(self.iterable).__name__
