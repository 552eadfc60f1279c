"""write_lerobot: steps as a LeRobot dataset, v3.0."""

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

from ...core.checks import check_float
from ...core.files import PathLike, as_path, import_optional, new_folder
from ...core.layout import NUMPY_DTYPES, Key, as_tensor, key_path, to_tensordict
from ...core.models import call_without_grad
from ...core.steps import next_key
from ..base_reader import Episode
from ..episode_sorter import Sorter
from ..images import encode_png
from ..round_trip_notes import Column, Notes
from .metadata import BOOKKEEPING, FINALS, INFO, NOTES, OUTCOMES, TASKS
from .parquet import Tables, from_numpy
from .stats import ImageStats, NumberStats
from .video import CODECS, Codec, Encoder

DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
FILE_MB, FILE_EPISODES, CHUNK_FILES = 100, 1000, 1000  # When all files of an episode give way to new ones.
_NAMES: dict[Key, str] = {key: name for name, key in OUTCOMES.items()}


def write_lerobot(
    steps: Any,
    path: PathLike,
    *,
    fps: float,
    task: str | Callable[[Any], str],
    video: bool | str = False,
    robot_type: str | None = None,
    partial: bool = True,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a LeRobot dataset, which `read_lerobot` gives back without loss.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its lanes may be interleaved.
        path: The new folder.
        fps: Steps a second.
        task: The text of every step's task, or a function that is given one row and returns it.
        video: False stores images as PNG, and True as lossless H.264. "h264" and "av1" are smaller, and lossy.
        robot_type: For the metadata.
        partial: Keeps episodes that lack their start or their end.
        overwrite: Replaces a dataset that is at `path`, once the new one is complete.
        progress: Whether to show a bar. By default it shows once the work has taken 2 s.
    """
    import_optional("pyarrow.parquet", "lerobot")
    where, rate = as_path("path", path), Fraction(check_float("fps", fps, 1e-3, 1e4)).limit_denominator(1001)
    if not (isinstance(task, str) or callable(task)):
        raise TypeError(f"task must be a string, or a function of a step that returns one, not {task!r}")
    if video not in (False, True, "h264", "av1"):
        raise ValueError(f"video must be False, True, 'h264' or 'av1', not {video!r}")
    if video == "av1" and rate > 240:
        raise ValueError(f"video='av1' takes an fps of at most 240, not {fps}; pass video='h264'")
    if not isinstance(robot_type, str | None):
        raise TypeError(f"robot_type must be a string, not {robot_type!r}")
    codec = CODECS[video if isinstance(video, str) else "lossless"] if video else None
    with new_folder(where, overwrite) as draft, ExitStack() as files:
        writer = _Writer(
            draft, files, Sorter("write_lerobot", steps, ["obs", "pixels"], partial, progress), rate, codec
        )
        for episode in writer.sorter:
            writer.add(episode, task)
        files.close()
        writer.finish(robot_type)
    return where


def _is_image(column: Column) -> bool:
    dtype, shape = column.field
    return dtype is torch.uint8 and len(shape) == 3 and (column.chw or shape[2] == 3)


def _columns(sorter: Sorter) -> list[Column]:
    columns: list[Column] = []
    for key, field in sorter.layout.fields.items():
        if key == "task_index" or key in map(next_key, sorter.chained):
            continue
        chw = field.dtype is torch.uint8 and len(field.shape) == 3 and field.shape[0] == 3 != field.shape[2]
        column, parts = Column(key, key, field, chw), list(key_path(key))
        if key in sorter.chained:
            parts = parts[parts[0] == "obs" :] or ["image" if _is_image(column) else "state"]
            named = parts[0] == "images" or (parts == ["image"] and key != "obs")
            parts = ["observation", *["images"] * (_is_image(column) and not named), *parts]
        elif parts[0].startswith("next_"):
            parts[:1] = "next", parts[0].removeprefix("next_")
        name = _NAMES.get(key) or re.sub(r"[^\w.-]", "_", ".".join(parts))
        name = f"extra.{name}" if key not in sorter.chained and name.startswith(("observation", ".")) else name
        taken = (*BOOKKEEPING, "", "task", *_NAMES.values(), *(other.name for other in columns))
        while key not in _NAMES and name in taken:
            name += "_"
        columns.append(column._replace(name=name))
    return columns


def _stored(column: Column, values: np.ndarray) -> np.ndarray:
    """LeRobot has no vectors of one entry, and no more than five dimensions."""
    if column.field.shape == (1,) or len(column.field.shape) > 5:
        return values.reshape(len(values), *[-1] * (math.prod(column.field.shape) > 1))
    return values.transpose(0, 2, 3, 1) if column.chw else values


class _Writer:
    """An episode's data, final observations, videos and metadata lie in files with one number."""

    def __init__(self, root: Path, files: ExitStack, sorter: Sorter, rate: Fraction, codec: Codec | None) -> None:
        self._root, self._files, self.sorter, self._rate, self._codec = root, files, sorter, rate, codec
        self._notes = Notes(_columns(sorter))
        self._features = {str(column.name): self._feature(column) for column in self._notes.columns}
        for name in BOOKKEEPING:
            self._features[name] = {"dtype": "float32" if name == "timestamp" else "int64", "shape": [1], "names": None}
        self._images = [str(column.name) for column in self._notes.columns if _is_image(column)]
        self._stats = {name: ImageStats() if name in self._images else NumberStats() for name in self._features}
        self._tasks: dict[str, int] = {}
        self._episodes = self._frames = self._file_count = self._held = 0
        self._paths: list[Path] = []

    def _feature(self, column: Column) -> dict[str, Any]:
        dtype = NUMPY_DTYPES.get(column.field.dtype, np.dtype(np.float32))
        shape = list(_stored(column, np.empty((1, *column.field.shape), dtype)).shape[1:])
        if not _is_image(column):
            return {"dtype": dtype.name, "shape": shape or [1], "names": None}
        feature = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
        if (codec := self._codec) is None:
            return feature
        if codec.pixels == "yuv420p" and (shape[0] % 2 or shape[1] % 2 or min(shape[:2]) < 16):
            raise ValueError(f"lossy video needs even sizes from 16, but {column.key!r} is {shape}; pass video=True")
        facts = {"height": shape[0], "width": shape[1], "codec": codec.name, "fps": _number(self._rate), "channels": 3}
        facts["pix_fmt"] = "gbrp" if codec.pixels == "rgb24" else codec.pixels
        info = {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False, "is_depth_map": False}
        return feature | {"dtype": "video", "info": info}

    def _new(self, template: str, **values: Any) -> Path:
        file = self._root / template.format(**values)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._paths.append(file)
        return file

    def _next_files(self) -> None:
        self._files.close()
        self._place = dict(zip(("chunk_index", "file_index"), divmod(self._file_count, CHUNK_FILES)))
        self._file_count, self._held, self._paths = self._file_count + 1, 0, []
        self._data, self._finals, self._meta = tables = [
            Tables(self._new(template, **self._place)) for template in (DATA, FINALS, EPISODES)
        ]
        for each in tables:
            self._files.callback(each.close)
        self._encoders: dict[str, Encoder] = {}
        for name in self._images:
            if self._codec is not None:
                file, size = self._new(VIDEO, video_key=name, **self._place), self._features[name]["shape"][:2]
                self._encoders[name] = encoder = Encoder(file, self._codec, self._rate, *size)
                self._files.callback(encoder.close)

    def _column(self, name: str, values: np.ndarray) -> Any:
        if name not in self._images:
            return from_numpy(values)
        pa = import_optional("pyarrow", "lerobot")
        cell = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        return pa.array([{"bytes": encode_png(frame), "path": None} for frame in values], cell)

    def _texts(self, episode: Episode, task: str | Callable[[Any], str]) -> list[str]:
        if isinstance(task, str):
            return [task] * episode.length
        rows = to_tensordict({key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}, (episode.length,))
        texts = [call_without_grad("task", task, row) for row in rows.unbind(0)]
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"task must return a string, not {text!r}")
        return texts

    def add(self, episode: Episode, task: str | Callable[[Any], str]) -> None:
        sizes = [file.stat().st_size for file in self._paths if file.exists()]
        if not self._paths or self._held == FILE_EPISODES or max(sizes, default=0) > FILE_MB << 20:
            self._next_files()
        number, length, texts = self._episodes, episode.length, self._texts(episode, task)
        leaves, time = self._notes.take(number, episode), np.arange(length)
        values = {str(column.name): _stored(column, leaves[column.key]) for column in self._notes.columns}
        values["timestamp"] = (time / float(self._rate)).astype(np.float32)
        values |= {"frame_index": time, "episode_index": np.full(length, number), "index": self._frames + time}
        values["task_index"] = np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])
        finals = {
            str(column.name): _stored(column, leaves[next_key(column.key)][-1:])
            for column in self._notes.columns
            if column.key in self.sorter.chained
        }
        finals["episode_index"] = np.array([number])
        self._data.add({name: self._column(name, each) for name, each in values.items() if name not in self._encoders})
        self._finals.add({name: self._column(name, each) for name, each in finals.items()})

        row = {"episode_index": number, "tasks": list(dict.fromkeys(texts)), "length": length}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        for prefix in ("data", "meta/episodes", *(f"videos/{name}" for name in self._encoders)):
            row |= {f"{prefix}/{name}": index for name, index in self._place.items()}
        for name, encoder in self._encoders.items():
            row[f"videos/{name}/from_timestamp"] = float(encoder.frames / self._rate)
            encoder.write(values[name])
            row[f"videos/{name}/to_timestamp"] = float(encoder.frames / self._rate)
        with np.errstate(all="ignore"):
            for name, stats in self._stats.items():
                row |= {f"stats/{name}/{stat}": each.tolist() for stat, each in stats.add(values[name]).items()}
        self._meta.add({name: [value] for name, value in row.items()})
        self._episodes, self._frames, self._held = number + 1, self._frames + length, self._held + 1

    def finish(self, robot_type: str | None) -> None:
        """Writes info.json last, since that makes a folder a dataset."""
        pa, root = import_optional("pyarrow", "lerobot"), self._root
        # LeRobot reads the texts as a pandas index. Without this it silently takes the row numbers for them.
        kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
        columns = [
            {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": twin, "metadata": None}
            for name, (kind, twin) in kinds.items()
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        import_optional("pyarrow.parquet", "lerobot").write_table(
            tasks.replace_schema_metadata({"pandas": pandas}), root / TASKS
        )
        with np.errstate(all="ignore"):
            stats = {name: {k: v.tolist() for k, v in each.total().items()} for name, each in self._stats.items()}
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "fps": _number(self._rate),
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": CHUNK_FILES,
            "data_files_size_in_mb": FILE_MB,
            "video_files_size_in_mb": FILE_MB,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": DATA,
            "video_path": VIDEO if self._encoders else None,
            "features": self._features,
        }
        for name, value in (("meta/stats.json", stats), (NOTES, self._notes.to_json()), (INFO, info)):
            (root / name).write_text(json.dumps(value, indent=2 if name == INFO else None), "utf-8")


def _number(rate: Fraction) -> float:
    return int(rate) if rate.denominator == 1 else float(rate)
