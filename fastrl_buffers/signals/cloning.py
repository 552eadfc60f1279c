"""Behavioural cloning: supervised training of a policy on demonstrations."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.checks import check_callable, check_float, check_int
from ..core.leaves import flatten, to_tensordict
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from ..core.user_code import Learner, is_module
from .demos import Demos
from .network_inputs import branch_sizes, flat_width, inputs_for
from .networks import gradient_step


def _check_lr(name: str, lr: Any) -> float | torch.optim.Optimizer:
    return lr if isinstance(lr, torch.optim.Optimizer) else check_float(name, lr)


def _check_steps(name: str, steps: Any) -> int:
    return check_int(name, steps, 0)


class Cloning(Learner):
    """Behavioural cloning: it fits a policy to the actions of `demos` with an Adam of its own, before RL or beside it.

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        demos: A dataset's reader, a buffer, a TensorDict or any finite stream. It is read at once, and held in memory.
        policy: A module, or a method of one. Given `obs`, it returns a Distribution over actions. Or it returns a
            tensor with the logits of each discrete branch and the continuous actions side by side, in the order
            of the space, or a dict of such tensors that nests as the space does. A TensorDictModule writes
            those as `action`. Observations may have text and ragged leaves, and actions may not.
        lr: The policy's learning rate, or the policy's optimiser, whose rate is then followed.
        strength, steps: `update(step)` learns at the rate lr * strength * max(0, 1 - step / steps). With `steps=0`,
            the rate does not fall.
    """

    def __init__(
        self,
        env: Any,
        demos: Any,
        policy: Callable[[Any], Any],
        *,
        lr: float | torch.optim.Optimizer = 1e-3,
        strength: float = 1.0,
        steps: int = 0,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        module = getattr(check_callable("policy", policy), "__self__", policy)
        parameters = list(module.parameters()) if isinstance(module, nn.Module) else []
        if not parameters:
            raise TypeError("policy must be an nn.Module with parameters, or a method of one")
        self.policy = policy
        self.lr = lr
        self.seed = seed
        self.strength = strength
        self.steps = steps
        self.batch_size = batch_size
        self._rng = seeded_generator(seed, Stream.CLONING)
        self._observations, self._actions = inputs_for(env)
        self._actions.require_dense("Cloning", "write a loss of your own, over the batches of an Epochs")
        self._demos = Demos(demos, self._observations.leaves, self._actions.leaves)
        self.optimiser = torch.optim.Adam(parameters)

    policy = Setting(fixed=True)
    lr = Setting(_check_lr)
    steps = Setting(_check_steps)
    batch_size = Setting(check_int)
    seed = Setting(fixed=True)
    strength = Setting(check_float)
    optimiser: torch.optim.Optimizer

    def _policy_lr(self) -> float:
        return self.lr if isinstance(self.lr, float) else float(self.lr.param_groups[0]["lr"])

    def update(self, step: int = 0) -> dict[str, float]:
        """Learns from one random batch at the rate for this `step` of the run. Returns `lr`, and any `loss`.

        At a rate of 0, it does nothing and returns no `loss`.
        """
        step = check_int("step", step, 0)
        share_left = max(0.0, 1 - step / self.steps) if self.steps else 1.0
        lr = self._policy_lr() * self.strength * share_left
        if not lr:
            return {"lr": 0.0}
        rows = self._rng.integers(self._demos.count, size=self.batch_size)
        return {"lr": lr, "loss": self._fb_learn_from_rows(rows, lr)}

    def pretrain(self, epochs: int) -> list[float]:
        """Goes through all demos `epochs` times, at the policy's full learning rate. Returns each epoch's mean loss."""
        count = self._demos.count
        losses = []
        for _ in range(check_int("epochs", epochs, 0)):
            batches = np.array_split(self._rng.permutation(count), math.ceil(count / self.batch_size))
            total = sum(self._fb_learn_from_rows(rows, self._policy_lr()) * len(rows) for rows in batches)
            losses.append(total / count)
        return losses

    def _fb_learn_from_rows(self, rows: np.ndarray, lr: float) -> float:
        """Takes one gradient step on these rows of the demos, and returns its loss."""
        group = self.optimiser.param_groups[0]
        obs, action = self._demos.read(rows, group["params"][0].device)
        steps = to_tensordict({leaf.key: value for leaf, value in zip(self._observations.leaves, obs)}, rows.shape)
        group["lr"] = lr
        with torch.enable_grad():
            output = self.policy(steps)["action"] if is_module(self.policy) else self.policy(steps["obs"])
            loss = self._loss(output, action)
            gradient_step("Cloning", self.optimiser, loss)
        return loss.item()

    def _loss(self, output: Any, action: list[Tensor]) -> Tensor:
        """Returns the loss of the policy's output, in any of the forms that it may have, for the demos' actions."""
        leaves = self._actions.leaves
        count = len(action[0])
        if isinstance(output, Distribution) and len(leaves) == 1:
            shape = output.batch_shape + output.event_shape
            if shape != action[0].shape:
                raise ValueError(f"policy gave a distribution of shape {list(shape)}, not {list(action[0].shape)}")
            return -output.log_prob(action[0] if branch_sizes(leaves[0]) else action[0].float()).sum() / count
        if isinstance(output, Mapping):
            parts = flatten({"action": output})
            if all(leaf.key in parts and parts[leaf.key].numel() == count * flat_width(leaf) for leaf in leaves):
                output = torch.cat([parts[leaf.key].reshape(count, -1) for leaf in leaves], 1)
        if not isinstance(output, Tensor) or output.shape[:1] != (count,) or output[0].numel() != self._actions.width:
            actual = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            widths = {leaf.key: flat_width(leaf) for leaf in leaves}
            raise ValueError(
                f"policy must give logits or means [{count}, {self._actions.width}], for {widths}, or a Distribution, "
                f"but gave {actual}"
            )
        return self._actions.loss(output.reshape(count, -1), action)

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimiser's and the random generator's state. It leaves the policy's weights for you to save."""
        return super().state_dict() | {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rng.bit_generator.state = state["rng"]
