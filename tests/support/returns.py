"""Random inputs for the return estimators."""

import torch


def random_inputs(shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randn(3, *shape, generator=generator, dtype=dtype)
    return *numbers, *(torch.rand(2, *shape, generator=generator) < 0.15)
