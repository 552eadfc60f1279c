"""Whole steps: items on a device that are known to hold one row for each of a stepper's lanes, in order.

To read that from the ids would wait for the device. So the stepper notes it on the item's `env_id` tensor. The note
goes wherever that tensor goes, through generators and users' stages too. A slice or a copy has none, and a write voids
it. So rows that were dropped, reordered or renumbered take the general path.
The note says nothing of time: `continues` finds ends and breaks.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .private_apis import writes_to

_NOTE = "_fb_whole_step"


def note_whole_step(env_id: Tensor, lanes: range) -> None:
    setattr(env_id, _NOTE, (writes_to(env_id), lanes.start, lanes.stop, lanes.step))  # `torch.load` takes no range.


def keep_note(original: Tensor, copy: Tensor) -> Tensor:
    """Returns the copy, which is a whole step if the original is."""
    if (lanes := whole_step_lanes({"env_id": original})) is not None:
        note_whole_step(copy, lanes)
    return copy


def whole_step_lanes(leaves: Mapping[Any, Any]) -> range | None:
    """The `env_id` of each row, if these leaves are a whole step."""
    note = getattr(leaves.get("env_id"), _NOTE, None)
    return None if note is None or note[0] != writes_to(leaves["env_id"]) else range(*note[1:])


def lanes_of_rows(rows: Any) -> range | None:
    """As `whole_step_lanes`, but None for rows on the host, whose ids can be read at no cost."""
    if rows.layout.device_or_none is None:
        return None
    return whole_step_lanes(dict(zip(rows.layout.keys, rows.values)))


def continues(before: Mapping[Any, Tensor], after: Mapping[Any, Tensor]) -> Tensor:
    """As `kernels.lanes.continues`, for the marks of rows of the same lanes: no flag and no break lies between them."""
    is_next = (after["episode_id"] == before["episode_id"]) & (after["step_id"] == before["step_id"] + 1)
    if "env_id" in before:
        is_next &= after["env_id"] == before["env_id"]
    return is_next & ~(before["terminated"] | before["truncated"])


def continues_along(marks: Mapping[Any, Tensor], dim: int, distance: int) -> Tensor:
    """Whether the row that lies `distance` places on along `dim` continues each row. The last rows have no entry."""
    length = marks["step_id"].shape[dim] - distance
    before = {key: leaf.narrow(dim, 0, length) for key, leaf in marks.items()}
    after = {key: leaf.narrow(dim, distance, length) for key, leaf in marks.items()}
    return continues(before, after)
