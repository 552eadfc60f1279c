"""The sentences that tell a user how a graph's settings differ from those in a checkpoint.

Settings are compared as they appear in a manifest. A dict with a "kind" stands for an object of that class.
"""

from collections.abc import Iterator
from typing import Any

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
