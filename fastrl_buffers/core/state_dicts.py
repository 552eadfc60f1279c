"""A model's weights on their way from a learner to an actor, whose module may be wrapped differently."""

from collections.abc import Collection, Mapping
from typing import Any

_WRAPPERS = {"_orig_mod", "module"}  # What `torch.compile` and DistributedDataParallel add to the keys.


def state_dict_of(weights: Any) -> Mapping[Any, Any]:
    """Returns the state dict that was given, or that of a module. It is no copy."""
    state = weights.state_dict() if hasattr(weights, "state_dict") else weights
    if not isinstance(state, Mapping):
        raise TypeError(f"weights must be a module or a state dict, not {type(weights).__name__}")
    return state


def named_like(state: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    """Returns `state` under a module's own `keys`, where these differ only by wrappers. Other keys stay as they are."""
    lacking = {_unwrapped(key): key for key in keys if key not in state}
    return {key if key in keys else lacking.pop(_unwrapped(key), key): value for key, value in state.items()}


def _unwrapped(key: object) -> tuple[str, ...]:
    return tuple(part for part in str(key).split(".") if part not in _WRAPPERS)
