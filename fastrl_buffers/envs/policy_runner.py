"""PolicyRunner: asks a stepper's policy for one action for each lane."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor, from_numpy

from ..core.checks import check_callable
from ..core.leaves import Key, as_tensors, flatten, key_of, to_tensordict
from ..core.private_apis import inner_dict
from ..core.steps import IDS, VERSION
from ..core.user_code import call_without_grad, is_module
from .lane_values import Leaves, tensor_copy
from .lanes import Lanes, LaneTracker
from .memories import Choice, Memory
from .random_policy import RandomActions, RandomTensors
from .row_schema import Extras

Policy = Callable[[Any], Any]
_MAPPINGS = (dict, TensorDict)
_ARRAYS = (Tensor, np.ndarray)


class PolicyRunner:
    """Calls a stepper's policy, which is one of three kinds.

    - None takes random actions.
    - A plain callable is given `obs`.
    - A TensorDictModule is given `obs`, the extra observations, the ids and what the `memories` add.
    """

    def __init__(self, policy: Policy | None, rng: np.random.Generator) -> None:
        self.memories: list[Memory] = []
        self._rng, self._obs_is_one_array = rng, False
        self.set_policy(policy)

    def bind(self, tracker: LaneTracker, memories: list[Memory]) -> None:
        """Makes the policy act on the observations that this tracker keeps."""
        schema = self._schema = tracker.schema
        self._tracker = tracker
        self._random = (RandomActions if schema.env_device is None else RandomTensors)(tracker, self._rng)
        is_converted = schema.device or schema.env_device or schema.is_bfloat16 or schema.kinds
        self._obs_is_one_array = schema.obs_keys == ["obs"] and not (is_converted or memories)
        self.memories = memories
        self.set_policy(self.policy)

    def set_policy(self, policy: Policy | None) -> None:
        if any(memory.needs_module for memory in self.memories) and not is_module(policy):
            raise TypeError("hidden needs a policy that is a TensorDictModule, reads 'hidden' and writes 'next_hidden'")
        self.policy: Any = None if policy is None else check_callable("policy", policy)
        self._is_module = is_module(policy)
        self._takes_one_array = self._obs_is_one_array and policy is not None and not self._is_module
        for memory in self.memories:
            if memory.belongs_to_policy:
                memory.state = {}

    def act(self, lanes: Lanes, version: int | None) -> tuple[list[Any], Extras]:
        """Returns the leaves of the lanes' action, neither cast nor copied, and copies of the further columns.

        `version` is that of the policy's weights, if the rows are to have it.
        """
        schema = self._schema
        count = schema.num_lanes if lanes is None else len(lanes)
        if lanes is None and self._takes_one_array:  # As most policies do.
            action = call_without_grad("policy", self.policy, from_numpy(self._tracker.last_obs[0].copy()))
            extras: Extras = {}
            if type(action) not in _ARRAYS or version is not None:
                action, extras = self._choice(action, {}, count, version)
        else:
            is_random, ask = self.policy is None, partial(self._ask, version)
            for memory in reversed(self.memories):
                if not (is_random and memory.belongs_to_policy):
                    ask = partial(memory.choose, ask)
            action, extras = ask(lanes, {})
            if is_random:  # Such actions are leaves already.
                return action, extras
        try:
            return schema.actions.split(action, count), extras
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error

    def _ask(self, version: int | None, lanes: Lanes, given: Leaves) -> Choice:
        """Calls the policy. `given` has what is remembered of the lanes, which may stand in for their `obs`."""
        schema = self._schema
        count = schema.num_lanes if lanes is None else len(lanes)
        if self.policy is None:
            return self._choice(self._random.draw(lanes), {}, count, version)
        inputs = self._module_inputs(lanes, given) if self._is_module else {}
        argument = to_tensordict(dict(inputs), (count,), schema.device) if inputs else self._obs(lanes, given)
        return self._choice(call_without_grad("policy", self.policy, argument), inputs, count, version)

    def _choice(self, result: Any, inputs: Leaves, count: int, version: int | None) -> Choice:
        """Takes apart what the policy has returned."""
        extras: dict[Key, Any] = {}
        if type(result) in _MAPPINGS or (
            type(result) not in _ARRAYS and isinstance(result, Mapping)
        ):  # Quickest first.
            result, extras = self._action_and_extras(result, inputs)
        if version is not None:
            extras = extras | {VERSION: np.full(count, version)}
        return result, self._schema.copy_extras(extras, count) if extras else extras

    def _obs(self, lanes: Lanes, given: Leaves) -> Any:
        """Returns a plain callable's argument. It is a copy, since the policy may write to it."""
        schema, last_obs = self._schema, self._tracker.last_obs
        if schema.obs_keys[0] in given:
            obs = {key: tensor_copy(given[key]) for key in schema.obs_keys}
        else:
            obs = schema.copy_rows(schema.obs_keys, last_obs, lanes)
        if "obs" in obs and schema.device in (None, schema.env_device):
            return obs["obs"]
        size = (schema.num_lanes if lanes is None else len(lanes),)
        if "obs" in obs:
            return obs["obs"].to(schema.device)
        return to_tensordict({key_of(key[1:]): leaf for key, leaf in obs.items()}, size, schema.device)

    def _module_inputs(self, lanes: Lanes, given: Leaves) -> Leaves:
        """Returns copies of all that a module is given."""
        schema, tracker = self._schema, self._tracker
        keys = [*schema.all_obs_keys, *IDS, *schema.lane_labels]
        arrays = [*tracker.last_obs, *tracker.ids, *schema.lane_labels.values()]
        return schema.copy_rows(keys, arrays, lanes) | {key: tensor_copy(leaf) for key, leaf in given.items()}

    def _action_and_extras(self, result: Mapping[Any, Any], inputs: Leaves) -> tuple[Any, dict[Key, Any]]:
        """Takes apart a mapping that the policy has returned. `inputs` are a module's."""
        if not inputs and self._schema.actions.leaves[0].key != "action" and self._is_nested_action(result):
            return result, {}
        extras = inner_dict(result).copy() if type(result) is TensorDict else dict(result.items())
        if "action" not in extras:
            raise ValueError(f"policy must give the key 'action', but gave {list(extras)}")
        action = extras.pop("action")
        for key in inputs:  # A module returns its input too, perhaps changed. The row keeps the original.
            extras.pop(key if type(key) is str else key[0], None)
        return action, extras and flatten(extras)

    def _is_nested_action(self, result: Mapping[Any, Any]) -> bool:
        """Whether the mapping is itself a value of the Dict or Tuple action space, and not `action` with extras."""
        space = self._schema.actions.space
        if isinstance(space, spaces.Dict) and "action" in space.spaces:
            if set(result.keys()) != set(space.spaces):
                return False
            return not (isinstance(result["action"], Mapping) and "action" in result["action"])
        return "action" not in result

    # In a checkpoint, the settings and the state have the key "hidden" even if the policy is not recurrent.

    def settings(self) -> dict[str, Any]:
        return {"hidden": {}} | {memory.name: memory.setting for memory in self.memories}

    def get_state(self) -> dict[str, Leaves]:
        return {"hidden": {}} | {memory.name: as_tensors(memory.state) for memory in self.memories}

    def set_state(self, state: Mapping[str, Any]) -> None:
        for memory in self.memories:
            memory.state = {key: self._schema.held(key, leaf) for key, leaf in state[memory.name].items()}
