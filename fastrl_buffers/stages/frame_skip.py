"""FrameSkip: lowers the rate of a step stream."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from ..core.leaves import Key
from ..core.pipe import derived
from ..core.rows import Rows
from ..core.settings import Setting
from ..core.spec import REWARDS, Spec, per_signal, require_unsummed, spec_of
from ..kernels.windows import AGE, complete_windows
from ..storage.pending_steps import StepLog
from .discounted import Discounting
from .window_stage import Windows, check_window, n_step_columns


class FrameSkip(Windows):
    """Joins every `k` consecutive steps into one.

    The new step has the first `obs` and `action`, the last `next_obs`, and the sum of the rewards. `step_id` counts
    the new steps, so any stage can take them as it takes an env's. An episode's last step may join fewer than `k`. A
    step that is cut short by a break or by the stream's end is dropped, so the break remains.
    """

    _fb_name = "FrameSkip"
    k = Setting(check_window, fixed=True, shown=True, saved=True)

    def __init__(self, source: Iterable[Any], k: int) -> None:
        super().__init__(source, needs=("obs", "next_obs", "reward"), remedy_if_merged="put it before the StepMerger")
        self.k = k
        require_unsummed("FrameSkip", spec_of(self.source))
        if spec_of(self.source).bootstrap_terminal is not None:  # Of single steps, only RewardSignals sets that.
            raise ValueError("FrameSkip would join steps that were scored one by one; put it before RewardSignals")

    @derived
    def spec(self) -> Spec:
        steps = super().spec
        return steps.replace(fps=steps.fps and steps.fps / self.k)

    def _length_and_stride(self) -> tuple[int, int]:
        return self.k, self.k

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows | None:
        windows = complete_windows(log.marks, order, windows, self.k)
        if not len(windows):
            return None
        ends, n_step = n_step_columns(log, order, windows, _undiscounted(log.signals))
        computed: dict[Key, np.ndarray] = {key: n_step[key] for key in REWARDS if key in n_step}
        computed["step_id"] = order[:, AGE][ends[0]] // self.k
        return self._fb_checked(self._fb_joiner(log).join(log, ends, computed), (len(windows),))


@cache
def _undiscounted(signals: tuple[int, ...]) -> Discounting:
    return per_signal(gamma=1.0, bootstrap_terminal=False, signals=signals)
