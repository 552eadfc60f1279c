"""What an audit keeps of each row: a few numbers, whatever the size of its observations."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.layout import Key, Layout, as_array, keys_under, leaves_and_count
from ..core.steps import FLAGS, IDS, next_key
from ..datasets.single_pass import items
from ..kernels import digests, lanes
from ..replay.buffer import AnyBuffer

_KEPT = (*IDS, *FLAGS, "reward", "span", "discount", "value", "advantage", "value_target", "final_obs_missing")


class Evidence:
    """`columns` by name. `obs` and `next_obs` are digests, `distance` lies between the two, and `item` counts."""

    def __init__(self, items: Iterable[Any], most: int | None) -> None:
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.not_finite: dict[Key, list[np.ndarray]] = defaultdict(list)
        self.count, layout = 0, None
        self.standardised: list[bool] = []  # By item, whether its advantages are.
        self.shuffled = False
        for item in items:
            if isinstance(item, TensorDictBase) and item.ndim == 2 and "mask" in item:
                item, self.shuffled = item[item["mask"]], True
            leaves, count = leaves_and_count(item)
            if count:
                layout = layout or _admitted(leaves)
                arrays = {key: as_array(key, leaf) for key, leaf in layout.check(leaves, count).leaves().items()}
                given = arrays.get("advantage", np.zeros(1))
                self.standardised.append(bool(abs(given.mean()) < 1e-3 and abs(given.std() - 1) < 0.05))
                count = count if most is None else min(count, most - self.count)
                for name, column in self._read({key: leaf[:count] for key, leaf in arrays.items()}, count).items():
                    parts[name].append(column)
                parts["item"].append(np.full(count, len(parts["item"])))
                self.count += count
            if self.count == most:
                break
        if layout is None:
            raise ValueError("source gave no rows; a pipe that has ended needs reset()")
        self.layout: Layout = layout
        self.columns = {name: np.concatenate(columns) for name, columns in parts.items()}
        self._order()

    def _read(self, arrays: dict[Key, np.ndarray], count: int) -> dict[str, np.ndarray]:
        """Copies, since a faulty source may write into an item later."""
        rows = {key: array.reshape(count, -1) for key, array in arrays.items()}
        for key, array in rows.items():
            if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
                self.not_finite[key].append(self.count + np.flatnonzero(~finite.all(1)))
        columns = {
            name: rows[name].squeeze(1) if rows[name].shape[1] == 1 else rows[name] for name in _KEPT if name in rows
        }
        columns = {name: column.copy() for name, column in columns.items()}
        pairs = [(rows[key], rows[next_key(key)]) for key in keys_under(rows, "obs") if next_key(key) in rows]
        if pairs := [pair for pair in pairs if pair[0].shape == pair[1].shape and pair[0].size]:
            columns |= {name: np.zeros(count, np.uint64) for name in ("obs", "next_obs")}
            columns |= {"distance": np.zeros(count), "shared": np.full(count, any(map(_same_memory, pairs)))}
        for pair in pairs:
            common = np.result_type(*pair, np.float32 if pair[0].dtype == np.float16 else np.uint8)
            before, after = (np.ascontiguousarray(array, common) for array in pair)
            for name, array in (("obs", before), ("next_obs", after)):
                digests.mix(columns[name], array.view(f"u{math.gcd(8, array[0].nbytes)}"))
            digests.add_distances(columns["distance"], before.real, after.real)
        return columns

    def _order(self) -> None:
        """Sets each row's `marks`, the row `after` it in its lane, and its `successor`, which starts where it ends."""
        columns, marks = self.columns, np.zeros(self.count, lanes.MARK)
        for name in (*IDS, *FLAGS):
            if name in columns:
                if columns[name].ndim > 1:
                    raise ValueError(f"audit needs one {name!r} a row, not {columns[name].shape[1]}")
                marks[name] = columns[name]
        self.merged, no_gaps = "span" in columns, np.zeros(self.count, np.bool_)
        episodes = "episode_id" not in columns and not self.merged
        self.marks, self.after = marks, lanes.number(marks, 0, episodes, "step_id" not in columns, no_gaps)
        self.span = columns["span"].astype(np.int64) if self.merged else np.ones(self.count, np.int64)
        self.successor = lanes.successors(marks, self.span)
        self.terminated, self.ended = marks["terminated"].copy(), marks["terminated"] | marks["truncated"]
        step, episode = marks["step_id"].copy(), marks["episode_id"].copy()
        goes_on = (self.after >= 0) & (episode[self.after] == episode) & (step[self.after] > step)
        # Several merged rows carry an episode's flag. The last of them is not overlapped by the next row.
        self.last = self.ended & ~(goes_on & (step[self.after] < step + self.span))
        self.lengths = step + self.span - self._origins(episodes)
        follows = goes_on | self.ended | (self.after < 0)
        self.shuffled |= self.layout.has("index") or ("env_id" in columns and follows.mean() < 0.75)

    def _origins(self, counted: bool) -> np.ndarray:
        """The `step_id` at which each row's episode began."""
        marks = self.marks.copy()
        marks["terminated"], marks["truncated"] = self.last, False
        marks["step_id"] += (self.span - 1) * self.last
        step = marks["step_id"].copy()
        lanes.count_ages(np.empty(0, lanes.CLOCK), marks, counted)
        return step - marks["step_id"]


def _same_memory(pair: tuple[np.ndarray, np.ndarray]) -> bool:
    return bool(pair[0].ctypes.data == pair[1].ctypes.data)


def _admitted(leaves: dict[Key, Any]) -> Layout:
    layout = Layout.of(leaves)
    if missing := [name for name in FLAGS if name not in layout.fields]:
        hint = "convert them with from_torchrl" if layout.has("next") else "a single 'done' must be split into both"
        raise ValueError(f"audit needs the keys {missing}, but the rows have only {list(layout.keys)}; {hint}")
    return layout


def at_rest(name: str, steps: Any) -> Iterator[Any]:
    if not isinstance(steps, TensorDictBase | Mapping | list | tuple | AnyBuffer):
        raise TypeError(
            f"{name} must be a TensorDict, a list of them or a buffer, not a {type(steps).__name__}, which showing "
            "would advance; take items from a pipe first"
        )
    for item in items(name, steps, name, False):
        if isinstance(item, TensorDictBase) and "mask" in item and item.ndim > 1:
            raise ValueError(
                f"{name} are sequences, which cut episodes up; pass the rollout or buffer that they are of"
            )
        yield item
