"""The statistics that LeRobot normalises by, gathered in bounded memory."""

from typing import Any

import numpy as np

from ...core.files import import_optional

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 20
Stats = dict[str, np.ndarray]


class NumberStats:
    """Of each entry of a row. The quantiles are those of a uniform sample, which in a small dataset is all of it."""

    def __init__(self) -> None:
        self._rng, self._count = np.random.default_rng(0), 0

    def add(self, values: np.ndarray) -> Stats:
        """Returns these rows' own."""
        rows = (values if values.ndim > 1 else values[:, None]).astype(np.float64)
        own = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
        before = self._count
        if not before:
            self._total, self._sample = dict(own), np.empty((max(256, _SAMPLE_VALUES // rows[0].size), *rows.shape[1:]))
        self._count += len(rows)
        total, share = self._total, len(rows) / self._count
        shift = own["mean"] - total["mean"]
        variance = (1 - share) * total["std"] ** 2 + share * own["std"] ** 2 + share * (1 - share) * shift**2
        total["min"], total["max"] = np.minimum(total["min"], own["min"]), np.maximum(total["max"], own["max"])
        total["mean"], total["std"] = total["mean"] + share * shift, np.sqrt(variance)

        serials, room = np.arange(before, self._count), len(self._sample)
        places = np.where(serials < room, serials, self._rng.integers(serials + 1))
        self._sample[places[places < room]] = rows[places < room]
        return own | _quantiles(rows, len(rows))

    def total(self) -> Stats:
        return self._total | _quantiles(self._sample[: self._count], self._count)


def _quantiles(rows: np.ndarray, count: int) -> Stats:
    return {"count": np.array([count])} | dict(zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), 0)))


class ImageStats:
    """Of each channel, on the scale of 0 to 1, from the counts of its 256 values."""

    def __init__(self) -> None:
        self._counts, self._frames = np.zeros((3, 256), np.int64), 0

    def add(self, frames: np.ndarray) -> Stats:
        image: Any = import_optional("PIL.Image", "lerobot")
        counts = np.sum([image.fromarray(frame).histogram() for frame in frames], 0).reshape(3, 256)
        self._counts, self._frames = self._counts + counts, self._frames + len(frames)
        return _of_counts(counts, len(frames))

    def total(self) -> Stats:
        return _of_counts(self._counts, self._frames)


def _of_counts(counts: np.ndarray, frames: int) -> Stats:
    levels, shares = np.arange(256) / 255, counts / counts.sum(1, keepdims=True)
    mean = shares @ levels
    stats = {
        "min": levels[(counts > 0).argmax(1)],
        "max": levels[255 - (counts[:, ::-1] > 0).argmax(1)],
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)),
    }
    stats |= {name: levels[(shares.cumsum(1) >= share).argmax(1)] for name, share in _QUANTILES.items()}
    return {name: values.reshape(3, 1, 1) for name, values in stats.items()} | {"count": np.array([frames])}
