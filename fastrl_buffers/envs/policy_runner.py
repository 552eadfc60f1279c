"""PolicyRunner: asks a policy for one action for each lane, and carries its hidden state from step to step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, from_numpy

from ..core.checks import check_callable
from ..core.layout import Key, as_tensor, as_tensors, dtype_name, flatten, key_path, to_tensordict
from ..core.steps import IDS, next_key
from ..core.user_code import call_without_grad, is_module
from .episode_counter import Lanes
from .random_policy import RandomActions, RandomTensors
from .row_builder import RowBuilder
from .row_schema import Extras

Policy = Callable[[Any], Any]
_ARRAYS = (Tensor, np.ndarray)
_NO_LEAVES: dict[Key, Tensor] = {}  # It is never written to.


class PolicyRunner:
    """Calls a stepper's policy, which is one of three kinds.

    - None takes random actions.
    - A plain callable is given `obs`.
    - A TensorDictModule is given `obs`, the extra observations, the ids and any hidden state.
    """

    _takes_one_array = False  # Whether a plain callable's input is just a copy of one numpy array.

    def __init__(self, policy: Policy | None, hidden: Any, rng: np.random.Generator) -> None:
        self.initial_hidden = _hidden_leaves(hidden)  # One lane's. It is empty unless the policy is recurrent.
        self._rng = rng
        self.set_policy(policy)

    def bind(self, builder: RowBuilder) -> None:
        """Makes the policy act on the observations that this builder keeps."""
        schema = builder.schema
        self._builder = builder
        is_converted = schema.device or schema.env_device or schema.is_bfloat16
        self._takes_one_array = schema.obs_keys == ["obs"] and not is_converted
        self.initial_hidden = {key: leaf.to(schema.device or "cpu") for key, leaf in self.initial_hidden.items()}
        self._hidden = {
            key: leaf.new_zeros((schema.num_lanes, *leaf.shape)) for key, leaf in self.initial_hidden.items()
        }
        random_policy = RandomActions if schema.env_device is None else RandomTensors
        self._random = random_policy(builder, self._rng)

    def set_policy(self, policy: Policy | None) -> None:
        if self.initial_hidden and not is_module(policy):
            raise TypeError("hidden needs a policy that is a TensorDictModule, reads 'hidden' and writes 'next_hidden'")
        self.policy = None if policy is None else check_callable("policy", policy)
        self._is_module = is_module(policy)

    def act(self, lanes: Lanes) -> tuple[list[Any], Extras]:
        """Returns the leaves of the lanes' action, neither cast nor copied, and copies of the policy's extras.

        The hidden state stays as it is until `advance_hidden`, so a step that fails can be tried again.
        """
        if self.policy is None:
            return self._random(lanes), {}
        schema = self._builder.schema
        count = schema.num_lanes if lanes is None else len(lanes)
        hidden = self._current_hidden(lanes) if self.initial_hidden else _NO_LEAVES
        inputs = _NO_LEAVES
        if self._is_module:
            inputs = self._copy_inputs(lanes) | {key: leaf.clone() for key, leaf in hidden.items()}
            argument = to_tensordict(dict(inputs), (count,), schema.device)
        elif lanes is None and self._takes_one_array:
            argument = from_numpy(self._builder.last_obs[0].copy())
        else:
            obs = self._copy_inputs(lanes)
            is_plain = "obs" in obs and schema.device is None
            argument = obs["obs"] if is_plain else to_tensordict(obs, (count,), schema.device)["obs"]
        result = call_without_grad("policy", self.policy, argument)

        extras: dict[Key, Any] = {}
        if type(result) is dict or (type(result) not in _ARRAYS and isinstance(result, Mapping)):  # Quickest first.
            result, extras = self._action_and_extras(result, inputs)
        try:
            action = schema.actions.split(result, count)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error
        if extras:
            extras = schema.copy_extras(extras, count)
        if hidden:
            extras = as_tensors(extras)
            _check_next_hidden(hidden, extras)
            extras = hidden | extras
        return action, extras

    def _copy_inputs(self, lanes: Lanes) -> dict[Key, Tensor]:
        """Copies what the policy is given, apart from its hidden state, since it may write to its input."""
        builder = self._builder
        schema = builder.schema
        if self._is_module:
            keys = [*schema.all_obs_keys, *IDS, *schema.lane_labels]
            arrays = [*builder.last_obs, *builder.counter.ids, *schema.lane_labels.values()]
        else:
            keys, arrays = schema.obs_keys, builder.last_obs
        if lanes is not None:
            return schema.to_tensors(keys, [array[lanes] for array in arrays])
        copy: Callable[[Any], Any] = np.ndarray.copy if schema.env_device is None else Tensor.clone
        return schema.to_tensors(keys, map(copy, arrays))

    def _action_and_extras(self, result: Mapping[Any, Any], inputs: dict[Key, Tensor]) -> tuple[Any, dict[Key, Any]]:
        """Takes apart a mapping that the policy has returned."""
        not_extras = ["action"]
        if self._is_module:  # A module returns its input too, perhaps changed. The row keeps the original.
            not_extras += [key_path(key)[0] for key in inputs]
        elif self._builder.schema.actions.leaves[0].route and self._is_nested_action(result):
            return result, {}
        extras = dict(result.items())
        if "action" not in extras:
            raise ValueError(f"policy must give the key 'action', but gave {list(extras)}")
        action = extras["action"]
        for key in not_extras:
            extras.pop(key, None)
        return action, flatten(extras)

    def _is_nested_action(self, result: Mapping[Any, Any]) -> bool:
        """Whether the mapping is itself a value of the Dict or Tuple action space, and not `action` with extras."""
        space = self._builder.schema.actions.space
        if isinstance(space, spaces.Dict) and "action" in space.spaces:
            if set(result.keys()) != set(space.spaces):
                return False
            return not (isinstance(result["action"], Mapping) and "action" in result["action"])
        return "action" not in result

    def _current_hidden(self, lanes: Lanes) -> dict[Key, Tensor]:
        """Returns the lanes' hidden state, which is the initial one at an episode's first step."""
        hidden = {}
        for key, initial in self.initial_hidden.items():
            at_first_step = torch.as_tensor(self._builder.counter.at_first_step, device=initial.device)
            current = torch.where(at_first_step.view(-1, *[1] * initial.ndim), initial, self._hidden[key])
            hidden[key] = current if lanes is None else current[torch.from_numpy(lanes)]
        return hidden

    def advance_hidden(self, extras: Extras, lanes: Lanes) -> None:
        """Makes the policy's `next_hidden` the lanes' hidden state, once the envs have taken the step."""
        for key, hidden in self._hidden.items():
            next_hidden = extras[next_key(key)]
            if lanes is None:
                self._hidden[key] = next_hidden.clone()
            else:
                self._hidden[key] = hidden.index_put((torch.from_numpy(lanes),), next_hidden)

    def settings(self) -> dict[str, str]:
        """Returns the hidden state's dtypes and shapes, which a checkpoint must share."""
        return {repr(key): f"{dtype_name(leaf.dtype)} {list(leaf.shape)}" for key, leaf in self.initial_hidden.items()}

    def get_hidden(self) -> dict[Key, Tensor]:
        return dict(self._hidden)

    def set_hidden(self, hidden: dict[Key, Tensor]) -> None:
        self._hidden = {key: hidden[key].to(leaf.device) for key, leaf in self.initial_hidden.items()}


def _check_next_hidden(hidden: dict[Key, Tensor], extras: Extras) -> None:
    for key, leaf in hidden.items():
        written = extras.get(next_key(key))
        if written is None or (written.shape, written.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"policy must write {next_key(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
            )


def _hidden_leaves(hidden: Any) -> dict[Key, Tensor]:
    """Returns a stepper's argument `hidden` as tensors by key."""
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


def _holds_arrays(value: Any) -> bool:
    """Whether the value is a tuple or list of tensors, such as an LSTM's `(h, c)`, and not one of numbers."""
    return isinstance(value, tuple | list) and any(isinstance(part, _ARRAYS) or _holds_arrays(part) for part in value)
