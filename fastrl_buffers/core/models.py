"""Calls to the user's functions, such as policies and critics, and the base of what learns."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from . import timers
from .settings import WatchesNames


class Learner(WatchesNames):
    """Something that learns beside a graph. `save` and `load` find it as they find a buffer."""

    strength = 1.0

    def _fb_parts(self) -> dict[str, Any]:
        public = {name: part for name, part in vars(self).items() if name[0] != "_"}
        return {name: part for name, part in public.items() if hasattr(part, "load_state_dict")}

    def state_dict(self) -> dict[str, Any]:
        """That of each public attribute that has one. Extend it, and `load_state_dict`, for other state."""
        own: dict[str, Any] = {"_module": nn.Module.state_dict(self)} if isinstance(self, nn.Module) else {}
        own |= {"_strength": self.strength}
        return own | {name: part.state_dict() for name, part in self._fb_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strength = state["_strength"]
        if isinstance(self, nn.Module):
            nn.Module.load_state_dict(self, state["_module"])
        for name, part in self._fb_parts().items():
            part.load_state_dict(state[name])


def is_module(model: Any) -> bool:
    """Whether the model is given the whole TensorDict, not only `obs`. `torch.compile` hides its class."""
    return isinstance(model, TensorDictModuleBase) or (hasattr(model, "in_keys") and hasattr(model, "out_keys"))


def call_without_grad(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it without gradients. A StopIteration from it must not pass for the end of the stream."""
    enabled = torch.is_grad_enabled()
    try:
        with torch.set_grad_enabled(False):
            return function(*arguments) if timers.running is None else timers.within(name, function, *arguments)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration") from error
    except BaseException:  # A Ctrl-C at either edge of the `with` would leave gradients off.
        torch.set_grad_enabled(enabled)
        raise
