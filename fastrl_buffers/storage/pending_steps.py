"""StepLog: where a stage keeps the steps that it is still working on."""

from typing import Any

import numpy as np
from torch import Tensor

from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key
from ..core.rows import Rows
from ..core.spec import ENV_REWARD, REWARDS
from ..core.steps import FINAL_OBS_MISSING, MARKS, host_columns, marks_first
from ..kernels import lanes
from ..kernels.returns import REWARD
from .factory import new_table
from .packed import PackedTable

_ON_HOST = (*REWARDS, FINAL_OBS_MISSING)  # Besides the marks.


class StepLog:
    """Copies of up to `capacity` steps, in the order of their arrival. It does not wrap around.

    `marks` (each step's ids and flags), `rewards`, `env_rewards` and `final_obs_missing` are numpy views on the host,
    whatever device the table is on. Their first `count` entries are real. The last three are `[capacity, numbers]`,
    with no numbers if the steps lack that key. If the log `is_packed`, its `arrays` are as `merge_steps` takes them.
    """

    def __init__(self, layout: Layout, capacity: int, first: dict[Key, Tensor] | None = None) -> None:
        self.layout, self.count = layout, 0
        self.table = new_table(layout, capacity)
        reward = layout.fields["reward"]
        self.signals = reward.shape  # () or (K,)
        if isinstance(self.table, PackedTable):
            self._host = self.table
        else:
            self._host = PackedTable(
                Layout(MARKS.fields | {key: layout.fields[key] for key in _ON_HOST if key in layout.fields}), capacity
            )
        self.is_packed = layout.fits_numpy and self._host is self.table
        data, host = self._host.data, self._host.layout
        self.marks = np.ndarray(capacity, lanes.MARK, data, strides=(host.width,))

        def view(key: str, dtype: np.dtype) -> np.ndarray:
            numbers = host.fields[key].nbytes // dtype.itemsize if key in host.fields else 0
            return np.ndarray((capacity, numbers), dtype, data, host.offsets.get(key, 0), (host.width, dtype.itemsize))

        self.rewards, self.env_rewards = view("reward", REWARD), view(ENV_REWARD, REWARD)
        self.final_obs_missing = view(FINAL_OBS_MISSING, np.dtype(np.bool_))
        views = self.marks, self.rewards, self.env_rewards, self.final_obs_missing
        self.arrays = data, self._host.counters.array, *views, layout.columns
        if first:
            self.append(layout.check(*leaves_and_count(first)))

    @classmethod
    def of(cls, leaves: dict[Key, Tensor]) -> "StepLog | None":
        """A full log of the rows that `read` returned, or None if there are none."""
        count = leaves_and_count(leaves)[1]
        return cls(marks_first(Layout.of(leaves)), count, leaves) if count else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A plain copy would separate `marks` from the table that it is a view of."""
        return StepLog, (self.layout, self.table.capacity, self.read() if self.count else None)

    def fits(self, rows: Rows) -> bool:
        """Whether `rows` can be appended. After an interrupted append, none can."""
        table = self.table
        return rows.layout is self.layout and table.counters.written == self.count <= table.capacity - rows.count

    def append(self, rows: Rows) -> None:
        self.table.append(rows)
        if self._host is not self.table:
            self._host.append(host_columns(rows, self._host.layout))
        self.count += rows.count

    def with_rows(self, rows: np.ndarray, layout: Layout, capacity: int) -> "StepLog":
        """A new log that begins with some of this one's rows. It does not wait for their device."""
        if layout is not self.layout or self._host is self.table:
            return StepLog(layout, capacity, self.table.read(rows) if len(rows) else None)
        log = StepLog(layout, capacity)
        for new, old in ((log.table, self.table), (log._host, self._host)):
            new.append(new.layout.check(old.read(rows), len(rows)))
        log.count = len(rows)
        return log

    def read(self) -> dict[Key, Tensor]:
        """Copies of all its steps."""
        return self.table.read(np.arange(self.count))
