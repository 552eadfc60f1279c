"""Unroller: cuts each lane into unrolls of a fixed length."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.checks import check_bool, check_int
from ..core.layout import to_tensordict
from ..core.setting_property import Setting, or_none
from ..core.steps import StepReader
from ..kernels.sequences import breaks
from ..kernels.windows import ACROSS_EPISODES, AGE, WITHIN_EPISODES, window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import read_windows, real_steps
from .window_stage import MAX_WINDOW, Windows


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

    _fb_shown = ("length", "_batch_size")

    def __init__(
        self, source: Iterable[Any], length: int, *, batch_size: int | None = None, cross_episodes: bool = True
    ) -> None:
        reader = StepReader("Unroller", needs=("reward",), writes=("mask",), remedy_if_merged="drop the StepMerger")
        length = check_int("length", length, most=MAX_WINDOW)
        super().__init__(source, n=length, stride=length, reader=reader)
        self._batch_size = None if batch_size is None else check_int("batch_size", batch_size)
        self._cross_episodes = check_bool("cross_episodes", cross_episodes)

    @property
    def _window_kind(self) -> int:  # type: ignore[override]
        return ACROSS_EPISODES if self._cross_episodes else WITHIN_EPISODES

    def _windows_per_item(self) -> int | None:
        return self._batch_size

    def _set_length(self, length: int) -> None:
        self._n = self._stride = check_int("length", length, most=MAX_WINDOW)
        self._assign_again()

    length = Setting("_n", assign=_set_length, shared=True)
    batch_size = Setting("_batch_size", or_none(check_int))
    cross_episodes = Setting("_cross_episodes")

    def _fb_settings(self) -> dict[str, Any]:
        settings = {"length": self.length, "batch_size": self._batch_size}
        if not self._cross_episodes:  # A checkpoint that does not name it has the default.
            settings["cross_episodes"] = False
        return settings

    def _merged(self, log: StepLog, windows: np.ndarray) -> TensorDictBase:
        rows, span = window_rows(self._log_order, windows, self._n)
        leaves = read_windows(log.table, rows, real_steps(span, self._n))
        leaves["truncated"] |= torch.from_numpy(breaks(log.marks, rows)).to(log.layout.device)
        leaves["is_first"] = torch.from_numpy(self._log_order[rows, AGE] == 0).to(log.layout.device) & leaves["mask"]
        return to_tensordict(leaves, rows.shape, log.layout.device_or_none)
