"""What an env carries from one episode into the next, as plain values."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from torch.nn import Module

_SUMS = ("discounted_reward", "accumulated_reward")  # What NormalizeReward keeps beside its statistics.
_MOMENTS = ("mean", "var", "count")
_MARKS = {  # The attributes by which state is known in another process.
    "obs_rms": "NormalizeObservation",
    "return_rms": "NormalizeReward",
    "load_state_dict": "an env or wrapper with load_state_dict",
}


def _layers(env: Any) -> list[Any]:
    """The wrappers and the env, and then those of a SyncVectorEnv's envs."""
    layers = [env]
    while layers[-1] is not env.unwrapped and "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    inner = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else ()
    return layers + [layer for each in inner for layer in _layers(each)]


def _has_hook(layer: Any) -> bool:
    """The methods that a wrapper inherits as a module are none: its weights are the user's to save."""
    own = getattr(type(layer), "state_dict", Module.state_dict) is not Module.state_dict
    return own and hasattr(type(layer), "load_state_dict")


def _statistics(layer: Any) -> dict[str, RunningMeanStd]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, RunningMeanStd)}


def _is_plain_normaliser(layer: Any) -> bool:
    """Whether it is gymnasium's own, whose statistics never change their shape. A subclass's might."""
    return type(layer) in (NormalizeObservation, NormalizeReward)


def _is_atari(env: Any) -> bool:
    return hasattr(env, "clone_state") and hasattr(env, "ale")


def state_out_of_reach(env: Any) -> list[str]:
    """What has state in the workers of an AsyncVectorEnv. Any other env has none that `EnvState` cannot see."""
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        with suppress(AlreadyPendingCallError, ClosedEnvironmentError):  # Its first reset says so.
            return [kind for name, kind in _MARKS.items() if any(inner.call("has_wrapper_attr", name))]
    return []


class EnvState:
    """The state that an env's layers give through the hook, and the statistics of gymnasium's normalisers."""

    def __init__(self, env: Any) -> None:
        self._base = env.unwrapped
        self._layers = [layer for layer in _layers(env) if _has_hook(layer) or _statistics(layer)]

    def kinds(self) -> list[str]:
        return [type(layer).__name__ for layer in self._layers]

    def take(self, started: bool) -> list[Any]:
        """An env that has not `started` may lack what its first reset sets."""
        states: list[Any] = []
        for layer in self._layers:
            if not _has_hook(layer):
                sums = {name: vars(layer)[name] for name in _SUMS if name in vars(layer)}
                states.append({name: vars(each) for name, each in _statistics(layer).items()} | sums)
                continue
            try:
                states.append(layer.state_dict())
            except NotImplementedError:
                states.append(None)
            except AttributeError:
                if started:
                    raise
                states.append(None)
        return copy.deepcopy(states) if states else states

    def give(self, states: list[Any]) -> None:
        for layer, state in zip(self._layers, copy.deepcopy(states), strict=True):
            if not _has_hook(layer):
                for name, each in _statistics(layer).items():
                    each.mean, each.var, each.count = (state[name][part] for part in _MOMENTS)
                vars(layer).update({name: state[name] for name in _SUMS if name in state})
            elif state is not None:
                layer.load_state_dict(state)

    def take_chance(self) -> dict[str, Any]:
        """The state of a single env's generator, and of Atari's emulator, which has one of its own."""
        rng, base = self._base.np_random, self._base
        return {
            "rng": rng.bit_generator.state if isinstance(rng, np.random.Generator) else None,
            "emulator": base.clone_state(include_rng=True).serialize() if _is_atari(base) else None,
        }

    def give_chance(self, state: dict[str, Any]) -> None:
        base = self._base
        if state["rng"] is not None:
            base.np_random.bit_generator.state = state["rng"]
        if state["emulator"] is not None:
            base.restore_state(type(base.clone_state())(state["emulator"]))


class Normalisers:
    """The statistics of a single env's NormalizeObservation and NormalizeReward, as one row of `size` floats.

    That is cheap enough for a worker to share at every step.
    """

    def __init__(self, env: Any) -> None:
        self._kinds: list[str] = []
        self._left_out: list[str] = []
        self._places: list[tuple[Any, str]] = []  # Each value's owner, and its name there.
        for layer in _layers(env):
            if _is_plain_normaliser(layer):
                self._kinds.append(type(layer).__name__)
                self._places += [(each, part) for each in _statistics(layer).values() for part in _MOMENTS]
                self._places += [(layer, name) for name in _SUMS if name in vars(layer)]
            elif _has_hook(layer) or _statistics(layer):
                self._left_out.append(type(layer).__name__)
        self.size = sum(np.size(getattr(owner, name)) for owner, name in self._places)

    def write(self, row: np.ndarray) -> None:
        if self._places:
            np.concatenate([getattr(owner, name) for owner, name in self._places], axis=None, out=row[: self.size])

    def read(self, row: np.ndarray) -> None:
        """Gives the statistics the values in the row. They keep their dtype where it can hold those."""
        start = 0
        for owner, name in self._places:
            old = getattr(owner, name)
            new = row[start : start + np.size(old)].reshape(np.shape(old))
            start += new.size
            if type(old) is float:
                setattr(owner, name, float(new))
            elif not np.array_equal(new, old):
                narrow = new.astype(np.asarray(old).dtype)
                setattr(owner, name, narrow if np.array_equal(narrow, new) else new.copy())

    def report(self) -> "NormaliserReport":
        self.write(row := np.empty(self.size))
        return NormaliserReport(self._kinds, self._left_out, row)


class NormaliserReport(NamedTuple):
    """What a worker tells of a new env's `Normalisers`."""

    kinds: list[str]
    left_out: list[str]  # The other layers that have state.
    statistics: np.ndarray
