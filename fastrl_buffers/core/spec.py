"""`Spec`, which says what a stream is, and the rules by which stages and buffers go by it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from .checks import check_bool, check_float
from .layout import Layout
from .leaves import Field, Key, RaggedField, key_of, keys_under

# `gamma` and `bootstrap_terminal`: settings that are given once for all reward signals, or once for each.


T = TypeVar("T")
Gamma = float | Sequence[float]
Flags = bool | Sequence[bool]


def check_gamma(value: Any) -> float | tuple[float, ...]:
    """Checks a `gamma`, which is one number or one for each signal."""
    if type(value) is float and 0 <= value <= 1:
        return value
    return _one_or_each("gamma", value, lambda name, entry: check_float(name, entry, 0, 1))


def check_bootstrap(value: Any) -> bool | tuple[bool, ...]:
    """Checks a `bootstrap_terminal`, which is one bool or one for each signal."""
    return value if type(value) is bool else _one_or_each("bootstrap_terminal", value, check_bool)


def _one_or_each(name: str, value: Any, check: Callable[[str, Any], T]) -> T | tuple[T, ...]:
    if isinstance(value, np.ndarray | Tensor) and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) > 1:
        return tuple(check(name, entry) for entry in value)
    return check(name, value)


def check_signal_count(current: object, value: T) -> T:
    """Returns a setting's new `value`. If both it and `current` are given per signal, their lengths must agree."""
    if isinstance(current, tuple) and isinstance(value, tuple) and len(current) != len(value):
        raise ValueError(f"{value} is for {len(value)} signals, but there are {len(current)}")
    return value


@lru_cache(maxsize=16)
def per_signal(gamma: Gamma, bootstrap_terminal: Flags, signals: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns both settings as arrays with an entry for each signal. `signals` is a reward's shape: `()` or `(K,)`."""
    for name, value in (("gamma", gamma), ("bootstrap_terminal", bootstrap_terminal)):
        if isinstance(value, tuple) and (len(value),) != signals:
            raise ValueError(
                f"{name}={value} is for {len(value)} signals, but each row's 'reward' has shape {list(signals)}; "
                "give one value, or one for each signal"
            )
    return np.full(signals or 1, gamma), np.full(signals or 1, bootstrap_terminal)


def env_gamma(gamma: np.ndarray, count: int) -> np.ndarray:
    """Returns the gammas with which `count` numbers of `env_reward` are summed: the signals' own, or the first's."""
    return gamma if len(gamma) == count else gamma[:1].repeat(count)


# The spec


DEFAULT_GAMMA = 0.99
ENV_REWARD = "env_reward"  # The key under which RewardSignals and ScaleRewards keep the env's own reward.
REWARDS = ("reward", ENV_REWARD)  # Whatever sums or pads one of these does the same to the other.
_CHOICES = {"kind": ("steps", "merged", "sequences"), "order": ("time", "shuffled", "drawn"), "batch_dims": (1, 2)}


@dataclass(frozen=True)
class Spec:
    """What a stream is. Each field is None where that is unknown.

    Args:
        kind: "steps", "merged" for n-step rows, or "sequences" for items with a time dimension.
        order: "time" if each lane's rows come in time order, "shuffled" if each comes once an epoch, or "drawn" if they
            are samples of a buffer.
        gamma: The discount per step, as RewardSignals, ScaleRewards or a StepMerger has set it.
        fps: The steps in a second.
        tasks: The text of each `task_index`.
        observation_space: That of one row.
        action_space: That of one row.
        bootstrap_terminal: Whether a terminated row keeps its discount.
        gamma_source: The stage whose `gamma` all later ones must share, if there is one.
        rewards: "signals" after RewardSignals.
        scaled: After ScaleRewards, True if the rewards are scaled, and False if it only tracks their scale.
        summed_by: The stage that has summed the rewards into advantages or returns.
        window: The `n` and `stride` of the StepMerger that made the rows.
        batch_dims: 2 if the first two dimensions of an item both count samples, as in `(updates, batch)`.
    """

    kind: Literal["steps", "merged", "sequences"] | None = None
    order: Literal["time", "shuffled", "drawn"] | None = None
    gamma: Gamma | None = None
    fps: float | None = None
    tasks: Mapping[int, str] | None = None
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    bootstrap_terminal: Flags | None = None
    gamma_source: str | None = None
    rewards: Literal["signals"] | None = None
    scaled: bool | None = None
    summed_by: Literal["AdvantageBuffer", "Groups", "Returns"] | None = None
    window: tuple[int, int] | None = None
    batch_dims: Literal[1, 2] | None = None

    def replace(self, **changes: Any) -> "Spec":
        """Returns a spec with these fields changed."""
        for name, value in changes.items():
            if name not in _FIELDS:
                raise TypeError(f"a Spec has no field {name!r}; its fields are {list(_FIELDS)}")
            if name in _CHOICES and value is not None and value not in _CHOICES[name]:
                raise ValueError(f"{name} must be None or one of {_CHOICES[name]}, not {value!r}")
        if "gamma" in changes:
            changes.setdefault("gamma_source", None)
        changed = object.__new__(Spec)  # This may run at every step, for which `dataclasses.replace` is too slow.
        vars(changed).update(vars(self), **changes)
        return changed

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value is not None)})"


