"""In words, how a graph differs from the one that was saved."""

from collections.abc import Iterator
from typing import Any

_MISSING = "missing"


def stage_differences(saved: list[dict[str, Any]], here: list[dict[str, Any]]) -> Iterator[str]:
    kinds = [" -> ".join(stage["kind"] for stage in stages) or "none" for stages in (saved, here)]
    if kinds[0] != kinds[1]:
        yield "its stages are {}, and here they are {}".format(*kinds)
    else:
        for theirs, ours in zip(saved, here):
            yield from differences(ours["kind"], theirs, ours)


def differences(owner: str, saved: dict[str, Any], here: dict[str, Any]) -> Iterator[str]:
    """A setting that the saved version did not have is not compared."""
    for name, theirs in saved.items():
        yield from _differences(f"{owner}'s {name}", theirs, here.get(name))


def _differences(name: str, theirs: Any, ours: Any) -> Iterator[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.get("kind") == ours.get("kind"):
        for key in theirs if "kind" in theirs else theirs | ours:
            yield from _differences(f"{name} {key}", theirs.get(key, _MISSING), ours.get(key, _MISSING))
    elif theirs != ours:
        theirs, ours = (each.get("kind", each) if isinstance(each, dict) else each for each in (theirs, ours))
        yield f"{name} was {theirs}, and is {ours} here"
