"""Calls to the user's functions: policies, critics and merges."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase

from . import timers


def is_module(model: Any) -> bool:
    """Whether the model is given the whole TensorDict, not only `obs`. `torch.compile` hides its class."""
    return isinstance(model, TensorDictModuleBase) or (hasattr(model, "in_keys") and hasattr(model, "out_keys"))


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it without gradients. A StopIteration from it must not pass for the end of the stream."""
    try:
        with torch.set_grad_enabled(False):
            return function(*arguments) if timers.running is None else timers.within(name, function, *arguments)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration") from error
