"""The networks of the signals that learn."""

from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..core.layout import to_tensordict
from ..envs.spaces import Leaf
from .inputs import Inputs, is_image, width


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
        features = self.own(
            to_tensordict({leaf.key: x for leaf, x in zip(self._inputs.leaves, prepared)}, (count,))["obs"]
        )
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != count:
            raise ValueError(f"encoder must return a tensor [{count}, features] for {count} observations")
        return features
