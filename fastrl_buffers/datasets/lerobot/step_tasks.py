"""Finds the task of each step that is written."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase

from ...core.layout import Layout
from ...core.leaves import Key, as_tensor, to_tensordict
from ...core.ragged import Ragged
from ...core.user_code import call_without_grad
from ..text import is_text_field

Task = str | Callable[[TensorDictBase], str | Ragged]


def check_task(name: str, task: Any) -> Task | None:
    if not (isinstance(task, str | None) or callable(task)):
        raise TypeError(f"{name} must be a string, or a function of a step that returns one, not {task!r}")
    return task


def require_tasks(task: Task | None, texts: dict[int, str], layout: Layout) -> None:
    if task is None and not texts and not is_text_field(layout.fields.get("task")):
        raise TypeError(
            "task must be given, since the steps have no text 'task', and no reader upstream has their tasks"
        )


def task_of_each_step(leaves: dict[Key, Any], task: Task | None, texts: dict[int, str]) -> list[str]:
    """`texts` are those of each `task_index`, which count if no `task` is given."""
    count = len(leaves["reward"])
    if isinstance(task, str):
        return [task] * count
    if task is None:
        return _tasks_in(leaves, texts)
    rows = to_tensordict({key: as_tensor(key, leaf) for key, leaf in leaves.items()}, (count,))
    return call_for_each_row(task, rows)


def _tasks_in(leaves: dict[Any, Any], texts: dict[int, str]) -> list[str]:
    """Returns the text of each row's `task_index`, or else its `task`. Where it has both, they must agree."""
    own = leaves["task"].tolist() if "task" in leaves and leaves["task"].dtype == object else None
    if own is not None and not (texts and "task_index" in leaves):
        return own
    indices: list[Any] = leaves["task_index"].tolist() if "task_index" in leaves else [None]
    if unknown := set(indices).difference(texts):
        raise ValueError(f"task must be given, since the task_index {unknown.pop()} of some steps has no text")
    for index, text in zip(indices, own or ()):
        if text != texts[index]:
            raise ValueError(
                f"a step has the task {text!r:.80}, but its task_index stands for {texts[index]!r:.80}; exclude one "
                "of the two keys"
            )
    return [texts[index] for index in indices]


def call_for_each_row(task: Callable[[TensorDictBase], str | Ragged], rows: TensorDictBase) -> list[str]:
    results = [call_without_grad("task", task, row) for row in rows.unbind(0)]
    found = [result.tolist() if type(result) is Ragged else result for result in results]
    for text in found:
        if not isinstance(text, str):
            raise TypeError(f"task must return a string, not {text!r}")
    return found
