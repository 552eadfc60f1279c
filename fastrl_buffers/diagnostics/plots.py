"""Plots of returns and values for notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_float, check_int
from ..core.leaves import as_array
from ..kernels.returns import linked_gae
from ..stages.episode_stats import EpisodeStats
from . import html
from .charts import Series, chart
from .html import View
from .step_scan import StepScan, stored_items


def plot_returns(returns: EpisodeStats | Iterable[Any], window: int = 20) -> View:
    """Plots each episode's return, with the running mean over `window` episodes.

    `returns` is an EpisodeStats, the result of `evaluate`, or a list of numbers or of `on_episode`'s dicts.
    """
    if isinstance(returns, TensorDictBase) and "return" in returns:
        returns = returns["return"]
    if isinstance(returns, EpisodeStats):
        values = _total_returns(returns.returns)
        earlier_episodes = returns.episodes - len(values)  # It keeps only the recent ones.
    elif isinstance(returns, Sequence | np.ndarray | Tensor):
        values = _total_returns(returns)
        earlier_episodes = 0
    else:
        raise TypeError(f"returns must be an EpisodeStats, evaluate's result or a list, not {type(returns).__name__}")
    window = check_int("window", window)
    means = _running_mean(values, window)
    episodes = earlier_episodes + np.arange(1, len(values) + 1)
    series = [Series("dots", episodes, values, html.BLUE), Series("line", episodes, means, html.ORANGE)]
    text = f"{len(values):,} episodes"
    if len(values):
        text += f"; the last {min(window, len(values))} average {means[-1]:.4g}"
    return View(text, html.page(chart(f"return, and its mean over {window} episodes", "episode", series)))


def _total_returns(episodes: Iterable[Any]) -> np.ndarray:
    """Returns one number for each episode. The returns of several reward signals are summed."""
    returns = [episode["return"] if isinstance(episode, Mapping) else episode for episode in episodes]
    return np.array([np.sum(as_array("returns", value)) for value in returns], float)


def _running_mean(values: np.ndarray, window: int) -> np.ndarray:
    padded = np.append(values, 0)  # numpy cannot convolve an empty array.
    sums = np.convolve(padded, np.ones(min(window, len(padded))))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def plot_values(steps: Any, gamma: float = 0.99, *, signal: int = 0) -> View:
    """Plots each row's `value` against the discounted return that followed it, to show how good the critic is.

    Only rows whose episode ends among these steps are shown. After a truncation, the last row's `value_target` stands
    for the rest of the return. n-step rows bring their own discount. `signal` picks one of several rewards.
    """
    scan = StepScan(stored_items("steps", steps), None)
    gamma = check_float("gamma", gamma, 0, 1)
    for name in ("value", "value_target"):
        if name in scan.layout.ragged_keys:
            raise TypeError(f"{name!r} is {scan.layout.fields[name]}; give plot_values one number a row there")
    if "value" not in scan.columns or "reward" not in scan.columns or scan.shuffled:
        raise ValueError("steps must be in time order, with 'reward' and 'value', as an AdvantageBuffer emits them")
    signals = scan.columns["reward"][0].size
    if check_int("signal", signal, 0) >= signals:
        raise ValueError(f"signal={signal} is not among the {signals} rewards of a row")

    def column(name: str, default: float) -> np.ndarray:
        """Returns the chosen signal's values as `[rows, 1]`."""
        values = scan.columns.get(name, np.full(scan.count, default)).reshape(scan.count, -1).astype(np.float64)
        return values[:, [min(signal, values.shape[1] - 1)]]

    truncated = scan.flagged & ~scan.terminated
    reward = np.where(truncated[:, None], column("value_target", np.nan), column("reward", 0))
    reward[~scan.flagged & (scan.successor < 0)] = np.nan  # It spreads to every row whose return is unknown.
    zeros = np.zeros((scan.count, 1))  # GAE with values of 0 and a lambda of 1 is the discounted return.
    returns = linked_gae(reward, zeros, zeros, column("discount", gamma), np.ones(scan.count), scan.successor)
    known = np.isfinite(returns)
    if not known.any():
        raise ValueError("no episode ends among these steps, so no return is known; pass more of them")
    returns = returns[known]
    value = column("value", 0)[known]

    explained = 1 - (returns - value).var() / returns.var() if returns.var() else np.nan
    title = f"value against return: {explained:.0%} of the variance explained"
    diagonal = [returns.min(), returns.max()]
    series = [Series("dots", returns, value, html.BLUE), Series("line", diagonal, diagonal, html.GREY)]
    return View(f"{title}, in {len(value):,} rows", html.page(chart(title, "discounted return", series, 224)))
