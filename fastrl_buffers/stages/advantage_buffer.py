"""AdvantageBuffer: gathers rollouts from a step stream, and adds their GAE advantages (Schulman et al., 2016)."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from ..core.checks import check_bool, check_callable, check_fraction, check_int
from ..core.devices import as_signed, copy_into, fetch, send_floats, widest_float
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import CPU, Key, as_array, as_dense, field_of, key_of, key_path, keys_under, take_rows, to_tensordict
from ..core.pipe import State, derived
from ..core.ragged import Ragged, values_of
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..core.spec import ENV_REWARD, Flags, Gamma, Spec, per_signal, spec_of
from ..core.steps import IDS, MARKS, OrderedPipe, StepReader, dead_ends, find_jumps, is_next, marks_first, marks_of
from ..core.user_code import call_without_grad, in_eval_mode, is_module
from ..core.whole_steps import continues_along, lanes_of_rows
from ..kernels import lanes
from ..kernels.lanes import successors
from ..kernels.memory import FixedArrays, append_to_columns
from ..kernels.returns import equal_rows, linked_gae
from ..returns import scanned_trace
from .discounted import Discounted, bootstrap_setting, gamma_setting

# Asks a critic for the values of a rollout's rows, and of the states after them, without asking for a state twice.


class CriticValues:
    """The values of a rollout, whose rows are `leaves`. Every result is `[rows, K]`, in its device's widest float.

    Args:
        signals: The shape of one row's reward: `()` or `(K,)`.
        batch_size: The most rows that the critic is given in one call. On a device, it is given just so many.
        policy_values: The values that the policy gave with its actions, if those are to be reused. Then even a module
            with a `forward` of the user's own is taken to read only its `in_keys`.
    """

    def __init__(
        self,
        critic: Callable[[Any], Any],
        leaves: dict[Key, Tensor],
        signals: tuple[int, ...],
        batch_size: int | None,
        policy_values: Tensor | None,
    ) -> None:
        self._critic = critic
        self._signals = signals
        self._batch_size = batch_size
        self._policy_values = policy_values
        self._reward, self._count = leaves["reward"], len(leaves["reward"])

        after_step = {_without_next(key): leaf for key, leaf in leaves.items() if is_next(key)}  # `next_obs` as `obs`.
        if is_module(critic) and "prev_reward" in leaves:
            after_step = _previous_after_step(leaves, getattr(critic, "in_keys", ())) | after_step
        self._before, self._after = leaves, leaves | after_step
        if is_module(critic):
            # A module is given every key. Unless it is known to read only some, all must be equal to share a value.
            trusts_in_keys = policy_values is not None or _reads_only_in_keys(critic)
            in_keys = getattr(critic, "in_keys", ()) if trusts_in_keys else ()
            declared = [key for top in in_keys for key in keys_under(self._after, top)]
            self._input_keys = {*declared, *after_step} if declared else set(self._after)
        else:
            self._before = {key: self._before[key] for key in keys_under(self._before, "obs")}
            self._after = {key: self._after[key] for key in keys_under(self._after, "obs")}
            self._input_keys = set(self._after)

    def of_rows(self, device: torch.device) -> Tensor:
        """Returns V(obs) of every row."""
        if self._policy_values is None:
            return self._values(self._before, torch.arange(self._count, device=device), device, self._count)
        error_start = "with reuse_values, 'value' must have"
        return _checked_values(error_start, self._policy_values, self._count, self._signals, device)

    def of_next_states(self, value: np.ndarray, successor: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """Returns V(next_obs) of the rows that the mask `needed` marks. The other rows' entries mean nothing.

        It is the `value` of a row's `successor` where the critic's inputs are the same. The critic is asked for the
        rest, which are the bootstraps.
        """
        linked = np.flatnonzero(needed & (successor >= 0))
        for key in self._input_keys:
            linked = linked[_are_equal(self._after[key], linked, self._before.get(key), successor[linked])]
        is_bootstrap = needed.copy()
        is_bootstrap[linked] = False

        next_value = value[successor]
        bootstraps = torch.from_numpy(np.flatnonzero(is_bootstrap))
        next_value[is_bootstrap] = self._values(self._after, bootstraps, CPU, max(1, len(bootstraps))).numpy()
        return next_value

    def of_next_states_on_device(self, value: Tensor, goes_on: Tensor, needed: Tensor) -> tuple[Tensor, bool]:
        """As `of_next_states`, for whole steps on a device. It waits once, to count the bootstraps.

        `goes_on` marks the rows whose successor is in the next step. It has no entries for the last step. It also
        returns whether the rewards, the values and the bootstraps' inputs are all finite, which that wait tells too.
        """
        linked, lanes = len(goes_on), len(value) - len(goes_on)
        for key in self._input_keys:
            after, before = self._after[key], self._before.get(key)
            if before is None or field_of(before) != field_of(after):
                goes_on = torch.zeros_like(goes_on)
            else:
                is_equal = as_signed(after[:linked]) == as_signed(before[lanes:])
                goes_on = goes_on & (is_equal.flatten(1).all(1) if is_equal.ndim > 1 else is_equal)
        is_bootstrap = torch.cat([needed[:linked] & ~goes_on, needed[linked:]])
        inputs = [self._after[key] for key in self._input_keys if self._after[key].is_floating_point()]
        total = sum((values_of(leaf).sum() for leaf in (self._reward, *inputs)), value.sum())
        count, is_finite = fetch([is_bootstrap.sum(), total.isfinite()])
        bootstraps = (~is_bootstrap).byte().argsort(stable=True)[: int(count)]
        next_value = torch.cat([value[lanes:], value[:lanes]])
        next_value.index_copy_(0, bootstraps, self._values(self._after, bootstraps, value.device, lanes))
        return next_value, bool(is_finite)

    def _values(self, leaves: dict[Key, Tensor], rows: Tensor, device: torch.device, usual_size: int) -> Tensor:
        """Calls the critic on these rows. It is given copies, so that it cannot change the rollout.

        On a device the last call is filled up with repeats, since a captured CUDA graph takes only one shape.
        """
        wanted, size = len(rows), min(self._batch_size or usual_size, self._count)
        if not self._reward.is_cpu and (lacking := -wanted % size):
            rows = torch.cat([rows, rows[-1:].expand(lacking)])
        values = torch.empty((len(rows), *(self._signals or (1,))), dtype=widest_float(device), device=device)
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            count = len(chosen)
            steps = to_tensordict({key: take_rows(leaf, chosen) for key, leaf in leaves.items()}, (count,))
            result = call_without_grad("critic", self._critic, steps if is_module(self._critic) else steps["obs"])
            if isinstance(result, Mapping):
                if "value" not in result:
                    raise ValueError("critic must write the key 'value'; give the module out_keys=['value']")
                result = result["value"]
            values[start : start + count] = _checked_values("critic must return", result, count, self._signals, device)
        return values[:wanted]


def _checked_values(
    error_start: str, values: Any, count: int, signals: tuple[int, ...], device: torch.device
) -> Tensor:
    """Checks the values of `count` rows, and returns them as `[count, K]`. An error begins with `error_start`."""
    tensor = as_dense("the critic's result", values)
    if tensor.shape not in ((count, *signals), (count, *signals, 1)):
        wanted = f"{[count, *signals]}, a value for each reward" if signals else f"[{count}] or [{count}, 1]"
        raise ValueError(f"{error_start} the shape {wanted}, not {list(tensor.shape)}")
    return send_floats(tensor.reshape(count, -1), device).to(widest_float(device))


def _reads_only_in_keys(module: Any) -> bool:
    """Whether each part of it that is given a TensorDict runs a `forward` of tensordict's or TorchRL's."""
    parts = [part for part in getattr(module, "modules", list)() if isinstance(part, TensorDictModuleBase)]
    return bool(parts) and all(type(part).forward.__module__.startswith(("tensordict.", "torchrl.")) for part in parts)


def _previous_after_step(leaves: dict[Key, Tensor], in_keys: Iterable[Key]) -> dict[Key, Tensor]:
    """What a stepper's `previous` would give with each row's `next_obs`."""
    if "span" in leaves:
        if any(key_path(key)[0] in ("prev_action", "prev_reward") for key in in_keys):
            raise ValueError(
                "critic reads the previous step, which merged rows lack for 'next_obs'; drop the StepMerger"
            )
        return {}
    after = {key_of(("prev_action", *key_path(key)[1:])): leaves[key] for key in keys_under(leaves, "action")}
    after |= {
        "prev_reward": leaves.get(ENV_REWARD, leaves["reward"]),
        "is_first": torch.zeros_like(leaves["terminated"]),
    }
    return {key: leaf for key, leaf in after.items() if key in leaves}


def _without_next(key: Key) -> Key:
    """Returns "obs" for "next_obs", and likewise for any other key, nested or not."""
    top, *rest = key_path(key)
    return key_of((top.removeprefix("next_"), *rest))


def _are_equal(after: Tensor, rows: np.ndarray, before: Tensor | None, successors: np.ndarray) -> np.ndarray:
    """Marks each `i` for which `after[rows[i]]` is the same as `before[successors[i]]`."""
    if before is None or field_of(before) != field_of(after):
        return np.zeros(len(rows), np.bool_)
    if not after.is_cpu or type(after) is Ragged:
        return ~find_jumps(take_rows(after, torch.from_numpy(rows)), take_rows(before, torch.from_numpy(successors)))
    return equal_rows(_bytes_of(after), rows, _bytes_of(before), successors)


def _bytes_of(leaf: Tensor) -> np.ndarray:
    return as_array("obs", leaf).reshape(len(leaf), -1).view(np.uint8)


# The stage


_MAX_RESERVED_BYTES = 1 << 30
_NORMALIZE_CANCELS_STRENGTHS = "normalize=True would cancel the signals' strengths; give it to their combine instead"


class AdvantageBuffer(OrderedPipe, Discounted):
    """Gathers a rollout of at least `size` rows, and emits it as one item with `value`, `advantage` and `value_target`.

        delta        = reward + discount * V(next_obs) - V(obs)
        advantage    = delta + discount * lam**span * advantage[successor]
        value_target = advantage + V(obs)

    A row's successor is the row of the same rollout that starts where it ends. A single step has span 1 and the
    discount `gamma`, or 0 if it is terminated. Rows from a StepMerger bring their own `span` and `discount`.
    With `[K]` rewards, the critic's values and the results are `[K]` too. A row that has `final_obs_missing` and is not
    terminated gets the advantage 0. An advantage that is not finite raises.

    The critic sees each row once: V(next_obs) is the successor's value wherever the critic's inputs are the same. It
    is asked for the other next states, the bootstraps, in a call of their own. Its modules are in eval mode meanwhile.

    Args:
        critic: V, as a callable of `obs`, or as a TensorDictModule that writes `value`.
        size: The fewest rows in a rollout. Only the stream's last rollout may be shorter.
        gamma: The discount per step. It defaults to the stream's, or else to 0.99. With `[K]` rewards, it
            may be given per signal.
        lam: GAE's lambda.
        normalize: Whether to standardise `advantage` over each rollout. `value_target` is left alone.
        critic_batch_size: The most rows that the critic is given in one call. If the rows are on a device, every call
            has just so many.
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
        if self.normalize and signals and ENV_REWARD in rows and not _is_only_scaled(spec_of(self.source)):
            raise ValueError(_NORMALIZE_CANCELS_STRENGTHS)
        policy_values = None
        if self.reuse_values:
            _require_value(all_leaves)
            policy_values = all_leaves["value"]
        values = CriticValues(self.critic, leaves, signals, self.critic_batch_size, policy_values)
        is_dead_end = dead_ends(leaves)
        with in_eval_mode(self.critic):
            if whole_steps is None or "span" in leaves:
                marks = marks_of(rows)
                span, discount = self._spans_and_discounts(rows, marks)
                value, advantage = estimate_on_host(rows, values, marks, span, discount, self.lam, is_dead_end)
            else:
                gamma, bootstrap = self._fb_discounting(rows.layout)
                value, advantage = estimate_on_device(
                    rows, values, len(whole_steps), gamma, bootstrap, self.lam, is_dead_end
                )

        target = advantage + value
        if self.normalize:
            advantage = _standardised(advantage, is_dead_end)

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
        rows = {} if self._log is None or not self._log.count else self._log.read()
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


