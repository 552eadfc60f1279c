"""Sorts the rows of interleaved lanes into episodes, for the writers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.checks import check_bool
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Field, Key, RaggedField, as_array, as_objects, key_path, keys_under
from ..core.ragged import Ragged
from ..core.rows import Rows
from ..core.steps import IDS, StepReader, find_jumps, marks_of, next_key
from ..kernels import lanes
from .base_reader import Episode
from .round_trip_notes import STORABLE_DTYPES
from .single_pass import BATCH_BYTES
from .text import TEXT_FIELD

BATCH_ITEMS = 256  # At most this many items are sorted at once.
Leaves = dict[Key, np.ndarray]


class EpisodeSorter:
    """Yields the episodes of `items` in the order in which they end. It holds only those that are under way.

    `layout` describes the rows without their ids. `obs_keys` are the keys that a format stores as T+1 values an
    episode, in place of both `x` and `next_x`. An episode's text is an array of `str` objects.

    Args:
        owner: The writer's name, for messages.
        obs_names: The top-level keys under which to look for `obs_keys`.
        partial: Whether to keep episodes that lack their start or their end.
    """

    def __init__(self, owner: str, items: Iterator[Any], obs_names: Sequence[str], partial: bool) -> None:
        self._owner = owner
        self._keeps_partial = check_bool("partial", partial)
        self._reader = StepReader(
            owner,
            needs=("obs", "next_obs", "action", "reward"),
            remedy_if_merged="write the steps before the StepMerger",
        )
        self._items = items
        self._pieces_by_lane: dict[int, list[Leaves]] = {}  # Of the episodes that are under way.
        self._last_marks = np.empty(0, lanes.MARK)  # The last row of each of those episodes.

        self._first_rows = self._pull()
        if self._first_rows is None:
            raise ValueError(f"{owner} got no steps; a pipe that has ended needs reset()")
        fields = {key: field for key, field in self._first_rows.layout.fields.items() if key not in IDS}
        self.layout = Layout(fields)
        self.obs_keys = [
            key for name in obs_names for key in keys_under(fields, name) if fields.get(next_key(key)) == fields[key]
        ]
        for key, field in fields.items():
            _require_storable(owner, key, field)
            if key_path(key)[0] == "obs" and key not in self.obs_keys:
                raise ValueError(f"{owner} needs {next_key(key)!r}, with the dtype and shape of {key!r}")

    def stored_keys(self) -> list[Key]:
        """Returns the keys that need a place in the dataset: all but the `next_x` of the `obs_keys`."""
        implied = {next_key(key) for key in self.obs_keys}
        return [key for key in self.layout.keys if key not in implied]

    def __iter__(self) -> Iterator[Episode]:
        any_yielded = False
        for pieces in self._unbroken_runs():
            for episode in self._split_at_jumps(_join_and_clear(pieces)):
                has_end = episode.leaves["terminated"][-1] or episode.leaves["truncated"][-1]
                if self._keeps_partial or (has_end and episode.first_step == 0):
                    any_yielded = True
                    yield episode
        if not any_yielded:
            raise ValueError(f"{self._owner} got no whole episode; collect more steps, or pass partial=True")

    def _pull(self) -> Rows | None:
        for leaves, count in map(leaves_and_count, self._items):
            if count:
                return self._reader.read(leaves, count)
        return None

    def _batches(self) -> Iterator[tuple[Leaves, np.ndarray]]:
        """Yields the arrays and marks of many items at once. They are copies, since a source may reuse its arrays."""
        rows = self._first_rows
        self._first_rows = None
        parts: list[Leaves] = []
        marks: list[np.ndarray] = []
        nbytes = 0
        while rows is not None:
            parts.append({key: _copy_of(key, leaf) for key, leaf in rows.leaves().items()})
            marks.append(marks_of(rows))
            parts[-1]["step_id"] = self._reader.ages(marks[-1])
            nbytes += rows.count * rows.layout.width + sum(rows[key].nbytes for key in rows.layout.ragged_keys)
            del rows  # So that the item is not held beside its copy.
            if nbytes > BATCH_BYTES or len(parts) == BATCH_ITEMS:
                yield _join_and_clear(parts), np.concatenate(marks)
                marks = []
                nbytes = 0
            rows = self._pull()
        if parts:
            yield _join_and_clear(parts), np.concatenate(marks)

    def _unbroken_runs(self) -> Iterator[list[Leaves]]:
        """Yields the pieces of each run of consecutive steps, once a flag, a break or the source's end has ended it."""
        for leaves, new_marks in self._batches():
            known = len(self._last_marks)
            marks = np.concatenate([self._last_marks, new_marks])
            successor = lanes.successors(marks, np.ones(len(marks), np.int64))
            by_lane = np.argsort(marks["env_id"], kind="stable")
            run_starts = np.flatnonzero(successor[by_lane[:-1]] != by_lane[1:]) + 1
            may_go_on = (lanes.following(marks) < 0) & ~marks["terminated"] & ~marks["truncated"]
            for run in sorted(np.split(by_lane, run_starts), key=lambda run: run[-1]):
                lane = int(marks["env_id"][run[0]])
                new_rows = run[run >= known] - known
                if len(new_rows) == len(new_marks):
                    self._pieces_by_lane.setdefault(lane, []).append(leaves)
                elif len(new_rows):
                    piece = {key: leaf[new_rows] for key, leaf in leaves.items()}
                    self._pieces_by_lane.setdefault(lane, []).append(piece)
                if not may_go_on[run[-1]]:
                    yield self._pieces_by_lane.pop(lane)
            self._last_marks = marks[may_go_on]
        for lane in list(self._pieces_by_lane):
            yield self._pieces_by_lane.pop(lane)

    def _split_at_jumps(self, leaves: Leaves) -> Iterator[Episode]:
        """Splits a run wherever `next_obs` is not the next `obs`, since a format keeps only the last `next_obs`."""
        step_id = leaves["step_id"]
        cuts = {0, len(step_id)}
        for key in self.obs_keys:
            jumps = _jumps(leaves[key], leaves[next_key(key)])
            if len(jumps) and not self._keeps_partial:
                raise ValueError(
                    f"{next_key(key)!r} at step_id {step_id[jumps[0]]} is not the next row's {key!r}, and "
                    f"{self._owner} can keep only one; pass partial=True to cut the episode wherever that happens"
                )
            cuts.update((jumps + 1).tolist())
        for start, stop in itertools.pairwise(sorted(cuts)):
            yield Episode({key: leaf[start:stop] for key, leaf in leaves.items()}, int(step_id[start]))


