"""Running means and variances of observations on the CPU, and their standardised values.

Each kernel takes the addresses of contiguous tensors: `values` of float32 `[rows, size]`, `mean` and `var` of float64
`[size]`, and `count` of one int64.
"""

from typing import Any

import numpy as np

from .jit import inlined, kernel
from .memory import numbers_at

EPS = 1e-8  # It is added to a variance before its root is taken.


def merge_moments(mean: Any, var: Any, other_mean: Any, other_var: Any, share: Any) -> tuple[Any, Any]:
    """The mean and variance of two sets of values, of which the other has this `share` (Chan et al., 1979).

    The arguments are tensors, or in a kernel numbers.
    """
    shift = other_mean - mean
    return mean + share * shift, (1 - share) * (var + share * (shift * shift)) + share * other_var


merge_numbers = inlined(merge_moments)


@kernel
def standardise(values: int, rows: int, size: int, mean: int, var: int, count: int, clip: float, result: int) -> None:
    """Writes `(values - mean) / sqrt(var + EPS)` to the float32 `result`, clipped unless `count` is 0."""
    given, results = numbers_at(values, (rows, size), np.float32), numbers_at(result, (rows, size), np.float32)
    limit = np.float32(clip if numbers_at(count, 1, np.int64)[0] else np.inf)
    centre, std = np.empty(size, np.float32), np.empty(size, np.float32)
    for k in range(size):
        centre[k], std[k] = numbers_at(mean, size, np.float64)[k], np.sqrt(numbers_at(var, size, np.float64)[k] + EPS)
    for row in range(rows):
        for k in range(size):
            number = (given[row, k] - centre[k]) / std[k]
            results[row, k] = limit if number > limit else -limit if number < -limit else number


@kernel
def merge_rows(values: int, rows: int, size: int, mean: int, var: int, count: int, merged: np.ndarray) -> bool:
    """Fills `merged`, `[2, size]`, with the mean and variance after these rows. Returns whether all are finite."""
    given, means, variances = numbers_at(values, (rows, size), np.float32), merged[0], merged[1]
    for k in range(size):
        means[k] = variances[k] = 0.0
    for row in range(rows):
        for k in range(size):
            means[k] += given[row, k]
    for k in range(size):
        means[k] /= rows
    for row in range(rows):
        for k in range(size):
            variances[k] += (given[row, k] - means[k]) * (given[row, k] - means[k])

    share, are_finite = rows / (numbers_at(count, 1, np.int64)[0] + rows), True
    old_means, old_variances = numbers_at(mean, size, np.float64), numbers_at(var, size, np.float64)
    for k in range(size):
        means[k], variances[k] = merge_numbers(old_means[k], old_variances[k], means[k], variances[k] / rows, share)
        are_finite &= np.isfinite(means[k] + variances[k])
    return are_finite


@kernel
def store_merged(rows: int, size: int, mean: int, var: int, count: int, merged: np.ndarray) -> None:
    """Makes the result of `merge_rows` the statistics."""
    for k in range(size):
        numbers_at(mean, size, np.float64)[k], numbers_at(var, size, np.float64)[k] = merged[0, k], merged[1, k]
    numbers_at(count, 1, np.int64)[0] += rows
