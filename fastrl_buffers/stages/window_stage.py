"""The base of the stages that hold steps until a window of them is whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.layout import Arrays, Key, Layout, Rows, to_tensordict
from ..core.pipe import ArrayPipe, State
from ..core.steps import FLAGS, OrderedPipe, StepReader, is_next, marks_of
from ..kernels import lanes
from ..kernels.lanes import AGE, FIRST, NEWEST, SPAN
from ..storage.step_log import StepLog
from ..storage.table import PackedTable

_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.
MAX_WINDOW = 1_000_000
_NO_WINDOWS = np.empty((0, 2), np.int64)


def from_last(key: Key) -> bool:
    return key in FLAGS or key == "final_obs_missing" or is_next(key)


class Windows(OrderedPipe, ArrayPipe):
    """Holds steps until their windows of `n`, one every `stride` steps, can grow no more.

    The log's rows from `_seen` on have not been cut into windows yet. Before them lie the windows that are
    `_growing`, and those that are settled and `_due_windows`. `kernels.lanes.cut_windows` describes the arrays.
    """

    _window_kind = lanes.SLIDING

    def __init__(self, source: Iterable[Any], n: int, stride: int, reader: StepReader) -> None:
        super().__init__(source)
        self._n, self._stride, self._reader = n, stride, reader
        self._parts: tuple[Layout, Layout, Layout] | None = None
        self._hold(None)

    def _merged(self, log: StepLog, rows: np.ndarray, span: np.ndarray) -> Arrays | TensorDictBase | None:
        """The item for the windows `rows` `[windows, n]` of the log."""
        raise NotImplementedError

    def _windows_per_item(self) -> int | None:
        """With None, an item has all that are due."""
        return None

    def _needs_ages(self) -> bool:
        return True

    def _both_ends(self, log: StepLog, rows: np.ndarray, own: dict[Key, np.ndarray]) -> Arrays | TensorDictBase:
        """What is `from_last` from each window's last step, the rest from its first, and its `own` reward and more."""
        table = log.table
        if self._parts is None or self._parts[0] is not log.layout:
            keys = log.layout.keys
            firsts = log.layout.select(key for key in keys if not from_last(key) and key != "reward")
            self._parts = log.layout, firsts, log.layout.select(filter(from_last, keys))
        _, firsts, lasts = self._parts
        if log.layout.plain and type(table) is PackedTable:
            values = table.read_arrays(rows[:, 0], firsts) + table.read_arrays(rows[:, -1], lasts)
            return Arrays(dict(zip(firsts.keys + lasts.keys, values)) | own, len(rows))
        leaves = table.read(rows[:, 0], firsts) | table.read(rows[:, -1], lasts)
        leaves.update({key: torch.from_numpy(column) for key, column in own.items()})
        return to_tensordict(leaves, (len(rows),), log.layout.target)

    def _hold(self, log: StepLog | None, ages: np.ndarray | None = None) -> None:
        """Starts afresh on the rows of this log, whose `ages` are by default their step ids."""
        order = np.zeros((log.table.capacity if log else 0, 2), np.int64)
        if log is not None:
            order[: log.count, AGE] = log.marks["step_id"][: log.count] if ages is None else ages
        self._log, self._log_order, self._seen = log, order, 0
        self._growing, self._due_windows = np.empty((0, 3), np.int64), _NO_WINDOWS

    def _waiting(self) -> tuple[dict[Key, torch.Tensor], np.ndarray]:
        """Copies of the rows that windows still need, in their order, and their ages."""
        if self._log is None:
            return {}, np.empty(0, np.int64)
        windows = np.concatenate([self._due_windows, self._growing[:, [FIRST, SPAN]]])
        rows = np.append(np.unique(lanes.all_rows(self._log_order, windows)), np.arange(self._seen, self._log.count))
        return self._log.table.read(rows), self._log_order[rows, AGE]

    def _cut_again(self) -> None:
        """After a change to the windows' length or stride."""
        rows, ages = self._waiting()
        self._hold(StepLog.of(rows), ages)

    def _fb_next_arrays(self) -> Arrays | TensorDictBase:
        most = self._windows_per_item()
        while True:
            ended, log, least = False, self._log, most or 1
            if log is None or (self._seen == log.count and len(self._due_windows) < least):
                try:
                    log = self._append(self._reader.pull(self.source)[1])
                except StopIteration:
                    if log is None or not (len(self._growing) or len(self._due_windows)):
                        raise
                    ended = True
            due, growing = self._cut(log, ended)
            ready = due[:most] if ended or len(due) >= least else _NO_WINDOWS
            merged = self._merged(log, *lanes.window_rows(self._log_order, ready, self._n)) if len(ready) else None
            # Only now, so that a failed merge loses nothing.
            self._due_windows, self._growing, self._seen = due[len(ready) :], growing, log.count
            if merged is not None:
                return merged

    def _cut(self, log: StepLog, ended: bool) -> tuple[np.ndarray, np.ndarray]:
        """The windows that are due, and those still growing. Once the stream has `ended`, all are due."""
        rule = self._n, self._stride, self._window_kind
        settled, growing = lanes.cut_windows(log.marks, self._log_order, self._growing, self._seen, log.count, rule)
        if ended:  # No row is new, so none has settled a window.
            settled = lanes.cut_short(self._log_order, growing[growing[:, NEWEST].argsort()], self._stride)
            settled, growing = (
                settled[settled[:, 0].argsort()] if self._window_kind == lanes.SLIDING else settled,
                growing[:0],
            )
        return np.concatenate([self._due_windows, settled]) if len(self._due_windows) else settled, growing

    def _append(self, rows: Rows) -> StepLog:
        log = self._log
        if log is None or not log.fits(rows):
            waiting, ages = self._waiting()
            capacity = max(4 * (len(ages) + rows.count), _LOG_BYTES // rows.layout.width)
            self._hold(log := StepLog(rows.layout, capacity, waiting), ages)
        if self._needs_ages():
            self._log_order[log.count : log.count + rows.count, AGE] = self._reader.ages(marks_of(rows))
        log.append(rows)
        return log

    def get_state(self) -> State:
        rows, ages = self._waiting()
        return super().get_state() | {"waiting": rows, "ages": ages}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        state = initial_state or {"waiting": {}}
        self._hold(StepLog.of(state["waiting"]), state.get("ages"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (pending := self.__dict__.pop("_pending", None)) is not None:  # An older pickle lists the rows that wait.
            log = self._log
            self._hold(log and StepLog.of(log.table.read(np.append(pending, np.arange(self._seen, log.count)))))
