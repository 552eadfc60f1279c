"""Generalised advantage estimation on a step stream."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_callable, check_float, check_int
from ..core.layout import Key, Rows, as_array, key_of, key_path, to_tensordict
from ..core.models import call_without_grad, is_module
from ..core.pipe import State
from ..core.settings import Setting, or_none
from ..core.steps import OrderedPipe, StepReader, is_next
from ..kernels import lanes
from ..kernels.returns import linked_gae
from ..storage.step_log import StepLog
from .per_signal_settings import (
    ENV_REWARD,
    Flags,
    Gamma,
    SignalSource,
    all_signals_before,
    bootstraps,
    followed,
    gammas,
    in_force,
    like,
    signals_before,
    spread,
    warn_if_out_of_sight,
)
from .step_merger import StepMerger

_DEFAULTS = {"gamma": 0.99, "bootstrap_terminal": False}
_CANCELS = "normalize=True would cancel the signals' strengths; give it to their combine instead"


class AdvantageBuffer(OrderedPipe):
    """Gathers `size` rows or more, and emits them as one item with `value`, `advantage` and `value_target`.

        delta     = reward + discount * V(next_obs) - V(obs)
        advantage = delta + discount * lam**span * advantage[successor]

    The successor is the row of this rollout that starts where this one ends. Unmerged rows have span 1
    and the discount `gamma` (default 0.99), or 0 if terminated; rows from a StepMerger bring their own.
    `critic` is a callable of `obs`, or a TensorDictModule that writes `value`, and sees at most
    `critic_batch_size` rows a call. `normalize` standardises `advantage`, and leaves `value_target` alone.
    With `bootstrap_terminal`, a terminated row keeps its discount. With `[K]` rewards, the critic and the results
    are `[K]` too, and `gamma` and `bootstrap_terminal` may be given per signal. Both default to those of the
    RewardSignals upstream.
    """

    _fb_shown = ("_size", "_gamma", "_lam")
    _fb_signals: SignalSource | None = None  # Those upstream, whose settings it follows.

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
    ) -> None:
        super().__init__(source)
        self.critic = check_callable("critic", critic)
        self._size = check_int("size", size)
        self._gamma = None if gamma is None else gammas(gamma)
        self._bootstrap_terminal = None if bootstrap_terminal is None else bootstraps(bootstrap_terminal)
        self._lam = check_float("lam", lam, 0, 1)
        self._chunk = None if critic_batch_size is None else check_int("critic_batch_size", critic_batch_size)
        self._merger = merger = self.find(StepMerger)
        self._check_merger()
        followed(merger, gamma=self._gamma, bootstrap_terminal=self._bootstrap_terminal)
        self._fb_signals, self._fb_all_signals = signals_before(self), all_signals_before(self)
        own = {"gamma": self._gamma, "bootstrap_terminal": self._bootstrap_terminal}
        self._gamma, self._bootstrap_terminal = followed(self._fb_signals, **own)
        self._set_normalize(normalize)
        self._reader = StepReader(
            "AdvantageBuffer", needs=("obs", "next_obs", "reward"), writes=("advantage", "value_target")
        )
        self._log: StepLog | None = None

    def _set_normalize(self, normalize: bool) -> None:
        if (
            check_bool("normalize", normalize)
            and self._fb_signals is not None
            and isinstance(self._fb_signals.gamma, tuple)
        ):
            raise ValueError(_CANCELS)
        self._normalize = bool(normalize)

    def _fb_settings(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "gamma": self._gamma,
            "lam": self._lam,
            "normalize": self._normalize,
            "bootstrap_terminal": self._bootstrap_terminal,
        }

    def _discounting(self, name: str) -> Any:
        """`gamma` or `bootstrap_terminal`, as the next rollout gets it."""
        return self._own(name) if self._merger is None else getattr(self._merger, name)

    def _own(self, name: str) -> Any:
        value = in_force(self, name, getattr(self, f"_{name}"))
        return _DEFAULTS[name] if value is None else value

    def _set_discounting(self, name: str, value: Any, check: Callable[[Any], Any]) -> None:
        if value is None and getattr(self, f"_{name}") is None:
            return
        if self._merger is not None:
            raise ValueError("merged rows bring their own discount; assign it to the StepMerger")
        setattr(self, f"_{name}", like(self._discounting("gamma"), check(value)))

    size = Setting("_size", check_int)
    gamma = Setting(
        lambda self: self._discounting("gamma"),
        assign=lambda self, value: self._set_discounting("gamma", value, gammas),
    )
    lam = Setting("_lam", lambda name, lam: check_float(name, lam, 0, 1))
    normalize = Setting("_normalize", assign=_set_normalize)
    critic_batch_size = Setting("_chunk", or_none(check_int))
    bootstrap_terminal = Setting(
        lambda self: self._discounting("bootstrap_terminal"),
        assign=lambda self, value: self._set_discounting("bootstrap_terminal", value, bootstraps),
    )

    def _check_merger(self) -> None:
        if (merger := self._merger) is not None and merger.n % merger.stride:
            raise _stride_error(merger.stride, merger.n)

    def next(self) -> TensorDictBase:
        self._check_merger()  # Its `n` may have been assigned.
        while self._log is None or self._log.count < self._size:
            try:
                self._append(self._reader.pull(self.source)[1])
            except StopIteration:
                if self._log is None:
                    raise
                break
        rollout = self._rollout(self._log)
        self._log = None  # Only now, so that a failed critic loses nothing.
        return rollout

    def _append(self, rows: Rows) -> None:
        log = self._log
        if log is None or not log.fits(rows):
            # Room for a usual rollout at once, but `size` may be huge to mean "the whole stream".
            usual = min(self._size, (1 << 30) // rows.layout.width) + rows.count
            held, count = (log.read(), log.count) if log else ({}, 0)
            log = StepLog(rows.layout, max(usual, 2 * count + rows.count), held)
        log.append(rows)
        self._log = log

    def _rollout(self, log: StepLog) -> TensorDictBase:
        marks, device = log.marks[: log.count].copy(), log.layout.target
        leaves = {key: leaf for key, leaf in log.read().items() if key_path(key)[0] != "value"}
        if self._gamma is None and "span" not in leaves:
            warn_if_out_of_sight("AdvantageBuffer", log.layout)
        span, discount = self._spans(leaves, marks, log.signals)
        value = self._values(leaves, log.count, log.signals)
        ahead = {_without_next(key): leaf for key, leaf in leaves.items() if is_next(key)}
        next_value = self._values(leaves | ahead, log.count, log.signals)
        reward, successor = log.rewards["reward"][: log.count].copy(), lanes.successors(marks, span)
        advantage = linked_gae(reward, value, next_value, discount, self._lam**span, successor)
        target = advantage + value
        if self._normalize:
            if log.signals and ENV_REWARD in leaves:
                warnings.warn(_CANCELS, stacklevel=2)
            advantage = (advantage - advantage.mean(0)) / (advantage.std(0, ddof=min(1, log.count - 1)) + 1e-8)
        for name, column in (("value", value), ("advantage", advantage), ("value_target", target)):
            leaves[name] = torch.from_numpy(column.astype(np.float32).reshape(-1, *log.signals))
        for name in self._reader.supplied:
            del leaves[name]
        return to_tensordict(leaves, (log.count,), device)

    def _spans(
        self, leaves: dict[Key, Tensor], marks: np.ndarray, signals: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's span, and its discounts `[rows, K]`."""
        gamma, endless = spread(self._own("gamma"), self._own("bootstrap_terminal"), signals)
        terminated = marks["terminated"][:, None]
        if "span" not in leaves:
            return np.ones(len(marks), np.int64), np.where(terminated & ~endless, 0.0, gamma)
        span, given = as_array("span", leaves["span"]), as_array("discount", leaves["discount"])
        if span.min() < 1:
            raise ValueError(f"'span' counts a row's steps and must be at least 1, not {span.min()}")
        if given.shape[1:] not in ((), signals):
            raise ValueError(f"'discount' has shape {list(given.shape)}, but needs one a row, or one for each reward")
        discount = given.reshape(len(span), -1) * np.ones(len(gamma))
        self._check_discounts(marks, span, discount, gamma, endless)
        if self._merger is None:
            _check_stride(marks, span)
        return span, discount

    def _check_discounts(
        self, marks: np.ndarray, span: np.ndarray, discount: np.ndarray, gamma: np.ndarray, endless: np.ndarray
    ) -> None:
        """Merged rows must agree with the settings given here, unless they follow one that was assigned upstream."""
        faults = {}
        wrong = (discount != 0) & ~np.isclose(discount, gamma ** span[:, None], rtol=1e-5, atol=1e-30)
        if self._gamma is not None and wrong.any():
            faults["gamma"] = (
                f"gamma={self._gamma} disagrees with merged rows whose 'discount' is {discount[wrong][0]:g} "
                f"over {span[wrong.any(1)][0]} steps; leave gamma out"
            )
        wrong = marks["terminated"][:, None] & ((discount != 0) != endless)
        if self._bootstrap_terminal is not None and self._merger is None and wrong.any():
            faults["bootstrap_terminal"] = (
                f"bootstrap_terminal={self._bootstrap_terminal} disagrees with the 'discount' of merged rows that are "
                "terminated; give it to their StepMerger, and leave it out here"
            )
        for name, message in faults.items():
            if name in self._fb_assigned:
                warnings.warn(f"the rows' own discount is used, since {message}", stacklevel=2)
            elif not any(
                stage is not None and name in stage._fb_changed() for stage in (self._merger, self._fb_signals)
            ):
                raise ValueError(message)

    def _values(self, leaves: dict[Key, Tensor], count: int, signals: tuple[int, ...]) -> np.ndarray:
        """The critic's values `[rows, K]`. It is given copies, so that it cannot change the rollout."""
        module, chunk = is_module(self.critic), self._chunk or count
        if not module:
            leaves = {key: leaf for key, leaf in leaves.items() if key_path(key)[0] == "obs"}
        values = np.empty((count, *(signals or (1,))), np.float64)
        for start in range(0, count, chunk):
            n = min(chunk, count - start)
            steps = to_tensordict({key: leaf[start : start + n].clone() for key, leaf in leaves.items()}, (n,))
            result = call_without_grad("critic", self.critic, steps if module else steps["obs"])
            if isinstance(result, Mapping):
                if "value" not in result:
                    raise ValueError("critic must write the key 'value'; give the module out_keys=['value']")
                result = result["value"]
            value = as_array("the critic's result", result)
            if value.shape not in ((n, *signals), (n, *signals, 1)):
                wanted = f"{[n, *signals]}, a value for each reward" if signals else f"[{n}] or [{n}, 1]"
                raise ValueError(f"critic must return the shape {wanted}, not {list(value.shape)}")
            values[start : start + n] = value.reshape(n, -1)
        return values

    def get_state(self) -> State:
        rows = self._log.read() if self._log else {}
        return super().get_state() | {"rows": rows}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._log = StepLog.of(initial_state["rows"]) if initial_state else None


def _without_next(key: Key) -> Key:
    top, *rest = key_path(key)
    return key_of((top.removeprefix("next_"), *rest))


def _stride_error(stride: int, n: int) -> ValueError:
    return ValueError(
        f"AdvantageBuffer needs each merged row to end where another starts, but stride={stride} does not "
        f"divide n={n}; choose a stride that does"
    )


def _check_stride(marks: np.ndarray, span: np.ndarray) -> None:
    """For rows whose StepMerger is out of sight: raises if one ends between starts, inside the next row."""
    step, after = marks["step_id"], lanes.following(marks)
    stride, end = max(int(np.gcd.reduce(step)), 1), step + span
    overlapped = (after >= 0) & (marks["episode_id"][after] == marks["episode_id"]) & (step < step[after])
    overlapped &= (step[after] < end) & (end < end[after]) & ~(marks["terminated"] | marks["truncated"])
    if (span[overlapped] % stride).any():
        raise _stride_error(stride, span[overlapped].max())
