"""Plots of returns and values, and scalars for TensorBoard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core.checks import check_float, check_int
from ..core.layout import as_array
from ..core.timers import Timers, Tree
from ..kernels.returns import linked_gae
from ..stages.episode_stats import EpisodeStats
from . import html
from .charts import Series, chart
from .html import View
from .step_scan import Evidence, at_rest


def plot_returns(returns: EpisodeStats | Iterable[Any], window: int = 20) -> View:
    """Episodes' returns and their running mean: of an EpisodeStats, a list of numbers, or what `on_episode` got."""
    if not isinstance(returns, EpisodeStats | Sequence | np.ndarray | Tensor):
        raise TypeError(f"returns must be an EpisodeStats or a list, not {type(returns).__name__}")
    given = returns.returns if isinstance(returns, EpisodeStats) else returns
    values = np.array([np.sum(as_array("returns", x["return"] if isinstance(x, Mapping) else x)) for x in given], float)
    window, place = check_int("window", window), np.arange(1, len(values) + 1)
    means = np.convolve(np.append(values, 0), np.ones(min(window, len(values) + 1)))[: len(values)]
    means /= np.minimum(place, window)
    number = place + (returns.episodes - len(values) if isinstance(returns, EpisodeStats) else 0)
    series = [Series("dots", number, values, html.BLUE), Series("line", number, means, html.ORANGE)]
    text = f"{len(values):,} episodes" + (
        f"; the last {min(window, len(values))} average {means[-1]:.4g}" if len(values) else ""
    )
    return View(text, html.page(chart(f"return, and its mean over {window} episodes", "episode", series)))


def plot_values(steps: Any, gamma: float = 0.99, *, signal: int = 0) -> View:
    """Each row's `value` against the discounted return that followed it, where its episode ends among these steps.

    After a truncation, the last row's `value_target` stands for the rest. Merged rows bring their own discount.
    """
    seen, gamma = Evidence(at_rest("steps", steps), None), check_float("gamma", gamma, 0, 1)
    if not {"value", "reward"} <= set(seen.columns) or seen.shuffled:
        raise ValueError("steps must be in time order, with 'reward' and 'value', as an AdvantageBuffer emits them")
    if check_int("signal", signal, 0) >= seen.columns["reward"][0].size:
        raise ValueError(f"signal={signal} is not among the {seen.columns['reward'][0].size} rewards of a row")

    def column(name: str, default: float) -> np.ndarray:
        values = seen.columns.get(name, np.full(seen.count, default)).reshape(seen.count, -1).astype(np.float64)
        return values[:, [min(signal, values.shape[1] - 1)]]

    value, reward, none = column("value", 0), column("reward", 0), np.zeros((seen.count, 1))
    reward = np.where((seen.ended & ~seen.terminated)[:, None], column("value_target", np.nan), reward)
    reward[~seen.ended & (seen.successor < 0)] = np.nan
    returns = linked_gae(reward, none, none, column("discount", gamma), np.ones(seen.count), seen.successor)
    value, returns = value[np.isfinite(returns)], returns[np.isfinite(returns)]
    if not len(returns):
        raise ValueError("no episode ends among these steps, so no return is known; pass more of them")
    explained = 1 - (returns - value).var() / returns.var() if returns.var() else np.nan
    title, ends = f"value against return: {explained:.0%} of the variance explained", [returns.min(), returns.max()]
    series = [Series("dots", returns, value, html.BLUE), Series("line", ends, ends, html.GREY)]
    return View(f"{title}, in {len(value):,} rows", html.page(chart(title, "discounted return", series, 224)))


def write_scalars(writer: Any, step: int, *sources: EpisodeStats | Timers | Mapping[str, Any]) -> None:
    """Gives a TensorBoard `SummaryWriter` recent episodes' means, timers' own seconds so far, and dicts of numbers."""
    scalars: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, EpisodeStats):
            means = np.atleast_1d(source.mean_return) if source.returns else ()
            scalars |= {f"episodes/return{f'_{k}' * (len(means) > 1)}": mean for k, mean in enumerate(means)}
            scalars |= {"episodes/length": np.mean(source.lengths)} if source.lengths else {}
            scalars |= {"episodes/count": source.episodes}
        elif isinstance(source, Timers):
            scalars |= dict(_own_seconds("seconds", source.to_dict()))
        elif isinstance(source, Mapping):
            scalars |= source
        else:
            raise TypeError(f"sources must be EpisodeStats, Timers or dicts of numbers, not {type(source).__name__}")
    for name, value in scalars.items():
        writer.add_scalar(name, value, check_int("step", step, 0))


def _own_seconds(prefix: str, tree: Tree) -> Iterator[tuple[str, float]]:
    for name, child in tree["children"].items():
        yield f"{prefix}/{name}", child["self"]
        yield from _own_seconds(f"{prefix}/{name}", child)
