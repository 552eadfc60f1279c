"""`write_lerobot` writes steps as a LeRobot dataset, v3.0."""

import json
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ...core.checks import check_float
from ...core.files import PathLike, as_path, import_optional, new_folder
from ...core.layout import NUMPY_DTYPES, Key, as_tensor, key_path, to_tensordict
from ...core.steps import next_key
from ...core.user_code import call_without_grad
from ..base_reader import Episode
from ..episode_sorter import EpisodeSorter
from ..images import encode_png
from ..round_trip_notes import Column, Notes
from .metadata import FINAL_OBS, INDEX_FEATURES, INFO, NOTES, OUTCOME_KEYS, TASKS
from .parquet import ParquetAppender, column_from_numpy
from .stats import ImageStats, NumberStats
from .video import CODECS, Codec, VideoEncoder

DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"

FILE_MB = 100  # New files are started once one of the current files is larger than this,
FILE_EPISODES = 1000  # or once they hold this many episodes.
CHUNK_FILES = 1000  # The files in one chunk folder.

_OUTCOME_NAMES: dict[Key, str] = {key: name for name, key in OUTCOME_KEYS.items()}

Task = str | Callable[[TensorDictBase], str]


def write_lerobot(
    steps: Any,
    path: PathLike,
    *,
    fps: float,
    task: Task,
    video: bool | str = False,
    robot_type: str | None = None,
    partial: bool = True,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a LeRobot dataset, which `read_lerobot` reads back without loss.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its envs may be interleaved.
        path: The folder to create.
        fps: The number of steps a second.
        task: The text of every step's task, or a function that is given one row and returns its task.
        video: False stores images as PNG, and True as lossless H.264. "h264" and "av1" are smaller, and lossy.
        robot_type: The name of the robot, for the metadata.
        partial: Whether to keep episodes that lack their start or their end.
        overwrite: Whether to replace a dataset that is at `path`. That happens once the new one is complete.
        progress: Whether to show a progress bar. By default it shows once the work has taken 2 s.
    """
    import_optional("pyarrow.parquet", "lerobot")
    root = as_path("path", path)
    frame_rate = Fraction(check_float("fps", fps, 1e-3, 1e4)).limit_denominator(1001)
    if not (isinstance(task, str) or callable(task)):
        raise TypeError(f"task must be a string, or a function of a step that returns one, not {task!r}")
    if video not in (False, True, "h264", "av1"):
        raise ValueError(f"video must be False, True, 'h264' or 'av1', not {video!r}")
    if video == "av1" and frame_rate > 240:
        raise ValueError(f"video='av1' takes an fps of at most 240, not {fps}; pass video='h264'")
    if not isinstance(robot_type, str | None):
        raise TypeError(f"robot_type must be a string, not {robot_type!r}")
    codec = None
    if video:
        codec = CODECS[video if isinstance(video, str) else "lossless"]

    with new_folder(root, overwrite) as draft:
        with ExitStack() as open_files:
            sorter = EpisodeSorter("write_lerobot", steps, ["obs", "pixels"], partial, progress)
            writer = _Writer(draft, open_files, sorter, frame_rate, codec)
            for episode in sorter:
                writer.add(episode, _task_of_each_step(episode, task))
        writer.write_metadata(robot_type)
    return root


def _task_of_each_step(episode: Episode, task: Task) -> list[str]:
    if isinstance(task, str):
        return [task] * episode.length
    rows = to_tensordict({key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}, (episode.length,))
    texts = [call_without_grad("task", task, row) for row in rows.unbind(0)]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"task must return a string, not {text!r}")
    return texts


# From the stream's keys to LeRobot's features


def _is_camera(column: Column) -> bool:
    dtype, shape = column.field
    return dtype is torch.uint8 and len(shape) == 3 and (column.chw or shape[2] == 3)


def _observation_parts(column: Column) -> list[str]:
    """Returns the parts of an observation's name: `obs` is observation.state, or observation.images.image."""
    parts = list(key_path(column.key))
    if parts[0] == "obs":
        parts = parts[1:] or ["image" if _is_camera(column) else "state"]
    is_named_as_camera = parts[0] == "images" or (parts == ["image"] and column.key != "obs")
    if _is_camera(column) and not is_named_as_camera:
        return ["observation", "images", *parts]
    return ["observation", *parts]


def _feature_name(column: Column, is_observation: bool) -> str:
    """Returns the name that LeRobot would give the key. Another key may already have it."""
    parts = list(key_path(column.key))
    if is_observation:
        parts = _observation_parts(column)
    elif parts[0].startswith("next_"):
        parts = ["next", parts[0].removeprefix("next_"), *parts[1:]]
    name = re.sub(r"[^\w.-]", "_", ".".join(parts))
    if not is_observation and name.startswith(("observation", ".")):
        return f"extra.{name}"
    return name


def _plan_columns(sorter: EpisodeSorter) -> list[Column]:
    """Gives each key of the stream a feature name of its own."""
    columns: list[Column] = []
    taken = {*INDEX_FEATURES, "", "task", *OUTCOME_KEYS}
    for key in sorter.stored_keys():
        if key == "task_index":  # The tasks are numbered anew.
            continue
        field = sorter.layout.fields[key]
        chw = field.dtype is torch.uint8 and len(field.shape) == 3 and field.shape[0] == 3 and field.shape[2] != 3
        column = Column(key, key, field, chw)
        if key in _OUTCOME_NAMES:
            name = _OUTCOME_NAMES[key]
        else:
            name = _feature_name(column, is_observation=key in sorter.obs_keys)
            while name in taken:
                name += "_"
        taken.add(name)
        columns.append(column._replace(name=name))
    return columns


def _in_stored_shape(column: Column, values: np.ndarray) -> np.ndarray:
    """Reshapes rows for LeRobot, which has no vectors of one entry, at most five dimensions, and channels last."""
    shape = column.field.shape
    if shape == (1,) or len(shape) > 5:
        return values.reshape(len(values), -1) if math.prod(shape) > 1 else values.reshape(len(values))
    return values.transpose(0, 2, 3, 1) if column.chw else values


def _describe_feature(column: Column, frame_rate: Fraction, codec: Codec | None) -> dict[str, Any]:
    """Returns the column's entry under "features" in info.json."""
    dtype = NUMPY_DTYPES.get(column.field.dtype, np.dtype(np.float32))
    shape = list(_in_stored_shape(column, np.empty((1, *column.field.shape), dtype)).shape[1:])
    if not _is_camera(column):
        return {"dtype": dtype.name, "shape": shape or [1], "names": None}
    feature = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    if codec is None:
        return feature
    height, width, _ = shape
    if codec.pixel_format == "yuv420p" and (height % 2 or width % 2 or min(height, width) < 16):
        raise ValueError(f"lossy video needs even sizes from 16, but {column.key!r} is {shape}; pass video=True")
    info = {
        "video.height": height,
        "video.width": width,
        "video.codec": codec.name,
        "video.fps": _as_json_number(frame_rate),
        "video.channels": 3,
        "video.pix_fmt": "gbrp" if codec.pixel_format == "rgb24" else codec.pixel_format,
        "has_audio": False,
        "is_depth_map": False,
    }
    return feature | {"dtype": "video", "info": info}


def _as_json_number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)


