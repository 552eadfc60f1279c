"""Joins the first and the last step of each window into one row, as StepMerger and FrameSkip do."""

import numpy as np
import torch

from ..core.devices import send
from ..core.layout import Field, Key, Layout
from ..core.steps import MERGED, comes_from_last_step
from ..kernels.returns import n_step
from ..storage.pending_steps import StepLog
from .discounted import Discounting


def n_step_columns(
    log: StepLog, order: np.ndarray, windows: np.ndarray, discounting: Discounting
) -> tuple[np.ndarray, dict[Key, np.ndarray]]:
    """Returns the windows' first and last steps `[2, windows]`, and their `reward`, `span` and `discount`."""
    reward, discount = (np.empty((len(windows), *log.signals), np.float32) for _ in range(2))
    span = np.empty(len(windows), np.int64)
    ends = n_step(log.marks, log.rewards, order, windows, *discounting, reward, span, discount)
    return ends, {"reward": reward, "span": span, "discount": discount}


class Joiner:
    """Joins windows of steps that have the layout `steps`. See `comes_from_last_step`."""

    def __init__(self, steps: Layout) -> None:
        self.steps = steps
        self._from_first = steps.select(key for key in steps.keys if not comes_from_last_step(key) and key != "reward")
        self._from_last = steps.select(filter(comes_from_last_step, steps.keys))
        reward = steps.fields["reward"]
        computed: dict[Key, Field] = {"reward": reward, "span": MERGED["span"], "discount": reward}
        self.merged = Layout(self._from_first.fields | self._from_last.fields | computed)  # Of n-step rows.

        # Where each key of a merged row lies in the first step or in the last, as `memory.gather_ends` takes it.
        self.end_columns = np.zeros((2, len(self.merged.keys), 2), np.int64)
        for end, part in enumerate((self._from_first, self._from_last)):
            self.end_columns[end, [self.merged.keys.index(key) for key in part.keys]] = part.columns

    def join(self, log: StepLog, ends: np.ndarray, computed: dict[Key, np.ndarray]) -> dict[Key, torch.Tensor]:
        """Returns a row for each pair of `ends`, as leaves. The `computed` columns include the reward."""
        leaves = log.table.read(ends[0], self._from_first) | log.table.read(ends[1], self._from_last)
        device = log.layout.device_or_none
        for key, column in computed.items():
            leaves[key] = torch.from_numpy(column) if device is None else send(column, device)
        return leaves