def _is_only_scaled(spec: Spec) -> bool:
    return bool(spec.scaled) and spec.rewards is None


def _standardised(advantage: Tensor, is_dead_end: Tensor | None) -> Tensor:
    """Dead ends keep their 0, and do not count."""
    if is_dead_end is None:
        return (advantage - advantage.mean(0)) / (advantage.std(0, correction=min(1, len(advantage) - 1)) + 1e-8)
    is_real = ~is_dead_end.to(advantage.device)[:, None]
    count = is_real.sum()
    centred = (advantage - advantage.sum(0) / count.clamp(min=1)) * is_real
    return centred / ((centred.square().sum(0) / (count - 1).clamp(min=1)).sqrt() + 1e-8)


def _require_finite(rows: Rows, value: Tensor, advantage: Tensor) -> None:
    """Raises an error that names the cause of any NaN or infinity. A trace carries one back, so the last row has it."""
    is_bad = ~advantage.float().isfinite().all(1)
    if not is_bad.any():
        return
    row = int(is_bad.nonzero()[-1])
    cause = "the critic's value of its 'next_obs'"
    if not rows["reward"][row].isfinite().all():
        cause = "its 'reward'"
    elif not value[row].isfinite().all():
        cause = "the critic's value of its 'obs'"
    ids = ", ".join(f"{name} {int(rows[name][row])}" for name in IDS)
    raise ValueError(
        f"the 'advantage' at {ids} is not finite, because of {cause}; a NanGuard before the AdvantageBuffer finds or "
        "drops rows with NaN and inf. If there are none, the critic has diverged"
    )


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
    rows: Rows,
    values: CriticValues,
    marks: np.ndarray,
    span: np.ndarray,
    discount: np.ndarray,
    lam: float,
    is_dead_end: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For any rollout, from its rows' `marks` and `span` `[rows]`, and their `discount` `[rows, K]`."""
    successor = successors(marks, span)
    value = values.of_rows(CPU).numpy()
    reward = rows.array("reward").reshape(rows.count, -1)
    if is_dead_end is not None and (stops := is_dead_end.numpy(force=True)[:, None]).any():
        reward, discount = np.where(stops, value, reward), np.where(stops, 0.0, discount)  # This makes their delta 0.
    next_value = values.of_next_states(value, successor, needed=(discount != 0).any(1))
    advantage = linked_gae(reward, value, next_value, discount, lam**span, successor)
    result = torch.from_numpy(value), torch.from_numpy(advantage)
    if not np.abs(advantage).max() <= np.finfo(np.float32).max:
        _require_finite(rows, *result)
    return result


