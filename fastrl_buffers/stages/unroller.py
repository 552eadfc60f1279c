"""Unroller: cuts each lane into unrolls of a fixed length."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.checks import check_bool, check_int
from ..core.devices import send
from ..core.pipe import derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..core.spec import Spec
from ..kernels.windows import ACROSS_EPISODES, WITHIN_EPISODES, unroll_flags, window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import read_windows
from .window_stage import Windows, check_window


class Unroller(Windows):
    """Cuts each lane into unrolls of `length` steps that do not overlap, and emits items `[unrolls, length]`.

    An unroll goes on across episodes, and `is_first` marks each episode's first step. Inside an unroll, the row before
    a break is marked `truncated`, so that the flags alone cut traces. When the stream ends, the unfinished unrolls are
    padded, and `mask` marks their real steps.

    Args:
        batch_size: The number of unrolls in each item but the last. By default an item has all that are finished.
        cross_episodes: If False, an episode's end also ends its unroll, which is padded. Use that if lanes are not
            reused after an episode, or their last rows will wait for the stream's end.
    """

    _fb_name = "Unroller"
    length = Setting(check_window, on_change=Windows._fb_cut_again, shown=True, saved=True)
    batch_size = Setting(or_none(check_int), shown=True, saved=True)
    cross_episodes = Setting(check_bool, fixed=True, saved=True)

    def __init__(
        self, source: Iterable[Any], length: int, *, batch_size: int | None = None, cross_episodes: bool = True
    ) -> None:
        super().__init__(source, needs=("reward",), writes=("mask",), remedy_if_merged="drop the StepMerger")
        self.length, self.batch_size, self.cross_episodes = length, batch_size, cross_episodes
        self._window_kind = ACROSS_EPISODES if self.cross_episodes else WITHIN_EPISODES

    @derived
    def spec(self) -> Spec:
        return super().spec.replace(kind="sequences")

    def _length_and_stride(self) -> tuple[int, int]:
        return self.length, self.length

    def _ages_of(self, steps: Rows) -> np.ndarray:
        return self._reader.ages_for_is_first(steps)

    def _windows_per_item(self) -> int | None:
        return self.batch_size

    def _steps_wanted(self, want: Want) -> Want:
        """No unroll is finished before the longest has all its steps, unless an episode's end can finish it."""
        held = self._fb_open
        if not self.cross_episodes:
            return ONE_STEP
        return Want(self.length if held.log is None else max(1, held.spare_steps + 1))

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows:
        rows, real = window_rows(order, windows, self.length)
        is_first, truncated = np.empty_like(real), np.empty_like(real)
        unroll_flags(log.marks, order, rows, real, is_first, truncated)
        leaves = read_windows(log.table, rows, real)
        leaves["truncated"], leaves["is_first"] = (send(flags, log.layout.device) for flags in (truncated, is_first))
        return self._fb_checked(leaves, rows.shape)
