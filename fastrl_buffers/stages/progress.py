"""Progress: a bar for a training loop."""

from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, TypeVar

import numpy as np
from tensordict import TensorDictBase

from ..core.graph import graph_of
from ..core.pipe import Pipe, State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..system.bars import Bar

T = TypeVar("T")
_SECONDS_BETWEEN_DRAWINGS = 0.2


class Progress(Pipe):
    """Passes items on, and shows a bar with the steps of the graph's envs, their speed and the mean return.

    The return is that of the recent episodes of an EpisodeStats upstream, or of a RayStepper's actors. Without envs,
    the bar counts items. It never waits for a device, and a checkpoint loads with or without it.

    Args:
        label: A text in front of the bar.
    """

    label = Setting(fixed=True)
    _fb_in_checkpoint = False

    def __init__(self, source: Iterable[Any], label: str = "") -> None:
        super().__init__(source)
        self.label = label
        self._bar: Bar | None = None  # It is made with the first item, so that it begins where a load has left off.
        self._next_drawing = 0.0

    def pull(self, want: Want = ONE_STEP) -> Rows:
        return self._take(lambda: self.source.pull(want))

    def next(self) -> TensorDictBase:
        return self._take(self.source.__next__)

    def _take(self, take: Callable[[], T]) -> T:
        if self._bar is None:
            self._open()
        try:
            item = take()
        except BaseException:
            self._finish()
            raise
        self._items += 1
        if monotonic() >= self._next_drawing:
            self._draw()
        return item

    def _open(self) -> None:
        nodes = graph_of(self.source)
        self._steppers = [node for node in nodes if getattr(node, "_fb_steps_envs", False)]
        # The EpisodeStats that is nearest to the envs sees their own episodes.
        self._stats = next((node for node in reversed(nodes) if hasattr(type(node), "_fb_recent_returns")), None)
        self._items = 0
        limits = [stepper.max_steps for stepper in self._steppers]
        total = sum(limits) if limits and None not in limits and sum(limits) > self._count() else None
        unit = "step" if self._steppers else "item"
        self._bar = Bar(desc=str(self.label), total=total, initial=self._count(), unit=unit, miniters=0, mininterval=0)

    def _count(self) -> int:
        return sum(stepper.steps for stepper in self._steppers) if self._steppers else self._items

    def _draw(self) -> None:
        bar = self._bar
        assert bar is not None
        self._next_drawing = monotonic() + _SECONDS_BETWEEN_DRAWINGS
        if self._stats is not None and (returns := list(self._stats._fb_recent_returns)):
            means = np.atleast_1d(np.mean(returns, 0))
            bar.set_postfix({"return": " ".join(f"{mean:,.5g}" for mean in means)}, refresh=False)
        bar.update(min(self._count(), bar.total or self._count()) - bar.n)

    def _finish(self) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.close()
            self._bar = None

    def get_state(self) -> State:
        return self.source.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(None if initial_state is None else {"source": initial_state})

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes a bar of its own."""
        return vars(self) | {"_bar": None}

    def close(self) -> None:
        self._finish()
        super().close()
