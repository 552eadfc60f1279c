"""Reads the metadata of a LeRobot dataset, v2.0, v2.1 or v3.0, and checks that its parts agree."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, Folder, check_count, import_optional, read_json, reading, require_file
from ...system.escaping import escaped
from ..round_trip_notes import Notes
from .parquet import column_to_numpy

INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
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
_MAX_TEMPLATE_LENGTH = 1024
_ABOUT_FILES = r"total_.*|.*_path|.*_size_in_mb|chunks_size|splits|codebase_version|storage_format"  # In info.json.


class Feature(NamedTuple):
    """One column or camera of a dataset."""

    dtype: str | None  # "image", "video", the name of a numpy dtype, or None if it cannot become a tensor.
    shape: tuple[int, ...]


class VideoSegment(NamedTuple):
    """Where an episode lies in one camera's video."""

    file: str
    start_seconds: float


class EpisodeEntry(NamedTuple):
    """An episode's length and files. The paths are relative to the dataset's folder."""

    length: int
    data_file: str
    videos: dict[str, VideoSegment]  # By camera.
    final_obs_file: str | None


class Metadata:
    """All that a dataset's `meta/` folder says. `entries`, `first_row` and `index_in_file` are by episode number.

    What is wrong with one feature or episode stops only a reader that asks for it. `faults` has those errors, by the
    feature's name, the episode's number, or both.
    """

    def __init__(self, root: Path, follow_links: bool) -> None:
        self.folder = Folder(root, INFO, follow_links)
        self.file = require_file(self.folder / INFO, "give the folder of a LeRobot dataset, which holds meta/")
        self.info = read_json(self.file)
        self.faults: dict[Any, Exception] = {}
        with reading(self.file):
            self.version = self._read_version()
            self.fps = self._read_fps()
            self.features = {}
            for name, entry in self.info["features"].items():
                self.features[name] = Feature(None, ())
                with self._noting_fault(name, self.file):
                    self.features[name] = self._read_feature(name, entry)
            self._cameras = [name for name, feature in self.features.items() if feature.dtype == "video"]
            total_episodes = check_count(self.file, "total_episodes", self.info["total_episodes"])
            total_frames = check_count(self.file, "total_frames", self.info["total_frames"])
        notes_file = self.folder / NOTES
        self.notes = Notes.from_json(notes_file, read_json(notes_file)) if notes_file.exists() else None
        self.tasks = self._read_tasks()
        self.entries = self._read_entries()

        listed_frames = sum(entry.length for entry in self.entries.values())
        if (len(self.entries), listed_frames) != (total_episodes, total_frames):
            raise BadFile(
                self.file,
                f"total_episodes is {total_episodes} and total_frames {total_frames}, but meta/episodes lists "
                f"{len(self.entries)} and {listed_frames}; mend whichever is wrong",
            )

        self.first_row: dict[int, int] = {}  # Where the episode starts in its data file.
        self.index_in_file: dict[int, int] = {}  # Its position among that file's episodes.
        self.rows_in_file: Counter[str] = Counter()  # By data file.
        self.episodes_in_file: Counter[str] = Counter()
        for number, entry in self.entries.items():
            self.first_row[number] = self.rows_in_file[entry.data_file]
            self.index_in_file[number] = self.episodes_in_file[entry.data_file]
            self.rows_in_file[entry.data_file] += entry.length
            self.episodes_in_file[entry.data_file] += 1

    @property
    def has_a_file_per_episode(self) -> bool:
        return self.version != "v3.0"

    def feature(self, name: str) -> Feature:
        """A dataset need not declare its index columns."""
        return (
            Feature(INDEX_DTYPES[name], ())
            if name in INDEX_DTYPES and name not in self.features
            else self.features[name]
        )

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

    def require_sound(self, episodes: list[int], videos: list[str]) -> None:
        """Raises if the metadata of these episodes and cameras has a fault, or gives their frames to others."""
        for subject in (*episodes, *product(episodes, videos)):
            if subject in self.faults:
                raise self.faults[subject]
        chosen = set(episodes)
        for camera in videos:
            segments = [
                (entry.videos[camera], entry.length, n) for n, entry in self.entries.items() if camera in entry.videos
            ]
            file, end, earlier = None, 0.0, 0  # Of the segment that reaches furthest so far.
            for segment, length, number in sorted(each for each in segments if each[1]):
                if segment.file == file and segment.start_seconds < end and {earlier, number} & chosen:
                    raise BadFile(
                        self.folder / file,
                        f"meta/episodes gives its frames from {segment.start_seconds:g} s to both episode {earlier} "
                        f"and episode {number}; mend that, or leave them out with episodes=",
                    )
                own_end = segment.start_seconds + (length - 0.5) / self.fps
                if segment.file != file or own_end > end:
                    file, end, earlier = segment.file, own_end, number

    def find_moved_rows(self, episodes: list[int]) -> None:
        """If data files hold other rows than meta/episodes says, it looks in all of them for where the episodes are."""
        names = {self.entries[number].data_file for number in episodes}
        if self.has_a_file_per_episode or all(_count_rows(self.folder / n) == self.rows_in_file[n] for n in names):
            return
        moved = []
        for file in sorted(self.folder.root.glob("data/*/*.parquet")):
            name = file.relative_to(self.folder.root).as_posix()
            with suppress(BadFile), reading(self.folder / name):  # The episodes of such a file fail when they are read.
                table = import_optional("pyarrow.parquet", "lerobot").read_table(file, columns=["episode_index"])
                numbers = column_to_numpy(file, table, "episode_index", "int64", ())
                runs = sorted(
                    zip(*(part.tolist() for part in np.unique(numbers, return_index=True, return_counts=True))),
                    key=lambda run: run[1],
                )
                if all(number in self.entries and self.entries[number].length == count for number, _, count in runs):
                    self.rows_in_file[name], self.episodes_in_file[name] = len(numbers), len(runs)
                    for place, (number, first_row, _) in enumerate(runs):
                        moved += [number] if self.entries[number].data_file != name else []
                        final_obs_file = name.replace("data", NOTES.removesuffix(".json"), 1)
                        self.entries[number] = self.entries[number]._replace(
                            data_file=name, final_obs_file=final_obs_file
                        )
                        self.first_row[number], self.index_in_file[number] = first_row, place
        if moved := sorted(set(moved) & set(episodes)):
            cause = (
                f"meta/episodes names the wrong data file for the episodes {moved[:12]}; they are read where they are"
            )
            warnings.warn(escaped(f"{self.folder.root}: {cause}"), stacklevel=5)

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
        if dtype not in (*_NUMERIC_DTYPES, "string", "language"):
            raise BadFile(self.file, f"{name} has the unknown dtype {dtype!r}; leave it out with keys=")
        return Feature(dtype if dtype in _NUMERIC_DTYPES else None, () if shape == (1,) else shape)

    def _read_tasks(self) -> dict[int, str]:
        file = self.folder / ("meta/tasks.jsonl" if self.has_a_file_per_episode else TASKS)
        tasks: dict[int, str] = {}
        with reading(file):
            rows = read_json(file) if self.has_a_file_per_episode else parquet_rows(file)
            for row in rows:
                index = check_count(file, "task_index", row["task_index"])
                text = row.get("__index_level_0__", row.get("task"))  # The first is pandas' name for an unnamed index.
                if not isinstance(text, str) or tasks.setdefault(index, text) != text:
                    raise BadFile(file, f"task_index {index} needs one text, but has {text!r:.80}")
        return tasks

    def episode_list_files(self) -> list[Path]:
        if self.has_a_file_per_episode:
            return [self.folder / "meta/episodes.jsonl"]
        files = (self.folder / "meta/episodes").glob("chunk-*/file-*.parquet")
        names = sorted(str(file.relative_to(self.folder.root)) for file in files)
        if not names:
            names = ["meta/episodes/chunk-000/file-000.parquet"]  # So that the error names a missing file.
        return [self.folder / name for name in names]

    def _read_entries(self) -> dict[int, EpisodeEntry]:
        entries: dict[int, EpisodeEntry] = {}
        read_entry = self._read_v2_entry if self.has_a_file_per_episode else self._read_v3_entry
        for file in self.episode_list_files():
            with reading(file):
                rows = read_json(file) if self.has_a_file_per_episode else parquet_rows(file, _locates_episode)
                for row in rows:
                    number = check_count(file, "episode_index", row["episode_index"])
                    if number in entries:
                        raise BadFile(file, f"it lists episode {number} twice")
                    entries[number] = read_entry(file, number, row)
        return dict(sorted(entries.items()))

    def _read_v2_entry(self, file: Path, number: int, row: Mapping[str, Any]) -> EpisodeEntry:
        """In v2.1, each episode has files of its own."""
        length = check_count(file, "length", row["length"])
        chunk = number // check_count(self.file, "chunks_size", self.info.get("chunks_size"), 1)
        indices = {"episode_chunk": chunk, "episode_index": number}
        videos = {}
        for camera in self._cameras:
            with self._noting_fault((number, camera), self.file):
                videos[camera] = VideoSegment(self._fill_template("video_path", video_key=camera, **indices), 0.0)
        return EpisodeEntry(length, self._fill_template("data_path", **indices), videos, None)

    def _read_v3_entry(self, file: Path, number: int, row: Mapping[str, Any]) -> EpisodeEntry:
        """In v3.0, many episodes share a file."""

        def indices(prefix: str) -> dict[str, int]:
            return {
                name: check_count(file, f"{prefix}/{name}", row[f"{prefix}/{name}"])
                for name in ("chunk_index", "file_index")
            }

        length = check_count(file, "length", row["length"])
        with self._noting_fault(number, file):
            spanned = row["dataset_to_index"] - row["dataset_from_index"]
            if spanned != length:
                raise BadFile(file, f"episode {number} has the length {length}, but its indices span {spanned} frames")
        videos = {}
        for camera in self._cameras:
            with self._noting_fault((number, camera), file):
                video_file = self._fill_template("video_path", video_key=camera, **indices(f"videos/{camera}"))
                videos[camera] = VideoSegment(video_file, float(row[f"videos/{camera}/from_timestamp"]))
        data_file = self._fill_template("data_path", **indices("data"))
        return EpisodeEntry(length, data_file, videos, FINAL_OBS.format(**indices("data")))

    def _fill_template(self, name: str, **values: int | str) -> str:
        """Fills in the path template that info.json has under `name`.

        `str.format` is not safe on a stranger's template: it follows attributes, and pads to any width.
        """
        template = self.info.get(name)
        if not isinstance(template, str) or len(template) > _MAX_TEMPLATE_LENGTH:
            raise BadFile(self.file, f"its {name} must be the template of a path, not {template!r:.80}")

        def fill_field(match: re.Match[str]) -> str:
            field = re.fullmatch(r"\{(?P<name>\w+)(?::0(?P<width>\d\d?)d)?\}", match[0])
            if not field or field["name"] not in values:
                raise BadFile(self.file, f"its {name} has {match[0]:.80}, but may have only the fields {list(values)}")
            return str(values[field["name"]]).zfill(int(field["width"] or 0))

        return re.sub(r"\{[^}]*\}", fill_field, template)


def _count_rows(file: Path) -> int | None:
    """Returns None for a file that is missing or unreadable."""
    with suppress(BadFile, FileNotFoundError), reading(file):
        return int(import_optional("pyarrow.parquet", "lerobot").read_metadata(file).num_rows)
    return None


def _locates_episode(column: str) -> bool:
    """Returns whether a column of meta/episodes is needed to find an episode."""
    return not column.startswith(("stats/", "tasks"))


def parquet_rows(file: Path, is_wanted: Callable[[str], bool] = lambda column: True) -> Iterator[dict[str, Any]]:
    with import_optional("pyarrow.parquet", "lerobot").ParquetFile(require_file(file)) as table:
        for batch in table.iter_batches(1024, columns=list(filter(is_wanted, table.schema_arrow.names))):
            yield from batch.to_pylist()
