"""What a stepper remembers of each lane for its policy: a hidden state, the last step, observations and plans."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..core.leaves import Key, as_array, as_tensor, as_tensors, dtype_name, flatten, key_of, key_path
from ..core.steps import next_key
from .lane_values import Lanes, Leaves, joined_in_time, take, where_lanes, with_rows, zeros_for
from .lanes import LaneTracker
from .row_schema import Extras
from .writer import StepColumns

Choice = tuple[Any, Extras]  # An action in the form in which a policy gives it, and the further columns of its rows.
Ask = Callable[[Lanes, Leaves], Choice]  # Asks the policy about some lanes, and gives it these leaves as well.


class Memory:
    """Something that is remembered of each lane. The stepper calls its three methods in this order at each step.

    Its values `[lanes, ...]` are in `state`. That dict is replaced and never written to, so it is a snapshot too.
    """

    name: ClassVar[str]  # The stepper's argument, and the key of the `state` in a checkpoint.
    needs_module: ClassVar[bool] = False  # Whether the policy must be a TensorDictModule.
    belongs_to_policy: ClassVar[bool] = False  # If so, a new policy starts without it, and random actions have none.

    def __init__(self, tracker: LaneTracker, setting: Any) -> None:
        self.setting = setting  # What a checkpoint must share with it.
        self.state: Leaves = {}
        self._next_state: Leaves | None = None
        self._tracker = tracker
        self._schema = tracker.schema
        self._held = tracker.schema.held

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        """Gets the lanes' action through `ask`, and adds to what that is `given` or returns.

        It leaves `state` as it is, so that a step whose policy has failed can be tried again.
        """
        raise NotImplementedError

    def advance(self) -> None:
        """Moves on, since the envs have been given that action."""
        if self._next_state is not None:
            self.state, self._next_state = self._next_state, None

    def observe(self, step: StepColumns) -> None:
        """Sees the result of a step. It may be of other lanes than have just acted."""

    def columns(self) -> Leaves:
        """Returns an example of each column that it adds to the rows."""
        return {}

    def _at_first_step(self, lanes: Lanes) -> Any:
        mask = self._tracker.at_first_step
        return self._held("is_first", mask if lanes is None else mask[lanes])

    def _kept(self, lanes: Lanes) -> Leaves:
        """Returns the lanes' rows of `state`, which may share its memory."""
        return self.state if lanes is None else take(self.state, lanes)

    def _narrowed(self, key: Key, value: Any) -> Any:
        """Returns an observation or an action as the rows have it."""
        if key in self._schema.kinds:
            value = self._schema.ragged(key, value)
        if self._schema.is_bfloat16 and (tensor := as_tensor(key, value)).is_floating_point():
            value = tensor.bfloat16()
        return self._held(key, value)

    def _with_rows(self, lanes: Lanes, rows: Leaves) -> Leaves:
        return with_rows(self.state, lanes, rows, self._schema.num_lanes)


class HiddenState(Memory):
    """A recurrent policy's state: its last `next_hidden`, or the initial one at an episode's first step."""

    name = "hidden"
    needs_module = True

    def __init__(self, tracker: LaneTracker, initial: Leaves) -> None:
        setting = {repr(key): f"{dtype_name(leaf.dtype)} {list(leaf.shape)}" for key, leaf in initial.items()}
        super().__init__(tracker, setting)
        self._initial = {key: self._held(key, leaf) for key, leaf in initial.items()}
        self.state = {key: zeros_for(self._schema.num_lanes, leaf[None]) for key, leaf in self._initial.items()}

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, kept = self._at_first_step(lanes), self._kept(lanes)
        hidden = {key: where_lanes(is_first, initial, kept[key]) for key, initial in self._initial.items()}
        action, extras = ask(lanes, given | hidden)
        for key, leaf in hidden.items():
            written: Any = extras.get(next_key(key))
            if type(written) is not type(leaf) or (written.shape, written.dtype) != (leaf.shape, leaf.dtype):
                like = f"{as_tensor(key, leaf).dtype}, shape {list(leaf.shape)}"
                raise ValueError(f"policy must write {next_key(key)!r} like {key!r}: {like}")
        self._next_state = self._with_rows(lanes, {key: extras[next_key(key)] for key in hidden})
        return action, hidden | extras

    def columns(self) -> Leaves:
        return self.state | {next_key(key): leaf for key, leaf in self.state.items()}


class PreviousStep(Memory):
    """The action and the reward in each lane's last row."""

    name = "previous"

    def __init__(self, tracker: LaneTracker) -> None:
        super().__init__(tracker, True)
        schema = self._schema
        schema.reserved = schema.reserved | {"prev_action", "prev_reward", "is_first"}
        self._action_keys = [key_of(("prev_action", *key_path(leaf.key)[1:])) for leaf in schema.actions.leaves]
        action = [np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves]
        self.state = self._as_leaves(action, np.zeros((schema.num_lanes, *schema.reward_shape), np.float32))

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, kept = self._at_first_step(lanes), self._kept(lanes)
        previous = {key: where_lanes(is_first, 0, leaf) for key, leaf in kept.items()}
        previous["is_first"] = is_first
        action, extras = ask(lanes, given | previous)
        return action, extras | previous

    def columns(self) -> Leaves:
        return self.state | {"is_first": self._at_first_step(None)}

    def observe(self, step: StepColumns) -> None:
        rows = self._as_leaves(step.action, step.reward)
        if rows["prev_reward"].shape[1:] != self._schema.reward_shape:
            raise ValueError("previous=True needs one 'reward' a step, but the env gave several; set it to False")
        self.state = self._with_rows(step.lanes, rows)

    def _as_leaves(self, action: list[Any], reward: Any) -> Leaves:
        leaves = {
            key: self._narrowed(leaf.key, value)
            for key, leaf, value in zip(self._action_keys, self._schema.actions.leaves, action)
        }
        reward = reward.float() if isinstance(reward, Tensor) else reward.astype(np.float32, copy=False)
        return leaves | {"prev_reward": self._held("reward", reward)}


