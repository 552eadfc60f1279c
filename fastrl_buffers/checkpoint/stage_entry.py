"""A stage's settings in a checkpoint.

A setting that still has the value it was built with goes into the stage's manifest entry, and a load requires the
same value. A setting that the user has assigned since goes into the graph's state, and a load restores it.
"""

import json
from typing import Any

from ..core.pipe import Pipe
from ..core.setting_property import settings_of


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
    names = {name for name, setting in settings_of(type(stage)).items() if not setting.fixed}
    return _plain_values(stage, names)


def _assigned_names(stage: object) -> set[str]:
    return stage._fb_changed() if isinstance(stage, Pipe) else set()


def _plain_values(stage: object, names: set[str]) -> dict[str, Any]:
    """Returns those of the named settings that are plain data. The program must set functions and limits again."""
    settings = settings_of(type(stage))
    values = {name: settings[name].in_effect(stage) for name in sorted(names) if name in settings}
    return {name: value for name, value in values.items() if isinstance(value, int | float | tuple | list | None)}
