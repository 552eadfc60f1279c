"""Reading by index: the methods that ReplayBuffer, Mixer and ShardedBuffer share, and the requests that they make."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_keys
from ..core.layout import Key, with_batch_size
from . import argument_checks

Keys = tuple[Key, ...] | None  # The keys that a user has asked for, or None for all.


def check_chosen_keys(name: str, keys: Iterable[Key] | None) -> Keys:
    return None if keys is None else tuple(check_keys(name, keys))


class Lookup(NamedTuple):
    """A request about some rows. Its answer is leaves with one entry for each row, and their `index`.

    For "entries", each row is read as the start of the buffer's unit, and one that is no longer eligible is left out.
    """

    what: Literal["rows", "entries", "shift", "priorities"]
    index: np.ndarray  # type: ignore[assignment]  # Flat, and as the user knows the rows.
    serials: np.ndarray  # As the buffer that is asked knows them.
    keys: Keys = None
    steps: np.ndarray | None = None

    def part(self, places: np.ndarray, serials: np.ndarray) -> "Lookup":
        """The request for one of several buffers. `serials` has the serial number of each row in its own buffer."""
        steps = None if self.steps is None else self.steps[places]
        return self._replace(index=self.index[places], serials=serials[places], steps=steps)


class ReadsByIndex:
    """The base of our buffers. An `index` is a tensor, array, list, range or number, such as a sample's `index`."""

    def _fb_look_up(self, lookup: Lookup) -> dict[Key, Tensor]:
        raise NotImplementedError

    def _fb_starts(self) -> np.ndarray:
        """The index of each eligible start."""
        raise NotImplementedError

    def _fb_to_batch(self, leaves: dict[Key, Tensor]) -> TensorDictBase:
        """The leaves as a TensorDict on the device of samples, whose batch size is the shape of their `index`."""
        raise NotImplementedError

    def read(self, index: Any, keys: Iterable[Key] | None = None) -> TensorDictBase:
        """The rows as they are stored, in the shape of `index`, with their `index`. It raises for a row that has left.

        `keys` names the keys to read, each with all that is nested below it.
        """
        array = argument_checks.as_integers("index", index)
        leaves = self._fb_look_up(Lookup("rows", array.ravel(), array.ravel(), check_chosen_keys("keys", keys)))
        return self._fb_to_batch(with_batch_size(leaves, array.shape))

    def shift(self, index: Any, steps: Any) -> tuple[Tensor, Tensor]:
        """Moves each row `steps` steps along its episode, backwards if negative, and stops at an end or a break.

        `steps` is a number, or one for each row. It returns the index of the rows reached, and the signed number of
        steps that each has moved. The buffer needs a unit.
        """
        array, distances = argument_checks.check_shift(index, steps)
        leaves = self._fb_look_up(Lookup("shift", array.ravel(), array.ravel(), steps=distances.ravel()))
        result = self._fb_to_batch(with_batch_size(leaves, array.shape))
        return result["index"], result["moved"]

    def priorities(self, index: Any) -> Tensor:
        """The rows' priorities, (|error| + eps)**alpha, as float64 on the CPU. They are 1 unless it is Prioritized."""
        array = argument_checks.as_integers("index", index)
        return self._fb_look_up(Lookup("priorities", array.ravel(), array.ravel()))["priority"].reshape(array.shape)
