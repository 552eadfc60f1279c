"""FrameSkip: a step stream at a lower rate."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.layout import Arrays, Key, as_array
from ..core.settings import Setting
from ..core.steps import StepReader
from ..kernels.lanes import AGE
from ..kernels.returns import n_step
from ..storage.step_log import StepLog
from ..storage.windows import real_steps
from .per_signal_settings import ENV_REWARD, SignalSource, spread
from .window_stage import MAX_WINDOW, Windows


class FrameSkip(Windows):
    """Makes one step of each `k`: from the first `obs` and `action` to the last `next_obs`, with the rewards summed.

    `step_id` counts the new steps, which any stage takes as it takes an env's. An episode's last step may be
    shorter. One that a break or the stream's end cuts into is dropped, so the break remains.
    """

    _fb_shown = ("k",)

    def __init__(self, source: Iterable[Any], k: int) -> None:
        k = check_int("k", k, most=MAX_WINDOW)
        reader = StepReader("FrameSkip", needs=("obs", "next_obs", "reward"), unmerged="put it before the StepMerger")
        super().__init__(source, k, k, reader)
        if self.find(SignalSource):
            raise ValueError("FrameSkip would join steps that were scored one by one; put it before RewardSignals")

    k = Setting("_n", shared=True)

    def _fb_settings(self) -> dict[str, Any]:
        return {"k": self.k}

    def _merged(self, log: StepLog, rows: np.ndarray, span: np.ndarray) -> Arrays | TensorDictBase | None:
        last = log.marks[rows[:, -1]]
        kept = (span == self._n) | last["terminated"] | last["truncated"]
        rows, span = rows[kept], span[kept]
        if not len(span):
            return None
        reward, _ = n_step(log.marks, log.rewards, rows, span, *spread(1.0, False, log.signals))
        own: dict[Key, Any] = {
            "step_id": self._log_order[rows[:, 0], AGE] // self._n,
            "reward": reward.reshape(-1, *log.signals),
        }
        if ENV_REWARD in log.layout.fields:
            each = as_array(ENV_REWARD, log.table.read(rows, log.layout.select([ENV_REWARD]))[ENV_REWARD])
            each[~real_steps(span, self._n)] = 0
            own[ENV_REWARD] = each.sum(1, each.dtype)
        return self._both_ends(log, rows, own)
