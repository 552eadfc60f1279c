"""StepMerger: turns each window of steps into an n-step transition, or into any other summary."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ..core.checks import check_callable, check_int
from ..core.layout import Layout, checked_rows, leaves_and_count
from ..core.leaves import Key, to_tensordict
from ..core.outbox import Outbox
from ..core.pipe import State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..core.spec import (
    UNKNOWN,
    Flags,
    Gamma,
    Spec,
    bootstrap_for,
    gamma_for,
)
from ..core.steps import IDS, MERGED, require_fields
from ..core.user_code import call_without_grad
from ..kernels.merging import merge_steps
from ..kernels.windows import SPAN, window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import read_windows
from .discounted import Discounted, bootstrap_setting, gamma_setting
from .first_last import first_last
from .window_stage import Windows, check_window, n_step_columns

_INT64 = np.dtype(np.int64)


class StepMerger(Windows, Discounted):
    """Turns each window of up to `n` steps into one row, by default an n-step transition.

    A window starts at every `stride`-th step of an episode. The episode's end, a break or the stream's end cuts it
    short. A row that has `final_obs_missing` and is not terminated is left out, so that nothing bootstraps from it.

    Args:
        n: The most steps in a window.
        gamma: The discount per step. It defaults to the stream's, or else to 0.99. With `[K]` rewards, it
            may be given per signal.
        merge: `merge(window, gamma)` is given steps `[windows, n]` with a `mask` on the real ones, and returns rows
            `[windows]`. `span`, `discount` and the ids are added if it leaves them out.
        stride: The steps from the start of one window to the start of the next.
        bootstrap_terminal: Whether a terminated row keeps its discount. It defaults to the stream's, or else to
            False. With `[K]` rewards, it may be given per signal.
    """

    _fb_name = "StepMerger"
    _stops_before_dead_ends = True
    _fb_result_layout: Layout | None = None  # Of the last rows that a user's `merge` has given.
    n = Setting(check_window, on_change=Windows._fb_cut_again, shown=True, saved=True)
    gamma = gamma_setting()
    stride = Setting(check_int, fixed=True, shown=True, saved=True)
    bootstrap_terminal = bootstrap_setting()
    merge = Setting(check_callable, on_change=lambda self, merge: self._fb_choose_way(merge))

    def __init__(
        self,
        source: Iterable[Any],
        n: int = 3,
        *,
        gamma: Gamma | None = None,
        merge: Callable[[TensorDictBase, Any], Mapping[Any, Any]] = first_last,
        stride: int = 1,
        bootstrap_terminal: Flags | None = None,
    ) -> None:
        super().__init__(
            source,
            needs=("obs", "next_obs", "reward"),
            writes=("discount", "mask"),
            remedy_if_merged="use one StepMerger (was a notebook cell run twice?)",
        )
        self.n, self.stride, self.merge = n, stride, merge
        self._fb_set_discounting(gamma, bootstrap_terminal)
        self._fb_outbox = Outbox()
        self._fb_choose_way(merge)

    def _fb_choose_way(self, merge: object) -> None:
        self._fb_is_usual = merge is first_last and self.stride == 1

    @derived
    def spec(self) -> Spec:
        steps = super().spec
        return steps.replace(
            kind="merged",
            gamma=gamma_for(self._fb_own_gamma, steps),
            bootstrap_terminal=bootstrap_for(self._fb_own_bootstrap, steps),
            gamma_source="StepMerger",
            window=(self.n, self.stride),
            **({} if self.merge is first_last else {"observation_space": None, "action_space": None}),
        )

    def _length_and_stride(self) -> tuple[int, int]:
        return self.n, self.stride

    def _steps_wanted(self, want: Want) -> Want:
        """Each new step finishes one window at most, apart from the windows that are growing already."""
        return Want(max(1, want.rows - (self.n - 1) * len(self._fb_open.growing)), want.until_episode_end)

    def _ages_of(self, steps: Rows) -> np.ndarray | None:
        return super()._ages_of(steps) if self.stride > 1 else None  # Otherwise a window starts at every row.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """The usual n-step rows on the host take one kernel call. All others are made the general way."""
        while self._fb_is_usual and self._fb_open.suits_kernel():
            try:
                steps = self._reader.pull(self.source, want if want.rows == 1 else self._steps_wanted(want))
            except StopIteration as end:
                return self._fb_emit_last(end)
            if self._fb_merge_in_kernel(steps):
                return self._fb_outbox.take()
        return super().pull(want)

    def _fb_merge_in_kernel(self, steps: Rows) -> int:
        """Appends steps to the log, writes the rows that they finish into the outbox, and returns their count."""
        held: Any = self._fb_open
        if held.log is None or not held.log.fits(steps):
            held = self._fb_open = held.with_room_for(steps)
        log: StepLog = held.log
        if not (log.is_packed and self._fb_is_usual):  # They lie on a device, or the policy has assigned `merge`.
            self._fb_append(steps)
            return 0
        outbox, n, joiner, lanes = self._fb_outbox, self.n, self._fb_joiner(log), len(held.growing)
        stop = log.count + steps.count
        most = stop - held.first_unassigned + (n - 1) * lanes
        if outbox.layout is not joiner.merged or outbox.stop + most > outbox.capacity:
            outbox.make_room(joiner.merged, min(most, stop))
        gamma, endless = self._fb_discounting(log.layout)
        growing = np.empty((lanes + stop - held.first_unassigned, 3), _INT64)
        count, lanes = merge_steps(
            *log.arrays,
            steps.handles,
            held.order,
            held.growing,
            held.first_unassigned,
            steps.count,
            n,
            gamma,
            endless,
            joiner.end_columns,
            outbox.handles,
            outbox.stop,
            growing,
        )
        # One statement commits the steps and their rows, so Ctrl-C cannot tear it.
        log.count, held.first_unassigned, held.growing, outbox.stop = stop, stop, growing[:lanes], outbox.stop + count
        return count

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows:
        discounting = self._fb_discounting(log.layout)
        if self.merge is first_last:
            # These are the rows that `first_last` would return, without the cost of building the windows.
            joined = self._fb_joiner(log).join(log, *n_step_columns(log, order, windows, discounting))
            return self._fb_checked(joined, (len(windows),))

        (rows, real), span = window_rows(order, windows, self.n), windows[:, SPAN].copy()
        device = log.layout.device_or_none
        steps = to_tensordict(read_windows(log.table, rows, real), rows.shape, device)
        gamma = self.gamma if self._fb_fixed_discounting is None else gamma_for(self._fb_own_gamma, UNKNOWN)
        merged = self._fb_checked_result(call_without_grad("merge", self.merge, steps, gamma), len(span))
        fields, signal_bootstraps = merged.layout.fields, discounting[1]

        added: dict[Key, Any] = {}
        if "discount" not in fields or np.count_nonzero(signal_bootstraps):
            discount: Any = n_step_columns(log, order, windows, discounting)[1]["discount"]
            if "discount" in fields:  # `merge` is not given `bootstrap_terminal`, so it is applied here.
                bootstrapped = log.marks["terminated"][rows[:, -1], None] & signal_bootstraps
                discount = _restore_discount(merged["discount"], discount, bootstrapped)
            elif log.signals and "reward" in fields and fields["reward"].shape != log.signals:
                raise ValueError("merge changed the shape of 'reward', so it must give a 'discount' to match")
            added["discount"] = discount
        if "span" not in fields:
            added = {"span": span} | added
        added |= {name: log.marks[name][rows[:, 0]] for name in IDS if name not in fields}
        if added:
            merged = merged.with_own_columns(added)
        if device is not None and merged.layout.device != device:
            return self._fb_checked({key: leaf.to(device) for key, leaf in merged.leaves().items()}, span.shape)
        return merged

    def _fb_checked_result(self, result: object, windows: int) -> Rows:
        """Checks that a user's `merge` has returned one row for each of the windows."""
        last = self._fb_result_layout
        rows = last and type(result) is TensorDict and last.take_usual(result)
        if not rows:
            try:
                rows = checked_rows(*leaves_and_count(result), (), last)
            except (TypeError, ValueError) as error:
                raise type(error)(f"merge must return one row for each of {windows} windows: {error}") from error
        if rows.count != windows:
            raise ValueError(f"merge must return one row for each of {windows} windows, but returned {rows.count}")
        if rows.layout is not last:
            require_fields("StepMerger, from merge,", rows.layout, MERGED)
            self._fb_result_layout = rows.layout
        return rows

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._fb_outbox = Outbox()


def _restore_discount(from_merge: Tensor, discount: np.ndarray, bootstrapped: np.ndarray) -> Tensor:
    """Returns the discounts `from_merge`, but our own `discount` wherever a terminated row is `bootstrapped`."""
    if from_merge.shape != discount.shape:
        raise ValueError(f"bootstrap_terminal needs merge to give 'discount' the shape {list(discount.shape)}")
    where = torch.from_numpy(bootstrapped.reshape(discount.shape)).to(from_merge.device)
    return torch.where(where, from_merge.new_tensor(discount), from_merge)
