"""Reads what a LeRobot dataset's metadata says of the whole: its features, its totals and its tasks."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import (
    MAX_NESTING,
    BadFile,
    Folder,
    check_count,
    check_nesting,
    read_json,
    read_json_lines,
    reading,
    require_file,
)
from ..round_trip_notes import Notes
from .parquet import parquet_rows

INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
TASKS_V2 = "meta/tasks.jsonl"
STATS = "meta/stats.json"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
NOTES = "meta/fastrl_buffers.json"
# Our own files, with each episode's last `next_obs`, for which LeRobot has no place.
FINAL_OBS = "meta/fastrl_buffers/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"

INDEX_FEATURES = ("timestamp", "frame_index", "episode_index", "index", "task_index")  # Every dataset has these.
INDEX_DTYPES = {"episode_index": "int64", "frame_index": "int64", "task_index": "int64", "timestamp": "float64"}
OUTCOME_KEYS = {"next.reward": "reward", "next.done": "terminated", "next.truncated": "truncated"}

_NUMERIC_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_TEXT_DTYPES = ("string", "language")
_ABOUT_FILES = r"total_.*|.*_path|.*_size_in_mb|chunks_size|splits|codebase_version|storage_format"  # In info.json.


class Feature(NamedTuple):
    """One column or camera of a dataset."""

    dtype: str | None  # "image", "video", "string", "language", that of numpy, or None if it cannot become a tensor.
    shape: tuple[int, ...]

    @property
    def is_text(self) -> bool:
        return self.dtype in _TEXT_DTYPES


class Info:
    """All that an append needs to know. The time to read it does not grow with the episodes.

    What is wrong with one feature or episode stops only a reader that asks for it. `faults` has those errors, by the
    feature's name, the episode's number, or both.
    """

    def __init__(self, root: Path, follow_links: bool) -> None:
        self.folder = Folder(root, INFO, follow_links)
        self.file = require_file(self.folder / INFO, "give the folder of a LeRobot dataset, which holds meta/")
        self.info = check_nesting(self.file, read_json(self.file))
        self.faults: dict[Any, Exception] = {}
        with reading(self.file):
            self.version = self._read_version()
            self.fps = self._read_fps()
            self.features = {}
            for name, entry in self.info["features"].items():
                if name.count(".") >= MAX_NESTING:
                    raise BadFile(self.file, f"{name:.80} nests past the limit of {MAX_NESTING} levels; rename it")
                self.features[name] = Feature(None, ())
                with self._noting_fault(name, self.file):
                    self.features[name] = self._read_feature(name, entry)
            self.total_episodes = check_count(self.file, "total_episodes", self.info["total_episodes"])
            self.total_frames = check_count(self.file, "total_frames", self.info["total_frames"])
        notes_file = self.folder / NOTES
        self.notes = Notes.from_json(notes_file, read_json(notes_file)) if notes_file.exists() else None
        self.tasks: dict[int, str] = {}
        self.task_details: dict[int, dict[str, Any]] = {}  # Whatever the list of tasks has besides their text.
        self._read_tasks()

    @property
    def has_a_file_per_episode(self) -> bool:
        return self.version != "v3.0"

    def videos(self) -> list[str]:
        """The features that are stored as video, depth included."""
        features = self.info["features"].items()
        return [name for name, entry in features if isinstance(entry, Mapping) and entry.get("dtype") == "video"]

    def describe(self) -> dict[str, Any]:
        """A copy of what info.json says of the robot and the features, and not of the files."""
        return copy.deepcopy({name: value for name, value in self.info.items() if not re.fullmatch(_ABOUT_FILES, name)})

    @contextmanager
    def _noting_fault(self, subject: Any, file: Path) -> Iterator[None]:
        try:
            with reading(file):
                yield
        except BadFile as error:
            self.faults[subject] = error

    def _read_version(self) -> str:
        version = self.info["codebase_version"]
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise BadFile(self.file, f"its version {version!r} is unknown; convert it to v2.1 or v3.0 with LeRobot")
        storage = self.info.get("storage_format")
        if storage not in (None, "lerobot"):
            raise BadFile(self.file, f"its storage_format {storage!r} is unknown; only parquet and mp4 can be read")
        return version

    def _read_fps(self) -> float:
        fps = self.info["fps"]
        if type(fps) not in (int, float) or not 0 < fps < 1e9:
            raise BadFile(self.file, f"fps must be a positive number, not {fps!r}")
        return fps

    def _read_feature(self, name: str, entry: Mapping[str, Any]) -> Feature:
        dtype = entry["dtype"]
        shape = tuple(check_count(self.file, f"the shape of {name}", size) for size in entry["shape"])
        if dtype in ("image", "video"):
            if len(shape) != 3:
                raise BadFile(self.file, f"{name} needs a shape of three numbers, not {list(shape)}")
            details = entry.get("info") or entry.get("video_info") or {}
            is_depth_video = dtype == "video" and (details.get("is_depth_map") or details.get("video.is_depth_map"))
            return Feature(None if is_depth_video else dtype, shape)
        if dtype not in (*_NUMERIC_DTYPES, *_TEXT_DTYPES):
            raise BadFile(self.file, f"{name} has the unknown dtype {dtype!r}; leave it out with keys=")
        return Feature(dtype, () if shape == (1,) else shape)

    def _read_tasks(self) -> None:
        file = self.folder / (TASKS_V2 if self.has_a_file_per_episode else TASKS)
        with reading(file):
            for row in read_json_lines(file) if self.has_a_file_per_episode else parquet_rows(file):
                index = check_count(file, "task_index", row.pop("task_index"))
                text = row.pop("__index_level_0__", row.pop("task", None))  # That is pandas' name for an unnamed index.
                if not isinstance(text, str) or self.tasks.setdefault(index, text) != text:
                    raise BadFile(file, f"task_index {index} needs one text, but has {text!r:.80}")
                if row:
                    self.task_details[index] = row
