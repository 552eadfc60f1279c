"""Several buffers as one, for Mixer and ShardedBuffer: their samples are joined, and updates find their way back."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Key, take_rows, with_batch_size
from ..storage.windows import repad
from .lookups import Lookup

Sample = dict[Key, Tensor]
_Array = TypeVar("_Array", np.ndarray, Tensor)


def pad_to_one_length(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples, with their sequences padded to the longest. Only whole episodes differ in length."""
    if len({sample["index"].shape[1:] for sample in samples}) <= 1:
        return samples
    longest = max(sample["index"].shape[1] for sample in samples)
    return [repad(sample, sample["mask"].shape[1], longest) for sample in samples]


def concatenate(samples: Sequence[Sample]) -> Sample:
    """One sample with the entries of all, in order. They have the same keys and shapes."""
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]} if samples else {}


def in_order(samples: Sequence[Sample], places: Iterable[np.ndarray]) -> Sample:
    """One sample, in which the entries of each of these lie at its `places`."""
    order = torch.from_numpy(np.argsort(np.concatenate(list(places))))
    return {key: take_rows(leaf, order) for key, leaf in concatenate(samples).items()}


def draw_batches(draw: Callable[[int], Sample], shape: tuple[int, ...]) -> Sample:
    """A sample `(batch,)` or `(updates, batch)`, of which `draw(batch)` draws each batch."""
    if len(shape) == 1:
        return draw(shape[0])
    return with_batch_size(concatenate(pad_to_one_length([draw(shape[1]) for _ in range(shape[0])])), shape)


def look_up(
    lookup: Lookup, serials: np.ndarray, owners: np.ndarray, ask: Callable[[dict[int, Lookup]], list[Sample]]
) -> Sample:
    """Answers a request about rows in several buffers. `ask` answers each buffer's part. An owner of -1 is skipped."""
    places = entries_by_buffer(owners) or {0: np.empty(0, np.int64)}
    answers = ask({buffer: lookup.part(own, serials) for buffer, own in places.items()})
    if lookup.what == "entries":
        return concatenate(pad_to_one_length([answer for answer in answers if answer]))
    return in_order(answers, places.values())


def joint_index(serials: _Array, buffer: int, buffers: int) -> _Array:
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
