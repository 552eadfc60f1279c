"""Settings that are given once for all reward signals, or once for each."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..core.checks import check_bool, check_float
from ..core.graph import graph_of, inputs_of
from ..core.layout import Layout
from ..core.pipe import Pipe

T = TypeVar("T")
Gamma = float | Sequence[float]
Flags = bool | Sequence[bool]
ENV_REWARD = "env_reward"


class SignalSource(Pipe):
    """A stage that makes the rewards, and keeps the env's as `ENV_REWARD`. Those downstream follow its settings."""

    gamma: Any
    bootstrap_terminal: Any


def signals_before(pipe: Any) -> SignalSource | None:
    """The nearest upstream. Where streams are interleaved, theirs must be alike."""
    found = all_signals_before(pipe)
    if len(settings := {(each.gamma, each.bootstrap_terminal) for each in found}) > 1:
        raise ValueError(f"the RewardSignals upstream differ, with {settings}; put one after the Interleave")
    return found[0] if found else None


def _sources(pipe: Any) -> list[Any]:
    return [each for each in inputs_of(pipe) if any(isinstance(node, SignalSource) for node in graph_of(each))]


def warn_if_out_of_sight(owner: str, layout: Layout) -> None:
    """For a stage that has fallen back on its default gamma."""
    if layout.has(ENV_REWARD):
        message = f"{owner} cannot see the RewardSignals that wrote {ENV_REWARD!r}; give it their gamma and "
        warnings.warn(f"{message}bootstrap_terminal", stacklevel=2)


def followed(upstream: Any, **given: Any) -> list[Any]:
    """The settings of a stage upstream, or without one those given. One that is given must agree."""
    for name, own in given.items() if upstream is not None else ():
        if own is not None and disagree(own, theirs := getattr(upstream, name)):
            raise ValueError(f"{name}={own} disagrees with the {type(upstream).__name__}'s {theirs}; leave it out here")
    return [own if upstream is None else getattr(upstream, name) for name, own in given.items()]


def in_force(stage: Any, name: str, own: Any) -> Any:
    """A stage's setting: that of its `_fb_signals` as it is now, unless it has none or was assigned its `own`."""
    if stage._fb_signals is None or name in stage._fb_assigned:
        return own
    try:
        check = gammas if name == "gamma" else bootstraps
        values = {check(getattr(signals, name)) for signals in stage._fb_all_signals}
        if len(values) > 1:
            raise ValueError(f"the RewardSignals upstream differ, with {values}; assign them alike")
    except (TypeError, ValueError) as error:
        warnings.warn(
            f"{type(stage).__name__} does not follow its signals, and uses {name}={own}: {error}", stacklevel=2
        )
        return own
    return values.pop()


def all_signals_before(pipe: Any) -> list[SignalSource]:
    """The nearest upstream, in each of the streams that are interleaved."""
    return [
        signals
        for source in _sources(pipe)
        for signals in ([source] if isinstance(source, SignalSource) else all_signals_before(source))
    ]


def like(current: Any, value: T) -> T:
    """A new value for a setting, which must be for as many signals as a `current` one that is given for each."""
    if isinstance(current, tuple) and isinstance(value, tuple) and len(current) != len(value):
        raise ValueError(f"{value} is for {len(value)} signals, but there are {len(current)}")
    return value


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | tuple[T, ...]:
    if isinstance(value, np.ndarray | Tensor) and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) > 1:
        return tuple(check(name, entry) for entry in value)
    return check(name, value)


def gammas(value: Any) -> float | tuple[float, ...]:
    return _one_or_each("gamma", value, lambda name, entry: check_float(name, entry, 0, 1))


def bootstraps(value: Any) -> bool | tuple[bool, ...]:
    return _one_or_each("bootstrap_terminal", value, check_bool)


def spread(gamma: Gamma, bootstrap_terminal: Flags, signals: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Both with an entry for each signal, for rewards of the shape `signals`: `()` or `(K,)`."""
    for name, value in (("gamma", gamma), ("bootstrap_terminal", bootstrap_terminal)):
        if isinstance(value, tuple) and (len(value),) != signals:
            raise ValueError(
                f"{name}={value} is for {len(value)} signals, but each row's 'reward' has shape {list(signals)}; "
                "give one value, or one for each signal"
            )
    return np.full(signals or 1, gamma), np.full(signals or 1, bootstrap_terminal)


def disagree(one: Gamma | Flags, other: Gamma | Flags) -> bool:
    return len({np.size(one), np.size(other)} - {1}) > 1 or bool(np.not_equal(one, other).any())
