"""Units say what one entry of a sample is: `Unit`, and the two that give sequences of steps.

A sampler draws a row as the entry's start. The unit says which rows are eligible as starts, and reads the entry at
each. It holds only settings, so one may serve several buffers.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_int
from ..core.layout import Layout
from ..core.leaves import Key, as_tensors, flatten
from ..core.settings import Setting, saved_values
from ..core.spec import Spec
from ..core.steps import BOOL, refuse_keys, require_fields
from ..kernels.starts import StartRule
from .parts import Part, State
from .row_reader import Steps

MOST_STEPS = 1_000_000
SEQUENCE_KEYS = ("mask", "is_first")


class Unit(Part):
    """The base class of all units. Subclass it and write `read`:

        class Pairs(fb.Unit):
            adds = ("later_obs",)

            def read(self, steps):
                later, _ = steps.shift(steps.starts, 10)
                return steps.read(steps.starts) | {"later_obs": steps.read(later, ["obs"])["obs"]}

    The arguments say which rows are eligible as starts. By default, all are.

    Args:
        length: How many steps from the start on the buffer must hold.
        history: How many steps before the start it must hold. It goes only with `length`.
        whole_episodes: Whether a start is the first step of a whole episode, of `length` steps or more.

    The others are as in Sequences. With `state_dict()` and `load_state_dict(state)`, a unit's state is in checkpoints.

    Attributes:
        adds: The keys that `read` gives besides the stored ones, `index` and `weight`.
        start_step: If samples are sequences `[batch, time]`, the start's place in time. Otherwise None.
    """

    adds: tuple[str, ...] = ()
    start_step: int | None = None
    reads_by_key: bool = False  # Whether it reads small keys at many more steps than large ones.
    # A method `(steps)` that does without links on the host, and leaves out `index` and `weight`. With it, a
    # simulator's steps go in without a wait for the device. Every row must be eligible.
    read_on_device: Callable[..., dict[Key, Tensor]] | None = None
    _fb_bootstraps = False  # Whether its entries are transitions, so that no dead end may be a start.
    _fb_rule: Mapping[str, Any] = {"length": 1}  # The constructor's arguments, by their names in a `StartRule`.

    def __init__(
        self,
        length: int = 1,
        *,
        history: int = 0,
        stride: int = 1,
        cross_episodes: bool = False,
        pad: bool = False,
        prioritize_ends: bool = False,
        whole_episodes: bool = False,
    ) -> None:
        self._fb_rule = {
            "length": check_int("length", length),
            "stride": check_int("stride", stride),
            "pad": check_bool("pad", pad),
            "prioritize_ends": check_bool("prioritize_ends", prioritize_ends),
            "whole_episodes": check_bool("whole_episodes", whole_episodes),
            "history": check_int("history", history, 0),
            "cross_episodes": check_bool("cross_episodes", cross_episodes),
        }
        if cross_episodes and prioritize_ends:
            raise ValueError("prioritize_ends moves late starts, but with cross_episodes none is late; drop one")
        others = stride > 1 or cross_episodes or pad or prioritize_ends
        if bool(history) + bool(whole_episodes) + bool(others) > 1:
            raise ValueError("history and whole_episodes each go only with length; leave out the other arguments")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        nearest = next(vars(base) for base in cls.__mro__ if vars(base).keys() & {"read", "read_on_device"})
        if "read_on_device" not in nearest:  # An inherited one would be called in the place of this class's `read`.
            cls.read_on_device = None

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        """Returns the sample, with an entry for each of `steps.starts`. The buffer adds `index` and `weight`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(steps)")

    def check(self, layout: Layout) -> None:
        """Raises if rows of this layout cannot be read as this unit. It runs before a buffer takes its first."""
        if self.start_step is None:
            refuse_keys(type(self).__name__, layout.keys, self.adds)
        else:  # A sequence has its own `is_first` in the place of the rows'.
            refuse_keys(type(self).__name__, layout.keys, [key for key in ("mask", *self.adds) if key != "is_first"])
            require_fields(type(self).__name__, layout, {"is_first": BOOL})

    def accept(self, spec: Spec) -> None:
        """Hears what stream the buffer is fed. It may refuse that by raising."""

    def sample_spec(self, spec: Spec) -> Spec:
        """Returns the spec of its samples, given that of the rows which are drawn."""
        kind = None if self.start_step is None else "sequences"
        return spec.replace(kind=kind, observation_space=None, action_space=None)

    def keys_offered(self, layout: Layout) -> list[Key]:
        """Returns those of the stored keys that a sample may have."""
        return list(layout.keys)

    def keys_needed(self, layout: Layout) -> list[Key]:
        """Returns the stored keys that `read` needs, even where a sample's `keys` leave them out."""
        return list(layout.keys)

    def prepare(self, layout: Layout) -> Any:
        """Returns what `read` finds as `steps.reader.parts` when it reads these keys. It is worked out once."""

    @property
    def start_rule(self) -> StartRule:
        """Which rows are eligible as starts: the constructor's arguments, under their names."""
        return StartRule(**self._fb_rule)

    def _fb_at_rate(self, fps: float | None) -> Self:
        """Returns the unit that a buffer keeps for rows of this rate. It is this one, unless it counts in seconds."""
        return self

    def _fb_require_rate(self) -> None:
        """Raises if it counts in seconds, and has no rate."""

    def _fb_outline(self) -> State:
        return {"starts": self.start_rule._asdict(), "start_step": self.start_step}


