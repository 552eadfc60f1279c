"""The gradient step that the learned signals and behavioural cloning share."""

import torch
from torch import Tensor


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
