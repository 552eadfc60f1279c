"""`stats` works out a reader's kind of statistics from any finite stream, and leaves out its padding."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_keys
from ..core.leaves import Key, as_array, as_tensors, flatten, key_path, keys_under
from ..core.ragged import Ragged
from .single_pass import iterate_once
from .statistics import NumberStats, PaddedStats, PixelStats, as_tensordict, has_stats, stats_for

_OF_A_SAMPLE = ("index", "weight", "source", "mask", "is_first", "present")


def stats(source: Any, keys: Iterable[Key] | None = None) -> TensorDictBase:
    """Returns the `mean`, `std`, `min`, `max`, `count` and quantiles of each key, as a reader's `stats` has them.

    They are those of one step. Each real step of a sequence or a chunk counts, and what `mask` or `present` marks as
    padding does not. Text and ragged keys have none.

    Args:
        source: A finite pipe, an iterable of TensorDicts, or a ReplayBuffer.
        keys: The keys, or tops of nested ones. By default all but ids, flags, `next_` keys and what a sample adds.
    """
    tops = None if keys is None else check_keys("keys", keys)
    totals: dict[Key, NumberStats | PixelStats | PaddedStats] = {}
    shapes: dict[Key, tuple[int, ...]] = {}
    with closing(iterate_once("source", source, "stats", None)) as items:
        for item in items:
            leaves = as_tensors(flatten(item))
            batch_dims = max(1, item.ndim) if isinstance(item, TensorDictBase) else 1
            for key in _chosen(leaves, tops, batch_dims):
                rows, present = _real_steps(leaves, key, batch_dims)
                if shapes.setdefault(key, rows.shape[1:]) != rows.shape[1:]:
                    raise ValueError(
                        f"a step of {key!r} has the shape {list(shapes[key])} in one item of source, and "
                        f"{list(rows.shape[1:])} in another; leave it out of keys, or give it one shape"
                    )
                if not len(rows):
                    continue
                if key not in totals:
                    totals[key] = stats_for(rows) if present is None else PaddedStats(rows.shape[1])
                total = totals[key]
                if isinstance(total, PaddedStats):
                    total.add(rows, np.ones(rows.shape, np.bool_) if present is None else present)
                else:
                    total.add(rows)
    if not totals:
        raise ValueError("source gave no rows of numbers; if it is a pipe that has ended, call its reset()")
    return as_tensordict({key: total.total() for key, total in totals.items()})


def _chosen(leaves: dict[Key, Tensor], tops: list[Key] | None, batch_dims: int) -> list[Key]:
    dense = [key for key, leaf in leaves.items() if type(leaf) is not Ragged]
    if tops is None:
        is_sample = batch_dims > 1 or ("index" in leaves and "weight" in leaves)
        return [key for key in dense if has_stats(key) and not (is_sample and key_path(key)[0] in _OF_A_SAMPLE)]
    for top in tops:
        if not keys_under(dense, top):
            raise ValueError(f"keys names {top!r}, but source has numbers of a fixed shape only under {dense}")
    return [key for key in dense if any(keys_under([key], top) for top in tops)]


def _real_steps(leaves: dict[Key, Tensor], key: Key, batch_dims: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the key's real steps as `[steps, ...]`, and for padded vectors which of their entries are real."""
    values, path = as_array(key, leaves[key]), key_path(key)
    masks: list[Key] = [("mask", *path[:depth]) for depth in range(1, len(path) + 1)]
    is_real = _marks(leaves, [*masks, "mask"] if batch_dims > 1 else masks, key)
    present = _marks(leaves, [("present", *path)], key)
    steps = values.shape[: batch_dims if is_real is None else is_real.ndim]
    if present is not None and present.ndim <= len(steps):
        present = np.broadcast_to(present.reshape(present.shape + (1,) * (len(steps) - present.ndim)), steps)
        is_real, present = present if is_real is None else is_real & present, None
    if is_real is None:
        is_real = np.ones(steps, np.bool_)
    if present is not None and not present.ndim == values.ndim == len(steps) + 1:
        raise ValueError(f"{key!r} has steps, but no ('mask', ...) to tell them by; keep that of Offsets in source")
    return values[is_real], None if present is None else present[is_real]


def _marks(leaves: dict[Key, Tensor], names: list[Key], key: Key) -> np.ndarray | None:
    """Returns the first bool leaf with one of these names. It must fit the leading dimensions of `key`."""
    for name in names:
        marks = leaves.get(name)
        if marks is not None and marks.dtype is torch.bool:
            if leaves[key].shape[: marks.ndim] != marks.shape:
                raise ValueError(
                    f"{key!r} has the shape {list(leaves[key].shape)}, which {name!r} of {list(marks.shape)} does not "
                    "fit; change both alike, or give the changed values another key"
                )
            return as_array(name, marks)
    return None
