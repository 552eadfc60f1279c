"""NanGuard: finds NaN and inf before a learner does."""

import math
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_keys
from ..core.functions import LeavesOutRows
from ..core.graph import graph_of
from ..core.layout import Layout
from ..core.leaves import Key, key_path, keys_under
from ..core.pipe import State
from ..core.ragged import Ragged, values_of
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..core.steps import IDS
from ..kernels.finite import are_finite


def _check_on_error(name: str, on_error: str) -> str:
    if on_error not in ("raise", "drop"):
        raise ValueError(f"{name} must be 'raise' or 'drop', not {on_error!r}")
    return on_error


class NanGuard(LeavesOutRows):
    """Passes items on, and reports any NaN or inf in a float key, with the key, lane, episode and step.

    Args:
        on_error: With "raise", the report is a ValueError. With "drop", it is a warning, once for each key, and
            `dropped` counts the rows. Either way such a row is left out, which leaves a break.
        ignore: Keys that may hold anything, along with the keys nested below them.
    """

    _fb_shown = ("dropped",)
    _fb_takes_any_order = False
    on_error = Setting(_check_on_error, fixed=True, shown=True, saved=True)
    ignore = Setting(lambda name, keys: check_keys(name, keys) if keys else [])
    dropped: int

    def __init__(self, source: Iterable[Any], on_error: str = "raise", *, ignore: Iterable[Key] | None = None) -> None:
        super().__init__(source)
        self.on_error, self.ignore = on_error, ignore
        self.dropped = 0
        # The last layout and `ignore`, and the keys that are checked under those.
        self._checked: tuple[Layout | None, list[Key], tuple[Key, ...]] = None, [], ()
        self._warned: set[Key] = set()
        self._sound_rows: Rows | None = None  # Those that came together with the rows of the last error.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        if self._sound_rows is not None:
            rows, self._sound_rows = self._sound_rows, None
            return rows
        while True:
            rows = self._pull_with_ids(want) if self.on_error == "drop" else self._pull_or_explain(want)
            bad_rows = self._non_finite_rows(rows)
            if not bad_rows:
                return rows
            sound_rows = rows.take(~np.any([*bad_rows.values()], 0))
            if self.on_error == "raise":
                if want.rows > 1 and sound_rows.count and "step_id" in rows:
                    self._sound_rows = sound_rows
                raise _error(rows, bad_rows)
            for key in bad_rows.keys() - self._warned:
                self._warned.add(key)
                warnings.warn(f"{_describe(rows, key, bad_rows[key])}; NanGuard drops such rows", stacklevel=2)
            self.dropped += rows.count - sound_rows.count
            if sound_rows.count:
                return sound_rows

    def _pull_or_explain(self, want: Want) -> Rows:
        """A policy or an env may stumble on a NaN before its row has left the stepper. Then that NaN is reported."""
        try:
            return self.source.pull(want)
        except StopIteration:
            raise
        except Exception as error:
            for node in graph_of(self):
                for rows in node._fb_outbox.waiting() if hasattr(node, "_fb_outbox") else ():
                    if bad_rows := _non_finite_rows(rows, _float_keys(rows.layout, self.ignore)):
                        raise _error(rows, bad_rows) from error
            raise

    def _non_finite_rows(self, rows: Rows) -> dict[Key, np.ndarray]:
        layout, ignore, keys = self._checked
        if layout is not rows.layout or ignore is not self.ignore:
            names = {"/".join(key_path(key)): key for key in rows.keys()}  # noqa: SIM118
            for top in self.ignore:
                if top not in rows and (similar := get_close_matches("/".join(key_path(top)), names, 1, 0.8)):
                    raise ValueError(f"ignore has {top!r}, which the rows lack; did you mean {names[similar[0]]!r}?")
            keys = _float_keys(rows.layout, self.ignore)
            self._checked = rows.layout, self.ignore, keys
        return _non_finite_rows(rows, keys)

    def get_state(self) -> State:
        sound_rows = self._sound_rows and self._sound_rows.to_tensordict()
        return super().get_state() | {"dropped": self.dropped, "held": sound_rows}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        held = (initial_state or {}).get("held")
        self._sound_rows = None if held is None else Rows.of(held)
        if initial_state:
            self.dropped = initial_state["dropped"]


def _float_keys(layout: Layout, ignore: list[Key]) -> tuple[Key, ...]:
    ignored = {key for top in ignore for key in keys_under(layout.keys, top)}
    return tuple(key for key, field in layout.fields.items() if field.dtype.is_floating_point and key not in ignored)


@lru_cache(maxsize=64)
def _float_columns(layout: Layout, keys: tuple[Key, ...]) -> np.ndarray:
    """Returns these keys as `are_finite` takes them."""
    fields = map(layout.fields.__getitem__, keys)
    return np.array(
        [(layout.positions[key], dtype.itemsize, math.prod(shape)) for key, (dtype, shape) in zip(keys, fields)]
    )


def _non_finite_rows(rows: Rows, keys: tuple[Key, ...]) -> dict[Key, np.ndarray]:
    """Returns a mask of the rows that hold NaN or inf, for each of the keys that has any."""
    if rows.layout.fits_numpy:
        is_sound = not keys or are_finite(rows.handles, _float_columns(rows.layout, keys), rows.count)
    else:
        is_sound = math.isfinite(sum(values_of(rows[key]).sum() for key in keys))  # One sum means one wait for a GPU.
    if is_sound:
        return {}
    masks = {key: _bad_entries(rows[key]).reshape(rows.count, -1).any(1) for key in keys if rows[key].numel()}
    return {key: mask.numpy(force=True) for key, mask in masks.items() if mask.any()}  # A sum may just overflow.


def _bad_entries(leaf: Tensor) -> Tensor:
    """Marks the numbers that are not finite, or of a Ragged the entries that have any."""
    if type(leaf) is not Ragged:
        return ~leaf.isfinite()
    values, offsets = leaf.flat()
    is_bad = (~values.isfinite()).reshape(len(values), math.prod(values.shape[1:])).any(1)
    return torch.nn.functional.pad(is_bad.cumsum(0), (1, 0))[offsets].diff().view(leaf.shape) > 0


def _describe(rows: Rows, key: Key, is_bad: np.ndarray) -> str:
    """Says where the first value of this key is that is not finite."""
    row = int(is_bad.argmax())
    values = rows[key][row]
    place = tuple(_bad_entries(values).nonzero()[0].tolist())
    numbers = values_of(values[place]).reshape(-1)
    step = (row, *place[: len(rows.layout.time)])
    ids = ", ".join(f"{name} {int(rows[name][step])}" for name in IDS if name in rows)
    return f"{key!r} holds {numbers[~numbers.isfinite()][0].item()} at {ids or f'row {row} of an item'}"


def _error(rows: Rows, bad_rows: dict[Key, np.ndarray]) -> ValueError:
    key = min(bad_rows, key=lambda key: bad_rows[key].argmax())
    return ValueError(f"{_describe(rows, key, bad_rows[key])}; fix its source, or pass on_error='drop' or ignore=")
