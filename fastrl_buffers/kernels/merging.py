"""StepMerger's whole work on new steps, as one kernel. To call a kernel costs more than to merge a few rows."""

import numpy as np

from . import lanes
from .jit import for_kernels, kernel
from .memory import gather_ends
from .returns import n_step

_cut_windows = for_kernels(lanes.cut_windows)


@kernel
def merge_steps(
    table: np.ndarray,
    marks: np.ndarray,
    rewards: np.ndarray,
    order: np.ndarray,
    growing: np.ndarray,
    start: int,
    stop: int,
    n: int,
    stride: int,
    gamma: np.ndarray,
    endless: np.ndarray,
    end_columns: np.ndarray,
    handles: bytes,
    reward: np.ndarray,
    span: np.ndarray,
    discount: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Adds the rows `start:stop` of a log to their windows, and writes the n-step row of each window that they finish.

    The arguments are those of `lanes.cut_windows`, `returns.n_step` and `memory.gather_ends`. Returns the windows that
    are still growing, and the number of rows.
    """
    finished, growing = _cut_windows(marks, order, growing, start, stop, (n, stride, lanes.SLIDING))
    if len(finished) > len(span):
        raise ValueError("the merged rows do not fit their columns")
    ends = n_step(marks, rewards, order, finished, gamma, endless, reward, span, discount)
    gather_ends(table, ends, end_columns, handles)
    return growing, len(finished)
