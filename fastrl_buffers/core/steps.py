"""The stream of steps: the keys that its rows have, and `StepReader`, through which a stage reads it in time order.

A row is one transition. Three ids place it: `env_id` names its lane (the rows of one env), `episode_id` its episode,
and `step_id` its step in that episode. Two flags, `terminated` and `truncated`, mark an episode's last row. A row's
ids and flags together are its marks. Lanes may be interleaved, but each lane's rows come in time order. Where a lane's
ids skip without a flag, rows were lost: that is a break, and no stage joins the rows on its two sides.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..kernels import lanes, memory
from ..kernels.episodes import CLOCK, count_ages
from ..kernels.frames import differing_rows
from .devices import fetch, send
from .layout import Layout, leaves_and_count
from .leaves import Field, Key, as_array, as_tensor, as_tensors, copied, key_path, keys_under
from .pipe import Pipe, State
from .rows import ONE_STEP, Rows, Want
from .spec import ENV_REWARD, REWARDS, require_stream, spec_of

IDS = ("env_id", "episode_id", "step_id")
FLAGS = ("terminated", "truncated")
FINAL_OBS_MISSING = "final_obs_missing"  # The key that marks a row whose `next_obs` only repeats its `obs`.
VERSION = "policy_version"  # The key that says which version of the policy chose a row's action.

FLOAT = Field(torch.float32, ())
INT = Field(torch.int64, ())
BOOL = Field(torch.bool, ())
MARKS = Layout({name: INT if name in IDS else BOOL for name in IDS + FLAGS})  # As in `lanes.MARK`.
MERGED: dict[Key, Field] = {"span": INT, "discount": FLOAT}  # The keys that an n-step row has besides.

_EMPTY_CLOCK = np.empty(0, CLOCK)

_Array = TypeVar("_Array", np.ndarray, Tensor)


# Keys


def is_next(key: Key) -> bool:
    """Returns whether the key describes the state after a step, as `next_obs` and `next_hidden` do."""
    return key_path(key)[0].startswith("next_")


def comes_from_last_step(key: Key) -> bool:
    """Whether a merged row takes this key from its window's last step, and not from the first."""
    return key in FLAGS or key == FINAL_OBS_MISSING or is_next(key)


def reads_next(keys: Iterable[Key] | None) -> bool:
    """Whether a learner that is given these keys, or with None all, can bootstrap."""
    return keys is None or any(map(is_next, keys))


def next_key(key: Key) -> Key:
    """Returns the key of the same value after a step: `next_obs` for `obs`, `("next_obs", "a")` for `("obs", "a")`."""
    return f"next_{key}" if isinstance(key, str) else (f"next_{key[0]}", *key[1:])


def refuse_keys(owner: str, keys: Iterable[Key], names: Iterable[Key]) -> None:
    """Raises if the stage `owner`, which writes the keys `names`, would overwrite one of its input's `keys`."""
    top_level_keys = {key_path(key)[0] for key in keys}
    for name in names:
        if name in top_level_keys:
            raise ValueError(
                f"{owner} reserves the key {name!r}, but its input already has one; rename or exclude it "
                "(or was this stage applied twice?)"
            )


def has_own_is_first(layout: Layout) -> bool:
    """Whether a user has given the rows an `is_first`. A stepper's comes with `prev_reward`, and needs no check."""
    return "is_first" in layout.positions and "prev_reward" not in layout.positions


def require_fields(
    owner: str, layout: Layout, fields: dict[Key, Field], per_signal: Iterable[Key] = (*REWARDS, "discount")
) -> None:
    """Raises unless each key of `fields` that the layout has is one scalar a row, of that field's dtype.

    The keys in `per_signal` may instead have one value for each of two or more reward signals.
    """
    for key, expected in fields.items():
        actual = layout.fields.get(key)
        if actual is None:
            if layout.has(key_path(key)[0]):
                raise TypeError(f"{owner} needs {key!r} to be one tensor, not nested keys")
            continue
        if actual.dtype is not expected.dtype:
            raise TypeError(f"{owner} needs {key!r} as {expected.dtype}, not {actual.dtype}; cast it")
        is_per_signal = key in per_signal and len(actual.shape) == 1 and actual.shape[0] > 1
        if actual.shape and not is_per_signal:
            shapes = "[rows], or [rows, K] for two or more signals" if key in per_signal else "[rows]"
            raise ValueError(
                f"{owner} needs one {key!r} a row, but each row has shape {list(actual.shape)}; "
                f"give it the shape {shapes}"
            )


