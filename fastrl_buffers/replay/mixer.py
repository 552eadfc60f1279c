"""Mixer: several buffers sampled as one."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_float, check_int, check_keys
from ..core.layout import CPU, Key, as_arrays, flatten, keys_under, to_tensordict
from ..core.pipe import is_not_overridden
from ..core.setting_property import Setting, WatchesNames, or_none
from ..core.steps import refuse_keys
from . import argument_checks, joining
from .buffer import ReplayBuffer
from .device_transfer import to_device
from .internals import BufferInternals, Change

# They are looked up here, before any user can have patched the class.
_OUR_METHODS = {name: getattr(ReplayBuffer, name) for name in ("sample", "update", "update_priority")}
_CHECK_UPDATE: dict[str, Callable[[BufferInternals, Any, Any], Change]] = {
    "update": BufferInternals.check_value_update,
    "update_priority": BufferInternals.check_priority_update,
}


class Mixer(WatchesNames):
    """Several buffers that act as one. `add` goes to the first, and each batch is shared out among all by `ratios`.

    A sample's int64 `source` says which buffer each entry came from, and the entries come in that order. If a buffer
    cannot give its share, the others make up for it, so a batch is always full. Where the buffers' keys differ, `keys`
    chooses what to sample. A sample's `index` is the Mixer's own: hand it back to the Mixer's `update_priority` and
    `update`, which find each row's buffer. Samples are put on the first buffer's device.
    """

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

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """Adds to the first buffer."""
        self._buffers[0].add(steps, error)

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

    def can_sample(self, batch_size: int) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        return self._fb_shares(check_int("batch_size", batch_size)) is not None

    def sample(self, batch_size: int) -> TensorDictBase:
        """Draws exactly `batch_size` entries. Each buffer normalises the `weight` of its own entries."""
        leaves = self._sample(batch_size)
        return to_tensordict(leaves, leaves["index"].shape, self._buffers[0]._fb_internals.device)

    def sample_numpy(self, batch_size: int) -> dict[str, Any]:
        """Draws a sample as plain nested dicts of numpy arrays."""
        return as_arrays(self._sample(batch_size))

    def _sample(self, batch_size: int) -> dict[Key, Tensor]:
        shares = self._fb_shares(check_int("batch_size", batch_size))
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
            leaves = self._sample_all(counts, through_overrides=overridden)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            if not overridden:
                raise
            leaves = self._sample_all(counts, through_overrides=False)
            warnings.warn(f"Mixer cannot use what its buffers' own `sample` gives, and skips it: {error}", stacklevel=3)
        self._owed = remainders
        return leaves

    def _sample_all(self, counts: list[int], through_overrides: bool) -> dict[Key, Tensor]:
        sources = [source for source, count in enumerate(counts) if count]
        samples = joining.pad_to_one_length([self._sample_one(i, counts[i], through_overrides) for i in sources])
        for source, sample in zip(sources[1:], samples[1:]):
            for key in (*samples[0], *sample):
                expected, found = _describe(samples[0].get(key)), _describe(sample.get(key))
                if expected != found:
                    raise ValueError(
                        f"{key!r} is {expected} in buffer {sources[0]} but {found} in buffer {source}; store it alike, "
                        "or give the Mixer the keys to sample"
                    )
        return joining.concatenate(samples)

    def _sample_one(self, source: int, count: int, through_overrides: bool) -> dict[Key, Tensor]:
        buffer = self._buffers[source]
        leaves = flatten(buffer.sample(count)) if through_overrides else buffer._fb_internals.sample(count)
        if self._keys is not None:
            for wanted in self._keys:
                if wanted != "source" and not keys_under(leaves, wanted):
                    raise ValueError(f"keys names {wanted!r}, but buffer {source} has only {list(leaves)}")
            kept = [*self._keys, "index", "weight"]
            if leaves["index"].ndim == 2:
                kept += ["mask", "is_first"]
            leaves = {key: leaves[key] for top in kept for key in keys_under(leaves, top)}
        refuse_keys("Mixer", leaves, ("source",))
        leaves["source"] = torch.full_like(leaves["index"], source)
        # A Mixer's indices are negative, so that no plain buffer takes them by mistake.
        leaves["index"] = ~joining.joint_index(leaves["index"], source, len(self._buffers))
        return to_device(leaves, self._buffers[0]._fb_internals.device or CPU)

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities as `ReplayBuffer.update_priority` does, for the `index` of this Mixer's samples."""
        index = argument_checks.check_index(index, 2)
        errors = argument_checks.check_errors(error, len(index))
        self._update_all("update_priority", index, lambda entries: errors[entries])

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites stored keys as `ReplayBuffer.update` does, for the `index` of this Mixer's samples."""
        index = argument_checks.check_index(index, 2)
        leaves = argument_checks.check_values(values, index.shape)
        self._update_all("update", index, lambda entries: {key: leaf[entries] for key, leaf in leaves.items()})

    def _update_all(self, method: str, index: np.ndarray, values_of: Callable[[np.ndarray], Any]) -> None:
        """Has every buffer check its part of an update, and only then has each make it."""
        if (index >= 0).any():
            raise IndexError(f"index {index[index >= 0][0]} was never issued by a Mixer; pass its sample's 'index'")
        serials, sources = joining.split_index(~index, len(self._buffers))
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

    def _fb_get_state(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "owed": self._owed}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.ratios, self._owed = state["ratios"], state["owed"]

    def __repr__(self) -> str:
        return f"Mixer({list(self._buffers)}, {list(self._ratios)})"


def _overrides(buffer: ReplayBuffer, method: str) -> bool:
    return not is_not_overridden(buffer, method, _OUR_METHODS[method])


def _describe(leaf: Tensor | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype} of shape {list(leaf.shape[1:])}"
