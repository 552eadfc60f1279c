"""Moving a sample to its device."""

from functools import cache

import torch
from torch import Tensor

from ..core.devices import send
from ..core.leaves import Key


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(leaves: dict[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
    """The leaves on `device`. Their sources may be overwritten as soon as this returns.

    To CUDA they go through pinned copies on a side stream, so that the host does not wait for the work that
    is queued. Only there is `non_blocking` safe: torch keeps a pinned block until its transfer is done.
    """
    if device.type != "cuda":
        return {key: send(leaf, device) for key, leaf in leaves.items()}
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side):
        sent = {key: leaf.pin_memory().to(device, non_blocking=True) for key, leaf in leaves.items() if leaf.is_cpu}
    main.wait_stream(side)
    for leaf in sent.values():
        leaf.record_stream(main)
    return {key: sent.get(key, leaf).to(device) for key, leaf in leaves.items()}
