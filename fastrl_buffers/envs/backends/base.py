"""Backend: what a stepper needs from each kind of env, and the parts that several backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.leaves import Key, as_array
from ...core.user_code import call_without_grad
from ..info import InfoWatch
from ..lane_values import Leaves, take, with_rows
from ..lanes import Lanes, LaneTracker
from ..options import Options
from ..row_schema import Extras, RowSchema, Spaces
from ..spaces import leaves_of_space
from ..writer import StepColumns

ResetOptions = Callable[[int, int], Any]


class Backend(ABC):
    """Resets and steps one kind of env. It tells its `tracker` of each reset, and returns each step as columns.

    The stepper calls `reset_all` once, and then for each step `prepare_step`, `step` and `read`. An action is a list
    of arrays or tensors, one for each leaf of the action space, with a row for each of the `lanes`.
    """

    gives_envs_scalars = False  # If so, no env can change or keep the array of an action.

    def __init__(self, schema: RowSchema) -> None:
        self.schema = schema
        self.tracker = LaneTracker(schema)
        self.info_watch = InfoWatch(schema.info_keys())
        self.reset_options: ResetOptions | None = None  # The stepper's argument.
        self.pending: PendingActions | None = None  # If it has any, a replay restores their extras.

    @abstractmethod
    def reset_all(self, seed: int | None) -> "Backend | None":
        """Resets all envs. If their observations show that they need another backend, it returns that backend."""

    @abstractmethod
    def prepare_step(self) -> Lanes:
        """Resets the envs that are due for a reset, and returns the lanes that need an action."""

    @abstractmethod
    def step(self, action: list[Any], lanes: Lanes) -> Any:
        """Steps the envs of the lanes, and returns the `result` for `read`."""

    @abstractmethod
    def read(self, result: Any, action: list[Any], extras: Extras, lanes: Lanes) -> StepColumns | None:
        """Returns the steps that have been completed, if any. `action` is the rows' own copy."""

    @abstractmethod
    def close(self) -> None:
        """Closes the envs."""

    def options_for(self, lanes: np.ndarray) -> list[Any]:
        """Returns the `options` for the reset that begins each lane's next episode."""
        if self.reset_options is None:
            return [None] * len(lanes)
        ids = as_array("env_id", self.tracker.env_ids), as_array("episode_id", self.tracker.next_episode_ids())
        options = [
            call_without_grad("reset_options", self.reset_options, *(int(i[lane]) for i in ids)) for lane in lanes
        ]
        for each in options:
            if not isinstance(each, Mapping | None):
                raise TypeError(f"reset_options must return a dict or None, not {type(each).__name__}")
        return options


class GymBackend(Backend):
    """A backend that can also follow a user's own calls to a gymnasium env, for a Recorder.

    The arguments of these two methods are shaped as the env takes and gives them.
    """

    resets_by_itself: bool  # Whether the env begins an episode without a call to its `reset`.

    @abstractmethod
    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> "GymBackend | None":
        """Begins episodes at what `env.reset` has returned. Like `reset_all`, it may return another backend."""

    @abstractmethod
    def follow_step(self, result: Any, action: Any, extras: dict[Key, Any]) -> StepColumns:
        """Reads what `env.step(action)` has returned."""


class PendingActions:
    """Each lane's last action and its extras, for envs that give a lane's result only after other lanes have acted."""

    def __init__(self, schema: RowSchema) -> None:
        self._num_lanes = schema.num_lanes
        self._action = [np.zeros((schema.num_lanes, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves]
        self.extras: Leaves = {}  # They are replaced, and never written to.

    def put(self, lanes: np.ndarray, action: list[np.ndarray], extras: Extras) -> None:
        for kept, leaf in zip(self._action, action):
            kept[lanes] = leaf
        self.extras = with_rows(self.extras, lanes, extras, self._num_lanes)

    def take(self, lanes: np.ndarray) -> tuple[list[np.ndarray], Extras]:
        return [leaf.take(lanes, 0) for leaf in self._action], take(self.extras, lanes)


def common_spaces(spaces: Sequence[Spaces]) -> Spaces:
    """Returns the first env's spaces, after checking that those of the other envs match them."""
    first_obs, first_action = spaces[0]
    for i, (obs, action) in enumerate(spaces[1:], 1):
        if _columns_of(obs) != _columns_of(first_obs) or action != first_action:
            raise ValueError(
                f"env {i} has the spaces {obs} and {action}, but env 0 has {first_obs} and {first_action}; "
                "wrap them to match"
            )
    return first_obs, first_action


def _columns_of(space: Any) -> list[tuple[Any, ...]]:
    return [(leaf.key, leaf.shape, leaf.dtype, leaf.kind) for leaf in leaves_of_space("obs", space, None)]


def check_render_mode(envs: Sequence[Any], options: Options) -> None:
    """Raises an error if frames are to be recorded, and an env does not render them as arrays."""
    if not options.render:
        return
    for env in envs:
        mode = getattr(env, "render_mode", None)
        if mode != "rgb_array":
            raise ValueError(f"render=True needs envs made with render_mode='rgb_array', not {mode!r}")


def check_step_result(result: Any) -> Any:
    """Returns the result of `env.step`, after checking that it has gymnasium's five values."""
    if len(result) != 5:
        raise ValueError(
            f"env.step must return (obs, reward, terminated, truncated, info), not {len(result)} values; "
            "wrap an env of the old gym API with shimmy"
        )
    return result
