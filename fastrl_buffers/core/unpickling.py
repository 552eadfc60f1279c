"""Extends how a class is unpickled, in a way that leaves a user's subclass, mixin or `__slots__` working."""

from collections.abc import Callable
from typing import Any

SetState = Callable[[Any, Any], None]


def setstate_of(cls: type) -> SetState:
    """Returns a function that sets an instance's state just as pickle does now, before `cls` is given a new method."""
    own: SetState | None = vars(cls).get("__setstate__")
    if own is not None:
        return own

    def set_state(instance: Any, state: Any) -> None:
        inherited = getattr(super(cls, instance), "__setstate__", None)
        if inherited is not None:
            inherited(state)
            return
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        instance.__dict__.update(attributes or {})
        for name, value in slots.items():
            setattr(instance, name, value)

    return set_state


class FinishesUnpickling:
    """The base of a class that is pickled as plain data, from which `_fb_finish_unpickling` rebuilds its insides.

    That method runs after `__setstate__`, also after that of a subclass which never calls `super().__setstate__`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(getattr(cls, "__setstate__", None), "finishes_unpickling", False):
            return
        set_state = setstate_of(cls)

        def set_state_and_finish(instance: FinishesUnpickling, state: Any) -> None:
            set_state(instance, state)
            instance._fb_finish_unpickling()

        set_state_and_finish.finishes_unpickling = True  # type: ignore[attr-defined]
        cls.__setstate__ = set_state_and_finish  # type: ignore[attr-defined]

    def _fb_finish_unpickling(self) -> None:
        """Does nothing if there is nothing left to rebuild, since it may be called more than once."""
        raise NotImplementedError
