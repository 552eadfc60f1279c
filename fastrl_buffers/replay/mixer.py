"""Mixer: several buffers sampled as one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_float, check_keys
from ..core.layout import CPU, Key, as_arrays, flatten, keys_under, to_tensordict
from ..core.pipe import is_not_overridden
from ..core.setting_property import Computed, Setting, WatchesNames, or_none
from ..core.steps import refuse_keys
from . import argument_checks, joining
from .argument_checks import UnknownKey, check_batch_shape
from .buffer import ReplayBuffer
from .device_transfer import to_device
from .internals import BufferInternals, Change
from .joining import Sample
from .lookups import Keys, Lookup, ReadsByIndex, check_chosen_keys

# They are looked up here, before any user can have patched the class.
_OUR_METHODS = {name: getattr(ReplayBuffer, name) for name in ("sample", "update", "update_priority")}
_CHECK_UPDATE: dict[str, Callable[[BufferInternals, Any, Any], Change]] = {
    "update": BufferInternals.check_value_update,
    "update_priority": BufferInternals.check_priority_update,
}


class Mixer(ReadsByIndex, WatchesNames):
    """Several buffers that act as one. `add` goes to the first, and each batch is shared out among all by `ratios`.

    A sample's int64 `source` says which buffer each entry came from, and the entries come in that order. If a buffer
    cannot give its share, the others make up for it, so a batch is always full. Where the buffers' keys differ, `keys`
    chooses what to sample. A sample's `index` is the Mixer's own: hand it back to the Mixer's `update_priority` and
    `update`, which find each row's buffer. Samples are put on the first buffer's device.
    """

    _first_arguments: Mapping[str, Any] = {}  # As in BufferPart.

    def __init__(
        self, buffers: Sequence[ReplayBuffer], ratios: Sequence[float], *, keys: Iterable[Key] | None = None
    ) -> None:
        if not (isinstance(buffers, list | tuple) and buffers and all(isinstance(b, ReplayBuffer) for b in buffers)):
            raise TypeError("buffers must be a list of one or more ReplayBuffers")
        if len({buffer.unit and buffer.unit._fb_start_step for buffer in buffers}) > 1:
            raise ValueError("buffers must all give rows, or all sequences with one burn_in; give them alike units")
        self._buffers = tuple(buffers)
        self._keys = None if keys is None else check_keys("keys", keys)
        self.ratios = ratios
        self._first_arguments = {"ratios": list(self._ratios)}
        self._owed = np.zeros(len(buffers))  # By buffer, the entries that rounding has cost it so far.

    buffers = Setting("_buffers", shared=True)
    keys = Setting("_keys", or_none(check_keys))

    @property
    def capacity(self) -> int:
        """The sum of the buffers' capacities."""
        return sum(buffer.capacity for buffer in self._buffers)

    @property
    def ratios(self) -> Sequence[float]:
        """Each buffer's share of a batch, in any scale. They can be set at any time."""
        return self._ratios

    @ratios.setter
    def ratios(self, ratios: Sequence[float]) -> None:
        shares = tuple(check_float("ratios", ratio) for ratio in ratios) if isinstance(ratios, Iterable) else ()
        if len(shares) != len(self._buffers) or not any(shares):
            raise ValueError(f"ratios must be {len(self._buffers)} numbers, one for each buffer and not all 0")
        self._ratios = shares

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    @Computed
    def indices(self) -> Tensor:
        """The index of the rows held: buffer by buffer, and in each oldest first."""
        held = [np.arange(*buffer._fb_internals.serial_range()) for buffer in self._buffers]
        return torch.from_numpy(np.concatenate([self._fb_index(serials, i) for i, serials in enumerate(held)]))

    @Computed
    def nbytes(self) -> int:
        """The bytes that the rows of all buffers take now."""
        return sum(buffer.nbytes for buffer in self._buffers)

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> Tensor:
        """Adds to the first buffer, and returns the Mixer's index of the new rows."""
        serials = self._buffers[0].add(steps, error)
        serials = serials if isinstance(serials, range) else range(0)  # A subclass's `add` may return nothing.
        return torch.from_numpy(self._fb_index(np.arange(serials.start, serials.stop), 0))

    def _fb_index(self, serials: Any, source: int) -> Any:
        """A Mixer's indices are negative, so that no plain buffer takes them by mistake."""
        return ~joining.joint_index(serials, source, len(self._buffers))

    def _fb_locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The serial numbers and the buffers of a Mixer's index."""
        if (index >= 0).any():
            raise IndexError(f"index {index[index >= 0][0]} was never issued by a Mixer; pass its sample's 'index'")
        return joining.split_index(~index, len(self._buffers))

    def _fb_shares(self, batch_size: int) -> tuple[list[int], np.ndarray] | None:
        """How many entries each buffer gives, and the remainders after that. None if no batch can be drawn.

        The buffers with the largest remainders are rounded up, so that in the long run rounding favours none.
        """
        ratios = np.array(self._ratios)
        while ratios.any():
            exact = batch_size * ratios / ratios.sum()
            counts = np.floor(exact + 1e-9).astype(np.int64)
            claims = np.where(exact - counts > 1e-9, self._owed + exact - counts, -np.inf)
            counts[np.argsort(-claims, kind="stable")[: batch_size - counts.sum()]] += 1
            unable = [i for i, count in enumerate(counts.tolist()) if count and not self._buffers[i].can_sample(count)]
            if not unable:
                return counts.tolist(), self._owed + exact - counts
            ratios[min(unable, key=lambda i: len(self._buffers[i]))] = 0
        return None

    def can_sample(self, batch_size: int | tuple[int, int]) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        return self._fb_shares(check_batch_shape(batch_size)[-1]) is not None

    def sample(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> TensorDictBase:
        """Draws as `ReplayBuffer.sample` does. Each buffer normalises the `weight` of its own entries."""
        return self._fb_to_batch(self._fb_sample(batch_size, keys))

    def sample_numpy(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> dict[str, Any]:
        """Draws a sample as plain nested dicts of numpy arrays."""
        return as_arrays(self._fb_sample(batch_size, keys))

    def _fb_to_batch(self, leaves: Sample) -> TensorDictBase:
        return to_tensordict(leaves, leaves["index"].shape, self._buffers[0]._fb_internals.device)

    def _fb_chosen(self, keys: Keys) -> Keys:
        """The keys to ask each buffer for: those of a call, or else the Mixer's own."""
        chosen = keys or self._keys
        return None if chosen is None else tuple(key for key in chosen if key != "source")

    def _fb_sample(self, batch_size: Any, keys: Iterable[Key] | None) -> Sample:
        draw = partial(self._sample, keys=self._fb_chosen(check_chosen_keys("keys", keys)))
        return joining.draw_batches(draw, check_batch_shape(batch_size))

    def _sample(self, batch_size: int, keys: Keys) -> Sample:
        shares = self._fb_shares(batch_size)
        if shares is None:
            reasons = [
                f"buffer {i}: {buffer._fb_internals.why_not_sample()}"
                for i, buffer in enumerate(self._buffers)
                if self._ratios[i]
            ]
            raise ValueError(
                f"cannot sample batch_size={batch_size}: no buffer with a ratio above 0 can give its share "
                f"({'. '.join(reasons)})"
            )
        counts, remainders = shares
        overridden = any(_overrides(buffer, "sample") for buffer in self._buffers)
        try:
            leaves = self._sample_all(counts, keys, through_overrides=overridden)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            if not overridden:
                raise
            leaves = self._sample_all(counts, keys, through_overrides=False)
            warnings.warn(f"Mixer cannot use what its buffers' own `sample` gives, and skips it: {error}", stacklevel=3)
        self._owed = remainders
        return leaves

    def _sample_all(self, counts: list[int], keys: Keys, through_overrides: bool) -> Sample:
        samples = {}
        for source, (buffer, count) in enumerate(zip(self._buffers, counts)):
            if count:
                with _naming(source):
                    if through_overrides:
                        leaves = flatten(buffer.sample(count))
                    else:
                        leaves = buffer._fb_internals.sample(count, keys)
                    samples[source] = self._fb_as_own(leaves, source, keys)
        return joining.concatenate(_alike(samples))

    def _fb_as_own(self, leaves: Sample, source: int, keys: Keys) -> Sample:
        """A buffer's leaves as the Mixer gives them. Of what a unit adds, `keys` keeps what all the units add."""
        if keys is not None:
            added = [set(buffer.unit._fb_added_keys if buffer.unit else ()) for buffer in self._buffers]
            for wanted in keys:
                if not keys_under(leaves, wanted):
                    raise UnknownKey(wanted, list(leaves))
            kept = [*keys, "index", "weight", *sorted(set.intersection(*added))]
            leaves = {key: leaves[key] for top in kept for key in keys_under(leaves, top)}
        refuse_keys("Mixer", leaves, ("source",))
        leaves["source"] = torch.full_like(leaves["index"], source)
        leaves["index"] = self._fb_index(leaves["index"], source)
        return to_device(leaves, self._buffers[0]._fb_internals.device or CPU)

    def _fb_look_up(self, lookup: Lookup) -> Sample:
        keys = self._fb_chosen(lookup.keys)

        def ask(parts: dict[int, Lookup]) -> list[Sample]:
            answers = {}
            for source, part in parts.items():
                with _naming(source):
                    leaves = self._buffers[source]._fb_look_up(part._replace(keys=keys))
                if lookup.what in ("shift", "priorities"):
                    answers[source] = leaves | {"index": self._fb_index(leaves["index"], source)}
                elif leaves:
                    answers[source] = self._fb_as_own(leaves, source, keys if lookup.what == "entries" else None)
            return list(_alike(answers))

        return joining.look_up(lookup, *self._fb_locate(lookup.index), ask)

    def _fb_starts(self) -> np.ndarray:
        drawn = [i for i, ratio in enumerate(self._ratios) if ratio]
        return np.concatenate([self._fb_index(self._buffers[i]._fb_starts(), i) for i in drawn])

    def reset_max_priority(self) -> None:
        """Calls `reset_max_priority` of each buffer."""
        for buffer in self._buffers:
            buffer.reset_max_priority()

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities as `ReplayBuffer.update_priority` does, for the `index` of this Mixer's samples."""
        index, error = self._fb_as_one_batch(index, error)
        errors = argument_checks.check_errors(error, len(index))
        self._update_all("update_priority", index, lambda entries: errors[entries])

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites stored keys as `ReplayBuffer.update` does, for the `index` of this Mixer's samples."""
        index, values = self._fb_as_one_batch(index, values)
        leaves = argument_checks.check_values(values, index.shape)
        self._update_all("update", index, lambda entries: {key: leaf[entries] for key, leaf in leaves.items()})

    def _fb_as_one_batch(self, index: Any, per_entry: Any) -> tuple[np.ndarray, Any]:
        return argument_checks.as_one_batch(index, per_entry, argument_checks.dimensions_under(self._buffers[0].unit))

    def _update_all(self, method: str, index: np.ndarray, values_of: Callable[[np.ndarray], Any]) -> None:
        """Has every buffer check its part of an update, and only then has each make it."""
        serials, sources = self._fb_locate(index)
        updates: list[Callable[[], None]] = []
        for source, entries in joining.entries_by_buffer(sources).items():
            buffer, arguments = self._buffers[source], (serials[entries], values_of(entries))
            change = _CHECK_UPDATE[method](buffer._fb_internals, *arguments)
            if _overrides(buffer, method):
                tensors = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in arguments]
                updates.append(partial(getattr(buffer, method), *tensors))
            else:
                updates.append(partial(buffer._fb_internals.change, change))
        for update in updates:
            update()

    def _fb_describe(self) -> dict[str, Any]:
        """What a load must find unchanged."""
        return {"kind": "Mixer", **self._first_arguments}

    def _fb_get_state(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "owed": self._owed}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.ratios, self._owed = state["ratios"], state["owed"]

    def __repr__(self) -> str:
        return f"Mixer({list(self._buffers)}, {list(self._ratios)})"


@contextmanager
def _naming(source: int) -> Iterator[None]:
    """Says which buffer lacks a key."""
    try:
        yield
    except UnknownKey as error:
        raise UnknownKey(error.args[0], error.args[1], f"buffer {source}") from None


def _alike(by_source: dict[int, Sample]) -> Sequence[Sample]:
    """The samples of several buffers, padded to one length. It raises unless their keys, dtypes and shapes agree."""
    sources, samples = list(by_source), joining.pad_to_one_length(list(by_source.values()))
    for source, sample in zip(sources[1:], samples[1:]):
        for key in (*samples[0], *sample):
            expected, found = _describe(samples[0].get(key)), _describe(sample.get(key))
            if expected != found:
                raise ValueError(
                    f"{key!r} is {expected} in buffer {sources[0]} but {found} in buffer {source}; store it alike, "
                    "or give the Mixer the keys to sample"
                )
    return samples


def _overrides(buffer: ReplayBuffer, method: str) -> bool:
    return not is_not_overridden(buffer, method, _OUR_METHODS[method])


def _describe(leaf: Tensor | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype} of shape {list(leaf.shape[1:])}"
