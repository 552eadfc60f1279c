"""EpisodeStats: the returns and lengths of episodes as they end."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..core.blocks import Block
from ..core.checks import check_callable, check_int
from ..core.layout import Rows, as_array, as_item
from ..core.pipe import Item, RowPipe, State
from ..core.setting_property import Setting
from ..core.steps import OrderedPipe, StepReader, marks_of
from ..kernels import lanes
from .per_signal_settings import ENV_REWARD


class EpisodeStats(OrderedPipe, RowPipe):
    """Passes steps on, and keeps the `returns` and `lengths` of the last `window` episodes, oldest first.

    `episodes` counts all the episodes that have ended. For each one, `on_episode` is called with a dict of `return`,
    `length`, `env_id`, `episode_id` and `terminated`. An episode is left out if it has a break or its first step was
    not seen, since its return is then unknown.

    With `[K]` rewards, each return is an array of K. If the rows have an `env_reward`, as they do after RewardSignals,
    the returns sum that in place of `reward`.
    """

    _fb_shown = ("episodes",)

    def __init__(
        self, source: Iterable[Any], on_episode: Callable[[dict[str, Any]], object] | None = None, *, window: int = 100
    ) -> None:
        super().__init__(source)
        self.on_episode = None if on_episode is None else check_callable("on_episode", on_episode)
        self.returns: deque[Any] = deque(maxlen=check_int("window", window))
        self.lengths: deque[int] = deque(maxlen=self.returns.maxlen)
        self.episodes = 0
        self._reader = StepReader("EpisodeStats", needs=("reward",), remedy_if_merged="put it before the StepMerger")
        self._running = np.empty(0, lanes.MARK)  # The newest row of each episode in progress.
        self._sums = np.empty((0, 1))  # Those episodes' returns so far.
        self._held: Any = None  # An item stays here until its episodes are reported, in case `on_episode` raises.
        self._unreported: deque[dict[str, Any]] = deque()

    def _set_window(self, window: int) -> None:
        window = check_int("window", window)
        self.returns = deque(self.returns, maxlen=window)
        self.lengths = deque(self.lengths, maxlen=window)

    window = Setting("returns.maxlen", assign=_set_window)

    @property
    def mean_return(self) -> Any:
        """The mean of `returns`, or NaN before the first episode ends."""
        return sum(self.returns) / len(self.returns) if self.returns else float("nan")

    def _fb_next_rows(self, block: Block | None) -> Item:
        """Passes a block on to the source. A step that ends an episode stays out of it, and is held and reported."""
        if self._held is None:
            if block is not None:
                block.skips_episode_ends = True
            try:
                item, rows = self._reader.pull(self.source, block)
            finally:
                self._fb_settle(block)
            if item is block:
                return item
            self._held = item
            self._add_rewards(rows)
            if block is not None and block.count:  # The earlier rows go downstream before `on_episode` runs.
                return block
        while self._unreported:
            episode = self._unreported.popleft()
            self.returns.append(episode["return"])
            self.lengths.append(episode["length"])
            self.episodes += 1
            if self.on_episode is not None:
                self.on_episode(episode)
        item, self._held = self._held, None
        return item

    def _fb_settle(self, block: Block | None) -> None:
        if block is not None and block.count:
            self._add_rewards(self._reader.read_own(block))

    def _add_rewards(self, rows: Rows) -> None:
        """Adds the rows to their episodes' returns, and queues the episodes that end for their report."""
        reader = self._reader
        key = ENV_REWARD if ENV_REWARD in rows.layout.fields else "reward"
        rewards = as_array(key, rows.values[rows.layout.keys.index(key)]).reshape(rows.count, -1)
        self._running, self._sums, ended, sums, reader.clock = lanes.sum_episodes(
            self._running, self._sums, marks_of(rows), rewards, reader.clock, "episode_id" in reader.missing_ids
        )
        if len(ended):
            returns = sums[:, 0].tolist() if sums.shape[1] == 1 else map(np.ndarray.copy, sums)
            self._unreported.extend(
                {
                    "return": total,
                    "length": age + 1,
                    "env_id": env_id,
                    "episode_id": episode_id,
                    "terminated": terminated,
                }
                for (env_id, episode_id, age, terminated, _), total in zip(ended.tolist(), returns, strict=True)
            )

    def get_state(self) -> State:
        return super().get_state() | {
            "running": (self._running, self._sums),
            "held": (as_item(self._held), list(self._unreported)),
            "recent": (list(self.returns), list(self.lengths), self.episodes),
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self._running, self._sums = initial_state["running"]
            self._held, unreported = initial_state["held"]
            self._unreported = deque(unreported)
            returns, lengths, self.episodes = initial_state["recent"]
            self.returns = deque(returns, self.returns.maxlen)
            self.lengths = deque(lengths, self.lengths.maxlen)
        else:  # A restart drops the episodes in progress, and keeps those that ended.
            self._running, self._sums = self._running[:0], self._sums[:0]
            self._held = None
            self._unreported = deque()
