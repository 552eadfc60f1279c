"""What the signals that learn share: an encoder of observations, an optimiser, and a generator of their own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from .._checks import generator, real, usable_device, whole
from .._layout import CPU, pack
from ..envs.spaces import Leaf
from .descent import descend
from .inputs import Inputs, is_image, spaces_of, width
from .stage import RewardSignal

_TURN = threading.RLock()  # One for all signals, which may share an encoder, and can then be pickled.


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class _Standardise(nn.Module):
    """By the mean and variance of all that it has been told to `learn`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean, self.var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def learn(self, values: Tensor) -> None:
        share, shift = len(values) / self.count.add_(len(values)), values.mean(0) - self.mean
        self.var.lerp_(values.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


class _Pixels(nn.Module):
    """The channels are the last axis, unless the first is shorter."""

    width = 32 * 4 * 4

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape if len(shape) == 3 else (1, *shape)
        self._last = self._shape[2] <= self._shape[0]
        stride = 4 if sorted(shape)[-2] >= 64 else 2
        first = nn.Conv2d(self._shape[2 * self._last], 16, 2 * stride, stride, 1)
        self.layers = nn.Sequential(first, nn.SiLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.SiLU(), nn.AdaptiveAvgPool2d(4))

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self._shape)
        return self.layers(images.movedim(3, 1) if self._last else images).flatten(1)


def _scaled(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and not is_image(leaf)


class Encoder(nn.Module):
    """Features `[n, width]` of what `prepare` gives: by the user's module, or by convolutions and two layers."""

    def __init__(self, observations: Inputs, own: nn.Module | None, hidden: int) -> None:
        super().__init__()
        self._inputs, leaves, self.own = observations, observations.leaves, own
        self.scales = nn.ModuleList(_Standardise(leaf.shape) if _scaled(leaf) else nn.Identity() for leaf in leaves)
        if own is None:
            self.parts = nn.ModuleList(_Pixels(leaf.shape) if is_image(leaf) else nn.Identity() for leaf in leaves)
            self.joint = mlp(sum(_Pixels.width if is_image(leaf) else width(leaf) for leaf in leaves), hidden, hidden)

    def prepare(self, values: list[Tensor], learn: bool = False) -> list[Tensor]:
        floats = self._inputs.floats(values)
        for scale, value in zip(self.scales, floats):
            if learn and isinstance(scale, _Standardise):
                scale.learn(value)
        return [scale(value) for scale, value in zip(self.scales, floats)]

    def forward(self, prepared: list[Tensor]) -> Tensor:
        count = len(prepared[0])
        if self.own is None:
            return self.joint(torch.cat([part(x).reshape(count, -1) for part, x in zip(self.parts, prepared)], 1))
        features = self.own(pack({leaf.key: x for leaf, x in zip(self._inputs.leaves, prepared)}, (count,))["obs"])
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != count:
            raise ValueError(f"encoder must return a tensor [{count}, features] for {count} observations")
        return features


class LearnedSignal(RewardSignal):
    """A subclass adds its networks to `networks` inside `_building`, and writes `_reward` and `update`."""

    def __init__(self, env: Any, seed: int | None, device: torch.device | str | None, **settings: Any) -> None:
        super().__init__(**settings)
        self._observations, self._actions = spaces_of(env)
        self._rng, self._device = generator(seed, 10), usable_device(device) or CPU
        self.networks, self.updates = nn.ModuleDict(), 0

    @contextmanager
    def _building(self, encoder: nn.Module | None, hidden: int, lr: float) -> Iterator[int]:
        """Gives the number of features. Torch's global generator is left as it was."""
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(f"encoder must be an nn.Module, not {type(encoder).__name__}")
        hidden, lr = whole("hidden", hidden), real("lr", lr)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**62)))
            self._encode = self.networks["encoder"] = Encoder(self._observations, encoder, hidden)
            self.networks.to(self._device)
            blank = [
                torch.tensor(getattr(leaf.space, "start", 0), device=self._device).expand(2, *leaf.shape)
                for leaf in self._observations.leaves
            ]
            with torch.no_grad(), self._mode(False):
                features = self._encode(self._encode.prepare(blank)).shape[1]
            yield features
        self.optimiser = torch.optim.Adam(self.networks.to(self._device).parameters(), lr, fused=True)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def reward(self, steps: TensorDictBase) -> Tensor:
        """0 until the first update."""
        with torch.no_grad(), self._mode(False):
            reward = self._reward(steps)
        return reward if self.updates else torch.zeros_like(reward)

    @contextmanager
    def _training(self, *values: list[Tensor]) -> Iterator[None]:
        """Only inside do dropout and batch norm of a user's encoder act. A NaN would spoil the signal for good."""
        if not all(value.isfinite().all() for each in values for value in each if value.is_floating_point()):
            raise ValueError(f"{type(self).__name__} got NaN or inf in 'obs' or 'action'; find it with a NanGuard")
        with self._mode(True), torch.enable_grad():
            yield

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """A user's encoder is left in the mode that it had. A Prefetch does not score during an update."""
        own = self._encode.own
        with _TURN:
            modes = [(module, module.training) for module in (own.modules() if own is not None else ())]
            try:
                if own is not None:
                    own.train(training)
                yield
            finally:
                for module, mode in modes:
                    module.training = mode

    def _descend(self, loss: Tensor) -> None:
        descend(type(self).__name__, self.optimiser, loss)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        own = {"updates": self.updates, "rng": self._rng.bit_generator.state}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.updates, self._rng.bit_generator.state = state["updates"], state["rng"]
