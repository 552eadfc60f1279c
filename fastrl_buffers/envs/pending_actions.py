"""PendingActions: for envs that give a lane's result only after other lanes have acted."""

from typing import Any

import numpy as np

from ..core.layout import as_tensors
from .lane_memory import Leaves, take, with_rows
from .row_schema import Extras, RowSchema


class PendingActions:
    """Each lane's last action and its extras, which wait here for the rest of their row."""

    def __init__(self, schema: RowSchema) -> None:
        self._num_lanes = schema.num_lanes
        self._action = [np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves]
        self.extras: Leaves = {}  # They are replaced, and never written to.

    def put(self, lanes: np.ndarray, action: list[np.ndarray], extras: Extras) -> None:
        for kept, leaf in zip(self._action, action):
            kept[lanes] = leaf
        self.extras = with_rows(self.extras, lanes, as_tensors(extras), self._num_lanes)

    def take(self, lanes: np.ndarray) -> tuple[list[np.ndarray], dict[Any, Any]]:
        return [leaf[lanes] for leaf in self._action], take(self.extras, lanes)
