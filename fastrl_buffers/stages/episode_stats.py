"""EpisodeStats: the returns and lengths of episodes as they end."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_callable, check_int
from ..core.devices import as_bytes, fetch, from_bytes
from ..core.layout import Layout
from ..core.leaves import Key, key_path
from ..core.pipe import State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import KeptSetting, Setting, or_none
from ..core.spec import ENV_REWARD
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_of
from ..core.whole_steps import lanes_of_rows
from ..kernels import lanes
from ..kernels.episodes import sum_episodes
from .episode_info import OWN_FIELDS, EpisodeInfo, check_info_names

_MOST_LATE_STEPS = 32
_COUNTING = threading.RLock()  # One thread may read the statistics of late steps while another pulls.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_COUNTING.acquire, after_in_parent=_COUNTING.release, after_in_child=_COUNTING.release)


@dataclass(frozen=True)
class LateSteps:
    """Copies of the marks, rewards and info of steps that have been passed on, and are still to be counted."""

    on_device: tuple[Tensor, ...] = ()  # The bytes of each step.
    blanks: tuple[Rows, ...] = ()  # For each step, rows on the host with its layout and count, but not its data.

    def __len__(self) -> int:
        return len(self.on_device)

    def with_step(self, rows: Rows, info_keys: Iterable[Key]) -> "LateSteps":
        """Returns these steps and one more. That takes one operation on the device."""
        leaves = rows.leaves()
        reward = leaves.get(ENV_REWARD, leaves["reward"])
        leaves = {key: leaves[key] for key in (*MARKS.keys, *info_keys)} | {"reward": reward}
        if self.blanks and self.blanks[-1].count == rows.count:
            blank = self.blanks[-1]
        else:
            empty = {key: torch.empty_like(leaf, device="cpu") for key, leaf in leaves.items()}
            blank = Layout.of(empty).check(empty, rows.count)
        return LateSteps((*self.on_device, as_bytes(leaves.values())), (*self.blanks, blank))

    def on_host(self) -> list[Rows]:
        """Brings all steps to the host in one copy."""
        steps = fetch(self.on_device) if self.on_device else []
        return [
            Rows(blank.layout, blank.count, from_bytes(data, blank.values)) for data, blank in zip(steps, self.blanks)
        ]


def _statistic(stats: Any, name: str) -> Any:
    """Reads a statistic as it is."""
    if name not in vars(stats):
        raise AttributeError(name)
    return vars(stats)[name]


class _Statistic:
    """An attribute of EpisodeStats that is brought up to date when it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stats: Any, owner: type | None = None) -> Any:
        if stats is None:
            return self
        if stats._fb_is_behind:
            stats._fb_catch_up()
        return _statistic(stats, self._name)

    def __set__(self, stats: Any, value: Any) -> None:
        vars(stats)[self._name] = value


@dataclass(slots=True)
class _Running:
    """The episodes in progress."""

    marks: np.ndarray  # The newest row of each.
    sums: np.ndarray  # Their returns so far, and then the sums of `EpisodeInfo.addends`.


