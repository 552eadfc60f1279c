"""NewFiles: adds episodes to a LeRobot dataset, v3.0, in files of their own."""

import json
import re
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import import_optional
from ..round_trip_notes import Notes
from ..statistics import Stats, merge_stats
from .metadata import DATA, EPISODES, FINAL_OBS, INFO, NOTES, STATS, TASKS, VIDEO, Metadata
from .parquet import ParquetAppender, column_from_numpy
from .stats import ImageStats, NumberStats
from .stored_stats import dataset_stats
from .video_writers import Clip, Codec, VideoCopier, VideoEncoder

FILE_MB = 100  # New files are started once one of the current files is larger than this,
FILE_EPISODES = 1000  # or once they hold this many episodes.
CHUNK_FILES = 1000  # The files in one chunk folder.


class NewEpisode(NamedTuple):
    """All of an episode by feature, but for the index columns."""

    tasks: list[str]  # The text of each step's task.
    columns: dict[str, Any]  # Arrow columns. `timestamp` may be among them.
    videos: dict[str, np.ndarray | Clip]
    final_obs: dict[str, Any]  # Arrow columns of one row, if the dataset has our notes.
    values: dict[str, np.ndarray]  # The numbers and frames from which statistics are worked out.
    stats: dict[str, Stats]  # Those that are known already.


