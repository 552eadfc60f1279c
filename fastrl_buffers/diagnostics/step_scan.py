"""Reads steps once and keeps a few numbers of each row, however large its observations, for the audit and plots."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from tensordict import TensorDictBase

from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, as_array, keys_under
from ..core.ragged import Ragged, bytes_of
from ..core.steps import FLAGS, IDS, count_ids, find_jumps, next_key
from ..datasets.single_pass import iterate_once
from ..kernels import digests, lanes
from ..kernels.episodes import CLOCK, count_ages
from ..replay.mixer import Mixer
from ..replay.protocol import AnyBuffer

_COPIED_KEYS = (*IDS, *FLAGS, "reward", "span", "discount", "value", "advantage", "value_target", "final_obs_missing")


class StepScan:
    """A summary of the first `max_rows` rows of some items, with an entry for each row in each array.

    `columns` has the small keys that the rows have, such as the ids, `reward` and `value`, and "item", the number of
    the item that each row came in. If the rows have observations, it also has:

    - "obs" and "next_obs": a 64-bit digest of each, which is equal where the observations are.
    - "obs_distance": the sum of the absolute differences between the two. Ragged entries that differ count as 1.
    - "same_memory": whether the two were one array.
    """

    layout: Layout
    count: int  # Of rows.
    merged: bool  # Whether they are n-step rows.
    shuffled: bool  # Whether they are out of time order, as samples and minibatches are.
    marks: np.ndarray  # The ids and flags as `lanes.MARK` records. Missing ids are counted.
    span: np.ndarray  # The number of steps that the row covers.
    next_in_lane: np.ndarray  # The position of the lane's next row, or -1.
    successor: np.ndarray  # The position of the row that starts where this one ends, or -1.
    terminated: np.ndarray
    flagged: np.ndarray  # Whether the row is terminated or truncated.
    ends_episode: np.ndarray  # As `flagged`, but only for the last of the n-step rows that carry one flag.
    episode_length: np.ndarray  # The steps from the episode's start to the end of this row.

    def __init__(self, items: Iterable[Any], max_rows: int | None) -> None:
        self.count = 0
        self.shuffled = False
        self.not_finite: dict[Key, list[np.ndarray]] = defaultdict(list)  # The rows with NaN or inf, by key.
        self.standardised: list[bool] = []  # For each item, whether its advantages have mean 0 and deviation 1.
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        layout = None
        for item in items:
            if isinstance(item, TensorDictBase) and item.ndim == 2 and "mask" in item:
                item = item[item["mask"]]
                self.shuffled = True
            leaves, count = leaves_and_count(item)
            if not count:
                continue
            layout = layout or _layout_with_flags(leaves)
            checked: dict[Key, Any] = layout.check(leaves, count).leaves()
            ragged = {key: checked.pop(key) for key in layout.ragged_keys}
            arrays = {key: as_array(key, leaf) for key, leaf in checked.items()}
            self.standardised.append("advantage" in arrays and _is_standardised(arrays["advantage"]))
            if max_rows is not None:
                count = min(count, max_rows - self.count)
            for name, column in self._summarise(arrays, ragged, count).items():
                parts[name].append(column)
            parts["item"].append(np.full(count, len(parts["item"])))
            self.count += count
            if self.count == max_rows:
                break
        if layout is None:
            raise ValueError("source gave no rows; a pipe that has ended needs reset()")
        self.layout = layout
        self.columns = {name: np.concatenate(columns) for name, columns in parts.items()}
        self._work_out_time_order()

    def jumps(self, rows: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Marks those of `rows` whose `next_obs` is not the `obs` of the row at `following[row]`."""
        return find_jumps(self.columns["next_obs"][rows], self.columns["obs"][following[rows]])

    def _summarise(self, arrays: dict[Key, np.ndarray], ragged: dict[Key, Ragged], count: int) -> dict[str, np.ndarray]:
        """Returns the columns of an item's first `count` rows, as copies: a faulty source may write to it later."""
        flat = {key: array[:count].reshape(count, -1) for key, array in arrays.items()}
        for key, array in flat.items():
            if array.dtype.kind in "fc":
                finite = np.isfinite(array)
                if not finite.all():
                    self.not_finite[key].append(self.count + np.flatnonzero(~finite.all(1)))
        entries: dict[Key, Any] = {key: leaf[:count].reshape(count, -1).cpu() for key, leaf in ragged.items()}
        for key, leaf in entries.items():
            if len(rows := _rows_that_are_not_finite(leaf)):
                self.not_finite[key].append(self.count + rows)
        columns = _observation_columns(flat, entries, count)
        for name in _COPIED_KEYS:
            if name in flat:
                column = flat[name]
                columns[name] = (column.squeeze(1) if column.shape[1] == 1 else column).copy()
        return columns

    def _work_out_time_order(self) -> None:
        columns = self.columns
        self.marks = np.zeros(self.count, lanes.MARK)
        for name in (*IDS, *FLAGS):
            if name in columns:
                if columns[name].ndim > 1:
                    raise ValueError(f"audit needs one {name!r} a row, not {columns[name].shape[1]}")
                self.marks[name] = columns[name]
        self.merged = "span" in columns
        counts_episodes = "episode_id" not in columns and not self.merged
        self.next_in_lane = count_ids(self.marks, episodes=counts_episodes, steps="step_id" not in columns)
        self.span = columns["span"].astype(np.int64) if self.merged else np.ones(self.count, np.int64)
        self.successor = lanes.successors(self.marks, self.span)
        self.terminated = self.marks["terminated"].copy()
        self.flagged = self.marks["terminated"] | self.marks["truncated"]

        step = self.marks["step_id"].copy()
        episode = self.marks["episode_id"].copy()
        has_next = self.next_in_lane >= 0
        next_step = step[self.next_in_lane]
        episode_goes_on = has_next & (episode[self.next_in_lane] == episode) & (next_step > step)
        # Several n-step rows carry an episode's flag. The last of them is not overlapped by the next row.
        self.ends_episode = self.flagged & ~(episode_goes_on & (next_step < step + self.span))
        self.episode_length = step + self.span - self._episode_start_steps(counts_episodes)
        in_order = episode_goes_on | self.flagged | ~has_next
        self.shuffled |= self.layout.has("index") or ("env_id" in columns and in_order.mean() < 0.75)

    def _episode_start_steps(self, episodes_were_counted: bool) -> np.ndarray:
        """Returns the `step_id` at which each row's episode began. It is not 0 where ids run on after a flag."""
        marks = self.marks.copy()
        marks["terminated"] = self.ends_episode
        marks["truncated"] = False
        marks["step_id"] += (self.span - 1) * self.ends_episode
        step = marks["step_id"].copy()
        count_ages(
            np.empty(0, CLOCK), marks, episodes_were_counted, marks["step_id"]
        )  # It turns each step_id into an age.
        return step - marks["step_id"]


