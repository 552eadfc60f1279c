"""The metadata of a LeRobot dataset, v2.1 or v3.0, checked against itself."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, Folder, check_count, import_optional, read_json, reading, require_file
from ..round_trip_notes import Notes

INFO, TASKS, NOTES = "meta/info.json", "meta/tasks.parquet", "meta/fastrl_buffers.json"
FINALS = "meta/fastrl_buffers/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
OUTCOMES = {"next.reward": "reward", "next.done": "terminated", "next.truncated": "truncated"}
_NUMBERS = {np.dtype(code).name for code in "?bhiqBHIQefd"}


class Feature(NamedTuple):
    """`dtype` is "image", "video", a numpy dtype's name, or None for one that has no tensor."""

    dtype: str | None
    shape: tuple[int, ...]


class Entry(NamedTuple):
    """Where an episode lies. Paths are relative to the dataset's folder."""

    length: int
    data: str
    videos: dict[str, tuple[str, float]]  # Each camera's file, and the time at which the episode begins in it.
    finals: str | None


class Meta:
    def __init__(self, root: Path, follow_links: bool) -> None:
        self.folder = Folder(root, INFO, follow_links)
        self.file = file = require_file(self.folder / INFO, "give the folder of a LeRobot dataset, which holds meta/")
        self._info = info = read_json(file)
        with reading(file):
            self.version = info["codebase_version"]
            if self.version not in ("v2.1", "v3.0"):
                raise BadFile(file, f"its version {self.version!r} is unknown; convert it to v2.1 or v3.0 with LeRobot")
            if (storage := info.get("storage_format")) is not None:
                raise BadFile(file, f"its storage_format {storage!r} is unknown; only parquet and mp4 can be read")
            if type(fps := info["fps"]) not in (int, float) or not 0 < fps < 1e9:
                raise BadFile(file, f"fps must be a positive number, not {fps!r}")
            self.fps = fps
            self.features = {name: self._feature(name, entry) for name, entry in info["features"].items()}
            self._cameras = [name for name, entry in info["features"].items() if entry["dtype"] == "video"]
            totals = [check_count(file, name, info[name]) for name in ("total_episodes", "total_frames")]
        notes = self.folder / NOTES
        self.notes = Notes.from_json(notes, read_json(notes)) if notes.exists() else None
        self.tasks = self._tasks()
        self.entries = self._entries()
        found = [len(self.entries), sum(entry.length for entry in self.entries.values())]
        if found != totals:
            counts = "total_episodes is {} and total_frames {}, but meta/episodes lists {} and {}"
            raise BadFile(file, f"{counts.format(*totals, *found)}; mend whichever is wrong")

        self.starts: dict[int, int] = {}  # Each episode's first row in its data file,
        self.places: dict[int, int] = {}  # and its place among that file's episodes.
        self.rows: Counter[str] = Counter()
        self.held: Counter[str] = Counter()
        for number, entry in self.entries.items():
            self.starts[number], self.places[number] = self.rows[entry.data], self.held[entry.data]
            self.rows[entry.data] += entry.length
            self.held[entry.data] += 1

    def _feature(self, name: str, entry: Mapping[str, Any]) -> Feature:
        dtype, shape = (
            entry["dtype"],
            tuple(check_count(self.file, f"the shape of {name}", size) for size in entry["shape"]),
        )
        if dtype not in ("image", "video"):
            if dtype not in (*_NUMBERS, "string", "language"):
                raise BadFile(self.file, f"{name} has the unknown dtype {dtype!r}")
            return Feature(dtype if dtype in _NUMBERS else None, () if shape == (1,) else shape)
        if len(shape) != 3:
            raise BadFile(self.file, f"{name} needs a shape of three numbers, not {list(shape)}")
        details = entry.get("info") or entry.get("video_info") or {}
        depth = dtype == "video" and (details.get("is_depth_map") or details.get("video.is_depth_map"))
        return Feature(None if depth else dtype, shape)

    def _tasks(self) -> dict[int, str]:
        file = self.folder / ("meta/tasks.jsonl" if self.version == "v2.1" else TASKS)
        with reading(file):
            rows = read_json(file) if self.version == "v2.1" else _table(file, lambda name: True)
            tasks: dict[int, str] = {}
            for row in rows:
                index, text = (
                    check_count(file, "task_index", row["task_index"]),
                    row.get("__index_level_0__", row.get("task")),
                )
                if not isinstance(text, str) or tasks.setdefault(index, text) != text:
                    raise BadFile(file, f"task_index {index} needs one text, but has {text!r:.80}")
            return tasks

    def _entries(self) -> dict[int, Entry]:
        if self.version == "v2.1":
            files = [self.folder / "meta/episodes.jsonl"]
        else:
            found = (self.folder / "meta/episodes").glob("chunk-*/file-*.parquet")
            names = sorted(str(file.relative_to(self.folder.root)) for file in found)
            files = [self.folder / name for name in names or ["meta/episodes/chunk-000/file-000.parquet"]]
        entries: dict[int, Entry] = {}
        for file in files:
            with reading(file):
                for row in read_json(file) if self.version == "v2.1" else _table(file, _is_place):
                    if (number := check_count(file, "episode_index", row["episode_index"])) in entries:
                        raise BadFile(file, f"it lists episode {number} twice")
                    entries[number] = self._entry(file, number, row)
        return dict(sorted(entries.items()))

    def _entry(self, file: Path, number: int, row: Mapping[str, Any]) -> Entry:
        length = check_count(file, "length", row["length"])
        if self.version == "v2.1":
            chunk = number // check_count(self.file, "chunks_size", self._info.get("chunks_size"), 1)
            place = {"episode_chunk": chunk, "episode_index": number}
            videos = {name: (self._path("video_path", video_key=name, **place), 0.0) for name in self._cameras}
            return Entry(length, self._path("data_path", **place), videos, None)

        def indices(prefix: str) -> dict[str, int]:
            return {name: check_count(file, name, row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}

        if (spanned := row["dataset_to_index"] - row["dataset_from_index"]) != length:
            raise BadFile(file, f"episode {number} has the length {length}, but its indices span {spanned} frames")
        videos = {
            name: (
                self._path("video_path", video_key=name, **indices(f"videos/{name}")),
                float(row[f"videos/{name}/from_timestamp"]),
            )
            for name in self._cameras
        }
        return Entry(length, self._path("data_path", **indices("data")), videos, FINALS.format(**indices("data")))

    def _path(self, name: str, **values: Any) -> str:
        """Fills a template. `str.format` would follow attributes, and pad to any width."""
        template = self._info.get(name)

        def filled(match: re.Match[str]) -> str:
            field = re.fullmatch(r"\{(\w+)(?::0(\d\d?)d)?\}", match[0])
            if not field or field[1] not in values:
                raise BadFile(self.file, f"its {name} has {match[0]:.80}, but may have only the fields {list(values)}")
            return str(values[field[1]]).zfill(int(field[2] or 0))

        if not isinstance(template, str) or len(template) > 1024:
            raise BadFile(self.file, f"its {name} must be the template of a path, not {template!r:.80}")
        return re.sub(r"\{[^}]*\}", filled, template)


def _is_place(name: str) -> bool:
    return not name.startswith(("stats/", "tasks"))


def _table(file: Path, wanted: Any) -> Iterator[dict[str, Any]]:
    with import_optional("pyarrow.parquet", "lerobot").ParquetFile(require_file(file)) as table:
        for batch in table.iter_batches(1024, columns=list(filter(wanted, table.schema_arrow.names))):
            yield from batch.to_pylist()
