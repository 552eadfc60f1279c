"""RolloutLog: where AdvantageBuffer gathers a rollout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.devices import copy_into
from ..core.layout import Key, Layout, Rows, leaves_and_count
from ..core.steps import marks_first
from ..core.whole_steps import lanes_of_rows
from ..kernels.memory import FixedArrays, append_to_columns


class RolloutLog:
    """Copies of up to `capacity` steps, in the order of their arrival.

    Each key has a column of its own, so that the finished rollout is handed out without another copy.
    """

    lanes: range | None = None  # If it holds only whole steps on a device, the lanes of each.

    def __init__(self, layout: Layout, capacity: int, first: dict[Key, Tensor] | None = None) -> None:
        self.layout, self.capacity, self.count = layout, capacity, 0
        self._columns: Sequence[Any]
        if layout.fits_numpy:
            self._columns = FixedArrays(layout.empty_arrays((capacity,)))
        else:
            with torch.inference_mode(False):  # Tensors made in inference mode could not be written outside it.
                self._columns = [
                    torch.empty((capacity, *shape), dtype=dtype, device=layout.device)
                    for dtype, shape in layout.fields.values()
                ]
        if first:
            self.append(layout.check(*leaves_and_count(first)))

    @classmethod
    def of(cls, leaves: dict[Key, Tensor], lanes: range | None = None) -> "RolloutLog | None":
        """A full log of the rows that `read` returned, or None if there are none. `lanes` is that log's."""
        count = leaves_and_count(leaves)[1]
        if not count:
            return None
        log = cls(marks_first(Layout.of(leaves)), count, leaves)
        if log.layout.device_or_none is not None:
            log.lanes = lanes
        return log

    def copy(self, layout: Layout, capacity: int) -> "RolloutLog":
        """A log of the same rows with more room, or on another device."""
        log = RolloutLog(layout, capacity, self.read())
        if layout.device == self.layout.device:
            log.lanes = self.lanes
        return log

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs only the rows that are there."""
        return RolloutLog, (self.layout, self.capacity, self.read() if self.count else None)

    def fits(self, rows: Rows) -> bool:
        return rows.layout is self.layout and self.count + rows.count <= self.capacity

    def append(self, rows: Rows) -> None:
        """Copies in rows that fit."""
        start, stop = self.count, self.count + rows.count
        if type(self._columns) is FixedArrays:
            append_to_columns(self.layout.columns, rows.handles, self._columns.handles, start, rows.count)
        else:
            copy_into([column[start:stop] for column in self._columns], rows.tensors)
            lanes = lanes_of_rows(rows)
            self.lanes = lanes if not start or lanes == self.lanes else None
        self.count = stop

    def rows(self) -> Rows:
        """All its steps, as views. If those would keep much unused memory alive, they are copies."""
        if 2 * self.count >= self.capacity:
            return self._views()
        return Rows(self.layout, self.count, [*self.read().values()])

    def read(self) -> dict[Key, Tensor]:
        """Copies of all its steps."""
        return {key: view.clone() for key, view in self._views().leaves().items()}

    def _views(self) -> Rows:
        return Rows(self.layout, self.count, [column[: self.count] for column in self._columns])
