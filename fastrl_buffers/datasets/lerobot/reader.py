"""`read_lerobot` reads LeRobot datasets, v2.1 and v3.0."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ...core.checks import check_keys
from ...core.files import BadFile, PathLike, as_path, import_optional, reading, require_file
from ...core.layout import Key, key_of, keys_under
from ...core.steps import FLAGS, IDS, next_key
from ...system.escaping import errors_escaped
from ..base_reader import Dataset, Episode
from ..images import open_image
from ..wrong_format import wrong_format_error
from .metadata import INDEX_FEATURES, NOTES, OUTCOME_KEYS, EpisodeEntry, Feature, Metadata
from .parquet import ParquetCursor, column_to_numpy
from .video import VideoDecoder, declared_channels

PIECE_BYTES = 16 << 20  # The frames in one item. Arrays of this size reuse their memory; larger ones take new pages.
_SPARE_FRAMES = 2  # A camera may stop a moment after the rest of the recording.
_MOST_EPISODES_LISTED = 12  # In an error message.
_INDEX_DTYPES = {"episode_index": "int64", "frame_index": "int64", "task_index": "int64", "timestamp": "float64"}
_RESERVED_KEYS = ("obs", "next_obs", "reward", "final_obs_missing", *FLAGS, *IDS)

_OpenFile = TypeVar("_OpenFile", ParquetCursor, VideoDecoder)


def read_lerobot(
    path: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    follow_links: bool = False,
) -> Dataset:
    """Opens a LeRobot dataset, v2.1 or v3.0, as a source of steps. Each item is an episode, or 16 MB of its frames.

    Args:
        path: The folder that holds `meta/info.json`.
        episodes: The numbers of the episodes to read. By default all.
        keys: The features to read besides actions, rewards and tasks, as "observation.state" or ("obs", "state").
            By default all but LeRobot's indices and `timestamp`. The files of other cameras need not exist.
        env_id: The `env_id` of every row.
        follow_links: Whether to allow symbolic links to outside the dataset's folder.
    """
    import_optional("pyarrow.parquet", "lerobot")
    root = as_path("path", path)
    if root.is_file():
        raise wrong_format_error(root)
    with errors_escaped():
        return LeRobotDataset(Metadata(root, follow_links), episodes, keys, env_id)


def _stream_key(name: str, all_names: list[str]) -> Key:
    """Returns the stream's key for a feature. Its dots become nesting: "observation.state" is ("obs", "state").

    A key cannot be both a tensor and a parent of others, so beside a feature "action", "action.arm" keeps its dot.
    """
    if name in OUTCOME_KEYS:
        return OUTCOME_KEYS[name]
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if ".".join(parts[:depth]) in all_names:
            parts = [*parts[: depth - 1], ".".join(parts[depth - 1 :])]
            break
    top, *rest = parts
    if top == "next" and rest:
        top = f"next_{rest.pop(0)}"
    if top == "observation":
        top = "obs"
    elif top in _RESERVED_KEYS:
        top = f"lerobot_{top}"
    return key_of((top, *rest))


class _LoadedEpisode(NamedTuple):
    number: int
    table: Any  # Its rows of the data file, as an Arrow table.


class LeRobotDataset(Dataset):
    """The source that `read_lerobot` returns. A feature has a `name` in the dataset, and a `key` in the stream."""

    def __init__(self, meta: Metadata, episodes: Iterable[int] | None, keys: Iterable[Key] | None, env_id: int) -> None:
        super().__init__(meta.folder.root, env_id)
        self.format = f"LeRobot {meta.version}"
        self.fps = meta.fps
        self.tasks = meta.tasks
        self._meta = meta
        self._open_files: dict[str, ParquetCursor | VideoDecoder] = {}  # One for each camera and kind of table.
        self._loaded: _LoadedEpisode | None = None
        self._choose_episodes(episodes, {number: entry.length for number, entry in meta.entries.items()})

        self._noted_columns = {column.key: column for column in meta.notes.columns} if meta.notes else {}
        self._names = self._choose_features(keys)  # The name of each key that is read.
        self._obs_keys = keys_under(self._names, "obs")  # The keys that also get a `next_` key.
        if meta.notes:
            pixels = keys_under(self._names, "pixels")
            self._obs_keys += [key for key in pixels if self._names[key].startswith("observation.")]
        self._cameras = [name for name in self._names.values() if self._feature(name).dtype == "video"]
        self._rows_per_piece = self._count_rows_per_piece()
        self._require_files()

    def _choose_features(self, keys: Iterable[Key] | None) -> dict[Key, str]:
        """Returns the feature's name for each key that is to be read. Our notes name their keys themselves."""
        features = self._meta.features
        noted = {key: str(column.name) for key, column in self._noted_columns.items()}
        missing = set(noted.values()).difference(features)
        if missing:
            cause = f"it lists {sorted(missing)}, but info.json does not; remove this file"
            raise BadFile(self._meta.folder / NOTES, cause)
        names = dict(noted)
        other_names = [name for name in features if name not in noted.values()]
        for name in other_names:
            key = _stream_key(name, other_names)
            if not any(keys_under([key], noted_key) for noted_key in noted):
                names[key] = name

        requested = None if keys is None else check_keys("keys", keys)
        for name in INDEX_FEATURES:
            if name == "task_index" or (name in (requested or ()) and name != "index"):
                names.setdefault(name, name)
            elif names.get(name) == name:
                del names[name]
        readable = {key: name for key, name in names.items() if name in _INDEX_DTYPES or features[name].dtype}
        return {key: names[key] for key in self._choose_keys(requested, readable)}

    def _feature(self, name: str) -> Feature:
        """Returns a feature's dtype and shape. A dataset need not declare its index columns."""
        if name in self._meta.features:
            return self._meta.features[name]
        return Feature(_INDEX_DTYPES[name], ())

    def _count_rows_per_piece(self) -> float:
        features = map(self._feature, self._names.values())
        frame_sizes = [math.prod(feature.shape) for feature in features if feature.dtype in ("image", "video")]
        return 1 + PIECE_BYTES // (1 + sum(frame_sizes)) if frame_sizes else math.inf

    # Files

    def _files_of(self, entry: EpisodeEntry) -> list[str]:
        files = [entry.data_file]
        if self._meta.notes and entry.final_obs_file:
            files.append(entry.final_obs_file)
        return files + [entry.videos[camera].file for camera in self._cameras]

    def _require_files(self) -> None:
        """Raises at once if a chosen episode lacks a file, so that a long run does not fail halfway."""
        meta = self._meta
        needed = dict.fromkeys(name for number in self.episodes for name in self._files_of(meta.entries[number]))
        for name in needed:
            file = meta.folder / name
            require_file(file, "download it" if file.is_file() else self._remedy_for_missing(name))

    def _remedy_for_missing(self, name: str) -> str:
        meta = self._meta
        complete = [
            str(number)
            for number, entry in meta.entries.items()
            if all((meta.folder / file).is_file() for file in self._files_of(entry))
        ]
        if len(complete) > _MOST_EPISODES_LISTED:
            complete[_MOST_EPISODES_LISTED:] = ["..."]
        remedy = "download it"
        if complete:
            remedy += f", or pass episodes=[{', '.join(complete)}] for those that are here"
        if name.endswith(".mp4"):
            remedy += ", or leave the camera out with keys="
        return remedy

    def _opened(self, role: str, file: Path, open_file: Callable[[Path], _OpenFile]) -> _OpenFile:
        """Returns the open `file`. Each role keeps its last file open, since the next episode is likely to be in it."""
        if role in self._open_files and self._open_files[role].path != file:
            self._open_files.pop(role).close()
        if role not in self._open_files:
            self._open_files[role] = open_file(file)
        return cast(_OpenFile, self._open_files[role])

    def _cursor(self, role: str, file: Path, names: list[str], rows: int) -> ParquetCursor:
        batch_size = 16 if any(self._feature(name).dtype == "image" for name in names) else 256
        return self._opened(role, file, lambda file: ParquetCursor(file, names, rows, batch_size))

    def _close_files(self) -> None:
        self._loaded = None
        while self._open_files:
            _, file = self._open_files.popitem()
            file.close()

    # Reading

    def _read(self, number: int, start: int) -> Episode:
        meta = self._meta
        entry = meta.entries[number]
        length = int(min(self._rows_per_piece, entry.length - start))
        has_more = start + length < entry.length
        values = self._read_features(number, start, start + length + 1)  # The extra row, if any, is the last next_obs.
        final_obs = self._read_final_obs(number) if meta.notes and not has_more else {}

        leaves: dict[Key, Any] = {}
        for key, name in self._names.items():
            rows = values.pop(name)
            new_leaves: dict[Key, Any] = {key: rows[:length]}
            if key in self._obs_keys:
                new_leaves[next_key(key)] = np.concatenate([rows[1:length], final_obs.get(name, rows[-1:])])
            column = self._noted_columns.get(key)
            for new_key, leaf in new_leaves.items():
                leaves[new_key] = leaf if column is None else column.restore(leaf)
        if meta.notes:
            return meta.notes.restore_episode(number, leaves, has_more)
        is_last = np.arange(start, start + length) == entry.length - 1
        return Episode(_with_reward_and_flags(leaves, is_last), has_more=has_more)

    def _read_features(self, number: int, start: int, stop: int) -> dict[str, np.ndarray]:
        """Returns the rows `start:stop` of an episode, by feature."""
        meta = self._meta
        entry = meta.entries[number]
        file = meta.folder / entry.data_file
        with reading(file):
            table = self._episode_table(file, number)[start:stop]
            timestamps = column_to_numpy(file, table, "timestamp", "float64", ())
            columns = [name for name in self._names.values() if name not in self._cameras]
            values = {name: self._decode_column(file, table, name) for name in columns}
        for camera in self._cameras:
            segment = entry.videos[camera]
            video = meta.folder / segment.file
            with reading(video):
                decoder = self._opened(f"video {camera}", video, VideoDecoder)
                if meta.version == "v2.1" and decoder.frame_count > entry.length + _SPARE_FRAMES:
                    cause = f"it has {decoder.frame_count} frames, but episode {number} has {entry.length}"
                    raise BadFile(video, cause)
                values[camera] = decoder.read(segment.start_seconds, timestamps, meta.features[camera].shape)
        return values

    def _episode_table(self, file: Path, number: int) -> Any:
        """Returns an episode's rows of its data file. They are kept for the episode's other pieces."""
        if self._loaded is None or self._loaded.number != number:
            meta = self._meta
            entry = meta.entries[number]
            names = dict.fromkeys([*_INDEX_DTYPES, *self._names.values()])
            columns = [name for name in names if name not in self._cameras]
            cursor = self._cursor("data", file, columns, meta.rows_in_file[entry.data_file])
            table = cursor.read(meta.first_row[number], entry.length)
            self._check_index_columns(file, table, number)
            self._loaded = _LoadedEpisode(number, table)
        return self._loaded.table

    def _check_index_columns(self, file: Path, table: Any, number: int) -> None:
        """Raises unless the table is this episode's frames in order, with known tasks, at the declared fps."""
        meta = self._meta
        episode_index = column_to_numpy(file, table, "episode_index", "int64", ())
        frame_index = column_to_numpy(file, table, "frame_index", "int64", ())
        task_index = column_to_numpy(file, table, "task_index", "int64", ())
        if (episode_index != number).any() or (frame_index != np.arange(len(table))).any():
            raise BadFile(file, f"the rows that the metadata gives episode {number} are not its {len(table)} frames")
        unknown_tasks = set(np.unique(task_index).tolist()).difference(self.tasks)
        if unknown_tasks:
            raise BadFile(file, f"it has task_index {min(unknown_tasks)}, which is not in meta/tasks")
        intervals = np.diff(column_to_numpy(file, table, "timestamp", "float64", ()))
        interval = np.median(intervals) if len(intervals) else 0
        if interval > 0 and not 0.75 < interval * meta.fps < 1.33:
            data_file = meta.entries[number].data_file
            cause = f"its fps is {meta.fps:g}, but the frames in {data_file} are {interval:.4g} s apart"
            raise BadFile(meta.file, cause)

    def _read_final_obs(self, number: int) -> dict[str, np.ndarray]:
        """Returns the observations after an episode's last action, which only our own datasets store."""
        meta = self._meta
        entry = meta.entries[number]
        names = [self._names[key] for key in self._obs_keys if key in self._noted_columns]
        file = meta.folder / str(entry.final_obs_file)
        with reading(file):
            cursor = self._cursor("final obs", file, ["episode_index", *names], meta.episodes_in_file[entry.data_file])
            table = cursor.read(meta.index_in_file[number], 1)
            if table["episode_index"].to_pylist() != [number]:
                raise BadFile(file, f"it does not belong to this dataset's episodes; remove {NOTES}")
            return {name: self._decode_column(file, table, name) for name in names}

    def _decode_column(self, file: Path, table: Any, name: str) -> np.ndarray:
        """Returns a column of numbers or of encoded images as an array."""
        dtype, shape = self._feature(name)
        if dtype not in ("image", "video"):
            return column_to_numpy(file, table, name, str(dtype), shape)
        frames = []
        for cell in table[name].to_pylist():
            image = open_image(cell["bytes"] or require_file(self._meta.folder / cell["path"]).read_bytes(), "lerobot")
            channels = declared_channels(file, shape, image.height, image.width)
            is_depth = channels == 1 and image.mode in ("I;16", "I", "F")
            if not is_depth:
                image = image.convert("RGB" if channels == 3 else "L")
            frames.append(np.asarray(image).reshape(image.height, image.width, channels))
        return np.stack(frames)


def _with_reward_and_flags(leaves: dict[Key, Any], is_last: np.ndarray) -> dict[Key, Any]:
    """Completes the rows of a dataset without our notes. `is_last` marks the recording's last frame.

    A recording's end is no evidence of a terminal state, and no observation was recorded after its last action.
    """
    zeros = np.zeros_like(is_last)
    done = leaves.get("terminated", zeros).astype(np.bool_)
    truncated = leaves.get("truncated", zeros).astype(np.bool_)
    return leaves | {
        "reward": leaves.get("reward", zeros).astype(np.float32),
        "terminated": done & ~truncated,
        "truncated": truncated | (is_last & ~done),
        "final_obs_missing": is_last,
    }
