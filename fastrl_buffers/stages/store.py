"""Store: adds steps to a buffer as they pass."""

from collections.abc import Callable, Iterable
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_callable
from ..core.functions import answer_for_each_row
from ..core.pipe import Pipe, State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..replay.protocol import Buffer, check_buffer
from .feeder import Feeder


class Store(Pipe):
    """Passes steps on unchanged, and adds them to `buffer`.

    `where(steps)`, if given, returns one bool for each row, and only the rows where it is True are added.
    """

    buffer = Setting(lambda name, buffer: check_buffer(buffer), on_change=lambda self, new: self._feed(new), shown=True)
    where = Setting(or_none(check_callable))

    def __init__(
        self, source: Iterable[Any], buffer: Buffer, where: Callable[[TensorDictBase], Any] | None = None
    ) -> None:
        super().__init__(source)
        self.buffer, self.where = buffer, where
        self._feed(buffer)
        self._held: Rows | None = None  # Rows stay here until `where` returns, in case that raises.

    def _feed(self, buffer: Buffer) -> None:
        self._feeder = Feeder("Store", self.source, buffer)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """It asks for one step at a time, so that a policy always sees a current buffer."""
        to_add = rows = self.source.pull(ONE_STEP) if self._held is None else self._held
        if self.where is not None:
            self._held = rows
            to_add = rows.take(answer_for_each_row("where", self.where, rows, "b"))
            self._held = None
        elif self._held is not None:
            self._held = None
        if to_add.count:
            self._feeder.add(to_add)
        self._feeder.follow_stream()
        return rows

    def get_state(self) -> State:
        return super().get_state() | {"held": None if self._held is None else self._held.to_tensordict()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        held = initial_state["held"] if initial_state else None
        self._held = None if held is None else Rows.of(held)
        self._feeder.tell_again()
