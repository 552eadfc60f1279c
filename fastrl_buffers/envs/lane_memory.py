"""What a stepper remembers of each lane for its policy: recent observations, the last step, and planned actions.

Each keeps its tensors `[lanes, ...]` in `state`. That dict is replaced and never written to, so it is a snapshot too.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import as_signed, send
from ..core.layout import CPU, Key, as_tensor, key_of, key_path, take_rows
from .episode_counter import Lanes
from .row_builder import RowBuilder

Leaves = dict[Key, Tensor]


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


def at_first_step(builder: RowBuilder, lanes: Lanes) -> Tensor:
    """Marks those of the lanes that have taken no step in their episode. The mask is on the rows' device."""
    mask = builder.counter.at_first_step
    return send(mask if lanes is None else mask[lanes], builder.schema.device or CPU)


def where_first(is_first: Tensor, first: Tensor, later: Tensor) -> Tensor:
    is_first = is_first.view(-1, *[1] * (later.ndim - 1))
    return torch.where(is_first, as_signed(first), as_signed(later)).view(later.dtype)


class ObsHistory:
    """The last `length` observations of each lane, oldest first. An episode's first one stands in for earlier ones."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.state: Leaves = {}

    def stacked(self, obs: Leaves, lanes: Lanes, is_first: Tensor) -> Leaves:
        """Returns the lanes' histories `[lanes, length, ...]`, which end in `obs`."""
        earlier, stacks = take(self.state, lanes), {}
        for key, newest in obs.items():
            stack = newest[:, None].expand(-1, self.length, *newest.shape[1:])
            if earlier:
                stack = where_first(is_first, stack, torch.cat([earlier[key][:, 1:], newest[:, None]], 1))
            stacks[key] = stack.contiguous()
        return stacks


class PreviousStep:
    """The action and the reward in each lane's last row."""

    KEYS = ("prev_action", "prev_reward", "is_first")

    def __init__(self, builder: RowBuilder) -> None:
        schema = self._schema = builder.schema
        action = [np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves]
        self.state = self._as_leaves(action, np.zeros((schema.num_lanes, *schema.reward_shape), np.float32))

    def _as_leaves(self, action: list[Any], reward: Any) -> Leaves:
        schema, leaves = self._schema, {}
        for leaf, value in zip(schema.actions.leaves, action):
            tensor = as_tensor(leaf.key, value)
            is_narrowed = schema.is_bfloat16 and tensor.is_floating_point()
            leaves[key_of(("prev_action", *key_path(leaf.key)[1:]))] = tensor.bfloat16() if is_narrowed else tensor
        leaves["prev_reward"] = as_tensor("reward", reward).float()
        return {key: send(leaf, schema.device or CPU) for key, leaf in leaves.items()}

    def current(self, lanes: Lanes, is_first: Tensor) -> Leaves:
        rows = take(self.state, lanes)
        return {key: where_first(is_first, leaf.new_zeros(()), leaf) for key, leaf in rows.items()} | {
            "is_first": is_first
        }

    def remember(self, action: list[Any], reward: Any, lanes: Lanes) -> None:
        rows = self._as_leaves(action, reward)
        if rows["prev_reward"].shape[1:] != self._schema.reward_shape:
            raise ValueError("previous=True needs one 'reward' a step, but the env gave several; set it to False")
        self.state = with_rows(self.state, lanes, rows, self._schema.num_lanes)


class ActionPlans:
    """Each lane's next `length` actions, with the extras that the policy gave with them.

    `state` has the actions that are left under their keys, the next one first, and how many they are under `LEFT`.
    """

    LEFT = ("action", "", "left")  # No space has this key.

    def __init__(self, length: int) -> None:
        self.length = length
        self.state: Leaves = {}

    def due(self, builder: RowBuilder, lanes: Lanes) -> Lanes:
        """Returns the places among the lanes of those that need a new plan, or None if all do."""
        if not self.state:
            return None
        counter, left = builder.counter, self.state[self.LEFT]
        is_due = (send(counter.at_first_step, left.device) | (left <= 0)) & ~send(counter.waiting, left.device)
        chosen = is_due.numpy(force=True) if lanes is None else is_due.numpy(force=True)[lanes]
        return None if chosen.all() else np.flatnonzero(chosen)

    def new_plans(self, action: Leaves, extras: Leaves) -> Leaves:
        """Returns the rows of `state` for what the policy has just given."""
        first = next(iter(action.values()))
        left = torch.full((len(first),), self.length, device=first.device)
        return {key: leaf[:, : self.length] for key, leaf in action.items()} | extras | {self.LEFT: left}

    def play(self, plans: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        """Returns the plans' next actions, their extras, and what is then left of them."""
        is_action = [key for key in plans if key_path(key)[0] == "action" and key != self.LEFT]
        extras = {key: leaf for key, leaf in plans.items() if key_path(key)[0] != "action"}
        rest = extras | {key: plans[key].roll(-1, 1) for key in is_action} | {self.LEFT: plans[self.LEFT] - 1}
        return {key: plans[key][:, 0] for key in is_action}, extras, rest
