"""A reader's `stats`: the mean, standard deviation, least and greatest value of each key."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..core.layout import Key, as_array
from ..core.steps import FLAGS, IDS, is_next

Stats = dict[str, np.ndarray]  # "mean", "std", "min", "max", "count", and perhaps quantiles.
NAMES = ("mean", "std", "min", "max", "count")


def has_stats(key: Key) -> bool:
    return not is_next(key) and key not in (*IDS, *FLAGS, "final_obs_missing", "task_index")


def merge_stats(parts: Iterable[Stats]) -> Stats:
    """The statistics of all their rows together. A quantile is the weighted mean of theirs, as in LeRobot."""
    parts = list(parts)
    counts = np.array([np.ravel(part["count"])[0] for part in parts])
    stacks = {
        name: np.array([part[name] for part in parts], np.float64)
        for name in parts[0]
        if all(name in part for part in parts)
    }
    merged = {name: np.average(stack, 0, counts) for name, stack in stacks.items()}
    variance = np.average(stacks["std"] ** 2 + (stacks["mean"] - merged["mean"]) ** 2, 0, counts)
    ends = {"min": stacks["min"].min(0), "max": stacks["max"].max(0)}
    return merged | ends | {"std": np.sqrt(variance), "count": np.array([counts.sum()])}


def stats_of_items(items: Iterable[Mapping[Key, Any]]) -> dict[Key, Stats]:
    """Works them out in one pass. An image's are for each channel."""
    totals: dict[Key, Stats] = {}
    for leaves in items:
        for key, leaf in leaves.items():
            if has_stats(key):
                own = _stats_of_rows(as_array(key, leaf))
                totals[key] = merge_stats([totals[key], own]) if key in totals else own
    return totals


def _stats_of_rows(rows: np.ndarray) -> Stats:
    axes: tuple[int, ...] = (0,)
    if rows.dtype == np.uint8 and rows.ndim == 4:
        axes = (0, 1, 2) if rows.shape[3] <= rows.shape[1] else (0, 2, 3)
    var, mean = torch.var_mean(torch.from_numpy(rows.astype(np.float64)), axes, correction=0, keepdim=True)
    values = mean.numpy(), var.sqrt().numpy(), rows.min(axes, keepdims=True), rows.max(axes, keepdims=True)
    return {name: value[0] for name, value in zip(NAMES, values)} | {"count": np.array([len(rows)])}