# Marks


def marks_first(layout: Layout) -> Layout:
    """Returns the layout with all ids and flags added, packed so that each row begins with a `lanes.MARK` record."""
    packed = Layout(layout.fields | MARKS.fields, layout.device, within=Layout(MARKS.fields | layout.fields))
    return layout if (packed.keys, packed.offsets) == (layout.keys, layout.offsets) else packed


def host_columns(rows: Rows, part: Layout) -> Rows:
    """Returns only those columns of the rows that `part` has, on the CPU."""
    values, positions = rows.values, rows.layout.positions
    columns = [values[positions[key]] for key in part.keys]
    if rows.layout.device_or_none is not None:
        columns = fetch(columns)
    return Rows(part, rows.count, columns)


def marks_of(rows: Rows) -> np.ndarray:
    """Returns the ids and flags of rows that came from a `StepReader`, as an array of `lanes.MARK` records."""
    marks = np.empty(rows.count, lanes.MARK)
    if rows.layout.device_or_none is not None:
        rows = host_columns(rows, MARKS)
    lanes.read_marks(rows.handles, mark_places(rows.layout), marks)
    return marks


@lru_cache(maxsize=64)
def mark_places(layout: Layout) -> np.ndarray:
    """Returns the positions of the three ids and the two flags among a layout's keys, with -1 for those it lacks."""
    return np.array([layout.positions.get(key, -1) for key in MARKS.keys], np.int64)


def dead_ends(leaves: Mapping[Any, Any]) -> Any:
    """Marks the rows that have no successor: they are not terminated, and their true `next_obs` is missing.

    Nothing may bootstrap from such a row. The leaves are arrays or tensors. It returns None if they lack the mark.
    """
    missing, terminated = leaves.get(FINAL_OBS_MISSING), leaves.get("terminated")
    if missing is None:
        return None
    return missing != 0 if terminated is None else (missing != 0) & (terminated == 0)


def count_ids(
    marks: np.ndarray, *, episodes: bool = True, steps: bool = True, known: int = 0, gaps: np.ndarray | None = None
) -> np.ndarray:
    """Fills in the `episode_id` and `step_id` of `lanes.MARK` records, in place, by counting along each lane.

    A flag ends an episode, so the lane's next row is step 0 of the next episode. A lane's first row keeps the ids that
    it has, and the count goes on from there. In all other rows that are counted, the ids must start as 0.

    Args:
        episodes, steps: Whether to count `episode_id`, and whether to count `step_id`.
        known: This many rows at the front already have their ids.
        gaps: Marks the rows after which some were lost. One `step_id` is skipped there, which makes a break.

    Returns the position of the next row in each row's lane, or -1 for a lane's last row.
    """
    if gaps is None:
        gaps = np.zeros(len(marks), np.bool_)
    return lanes.number(marks, known, episodes, steps, gaps)


def find_jumps(next_obs: _Array, following_obs: _Array, among: np.ndarray | None = None) -> np.ndarray:
    """Marks the jumps: the rows whose `next_obs` is not the `obs` of the row that follows. NaN equals NaN.

    Both are arrays or both are tensors, of one shape `[rows, ...]`. Row `i` of `following_obs` is the `obs` that
    follows row `i` of `next_obs`. The result is a bool array `[rows]`, which is False outside the mask `among`.
    """
    jumps = np.ones(len(next_obs), np.bool_)
    if _are_alike_arrays(next_obs, following_obs):  # Rows with equal bytes need no further look.
        first, second = (np.asarray(x).reshape(len(x), -1).view(np.uint8) for x in (next_obs, following_obs))
        differing_rows(first, second, jumps)
    if among is not None:
        jumps &= among
    if len(rows := jumps.nonzero()[0]):
        if len(rows) < len(jumps):
            next_obs, following_obs = next_obs[rows], following_obs[rows]
        both_nan = (next_obs != next_obs) & (following_obs != following_obs)  # Only NaN differs from itself.
        jumps[rows] = as_array("obs", ((next_obs != following_obs) & ~both_nan).reshape(len(rows), -1).any(1))
    return jumps


