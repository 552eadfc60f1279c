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
from ..core.settings import Setting, WatchesNames, or_none
from ..core.steps import refuse_keys
from ..storage.windows import of_one_length
from . import indices
from .buffer import ReplayBuffer
from .device_transfer import deliver

_METHODS = {name: getattr(ReplayBuffer, name) for name in ("sample", "update", "update_priority")}  # Before any patch.


class Mixer(WatchesNames):
    """Acts as one buffer: adds go to the first, and each sample is shared out by `ratios`.

    A sample's int64 `source` says which buffer each entry came from, and they come in that order. The
    share of a buffer that cannot sample goes to the others, so a batch is always full. `keys` chooses
    what to sample where the buffers' keys differ. Indices are the Mixer's own, and find their buffer in
    `update_priority` and `update`. Samples are put on the first buffer's device.
    """

    def __init__(
        self, buffers: Sequence[ReplayBuffer], ratios: Sequence[float], *, keys: Iterable[Key] | None = None
    ) -> None:
        if not (isinstance(buffers, list | tuple) and buffers and all(isinstance(b, ReplayBuffer) for b in buffers)):
            raise TypeError("buffers must be a list of one or more ReplayBuffers")
        if len({buffer.unit and buffer.unit._start for buffer in buffers}) > 1:
            raise ValueError("buffers must all give rows, or all sequences with one burn_in; give them alike units")
        self._buffers, self._keys = tuple(buffers), None if keys is None else check_keys("keys", keys)
        self.ratios, self._owed = ratios, np.zeros(len(buffers))

    buffers = Setting("_buffers", shared=True)
    keys = Setting("_keys", or_none(check_keys))
    capacity = property(lambda self: sum(buffer.capacity for buffer in self._buffers), doc="That of all buffers.")

    @property
    def ratios(self) -> Sequence[float]:
        """Each buffer's share, in any scale. They can be set at any time."""
        return self._ratios

    @ratios.setter
    def ratios(self, ratios: Sequence[float]) -> None:
        given = tuple(check_float("ratios", ratio) for ratio in ratios) if isinstance(ratios, Iterable) else ()
        if len(given) != len(self._buffers) or not any(given):
            raise ValueError(f"ratios must be {len(self._buffers)} numbers, one for each buffer and not all 0")
        self._ratios = given

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """Adds to the first buffer."""
        self._buffers[0].add(steps, error)

    def _shares(self, batch_size: int) -> tuple[list[int], np.ndarray] | None:
        """Each buffer's count, and the fractions that it is owed afterwards, so that rounding favours none."""
        ratios = np.array(self._ratios)
        while ratios.any():
            due = batch_size * ratios / ratios.sum()
            counts = np.floor(due + 1e-9).astype(np.int64)
            owed = np.where(due - counts > 1e-9, self._owed + due - counts, -np.inf)
            counts[np.argsort(-owed, kind="stable")[: batch_size - counts.sum()]] += 1
            unable = [i for i, count in enumerate(counts.tolist()) if count and not self._buffers[i].can_sample(count)]
            if not unable:
                return counts.tolist(), self._owed + due - counts
            ratios[min(unable, key=lambda i: len(self._buffers[i]))] = 0
        return None

    def can_sample(self, batch_size: int) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        return self._shares(check_int("batch_size", batch_size)) is not None

    def sample(self, batch_size: int) -> TensorDictBase:
        """Exactly `batch_size` entries. Each buffer's `weight` is normalised by itself."""
        leaves = self._sample(batch_size)
        return to_tensordict(leaves, leaves["index"].shape, self._buffers[0]._device)

    def sample_numpy(self, batch_size: int) -> dict[str, Any]:
        """A sample as plain nested dicts of numpy arrays."""
        return as_arrays(self._sample(batch_size))

    def _sample(self, batch_size: int) -> dict[Key, Tensor]:
        shares = self._shares(check_int("batch_size", batch_size))
        if shares is None:
            reasons = [f"buffer {i}: {self._buffers[i]._obstacle()}" for i, ratio in enumerate(self._ratios) if ratio]
            raise ValueError(
                f"cannot sample batch_size={batch_size}: no buffer with a ratio above 0 can give its share "
                f"({'. '.join(reasons)})"
            )
        overridden = not all(_inherits(buffer, "sample") for buffer in self._buffers)
        try:
            leaves = self._joined(shares[0], overridden)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            if not overridden:
                raise
            leaves = self._joined(shares[0], False)
            warnings.warn(f"Mixer cannot use what its buffers' own `sample` gives, and skips it: {error}", stacklevel=3)
        self._owed = shares[1]
        return leaves

    def _joined(self, counts: list[int], through_overrides: bool) -> dict[Key, Tensor]:
        parts = {i: self._part(i, count, through_overrides) for i, count in enumerate(counts) if count}
        parts = dict(zip(parts, of_one_length(list(parts.values()))))
        (first, model), *others = parts.items()
        for i, part in others:
            for key in (*model, *part):
                kinds = [_kind(leaves.get(key)) for leaves in (model, part)]
                if kinds[0] != kinds[1]:
                    raise ValueError(
                        f"{key!r} is {kinds[0]} in buffer {first} but {kinds[1]} in buffer {i}; store it alike, "
                        "or give the Mixer the keys to sample"
                    )
        return {key: torch.cat([part[key] for part in parts.values()]) for key in model}

    def _part(self, source: int, count: int, through_overrides: bool) -> dict[Key, Tensor]:
        buffer = self._buffers[source]
        leaves = flatten(buffer.sample(count)) if through_overrides else buffer._sample(count)
        if self._keys is not None:
            for wanted in self._keys:
                if wanted != "source" and not keys_under(leaves, wanted):
                    raise ValueError(f"keys names {wanted!r}, but buffer {source} has only {list(leaves)}")
            added = ("index", "weight", *(("mask", "is_first") if leaves["index"].ndim == 2 else ()))
            leaves = {key: leaves[key] for top in (*self._keys, *added) for key in keys_under(leaves, top)}
        refuse_keys("Mixer", leaves, ("source",))
        leaves["source"] = torch.full_like(leaves["index"], source)
        leaves["index"] = ~(leaves["index"] * len(self._buffers) + source)  # Negative, so no plain buffer takes it.
        return deliver(leaves, self._buffers[0]._device or CPU)

    def _route(self, method: str, index: np.ndarray, values: Callable[[np.ndarray], Any]) -> None:
        """Has each buffer check its part of an update, and only then make it."""
        if (index >= 0).any():
            raise IndexError(f"index {index[index >= 0][0]} was never issued by a Mixer; pass its sample's 'index'")
        serials, sources = np.divmod(~index, len(self._buffers))
        owners = sources if index.ndim == 1 else sources.max(1, initial=0)
        changes: list[Callable[[], None]] = []
        for i, buffer in enumerate(self._buffers):
            if len(at := np.flatnonzero(owners == i)):
                part = serials[at], values(at)
                change = buffer._priority_update(*part) if method == "update_priority" else buffer._value_update(*part)
                if _inherits(buffer, method):
                    changes.append(partial(buffer._change, change))
                else:
                    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in part]
                    changes.append(partial(getattr(buffer, method), *tensors))
        for make in changes:
            make()

    def update_priority(self, index: Any, error: Any) -> None:
        """As a buffer's, for the `index` of this Mixer's samples."""
        given = indices.integers(index, 2)
        self._route("update_priority", given, indices.errors(error, len(given)).__getitem__)

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """As a buffer's, for the `index` of this Mixer's samples."""
        given = indices.integers(index, 2)
        leaves = indices.values_for(values, given.shape)
        self._route("update", given, lambda at: {key: leaf[at] for key, leaf in leaves.items()})

    def _get_state(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "owed": self._owed}

    def _reset(self, state: dict[str, Any]) -> None:
        self.ratios, self._owed = state["ratios"], state["owed"]

    def __repr__(self) -> str:
        return f"Mixer({list(self._buffers)}, {list(self._ratios)})"


def _inherits(buffer: ReplayBuffer, method: str) -> bool:
    return is_not_overridden(buffer, method, _METHODS[method])


def _kind(leaf: Tensor | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype} of shape {list(leaf.shape[1:])}"
