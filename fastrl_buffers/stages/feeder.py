"""`Feeder`: how ExperienceReplay and Store give a stream's rows to a buffer."""

from typing import Any

from ..core.rows import Rows
from ..core.spec import Spec, require_stream, spec_of
from ..core.tasks import renumbered


class Feeder:
    """Tells the buffer what the stream is, and adds its rows. A user's own kind of buffer is just given TensorDicts."""

    def __init__(self, owner: str, source: object, buffer: Any) -> None:
        require_stream(owner, spec_of(source), in_time_order=False)
        self._source, self._buffer = source, buffer
        self._is_ours = hasattr(buffer, "add_rows")
        self._tell()
        self._may_change = True  # The spec of a RayStepper is known only from its first rows on.

    def _tell(self) -> None:
        spec = spec_of(self._source)
        self._task_changes = self._buffer.accept(spec) if self._is_ours else {}
        self._told = spec.gamma, spec.bootstrap_terminal
        self._may_change = False
        self._has_signals = spec.rewards is not None  # Their gamma may be annealed.

    def follow_stream(self) -> None:
        """Tells the buffer if the stream's discounting has changed."""
        if self._has_signals and ((spec := spec_of(self._source)).gamma, spec.bootstrap_terminal) != self._told:
            self._tell()

    def tell_again(self) -> None:
        """Does so before the next rows, since a load may have replaced the buffer's tasks."""
        self._may_change = True

    def add(self, rows: Rows) -> None:
        if self._may_change:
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
