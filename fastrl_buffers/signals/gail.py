"""GAIL (Ho and Ermon, 2016), and its variational form VAIL (Peng et al., 2019)."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..core.checks import check_bool, check_float
from ..core.settings import Setting
from .demos import Demos
from .learned import LearnedSignal
from .networks import mlp

_CODE = 32  # The width of VAIL's bottleneck.
_KL_TARGET, _BETA_RATE, _LEAST_BETA = 0.5, 5e-4, 1e-7


class GAIL(LearnedSignal):
    """Pays −log(1 − D), where D is a discriminator's belief that a step is one of the `demos`.

    Args:
        env: A gymnasium env, a stepper, or the pair (observation_space, action_space).
        demos: A reader, a buffer, a TensorDict or any finite stream. It is read now, and held in memory.
        use_actions: Whether D sees the action beside the observation.
        vail: Pass D's features through a noisy bottleneck, whose weight `beta` holds its KL divergence at 0.5.
        gradient_penalty: The weight of max(0, ‖∇ logit‖ − 1)², at points between the demos' steps and the policy's.
        encoder: Your own module from observations, as floats, to features `[n, d]`.
        hidden: The width of the layers.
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
        self._with_actions, self._vail = check_bool("use_actions", use_actions), check_bool("vail", vail)
        self._penalty, self.beta = check_float("gradient_penalty", gradient_penalty), 0.0
        self._seen = [self._observations, self._actions] if use_actions else [self._observations]
        self._demos = Demos(demos, *(inputs.leaves for inputs in self._seen))
        with self._building(encoder, hidden, lr) as features:
            features += self._actions.width * use_actions
            self.networks["body"] = mlp(features, hidden, 2 * _CODE if vail else 1)
            if vail:
                self.networks["head"] = nn.Linear(_CODE, 1)

    use_actions = Setting("_with_actions")
    vail = Setting("_vail")
    gradient_penalty = Setting("_penalty", check_float)

    def _prepared(self, groups: list[list[Tensor]], learn: bool = False) -> list[Tensor]:
        return self._encode.prepare(groups[0], learn) + [self._actions.flat(action) for action in groups[1:]]

    def _judge(self, prepared: list[Tensor], noisy: bool = False) -> tuple[Tensor, Tensor]:
        """D's logits, and each row's KL divergence from the standard normal."""
        leaves = len(self._observations.leaves)
        output = self.networks["body"](torch.cat([self._encode(prepared[:leaves]), *prepared[leaves:]], 1))
        if not self._vail:
            return output[:, 0], output.new_zeros(len(output))
        code, log_std = output.chunk(2, 1)
        kl = (0.5 * (code.square() + (2 * log_std).exp() - 1) - log_std).sum(1)
        if noisy:
            code = code + log_std.exp() * self._tensor(self._rng.standard_normal(code.shape, np.float32))
        return self.networks["head"](code)[:, 0], kl

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        return softplus(self._judge(self._prepared([each.pick(steps, self._device) for each in self._seen]))[0])

    def _gradient_penalty(self, prepared: list[Tensor]) -> Tensor:
        """`prepared` has the policy's rows, and then as many of the demos'.

        A penalty on flat slopes too would keep D from turning one round that began the wrong way.
        """
        share = self._tensor(self._rng.random(len(prepared[0]) // 2, np.float32))
        pairs = (x.chunk(2) for x in prepared)
        between = [a.lerp(b, share.view(-1, *[1] * (a.ndim - 1))).requires_grad_() for a, b in pairs]
        slopes = torch.autograd.grad(self._judge(between)[0].sum(), between, create_graph=True, materialize_grads=True)
        squares = torch.cat([slope.reshape(len(share), -1) for slope in slopes], 1).square().sum(1)
        return ((squares + 1e-12).sqrt() - 1).relu().square().mean()

    def update(self, steps: TensorDictBase) -> dict[str, float]:
        """One step of Adam, on these rows and as many of the demos'. `policy` and `expert` are D's means."""
        own = [each.pick(steps, self._device) for each in self._seen]
        shown = self._demos.read(self._rng.integers(self._demos.count, size=len(steps)), self._device)
        with self._training(*own):
            prepared = self._prepared([[*map(torch.cat, zip(*pair))] for pair in zip(own, shown)], learn=True)
            logits, kl = self._judge(prepared, noisy=True)
            policy, expert = logits.chunk(2)
            penalty = self._gradient_penalty(prepared) if self._penalty else logits.new_zeros(())
            loss = softplus(policy).mean() + softplus(-expert).mean() + self._penalty * penalty
            self._descend(loss := loss + self.beta * (kl.mean() - _KL_TARGET))
        figures = {"loss": loss, "penalty": penalty, "policy": policy.sigmoid(), "expert": expert.sigmoid()}
        report = {name: value.mean().item() for name, value in figures.items()}
        if self._vail:
            self.beta = max(self.beta + _BETA_RATE * (kl.mean().item() - _KL_TARGET), _LEAST_BETA)
            report |= {"kl": kl.mean().item(), "beta": self.beta}
        return report

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"beta": self.beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]