class EpisodeStats(OrderedPipe):
    """Passes steps on, and keeps the `returns` and `lengths` of the last `window` episodes, oldest first.

    `episodes` counts all the episodes that have ended. For each one, `on_episode` is called with a dict of `return`,
    `length`, `env_id`, `episode_id` and `terminated`. An episode is left out if it has a break or its first step was
    not seen, since its return is then unknown.

    `info` names entries that the stepper records, as in `info=["success"]`. The dict then also has `success`, the
    episode's last value, and `success_once`, whether that was ever set. `recent_info` has both for the last episodes.
    Of text there is only the last value.

    With `[K]` rewards, each return is an array of K. If the rows have an `env_reward`, as they do after RewardSignals,
    the returns sum that in place of `reward`.

    A simulator's steps on a device are counted when a statistic is read, after 32 steps, and at the stream's end.
    `on_episode` is called then.
    """

    _fb_shown = ("episodes",)
    returns, lengths, episodes, recent_info = _Statistic(), _Statistic(), _Statistic(), _Statistic()
    _fb_is_behind = False  # Whether it has passed on steps whose episodes it has not reported.
    _fb_late_steps = LateSteps()

    def __init__(
        self,
        source: Iterable[Any],
        on_episode: Callable[[dict[str, Any]], object] | None = None,
        *,
        window: int = 100,
        info: Iterable[Key] = (),
    ) -> None:
        super().__init__(source)
        self.on_episode = on_episode
        self.returns = deque(maxlen=check_int("window", window))
        self.lengths = deque(maxlen=self.returns.maxlen)
        self.episodes = 0
        self.info, self.recent_info = info, {}
        self._info: EpisodeInfo | None = None  # It is known from the first rows on.
        self._reader = StepReader(
            "EpisodeStats", self.source, needs=("reward",), remedy_if_merged="put it before the StepMerger"
        )
        self._running = _Running(np.empty(0, lanes.MARK), np.empty((0, 1)))
        self._held: deque[Rows] = deque()  # Rows wait here while their episodes are reported, which may raise.
        self._unreported: deque[dict[str, Any]] = deque()

    def _set_window(self, window: int) -> None:
        window = check_int("window", window)
        self.returns = deque(self.returns, maxlen=window)
        self.lengths = deque(self.lengths, maxlen=window)
        self.recent_info = {name: deque(values, window) for name, values in self.recent_info.items()}

    on_episode = Setting(or_none(check_callable))
    info = Setting(check_info_names, fixed=True)
    window = KeptSetting(lambda self: _statistic(self, "returns").maxlen, _set_window)

    @property
    def mean_return(self) -> Any:
        """The mean of `returns`, or NaN before the first episode ends."""
        return sum(self.returns) / len(self.returns) if self.returns else float("nan")

    @property
    def _fb_recent_returns(self) -> Iterable[Any]:
        """As `returns`, but without a wait for the device."""
        return _statistic(self, "returns")

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """It asks for no step beyond an episode's end, so that `on_episode` runs before the next is taken."""
        if not self._held:
            try:
                rows = self._reader.pull(self.source, want if want.rows == 1 else Want(want.rows, True))
            except StopIteration:
                self._fb_catch_up()
                raise
            if self.info and self._info is None:
                self._info = EpisodeInfo(self.info, rows.layout)
            self._held.append(self._reader.without_added_ids(rows))
            if lanes_of_rows(rows) is not None and not (self._info and self._info.text_keys):
                self._fb_note_late_step(rows)
            else:
                self._add_rewards(rows)
        if self._fb_is_behind:
            if not 0 < len(self._fb_late_steps) < _MOST_LATE_STEPS:
                self._fb_catch_up()
        elif self._unreported:
            self._fb_report()
        return self._held.popleft()

    def _fb_report(self) -> None:
        """`on_episode` runs outside the lock, since it may wait for another thread that needs that."""
        statistics = self.__dict__
        while True:
            with _COUNTING:
                if not self._unreported:
                    return
                episode = self._unreported.popleft()
                statistics["returns"].append(episode["return"])
                statistics["lengths"].append(episode["length"])
                statistics["episodes"] += 1
                for name in islice(episode, len(OWN_FIELDS), None):
                    statistics["recent_info"].setdefault(name, deque(maxlen=self.window)).append(episode[name])
            if self.on_episode is not None:
                self.on_episode(episode)

    def _fb_note_late_step(self, rows: Rows) -> None:
        with _COUNTING:
            self._fb_late_steps = self._fb_late_steps.with_step(rows, self._info.keys if self._info else ())
            self._fb_is_behind = True

    def _fb_count_late_steps(self) -> None:
        with _COUNTING:
            late_steps, self._fb_late_steps = self._fb_late_steps, LateSteps()
            for rows in late_steps.on_host():
                self._add_rewards(rows)

    def _fb_catch_up(self) -> None:
        if self._fb_is_behind:
            with _COUNTING:
                self._fb_count_late_steps()
                self._fb_is_behind = False
            self._fb_report()

    def _add_rewards(self, rows: Rows) -> None:
        """Adds the rows to their episodes' returns, and queues the episodes that end for their report."""
        if self._fb_is_behind:
            self._fb_count_late_steps()
        reader = self._reader
        key = ENV_REWARD if ENV_REWARD in rows.layout.fields else "reward"
        rewards = rows.array(key).reshape(rows.count, -1)
        running, marks, signals = self._running, marks_of(rows), rewards.shape[1]
        if self._info is not None:
            rewards = np.hstack([rewards, self._info.addends(rows, marks)])
        running.marks, running.sums, ended, sums, reader.clock = sum_episodes(
            running.marks, running.sums, marks, rewards, reader.clock, "episode_id" in reader.missing_ids
        )
        if len(ended):
            returns = sums[:, 0].tolist() if signals == 1 else map(np.ndarray.copy, sums[:, :signals])
            infos: Iterable[dict[str, Any]] = repeat({})
            if self._info is not None:
                infos = map(self._info.of_episode, repeat(rows), sums[:, signals:])
            self._unreported.extend(
                {
                    "return": total,
                    "length": age + 1,
                    "env_id": env_id,
                    "episode_id": episode_id,
                    "terminated": terminated,
                    **info,
                }
                for (env_id, episode_id, age, terminated, _), total, info in zip(ended.tolist(), returns, infos)
            )

    def get_state(self) -> State:
        self._fb_count_late_steps()  # A save does not call `on_episode`, so it reads the statistics as they are.
        statistics = vars(self)
        return super().get_state() | {
            "running": (self._running.marks, self._running.sums),
            "held": (self._held[0].to_tensordict() if self._held else None, list(self._unreported)),
            "recent": (list(statistics["returns"]), list(statistics["lengths"]), statistics["episodes"]),
            "info": (list(self.info), {name: list(values) for name, values in statistics["recent_info"].items()}),
        }

    def reset(self, initial_state: State | None = None) -> None:
        if not initial_state:
            self._fb_catch_up()
        super().reset(initial_state)
        if initial_state:
            self._fb_late_steps, self._fb_is_behind = LateSteps(), False
            self._running = _Running(*initial_state["running"])
            names, recent_info = initial_state.get("info", ((), {}))
            if [*map(key_path, names)] != [*map(key_path, self.info)]:  # The episodes in progress lack its sums.
                self._running, recent_info = _Running(self._running.marks[:0], self._running.sums[:0]), {}
            self.recent_info = {name: deque(values, self.window) for name, values in recent_info.items()}
            held, unreported = initial_state["held"]
            self._held = deque([] if held is None else [Rows.of(held)])
            self._unreported = deque(unreported)
            returns, lengths, self.episodes = initial_state["recent"]
            self.returns = deque(returns, self.returns.maxlen)
            self.lengths = deque(lengths, self.lengths.maxlen)
            self._fb_is_behind = bool(unreported) and held is None
        else:  # A restart drops the episodes in progress, and keeps those that ended.
            self._running = _Running(self._running.marks[:0], self._running.sums[:0])
            self._held = deque()
            self._unreported = deque()

    def close(self) -> None:
        try:
            self._fb_catch_up()
        finally:
            super().close()
