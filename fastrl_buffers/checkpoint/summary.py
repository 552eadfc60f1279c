"""What a save must know of the folder's other checkpoints: their run, their graph, and why they are kept."""

import json
import sys
from functools import lru_cache
from typing import Any, NamedTuple

from .mismatches import differences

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
