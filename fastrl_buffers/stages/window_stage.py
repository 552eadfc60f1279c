"""`Windows`, the base of the stages that turn windows of consecutive steps into items.

With n=3 and stride 1, an episode of five steps gives these sliding windows. Each is finished by its last step:

    step        0   1   2   3   4 (terminated)
    window 0    0   1   2
    window 1        1   2   3
    window 2            2   3   4
    window 3                3   4
    window 4                    4

A break or the end of the stream cuts windows short, as the episode's end does here.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.layout import Arrays, Key, Layout, Rows, to_tensordict
from ..core.pipe import ArrayPipe, State
from ..core.steps import FLAGS, OrderedPipe, StepReader, is_next, marks_of
from ..kernels import lanes
from ..kernels.lanes import AGE, FIRST, NEWEST, SPAN
from ..storage.pending_steps import StepLog

MAX_WINDOW = 1_000_000
_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.
_NO_WINDOWS = np.empty((0, 2), np.int64)
_NONE_GROWING = np.empty((0, 3), np.int64)


def comes_from_last_step(key: Key) -> bool:
    """Whether a merged row takes this key from its window's last step, and not from the first."""
    return key in FLAGS or key == "final_obs_missing" or is_next(key)


class _SplitLayout(NamedTuple):
    """A layout, split by the step of a window from which a merged row takes each key. `reward` is in neither part."""

    whole: Layout
    from_first: Layout
    from_last: Layout