# Writing


class _Writer:
    """Appends episodes to a dataset's files.

    An episode's data, final observations, videos and metadata all lie in files with the same number.
    """

    def __init__(
        self, root: Path, open_files: ExitStack, sorter: EpisodeSorter, frame_rate: Fraction, codec: Codec | None
    ) -> None:
        self._root = root
        self._open_files = open_files
        self._obs_keys = sorter.obs_keys
        self._frame_rate = frame_rate
        self._codec = codec
        self._notes = Notes(_plan_columns(sorter))
        self._columns = {str(column.name): column for column in self._notes.columns}
        self._cameras = [name for name, column in self._columns.items() if _is_camera(column)]
        self._features = {name: _describe_feature(column, frame_rate, codec) for name, column in self._columns.items()}
        for name in INDEX_FEATURES:
            self._features[name] = {"dtype": "float32" if name == "timestamp" else "int64", "shape": [1], "names": None}
        self._stats = {name: ImageStats() if name in self._cameras else NumberStats() for name in self._features}
        self._task_indices: dict[str, int] = {}
        self._episode_count = 0
        self._frame_count = 0
        self._file_count = 0
        self._episodes_in_files = 0  # In the current files.
        self._current_files: list[Path] = []

    def _needs_new_files(self) -> bool:
        if not self._current_files or self._episodes_in_files == FILE_EPISODES:
            return True
        return any(file.exists() and file.stat().st_size > FILE_MB << 20 for file in self._current_files)

    def _start_new_files(self) -> None:
        self._open_files.close()
        chunk_index, file_index = divmod(self._file_count, CHUNK_FILES)
        self._file_indices = {"chunk_index": chunk_index, "file_index": file_index}
        self._file_count += 1
        self._episodes_in_files = 0
        self._current_files = []
        self._data_table = self._new_table(DATA)
        self._final_obs_table = self._new_table(FINAL_OBS)
        self._episodes_table = self._new_table(EPISODES)
        self._encoders: dict[str, VideoEncoder] = {}
        if self._codec is not None:
            for camera in self._cameras:
                height, width, _ = self._features[camera]["shape"]
                file = self._new_path(VIDEO, video_key=camera)
                self._encoders[camera] = VideoEncoder(file, self._codec, self._frame_rate, height, width)
                self._open_files.callback(self._encoders[camera].close)

    def _new_path(self, template: str, **values: str) -> Path:
        file = self._root / template.format(**values, **self._file_indices)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._current_files.append(file)
        return file

    def _new_table(self, template: str) -> ParquetAppender:
        table = ParquetAppender(self._new_path(template))
        self._open_files.callback(table.close)
        return table

    def _arrow_column(self, name: str, values: np.ndarray) -> Any:
        if name not in self._cameras:
            return column_from_numpy(values)
        pa = import_optional("pyarrow", "lerobot")
        image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        return pa.array([{"bytes": encode_png(frame), "path": None} for frame in values], image_type)

    def add(self, episode: Episode, tasks: list[str]) -> None:
        """Writes one episode. `tasks` has the text of each step's task."""
        if self._needs_new_files():
            self._start_new_files()
        leaves = self._notes.record_episode(self._episode_count, episode)
        values = {name: _in_stored_shape(column, leaves[column.key]) for name, column in self._columns.items()}
        values |= self._index_columns(tasks)
        in_table = {name: rows for name, rows in values.items() if name not in self._encoders}
        self._data_table.add({name: self._arrow_column(name, rows) for name, rows in in_table.items()})
        self._add_final_obs(leaves)

        entry = self._episode_entry(tasks) | self._add_videos(values) | self._add_stats(values)
        self._episodes_table.add({name: [value] for name, value in entry.items()})
        self._episode_count += 1
        self._frame_count += episode.length
        self._episodes_in_files += 1

    def _index_columns(self, tasks: list[str]) -> dict[str, np.ndarray]:
        frames = np.arange(len(tasks))
        return {
            "timestamp": (frames / float(self._frame_rate)).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(len(tasks), self._episode_count),
            "index": self._frame_count + frames,
            "task_index": np.array([self._task_indices.setdefault(text, len(self._task_indices)) for text in tasks]),
        }

    def _add_final_obs(self, leaves: dict[Key, np.ndarray]) -> None:
        row = {
            name: _in_stored_shape(column, leaves[next_key(column.key)][-1:])
            for name, column in self._columns.items()
            if column.key in self._obs_keys
        }
        row["episode_index"] = np.array([self._episode_count])
        self._final_obs_table.add({name: self._arrow_column(name, values) for name, values in row.items()})

    def _episode_entry(self, tasks: list[str]) -> dict[str, Any]:
        """Returns the columns of meta/episodes that say where the episode lies."""
        entry = {
            "episode_index": self._episode_count,
            "tasks": list(dict.fromkeys(tasks)),
            "length": len(tasks),
            "dataset_from_index": self._frame_count,
            "dataset_to_index": self._frame_count + len(tasks),
        }
        for prefix in ("data", "meta/episodes", *(f"videos/{camera}" for camera in self._encoders)):
            entry |= {f"{prefix}/{name}": index for name, index in self._file_indices.items()}
        return entry

    def _add_videos(self, values: dict[str, np.ndarray]) -> dict[str, float]:
        """Encodes the episode's frames, and returns their times as columns of meta/episodes."""
        times = {}
        for camera, encoder in self._encoders.items():
            times[f"videos/{camera}/from_timestamp"] = float(encoder.frame_count / self._frame_rate)
            encoder.write(values[camera])
            times[f"videos/{camera}/to_timestamp"] = float(encoder.frame_count / self._frame_rate)
        return times

    def _add_stats(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        """Adds the episode to the dataset's statistics, and returns its own as columns of meta/episodes."""
        columns = {}
        with np.errstate(all="ignore"):
            for name, stats in self._stats.items():
                for statistic, value in stats.add(values[name]).items():
                    columns[f"stats/{name}/{statistic}"] = value.tolist()
        return columns

    def _write_tasks(self) -> None:
        # LeRobot reads the texts as a pandas index. Without this metadata it silently takes the row numbers for them.
        types = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
        columns = [
            {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
            for name, pandas_type, numpy_type in types
        ]
        metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
        tasks = {"task_index": list(self._task_indices.values()), "task": list(self._task_indices)}
        table = import_optional("pyarrow", "lerobot").table(tasks).replace_schema_metadata(metadata)
        import_optional("pyarrow.parquet", "lerobot").write_table(table, self._root / TASKS)

    def write_metadata(self, robot_type: str | None) -> None:
        """Completes the dataset. info.json comes last, since that is what makes a folder a dataset."""
        self._write_tasks()
        totals = {}
        with np.errstate(all="ignore"):
            for name, stats in self._stats.items():
                totals[name] = {statistic: value.tolist() for statistic, value in stats.total().items()}
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "fps": _as_json_number(self._frame_rate),
            "total_episodes": self._episode_count,
            "total_frames": self._frame_count,
            "total_tasks": len(self._task_indices),
            "chunks_size": CHUNK_FILES,
            "data_files_size_in_mb": FILE_MB,
            "video_files_size_in_mb": FILE_MB,
            "splits": {"train": f"0:{self._episode_count}"},
            "data_path": DATA,
            "video_path": VIDEO if self._encoders else None,
            "features": self._features,
        }
        (self._root / "meta/stats.json").write_text(json.dumps(totals), "utf-8")
        (self._root / NOTES).write_text(json.dumps(self._notes.to_json()), "utf-8")
        (self._root / INFO).write_text(json.dumps(info, indent=2), "utf-8")
