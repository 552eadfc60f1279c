"""`gamma` and `bootstrap_terminal`: settings that are given once for all reward signals, or once for each.

StepMerger and AdvantageBuffer follow the values of a RewardSignals upstream, also as those change during a run.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from ..core.checks import check_bool, check_float
from ..core.graph import graph_of, inputs_of
from ..core.layout import Layout
from ..core.pipe import Pipe

T = TypeVar("T")
Gamma = float | Sequence[float]
Flags = bool | Sequence[bool]
DEFAULT_GAMMA = 0.99
ENV_REWARD = "env_reward"


class SignalSource(Pipe):
    """The base of RewardSignals: a stage that computes the rewards, and keeps the env's reward as `ENV_REWARD`."""

    gamma: Any
    bootstrap_terminal: Any


class SignalFollower(Protocol):
    """A stage that follows the settings of the signal sources upstream."""

    _fb_signals: SignalSource | None  # The result of `signals_before`.
    _fb_all_signals: list[SignalSource]  # The result of `all_signals_before`.
    _fb_assigned: frozenset[str] | set[str]


# Checking values


def check_gamma(value: Any) -> float | tuple[float, ...]:
    """Checks a `gamma`, which is one number or one for each signal."""
    return _one_or_each("gamma", value, lambda name, entry: check_float(name, entry, 0, 1))


def check_bootstrap(value: Any) -> bool | tuple[bool, ...]:
    """Checks a `bootstrap_terminal`, which is one bool or one for each signal."""
    return _one_or_each("bootstrap_terminal", value, check_bool)


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | tuple[T, ...]:
    if isinstance(value, np.ndarray | Tensor) and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) > 1:
        return tuple(check(name, entry) for entry in value)
    return check(name, value)


def check_signal_count(current: object, value: T) -> T:
    """Returns a setting's new `value`. If both it and `current` are given per signal, their lengths must agree."""
    if isinstance(current, tuple) and isinstance(value, tuple) and len(current) != len(value):
        raise ValueError(f"{value} is for {len(value)} signals, but there are {len(current)}")
    return value


def per_signal(gamma: Gamma, bootstrap_terminal: Flags, signals: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns both settings as arrays with an entry for each signal. `signals` is a reward's shape: `()` or `(K,)`."""
    for name, value in (("gamma", gamma), ("bootstrap_terminal", bootstrap_terminal)):
        if isinstance(value, tuple) and (len(value),) != signals:
            raise ValueError(
                f"{name}={value} is for {len(value)} signals, but each row's 'reward' has shape {list(signals)}; "
                "give one value, or one for each signal"
            )
    return np.full(signals or 1, gamma), np.full(signals or 1, bootstrap_terminal)


# Following the stages upstream


def all_signals_before(pipe: object) -> list[SignalSource]:
    """Returns the nearest signal source upstream of `pipe` in each of the streams that feed it."""
    nearest = []
    for source in inputs_of(pipe):
        if isinstance(source, SignalSource):
            nearest.append(source)
        elif any(isinstance(node, SignalSource) for node in graph_of(source)):
            nearest += all_signals_before(source)
    return nearest


def signals_before(pipe: object) -> SignalSource | None:
    """Returns the nearest signal source upstream, or None. Those of interleaved streams must have equal settings."""
    sources = all_signals_before(pipe)
    settings = {(source.gamma, source.bootstrap_terminal) for source in sources}
    if len(settings) > 1:
        raise ValueError(f"the RewardSignals upstream differ, with {settings}; put one after the Interleave")
    return sources[0] if sources else None


def inherited(upstream: Pipe | None, name: str, own: Any) -> Any:
    """Returns the setting `name` of the stage `upstream`, or `own` if there is no such stage.

    An `own` value other than None must agree with the one upstream.
    """
    if upstream is None:
        return own
    theirs = getattr(upstream, name)
    if own is not None and _disagree(own, theirs):
        raise ValueError(f"{name}={own} disagrees with the {type(upstream).__name__}'s {theirs}; leave it out here")
    return theirs


def _disagree(one: Gamma | Flags, other: Gamma | Flags) -> bool:
    """Whether two values of a setting differ for any signal. A single value stands for all signals."""
    lengths = {np.size(one), np.size(other)} - {1}
    return len(lengths) > 1 or bool(np.not_equal(one, other).any())


def current_setting(stage: SignalFollower, name: str, own: Any) -> Any:
    """Returns the value of the setting `name` that the stage must use at this moment.

    That is the value of its signal sources. It is the stage's `own` value if it has no signal source, if the setting
    was assigned on the stage itself, or, with a warning, if the sources' values are invalid or differ.
    """
    if stage._fb_signals is None or name in stage._fb_assigned:
        return own
    check = check_gamma if name == "gamma" else check_bootstrap
    try:
        values = {check(getattr(signals, name)) for signals in stage._fb_all_signals}
        if len(values) > 1:
            raise ValueError(f"the RewardSignals upstream differ, with {values}; assign them alike")
    except (TypeError, ValueError) as error:
        warnings.warn(
            f"{type(stage).__name__} does not follow its signals, and uses {name}={own}: {error}", stacklevel=2
        )
        return own
    return values.pop()


def warn_of_unseen_signals(stage_name: str, layout: Layout) -> None:
    """For a stage that uses its default gamma: warns if its rows come from a RewardSignals that it could not find."""
    if layout.has(ENV_REWARD):
        warnings.warn(
            f"{stage_name} cannot see the RewardSignals that wrote {ENV_REWARD!r}; give it their gamma and "
            "bootstrap_terminal",
            stacklevel=2,
        )
