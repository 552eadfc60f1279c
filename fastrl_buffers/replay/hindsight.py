"""Hindsight: the unit for hindsight experience replay (Andrychowicz et al., 2017). It relabels at sample time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_callable, check_float, check_int
from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import Field, Key, as_array, as_tensor, keys_under, put_rows, take_rows, to_tensordict
from ..core.settings import Setting, or_none
from ..core.spec import Spec
from ..core.steps import FLOAT, require_fields
from ..core.user_code import call_without_grad
from ..kernels.links import shift_within
from ..storage.serials import batches_of
from ..storage.windows import repad
from .parts import State
from .row_reader import Steps
from .units import SEQUENCE_KEYS, Unit

_ACHIEVED = ("next_obs", "achieved_goal")
_DESIRED = ("obs", "desired_goal")
_NEXT_DESIRED = ("next_obs", "desired_goal")
_ENDS_AT_GOALS = (
    "episodes end where they reach their goal, so a row that reaches a new goal must end too; give Hindsight "
    "compute_terminated(achieved, desired, info), or False if no end depends on the goal"
)
GoalFunction = Callable[[Any, Any, Any], Any]


def _check_strategy(name: str, value: Any) -> str:
    if value not in ("future", "final", "episode"):
        raise ValueError(f"{name} must be 'future', 'final' or 'episode', not {value!r}")
    return str(value)


class Hindsight(Unit):
    """Samples rows, and gives a share `ratio` of them a goal that their episode really achieved.

    The observations need the keys `achieved_goal` and `desired_goal`. The new goals come from `next_obs`, of those
    steps of the episode that the buffer holds so far.

    Args:
        compute_reward: A function `(achieved, desired, info)` of batches of tensors, which returns rewards `[n]`.
        compute_terminated: Such a function for `terminated`. An env that ends at its goal needs one, and is refused
            without. With False, the flag stays as it was stored, as suits ends that do not depend on the goal.
        strategy: Take the goal of a random step from this one on ("future"), of the last step ("final"), or of
            any step ("episode").
        ratio: The probability that a row is relabelled.
        length: Sample whole sequences `[batch, length]` as Sequences does, each with one goal. "future" then means
            from the sequence's last step on, and a step that becomes terminal ends the sequence's `mask`.
    """

    compute_reward = Setting(check_callable, fixed=True)
    compute_terminated = Setting(
        lambda name, value: value if value in (None, False) else check_callable(name, value), fixed=True
    )
    strategy = Setting(_check_strategy, fixed=True, saved=True)
    ratio = Setting(lambda name, value: check_float(name, value, 0, 1), fixed=True, saved=True)
    length = Setting(or_none(check_int), fixed=True, saved=True)

    def __init__(
        self,
        compute_reward: Callable[[Any, Any, Any], Any],
        *,
        compute_terminated: Callable[[Any, Any, Any], Any] | Literal[False] | None = None,
        strategy: Literal["future", "final", "episode"] = "future",
        ratio: float = 0.8,
        length: int | None = None,
    ) -> None:
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        self.strategy, self.ratio, self.length = strategy, ratio, length
        super().__init__(self.length or 1)
        self.adds, self.start_step = ((), None) if length is None else (SEQUENCE_KEYS, 0)
        self._fb_bootstraps = length is None

    def _fb_fixed_arguments(self) -> State:
        return super()._fb_fixed_arguments() | {"has_compute_terminated": callable(self.compute_terminated)}

    def sample_spec(self, spec: Spec) -> Spec:
        return spec.replace(kind="steps" if self.length is None else "sequences")

    def check(self, layout: Layout) -> None:
        super().check(layout)
        for goal in (_ACHIEVED, _DESIRED, _NEXT_DESIRED):
            if not _goal_fields(layout, goal):
                raise ValueError(f"Hindsight needs the key {goal!r}, but the rows have only {list(layout.keys)}")
            if _goal_fields(layout, goal) != _goal_fields(layout, _ACHIEVED):
                raise ValueError(f"Hindsight needs {goal!r} in the dtype and shape of {_ACHIEVED!r}; make them alike")
        if not layout.has("reward"):
            raise ValueError(f"Hindsight needs the key 'reward', but the rows have only {list(layout.keys)}")
        require_fields("Hindsight", layout, {"reward": FLOAT}, per_signal=())

    def keys_needed(self, layout: Layout) -> list[Key]:
        tops = _ACHIEVED, _DESIRED, _NEXT_DESIRED, "info", "reward", "terminated"
        return [key for top in tops for key in keys_under(layout.keys, top)]

    def prepare(self, layout: Layout) -> "_Parts":
        goals = [keys_under(layout.keys, top) for top in (_ACHIEVED, _NEXT_DESIRED, "info")]
        inputs = layout.select(key for keys in goals for key in keys)
        ends = layout.select([*inputs.keys, "reward"])
        return _Parts(layout.select(goals[0]), inputs, layout.select(["terminated"]), ends)

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        if self.compute_terminated is None:
            self._refuse_ends_at_goals(steps)
        if self.length is None:
            rows, starts = steps.reader, steps.starts
            leaves = rows.table.read(starts, rows.layout) | {"index": torch.from_numpy(starts)}
            self._relabel(leaves, steps)
            return leaves | {"weight": torch.from_numpy(steps.weights)}
        leaves = steps.sequences(0, self.length)
        self._relabel({key: leaf.flatten(0, 1) for key, leaf in leaves.items()}, steps)
        if callable(self.compute_terminated):
            after_end = leaves["terminated"].cumsum(1) > leaves["terminated"]
            if after_end.any():
                return repad(leaves, (~after_end).sum(1), self.length)
        return leaves

    def _relabel(self, leaves: dict[Key, Tensor], steps: Steps) -> None:
        """Gives some entries a new goal, in place, and computes what follows. A sequence's steps come one by one."""
        table, parts, length = steps.reader.table, steps.reader.parts, self.length or 1
        picked = (steps.rng.random(len(steps.starts)) < self.ratio).nonzero()[0]
        if not len(picked):
            return
        places = send((picked[:, None] * length + np.arange(length)).ravel(), table.layout.device)
        goals = table.read(self._goal_rows(steps, steps.starts[picked]).repeat(length), parts.achieved)
        for key, goal in goals.items():
            for desired in (_DESIRED, _NEXT_DESIRED):
                put_rows(leaves[(*desired, *key[2:])], places, goal)
        for name, function in (("reward", self.compute_reward), ("terminated", self.compute_terminated)):
            if callable(function):
                given = {key: take_rows(leaves[key], places) for key in parts.inputs.keys}
                put_rows(leaves[name], places, _compute(name, function, given).to(leaves[name]))

    def _goal_rows(self, steps: Steps, starts: np.ndarray) -> np.ndarray:
        """For each start, the row whose achieved goal becomes its desired goal."""
        shift, all_the_way = partial(steps.reader.shift, steps.oldest), steps.reader.table.capacity
        to_earliest = -all_the_way if self.strategy == "episode" else (self.length or 1) - 1
        earliest = shift(starts, to_earliest)[0] if to_earliest else starts
        last, steps_to_end = shift(earliest, all_the_way)
        if self.strategy == "final":
            return last
        distances = steps.rng.integers(steps_to_end + 1)
        goals = shift_within(steps.reader.links, steps.oldest, earliest, last, steps_to_end, distances)
        if len(missed := (goals < 0).nonzero()[0]):
            goals[missed] = shift(earliest[missed], distances[missed])[0]
        return goals

    def _refuse_ends_at_goals(self, steps: Steps) -> None:
        """Raises if the rows that are new to it have episodes which were terminated by reaching their goal.

        Such a last step pays more than the step before, by the env and by `compute_reward`. Where those two disagree
        on the amount, the rise may be chance, unless most episodes have it.
        """
        reader, parts = steps.reader, steps.reader.parts
        table, written = reader.table, reader.table.counters.written
        for start, stop in batches_of(max(parts.checked_until, steps.oldest), written):
            last = (
                start
                + as_array("terminated", table.read(np.arange(start, stop), parts.flag)["terminated"]).nonzero()[0]
            )
            if len(last):
                ends = table.read(np.concatenate([last, reader.shift(steps.oldest, last, -1)[0]]), parts.ends)
                paid = ends["reward"].view(2, -1)
                if (rises := paid[0] > paid[1]).any():
                    computed = _compute("reward", self.compute_reward, ends).to(paid).view(2, -1)
                    rises &= computed[0] > computed[1]
                    if (rises & computed[0].isclose(paid[0])).any() or 2 * rises.sum() > len(last):
                        raise ValueError(_ENDS_AT_GOALS)
        parts.checked_until = written

    def __repr__(self) -> str:
        length = "" if self.length is None else f", length={self.length}"
        return f"{type(self).__name__}(strategy={self.strategy!r}, ratio={self.ratio}{length})"


@dataclass(slots=True)
class _Parts:
    """The keys that Hindsight reads of one buffer, and how far it has checked that buffer's ends."""

    achieved: Layout
    inputs: Layout  # Of the user's functions.
    flag: Layout
    ends: Layout
    checked_until: int = 0


def _goal_fields(layout: Layout, goal: tuple[str, str]) -> dict[Key, Field]:
    """The fields of a goal, which may be nested, by their path below it."""
    return {key[2:]: layout.fields[key] for key in keys_under(layout.keys, goal)}


def _compute(name: str, function: GoalFunction, leaves: dict[Key, Tensor]) -> Tensor:
    """Calls the user's `compute_<name>` on the steps that have these leaves, and checks its result."""
    argument, count = f"compute_{name}", len(next(iter(leaves.values())))
    steps = to_tensordict(leaves, (count,))
    info = steps["info"] if "info" in steps else to_tensordict({}, (count,))
    result = as_tensor(argument, call_without_grad(argument, function, steps[_ACHIEVED], steps[_NEXT_DESIRED], info))
    if result.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{argument} is given {count} goals at once and must return the shape [{count}], not {list(result.shape)}"
        )
    return result.reshape(count)
