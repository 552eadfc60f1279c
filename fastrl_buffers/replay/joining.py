"""JoinedBuffer: several buffers as one. Their samples are joined, and updates find their way back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.leaves import Key, RaggedField, take_rows, with_batch_size
from ..core.ragged import Kind, Ragged
from ..storage.windows import repad
from . import argument_checks
from .base import BufferBase, Keys, Lookup
from .intake import with_entries
from .units import Unit, dimensions_under

Sample = dict[Key, Tensor]
_Array = TypeVar("_Array", np.ndarray, Tensor)


Update = tuple[np.ndarray, Any]  # The serial numbers of rows in one buffer, and their errors or values.


class JoinedBuffer(BufferBase):
    """The base of Mixer and ShardedBuffer, whose rows lie in several buffers. Its index tells a row's buffer too."""

    # What each kind defines

    @property
    def _fb_unit(self) -> Unit | None:
        """One of the buffers' units. They all give rows, or all give sequences with the same start."""
        raise NotImplementedError

    def _fb_held(self) -> list[range]:
        """For each buffer, the serial numbers of the rows that it holds."""
        raise NotImplementedError

    def _fb_index(self, serials: Any, buffer: int) -> Any:
        """The index of the rows that have these serial numbers in that buffer."""
        raise NotImplementedError

    def _fb_locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `_fb_index`. The buffer is -1 for a row that is to be skipped."""
        raise NotImplementedError

    def _fb_draw_batch(self, batch_size: int, keys: Keys) -> Sample:
        raise NotImplementedError

    def _fb_update_all(self, method: str, updates: dict[int, Update]) -> None:
        """Has each of these buffers make its part of an "update" or an "update_priority"."""
        raise NotImplementedError

    # What follows from that

    def __len__(self) -> int:
        return sum(map(len, self._fb_held()))

    @property
    def indices(self) -> Tensor:
        """The index of the rows held: buffer by buffer, or shard by shard, and in each oldest first."""
        return torch.from_numpy(self._fb_index_of_all(np.arange(held.start, held.stop) for held in self._fb_held()))

    def _fb_index_of_all(self, serials_by_buffer: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([self._fb_index(serials, i) for i, serials in enumerate(serials_by_buffer)])

    def _fb_sample(self, shape: tuple[int, ...], keys: Keys) -> Sample:
        if len(shape) == 1:
            return self._fb_draw_batch(shape[0], keys)
        batches = [self._fb_draw_batch(shape[1], keys) for _ in range(shape[0])]
        return with_batch_size(concatenate(pad_to_one_length(batches)), shape)

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities as `ReplayBuffer.update_priority` does, in the buffer or shard of each row."""
        index, error = argument_checks.as_one_batch(index, error, dimensions_under(self._fb_unit))
        errors = argument_checks.check_errors(error, len(index))
        serials, owners = self._fb_locate(index)
        places = entries_by_buffer(owners)
        self._fb_update_all("update_priority", {i: (serials[own], errors[own]) for i, own in places.items()})

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites stored keys as `ReplayBuffer.update` does, in the buffer or shard of each row."""
        values = with_entries(values, index, self._fb_added_layout())
        index, values = argument_checks.as_one_batch(index, values, dimensions_under(self._fb_unit))
        leaves = argument_checks.check_values(values, index.shape)
        serials, owners = self._fb_locate(index)
        updates = {
            i: (serials[own], {key: take_rows(leaf, torch.from_numpy(own)) for key, leaf in leaves.items()})
            for i, own in entries_by_buffer(owners).items()
        }
        self._fb_update_all("update", updates)


def pad_to_one_length(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples, with their sequences padded to the longest. Only whole episodes differ in length."""
    if len({sample["index"].shape[1:] for sample in samples}) <= 1:
        return samples
    longest = max(sample["index"].shape[1] for sample in samples)
    return [repad(sample, sample["mask"].shape[1], longest) for sample in samples]


def require_alike(samples: Mapping[int, Sample], other_remedy: str = "") -> None:
    """Raises unless the samples of these buffers of a Mixer agree in their keys, dtypes and shapes."""
    sources = list(samples)
    fields = [
        {key: (leaf.kind if type(leaf) is Ragged else leaf.dtype, (*leaf.shape,)[1:]) for key, leaf in sample.items()}
        for sample in samples.values()
    ]
    for source, own in zip(sources[1:], fields[1:]):
        if own != fields[0]:
            key = next(key for key in (*fields[0], *own) if fields[0].get(key) != own.get(key))
            raise ValueError(
                f"{key!r} is {_describe(fields[0].get(key))} in buffer {sources[0]} but {_describe(own.get(key))} in "
                f"buffer {source}; store and sample it alike, or give the Mixer the keys to sample{other_remedy}"
            )


def _describe(field: tuple[torch.dtype | Kind, tuple[int, ...]] | None) -> str:
    if field is None:
        return "missing"
    values, shape = field
    return str(RaggedField(values, shape)) if isinstance(values, Kind) else f"{values} of shape {list(shape)}"


def concatenate(samples: Sequence[Sample]) -> Sample:
    """One sample with the entries of all, in order. They have the same keys and shapes."""
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]} if samples else {}


def in_order(samples: Sequence[Sample], places: Iterable[np.ndarray]) -> Sample:
    """One sample, in which the entries of each of these lie at its `places`."""
    return _reordered(concatenate(samples), places)


def _reordered(sample: Sample, places: Iterable[np.ndarray]) -> Sample:
    order = torch.from_numpy(np.argsort(np.concatenate(list(places))))
    return {key: take_rows(leaf, order) for key, leaf in sample.items()}


def look_up(
    lookup: Lookup, serials: np.ndarray, owners: np.ndarray, ask: Callable[[dict[int, Lookup]], Sample]
) -> Sample:
    """Answers a request about rows in several buffers. An owner of -1 is skipped.

    `ask` is given each buffer's part, and returns their answers one after the other.
    """
    places = entries_by_buffer(owners) or {0: np.empty(0, np.int64)}
    answer = ask({buffer: lookup.part(own, serials) for buffer, own in places.items()})
    return answer if lookup.what == "entries" else _reordered(answer, places.values())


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
    counts = np.bincount(owners + 1).tolist()[1:]
    return {buffer: (owners == buffer).nonzero()[0] for buffer, count in enumerate(counts) if count}
