"""Units say what one entry of a sample is, such as a sequence or an episode. A new unit subclasses `Unit`.

A sampler draws a row as the entry's start. The unit says which rows are eligible as starts, and reads the entry at
each. It holds only settings, so one may serve several buffers.
"""

from typing import Any

import numpy as np
from torch import Tensor

from ..core.checks import check_bool, check_int
from ..core.layout import Key, Layout
from ..core.setting_property import Setting
from ..core.steps import BOOL, refuse_keys, require_fields
from ..kernels.starts import StartRule
from .parts import BufferPart
from .row_reader import RowReader

MOST_STEPS = 1_000_000


class Unit(BufferPart):
    """What the rest of the package may ask of a unit.

    A unit is pickled with its buffer, by its attributes. Their names are therefore part of a stored format.
    """

    _fb_reads_by_key = False  # Whether it reads small keys at many more steps than large ones.

    @property
    def _fb_added_keys(self) -> tuple[Key, ...]:
        """The keys that it adds to a sample, besides `index` and `weight`."""
        return () if self._fb_start_step is None else ("mask", "is_first")

    @property
    def _fb_min_rows(self) -> int:
        """The fewest rows in which a start can be eligible."""
        raise NotImplementedError

    @property
    def _fb_start_step(self) -> int | None:
        """The place of the start in a sample's time dimension, or None if samples have no such dimension."""
        return 0

    @property
    def _fb_crosses_episodes(self) -> bool:
        """Whether an entry may go on from an episode's end into the lane's next episode."""
        return False

    def _fb_requirement(self) -> str:
        """For an error: what the buffer must hold for a start to be eligible."""
        raise NotImplementedError

    def _fb_check_layout(self, layout: Layout) -> None:
        """Raises if rows of this layout cannot be read as this unit."""
        refuse_keys(type(self).__name__, layout.keys, ("mask",))
        require_fields(type(self).__name__, layout, {"is_first": BOOL})  # A sequence has its own in its place.

    def _fb_find_start(self, steps: int) -> int:
        """The place of the start in an `index` of that many steps, which the user may have sliced."""
        return 0

    def _fb_start_rule(self) -> StartRule:
        """Which rows are eligible as starts."""
        return StartRule(self._fb_min_rows)

    def _fb_keys_offered(self, layout: Layout) -> list[Key]:
        """Those of the stored keys that a sample may have."""
        return list(layout.keys)

    def _fb_keys_needed(self, layout: Layout) -> list[Key]:
        """Those of the stored keys whose values `_fb_read` uses, and that are therefore always read."""
        return []

    def _fb_parts(self, layout: Layout) -> Any:
        """What `_fb_read` finds as the `parts` of a reader of these keys. It is worked out once."""

    def _fb_read(
        self, rows: RowReader, oldest: int, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> dict[Key, Tensor]:
        """The leaves of the sample with these starts, with its `index`, and these `weights` as its `weight`."""
        raise NotImplementedError

    @property
    def _fb_cuts_on_device(self) -> bool:
        """Whether it has `_fb_read_on_device`. For that, every row must be eligible."""
        return False

    def _fb_read_on_device(self, rows: RowReader, oldest: int, starts: np.ndarray) -> dict[Key, Tensor]:
        """As `_fb_read` without `index` and `weight`, where the links only order each lane."""
        raise NotImplementedError


class Sequences(Unit):
    """Samples `[batch, burn_in + length]` consecutive steps of one lane, with `mask` and `is_first`.

    Args:
        length: How many steps are read from the start on. A start is eligible once the buffer holds that many.
        burn_in: How many steps are read before the start. Missing history is padded on the left.
        stride: Only every `stride`-th step of an episode is a start.
        cross_episodes: Go on from an episode's end into the lane's next episode. A break is never crossed.
        pad: Make every start eligible at once, and pad on the right where steps are missing.
        prioritize_ends: Draw an episode's last whole sequence more often: once more for each start that is too late
            for a whole sequence.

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
        self._length = check_int("length", length)
        self._burn_in = check_int("burn_in", burn_in, 0)
        self._cross = check_bool("cross_episodes", cross_episodes)
        self._rule = (  # Which starts are eligible, as the first fields of a `StartRule`.
            self._length,
            check_int("stride", stride),
            check_bool("pad", pad),
            check_bool("prioritize_ends", prioritize_ends),
        )
        if self._length + self._burn_in > MOST_STEPS:
            raise ValueError(f"length and burn_in must be at most {MOST_STEPS:,} together, not {length} and {burn_in}")
        if cross_episodes and prioritize_ends:
            raise ValueError("prioritize_ends moves late starts, but with cross_episodes none is late; drop one")

    length = Setting("_length")
    burn_in = Setting("_burn_in")
    stride = Setting(lambda self: self._rule[1])
    cross_episodes = Setting("_cross")
    pad = Setting(lambda self: self._rule[2])
    prioritize_ends = Setting(lambda self: self._rule[3])

    @property
    def _fb_min_rows(self) -> int:
        length, _, pad, _ = self._rule
        return 1 if pad else length

    @property
    def _fb_start_step(self) -> int:
        return self._burn_in

    @property
    def _fb_crosses_episodes(self) -> bool:
        return self._cross

    def _fb_arguments(self) -> dict[str, Any]:
        length, stride, pad, prioritize_ends = self._rule
        return {
            "length": length,
            "burn_in": self._burn_in,
            "stride": stride,
            "cross_episodes": self._cross,
            "pad": pad,
            "prioritize_ends": prioritize_ends,
        }

    def _fb_requirement(self) -> str:
        _, stride, pad, _ = self._rule
        text = f"{self._fb_min_rows} consecutive step(s) of one {'lane' if self._cross else 'episode'}"
        if stride > 1:
            text += f", from a multiple of stride={stride}"
        return text if pad else f"{text} (or pad=True)"

    def _fb_find_start(self, steps: int) -> int:
        if steps == self._length:
            return 0
        if self._burn_in and steps < self._burn_in + self._length:
            raise ValueError(
                f"index has {steps} steps, so its starts cannot be told; pass a sample's 'index' whole, "
                f"or with just its burn_in={self._burn_in} steps cut off"
            )
        return self._burn_in

    def _fb_start_rule(self) -> StartRule:
        return StartRule(*self._rule)

    def _fb_read(
        self, rows: RowReader, oldest: int, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> dict[Key, Tensor]:
        return rows.read_sequences(oldest, starts, weights, self._burn_in, self._length)

    def __repr__(self) -> str:
        defaults = Sequences(self._length)._fb_arguments()
        changed = [f", {name}={value}" for name, value in self._fb_arguments().items() if value != defaults[name]]
        return f"Sequences({self._length}{''.join(changed)})"


class Episodes(Unit):
    """Samples whole episodes of `min_length` steps or more. They are padded on the right to the batch's longest.

    An episode is whole from when its last step is added until its first step leaves the buffer. `mask` marks the
    real steps.
    """

    def __init__(self, min_length: int = 1) -> None:
        self._least = check_int("min_length", min_length)

    min_length = Setting("_least")

    @property
    def _fb_min_rows(self) -> int:
        return self._least

    def _fb_arguments(self) -> dict[str, Any]:
        return {"min_length": self._least}

    def _fb_requirement(self) -> str:
        return f"a whole episode, from step 0 to a flag, of at least {self._least} step(s)"

    def _fb_start_rule(self) -> StartRule:
        return StartRule(self._least, whole_episodes=True)

    def _fb_read(
        self, rows: RowReader, oldest: int, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> dict[Key, Tensor]:
        _, steps_to_end = rows.shift(oldest, starts, rows.table.capacity)
        return rows.read_sequences(oldest, starts, weights, 0, int(steps_to_end.max()) + 1)

    def __repr__(self) -> str:
        return f"Episodes(min_length={self._least})"
