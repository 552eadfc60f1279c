"""StepMerger: n-step rows, or any other summary of a window of steps."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from .._checks import function, real, whole
from .._layout import CPU, Key, Layout, Rows, as_tensor, flatten, pack, unpack
from .._models import call
from ..kernels.lanes import cut_windows
from ..kernels.returns import n_step
from ..pipe import Pipe, State
from ..steps import (
    FLAGS,
    IDS,
    MERGED,
    StepLog,
    StepReader,
    is_next,
    read_windows,
    real_steps,
    refuse_keys,
    require_fields,
)

_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.


def _from_last(key: Key) -> bool:
    return key in FLAGS or key == "final_obs_missing" or is_next(key)


def first_last(window: TensorDictBase, gamma: float) -> TensorDictBase:
    """Merges `[windows, n]` steps, of which the bool `mask` marks k as real, into `[windows]` n-step rows.

    The flags, `final_obs_missing` and every `next_*` key come from the last real step, and the rest from the first.

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if terminated
    """
    gamma = real("gamma", gamma, 0, 1)
    if not isinstance(window, TensorDictBase) or window.ndim != 2:
        raise ValueError("window must be a TensorDict with the batch_size [windows, n]")
    leaves = flatten(window)
    refuse_keys("first_last", leaves, MERGED)
    for name, dtype in (("mask", torch.bool), ("terminated", torch.bool), ("reward", torch.float32)):
        if name not in leaves or leaves[name].dtype is not dtype or leaves[name].shape != window.shape:
            raise ValueError(f"window needs {name!r} as {dtype} of shape {list(window.shape)}")
    mask, reward = leaves.pop("mask"), leaves["reward"]
    leaves.pop("is_first", None)
    if not mask.any(1).all():
        raise ValueError("each window needs a real step, but a row of 'mask' is all False")

    seen = mask.cumsum(1)
    span, each = seen[:, -1].clone(), torch.arange(len(mask), device=mask.device)
    first, last = (seen == 0).sum(1), (seen < span[:, None]).sum(1)
    rows = {key: leaf[each, last if _from_last(key) else first] for key, leaf in leaves.items()}
    powers = torch.tensor([gamma**i for i in range(mask.shape[1] + 1)], dtype=torch.float32, device=mask.device)
    rows["reward"] = torch.where(mask, reward * powers[seen - 1], 0.0).sum(1)
    rows["span"], rows["discount"] = span, powers[span].masked_fill(rows["terminated"], 0)
    return pack(rows, span.shape, window.device)


class StepMerger(Pipe):
    """Turns each window of up to `n` steps into one row, by default an n-step transition.

    A window starts wherever `step_id % stride == 0`, and is cut short by the episode's end, a break or
    the stream's end. `merge(window, gamma)` is given `[windows, n]` steps with a `mask` on the real
    ones, and returns `[windows]` rows; `span`, `discount` and ids are added where it leaves them out.
    """

    _shown = ("n", "gamma", "stride")

    def __init__(
        self,
        source: Iterable[Any],
        n: int = 3,
        *,
        gamma: float = 0.99,
        merge: Callable[[TensorDictBase, float], Mapping[Any, Any]] = first_last,
        stride: int = 1,
    ) -> None:
        super().__init__(source)
        self._n, self._stride = whole("n", n), whole("stride", stride)
        if self._n > 1_000_000:
            raise ValueError(f"n must be at most 1,000,000, not {n}; for whole episodes, pass their longest length")
        self._gamma, self._merge = real("gamma", gamma, 0, 1), function("merge", merge)
        self._reader = StepReader(
            "StepMerger",
            needs=("obs", "next_obs"),
            writes=("discount", "mask", "is_first"),
            unmerged="use one StepMerger (was a notebook cell run twice?)",
        )
        self._parts: tuple[Layout, Layout, Layout] | None = None
        self._hold(None)

    n = property(lambda self: self._n, doc="The most steps in a window.")
    gamma = property(lambda self: self._gamma, doc="The discount per step.")
    stride = property(lambda self: self._stride, doc="The steps from the start of one window to the next.")

    def _hold(self, log: StepLog | None) -> None:
        """Waiting for their windows are the rows `_pending`, and those of the log from `_seen` on."""
        self._log, self._pending, self._seen = log, np.empty(0, np.int64), 0

    def _waiting(self) -> dict[Key, torch.Tensor]:
        log = self._log
        return log.table.read(np.append(self._pending, np.arange(self._seen, log.count))) if log else {}

    def next(self) -> TensorDictBase:
        while True:
            ended = False
            if self._log is None or self._seen == self._log.count:
                try:
                    self._append(self._reader.pull(self.source)[1])
                except StopIteration:
                    if not len(self._pending):
                        raise
                    ended = True
            log = self._log
            assert log is not None
            marks = log.marks
            rows, span, pending = cut_windows(marks, self._pending, self._seen, log.count, self._n, self._stride, ended)
            merged = self._merged(log, marks, rows, span) if len(span) else None
            self._pending, self._seen = pending, log.count  # Only now, so that a failed merge loses nothing.
            if merged is not None:
                return merged

    def _append(self, rows: Rows) -> None:
        if self._log is not None and self._log.fits(rows):
            self._log.append(rows)
        else:
            capacity = max(4 * (len(self._pending) + rows.count), _LOG_BYTES // rows.layout.width)
            log = StepLog(rows.layout, capacity, self._waiting())
            log.append(rows)
            self._hold(log)

    def _merged(self, log: StepLog, marks: np.ndarray, rows: np.ndarray, span: np.ndarray) -> TensorDictBase:
        reward, discount = n_step(marks, rows, span, self._gamma)
        if self._merge is first_last and log.layout.device == CPU:  # The same rows, without building windows.
            if self._parts is None or self._parts[0] is not log.layout:
                keys = log.layout.keys
                firsts = log.layout.select(key for key in keys if not _from_last(key) and key != "reward")
                self._parts = log.layout, firsts, log.layout.select(filter(_from_last, keys))
            leaves = log.table.read(rows[:, 0], self._parts[1])
            leaves.update(log.table.read(rows[:, -1], self._parts[2]))
            leaves["reward"], leaves["span"] = torch.from_numpy(reward), torch.from_numpy(span)
            leaves["discount"] = torch.from_numpy(discount)
            return pack(leaves, span.shape)

        device = log.layout.target
        windows = pack(read_windows(log.table, rows, real_steps(span, self._n)), rows.shape, device)
        result = call("merge", self._merge, windows, self._gamma)
        try:
            leaves, count = unpack(result)
            leaves = {key: as_tensor(key, leaf).contiguous() for key, leaf in leaves.items()}
            Layout.of(leaves).check(leaves, count)
        except (TypeError, ValueError) as error:
            raise type(error)(f"merge must return one row for each of {len(span)} windows: {error}") from error
        if count != len(span):
            raise ValueError(f"merge must return one row for each of {len(span)} windows, but returned {count}")
        supplied = {"span": span, "discount": discount} | {name: marks[name][rows[:, 0]] for name in IDS}
        for name, column in supplied.items():
            leaves.setdefault(name, torch.from_numpy(column))
        require_fields("StepMerger, from merge,", Layout.of(leaves), MERGED)
        return pack(leaves, span.shape, device)

    def get_state(self) -> State:
        return super().get_state() | {"reader": self._reader.get_state(), "waiting": self._waiting()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._reader.reset(initial_state["reader"] if initial_state else None)
        self._hold(StepLog.of(initial_state["waiting"]) if initial_state else None)
