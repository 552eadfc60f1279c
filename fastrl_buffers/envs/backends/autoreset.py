"""What a vector env's autoreset mode means for its rows. The vector backend and the tensor backend both follow this.

An episode ends at the observation `final`, and the lane's next episode begins at `first`:

    mode       the last step returns                   what begins the next episode
    NEXT_STEP  `final`                                 the next step, a filler that returns `first` and has no row
    SAME_STEP  `first`, and `final` in info            the last step itself
    DISABLED   `final`                                 the backend's `env.reset(options={"reset_mask": ...})`

Under `sync_reset`, none of these begins an episode. A lane that has ended is stepped on without rows, until all have
ended and the backend resets the whole env.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ...core.leaves import Key, as_array
from ..lanes import Lanes
from ..row_schema import Extras, RowSchema
from ..spaces import checked_array
from ..writer import StepColumns
from .base import GymBackend
from .kinds import IsaacLabEnvs


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Returns the env's autoreset mode. An env that declares none counts as NEXT_STEP."""
    # `metadata` can be one dict that all classes share, so the attribute is the more reliable of the two.
    in_metadata = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", in_metadata))


def declares_autoreset_mode(env: VectorEnv[Any, Any, Any]) -> bool:
    return "autoreset_mode" in env.metadata or hasattr(env.unwrapped, "autoreset_mode")


def has_one_object_per_lane(final_obs: Any) -> bool:
    """Whether `info["final_obs"]` holds an observation or None for each lane, as gymnasium's does, and is no batch."""
    return isinstance(final_obs, list) or (isinstance(final_obs, np.ndarray) and final_obs.dtype == object)


class AutoresetBackend(GymBackend):
    """The base of the backends for a vector env. It decides when envs are reset, and where episodes begin.

    Its masks are arrays or tensors, with one bool for each lane.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], schema: RowSchema, mode: AutoresetMode) -> None:
        super().__init__(schema)
        self.env = env
        self.mode = mode
        self.resets_within_step = mode is AutoresetMode.SAME_STEP
        self.takes_filler_steps = mode is AutoresetMode.NEXT_STEP
        self.resets_by_itself = mode is not AutoresetMode.DISABLED

    @abstractmethod
    def read(self, result: Any, action: list[Any], extras: Extras, lanes: Lanes) -> StepColumns:
        """Each step has all lanes."""

    @abstractmethod
    def _after_reset(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        """Begins episodes in the lanes of the mask, with what a call to `env.reset` has returned."""

    @abstractmethod
    def _reset_masked(self, mask: Any, seed: int | None, options: dict[str, Any]) -> None:
        """Resets the lanes of the mask, which wait for their next episode, through the env's `reset_mask`."""

    @abstractmethod
    def _all_finished(self) -> bool:
        """Whether every lane has ended its episode since all were last reset. Only `sync_reset` asks."""

    def prepare_step(self) -> None:
        """Makes the resets that the env does not make by itself. All lanes of a vector env need an action."""
        if self.schema.options.sync_reset and self._all_finished():
            self.reset_all(None)
        elif not self.resets_by_itself and self.tracker.waiting.any():
            self._reset_waiting()

    def _reset_waiting(self, seed: int | None = None) -> None:
        """One call of a vector env's `reset` has one set of options, so with `reset_options` each lane gets a call."""
        waiting = self.tracker.waiting
        if self.reset_options is None:
            return self._reset_masked(waiting, seed, {})
        lanes = np.flatnonzero(as_array("waiting", waiting))
        for lane, options in zip(lanes, self.options_for(lanes)):
            mask = np.arange(len(waiting)) == lane
            self._reset_masked(
                mask if isinstance(waiting, np.ndarray) else waiting.new_tensor(mask), seed, options or {}
            )

    def _lanes_reset_by_step(self, ended: Any) -> Any:
        """Returns a mask of the lanes to which this step gave a first observation, or None if the env never resets."""
        if self.takes_filler_steps:
            return self.tracker.waiting
        return ended if self.resets_within_step else None

    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> GymBackend | None:
        shape = (self.schema.num_lanes,)
        mask = np.ones(shape, np.bool_) if mask is None else checked_array("mask", mask, shape)
        if mask.dtype != np.bool_:
            raise TypeError(f"mask must be bool, one entry for each env, not {mask.dtype}")
        self._after_reset(mask, obs, {})
        return None

    def follow_step(self, result: Any, action: Any, extras: dict[Key, Any]) -> StepColumns:
        schema = self.schema
        if isinstance(self.env, IsaacLabEnvs):
            result = IsaacLabEnvs.complete(result)
        row_action = schema.actions.copy_for_rows(schema.actions.split(action, schema.num_lanes))
        return self.read(result, row_action, schema.copy_extras(extras, schema.num_lanes), None)

    def close(self) -> None:
        self.env.close()
