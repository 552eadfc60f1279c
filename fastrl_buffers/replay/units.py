"""Units say which rows may be drawn as starts, and what is read at each. They hold only settings.

The protocol, the underscored members of `Unit`, is private.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_int
from ..core.layout import Key, Layout
from ..core.settings import Setting, WatchesNames
from ..core.steps import refuse_keys
from ..kernels import links
from ..storage.windows import read_windows

if TYPE_CHECKING:
    from .ring import Ring


class Unit(WatchesNames):
    _cross = False  # Whether links lead from an episode's end into the next episode.
    _start: int | None = 0  # The place of the start in a sample's time dimension, if it has one.
    _least = 1  # The fewest rows in which a start can be eligible.
    _needs = "a row"  # What a start needs, for an error message.

    def _arguments(self) -> dict[str, Any]:
        """Those that it was built with, apart from functions."""
        raise NotImplementedError

    def _admit(self, layout: Layout) -> None:
        """Raises if rows of this layout cannot be read as this unit."""
        refuse_keys(type(self).__name__, layout.keys, ("mask", "is_first"))

    def _start_in(self, time: int) -> int:
        """The place of the start in an index of that many steps, which the caller may have sliced."""
        return 0

    def _mark(self, ring: "Ring", oldest: int, first: int, stop: int) -> np.ndarray:
        """Sets `ring.counts` for the new rows `first:stop`. Returns the older rows whose count changed."""
        raise NotImplementedError

    def _read(self, ring: "Ring", oldest: int, starts: np.ndarray, rng: np.random.Generator) -> dict[Key, Tensor]:
        """The leaves of a sample, with its `index`."""
        raise NotImplementedError


def read_steps(ring: "Ring", oldest: int, starts: np.ndarray, before: int, length: int) -> dict[Key, Tensor]:
    shape = len(starts), before + length
    rows, real, opening = np.empty(shape, np.int64), np.empty(shape, np.bool_), np.empty(shape, np.bool_)
    links.windows(ring.links, oldest, starts, before, rows, real, opening)
    leaves = read_windows(ring.table, rows, real, ring.layout)
    leaves["is_first"], leaves["index"] = torch.from_numpy(opening), torch.from_numpy(rows)
    return leaves


class Sequences(Unit):
    """Samples `[batch, burn_in + length]` consecutive steps of one lane, with `mask` and `is_first`.

    Args:
        length: The steps from the start on. A start is eligible once it has that many.
        burn_in: The steps before the start. Missing history is padded on the left.
        stride: A start lies at every `stride`-th step of an episode.
        cross_episodes: Go on from an episode's end into the lane's next one. A break is never crossed.
        pad: Make every start eligible at once, and pad what it lacks on the right.
        prioritize_ends: Let a start that is too late in its episode count for the last whole window.

    Padding repeats the nearest real step, with reward 0.
    """

    def __init__(
        self,
        length: int,
        *,
        burn_in: int = 0,
        stride: int = 1,
        cross_episodes: bool = False,
        pad: bool = False,
        prioritize_ends: bool = False,
    ) -> None:
        self._length, self._burn_in = check_int("length", length), check_int("burn_in", burn_in, 0)
        self._cross, self._start = check_bool("cross_episodes", cross_episodes), self._burn_in
        self._rule = (
            self._length,
            check_int("stride", stride),
            check_bool("pad", pad),
            check_bool("prioritize_ends", prioritize_ends),
        )
        if self._length + self._burn_in > 1_000_000:
            raise ValueError(f"length and burn_in must be at most 1,000,000 together, not {length} and {burn_in}")
        if cross_episodes and prioritize_ends:
            raise ValueError("prioritize_ends moves late starts, but with cross_episodes none is late; drop one")
        self._least = 1 if pad else self._length
        self._needs = f"{self._least} consecutive step(s) of one {'lane' if cross_episodes else 'episode'}"
        self._needs += f", from a multiple of stride={stride}" if stride > 1 else ""
        self._needs += "" if pad else " (or pad=True)"

    length = Setting("_length")
    burn_in = Setting("_burn_in")
    stride = Setting(lambda self: self._rule[1])
    cross_episodes = Setting(lambda self: self._arguments()["cross_episodes"])
    pad = Setting(lambda self: self._rule[2])
    prioritize_ends = Setting(lambda self: self._rule[3])

    def _start_in(self, time: int) -> int:
        if self._burn_in and time != self._length and time < self._burn_in + self._length:
            raise ValueError(
                f"index has {time} steps, so its starts cannot be told; pass a sample's 'index' whole, "
                f"or with just its burn_in={self._burn_in} steps cut off"
            )
        return 0 if time == self._length else self._burn_in

    def _mark(self, ring: "Ring", oldest: int, first: int, stop: int) -> np.ndarray:
        return links.mark_windows(ring.links, ring.counts, oldest, first, stop, self._rule)

    def _read(self, ring: "Ring", oldest: int, starts: np.ndarray, rng: np.random.Generator) -> dict[Key, Tensor]:
        return read_steps(ring, oldest, starts, self._burn_in, self._length)

    def _arguments(self) -> dict[str, Any]:
        length, stride, pad, ends = self._rule
        given = {"length": length, "burn_in": self._burn_in, "stride": stride, "cross_episodes": self._cross}
        return given | {"pad": pad, "prioritize_ends": ends}

    def __repr__(self) -> str:
        given = self._arguments() | {"length": None, "stride": self._rule[1] > 1 and self._rule[1]}
        return f"Sequences({self._length}{''.join(f', {name}={value}' for name, value in given.items() if value)})"


class Episodes(Unit):
    """Samples whole episodes of `min_length` steps or more, right-padded under `mask` to the batch's longest.

    An episode is whole from when its last step is added until its first step leaves the buffer.
    """

    def __init__(self, min_length: int = 1) -> None:
        self._least = check_int("min_length", min_length)
        self._needs = f"a whole episode, from step 0 to a flag, of at least {self._least} step(s)"

    min_length = Setting("_least")

    def _mark(self, ring: "Ring", oldest: int, first: int, stop: int) -> np.ndarray:
        return links.mark_episodes(ring.links, ring.counts, oldest, first, stop, self._least)

    def _read(self, ring: "Ring", oldest: int, starts: np.ndarray, rng: np.random.Generator) -> dict[Key, Tensor]:
        ahead = links.walk_all(ring.links, oldest, starts, np.full(len(starts), len(ring.links)))[1]
        return read_steps(ring, oldest, starts, 0, int(ahead.max()) + 1)

    def _arguments(self) -> dict[str, Any]:
        return {"min_length": self._least}

    def __repr__(self) -> str:
        return f"Episodes(min_length={self._least})"
