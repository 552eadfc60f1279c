"""What a buffer leaves in its `memmap_dir`, so that a process which was started by itself can attach to it."""

import json
from typing import Any

from ..core.files import read_json, reading
from ..storage.memmap import ARGUMENTS, SharedFolder
from .ring import RingSettings
from .saved_parts import build_part
from .units import Unit


def publish_arguments(folder: SharedFolder, settings: RingSettings, freeze_when_full: bool) -> None:
    """They are plain JSON, so that attaching runs no code. A user's own Sampler stays behind."""
    sampler, unit = settings.sampler, settings.unit
    sampler_state = {name: value for name, value in sampler._fb_get_state().items() if name != "state_dict"}
    arguments: dict[str, Any] = settings.frames._asdict() | {
        "capacity": settings.capacity,
        "freeze_when_full": bool(freeze_when_full),
        "sampler": [sampler._fb_describe(), sampler_state],
        "unit": [unit and unit._fb_describe(), unit._fb_get_state() if unit else {}],
    }
    (draft := folder.path / f"{ARGUMENTS}.new").write_text(json.dumps(arguments), "utf-8")
    draft.replace(folder.path / ARGUMENTS)


def published_arguments(folder: SharedFolder, unit: Unit | None) -> dict[str, Any]:
    """Returns ReplayBuffer's arguments. `unit` must be given if it cannot be built from its description."""
    with reading(file := folder.path / ARGUMENTS):
        arguments = read_json(file)
        described = arguments["unit"][0]
        arguments |= {"sampler": build_part(*arguments["sampler"]), "unit": unit or build_part(*arguments["unit"])}
    if described != (arguments["unit"] and json.loads(json.dumps(arguments["unit"]._fb_describe()))):
        raise ValueError(f"the buffer in {folder.path.parent} has the unit {described}; pass such a one as unit")
    return dict(arguments)
