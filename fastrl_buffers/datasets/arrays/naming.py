"""Gives a file's arrays the keys of the stream, and chooses its layout by them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...core.files import BadFile
from ...core.leaves import Key, key_of, key_path, keys_under
from ...core.steps import IDS, is_next
from ..renaming import Rename, as_keys, renamed
from .layouts import LAYOUTS, USUAL_NAMES, ArrayLayout, choose_layout
from .sources import Array, Group

_MOST_NAMES_SHOWN = 30
_HOLD_NO_MARKS = ("obs", "next_obs", "observation", "action", "reward", "info", "metadata", "env_states")


def find_groups(path: Path, root: Group, layout: str | None) -> tuple[list[str], dict[int, str]]:
    """Returns the layouts that the file may have. If each episode is a group, also each one's name by its number."""
    candidates = list(LAYOUTS) if layout is None else [layout]
    for name in candidates:
        if (groups := LAYOUTS[name].groups) is None:
            continue
        for folder in groups[0]:
            parent = root.find(folder)
            found: dict[int, str] = {}
            for member in parent.names() if isinstance(parent, Group) else ():
                if match := re.fullmatch(groups[1], member):
                    if int(match[1]) in found:
                        raise BadFile(path, f"its {member} has the number of {found[int(match[1])]}; give it another")
                    found[int(match[1])] = f"{folder}/{member}".lstrip("/")
            if found and isinstance(root.find(found[min(found)]), Group):
                return [name], dict(sorted(found.items()))
        if layout is not None:
            raise BadFile(path, f"it lacks the groups of layout={layout!r}; name another layout, or none")
    return [name for name in candidates if LAYOUTS[name].groups is None], {}


def name_arrays(
    path: Path, arrays: Mapping[str, Array], candidates: list[str], is_named: bool, rename: Rename | None, drops: bool
) -> tuple[ArrayLayout, dict[Key, str]]:
    """Returns the file's layout, and the name of the array for each key. Marks keep their names as keys."""
    folders = _folders(arrays, candidates)
    names = {_without(folders, name): name for name in arrays}
    names = _with_keys(names, USUAL_NAMES)
    names = {new: names[old] for new, old in renamed(names, as_keys(rename, names, "/"), drops).items()}

    actions = [names[key] for top in ("action", "acts") for key in keys_under(names, top)]
    steps = arrays[actions[0]].rows if actions else -1
    telling = {key_path(key)[0] for key, name in names.items() if _may_tell(key, arrays[name], steps)}
    nested = (key for key in names if isinstance(key, tuple) and key[0] not in _HOLD_NO_MARKS)
    telling |= {"/".join(key) for key in nested if _may_tell(key[-1], arrays[names[key]], steps)}
    layout = choose_layout(path, candidates, {*telling, *(f"/{name}" for name in arrays)}, is_named)

    names = _with_keys(names, layout.keys)
    for key, name in names.items():
        if isinstance(key, tuple) and (key[0] == "reward" or layout.mark_of(key[0])):
            remedy = "give a mapping that has one, such as one agent's"
            raise BadFile(path, f"its {name} is nested, but {key[0]} must be one array; {remedy}")
    if layout.rest_is_obs and not keys_under(names, "obs"):
        for key, name in list(names.items()):
            is_other = key_path(key)[0] in ("action", "reward", "info", *IDS) or is_next(key) or layout.mark_of(key)
            if not is_other and arrays[name].rows == steps and not name.startswith("meta/"):
                names["obs", *key_path(key)] = names.pop(key)
    for top, usual in (("obs", "observations"), ("action", "actions")):
        if not keys_under(names, top):
            shown = ", ".join(list(arrays)[:_MOST_NAMES_SHOWN]) + ", ..." * (len(arrays) > _MOST_NAMES_SHOWN)
            remedy = f"say which that is with rename={{'its name': {top!r}}}"
            raise BadFile(path, f"it has no array {usual!r}, but only [{shown}]; {remedy}")
    return layout, names


def _folders(names: Iterable[str], candidates: list[str]) -> tuple[str, ...]:
    """Returns the `folders` of the layout whose marks lie in one of them."""
    for layout in (LAYOUTS[name] for name in candidates):
        if any(f"{folder}/{mark}" in names for folder in layout.folders for mark in layout.marks):
            return layout.folders
    return ()


def _without(folders: tuple[str, ...], name: str) -> Key:
    parts = name.split("/")
    return key_of(parts[1:] if parts[0] in folders and parts[1:] else parts)


def _with_keys(names: dict[Key, str], new_tops: Mapping[str, Key]) -> dict[Key, str]:
    """Replaces the top level of the keys, unless another array has the new one already."""
    result = dict(names)
    for old, new in new_tops.items():
        if not keys_under(result, new):
            moved = {key: key_of((*key_path(new), *key_path(key)[1:])) for key in keys_under(result, old)}
            result = {moved.get(key, key): name for key, name in result.items()}
    return result


def _may_tell(key: Key, array: Array, steps: int) -> bool:
    """Whether the array counts for the layout. Some names are as common for ordinary arrays, which differ in shape."""
    if key == "indices":
        return array.rows != steps
    if key in ("masks", "valids", "d", "r"):
        return array.rows == steps and array.row_bytes == array.dtype.itemsize
    return bool(array.shape) if isinstance(key, str) else key[0] in ("next_obs", "reward")
