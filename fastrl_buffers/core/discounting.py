"""`gamma` and `bootstrap_terminal`: settings that are given once for all reward signals, or once for each."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from .checks import check_bool, check_float

T = TypeVar("T")
Gamma = float | Sequence[float]
Flags = bool | Sequence[bool]


def check_gamma(value: Any) -> float | tuple[float, ...]:
    """Checks a `gamma`, which is one number or one for each signal."""
    return _one_or_each("gamma", value, lambda name, entry: check_float(name, entry, 0, 1))


def check_bootstrap(value: Any) -> bool | tuple[bool, ...]:
    """Checks a `bootstrap_terminal`, which is one bool or one for each signal."""
    return _one_or_each("bootstrap_terminal", value, check_bool)


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | tuple[T, ...]:
    if isinstance(value, np.ndarray | Tensor) and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) > 1:
        return tuple(check(name, entry) for entry in value)
    return check(name, value)


def check_signal_count(current: object, value: T) -> T:
    """Returns a setting's new `value`. If both it and `current` are given per signal, their lengths must agree."""
    if isinstance(current, tuple) and isinstance(value, tuple) and len(current) != len(value):
        raise ValueError(f"{value} is for {len(value)} signals, but there are {len(current)}")
    return value


@lru_cache(maxsize=16)
def per_signal(gamma: Gamma, bootstrap_terminal: Flags, signals: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns both settings as arrays with an entry for each signal. `signals` is a reward's shape: `()` or `(K,)`."""
    for name, value in (("gamma", gamma), ("bootstrap_terminal", bootstrap_terminal)):
        if isinstance(value, tuple) and (len(value),) != signals:
            raise ValueError(
                f"{name}={value} is for {len(value)} signals, but each row's 'reward' has shape {list(signals)}; "
                "give one value, or one for each signal"
            )
    return np.full(signals or 1, gamma), np.full(signals or 1, bootstrap_terminal)
