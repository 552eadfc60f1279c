"""`ResultReader`: stacks what single envs or agents have returned from a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.leaves import Key
from ..kernels.objects import Plan, Wanted, copy_values
from .spaces import Leaf
from .writer import FLAG_DTYPE, REWARD_DTYPE

OBS, REWARD, TERMINATED, TRUNCATED, INFO = range(5)  # The parts of a result.


class ResultReader:
    """Stacks up to `most` results in one kernel call. With `no_reward`, a reward of None counts as that."""

    def __init__(
        self, obs: Sequence[Leaf], info: Mapping[Key, np.ndarray], most: int, no_reward: np.ndarray | None = None
    ) -> None:
        wanted = [Wanted((OBS, *leaf.route), leaf.dtype, leaf.shape, True) for leaf in obs]
        wanted.append(Wanted((REWARD,), REWARD_DTYPE, default=no_reward))
        wanted += Wanted((TERMINATED,), FLAG_DTYPE), Wanted((TRUNCATED,), FLAG_DTYPE)
        wanted += (Wanted((INFO, *key[1:]), value.dtype, value.shape, True, value) for key, value in info.items())
        self._has_only_numbers = not any(each.dtype.hasobject for each in wanted)
        self._plan, self._most = Plan(wanted, {(): 5}), most
        self.columns = [np.empty((most, *each.shape), each.dtype) for each in wanted]

    def fill(self, results: list[Any]) -> bool:
        """Copies the results into the first rows of `columns`, unless one has an unusual form."""
        return self._has_only_numbers and copy_values(
            self._plan.table, id(results), True, len(results), id(self.columns), 0
        )

    def read(self, results: list[Any]) -> list[np.ndarray] | None:
        """Returns the leaves of `obs`, the reward, the two flags and the columns from info.

        They are the first rows of `columns`, which the next call overwrites.
        It returns None if a result has an unusual form, such as a tensor, or is wrong.
        """
        columns, count = self.columns, len(results)
        if not self.fill(results):
            return None
        return columns if count == self._most else [column[:count] for column in columns]
