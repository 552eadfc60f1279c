"""StepMerger: turns each window of steps into an n-step transition, or into any other summary."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.blocks import Block
from ..core.checks import check_callable, check_int
from ..core.discounting import Flags, Gamma, check_bootstrap, check_gamma, check_signal_count, per_signal
from ..core.layout import Key, Layout, Rows, as_tensor, flatten, leaves_and_count, to_tensordict
from ..core.pipe import Item
from ..core.setting_property import Setting
from ..core.steps import IDS, MERGED, StepReader, comes_from_last_step, refuse_keys, require_fields
from ..core.user_code import call_without_grad
from ..kernels.memory import handles_of
from ..kernels.merging import merge_steps
from ..kernels.windows import window_rows
from ..storage.pending_steps import StepLog
from ..storage.windows import read_windows, real_steps
from .joined_rows import Discounting, n_step_columns
from .per_signal_settings import (
    DEFAULT_GAMMA,
    all_signals_before,
    current_setting,
    inherited,
    signals_before,
    warn_of_unseen_signals,
)
from .window_stage import MAX_WINDOW, Windows


def first_last(window: TensorDictBase, gamma: Gamma, *, bootstrap_terminal: Flags = False) -> TensorDictBase:
    """Merges windows of steps `[windows, n]` into n-step transitions `[windows]`.

    The bool key `mask` marks the k real steps of each window. The flags, `final_obs_missing` and every `next_*` key
    come from the last real step, and the other keys from the first.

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
    count, n = mask.shape

    real_so_far = mask.cumsum(1)  # [windows, n]
    span = real_so_far[:, -1].clone()
    first = (real_so_far == 0).sum(1)
    last = (real_so_far < span[:, None]).sum(1)
    every_window = torch.arange(count, device=mask.device)
    merged = {key: leaf[every_window, last if comes_from_last_step(key) else first] for key, leaf in leaves.items()}

    reward = leaves["reward"].reshape(count, n, len(signal_gamma))  # [windows, n, K]
    gamma_powers = reward.new_tensor(signal_gamma ** np.arange(n + 1)[:, None])  # [n + 1, K]
    discounted = torch.where(mask[..., None], reward * gamma_powers[real_so_far - 1], 0.0)
    no_bootstrap = merged["terminated"][:, None] & mask.new_tensor(~signal_bootstraps)  # [windows, K]
    merged["reward"] = discounted.sum(1).view(count, *signals)
    merged["span"] = span
    merged["discount"] = gamma_powers[span].masked_fill(no_bootstrap, 0).view(count, *signals)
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


