"""The reward signal of GAIL (Ho and Ermon, 2016), and of its variational form VAIL (Peng et al., 2019)."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..core.checks import check_bool, check_float
from ..core.ragged import Ragged
from ..core.settings import Setting
from .demos import Demos
from .learned import LearnedSignal
from .networks import mlp

_BOTTLENECK_WIDTH = 32
_KL_TARGET = 0.5  # VAIL adjusts `beta` to hold the bottleneck's KL divergence here.
_BETA_RATE = 5e-4
_MIN_BETA = 1e-7


class GAIL(LearnedSignal):
    """A reward for acting like the demonstrations: generative adversarial imitation learning (Ho and Ermon, 2016).

    A discriminator D learns the probability that a step comes from the `demos`, and the reward is −log(1 − D).

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        demos: A dataset's reader, a buffer, a TensorDict or any finite stream. It is read at once, and held in memory.
        use_actions: Whether D sees the action beside the observation.
        vail: Whether D's features pass through a noisy bottleneck (Peng et al., 2019). The weight `beta` is adjusted
            to hold its KL divergence at 0.5.
        gradient_penalty: The weight of max(0, ‖∇ logit‖ − 1)², at points between the demos' steps and the policy's.
        encoder: Your own module that maps observations, as floats, to features `[n, d]`. Text and ragged leaves
            need one, and reach it as a Ragged.
        hidden: The width of the hidden layers.
    """

    def __init__(
        self,
        env: Any,
        demos: Any,
        *,
        strength: float = 1.0,
        gamma: float = 0.99,
        bootstrap_terminal: bool = True,
        use_actions: bool = False,
        vail: bool = False,
        gradient_penalty: float = 10.0,
        encoder: nn.Module | None = None,
        hidden: int = 64,
        lr: float = 1e-3,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(env, seed, device, strength=strength, gamma=gamma, bootstrap_terminal=bootstrap_terminal)
        self.use_actions = use_actions
        self.vail = vail
        self.gradient_penalty = gradient_penalty
        self.beta = 0.0
        if use_actions:
            self._actions.require_dense("GAIL with use_actions", "leave use_actions out")
        self._fb_discriminator_inputs = [self._observations, self._actions] if use_actions else [self._observations]
        self._demos = Demos(demos, *(inputs.leaves for inputs in self._fb_discriminator_inputs))
        with self._building(encoder, hidden, lr) as features:
            if use_actions:
                features += self._actions.width
            self.networks["body"] = mlp(features, hidden, 2 * _BOTTLENECK_WIDTH if vail else 1)
            if vail:
                self.networks["head"] = nn.Linear(_BOTTLENECK_WIDTH, 1)

    use_actions = Setting(check_bool, fixed=True)
    vail = Setting(check_bool, fixed=True)
    gradient_penalty = Setting(check_float)
    beta: float

    def _fb_read_groups(self, steps: TensorDictBase) -> list[list[Tensor]]:
        """Returns the steps' observations, and their actions if D sees them."""
        return [inputs.read(steps, self.device) for inputs in self._fb_discriminator_inputs]

    def _fb_prepare_groups(self, groups: list[list[Tensor]], update_statistics: bool = False) -> list[Tensor]:
        """Returns D's input as floats: a tensor for each leaf of the observations, and then one for any actions."""
        prepared = self._encode.prepare(groups[0], update_statistics)
        if self.use_actions:
            prepared.append(self._actions.to_flat(groups[1]))
        return prepared

    def _fb_discriminate(self, prepared: list[Tensor], noisy: bool = False) -> tuple[Tensor, Tensor]:
        """Returns D's logits, and each row's KL divergence from the standard normal, which without VAIL is 0."""
        obs_leaves = len(self._observations.leaves)
        output = self.networks["body"](torch.cat([self._encode(prepared[:obs_leaves]), *prepared[obs_leaves:]], 1))
        if not self.vail:
            return output[:, 0], output.new_zeros(len(output))
        code, log_std = output.chunk(2, 1)
        kl = (0.5 * (code.square() + (2 * log_std).exp() - 1) - log_std).sum(1)
        if noisy:
            code = code + log_std.exp() * self._tensor(self._rng.standard_normal(code.shape, np.float32))
        return self.networks["head"](code)[:, 0], kl

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        logits, _ = self._fb_discriminate(self._fb_prepare_groups(self._fb_read_groups(steps)))
        return softplus(logits)  # It equals −log(1 − sigmoid(logits)).

    def _gradient_penalty(self, prepared: list[Tensor]) -> Tensor:
        """Penalises D's slopes above 1 between the policy's rows, which come first in `prepared`, and the demos' rows.

        Flat slopes are not penalised: that would keep D from reversing a slope that began with the wrong sign.
        Nothing lies between two ragged entries, so a point has the nearer one, and no slope along it.
        """
        count = len(prepared[0]) // 2
        mix = self._tensor(self._rng.random(count, np.float32))
        between = []
        for values in prepared:
            policy, expert = values.chunk(2)
            mix_by_row = mix.view((count,) + (1,) * (values.ndim - 1))
            if type(values) is Ragged:
                between.append(torch.where(mix_by_row < 0.5, policy, expert))
            else:
                between.append(policy.lerp(expert, mix_by_row).requires_grad_())
        dense = [values for values in between if type(values) is not Ragged]
        if not dense:
            return mix.new_zeros(())
        logits, _ = self._fb_discriminate(between)
        slopes = torch.autograd.grad(logits.sum(), dense, create_graph=True, materialize_grads=True)
        squared_norms = torch.cat([slope.reshape(count, -1) for slope in slopes], 1).square().sum(1)
        return ((squared_norms + 1e-12).sqrt() - 1).relu().square().mean()

    def update(self, steps: TensorDictBase) -> dict[str, float]:
        """Takes one step of Adam on these `[n]` steps and as many of the demos'.

        Returns the `loss`, the gradient `penalty`, and D's mean on each side as `policy` and `expert`. VAIL adds `kl`
        and `beta`.
        """
        policy_groups = self._fb_read_groups(steps)
        expert_groups = self._demos.read(self._rng.integers(self._demos.count, size=len(steps)), self.device)
        with self._training(*policy_groups):
            groups = [
                [torch.cat(pair) for pair in zip(policy_values, expert_values)]
                for policy_values, expert_values in zip(policy_groups, expert_groups)
            ]
            prepared = self._fb_prepare_groups(groups, update_statistics=True)
            logits, kl = self._fb_discriminate(prepared, noisy=True)
            policy, expert = logits.chunk(2)
            penalty = self._gradient_penalty(prepared) if self.gradient_penalty else logits.new_zeros(())
            loss = softplus(policy).mean() + softplus(-expert).mean() + self.gradient_penalty * penalty
            loss = loss + self.beta * (kl.mean() - _KL_TARGET)
            self._fb_gradient_step(loss)
        figures = {"loss": loss, "penalty": penalty, "policy": policy.sigmoid(), "expert": expert.sigmoid()}
        report = {name: value.mean().item() for name, value in figures.items()}
        if self.vail:
            mean_kl = kl.mean().item()
            self.beta = max(self.beta + _BETA_RATE * (mean_kl - _KL_TARGET), _MIN_BETA)
            report |= {"kl": mean_kl, "beta": self.beta}
        return report

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"beta": self.beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]
