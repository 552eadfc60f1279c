"""Builds the sampler or the unit that a manifest describes.

No code is saved. So a part that had a user's code gets a stand-in, with which a buffer does all but sample.
"""

from typing import Any, NoReturn

from .hindsight import Hindsight
from .n_step import NStep
from .offsets import Offsets
from .online_queue import OnlineQueue
from .parts import BufferPart
from .position_samplers import Recent, Sampler
from .samplers import Prioritized, Uniform
from .units import Episodes, Sequences

_KINDS: dict[str, type[BufferPart]] = {
    kind.__name__: kind for kind in (Uniform, Prioritized, Recent, Sequences, Episodes, NStep, Offsets)
}


def build_part(entry: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    """`entry` is the part's `_fb_describe`, and `state` its `_fb_get_state`."""
    if entry is None:
        return None
    kind = entry["kind"]
    if kind == "OnlineQueue":
        return OnlineQueue(build_part(entry["fallback"], state))
    if kind == "Hindsight":
        return MissingHindsight(entry)
    if kind == "Sampler" or entry.get("class", kind) != kind:
        return MissingSampler(entry, state)
    part = _KINDS[kind]._fb_from_saved({name: value for name, value in entry.items() if name != "kind"}, state)
    part._fb_set_state(state)
    first = part._first_arguments
    part._first_arguments = {name: value for name, value in first.items() if name in entry}
    return part


class MissingSampler(Sampler):
    """Stands in for a user's own Sampler. It keeps that one's entry and state, so that they can be saved again."""

    def __init__(self, entry: dict[str, Any], state: dict[str, Any]) -> None:
        self._entry = entry
        self._state = state

    def draw(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse_to_sample(f"your own sampler {self._entry.get('class', '')}".strip(), "sampler")

    def _fb_describe(self) -> dict[str, Any]:
        return self._entry

    def _fb_get_state(self) -> dict[str, Any]:
        return self._state

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self._state = state


class MissingHindsight(Hindsight):
    """Stands in for a Hindsight, of which it has all but the functions."""

    def __init__(self, entry: dict[str, Any]) -> None:
        super().__init__(_missing_function, strategy=entry["strategy"], ratio=entry["ratio"], length=entry["length"])
        self._entry = entry

    def _fb_describe(self) -> dict[str, Any]:
        return self._entry

    def _fb_read(self, *arguments: Any, **options: Any) -> NoReturn:
        _missing_function()


def _missing_function(*arguments: Any) -> NoReturn:
    _refuse_to_sample("a Hindsight", "unit")


def _refuse_to_sample(part: str, argument: str) -> NoReturn:
    raise ValueError(
        f"this buffer samples with {part}, whose code is not in its files; pass it as {argument}= to open_buffer or "
        "attach. To sample the rows in another way, fill another buffer from this one"
    )
