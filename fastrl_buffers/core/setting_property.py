"""Settings: constructor arguments that can be read back as attributes.

An assignment to a setting is never silently ignored. It takes effect, or it warns.
"""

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
_UNKEPT_ARGUMENTS = ("env", "sources", "demos", "make_pipe", "encoder")  # Only constructors read these.
_LOOKALIKE_ATTRIBUTES = ("steps", "episodes", "restarts")  # Our own attributes that resemble an argument.

Check = Callable[[str, Any], Any]


class Setting(property):
    """A property that gives a constructor argument back under its name, and handles assignments to it.

    With neither `check` nor `assign`, the setting is fixed. Either of them refuses a value by raising TypeError or
    ValueError, which becomes a warning.

    Args:
        where: The attribute path at which the value is kept, or a function of the owner that returns the value.
        check: An assignment stores `check(name, value)` at `where`.
        assign: An assignment calls `assign(owner, value)`, which does all the work.
        shared: Whether other parts of the library read the setting under its public name. If they do not, a value that
            a user's subclass stores under that name in its own methods is just its attribute, and changes nothing else.
    """

    def __init__(
        self,
        where: str | Callable[[Any], Any],
        check: Check | None = None,
        *,
        assign: Callable[[Any, Any], None] | None = None,
        shared: bool = False,
    ) -> None:
        self.where = where
        self.check = check
        self.assign = assign
        self.shared = shared
        self.fixed = check is None and assign is None
        self.in_effect = attrgetter(where) if isinstance(where, str) else where  # Reads the value that the owner uses.
        super().__init__(self.in_effect if shared else self._read, self._write)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _read(self, owner: "HasSettings") -> Any:
        return vars(owner)[self.name] if self.name in vars(owner) else self.in_effect(owner)

    def _write(self, owner: "HasSettings", value: Any) -> None:
        if not self._is_constructed(owner):  # A subclass sets the name before it calls our constructor.
            vars(owner)[self.name] = value
            return
        is_users_class = not is_ours(type(owner))
        current = self.in_effect(owner)
        if not _same(current, value):
            if is_users_class and not self.shared and _is_assigned_by_own_method(owner):
                if value is not None:  # None is the subclass's copy of an argument that was left at its default.
                    self._warn_of_shadowing(owner)
            else:
                try:
                    self._change(owner, value)
                except (TypeError, ValueError) as error:
                    warnings.warn(f"{type(owner).__name__}.{self.name} stays {current!r:.80}: {error}", stacklevel=2)
        if is_users_class:
            vars(owner)[self.name] = value

    def _is_constructed(self, owner: "HasSettings") -> bool:
        """Whether our constructor has run far enough to give the setting a value."""
        if not any(name.startswith("_") for name in vars(owner)):
            return False
        try:
            self.in_effect(owner)
        except AttributeError:
            return False
        return True

    def _warn_of_shadowing(self, owner: "HasSettings") -> None:
        if self.name not in owner._fb_shadowed:
            owner._fb_shadowed = {*owner._fb_shadowed, self.name}
            warnings.warn(
                f"{type(owner).__name__} sets self.{self.name}, which its base class does not follow. To change "
                "that setting, pass it to super().__init__, or assign it from outside the class",
                stacklevel=3,
            )

    def _change(self, owner: "HasSettings", value: Any) -> None:
        owner._fb_before_change()
        if self.assign is not None:
            self.assign(owner, value)
        elif self.check is not None:
            setattr(owner, str(self.where), self.check(self.name, value))
        else:
            raise ValueError(f"it is fixed once the object is built; build a new one with the other {self.name}")
        owner._fb_assigned = {*owner._fb_assigned, self.name}


class Computed(property):
    """A property that gives way to an attribute of the same name, which a user's subclass may have."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None and self.name in vars(instance):
            return vars(instance)[self.name]
        return super().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value


def _is_assigned_by_own_method(owner: object) -> bool:
    """Whether the caller of `Setting._write` is one of the owner's own methods."""
    return sys._getframe(2).f_locals.get("self") is owner


def _same(one: Any, other: Any) -> bool:
    """Whether two values of a setting are equal. A string also equals a path or device that prints as that string."""
    try:
        return one is other or bool(one == other) or (isinstance(other, str) and str(one) == other)
    except (ValueError, RuntimeError):  # Arrays have no single truth value.
        return False


def is_ours(class_or_function: object) -> bool:
    """Whether this package defines it, and not a user."""
    return class_or_function.__module__.startswith("fastrl_buffers.")


def settings_of(cls: type) -> dict[str, Setting]:
    """Returns the settings of a class, by name."""
    return dict(inspect.getmembers(cls, lambda member: isinstance(member, Setting)))


def or_none(check: Check) -> Check:
    """Returns a check that accepts None, and gives any other value to `check`."""
    return lambda name, value: None if value is None else check(name, value)


def warn_if_misspelt(owner: object, name: str) -> None:
    """Warns if `name`, a new attribute of one of our objects, seems meant to change a constructor argument."""
    cls = type(owner)
    if name.startswith("_") or hasattr(cls, name) or not is_ours(cls):
        return
    arguments = list(inspect.signature(cls).parameters)
    suggestions = [argument for argument in arguments if name in _PEERS_NAMES.get(argument, ())]
    suggestions += difflib.get_close_matches(name, arguments, n=1, cutoff=0.75)
    if name in arguments and name in _UNKEPT_ARGUMENTS:
        warnings.warn(
            f"{cls.__name__} takes {name} only when it is built, so assigning it does nothing; build a new one",
            stacklevel=3,
        )
    elif suggestions and name not in arguments and name not in _LOOKALIKE_ATTRIBUTES:
        warnings.warn(
            f"{cls.__name__} has no setting {name!r}, so assigning it does nothing; did you mean {suggestions[0]!r}?",
            stacklevel=3,
        )


class HasSettings:
    """The base of the classes that have a `Setting`. It warns if a user's subclass overrides one."""

    _fb_assigned: frozenset[str] | set[str] = frozenset()  # The settings that were changed after construction.
    _fb_shadowed: frozenset[str] | set[str] = frozenset()  # The settings that a subclass was warned for assigning.

    def _fb_before_change(self) -> None:
        """Runs before a setting is given another value."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            replaced = any(isinstance(getattr(base, name, None), Setting) for base in cls.__bases__)
            if replaced and not (is_ours(cls) or callable(value)):
                warnings.warn(
                    f"{cls.__name__} overrides {name}, but its base class does not read that; pass {name} to "
                    "super().__init__, or assign it to the object",
                    stacklevel=3,
                )


class WatchesNames(HasSettings):
    """A base class that warns as soon as a misspelt setting is assigned.

    Pipes set attributes too often to pay for that, so they check their new attributes before their next item.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            warn_if_misspelt(self, name)
        super().__setattr__(name, value)
