"""Several buffers as one, for Mixer and ShardedBuffer: their samples are joined, and updates find their way back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Key
from ..storage.windows import repad

Sample = dict[Key, Tensor]


def pad_to_one_length(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples, with their sequences padded to the longest. Only whole episodes differ in length."""
    if len({sample["index"].shape[1:] for sample in samples}) == 1:
        return samples
    longest = max(sample["index"].shape[1] for sample in samples)
    return [repad(sample, sample["mask"].shape[1], longest) for sample in samples]


def concatenate(samples: Sequence[Sample]) -> Sample:
    """One sample with the entries of all, in order. They have the same keys and shapes."""
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]} if samples else {}


def joint_index(serials: Tensor, buffer: int, buffers: int) -> Tensor:
    """Numbers that tell both a row's serial number, and which of the `buffers` holds it."""
    return serials * buffers + buffer


def split_index(index: np.ndarray, buffers: int) -> tuple[np.ndarray, np.ndarray]:
    """The serial numbers and the buffers of a `joint_index`."""
    return np.divmod(index, buffers)


def entries_by_buffer(owners: np.ndarray) -> dict[int, np.ndarray]:
    """For each buffer, the places of its entries in a batch.

    `owners` is `[batch]` or `[batch, time]`, and has each row's buffer, or -1 for a row that is to be skipped.
    """
    if owners.ndim == 2:
        owners = owners.max(1, initial=-1)
    return {buffer: np.flatnonzero(owners == buffer) for buffer in np.unique(owners).tolist() if buffer >= 0}
