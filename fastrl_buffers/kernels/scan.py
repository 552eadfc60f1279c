"""The discounted sum of `kernels.returns` in torch, for devices and for `torch.compile`."""

import torch


def scanned_trace(delta: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    """Computes `trace[t] = delta[t] + decay[t] * trace[t + 1]` in torch, as a parallel scan of log2(T) rounds.

    Before the round with a given `reach`, each step holds the sum of that many deltas, and the product of their
    decays.
    """
    trace = delta.clone()
    decay = decay.clone()
    reach = 1
    while reach < len(trace):
        own = decay[:-reach]
        cut = own == 0
        trace[:-reach] += torch.where(cut, 0.0, own * trace[reach:])
        decay[:-reach] = torch.where(cut | (decay[reach:] == 0), 0.0, own * decay[reach:])
        reach *= 2
    return trace
