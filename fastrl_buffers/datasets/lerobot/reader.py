"""`read_lerobot` reads LeRobot datasets: v2.0, v2.1 and v3.0."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...core.checks import check_bool, check_float, check_float_dtype, check_int, check_keys
from ...core.files import PathLike, as_path, import_optional
from ...core.leaves import Field, Key, as_tensor, keys_under
from ...core.steps import next_key
from ...system.escaping import errors_escaped, escaped
from ..base_reader import Dataset, Episode
from ..draft import finish_or_undo_write
from ..frames import frame_numbers
from ..renaming import Rename, as_keys, check_rename, renamed
from ..resizing import Fit, ImageSize
from ..round_trip_notes import Column
from ..statistics import Stats, has_stats, stats_of_items
from ..wrong_format import wrong_format_error
from .cameras import frame_bytes, stacked
from .episode_files import TIMES, Columns, EpisodeFiles
from .feature_names import names_by_key
from .frames import LeRobotFrames
from .hub import cached_folder, download_metadata, id_of_snapshot, is_bare_id, is_hub_path
from .info import INDEX_FEATURES
from .metadata import Metadata
from .stats import camera_stats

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
    fit: Fit = "stretch",
    done: Done | None = None,
    tolerance: float | None = None,
    float_dtype: torch.dtype | None = None,
) -> "LeRobotDataset":
    """Opens a LeRobot dataset as a source of steps. Each item is an episode, or 16 MB of its frames.

    Args:
        path: The folder that holds `meta/info.json`, of v2.0, v2.1 or v3.0. "hf://datasets/owner/name", with or
            without "@revision", downloads what `episodes` and `keys` need. "owner/name" is sought in LeRobot's cache.
        episodes: The numbers of the episodes to read. By default all.
        keys: The features to read besides actions, rewards and tasks, as "observation.state" or ("obs", "state").
            "task" is the text of each row's task. By default all but that, LeRobot's indices, `timestamp`, and text
            that another program wrote. The files of other cameras need not exist.
        env_id: The `env_id` of every row.
        follow_links: Whether to allow symbolic links to outside the dataset's folder.
        rename: `{its name: our key}`, such as `{"state": ("obs", "state"), "actions": "action"}`. It is applied before
            transitions are built.
        image_size: The (height, width) to which all frames are resized.
        fit: How frames of other proportions get that size: "stretch", "pad" with black, or "crop" to the middle.
        done: What `next.done` means: "terminated", "truncated", or with "success" terminated only where
            `next.success` is set. By default it terminates, but at the dataset's longest length without success, that
            is taken for the time limit.
        tolerance: The seconds by which a video's frame may miss its timestamp. The default is half a frame's time.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    options = ReadOptions.of(keys, env_id, follow_links, rename, image_size, fit, done, tolerance, float_dtype)
    root = as_path("path", path)
    if root.is_file():
        raise wrong_format_error(root)
    with errors_escaped():
        if is_hub_path(path):
            root = download_metadata(path)
        elif is_bare_id(path):
            root = cached_folder(str(path))
        finish_or_undo_write(root)
        return LeRobotDataset(Metadata(root, follow_links, downloads=is_hub_path(path)), episodes, options)


class ReadOptions(NamedTuple):
    """The checked arguments of `read_lerobot` that say how an episode is read."""

    keys: list[Key] | None
    env_id: int
    follow_links: bool
    rename: Rename | None
    image_size: ImageSize | None
    done: Done | None
    tolerance: float | None
    float_dtype: torch.dtype | None

    @classmethod
    def of(
        cls,
        keys: Iterable[Key] | None,
        env_id: int,
        follow_links: bool,
        rename: Rename | None,
        image_size: tuple[int, int] | None,
        fit: Fit,
        done: Done | None,
        tolerance: float | None,
        float_dtype: torch.dtype | None,
    ) -> Self:
        import_optional("pyarrow.parquet", "lerobot")
        if done not in (None, "terminated", "truncated", "success"):
            raise ValueError(f"done must be 'terminated', 'truncated' or 'success', not {done!r}")
        check_rename(rename)
        return cls(
            None if keys is None else check_keys("keys", keys),
            check_int("env_id", env_id, -(2**63)),
            check_bool("follow_links", follow_links),
            rename,
            ImageSize.of(image_size, fit),
            done,
            None if tolerance is None else check_float("tolerance", tolerance),
            check_float_dtype(float_dtype),
        )