def _is_standardised(values: np.ndarray) -> bool:
    return bool(abs(values.mean()) < 1e-3 and abs(values.std() - 1) < 0.05)


def _rows_that_are_not_finite(leaf: Ragged) -> np.ndarray:
    """Takes entries `[rows, n]` on the host."""
    entries = leaf.entries_in_order()
    if not (leaf.is_floating_point() or leaf.is_complex()):
        return np.empty(0, np.int64)
    places = np.nonzero(~np.isfinite(as_array("values", entries.values)))[0]
    return np.unique((np.searchsorted(entries.offsets, places, "right") - 1) // leaf.shape[1])


def _digests_of_entries(leaf: Ragged) -> np.ndarray:
    """Returns a uint64 for each entry, which is equal where the entries' bytes are."""
    entries = leaf.entries_in_order()
    data, bounds = bytes_of(entries.values).data, (entries.offsets * leaf.kind.value_bytes).tolist()
    hashes = [xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in pairwise(bounds)]
    return np.array(hashes, np.uint64).reshape(leaf.shape)


def _observation_pairs(leaves: dict[Key, Any]) -> list[tuple[Any, Any]]:
    """Returns each leaf of `obs` that has a `next_obs` of its shape, together with that."""
    pairs = [(leaves[key], leaves[next_key(key)]) for key in keys_under(leaves, "obs") if next_key(key) in leaves]
    return [(obs, next_obs) for obs, next_obs in pairs if obs.shape == next_obs.shape and obs.shape[1]]


def _observation_columns(flat: dict[Key, np.ndarray], entries: dict[Key, Ragged], count: int) -> dict[str, np.ndarray]:
    """Returns the columns about observations. Each leaf is `[count, n]`."""
    pairs = _observation_pairs(flat)
    ragged_pairs = [(obs, next_obs) for obs, next_obs in _observation_pairs(entries) if obs.kind == next_obs.kind]
    if not (pairs or ragged_pairs):
        return {}
    same_memory = any(obs.ctypes.data == next_obs.ctypes.data for obs, next_obs in pairs)
    columns = {
        "obs": np.zeros(count, np.uint64),
        "next_obs": np.zeros(count, np.uint64),
        "obs_distance": np.zeros(count),
        "same_memory": np.full(count, same_memory),
    }
    for obs, next_obs in pairs:
        narrowest = np.float32 if obs.dtype == np.float16 else np.uint8  # The kernels take no float16 and no bool.
        dtype = np.result_type(obs, next_obs, narrowest)
        obs = np.ascontiguousarray(obs, dtype)
        next_obs = np.ascontiguousarray(next_obs, dtype)
        widest_word = f"u{math.gcd(8, obs[0].nbytes)}"
        digests.mix(columns["obs"], obs.view(widest_word))
        digests.mix(columns["next_obs"], next_obs.view(widest_word))
        digests.add_distances(columns["obs_distance"], obs.real, next_obs.real)
    for pair in ragged_pairs:
        obs, next_obs = map(_digests_of_entries, pair)
        digests.mix(columns["obs"], obs)
        digests.mix(columns["next_obs"], next_obs)
        columns["obs_distance"] += (obs != next_obs).sum(1)
    return columns


def _layout_with_flags(leaves: dict[Key, Any]) -> Layout:
    layout = Layout.of(leaves)
    missing = [name for name in FLAGS if name not in layout.fields]
    if missing:
        remedy = "convert them with from_torchrl" if layout.has("next") else "a single 'done' must be split into both"
        raise ValueError(f"audit needs the keys {missing}, but the rows have only {list(layout.keys)}; {remedy}")
    return layout


def stored_items(name: str, steps: Any) -> Iterator[Any]:
    """Yields the items of a TensorDict, a list or a buffer. It refuses a pipe, which reading would advance."""
    if isinstance(steps, Mixer):
        raise TypeError(f"{name} is a Mixer, whose buffers each have their own episodes; pass one, as mixer.buffers[0]")
    if not isinstance(steps, TensorDictBase | Mapping | list | tuple | AnyBuffer):
        raise TypeError(
            f"{name} must be a TensorDict, a list of them or a buffer, not a {type(steps).__name__}, which showing "
            "would advance; take items from a pipe first"
        )
    for item in iterate_once(name, steps, name, progress=False):
        if isinstance(item, TensorDictBase) and "mask" in item and item.ndim > 1:
            raise ValueError(
                f"{name} are sequences, which cut episodes up; pass the rollout or buffer that they came from"
            )
        yield item
