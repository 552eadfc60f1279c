"""How LeRobot's features are named as keys of the step stream, and the other way round."""

import math
import re

import torch

from ...core.files import BadFile
from ...core.leaves import Key, key_of, key_path, keys_under
from ...core.steps import FLAGS, IDS
from ..episode_sorter import EpisodeSorter
from ..round_trip_notes import Column
from ..text import is_text_field
from .info import INDEX_FEATURES, NOTES, OUTCOME_KEYS, Info
from .language import LANGUAGE_FIELDS

_RESERVED_KEYS = ("obs", "next_obs", "reward", "final_obs_missing", *FLAGS, *IDS)
_OUTCOME_NAMES: dict[Key, str] = {key: name for name, key in OUTCOME_KEYS.items()}


def names_by_key(meta: Info) -> dict[Key, str]:
    """Returns the name of each key's feature. Our notes name their keys themselves."""
    noted = {column.key: str(column.name) for column in meta.notes.columns} if meta.notes else {}
    missing = set(noted.values()).difference(meta.features)
    if missing:
        raise BadFile(meta.folder / NOTES, f"it lists {sorted(missing)}, but info.json does not; remove this file")
    for column in meta.notes.columns if meta.notes else ():
        shape, stored = column.field.shape, meta.features[str(column.name)].shape
        sizes = [size for size in ((*shape[1:], shape[0]) if column.chw else shape) if size != 1]
        if sizes != [size for size in stored if size != 1] and stored != (math.prod(shape),):
            cause = f"it gives {column.name} the shape {list(shape)}, but info.json has {list(stored)}"
            raise BadFile(meta.folder / NOTES, f"{cause}; mend whichever is wrong")
    names = dict(noted)
    other_names = [name for name in meta.features if name not in noted.values()]
    for name in other_names:
        key = _stream_key(name, other_names)
        if not any(keys_under([key], noted_key) for noted_key in noted):
            names[key] = name
    return names


def _stream_key(name: str, all_names: list[str]) -> Key:
    """Returns the stream's key for a feature. Its dots become nesting: "observation.state" is ("obs", "state").

    A key cannot be both a tensor and a parent of others, so beside a feature "action", "action.arm" keeps its dot.
    """
    if name in OUTCOME_KEYS:
        return OUTCOME_KEYS[name]
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if ".".join(parts[:depth]) in all_names:
            parts = [*parts[: depth - 1], ".".join(parts[depth - 1 :])]
            break
    top, *rest = parts
    if top == "next" and rest:
        top = f"next_{rest.pop(0)}"
    if top == "observation":
        top = "obs"
    elif top in _RESERVED_KEYS:
        top = f"lerobot_{top}"
    return key_of((top, *rest))


def is_camera(column: Column) -> bool:
    dtype, shape = column.field
    return dtype is torch.uint8 and len(shape) == 3 and (column.chw or shape[2] == 3)


def _observation_parts(column: Column) -> list[str]:
    """Returns the parts of an observation's name: `obs` is observation.state, or observation.images.image."""
    parts = list(key_path(column.key))
    if parts[0] == "obs":
        parts = parts[1:] or ["image" if is_camera(column) else "state"]
    is_named_as_camera = parts[0] == "images" or (parts == ["image"] and column.key != "obs")
    if is_camera(column) and not is_named_as_camera:
        return ["observation", "images", *parts]
    return ["observation", *parts]


def _feature_name(column: Column, is_observation: bool) -> str:
    """Returns the name that LeRobot would give the key. Another key may already have it."""
    parts = list(key_path(column.key))
    if is_observation:
        parts = _observation_parts(column)
    elif parts[0].startswith("next_"):
        parts = ["next", parts[0].removeprefix("next_"), *parts[1:]]
    name = re.sub(r"[^\w.-]", "_", ".".join(parts))
    if not is_observation and name.startswith(("observation", ".")):
        return f"extra.{name}"
    return name


def plan_columns(sorter: EpisodeSorter) -> list[Column]:
    """Gives each key of the stream a feature name of its own."""
    columns: list[Column] = []
    taken = {*INDEX_FEATURES, "", "task", *OUTCOME_KEYS, *LANGUAGE_FIELDS}
    for key in sorter.stored_keys():
        field = sorter.layout.fields[key]
        if key == "task_index" or (key == "task" and is_text_field(field)):  # The tasks have a list of their own.
            continue
        chw = field.dtype is torch.uint8 and len(field.shape) == 3 and field.shape[0] == 3 and field.shape[2] != 3
        column = Column(key, key, field, chw)
        if key in _OUTCOME_NAMES:
            name = _OUTCOME_NAMES[key]
        elif key in LANGUAGE_FIELDS and column.is_text:
            name = str(key)
        else:
            name = _feature_name(column, is_observation=key in sorter.obs_keys)
            while name in taken:
                name += "_"
        taken.add(name)
        columns.append(column._replace(name=name))
    return columns
