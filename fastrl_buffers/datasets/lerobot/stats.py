"""The statistics that a LeRobot dataset stores: reading them, checking them, and gathering those of new episodes.

LeRobot has a camera's for each channel, in the shape `[channels, 1, 1]`, and from 0 to 1 unless they are depths.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import reduce
from typing import Any

import numpy as np

from ...core.files import BadFile, read_json, read_json_lines, reading
from ..statistics import MOMENTS, QUANTILES, NumberStats, PixelStats, Stats, merge_stats, quantiles_of
from .episode_files import EpisodeFiles
from .info import STATS, Info
from .metadata import EPISODES_STATS, Metadata

_SAMPLE_VALUES = 1 << 20  # The stored quantiles of a feature come from a sample of about this many numbers.
_FEW_PIXELS = 1 << 25  # This many take under a second to decode.
_SAMPLED_FRAMES = 1000


# What a dataset has stored


def stored_totals(info: Info) -> dict[str, Stats]:
    """By feature. Those that are absent or malformed are left out."""
    with suppress(BadFile, FileNotFoundError):
        stored = read_json(info.folder / STATS)
        if isinstance(stored, Mapping):
            found = {name: _as_arrays(stats) for name, stats in stored.items()}
            return {name: {"count": np.array([info.total_frames])} | stats for name, stats in found.items() if stats}
    return {}


def stored_by_episode(meta: Metadata, episodes: Collection[int], names: Collection[str]) -> dict[int, dict[str, Stats]]:
    """Those of these episodes and features that can be right. Each `count` is the episode's length."""
    found: dict[int, dict[str, Stats]] = {number: {} for number in episodes}
    with suppress(BadFile, FileNotFoundError):  # What is not found is worked out again.
        for number, by_feature in _stored_rows(meta, found.keys(), names) if names else ():
            for name in names:
                stats = _as_arrays(by_feature.get(name))
                if stats and is_possible(stats):
                    found[number][name] = stats | {"count": np.array([meta.entries[number].length])}
    return found


def _stored_rows(meta: Metadata, episodes: Collection[int], names: Collection[str]) -> Iterator[tuple[int, Any]]:
    if meta.has_a_file_per_episode:
        with reading(file := meta.folder / EPISODES_STATS):
            for row in read_json_lines(file):
                if row["episode_index"] in episodes:
                    yield row["episode_index"], dict(row["stats"])
        return
    columns = {f"stats/{name}/{each}": (name, each) for name in names for each in (*MOMENTS, *QUANTILES)}
    for table in meta.listed_columns(episodes, columns.__contains__):
        for row in table.to_pylist():
            number, by_feature = row.pop("episode_index"), {name: {} for name in names}  # type: ignore[var-annotated]
            for column, value in row.items():
                by_feature[columns[column][0]][columns[column][1]] = value
            yield number, by_feature


def _as_arrays(given: Any) -> Stats:
    try:
        stats = {name: np.array(value, np.float64) for name, value in given.items() if value is not None}
        count = {"count": stats.pop("count").astype(np.int64).reshape(1)} if "count" in stats else {}
    except (AttributeError, TypeError, ValueError, OverflowError):
        return {}
    is_whole = set(MOMENTS) <= set(stats) and len({value.shape for value in stats.values()}) == 1
    return stats | count if is_whole and count.get("count", [1])[0] > 0 else {}


def is_possible(stats: Stats) -> bool:
    """Whether any numbers can have these statistics. Some versions of LeRobot let an image's variance overflow."""
    mean, std, least, most = (stats[name] for name in MOMENTS)
    slack = 0.01 * (most - least) + 1e-4 * np.maximum(abs(least), abs(most)) + 1e-6  # For rounding and histograms.
    with np.errstate(invalid="ignore"):
        checks = [least - slack <= mean, mean <= most + slack, std >= 0, std <= (most - least) / 2 + slack]
        checks.append((std > 0) | (most - least <= slack))
        for name, share in QUANTILES.items():
            if name in stats:  # By Cantelli's inequality, a quantile lies within so many deviations of the mean.
                below, above = std * math.sqrt((1 - share) / share), std * math.sqrt(share / (1 - share))
                checks += [stats[name] >= mean - below - slack, stats[name] <= mean + above + slack]
    return bool(np.isfinite(slack).all() and np.all(checks))


