"""Finds where the episodes in flat arrays end, and which steps are terminated or truncated."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np

from ...core.steps import find_jumps
from ...storage.serials import batches_of
from .layouts import ENDS, Mark
from .sources import Array

MAX_EPISODES = 10_000_000
_BYTES_AT_ONCE = 1 << 20
_ROWS_THAT_SHOW_NOISE = 1024

Marks = list[tuple[Mark, Array]]


class Run:
    """Where the steps of some consecutive episodes lie in the arrays that hold them.

    Args:
        starts, stops: For each episode, the row of its first step, and the row after its last step.
        has_final_row: Whether the row at its stop is its final observation.
        first: The first one's number among the episodes that share these arrays.
        episodes: How many do.
        some_lack_final_row: Whether only some of those have one.
    """

    def __init__(
        self,
        starts: np.ndarray,
        stops: np.ndarray,
        has_final_row: np.ndarray,
        first: int = 0,
        episodes: int = 1,
        some_lack_final_row: bool = False,
    ) -> None:
        self.starts, self.stops, self.has_final_row = starts, stops, has_final_row
        self.episodes, self.some_lack_final_row = episodes, some_lack_final_row
        self.numbers = np.arange(first, first + len(starts))
        self.lengths = stops - starts
        self.last_rows = self.lengths.cumsum() - 1  # Among the run's steps.
        self.length = int(self.last_rows[-1]) + 1
        self.is_last = np.zeros(self.length, np.bool_)
        self.is_last[self.last_rows] = True

    @classmethod
    def of_all(cls, rows: int) -> "Run":
        return cls(np.zeros(1, np.int64), np.array([rows]), np.zeros(1, np.bool_))

    def steps(self, read: Callable[[int, int], np.ndarray], starts: np.ndarray) -> np.ndarray:
        """Returns a row for each step, of an array in which the episodes begin at `starts`."""
        start, stop = starts.item(0), starts.item(-1) + self.lengths.item(-1)
        values = read(start, stop)
        return values if stop - start == self.length else values.take(self._places(starts), 0)

    def transitions(self, array: Array, starts: np.ndarray, has_final: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `steps`, with the row after each too. An episode without a final row repeats its last."""
        values = array.read(starts.item(0), starts.item(-1) + self.lengths.item(-1) + has_final.item(-1))
        places = self._places(starts)
        following = places + 1
        following[self.last_rows[~has_final]] -= 1
        return values[: self.length] if places[-1] < self.length else values.take(places, 0), values.take(following, 0)

    def _places(self, starts: np.ndarray) -> np.ndarray:
        """Returns the row of each step, counted from the first."""
        first_steps = self.last_rows + 1 - self.lengths
        skipped = starts - starts[0] - first_steps  # Before each episode, the rows that are no steps.
        return np.arange(self.length) + skipped.repeat(self.lengths)


class Spans:
    """Where the episodes lie in flat arrays of `rows` actions.

    They are cut where the layout's own ends say. Without such, they are cut at each flag and each new value of
    the `ids`, and if no flag tells the time limits, at each jump. With `has_final_rows`, a row that is marked as an
    episode's last is no step.
    """

    def __init__(
        self, marks: Marks, ids: dict[str, Array], jumps: "Jumps | None", rows: int, has_final_rows: bool
    ) -> None:
        listed = [(m, a) for m, a in marks if m in (Mark.STOPS, Mark.CUTS) or (m is Mark.FIRST and a.rows < rows)]
        flags = [(mark, array) for mark, array in marks if (mark, array) not in listed]
        if listed:
            self._stops, marked = _listed_stops(*listed[0], rows), np.empty(0, np.int64)
            require_rows([array for _, array in flags], rows, len(self._stops))
        else:
            require_rows([*ids.values(), *(array for _, array in flags)], rows)
            self._stops, marked = _flagged_stops(flags, ids, jumps, rows)
        self._has_final_row = np.isin(self._stops, marked if has_final_rows else [])
        self._some_lack_final_row = bool(self._has_final_row.any() and not self._has_final_row.all())

    def lengths(self) -> dict[int, int]:
        return dict(enumerate((np.diff(self._stops, prepend=0) - self._has_final_row).tolist()))

    def run(self, first: int, count: int) -> Run:
        ends, has_final_row = self._stops[first : first + count], self._has_final_row[first : first + count]
        starts = np.concatenate([self._stops[first - 1 : first] if first else [0], ends[:-1]])
        return Run(starts, ends - has_final_row, has_final_row, first, len(self._stops), self._some_lack_final_row)


