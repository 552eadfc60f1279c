"""Interleave: joins several step streams into one."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase

from ..core.layout import to_tensordict
from ..core.pipe import Pipe, State
from ..core.steps import OrderedPipe, StepReader


class Interleave(Pipe):
    """Takes an item from each source in turn, until all have ended.

    Lanes are kept apart: lane `e` of source `i` becomes `e * len(sources) + i`, so `env_id % len(sources)` gives
    the source's index. Ids that a source lacks are added.
    """

    def __init__(self, sources: Iterable[Iterable[Any]]) -> None:
        super().__init__()
        if isinstance(sources, Pipe | Mapping) or not isinstance(sources, Iterable):
            raise TypeError(f"sources must be a list of pipes or iterables, not {type(sources).__name__}")
        sources = list(sources)
        if not sources or any(
            isinstance(source, Mapping | str) or not isinstance(source, Iterable) for source in sources
        ):
            raise TypeError("sources must be a list of one or more pipes, or of iterables of TensorDicts")
        if len({id(source) for source in sources}) < len(sources):
            raise ValueError("sources must differ, but one is given twice; build a stream for each")
        self._lanes = [_Lanes(source, i, len(sources)) for i, source in enumerate(sources)]
        self._turn = 0  # The index of the source to pull from next.

    def _fb_inputs(self) -> list[Any]:
        return list(self._lanes)

    def next(self) -> TensorDictBase:
        for _ in self._lanes:
            source = self._lanes[self._turn]
            self._turn = (self._turn + 1) % len(self._lanes)
            item = next(source, None)
            if item is not None:
                return item
        raise StopIteration

    def get_state(self) -> State:
        return {"sources": [source.state_dict() for source in self._lanes], "turn": self._turn}

    def reset(self, initial_state: State | None = None) -> None:
        states = initial_state["sources"] if initial_state else [None] * len(self._lanes)
        if len(states) != len(self._lanes):
            raise ValueError(f"the state is of {len(states)} sources, but this Interleave has {len(self._lanes)}")
        if not self._fb_starting:
            for source, state in zip(self._lanes, states):
                source.reset(state)
        self._turn = initial_state["turn"] if initial_state else 0
        super().reset(None)

    def __repr__(self) -> str:
        return f"Interleave([{', '.join(repr(lanes.source) for lanes in self._lanes)}])"


class _Lanes(OrderedPipe):
    """Renumbers the lanes of source number `index`, of an Interleave's `count` sources."""

    _fb_timed = False
    _fb_in_checkpoint = False

    def __init__(self, source: Iterable[Any], index: int, count: int) -> None:
        super().__init__(source)
        self._source_index = index
        self._source_count = count
        self._reader = StepReader("Interleave")

    def next(self) -> TensorDictBase:
        _, rows = self._reader.pull(self.source)
        leaves = rows.leaves()
        leaves["env_id"] = leaves["env_id"] * self._source_count + self._source_index
        return to_tensordict(leaves, (rows.count,), rows.layout.device_or_none)
