"""Statistics of each key: the mean, standard deviation, least and greatest value, and quantiles, in bounded memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.leaves import Key, as_array, key_path, to_tensordict
from ..core.ragged import Ragged
from ..core.steps import FLAGS, IDS, is_next
from ..kernels.histogram import count_values

Stats = dict[str, np.ndarray]  # The `MOMENTS`, "count", and perhaps the `QUANTILES`.
MOMENTS = ("mean", "std", "min", "max")
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SHARES = np.array([*QUANTILES.values()])
_SAMPLE_VALUES = 1 << 24  # A reader's quantiles are exact up to this many numbers of a key.
_LEAST_SAMPLE_ROWS = 256
_MOST_CHANNELS, _LEAST_SIDE = 4, 32  # Of an image that is not uint8. Smaller arrays may be points or poses.
_PIXELS_AT_ONCE = 1 << 18


def has_stats(key: Key) -> bool:
    return not is_next(key) and key not in (*IDS, *FLAGS, "final_obs_missing", "task_index")


def merge_stats(one: Stats, other: Stats) -> Stats:
    """The statistics of their rows together. It has no quantiles, since those do not follow from the parts'."""
    count = one["count"] + other["count"]
    share, shift = other["count"][0] / count[0], other["mean"] - one["mean"]
    variance = (1 - share) * one["std"] ** 2 + share * other["std"] ** 2 + share * (1 - share) * shift**2
    return {
        "min": np.minimum(one["min"], other["min"]),
        "max": np.maximum(one["max"], other["max"]),
        "mean": one["mean"] + share * shift,
        "std": np.sqrt(variance),
        "count": count,
    }


def stats_of_items(items: Iterable[Mapping[Key, Any]]) -> dict[Key, Stats]:
    """Works them out in one pass. An image's are for each channel, and a Ragged has none."""
    totals: dict[Key, NumberStats | PixelStats] = {}
    for leaves in items:
        for key, leaf in leaves.items():
            if has_stats(key) and type(leaf) is not Ragged:
                rows = as_array(key, leaf)
                if key not in totals:
                    totals[key] = stats_for(rows)
                totals[key].add(rows)
    return {key: stats.total() for key, stats in totals.items()}


def stats_for(rows: np.ndarray) -> "NumberStats | PixelStats":
    """Returns the running statistics that suit rows like these, without any row yet."""
    if rows.dtype == np.uint8 and rows.ndim == 4:
        return PixelStats(channel_axis=2 if rows.shape[3] <= rows.shape[1] else 0)
    if rows.ndim == 4 and rows.shape[3] <= _MOST_CHANNELS and min(rows.shape[1:3]) >= _LEAST_SIDE:
        return ChannelStats(channel_axis=2)
    if rows.ndim == 4 and rows.shape[1] <= _MOST_CHANNELS and min(rows.shape[2:]) >= _LEAST_SIDE:
        return ChannelStats(channel_axis=0)
    return NumberStats(_SAMPLE_VALUES)


def as_tensordict(stats_by_key: Mapping[Key, Stats]) -> TensorDictBase:
    """Returns them as users get them, as in `stats["action", "q99"]`."""
    leaves: dict[Key, Tensor] = {}
    for key, stats in stats_by_key.items():
        for name, value in stats.items():
            leaves[*key_path(key), name] = torch.tensor(value[0]) if name == "count" else torch.tensor(value).float()
    return to_tensordict(leaves, ())


