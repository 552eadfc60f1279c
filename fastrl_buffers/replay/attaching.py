"""What a buffer leaves in its `memmap_dir`, so that a process which was started by itself can attach to it."""

import json
from typing import Any

from ..core.files import read_json, reading
from ..storage.memmap import ARGUMENTS, SharedFolder
from .parts import Part
from .ring import RingSettings
from .samplers import Sampler
from .saved_parts import build_part
from .units import Unit


def publish_arguments(folder: SharedFolder, settings: RingSettings, freeze_when_full: bool) -> None:
    """They are plain JSON, so that attaching runs no code. A user's own part leaves only its description."""
    sampler, unit = settings.sampler, settings.unit
    arguments: dict[str, Any] = settings.frames._asdict() | {
        "capacity": settings.capacity,
        "freeze_when_full": bool(freeze_when_full),
        "sampler": [sampler._fb_describe(), _settings_of(sampler)],
        "unit": [unit and unit._fb_describe(), _settings_of(unit) if unit else {}],
    }
    (draft := folder.path / f"{ARGUMENTS}.new").write_text(json.dumps(arguments), "utf-8")
    draft.replace(folder.path / ARGUMENTS)


def _settings_of(part: Part) -> dict[str, Any]:
    return {name: value for name, value in part._fb_get_state().items() if name not in ("state_dict", "queue")}


def published_arguments(folder: SharedFolder, sampler: Sampler | None, unit: Unit | None) -> dict[str, Any]:
    """Returns ReplayBuffer's arguments. A `sampler` or `unit` that is given must be like the owner's."""
    with reading(file := folder.path / ARGUMENTS):
        arguments = read_json(file)
        owners = {name: arguments[name][0] for name in ("sampler", "unit")}
        arguments |= {name: build_part(*arguments[name]) for name in owners}
    for name, given in (("sampler", sampler), ("unit", unit)):
        if given is not None:
            if not isinstance(given, Part) or json.loads(json.dumps(given._fb_describe())) != owners[name]:
                raise ValueError(f"the buffer in {folder.path.parent} has the {name} {owners[name]}; pass such a one")
            arguments[name] = given
    return dict(arguments)
