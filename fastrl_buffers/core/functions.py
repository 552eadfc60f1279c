"""The stages that apply a user's function: `Pipe.map`, `Pipe.filter` and `Pipe.demux`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from .checks import check_callable, check_int
from .layout import checked_rows
from .lazy_item import call_on_copy
from .leaves import are_plain_leaves, as_array, as_tensor, flatten, leaves_of, overwritten
from .pipe import Pipe, State, derived
from .rows import ONE_STEP, Rows, Want
from .settings import KeptSetting, Setting
from .spec import Spec, checked_fields, spec_of
from .steps import FLAGS, IDS, OrderedPipe, StepReader
from .tally import ENDED

Function = Callable[[TensorDictBase], Any]


class Map(Pipe):
    """The stage that `Pipe.map` returns."""

    _fb_keeps_spaces = False
    function = Setting(check_callable)

    def __init__(self, source: Iterable[Any], function: Function, **spec: Any) -> None:
        super().__init__(source)
        self.function = function
        self._spec_changes = checked_fields(spec)

    @derived
    def spec(self) -> Spec:
        spec = super().spec
        if not self._spec_changes:
            return spec
        kept = {name: value for name, value in self._spec_changes.items() if name not in self._fb_unfit_spaces}
        return spec.replace(**kept)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """The function's own tensors are copied, since it may write to them again, or give one under two keys."""
        rows = self.source.pull(want)
        result, item, entries = call_on_copy("function", self.function, rows)
        try:
            if item is None and type(result) is dict and are_plain_leaves(changes := entries.touched | result):
                return rows.with_columns(changes, True)
            time: Sequence[int]
            if type(result) is not dict and isinstance(result, TensorDictBase):
                if not result.batch_size:
                    raise ValueError("its batch_size is [], but must begin with the count of rows")
                leaves, (count, *time) = leaves_of(result), result.batch_size
            elif type(result) is dict or isinstance(result, Mapping):
                leaves = overwritten(flatten(entries) if item is None else leaves_of(item), flatten(result))
                count, time = rows.count, rows.layout.time
            else:
                raise TypeError(f"it gave {type(result).__name__}")
            for key, leaf in leaves.items():
                if leaf is not entries.copies.get(key):
                    leaves[key] = as_tensor(key, leaf).clone()
            rows = checked_rows(leaves, count, tuple(time), self._fb_tally.layout)
        except (TypeError, ValueError) as error:
            raise type(error)(f"map's function must return an item, or a dict of keys to set: {error}") from None
        self._fb_tally.layout = rows.layout
        return rows

    def get_state(self) -> State:
        function: Any = self.function
        return super().get_state() | ({"function": deepcopy(function.state_dict())} if _has_state(function) else {})

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        function: Any = self.function
        if initial_state and "function" in initial_state:
            function.load_state_dict(deepcopy(initial_state["function"]))


def _has_state(function: object) -> bool:
    """A module's weights do not count, since users save those with their model."""
    has_methods = hasattr(function, "state_dict") and hasattr(function, "load_state_dict")
    return has_methods and not isinstance(function, torch.nn.Module)


def answer_for_each_row(name: str, function: Function, rows: Rows, kinds: str) -> np.ndarray:
    """Calls a user's function on the rows. It must give one value for each, whose dtype has one of numpy's `kinds`."""
    answer = as_array(f"the result of {name}", call_on_copy(name, function, rows.shared())[0])
    if answer.dtype.kind not in kinds or answer.shape != (rows.count,):
        raise ValueError(
            f"{name} must return one {'bool' if kinds == 'b' else 'integer'} for each of {rows.count} rows, not "
            f"{torch.from_numpy(answer).dtype} of shape {list(answer.shape)}"
        )
    return answer


class LeavesOutRows(OrderedPipe):
    """The base of the stages that take rows out of a stream. Only a `step_id` shows the break, so they add one."""

    _fb_takes_any_order = True  # Whether rows that have no ids and no spec may be in any order.

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source)
        self._reader = StepReader(type(self).__name__)

    def _pull_with_ids(self, want: Want) -> Rows:
        if self._reader.missing_ids:
            return self._reader.pull(self.source, want)
        rows = self.source.pull(want)
        keys = rows.layout.positions
        if "step_id" in keys or rows.layout.time or not rows.count or not all(flag in keys for flag in FLAGS):
            return rows
        order = spec_of(self.source).order
        if order is None and self._fb_takes_any_order and not keys.keys() & IDS and "next_obs" in rows:
            return rows  # They may be shuffled. If they are not, a later stage finds the jumps in their observations.
        return self._reader.read_rows(rows) if order in ("time", None) else rows


class Filter(LeavesOutRows):
    """The stage that `Pipe.filter` returns."""

    function = Setting(check_callable)

    def __init__(self, source: Iterable[Any], function: Function) -> None:
        super().__init__(source)
        self.function = function

    def pull(self, want: Want = ONE_STEP) -> Rows:
        while True:
            rows = self._pull_with_ids(want)
            is_kept = answer_for_each_row("filter's function", self.function, rows, "b")
            if count := np.count_nonzero(is_kept):
                return rows if count == rows.count else rows.take(is_kept)


