"""AdvantageBuffer: gathers rollouts from a step stream, and adds their GAE advantages (Schulman et al., 2016)."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_callable, check_fraction, check_int
from ..core.devices import copy_into, send_floats
from ..core.discounting import Flags, Gamma, per_signal
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import CPU, Key, as_array, key_path
from ..core.pipe import State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.scan import scanned_trace
from ..core.settings import Setting, or_none
from ..core.spec import ENV_REWARD, Spec, spec_of
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_first, marks_of
from ..core.whole_steps import continues_along, lanes_of_rows
from ..kernels import lanes
from ..kernels.lanes import successors
from ..kernels.memory import FixedArrays, append_to_columns
from ..kernels.returns import linked_gae
from .critic_values import CriticValues
from .discounted import Discounted, bootstrap_setting, gamma_setting

_MAX_RESERVED_BYTES = 1 << 30
_NORMALIZE_CANCELS_STRENGTHS = "normalize=True would cancel the signals' strengths; give it to their combine instead"


class AdvantageBuffer(OrderedPipe, Discounted):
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
        gamma: The discount per step. It defaults to the stream's, or else to 0.99. With `[K]` rewards, it
            may be given per signal.
        lam: GAE's lambda.
        normalize: Whether to standardise `advantage` over each rollout. `value_target` is left alone.
        critic_batch_size: The most rows that the critic is given in one call.
        bootstrap_terminal: Whether a terminated row keeps its discount. It defaults to the stream's, or else to
            False. With `[K]` rewards, it may be given per signal.
        reuse_values: Whether to keep the `value` that the policy gave with each action, so that the critic is asked
            only for the bootstraps. It saves a pass through a network that the policy and the critic share.
    """

    critic = Setting(check_callable)
    size = Setting(check_int, shown=True, saved=True)
    gamma = gamma_setting()
    lam = Setting(check_fraction, shown=True, saved=True)
    normalize = Setting(check_bool, on_change=lambda self, normalize: self._check_normalize(normalize), saved=True)
    critic_batch_size = Setting(or_none(check_int))
    bootstrap_terminal = bootstrap_setting()
    reuse_values = Setting(check_bool)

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
        self._reader = StepReader(
            "AdvantageBuffer", self.source, needs=("obs", "next_obs", "reward"), writes=("advantage", "value_target")
        )
        self.critic, self.size, self.lam, self.normalize = critic, size, lam, normalize
        self.critic_batch_size, self.reuse_values = critic_batch_size, reuse_values
        self._fb_set_discounting(gamma, bootstrap_terminal)
        self._fb_refuse_twice("AdvantageBuffer")
        self._check_normalize(self.normalize)
        self._check_stride()
        self._log: RolloutLog | None = None  # The rows of the next rollout.

    @derived
    def spec(self) -> Spec:
        return super().spec.replace(summed_by="AdvantageBuffer")

    def pull(self, want: Want = ONE_STEP) -> Rows:
        self._check_stride()  # A StepMerger's `n` may have been assigned since the last rollout.
        while (missing := self.size - (0 if self._log is None else self._log.count)) > 0:
            try:
                rows = self._reader.pull(self.source, Want(missing))
            except StopIteration:
                if self._log is None or not self._log.count:
                    raise
                break
            self._append(rows)
        assert self._log is not None
        rollout = self._rollout(self._log.rows(), self._log.lanes)
        self._log = None  # The rows are dropped last, so that a critic that raises loses none.
        return rollout

    def _append(self, rows: Rows) -> None:
        """Appends rows to the log. A full log is replaced by a larger one."""
        log = self._log
        if log is None or not log.fits(rows):
            if self.reuse_values:
                _require_value(rows.layout.keys)
            # Room for a whole rollout is reserved at once, up to a limit: `size` may be huge, to mean the whole stream.
            capacity = min(self.size, _MAX_RESERVED_BYTES // rows.layout.width) + rows.count
            if log is None:
                log = RolloutLog(rows.layout, capacity)
            else:
                log = log.copy(rows.layout, max(capacity, 2 * log.count + rows.count))
            self._log = log
        log.append(rows)

    def _rollout(self, rows: Rows, whole_steps: range | None = None) -> Rows:
        """Returns the rows with their values, advantages and value targets. `whole_steps` is the log's `lanes`."""
        count, signals = rows.count, rows.layout.fields["reward"].shape
        all_leaves = rows.leaves()
        leaves = {key: leaf for key, leaf in all_leaves.items() if key_path(key)[0] != "value"}
        if self.normalize and signals and spec_of(self.source).rewards != "scaled" and ENV_REWARD in rows:
            raise ValueError(_NORMALIZE_CANCELS_STRENGTHS)
        policy_values = None
        if self.reuse_values:
            _require_value(all_leaves)
            policy_values = all_leaves["value"]
        values = CriticValues(self.critic, leaves, signals, self.critic_batch_size or count, policy_values)
        if whole_steps is None or "span" in leaves:
            marks = marks_of(rows)
            span, discount = self._spans_and_discounts(rows, marks)
            value, advantage = estimate_on_host(rows, values, marks, span, discount, self.lam)
        else:
            gamma, bootstrap = self._fb_discounting(rows.layout)
            value, advantage = estimate_on_device(rows, values, len(whole_steps), gamma, bootstrap, self.lam)

        target = advantage + value
        if self.normalize:
            advantage = (advantage - advantage.mean(0)) / (advantage.std(0, correction=min(1, count - 1)) + 1e-8)

        for name, column in (("value", value), ("advantage", advantage), ("value_target", target)):
            leaves[name] = column.float().reshape(-1, *signals)
        for name in self._reader.missing_ids:  # The ids that the source's items lacked.
            del leaves[name]
        return Layout.of(leaves, rows.layout.device).check(leaves, count)

    def _spans_and_discounts(self, rows: Rows, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's span `[rows]` and its discounts `[rows, K]`."""
        if "span" not in rows:  # The rows are single steps.
            gamma, bootstrap = self._fb_discounting(rows.layout)
            return np.ones(len(marks), np.int64), np.where(marks["terminated"][:, None] & ~bootstrap, 0.0, gamma)

        signals = rows.layout.fields["reward"].shape
        gamma, bootstrap = per_signal(self.gamma, self.bootstrap_terminal, signals)
        span, discount = as_array("span", rows["span"]), as_array("discount", rows["discount"])
        if span.min() < 1:
            raise ValueError(f"'span' counts a row's steps and must be at least 1, not {span.min()}")
        if discount.shape[1:] not in ((), signals):
            raise ValueError(
                f"'discount' has shape {list(discount.shape)}, but needs one a row, or one for each reward"
            )
        discount = discount.reshape(len(span), -1) * np.ones(len(gamma))
        self._check_discounts(marks, span, discount, gamma, bootstrap)
        if spec_of(self.source).window is None:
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

    def _check_stride(self) -> None:
        n, stride = spec_of(self.source).window or (1, 1)
        if n % stride:
            raise _stride_error(stride, n)

    def _check_discounts(
        self, marks: np.ndarray, span: np.ndarray, discount: np.ndarray, gamma: np.ndarray, bootstrap: np.ndarray
    ) -> None:
        """Checks the discounts of merged rows, whose StepMerger is hidden, against what this stage was given."""
        wrong = (discount != 0) & ~np.isclose(discount, gamma ** span[:, None], rtol=1e-5, atol=1e-30)
        if self._fb_own_gamma is not None and wrong.any():
            raise ValueError(
                f"gamma={self.gamma} disagrees with merged rows whose 'discount' is {discount[wrong][0]:g} "
                f"over {span[wrong.any(1)][0]} steps; leave gamma out"
            )
        wrong = marks["terminated"][:, None] & ((discount != 0) != bootstrap)
        if self._fb_own_bootstrap is not None and wrong.any():
            raise ValueError(
                f"bootstrap_terminal={self.bootstrap_terminal} disagrees with the 'discount' of merged rows that are "
                "terminated; give it to their StepMerger, and leave it out here"
            )

    # Settings

    def _fb_assign_gamma(self, gamma: Gamma | None) -> None:
        self._refuse_if_merged("gamma", gamma)
        super()._fb_assign_gamma(gamma)

    def _fb_assign_bootstrap(self, flags: Flags | None) -> None:
        self._refuse_if_merged("bootstrap_terminal", flags)
        super()._fb_assign_bootstrap(flags)

    def _refuse_if_merged(self, name: str, value: object) -> None:
        if value is not None and spec_of(self.source).kind == "merged":
            raise ValueError(f"merged rows bring their own discount; assign {name} to the StepMerger")

    def _check_normalize(self, normalize: bool) -> None:
        spec = spec_of(self.source)
        if normalize and spec.rewards == "signals" and isinstance(spec.bootstrap_terminal, tuple):  # There are several.
            raise ValueError(_NORMALIZE_CANCELS_STRENGTHS)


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


def estimate_on_host(
    rows: Rows, values: CriticValues, marks: np.ndarray, span: np.ndarray, discount: np.ndarray, lam: float
) -> tuple[Tensor, Tensor]:
    """For any rollout, from its rows' `marks` and `span` `[rows]`, and their `discount` `[rows, K]`."""
    successor = successors(marks, span)
    value = values.of_rows(CPU).numpy()
    next_value = values.of_next_states(value, successor, needed=(discount != 0).any(1))
    reward = as_array("reward", rows.leaves()["reward"]).reshape(rows.count, -1)
    advantage = linked_gae(reward, value, next_value, discount, lam**span, successor)
    return torch.from_numpy(value), torch.from_numpy(advantage)


def estimate_on_device(
    rows: Rows, values: CriticValues, num_lanes: int, gamma: np.ndarray, bootstrap_terminal: np.ndarray, lam: float
) -> tuple[Tensor, Tensor]:
    """For whole steps, where a row's successor can only be `num_lanes` rows on. The two settings are `[K]`."""
    leaves, device = rows.leaves(), rows.layout.device
    usual, if_terminated = send_floats(np.stack([gamma, gamma * bootstrap_terminal]), device)
    discount = torch.where(leaves["terminated"][:, None], if_terminated, usual)
    goes_on = continues_along({key: leaves[key] for key in MARKS.keys}, dim=0, distance=num_lanes)

    value = values.of_rows(device)
    is_discounted = discount != 0
    next_value = values.of_next_states_on_device(value, goes_on, needed=is_discounted.any(1))
    delta = leaves["reward"].view_as(value) - value + torch.where(is_discounted, discount * next_value, 0.0)
    decay = lam * discount
    decay[:-num_lanes].mul_(goes_on[:, None])
    by_step = (-1, num_lanes, value.shape[1])
    return value, scanned_trace(delta.view(by_step), decay.view(by_step)).view_as(value)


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
