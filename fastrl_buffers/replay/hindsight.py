"""Hindsight experience replay (Andrychowicz et al., 2017), at sample time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_callable, check_float, check_int
from ..core.layout import Key, Layout, as_tensor, keys_under, to_tensordict
from ..core.models import call_without_grad
from ..core.settings import Setting
from ..core.steps import FLOAT, require_fields
from ..kernels import links
from ..storage.windows import retime
from .units import Unit, read_steps

if TYPE_CHECKING:
    from .ring import Ring

_ACHIEVED = ("next_obs", "achieved_goal")
_DESIRED = (("obs", "desired_goal"), ("next_obs", "desired_goal"))


class Hindsight(Unit):
    """Samples rows, and gives a share `ratio` of them a goal that their episode really achieved.

    The observations need the keys `achieved_goal` and `desired_goal`. Goals come from `next_obs`, of the
    steps that the buffer holds so far.

    Args:
        compute_reward: `(achieved, desired, info)` to rewards `[n]`, on batches of tensors.
        compute_terminated: The same for `terminated`. Without it, that flag stays as it was stored.
        strategy: The goal of a random step from this one on ("future"), of the last step ("final"), or of
            any step ("episode").
        ratio: The chance of each row to be relabelled.
        length: Sample `[batch, length]` whole windows as Sequences does, each with one goal. "future" is
            then from the window's last step on, and a step that becomes terminal ends the window's `mask`.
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
        self._functions = {"reward": check_callable("compute_reward", compute_reward)}
        if compute_terminated is not None:
            self._functions["terminated"] = check_callable("compute_terminated", compute_terminated)
        self._strategy, self._ratio = strategy, check_float("ratio", ratio, 0, 1)
        self._least, self._start = (1, None) if length is None else (check_int("length", length), 0)
        self._needs = f"{self._least} consecutive step(s) of one episode"

    compute_reward = Setting(lambda self: self._functions["reward"])
    compute_terminated = Setting(lambda self: self._functions.get("terminated"))
    strategy = Setting("_strategy")
    ratio = Setting("_ratio")
    length = Setting(lambda self: self._arguments()["length"])

    def _admit(self, layout: Layout) -> None:
        if self._start is not None:
            super()._admit(layout)
        goals = [
            {key[2:]: layout.fields[key] for key in keys_under(layout.keys, top)} for top in (_ACHIEVED, *_DESIRED)
        ]
        for top, fields in zip((_ACHIEVED, *_DESIRED), goals):
            if not fields:
                raise ValueError(f"Hindsight needs the key {top!r}, but the rows have only {list(layout.keys)}")
            if fields != goals[0]:
                raise ValueError(f"Hindsight needs {top!r} in the dtype and shape of {_ACHIEVED!r}; make them alike")
        if not layout.has("reward"):
            raise ValueError(f"Hindsight needs the key 'reward', but the rows have only {list(layout.keys)}")
        require_fields("Hindsight", layout, {"reward": FLOAT}, per_signal=())

    def _mark(self, ring: "Ring", oldest: int, first: int, stop: int) -> np.ndarray:
        return links.mark_windows(ring.links, ring.counts, oldest, first, stop, (self._least, 1, False, False))

    def _goal_rows(self, ring: "Ring", oldest: int, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        def walk(serials: np.ndarray, steps: Any) -> tuple[np.ndarray, np.ndarray]:
            return links.walk_all(ring.links, oldest, serials, np.zeros(len(serials), np.int64) + steps)

        if self._strategy == "final":
            return walk(starts, len(ring.links))[0]
        earliest = walk(starts, -len(ring.links) if self._strategy == "episode" else self._least - 1)[0]
        return walk(earliest, rng.integers(walk(earliest, len(ring.links))[1] + 1))[0]

    def _read(self, ring: "Ring", oldest: int, starts: np.ndarray, rng: np.random.Generator) -> dict[Key, Tensor]:
        layout, length = ring.layout, self._least
        if self._start is None:
            rows = ring.read_rows(starts)
            leaves = {key: leaf[:, None] for key, leaf in rows.items()}  # Views, through which `rows` changes.
        else:
            leaves = read_steps(ring, oldest, starts, 0, length)
        picked = np.flatnonzero(rng.random(len(starts)) < self._ratio)
        if len(picked):
            chosen, achieved = (
                torch.from_numpy(picked).to(layout.device),
                layout.select(keys_under(layout.keys, _ACHIEVED)),
            )
            for key, goal in ring.table.read(self._goal_rows(ring, oldest, starts[picked], rng), achieved).items():
                for top in _DESIRED:
                    leaves[(*top, *key[2:])][chosen] = goal[:, None]
            seen = [*achieved.keys, *keys_under(layout.keys, _DESIRED[1]), *keys_under(layout.keys, "info")]
            for name, compute in self._functions.items():
                steps = to_tensordict({key: leaves[key][chosen].flatten(0, 1) for key in seen}, (len(picked) * length,))
                leaves[name][chosen] = _compute(name, compute, steps).to(leaves[name]).view(-1, length)
        if self._start is None:
            return rows
        if "terminated" in self._functions:
            over = leaves["terminated"].cumsum(1) > leaves["terminated"]
            return retime(leaves, (~over).sum(1), length) if over.any() else leaves
        return leaves

    def _arguments(self) -> dict[str, Any]:
        return {
            "strategy": self._strategy,
            "ratio": self._ratio,
            "length": None if self._start is None else self._least,
        }

    def __repr__(self) -> str:
        length = "" if self._start is None else f", length={self._least}"
        return f"Hindsight(strategy={self._strategy!r}, ratio={self._ratio}{length})"


def _compute(name: str, compute: Callable[..., Any], steps: Any) -> Tensor:
    info = steps["info"] if "info" in steps else to_tensordict({}, steps.shape)
    result = as_tensor(
        f"compute_{name}", call_without_grad(f"compute_{name}", compute, steps[_ACHIEVED], steps[_DESIRED[1]], info)
    )
    if result.shape not in ((len(steps),), (len(steps), 1)):
        raise ValueError(
            f"compute_{name} is given {len(steps)} goals at once and must return the shape [{len(steps)}], "
            f"not {list(result.shape)}"
        )
    return result.contiguous()
