"""The reward signal of the intrinsic curiosity module (Pathak et al., 2017)."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .learned import LearnedSignal
from .networks import mlp


class Curiosity(LearnedSignal):
    """A reward for surprise: the intrinsic curiosity module (Pathak et al., 2017).

    A forward model predicts the features of `next_obs` from those of `obs` and the action, and the reward is its error,
    ½‖predicted − actual‖². An inverse model, which predicts the action from both observations, shapes the features.
    The loss is 0.2 forward + 0.8 inverse. Rows with `final_obs_missing` get no reward, and are not learned from.

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        encoder: Your own module that maps observations, as floats, to features `[n, d]`. Text and ragged leaves
            need one, and reach it as a Ragged.
        hidden: The width of the hidden layers.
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
        self._actions.require_dense("Curiosity", "subclass RewardSignal to predict such actions")
        with self._building(encoder, hidden, lr) as features:
            self.networks["ahead"] = mlp(features + self._actions.width, hidden, features)  # The forward model.
            self.networks["inverse"] = mlp(2 * features, hidden, self._actions.width)

    def _fb_read_transitions(self, steps: TensorDictBase) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the `2n` observations, first all `obs` and then all `next_obs`, and the `n` actions."""
        obs = self._observations.read(steps, self.device)
        next_obs = self._observations.read(steps, self.device, after_step=True)
        return [torch.cat(pair) for pair in zip(obs, next_obs)], self._actions.read(steps, self.device)

    def _fb_forward_error(self, features: Tensor, next_features: Tensor, action: list[Tensor]) -> Tensor:
        predicted = self.networks["ahead"](torch.cat([features, self._actions.to_flat(action)], 1))
        return 0.5 * (predicted - next_features).square().sum(1)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        observations, action = self._fb_read_transitions(steps)
        features, next_features = self._encode(self._encode.prepare(observations)).chunk(2)
        reward = self._fb_forward_error(features, next_features, action)
        missing = steps.get("final_obs_missing")
        return reward if missing is None else reward.masked_fill(missing.to(self.device), 0)

    def update(self, steps: TensorDictBase) -> dict[str, float]:
        """Takes one step of Adam on `[n]` single steps. Returns the `loss`, and its `forward` and `inverse` parts."""
        if "span" in steps and (steps["span"] > 1).any():
            raise ValueError("Curiosity learns from single steps, not merged rows; Store some before the StepMerger")
        if "final_obs_missing" in steps:
            steps = steps[~steps["final_obs_missing"]]
            if not len(steps):
                return {}
        observations, action = self._fb_read_transitions(steps)
        with self._training(observations, action):
            features, next_features = self._encode(self._encode.prepare(observations, update_statistics=True)).chunk(2)
            forward = self._fb_forward_error(features, next_features, action).mean()
            predicted_action = self.networks["inverse"](torch.cat([features, next_features], 1))
            inverse = self._actions.loss(predicted_action, action)
            loss = 0.2 * forward + 0.8 * inverse
            self._fb_gradient_step(loss)
        return {"loss": loss.item(), "forward": forward.item(), "inverse": inverse.item()}
