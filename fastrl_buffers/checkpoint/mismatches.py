"""Compares graphs: the sentences that say how one differs from a checkpoint, and the summary that saves go by.

Settings are compared as they appear in a manifest. A dict with a "kind" stands for an object of that class.
"""

import json
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

_MISSING = "missing"


def stage_differences(saved: list[dict[str, Any]], current: list[dict[str, Any]]) -> Iterator[str]:
    """Yields how two lists of stages differ: in their classes, or if those agree, in their settings."""
    saved_chain = _chain(saved)
    current_chain = _chain(current)
    if saved_chain != current_chain:
        yield f"its stages are {saved_chain}, and here they are {current_chain}"
        return
    for saved_stage, current_stage in zip(saved, current):
        compared = {name: value for name, value in saved_stage.items() if name in current_stage}
        yield from differences(current_stage["kind"], compared, current_stage)


def differences(owner: str, saved: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    """Yields a sentence for each setting of `owner` that differs. Settings that were not saved are not compared."""
    for name, saved_value in saved.items():
        if name == "env":
            yield from _env_differences(f"{owner}'s env", saved_value, current.get(name, {}))
        else:
            yield from _value_differences(f"{owner}'s {name}", saved_value, current.get(name))


def _env_differences(name: str, saved: dict[str, list[str]], current: dict[str, list[str]]) -> Iterator[str]:
    """Envs are compared by the first kind of name that both have: by their ids, or else by their classes."""
    kind = next((kind for kind in saved if kind in current), None)
    if kind is not None and saved[kind] != current[kind]:
        yield f"{name} was {' and '.join(saved[kind])}, and is {' and '.join(current[kind])} here"


def _value_differences(name: str, saved: Any, current: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(current, dict) and saved.get("kind") == current.get("kind"):
        # An object from an older release knows fewer of its settings. In a plain dict, a new key is a difference.
        keys = [key for key in saved if key in current] if "kind" in saved else list(saved | current)
        for key in keys:
            yield from _value_differences(f"{name} {key}", saved.get(key, _MISSING), current.get(key, _MISSING))
    elif saved != current:
        yield f"{name} was {_brief(saved)}, and is {_brief(current)} here"


def _chain(stages: list[dict[str, Any]]) -> str:
    return " -> ".join(stage["kind"] for stage in stages) or "none"


def _brief(value: object) -> object:
    """Shortens an object's entry to the name of its class."""
    return value.get("kind", value) if isinstance(value, dict) else value


# What a save must know of the folder's other checkpoints: their run, their graph, and why they are kept.


Flaws = tuple[int, ...]  # As `retention.count_flaws` gives them.


class Origin(NamedTuple):
    """A manifest's entry `origin`."""

    id: str  # A random name for this checkpoint.
    run: str  # A random name that the checkpoints of one run share.
    by_checkpointer: bool
    replaces: tuple[str, ...]  # The runs that this one overwrites, as far as the folder still has them.
    keep: int | None  # None in versions 1 and 2.
    flaws: Flaws | None  # Of `extra`. None without one, and in versions 1 and 2.


class Summary(NamedTuple):
    origin: Origin
    outline: str  # All that a load compares, as JSON. `is_same_graph` reads it.

    @property
    def is_old_version(self) -> bool:
        return self.origin.keep is None


def summary_of(content: dict[str, Any]) -> Summary:
    saved = Origin(**content["origin"])
    flaws = None if saved.flaws is None else tuple(saved.flaws)
    return Summary(saved._replace(replaces=tuple(saved.replaces), flaws=flaws), outline_of(content))


def outline_of(content: dict[str, Any]) -> str:
    """Returns a list of objects with a "kind" and settings. Equal texts are one object, and so are quick to compare."""
    objects = [{"kind": "graph", **{name: content[name] for name in ("pipes", "mixers", "learners")}}]
    objects += content["stages"] + content["mixer_settings"]
    for entry in content["buffers"]:
        if "shards" in entry:
            objects.append({"kind": "ShardedBuffer", "sampler": entry["sampler"]})
        for part in entry.get("shards", [entry]):
            keys = {"keys": sorted(map(str, part["layout"][: part["given"]]))} if part["layout"] else {}
            objects.append({"kind": "ReplayBuffer", **part["settings"], **keys})
    return sys.intern(json.dumps(objects))


@lru_cache(maxsize=256)
def records_all_of(outline: str, other_outline: str) -> bool:
    """Whether a checkpoint records all that another of the same graph does, so that no difference can be hidden."""
    return all(one.keys() >= other.keys() for one, other in zip(json.loads(outline), json.loads(other_outline)))


@lru_cache(maxsize=256)
def is_same_graph(outline: str, other_outline: str) -> bool:
    """Whether two checkpoints agree in all that both record. Neither records a setting that had been assigned."""
    objects, other_objects = json.loads(outline), json.loads(other_outline)
    if len(objects) != len(other_objects):
        return False
    for one, other in zip(objects, other_objects):
        if any(differences("", {name: value for name, value in one.items() if name in other}, other)):
            return False
    return True
