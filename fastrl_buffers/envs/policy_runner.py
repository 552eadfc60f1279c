"""PolicyRunner: asks a policy for one action for each lane, and carries what it remembers from step to step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor, from_numpy

from ..core.checks import check_bool, check_callable, check_int
from ..core.devices import send
from ..core.layout import CPU, Key, as_tensors, dtype_name, flatten, key_path, to_tensordict
from ..core.steps import IDS, VERSION, next_key
from ..core.user_code import call_without_grad, is_module
from .episode_counter import Lanes
from .hidden_state import check_next_hidden, hidden_leaves
from .lane_memory import ActionPlans, Leaves, ObsHistory, PreviousStep, at_first_step, take, where_first, with_rows
from .random_policy import RandomActions, RandomTensors
from .row_builder import RowBuilder
from .row_schema import Extras

Policy = Callable[[Any], Any]
_ARRAYS = (Tensor, np.ndarray)
_NO_LEAVES: dict[Key, Tensor] = {}  # It is never written to.
_MOST_STEPS = 10_000  # Of a history or a chunk.


class PolicyOptions(NamedTuple):
    """The arguments of a stepper that decide what its policy is given and gives. GymStepper explains each."""

    previous: bool = False
    obs_history: int | None = None
    action_chunk: int | None = None

    def checked(self) -> "PolicyOptions":
        def steps(name: str, value: int | None) -> int | None:
            return None if value is None else check_int(name, value, 1, _MOST_STEPS)

        history, chunk = steps("obs_history", self.obs_history), steps("action_chunk", self.action_chunk)
        return PolicyOptions(check_bool("previous", self.previous), history, chunk)


class PolicyRunner:
    """Calls a stepper's policy, which is one of three kinds.

    - None takes random actions.
    - A plain callable is given `obs`.
    - A TensorDictModule is given `obs`, the extra observations, the ids and any hidden state.
    """

    _takes_one_array = False  # Whether a plain callable's input is just a copy of one numpy array.
    options = PolicyOptions()
    remembers = False  # Whether it keeps anything for each lane, apart from a hidden state.
    _previous: PreviousStep | None = None
    _history: ObsHistory | None = None
    _plans: ActionPlans | None = None

    def __init__(self, policy: Policy | None, hidden: Any, rng: np.random.Generator, options: PolicyOptions) -> None:
        self.initial_hidden = hidden_leaves(hidden)  # One lane's. It is empty unless the policy is recurrent.
        self.options = options
        self.remembers = any(options)
        self._rng = rng
        self._next_states: list[tuple[ObsHistory | ActionPlans, Leaves]] = []  # `advance` makes them the states.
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
        previous, history, chunk = self.options
        self._history = None if history is None else ObsHistory(history)
        self._plans = None if chunk is None else ActionPlans(chunk)
        if previous:
            self._previous = PreviousStep(builder)
            builder.on_step = self._previous.remember
            schema.reserved = schema.reserved | {*PreviousStep.KEYS}

    def set_policy(self, policy: Policy | None) -> None:
        if self.initial_hidden and not is_module(policy):
            raise TypeError("hidden needs a policy that is a TensorDictModule, reads 'hidden' and writes 'next_hidden'")
        self.policy = None if policy is None else check_callable("policy", policy)
        self._is_module = is_module(policy)
        if self._plans is not None:  # A new policy makes its own plans.
            self._plans.state = {}

    def act(self, lanes: Lanes, version: int | None) -> tuple[list[Any], Extras]:
        """Returns the leaves of the lanes' action, neither cast nor copied, and copies of the further columns.

        What it remembers stays as it is until `advance`, so a step that fails can be tried again. `version` is that of
        the policy's weights, if the rows are to have it.
        """
        hidden = self._current_hidden(lanes) if self.initial_hidden else _NO_LEAVES
        if self.remembers:
            action, extras = self._act_from_memory(lanes, hidden, version)
        else:
            action, extras = self._ask(lanes, hidden, version)
        if hidden:
            extras = as_tensors(extras)
            check_next_hidden(hidden, extras)
            extras = hidden | extras
        return action, extras

    def _act_from_memory(self, lanes: Lanes, hidden: Leaves, version: int | None) -> tuple[list[Any], Extras]:
        schema, is_first = self._builder.schema, at_first_step(self._builder, lanes)
        previous = {} if self._previous is None else self._previous.current(lanes, is_first)
        given = hidden | previous
        next_states: list[tuple[ObsHistory | ActionPlans, Leaves]] = []
        if self._history is not None:
            obs = {key: send(leaf, is_first.device) for key, leaf in self._copy_inputs(lanes, obs_only=True).items()}
            stacks = self._history.stacked(obs, lanes, is_first)
            given |= stacks
            next_states.append((self._history, with_rows(self._history.state, lanes, stacks, schema.num_lanes)))
        if self._plans is None or self.policy is None:
            action, extras = self._ask(lanes, given, version)
        else:
            plans = self._plans_for(self._plans, lanes, given, version)
            planned, extras, rest = self._plans.play(take(plans, lanes))
            next_states.append((self._plans, with_rows(plans, lanes, rest, schema.num_lanes)))
            tensors = [planned[leaf.key] for leaf in schema.actions.leaves]
            action = schema.actions.split(schema.actions.nest(tensors), len(is_first))
        self._next_states = next_states
        return action, extras | previous

    def _plans_for(self, plans: ActionPlans, lanes: Lanes, given: Leaves, version: int | None) -> Leaves:
        """Returns the plans of all lanes, after asking the policy for those of the `lanes` that are due."""
        schema, places = self._builder.schema, plans.due(self._builder, lanes)
        if places is not None and not len(places):
            return plans.state
        due = lanes if places is None else places if lanes is None else lanes[places]
        action, extras = self._ask(due, take(given, places), version)
        device = schema.device or CPU
        chunks = {leaf.key: send(chunk, device) for leaf, chunk in zip(schema.actions.leaves, action)}
        return with_rows(plans.state, due, plans.new_plans(chunks, as_tensors(extras)), schema.num_lanes)

    def _ask(self, lanes: Lanes, given: Leaves, version: int | None) -> tuple[list[Any], Extras]:
        """Calls the policy. `given` has what is remembered of the lanes, which may stand in for their `obs`."""
        schema = self._builder.schema
        count = schema.num_lanes if lanes is None else len(lanes)
        extras: dict[Key, Any] = {}
        if self.policy is None:
            action = self._random(lanes)
        else:
            inputs = _NO_LEAVES
            if self._is_module:
                inputs = self._copy_inputs(lanes) | {key: leaf.clone() for key, leaf in given.items()}
                argument = to_tensordict(dict(inputs), (count,), schema.device)
            elif lanes is None and self._takes_one_array and self._history is None:
                argument = from_numpy(self._builder.last_obs[0].copy())
            else:
                obs = (
                    self._copy_inputs(lanes) if self._history is None else {key: given[key] for key in schema.obs_keys}
                )
                is_plain = "obs" in obs and (schema.device is None or schema.device == schema.env_device)
                argument = obs["obs"] if is_plain else to_tensordict(obs, (count,), schema.device)["obs"]
            result = call_without_grad("policy", self.policy, argument)
            if type(result) is dict or (type(result) not in _ARRAYS and isinstance(result, Mapping)):  # Quickest first.
                result, extras = self._action_and_extras(result, inputs)
            try:
                if self._plans is None:
                    action = schema.actions.split(result, count)
                else:
                    action = schema.actions.split_chunks(result, count, self._plans.length)
            except (TypeError, ValueError) as error:
                raise type(error)(f"the policy's {error}") from error
        if version is not None:
            extras = extras | {VERSION: np.full(count, version)}
        return action, schema.copy_extras(extras, count) if extras else extras

    def _copy_inputs(self, lanes: Lanes, obs_only: bool = False) -> dict[Key, Tensor]:
        """Copies what the policy is given, apart from what is remembered, since it may write to its input."""
        builder = self._builder
        schema = builder.schema
        if self._is_module and not obs_only:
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
        is_first, current = at_first_step(self._builder, lanes), take(self._hidden, lanes)
        return {key: where_first(is_first, initial, current[key]) for key, initial in self.initial_hidden.items()}

    def advance(self, extras: Extras, lanes: Lanes) -> None:
        """Moves on what it remembers of the lanes, once the envs have taken the step that `act` was asked for."""
        next_hidden = {key: extras[next_key(key)] for key in self._hidden}
        self._hidden = with_rows(self._hidden, lanes, next_hidden, self._builder.schema.num_lanes)
        if self.remembers:
            for memory, state in self._next_states:
                memory.state = state

    def settings(self) -> dict[str, Any]:
        """Returns what a checkpoint must share: the hidden state's dtypes and shapes, and the options that are set."""
        hidden = {
            repr(key): f"{dtype_name(leaf.dtype)} {list(leaf.shape)}" for key, leaf in self.initial_hidden.items()
        }
        return {"hidden": hidden} | {name: value for name, value in self.options._asdict().items() if value}

    def _memories(self) -> dict[str, Any]:
        """By the names of their options."""
        memories = zip(PolicyOptions._fields, (self._previous, self._history, self._plans))
        return {name: memory for name, memory in memories if memory is not None}

    def get_state(self) -> dict[str, Leaves]:
        return {"hidden": dict(self._hidden)} | {name: memory.state for name, memory in self._memories().items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        device = self._builder.schema.device or CPU
        self._hidden = {key: state["hidden"][key].to(device) for key in self.initial_hidden}
        for name, memory in self._memories().items():
            memory.state = {key: leaf.to(device) for key, leaf in state[name].items()}
