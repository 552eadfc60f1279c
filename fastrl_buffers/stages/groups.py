"""Groups: compares each episode's return with those of other episodes that share its key, as GRPO and RLOO do."""

import warnings
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.checks import check_bool, check_int, check_keys
from ..core.devices import send
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, keys_under
from ..core.pipe import State, derived
from ..core.ragged import bytes_of, values_of
from ..core.row_device import device_for_saved_rows, saved_devices
from ..core.rows import ONE_STEP, Rows, Want, concatenated
from ..core.settings import Setting
from ..core.spec import Spec, spec_of
from ..core.steps import OrderedPipe, StepReader, marks_of

_BASELINES = ("mean", "leave_one_out")
_ROUNDING = float(np.finfo(np.float32).eps)  # Returns that differ by up to this share of their rewards are equal.
_DROPS_BEFORE_WARNING = 1000


class Episode(NamedTuple):
    rows: Rows
    name: tuple[bytes, ...]  # The values of its key, which all episodes of a group share.
    total: np.ndarray  # Its return, with one number for each reward signal.
    rounding: np.ndarray  # By how much that may be off.


Group = list[Episode]


def _check_baseline(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in _BASELINES:
        raise ValueError(f"{name} must be one of {_BASELINES}, not {value!r}")
    return value


def _check_key(name: str, value: Any) -> Key:
    try:
        return check_keys(name, [value])[0]
    except TypeError:
        raise TypeError(f"{name} must be one key, such as 'prompt' or ('obs', 'prompt'), not {value!r}") from None


class Groups(OrderedPipe):
    """Holds the episodes of a Returns until `size` of them share a `key`, and then emits them as one item, with

        advantage = episode_return - baseline     (the same in each row of an episode, and for each reward signal apart)

    `equal_groups` counts the groups whose returns were all equal, and so whose advantages are 0. Groups that are not
    full at the stream's end are dropped, and counted in `incomplete_groups`.

    Args:
        size: The episodes in a group.
        key: What names an episode's group, in its first row: text, a ragged or plain leaf, or all leaves below a key.
        baseline: The "mean" of the group's returns, or with "leave_one_out" the mean of the other episodes' returns.
        normalize: Divides the advantages by the standard deviation of the group's returns.
        drop_equal: Leaves out the groups whose returns are all equal.
        batch_size: The groups in an item. The last item of a stream may have fewer.
        max_rows: If more rows than this wait in groups that are not full, it raises rather than take more.
    """

    _fb_shown = ("equal_groups", "incomplete_groups")
    size = Setting(lambda name, size: check_int(name, size, 2), fixed=True, shown=True, saved=True)
    key = Setting(_check_key, fixed=True, shown=True, saved=True)
    baseline = Setting(_check_baseline, fixed=True, saved=True)
    normalize = Setting(check_bool, saved=True)
    drop_equal = Setting(check_bool, saved=True)
    batch_size = Setting(check_int, saved=True)
    max_rows = Setting(check_int)
    equal_groups: int
    incomplete_groups: int

    def __init__(
        self,
        source: Iterable[Any],
        size: int,
        key: Key,
        *,
        baseline: Literal["mean", "leave_one_out"] = "mean",
        normalize: bool = False,
        drop_equal: bool = False,
        batch_size: int = 1,
        max_rows: int = 100_000,
    ) -> None:
        super().__init__(source)
        self.size, self.key, self.baseline, self.normalize = size, key, baseline, normalize
        self.drop_equal, self.batch_size, self.max_rows = drop_equal, batch_size, max_rows
        self._reader = StepReader("Groups", self.source, writes=("advantage",), remedy_if_merged="drop the StepMerger")
        if (stage := spec_of(self.source).summed_by) in ("AdvantageBuffer", "Groups"):
            raise ValueError(f"Groups would overwrite the 'advantage' of the {stage} upstream; keep one of the two")
        self.equal_groups = self.incomplete_groups = 0
        self._drops_in_a_row = 0
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        self._filling: dict[tuple[bytes, ...], Group] = {}
        self._filling_rows = 0
        self._full: list[Group] = []
        self._unflagged: dict[int, tuple[int, int]] = {}  # By lane, the episode and step of a last row without a flag.

    @derived
    def spec(self) -> Spec:
        return super().spec.replace(summed_by="Groups")

    def pull(self, want: Want = ONE_STEP) -> Rows:
        while len(self._full) < self.batch_size:
            self._require_room()
            try:
                rows = self._reader.pull(self.source)
            except StopIteration:
                self.incomplete_groups += len(self._filling)
                self._filling, self._filling_rows = {}, 0
                if not self._full:
                    raise
                break
            for episode in self._episodes_of(rows):
                self._add(episode)
        groups = self._full[: self.batch_size]
        item = self._with_advantages(groups)
        del self._full[: len(groups)]
        return item

    def _require_room(self) -> None:
        if self._filling_rows > self.max_rows:
            raise RuntimeError(
                f"{self._filling_rows:,} rows wait in {len(self._filling):,} groups that are not full, above "
                f"max_rows={self.max_rows:,}; let size={self.size} episodes begin with each {self.key!r}, as "
                "reset_options can, or raise max_rows"
            )

    # Taking episodes in

    def _episodes_of(self, rows: Rows) -> list[Episode]:
        """Splits an item into episodes. Returns gives one an item, of which a filter may have left only some rows."""
        self._require_keys(rows.layout)
        marks = marks_of(rows)
        lane, number, step = marks["env_id"], marks["episode_id"], marks["step_id"]
        is_flagged = marks["terminated"] | marks["truncated"]
        ends = is_flagged[:-1] | (lane[1:] != lane[:-1]) | (number[1:] != number[:-1]) | (step[1:] <= step[:-1])
        episodes = []
        for start, stop in pairwise([0, *(ends.nonzero()[0] + 1).tolist(), rows.count]):
            own = rows if stop - start == rows.count and not rows.is_shared else rows.take(slice(start, stop))
            self._require_one_piece(marks[start:stop])
            _check_return(own, marks[start:stop])
            episodes.append(self._episode(own))
        return episodes

    def _require_keys(self, layout: Layout) -> None:
        if "episode_return" not in layout.fields:
            raise ValueError("Groups needs whole episodes with their 'episode_return'; put fb.Returns before it")
        if self.key not in layout.fields and not keys_under(layout.keys, self.key):
            raise ValueError(f"key is {self.key!r}, but the episodes have only {list(layout.keys)}; name one of those")

    def _require_one_piece(self, marks: np.ndarray) -> None:
        first, last = marks[0], marks[-1]
        before = self._unflagged.pop(int(first["env_id"]), None)
        if not (last["terminated"] or last["truncated"]):
            self._unflagged[int(last["env_id"])] = int(last["episode_id"]), int(last["step_id"])
        if before is not None and before[0] == first["episode_id"] and before[1] < first["step_id"]:
            raise ValueError(
                f"Groups needs each episode in one piece, but that of {_place(marks)} came in several; put it "
                "directly behind fb.Returns"
            )

    def _episode(self, rows: Rows) -> Episode:
        keys = [self.key] if self.key in rows.layout.fields else keys_under(rows.layout.keys, self.key)
        name = []
        for key in keys:
            values = values_of(rows[key] if rows.count == 1 else rows[key][:1])
            name.append(bytes_of(values + 0.0 if values.is_floating_point() else values).tobytes())  # -0.0 becomes 0.0.
        total = np.array(rows.array("episode_return")[0], np.float64)
        has_rewards = "reward" in rows.layout.fields and rows.layout.fields["reward"].shape == total.shape
        size = np.abs(rows.array("reward")).sum(0) if has_rewards else 0  # Rewards may cancel, and their errors not.
        return Episode(rows, tuple(name), total, _ROUNDING * np.maximum(size, np.abs(total)))

    def _add(self, episode: Episode) -> None:
        group = [*self._filling.get(episode.name, ()), episode]
        if len(group) < self.size:
            self._filling[episode.name] = group
            self._filling_rows += episode.rows.count
            return
        self._filling_rows -= sum(each.rows.count for each in self._filling.pop(episode.name))
        is_equal = bool(_are_equal([group]).all())
        self.equal_groups += is_equal
        if is_equal and self.drop_equal:
            self._note_drop()
        else:
            self._full.append(group)
            self._drops_in_a_row = 0

    def _note_drop(self) -> None:
        self._drops_in_a_row += 1
        if self._drops_in_a_row == _DROPS_BEFORE_WARNING:
            warnings.warn(
                f"drop_equal has dropped the last {_DROPS_BEFORE_WARNING:,} groups, and no item comes until returns "
                "differ; let the policy sample its actions, or give it tasks that it sometimes solves",
                stacklevel=2,
            )

    # Giving groups out

    def _with_advantages(self, groups: list[Group]) -> Rows:
        returns = np.array([[episode.total for episode in group] for group in groups]).swapaxes(0, 1)
        advantages = returns - returns.mean(0)
        if self.baseline == "leave_one_out":
            advantages *= self.size / (self.size - 1)
        if self.normalize:
            advantages /= returns.std(0, ddof=1) + 1e-8
        advantages = np.concatenate(np.where(_are_equal(groups), 0, advantages).swapaxes(0, 1), dtype=np.float32)
        parts = [episode.rows for group in groups for episode in group]
        rows = concatenated(parts)
        column = advantages.repeat([part.count for part in parts], 0)
        return rows.with_own_columns({"advantage": send(column, rows.layout.device)})

    # Saving and restoring

    def get_state(self) -> State:
        parts = [episode.rows for group in (*self._full, *self._filling.values()) for episode in group]
        return super().get_state() | {
            "waiting": concatenated(parts).leaves() if parts else {},
            "lengths": np.array([part.count for part in parts], np.int64),
            "full_groups": len(self._full),
            **saved_devices(self),
            "unflagged": dict(self._unflagged),
            "equal_groups": self.equal_groups,
            "incomplete_groups": self.incomplete_groups,
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._forget_episodes()
        if not initial_state:
            return
        self._unflagged = dict(initial_state["unflagged"])
        self.equal_groups, self.incomplete_groups = initial_state["equal_groups"], initial_state["incomplete_groups"]
        if leaves := initial_state["waiting"]:
            rows = Layout.of(leaves, device_for_saved_rows(self, initial_state)).check(*leaves_and_count(leaves))
            bounds = pairwise([0, *initial_state["lengths"].cumsum().tolist()])
            episodes = [self._episode(rows.take(slice(start, stop))) for start, stop in bounds]
            in_full_groups = initial_state["full_groups"] * self.size
            self._full = [episodes[start : start + self.size] for start in range(0, in_full_groups, self.size)]
            for episode in episodes[in_full_groups:]:
                self._add(episode)


def _are_equal(groups: list[Group]) -> np.ndarray:
    """Whether each group's returns are equal. `normalize` would blow a rounding error up to 1."""
    returns, roundings = np.array([[(each.total, each.rounding) for each in group] for group in groups]).swapaxes(0, 2)
    return np.ptp(returns, axis=0) <= roundings.max(0)


def _check_return(rows: Rows, marks: np.ndarray) -> None:
    """Raises unless an episode has one finite return, which is not known to be stale."""
    total = rows.array("episode_return")
    if not np.isfinite(total).all():
        raise ValueError(
            f"'episode_return' is not finite at {_place(marks)}, and would spoil its whole group; mend the reward, or "
            "put fb.NanGuard(steps, 'drop') before fb.Returns"
        )
    if (total != total[0]).any():
        raise ValueError(f"'episode_return' varies within the episode of {_place(marks)}; give all its rows the same")
    has_rewards = "reward" in rows.layout.fields and "return_to_go" in rows.layout.fields
    if has_rewards and (marks[-1]["terminated"] or marks[-1]["truncated"]):
        reward = rows.array("reward")
        was_changed = not np.array_equal(reward[-1], rows.array("return_to_go")[-1])  # Returns leaves these two equal.
        if was_changed and not np.allclose(reward.sum(0, np.float64), total[0], 0, 1e-5 * np.abs(reward).sum()):
            raise ValueError(
                f"'reward' was changed after Returns had summed it, at {_place(marks)}, and Groups would go by the old "
                "'episode_return'; change rewards before fb.Returns, or change only 'episode_return' after it"
            )


def _place(marks: np.ndarray) -> str:
    return f"env_id {marks[0]['env_id']}, episode_id {marks[0]['episode_id']}"
