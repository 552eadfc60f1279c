"""Sorts the rows of interleaved lanes into episodes, for the writers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.checks import check_bool
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Field, Key, RaggedField, as_array, as_objects, key_path, keys_under
from ..core.ragged import Ragged
from ..core.steps import IDS, StepReader, find_jumps, marks_of, next_key
from ..kernels import lanes
from .base_reader import Episode
from .round_trip_notes import STORABLE_DTYPES
from .single_pass import BATCH_BYTES
from .text import TEXT_FIELD

BATCH_ITEMS = 256  # At most this many items are sorted at once.
Leaves = dict[Key, np.ndarray]


class CopiedRows(NamedTuple):
    """The rows of one item. They are copies, since a source may reuse its arrays. Text is an array of `str` objects."""

    leaves: Leaves
    marks: np.ndarray
    nbytes: int


class OpenEpisode:
    """Gathers the rows of an episode that is under way."""

    def __init__(self) -> None:
        self._pieces: list[Leaves] = []

    def add(self, piece: Leaves) -> None:
        self._pieces.append(piece)

    def finish(self) -> dict[Key, Any]:
        return _join_and_clear(self._pieces)


class _Lane(NamedTuple):
    episode: OpenEpisode
    last_next_obs: Leaves  # One row for each of the `obs_keys`.


class EpisodeSorter:
    """Gives episodes in the order in which they end. It holds only those that are under way.

    Once it has read a row, `layout` describes the rows without their ids, and `obs_keys` are the keys that a format
    stores as T+1 values an episode, in place of both `x` and `next_x`.

    Args:
        owner: The writer's name, for messages.
        obs_names: The top-level keys under which to look for `obs_keys`.
        partial: Whether to keep episodes that lack their start or their end.
    """

    layout: Layout

    def __init__(self, owner: str, obs_names: Sequence[str], partial: bool) -> None:
        self.obs_keys: list[Key] = []
        self.open_episode: Callable[[], OpenEpisode] = OpenEpisode
        self._owner, self._obs_names = owner, obs_names
        self._keeps_partial = check_bool("partial", partial)
        self._reader = StepReader(
            owner,
            needs=("obs", "next_obs", "action", "reward"),
            remedy_if_merged="write the steps before the StepMerger",
        )
        self._lanes: dict[int, _Lane] = {}  # Those that have an episode under way.
        self._last_marks = np.empty(0, lanes.MARK)  # The last row of each of those episodes.

    def stored_keys(self) -> list[Key]:
        """Returns the keys that need a place in the dataset: all but the `next_x` of the `obs_keys`."""
        implied = {next_key(key) for key in self.obs_keys}
        return [key for key in self.layout.keys if key not in implied]

    def episodes_of(self, items: Iterator[Any]) -> Iterator[Episode]:
        """Reads the first item at once, and the others as the episodes are taken."""
        copies = (self.read(leaves, count) for leaves, count in map(leaves_and_count, items) if count)
        first = list(itertools.islice(copies, 1))
        if not first:
            raise ValueError(f"{self._owner} got no steps; a pipe that has ended needs reset()")
        return self._require_some(self._sort_in_batches(first, copies))

    def _sort_in_batches(self, batch: list[CopiedRows], later: Iterator[CopiedRows]) -> Iterator[Episode]:
        nbytes = batch[0].nbytes
        while True:
            if nbytes > BATCH_BYTES or len(batch) == BATCH_ITEMS:
                yield from self.sort(batch)
                nbytes = 0
            if (rows := next(later, None)) is None:
                break
            batch.append(rows)
            nbytes += rows.nbytes
            del rows
        yield from self.sort(batch)
        yield from self.finish()

    def _require_some(self, episodes: Iterator[Episode]) -> Iterator[Episode]:
        any_yielded = False
        for episode in episodes:
            any_yielded = True
            yield episode
        if not any_yielded:
            raise ValueError(f"{self._owner} got no whole episode; collect more steps, or pass partial=True")

    def read(self, leaves: dict[Key, Any], count: int) -> CopiedRows:
        """Checks and copies the rows of the next item."""
        rows = self._reader.read(leaves, count)
        if not self.obs_keys:
            self._take_layout(rows.layout)
        copies, marks = {key: _copy_of(key, leaf) for key, leaf in rows.leaves().items()}, marks_of(rows)
        copies["step_id"] = self._reader.ages(marks)
        nbytes = rows.count * rows.layout.width + sum(rows[key].nbytes for key in rows.layout.ragged_keys)
        return CopiedRows(copies, marks, nbytes)

    def _take_layout(self, layout: Layout) -> None:
        fields = {key: field for key, field in layout.fields.items() if key not in IDS}
        under_names = (key for name in self._obs_names for key in keys_under(fields, name))
        obs_keys = [key for key in under_names if fields.get(next_key(key)) == fields[key]]
        for key, field in fields.items():
            _require_storable(self._owner, key, field)
            if key_path(key)[0] == "obs" and key not in obs_keys:
                raise ValueError(f"{self._owner} needs {next_key(key)!r}, with the dtype and shape of {key!r}")
        self.layout, self.obs_keys = Layout(fields), obs_keys

    def sort(self, batch: list[CopiedRows]) -> Iterator[Episode]:
        """Yields the episodes that a flag or a break in these rows ends. It empties the list."""
        if not batch:
            return
        known = len(self._last_marks)
        marks = np.concatenate([self._last_marks, *(rows.marks for rows in batch)])
        parts = [rows.leaves for rows in batch]
        batch.clear()
        leaves = _join_and_clear(parts)

        successor = lanes.successors(marks, np.ones(len(marks), np.int64))
        by_lane = np.argsort(marks["env_id"], kind="stable")
        run_starts = np.flatnonzero(successor[by_lane[:-1]] != by_lane[1:]) + 1
        may_go_on = (lanes.following(marks) < 0) & ~marks["terminated"] & ~marks["truncated"]
        for run in sorted(np.split(by_lane, run_starts), key=lambda run: run[-1]):
            lane, new_rows = int(marks["env_id"][run[0]]), run[run >= known] - known
            if len(new_rows) == len(marks) - known:
                yield from self._extend(lane, leaves)
            elif len(new_rows):
                yield from self._extend(lane, {key: leaf[new_rows] for key, leaf in leaves.items()})
            if not may_go_on[run[-1]]:
                yield from self._end(lane)
        self._last_marks = marks[may_go_on]

    def open_episodes(self) -> list[OpenEpisode]:
        return [lane.episode for lane in self._lanes.values()]

    def finish(self) -> Iterator[Episode]:
        """Ends the episodes that are under way."""
        self._last_marks = self._last_marks[:0]
        for lane in list(self._lanes):
            yield from self._end(lane)

    def _extend(self, lane: int, piece: Leaves) -> Iterator[Episode]:
        """Adds consecutive steps. Where `next_obs` is not the next `obs` an episode ends: a format keeps only one."""
        cuts = self._rows_after_jumps(lane, piece)
        for start, stop in itertools.pairwise(sorted({0, *cuts, len(piece["step_id"])})):
            if start in cuts:
                yield from self._end(lane)
            episode = self._lanes[lane].episode if lane in self._lanes else self.open_episode()
            episode.add({key: leaf[start:stop] for key, leaf in piece.items()})
            self._lanes[lane] = _Lane(episode, {key: piece[next_key(key)][stop - 1 : stop] for key in self.obs_keys})

    def _rows_after_jumps(self, lane: int, piece: Leaves) -> set[int]:
        found: set[int] = set()
        for key in self.obs_keys:
            obs = piece[key]
            rows = (_jumps(piece[next_key(key)][:-1], obs[1:]) + 1).tolist() if len(obs) > 1 else []
            if lane in self._lanes:
                rows = _jumps(self._lanes[lane].last_next_obs[key], obs[:1]).tolist() + rows
            if rows and not self._keeps_partial:
                raise ValueError(
                    f"{next_key(key)!r} at step_id {piece['step_id'][rows[0]] - 1} is not the next row's {key!r}, and "
                    f"{self._owner} can keep only one; pass partial=True to cut the episode wherever that happens"
                )
            found.update(rows)
        return found

    def _end(self, lane: int) -> Iterator[Episode]:
        leaves = self._lanes.pop(lane).episode.finish()
        first_step, has_end = int(leaves["step_id"][0]), leaves["terminated"][-1] or leaves["truncated"][-1]
        if self._keeps_partial or (has_end and first_step == 0):
            yield Episode(leaves, first_step)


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


def _jumps(next_obs: np.ndarray, obs: np.ndarray) -> np.ndarray:
    """The rows that differ. Numbers are compared as bytes, so that even the sign of a zero survives the round trip."""
    if obs.dtype == object:
        return np.flatnonzero(next_obs != obs)
    obs, next_obs = (values.reshape(len(values), -1).view(np.uint8) for values in (obs, next_obs))
    return np.flatnonzero(find_jumps(next_obs, obs))


def _join_and_clear(parts: list[Leaves]) -> Leaves:
    """Concatenates the parts, and empties the list so that the rows are not held twice."""
    joined = parts[0] if len(parts) == 1 else {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    parts.clear()
    return joined
