"""The base of the stages that hold steps until a window of them is whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from .._layout import Arrays, Key, Layout, Rows, pack
from .._tables import PackedTable
from .._windows import StepLog
from ..kernels.lanes import cut_windows
from ..pipe import ArrayPipe, State
from ..steps import FLAGS, OrderedPipe, StepReader, is_next

_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.
MAX_WINDOW = 1_000_000


def from_last(key: Key) -> bool:
    return key in FLAGS or key == "final_obs_missing" or is_next(key)


class Windows(OrderedPipe, ArrayPipe):
    """Holds steps until their windows of `n`, one every `stride` steps, can grow no more."""

    _more = False  # The last cut may have left windows that are due.

    def __init__(self, source: Iterable[Any], n: int, stride: int, reader: StepReader) -> None:
        super().__init__(source)
        self._n, self._stride, self._reader = n, stride, reader
        self._parts: tuple[Layout, Layout, Layout] | None = None
        self._hold(None)

    def _merged(self, log: StepLog, rows: np.ndarray, span: np.ndarray) -> Arrays | TensorDictBase | None:
        """The item for the windows `rows` `[windows, n]` of the log."""
        raise NotImplementedError

    def _cut(self, log: StepLog, ended: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows and spans of the windows that are due, and the rows that go on waiting."""
        return cut_windows(log.marks, self._pending, self._seen, log.count, self._n, self._stride, ended)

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
        return pack(leaves, (len(rows),), log.layout.target)

    def _hold(self, log: StepLog | None) -> None:
        """Waiting for their windows are the rows `_pending`, and those of the log from `_seen` on."""
        self._log, self._pending, self._seen = log, np.empty(0, np.int64), 0

    def _waiting(self) -> dict[Key, torch.Tensor]:
        log = self._log
        return log.table.read(np.append(self._pending, np.arange(self._seen, log.count))) if log else {}

    def _next_arrays(self) -> Arrays | TensorDictBase:
        while True:
            ended = False
            if self._log is None or (self._seen == self._log.count and not self._more):
                try:
                    self._append(self._reader.pull(self.source)[1])
                except StopIteration:
                    if not len(self._pending):
                        raise
                    ended = True
            log = self._log
            assert log is not None
            rows, span, pending = self._cut(log, ended)
            merged = self._merged(log, rows, span) if len(span) else None
            self._pending, self._seen = pending, log.count  # Only now, so that a failed merge loses nothing.
            if merged is not None:
                return merged

    def _append(self, rows: Rows) -> None:
        if self._log is not None and self._log.fits(rows):
            self._log.append(rows)
        else:
            capacity = max(4 * (len(self._pending) + rows.count), _LOG_BYTES // rows.layout.width)
            log = StepLog(rows.layout, capacity, self._waiting())
            log.append(rows)
            self._hold(log)

    def get_state(self) -> State:
        return super().get_state() | {"waiting": self._waiting()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._hold(StepLog.of(initial_state["waiting"]) if initial_state else None)
