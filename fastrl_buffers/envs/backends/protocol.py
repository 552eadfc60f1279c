"""Backend: what the steppers' loop needs from each kind of env."""

from typing import Any, Protocol

from ..episode_counter import Lanes
from ..row_builder import RowBuilder
from ..row_schema import Extras


class Backend(Protocol):
    """Resets and steps one kind of env, and passes the results to its `builder`.

    The loop calls `reset_all` once, and then for each step `prepare_step`, `step` and `record`. An action is a list
    of arrays or tensors, one for each leaf of the action space, with a row for each of the `lanes`.
    """

    @property
    def builder(self) -> RowBuilder: ...

    def reset_all(self, seed: int | None) -> "Backend | None":
        """Resets all envs. If their observations show that they need another backend, it returns that backend."""

    def prepare_step(self) -> Lanes:
        """Resets the envs that are due for a reset, and returns the lanes that need an action."""

    def step(self, action: list[Any], lanes: Lanes) -> Any:
        """Steps the envs of the lanes, and returns the `result` for `record`."""

    def record(self, action: list[Any], result: Any, extras: Extras, lanes: Lanes) -> int:
        """Gives the step to the builder, and returns the count of its rows, which may be 0."""

    def close(self) -> None:
        """Closes the envs."""
