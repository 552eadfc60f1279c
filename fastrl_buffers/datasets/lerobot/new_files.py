"""NewFiles: adds episodes to a LeRobot dataset, v3.0, in files of their own."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import import_optional
from ..draft import Draft
from ..round_trip_notes import Notes
from ..statistics import Stats
from ..text import require_utf8
from .info import DATA, EPISODES, FINAL_OBS, INFO, NOTES, STATS, TASKS, VIDEO, Info
from .metadata import LONGEST_LENGTH
from .parquet import ParquetAppender, column_from_numpy
from .stats import RunningStats, stats_to_go_on_from
from .video_writers import (
    Clip,
    Codec,
    EncodedVideo,
    VideoCopier,
    VideoEncoder,
    VideoFromMemory,
    WholeVideo,
    needs_whole_video,
)

FILE_MB = 100  # A new file is started once the current one is larger than this,
FILE_EPISODES = 1000  # or once a table holds this many episodes.
CHUNK_FILES = 1000  # The files in one chunk folder.
_TABLES = (DATA, EPISODES, FINAL_OBS)  # An episode's rows of these lie in files with the same number.


class FileNumber(NamedTuple):
    chunk_index: int
    file_index: int


class NewEpisode(NamedTuple):
    """All of an episode by feature, but for the index columns."""

    task_index: np.ndarray  # Each step's, as the new dataset numbers its tasks.
    columns: dict[str, Any]  # Arrow columns. `timestamp` may be among them.
    videos: dict[str, Iterable[np.ndarray] | Clip | EncodedVideo]
    final_obs: dict[str, Any] | None  # Arrow columns of one row, if it is known.
    values: dict[str, Any]  # The numbers, and the iterables of frames, from which statistics are worked out.
    stats: dict[str, Stats]  # Those that are known already.
    annotations: dict[str, Any]  # Further columns of meta/episodes, as Arrow columns of one row.


class NewFiles:
    """Writes into a draft. An append touches no file of the episodes that are there, and lists few of them.

    Args:
        info: The entries of info.json that do not count episodes: `features`, `fps`, `robot_type` and any others.
        codecs: For each camera whose frames are encoded.
        old: The dataset that is appended to.
    """

    def __init__(
        self, draft: Draft, info: dict[str, Any], notes: Notes | None, codecs: dict[str, Codec], old: Info | None
    ) -> None:
        self.notes, self.features = notes, info["features"]
        self.frame_rate = Fraction(info["fps"]).limit_denominator(1001)
        self.episode_count = old.total_episodes if old else 0
        self.frame_count = old.total_frames if old else 0
        self.tasks = TaskList(old)
        self.total_stats: dict[str, Stats] = {}  # Any that are set here are stored in place of the episodes'.
        self._root, self._info, self._codecs = draft.folder, info, codecs
        self._stats = stats_to_go_on_from(old) if old and old.total_episodes else {}
        self._names_with_totals = set(self._stats if self.episode_count else self.features)
        self._chunk_files = int(info.get("chunks_size", CHUNK_FILES))
        videos = [name for name, feature in self.features.items() if feature.get("dtype") == "video"]
        templates = [*_TABLES, *map(_video_template, videos)]
        self._last_numbers = {each: last_file_number(draft.root, each) if old else None for each in templates}
        self._schemas = {
            template: _schema_of(draft.root, template, self._last_numbers[template]) for template in _TABLES
        }
        self._last_numbers[DATA] = max(filter(None, map(self._last_numbers.get, _TABLES)), default=None)
        self._tables: dict[str, ParquetAppender] = {}
        self._videos: dict[str, Any] = {}
        self._episodes_in_tables = 0
        if old:
            draft.updated |= {TASKS, STATS, NOTES, INFO}
        draft.require_movable({INFO, *(template.format(**self._next(template)._asdict()) for template in templates)})

    def close(self) -> None:
        with ExitStack() as stack:  # Each is closed, even if another raises.
            for writers in (self._tables, self._videos):
                while writers:
                    stack.callback(writers.popitem()[1].close)

    def add(self, episode: NewEpisode) -> None:
        if self._needs_new_tables(episode):
            self._start_tables(episode)
        length = len(episode.task_index)
        indices: dict[str, np.ndarray] = {
            "timestamp": (np.arange(length) / float(self.frame_rate)).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, self.episode_count),
            "index": self.frame_count + np.arange(length),
            "task_index": episode.task_index,
        }
        columns = {name: column_from_numpy(values) for name, values in indices.items()} | episode.columns
        self._tables[DATA].add({name: columns[name] for name in self.features if name in columns} | columns)
        if episode.final_obs is not None:
            self._tables[FINAL_OBS].add(episode.final_obs | {"episode_index": [self.episode_count]})

        tasks = [self.tasks.texts[index] for index in dict.fromkeys(episode.task_index.tolist())]
        entry = {"episode_index": self.episode_count, "tasks": tasks, "length": length}
        entry |= {"dataset_from_index": self.frame_count, "dataset_to_index": self.frame_count + length}
        entry |= self._place("data", DATA) | self._place("meta/episodes", DATA)
        for camera, frames in episode.videos.items():
            start, end = self._video_for(camera, frames).write(frames)
            entry |= self._place(f"videos/{camera}", _video_template(camera))
            entry |= {f"videos/{camera}/from_timestamp": start, f"videos/{camera}/to_timestamp": end}
        entry |= self._add_stats(indices | episode.values, episode.stats)
        if episode.annotations:
            self._tables[EPISODES].add({name: [value] for name, value in entry.items()} | episode.annotations)
        else:
            self._tables[EPISODES].add_row(entry)
        self.episode_count += 1
        self.frame_count += length
        self._episodes_in_tables += 1

    def _place(self, prefix: str, template: str) -> dict[str, int]:
        number = self._last_numbers[template]
        assert number
        return {f"{prefix}/{name}": index for name, index in number._asdict().items()}

    def _next(self, template: str) -> FileNumber:
        chunk, file = self._last_numbers[template] or (0, -1)
        return FileNumber(chunk, file + 1) if file + 1 < self._chunk_files else FileNumber(chunk + 1, 0)

    def _new_path(self, template: str, number: FileNumber) -> Path:
        file = self._root / template.format(**number._asdict())
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def _needs_new_tables(self, episode: NewEpisode) -> bool:
        if not self._tables or self._episodes_in_tables == FILE_EPISODES:
            return True
        has_final_obs = episode.final_obs is not None
        return has_final_obs != (FINAL_OBS in self._tables) or any(map(_is_full, self._tables.values()))

    def _start_tables(self, episode: NewEpisode) -> None:
        while self._tables:
            template, table = self._tables.popitem()
            table.close()
            self._schemas[template] = table.schema  # LeRobot needs all files of a kind to have the same.
        self._last_numbers[DATA] = number = self._next(DATA)
        self._episodes_in_tables = 0
        for template in _TABLES if episode.final_obs is not None else (DATA, EPISODES):
            file, is_optional = self._new_path(template, number), _is_optional if template == EPISODES else None
            self._tables[template] = ParquetAppender(file, self._schemas[template], is_optional)

    def _video_for(self, camera: str, frames: Any) -> Any:
        if camera in self._videos:
            if self._videos[camera].takes(frames) and not _is_full(self._videos[camera]):
                return self._videos[camera]
            self._videos.pop(camera).close()
        template = _video_template(camera)
        self._last_numbers[template] = number = self._next(template)
        file = self._new_path(template, number)
        if isinstance(frames, Clip):
            copier = WholeVideo if needs_whole_video(frames) else VideoCopier
            self._videos[camera] = copier(file, frames.index, self.frame_rate)
        elif isinstance(frames, EncodedVideo):
            self._videos[camera] = VideoFromMemory(file, self.frame_rate)
        else:
            self._videos[camera] = VideoEncoder(file, camera, self._codecs[camera], self.frame_rate)
        return self._videos[camera]

    def _add_stats(self, values: dict[str, Any], known: dict[str, Stats]) -> dict[str, Any]:
        """Adds the episode to the dataset's statistics, and returns its own as columns of meta/episodes."""
        columns: dict[str, Any] = {}
        for name, feature in self.features.items():
            if name not in self._stats:
                self._stats[name] = RunningStats()
            running = self._stats[name]
            if name in known:
                stats = running.add_known(known[name])
            elif name in values:
                is_camera = feature["dtype"] in ("image", "video")
                stats = running.add_frames(values[name]) if is_camera else running.add_numbers(values[name])
            else:
                stats = {}
            if not stats:
                self._names_with_totals.discard(name)
            columns |= {f"stats/{name}/{statistic}": value.tolist() for statistic, value in stats.items()}
        return columns

    def write_metadata(self) -> None:
        """Completes the dataset, once the files are closed."""
        self.tasks.write(self._root / TASKS)
        totals = {name: self._stats[name].total() for name in self.features if name in self._names_with_totals}
        as_lists = {
            name: {s: v.tolist() for s, v in each.items()} for name, each in (totals | self.total_stats).items()
        }
        (self._root / STATS).write_text(json.dumps(as_lists), "utf-8")
        if self.notes:
            (self._root / NOTES).write_text(json.dumps(self.notes.to_json()), "utf-8")
        has_video = any(feature.get("dtype") == "video" for feature in self.features.values())
        info = {"codebase_version": "v3.0", "data_files_size_in_mb": FILE_MB, "video_files_size_in_mb": FILE_MB}
        info |= self._info | {
            "total_episodes": self.episode_count,
            "total_frames": self.frame_count,
            "total_tasks": len(self.tasks.texts),
            "chunks_size": self._chunk_files,
            "data_path": DATA,
            "video_path": VIDEO if has_video else None,
        }
        if not has_several_splits(info):
            info["splits"] = {split_names(info)[0]: f"0:{self.episode_count}"}
        (self._root / INFO).write_text(json.dumps(info, indent=2), "utf-8")