_FIELDS = tuple(field.name for field in fields(Spec))
UNKNOWN = Spec()


def checked_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a user's changes to a spec. It raises for a wrong name or value."""
    UNKNOWN.replace(**given)
    checked = dict(given)
    for name, value in given.items():
        if value is None:
            continue
        if name == "gamma":
            checked[name] = check_gamma(value)
        elif name == "bootstrap_terminal":
            checked[name] = check_bootstrap(value)
        elif name == "fps":
            checked[name] = check_float(name, value, 1e-9)
        elif name == "tasks" and not isinstance(value, Mapping):
            raise TypeError(f"tasks must map each task_index to its text, not {value!r:.80}")
        elif name.endswith("_space") and not isinstance(value, Space):
            raise TypeError(f"{name} must be a gymnasium space, not {type(value).__name__}")
    return checked


def spec_of(stream: object) -> Spec:
    """Returns the spec of a pipe or a buffer. That of anything else is unknown."""
    spec = getattr(stream, "spec", None)
    return spec if isinstance(spec, Spec) else UNKNOWN


def joined(specs: Sequence[Spec]) -> Spec:
    """Returns the spec of a stream that has the rows of all these. Their `tasks` are for the caller to join."""
    if len(specs) < 2:
        return specs[0] if specs else UNKNOWN
    common = {}
    for name in _FIELDS:
        values = [getattr(spec, name) for spec in specs]
        if name in ("gamma", "bootstrap_terminal", "rewards"):
            values = [value for value in values if value is not None] or [None]
        common[name] = values[0] if all(value == values[0] for value in values[1:]) else None
    for order in ("shuffled", "drawn"):
        if any(spec.order == order for spec in specs):
            common["order"] = order
    common["scaled"] = max((spec.scaled for spec in specs if spec.scaled is not None), default=None)
    common["gamma_source"] = next((spec.gamma_source for spec in specs if spec.gamma_source), None)
    if len({spec.bootstrap_terminal for spec in specs} - {None}) > 1:
        common["gamma"] = None  # With a `gamma_source`, that says that the streams differ.
    return Spec(**common)


# What a stage can take


def require_stream(owner: str, spec: Spec, *, in_time_order: bool = True, remedy_if_merged: str = "") -> None:
    """Raises if `owner`, which reads single rows, would get this stream wrong. With a remedy, merged rows are too."""
    otherwise = "If a stage of your own has changed that, say so in its spec, as in .map(function, {}={!r})"
    if in_time_order and spec.order in ("shuffled", "drawn"):
        cause = "drawn from a buffer" if spec.order == "drawn" else "shuffled"
        raise ValueError(
            f"{owner} needs each lane's rows in time order, but these are {cause}; put it before the stage that "
            f"{'samples' if spec.order == 'drawn' else 'shuffles'} them. {otherwise.format('order', 'time')}"
        )
    if spec.kind == "sequences":
        raise ValueError(
            f"{owner} needs items with one batch dimension, but these are sequences; put it before the stage that "
            f"makes them. {otherwise.format('kind', 'steps')}"
        )
    if spec.kind == "merged" and remedy_if_merged:
        raise ValueError(f"{owner} got rows that are already merged; {remedy_if_merged}")


def require_unsummed(owner: str, spec: Spec) -> None:
    """Raises if `owner`, which changes rewards, would leave advantages that no longer belong to them."""
    if spec.summed_by in ("AdvantageBuffer", "Groups") and spec.order != "drawn":
        first = "Returns" if spec.summed_by == "Groups" else spec.summed_by
        raise ValueError(f"{owner} would change rewards that are in the advantages; put it before the {first}")


def require_unscaled(owner: str, spec: Spec) -> None:
    """Raises if `owner` would keep rewards in a buffer under a scale that goes on changing."""
    if spec.scaled and spec.order != "drawn":
        raise ValueError(
            f"{owner} would store rewards from ScaleRewards, whose scale goes stale in a buffer. Leave them raw with "
            "scaler = fb.ScaleRewards(steps, track_only=True), and scale each batch with batches.map(scaler.apply)"
        )


def unfit_spaces(spec: Spec, layout: Layout) -> list[str]:
    """Returns the names of the spec's spaces that rows of this layout do not fit."""
    named = (("observation_space", "obs"), ("action_space", "action"))
    return [name for name, key in named if not _fits(getattr(spec, name), key, layout)]


