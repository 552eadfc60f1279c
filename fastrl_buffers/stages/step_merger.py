"""StepMerger: turns each window of steps into an n-step transition, or into any other summary."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_callable, check_int
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, as_tensor, flatten, to_tensordict
from ..core.outbox import Outbox
from ..core.pipe import State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..core.spec import (
    REWARDS,
    Flags,
    Gamma,
    Spec,
    bootstrap_for,
    check_bootstrap,
    check_gamma,
    env_gamma,
    gamma_for,
    per_signal,
)
from ..core.steps import IDS, MERGED, comes_from_last_step, dead_ends, refuse_keys, require_fields
from ..core.user_code import call_without_grad
from ..kernels.merging import merge_steps
from ..kernels.windows import window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import read_windows, real_steps
from .discounted import Discounted, bootstrap_setting, gamma_setting
from .window_stage import Windows, check_window, n_step_columns


def first_last(window: TensorDictBase, gamma: Gamma, *, bootstrap_terminal: Flags = False) -> TensorDictBase:
    """Merges windows of steps `[windows, n]` into n-step transitions `[windows]`.

    The bool key `mask` marks the k real steps of each window. The flags and every `next_*` key come from the last real
    step, and the other keys from the first. Any `env_reward` is summed as `reward` is. A window stops before a step
    that has `final_obs_missing` and is not terminated, and one that begins with such a step gives no row.

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if terminated and not `bootstrap_terminal`

    With `[K]` rewards, `discount` is `[K]` too, and `gamma` and `bootstrap_terminal` may be given per signal.

    Every real step counts, also those of a burn-in. For a sample of `Sequences(n, burn_in=b)`, pass `batch[:, b:]`.
    """
    gamma = check_gamma(gamma)
    bootstrap_terminal = check_bootstrap(bootstrap_terminal)
    leaves, signals = _checked_window(window)
    signal_gamma, signal_bootstraps = per_signal(gamma, bootstrap_terminal, signals)
    mask = leaves.pop("mask")
    leaves.pop("is_first", None)
    if not mask.any(1).all():
        raise ValueError("each window needs a real step, but a row of 'mask' is all False")
    if (is_dead_end := dead_ends(leaves)) is not None and (is_dead_end := is_dead_end & mask).any():
        mask = mask & (is_dead_end.cumsum(1) == 0)
        has_steps = mask.any(1)
        leaves, mask = {key: leaf[has_steps] for key, leaf in leaves.items()}, mask[has_steps]
    count, n = mask.shape

    real_so_far = mask.cumsum(1)  # [windows, n]
    span = real_so_far[:, -1].clone()
    first = (real_so_far == 0).sum(1)
    last = (real_so_far < span[:, None]).sum(1)
    every_window = torch.arange(count, device=mask.device)
    merged = {key: leaf[every_window, last if comes_from_last_step(key) else first] for key, leaf in leaves.items()}

    def powers_of(gamma: np.ndarray) -> Tensor:
        return leaves["reward"].new_tensor(gamma ** np.arange(n + 1)[:, None])  # [n + 1, K]

    for key in filter(leaves.__contains__, REWARDS):
        shape = leaves[key].shape[2:]
        reward = leaves[key].reshape(count, n, shape.numel())  # [windows, n, K]
        discounted = reward * powers_of(env_gamma(signal_gamma, shape.numel()))[real_so_far - 1]
        merged[key] = torch.where(mask[..., None], discounted, 0.0).sum(1).view(count, *shape)
    no_bootstrap = merged["terminated"][:, None] & mask.new_tensor(~signal_bootstraps)  # [windows, K]
    merged["span"] = span
    merged["discount"] = powers_of(signal_gamma)[span].masked_fill(no_bootstrap, 0).view(count, *signals)
    return to_tensordict(merged, span.shape, window.device)


def _checked_window(window: TensorDictBase) -> tuple[dict[Key, Tensor], tuple[int, ...]]:
    """Checks the argument of `first_last`. Returns its leaves, and the shape of one step's reward: `()` or `(K,)`."""
    if not isinstance(window, TensorDictBase) or window.ndim != 2:
        raise ValueError("window must be a TensorDict with the batch_size [windows, n]")
    leaves = flatten(window)
    refuse_keys("first_last", leaves, MERGED)
    signals: tuple[int, ...] = ()
    if "reward" in leaves and leaves["reward"].shape[2:] != (1,):
        signals = tuple(leaves["reward"].shape[2:3])
    for name, dtype, shape in (
        ("mask", torch.bool, window.shape),
        ("terminated", torch.bool, window.shape),
        ("reward", torch.float32, (*window.shape, *signals)),
    ):
        if name not in leaves or leaves[name].dtype is not dtype or leaves[name].shape != shape:
            raise ValueError(f"window needs {name!r} as {dtype} of shape {list(shape)}")
    return leaves, signals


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
    n = Setting(check_window, on_change=Windows._fb_cut_again, shown=True, saved=True)
    gamma = gamma_setting()
    stride = Setting(check_int, fixed=True, shown=True, saved=True)
    bootstrap_terminal = bootstrap_setting()
    merge = Setting(check_callable)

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
        if want.rows == 1:
            return want
        return Want(max(1, want.rows - (self.n - 1) * len(self._fb_open.growing)), want.until_episode_end)

    def _ages_of(self, steps: Rows) -> np.ndarray | None:
        return super()._ages_of(steps) if self.stride > 1 else None  # Otherwise a window starts at every row.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """The usual n-step rows on the host take one kernel call. All others are made the general way."""
        while self._fb_fits_kernel():
            try:
                steps = self._reader.pull(self.source, self._steps_wanted(want))
            except StopIteration as end:
                return self._fb_emit_last(end)
            if not self._fb_fits_kernel():  # The policy has assigned a setting.
                self._fb_append(steps)
            elif self._fb_merge_in_kernel(steps):
                return self._fb_outbox.take()
        return super().pull(want)

    def _fb_fits_kernel(self) -> bool:
        held = self._fb_open
        log = held.log
        if log is None or log.packed_rows is None or held.first_unassigned < log.count:
            return False
        return self.merge is first_last and self.stride == 1

    def _fb_merge_in_kernel(self, steps: Rows) -> int:
        """Appends steps to the log, writes the rows that they finish into the outbox, and returns their count."""
        held, outbox, n = self._fb_open, self._fb_outbox, self.n
        if held.log is None or not held.log.fits(steps):
            held = self._fb_open = held.with_room_for(steps)
        log = held.log
        assert log is not None
        if log.packed_rows is None:  # A load has moved the rows to a device.
            self._fb_append(steps)
            return 0
        joiner = self._fb_joiner(log)
        stop = log.count + steps.count
        outbox.make_room(joiner.merged, min(stop, stop - held.first_unassigned + (n - 1) * len(held.growing)))
        growing, count = merge_steps(
            log.packed_rows,
            log.table.counters.array,
            log.marks,
            log.rewards,
            log.env_rewards,
            log.final_obs_missing,
            log.layout.columns,
            steps.handles,
            held.order,
            held.growing,
            held.first_unassigned,
            steps.count,
            n,
            *self._fb_discounting(log.layout),
            joiner.end_columns,
            outbox.free_handles(),
        )
        # One statement commits the steps and their rows, so Ctrl-C cannot tear it.
        log.count, held.first_unassigned, held.growing, outbox.stop = stop, stop, growing, outbox.stop + count
        return count

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows:
        discounting = self._fb_discounting(log.layout)
        ends, n_step = n_step_columns(log, order, windows, discounting)
        signals, device = log.signals, log.layout.device_or_none
        if self.merge is first_last:
            # These are the rows that `first_last` would return, without the cost of building the windows.
            return self._fb_checked(self._fb_joiner(log).join(log, ends, n_step), (len(windows),))

        reward, discount, signal_bootstraps = n_step["reward"], n_step["discount"], discounting[1]
        rows, span = window_rows(order, windows, self.n)
        steps = to_tensordict(read_windows(log.table, rows, real_steps(span, self.n)), rows.shape, device)
        leaves = _checked_merge_result(call_without_grad("merge", self.merge, steps, self.gamma), len(span))
        if signals and "discount" not in leaves and "reward" in leaves and leaves["reward"].shape != reward.shape:
            raise ValueError("merge changed the shape of 'reward', so it must give a 'discount' to match")
        defaults = {"span": span, "discount": discount} | {name: log.marks[name][rows[:, 0]] for name in IDS}
        for name, column in defaults.items():
            leaves.setdefault(name, torch.from_numpy(column))
        require_fields("StepMerger, from merge,", Layout.of(leaves), MERGED)
        if signal_bootstraps.any():  # `merge` is not given `bootstrap_terminal`, so it is applied here.
            bootstrapped = log.marks["terminated"][rows[:, -1], None] & signal_bootstraps
            leaves["discount"] = _restore_discount(leaves["discount"], discount, bootstrapped)
        if device is not None:
            leaves = {key: leaf.to(device) for key, leaf in leaves.items()}
        return self._fb_checked(leaves, span.shape)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._fb_outbox = Outbox()


def _checked_merge_result(result: object, windows: int) -> dict[Key, Tensor]:
    """Checks that a user's `merge` returned one row for each of the windows, and returns the leaves."""
    try:
        leaves, count = leaves_and_count(result)
        leaves = {key: as_tensor(key, leaf).contiguous() for key, leaf in leaves.items()}
        Layout.of(leaves).check(leaves, count)
    except (TypeError, ValueError) as error:
        raise type(error)(f"merge must return one row for each of {windows} windows: {error}") from error
    if count != windows:
        raise ValueError(f"merge must return one row for each of {windows} windows, but returned {count}")
    return leaves


def _restore_discount(from_merge: Tensor, discount: np.ndarray, bootstrapped: np.ndarray) -> Tensor:
    """Returns the discounts `from_merge`, but our own `discount` wherever a terminated row is `bootstrapped`."""
    if from_merge.shape != discount.shape:
        raise ValueError(f"bootstrap_terminal needs merge to give 'discount' the shape {list(discount.shape)}")
    where = torch.from_numpy(bootstrapped.reshape(discount.shape)).to(from_merge.device)
    return torch.where(where, from_merge.new_tensor(discount), from_merge)
