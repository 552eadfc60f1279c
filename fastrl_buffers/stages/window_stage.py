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
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.blocks import Block
from ..core.layout import Key, Rows
from ..core.pipe import Item, RowPipe, State
from ..core.steps import OrderedPipe, StepReader, marks_of
from ..kernels.windows import AGE, FIRST, NEWEST, SLIDING, SPAN, all_rows, cut_short, cut_windows
from ..storage.pending_steps import StepLog
from .joined_rows import Joiner

MAX_WINDOW = 1_000_000
_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.
_NO_WINDOWS = np.empty((0, 2), np.int64)
_NONE_GROWING = np.empty((0, 3), np.int64)


class Windows(OrderedPipe, RowPipe):
    """Holds steps until their windows, of up to `n` steps and one every `stride` steps, are finished.

    A subclass writes `_merged`, which makes an item from finished windows. This class keeps the following.
    `kernels.windows.cut_windows` describes the arrays.

        _log                Copies of the steps, in order of arrival.
        _log_order          For each row of the log, its age and the next row of its window.
        _first_unassigned   The first row of the log that has not been added to windows yet.
        _growing            The windows that more steps may extend.
        _finished_windows   The windows that are finished, but have not been emitted yet.
    """

    _window_kind = SLIDING
    _fb_last_joiner: Joiner | None = None
    _first_unassigned: int
    _growing: np.ndarray
    _finished_windows: np.ndarray

    def __init__(self, source: Iterable[Any], n: int, stride: int, reader: StepReader) -> None:
        super().__init__(source)
        self._n = n
        self._stride = stride
        self._reader = reader
        self._fb_use_log(None)

    # What a subclass defines.

    def _merged(self, log: StepLog, windows: np.ndarray) -> TensorDictBase | None:
        """Returns the item for some finished windows, or None to skip them."""
        raise NotImplementedError

    def _windows_per_item(self) -> int | None:
        """Returns the number of windows in an item, or None for all that are finished."""
        return None

    def _needs_ages(self) -> bool:
        """Whether the stage must know each row's age, the number of steps since its episode began."""
        return True

    # Making the next item.

    def _fb_next_rows(self, block: Block | None) -> Item:
        needed = self._windows_per_item() or 1
        while True:
            log = self._log
            if log is None or (self._first_unassigned == log.count and len(self._finished_windows) < needed):
                try:
                    self._reader.pull_into(self.source, 1, self._append)
                except StopIteration as end:
                    return self._fb_emit_last(end)
            item = self._fb_emit(stream_ended=False)
            if item is not None:
                return item

    def _fb_emit_last(self, end: StopIteration) -> TensorDictBase:
        """Returns an item of the windows that the stream's `end` has finished, or raises that end if there is none."""
        while len(self._growing) or len(self._finished_windows):
            item = self._fb_emit(stream_ended=True)
            if item is not None:
                return item
        raise end

    def _fb_emit(self, stream_ended: bool) -> TensorDictBase | None:
        """Adds the log's new rows to their windows, and returns an item if enough windows are finished."""
        log = self._log
        assert log is not None
        rule = self._n, self._stride, self._window_kind
        finished, growing = cut_windows(
            log.marks, self._log_order, self._growing, self._first_unassigned, log.count, rule
        )
        if stream_ended:  # No row was new, so none has finished a window. The end finishes all that were growing.
            finished, growing = self._fb_cut_short(growing), _NONE_GROWING
        if len(self._finished_windows):
            finished = np.concatenate([self._finished_windows, finished])

        item, count = None, self._windows_per_item() or len(finished)
        if len(finished) and (stream_ended or len(finished) >= count):
            item, finished = self._merged(log, finished[:count]), finished[count:]
        # The state moves on only here, and in one statement, so that a failed merge or a Ctrl-C cannot tear it.
        self._finished_windows, self._growing, self._first_unassigned = finished, growing, log.count
        return item

    def _append(self, rows: Rows, block: Block) -> None:
        log = self._log
        if log is None or not log.fits(rows):
            log = self._fb_new_log(rows)
        if self._needs_ages():
            block.count = 0  # Ages can be counted only once, so after a Ctrl-C these rows get no second try.
            self._log_order[log.count : log.count + rows.count, AGE] = self._reader.ages(marks_of(rows))
        log.append(rows, block)

    def _fb_new_log(self, rows: Rows) -> StepLog:
        """Replaces a full log by one that has only the rows that still wait, and room for these `rows`."""
        old, waiting = self._log, self._fb_waiting_rows()
        capacity = max(4 * (len(waiting) + rows.count), _LOG_BYTES // rows.layout.width)
        log = StepLog(rows.layout, capacity) if old is None else old.with_rows(waiting, rows.layout, capacity)
        self._fb_use_log(log, self._log_order[waiting, AGE])
        return log

    def _fb_cut_short(self, growing: np.ndarray) -> np.ndarray:
        """Returns the windows that were still growing when the stream ended."""
        finished = cut_short(self._log_order, growing[growing[:, NEWEST].argsort()], self._stride)
        return finished[finished[:, FIRST].argsort()] if self._window_kind == SLIDING else finished

    def _fb_joiner(self, log: StepLog) -> Joiner:
        joiner = self._fb_last_joiner
        if joiner is None or joiner.steps is not log.layout:
            joiner = self._fb_last_joiner = Joiner(log.layout)
        return joiner

    # Replacing the log, saving and restoring.

    def _waiting(self) -> tuple[dict[Key, torch.Tensor], np.ndarray]:
        """Returns copies of the rows that windows still need, in order of arrival, and their ages."""
        if self._log is None:
            return {}, np.empty(0, np.int64)
        rows = self._fb_waiting_rows()
        return self._log.table.read(rows), self._log_order[rows, AGE]

    def _fb_waiting_rows(self) -> np.ndarray:
        if self._log is None:
            return np.empty(0, np.int64)
        windows = np.concatenate([self._finished_windows, self._growing[:, [FIRST, SPAN]]])
        in_windows = np.unique(all_rows(self._log_order, windows))
        return np.append(in_windows, np.arange(self._first_unassigned, self._log.count))

    def _fb_use_log(self, log: StepLog | None, ages: np.ndarray | None = None) -> None:
        """Forgets all windows, and takes the rows of `log` as unassigned. Their `ages` default to their step ids."""
        order = np.zeros((0 if log is None else log.table.capacity, 2), np.int64)
        if log is not None:
            order[: log.count, AGE] = log.marks["step_id"][: log.count] if ages is None else ages
        state = log, order, 0, _NONE_GROWING, _NO_WINDOWS  # One statement assigns it, which a Ctrl-C cannot tear.
        self._log, self._log_order, self._first_unassigned, self._growing, self._finished_windows = state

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
