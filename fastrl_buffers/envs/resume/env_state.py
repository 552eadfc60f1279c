"""EnvState: saves and loads the state that an env keeps from one episode to the next, as plain values."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from torch.nn import Module

from ..backends.kinds import IsaacLabEnvs

MOMENTS = ("mean", "var", "count")  # The attributes of a RunningMeanStd.
REWARD_SUMS = ("discounted_reward", "accumulated_reward")  # What NormalizeReward keeps beside its statistics.
_SIGNS_OF_STATE = {  # An attribute that shows state in an env of another process, and what an error calls that.
    "obs_rms": "NormalizeObservation",
    "return_rms": "NormalizeReward",
    "load_state_dict": "an env or wrapper with load_state_dict",
}


class EnvState:
    """Saves and loads each layer of an env that has `state_dict()`, or statistics as NormalizeObservation has."""

    def __init__(self, env: Any) -> None:
        self._base = env.unwrapped
        self._layers = [layer for layer in layers_of(env) if is_stateful(layer)]

    def class_names(self) -> list[str]:
        return [type(layer).__name__ for layer in self._layers]

    def save(self, started: bool) -> list[Any]:
        """Returns a copy of each layer's state. An env that has not `started` may lack what its first reset sets."""
        states: list[Any] = []
        for layer in self._layers:
            if not _has_state_dict(layer):
                sums = {name: vars(layer)[name] for name in REWARD_SUMS if name in vars(layer)}
                states.append({name: vars(moments) for name, moments in statistics_of(layer).items()} | sums)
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

    def load(self, states: list[Any]) -> None:
        for layer, state in zip(self._layers, copy.deepcopy(states), strict=True):
            if not _has_state_dict(layer):
                for name, moments in statistics_of(layer).items():
                    moments.mean, moments.var, moments.count = (state[name][part] for part in MOMENTS)
                vars(layer).update({name: state[name] for name in REWARD_SUMS if name in state})
            elif state is not None:
                layer.load_state_dict(state)

    def save_rng(self) -> dict[str, Any]:
        """Returns the state of a single env's `np_random`, and of an Atari emulator, which has its own generator."""
        base = self._base
        rng = base.np_random
        is_atari = hasattr(base, "clone_state") and hasattr(base, "ale")
        return {
            "rng": rng.bit_generator.state if isinstance(rng, np.random.Generator) else None,
            "emulator": base.clone_state(include_rng=True).serialize() if is_atari else None,
        }

    def load_rng(self, state: dict[str, Any]) -> None:
        base = self._base
        if state["rng"] is not None:
            base.np_random.bit_generator.state = state["rng"]
        if state["emulator"] is not None:
            emulator_state_class = type(base.clone_state())  # So that ale_py need not be imported here.
            base.restore_state(emulator_state_class(state["emulator"]))


def layers_of(env: Any) -> list[Any]:
    """Returns an env's wrappers and the env itself, followed by the layers of a SyncVectorEnv's single envs."""
    layers = [env]
    while layers[-1] is not env.unwrapped and "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    if isinstance(env.unwrapped, SyncVectorEnv):
        for single in env.unwrapped.envs:
            layers += layers_of(single)
    return layers


def bases_of(env: Any) -> list[Any]:
    """Returns the envs that lie at the bottom of this one, which are those that a reset changes."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        return [single.unwrapped for single in base.envs]
    return [base.env.unwrapped if isinstance(base, IsaacLabEnvs) else base]


def is_stateful(layer: Any) -> bool:
    return _has_state_dict(layer) or bool(statistics_of(layer))


def statistics_of(layer: Any) -> dict[str, RunningMeanStd]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, RunningMeanStd)}


def _has_state_dict(layer: Any) -> bool:
    """Whether the layer defines `state_dict` and `load_state_dict`. nn.Module's do not count: users save weights."""
    is_its_own = getattr(type(layer), "state_dict", Module.state_dict) is not Module.state_dict
    return is_its_own and hasattr(type(layer), "load_state_dict")


def state_in_workers(env: Any) -> list[str]:
    """Names what has state in the workers of an AsyncVectorEnv, where `EnvState` cannot reach it."""
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        with suppress(AlreadyPendingCallError, ClosedEnvironmentError):  # The env's first reset reports these.
            return [
                name for attribute, name in _SIGNS_OF_STATE.items() if any(inner.call("has_wrapper_attr", attribute))
            ]
    return []


# Normalisers: the statistics of an env's normalising wrappers, in a form that a worker can share at every step.


class NormaliserReport(NamedTuple):
    """What a worker tells the parent about the `Normalisers` of an env that it has just made."""

    class_names: list[str]  # Those of the normalisers.
    unsaved: list[str]  # The class names of the other layers that have state.
    statistics: np.ndarray


class Normalisers:
    """Reads and writes the statistics of one env's NormalizeObservation and NormalizeReward, as a row of floats."""

    def __init__(self, env: Any) -> None:
        self._class_names: list[str] = []
        self._unsaved: list[str] = []
        self._attributes: list[tuple[Any, str]] = []  # For each value, the object that holds it and its name there.
        for layer in layers_of(env):
            if type(layer) in (NormalizeObservation, NormalizeReward):  # A subclass's statistics might change shape.
                self._class_names.append(type(layer).__name__)
                self._attributes += [(moments, part) for moments in statistics_of(layer).values() for part in MOMENTS]
                self._attributes += [(layer, name) for name in REWARD_SUMS if name in vars(layer)]
            elif is_stateful(layer):
                self._unsaved.append(type(layer).__name__)
        self.size = sum(np.size(getattr(owner, name)) for owner, name in self._attributes)

    def write(self, row: np.ndarray) -> None:
        """Writes the statistics to the first `size` entries of the row."""
        if self._attributes:
            np.concatenate([getattr(owner, name) for owner, name in self._attributes], axis=None, out=row[: self.size])

    def read(self, row: np.ndarray) -> None:
        """Sets the statistics to the values in the row. Each keeps its dtype, if that can hold its value exactly."""
        start = 0
        for owner, name in self._attributes:
            old = getattr(owner, name)
            new = row[start : start + np.size(old)].reshape(np.shape(old))
            start += new.size
            if type(old) is float:
                setattr(owner, name, float(new))
            elif not np.array_equal(new, old):
                narrow = new.astype(np.asarray(old).dtype)
                setattr(owner, name, narrow if np.array_equal(narrow, new) else new.copy())

    def report(self) -> NormaliserReport:
        row = np.empty(self.size)
        self.write(row)
        return NormaliserReport(self._class_names, self._unsaved, row)
