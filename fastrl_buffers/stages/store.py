"""Store: adds steps to a buffer as they pass."""

from collections.abc import Callable, Iterable
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_callable
from ..core.functions import answer_for_each_row
from ..core.pipe import Pipe, State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..core.spec import Spec, require_stream, require_unscaled, spec_of
from ..core.tasks import renumbered, task_count
from ..replay.protocol import Buffer, check_buffer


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


# `Feeder`: how ExperienceReplay and Store give a stream's rows to a buffer.


class Feeder:
    """Tells the buffer what the stream is, and adds its rows. A user's own kind of buffer is just given TensorDicts."""

    def __init__(self, owner: str, source: object, buffer: Any) -> None:
        require_stream(owner, spec_of(source), in_time_order=False)
        self._owner, self._source, self._buffer = owner, source, buffer
        self._is_ours = hasattr(buffer, "add_rows")
        self._tell()
        self._may_change = True  # The spec of a RayStepper is known only from its first rows on.

    def _tell(self) -> None:
        spec = spec_of(self._source)
        require_unscaled(self._owner, spec)
        self._task_changes = self._buffer.accept(spec) if self._is_ours else {}
        self._told = spec.gamma, spec.bootstrap_terminal
        self._may_change, self._task_count = False, len(spec.tasks or ())
        self._has_signals = spec.rewards is not None or spec.scaled is not None  # Their gamma may be annealed.

    def follow_stream(self) -> None:
        """Tells the buffer if the stream's discounting has changed."""
        if self._has_signals and ((spec := spec_of(self._source)).gamma, spec.bootstrap_terminal) != self._told:
            self._tell()

    def tell_again(self) -> None:
        """Does so before the next rows, since a load may have replaced the buffer's tasks."""
        self._may_change = True

    def add(self, rows: Rows) -> None:
        if self._may_change or ("task_index" in rows.layout.positions and task_count(self._source) != self._task_count):
            self._tell()
        if self._task_changes:
            rows = rows.layout.check(renumbered(rows.leaves(), self._task_changes), rows.count)
        if self._is_ours:
            self._buffer.add_rows(rows)
        else:
            self._buffer.add(rows.to_tensordict())


def sample_spec(buffer: object) -> Spec:
    """Returns the spec of a buffer's samples."""
    return getattr(buffer, "sample_spec", None) or Spec(order="drawn")
