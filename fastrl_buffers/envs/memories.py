"""What a stepper remembers of each lane for its policy: a hidden state, the last step, observations and plans."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..core.devices import as_signed, send
from ..core.leaves import CPU, Key, as_tensor, as_tensors, dtype_name, flatten, key_of, key_path, take_rows
from ..core.steps import next_key
from .lanes import Lanes, LaneTracker
from .row_schema import Extras
from .spaces import where_lanes
from .writer import StepColumns

Leaves = dict[Key, Tensor]
Choice = tuple[Any, Extras]  # An action in the form in which a policy gives it, and the further columns of its rows.
Ask = Callable[[Lanes, Leaves], Choice]  # Asks the policy about some lanes, and gives it these leaves as well.


class Memory:
    """Something that is remembered of each lane. The stepper calls its three methods in this order at each step.

    Its tensors `[lanes, ...]` are in `state`. That dict is replaced and never written to, so it is a snapshot too.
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
        self._device = tracker.schema.device or CPU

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

    def _at_first_step(self, lanes: Lanes) -> Tensor:
        mask = self._tracker.at_first_step
        return send(mask if lanes is None else mask[lanes], self._device)

    def _with_rows(self, lanes: Lanes, rows: Leaves) -> Leaves:
        return with_rows(self.state, lanes, rows, self._schema.num_lanes)


class HiddenState(Memory):
    """A recurrent policy's state: its last `next_hidden`, or the initial one at an episode's first step."""

    name = "hidden"
    needs_module = True

    def __init__(self, tracker: LaneTracker, initial: Leaves) -> None:
        setting = {repr(key): f"{dtype_name(leaf.dtype)} {list(leaf.shape)}" for key, leaf in initial.items()}
        super().__init__(tracker, setting)
        self._initial = {key: leaf.to(self._device) for key, leaf in initial.items()}
        self.state = {key: leaf.new_zeros((self._schema.num_lanes, *leaf.shape)) for key, leaf in self._initial.items()}

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, kept = self._at_first_step(lanes), take(self.state, lanes)
        hidden = {key: where_lanes(is_first, initial, kept[key]) for key, initial in self._initial.items()}
        action, extras = ask(lanes, given | hidden)
        extras = as_tensors(extras)
        for key, leaf in hidden.items():
            written = extras.get(next_key(key))
            if written is None or (written.shape, written.dtype) != (leaf.shape, leaf.dtype):
                raise ValueError(
                    f"policy must write {next_key(key)!r} like {key!r}: {leaf.dtype}, shape {list(leaf.shape)}"
                )
        self._next_state = self._with_rows(lanes, {key: extras[next_key(key)] for key in hidden})
        return action, hidden | extras


class PreviousStep(Memory):
    """The action and the reward in each lane's last row."""

    name = "previous"

    def __init__(self, tracker: LaneTracker) -> None:
        super().__init__(tracker, True)
        schema = self._schema
        schema.reserved = schema.reserved | {"prev_action", "prev_reward", "is_first"}
        action = [np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves]
        self.state = self._as_leaves(action, np.zeros((schema.num_lanes, *schema.reward_shape), np.float32))

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, kept = self._at_first_step(lanes), take(self.state, lanes)
        previous = {key: where_lanes(is_first, leaf.new_zeros(()), leaf) for key, leaf in kept.items()}
        previous["is_first"] = is_first
        action, extras = ask(lanes, given | previous)
        return action, extras | previous

    def observe(self, step: StepColumns) -> None:
        rows = self._as_leaves(step.action, step.reward)
        if rows["prev_reward"].shape[1:] != self._schema.reward_shape:
            raise ValueError("previous=True needs one 'reward' a step, but the env gave several; set it to False")
        self.state = self._with_rows(step.lanes, rows)

    def _as_leaves(self, action: list[Any], reward: Any) -> Leaves:
        schema, leaves = self._schema, {}
        for leaf, value in zip(schema.actions.leaves, action):
            tensor = as_tensor(leaf.key, value)
            is_narrowed = schema.is_bfloat16 and tensor.is_floating_point()
            leaves[key_of(("prev_action", *key_path(leaf.key)[1:]))] = tensor.bfloat16() if is_narrowed else tensor
        leaves["prev_reward"] = as_tensor("reward", reward).float()
        return {key: send(leaf, self._device) for key, leaf in leaves.items()}


class ObsHistory(Memory):
    """The last observations of each lane, oldest first. An episode's first one stands in for earlier ones."""

    name = "obs_history"

    def choose(self, ask: Ask, lanes: Lanes, given: Leaves) -> Choice:
        is_first, earlier, histories = self._at_first_step(lanes), take(self.state, lanes), {}
        for key, leaf in self._schema.copy_rows(self._schema.obs_keys, self._tracker.last_obs, lanes).items():
            newest = send(leaf, self._device)[:, None]
            history = newest.expand(-1, self.setting, *leaf.shape[1:])
            if earlier:
                history = where_lanes(is_first, history, torch.cat([earlier[key][:, 1:], newest], 1))
            histories[key] = history.contiguous()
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
        rest = {leaf.key: own[leaf.key].roll(-1, 1) for leaf in actions.leaves} | {self.LEFT: own[self.LEFT] - 1}
        self._next_state = with_rows(plans, lanes, extras | rest, self._schema.num_lanes)
        return actions.nest([own[leaf.key][:, 0] for leaf in actions.leaves]), extras

    def _due(self, lanes: Lanes) -> Lanes:
        """Returns the places among the lanes of those that need a new plan, or None if all do."""
        if not self.state:
            return None
        tracker, left = self._tracker, self.state[self.LEFT]
        is_due = (send(tracker.at_first_step, left.device) | (left <= 0)) & ~send(tracker.waiting, left.device)
        chosen = is_due.numpy(force=True) if lanes is None else is_due.numpy(force=True)[lanes]
        return None if chosen.all() else np.flatnonzero(chosen)

    def _new_plans(self, lanes: Lanes, action: Any, extras: Extras) -> Leaves:
        """Returns the rows of `state` for what the policy has just given."""
        actions, count = self._schema.actions, self._schema.num_lanes if lanes is None else len(lanes)
        try:
            chunks = actions.split_chunks(action, count, self.setting)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the policy's {error}") from error
        plans = {leaf.key: send(chunk, self._device)[:, : self.setting] for leaf, chunk in zip(actions.leaves, chunks)}
        return plans | as_tensors(extras) | {self.LEFT: torch.full((count,), self.setting, device=self._device)}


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


def take(leaves: Leaves, lanes: Lanes) -> Leaves:
    """Returns copies of the lanes' rows."""
    if lanes is None:
        return {key: leaf.clone() for key, leaf in leaves.items()}
    return {key: take_rows(leaf, send(lanes, leaf.device)) for key, leaf in leaves.items()}


def with_rows(leaves: Leaves, lanes: Lanes, rows: Leaves, num_lanes: int) -> Leaves:
    """Returns the leaves with these rows in the lanes. A key that they lacked has zeros in the other lanes."""
    if lanes is None:
        return take(rows, None)
    merged = {}
    for key, new in rows.items():
        old = leaves[key] if key in leaves else new.new_zeros((num_lanes, *new.shape[1:]))
        if (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype):
            raise ValueError(f"policy gave {key!r} another shape or dtype than before; keep them alike")
        merged[key] = as_signed(old).index_put((send(lanes, new.device),), as_signed(new)).view(new.dtype)
    return merged
