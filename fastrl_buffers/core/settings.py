"""Settings: a constructor's arguments, which read back under their names. To assign one takes effect, or warns."""

import difflib
import inspect
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

_PEERS_NAMES = {  # What other libraries call our settings.
    "lam": ("gae_lambda", "lambda_", "lmbda"),
    "gamma": ("discount",),
    "n": ("n_step", "n_steps"),
    "size": ("n_steps", "buffer_size"),
    "capacity": ("buffer_size", "max_size", "size"),
    "warmup": ("learning_starts",),
    "steps_per_batch": ("train_freq",),
    "lr": ("learning_rate",),
}


class Setting(property):
    """An argument that is kept at the attribute path `where`, or that a function of the object gives.

    With `check(name, value)`, an assignment stores what that returns. With `assign(owner, value)`, that does the work.
    Either refuses a value by raising TypeError or ValueError, which becomes a warning. With neither, it is fixed.

    What a user's subclass stores under the name in its own methods is its own attribute, and changes nothing else.
    That does not hold for a `shared` setting, which other parts of the library read under its public name.
    """

    def __init__(
        self,
        where: str | Callable[[Any], Any],
        check: Callable[[str, Any], Any] | None = None,
        *,
        assign: Callable[[Any, Any], None] | None = None,
        shared: bool = False,
    ) -> None:
        self.where, self.check, self.assign, self.shared = where, check, assign, shared
        self.in_effect = attrgetter(where) if isinstance(where, str) else where
        self.fixed = check is None and assign is None
        super().__init__(self.in_effect if shared else self._read, self._write)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _read(self, owner: Any) -> Any:
        return vars(owner)[self.name] if self.name in vars(owner) else self.in_effect(owner)

    def _write(self, owner: Any, value: Any) -> None:
        if not (any(name.startswith("_") for name in vars(owner)) and self._exists(owner)):
            vars(owner)[self.name] = value  # A subclass has set it before it called our constructor.
            return
        current = self.in_effect(owner)
        if _same(current, value):
            pass
        elif not (self.shared or _is_ours(type(owner))) and _is_self_in_caller(owner):
            if self.name not in owner._fb_shadowed:
                owner._fb_shadowed = {*owner._fb_shadowed, self.name}
                warnings.warn(
                    f"{type(owner).__name__} sets self.{self.name}, which its base class does not follow. To change "
                    "that setting, pass it to super().__init__, or assign it from outside the class",
                    stacklevel=2,
                )
        else:
            try:
                self._change(owner, value)
            except (TypeError, ValueError) as error:
                message = f"{type(owner).__name__}.{self.name} stays {current!r:.80}: {error}"
                warnings.warn(message, stacklevel=2)
        if not _is_ours(type(owner)):
            vars(owner)[self.name] = value

    def _exists(self, owner: Any) -> bool:
        try:
            self.in_effect(owner)
        except AttributeError:
            return False
        return True

    def _change(self, owner: Any, value: Any) -> None:
        if self.assign is not None:
            self.assign(owner, value)
        elif self.check is not None:
            setattr(owner, str(self.where), self.check(self.name, value))
        else:
            raise ValueError(f"it is fixed once the object is built; build a new one with the other {self.name}")
        owner._fb_assigned = {*owner._fb_assigned, self.name}


def _is_self_in_caller(owner: Any) -> bool:
    """Whether the code that assigns a setting is one of the owner's own methods."""
    return sys._getframe(2).f_locals.get("self") is owner


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other) or (isinstance(other, str) and str(one) == other)
    except (ValueError, RuntimeError):  # Arrays have no single truth value.
        return False


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fastrl_buffers.")


def settings_of(kind: type) -> dict[str, Setting]:
    return dict(inspect.getmembers(kind, lambda member: isinstance(member, Setting)))


def or_none(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """The same check, which also takes None."""
    return lambda name, value: None if value is None else check(name, value)


def warn_if_stray(owner: Any, name: str) -> None:
    """Warns if a new attribute of one of our own objects looks as if it was meant for one of its arguments."""
    kind = type(owner)
    if name.startswith("_") or hasattr(kind, name) or not _is_ours(kind):
        return
    arguments = list(inspect.signature(kind).parameters)
    meant = [ours for ours in arguments if name in _PEERS_NAMES.get(ours, ())]
    meant += difflib.get_close_matches(name, arguments, 1, 0.75)
    if name in arguments and name in kind._fb_consumed:
        message = f"{kind.__name__} takes {name} only when it is built, so assigning it does nothing; build a new one"
        warnings.warn(message, stacklevel=3)
    elif meant and name not in arguments and name not in kind._fb_own_names:
        message = f"{kind.__name__} has no setting {name!r}, so assigning it does nothing; did you mean {meant[0]!r}?"
        warnings.warn(message, stacklevel=3)


class HasSettings:
    """The base of the classes that have a `Setting`."""

    _fb_assigned: frozenset[str] | set[str] = frozenset()  # The settings that were changed after it was built.
    _fb_shadowed: frozenset[str] | set[str] = frozenset()  # Those that a subclass has been warned of.
    _fb_consumed = ("env", "sources", "demos", "make_pipe", "encoder")  # Arguments that it does not keep.
    _fb_own_names = ("steps", "episodes", "restarts")  # Its attributes that resemble an argument.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            replaced = any(isinstance(getattr(base, name, None), Setting) for base in cls.__bases__)
            if replaced and not (_is_ours(cls) or callable(value)):
                warnings.warn(
                    f"{cls.__name__} overrides {name}, but its base class does not read that; pass {name} to "
                    "super().__init__, or assign it to the object",
                    stacklevel=3,
                )


class WatchesNames(HasSettings):
    """It warns of a misspelt setting at once. Pipes set attributes too often for that, and look at their next item."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            warn_if_stray(self, name)
        super().__setattr__(name, value)