def _require_storable(owner: str, key: Key, field: Field) -> None:
    if type(field) is RaggedField and field != TEXT_FIELD:
        remedy = (
            "give each text a key of its own" if field.kind.is_text else "make it so with its padded(length) in a map"
        )
        raise TypeError(
            f"{owner} cannot store {key!r}, which is {field}, since the format holds only one text or a fixed shape in "
            f"a row; {remedy}, exclude it, or keep the rows as they are in a ReplayBuffer, with fb.save"
        )
    if field.dtype not in STORABLE_DTYPES.values() or not field.nbytes:
        raise TypeError(f"{owner} cannot store {key!r}, which is {field.dtype} {list(field.shape)}; exclude it")


def _copy_of(key: Key, leaf: Any) -> np.ndarray:
    return as_objects(key, leaf) if type(leaf) is Ragged else as_array(key, leaf).copy()


def _jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Numbers are compared as bytes, so that even the sign of a zero survives the round trip."""
    if obs.dtype == object:
        return np.flatnonzero(next_obs[:-1] != obs[1:])
    obs, next_obs = (values.reshape(len(values), -1).view(np.uint8) for values in (obs, next_obs))
    return np.flatnonzero(find_jumps(next_obs[:-1], obs[1:]))


def _join_and_clear(parts: list[Leaves]) -> Leaves:
    """Concatenates the parts, and empties the list so that the rows are not held twice."""
    joined = parts[0] if len(parts) == 1 else {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    parts.clear()
    return joined