class Windows(OrderedPipe, ArrayPipe):
    """Holds steps until their windows, of up to `n` steps and one every `stride` steps, are finished.

    A subclass writes `_merged`, which makes an item from finished windows. This class keeps the following.
    `kernels.lanes.cut_windows` describes the arrays.

        _log                Copies of the steps, in order of arrival.
        _log_order          For each row of the log, its age and the next row of its window.
        _first_unassigned        The first row of the log that has not been added to windows yet.
        _growing            The windows that more steps may extend.
        _finished_windows   The windows that are finished, but have not been emitted yet.
    """

    _window_kind = lanes.SLIDING
    _first_unassigned: int
    _growing: np.ndarray
    _finished_windows: np.ndarray

    def __init__(self, source: Iterable[Any], n: int, stride: int, reader: StepReader) -> None:
        super().__init__(source)
        self._n = n
        self._stride = stride
        self._reader = reader
        self._split_layout: _SplitLayout | None = None
        self._fb_use_log(None)

    # What a subclass defines.

    def _merged(self, log: StepLog, rows: np.ndarray, span: np.ndarray) -> Arrays | TensorDictBase | None:
        """Returns the item for some finished windows, or None to skip them.

        `rows` `[windows, n]` are indices into the log. Each window has `span` real rows, and then repeats its last.
        """
        raise NotImplementedError

    def _windows_per_item(self) -> int | None:
        """Returns the number of windows in an item, or None for all that are finished."""
        return None

    def _needs_ages(self) -> bool:
        """Whether the stage must know each row's age, the number of steps since its episode began."""
        return True

    # Making the next item.

    def _fb_next_arrays(self) -> Arrays | TensorDictBase:
        per_item = self._windows_per_item()
        needed = per_item or 1
        while True:
            log = self._log
            stream_ended = False
            if log is None or (self._first_unassigned == log.count and len(self._finished_windows) < needed):
                try:
                    _, new_rows = self._reader.pull(self.source)
                except StopIteration:
                    if log is None or not (len(self._growing) or len(self._finished_windows)):
                        raise
                    stream_ended = True
                else:
                    log = self._append(new_rows)

            finished, growing = self._fb_assign(log, stream_ended)
            item = None
            if len(finished) >= needed or (stream_ended and len(finished)):
                rows, span = lanes.window_rows(self._log_order, finished[:per_item], self._n)
                item = self._merged(log, rows, span)
                finished = finished[len(span) :]

            # The state moves on only here, and in one statement, so that a failed merge or a Ctrl-C cannot tear it.
            self._finished_windows, self._growing, self._first_unassigned = finished, growing, log.count
            if item is not None:
                return item

    def _append(self, rows: Rows) -> StepLog:
        """Appends rows to the log, and returns it. A full log is replaced by one with only the rows that still wait."""
        log = self._log
        if log is None or not log.fits(rows):
            waiting, ages = self._waiting()
            capacity = max(4 * (len(ages) + rows.count), _LOG_BYTES // rows.layout.width)
            log = StepLog(rows.layout, capacity, waiting)
            self._fb_use_log(log, ages)
        if self._needs_ages():
            self._log_order[log.count : log.count + rows.count, AGE] = self._reader.ages(marks_of(rows))
        log.append(rows)
        return log

    def _fb_assign(self, log: StepLog, stream_ended: bool) -> tuple[np.ndarray, np.ndarray]:
        """Adds the log's unassigned rows to their windows. Returns all finished windows, and the ones still growing."""
        rule = self._n, self._stride, self._window_kind
        finished, growing = lanes.cut_windows(
            log.marks, self._log_order, self._growing, self._first_unassigned, log.count, rule
        )
        if stream_ended:  # No row was new, so none has finished a window. The end finishes all that were growing.
            finished = lanes.cut_short(self._log_order, growing[growing[:, NEWEST].argsort()], self._stride)
            if self._window_kind == lanes.SLIDING:
                finished = finished[finished[:, FIRST].argsort()]
            growing = _NONE_GROWING
        if len(self._finished_windows):
            finished = np.concatenate([self._finished_windows, finished])
        return finished, growing

    def _join_ends(self, log: StepLog, rows: np.ndarray, computed: dict[Key, np.ndarray]) -> Arrays | TensorDictBase:
        """Builds one row for each window from its first and last steps, and from the `computed` columns.

        The keys for which `comes_from_last_step` holds are read from the last step, and the others from the first.
        `computed` must include the reward.
        """
        layout, table = log.layout, log.table
        if self._split_layout is None or self._split_layout.whole is not layout:
            self._split_layout = _SplitLayout(
                whole=layout,
                from_first=layout.select(
                    key for key in layout.keys if not comes_from_last_step(key) and key != "reward"
                ),
                from_last=layout.select(filter(comes_from_last_step, layout.keys)),
            )
        _, firsts, lasts = self._split_layout
        if log.layout.fits_numpy:
            values = table.read_arrays(rows[:, 0], firsts) + table.read_arrays(rows[:, -1], lasts)
            return Arrays(dict(zip(firsts.keys + lasts.keys, values)) | computed, len(rows))
        leaves = table.read(rows[:, 0], firsts) | table.read(rows[:, -1], lasts)
        leaves.update({key: torch.from_numpy(column) for key, column in computed.items()})
        return to_tensordict(leaves, (len(rows),), layout.device_or_none)

    # Replacing the log, saving and restoring.

    def _waiting(self) -> tuple[dict[Key, torch.Tensor], np.ndarray]:
        """Returns copies of the rows that windows still need, in order of arrival, and their ages."""
        if self._log is None:
            return {}, np.empty(0, np.int64)
        windows = np.concatenate([self._finished_windows, self._growing[:, [FIRST, SPAN]]])
        in_windows = np.unique(lanes.all_rows(self._log_order, windows))
        rows = np.append(in_windows, np.arange(self._first_unassigned, self._log.count))
        return self._log.table.read(rows), self._log_order[rows, AGE]

    def _fb_use_log(self, log: StepLog | None, ages: np.ndarray | None = None) -> None:
        """Forgets all windows, and takes the rows of `log` as unassigned. Their `ages` default to their step ids."""
        order = np.zeros((0 if log is None else log.table.capacity, 2), np.int64)
        if log is not None:
            order[: log.count, AGE] = log.marks["step_id"][: log.count] if ages is None else ages
        self._log, self._log_order, self._first_unassigned = (
            log,
            order,
            0,
        )  # One statement, so that a Ctrl-C cannot tear it.
        self._growing, self._finished_windows = _NONE_GROWING, _NO_WINDOWS

    def _assign_again(self) -> None:
        """Assigns the waiting rows to windows afresh, after the windows' length or stride has changed."""
        rows, ages = self._waiting()
        self._fb_use_log(StepLog.of(rows), ages)

    def get_state(self) -> State:
        rows, ages = self._waiting()
        return super().get_state() | {"waiting": rows, "ages": ages}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self._fb_use_log(StepLog.of(initial_state["waiting"]), initial_state.get("ages"))
        else:
            self._fb_use_log(None)
