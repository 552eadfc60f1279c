"""AdvantageBuffer: gathers rollouts from a step stream, and adds their GAE advantages (Schulman et al., 2016)."""

import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ..core.blocks import Block
from ..core.checks import check_bool, check_callable, check_float, check_int
from ..core.discounting import Flags, Gamma, check_bootstrap, check_gamma, check_signal_count, per_signal
from ..core.layout import Key, Layout, Rows, as_array, key_path, to_tensordict
from ..core.pipe import Item, RowPipe, State
from ..core.setting_property import Setting, or_none
from ..core.steps import OrderedPipe, StepReader, marks_of
from ..kernels import lanes
from ..storage.rollout_log import RolloutLog
from .critic_values import CriticValues
from .per_signal_settings import (
    DEFAULT_GAMMA,
    all_signals_before,
    comes_from_signals,
    current_setting,
    inherited,
    signals_before,
    warn_of_unseen_signals,
)
from .rollout_gae import estimate_on_device, estimate_on_host
from .step_merger import StepMerger

_MAX_RESERVED_BYTES = 1 << 30
_NORMALIZE_CANCELS_STRENGTHS = "normalize=True would cancel the signals' strengths; give it to their combine instead"


class AdvantageBuffer(OrderedPipe, RowPipe):
    """Gathers a rollout of at least `size` rows, and emits it as one item with `value`, `advantage` and `value_target`.

        delta        = reward + discount * V(next_obs) - V(obs)
        advantage    = delta + discount * lam**span * advantage[successor]
        value_target = advantage + V(obs)

    A row's successor is the row of the same rollout that starts where it ends. A single step has span 1 and the
    discount `gamma`, or 0 if it is terminated. Rows from a StepMerger bring their own `span` and `discount`.
    With `[K]` rewards, the critic's values and the results are `[K]` too.

    The critic sees each row once: V(next_obs) is the successor's value wherever the critic's inputs are the same. It
    is asked for the other next states, the bootstraps, in a call of their own.

    Args:
        critic: V, as a callable of `obs`, or as a TensorDictModule that writes `value`.
        size: The fewest rows in a rollout. Only the stream's last rollout may be shorter.
        gamma: The discount per step. It defaults to that of a RewardSignals upstream, or else to 0.99. With `[K]`
            rewards, it may be given per signal.
        lam: GAE's lambda.
        normalize: Whether to standardise `advantage` over each rollout. `value_target` is left alone.
        critic_batch_size: The most rows that the critic is given in one call.
        bootstrap_terminal: Whether a terminated row keeps its discount. It defaults to that of a RewardSignals
            upstream, or else to False. With `[K]` rewards, it may be given per signal.
        reuse_values: Whether to keep the `value` that the policy gave with each action, so that the critic is asked
            only for the bootstraps. It saves a pass through a network that the policy and the critic share.
    """

    _fb_shown = ("_size", "_gamma", "_lam")
    _fb_reuse_values = False

    def __init__(
        self,
        source: Iterable[Any],
        critic: Callable[[Any], Any],
        *,
        size: int = 2048,
        gamma: Gamma | None = None,
        lam: float = 0.95,
        normalize: bool = False,
        critic_batch_size: int | None = None,
        bootstrap_terminal: Flags | None = None,
        reuse_values: bool = False,
    ) -> None:
        super().__init__(source)
        self.critic = check_callable("critic", critic)
        self._size = check_int("size", size)
        if gamma is not None:
            gamma = check_gamma(gamma)
        if bootstrap_terminal is not None:
            bootstrap_terminal = check_bootstrap(bootstrap_terminal)
        self._lam = check_float("lam", lam, 0, 1)
        self._critic_chunk_size = or_none(check_int)("critic_batch_size", critic_batch_size)
        self._fb_reuse_values = check_bool("reuse_values", reuse_values)

        self._merger = self.find(StepMerger)
        self._check_merger_stride()
        inherited(self._merger, "gamma", gamma)  # These two calls only check that the settings agree.
        inherited(self._merger, "bootstrap_terminal", bootstrap_terminal)

        self._fb_signals = signals_before(self)
        self._fb_all_signals = all_signals_before(self)
        # Each of these two is None if neither the caller nor a RewardSignals gave it.
        self._gamma = inherited(self._fb_signals, "gamma", gamma)
        self._bootstrap_terminal = inherited(self._fb_signals, "bootstrap_terminal", bootstrap_terminal)
        self._set_normalize(normalize)

        self._reader = StepReader(
            "AdvantageBuffer", needs=("obs", "next_obs", "reward"), writes=("advantage", "value_target")
        )
        self._log: RolloutLog | None = None  # The rows of the next rollout.

    def _fb_next_rows(self, block: Block | None) -> Item:
        self._check_merger_stride()  # The merger's `n` may have been assigned since the last rollout.
        while (missing := self._size - (0 if self._log is None else self._log.count)) > 0:
            try:
                self._reader.pull_into(self.source, missing, self._append)
            except StopIteration:
                if self._log is None or not self._log.count:
                    raise
                break
        assert self._log is not None
        rollout = self._rollout(self._log.rows(), self._log.lanes)
        self._log = None  # The rows are dropped last, so that a critic that raises loses none.
        return rollout

    def _fb_settle(self, block: Block | None) -> None:
        self._reader.settle(self._append)

    def _append(self, rows: Rows, block: Block) -> None:
        """Appends rows to the log. A full log is replaced by a larger one."""
        log = self._log
        if log is None or not log.fits(rows):
            if self._fb_reuse_values:
                _require_value(rows.layout.keys)
            # Room for a whole rollout is reserved at once, up to a limit: `size` may be huge, to mean the whole stream.
            capacity = min(self._size, _MAX_RESERVED_BYTES // rows.layout.width) + rows.count
            if log is None:
                log = RolloutLog(rows.layout, capacity)
            else:
                log = log.copy(rows.layout, max(capacity, 2 * log.count + rows.count))
            self._log = log
        log.append(rows, block)

    def _rollout(self, rows: Rows, whole_steps: range | None = None) -> Item:
        """Returns the rows with their values, advantages and value targets. `whole_steps` is the log's `lanes`."""
        count, signals = rows.count, rows.layout.fields["reward"].shape
        all_leaves = rows.leaves()
        leaves = {key: leaf for key, leaf in all_leaves.items() if key_path(key)[0] != "value"}
        if self._gamma is None and "span" not in leaves:
            warn_of_unseen_signals(self, rows.layout)
        policy_values = None
        if self._fb_reuse_values:
            _require_value(all_leaves)
            policy_values = all_leaves["value"]
        values = CriticValues(self.critic, leaves, signals, self._critic_chunk_size or count, policy_values)
        if whole_steps is None or "span" in leaves:
            marks = marks_of(rows)
            span, discount = self._spans_and_discounts(leaves, marks, signals)
            value, advantage = estimate_on_host(rows, values, marks, span, discount, self._lam)
        else:
            gamma, bootstrap = per_signal(self._own_gamma(), self._own_bootstrap_terminal(), signals)
            value, advantage = estimate_on_device(rows, values, len(whole_steps), gamma, bootstrap, self._lam)

        target = advantage + value
        if self._normalize:
            if signals and comes_from_signals(self, rows.layout):
                warnings.warn(_NORMALIZE_CANCELS_STRENGTHS, stacklevel=2)
            advantage = (advantage - advantage.mean(0)) / (advantage.std(0, correction=min(1, count - 1)) + 1e-8)

        for name, column in (("value", value), ("advantage", advantage), ("value_target", target)):
            leaves[name] = column.float().reshape(-1, *signals)
        for name in self._reader.missing_ids:  # The ids that the source's items lacked.
            del leaves[name]
        if rows.layout.device_or_none is not None:
            return to_tensordict(leaves, (count,), rows.layout.device)
        return Rows(Layout.of(leaves), count, [*leaves.values()])

    def _spans_and_discounts(
        self, leaves: dict[Key, Tensor], marks: np.ndarray, signals: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's span `[rows]` and its discounts `[rows, K]`."""
        gamma, bootstrap = per_signal(self._own_gamma(), self._own_bootstrap_terminal(), signals)
        if "span" not in leaves:  # The rows are single steps.
            return np.ones(len(marks), np.int64), np.where(marks["terminated"][:, None] & ~bootstrap, 0.0, gamma)

        span = as_array("span", leaves["span"])
        discount = as_array("discount", leaves["discount"])
        if span.min() < 1:
            raise ValueError(f"'span' counts a row's steps and must be at least 1, not {span.min()}")
        if discount.shape[1:] not in ((), signals):
            raise ValueError(
                f"'discount' has shape {list(discount.shape)}, but needs one a row, or one for each reward"
            )
        discount = discount.reshape(len(span), -1) * np.ones(len(gamma))
        self._check_discounts(marks, span, discount, gamma, bootstrap)
        if self._merger is None:
            _check_stride_of_rows(marks, span)
        return span, discount

    def get_state(self) -> State:
        rows = {} if self._log is None else self._log.read()
        own_lanes = None if self._log is None else self._log.lanes
        whole_steps = own_lanes and (own_lanes.start, own_lanes.stop, own_lanes.step)
        return super().get_state() | {"rows": rows, "whole_steps": whole_steps}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._log = None
        if initial_state:
            whole_steps = initial_state.get("whole_steps")
            self._log = RolloutLog.of(initial_state["rows"], range(*whole_steps) if whole_steps else None)

    # Checks of merged rows

    def _check_merger_stride(self) -> None:
        merger = self._merger
        if merger is not None and merger.n % merger.stride:
            raise _stride_error(merger.stride, merger.n)

    def _check_discounts(
        self, marks: np.ndarray, span: np.ndarray, discount: np.ndarray, gamma: np.ndarray, bootstrap: np.ndarray
    ) -> None:
        """Checks that merged rows' discounts agree with the `gamma` and `bootstrap_terminal` that this stage has."""
        wrong = (discount != 0) & ~np.isclose(discount, gamma ** span[:, None], rtol=1e-5, atol=1e-30)
        if self._gamma is not None and wrong.any():
            self._report_disagreement(
                "gamma",
                f"gamma={self._gamma} disagrees with merged rows whose 'discount' is {discount[wrong][0]:g} "
                f"over {span[wrong.any(1)][0]} steps; leave gamma out",
            )
        wrong = marks["terminated"][:, None] & ((discount != 0) != bootstrap)
        if self._bootstrap_terminal is not None and self._merger is None and wrong.any():
            self._report_disagreement(
                "bootstrap_terminal",
                f"bootstrap_terminal={self._bootstrap_terminal} disagrees with the 'discount' of merged rows that are "
                "terminated; give it to their StepMerger, and leave it out here",
            )

    def _report_disagreement(self, name: str, message: str) -> None:
        """Raises, unless the setting `name` was changed during the run.

        A change on this stage gives a warning. After a change upstream, the rows are right to follow that.
        """
        if name in self._fb_assigned:
            warnings.warn(f"the rows' own discount is used, since {message}", stacklevel=2)
        elif not any(stage is not None and name in stage._fb_changed() for stage in (self._merger, self._fb_signals)):
            raise ValueError(message)

    # Settings

    def _own_gamma(self) -> Gamma:
        """Returns the `gamma` that this stage applies to single steps."""
        gamma = current_setting(self, "gamma", self._gamma)
        return DEFAULT_GAMMA if gamma is None else gamma

    def _own_bootstrap_terminal(self) -> Flags:
        """Returns the `bootstrap_terminal` that this stage applies to single steps."""
        return current_setting(self, "bootstrap_terminal", self._bootstrap_terminal) or False

    def _rollout_gamma(self) -> Gamma:
        return self._own_gamma() if self._merger is None else self._merger.gamma

    def _rollout_bootstrap_terminal(self) -> Flags:
        return self._own_bootstrap_terminal() if self._merger is None else self._merger.bootstrap_terminal

    def _set_gamma(self, gamma: Gamma | None) -> None:
        if gamma is not None or self._gamma is not None:
            self._refuse_if_merged()
            self._gamma = check_signal_count(self._own_gamma(), check_gamma(gamma))

    def _set_bootstrap_terminal(self, bootstrap_terminal: Flags | None) -> None:
        if bootstrap_terminal is not None or self._bootstrap_terminal is not None:
            self._refuse_if_merged()
            self._bootstrap_terminal = check_signal_count(self._own_gamma(), check_bootstrap(bootstrap_terminal))

    def _refuse_if_merged(self) -> None:
        if self._merger is not None:
            raise ValueError("merged rows bring their own discount; assign it to the StepMerger")

    def _set_normalize(self, normalize: bool) -> None:
        normalize = check_bool("normalize", normalize)
        if normalize and self._fb_signals is not None and isinstance(self._fb_signals.gamma, tuple):
            raise ValueError(_NORMALIZE_CANCELS_STRENGTHS)  # A tuple of gammas means that there are several signals.
        self._normalize = normalize

    size = Setting("_size", check_int)
    gamma = Setting(_rollout_gamma, assign=_set_gamma)
    lam = Setting("_lam", lambda name, lam: check_float(name, lam, 0, 1))
    normalize = Setting("_normalize", assign=_set_normalize)
    critic_batch_size = Setting("_critic_chunk_size", or_none(check_int))
    bootstrap_terminal = Setting(_rollout_bootstrap_terminal, assign=_set_bootstrap_terminal)
    reuse_values = Setting("_fb_reuse_values", check_bool)

    def _fb_settings(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "gamma": self._gamma,
            "lam": self._lam,
            "normalize": self._normalize,
            "bootstrap_terminal": self._bootstrap_terminal,
        }


def _require_value(keys: Collection[Key]) -> None:
    if "value" not in keys:
        raise ValueError(
            f"reuse_values=True needs the key 'value', but the rows have only {list(keys)}; have the policy return "
            "{'action': ..., 'value': ...}, or set reuse_values=False"
        )


def _stride_error(stride: int, n: int) -> ValueError:
    return ValueError(
        f"AdvantageBuffer needs each merged row to end where another starts, but stride={stride} does not "
        f"divide n={n}; choose a stride that does"
    )


def _check_stride_of_rows(marks: np.ndarray, span: np.ndarray) -> None:
    """Checks the stride of merged rows whose StepMerger is not in the graph, from the rows themselves.

    It raises if a row ends inside the next row of its episode, at a step where no row starts.
    """
    start = marks["step_id"]
    end = start + span
    stride = max(int(np.gcd.reduce(start)), 1)
    after = lanes.following(marks)
    has_next = (after >= 0) & (marks["episode_id"][after] == marks["episode_id"]) & (start < start[after])
    ends_inside_next = (
        has_next & (start[after] < end) & (end < end[after]) & ~(marks["terminated"] | marks["truncated"])
    )
    if (span[ends_inside_next] % stride).any():
        raise _stride_error(stride, span[ends_inside_next].max())
