"""Chooses the arrays that become columns of the steps, and puts an episode's steps together from them."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.leaves import Key, key_path, keys_under
from ...core.ragged import Ragged, is_text
from ...core.steps import next_key
from ..base_reader import complete_steps
from ..text import as_texts, holds_text
from .cameras import holds_image_files
from .ends import Jumps, Marks, Run, step_flags
from .layouts import ArrayLayout
from .sources import Array


class Texts(Array):
    """The rows of an array of strings or of UTF-8, as `str` objects."""

    def __init__(self, stored: Array) -> None:
        super().__init__(stored.path, stored.name, stored.shape, np.dtype(object))
        self._stored, self.row_bytes = stored, stored.row_bytes

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self._stored.read(start, stop)
        try:
            return as_texts(rows)
        except ValueError as error:
            raise self.error(f"{error}; mend it, or leave it out with keys=") from None


_NEEDED = ("obs", "next_obs", "action", "reward")  # An array under these is never left out unasked, unless it is text.
_TEXT = "is text"


class Columns(NamedTuple):
    """What becomes of the arrays that were asked for."""

    names: dict[Key, str]  # Of the array for each key.
    encoded: set[Key]  # The keys of those whose rows are image files.
    left_out: dict[str, str]  # Why each other one is no column, by its name.


def choose_columns(
    names: Mapping[Key, str], arrays: Mapping[str, Array], rows: int, episodes: int, named: Collection[Key]
) -> Columns:
    """Sorts the arrays that hold `episodes` episodes, of `rows` actions in all. The keys `named` must be columns.

    Text is a column only if it is named, is a Ragged, or the steps cannot do without it.
    """
    columns = Columns({}, set(), {})
    wanted = {key: arrays[name] for key, name in names.items()}
    for key, array in wanted.items():
        top, cause = key_path(key)[0], why_not_rows(key, array, wanted, rows, episodes)
        can_go = top in ("obs", "next_obs") and len(keys_under(wanted, top)) > 1
        takes_text = key in named or key in map(next_key, named) or (top in _NEEDED and not can_go)
        if cause is None and holds_image_files(array):
            columns.encoded.add(key)
        elif not (array.holds_numbers or array.is_ragged):
            other = _why_not_numbers(array)
            cause = cause if other == _TEXT and takes_text else other
        if cause is None:
            array.check()
            columns.names[key] = names[key]
            continue
        if key in named or (top in _NEEDED and not (cause == _TEXT and can_go)):
            raise array.error(f"{cause}; mend it" + (", or leave it out with keys=" if can_go else ""))
        columns.left_out[names[key]] = cause
    return columns


def why_not_rows(key: Key, array: Array, keys: Collection[Key], rows: int, episodes: int) -> str | None:
    """Returns None if the array has a row for each step. A state may also have its final value in each episode."""
    top = key_path(key)[0]
    if next_key(key) in keys or top in _NEEDED[1:]:
        allowed = [rows]
    else:
        allowed = [rows, rows + episodes, rows + 1] if top == "obs" else [rows, rows + episodes]
    if not array.shape:
        return "is a single value"
    return None if array.rows in allowed else f"has {array.rows} rows, but there are {rows} actions"


def _why_not_numbers(array: Array) -> str:
    if array.is_pickled:
        return "holds pickled objects, which are never loaded"
    if array.dtype.kind in "SUT" or (array.rows and holds_text(array.read(0, 1))):
        return _TEXT
    return f"is no plain array of real numbers, but has the dtype {array.dtype}"


def _as_ragged(entries: np.ndarray) -> Any:
    return Ragged(entries.ravel().tolist()).reshape(entries.shape)


class StepArrays(NamedTuple):
    """The open arrays that hold one episode or many, with `rows` actions in all."""

    layout: ArrayLayout
    rows: int
    columns: dict[Key, Array]
    marks: Marks
    jumps: Jumps | None

    def read(self, run: Run) -> dict[Key, Any]:
        """Returns the steps of some episodes."""
        leaves: dict[Key, Any] = {}
        known = {}  # The arrays of which just the rows of the steps were read.
        may_lack_final_obs, lacks_final_obs = run.some_lack_final_row, np.zeros(len(run.starts), np.bool_)
        for key, array in self.columns.items():
            starts, has_final = run.starts, None
            if array.rows == self.rows:
                if key_path(key)[0] == "obs" and next_key(key) not in self.columns:
                    has_final = run.has_final_row
            elif array.rows == self.rows + run.episodes:
                starts, has_final = starts + run.numbers, np.ones(len(starts), np.bool_)
            else:  # Only the last episode has its final observation.
                has_final, may_lack_final_obs = run.stops == self.rows, True
            if has_final is None:
                leaves[key] = known[array] = run.steps(array.read, starts)
            else:
                leaves[key], leaves[next_key(key)] = run.transitions(array, starts, has_final)
                lacks_final_obs |= ~has_final

        leaves |= {key: _as_ragged(leaf) for key, leaf in leaves.items() if leaf.dtype == object and not is_text(leaf)}
        flags = step_flags(self.marks, run, self.rows, self.layout.flags_stay_on)
        leaves = complete_steps(leaves | flags, run.length, run.last_rows)
        goes_on, truncated = ~leaves["terminated"], leaves["truncated"]
        cut_off = run.last_rows if self.layout.declares_ends else run.last_rows[lacks_final_obs]
        truncated[cut_off] |= goes_on[cut_off]
        is_cut_at_jumps = "truncated" not in flags and not self.layout.declares_ends
        if self.jumps and not is_cut_at_jumps and run.length > 1:
            start = run.starts.item(0)
            truncated[:-1] |= self.jumps.between(start, start + run.length - 1, known, (goes_on & ~run.is_last)[:-1])
        if lacks_final_obs.any():
            leaves["final_obs_missing"] = np.zeros(run.length, np.bool_)
            leaves["final_obs_missing"][run.last_rows[lacks_final_obs]] = True
        elif may_lack_final_obs:
            leaves.setdefault("final_obs_missing", np.zeros(run.length, np.bool_))
        return leaves
