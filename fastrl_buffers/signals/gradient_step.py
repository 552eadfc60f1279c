"""The gradient step that signals and cloning share."""

import torch
from torch import Tensor


def descend(owner: str, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step. The gradients are left as they were, since the user may share the parameters."""
    if not loss.isfinite():
        raise ValueError(
            f"{owner}'s loss is {loss.item()}, so nothing was learned; look for NaN, and for actions on the very "
            "bounds of a squashed distribution"
        )
    parameters = optimiser.param_groups[0]["params"]
    gradients = [parameter.grad for parameter in parameters]
    try:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    finally:
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
