"""Dead ends in a buffer: rows that have no successor, as `core.steps.dead_ends` marks them.

A buffer that gives transitions keeps them, and does not draw them. On the host, `Starts` counts them as not eligible.
To find them on a device would wait for it, so there they are drawn, and the device swaps them for other starts.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send
from ..core.layout import Layout
from ..core.steps import FINAL_OBS_MISSING, dead_ends, reads_next
from ..storage.table import Table

_KEYS = (FINAL_OBS_MISSING, "terminated")
_SPARES = 64  # Starts from anywhere in the buffer, which stand by in case a batch has nothing but dead ends.


def may_have_dead_ends(layout: Layout) -> bool:
    fields = [layout.fields[key] for key in _KEYS if key in layout.fields]
    return FINAL_OBS_MISSING in layout.fields and not any(field.shape for field in fields) and reads_next(layout.keys)


def dead_ends_at(table: Table, serials: Any) -> Tensor:
    """Marks the dead ends among these rows, on the table's device."""
    return dead_ends(table.read(serials, _flags_of(table.layout)))


@lru_cache(maxsize=64)
def _flags_of(layout: Layout) -> Layout:
    return layout.select(key for key in _KEYS if key in layout.fields)


def with_spares(starts: np.ndarray, weights: np.ndarray, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
    """The spares follow from the starts, so that the buffer's generator draws as it does on the host."""
    spares = np.random.default_rng(starts[:8]).integers(oldest, written, _SPARES)
    return np.append(starts, spares), np.append(weights, np.ones(_SPARES, np.float32))


def swapped(is_dead_end: Tensor) -> Tensor:
    """Given the marks of a batch `with_spares`, returns for each entry the place of the start that it is to have.

    A dead end takes another start of its batch, which the sampler has drawn in the same way.
    """
    in_batch = is_dead_end[:-_SPARES]
    sound_first = is_dead_end.byte().argsort(stable=True)
    sound_in_batch = (~in_batch).sum()
    choices = torch.where(sound_in_batch > 0, sound_in_batch, (~is_dead_end).sum().clamp(min=1))
    own_places = send(np.arange(len(in_batch)), in_batch.device)
    return torch.where(in_batch, sound_first[(in_batch.cumsum(0) - 1) % choices], own_places)
