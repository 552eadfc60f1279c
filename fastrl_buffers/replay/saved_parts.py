"""Builds the sampler or the unit that a manifest describes."""

from typing import Any

from .n_step import NStep
from .offsets import Offsets
from .online_queue import OnlineQueue
from .parts import BufferPart
from .position_samplers import Recent
from .samplers import Prioritized, Uniform
from .units import Episodes, Sequences

_KINDS: dict[str, type[BufferPart]] = {
    kind.__name__: kind for kind in (Uniform, Prioritized, Recent, Sequences, Episodes, NStep, Offsets)
}
_WITH_USERS_CODE = ("Hindsight", "Sampler")


def build_part(entry: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    """`state` is the part's `_fb_get_state`. One that needs a user's code gives None, since no code is saved."""
    if entry is None or entry["kind"] in _WITH_USERS_CODE:
        return None
    if entry["kind"] == "OnlineQueue":
        return OnlineQueue(build_part(entry["fallback"], state))
    arguments = {name: value for name, value in entry.items() if name != "kind"}
    return _KINDS[entry["kind"]]._fb_from_saved(arguments, state)
