"""`fill` loads a finite source into a buffer, and can rename and cast its keys to match a live env's."""

import inspect
import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from torch import Tensor

from ..core.checks import check_keys
from ..core.iterable_source import spec_behind
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import (
    Field,
    Key,
    RaggedField,
    as_array,
    as_tensor,
    as_tensors,
    copied,
    field_of,
    flatten,
    keys_under,
    take_rows,
)
from ..core.pipe import Pipe
from ..core.ragged import Ragged, empty_entries, is_text, values_of
from ..core.rows import Rows
from ..core.spec import Spec, require_unscaled
from ..core.steps import FINAL_OBS_MISSING, FLAGS, IDS, MERGED, dead_ends, next_key, reads_next
from ..core.tasks import renumbered, task_count, tasks_of
from ..envs.declared_rows import EnvOrStepper, declared_fields
from ..envs.stepper import Stepper
from ..replay.buffer import ReplayBuffer
from ..replay.protocol import AnyBuffer, RemoteBuffer
from ..replay.samplers import prioritized_in
from .lerobot.follower import LeRobotFollower
from .renaming import Rename, check_rename, renamed
from .single_pass import iterate_once, known_row_count, readers_of
from .text import is_text_field, names_task, task_of_each_row

_DEDUPLICATE_ABOVE_BYTES = 4096  # For wider rows, it pays to store each observation once.
_ALWAYS_KEPT = (*IDS, *FLAGS, *MERGED, FINAL_OBS_MISSING)  # Without these keys, rows would be put together wrongly.


