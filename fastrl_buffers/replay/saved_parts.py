"""Builds the sampler or the unit that a manifest or a `memmap_dir` describes.

No code is saved. So a part that had a user's code gets a stand-in, with which a buffer does all that needs none.
"""

import json
from typing import Any, NoReturn

import numpy as np

from ..core.files import read_json, reading
from ..storage.memmap import ARGUMENTS, SharedFolder
from .hindsight import Hindsight
from .offsets import Offsets
from .parts import BUILT_IN, Part, State
from .ring import RingSettings
from .samplers import HOOKS, OnlineQueue, Sampler
from .units import Unit


def build_part(entry: State | None, state: State) -> Any:
    """`entry` is the part's `_fb_describe`, and `state` its `_fb_get_state`."""
    if entry is None:
        return None
    name, kind = entry["kind"], BUILT_IN[entry["kind"]]
    if entry.get("class", name) != name:
        return (MissingSampler if issubclass(kind, Sampler) else MissingUnit)(entry, state)
    if kind is Hindsight:
        return MissingHindsight(entry, state)
    if kind is OnlineQueue:
        return OnlineQueue(build_part(entry["fallback"], state))
    given = state | {key.removeprefix("argument "): value for key, value in entry.items()}  # Older entries lack some.
    if kind is Offsets:
        given |= Offsets._fb_offsets_in(entry)  # noqa: SLF001
    part = kind(**{key: value for key, value in given.items() if key in kind._fb_declared})
    part._fb_set_state(state)
    part._first_arguments = {key: value for key, value in part._first_arguments.items() if key in entry}  # noqa: SLF001
    return part


class _Missing(Part):
    """Keeps the entry and the state of the part that it stands in for, so that they can be saved again."""

    _entry: State
    _state: State

    def _fb_describe(self) -> State:
        return self._entry

    def _fb_get_state(self) -> State:
        return self._state

    def _fb_set_state(self, state: State) -> None:
        self._state = state

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self._entry, self._state)

    def _refuse(self, *arguments: Any) -> NoReturn:
        argument = "sampler" if isinstance(self, Sampler) else "unit"
        part = f"your own {argument} {self._entry['class']}" if "class" in self._entry else "a Hindsight"
        raise ValueError(
            f"this buffer samples with {part}, whose code is not in its files; pass it as {argument}= to open_buffer "
            "or attach. To sample the rows in another way, fill another buffer from this one"
        )


class MissingSampler(_Missing, Sampler):
    def __init__(self, entry: State, state: State) -> None:
        self._entry, self._state = entry, state
        self.keeps = {
            name: np.frombuffer(bytes.fromhex(first), dtype).reshape(shape)
            for name, dtype, shape, first in entry.get("keeps", ())
        }
        for hook in set(HOOKS) & set(entry.get("hooks", ())):
            setattr(self, hook, self._refuse)

    def choose(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse()


class MissingUnit(_Missing, Unit):
    def __init__(self, entry: State, state: State) -> None:
        Unit.__init__(self, **entry["starts"])
        self._entry, self._state, self.start_step = entry, state, entry["start_step"]

    def read(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse()


class MissingHindsight(_Missing, Hindsight):
    def __init__(self, entry: State, state: State) -> None:
        Hindsight.__init__(self, self._refuse, strategy=entry["strategy"], ratio=entry["ratio"], length=entry["length"])
        self._entry, self._state = entry, state

    def read(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse()


# What a buffer leaves in its `memmap_dir`, so that a process which was started by itself can attach to it.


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
