"""Normalisers: the statistics of an env's normalising wrappers, in a form that a worker can share at every step."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from .env_state import MOMENTS, REWARD_SUMS, is_stateful, layers_of, statistics_of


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