class NumberStats:
    """The running statistics of each entry of a row.

    The quantiles are those of a uniform sample of the rows, which is all of them up to `sample_values` numbers.
    """

    def __init__(self, sample_values: int) -> None:
        self._sample_values = sample_values
        self._rng = np.random.default_rng(0)
        self._sample = np.empty(0)
        self._total: Stats = {}

    def add(self, rows: np.ndarray) -> Stats:
        """Returns the statistics of these rows alone, without quantiles."""
        self._add_to_sample(rows)
        with np.errstate(all="ignore"):
            own = _moments(rows.astype(np.float64))
            self._total = merge_stats(self._total, own) if self._total else own
        return own

    def _add_to_sample(self, rows: np.ndarray) -> None:
        """Keeps the sample uniform by reservoir sampling."""
        count = int(self._total["count"][0]) if self._total else 0
        capacity = max(_LEAST_SAMPLE_ROWS, self._sample_values // max(1, rows[0].size))
        if len(self._sample) < min(capacity, count + len(rows)):
            sample = np.empty((min(capacity, 2 * count + len(rows)), *rows.shape[1:]), rows.dtype)
            sample[:count] = self._sample[:count].reshape(count, *rows.shape[1:])
            self._sample = sample
        if count + len(rows) <= capacity:
            self._sample[count : count + len(rows)] = rows
        else:
            serials = np.arange(count, count + len(rows))
            slots = np.where(serials < capacity, serials, self._rng.integers(serials + 1))
            self._sample[slots[slots < capacity]] = rows[slots < capacity]

    def total(self) -> Stats:
        return self._total | quantiles_of(self._sample[: self._total["count"][0]])


class ChannelStats(NumberStats):
    """The running statistics of each channel of images that are not uint8. They have the shapes of `PixelStats`."""

    def __init__(self, channel_axis: int) -> None:
        super().__init__(_SAMPLE_VALUES)
        self._channel_axis = channel_axis  # Of one image.
        self._count = 0

    def add(self, rows: np.ndarray) -> Stats:
        """Returns the statistics of all pixels so far."""
        pixels = np.moveaxis(rows, 1 + self._channel_axis, 3).reshape(-1, rows.shape[1 + self._channel_axis])
        for start in range(0, len(pixels), _PIXELS_AT_ONCE):
            super().add(np.asfortranarray(pixels[start : start + _PIXELS_AT_ONCE]))  # Each channel is then one run.
        self._count += len(rows)
        return self._total

    def total(self) -> Stats:
        shape = (1, 1, -1) if self._channel_axis else (-1, 1, 1)
        stats = {name: values.reshape(shape) for name, values in super().total().items()}
        return stats | {"count": np.array([self._count])}


class PaddedStats:
    """The running statistics of vectors of which only some entries are real. An entry that never is has zeros."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._entries: dict[int, NumberStats] = {}

    def add(self, rows: np.ndarray, present: np.ndarray) -> None:
        for entry in np.flatnonzero(present.any(0)).tolist():
            if entry not in self._entries:
                self._entries[entry] = NumberStats(_SAMPLE_VALUES // self._width)
            self._entries[entry].add(rows[present[:, entry], entry])

    def total(self) -> Stats:
        """The `count` is that of the entry which was real most often."""
        stats = {name: np.zeros(self._width) for name in (*MOMENTS, *QUANTILES)}
        totals = {entry: own.total() for entry, own in self._entries.items()}
        for entry, total in totals.items():
            for name, values in stats.items():
                values[entry] = total[name]
        return stats | {"count": np.array([max((total["count"][0] for total in totals.values()), default=0)])}


def _moments(rows: np.ndarray) -> Stats:
    mean = rows.sum(0) / len(rows)
    std = np.sqrt(np.square(rows - mean).sum(0) / len(rows))
    return {"min": rows.min(0), "max": rows.max(0), "mean": mean, "std": std, "count": np.array([len(rows)])}


def quantiles_of(rows: np.ndarray) -> Stats:
    """They are those of `np.quantile`, which takes five times as long for an episode."""
    ordered = rows.astype(np.float64)
    ordered.sort(0)
    places = _SHARES * (len(rows) - 1)
    below, above = ordered[places.astype(np.int64)], ordered[np.ceil(places).astype(np.int64)]
    with np.errstate(all="ignore"):
        values = below + (above - below) * (places % 1).reshape(-1, *[1] * (rows.ndim - 1))
    return dict(zip(QUANTILES, np.where(np.isnan(ordered[-1]), np.nan, values)))


class PixelStats:
    """The running statistics of each channel of uint8 images. They come from a histogram of its values."""

    def __init__(self, channel_axis: int) -> None:
        self._channel_axis = channel_axis  # Of one image.
        self._histogram: Any = 0
        self._count = 0

    def add(self, frames: np.ndarray) -> None:
        channels = frames.shape[1 + self._channel_axis]
        histogram = np.zeros((channels, 256), np.int64)
        pixels = np.moveaxis(frames, 1 + self._channel_axis, 3).reshape(-1, channels)
        count_values(histogram, np.require(pixels, requirements=["C", "W"]))
        self._histogram = self._histogram + histogram
        self._count += len(frames)

    def join(self, other: "PixelStats") -> None:
        self._histogram, self._count = self._histogram + other._histogram, self._count + other._count  # noqa: SLF001

    def total(self) -> Stats:
        """They have the shape of an image of one pixel."""
        histogram, levels = self._histogram, np.arange(256.0)
        shares = histogram / histogram.sum(1, keepdims=True)
        mean = shares @ levels
        stats = {
            "min": levels[(histogram > 0).argmax(1)],
            "max": levels[255 - (histogram[:, ::-1] > 0).argmax(1)],
            "mean": mean,
            "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)),
        }
        shares_up_to = histogram.cumsum(1) / histogram.sum(1, keepdims=True)
        stats |= {name: levels[(shares_up_to >= share).argmax(1)] for name, share in QUANTILES.items()}
        shape = (1, 1, -1) if self._channel_axis else (-1, 1, 1)
        return {name: values.reshape(shape) for name, values in stats.items()} | {"count": np.array([self._count])}
