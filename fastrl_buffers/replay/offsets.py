"""Offsets: the unit that reads each key at its own steps, as policies with a history and action chunks need."""

import copy
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise, permutations
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_float, check_int, check_keys
from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import Field, Key, key_of, key_path, keys_under
from ..core.settings import KeptSetting, Setting
from ..core.spec import Spec
from ..core.steps import refuse_keys
from ..kernels.memory import handles_of
from ..kernels.sampling import choose_offsets
from ..storage.windows import zero_padding
from .parts import State
from .row_reader import ADDED_TO_ROWS, Steps
from .units import MOST_STEPS, Unit

_Offsets = float | tuple[float, ...]  # Whole steps, or seconds.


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
        seconds: Whether the offsets are times. Each buffer rounds them to the nearest of its own steps, by the `fps`
            of what it is fed. Its `unit` is then a copy of this one that has that `fps`.
        fps: With `seconds`, the steps in a second, for rows that come without a rate.
    """

    offsets = KeptSetting(lambda self: dict(self._offsets))
    pad = Setting(check_bool, fixed=True)
    seconds = Setting(check_bool, fixed=True)
    fps = KeptSetting("_fps")
    adds = ("mask",)
    reads_by_key = True

    def __init__(
        self,
        offsets: Mapping[Any, float | Iterable[float]],
        *,
        pad: bool = True,
        seconds: bool = False,
        fps: float | None = None,
    ) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(f"offsets must map keys to steps, as in {{'obs': [-1, 0], 'action': 0}}, not {offsets!r}")
        keys = check_keys("the keys of offsets", list(offsets))
        self.pad, self.seconds = pad, seconds
        self._offsets = {key: _check_offsets(key, own, self.seconds) for key, own in zip(keys, offsets.values())}
        for key, other in permutations(keys, 2):
            if keys_under([key], other):
                raise ValueError(f"offsets names both {other!r} and {key!r}, which is part of it; name each leaf once")
        if fps is not None and not seconds:
            raise ValueError("fps turns times into steps, so it needs seconds=True; pass that, or leave fps out")
        self._fb_find_steps(None if fps is None else check_float("fps", fps, 1e-9))

    def _fb_find_steps(self, fps: float | None) -> None:
        """Times have no steps until their rate is known."""
        self._fps = fps
        self._steps: dict[Key, np.ndarray] = {}
        if fps is not None or not self.seconds:
            self._steps = {key: _nearest_steps(offsets, fps or 1) for key, offsets in self._offsets.items()}
        every_step = np.hstack([0, *self._steps.values()])
        self._before, self._length = -int(every_step.min()), int(every_step.max()) + 1
        if self._before + self._length > MOST_STEPS:
            raise ValueError(f"offsets must span at most {MOST_STEPS:,} steps, not {self._before + self._length:,}")
        super().__init__(self._length, pad=self.pad, history=0 if self.pad else self._before)

    def accept(self, spec: Spec) -> None:
        if self._fps is not None and spec.fps is not None and not np.isclose(spec.fps, self._fps, rtol=1e-6, atol=0):
            raise ValueError(
                f"these rows have fps={spec.fps:g}, but the buffer's Offsets reads seconds at fps={self._fps:g}; give "
                "each rate a buffer of its own, with an Offsets that has no fps, and join them in a Mixer"
            )

    def _fb_at_rate(self, fps: float | None) -> Self:
        if self._steps or fps is None:
            return self
        twin = copy.copy(self)
        twin._fb_find_steps(float(fps))  # noqa: SLF001
        return twin

    def _fb_require_rate(self) -> None:
        if not self._steps:
            raise ValueError(
                "Offsets has seconds=True, but the rows come without an fps; give their reader fps=, or say it in the "
                "unit, as in Offsets(offsets, seconds=True, fps=30)"
            )

    def _fb_fixed_arguments(self) -> State:
        """Times are marked within the offsets, so that they never pass for the steps of an entry without `seconds`."""
        unit = ["seconds"] if self.seconds else []
        offsets = [[list(key_path(key)), np.array(own).tolist(), *unit] for key, own in self._offsets.items()]
        return {"offsets": sorted(offsets), "pad": self.pad} | ({} if self._fps is None else {"fps": self._fps})

    @staticmethod
    def _fb_offsets_in(entry: State) -> State:
        """Returns the arguments `offsets` and `seconds` of a manifest's entry."""
        offsets = {key_of(path): own for path, own, *_ in entry["offsets"]}
        return {"offsets": offsets, "seconds": entry["offsets"][0][2:] == ["seconds"]}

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
        named = {top: steps for top, steps in self._steps.items() if keys_under(layout.keys, top)}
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
            own = serials[first * count : stop * count].reshape(count, *shape)
            leaves |= rows.table.read_into(own, layout, steps.into) if steps.into else rows.table.read(own, layout)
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
        offsets = {key: _brief(own) for key, own in self._offsets.items()}
        options = ", pad=False" * (not self.pad) + ", seconds=True" * self.seconds
        return f"{type(self).__name__}({offsets}{options}{'' if self._fps is None else f', fps={self._fps:g}'})"


def _check_offsets(key: Key, steps: Any, seconds: bool) -> _Offsets:
    name = f"the offset of {key!r}"

    def check(offset: Any) -> float:
        if seconds:
            return check_float(name, offset, -MOST_STEPS, MOST_STEPS)
        if isinstance(offset, float) and not offset.is_integer():
            raise TypeError(f"{name} must be an integer, not {offset!r}; for times, pass seconds=True")
        return check_int(name, offset, -MOST_STEPS, MOST_STEPS)

    if isinstance(steps, np.ndarray | Tensor):
        steps = steps.tolist()
    if isinstance(steps, Mapping):
        raise TypeError(f"{name} must be steps, not a mapping; name a nested key by a tuple, as in ('obs', 'state')")
    if not isinstance(steps, Iterable):
        return check(steps)
    checked = tuple(map(check, islice(steps, MOST_STEPS + 1)))
    if not 0 < len(checked) <= MOST_STEPS:
        raise ValueError(
            f"offsets must give {key!r} from 1 to {MOST_STEPS:,} steps; leave out a key that is not wanted"
        )
    return checked


def _nearest_steps(offsets: _Offsets, fps: float) -> np.ndarray:
    """A time that lies halfway, to within a float32's rounding, goes to the step that is further from the start."""
    exact = np.array(offsets, np.float64) * fps
    return np.array(np.trunc(exact + np.copysign(0.5001, exact)).clip(-(2**40), 2**40), np.int64)


def _brief(steps: Any) -> float | range | list[float]:
    if not isinstance(steps, tuple):
        return steps
    if isinstance(steps[0], float):
        return [round(time, 6) for time in steps]
    run = range(steps[0], steps[-1] + 1)
    return run if len(steps) > 3 and tuple(run) == steps else list(steps)
