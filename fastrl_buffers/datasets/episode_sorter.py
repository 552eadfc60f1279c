"""For the writers: sorts the rows of interleaved lanes into episodes."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.checks import check_bool
from ..core.layout import Key, Layout, Rows, as_array, key_path, keys_under
from ..core.steps import IDS, StepReader, marks_of, next_key
from ..kernels import lanes
from .base_reader import Episode
from .round_trip_notes import DTYPES
from .single_pass import BATCH_BYTES, items

BATCH_ITEMS = 256
Leaves = dict[Key, np.ndarray]


class Sorter:
    """Iterates over the episodes of `steps` as they end. It holds only those that are under way.

    `layout` is that of their leaves, less the ids. `chained` are the keys under `tops` that are stored as T+1
    values, with their `next_` twins. `partial` keeps episodes that lack their start or their end.
    """

    def __init__(self, owner: str, steps: Any, tops: Sequence[str], partial: bool, progress: bool | None) -> None:
        self._owner, self._partial, self._warned = owner, check_bool("partial", partial), False
        self._reader = StepReader(
            owner, needs=("obs", "next_obs", "action", "reward"), unmerged="write the steps before the StepMerger"
        )
        self._items = items("steps", steps, owner, progress)
        self._open: dict[int, list[Leaves]] = {}  # The pieces of each lane's episode.
        self._newest = np.empty(0, lanes.MARK)  # The last row of each of those.
        if (first := self._pull()) is None:
            raise ValueError(f"{owner} got no steps; a pipe that has ended needs reset()")
        self._first: Rows | None = first
        fields = {key: field for key, field in first.layout.fields.items() if key not in IDS}
        self.layout = Layout(fields)
        self.chained = [
            key for top in tops for key in keys_under(fields, top) if fields.get(next_key(key)) == fields[key]
        ]
        for key, field in fields.items():
            if field.dtype not in DTYPES.values() or not field.nbytes:
                raise TypeError(f"{owner} cannot store {key!r}, which is {field.dtype} {list(field.shape)}; exclude it")
            if key_path(key)[0] == "obs" and key not in self.chained:
                raise ValueError(f"{owner} needs {next_key(key)!r}, with the dtype and shape of {key!r}")

    def _pull(self) -> Rows | None:
        try:
            return self._reader.pull(self._items)[1]
        except StopIteration:
            return None

    def _batches(self) -> Iterator[tuple[Leaves, np.ndarray]]:
        """Copies of many items at once, since a source may reuse its arrays."""
        rows, self._first = self._first, None
        parts, marks, size = [], [], 0
        while rows is not None:
            parts.append({key: as_array(key, leaf).copy() for key, leaf in rows.leaves().items()})
            marks.append(marks_of(rows))
            parts[-1]["step_id"] = self._reader.ages(marks[-1])
            size, rows = size + rows.count * rows.layout.width, None
            if size > BATCH_BYTES or len(parts) == BATCH_ITEMS:
                yield _join(parts), np.concatenate(marks)
                marks, size = [], 0
            rows = self._pull()
        if parts:
            yield _join(parts), np.concatenate(marks)

    def __iter__(self) -> Iterator[Episode]:
        found = False
        for pieces in self._runs():
            for episode in self._cut(_join(pieces)):
                ended = episode.leaves["terminated"][-1] or episode.leaves["truncated"][-1]
                if self._partial or (ended and not episode.first_step):
                    found = True
                    yield episode
        if not found:
            raise ValueError(f"{self._owner} got no whole episode; collect more steps, or pass partial=True")

    def _runs(self) -> Iterator[list[Leaves]]:
        for leaves, fresh in self._batches():
            known, marks = len(self._newest), np.concatenate([self._newest, fresh])
            successor = lanes.successors(marks, np.ones(len(marks), np.int64))
            order = np.argsort(marks["env_id"], kind="stable")
            runs = np.split(order, (successor[order[:-1]] != order[1:]).nonzero()[0] + 1)
            goes_on = (lanes.following(marks) < 0) & ~marks["terminated"] & ~marks["truncated"]
            for run in sorted(runs, key=lambda run: run[-1]):
                lane, own = int(marks["env_id"][run[0]]), run[run >= known] - known
                if len(own) == len(fresh):
                    self._open.setdefault(lane, []).append(leaves)
                elif len(own):
                    self._open.setdefault(lane, []).append({key: leaf[own] for key, leaf in leaves.items()})
                if not goes_on[run[-1]]:
                    yield self._open.pop(lane)
            self._newest = marks[goes_on]
        for lane in list(self._open):
            yield self._open.pop(lane)

    def _cut(self, leaves: Leaves) -> Iterator[Episode]:
        """Only an episode's last `next_obs` is stored, so it is cut wherever another is not the next `obs`."""
        step_id, cuts = leaves["step_id"], {0, len(leaves["step_id"])}
        for key in self.chained:
            now, after = (leaves[name].reshape(len(step_id), -1).view(np.uint8) for name in (key, next_key(key)))
            if len(jumps := (now[1:] != after[:-1]).any(1).nonzero()[0]) and not self._warned:
                self._warned = True
                warnings.warn(
                    f"{next_key(key)!r} at step_id {step_id[jumps[0]]} is not the next row's {key!r}, so "
                    f"{self._owner} cuts the episode there, and wherever else that happens",
                    stacklevel=2,
                )
            cuts.update((jumps + 1).tolist())
        for start, stop in itertools.pairwise(sorted(cuts)):
            yield Episode({key: leaf[start:stop] for key, leaf in leaves.items()}, int(step_id[start]))


def _join(parts: list[Leaves]) -> Leaves:
    """Empties `parts`, so that the rows are not held twice."""
    joined = parts[0] if len(parts) == 1 else {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    parts.clear()
    return joined
