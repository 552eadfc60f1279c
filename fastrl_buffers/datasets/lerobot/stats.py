"""Gathers the statistics that LeRobot normalises by, in bounded memory."""

import numpy as np

from ...core.files import import_optional
from ..statistics import Stats

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 20  # The quantiles of a feature come from a sample of about this many numbers.


class NumberStats:
    """The running statistics of each entry of a numeric feature.

    The quantiles are those of a uniform sample of the rows, which in a small dataset is all of them.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._count = 0

    def add(self, values: np.ndarray) -> Stats:
        """Adds one episode's rows, and returns that episode's own statistics."""
        rows = (values if values.ndim > 1 else values[:, None]).astype(np.float64)
        episode = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
        if not self._count:
            self._total = dict(episode)
            self._sample = np.empty((max(256, _SAMPLE_VALUES // rows[0].size), *rows.shape[1:]))
        self._add_to_sample(rows)
        self._count += len(rows)
        self._merge(episode, share=len(rows) / self._count)
        return episode | _count_and_quantiles(rows, len(rows))

    def _merge(self, episode: Stats, share: float) -> None:
        """Updates the totals with an episode that makes up `share` of all rows so far."""
        total = self._total
        shift = episode["mean"] - total["mean"]
        variance = (1 - share) * total["std"] ** 2 + share * episode["std"] ** 2 + share * (1 - share) * shift**2
        total["min"] = np.minimum(total["min"], episode["min"])
        total["max"] = np.maximum(total["max"], episode["max"])
        total["mean"] = total["mean"] + share * shift
        total["std"] = np.sqrt(variance)

    def _add_to_sample(self, rows: np.ndarray) -> None:
        """Keeps the sample uniform by reservoir sampling."""
        serials = np.arange(self._count, self._count + len(rows))
        capacity = len(self._sample)
        slots = np.where(serials < capacity, serials, self._rng.integers(serials + 1))
        kept = slots < capacity
        self._sample[slots[kept]] = rows[kept]

    def total(self) -> Stats:
        return self._total | _count_and_quantiles(self._sample[: self._count], self._count)


def _count_and_quantiles(rows: np.ndarray, count: int) -> Stats:
    return {"count": np.array([count])} | dict(zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), 0)))


class ImageStats:
    """The running statistics of each channel of a camera, from 0 to 1. They come from a histogram of its values."""

    def __init__(self) -> None:
        self._histogram = np.zeros((3, 256), np.int64)
        self._frames = 0

    def add(self, frames: np.ndarray) -> Stats:
        """Adds one episode's frames, and returns that episode's own statistics."""
        pillow = import_optional("PIL.Image", "lerobot")
        histogram = np.sum([pillow.fromarray(frame).histogram() for frame in frames], 0).reshape(3, 256)
        self._histogram += histogram
        self._frames += len(frames)
        return _histogram_stats(histogram, len(frames))

    def total(self) -> Stats:
        return _histogram_stats(self._histogram, self._frames)


def _histogram_stats(histogram: np.ndarray, frames: int) -> Stats:
    levels = np.arange(256) / 255
    shares = histogram / histogram.sum(1, keepdims=True)
    mean = shares @ levels
    stats = {
        "min": levels[(histogram > 0).argmax(1)],
        "max": levels[255 - (histogram[:, ::-1] > 0).argmax(1)],
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)),
    }
    stats |= {name: levels[(shares.cumsum(1) >= share).argmax(1)] for name, share in _QUANTILES.items()}
    return {name: values.reshape(3, 1, 1) for name, values in stats.items()} | {"count": np.array([frames])}
