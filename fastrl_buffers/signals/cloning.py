"""Behavioural cloning."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core.checks import check_callable, check_float, check_int
from ..core.layout import flatten, to_tensordict
from ..core.models import Learner, is_module
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from .demos import Demos
from .gradient_step import descend
from .inputs import choices, spaces_of, width


def _check_lr(name: str, lr: Any) -> float | torch.optim.Optimizer:
    return lr if isinstance(lr, torch.optim.Optimizer) else check_float(name, lr)


class Cloning(Learner):
    """Fits a policy to the actions of `demos`, with an Adam of its own: before RL, or beside it.

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        demos: A reader, a buffer, a TensorDict or any finite stream. It is read now, and held in memory.
        policy: A module, or a method of one. Given `obs`, it returns a Distribution over actions. Or it returns a
            tensor with the logits of each discrete branch and the continuous actions side by side, in the order
            of the space, or a dict of such tensors that nests as the space does. A TensorDictModule writes
            those as `action`.
        lr: The policy's learning rate, or its optimiser, whose rate is then followed.
        strength, steps: `update(step)` runs at lr * strength * max(0, 1 - step / steps). With 0 steps it stays.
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
        if not isinstance(module, nn.Module) or not (parameters := [*module.parameters()]):
            raise TypeError("policy must be an nn.Module with parameters, or a method of one")
        self._lr, self._seed = _check_lr("lr", lr), seed
        self.strength, self._steps = check_float("strength", strength), check_int("steps", steps, 0)
        self._policy, self._batch_size, self._rng = (
            policy,
            check_int("batch_size", batch_size),
            seeded_generator(seed, Stream.CLONING),
        )
        self._observations, self._actions = spaces_of(env)
        self._demos = Demos(demos, self._observations.leaves, self._actions.leaves)
        self.optimiser = torch.optim.Adam(parameters)

    policy = Setting("_policy")
    lr = Setting("_lr", _check_lr)
    steps = Setting("_steps", lambda name, steps: check_int(name, steps, 0))
    batch_size = Setting("_batch_size", check_int)
    seed = Setting("_seed")

    def _policy_lr(self) -> float:
        return self._lr if isinstance(self._lr, float) else float(self._lr.param_groups[0]["lr"])

    def update(self, step: int = 0) -> dict[str, float]:
        """One batch, at the rate for this `step` of the run. Returns `lr`, and unless that is 0 the `loss`."""
        step = check_int("step", step, 0)
        lr = self._policy_lr() * self.strength * (max(0.0, 1 - step / self._steps) if self._steps else 1.0)
        if not lr:
            return {"lr": 0.0}
        return {"lr": lr, "loss": self._descend(self._rng.integers(self._demos.count, size=self._batch_size), lr)}

    def pretrain(self, epochs: int) -> list[float]:
        """Goes through all demos that often, at the policy's whole rate. Returns each epoch's mean loss."""
        count, size, losses = self._demos.count, self._batch_size, []
        for _ in range(check_int("epochs", epochs, 0)):
            batches = np.array_split(self._rng.permutation(count), -(-count // size))
            losses.append(sum(self._descend(rows, self._policy_lr()) * len(rows) for rows in batches) / count)
        return losses

    def _descend(self, rows: np.ndarray, lr: float) -> float:
        group = self.optimiser.param_groups[0]
        observed, action = self._demos.read(rows, group["params"][0].device)
        steps = to_tensordict({leaf.key: value for leaf, value in zip(self._observations.leaves, observed)}, rows.shape)
        group["lr"] = lr
        with torch.enable_grad():
            output = self._policy(steps)["action"] if is_module(self._policy) else self._policy(steps["obs"])
            descend("Cloning", self.optimiser, loss := self._loss(output, action))
        return loss.item()

    def _loss(self, output: Any, action: list[Tensor]) -> Tensor:
        leaves, count = self._actions.leaves, len(action[0])
        if isinstance(output, Distribution) and len(leaves) == 1:
            if (shape := output.batch_shape + output.event_shape) != action[0].shape:
                raise ValueError(f"policy gave a distribution of shape {list(shape)}, not {list(action[0].shape)}")
            return -output.log_prob(action[0] if choices(leaves[0]) else action[0].float()).sum() / count
        if isinstance(output, Mapping):
            parts = flatten({"action": output})
            if all(leaf.key in parts and parts[leaf.key].numel() == count * width(leaf) for leaf in leaves):
                output = torch.cat([parts[leaf.key].reshape(count, -1) for leaf in leaves], 1)
        if not isinstance(output, Tensor) or output.shape[:1] != (count,) or output[0].numel() != self._actions.width:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"policy must give logits or means [{count}, {self._actions.width}], for "
                f"{ {leaf.key: width(leaf) for leaf in leaves} }, or a Distribution, but gave {found}"
            )
        return self._actions.loss(output.reshape(count, -1), action)

    def state_dict(self) -> dict[str, Any]:
        """The policy's weights are yours to save."""
        return super().state_dict() | {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rng.bit_generator.state = state["rng"]
