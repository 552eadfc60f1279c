"""What a buffer knows of the stream that it is fed, which is a Spec."""

from collections.abc import Mapping, Sized
from typing import Any

from ..core.spec import UNKNOWN, Spec, require_stream
from ..core.tasks import join_tasks
from .linked_rows import IF_MERGED
from .units import Unit

_SPACES = ("observation_space", "action_space")
_OF_EVERY_ROW = ("order", "fps", "window")  # Where streams differ in these, the buffer has none.


def accept(buffer: Sized, own: Spec, unit: Unit | None, spec: Spec) -> tuple[Spec, dict[int, int]]:
    """Returns the buffer's `own` spec once it is fed this stream too, and the changes to the stream's `task_index`."""
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must be a Spec, such as a pipe's, not {type(spec).__name__}")
    if unit is None:
        require_stream(type(buffer).__name__, spec, in_time_order=False)
    else:
        require_stream(type(unit).__name__, spec, remedy_if_merged=IF_MERGED)
        unit.accept(spec)
    tasks = dict(own.tasks or {})
    changes = join_tasks(tasks, dict(spec.tasks or {}))
    fields = vars(own) | {name: value for name, value in vars(spec).items() if value is not None}
    if spec.gamma is not None:
        fields |= {"gamma_source": spec.gamma_source, "bootstrap_terminal": spec.bootstrap_terminal}
    if not len(buffer):  # A stream's spaces become unknown with its first rows, if those do not fit them.
        fields |= {name: getattr(spec, name) for name in _SPACES}
    differing = [name for name in _OF_EVERY_ROW if getattr(own, name) != getattr(spec, name)]
    if differing and len(buffer):
        fields |= dict.fromkeys(differing)
    fields["tasks"] = tasks or None
    return Spec(**fields), changes


def sample_spec(spec: Spec, unit: Unit | None) -> Spec:
    drawn = spec.replace(order="drawn")
    return drawn if unit is None else unit.sample_spec(drawn)


def with_tasks(spec: Spec, tasks: Mapping[int, str]) -> Spec:
    if not isinstance(tasks, Mapping) or any(type(key) is not int or not isinstance(tasks[key], str) for key in tasks):
        raise ValueError(f"tasks must map each task_index to its text, not {tasks!r:.80}")
    return spec.replace(tasks=dict(tasks) or None)


def plain_fields(spec: Spec) -> dict[str, Any]:
    """Returns the fields that checkpoints and pickles keep: all that are known, but for the spaces."""
    return {name: value for name, value in vars(spec).items() if value is not None and name not in _SPACES}


def restored(own: Spec, fields: Mapping[str, Any]) -> Spec:
    """Returns the spec of a buffer that has loaded these `plain_fields`. It keeps its own spaces, and tasks if none."""
    saved = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    return UNKNOWN.replace(**{name: getattr(own, name) for name in (*_SPACES, "tasks")} | saved)