class Demux(LeavesOutRows):
    """The stage that the branches of `Pipe.demux` share. It holds the rows that they have not taken yet.

    It takes one step at a time, since one branch cannot say what the others want. Each may have its own thread.
    """

    function = Setting(check_callable)
    max_rows = Setting(check_int)
    num_branches = KeptSetting(lambda self: len(self.branches), shown=True, saved=True)
    branches: tuple["Branch", ...]

    def __init__(self, source: Iterable[Any], branches: int, function: Function, max_rows: int) -> None:
        super().__init__(source)
        self.function, self.max_rows = function, max_rows
        self.branches = tuple(Branch(self, number) for number in range(check_int("branches", branches, 1, 100_000)))
        self._lock = _Lock()
        self._undivided: Rows | None = None  # Rows stay here until the function returns, in case it raises.
        self._queues = [_Queue() for _ in self.branches]

    def pull(self, want: Want = ONE_STEP) -> Rows:
        raise TypeError("take rows from the branches of a demux, not from the stage that they share")

    def take(self, number: int) -> Rows:
        """Returns the next rows of one branch."""
        with self._lock:
            self._fb_wake()
            while not self._queues[number].parts:
                self._divide_next_step()
            return self._queues[number].take()

    def restart(self, number: int) -> None:
        """Takes one branch to the start of a new pass. Once the source has ended, the others still finish theirs."""
        with self._lock:
            queue = self._queues[number]
            if None in queue.parts:  # Another branch has begun the new pass already.
                queue.skip_to_next_pass()
            elif self.source._fb_tally.activity is ENDED and (queue.has_given or not queue.parts):
                queues = [_Queue([*each.parts, None], each.has_given) for each in self._queues]
                self.reset()
                self._queues = [_Queue() if each is queues[number] else each for each in queues]
            elif queue.has_given:
                self.reset()

    def _divide_next_step(self) -> None:
        for number, queue in enumerate(self._queues):
            if queue.count > self.max_rows:
                raise RuntimeError(
                    f"{queue.count:,} rows wait for branch {number} of a demux, above max_rows={self.max_rows:,}; take "
                    "them, close that branch, or raise max_rows"
                )
        if self._undivided is None:
            self._undivided = self._pull_with_ids(ONE_STEP)
        rows = self._undivided
        numbers = answer_for_each_row("demux's function", self.function, rows, "biu").astype(np.int64)
        named = np.unique(numbers).tolist()
        if wrong := [number for number in named if not 0 <= number < len(self.branches)]:
            raise ValueError(f"demux's function gave {wrong[0]}, but the branches are 0 to {len(self.branches) - 1}")
        self._undivided = None
        for number in named:
            if not self.branches[number]._fb_closed:
                self._queues[number].put(rows if len(named) == 1 else rows.take(numbers == number))

    def get_state(self) -> State:
        with self._lock:
            return super().get_state() | {
                "undivided": self._undivided and self._undivided.to_tensordict(),
                "waiting": [[rows and rows.to_tensordict() for rows in queue.parts] for queue in self._queues],
                "have_given": [queue.has_given for queue in self._queues],
            }

    def reset(self, initial_state: State | None = None) -> None:
        with self._lock:
            super().reset(initial_state)
            self._undivided, self._queues = None, [_Queue() for _ in self.branches]
            if state := initial_state:
                self._undivided = _rows_or_none(state["undivided"])
                queues = zip(state["waiting"], state["have_given"])
                self._queues = [_Queue(map(_rows_or_none, items), has_given) for items, has_given in queues]

    def _fb_halt(self) -> None:
        if all(branch._fb_halted or branch._fb_closed for branch in self.branches):
            super()._fb_halt()

    def close(self) -> None:
        """Drops the rows of the closed branches. With the last of them, it closes its source."""
        self._queues = [_Queue() if branch._fb_closed else queue for branch, queue in zip(self.branches, self._queues)]
        if all(branch._fb_closed for branch in self.branches):
            super().close()


class Branch(Pipe):
    """One of the pipes that `Pipe.demux` returns."""

    number = Setting(fixed=True, shown=True, saved=True)
    source: Demux

    def __init__(self, demux: Demux, number: int) -> None:
        super().__init__(demux)
        self.number = number

    def pull(self, want: Want = ONE_STEP) -> Rows:
        return self.source.take(self.number)

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state is not None or self._fb_starting or self._fb_closed:
            super().reset(initial_state)
        else:
            self.source.restart(self.number)
            self._fb_start()


def _rows_or_none(item: TensorDictBase | None) -> Rows | None:
    return None if item is None else Rows.of(item)


class _Queue:
    """The rows that wait for one branch. A None among them marks the end of a pass."""

    def __init__(self, parts: Iterable[Rows | None] = (), has_given: bool = False) -> None:
        self.parts = deque(parts)
        self.count = sum(rows.count for rows in self.parts if rows is not None)
        self.has_given = has_given  # Whether the branch has taken any rows of its present pass.

    def put(self, rows: Rows) -> None:
        self.parts.append(rows)
        self.count += rows.count

    def take(self) -> Rows:
        if (rows := self.parts[0]) is None:
            raise StopIteration
        self.parts.popleft()
        self.count, self.has_given = self.count - rows.count if self.parts else 0, True
        return rows

    def skip_to_next_pass(self) -> None:
        while (rows := self.parts.popleft()) is not None:
            self.count -= rows.count
        self.has_given = False


class _Lock(type(threading.RLock())):  # type: ignore[misc]
    """A lock of which a copy of the graph gets a new one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()