def estimate_on_device(
    rows: Rows,
    values: CriticValues,
    num_lanes: int,
    gamma: np.ndarray,
    bootstrap_terminal: np.ndarray,
    lam: float,
    is_dead_end: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For whole steps, where a row's successor can only be `num_lanes` rows on. The two settings are `[K]`."""
    leaves, device = rows.leaves(), rows.layout.device
    usual, if_terminated = send_floats(np.stack([gamma, gamma * bootstrap_terminal]), device)
    discount = torch.where(leaves["terminated"][:, None], if_terminated, usual)
    goes_on = continues_along({key: leaves[key] for key in MARKS.keys}, dim=0, distance=num_lanes)

    value = values.of_rows(device)
    reward = leaves["reward"].view_as(value)
    if is_dead_end is not None:
        reward, discount = torch.where(is_dead_end[:, None], value, reward), discount * ~is_dead_end[:, None]
    is_discounted = discount != 0
    next_value, is_finite = values.of_next_states_on_device(value, goes_on, needed=is_discounted.any(1))
    delta = reward - value + torch.where(is_discounted, discount * next_value, 0.0)
    decay = lam * discount
    decay[:-num_lanes].mul_(goes_on[:, None])
    by_step = (-1, num_lanes, value.shape[1])
    if not is_finite:  # Only then does it wait a second time.
        _require_finite(rows, value, delta)
    return value, scanned_trace(delta.view(by_step), decay.view(by_step)).view_as(value)


class RolloutLog:
    """Copies of up to `capacity` steps, in the order of their arrival.

    Each key has a column of its own, so that the finished rollout is handed out without another copy. That of a
    ragged key is a dict with the Ragged of each item, by its first row.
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
                    {}
                    if key in layout.ragged_keys
                    else torch.empty((capacity, *shape), dtype=dtype, device=layout.device)
                    for key, (dtype, shape) in layout.fields.items()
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
        log = RolloutLog(layout, capacity, self.read() if self.count else None)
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
            targets, sources = [], []
            for column, leaf in zip(self._columns, rows.tensors):
                if type(column) is dict:
                    column[start] = leaf.clone()
                else:
                    targets.append(column[start:stop])
                    sources.append(leaf)
            copy_into(targets, sources)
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
        columns = (torch.cat([*each.values()]) if type(each) is dict else each for each in self._columns)
        return Rows(self.layout, self.count, [column[: self.count] for column in columns])
