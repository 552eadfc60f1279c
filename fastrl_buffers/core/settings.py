"""Settings: constructor arguments that read back as attributes. An assignment to one takes effect, or raises.

Each is declared once, in its class, and the constructor assigns it like any attribute:

    class Minibatcher(Pipe):
        epochs = Setting(check_int, shown=True, saved=True)
        seed = Setting(fixed=True)
        epoch: int  # Any other public attribute is declared too, since our own classes refuse unknown names.

        def __init__(self, source, epochs=1, seed=None):
            super().__init__(source)
            self.epochs, self.seed = epochs, seed
"""

import difflib
import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar

Check = Callable[[str, Any], Any]
Action = Callable[[Any, Any], object]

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


class WrongType(ValueError, TypeError):
    """A setting was assigned a value of the wrong type. Like any other bad value, that is a ValueError."""


class Setting(property):
    """A setting whose value the object holds itself. Its first assignment is the constructor's.

    Args:
        check: `check(name, value)` returns the value to keep, or raises.
        on_change: `on_change(owner, value)` runs before a later assignment is kept. It may refuse that by raising.
        fixed: Whether it keeps the value that it was built with.
        shown: Whether the repr and the notebook view list it.
        saved: Whether a checkpoint records it, and loads only where it has the same value.
    """

    def __init__(
        self,
        check: Check | None = None,
        *,
        on_change: Action | None = None,
        fixed: bool = False,
        shown: bool = False,
        saved: bool = False,
    ) -> None:
        self.check, self.on_change = check, on_change
        self.fixed, self.shown, self.saved = fixed, shown, saved

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self._stored_as = name, f"_setting_{name}"
        property.__init__(self, self._reader(), self._assign)

    def _reader(self) -> Callable[[Any], Any]:
        return attrgetter(self._stored_as)

    def _assign(self, owner: "HasSettings", value: Any) -> None:
        try:
            current = self.__get__(owner)
        except AttributeError:
            return self._begin(owner, value)
        try:
            if self.check is not None and not _is_same(current, value):
                value = self.check(self.name, value)
            if _is_same(current, value):
                return
            if self.fixed:
                raise AttributeError(
                    f"{type(owner).__name__}.{self.name} is fixed once it is built; build a new one with the other "
                    f"{self.name}"
                )
            self._change(owner, value)
        except TypeError as error:
            raise WrongType(str(error)) from None
        owner._fb_assigned = owner._fb_assigned | {self.name}

    def _begin(self, owner: "HasSettings", value: Any) -> None:
        vars(owner)[self._stored_as] = value if self.check is None else self.check(self.name, value)

    def _change(self, owner: "HasSettings", value: Any) -> None:
        if self.on_change is not None:
            self.on_change(owner, value)
        vars(owner)[self._stored_as] = value

    def forget(self, owner: "HasSettings") -> None:
        """Makes the next assignment the first."""
        vars(owner).pop(self._stored_as, None)


class KeptSetting(Setting):
    """A setting whose value one of the object's parts holds. The constructor gives it to that part.

    Args:
        where: The attribute path of the value, or a function of the owner that returns it.
        assign: `assign(owner, value)` checks a new value and makes it take effect. Without this, the setting is fixed.
    """

    def __init__(
        self,
        where: str | Callable[[Any], Any],
        assign: Action | None = None,
        *,
        shown: bool = False,
        saved: bool = False,
    ) -> None:
        super().__init__(on_change=assign, fixed=assign is None, shown=shown, saved=saved)
        self._where = where

    def _reader(self) -> Callable[[Any], Any]:
        return attrgetter(self._where) if isinstance(self._where, str) else self._where

    def _begin(self, owner: "HasSettings", value: Any) -> None:
        """A subclass has assigned it before calling our constructor, which then sets it as it would any attribute."""

    def _change(self, owner: "HasSettings", value: Any) -> None:
        assert self.on_change is not None
        self.on_change(owner, value)


class HasSettings:
    """The base of the classes that have settings. Our own refuse to be given an attribute that they do not declare."""

    _fb_declared: ClassVar[Mapping[str, Setting]] = {}  # Its settings by name, those of its bases first.
    _fb_shown: ClassVar[tuple[str, ...]] = ()  # What the repr lists after the settings, such as counters.
    _fb_assigned: frozenset[str] = frozenset()  # The settings that were changed after it was built.
    __names: ClassVar[frozenset[str] | None] = None  # The public attributes that it may have, or None for any.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        declared: dict[str, Setting] = {}
        for base in reversed(cls.__mro__):
            declared |= {name: member for name, member in vars(base).items() if isinstance(member, Setting)}
        for name in declared:
            if not isinstance(inspect.getattr_static(cls, name), Setting):
                raise TypeError(
                    f"{cls.__name__} overrides the setting {name}, which its base class would not follow; pass {name} "
                    f"to super().__init__, or assign self.{name} after that"
                )
        cls._fb_declared = declared
        annotated = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
        cls.__names = frozenset({*dir(cls), *annotated}) if is_ours(cls) else None

    def __setattr__(self, name: str, value: Any) -> None:
        names = self.__names
        if names is not None and name not in names and name[0] != "_":
            raise AttributeError(_no_such_setting(type(self), name))
        super().__setattr__(name, value)


def _no_such_setting(cls: type[HasSettings], name: str) -> str:
    if name in inspect.signature(cls).parameters:
        return f"{cls.__name__} takes {name} only when it is built; build a new one"
    names = list(cls._fb_declared)
    similar = [own for own in names if name in _PEERS_NAMES.get(own, ())] + difflib.get_close_matches(name, names, 1)
    remedy = f"did you mean {similar[0]!r}?" if similar else f"its settings are {names}. A subclass may have any name"
    return f"{cls.__name__} has no setting {name!r}; {remedy}"


def shown_values(owner: HasSettings) -> dict[str, Any]:
    """Returns what a repr or a view lists of the object, by name. What is None is left out."""
    names = [name for name, setting in owner._fb_declared.items() if setting.shown]
    values = {name: getattr(owner, name) for name in (*names, *owner._fb_shown)}
    return {name: value for name, value in values.items() if value is not None}


def saved_values(owner: HasSettings) -> dict[str, Any]:
    """Returns the settings that a checkpoint records, by name."""
    return {name: getattr(owner, name) for name, setting in owner._fb_declared.items() if setting.saved}


def _is_same(one: Any, other: Any) -> bool:
    """Whether two values of a setting are equal. A string also equals a path or device that prints as that string."""
    if isinstance(one, bool) != isinstance(other, bool):
        return False
    try:
        return one is other or bool(one == other) or (isinstance(other, str) and str(one) == other)
    except (ValueError, RuntimeError):  # Arrays have no single truth value.
        return False


def is_ours(class_or_function: object) -> bool:
    """Whether this package's library defines it, and not a user or an example."""
    module = class_or_function.__module__
    return module.startswith("fastrl_buffers.") and not module.startswith("fastrl_buffers.examples")


def or_none(check: Check) -> Check:
    """Returns a check that accepts None, and gives any other value to `check`."""
    return lambda name, value: None if value is None else check(name, value)