def camera_stats(files: EpisodeFiles, camera: str, episodes: list[int]) -> Stats:
    """A camera's statistics over these episodes, in LeRobot's form.

    They are those of all frames if there are few. Otherwise the stored ones serve, which have no quantiles once they
    are merged. Failing that, they are those of frames that are spread evenly over the episodes.
    """
    meta, shape = files.meta, files.meta.features[camera].shape
    lengths = np.array([meta.entries[number].length for number in episodes])
    total, few_frames = int(lengths.sum()), _FEW_PIXELS * min(shape) // max(1, math.prod(shape))
    if total > few_frames and files.image_size is None and 3 in (shape[0], shape[2]):
        by_episode = stored_by_episode(meta, episodes, [camera])
        parts = [by_episode[number].get(camera) for number in episodes]
        if meta.version == "v2.0" and sorted(episodes) == list(meta.entries):
            parts = [stored_totals(meta).get(camera)]
        usable = [part for part in parts if part and _is_of_colours(part)]
        if len(usable) == len(parts):
            merged = reduce(merge_stats, usable)
            return {name: merged[name].reshape(3, 1, 1) for name in MOMENTS} | {"count": np.array([total])}

    count = min(total, max(few_frames, _SAMPLED_FRAMES))
    chosen, ends = (2 * np.arange(count) + 1) * total // (2 * count), lengths.cumsum()
    running = RunningStats()
    for number, first, rows in zip(episodes, ends - lengths, np.split(chosen, chosen.searchsorted(ends))):
        if len(rows):
            running.add_frames(files.frames(camera, number, rows - first))
    return running.total() | {"count": np.array([total])}


def _is_of_colours(stats: Stats) -> bool:
    return stats["mean"].size == 3 and is_possible(stats) and stats["min"].min() >= 0 and stats["max"].max() <= 1.001


# Gathering them


class RunningStats:
    """The statistics of one feature. Each `add_` method takes an episode, and returns that episode's own statistics.

    Those are empty if they have no form in common with the earlier episodes', and there is no total then.
    """

    def __init__(self) -> None:
        self._numbers, self._pixels = NumberStats(_SAMPLE_VALUES), PixelStats(channel_axis=2)
        self._merged: Stats = {}
        self._has_pixels = False
        self._has_seen_all_rows = True  # Only then does the total have quantiles.

    def add_numbers(self, rows: np.ndarray) -> Stats:
        count, rows = len(rows), rows if rows.ndim > 1 else rows[:, None]
        if self._merged and self._merged["mean"].shape == rows.shape[-1:]:  # LeRobot goes by a matrix's last axis.
            rows = rows.reshape(-1, rows.shape[-1])
        return self._merge(self._numbers.add(rows) | quantiles_of(rows), count)

    def add_frames(self, frames: Iterable[np.ndarray]) -> Stats:
        """Each is `[H, W, C]`."""
        pixels, depths, count = PixelStats(channel_axis=2), NumberStats(_SAMPLE_VALUES), 0
        for frame in frames:
            count, self._has_pixels = count + 1, frame.dtype == np.uint8
            if self._has_pixels:
                pixels.add(frame[None])
            else:
                for total in (depths, self._numbers):
                    total.add(frame.reshape(-1, frame.shape[2], 1, 1))
        self._pixels.join(pixels)
        return self._merge(pixel_stats_as_stored(pixels.total()) if self._has_pixels else depths.total(), count)

    def add_known(self, stats: Stats) -> Stats:
        self._has_seen_all_rows = False
        return self._merge(stats, int(stats["count"][0]))

    def _merge(self, stats: Stats, count: int) -> Stats:
        earlier = self._merged.get("mean", stats["mean"])
        if stats["mean"].size != earlier.size:
            return {}
        stats = {name: value.reshape(earlier.shape) for name, value in stats.items() if name != "count"}
        stats["count"] = np.array([count])
        with np.errstate(all="ignore"):
            self._merged = merge_stats(self._merged, stats) if self._merged else stats
        return stats

    def total(self) -> Stats:
        if not self._has_seen_all_rows:
            return self._merged
        exact = pixel_stats_as_stored(self._pixels.total()) if self._has_pixels else self._numbers.total()
        return exact | {"count": self._merged["count"]}


def stats_to_go_on_from(old: Info) -> dict[str, RunningStats]:
    """By feature, for an append. Any that cannot be right are worked out again, which only one append pays for."""
    running = {}
    for name, stats in stored_totals(old).items():
        dtype = old.features[name].dtype if name in old.features else None
        is_stale = dtype not in ("image", "video") and stats["count"][0] != old.total_frames
        if (
            dtype
            and not old.features[name].is_text
            and (is_stale or (np.isfinite(stats["mean"]).all() and not is_possible(stats)))
        ):
            stats = _worked_out(Metadata(old.folder.root, follow_links=False), name)
        running[name] = RunningStats()
        running[name].add_known(stats | {"count": np.array([old.total_frames])})
    return running


def _worked_out(meta: Metadata, name: str) -> Stats:
    episodes, numbers = [number for number, entry in meta.entries.items() if entry.length], RunningStats()
    with closing(EpisodeFiles(meta, None, None)) as files:
        if files.is_camera(name):
            return camera_stats(files, name, episodes)
        for file, table in files.joined_tables(episodes, [name]):
            numbers.add_numbers(files.decoded(file, table, name))
    return numbers.total()


def pixel_stats_as_stored(pixel_stats: Stats) -> Stats:
    return {name: value if name == "count" else value.reshape(-1, 1, 1) / 255 for name, value in pixel_stats.items()}
