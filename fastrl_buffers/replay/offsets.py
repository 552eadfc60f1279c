"""Offsets: the unit that reads each key at its own steps, as policies with a history and action chunks need."""

from collections.abc import Iterable, Mapping
from itertools import islice, pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_int, check_keys
from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import Field, Key, key_path, keys_under
from ..core.settings import KeptSetting, Setting
from ..core.steps import refuse_keys
from ..kernels.memory import handles_of
from ..kernels.sampling import choose_offsets
from ..storage.windows import zero_padding
from .parts import State
from .row_reader import ADDED_TO_ROWS, Steps
from .units import MOST_STEPS, Unit

_Offsets = int | tuple[int, ...]


class _Parts(NamedTuple):
    """What is read for the named keys. `places` and `bounds` are as in `choose_offsets`."""

    layouts: list[tuple[Layout, tuple[int, ...]]]  # The leaves of each, and the shape of its steps: `()` or `(time,)`.
    added: Layout
    places: np.ndarray
    bounds: np.ndarray


class Offsets(Unit):
    """Samples only the keys that are named, each at its own steps from the start, within the start's episode.

    A sample's batch size is `[batch]`, and its `index` and `weight` are the start's. `("mask", *key)` marks the real
    steps of each key as it was named. Padding repeats the nearest real step, with reward 0.

    Args:
        offsets: For each key, or top of nested keys, its steps: a list or range gives `[batch, time, ...]`, and an int
            `[batch, ...]`. An example is `{"obs": [-1, 0], "action": range(16), "reward": 0}`.
        pad: Make every row eligible at once. Without it, only starts that need no padding are drawn.
    """

    offsets = KeptSetting(lambda self: dict(self._offsets))
    pad = Setting(check_bool, fixed=True)
    adds = ("mask",)
    reads_by_key = True

    def __init__(self, offsets: Mapping[Any, int | Iterable[int]], *, pad: bool = True) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(f"offsets must map keys to steps, as in {{'obs': [-1, 0], 'action': 0}}, not {offsets!r}")
        keys = check_keys("the keys of offsets", list(offsets))
        self._offsets = {key: _check_steps(key, steps) for key, steps in zip(keys, offsets.values())}
        self.pad = pad
        for key, other in permutations(keys, 2):
            if keys_under([key], other):
                raise ValueError(f"offsets names both {other!r} and {key!r}, which is part of it; name each leaf once")
        every_step = np.hstack([0, *self._offsets.values()])
        self._before, self._length = -int(every_step.min()), int(every_step.max()) + 1
        if self._before + self._length > MOST_STEPS:
            raise ValueError(f"offsets must span at most {MOST_STEPS:,} steps, not {self._before + self._length:,}")
        super().__init__(self._length, pad=self.pad, history=0 if pad else self._before)

    def _fb_fixed_arguments(self) -> State:
        offsets = [[list(key_path(key)), np.array(steps).tolist()] for key, steps in self._offsets.items()]
        return {"offsets": sorted(offsets), "pad": self.pad}

    def check(self, layout: Layout) -> None:
        for key in self._offsets:
            if not keys_under(layout.keys, key):
                raise ValueError(f"Offsets names the key {key!r}, but the rows have only {list(layout.keys)}")
        refuse_keys("Offsets", self._offsets, ("mask",))

    def keys_needed(self, layout: Layout) -> list[Key]:
        return []

    def keys_offered(self, layout: Layout) -> list[Key]:
        return [key for top in self._offsets for key in keys_under(layout.keys, top)]

    def prepare(self, layout: Layout) -> _Parts:
        named = {top: np.array(steps) for top, steps in self._offsets.items() if keys_under(layout.keys, top)}
        masks: dict[Key, Field] = {("mask", *key_path(top)): Field(torch.bool, named[top].shape) for top in named}
        return _Parts(
            [(layout.select(keys_under(layout.keys, top)), steps.shape) for top, steps in named.items()],
            Layout(masks | ADDED_TO_ROWS),
            self._before + np.hstack([np.empty(0, np.int64), *named.values()]),
            np.cumsum([0, *(steps.size for steps in named.values())]),
        )

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        rows, starts = steps.reader, steps.starts
        layouts, added, places, bounds = rows.parts
        count = len(starts)
        serials, tensors = np.empty(count * len(places), np.int64), added.empty((count,))
        window = self._before, self._length, places, bounds
        is_padded = choose_offsets(
            handles_of(tensors), rows.links, steps.oldest, starts, steps.weights, *window, serials
        )
        leaves: dict[Key, Tensor] = {}
        for (layout, shape), (first, stop) in zip(layouts, pairwise(bounds.tolist())):
            leaves |= rows.table.read(serials[first * count : stop * count].reshape(count, *shape), layout)
        leaves.update(zip(added.keys, tensors))
        if is_padded:
            zero_padding(leaves)
        return leaves

    def read_on_device(self, steps: Steps) -> dict[Key, Tensor]:
        rows, starts = steps.reader, steps.starts
        layouts, added, places, bounds = rows.parts
        serials, behind, ahead = rows.windows_on_device(steps.oldest, starts, self._before, self._length)
        wanted = send(places - self._before, rows.layout.device)
        real = wanted.minimum(ahead) if behind is None else wanted.minimum(ahead).maximum(-behind)
        serials, is_real = serials.gather(1, real + self._before), real == wanted
        leaves: dict[Key, Tensor] = {}
        for (layout, shape), mask_key, (first, stop) in zip(layouts, added.keys, pairwise(bounds.tolist())):
            leaves |= rows.table.read(serials[:, first:stop].reshape(len(starts), *shape), layout)
            leaves[mask_key] = is_real[:, first:stop].reshape(len(starts), *shape).contiguous()
        zero_padding(leaves)
        return leaves

    def __repr__(self) -> str:
        offsets = {key: _brief(steps) for key, steps in self._offsets.items()}
        return f"{type(self).__name__}({offsets}{'' if self.pad else ', pad=False'})"


def _check_steps(key: Key, steps: Any) -> _Offsets:
    name = f"the offset of {key!r}"
    if isinstance(steps, np.ndarray | Tensor):
        steps = steps.tolist()
    if isinstance(steps, Mapping):
        raise TypeError(f"{name} must be steps, not a mapping; name a nested key by a tuple, as in ('obs', 'state')")
    if not isinstance(steps, Iterable):
        return check_int(name, steps, -MOST_STEPS, MOST_STEPS)
    checked = tuple(check_int(name, step, -MOST_STEPS, MOST_STEPS) for step in islice(steps, MOST_STEPS + 1))
    if not 0 < len(checked) <= MOST_STEPS:
        raise ValueError(
            f"offsets must give {key!r} from 1 to {MOST_STEPS:,} steps; leave out a key that is not wanted"
        )
    return checked


def _brief(steps: _Offsets) -> int | range | list[int]:
    if isinstance(steps, int):
        return steps
    run = range(steps[0], steps[-1] + 1)
    return run if len(steps) > 3 and tuple(run) == steps else list(steps)
