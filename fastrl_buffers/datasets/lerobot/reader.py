"""`read_lerobot` reads LeRobot datasets: v2.0, v2.1 and v3.0."""

import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...core.checks import check_float, check_int, check_keys
from ...core.files import PathLike, as_path, import_optional
from ...core.layout import Field, Key, as_tensor, keys_under
from ...core.steps import next_key
from ...replay.samplers import SamplerBase
from ...replay.units import Unit
from ...system.escaping import errors_escaped, escaped
from ..base_reader import Dataset, Episode
from ..images import MAX_PIXELS
from ..renaming import Rename, as_keys, renamed
from ..round_trip_notes import Column
from ..statistics import Stats
from ..wrong_format import wrong_format_error
from .as_buffer import DatasetBuffer
from .cameras import frame_bytes, stacked
from .episode_files import EpisodeFiles
from .feature_names import names_by_key
from .metadata import INDEX_FEATURES, Metadata
from .stored_stats import dataset_stats

PIECE_BYTES = 16 << 20  # The frames in one item. Arrays of this size reuse their memory; larger ones take new pages.
Done = Literal["terminated", "truncated", "success"]
_SUCCESS = "next.success"


def read_lerobot(
    path: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    follow_links: bool = False,
    rename: Rename | None = None,
    image_size: tuple[int, int] | None = None,
    done: Done = "terminated",
    tolerance: float | None = None,
    float_dtype: torch.dtype | None = None,
) -> "LeRobotDataset":
    """Opens a LeRobot dataset as a source of steps. Each item is an episode, or 16 MB of its frames.

    The reader is a `Dataset`, and also has `as_buffer(unit=None, sampler=None, seed=None, device=None)`: a read-only
    ReplayBuffer whose frames stay in their files, and are decoded when a sample needs them.

    Args:
        path: The folder that holds `meta/info.json`, of v2.0, v2.1 or v3.0.
        episodes: The numbers of the episodes to read. By default all.
        keys: The features to read besides actions, rewards and tasks, as "observation.state" or ("obs", "state").
            By default all but LeRobot's indices and `timestamp`. The files of other cameras need not exist.
        env_id: The `env_id` of every row.
        follow_links: Whether to allow symbolic links to outside the dataset's folder.
        rename: `{its name: our key}`, such as `{"state": ("obs", "state"), "actions": "action"}`. It is applied before
            transitions are built.
        image_size: The (height, width) to which all frames are resized.
        done: What `next.done` means. With "success", it is terminated only where `next.success` is set.
        tolerance: The seconds by which a video's frame may miss its timestamp. The default is half a frame's time.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    import_optional("pyarrow.parquet", "lerobot")
    root = as_path("path", path)
    if root.is_file():
        raise wrong_format_error(root)
    if done not in ("terminated", "truncated", "success"):
        raise ValueError(f"done must be 'terminated', 'truncated' or 'success', not {done!r}")
    tolerance = None if tolerance is None else check_float("tolerance", tolerance)
    with errors_escaped():
        files = EpisodeFiles(Metadata(root, follow_links), _check_image_size(image_size), tolerance)
        return LeRobotDataset(files, episodes, keys, env_id, rename, done, float_dtype)


def _check_image_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"image_size must be the pair (height, width), not {size!r}")
    height = check_int("image_size", size[0], 1, 1 << 15)
    return height, check_int("image_size", size[1], 1, min(1 << 15, MAX_PIXELS // height))


class LeRobotDataset(Dataset):
    """The source that `read_lerobot` returns. A feature has a `name` in the dataset, and a `key` in the stream."""

    _done: Done = "terminated"
    _is_renamed = False
    # If it is a dict, rows have `place of their episode * 2**32 + row` for each frame, and it collects the timestamps.
    _timestamps: dict[int, np.ndarray] | None = None

    def __init__(
        self,
        files: EpisodeFiles,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        env_id: int,
        rename: Rename | None,
        done: Done,
        float_dtype: torch.dtype | None,
    ) -> None:
        meta = files.meta
        super().__init__(meta.folder.root, env_id=env_id, float_dtype=float_dtype)
        self.format, self.fps, self.tasks = f"LeRobot {meta.version}", meta.fps, meta.tasks
        self.metadata = meta.describe()
        self._fb_files, self._done, self._is_renamed = files, done, bool(rename)
        self._choose_episodes(episodes, {number: entry.length for number, entry in meta.entries.items()})
        self._names = self._choose_features(keys, rename)  # The name of each key that is read.
        if done == "success" and (_SUCCESS not in meta.features or "terminated" not in self._names):
            raise ValueError(f"done='success' needs the features next.done and {_SUCCESS}, which {self.path} lacks")

        by_name = {column.name: column for column in meta.notes.columns} if meta.notes else {}
        self._noted_columns = {
            key: self._resized(by_name[name]) for key, name in self._names.items() if name in by_name
        }
        self._obs_keys = keys_under(self._names, "obs")  # The keys that also get a `next_` key.
        if meta.notes:
            self._obs_keys += [key for key in keys_under(self._names, "pixels") if self._has_final_obs(key)]
        sizes = [frame_bytes(meta.features[name].shape, files.image_size) for name in self._fb_keys_by_camera()]
        self._rows_per_piece = 1 + PIECE_BYTES // (1 + sum(sizes)) if sizes else math.inf
        files.require(self.episodes, self._names.values())

    def _choose_features(self, keys: Iterable[Key] | None, rename: Rename | None) -> dict[Key, str]:
        """Returns the feature's name for each key that is to be read."""
        meta, requested = self._fb_files.meta, None if keys is None else check_keys("keys", keys)
        names = names_by_key(meta)
        for name in INDEX_FEATURES:
            if name == "task_index" or (name in (*(requested or ()), *(rename or ())) and name != "index"):
                names.setdefault(name, name)
            elif names.get(name) == name:
                del names[name]
        names = {key: name for key, name in names.items() if meta.feature(name).dtype or name in meta.faults}
        names = {new: names[old] for new, old in renamed(names, as_keys(rename, names, "."), keys is not None).items()}
        if not keys_under(names, "obs"):
            warnings.warn(
                escaped(
                    f"{self.path} has no feature named observation.*, so its rows have no 'obs' or 'next_obs'. Say "
                    f"which of {[*names.values()]} they are, as in "
                    "rename={'state': ('obs', 'state'), 'actions': 'action'}"
                ),
                stacklevel=4,
            )
        names = {key: names[key] for key in self._choose_keys(requested, names)}
        for name in names.values():
            if name in meta.faults:
                raise meta.faults[name]
        return names

    def _resized(self, column: Column) -> Column:
        size, (dtype, shape) = self._fb_files.image_size, column.field
        if size is None or not self._fb_files.is_camera(str(column.name)):
            return column
        return column._replace(field=Field(dtype, (shape[0], *size) if column.chw else (*size, shape[2])))

    def _has_final_obs(self, key: Key) -> bool:
        return key in self._noted_columns and self._names[key].startswith("observation.")

    def _close_files(self) -> None:
        self._fb_files.close()

    def _fb_copy(self) -> Self:
        twin, files = super()._fb_copy(), self._fb_files
        twin._fb_files = EpisodeFiles(files.meta, files.image_size, files.tolerance)
        return twin

    # Reading

    def _read(self, number: int, start: int) -> Episode:
        files, notes = self._fb_files, self._fb_files.meta.notes
        steps = files.meta.entries[number].length
        length = steps - start if self._timestamps is not None else int(min(self._rows_per_piece, steps - start))
        has_more = start + length < steps
        values = self._read_features(number, start, start + length + 1)  # The extra row, if any, is the last next_obs.
        final_obs = self._read_final_obs(number) if notes and not has_more else {}

        leaves: dict[Key, Any] = {}
        for key, name in self._names.items():
            rows = values[name]
            new_leaves: dict[Key, Any] = {key: rows[:length]}
            if key in self._obs_keys:
                new_leaves[next_key(key)] = np.concatenate([rows[1:length], final_obs.get(name, rows[-1:])])
            column = None if self._is_numbered(name) else self._noted_columns.get(key)
            for new_key, leaf in new_leaves.items():
                leaves[new_key] = leaf if column is None else column.restore(leaf)
        if notes and self._done == "terminated":
            return notes.restore_episode(number, leaves, has_more)
        is_last = np.arange(start, start + length) == steps - 1
        leaves |= self._reward_and_flags(values, is_last)
        if notes:
            return notes.restore_episode(number, leaves, has_more)
        return Episode(leaves | {"final_obs_missing": is_last}, has_more=has_more)

    def _is_numbered(self, name: str) -> bool:
        return self._timestamps is not None and self._fb_files.is_camera(name)

    def _frame_numbers(self, start: int, stop: int) -> np.ndarray:
        return (self._position.episode << 32) + np.arange(start, stop)

    def _read_features(self, number: int, start: int, stop: int) -> dict[str, np.ndarray]:
        """Returns the rows `start:stop` of an episode, by feature."""
        files = self._fb_files
        names = list(dict.fromkeys([*self._names.values(), *([_SUCCESS] if self._done == "success" else [])]))
        in_table = [name for name in names if not (files.is_video(name) or self._is_numbered(name))]
        table = files.table(number, in_table)[start:stop]
        timestamps, file = files.timestamps(number, table), files.data_file(number)
        values = {name: files.decoded(file, table, name) for name in in_table}
        if self._timestamps is not None:
            self._timestamps[number] = timestamps
            return dict.fromkeys(names, self._frame_numbers(0, len(table))) | values
        for camera in filter(files.is_video, names):
            values[camera] = stacked(files.cameras.video_frames(camera, number, timestamps), len(table))
        return values

    def _read_final_obs(self, number: int) -> dict[str, np.ndarray]:
        """Returns the observations after an episode's last action, which only our own datasets store."""
        files, steps = self._fb_files, self._fb_files.meta.entries[number].length
        names = [self._names[key] for key in self._obs_keys if self._has_final_obs(key)]
        in_table = [name for name in names if not self._is_numbered(name)]
        file, table = files.final_obs(number, in_table)
        numbers = dict.fromkeys(names, self._frame_numbers(steps, steps + 1))
        return numbers | {name: files.decoded(file, table, name) for name in in_table}

    def _reward_and_flags(self, values: dict[str, np.ndarray], is_last: np.ndarray) -> dict[Key, np.ndarray]:
        """`is_last` marks the recording's last frame, which is no evidence of a terminal state.

        A recorder may leave `next.done` on for some frames, so only the last of a run ends an episode.
        """
        length = len(is_last)

        def column(name: str | None) -> np.ndarray:
            """With one more row than there are steps."""
            rows = np.zeros(length) if name is None else values[name]
            return np.concatenate([rows, np.zeros_like(rows[:1])])[: length + 1]

        done, truncated = (column(self._names.get(flag)).astype(np.bool_) for flag in ("terminated", "truncated"))
        done, truncated = done[:-1] & ~(done[1:] & ~truncated[:-1]), truncated[:-1]
        terminated = done & ~truncated & (self._done != "truncated")
        if self._done == "success":
            terminated &= column(_SUCCESS)[:-1].astype(np.bool_)
        return {
            "reward": column(self._names.get("reward"))[:-1].astype(np.float32),
            "terminated": terminated,
            "truncated": (truncated | done | is_last) & ~terminated,
        }

    # What the dataset says of itself

    def _fb_cheap_items(self, timestamps: dict[int, np.ndarray] | None = None) -> Iterator[TensorDictBase]:
        """Its frames are numbers. `timestamps` collects those of each episode."""
        twin = self._fb_copy()
        twin._timestamps = {} if timestamps is None else timestamps  # noqa: SLF001
        with twin:
            yield from twin

    def _stored_stats(self) -> dict[Key, Stats]:
        """They are given the shapes and units of the rows. LeRobot has an image's from 0 to 1, with channels first."""
        files, by_key = self._fb_files, {}
        stored = dataset_stats(files.meta)
        for key, name in self._names.items():
            if name in stored:
                column, shape, scale = self._noted_columns.get(key), files.meta.feature(name).shape, 1
                if files.is_camera(name):
                    if stored[name]["mean"].size != 3:  # The scale of depth is not known.
                        continue
                    shape, scale = (3, 1, 1) if column and column.chw else (1, 1, 3), 255
                elif column is not None:
                    shape = column.field.shape
                if stored[name]["mean"].size == math.prod(shape):
                    by_key[key] = {s: v if s == "count" else scale * v.reshape(shape) for s, v in stored[name].items()}
        return by_key

    # For `as_buffer` and the writer

    def as_buffer(
        self,
        unit: Unit | None = None,
        sampler: SamplerBase | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> DatasetBuffer:
        """A read-only ReplayBuffer of all the reader's rows. Frames are decoded when a sample needs them."""
        return DatasetBuffer(self._fb_copy(), unit=unit, sampler=sampler, seed=seed, device=device)

    def _fb_keys_by_camera(self) -> dict[str, list[Key]]:
        cameras = {name: key for key, name in self._names.items() if self._fb_files.is_camera(name)}
        return {name: [key, next_key(key)] if key in self._obs_keys else [key] for name, key in cameras.items()}

    def _fb_as_leaf(self, key: Key, frames: np.ndarray) -> Tensor:
        """Frames as the rows have them under this key, or under its `next_` twin."""
        column = self._noted_columns.get(key)
        leaf = as_tensor(key, frames) if column is None else column.restore(frames).contiguous()
        return self._with_float_dtype(key, leaf)

    def _fb_features_to_copy(self) -> list[str] | None:
        """The features that hold just the rows that are left, or None if the reader changes or has passed some."""
        is_changed = self._is_renamed or self._float_dtype or self._fb_files.image_size or self._done != "terminated"
        if is_changed or self._position[:2] != (0, 0) or type(self) is not LeRobotDataset:
            return None
        meta = self._fb_files.meta
        is_text = {
            name for name, feature in meta.info["features"].items() if feature.get("dtype") in ("string", "language")
        }
        kept = {*self._names.values(), *INDEX_FEATURES, *is_text}
        return [name for name in meta.features if name in kept]


def downloaded_episodes(path: Path, follow_links: bool) -> tuple[list[int], int]:
    """Returns the episodes whose data files are there, and how many the dataset lists."""
    meta = Metadata(path, follow_links)
    return [n for n, entry in meta.entries.items() if (meta.folder / entry.data_file).is_file()], len(meta.entries)
