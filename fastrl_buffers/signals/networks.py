"""The networks of the learned signals. The names of their submodules are keys in checkpoints."""

from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..core.devices import send
from ..core.leaves import to_tensordict
from ..envs.spaces import Leaf
from .network_inputs import SpaceInputs, flat_width, is_image


def mlp(*sizes: int) -> nn.Sequential:
    """Returns linear layers of these widths, with SiLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


class _RunningNorm(nn.Module):
    """Standardises its input by the mean and variance of all values that were passed to `update`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))

    def update(self, values: Tensor) -> None:
        self.count.add_(len(values))
        share = len(values) / self.count
        shift = values.mean(0) - self.mean
        self.var.lerp_(values.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


class _ImageEncoder(nn.Module):
    """Maps an image to `width` features. Its channels are the last axis, unless the first is shorter."""

    width = 32 * 4 * 4

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape if len(shape) == 3 else (1, *shape)
        self._channels_last = self._shape[2] <= self._shape[0]
        channels = self._shape[2] if self._channels_last else self._shape[0]
        stride = 4 if sorted(shape)[-2] >= 64 else 2
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 2 * stride, stride, 1),
            nn.SiLU(),
            nn.Conv2d(16, 32, 4, 2, 1),
            nn.SiLU(),
            _AveragePool(4),
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self._shape)
        return self.layers(images.movedim(3, 1) if self._channels_last else images).flatten(1)


class _AveragePool(nn.AdaptiveAvgPool2d):
    """MPS pools only sizes that the output's divides, so off the CPU this takes the same means by two products."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return super().forward(input)
        rows, columns = (
            send(nn.functional.adaptive_avg_pool1d(torch.eye(size), 4).to(input.dtype), input.device)
            for size in input.shape[-2:]
        )
        return rows.T @ input @ columns


def _needs_standardising(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and not is_image(leaf)


class Encoder(nn.Module):
    """Maps observations to features `[n, d]`. Pass them through `prepare` first.

    It uses the user's module `own` if there is one, and otherwise convolutions for each image and then two layers.
    """

    def __init__(self, observations: SpaceInputs, own: nn.Module | None, hidden: int) -> None:
        super().__init__()
        leaves = observations.leaves
        self._inputs = observations
        self.own = own
        self.scales = nn.ModuleList(
            _RunningNorm(leaf.shape) if _needs_standardising(leaf) else nn.Identity() for leaf in leaves
        )
        if own is None:
            self.parts = nn.ModuleList(
                _ImageEncoder(leaf.shape) if is_image(leaf) else nn.Identity() for leaf in leaves
            )
            joint_width = sum(_ImageEncoder.width if is_image(leaf) else flat_width(leaf) for leaf in leaves)
            self.joint = mlp(joint_width, hidden, hidden)

    def prepare(self, values: list[Tensor], update_statistics: bool = False) -> list[Tensor]:
        """Returns the observations as floats, standardised where they are neither choices nor images."""
        floats = self._inputs.to_floats(values)
        if update_statistics:
            for scale, value in zip(self.scales, floats):
                if isinstance(scale, _RunningNorm):
                    scale.update(value)
        return [scale(value) for scale, value in zip(self.scales, floats)]

    def forward(self, prepared: list[Tensor]) -> Tensor:
        count = len(prepared[0])
        if self.own is None:
            return self.joint(torch.cat([part(x).reshape(count, -1) for part, x in zip(self.parts, prepared)], 1))
        leaves = {leaf.key: value for leaf, value in zip(self._inputs.leaves, prepared)}
        features = self.own(to_tensordict(leaves, (count,))["obs"])
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != count:
            raise ValueError(f"encoder must return a tensor [{count}, features] for {count} observations")
        return features


def gradient_step(owner: str, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    """Takes one optimiser step on `loss`. Each `.grad` is left as it was, since the user may share the parameters."""
    if not loss.isfinite():
        raise ValueError(
            f"{owner}'s loss is {loss.item()}, so nothing was learned; look for NaN, and for actions on the very "
            "bounds of a squashed distribution"
        )
    parameters = optimiser.param_groups[0]["params"]
    users_gradients = [parameter.grad for parameter in parameters]
    try:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    finally:
        for parameter, gradient in zip(parameters, users_gradients):
            parameter.grad = gradient
