"""Part: what samplers and units have in common, which is how checkpoints and pickles hold them."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self, SupportsIndex

import numpy as np

from ..core.settings import HasSettings, is_ours, saved_values
from . import old_pickles

State = dict[str, Any]
BUILT_IN: dict[str, type["Part"]] = {}  # Our own samplers and units, by their public names.


def new_part(name: str) -> "Part":
    """Returns a built-in sampler or unit that has yet to be given its state. Pickles call this by its path."""
    return object.__new__(BUILT_IN[name])


class Part(HasSettings):
    """A checkpoint has a part's entry, which a load must find unchanged, and its state, which a load restores."""

    _fb_kind: ClassVar[type["Part"]]  # The class of ours that it is, or extends.
    _first_arguments: Mapping[str, Any] = {}  # As JSON, those of the constructor's that may have been replaced since.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_ours(cls):
            cls._fb_kind = BUILT_IN[cls.__name__] = cls

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if cls.__init__ is object.__init__ and (arguments or options):
            raise TypeError(f"{cls.__name__}() takes no arguments")
        part = super().__new__(cls)
        if cls is not cls._fb_kind:
            with suppress(TypeError):  # `__init__` reports a wrong call, and an unpickled part is given no arguments.
                call = inspect.signature(cls.__init__).bind(part, *arguments, **options)
                call.apply_defaults()
                vars(part)["_first_arguments"] = _numbers_and_texts(call.arguments | call.kwargs)
        return part

    def __repr__(self) -> str:
        arguments = (f"{name.removeprefix('argument ')}={value!r}" for name, value in self._first_arguments.items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    # Checkpoints

    def _fb_describe(self) -> State:
        """Returns its entry in a manifest."""
        entry = {"kind": self._fb_kind.__name__, **self._first_arguments, **self._fb_fixed_arguments()}
        if type(self) is self._fb_kind:
            return entry
        return entry | {"class": type(self).__name__, "has_state_dict": _has_state_dict(self)} | self._fb_outline()

    def _fb_fixed_arguments(self) -> State:
        """Returns, as JSON, the arguments that cannot change."""
        return saved_values(self)

    def _fb_outline(self) -> State:
        """Returns, as JSON, what a buffer must know of a user's class to hold its rows without that code."""
        raise NotImplementedError

    def _fb_get_state(self) -> State:
        """Returns what may change during a run. Shards are sent it too."""
        own = {"state_dict": self.state_dict()} if _has_state_dict(self) else {}  # type: ignore[attr-defined]
        return self._fb_get_settings() | own

    def _fb_set_state(self, state: State) -> None:
        self._fb_set_settings(state)
        if _has_state_dict(self) and "state_dict" in state:
            self.load_state_dict(state["state_dict"])  # type: ignore[attr-defined]

    def _fb_get_settings(self) -> State:
        """Returns the settings that users anneal."""
        return {name: getattr(self, name) for name, setting in self._fb_declared.items() if not setting.fixed}

    def _fb_set_settings(self, state: State) -> None:
        for name in self._fb_get_settings():
            setattr(self, name, state[name])

    # Pickles

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is self._fb_kind:
            return new_part, (type(self).__name__,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> Any:
        """A built-in part is pickled as its arguments. Whatever a user's class adds is pickled as it is."""
        kind = self._fb_kind
        if not kind._fb_declared:
            return super().__getstate__()
        arguments = {name: getattr(self, name) for name in kind._fb_declared}
        own = {"arguments": arguments, "first_arguments": self._first_arguments, "settings": self._fb_get_settings()}
        derived = {*vars(kind(**arguments)), "_fb_assigned"}
        return {name: value for name, value in vars(self).items() if name not in derived} | {"_fb_pickled": own}

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(old_pickles.upgrade_part(self._fb_kind.__name__, attributes or {}))
        for name, value in slots.items():
            setattr(self, name, value)
        if own := vars(self).pop("_fb_pickled", None):
            self._fb_kind.__init__(self, **own["arguments"])
            self._first_arguments = own["first_arguments"]
            if own["settings"]:
                self._fb_set_settings(own["settings"])


def _has_state_dict(part: Part) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _numbers_and_texts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a constructor's arguments that a load compares, as JSON."""
    plain: dict[str, Any] = {}
    for name, given in arguments.items():
        value = given.item() if isinstance(given, np.generic) else given
        if isinstance(value, tuple) and all(isinstance(entry, int | float | str) for entry in value):
            value = ", ".join(map(str, value))
        if name not in ("seed", "device") and isinstance(value, int | float | str | None):
            plain[f"argument {name}"] = str(value) if isinstance(value, float) and not np.isfinite(value) else value
    return plain
