"""Loads demonstrations into memory, and checks them against an env's spaces."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import leaves_and_count
from ..core.leaves import Key, as_tensor, key_path, keys_under
from ..core.ragged import values_of
from ..datasets.single_pass import iterate_once
from ..envs.spaces import Leaf
from .network_inputs import branch_sizes, check_kind, choice_indices, is_image


class Demos:
    """A copy of all rows of `demos`. Each of the `groups` lists the leaves of one space, such as the observations'."""

    def __init__(self, demos: Any, *groups: list[Leaf]) -> None:
        pieces: list[list[list[Tensor]]] = [[[] for _ in group] for group in groups]  # By group, leaf and item.
        self.count = 0
        for item in iterate_once("demos", demos, "demos", None):
            rows, count = leaves_and_count(item)
            if not count:
                continue
            for group, group_pieces in zip(groups, pieces):
                for leaf, leaf_pieces in zip(group, group_pieces):
                    value = _find_leaf(leaf, rows, is_only_leaf=len(group) == 1)
                    leaf_pieces.append(_checked_copy(leaf, value))
            self.count += count
        if not self.count:
            raise ValueError("demos gave no rows; a pipe that has ended needs reset()")
        self._groups = [[torch.cat(leaf_pieces) for leaf_pieces in group_pieces] for group_pieces in pieces]

    def read(self, rows: np.ndarray, device: torch.device) -> list[list[Tensor]]:
        """Returns these rows, as a tensor for each leaf of each group."""
        return [[column[torch.from_numpy(rows)].to(device) for column in group] for group in self._groups]


def _find_leaf(leaf: Leaf, rows: dict[Key, Any], is_only_leaf: bool) -> Tensor:
    """Returns the demos' values for a leaf of the env. Where both have just one leaf, its name may differ."""
    candidates = keys_under(rows, key_path(leaf.key)[0])
    if leaf.key in rows:
        return as_tensor(leaf.key, rows[leaf.key]).cpu()
    if is_only_leaf and len(candidates) == 1:
        return as_tensor(leaf.key, rows[candidates[0]]).cpu()
    shapes = {key: list(rows[key].shape[1:]) for key in candidates or rows}
    raise ValueError(
        f"the env has {leaf.key!r} of shape {list(leaf.shape)}, but the demos have {shapes}; rename theirs with fill"
    )


def _checked_copy(leaf: Leaf, value: Tensor) -> Tensor:
    """Checks that the values fit the leaf's space, and copies them in its shape. Dimensions of 1 may differ."""
    key = leaf.key
    is_discrete = bool(branch_sizes(leaf))
    check_kind(leaf, key, value)
    if [size for size in value.shape[1:] if size != 1] != [size for size in leaf.shape if size != 1]:
        raise ValueError(
            f"the demos have {key!r} of shape {list(value.shape[1:])}, but the env has {list(leaf.shape)}; use demos "
            "of this env, with the same wrappers"
        )
    if is_image(leaf) and (value.dtype is torch.uint8) != (leaf.dtype == np.uint8):
        raise TypeError(f"the demos have the image {key!r} as {value.dtype}, but the env as {leaf.dtype}; convert it")
    flat = values_of(value)
    if flat.is_floating_point() and (not flat.isfinite().all() or (is_discrete and (flat != flat.round()).any())):
        raise ValueError(f"the demos have values in {key!r} that are not finite, or no choices of {leaf.space}")

    if is_discrete:
        choice_indices(leaf, value)  # It raises for a choice outside the space.
    dtype = value.dtype
    if (leaf.element or leaf).dtype.kind == "f":
        dtype = torch.float32
    elif is_discrete:
        dtype = torch.int64
    return value.reshape(len(value), *leaf.shape).to(dtype, copy=True)
