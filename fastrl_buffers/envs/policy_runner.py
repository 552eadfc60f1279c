"""Asks a policy for one action a lane, and carries its hidden state from step to step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..core.checks import check_callable
from ..core.layout import Key, as_tensor, dtype_name, flatten, key_path, to_tensordict
from ..core.models import call_without_grad, is_module
from ..core.steps import next_key
from .random_policy import RandomActions, RandomTensors
from .row_builder import Lanes, RowBuilder

_ARRAYS = (Tensor, np.ndarray)  # Quicker to rule out than a Mapping.


def _holds_arrays(value: Any) -> bool:
    """Whether it is a tuple or list of tensors, such as an LSTM's `(h, c)`, and not one of numbers."""
    return isinstance(value, tuple | list) and any(isinstance(part, _ARRAYS) or _holds_arrays(part) for part in value)


def _initial_state(hidden: Any) -> dict[Key, Tensor]:
    """The leaves of the argument `hidden`."""
    leaves: dict[Key, Tensor] = {}
    if hidden is None:
        return leaves
    for key, leaf in flatten({"hidden": hidden}).items():
        if not _holds_arrays(leaf):
            leaves[key] = as_tensor(key, leaf)
            continue
        cause = f"{key!r} is a {type(leaf).__name__} of tensors"
        h, c = (*key_path(key), "h"), (*key_path(key), "c")
        remedy = (
            f"give a mapping such as {{'h': h, 'c': c}}, and have the policy read {h} and {c} and write "
            f"{next_key(h)} and {next_key(c)}"
        )
        try:
            leaves[key] = as_tensor(key, leaf)
        except TypeError as error:
            raise TypeError(f"{cause}, but rows hold tensors by name; {remedy}") from error
        warnings.warn(
            f"{cause}, which are stacked: the policy gets one tensor with lanes first, in which a lane has the shape "
            f"{list(leaves[key].shape)}. To keep them apart, {remedy}. If one tensor is meant, use torch.stack",
            stacklevel=5,
        )
    return leaves


class PolicyRunner:
    def __init__(self, policy: Callable[[Any], Any] | None, hidden: Any, rng: np.random.Generator) -> None:
        self._initial, self._rng = _initial_state(hidden), rng
        self.use(policy)

    def bind(self, ledger: RowBuilder) -> None:
        self._ledger = ledger
        self._initial = {key: leaf.to(ledger.device or "cpu") for key, leaf in self._initial.items()}
        self._hidden = {key: leaf.new_zeros((ledger.count, *leaf.shape)) for key, leaf in self._initial.items()}
        self._random = (RandomActions if ledger.place is None else RandomTensors)(ledger, self._rng)

    def use(self, policy: Callable[[Any], Any] | None) -> None:
        if self._initial and not is_module(policy):
            raise TypeError("hidden needs a policy that is a TensorDictModule, reads 'hidden' and writes 'next_hidden'")
        self.policy = None if policy is None else check_callable("policy", policy)
        self._module = is_module(policy)

    def act(self, lanes: Lanes) -> tuple[list[Any], dict[Key, Tensor]]:
        """The action's leaves, neither cast nor copied, and copies of the extras. It changes nothing."""
        if self.policy is None:
            return self._random(lanes), {}
        ledger, hidden = self._ledger, self._current_hidden(lanes) if self._initial else {}
        given, count = ledger.observed(self._module, lanes), ledger.count if lanes is None else len(lanes)
        if self._module:
            given.update({key: leaf.clone() for key, leaf in hidden.items()})
            result = call_without_grad("policy", self.policy, to_tensordict(dict(given), (count,), ledger.device))
        elif "obs" in given and ledger.device is None:
            result = call_without_grad("policy", self.policy, given["obs"])
        else:
            result = call_without_grad("policy", self.policy, to_tensordict(given, (count,), ledger.device)["obs"])

        extras: dict[Key, Any] = {}
        if (
            type(result) not in _ARRAYS
            and isinstance(result, Mapping)
            and (self._module or not self._is_bare_action(result))
        ):
            if "action" not in result:
                raise ValueError(f"policy must give the key 'action', but gave {list(result.keys())}")
            # A module hands back its input too, perhaps changed; the row keeps the original.
            inputs = {"action", *(key_path(key)[0] for key in given)} if self._module else {"action"}
            extras = flatten({key: leaf for key, leaf in result.items() if key not in inputs})
            result = result["action"]
        try:
            action = ledger.actions.split(result, count)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error
        extras = extras and ledger.copy_extras(extras, count)
        for key, leaf in hidden.items():
            found = extras.get(next_key(key))
            if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
                raise ValueError(
                    f"policy must write {next_key(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
                )
        return action, hidden | extras

    def _is_bare_action(self, result: Mapping[Any, Any]) -> bool:
        """Whether a mapping is itself a value of a nested action space."""
        space = self._ledger.actions.space
        if isinstance(space, spaces.Dict) and "action" in space.spaces:
            return set(result.keys()) == set(space.spaces) and not (
                isinstance(result["action"], Mapping) and "action" in result["action"]
            )
        return isinstance(space, spaces.Dict | spaces.Tuple) and "action" not in result

    def _current_hidden(self, lanes: Lanes) -> dict[Key, Tensor]:
        hidden = {}
        for key, initial in self._initial.items():
            opening = torch.as_tensor(self._ledger.opening, device=initial.device)
            current = torch.where(opening.view(-1, *[1] * initial.ndim), initial, self._hidden[key])
            hidden[key] = current if lanes is None else current[torch.from_numpy(lanes)]
        return hidden

    def settings(self) -> dict[str, str]:
        return {repr(key): f"{dtype_name(leaf.dtype)} {list(leaf.shape)}" for key, leaf in self._initial.items()}

    def get_state(self) -> dict[Key, Tensor]:
        return dict(self._hidden)

    def reset(self, hidden: dict[Key, Tensor]) -> None:
        self._hidden = {key: hidden[key].to(leaf.device) for key, leaf in self._initial.items()}

    def advance(self, extras: dict[Key, Tensor], lanes: Lanes) -> None:
        """Feeds `next_hidden` back, once the step is taken."""
        for key, hidden in self._hidden.items():
            after = extras[next_key(key)]
            self._hidden[key] = after.clone() if lanes is None else hidden.index_put((torch.from_numpy(lanes),), after)
