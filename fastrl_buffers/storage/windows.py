"""Windows of steps, `[windows, time]`, padded to one length under a `mask`."""

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import CPU, Key
from ..core.spec import REWARDS
from .table import Table


def real_steps(span: np.ndarray, length: int) -> np.ndarray:
    """The mask `[windows, length]` of windows with `span` real steps each, which are padded on the right."""
    return np.arange(length) < span[:, None]


def zero_padding(leaves: dict[Key, Tensor]) -> None:
    """Sets the rewards of the steps that are not real to 0, in place. It does not wait for their device.

    The leaves have one `mask`, or as from Offsets a mask for each key.
    """
    for key in REWARDS:
        if (reward := leaves.get(key)) is not None:
            mask = leaves.get("mask", leaves.get(("mask", key)))
            assert mask is not None
            if reward.is_cpu and mask.is_cpu and reward.dtype is torch.float32:
                reward.numpy()[~mask.numpy()] = 0
                continue
            is_padding = ~send(mask, reward.device)
            reward.masked_fill_(is_padding.view(*mask.shape, *[1] * (reward.ndim - mask.ndim)), 0)


def read_windows(table: Table, rows: np.ndarray, real: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
    """A table's `rows` as leaves `[windows, n]`, with `real` as their `mask`. The padding has reward 0."""
    leaves = table.read(rows, part)
    mask = torch.from_numpy(real)
    if table.layout.device != CPU:
        mask = send(mask, table.layout.device)
    leaves["mask"] = mask
    if np.count_nonzero(real) < real.size:
        zero_padding(leaves)
    return leaves


def repad(windows: dict[Key, Tensor], kept: Tensor | int, length: int) -> dict[Key, Tensor]:
    """Windows of `length` steps: the first `kept` steps of each given one, and then padding that repeats the last."""
    count, device = len(windows["mask"]), windows["mask"].device
    window = torch.arange(count, device=device)[:, None]
    time = torch.arange(length, device=device)
    last = torch.as_tensor(kept, device=device).expand(count)[:, None] - 1
    leaves = {key: leaf[window.to(leaf.device), time.minimum(last).to(leaf.device)] for key, leaf in windows.items()}
    for name in {"mask", "is_first", *REWARDS} & set(leaves):
        leaves[name][(time > last).to(leaves[name].device)] = 0
    return leaves
