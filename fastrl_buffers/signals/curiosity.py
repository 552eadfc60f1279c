"""Curiosity: the intrinsic curiosity module (Pathak et al., 2017)."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .learned import LearnedSignal
from .networks import mlp


class Curiosity(LearnedSignal):
    """Pays ½‖predicted − actual‖² of the features of `next_obs`, as predicted from those of `obs` and the action.

    An inverse model, which guesses the action from both, shapes the features. The loss is 0.2 forward + 0.8
    inverse. Rows with `final_obs_missing` are neither paid nor learned from.

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        encoder: Your own module from observations, as floats, to features `[n, d]`.
        hidden: The width of the layers.
    """

    def __init__(
        self,
        env: Any,
        *,
        strength: float = 1.0,
        gamma: float = 0.99,
        bootstrap_terminal: bool = True,
        encoder: nn.Module | None = None,
        hidden: int = 64,
        lr: float = 1e-3,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(env, seed, device, strength=strength, gamma=gamma, bootstrap_terminal=bootstrap_terminal)
        with self._building(encoder, hidden, lr) as features:
            self.networks["ahead"] = mlp(features + self._actions.width, hidden, features)
            self.networks["inverse"] = mlp(2 * features, hidden, self._actions.width)

    def _inputs(self, steps: TensorDictBase) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of `obs` with those of `next_obs` below them, and of the action."""
        both = (self._observations.pick(steps, self._device, after) for after in (False, True))
        return [*map(torch.cat, zip(*both))], self._actions.pick(steps, self._device)

    def _surprise(self, before: Tensor, after: Tensor, action: list[Tensor]) -> Tensor:
        predicted = self.networks["ahead"](torch.cat([before, self._actions.flat(action)], 1))
        return 0.5 * (predicted - after).square().sum(1)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        both, action = self._inputs(steps)
        before, after = self._encode(self._encode.prepare(both)).chunk(2)
        reward, missing = self._surprise(before, after, action), steps.get("final_obs_missing")
        return reward if missing is None else reward.masked_fill(missing.to(self._device), 0)

    def update(self, steps: TensorDictBase) -> dict[str, float]:
        """One step of Adam."""
        if "span" in steps and (steps["span"] > 1).any():
            raise ValueError("Curiosity learns from single steps, not merged rows; Store some before the StepMerger")
        if "final_obs_missing" in steps and not len(steps := steps[~steps["final_obs_missing"]]):
            return {}
        both, action = self._inputs(steps)
        with self._training(both, action):
            before, after = self._encode(self._encode.prepare(both, learn=True)).chunk(2)
            forward = self._surprise(before, after, action).mean()
            inverse = self._actions.loss(self.networks["inverse"](torch.cat([before, after], 1)), action)
            self._descend(loss := 0.2 * forward + 0.8 * inverse)
        return {"loss": loss.item(), "forward": forward.item(), "inverse": inverse.item()}
