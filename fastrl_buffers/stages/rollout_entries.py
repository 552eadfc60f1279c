"""RolloutEntries: one item of a Minibatcher's source, from which its batches are read."""

from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.devices import send
from ..core.layout import Key, Rows, to_tensordict
from ..core.steps import marks_of
from ..kernels.sequences import breaks, cut_sequences
from ..storage.factory import table_of_rows
from ..storage.windows import read_windows, real_steps


class RolloutEntries:
    """The entries are the item's rows, or its sequences. The item is copied, unless it is ours to keep.

    Args:
        length: If given, the rows are cut into sequences of this length, with `cross_episodes` as Unroller does.
        left_out: The ids and flags that are kept only to cut those sequences: the ids that the source's item lacked,
            and any that `keys` does not name.
        time: The item's further batch dimensions, if its rows are sequences already.
    """

    time: tuple[int, ...] = ()
    _broken: np.ndarray | None = None  # In sequences that cross breaks, the rows that a break follows.

    def __init__(
        self,
        rows: Rows,
        length: int | None,
        left_out: tuple[Key, ...],
        *,
        time: tuple[int, ...] = (),
        cross_episodes: bool = False,
        may_keep: bool = False,
    ) -> None:
        self.left_out = left_out
        self.time = time
        self._table = table_of_rows(rows, may_keep=may_keep)
        self._batch_layout = rows.layout.select(key for key in rows.layout.keys if key not in left_out)
        self._sequences: tuple[np.ndarray, np.ndarray] | None = None
        self.entries = rows.count
        if length is not None:
            marks = marks_of(rows)
            sequence_rows, spans = self._sequences = cut_sequences(marks, length, cross_episodes)
            self.entries = len(spans)
            if cross_episodes:
                self._broken = breaks(marks, sequence_rows)

    @property
    def has_single_rows(self) -> bool:
        return self._sequences is None and not self.time

    @cached_property
    def leaves(self) -> dict[Key, Tensor]:
        """All rows, for a saved state. They are copies, since the source may reuse its tensors."""
        return self._table.read(np.arange(self._table.capacity))

    def batch(self, chosen: np.ndarray) -> TensorDictBase:
        """Returns the entries with the indices `chosen`."""
        layout = self._batch_layout
        if self._sequences is None:
            size = torch.Size((len(chosen), *self.time))
            return to_tensordict(self._table.read(chosen, layout), size, layout.device_or_none)
        sequence_rows, spans = self._sequences
        rows = sequence_rows[chosen]
        leaves = read_windows(self._table, rows, real_steps(spans[chosen], rows.shape[1]), layout)
        if self._broken is not None:
            leaves["is_first"] &= leaves["mask"]
            if "truncated" in leaves:
                leaves["truncated"] |= send(self._broken[chosen], layout.device)
        return to_tensordict(leaves, rows.shape, layout.device_or_none)