class LeRobotDataset(Dataset):
    """The source that `read_lerobot` returns. A feature has a `name` in the dataset, and a `key` in the stream."""

    _done: Done | None = "terminated"
    _reads_runs = True
    _is_renamed = False
    _has_chosen_keys = False
    # If it is a dict, rows have `frame_numbers` in place of frames, and it collects the timestamps.
    _timestamps: dict[int, np.ndarray] | None = None

    def __init__(self, meta: Metadata, episodes: Iterable[int] | None, options: ReadOptions) -> None:
        keys, rename, done = options.keys, options.rename, options.done
        files = EpisodeFiles(meta, options.image_size, options.tolerance)
        super().__init__(meta.folder.root, env_id=options.env_id, float_dtype=options.float_dtype)
        self.format, self.fps, self.tasks = f"LeRobot {meta.version}", meta.fps, meta.tasks
        self.name = (id_of_snapshot(self.path) or self.name).rpartition("/")[2]
        self.metadata = meta.describe()
        self._fb_files, self._done, self._is_renamed = files, done, bool(rename)
        self._has_chosen_keys = keys is not None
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
        sizes = [frame_bytes(meta.features[name].shape, files.image_size) for name in self.keys_by_camera()]
        self._rows_per_piece = 1 + PIECE_BYTES // (1 + sum(sizes)) if sizes else math.inf
        files.require(self.episodes, set(self._names.values()))

    def _choose_features(self, keys: list[Key] | None, rename: Rename | None) -> dict[Key, str]:
        """Returns the feature's name for each key that is to be read."""
        meta = self._fb_files.meta
        names = names_by_key(meta)
        for name in INDEX_FEATURES:
            if name == "task_index" or (name in (*(keys or ()), *(rename or ())) and name != "index"):
                names.setdefault(name, name)
            elif names.get(name) == name:
                del names[name]
        named = {*(keys or ()), *(rename or ())}
        unasked = {name for key, name in names.items() if self._is_others_text(name) and named.isdisjoint((key, name))}
        names = {key: name for key, name in names.items() if meta.feature(name).dtype or name in meta.faults}
        names = {key: name for key, name in names.items() if name not in unasked}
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
        names = {key: names[key] for key in self._choose_keys(keys, names)}
        for name in names.values():
            if name in meta.faults:
                raise meta.faults[name]
        return names

    def _is_others_text(self, name: str) -> bool:
        """Text that another program wrote is read only where it is named."""
        meta = self._fb_files.meta
        return meta.feature(name).is_text and not (meta.notes and any(c.name == name for c in meta.notes.columns))

    def _resized(self, column: Column) -> Column:
        size, (dtype, shape) = self._fb_files.image_size, column.field
        if size is None or not self._fb_files.is_camera(str(column.name)):
            return column
        return column._replace(field=Field(dtype, (shape[0], *size[:2]) if column.chw else (*size[:2], shape[2])))

    def _has_final_obs(self, key: Key) -> bool:
        return key in self._noted_columns and self._names[key].startswith("observation.")

    def _fb_close_files(self) -> None:
        self._fb_files.close()

    def _fb_copy(self) -> Self:
        twin = super()._fb_copy()
        twin._fb_files = self._fb_files.twin()
        return twin

    # Reading

    def _read(self, number: int, start: int) -> Episode:
        files, notes = self._fb_files, self._fb_files.meta.notes
        steps = files.meta.entries[number].length
        length = steps - start if self._timestamps is not None else int(min(self._rows_per_piece, steps - start))
        has_more = start + length < steps
        values = self._read_features(number, start, start + length + 1)  # The extra row, if any, is the last next_obs.
        is_ours = files.has_final_obs(files.meta.entries[number])
        final_obs = self._read_final_obs(number) if is_ours and not has_more else {}
        is_last = np.arange(start, start + length) == steps - 1
        leaves = self._as_steps(values, final_obs, is_last, is_ours, is_last & self._may_end_at_time_limit(number))
        return notes.restore_episode(number, leaves, has_more) if notes else Episode(leaves, has_more=has_more)

    def _longest_run(self, number: int, count: int) -> int:
        """A run has no frames to decode. Its episodes are alike in their final observation, and have no notes."""
        files, notes = self._fb_files, self._fb_files.meta.notes
        if self._timestamps is None and self.keys_by_camera():
            return 1
        is_ours = files.has_final_obs(files.meta.entries[number])
        for place, each in enumerate(range(number, number + count)):
            if files.has_final_obs(files.meta.entries[each]) != is_ours or (notes and notes.is_partial(each)):
                return max(1, place)
        return count

    def _read_run(self, number: int, count: int) -> Episode:
        files, numbers = self._fb_files, range(number, number + count)
        lengths = np.array([self._fb_lengths[each] for each in numbers])
        last_rows = lengths.cumsum() - 1
        frames = frame_numbers(self._position.episode + np.arange(count), lengths - 1 - last_rows)
        frames = frames.repeat(lengths) + np.arange(last_rows[-1] + 1)

        def joined(read: Callable[..., Any], names: list[str], numbered: np.ndarray) -> dict[str, np.ndarray]:
            in_table = [name for name in names if not self._is_numbered(name)]
            parts = [read(each, in_table, range(each + 1, numbers.stop)) for each in numbers]
            if self._timestamps is not None and TIMES in parts[0]:
                self._timestamps.update(zip(numbers, (part[TIMES] for part in parts)))
            return dict.fromkeys(names, numbered) | {
                name: np.concatenate([p[name] for p in parts]) for name in in_table
            }

        values, is_ours = (
            joined(files.columns, self._features_to_read(), frames),
            files.has_final_obs(files.meta.entries[number]),
        )
        final_obs = joined(files.final_columns, self._final_obs_features(), frames[last_rows] + 1) if is_ours else {}
        is_last, is_at_limit = np.zeros((2, len(frames)), np.bool_)
        is_last[last_rows], is_at_limit[last_rows] = True, [*map(self._may_end_at_time_limit, numbers)]
        return Episode(self._as_steps(values, final_obs, is_last, is_ours, is_at_limit), last_rows=last_rows)

    def _as_steps(
        self, values: Columns, final_obs: Columns, is_last: np.ndarray, is_ours: bool, is_at_limit: np.ndarray
    ) -> dict[Key, Any]:
        """Makes steps of the features' rows. `final_obs` has a row for each that `is_last` in its episode."""
        length, leaves = len(is_last), dict[Key, Any]()
        for key, name in self._names.items():
            rows = values[name]
            new_leaves: dict[Key, Any] = {key: rows[:length]}
            if key in self._obs_keys:
                following = new_leaves[next_key(key)] = np.concatenate([rows[1:length], rows[-1:]])
                following[is_last] = final_obs[name] if name in final_obs else rows[:length][is_last]
            column = None if self._is_numbered(name) else self._noted_columns.get(key)
            for new_key, leaf in new_leaves.items():
                leaves[new_key] = leaf if column is None else column.restore(leaf)
        if not is_ours or self._done not in (None, "terminated"):
            leaves |= self._flags(values, is_last, is_at_limit)
        if not self._fb_files.meta.notes:
            leaves["reward"] = leaves.get("reward", np.zeros(length)).astype(np.float32)
        if self.lacks_final_obs:
            is_missing = as_tensor("final_obs_missing", leaves.get("final_obs_missing", False))
            leaves["final_obs_missing"] = is_missing | torch.from_numpy(is_last & (not is_ours))
        return leaves

    @cached_property
    def lacks_final_obs(self) -> bool:
        """It goes by all episodes of the dataset, so that its parts have the same keys."""
        return not all(map(self._fb_files.has_final_obs, self._fb_files.meta.entries.values()))

    @cached_property
    def longest_length(self) -> int | None:
        """That of the dataset's episodes, if `next.success` is the only hint of which `next.done` is a time limit."""
        features = self._fb_files.meta.features
        has_hint = "next.done" in features and "next.truncated" not in features and _SUCCESS in features
        return max(self._fb_lengths.values(), default=0) if has_hint and features[_SUCCESS].dtype else None

    def _may_end_at_time_limit(self, number: int) -> bool:
        entry, longest = self._fb_files.meta.entries[number], self.longest_length
        return self._done is None and longest is not None and entry.length == (entry.longest_length or longest)

    def _is_numbered(self, name: str) -> bool:
        return self._timestamps is not None and self._fb_files.is_camera(name)

    def _frame_numbers(self, start: int, stop: int) -> np.ndarray:
        return frame_numbers(self._position.episode, np.arange(start, stop))

    def _features_to_read(self) -> list[str]:
        needs_success = self._done == "success" or (self._done is None and self.longest_length is not None)
        return list(dict.fromkeys([*self._names.values(), *([_SUCCESS] if needs_success else [])]))

    def _final_obs_features(self) -> list[str]:
        return [self._names[key] for key in self._obs_keys if self._has_final_obs(key)]

    def _read_features(self, number: int, start: int, stop: int) -> dict[str, np.ndarray]:
        """Returns the rows `start:stop` of an episode, by feature."""
        files, names = self._fb_files, self._features_to_read()
        in_table = [name for name in names if not (files.is_video(name) or self._is_numbered(name))]
        if any(map(files.is_camera, in_table)):
            whole, file = files.table(number, in_table), files.data_file(number)
            timestamps = files.timestamps(number, whole)
            values = {name: files.decoded(file, whole[start:stop], name) for name in in_table}
        else:
            columns = files.columns(number, in_table, self._later_episodes())
            timestamps, values = columns[TIMES], {name: columns[name][start:stop].copy() for name in in_table}
        count = len(timestamps[start:stop])
        if self._timestamps is not None:
            self._timestamps[number] = timestamps
            return dict.fromkeys(names, self._frame_numbers(0, count)) | values
        for camera in filter(files.is_video, names):
            frames = files.cameras.video_frames(camera, number, timestamps, slice(start, stop))
            values[camera] = stacked(frames, count)
        return values

    def _read_final_obs(self, number: int) -> dict[str, np.ndarray]:
        """Returns the observations after an episode's last action, which only our own datasets store."""
        files, steps = self._fb_files, self._fb_files.meta.entries[number].length
        names = self._final_obs_features()
        in_table = [name for name in names if not self._is_numbered(name)]
        later = () if any(map(files.is_camera, in_table)) else self._later_episodes()
        numbers = dict.fromkeys(names, self._frame_numbers(steps, steps + 1))
        return numbers | files.final_columns(number, in_table, later)

    def _later_episodes(self) -> Iterator[int]:
        """Those that it will read after the present one. A DataLoader's worker skips some, and so names none."""
        places = range(self._position.episode + 1, len(self.episodes) if self._share.step == 1 else 0)
        return map(self.episodes.__getitem__, places)

    def _flags(self, values: dict[str, np.ndarray], is_last: np.ndarray, is_at_limit: np.ndarray) -> dict[Key, Any]:
        """`is_last` marks the recording's last frame, which is no evidence of a terminal state.

        A recorder may leave `next.done` on for some frames, so only the last of a run ends an episode.
        """
        length = len(is_last)

        def column(name: str | None) -> np.ndarray:
            """With one more row than there are steps."""
            rows = np.zeros(length) if name is None else values[name]
            return np.concatenate([rows, np.zeros_like(rows[:1])])[: length + 1]

        done, truncated = (column(self._names.get(flag)).astype(np.bool_) for flag in ("terminated", "truncated"))
        done, truncated = done[:-1] & ~(done[1:] & ~truncated[:-1] & ~is_last), truncated[:-1]
        terminated = done & ~truncated & (self._done != "truncated")
        if self._done == "success":
            terminated &= column(_SUCCESS)[:-1].astype(np.bool_)
        elif is_at_limit.any():
            terminated &= column(_SUCCESS)[:-1].astype(np.bool_) | ~is_at_limit
        return {"terminated": terminated, "truncated": (truncated | done | is_last) & ~terminated}

    # What the dataset says of itself

    def _fb_cheap_items(self) -> Iterator[TensorDictBase]:
        with self.with_numbered_frames({}) as twin:
            yield from twin

    def with_numbered_frames(self, timestamps: dict[int, np.ndarray]) -> Self:
        """Returns a reader of the same rows, whose frames are numbers. `timestamps` collects those of each episode."""
        twin = self._fb_copy()
        twin._timestamps = timestamps  # noqa: SLF001
        return twin

    def _work_out_stats(self) -> dict[Key, Stats]:
        """The stored ones are not used for numbers: LeRobot's quantiles are only means or bounds of the episodes'."""
        with closing(self._fb_copy()._fb_files) as files:
            stats = stats_of_items(self._numbers(files))
            for camera, (key, *_) in self.keys_by_camera().items():
                if has_stats(key):
                    stats[key] = self._camera_stats(files, camera, key)
        return stats

    def _numbers(self, files: EpisodeFiles) -> Iterator[dict[Key, Any]]:
        """Yields the leaves that are no frames, of many episodes at a time."""
        names = {key: name for key, name in self._names.items() if has_stats(key) and not files.is_camera(name)}
        names = {key: name for key, name in names.items() if not files.meta.feature(name).is_text}
        for file, table in files.joined_tables(self.episodes, list(dict.fromkeys(names.values()))):
            leaves = {key: self.as_leaf(key, files.decoded(file, table, name)) for key, name in names.items()}
            yield {"reward": np.zeros(len(table))} | leaves

    def _camera_stats(self, files: EpisodeFiles, camera: str, key: Key) -> Stats:
        """They are given the shapes and units of the rows."""
        column, stats = self._noted_columns.get(key), camera_stats(files, camera, self.episodes)
        shape = (-1, 1, 1) if column and column.chw else (1, 1, -1)
        is_depth = stats["mean"].size == 1 and next(files.frames(camera, self.episodes[0], np.arange(1))).itemsize > 1
        in_units = {name: (1 if is_depth else 255) * value.reshape(shape) for name, value in stats.items()}
        return in_units | {"count": stats["count"]}

    def _fb_entry_names(self) -> dict[Key, tuple[str, Any]]:
        features = self.metadata.get("features", {})
        in_table = {key: name for key, name in self._names.items() if not self._fb_files.is_camera(name)}
        return {key: (name, features.get(name, {}).get("names")) for key, name in in_table.items()}

    # For `as_buffer` and the writer

    def _fb_new_frames(self) -> LeRobotFrames:
        return LeRobotFrames(self)

    def keys_by_camera(self) -> dict[str, list[Key]]:
        cameras = {name: key for key, name in self._names.items() if self._fb_files.is_camera(name)}
        return {name: [key, next_key(key)] if key in self._obs_keys else [key] for name, key in cameras.items()}

    def as_leaf(self, key: Key, frames: np.ndarray) -> Tensor:
        """Frames or numbers as the rows have them under this key, or under its `next_` twin."""
        column = self._noted_columns.get(key)
        leaf = as_tensor(key, frames) if column is None else column.restore(frames).contiguous()
        return self._fb_with_float_dtype(key, leaf)

    def changing_arguments(self) -> list[str]:
        """The arguments by which its rows differ from what the dataset stores."""
        changes = {
            "rename": self._is_renamed,
            "float_dtype": self._float_dtype,
            "image_size": self._fb_files.image_size,
            "done": self._done and (self._done != "terminated" or self.longest_length),
        }
        return [name for name, is_given in changes.items() if is_given]

    def features_to_copy(self) -> tuple[list[str], list[str]]:
        """The features that it reads, and those that it does not read and was not told to leave out."""
        meta = self._fb_files.meta
        needed = {*self._names.values(), *INDEX_FEATURES, *([_SUCCESS] if self.longest_length else [])}
        others = [name for name in meta.features if name not in needed]
        if self._has_chosen_keys:  # Such text is not read by default, so `keys` that lack it do not say to drop it.
            others = [*filter(self._is_others_text, others)]
        return [name for name in meta.features if name in needed], others


def downloaded_episodes(path: Path, follow_links: bool) -> tuple[list[int], int]:
    """Returns the episodes whose data files are there, and how many the dataset lists."""
    meta = Metadata(path, follow_links)
    return [n for n, entry in meta.entries.items() if (meta.folder / entry.data_file).is_file()], len(meta.entries)