def _fits(space: Space[Any] | None, top: str, layout: Layout) -> bool:
    if space is None:
        return True
    leaves = list(columns_of_space(space, (top,)))
    if {leaf.key for leaf in leaves} != set(keys_under(layout.keys, top)):
        return False
    return all(leaf.fits(layout.fields[leaf.key], layout.time) for leaf in leaves)


class SpaceColumn(NamedTuple):
    """A part of a space that is one column of the rows."""

    key: Key
    space: Space[Any]  # Inside a Sequence or a Graph, that of one of an entry's values.
    is_ragged: bool  # Text is too.

    @property
    def is_text(self) -> bool:
        return is_text_space(self.space)

    def fits(self, field: Field, time: tuple[int, ...]) -> bool:
        shape, has_floats = self.space.shape or (), np.dtype(self.space.dtype).kind == "f"
        if isinstance(field, RaggedField) != self.is_ragged or field.dtype.is_floating_point != has_floats:
            return False
        if isinstance(field, RaggedField):
            return (field.shape, field.kind.shape, field.kind.is_text) == (time, shape, self.is_text)
        return field.shape == (*time, *shape)


_EDGE_LINK = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)


def columns_of_space(space: Space[Any], path: tuple[str, ...], is_ragged: bool = False) -> Iterator[SpaceColumn]:
    """Yields the leaves of a space whose values lie under the key with this `path`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from columns_of_space(part, (*path, str(name)), is_ragged)
    elif isinstance(space, spaces.Sequence):
        yield from columns_of_space(space.feature_space, path, True)
    elif isinstance(space, spaces.Graph):
        for name, values in (("nodes", space.node_space), ("edges", space.edge_space), ("edge_links", _EDGE_LINK)):
            if values is not None:
                yield from columns_of_space(values, (*path, name), True)
    else:
        yield SpaceColumn(key_of(path), space, is_ragged or is_text_space(space))


def is_text_space(space: Any) -> bool:
    """Whether its values are strings, as those of Text and of MiniGrid's MissionSpace are."""
    return isinstance(space, Space) and space.dtype is not None and space.dtype.kind == "U"


# Following the stream's discount. A stage or unit keeps its `own` gamma, which is None where it follows the stream's.


def own_gamma(given: Gamma | None, spec: Spec) -> Gamma | None:
    """Returns the `own` gamma for one that a stage or unit was given. It raises if the stream's must be another."""
    if spec.gamma_source is None:
        return given
    if given is not None and _disagree(given, gamma_for(None, spec)):
        remedy = "give both the same"
        if spec.gamma_source != "ScaleRewards":
            remedy = "leave it out here"
        raise ValueError(f"gamma={given} disagrees with the {spec.gamma_source}'s {spec.gamma}; {remedy}")
    gamma_for(None, spec)
    return None


def own_bootstrap(given: Flags | None, spec: Spec) -> Flags | None:
    """As `own_gamma`, for `bootstrap_terminal`."""
    if spec.bootstrap_terminal is None:
        return given
    if given is not None and _disagree(given, spec.bootstrap_terminal):
        raise ValueError(
            f"bootstrap_terminal={given} disagrees with the {spec.gamma_source or 'stream'}'s "
            f"{spec.bootstrap_terminal}; leave it out here"
        )
    return None


def gamma_for(own: Gamma | None, spec: Spec) -> Gamma:
    """Returns the gamma to use on this stream."""
    if own is not None:
        return own
    if spec.gamma is None and spec.gamma_source is not None:
        raise ValueError(
            f"the {spec.gamma_source}s of the joined streams differ in gamma or bootstrap_terminal; give them the "
            "same, or put one after the Interleave"
        )
    return DEFAULT_GAMMA if spec.gamma is None else spec.gamma


def bootstrap_for(own: Flags | None, spec: Spec) -> Flags:
    """Returns the `bootstrap_terminal` to use on this stream."""
    return (spec.bootstrap_terminal or False) if own is None else own


def require_known_gamma(owner: str, own: Gamma | None, spec: Spec, layout: Layout) -> None:
    """Raises if `owner` would use the default gamma on rows that show that a hidden stage has chosen one."""
    if own is None and spec.gamma is None and layout.has(ENV_REWARD):
        raise ValueError(
            f"{owner} cannot see the RewardSignals or ScaleRewards that wrote {ENV_REWARD!r}, as behind a list or a "
            "generator; give it their gamma, and their bootstrap_terminal if that is set"
        )


def _disagree(one: Gamma | Flags, other: Gamma | Flags) -> bool:
    """Whether two values differ for any signal. A single value stands for all signals."""
    lengths = {np.size(one), np.size(other)} - {1}
    return len(lengths) > 1 or bool(np.not_equal(one, other).any())
