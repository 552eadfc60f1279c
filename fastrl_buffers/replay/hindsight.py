"""Hindsight: the unit for hindsight experience replay (Andrychowicz et al., 2017). It relabels at sample time."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_callable, check_float, check_int
from ..core.layout import Field, Key, Layout, as_tensor, keys_under, to_tensordict
from ..core.setting_property import Setting
from ..core.steps import FLOAT, require_fields
from ..core.user_code import call_without_grad
from ..storage.windows import repad
from .row_reader import RowReader
from .units import Unit

_ACHIEVED = ("next_obs", "achieved_goal")
_DESIRED = ("obs", "desired_goal")
_NEXT_DESIRED = ("next_obs", "desired_goal")
GoalFunction = Callable[[Any, Any, Any], Any]


class Hindsight(Unit):
    """Samples rows, and gives a share `ratio` of them a goal that their episode really achieved.

    The observations need the keys `achieved_goal` and `desired_goal`. The new goals come from `next_obs`, of those
    steps of the episode that the buffer holds so far.

    Args:
        compute_reward: A function `(achieved, desired, info)` of batches of tensors, which returns rewards `[n]`.
        compute_terminated: Such a function for `terminated`. Without it, that flag stays as it was stored.
        strategy: Take the goal of a random step from this one on ("future"), of the last step ("final"), or of
            any step ("episode").
        ratio: The probability that a row is relabelled.
        length: Sample whole sequences `[batch, length]` as Sequences does, each with one goal. "future" then means
            from the sequence's last step on, and a step that becomes terminal ends the sequence's `mask`.
    """

    def __init__(
        self,
        compute_reward: Callable[[Any, Any, Any], Any],
        *,
        compute_terminated: Callable[[Any, Any, Any], Any] | None = None,
        strategy: Literal["future", "final", "episode"] = "future",
        ratio: float = 0.8,
        length: int | None = None,
    ) -> None:
        if strategy not in ("future", "final", "episode"):
            raise ValueError(f"strategy must be 'future', 'final' or 'episode', not {strategy!r}")
        self._functions = {"reward": check_callable("compute_reward", compute_reward)}  # By the key that they give.
        if compute_terminated is not None:
            self._functions["terminated"] = check_callable("compute_terminated", compute_terminated)
        self._strategy = strategy
        self._ratio = check_float("ratio", ratio, 0, 1)
        self._least = 1 if length is None else check_int("length", length)  # The steps in an entry.
        self._start = None if length is None else 0  # As `_fb_start_step`.

    compute_reward = Setting(lambda self: self._functions["reward"])
    compute_terminated = Setting(lambda self: self._functions.get("terminated"))
    strategy = Setting("_strategy")
    ratio = Setting("_ratio")
    length = Setting("_fb_length")

    @property
    def _fb_length(self) -> int | None:
        return None if self._start is None else self._least

    @property
    def _fb_min_rows(self) -> int:
        return self._least

    @property
    def _fb_start_step(self) -> int | None:
        return self._start

    def _fb_arguments(self) -> dict[str, Any]:
        return {
            "strategy": self._strategy,
            "ratio": self._ratio,
            "length": self._fb_length,
            "has_compute_terminated": "terminated" in self._functions,
        }

    def _fb_requirement(self) -> str:
        return f"{self._fb_min_rows} consecutive step(s) of one episode"

    def _fb_check_layout(self, layout: Layout) -> None:
        if self._fb_length is not None:
            super()._fb_check_layout(layout)
        for goal in (_ACHIEVED, _DESIRED, _NEXT_DESIRED):
            if not _goal_fields(layout, goal):
                raise ValueError(f"Hindsight needs the key {goal!r}, but the rows have only {list(layout.keys)}")
            if _goal_fields(layout, goal) != _goal_fields(layout, _ACHIEVED):
                raise ValueError(f"Hindsight needs {goal!r} in the dtype and shape of {_ACHIEVED!r}; make them alike")
        if not layout.has("reward"):
            raise ValueError(f"Hindsight needs the key 'reward', but the rows have only {list(layout.keys)}")
        require_fields("Hindsight", layout, {"reward": FLOAT}, per_signal=())

    def _fb_keys_needed(self, layout: Layout) -> list[Key]:
        tops = _ACHIEVED, _DESIRED, _NEXT_DESIRED, "info", "reward", "terminated"
        return [key for top in tops for key in keys_under(layout.keys, top)]

    def _fb_read(
        self, rows: RowReader, oldest: int, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> dict[Key, Tensor]:
        if self._fb_length is None:
            leaves = rows.table.read(starts, rows.layout) | {"index": torch.from_numpy(starts)}
            self._fb_relabel({key: leaf[:, None] for key, leaf in leaves.items()}, rows, oldest, starts, rng)
            return leaves | {"weight": torch.from_numpy(weights)}
        leaves = rows.read_sequences(oldest, starts, weights, 0, self._fb_length)
        self._fb_relabel(leaves, rows, oldest, starts, rng)
        if "terminated" in self._functions:
            after_end = leaves["terminated"].cumsum(1) > leaves["terminated"]
            if after_end.any():
                return repad(leaves, (~after_end).sum(1), self._fb_length)
        return leaves

    def _fb_relabel(
        self, leaves: dict[Key, Tensor], rows: RowReader, oldest: int, starts: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Gives some of the sequences `[batch, time]` a new goal, in place, and computes what follows from it."""
        layout, length = rows.layout, self._fb_min_rows
        picked = np.flatnonzero(rng.random(len(starts)) < self._ratio)
        if not len(picked):
            return
        entries = torch.from_numpy(picked).to(layout.device)
        achieved = layout.select(keys_under(layout.keys, _ACHIEVED))
        goals = rows.table.read(self._goal_rows(rows, oldest, starts[picked], rng), achieved)
        for key, goal in goals.items():
            for desired in (_DESIRED, _NEXT_DESIRED):
                leaves[(*desired, *key[2:])][entries] = goal[:, None]
        inputs = [*achieved.keys, *keys_under(layout.keys, _NEXT_DESIRED), *keys_under(layout.keys, "info")]
        for name, function in self._functions.items():
            steps = to_tensordict({key: leaves[key][entries].flatten(0, 1) for key in inputs}, (len(picked) * length,))
            leaves[name][entries] = _compute(name, function, steps).to(leaves[name]).view(-1, length)

    def _goal_rows(self, rows: RowReader, oldest: int, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each start, the row whose achieved goal becomes its desired goal."""
        all_the_way = rows.table.capacity
        if self._strategy == "final":
            return rows.shift(oldest, starts, all_the_way)[0]
        earliest, _ = rows.shift(oldest, starts, -all_the_way if self._strategy == "episode" else self._fb_min_rows - 1)
        _, steps_to_end = rows.shift(oldest, earliest, all_the_way)
        return rows.shift(oldest, earliest, rng.integers(steps_to_end + 1))[0]

    def __repr__(self) -> str:
        length = "" if self._fb_length is None else f", length={self._fb_length}"
        return f"Hindsight(strategy={self._strategy!r}, ratio={self._ratio}{length})"


def _goal_fields(layout: Layout, goal: tuple[str, str]) -> dict[Key, Field]:
    """The fields of a goal, which may be nested, by their path below it."""
    return {key[2:]: layout.fields[key] for key in keys_under(layout.keys, goal)}


def _compute(name: str, function: GoalFunction, steps: TensorDictBase) -> Tensor:
    """Calls the user's `compute_<name>` on the steps, and checks its result."""
    argument = f"compute_{name}"
    info = steps["info"] if "info" in steps else to_tensordict({}, steps.shape)
    result = as_tensor(argument, call_without_grad(argument, function, steps[_ACHIEVED], steps[_NEXT_DESIRED], info))
    if result.shape not in ((len(steps),), (len(steps), 1)):
        raise ValueError(
            f"{argument} is given {len(steps)} goals at once and must return the shape [{len(steps)}], "
            f"not {list(result.shape)}"
        )
    return result.contiguous()
