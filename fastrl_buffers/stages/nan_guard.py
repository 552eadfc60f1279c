"""NanGuard: finds NaN and inf before a learner does."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_keys
from ..core.layout import Key, as_tensor, keys_under, leaves_and_count, to_tensordict
from ..core.pipe import State
from ..core.settings import Setting
from ..core.steps import IDS, OrderedPipe, StepReader


class NanGuard(OrderedPipe):
    """Passes items on, unless a float key holds NaN or inf. Then it names the key, lane, episode and step.

    With `on_error="raise"` that is a ValueError. With `"drop"` it is a warning, once for each key: the row is
    left out, which leaves a break, and counted in `dropped`. The keys in `ignore`, and those below them, may
    hold anything.
    """

    _fb_shown = ("_on_error", "dropped")
    _looked_for: list[Key] | None = None  # The `ignore` whose keys have been looked for in an item.

    def __init__(self, source: Iterable[Any], on_error: str = "raise", *, ignore: Iterable[Key] | None = None) -> None:
        super().__init__(source)
        if on_error not in ("raise", "drop"):
            raise ValueError(f"on_error must be 'raise' or 'drop', not {on_error!r}")
        self._on_error, self._ignore = on_error, [] if ignore is None else check_keys("ignore", ignore)
        self._reader = StepReader("NanGuard")
        self._warned: set[Key] = set()
        self.dropped = 0

    on_error = Setting("_on_error")
    ignore = Setting("_ignore", lambda name, keys: check_keys(name, keys) if keys else [])

    def _fb_settings(self) -> dict[str, Any]:
        return {"on_error": self._on_error}

    def next(self) -> TensorDictBase:
        while True:
            item, leaves, count = self._pull()
            if self._looked_for is not self._ignore:
                self._looked_for = self._ignore
                if unknown := [top for top in self._ignore if not keys_under(leaves, top)]:
                    warnings.warn(f"NanGuard's ignore names {unknown}, but the keys are {list(leaves)}", stacklevel=2)
            for top in self._ignore:
                for key in keys_under(leaves, top):
                    del leaves[key]
            floats = {key: leaf for key, leaf in leaves.items() if leaf.is_floating_point()}
            if math.isfinite(sum(map(Tensor.sum, floats.values()))):  # One wait for a GPU. An overflow is no error.
                return item
            bad = {
                key: ~leaf.isfinite().reshape(count, -1).all(1).cpu() for key, leaf in floats.items() if leaf.numel()
            }
            bad = {key: rows for key, rows in bad.items() if rows.any()}
            if not bad:
                return item
            for key, rows in bad.items():
                self._report(item, key, floats[key], int(rows.nonzero()[0]))
            kept = (~torch.stack([*bad.values()]).any(0)).nonzero()[:, 0]
            self.dropped += count - len(kept)
            if len(kept):
                leaves = {key: leaf[kept] for key, leaf in leaves_and_count(item)[0].items()}
                return to_tensordict(leaves, kept.shape, item.device)

    def _pull(self) -> tuple[Any, dict[Key, Tensor], int]:
        if self._on_error == "raise":
            leaves, count = leaves_and_count(item := next(self.source))
            tensors = {key: leaf if type(leaf) is Tensor else as_tensor(key, leaf) for key, leaf in leaves.items()}
            return item, tensors, count
        rows = self._reader.pull(self.source)[1]  # Only ids can tell of a dropped row.
        return to_tensordict(rows.leaves(), (rows.count,), rows.layout.target), rows.leaves(), rows.count

    def _report(self, item: Any, key: Key, leaf: Tensor, row: int) -> None:
        value = leaf[row][~leaf[row].isfinite()][0].item()
        place = ", ".join(f"{name} {int(item[name][row])}" for name in IDS if name in item) or f"row {row} of an item"
        if self._on_error == "raise":
            raise ValueError(f"{key!r} holds {value} at {place}; fix its source, or pass on_error='drop' or ignore=")
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(f"{key!r} holds {value} at {place}; NanGuard drops such rows", stacklevel=2)

    def get_state(self) -> State:
        return super().get_state() | {"dropped": self.dropped}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self.dropped = initial_state["dropped"] if initial_state else self.dropped
