"""What a format has no place for, kept beside its own metadata so that our round trip loses nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.files import BadFile, check_count, reading
from ..core.layout import NUMPY_DTYPES, Field, Key, as_tensor, dtype_name, key_of, key_path
from .base_reader import Episode

VERSION = 1
DTYPES = {dtype_name(dtype): dtype for dtype in (*NUMPY_DTYPES, torch.bfloat16) if not dtype.is_complex}


class Column(NamedTuple):
    """A key of the stream, and its `name` in the dataset. `chw` is an image that is stored with channels last."""

    key: Key
    name: Key
    field: Field
    chw: bool = False

    def restore(self, stored: Any) -> torch.Tensor:
        leaf = as_tensor(self.key, stored)
        leaf = leaf.permute(0, 3, 1, 2) if self.chw else leaf
        return leaf.reshape(len(leaf), *self.field.shape).to(self.field.dtype)


class Notes:
    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        self.first_steps: dict[int, int] = {}  # Of the episodes that begin after step 0.
        self.unfinished: set[int] = set()  # Episodes that end in a break. The dataset calls that a truncation.
        self.tasks: dict[int, str] = {}

    def take(self, number: int, episode: Episode) -> dict[Key, np.ndarray]:
        """Notes how an episode begins and ends, and returns its leaves as they are to be stored."""
        leaves = dict(episode.leaves)
        if episode.first_step:
            self.first_steps[number] = episode.first_step
        if not (leaves["terminated"][-1] or leaves["truncated"][-1]):
            self.unfinished.add(number)
            leaves["truncated"] = np.arange(episode.length) == episode.length - 1
        return leaves

    def give(self, number: int, leaves: dict[Key, Any], goes_on: bool = False) -> Episode:
        """The inverse of `take`."""
        if number in self.unfinished and not goes_on:
            leaves["truncated"][-1] = False
        return Episode(leaves, self.first_steps.get(number, 0), goes_on)

    def to_json(self) -> dict[str, Any]:
        columns = [
            {
                "key": key_path(key),
                "name": key_path(name),
                "dtype": dtype_name(field.dtype),
                "shape": field.shape,
                "chw": chw,
            }
            for key, name, field, chw in self.columns
        ]
        ends = {"first_steps": self.first_steps, "unfinished": sorted(self.unfinished)}
        return {"version": VERSION, "columns": columns, "tasks": self.tasks} | ends

    @classmethod
    def from_json(cls, file: Path, data: Mapping[str, Any]) -> "Notes":
        with reading(file):
            if data["version"] != VERSION:
                raise BadFile(file, f"its version {data['version']!r} is unknown; upgrade fastrl_buffers")
            notes = cls([_column(file, entry) for entry in data["columns"]])
            notes.first_steps = {
                int(key): check_count(file, "first_steps", step) for key, step in data["first_steps"].items()
            }
            notes.unfinished = {check_count(file, "unfinished", number) for number in data["unfinished"]}
            notes.tasks = {int(index): str(text) for index, text in data["tasks"].items()}
        return notes


def _column(file: Path, entry: Mapping[str, Any]) -> Column:
    key, name = key_of(entry["key"]), key_of(entry["name"])
    shape = tuple(check_count(file, "a shape's entry", size, 1) for size in entry["shape"])
    return Column(key, name, Field(DTYPES[entry["dtype"]], shape), bool(entry["chw"]))