class ObsHistory(Memory):
    """The last observations of each lane, oldest first. An episode's first one stands in for earlier ones."""

    name = "obs_history"

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, earlier, histories = self._at_first_step(lanes), self._kept(lanes), {}
        for key, leaf in zip(self._schema.obs_keys, self._tracker.last_obs):
            newest = self._narrowed(key, leaf if lanes is None else leaf[lanes])[:, None]
            before = [earlier[key][:, 1:]] if earlier else [newest] * (self.setting - 1)
            histories[key] = where_lanes(is_first, newest, joined_in_time(*before, newest))
        self._next_state = self._with_rows(lanes, histories)
        return ask(lanes, given | histories)


class ActionPlans(Memory):
    """Each lane's next actions, with the extras that the policy gave with them.

    `state` has the actions that are left under their keys, the next one first, and how many they are under `LEFT`.
    """

    name = "action_chunk"
    belongs_to_policy = True
    LEFT = ("action", "", "left")  # No space has this key.

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        plans, places, actions = self.state, self._due(lanes), self._schema.actions
        if places is None or len(places):
            due = lanes if places is None else places if lanes is None else lanes[places]
            plans = self._with_rows(due, self._new_plans(due, *ask(due, take(given, places))))
        own = take(plans, lanes)
        extras = {key: leaf for key, leaf in own.items() if key_path(key)[0] != "action"}
        rest = {leaf.key: joined_in_time(own[leaf.key][:, 1:], own[leaf.key][:, :1]) for leaf in actions.leaves}
        rest[self.LEFT] = own[self.LEFT] - 1
        self._next_state = with_rows(plans, lanes, extras | rest, self._schema.num_lanes)
        return actions.nest([own[leaf.key][:, 0] for leaf in actions.leaves]), extras

    def _due(self, lanes: Lanes) -> Lanes:
        """Returns the places among the lanes of those that need a new plan, or None if all do."""
        if not self.state:
            return None
        tracker, left = self._tracker, self.state[self.LEFT]
        is_due = as_array("left", (self._at_first_step(None) | (left <= 0)) & ~self._held("waiting", tracker.waiting))
        places = (is_due if lanes is None else is_due[lanes]).nonzero()[0]
        return None if len(places) == len(is_due if lanes is None else lanes) else places

    def _new_plans(self, lanes: Lanes, action: Any, extras: Extras) -> Leaves:
        """Returns the rows of `state` for what the policy has just given."""
        actions, count = self._schema.actions, self._schema.num_lanes if lanes is None else len(lanes)
        try:
            chunks = actions.split_chunks(action, count, self.setting)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error
        plans: Leaves = {leaf.key: chunk[:, : self.setting] for leaf, chunk in zip(actions.leaves, chunks)}
        plans |= extras | {self.LEFT: np.full(count, self.setting)}
        return {key: self._held(key, leaf) for key, leaf in plans.items()}


def memories_for(
    tracker: LaneTracker, hidden: Any, previous: bool, obs_history: int | None, action_chunk: int | None
) -> list[Memory]:
    """Returns the memories that a stepper's arguments ask for. Each one asks the policy through those after it."""
    memories: list[Memory] = []
    if initial := _hidden_leaves(hidden):
        memories.append(HiddenState(tracker, initial))
    if previous:
        memories.append(PreviousStep(tracker))
    if obs_history:
        memories.append(ObsHistory(tracker, obs_history))
    if action_chunk:
        for leaf in tracker.schema.actions.leaves:
            if leaf.kind:
                raise TypeError(
                    f"action_chunk needs actions of a fixed shape, but {leaf.key!r} is {leaf.kind}; leave it out"
                )
        memories.append(ActionPlans(tracker, action_chunk))
    return memories


def _hidden_leaves(hidden: Any) -> Leaves:
    """Returns `hidden` as tensors by key. A tuple of tensors, such as an LSTM's `(h, c)`, has the keys "0" and "1"."""
    leaves = {} if hidden is None else flatten({"hidden": hidden})
    return as_tensors(flatten({key: _by_place(leaf) for key, leaf in leaves.items()}))


def _by_place(value: Any) -> Any:
    return {str(place): _by_place(part) for place, part in enumerate(value)} if _holds_arrays(value) else value


def _holds_arrays(value: Any) -> bool:
    """Whether the value is a tuple or list of tensors, and not one of numbers."""
    is_sequence = isinstance(value, tuple | list)
    return is_sequence and any(isinstance(part, Tensor | np.ndarray) or _holds_arrays(part) for part in value)
