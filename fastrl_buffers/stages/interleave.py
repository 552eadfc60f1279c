"""Interleave, and the base that it shares with `concat`. Both join several step streams into one."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..core.pipe import Pipe, State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.spec import Spec, joined, require_stream, spec_of
from ..core.steps import OrderedPipe, StepReader
from ..core.tasks import Tasks, join_tasks, renumbered, task_count

# JoinedSources: the base of the stages that make one stream of several.


class JoinedSources(Pipe):
    """It adds the ids that a source lacks. `tasks` has the text of each `task_index` in the joint stream."""

    tasks: Tasks
    _fb_separates_lanes = False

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
        places = [(i, len(sources)) if self._fb_separates_lanes else (0, 1) for i in range(len(sources))]
        self._lanes = [SourceLanes(source, *place, type(self).__name__) for source, place in zip(sources, places)]
        self._turn = 0  # The index of the source to pull from next.
        self.tasks = {}
        specs = [lanes.spec for lanes in self._lanes]
        if len({spec.kind for spec in specs} - {None}) > 1:
            raise ValueError(f"{type(self).__name__} cannot join merged rows with single steps; merge after it")
        self._task_changes = [join_tasks(self.tasks, dict(spec.tasks or {})) for spec in specs]
        self._task_counts = [len(spec.tasks or ()) for spec in specs]

    @derived
    def spec(self) -> Spec:
        return joined([lanes.spec for lanes in self._lanes]).replace(tasks=self.tasks or None)

    def _pull_from(self, number: int, want: Want) -> Rows | None:
        """Returns the next rows of one source, with the joint stream's `task_index`, or None if it has ended."""
        try:
            rows = self._lanes[number].pull(want)
        except StopIteration:
            return None
        if "task_index" not in rows.layout.positions:
            return rows
        if (count := task_count(self._lanes[number])) != self._task_counts[number]:
            self._task_changes[number] = join_tasks(self.tasks, dict(self._lanes[number].spec.tasks or {}))
            self._task_counts[number] = count
        if self._task_changes[number]:
            return rows.with_own_columns(renumbered({"task_index": rows["task_index"]}, self._task_changes[number]))
        return rows

    def _fb_inputs(self) -> list[Any]:
        return list(self._lanes)

    def get_state(self) -> State:
        return {"sources": [source.state_dict() for source in self._lanes], "turn": self._turn}

    def reset(self, initial_state: State | None = None) -> None:
        states = initial_state["sources"] if initial_state else [None] * len(self._lanes)
        if len(states) != len(self._lanes):
            raise ValueError(
                f"the state is of {len(states)} sources, but this {type(self).__name__} has {len(self._lanes)}"
            )
        if not self._fb_starting:
            for source, state in zip(self._lanes, states):
                source.reset(state)
        self._turn = initial_state["turn"] if initial_state else 0
        super().reset(None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}([{', '.join(repr(lanes.source) for lanes in self._lanes)}])"


class SourceLanes(OrderedPipe):
    """Renumbers the lanes of source number `index`, of `count` sources."""

    _fb_timed = False
    _fb_in_checkpoint = False

    def __init__(self, source: Iterable[Any], index: int, count: int, owner: str) -> None:
        super().__init__(source)
        self._source_index = index
        self._source_count = count
        require_stream(owner, spec_of(self.source), in_time_order=False)
        self._reader = StepReader(owner)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        rows = self._reader.pull(self.source, want)
        if self._source_count == 1:
            return rows
        env_id = rows.numpy("env_id") if rows.layout.device_or_none is None else rows["env_id"]
        return rows.with_own_columns({"env_id": env_id * self._source_count + self._source_index})


# The stage


class Interleave(JoinedSources):
    """Takes an item from each source in turn, until all have ended.

    Lanes are kept apart: lane `e` of source `i` becomes `e * len(sources) + i`, so `env_id % len(sources)` gives
    the source's index. Ids that a source lacks are added. `task_index` is renumbered by the tasks' text, which `tasks`
    has.
    """

    _fb_separates_lanes = True

    def pull(self, want: Want = ONE_STEP) -> Rows:
        for _ in self._lanes:
            turn, self._turn = self._turn, (self._turn + 1) % len(self._lanes)
            if (rows := self._pull_from(turn, ONE_STEP)) is not None:
                return rows
        raise StopIteration
