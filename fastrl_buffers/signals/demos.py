"""Demonstrations, checked against an env's spaces and held as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Key, as_tensor, key_path, keys_under, leaves_and_count
from ..datasets.single_pass import items
from ..envs.spaces import Leaf
from .inputs import choices, counted, is_image


class Demos:
    """For each of `groups` of an env's leaves, such as those of its observations, a copy of all rows."""

    def __init__(self, demos: Any, *groups: list[Leaf]) -> None:
        parts = []
        for item in items("demos", demos, "demos", None):
            given, count = leaves_and_count(item)
            if count:
                parts.append([[_fitted(leaf, given, alone=len(group) == 1) for leaf in group] for group in groups])
        if not parts:
            raise ValueError("demos gave no rows; a reader that was read before needs reset()")
        self._groups = [[*map(torch.cat, zip(*group))] for group in zip(*parts)]
        self.count = len(self._groups[0][0])

    def read(self, rows: np.ndarray, device: torch.device) -> list[list[Tensor]]:
        return [[column[torch.from_numpy(rows)].to(device) for column in group] for group in self._groups]


def _fitted(leaf: Leaf, given: dict[Key, Any], alone: bool) -> Tensor:
    """Where both sides have just one leaf, its name may differ. So may dimensions of 1."""
    key, near = leaf.key, keys_under(given, key_path(leaf.key)[0])
    if key not in given and not (alone and len(near) == 1):
        shapes = {each: [*given[each].shape[1:]] for each in near or given}
        raise ValueError(
            f"the env has {key!r} of shape {list(leaf.shape)}, but the demos have {shapes}; rename theirs with fill"
        )
    value = as_tensor(key, given[key if key in given else near[0]]).cpu()
    if [size for size in value.shape[1:] if size != 1] != [size for size in leaf.shape if size != 1]:
        raise ValueError(
            f"the demos have {key!r} of shape {list(value.shape[1:])}, but the env has {list(leaf.shape)}; use demos "
            "of this env, with the same wrappers"
        )
    if is_image(leaf) and (value.dtype is torch.uint8) != (leaf.dtype == np.uint8):
        raise TypeError(f"the demos have the image {key!r} as {value.dtype}, but the env as {leaf.dtype}; convert it")
    if value.is_floating_point() and not (value.isfinite() & ((value == value.round()) | (not choices(leaf)))).all():
        raise ValueError(f"the demos have values in {key!r} that are not finite, or no choices of {leaf.space}")
    if choices(leaf):
        counted(leaf, value)
    dtype = torch.float32 if leaf.dtype.kind == "f" else torch.int64 if choices(leaf) else value.dtype
    return value.reshape(len(value), *leaf.shape).to(dtype, copy=True)
