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
from ..core.setting_property import Setting
from ..core.steps import IDS, OrderedPipe, StepReader


class NanGuard(OrderedPipe):
    """Passes items on, and reports any NaN or inf in a float key, with the key, lane, episode and step.

    Args:
        on_error: With "raise", the report is a ValueError. With "drop", it is a warning, once for each key. The row is
            then left out, which leaves a break, and is counted in `dropped`.
        ignore: Keys that may hold anything, along with the keys nested below them.
    """

    _fb_shown = ("_on_error", "dropped")

    def __init__(self, source: Iterable[Any], on_error: str = "raise", *, ignore: Iterable[Key] | None = None) -> None:
        super().__init__(source)
        if on_error not in ("raise", "drop"):
            raise ValueError(f"on_error must be 'raise' or 'drop', not {on_error!r}")
        self._on_error = on_error
        self._ignore = [] if ignore is None else check_keys("ignore", ignore)
        self._checked_ignore: list[Key] | None = None  # The `_ignore` whose keys were last looked for in an item.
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
            if self._checked_ignore is not self._ignore:
                self._warn_of_unknown_ignored_keys(leaves)
            for top in self._ignore:
                for key in keys_under(leaves, top):
                    del leaves[key]
            floats = {key: leaf for key, leaf in leaves.items() if leaf.is_floating_point()}
            if math.isfinite(sum(map(Tensor.sum, floats.values()))):  # One sum means only one wait for a GPU.
                return item

            bad_rows = _non_finite_rows(floats, count)
            if not bad_rows:  # The sum only overflowed.
                return item
            for key, is_bad in bad_rows.items():
                self._report(item, key, floats[key], row=int(is_bad.nonzero()[0]))
            is_dropped = torch.stack([*bad_rows.values()]).any(0)
            kept = (~is_dropped).nonzero()[:, 0]
            self.dropped += count - len(kept)
            if len(kept):
                all_leaves, _ = leaves_and_count(item)
                return to_tensordict({key: leaf[kept] for key, leaf in all_leaves.items()}, kept.shape, item.device)

    def _warn_of_unknown_ignored_keys(self, leaves: dict[Key, Tensor]) -> None:
        self._checked_ignore = self._ignore
        unknown = [top for top in self._ignore if not keys_under(leaves, top)]
        if unknown:
            warnings.warn(f"NanGuard's ignore names {unknown}, but the keys are {list(leaves)}", stacklevel=3)

    def _pull(self) -> tuple[TensorDictBase, dict[Key, Tensor], int]:
        """Returns the source's next item, its leaves as tensors, and its row count."""
        if self._on_error == "raise":
            item = next(self.source)
            leaves, count = leaves_and_count(item)
            tensors = {key: leaf if type(leaf) is Tensor else as_tensor(key, leaf) for key, leaf in leaves.items()}
            return item, tensors, count
        _, rows = self._reader.pull(
            self.source
        )  # The reader adds any missing ids, without which a drop leaves no break.
        return to_tensordict(rows.leaves(), (rows.count,), rows.layout.device_or_none), rows.leaves(), rows.count

    def _report(self, item: TensorDictBase, key: Key, leaf: Tensor, row: int) -> None:
        """Raises or warns about the first value in `leaf[row]` that is not finite."""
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
        if initial_state:
            self.dropped = initial_state["dropped"]


def _non_finite_rows(floats: dict[Key, Tensor], count: int) -> dict[Key, Tensor]:
    """Returns a mask `[count]` of the rows that hold NaN or inf, for each key that has any."""
    masks = {key: ~leaf.isfinite().reshape(count, -1).all(1).cpu() for key, leaf in floats.items() if leaf.numel()}
    return {key: mask for key, mask in masks.items() if mask.any()}