class TaskList:
    """The new dataset's tasks. LeRobot finds a task by its place in the list, so they are numbered without gaps."""

    def __init__(self, old: Info | None) -> None:
        self.texts = dict(sorted(old.tasks.items())) if old else {}
        self._details = dict(old.task_details) if old else {}
        self._indices = {text: index for index, text in reversed(self.texts.items())}
        self._next_index = max(self.texts, default=-1) + 1

    def indices_of(self, texts: list[str]) -> np.ndarray:
        """Those that are new are added."""
        return np.array([self._indices[text] if text in self._indices else self._add(text) for text in texts], np.int64)

    def take_over(self, source: Info) -> dict[int, int]:
        """Adds all tasks of a dataset that is copied, and returns the new number of each."""
        is_first, numbers = not self.texts, {}
        for index, text in sorted(source.tasks.items()):
            if self.texts.get(index) == text:
                numbers[index] = index
            else:
                numbers[index] = self._add(text) if is_first or text not in self._indices else self._indices[text]
            self._details[numbers[index]] = source.task_details.get(index, {}) | self._details.get(numbers[index], {})
        return numbers

    def _add(self, text: str) -> int:
        require_utf8("task", [text])
        index, self._next_index = self._next_index, self._next_index + 1
        self.texts[index] = text
        self._indices.setdefault(text, index)
        return index

    def write(self, file: Path) -> None:
        # LeRobot reads the texts as a pandas index. Without this metadata it silently takes the row numbers for them.
        types = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
        described = [
            {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
            for name, pandas_type, numpy_type in types
        ]
        metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": described})}
        columns: dict[str, Any] = {"task_index": list(self.texts), "task": list(self.texts.values())}
        for name in dict.fromkeys(name for details in self._details.values() for name in details):
            columns[name] = [self._details.get(index, {}).get(name) for index in self.texts]
        table = import_optional("pyarrow", "lerobot").table(columns).replace_schema_metadata(metadata)
        import_optional("pyarrow.parquet", "lerobot").write_table(table, file)


def has_several_splits(info: Mapping[str, Any]) -> bool:
    """A single split is all episodes, whatever it says. Recorders often fail to bring it up to date."""
    return len(split_names(info)) > 1


def split_names(info: Mapping[str, Any]) -> list[str]:
    splits = info.get("splits")
    return list(splits) if isinstance(splits, Mapping) and splits else ["train"]


def last_file_number(root: Path, template: str) -> FileNumber | None:
    """That of the last file with such a name. It lists only the last chunk's folder."""
    folder = (root / template.format(chunk_index=0, file_index=0)).parent.parent
    for chunk in sorted(_numbers_in(folder, r"chunk-(\d{3,18})"), reverse=True):
        if files := _numbers_in(folder / f"chunk-{chunk:03d}", rf"file-(\d{{3,18}})\{Path(template).suffix}"):
            return FileNumber(chunk, max(files))
    return None


def _numbers_in(folder: Path, pattern: str) -> list[int]:
    names = "\n".join(os.listdir(folder)) if folder.is_dir() else ""
    return list(map(int, re.findall(f"^{pattern}$", names, re.MULTILINE)))


def _video_template(camera: str) -> str:
    if any(part in ("", ".", "..") or "\0" in part for part in camera.split("/")):
        raise ValueError(f"the camera {camera!r} cannot name a folder; leave it out with keys=")
    return VIDEO.replace("{video_key}", camera.replace("{", "{{").replace("}", "}}"))


def _schema_of(root: Path, template: str, number: FileNumber | None) -> Any:
    parquet = import_optional("pyarrow.parquet", "lerobot")
    return parquet.read_schema(root / template.format(**number._asdict())) if number else None


def _is_full(writer: Any) -> bool:
    return not isinstance(writer, WholeVideo) and writer.path.exists() and writer.path.stat().st_size > FILE_MB << 20


def _is_optional(column: str) -> bool:
    """Whether a column of meta/episodes may be left out where the dataset's earlier files have no place for it."""
    return column.startswith(("stats/", "meta/episodes/")) or column in ("tasks", LONGEST_LENGTH)
