"""FrameSkip: lowers the rate of a step stream."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.discounting import per_signal
from ..core.layout import Key, as_array
from ..core.setting_property import Setting
from ..core.steps import StepReader
from ..kernels.windows import AGE, window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import real_steps
from .joined_rows import n_step_columns
from .per_signal_settings import ENV_REWARD, SignalSource
from .window_stage import MAX_WINDOW, Windows


class FrameSkip(Windows):
    """Joins every `k` consecutive steps into one.

    The new step has the first `obs` and `action`, the last `next_obs`, and the sum of the rewards. `step_id` counts
    the new steps, so any stage can take them as it takes an env's. An episode's last step may join fewer than `k`. A
    step that is cut short by a break or by the stream's end is dropped, so the break remains.
    """

    _fb_shown = ("k",)

    def __init__(self, source: Iterable[Any], k: int) -> None:
        k = check_int("k", k, most=MAX_WINDOW)
        reader = StepReader(
            "FrameSkip", needs=("obs", "next_obs", "reward"), remedy_if_merged="put it before the StepMerger"
        )
        super().__init__(source, k, k, reader)
        if self.find(SignalSource):
            raise ValueError("FrameSkip would join steps that were scored one by one; put it before RewardSignals")

    k = Setting("_n", shared=True)

    def _fb_settings(self) -> dict[str, Any]:
        return {"k": self.k}

    def _merged(self, log: StepLog, windows: np.ndarray) -> TensorDictBase | None:
        undiscounted = per_signal(gamma=1.0, bootstrap_terminal=False, signals=log.signals)
        ends, n_step = n_step_columns(log, self._log_order, windows, undiscounted)
        last = log.marks[ends[1]]
        complete = np.flatnonzero((n_step["span"] == self._n) | last["terminated"] | last["truncated"])
        if not len(complete):
            return None
        ends = ends.take(complete, 1)
        computed: dict[Key, np.ndarray] = {
            "step_id": self._log_order[ends[0], AGE] // self._n,
            "reward": n_step["reward"][complete],
        }
        if ENV_REWARD in log.layout.fields:
            rows, span = window_rows(self._log_order, windows[complete], self._n)
            env_rewards = as_array(ENV_REWARD, log.table.read(rows, log.layout.select([ENV_REWARD]))[ENV_REWARD])
            env_rewards[~real_steps(span, self._n)] = 0
            computed[ENV_REWARD] = env_rewards.sum(1, env_rewards.dtype)
        return self._fb_joiner(log).join(log, ends, computed)
