"""Which of a folder's checkpoints a save deletes.

It keeps the newest `keep` of its own graph. It also spares the last whose `extra` is finite, or comes nearest to that,
so that a run which diverges does not destroy its last good model.
"""

import cmath
import math
import operator
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.files import BadFile, reading
from ..core.leaves import as_tensor
from ..core.ragged import values_of
from .encoding import decode
from .folder import Checkpoint
from .inventory import Manifest
from .mismatches import Flaws, Summary, is_same_graph, records_all_of

_Whole = tuple[Manifest, Summary]  # A manifest that is not damaged.
# For each kind of flaw, how many of its lowest counts are spared. An array of scores may gain a NaN long before the
# model does, and then the last good model is not the last checkpoint without such an array.
_SPARED_LEVELS = (1, 1, 3)


def keep_of_graph(manifests: list[Manifest], outline: str) -> int:
    """Returns the most that any run of this graph keeps in the folder, or 0 if there is none."""
    own = [each.summary.origin for each in manifests if each.summary and is_same_graph(each.summary.outline, outline)]
    keeps = {origin.run: origin.keep for origin in reversed(own)}  # Each run's newest checkpoint decides.
    return max((keep or len(own) for keep in keeps.values()), default=0)


def expired(folder: Path, manifests: list[Manifest], new: Summary) -> list[Manifest]:
    """Returns those of the older `manifests`, newest first, that are to go now that `new` has been committed."""
    origin, keep = new.origin, new.origin.keep or 1
    own: list[_Whole] = []
    replaced: list[_Whole] = []
    damaged: list[Manifest] = []  # It has no known graph or run, so it goes once it is older than all that are kept.
    for manifest in manifests:
        summary = manifest.summary
        if summary is None:
            if len(own) >= keep - 1:
                damaged.append(manifest)
        elif summary.origin.run in origin.replaces:
            replaced.append((manifest, summary))
        elif origin.by_checkpointer and summary.origin.run != origin.run:
            continue
        elif is_same_graph(summary.outline, new.outline) and (
            summary.origin.run == origin.run or records_all_of(new.outline, summary.outline)
        ):
            own.append((manifest, summary))
    kept, surplus = own[: keep - 1], own[keep - 1 :]
    has_diverged = origin.flaws is not None and any(origin.flaws[1:])  # Only then is an overwritten run worth sparing.
    spared = _nearest_to_finite(folder, origin.flaws, kept, surplus + replaced if has_diverged else surplus)
    return [manifest for manifest, _ in surplus + replaced if manifest.number not in spared] + damaged


def _nearest_to_finite(folder: Path, new: Flaws | None, kept: list[_Whole], surplus: list[_Whole]) -> set[int]:
    """Returns the numbers of the checkpoints that have fewer flaws of some kind than all newer ones, and the fewest."""
    if new is not None and not any(new):
        return set()
    leaving = _judged(folder, surplus)
    if new is not None:
        leaving = [(number, flaws) for number, flaws in leaving if any(map(operator.lt, flaws, new))]
    if not leaving:
        return set()
    # An old version's `extra` must be read to be judged. Of those that stay anyway, the newest is enough.
    staying = [pair for pair in kept if not pair[1].is_old_version]
    staying += [pair for pair in kept if pair[1].is_old_version][:1]
    candidates = ([] if new is None else [(0, new)]) + _judged(folder, staying) + leaving
    spared: set[int] = set()
    for kind, levels in enumerate(_SPARED_LEVELS):
        fewest, better = math.inf, []
        for number, flaws in candidates:
            if flaws[kind] < fewest:
                fewest = flaws[kind]
                better.append(number)
        spared.update(better[-levels:])
    return spared


def _judged(folder: Path, checkpoints: list[_Whole]) -> list[tuple[int, Flaws]]:
    """Returns the number and the flaws of each that has an `extra`."""
    judged = [(manifest.number, _flaws_of(folder, manifest, summary)) for manifest, summary in checkpoints]
    return [(number, flaws) for number, flaws in judged if flaws is not None]


def _flaws_of(folder: Path, manifest: Manifest, summary: Summary) -> Flaws | None:
    if not summary.is_old_version:
        return summary.origin.flaws
    with suppress(BadFile, FileNotFoundError), reading(folder / manifest.name):
        checkpoint = Checkpoint(folder / manifest.name)
        return count_flaws(decode(checkpoint.content["extra"], checkpoint))
    return None


def count_flaws(extra: Any) -> Flaws | None:
    """Counts the values in `extra` that are not finite, those that hold a NaN, and the arrays that are not finite.

    A healthy run may always have a few, such as `best=-inf` or a mean of no episodes. The last two counts tell such an
    `extra` from one whose model has diverged.
    """
    if extra is None:
        return None
    not_finite = with_nan = arrays = 0
    for value in _numbers_in(extra):
        is_finite, has_nan = _inspect(value)
        if not is_finite:
            not_finite += 1
            with_nan += has_nan
            arrays += isinstance(value, Tensor | np.ndarray)
    return not_finite, with_nan, arrays


def _numbers_in(value: Any) -> Iterator[Any]:
    """Yields the floats, and the tensors and arrays of floats, in a value that `encode` has accepted."""
    if isinstance(value, float | complex | np.inexact):
        yield value
    elif isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "fc":
            yield value
    elif isinstance(value, dict | TensorDictBase):
        for part in value.values():
            yield from _numbers_in(part)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for part in value:
            yield from _numbers_in(part)


def _inspect(value: Any) -> tuple[bool, bool]:
    """Returns whether all of it is finite, and whether any of it is NaN."""
    if isinstance(value, np.ndarray):
        return bool(np.isfinite(value).all()), bool(np.isnan(value).any())
    if not isinstance(value, Tensor):
        return cmath.isfinite(value), cmath.isnan(value)
    tensor = values_of(as_tensor("extra", value))
    if "float4" in str(tensor.dtype):  # It has neither inf nor NaN.
        return True, False
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.element_size() == 1:  # torch has no arithmetic in 8 bits.
        tensor = tensor.float()
    is_finite = bool(tensor.sum().isfinite() or tensor.isfinite().all())  # The sum is quicker, but may overflow.
    return is_finite, not is_finite and bool(tensor.isnan().any())
