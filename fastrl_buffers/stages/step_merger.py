"""StepMerger: n-step rows, or any other summary of a window of steps."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.checks import check_callable, check_int
from ..core.layout import Arrays, Layout, as_tensor, flatten, leaves_and_count, to_tensordict
from ..core.models import call_without_grad
from ..core.settings import Setting
from ..core.steps import IDS, MERGED, StepReader, refuse_keys, require_fields
from ..kernels.returns import n_step
from ..storage.step_log import StepLog
from ..storage.windows import read_windows, real_steps
from .per_signal_settings import (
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
from .window_stage import MAX_WINDOW, Windows, from_last


def first_last(window: TensorDictBase, gamma: Gamma, *, bootstrap_terminal: Flags = False) -> TensorDictBase:
    """Merges `[windows, n]` steps, of which the bool `mask` marks k as real, into `[windows]` n-step rows.

    The flags, `final_obs_missing` and every `next_*` key come from the last real step, and the rest from the first.

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if terminated and not `bootstrap_terminal`

    With `[K]` rewards, `discount` is `[K]` too, and both settings may be given per signal.

    Every real step counts, also those of a burn-in. For a sample of `Sequences(n, burn_in=b)`, pass `batch[:, b:]`.
    """
    gamma, bootstrap_terminal = gammas(gamma), bootstraps(bootstrap_terminal)
    if not isinstance(window, TensorDictBase) or window.ndim != 2:
        raise ValueError("window must be a TensorDict with the batch_size [windows, n]")
    leaves = flatten(window)
    refuse_keys("first_last", leaves, MERGED)
    signals = tuple(leaves["reward"].shape[2:3]) if "reward" in leaves and leaves["reward"].shape[2:] != (1,) else ()
    for name, dtype in (("mask", torch.bool), ("terminated", torch.bool), ("reward", torch.float32)):
        shape = (*window.shape, *(signals if name == "reward" else ()))
        if name not in leaves or leaves[name].dtype is not dtype or leaves[name].shape != shape:
            raise ValueError(f"window needs {name!r} as {dtype} of shape {list(shape)}")
    each_gamma, endless = spread(gamma, bootstrap_terminal, signals)
    mask, reward = leaves.pop("mask"), leaves["reward"].reshape(*window.shape, len(endless))
    leaves.pop("is_first", None)
    if not mask.any(1).all():
        raise ValueError("each window needs a real step, but a row of 'mask' is all False")

    seen = mask.cumsum(1)
    span, each = seen[:, -1].clone(), torch.arange(len(mask), device=mask.device)
    first, last = (seen == 0).sum(1), (seen < span[:, None]).sum(1)
    rows = {key: leaf[each, last if from_last(key) else first] for key, leaf in leaves.items()}
    powers = reward.new_tensor(each_gamma ** np.arange(mask.shape[1] + 1)[:, None])
    stops = rows["terminated"][:, None] & mask.new_tensor(~endless)
    rows["reward"] = torch.where(mask[..., None], reward * powers[seen - 1], 0.0).sum(1).view(len(mask), *signals)
    rows["span"], rows["discount"] = span, powers[span].masked_fill(stops, 0).view(len(mask), *signals)
    return to_tensordict(rows, span.shape, window.device)


def _check_n(n: int) -> int:
    if check_int("n", n) > MAX_WINDOW:
        raise ValueError(f"n must be at most {MAX_WINDOW:,}, not {n}; for whole episodes, pass their longest length")
    return check_int("n", n)


class StepMerger(Windows):
    """Turns each window of up to `n` steps into one row, by default an n-step transition.

    A window starts at every `stride`-th step of an episode, and is cut short by the episode's end, a break or
    the stream's end. `merge(window, gamma)` is given `[windows, n]` steps with a `mask` on the real
    ones, and returns `[windows]` rows; `span`, `discount` and ids are added where it leaves them out.
    With `bootstrap_terminal`, a terminated row keeps its discount. With `[K]` rewards, it and `gamma`
    may be given per signal. They default to those of RewardSignals upstream, or else to False and 0.99.
    """

    _fb_shown = ("n", "gamma", "stride")
    _spread_for: tuple[Any, ...] = ()  # The settings and reward shape that `_spread` was worked out for.
    _fb_signals: SignalSource | None = None  # Those upstream, whose settings it follows.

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
            writes=("discount", "mask", "is_first"),
            unmerged="use one StepMerger (was a notebook cell run twice?)",
        )
        super().__init__(source, check_int("n", n), check_int("stride", stride), reader)
        _check_n(n)
        given = None if gamma is None else gammas(gamma)
        endless = None if bootstrap_terminal is None else bootstraps(bootstrap_terminal)
        gamma, endless = followed(signals := signals_before(self), gamma=given, bootstrap_terminal=endless)
        self._gamma, self._bootstrap = gammas(0.99 if gamma is None else gamma), bootstraps(endless or False)
        self._merge, self._by_default, self._fb_signals = check_callable("merge", merge), gamma is None, signals
        self._fb_all_signals = all_signals_before(self)

    def _fb_settings(self) -> dict[str, Any]:
        return {
            "n": self._n,
            "gamma": self._gamma,
            "stride": self._stride,
            "bootstrap_terminal": self._bootstrap_terminal,
        }

    @property
    def _bootstrap_terminal(self) -> Flags:
        return self._bootstrap

    def _set_n(self, n: int) -> None:
        self._n = _check_n(n)
        self._cut_again()

    def _set_gamma(self, gamma: Gamma) -> None:
        self._gamma, self._by_default = like(self.gamma, gammas(gamma)), False

    def _set_bootstrap(self, endless: Flags) -> None:
        self._bootstrap = like(self.gamma, bootstraps(endless))

    n = Setting("_n", assign=_set_n, shared=True)
    gamma = Setting(lambda self: in_force(self, "gamma", self._gamma), assign=_set_gamma, shared=True)
    bootstrap_terminal = Setting(
        lambda self: in_force(self, "bootstrap_terminal", self._bootstrap), assign=_set_bootstrap, shared=True
    )
    merge = Setting("_merge", check_callable)
    stride = Setting("_stride", shared=True)

    def _needs_ages(self) -> bool:
        return self._stride > 1  # Otherwise a window starts at every row.

    def _merged(self, log: StepLog, rows: np.ndarray, span: np.ndarray) -> Arrays | TensorDictBase:
        signals = log.signals
        settings = (self._gamma, self._bootstrap) if self._fb_signals is None else (self.gamma, self.bootstrap_terminal)
        if self._spread_for != (*settings, signals):
            if self._by_default:
                warn_if_out_of_sight("StepMerger", log.layout)
            self._spread, self._spread_for = spread(settings[0], settings[1], signals), (*settings, signals)
        gamma, endless = self._spread
        reward, discount = n_step(log.marks, log.rewards, rows, span, gamma, endless)
        if signals:
            reward, discount = reward.reshape(-1, *signals), discount.reshape(-1, *signals)
        if self._merge is first_last and log.layout.target is None:  # The same rows, without building windows.
            return self._both_ends(log, rows, {"reward": reward, "span": span, "discount": discount})

        device = log.layout.target
        windows = to_tensordict(read_windows(log.table, rows, real_steps(span, self._n)), rows.shape, device)
        result = call_without_grad("merge", self._merge, windows, settings[0])
        try:
            leaves, count = leaves_and_count(result)
            leaves = {key: as_tensor(key, leaf).contiguous() for key, leaf in leaves.items()}
            Layout.of(leaves).check(leaves, count)
        except (TypeError, ValueError) as error:
            raise type(error)(f"merge must return one row for each of {len(span)} windows: {error}") from error
        if count != len(span):
            raise ValueError(f"merge must return one row for each of {len(span)} windows, but returned {count}")
        if signals and "discount" not in leaves and "reward" in leaves and leaves["reward"].shape != reward.shape:
            raise ValueError("merge changed the shape of 'reward', so it must give a 'discount' to match")
        supplied = {"span": span, "discount": discount} | {name: log.marks[name][rows[:, 0]] for name in IDS}
        for name, column in supplied.items():
            leaves.setdefault(name, torch.from_numpy(column))
        require_fields("StepMerger, from merge,", Layout.of(leaves), MERGED)
        if endless.any():  # A merge is not told of it.
            given = leaves["discount"]
            if given.shape != discount.shape:
                raise ValueError(f"bootstrap_terminal needs merge to give 'discount' the shape {list(discount.shape)}")
            kept = (log.marks["terminated"][rows[:, -1], None] & endless).reshape(discount.shape)
            leaves["discount"] = torch.where(torch.from_numpy(kept).to(given.device), given.new_tensor(discount), given)
        return to_tensordict(leaves, span.shape, device)
