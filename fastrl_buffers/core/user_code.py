"""Calling a user's functions, such as policies and critics, and the base class of objects that learn."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from . import timers
from .private_apis import set_grad_enabled
from .settings import HasSettings


class Learner(HasSettings):
    """An object that trains beside a graph, such as a reward signal. `save` and `load` find it as they do a buffer."""

    strength: Any = 1.0

    def _fb_parts(self) -> dict[str, Any]:
        """Returns the public attributes that have a state of their own, such as modules and optimizers."""
        public = {name: part for name, part in vars(self).items() if not name.startswith("_")}
        return {name: part for name, part in public.items() if hasattr(part, "load_state_dict")}

    def state_dict(self) -> dict[str, Any]:
        """Returns the `state_dict()` of each public attribute that has one.

        To save other state, extend this method and `load_state_dict`.
        """
        state: dict[str, Any] = {}
        if isinstance(self, nn.Module):
            state["_module"] = nn.Module.state_dict(self)
        state["_strength"] = self.strength
        return state | {name: part.state_dict() for name, part in self._fb_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a `state_dict()`."""
        self.strength = state["_strength"]
        if isinstance(self, nn.Module):
            nn.Module.load_state_dict(self, state["_module"])
        for name, part in self._fb_parts().items():
            part.load_state_dict(state[name])


def is_module(model: object) -> bool:
    """Whether the model takes the whole TensorDict, as a TensorDictModule does, and not only `obs`."""
    # `torch.compile` hides the class of a module, but not its keys.
    return isinstance(model, TensorDictModuleBase) or (hasattr(model, "in_keys") and hasattr(model, "out_keys"))


def call_without_grad(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a user's function without gradients, and times it under `name`.

    A StopIteration from the function becomes a RuntimeError, so that it is not taken for the end of the stream.
    """
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        result = function(*arguments) if timers.running is None else timers.within(name, function, *arguments)
        set_grad_enabled(was_enabled)
    except BaseException as error:  # Unlike a `finally`, this also follows a Ctrl-C that comes just after the call.
        set_grad_enabled(was_enabled)
        if isinstance(error, StopIteration):
            raise RuntimeError(f"{name} raised StopIteration") from error
        raise
    return result