class NewFiles:
    """An episode's data, final observations, videos and metadata all lie in files with the same number.

    Args:
        info: The entries of info.json that do not count episodes: `features`, `fps`, `robot_type` and any others.
        codecs: For each camera whose frames are encoded.
        old: The dataset that is appended to, whose files lie under `root` too.
    """

    def __init__(
        self, root: Path, info: dict[str, Any], notes: Notes | None, codecs: dict[str, Codec], old: Metadata | None
    ) -> None:
        self.notes, self.features = notes, info["features"]
        self.frame_rate = Fraction(info["fps"]).limit_denominator(1001)
        self.episode_count = len(old.entries) if old else 0
        self.total_stats: dict[str, Stats] = {}  # Any that are set here are stored in place of the episodes'.
        self._root, self._info, self._codecs = root, info, codecs
        self._frame_count = sum(entry.length for entry in old.entries.values()) if old else 0
        self._task_indices = {text: index for index, text in old.tasks.items()} if old else {}
        self._running_stats: dict[str, NumberStats | ImageStats] = {}
        self._known_stats = {name: [stats] for name, stats in dataset_stats(old).items()} if old else {}
        self._chunk_files = int(info.get("chunks_size", CHUNK_FILES))
        numbers = [re.findall(r"chunk-(\d+)/file-(\d+)\.", file.as_posix()) for file in root.glob("*/**/file-*.*")]
        self._file_count = max(
            (int(c) * self._chunk_files + int(f) + 1 for each in numbers for c, f in each), default=0
        )
        self._schemas = {template: _schema_of(root, template) for template in (DATA, FINAL_OBS, EPISODES)}
        self._open_files = ExitStack()
        self._current_files: list[Path] = []
        self._episodes_in_files = 0

    def close(self) -> None:
        self._open_files.close()

    def add(self, episode: NewEpisode) -> None:
        if self._needs_new_files(episode):
            self._start_new_files(episode)
        indices = self._index_columns(episode.tasks)
        columns = {name: column_from_numpy(values) for name, values in indices.items()} | episode.columns
        self._tables[DATA].add({name: columns[name] for name in self.features if name in columns})
        if self.notes:
            self._tables[FINAL_OBS].add(episode.final_obs | {"episode_index": [self.episode_count]})

        length = len(episode.tasks)
        entry = {"episode_index": self.episode_count, "tasks": list(dict.fromkeys(episode.tasks)), "length": length}
        entry |= {"dataset_from_index": self._frame_count, "dataset_to_index": self._frame_count + length}
        for prefix in ("data", "meta/episodes", *(f"videos/{camera}" for camera in episode.videos)):
            entry |= {f"{prefix}/{name}": index for name, index in self._file_indices.items()}
        for camera, frames in episode.videos.items():
            start = self._videos[camera].write(frames)
            entry[f"videos/{camera}/from_timestamp"] = start
            entry[f"videos/{camera}/to_timestamp"] = start + float(length / self.frame_rate)
        entry |= self._add_stats(indices | episode.values, episode.stats)
        self._tables[EPISODES].add({name: [value] for name, value in entry.items()})
        self.episode_count += 1
        self._frame_count += length
        self._episodes_in_files += 1

    def _needs_new_files(self, episode: NewEpisode) -> bool:
        if not self._current_files or self._episodes_in_files == FILE_EPISODES:
            return True
        clips = {camera: clip for camera, clip in episode.videos.items() if isinstance(clip, Clip)}
        if any(clip.index.kind != self._videos[camera].kind for camera, clip in clips.items()):
            return True
        return any(file.exists() and file.stat().st_size > FILE_MB << 20 for file in self._current_files)

    def _start_new_files(self, episode: NewEpisode) -> None:
        self._open_files.close()
        chunk_index, file_index = divmod(self._file_count, self._chunk_files)
        self._file_indices = {"chunk_index": chunk_index, "file_index": file_index}
        self._file_count += 1
        self._episodes_in_files, self._current_files = 0, []
        self._tables: dict[str, ParquetAppender] = {}
        for template in (DATA, EPISODES, FINAL_OBS) if self.notes else (DATA, EPISODES):
            schema = self._schemas[template] or _schema_of(self._root, template)
            self._tables[template] = ParquetAppender(self._new_path(template), schema)
            self._open_files.callback(self._tables[template].close)
        self._videos: dict[str, Any] = {}
        for camera, frames in episode.videos.items():
            file = self._new_path(VIDEO, video_key=camera)
            if isinstance(frames, Clip):
                self._videos[camera] = VideoCopier(file, frames.index, self.frame_rate)
            else:
                self._videos[camera] = VideoEncoder(file, self._codecs[camera], self.frame_rate, *frames.shape[1:3])
            self._open_files.callback(self._videos[camera].close)

    def _new_path(self, template: str, **values: str) -> Path:
        if any(part in ("", ".", "..") or "\0" in part for value in values.values() for part in value.split("/")):
            raise ValueError(f"the camera {values['video_key']!r} cannot name a folder; leave it out with keys=")
        file = self._root / template.format(**values, **self._file_indices)
        if not file.resolve().is_relative_to(self._root):
            raise ValueError(
                f"{file.parent.relative_to(self._root)} is a link to outside the dataset; append to a copy"
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        self._current_files.append(file)
        return file

    def _index_columns(self, tasks: list[str]) -> dict[str, np.ndarray]:
        frames, indices = np.arange(len(tasks)), self._task_indices
        for text in dict.fromkeys(tasks):
            indices.setdefault(text, max(indices.values(), default=-1) + 1)
        return {
            "timestamp": (frames / float(self.frame_rate)).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(len(tasks), self.episode_count),
            "index": self._frame_count + frames,
            "task_index": np.array([indices[text] for text in tasks]),
        }

    def _add_stats(self, values: dict[str, np.ndarray], known: dict[str, Stats]) -> dict[str, Any]:
        """Adds the episode to the dataset's statistics, and returns its own as columns of meta/episodes."""
        by_feature = dict(known)
        for name, stats in known.items():
            self._known_stats.setdefault(name, []).append(stats)
        for name, rows in values.items():
            if name in self.features:
                if name not in self._running_stats:
                    is_camera = self.features[name]["dtype"] in ("image", "video")
                    self._running_stats[name] = ImageStats() if is_camera else NumberStats()
                with np.errstate(all="ignore"):
                    by_feature[name] = self._running_stats[name].add(rows)
        return {f"stats/{name}/{s}": value.tolist() for name, stats in by_feature.items() for s, value in stats.items()}

    def _write_tasks(self) -> None:
        # LeRobot reads the texts as a pandas index. Without this metadata it silently takes the row numbers for them.
        types = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
        columns = [
            {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
            for name, pandas_type, numpy_type in types
        ]
        metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
        by_index = dict(sorted((index, text) for text, index in self._task_indices.items()))
        tasks = {"task_index": list(by_index), "task": list(by_index.values())}
        table = import_optional("pyarrow", "lerobot").table(tasks).replace_schema_metadata(metadata)
        import_optional("pyarrow.parquet", "lerobot").write_table(table, self._replaced(TASKS))

    def _replaced(self, name: str) -> Path:
        """A file that is there may be a hard link to the old dataset's, and must not be written into."""
        (self._root / name).unlink(missing_ok=True)
        return self._root / name

    def write_metadata(self) -> None:
        """Completes the dataset. info.json comes last, since that is what makes a folder a dataset."""
        self._write_tasks()
        totals = {}
        with np.errstate(all="ignore"):
            for name in self.features:
                running = [self._running_stats[name].total()] if name in self._running_stats else []
                parts = [*running, *self._known_stats.get(name, ())]
                if parts:
                    stats = self.total_stats.get(name) or (parts[0] if len(parts) == 1 else merge_stats(parts))
                    totals[name] = {statistic: value.tolist() for statistic, value in stats.items()}
        has_video = any(feature["dtype"] == "video" for feature in self.features.values())
        info = {"codebase_version": "v3.0", "data_files_size_in_mb": FILE_MB, "video_files_size_in_mb": FILE_MB}
        info |= self._info | {
            "total_episodes": self.episode_count,
            "total_frames": self._frame_count,
            "total_tasks": len(self._task_indices),
            "chunks_size": self._chunk_files,
            "splits": {"train": f"0:{self.episode_count}"},
            "data_path": DATA,
            "video_path": VIDEO if has_video else None,
        }
        self._replaced(STATS).write_text(json.dumps(totals), "utf-8")
        if self.notes:
            self._replaced(NOTES).write_text(json.dumps(self.notes.to_json()), "utf-8")
        self._replaced(INFO).write_text(json.dumps(info, indent=2), "utf-8")


def _schema_of(root: Path, template: str) -> Any:
    """The schema of the files of this kind that are there, if any. LeRobot needs all to have the same."""
    file = min(root.glob(re.sub(r"\{.*?\}", "*", template)), default=None)
    return file and import_optional("pyarrow.parquet", "lerobot").read_schema(file)
