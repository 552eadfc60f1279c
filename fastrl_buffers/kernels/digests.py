"""One number for each row, which stands in for an observation of any size."""

import numpy as np

from .jit import kernel


@kernel
def mix(digests: np.ndarray, words: np.ndarray) -> None:
    """Mixes each row of unsigned `words` `[rows, n]` into its uint64 digest."""
    for i in range(len(words)):
        digest = digests[i]
        for k in range(words.shape[1]):
            digest = (digest ^ np.uint64(words[i, k])) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            digest ^= digest >> np.uint64(29)
        digests[i] = digest


@kernel
def add_distances(distances: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """Adds each row's sum of absolute differences."""
    for i in range(len(before)):
        total = 0.0
        for k in range(before.shape[1]):
            total += abs(np.float64(before[i, k]) - np.float64(after[i, k]))
        distances[i] += total