def fill(
    source: Any,
    buffer: ReplayBuffer | None = None,
    *,
    rename: Mapping[Key, Key] | None = None,
    keys: Iterable[Key] | None = None,
    like: Any = None,
    defaults: Mapping[Key, Any] | None = None,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Adds all rows of a finite source to a buffer, and returns the buffer.

    A reader is read from its first row. It raises rather than push a row out of the buffer, except that an empty
    buffer keeps the newest of an env's own steps. The buffer's `tasks` gain the source's, and `task_index` is
    renumbered by their text. Rows get that text as `task` if `keys`, `like` or the buffer's Offsets names it.

    Args:
        source: A dataset's reader, another pipe, an iterable of TensorDicts, or a ReplayBuffer. If both it and `buffer`
            are Prioritized, the rows keep the errors that their priorities stand for.
        buffer: By default a new buffer that is just large enough for a reader's rows, and stores each image once.
        rename: `{old: new}`. It also renames the keys nested under `old`, and `next_old` to `next_new`.
        keys: The keys to keep, by their new names. Keeping `x` keeps `next_x`, and the ids, the flags and
            `final_obs_missing` always stay.
        like: Rows to match, or a buffer that has some. Only their keys are kept, numbers are cast to their dtypes, and
            dimensions of 1 are added or removed to fit their shapes. If they lack `final_obs_missing`, the rows whose
            `next_obs` it marks as made up are left out. An env, its id or a stepper stands for the rows that it will
            give, without a policy's extras. It is neither reset nor stepped, and any `rate` must be the source's `fps`.
        defaults: With `like`, a value for each key, or top of keys, that the source lacks. For a ragged key it is one
            entry, such as "" or [].
        progress: Whether to show a progress bar. By default it shows once the work has taken 2 s.
    """
    items = iterate_once("source", source, "fill", progress, as_rows=True)
    source_rows = known_row_count(source)
    if source_rows is None and buffer is None:
        raise TypeError("buffer is needed, since only a reader's size is known; pass a ReplayBuffer")
    if not isinstance(buffer, AnyBuffer | None) or buffer is source:
        raise TypeError(f"buffer must be a ReplayBuffer other than the source, not {buffer!r:.80}")
    converter = _Converter(rename, keys, like, defaults)
    if isinstance(like, Stepper):
        _require_same_rate(spec_behind(source).fps, like.rate)
    if buffer is not None and source_rows:
        _require_room(buffer, source_rows, 0)
    with closing(items):
        return _add_all(source, items, buffer, converter)


def _add_all(source: Any, items: Iterable[Any], buffer: Any, converter: "_Converter") -> ReplayBuffer:
    source_rows = known_row_count(source)
    holds_no_dataset = source_rows is None and not readers_of(source) and not (buffer and len(buffer))

    wants_task = converter.wants_task(getattr(buffer, "unit", None))

    read, added, task_changes, tasks, known_tasks = 0, 0, None, None, 0
    rewards_left_out, keeps_a_reward, held_before = 0, False, 0 if buffer is None else len(buffer)
    for item in items:
        leaves, count = leaves_and_count(item)
        if not count:
            continue
        if "task_index" in leaves and isinstance(source, Pipe) and task_count(source) != known_tasks:
            task_changes, tasks, known_tasks = None, None, task_count(source)
        if wants_task and "task_index" in leaves and not keys_under(leaves, "task"):
            tasks = tasks_of(source) if tasks is None else tasks
            if tasks:
                item = leaves = _as_users_get_them(leaves, item) | {
                    "task": task_of_each_row(leaves["task_index"], tasks)
                }
        chosen = converter.convert(leaves, count)
        if buffer is None:
            is_wide = Layout.of(chosen).width > _DEDUPLICATE_ABOVE_BYTES
            buffer = ReplayBuffer(source_rows or 1, optimize_memory=is_wide, frame_axis=None)
        if not (holds_no_dataset and _are_of_envs(leaves)):
            holds_no_dataset = False
            _require_room(buffer, count, added)
            if isinstance(buffer, RemoteBuffer) and not buffer._fb_has_room_for(chosen, count):
                raise ValueError(
                    f"a shard of buffer has no room for {count:,} more rows of source after {added:,}, since each lane "
                    "goes to one shard; give it a larger capacity, or fill it from several readers with an env_id each"
                )
        if task_changes is None:  # Some sources know their spec only from their first rows on.
            task_changes = buffer.accept(_spec_of_rows(source, converter))
        if task_changes:
            chosen = converter.convert(renumbered(leaves, task_changes), count)
        errors = _priority_errors(source, buffer, read, count)
        read += count
        if FINAL_OBS_MISSING in leaves and FINAL_OBS_MISSING not in chosen and reads_next(chosen):
            flags = as_tensors({key: leaves[key] for key in (FINAL_OBS_MISSING, "terminated") if key in leaves})
            kept = (~dead_ends(flags)).nonzero()[:, 0]
            if "reward" in chosen:
                rewards = as_tensor("reward", chosen["reward"])
                rewards_kept = int(rewards[kept].count_nonzero())
                rewards_left_out += int(rewards.count_nonzero()) - rewards_kept
                keeps_a_reward |= rewards_kept > 0
            chosen = {key: take_rows(leaf, kept) for key, leaf in as_tensors(chosen).items()}
            errors, count = None if errors is None else errors[kept.numpy(force=True)], len(kept)
        try:
            if errors is None and chosen is leaves and type(item) is Rows:
                buffer.add_rows(item)
            elif errors is None:
                buffer.add(_as_users_get_them(chosen, item))
            else:
                buffer.add(chosen, errors)
        except MemoryError as error:
            if not hasattr(source, "as_buffer"):
                raise
            raise MemoryError(f"{error}. The reader's as_buffer() leaves the frames in their files") from None
        added += count

    if buffer is None:
        buffer = ReplayBuffer(source_rows or 1)
    if not read and not (isinstance(source, Pipe) and source.find(LeRobotFollower)):
        warnings.warn("source gave no rows; a pipe that has ended needs reset()", stacklevel=3)
    if rewards_left_out and not keeps_a_reward:
        warnings.warn(
            f"all {rewards_left_out:,} rewards of source were left out with their rows, which lack a final observation "
            "and are not terminated; if a reward ends its episode, say so with "
            "source.map(lambda item: {'terminated': item['reward'] != 0})",
            stacklevel=3,
        )
    if added > buffer.capacity - held_before:
        warnings.warn(
            f"source gave {added:,} rows, of which the buffer holds only {buffer.capacity - held_before:,}",
            stacklevel=3,
        )
    return buffer


def _as_users_get_them(leaves: dict[Key, Any], item: Any) -> dict[Key, Any]:
    """A subclass's `add` may be given them, and may write to them."""
    if type(item) is not Rows:
        return leaves
    return copied(as_tensors(leaves)) if item.is_shared else as_tensors(leaves)


def _spec_of_rows(source: Any, converter: "_Converter") -> Spec:
    spec = spec_behind(source)
    if not isinstance(source, AnyBuffer):
        require_unscaled("fill", spec)
    return spec.replace(observation_space=None, action_space=None) if converter.changes_keys else spec


def _are_of_envs(leaves: dict[Key, Any]) -> bool:
    """A stepper's lanes count from 0, and a reader's is -1."""
    return "env_id" in leaves and bool(as_array("env_id", leaves["env_id"]).min() >= 0)


def _require_room(buffer: Any, rows: int, added: int) -> None:
    """`added` counts the source's rows that are in the buffer already. A buffer that freezes pushes none out."""
    held = len(buffer)
    if held + rows > buffer.capacity and not getattr(buffer, "freeze_when_full", False):
        needed = f"more than the {added:,} rows of source that it has taken" if added else f"source's {rows:,} rows"
        others = f", of which {held - added:,} were in use" if held > added else ""
        raise ValueError(
            f"buffer has no room for {needed} in its capacity of {buffer.capacity:,}{others}; "
            "give it a larger one, or to keep only the newest rows, add the source's items in a loop"
        )


def _require_same_rate(fps: float | None, rate: float | None) -> None:
    """The same action moves a robot further in a longer step. Rates such as 29.97 and 30 pass for equal."""
    if fps and rate and not math.isclose(fps, rate, rel_tol=0.01):
        raise ValueError(
            f"source has fps={fps:g}, but like is a stepper with rate={rate:g}, so their steps take different times; "
            "record both at one rate, or to mix them all the same, give a stepper without a rate as like"
        )


def _priority_errors(source: Any, buffer: Any, start: int, count: int) -> np.ndarray | None:
    """For rows that go from one prioritized buffer to another, returns the errors behind their priorities."""
    prioritized = prioritized_in(source.sampler) if isinstance(source, AnyBuffer) else None
    if prioritized is None or not prioritized.alpha or buffer.sampler.priority_of is None:
        return None
    try:
        inspect.signature(buffer.add).bind("steps", "error")
    except TypeError:
        raise TypeError(
            f"{type(buffer).__name__}.add takes no `error`, so the rows would lose their priorities; give it one, or "
            "to do without them, fill from source[:]"
        ) from None
    priorities = source._fb_priorities_at(slice(start, start + count))
    return np.maximum(priorities ** (1 / prioritized.alpha) - prioritized.eps, 0)


class _Converter:
    """Applies `fill`'s arguments `rename`, `keys`, `like` and `defaults` to each item."""

    def __init__(self, rename: Rename | None, keys: Iterable[Key] | None, like: Any, defaults: Any) -> None:
        self._rename = check_rename(rename)
        if keys is not None and like is not None:
            raise ValueError("keys and like both choose the keys; give one of them")
        self._keys = None if keys is None else check_keys("keys", keys)
        self._like_fields = None if like is None else _fields_of(like)
        self._defaults = _default_rows(defaults, self._like_fields)
        self.changes_keys = bool(self._rename or self._keys or self._like_fields)
        self._source_keys: set[Key] | None = None  # The keys that `_old_by_new` was worked out for.
        self._old_by_new: dict[Key, Key] = {}

    def wants_task(self, unit: object) -> bool:
        """Whether the rows need a text `task` that no other key is renamed to. `unit` is the buffer's."""
        if "task" in self._rename.values():
            return False
        if self._like_fields is not None:
            return is_text_field(self._like_fields.get("task"))
        return "task" in self._keys if self._keys is not None else names_task(unit)

    def convert(self, leaves: dict[Key, Any], count: int) -> dict[Key, Any]:
        if not self.changes_keys:
            return leaves
        if leaves.keys() != self._source_keys:
            chooses = self._keys is not None or self._like_fields is not None
            self._old_by_new = self._selected(renamed(leaves, self._rename, drops=chooses))
            self._source_keys = set(leaves)
        if not self._like_fields:
            return {new: leaves[old] for new, old in self._old_by_new.items()}
        filled = {key: row.expand(count, *row.shape) for key, row in self._defaults.items()}
        cast = {new: _cast(new, leaves[old], self._like_fields[new]) for new, old in self._old_by_new.items()}
        return {key: cast[key] if key in cast else filled[key] for key in self._like_fields}

    def _selected(self, old_by_new: dict[Key, Key]) -> dict[Key, Key]:
        """Keeps the entries that `like` or `keys` asks for."""
        available = list(old_by_new)
        if self._like_fields is not None:
            if FINAL_OBS_MISSING in self._like_fields and FINAL_OBS_MISSING not in old_by_new:
                self._defaults.setdefault(FINAL_OBS_MISSING, as_tensor(FINAL_OBS_MISSING, False))
            missing = [key for key in self._like_fields if key not in old_by_new and key not in self._defaults]
            if missing:
                raise ValueError(
                    f"like has the keys {missing}, which the source lacks; give each a value, as in "
                    f"defaults={{{missing[0]!r}: 0}}, or rename those of the source, which are {available}"
                )
            if "span" in old_by_new and "span" not in self._like_fields:
                raise ValueError(
                    "the source's rows are merged (they have 'span'), but like's are not; merge both or none"
                )
            return {key: old_by_new[key] for key in self._like_fields if key in old_by_new}
        if self._keys is not None:
            missing = [key for key in self._keys if not keys_under(available, key)]
            if missing:
                raise ValueError(f"keys has {missing}, but after renaming the source has only {available}")
            tops = (*self._keys, *map(next_key, self._keys), *_ALWAYS_KEPT)
            kept = {key for top in tops for key in keys_under(available, top)}
            return {new: old for new, old in old_by_new.items() if new in kept}
        return old_by_new


def _default_rows(defaults: Any, fields: dict[Key, Field] | None) -> dict[Key, Tensor]:
    """Returns one row for each leaf that has a default."""
    if defaults is None:
        return {}
    if fields is None or not isinstance(defaults, Mapping):
        raise TypeError("defaults must map keys to values, and needs like, which gives their dtypes and shapes")
    rows = {}
    for top, value in flatten(defaults).items():
        if not keys_under(fields, top):
            raise ValueError(f"defaults has {top!r}, but like has only {list(fields)}")
        for key in keys_under(fields, top):
            row = _default_row(top, value, fields[key])
            if row is None:
                raise ValueError(f"defaults gives {key!r} the value {value!r:.80}, but like has {fields[key]}")
            rows[key] = row.expand(fields[key].shape)
    return rows


def _default_row(name: Key, value: Any, field: Field) -> Tensor | None:
    """Returns None if the value does not fit the field."""
    given = as_tensor(name, value)
    if is_text(value) or is_text_field(field):
        return given if is_text(value) and is_text_field(field) and given.shape in ((), field.shape) else None
    if type(given) is Ragged or not (field.dtype.is_floating_point or (given.to(field.dtype) == given).all()):
        return None
    if type(field) is not RaggedField:
        return given.to(field.dtype) if given.shape in ((), field.shape) else None
    if given.shape == (0,):
        return empty_entries(field.kind, ())
    return Ragged([given], field.dtype)[0] if given.ndim and given.shape[1:] == field.kind.shape else None


def _fields_of(like: Any) -> dict[Key, Field]:
    if isinstance(like, EnvOrStepper):
        return declared_fields(like)
    if not isinstance(like, ReplayBuffer | Mapping) or not len(like):
        raise ValueError(
            "like must be a TensorDict of steps, a ReplayBuffer that already has rows, an env or its id, or a stepper "
            "without later stages"
        )
    return Layout.of(leaves_and_count(like[:1] if isinstance(like, ReplayBuffer) else like)[0]).fields


def _entry_form(field: Field) -> tuple[Any, ...] | None:
    """What a cast cannot change of a ragged key."""
    return (field.kind.is_text, field.kind.shape) if type(field) is RaggedField else None


def _cast(key: Key, value: Any, field: Field) -> Tensor:
    """Returns the rows in the field's dtype and shape. Floats may be rounded, and dimensions of 1 may change."""
    leaf = as_tensor(key, value)
    if _entry_form(found := field_of(leaf)) != _entry_form(field):
        raise TypeError(f"{key!r} is {found}, but like has {field}; convert it")
    if [size for size in leaf.shape[1:] if size != 1] != [size for size in field.shape if size != 1]:
        raise ValueError(
            f"{key!r} has rows of shape {list(leaf.shape[1:])}, but like has {list(field.shape)}; change it in a map, "
            "or resize a camera with the reader's image_size="
        )
    cast, mismatch = leaf.to(field.dtype), f"{key!r} is {leaf.dtype}, but like has {field.dtype}"
    if field.dtype.is_floating_point and not leaf.is_floating_point():
        raise TypeError(f"{mismatch}, which may be on another scale; convert it, and any next_ twin, in a map")
    if leaf.dtype != field.dtype and not field.dtype.is_floating_point and (values_of(cast) != values_of(leaf)).any():
        raise TypeError(f"{mismatch}, which cannot hold its values; convert it, and any next_ twin, in a map")
    return cast.reshape(len(leaf), *field.shape)
