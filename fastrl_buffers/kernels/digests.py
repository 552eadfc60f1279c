"""Hashes and distances that reduce each row's observation, of any size, to one number."""

import numpy as np

from .jit import kernel


@kernel
def mix(digests: np.ndarray, words: np.ndarray) -> None:
    """Hashes each row of the unsigned `words` `[rows, n]` into its entry of the uint64 `digests` `[rows]`, in place."""
    for i in range(len(words)):
        digest = digests[i]
        for k in range(words.shape[1]):
            digest = (digest ^ np.uint64(words[i, k])) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            digest ^= digest >> np.uint64(29)
        digests[i] = digest


@kernel
def add_distances(distances: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """Adds the L1 distance between each row of `before` and of `after`, both `[rows, n]`, to `distances` `[rows]`.

    distances[i] += sum over k of |before[i, k] - after[i, k]|
    """
    for i in range(len(before)):
        total = 0.0
        for k in range(before.shape[1]):
            total += abs(np.float64(before[i, k]) - np.float64(after[i, k]))
        distances[i] += total
