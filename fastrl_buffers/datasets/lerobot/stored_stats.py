"""Reads the statistics that a LeRobot dataset stores. Any that are absent or unusable are left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.files import read_json, reading
from ..statistics import NAMES, Stats, merge_stats
from .metadata import STATS, Metadata, parquet_rows

_EPISODES_STATS = "meta/episodes_stats.jsonl"


def dataset_stats(meta: Metadata) -> dict[str, Stats]:
    """By feature. v2.1 has them only for each episode."""
    if (meta.folder / STATS).is_file():
        return _usable(read_json(meta.folder / STATS), sum(entry.length for entry in meta.entries.values()))
    episodes = list(episode_stats(meta).values())
    shared = [name for name in meta.features if episodes and all(name in stats for stats in episodes)]
    alike = [name for name in shared if len({stats[name]["mean"].shape for stats in episodes}) == 1]
    return {name: merge_stats(stats[name] for stats in episodes) for name in alike}


def episode_stats(meta: Metadata) -> dict[int, dict[str, Stats]]:
    """By episode and feature."""
    found: dict[int, Any] = {}
    if not meta.has_a_file_per_episode:
        for file in meta.episode_list_files():
            with reading(file):
                for row in parquet_rows(file, lambda column: column.startswith("stats/") or column == "episode_index"):
                    found[number := row.pop("episode_index")] = {}
                    for column, value in row.items():
                        name, _, statistic = column.removeprefix("stats/").rpartition("/")
                        found[number].setdefault(name, {})[statistic] = value
    elif (file := meta.folder / _EPISODES_STATS).is_file():
        with reading(file):
            found = {row["episode_index"]: row["stats"] for row in read_json(file)}
    return {number: _usable(found[number], entry.length) for number, entry in meta.entries.items() if number in found}


def _usable(by_feature: Any, count: int) -> dict[str, Stats]:
    usable = {}
    for name, given in by_feature.items() if isinstance(by_feature, Mapping) else ():
        try:
            stats = {statistic: np.array(value, np.float64) for statistic, value in given.items() if value is not None}
            counts = stats.pop("count", np.array(count)).astype(np.int64).reshape(1)
        except (AttributeError, TypeError, ValueError):
            continue
        if set(NAMES[:4]) <= set(stats) and len({value.shape for value in stats.values()}) == 1 and counts[0] > 0:
            usable[name] = stats | {"count": counts}
    return usable