def require_rows(arrays: list[Array], rows: int, episodes: int | None = None) -> None:
    """Raises unless each array has a row for each action, or else for each of the `episodes`."""
    for array in arrays:
        if not array.shape or array.rows not in (rows, episodes):
            raise array.error(f"has {array.rows} rows, but there are {rows} actions; mend it")


def read_flags(array: Array, start: int, stop: int) -> np.ndarray:
    """Returns some rows of an array of flags as bool `[rows]`."""
    if array.holds_numbers and array.row_bytes == array.dtype.itemsize:
        values = array.read(start, stop).reshape(-1)
        flags = values.astype(np.bool_, copy=False)
        if flags is values or (flags == values).all():
            return flags
    raise array.error(f"must be one 0 or 1 for each step; if it is no flag, pass {_rename(array)}")


def _rename(array: Array, key: str | None = None) -> str:
    """The argument that gives the array this key, or else makes it an ordinary one."""
    name = array.name.rpartition("/")[2]
    return "rename=" + repr({name: key or ("info", name)})


def _flagged_stops(
    marks: Marks, ids: dict[str, Array], jumps: "Jumps | None", rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row after each episode's last, and those of them whose last row is marked as such."""
    kinds = {mark for mark, _ in marks}
    marked, others = np.empty(0, np.int64), [np.array([rows])]
    for mark, array in marks:
        if mark is Mark.FIRST:
            others.append(_rows_where(array, True))
        elif mark is Mark.IS_STEP or (mark is Mark.LAST and Mark.IS_STEP not in kinds):
            marked = _rows_where(array, mark is Mark.LAST) + 1
        elif not kinds & ENDS:
            others.append(_rows_where(array, True) + 1)
    if not kinds & ENDS:
        others += [_find(array, rows - 1, partial(_changes, name, array)) + 1 for name, array in ids.items()]
        if jumps and Mark.TRUNCATED not in kinds and not {Mark.DONE, Mark.TERMINATED} <= kinds:
            others.append(_find(jumps.widest, rows - 1, jumps.between) + 1)
    stops = np.sort(np.concatenate([marked, *others]))
    return stops[np.diff(stops, prepend=0) > 0], marked


def _listed_stops(mark: Mark, array: Array, rows: int) -> np.ndarray:
    if array.rows > MAX_EPISODES:
        raise array.error(f"lists more than the limit of {MAX_EPISODES:,} episodes; read it in parts")
    if array.holds_numbers and array.row_bytes == array.dtype.itemsize:
        values = array.read(0, array.rows).reshape(-1)
        is_flags = array.rows == rows > 1 and values.max() <= 1
        is_rising = (values[1:] >= values[:-1]).all() and ((values >= 0) & (values <= rows) & (values % 1 == 0)).all()
        if is_rising and not is_flags:
            stops = values.astype(np.int64)
            if mark is Mark.FIRST and stops[:1].tolist() == [0]:
                return np.append(stops[1:], rows)
            if mark is Mark.CUTS:
                return np.append(stops, rows)
            if mark is Mark.STOPS and stops.max(initial=0) == rows:
                return stops
            may_be_other = stops.max(initial=0) == rows - 1 or stops.sum() == rows  # Last rows, or lengths.
            if mark is Mark.STOPS and not may_be_other:  # The recording stopped inside its last episode.
                return np.append(stops, rows)
    if mark is Mark.FIRST:
        raise array.error(f"must flag each episode's first row, or list those from 0 on; if not, pass {_rename(array)}")
    raise array.error(
        f"must rise, and give the row after each episode's last, up to {rows:,}. If it has the last rows, add 1, and "
        "if it has lengths, take their cumsum. If it flags each episode's last step, "
        f"pass {_rename(array, 'truncated')}, and if it is something else, {_rename(array)}"
    )


def _rows_where(array: Array, value: bool) -> np.ndarray:
    return _find(array, array.rows, lambda start, stop: read_flags(array, start, stop) == value)


def _changes(name: str, ids: Array, start: int, stop: int) -> np.ndarray:
    values = ids.read(start, stop + 1)
    if name == "step_id":
        return np.asarray((values[1:] < values[:-1]).reshape(stop - start, -1).any(1))
    return find_jumps(values[:-1], values[1:])


def _find(array: Array, rows: int, test: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """Returns the rows that pass `test`, which is given a batch of them at a time."""
    found, count = [np.empty(0, np.int64)], 0
    for start, stop in batches_of(0, rows, max(1, _BYTES_AT_ONCE // max(array.row_bytes, 1))):
        found.append(start + np.flatnonzero(test(start, stop)))
        count += len(found[-1])
        if count > MAX_EPISODES:
            raise array.error(f"gives more than the limit of {MAX_EPISODES:,} episodes; read it in parts")
    return np.concatenate(found)


def step_flags(marks: Marks, run: Run, rows: int, flags_stay_on: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Returns `terminated` and `truncated` of a run's steps, as far as the marks tell them."""
    flags: dict[str, np.ndarray] = {}
    for mark, array in marks:
        if mark in ENDS:
            continue
        if mark is Mark.IS_TERMINAL or array.rows != rows:  # One flag tells how each episode ends.
            last_rows = np.where(run.has_final_row, run.stops, run.stops - 1)
            telling = run.numbers if array.rows != rows else last_rows  # The array has a flag an episode, or a row.
            values = np.zeros(run.length, np.bool_)
            values[run.last_rows] = read_flags(array, telling.item(0), telling.item(-1) + 1)[telling - telling[0]]
        else:
            values = run.steps(partial(read_flags, array), run.starts) != (mark is Mark.GOES_ON)
        if array.name.rpartition("/")[2] in flags_stay_on:
            values &= run.is_last
        name = "truncated" if mark is Mark.TRUNCATED else "done" if mark is Mark.DONE else "terminated"
        flags[name] = flags[name] | values if name in flags else values

    done = flags.pop("done", None)
    if done is not None and "terminated" in flags:
        flags["truncated"] = flags.get("truncated", False) | (done & ~flags["terminated"])
    elif done is not None:
        flags["terminated"] = done & ~flags["truncated"] if "truncated" in flags else done
    return flags


class Jumps:
    """Finds the steps whose `next_obs` is not the `obs` of the row after, which shows that an episode ended there.

    Files that were saved with noise, or with the two arrays rounded apart, differ a little in every row. So a jump must
    stand out from the differences in the file's first rows. `pairs` has the arrays of each observation and its next.
    """

    def __init__(self, pairs: list[tuple[Array, Array]]) -> None:
        self.pairs = pairs
        self.widest = max((obs for obs, _ in pairs), key=lambda obs: obs.row_bytes)

    def between(
        self, start: int, stop: int, known: Mapping[Array, np.ndarray] | None = None, among: np.ndarray | None = None
    ) -> np.ndarray:
        """Marks the jumps after the rows `start:stop`, or those `among` them. `known` has rows from `start` on."""
        known = known or {}
        is_jump = np.zeros(stop - start, np.bool_)
        for index, (obs, next_obs) in enumerate(self.pairs):
            following = known[obs][1:] if obs in known else obs.read(start + 1, stop + 1)
            claimed = known[next_obs][:-1] if next_obs in known else next_obs.read(start, stop)
            if len(rows := find_jumps(claimed, following, among).nonzero()[0]):
                rounding, noise = self._tolerances[index]
                is_jump[rows] |= _gaps(claimed[rows], following[rows], rounding).max(1) > noise
        return is_jump

    @cached_property
    def _tolerances(self) -> list[tuple[float, float]]:
        """For each pair, the relative error of its values, and the greatest gap beyond that which is no jump."""
        tolerances = []
        for obs, next_obs in self.pairs:
            count = min(obs.rows - 1, _ROWS_THAT_SHOW_NOISE, max(8, _BYTES_AT_ONCE // obs.row_bytes))
            seen, claimed = obs.read(0, count + 1), next_obs.read(0, count)
            rounding = 1e-6 if "f" in (obs.dtype.kind, next_obs.dtype.kind) else 0.0
            gaps, moves = _gaps(claimed, seen[1:], rounding), _gaps(claimed, seen[:-1], 0.0)
            # Noise is in a step's own move too. Gaps that dwarf the moves are those of shuffled rows.
            noise = float(_median(gaps.max(1)))
            is_noisy = 0 < noise < np.inf and (_median(gaps) <= 3 * _median(moves)).all()
            tolerances.append((1e4 * rounding, 10 * noise) if is_noisy else (rounding, 0.0))
        return tolerances


def _median(values: np.ndarray) -> np.ndarray:
    """The lower one, so that it is 0 where half of the values are."""
    return np.sort(values, 0)[(len(values) - 1) // 2]


def _gaps(first: np.ndarray, second: np.ndarray, rounding: float) -> np.ndarray:
    """Returns how far the values are apart, as `[rows, values]`. That is 0 within the relative error `rounding`."""
    first, second = (values.reshape(len(values), -1).astype(np.float64) for values in (first, second))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
        return np.where(np.isclose(first, second, rounding, 0, equal_nan=True), 0, gaps)
