"""The argument `rename` of `fill` and of the readers."""

from collections.abc import Iterable, Mapping

from ..core.checks import check_keys
from ..core.leaves import Key, key_of, key_path, keys_under
from ..core.steps import next_key

Rename = Mapping[Key, Key]


def check_rename(rename: Rename | None) -> dict[Key, Key]:
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename must map old keys to new ones, such as {{('obs', 'state'): 'obs'}}, not {rename!r}")
    return dict(zip(check_keys("rename", rename), check_keys("rename", rename.values()))) if rename else {}


def as_keys(rename: Rename | None, names: Mapping[Key, str], separator: str) -> dict[Key, Key]:
    """Returns `rename` with keys in place of a file's own `names` for them. A name's top stands for all below it."""
    by_key: dict[Key, Key] = {}
    for old, new in check_rename(rename).items():
        named = {key: name for key, name in names.items() if f"{name}{separator}".startswith(f"{old}{separator}")}
        for key, name in named.items():
            by_key[key] = key_of((*key_path(new), *name[len(old) :].split(separator)[1:]))
        if not named:
            by_key[old] = new
    return by_key


def renamed(keys: Iterable[Key], rename: dict[Key, Key], drops: bool = False) -> dict[Key, Key]:
    """Maps each key's name after renaming to its old name. What is nested below a key, and its `next_` twin, follow it.

    A key that is in the way of a new name is an error, unless the caller chooses among the keys and so `drops` it.
    """
    keys = list(keys)
    for old in rename:
        if not keys_under(keys, old):
            raise ValueError(f"rename has {old!r}, but the source has only {keys}")
    rename = {next_key(old): next_key(new) for old, new in rename.items()} | rename

    new_by_old: dict[Key, Key] = {}
    for old in sorted(rename, key=lambda key: len(key_path(key))):  # The deepest entry comes last, and wins.
        for key in keys_under(keys, old):
            new_by_old[key] = key_of((*key_path(rename[old]), *key_path(key)[len(key_path(old)) :]))
    old_by_new = {new: old for old, new in new_by_old.items()}
    if len(old_by_new) < len(new_by_old):
        raise ValueError(f"rename gives two keys one name: {new_by_old}")

    for key in keys:
        if key in new_by_old:
            continue
        if not any(keys_under([key], new) or keys_under([new], key) for new in new_by_old.values()):
            old_by_new[key] = key
        elif not drops:
            raise ValueError(f"rename leaves no place for {key!r}; rename it too, or choose with keys= or like=")
    return old_by_new
