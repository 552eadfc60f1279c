"""Notes that our writers store beside a format's own metadata, so that our readers give back exactly what was written.

They hold what the format has no place for: the stream's keys, dtypes and shapes, and episodes without a start or end.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.dtypes import NUMPY_DTYPES
from ..core.files import MAX_NESTING, BadFile, check_count, reading
from ..core.leaves import Field, Key, as_tensor, dtype_name, key_of, key_path
from .base_reader import Episode
from .text import TEXT_FIELD, is_text_field

VERSION = 1
VERSION_WITH_TEXT = 2
STORABLE_DTYPES = {dtype_name(dtype): dtype for dtype in (*NUMPY_DTYPES, torch.bfloat16) if not dtype.is_complex}


class Column(NamedTuple):
    """How one key of the stream is stored in a dataset."""

    key: Key
    name: Key  # In the dataset.
    field: Field  # The dtype and shape in the stream.
    chw: bool = False  # Whether it is an image with channels first, which is stored with channels last.

    @property
    def is_text(self) -> bool:
        return is_text_field(self.field)

    def restore(self, stored: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Returns stored values in the dtype and shape that they had in the stream."""
        leaf = as_tensor(self.key, stored)
        if self.chw:
            leaf = leaf.permute(0, 3, 1, 2)
        return leaf.reshape(len(leaf), *self.field.shape).to(self.field.dtype)


class Notes:
    """The notes of one dataset. Episodes are named by their numbers in the dataset."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        self.first_steps: dict[int, int] = {}  # The first `step_id` of each episode that begins after step 0.
        self.unfinished: set[int] = set()  # The episodes that end without a flag. They are stored as truncated.
        self.tasks: dict[int, str] = {}

    def record_episode(self, number: int, episode: Episode) -> dict[Key, np.ndarray]:
        """Notes how an episode begins and ends, and returns its arrays as they are to be stored."""
        leaves = dict(episode.leaves)
        if episode.first_step:
            self.first_steps[number] = episode.first_step
        if not (leaves["terminated"][-1] or leaves["truncated"][-1]):
            self.unfinished.add(number)
            leaves["truncated"] = np.arange(episode.length) == episode.length - 1
        return leaves

    def is_partial(self, number: int) -> bool:
        """Whether the episode lacks its start or its end."""
        return number in self.first_steps or number in self.unfinished

    def copy_episode(self, number: int, other: "Notes", other_number: int) -> None:
        """Notes what the `other` dataset has noted of an episode that is copied from it."""
        if other_number in other.first_steps:
            self.first_steps[number] = other.first_steps[other_number]
        if other_number in other.unfinished:
            self.unfinished.add(number)

    def restore_episode(self, number: int, leaves: dict[Key, Any], has_more: bool = False) -> Episode:
        """Undoes `record_episode` on the arrays that were read back."""
        if number in self.unfinished and not has_more:
            leaves["truncated"][-1] = False
        return Episode(leaves, self.first_steps.get(number, 0), has_more)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION_WITH_TEXT if any(column.is_text for column in self.columns) else VERSION,
            "columns": [_column_to_json(column) for column in self.columns],
            "tasks": self.tasks,
            "first_steps": self.first_steps,
            "unfinished": sorted(self.unfinished),
        }

    @classmethod
    def from_json(cls, file: Path, data: Mapping[str, Any]) -> "Notes":
        """Checks and loads the `data` that was read from `file`."""
        with reading(file):
            if data["version"] not in (VERSION, VERSION_WITH_TEXT):
                raise BadFile(file, f"its version {data['version']!r} is unknown; upgrade fastrl_buffers")
            notes = cls([_column_from_json(file, entry) for entry in data["columns"]])
            for number, step in data["first_steps"].items():
                notes.first_steps[int(number)] = check_count(file, "first_steps", step)
            notes.unfinished = {check_count(file, "unfinished", number) for number in data["unfinished"]}
            notes.tasks = {int(index): str(text) for index, text in data["tasks"].items()}
        return notes


def _column_to_json(column: Column) -> dict[str, Any]:
    return {
        "key": key_path(column.key),
        "name": key_path(column.name),
        "dtype": "text" if column.is_text else dtype_name(column.field.dtype),
        "shape": column.field.shape,
        "chw": column.chw,
    }


def _column_from_json(file: Path, entry: Mapping[str, Any]) -> Column:
    if max(len(entry["key"]), len(entry["name"])) > MAX_NESTING:
        raise BadFile(file, f"one of its keys nests past the limit of {MAX_NESTING} levels")
    key = key_of(entry["key"])
    name = key_of(entry["name"])
    if entry["dtype"] == "text":
        return Column(key, name, TEXT_FIELD)
    shape = tuple(check_count(file, "a shape's entry", size, 1) for size in entry["shape"])
    return Column(key, name, Field(STORABLE_DTYPES[entry["dtype"]], shape), bool(entry["chw"]))
