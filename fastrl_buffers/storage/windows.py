"""Windows of steps, `[windows, time]`, padded to one length under a `mask`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import CPU, Key, Layout


def real_steps(span: np.ndarray, length: int) -> np.ndarray:
    """The mask `[windows, length]` of windows that are padded on the right."""
    return np.arange(length) < span[:, None]


def read_windows(table: Any, rows: np.ndarray, real: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
    """A table's `rows` as leaves `[windows, n]`, with `real` as their `mask`. The padding has reward 0."""
    leaves, mask = table.read(rows, part), torch.from_numpy(real)
    leaves["mask"] = mask = mask if table.layout.device == CPU else mask.to(table.layout.device)
    if "reward" in leaves and np.count_nonzero(real) < real.size:
        leaves["reward"][~mask] = 0
    return leaves


def of_one_length(samples: list[dict[Key, Tensor]]) -> list[dict[Key, Tensor]]:
    """Samples of several buffers, whose sequences are padded to the longest."""
    if len({sample["index"].shape[1:] for sample in samples}) == 1:
        return samples
    time = max(sample["index"].shape[1] for sample in samples)
    return [retime(sample, sample["mask"].shape[1], time) for sample in samples]


def retime(windows: dict[Key, Tensor], kept: Tensor | int, length: int) -> dict[Key, Tensor]:
    """Windows of another `length`: their first `kept` steps, and then padding."""
    mask = windows["mask"]
    each, time = (torch.arange(size, device=mask.device) for size in (len(mask), length))
    last = torch.as_tensor(kept, device=mask.device).expand(len(mask))[:, None] - 1
    leaves = {
        key: leaf[each[:, None].to(leaf.device), time.minimum(last).to(leaf.device)] for key, leaf in windows.items()
    }
    for name in {"mask", "is_first", "reward"} & set(leaves):
        leaves[name][(time > last).to(leaves[name].device)] = 0
    return leaves
