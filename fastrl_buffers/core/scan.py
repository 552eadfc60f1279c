"""The discounted sum of `kernels.returns` in torch, for devices and for `torch.compile`, which skips `kernels`."""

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
        trace[:-reach].add_((own * trace[reach:]).masked_fill_(cut, 0))
        if 2 * reach < len(trace):
            own.copy_((own * decay[reach:]).masked_fill_(cut | (decay[reach:] == 0), 0))
        reach *= 2
    return trace
