"""Calling a user's functions, such as policies and critics, and the base class of objects that learn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from . import timers
from .private_apis import set_grad_enabled
from .settings import HasSettings

_DEEPEST = 3  # As in a lambda that calls a function, which names an agent, which holds a network.
_FUNCTIONS = (FunctionType, MethodType, partial)
_MOST_ENTRIES = 64  # Of a list or dict that is searched for modules.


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


@contextmanager
def in_eval_mode(function: Callable[..., Any] | None) -> Iterator[None]:
    """Puts the modules that a policy or a critic uses in eval mode, and afterwards each part back in its own."""
    modules = [module for module in _modules_in(function, _DEEPEST) if any(part.training for part in module.modules())]
    modes = [(module, module.training) for module in modules]
    parts = [(part, part.training) for module in modules for part in module.modules()]
    try:
        for module in modules:
            with suppress(NotImplementedError):  # An exported module has one mode.
                module.eval()
        yield
    finally:
        for module, was_training in modes:
            with suppress(NotImplementedError):
                module.train(was_training)
        for part, was_training in parts:
            part.training = was_training


def _modules_in(holder: Any, depth: int) -> list[nn.Module]:
    """Returns the holder if it is a module, and those that it names or holds, up to `depth` steps away."""
    found = [holder] if isinstance(holder, nn.Module) else []
    if depth and not isinstance(holder, type | ModuleType):
        found += [module for each in _held_by(holder) for module in _modules_in(each, depth - 1)]
    return [*{id(module): module for module in found}.values()]


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, nn.Module):  # Such as a TensorDictModule of a lambda. Its own parts follow its mode.
        values = (value for part in holder.modules() for value in vars(part).values())
        return [each for value in values if type(value) in _FUNCTIONS for each in _held_by(value)]
    if isinstance(holder, MethodType):
        return [holder.__self__, holder.__func__]
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, FunctionType):
        held = [*map(holder.__globals__.get, _names_in(holder.__code__)), *(holder.__defaults__ or ())]
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value yet.
                held.append(cell.cell_contents)
        return held + (_held_by(holder.__wrapped__) if hasattr(holder, "__wrapped__") else [])
    if isinstance(holder, list | tuple | dict):
        return [*islice(holder.values() if isinstance(holder, dict) else holder, _MOST_ENTRIES)]
    slots = [getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).values(), *slots]


def _names_in(code: CodeType) -> list[str]:
    """The globals that it may name, also in its comprehensions and lambdas."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]
