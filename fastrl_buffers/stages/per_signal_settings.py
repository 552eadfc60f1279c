"""StepMerger and AdvantageBuffer follow the `gamma` and `bootstrap_terminal` of a RewardSignals upstream."""

import warnings
from typing import Any, Protocol, TypeVar

import numpy as np

from ..core.discounting import Flags, Gamma, check_bootstrap, check_gamma
from ..core.graph import graph_of, inputs_of
from ..core.layout import Layout
from ..core.pipe import Pipe

T = TypeVar("T")
DEFAULT_GAMMA = 0.99
ENV_REWARD = "env_reward"


class SignalSource(Pipe):
    """The base of RewardSignals: a stage that computes the rewards, and keeps the env's reward as `ENV_REWARD`."""

    gamma: Any
    bootstrap_terminal: Any


class RewardScaler:
    """The base of ScaleRewards, which also keeps the env's reward as `ENV_REWARD`, but has no settings to follow."""


class SignalFollower(Protocol):
    """A stage that follows the settings of the signal sources upstream."""

    _fb_signals: SignalSource | None  # The result of `signals_before`.
    _fb_all_signals: list[SignalSource]  # The result of `all_signals_before`.
    _fb_assigned: frozenset[str] | set[str]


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


def comes_from_signals(stage: Pipe, layout: Layout) -> bool:
    """Whether the stage's rows seem to be those of a RewardSignals."""
    return layout.has(ENV_REWARD) and (stage.find(SignalSource) is not None or stage.find(RewardScaler) is None)


def warn_of_unseen_signals(stage: Pipe, layout: Layout) -> None:
    """For a stage that uses its default gamma: warns if its rows come from a RewardSignals that it could not find."""
    if comes_from_signals(stage, layout):
        warnings.warn(
            f"{type(stage).__name__} cannot see the RewardSignals or ScaleRewards that wrote {ENV_REWARD!r}; give it "
            "their gamma and bootstrap_terminal",
            stacklevel=2,
        )
