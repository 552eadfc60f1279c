"""Asks a policy for one action a lane, and carries its hidden state from step to step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor

from .._checks import function
from .._layout import Key, as_tensor, flatten, pack, path
from .._models import call, is_module
from .ledger import Ledger

_ARRAYS = (Tensor, np.ndarray)  # Quicker to rule out than a Mapping.


class Actor:
    def __init__(
        self, ledger: Ledger, policy: Callable[[Any], Any] | None, hidden: Any, rng: np.random.Generator
    ) -> None:
        self._ledger = ledger
        self._initial = {} if hidden is None else flatten({"hidden": hidden})
        self._initial = {key: as_tensor(key, leaf).to(ledger.device or "cpu") for key, leaf in self._initial.items()}
        self._hidden: dict[Key, Tensor] = {}
        self._random = [_sampler(leaf.space, ledger.count, rng) for leaf in ledger.actions.leaves]
        self.use(policy)

    def use(self, policy: Callable[[Any], Any] | None) -> None:
        if self._initial and not is_module(policy):
            raise TypeError("hidden needs a policy that is a TensorDictModule, reads 'hidden' and writes 'next_hidden'")
        self.policy = None if policy is None else function("policy", policy)
        self._module = is_module(policy)

    def act(self) -> tuple[list[np.ndarray], dict[Key, Tensor]]:
        """The action's leaves, neither cast nor copied, and copies of the extras. It changes nothing."""
        if self.policy is None:
            return [sample() for sample in self._random], {}
        ledger, hidden = self._ledger, self._current_hidden() if self._initial else {}
        given = ledger.observed(ids=self._module)
        if self._module:
            given.update({key: leaf.clone() for key, leaf in hidden.items()})
            result = call("policy", self.policy, pack(dict(given), (ledger.count,), ledger.device))
        elif "obs" in given and ledger.device is None:
            result = call("policy", self.policy, given["obs"])
        else:
            result = call("policy", self.policy, pack(given, (ledger.count,), ledger.device)["obs"])

        extras: dict[Key, Any] = {}
        if (
            type(result) not in _ARRAYS
            and isinstance(result, Mapping)
            and (self._module or not self._is_bare_action(result))
        ):
            if "action" not in result:
                raise ValueError(f"policy must give the key 'action', but gave {list(result.keys())}")
            # A module hands back its input too, perhaps changed; the row keeps the original.
            inputs = {"action", *(path(key)[0] for key in given)} if self._module else {"action"}
            extras = flatten({key: leaf for key, leaf in result.items() if key not in inputs})
            result = result["action"]
        try:
            action = ledger.actions.split(result, ledger.count)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error
        extras = extras and ledger.copy_extras(extras)
        for key, leaf in hidden.items():
            found = extras.get(_next(key))
            if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
                raise ValueError(
                    f"policy must write {_next(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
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

    def _current_hidden(self) -> dict[Key, Tensor]:
        hidden = {}
        for key, initial in self._initial.items():
            opening = torch.from_numpy(self._ledger.opening).to(initial.device)
            hidden[key] = torch.where(opening.view(-1, *[1] * initial.ndim), initial, self._hidden.get(key, initial))
        return hidden

    def advance(self, extras: dict[Key, Tensor]) -> None:
        """Feeds `next_hidden` back, once the step is taken."""
        for key in self._initial:
            self._hidden[key] = extras[_next(key)].clone()


def _next(key: Key) -> Key:
    return ("next_hidden", *key[1:]) if isinstance(key, tuple) else "next_hidden"


def _sampler(space: Any, count: int, rng: np.random.Generator) -> Callable[[], np.ndarray]:
    """Random actions for all lanes from our own generator, so that the env's space is left alone."""
    if isinstance(space, spaces.Box):
        box = batch_space(space, count)
        assert isinstance(box, spaces.Box)
        return spaces.Box(box.low, box.high, dtype=space.dtype.type, seed=rng).sample
    shape, start = (count, *space.shape), np.asarray(getattr(space, "start", 0), np.int64)
    choices = (
        2 if isinstance(space, spaces.MultiBinary) else space.n if isinstance(space, spaces.Discrete) else space.nvec
    )
    scale = np.asarray(choices, np.float64)
    return lambda: (rng.random(shape) * scale).astype(np.int64) + start
