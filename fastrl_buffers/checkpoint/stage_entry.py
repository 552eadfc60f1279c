"""A stage's settings in a checkpoint.

A setting that still has the value it was built with goes into the stage's manifest entry, and a load requires the
same value. A setting that the user has assigned since goes into the graph's state, and a load restores it.
"""

import json
from collections.abc import Mapping
from typing import Any

from ..core.pipe import Pipe
from ..core.settings import Setting

_CODE = ("policy", "on_episode", "where")  # These may be None for a while, and a program sets them as it needs.


def stage_entry(stage: object) -> dict[str, Any]:
    """Returns a stage's manifest entry: the name of its class, and the settings that a load must find unchanged."""
    entry = {"kind": type(stage).__name__}
    if isinstance(stage, Pipe):
        as_loaded = json.loads(json.dumps(stage._fb_settings()))  # Tuples become lists, as they are in a manifest.
        entry |= without_assigned(as_loaded, stage)
    return entry


def without_assigned(settings: dict[str, Any], stage: object) -> dict[str, Any]:
    """Returns `settings` without those that have been assigned to the stage since it was built."""
    assigned = _assigned_names(stage)
    return {name: value for name, value in settings.items() if name not in assigned}


def assigned_settings(stage: object) -> dict[str, Any]:
    """Returns the settings that have been assigned to the stage since it was built."""
    return _plain_values(stage, _assigned_names(stage))


def assignable_settings(stage: object) -> dict[str, Any]:
    """Returns all the settings that a load could assign, so that a failed load can put them back."""
    names = {name for name, setting in _settings_of(stage).items() if not setting.fixed}
    return _plain_values(stage, names)


def _settings_of(stage: object) -> Mapping[str, Setting]:
    """A stepper's `max_steps` is left out, so that a resumed run can be given more."""
    declared = stage._fb_declared if isinstance(stage, Pipe) else {}
    return {name: setting for name, setting in declared.items() if name != "max_steps"}


def _assigned_names(stage: object) -> set[str]:
    return stage._fb_changed() if isinstance(stage, Pipe) else set()


def _plain_values(stage: object, names: set[str]) -> dict[str, Any]:
    """Returns those of the named settings that are plain data. The program must set functions and limits again."""
    values = {name: getattr(stage, name) for name in sorted(names & _settings_of(stage).keys())}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | tuple | list | None)}
    return {name: value for name, value in plain.items() if name not in _CODE}