def _are_alike_arrays(first: Any, second: Any) -> bool:
    if not (type(first) is type(second) is np.ndarray and first.size and first.dtype.kind in "biuf"):
        return False
    return first.dtype == second.dtype and first.flags.c_contiguous and second.flags.c_contiguous


def _has_same_bytes(first: Any, second: Any) -> bool:
    """A quick test, which says False for tensors."""
    return type(first) is type(second) is np.ndarray and first.tobytes() == second.tobytes()


# Reading in time order


class StepReader:
    """Pulls items from a stream of steps, checks their keys, and adds the ids that they lack.

    The first item fixes the keys, dtypes and shapes. Without `env_id`, all rows are one lane. A missing `episode_id` or
    `step_id` is counted from the flags.

    Args:
        owner: The name of the stage that reads, for error messages.
        source: The stream that it will read. One that is known not to be of steps in time order is refused at once.
        needs: The keys that the stage reads, besides the flags.
        writes: The keys that the stage adds, which the input must not have.
        remedy_if_merged: If given, n-step rows are refused, and the error offers this text as the remedy.
    """

    def __init__(
        self,
        owner: str,
        source: object = None,
        *,
        needs: tuple[str, ...] = (),
        writes: tuple[str, ...] = (),
        remedy_if_merged: str = "",
    ) -> None:
        require_stream(owner, spec_of(source), remedy_if_merged=remedy_if_merged)
        self._owner = owner
        self._needs = needs
        self._writes = writes
        self._remedy_for_merged = remedy_if_merged
        self.missing_ids: tuple[str, ...] = ()  # The ids that the items lack, and that this reader adds.
        self.clock = _EMPTY_CLOCK  # What `ages` remembers of each lane. It is replaced, and never written to.
        self._item_layout: Layout | None = None  # Known from the first item on.
        self._last_marks = np.empty(0, lanes.MARK)  # Each lane's last marks, from which its next ids are counted.
        self._last_next_obs: dict[Key, Any] = {}  # Of the last row, kept only if the stream has no ids at all.
        self._rows_may_be_lost = False  # Set when an exception passes through `pull`.

    def pull(self, source: Pipe, want: Want = ONE_STEP) -> Rows:
        """Returns the source's next rows, of which there is at least one, with all three ids.

        Rows that fail a check raise, and do not advance the ids.
        """
        rows_may_be_lost, self._rows_may_be_lost = self._rows_may_be_lost, True  # It stays so if anything below raises.
        layout = self._item_layout
        if layout is None:  # What is wrong with a stream shows at its first step.
            want = ONE_STEP
        rows = source.pull(want)
        while not rows.count:
            rows = source.pull(want)
        if layout is None or self.missing_ids:
            return self.read_rows(rows, rows_may_be_lost)
        if rows.layout is not layout:
            rows = layout.adopt(rows)
        self._rows_may_be_lost = False
        return rows

    def read(self, leaves: dict[Key, Any], count: int, rows_may_be_lost: bool = False) -> Rows:
        """Checks the `count` rows of an item that the caller already holds, and returns them with all three ids.

        `rows_may_be_lost` says that some may be missing between the item before and this one.
        """
        return self.read_rows((self._item_layout or Layout.of(leaves)).check(leaves, count), rows_may_be_lost)

    def read_rows(self, rows: Rows, rows_may_be_lost: bool = False) -> Rows:
        """As `read`, for Rows."""
        layout = self._item_layout
        if layout is None:
            leaves_and_count(rows)  # It refuses sequences.
            layout = self._check_first_item(rows.layout)
        rows = layout.adopt(rows)
        if self.missing_ids:
            rows = self._add_ids(rows, rows_may_be_lost)
        self._item_layout = layout
        self._rows_may_be_lost = False
        return rows

    def position(self) -> tuple[Any, ...]:
        """Returns where the count of ids stands, for `go_back`."""
        return self._last_marks, self._last_next_obs, self._rows_may_be_lost

    def go_back(self, position: tuple[Any, ...]) -> None:
        self._last_marks, self._last_next_obs, self._rows_may_be_lost = position

    def counting_state(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """For a kernel that counts on from the last rows, and updates these arrays. The rows must fit numpy.

        They are each lane's last marks, the columns `[pairs, 2]` of each `obs` and `next_obs` that must go on without a
        jump, and the last of each such `next_obs`.
        """
        layout: Any = self._item_layout
        pairs = [[layout.positions[key] for key in pair] for pair in self._obs_pairs]
        self._last_marks = self._last_marks.copy()
        self._last_next_obs = {key: as_array(key, self._last_next_obs[key]).copy() for _, key in self._obs_pairs}
        return self._last_marks, np.array(pairs, np.int64).reshape(-1, 2), [*self._last_next_obs.values()]

    def without_added_ids(self, rows: Rows) -> Rows:
        """Returns the rows without the ids that this reader has added to them."""
        if not self.missing_ids:
            return rows
        return rows.select([key for key in rows.layout.keys if key not in self.missing_ids])

    def ages(self, marks: np.ndarray) -> np.ndarray:
        """Returns each row's age: the number of steps since its episode began. Call it once for each item, in order.

        The age differs from `step_id` where a flag ends an episode and the source's ids run on, as at a lost life.
        """
        ages = np.empty(len(marks), np.int64)
        self.clock = count_ages(self.clock, marks, "episode_id" in self.missing_ids, ages)
        return ages

    def ages_for_is_first(self, rows: Rows) -> np.ndarray:
        """As `ages`, for an owner that makes `is_first` of them. It raises if the rows' own says something else."""
        marks = marks_of(rows)
        ages = self.ages(marks)
        if has_own_is_first(rows.layout):
            given = rows.array("is_first")
            if ((given != (ages == 0)) & (given != (marks["step_id"] == 0))).any():
                raise ValueError(
                    f"{self._owner} marks each episode's first step in 'is_first', and would overwrite the other "
                    "values that the rows have there; rename or exclude that key"
                )
        return ages

    def _check_first_item(self, layout: Layout) -> Layout:
        """Checks the first item's keys, and returns the layout that every item must have."""
        owner = self._owner
        merged = layout.has("span")
        if merged and self._remedy_for_merged:
            raise ValueError(f"{owner} got rows that are already merged (they have 'span'); {self._remedy_for_merged}")
        refuse_keys(owner, layout.keys, self._writes)

        required_keys = [*self._needs, *FLAGS]
        fields = MARKS.fields | ({"is_first": BOOL} if "mask" in self._writes else {})
        if "reward" in self._needs:
            fields |= {"reward": FLOAT, ENV_REWARD: FLOAT, FINAL_OBS_MISSING: BOOL}
        if merged:
            required_keys += ["discount", "step_id"]
            fields |= MERGED
        for name in required_keys:
            if not layout.has(name):
                raise ValueError(f"{owner} needs the key {name!r}, but its items have only {list(layout.keys)}")
        require_fields(owner, layout, fields)

        self.missing_ids = tuple(name for name in IDS if name not in layout.fields)
        self._layout_with_ids = marks_first(layout)
        self._added_ids = Layout(dict.fromkeys(self.missing_ids, INT))
        self._given_marks = Layout({key: field for key, field in MARKS.fields.items() if key in layout.fields})
        checked_for_jumps = keys_under(layout.keys, "obs") if self.missing_ids == IDS else []
        self._obs_pairs = [
            (key, next_key(key))
            for key in checked_for_jumps
            if next_key(key) in layout.fields and layout.fields[next_key(key)].shape == layout.fields[key].shape
        ]
        return layout if self.missing_ids else self._layout_with_ids

    def _add_ids(self, rows: Rows, rows_may_be_lost: bool) -> Rows:
        """Counts the missing ids on from each lane's last row, and returns the rows with them."""
        layout, count, last_next_obs = rows.layout, rows.count, self._last_next_obs
        if self._obs_pairs:
            last_next_obs, has_jumped = self._check_one_lane(rows, rows_may_be_lost)
            rows_may_be_lost &= has_jumped

        on_host = rows if layout.device_or_none is None else host_columns(rows, self._given_marks)
        ids = self._added_ids.empty_arrays((count,)) if rows.are_arrays else self._added_ids.empty((count,))
        # Several n-step rows carry each flag, so flags cannot count their episodes; `step_id` separates them.
        episodes = "episode_id" in self.missing_ids and "span" not in layout.positions
        places = mark_places(on_host.layout)
        last_marks = lanes.add_ids(
            self._last_marks, on_host.handles, places, count, episodes, rows_may_be_lost, memory.handles_of(ids)
        )
        if layout.device_or_none is not None:
            ids = [send(column, layout.device) for column in ids]
        self._last_marks, self._last_next_obs = last_marks, last_next_obs
        return rows.followed_by(self._layout_with_ids, ids)

    def _check_one_lane(self, rows: Rows, rows_may_be_lost: bool) -> tuple[dict[Key, Any], bool]:
        """Raises if the observations show that a stream without ids interleaves envs.

        It returns the last `next_obs`, and whether the first `obs` may be another than the one before these rows.
        """
        column = rows.numpy if rows.layout.fits_numpy else rows.__getitem__
        last_next_obs, has_jumped, is_broken = {}, not self._last_next_obs, False
        for obs_key, key in self._obs_pairs:
            obs, next_obs, last = column(obs_key), column(key), self._last_next_obs.get(key)
            if last is not None and not _has_same_bytes(last, obs if rows.count == 1 else obs[:1]):
                has_jumped |= bool(find_jumps(as_tensor(key, last).to(rows.layout.device), rows[obs_key][:1])[0])
            if rows.count > 1:
                goes_on = ~(rows.array("terminated") | rows.array("truncated"))[:-1]
                is_broken |= bool(find_jumps(next_obs[:-1], obs[1:], goes_on).any())
            last_next_obs[key] = copied(next_obs if rows.count == 1 else next_obs[-1:])

        if has_jumped and self._last_next_obs and len(self._last_marks) and not rows_may_be_lost:
            is_broken |= not any(self._last_marks[name][-1] for name in FLAGS)
        if is_broken:
            raise ValueError(
                f"{self._owner} needs time order, but an unflagged row's 'next_obs' is not the next row's 'obs'. If "
                "the stream interleaves envs, give each row an int64 'env_id'; if rows are missing, a 'step_id'"
            )
        return last_next_obs, has_jumped

    def get_state(self) -> State:
        return {
            "newest": self._last_marks.copy(),
            "next_obs": copied(as_tensors(self._last_next_obs)),
            "disturbed": self._rows_may_be_lost,
            "clock": self.clock,
        }

    def reset(self, state: State | None) -> None:
        """Restores a state from `get_state`. With None, each lane's next row starts a new episode."""
        if state is None:
            self.clock = _EMPTY_CLOCK
            self._last_marks = self._last_marks.copy()
            self._last_marks["truncated"] = True
        else:
            self.clock = state.get("clock", _EMPTY_CLOCK)  # An older checkpoint may lack it.
            self._last_marks = state["newest"]
            self._last_next_obs = state["next_obs"]
            self._rows_may_be_lost = state["disturbed"]


class OrderedPipe(Pipe):
    """The base of the stages that read their source through a `StepReader`. It saves and restores that reader."""

    _reader: StepReader

    def get_state(self) -> State:
        return super().get_state() | {"reader": self._reader.get_state()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._reader.reset(initial_state["reader"] if initial_state else None)
