"""Returns: emits whole episodes, with the Monte Carlo return of each step."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.devices import send
from ..core.pipe import State, derived
from ..core.rows import Rows
from ..core.spec import Gamma, Spec
from ..kernels.returns import episode_returns
from ..kernels.windows import WITHIN_EPISODES, all_rows, last_episode
from ..storage.pending_steps import StepLog
from .discounted import Discounted, gamma_setting
from .window_stage import Windows

_ANY_LENGTH = 2**62


class Returns(Windows, Discounted):
    """Holds each lane's rows until their episode ends, and then emits that episode as one item of single steps, with

        return_to_go[t] = reward[t] + gamma * return_to_go[t + 1]     (no last term at the episode's last step)
        episode_return  = the undiscounted sum of its rewards

    Nothing is bootstrapped, also at a truncation. An episode that lacks some steps, because of a break or the stream's
    end, is dropped and counted in `dropped`. `gamma` defaults to the stream's, or else to 0.99. With `[K]` rewards, it
    may be given per signal.
    """

    _fb_name = "Returns"
    _fb_shown = ("dropped",)
    _window_kind = WITHIN_EPISODES  # A window is all of a lane's rows between two flags.
    gamma = gamma_setting()
    dropped: int

    def __init__(self, source: Iterable[Any], gamma: Gamma | None = None) -> None:
        writes = "return_to_go", "episode_return"
        super().__init__(source, needs=("reward",), writes=writes, remedy_if_merged="drop the StepMerger")
        self._fb_set_discounting(gamma)
        self._fb_refuse_twice("Returns")
        self.dropped = 0

    @derived
    def spec(self) -> Spec:
        steps = super().spec
        return steps.replace(summed_by=steps.summed_by or "Returns")

    def _length_and_stride(self) -> tuple[int, int]:
        return _ANY_LENGTH, _ANY_LENGTH

    def _windows_per_item(self) -> int:
        return 1

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows | None:
        rows = all_rows(order, windows)
        first, dropped = last_episode(log.marks, order, rows)
        episode = None
        if first >= 0:
            rows = rows[first:]
            return_to_go, total = (np.empty((len(rows), *log.signals), np.float32) for _ in range(2))
            episode_returns(log.rewards, rows, self._fb_discounting(log.layout)[0], return_to_go, total)
            sums: dict[Any, Any] = {
                "return_to_go": send(return_to_go, log.layout.device),
                "episode_return": send(total, log.layout.device),
            }
            episode = self._fb_checked(log.table.read(rows) | sums, rows.shape)
        if dropped:
            self.dropped += dropped
        return episode

    def get_state(self) -> State:
        return super().get_state() | {"dropped": self.dropped}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self.dropped = initial_state["dropped"]