class StepMerger(Windows):
    """Turns each window of up to `n` steps into one row, by default an n-step transition.

    A window starts at every `stride`-th step of an episode. The episode's end, a break or the stream's end cuts it
    short.

    Args:
        n: The most steps in a window.
        gamma: The discount per step. It defaults to that of a RewardSignals upstream, or else to 0.99. With `[K]`
            rewards, it may be given per signal.
        merge: `merge(window, gamma)` is given steps `[windows, n]` with a `mask` on the real ones, and returns rows
            `[windows]`. `span`, `discount` and the ids are added if it leaves them out.
        stride: The steps from the start of one window to the start of the next.
        bootstrap_terminal: Whether a terminated row keeps its discount. It defaults to that of a RewardSignals
            upstream, or else to False. With `[K]` rewards, it may be given per signal.
    """

    _fb_shown = ("n", "gamma", "stride")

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
        reader = StepReader(
            "StepMerger",
            needs=("obs", "next_obs", "reward"),
            writes=("discount", "mask"),
            remedy_if_merged="use one StepMerger (was a notebook cell run twice?)",
        )
        super().__init__(source, _check_n(n), check_int("stride", stride), reader)
        if gamma is not None:
            gamma = check_gamma(gamma)
        if bootstrap_terminal is not None:
            bootstrap_terminal = check_bootstrap(bootstrap_terminal)

        self._fb_signals = signals_before(self)
        self._fb_all_signals = all_signals_before(self)
        gamma = inherited(self._fb_signals, "gamma", gamma)
        bootstrap_terminal = inherited(self._fb_signals, "bootstrap_terminal", bootstrap_terminal)
        self._gamma_is_default = gamma is None
        self._gamma = check_gamma(DEFAULT_GAMMA if gamma is None else gamma)
        self._bootstrap = check_bootstrap(bootstrap_terminal or False)
        self._merge = check_callable("merge", merge)
        self._per_signal_key: tuple[Any, ...] = ()  # The arguments for which `_per_signal_arrays` was computed.

    def _fb_next_rows(self, block: Block | None) -> Item:
        """Writes n-step rows into the block, if there is one, and asks its own source for as many steps as fit."""
        while block is not None and self._fb_can_merge_into(block):
            # Each new step finishes one window at most, apart from the windows that are growing already.
            room = block.room - (self._n - 1) * len(self._growing)
            try:
                self._reader.pull_into(self.source, room, partial(self._fb_merge_into, block))
            except StopIteration as end:
                return self._fb_emit_last(end)
            if block.count:
                return block
        return super()._fb_next_rows(None)

    def _fb_settle(self, block: Block | None) -> None:
        if block is not None:
            self._reader.settle(partial(self._fb_merge_into, block))

    def _fb_can_merge_into(self, block: Block) -> bool:
        """Whether `merge_steps` can make the next rows. A user's `merge` is called for each item, with TensorDicts."""
        log = self._log
        if log is None or log.packed_rows is None or self._first_unassigned < log.count:
            return False
        return self._merge is first_last and self._stride == 1 and not block.skips_episode_ends

    def _fb_merge_into(self, block: Block, steps: Rows, steps_block: Block) -> None:
        """Appends steps to the log, and writes the rows that they finish into the empty `block`."""
        log = self._log
        if log is None or not log.fits(steps):
            log = self._fb_new_log(steps)
        if block.count or self._merge is not first_last or log.packed_rows is None:
            return self._append(steps, steps_block)  # The next item is then made the general way.
        joiner = self._fb_joiner(log)
        stop = log.count + steps.count
        if block.layout is not joiner.merged or block.capacity < stop:
            block.allocate(joiner.merged, log.table.capacity)

        growing, count = merge_steps(
            log.packed_rows,
            log.table.counters.array,
            log.marks,
            log.rewards,
            log.layout.columns,
            handles_of(steps.values),
            self._log_order,
            self._growing,
            self._first_unassigned,
            steps.count,
            self._n,
            *self._fb_discounting(log),
            joiner.end_columns,
            block.columns.handles,
        )
        # One statement moves the rows on from the source's block to the log and this block, so Ctrl-C cannot tear it.
        counts = 0, stop, stop, growing, count
        steps_block.count, log.count, self._first_unassigned, self._growing, block.count = counts

    def _fb_discounting(self, log: StepLog) -> Discounting:
        if self._fb_signals is None:  # The attributes are faster to read than the settings.
            key = self._gamma, self._bootstrap, log.signals
        else:
            key = self.gamma, self.bootstrap_terminal, log.signals
        if self._per_signal_key != key:
            if self._gamma_is_default:
                warn_of_unseen_signals(self, log.layout)
            self._per_signal_arrays, self._per_signal_key = per_signal(*key), key
        return self._per_signal_arrays

    def _merged(self, log: StepLog, windows: np.ndarray) -> TensorDictBase:
        discounting = self._fb_discounting(log)
        ends, n_step = n_step_columns(log, self._log_order, windows, discounting)
        signals, device = log.signals, log.layout.device_or_none
        if self._merge is first_last:
            # These are the rows that `first_last` would return, without the cost of building the windows.
            return self._fb_joiner(log).join(log, ends, n_step)

        reward, discount, signal_bootstraps = n_step["reward"], n_step["discount"], discounting[1]
        rows, span = window_rows(self._log_order, windows, self._n)
        steps = to_tensordict(read_windows(log.table, rows, real_steps(span, self._n)), rows.shape, device)
        leaves = _checked_merge_result(call_without_grad("merge", self._merge, steps, self.gamma), len(span))
        if signals and "discount" not in leaves and "reward" in leaves and leaves["reward"].shape != reward.shape:
            raise ValueError("merge changed the shape of 'reward', so it must give a 'discount' to match")
        defaults = {"span": span, "discount": discount} | {name: log.marks[name][rows[:, 0]] for name in IDS}
        for name, column in defaults.items():
            leaves.setdefault(name, torch.from_numpy(column))
        require_fields("StepMerger, from merge,", Layout.of(leaves), MERGED)
        if signal_bootstraps.any():  # `merge` is not given `bootstrap_terminal`, so it is applied here.
            bootstrapped = log.marks["terminated"][rows[:, -1], None] & signal_bootstraps
            leaves["discount"] = _restore_discount(leaves["discount"], discount, bootstrapped)
        return to_tensordict(leaves, span.shape, device)

    def _needs_ages(self) -> bool:
        return self._stride > 1  # Otherwise a window starts at every row.

    # Settings

    def _set_n(self, n: int) -> None:
        self._n = _check_n(n)
        self._assign_again()

    def _set_gamma(self, gamma: Gamma) -> None:
        self._gamma = check_signal_count(self.gamma, check_gamma(gamma))
        self._gamma_is_default = False

    def _set_bootstrap(self, bootstrap_terminal: Flags) -> None:
        self._bootstrap = check_signal_count(self.gamma, check_bootstrap(bootstrap_terminal))

    n = Setting("_n", assign=_set_n, shared=True)
    gamma = Setting(lambda self: current_setting(self, "gamma", self._gamma), assign=_set_gamma, shared=True)
    bootstrap_terminal = Setting(
        lambda self: current_setting(self, "bootstrap_terminal", self._bootstrap), assign=_set_bootstrap, shared=True
    )
    merge = Setting("_merge", check_callable)
    stride = Setting("_stride", shared=True)

    def _fb_settings(self) -> dict[str, Any]:
        return {"n": self._n, "gamma": self._gamma, "stride": self._stride, "bootstrap_terminal": self._bootstrap}


def _check_n(n: int) -> int:
    if check_int("n", n) > MAX_WINDOW:
        raise ValueError(f"n must be at most {MAX_WINDOW:,}, not {n}; for whole episodes, pass their longest length")
    return check_int("n", n)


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
