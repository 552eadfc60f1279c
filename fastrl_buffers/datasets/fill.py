"""fill: a finite source into a buffer, under the keys that a live env has."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.checks import check_keys
from ..core.layout import Field, Key, Layout, as_tensor, key_of, key_path, keys_under, leaves_and_count
from ..core.steps import FLAGS, IDS, MERGED, next_key
from ..replay.buffer import AnyBuffer, ReplayBuffer
from ..replay.samplers import Prioritized
from .single_pass import items, known_rows

_WIDE = 4096  # The bytes of a row from which it pays to store each observation once.
_ALWAYS = (*IDS, *FLAGS, *MERGED)  # Without these, rows would be put together wrongly.


def fill(
    source: Any,
    buffer: ReplayBuffer | None = None,
    *,
    rename: Mapping[Key, Key] | None = None,
    keys: Iterable[Key] | None = None,
    like: Any = None,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Adds all rows of a finite source to `buffer`, and returns it.

    Args:
        source: A reader, another pipe, an iterable of TensorDicts, or a ReplayBuffer. If both it and `buffer` are
            Prioritized, the rows keep the errors that their priorities stand for.
        buffer: By default a new one, which just holds a reader's rows, and stores each image once.
        rename: `{old: new}`, for keys and what lies below them. `next_x` follows `x`.
        keys: The keys to keep, by their new names. `next_x` follows `x`, and the ids and flags stay.
        like: Rows, or a buffer that has some. Just their keys are kept, floats are cast to their dtypes, and
            dimensions of 1 are added or removed to fit their shapes.
        progress: Whether to show a bar. By default it shows once the work has taken 2 s.
    """
    stream = items("source", source, "fill", progress)
    if (rows := known_rows(source)) is None and buffer is None:
        raise TypeError("buffer is needed, since only a reader's size is known; pass a ReplayBuffer")
    if not isinstance(buffer, AnyBuffer | None) or buffer is source:
        raise TypeError(f"buffer must be a ReplayBuffer other than the source, not {buffer!r:.80}")
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename must map old keys to new ones, such as {{('obs', 'state'): 'obs'}}, not {rename!r}")
    if keys is not None and like is not None:
        raise ValueError("keys and like both choose the keys; give one of them")
    moves = dict(zip(check_keys("rename", rename), check_keys("rename", rename.values()))) if rename else {}
    kept, fields = None if keys is None else check_keys("keys", keys), None if like is None else _fields(like)

    total, seen, plan = 0, None, {}
    for item in stream:
        leaves, count = leaves_and_count(item)
        if count:
            if leaves.keys() != seen:
                seen, plan = set(leaves), _plan(list(leaves), moves, kept, fields)
            chosen = {new: leaves[old] for new, old in plan.items()}
            chosen = {key: _fit(key, leaf, fields[key]) for key, leaf in chosen.items()} if fields else chosen
            if buffer is None:
                buffer = ReplayBuffer(rows or 1, optimize_memory=Layout.of(chosen).width > _WIDE, frame_axis=None)
            errors = _errors(source, buffer, total, count)
            if errors is None:
                buffer.add(chosen)
            else:
                buffer.add(chosen, errors)
            total += count
    buffer = ReplayBuffer(rows or 1) if buffer is None else buffer
    if not total:
        warnings.warn("source gave no rows; a pipe that has ended needs reset()", stacklevel=2)
    if total > buffer.capacity:
        warnings.warn(f"source gave {total:,} rows, of which the buffer holds only {buffer.capacity:,}", stacklevel=2)
    return buffer


def _errors(source: Any, buffer: Any, start: int, count: int) -> np.ndarray | None:
    """For the rows of a prioritized buffer that go to another: the errors that would give them their priorities."""
    if not (isinstance(source, AnyBuffer) and all(isinstance(each.sampler, Prioritized) for each in (source, buffer))):
        return None
    try:
        inspect.signature(buffer.add).bind("steps", "error")
    except TypeError:
        warnings.warn(f"{type(buffer).__name__}.add takes no `error`, so the rows lose their priorities", stacklevel=3)
        return None
    sampler: Any = source.sampler
    if not sampler.alpha:  # All priorities are 1, whatever the errors were.
        return None
    return np.maximum(source._priorities_at(slice(start, start + count)) ** (1 / sampler.alpha) - sampler.eps, 0)


def _fields(like: Any) -> dict[Key, Field]:
    if not isinstance(like, ReplayBuffer | Mapping) or not len(like):
        raise ValueError("like must be a TensorDict of steps, or a ReplayBuffer that already has rows")
    return Layout.of(leaves_and_count(like[:1] if isinstance(like, ReplayBuffer) else like)[0]).fields


def _plan(
    given: list[Key], moves: dict[Key, Key], kept: list[Key] | None, fields: dict[Key, Field] | None
) -> dict[Key, Key]:
    """The old key of each new one."""
    for old in moves:
        if not keys_under(given, old):
            raise ValueError(f"rename has {old!r}, but the source has only {given}")
    moves = {next_key(old): next_key(new) for old, new in moves.items()} | moves
    moved: dict[Key, Key] = {}
    for old in sorted(moves, key=lambda key: len(key_path(key))):
        for key in keys_under(given, old):
            moved[key] = key_of((*key_path(moves[old]), *key_path(key)[len(key_path(old)) :]))
    plan = {new: old for old, new in moved.items()}
    if len(plan) < len(moved):
        raise ValueError(f"rename gives two keys one name: {moved}")
    chooses = kept is not None or fields is not None
    for key in given:
        if key not in moved:
            # What stays where a renamed key goes gives way, if the user is choosing keys anyway.
            if not any(keys_under([key], new) or keys_under([new], key) for new in moved.values()):
                plan[key] = key
            elif not chooses:
                raise ValueError(f"rename leaves no place for {key!r}; rename it too, or choose with keys= or like=")
    if fields is not None:
        if missing := [key for key in fields if key not in plan]:
            raise ValueError(f"like has the keys {missing}, but the source has {list(plan)}; use rename, or fewer keys")
        if "span" in plan and "span" not in fields:
            raise ValueError("the source's rows are merged (they have 'span'), but like's are not; merge both or none")
        return {key: plan[key] for key in fields}
    if kept is not None:
        if missing := [key for key in kept if not keys_under(plan, key)]:
            raise ValueError(f"keys has {missing}, but after renaming the source has only {list(plan)}")
        wanted = {key for top in (*kept, *map(next_key, kept), *_ALWAYS) for key in keys_under(plan, top)}
        return {new: old for new, old in plan.items() if new in wanted}
    return plan


def _fit(key: Key, value: Any, field: Field) -> Tensor:
    leaf = as_tensor(key, value)
    if [size for size in leaf.shape[1:] if size != 1] != [size for size in field.shape if size != 1]:
        raise ValueError(f"{key!r} has rows of shape {list(leaf.shape[1:])}, but like has {list(field.shape)}")
    if leaf.dtype != field.dtype and not (leaf.is_floating_point() and field.dtype.is_floating_point):
        raise TypeError(f"{key!r} is {leaf.dtype}, but like has {field.dtype}, and only floats are cast; convert it")
    return leaf.to(field.dtype).reshape(len(leaf), *field.shape)