def requirement_of(unit: Unit) -> str:
    """For an error: what the buffer must hold for a start to be eligible."""
    rule = unit.start_rule
    if rule.whole_episodes:
        return f"a whole episode, from step 0 to a flag, of at least {rule.length} step(s)"
    text = f"{rule.least_rows} consecutive step(s) of one {'lane' if rule.cross_episodes else 'episode'}"
    if rule.stride > 1:
        text += f", from a multiple of stride={rule.stride}"
    return f"{text} (or pad=True)" if hasattr(unit, "pad") and not rule.pad else text


def require_capacity(unit: Unit | None, capacity: int) -> None:
    if unit and unit.start_rule.least_rows > capacity:
        raise ValueError(f"capacity={capacity} is too small for {unit}, which needs {requirement_of(unit)}")


def find_start(unit: Unit, steps: int, fewest_sampled: int) -> int:
    """Returns the place of the start in an `index` of that many steps. That of Sequences may lack its burn-in."""
    before = unit.start_step or 0
    is_sequences = isinstance(unit, Sequences)
    if not before or steps >= (before + unit.start_rule.length if is_sequences else max(fewest_sampled, before + 1)):
        return before
    if is_sequences and steps == unit.start_rule.length:
        return 0
    also = f", or with just its burn_in={before} steps cut off" if is_sequences else ""
    raise ValueError(f"index has {steps} steps, so its starts cannot be told; pass a sample's 'index' whole{also}")


def dimensions_under(unit: Unit | None) -> int:
    """Returns how many dimensions a sample's `index` has under this unit: `[batch]`, or `[batch, time]`."""
    return 1 if unit is None or unit.start_step is None else 2


def checked_entries(unit: Unit, steps: Steps) -> dict[Key, Tensor]:
    """Returns what a user's unit reads, as tensors with an `index` and a `weight`."""
    name, result, count = f"{type(unit).__name__}.read", unit.read(steps), len(steps.starts)
    if not isinstance(result, Mapping):
        raise TypeError(f"{name} must return a dict of tensors or a TensorDict, not {type(result).__name__}")
    leaves = as_tensors(flatten(result))
    index = leaves.setdefault("index", torch.from_numpy(steps.starts))
    if index.ndim != dimensions_under(unit) or len(index) != count or index.dtype is not torch.int64:
        raise ValueError(
            f"{name} gave an 'index' of {index.dtype} {list(index.shape)} for {count} starts. A unit that gives "
            "sequences [batch, time] sets start_step, and gives each step's int64 index; any other leaves both out"
        )
    place = unit.start_step
    if place is not None and not (place < index.shape[1] and np.array_equal(index[:, place].cpu(), steps.starts)):
        raise ValueError(f"{name} gave an 'index' whose step {place} is not the start; set start_step to its place")
    weights = torch.from_numpy(steps.weights)
    leaves.setdefault("weight", weights if index.ndim == 1 else weights[:, None].repeat(1, index.shape[1]))
    for key, leaf in leaves.items():
        if leaf.shape[: index.ndim] != index.shape:
            raise ValueError(f"{name} gave {key!r} the shape {list(leaf.shape)}, which must begin {list(index.shape)}")
    return leaves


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

    length = Setting(check_int, fixed=True, saved=True)
    burn_in = Setting(lambda name, value: check_int(name, value, 0), fixed=True, saved=True)
    stride = Setting(check_int, fixed=True, saved=True)
    cross_episodes = Setting(check_bool, fixed=True, saved=True)
    pad = Setting(check_bool, fixed=True, saved=True)
    prioritize_ends = Setting(check_bool, fixed=True, saved=True)
    adds = SEQUENCE_KEYS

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
        super().__init__(length, stride=stride, cross_episodes=cross_episodes, pad=pad, prioritize_ends=prioritize_ends)
        self.length, self.burn_in, self.stride = length, burn_in, stride
        self.cross_episodes, self.pad, self.prioritize_ends = cross_episodes, pad, prioritize_ends
        self.start_step = self.burn_in
        if self.length + self.burn_in > MOST_STEPS:
            raise ValueError(f"length and burn_in must be at most {MOST_STEPS:,} together, not {length} and {burn_in}")

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        return steps.sequences(self.burn_in, self.length)

    def keys_needed(self, layout: Layout) -> list[Key]:
        return []

    def sample_spec(self, spec: Spec) -> Spec:
        return spec.replace(kind="sequences")

    def __repr__(self) -> str:
        defaults = saved_values(Sequences(self.length))
        changed = [f", {name}={value}" for name, value in saved_values(self).items() if value != defaults[name]]
        return f"{type(self).__name__}({self.length}{''.join(changed)})"


class Episodes(Unit):
    """Samples whole episodes of `min_length` steps or more. They are padded on the right to the batch's longest.

    An episode is whole from when its last step is added until its first step leaves the buffer. `mask` marks the
    real steps.
    """

    min_length = Setting(check_int, fixed=True, saved=True)
    adds = SEQUENCE_KEYS
    start_step = 0

    def __init__(self, min_length: int = 1) -> None:
        self.min_length = min_length
        super().__init__(min_length, whole_episodes=True)

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        reader = steps.reader
        _, steps_to_end = reader.shift(steps.oldest, steps.starts, reader.table.capacity)
        return steps.sequences(0, int(steps_to_end.max()) + 1)

    def keys_needed(self, layout: Layout) -> list[Key]:
        return []

    def sample_spec(self, spec: Spec) -> Spec:
        return spec.replace(kind="sequences")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(min_length={self.min_length})"
