"""Argument checks. Each returns the value in its plain Python type, or raises an error that names the argument."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import torch


def check_int(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """Checks for an integer from `least` to `most`. A whole float such as 1e6 is accepted."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
            raise TypeError(f"{name} must be an integer, not {value!r}")
        value = math.floor(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value}")
    return value


def check_float(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """Checks for a finite number from `low` to `high`."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        bounds = f"finite and at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    return check_float(name, value, 0, 1)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    return value


def check_keys(name: str, value: Any) -> list[str | tuple[str, ...]]:
    """Checks for one string, or a collection of TensorDict keys, and returns a list of keys."""
    keys = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    paths = [key if isinstance(key, tuple) else (key,) for key in keys]
    if not paths or not all(path and all(isinstance(part, str) for part in path) for path in paths):
        raise TypeError(f"{name} must be a list of keys, such as ['obs', ('next_obs', 'camera')], not {value!r}")
    return [path if len(path) > 1 else path[0] for path in paths]


def check_float_dtype(value: Any) -> torch.dtype | None:
    if value not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"float_dtype must be a torch float dtype or None, not {value!r}")
    return value


def check_device(value: Any, name: str = "device") -> torch.device | None:
    """Checks for a usable device. Returns it with its index filled in, or None for the CPU."""
    if value is None:
        return None
    try:
        device = torch.empty(0, device=value).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ValueError(f"{name}={value!r} cannot be used here ({error}); leave it out for the CPU") from error
    return None if device.type == "cpu" else device
