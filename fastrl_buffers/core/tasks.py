"""Tasks: the text of each `task_index`. Streams that are joined are renumbered by those texts."""

from typing import Any

import torch

from .iterable_source import spec_behind
from .leaves import Key, as_tensor
from .spec import spec_of

Tasks = dict[int, str]


def tasks_of(source: object) -> Tasks:
    """The `tasks` of a buffer, or of a stream."""
    is_buffer = hasattr(source, "sample") and hasattr(source, "tasks")
    return dict((source.tasks if is_buffer else spec_behind(source).tasks) or {})  # type: ignore[attr-defined]


def task_count(source: object) -> int:
    """A stream's tasks may grow, as a followed dataset's do. Whoever renumbers its rows looks at this before each."""
    return len(spec_of(source).tasks or ())


def join_tasks(joint: Tasks, more: Tasks) -> dict[int, int]:
    """Adds the texts that `joint` lacks, under their own numbers if those are free. Returns the numbers that change."""
    by_text, changes = {text: number for number, text in joint.items()}, {}
    highest = max(joint, default=-1)
    for number, text in more.items():
        if joint.get(number) == text:
            continue
        if text not in by_text:
            by_text[text] = highest + 1 if number in joint else number
            highest = max(highest, by_text[text])
            joint[by_text[text]] = text
        if by_text[text] != number:
            changes[number] = by_text[text]
    return changes


def renumbered(leaves: dict[Key, Any], changes: dict[int, int]) -> dict[Key, Any]:
    """The leaves with those changes made to their `task_index`."""
    if not changes or "task_index" not in leaves:
        return leaves
    old = as_tensor("task_index", leaves["task_index"])
    numbers, new = torch.tensor(sorted(changes.items()), device=old.device).T.contiguous()
    places = torch.searchsorted(numbers, old.long().contiguous()).clamp(max=len(numbers) - 1)
    return leaves | {"task_index": torch.where(numbers[places] == old, new[places].to(old.dtype), old)}
