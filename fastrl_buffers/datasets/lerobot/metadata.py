"""Reads where a LeRobot dataset's episodes lie, for v2.0, v2.1 and v3.0, and checks that its metadata agrees."""

import fnmatch
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, check_count, import_optional, read_json, read_json_lines, reading, require_file
from ...system.escaping import escaped
from ..draft import is_in_mid_write
from .hub import download_matching
from .info import FINAL_OBS, INDEX_DTYPES, INFO, NOTES, STATS, TASKS, TASKS_V2, Feature, Info
from .parquet import column_to_numpy, parquet_rows

EPISODES_STATS = "meta/episodes_stats.jsonl"
# Our own column of meta/episodes in a copy: the length of the longest episode of the dataset that it was copied from.
LONGEST_LENGTH = "fastrl_buffers/longest_length"
_LOCATING_COLUMN = re.compile(  # The columns of meta/episodes that say where an episode lies.
    r"episode_index|length|dataset_(from|to)_index|(data|meta/episodes|videos/.*)/(chunk|file)_index"
    r"|videos/.*/(from|to)_timestamp"
)
_DATA_FILES = "data/*/*.parquet"
_MAX_TEMPLATE_LENGTH = 1024


class VideoSegment(NamedTuple):
    """Where an episode lies in one camera's video."""

    file: str
    start_seconds: float
    end_seconds: float | None = None


class EpisodeEntry(NamedTuple):
    """An episode's length and files. The paths are relative to the dataset's folder."""

    length: int
    data_file: str
    videos: dict[str, VideoSegment]  # By camera.
    final_obs_file: str | None  # Only an episode that we wrote has such a file.
    longest_length: int | None = None  # See `LONGEST_LENGTH`.


class Metadata(Info):
    """All that a dataset's `meta/` folder says. `entries`, `first_row` and `index_in_file` are by episode number.

    With `downloads`, the folder is a commit of a dataset on the Hub, and files are downloaded when they are required.
    With `first_episode`, it may lack the episodes before that one, and the time to read it does not grow with those.
    """

    downloads = False

    def __init__(self, root: Path, follow_links: bool, downloads: bool = False, first_episode: int = 0) -> None:
        super().__init__(root, follow_links)
        self.downloads = downloads
        self._cameras = self.videos()
        self.episode_lists: list[str] = []
        self.entries: dict[int, EpisodeEntry] = {}
        has_all = self._read_entries(first_episode)
        total_episodes, total_frames = self.total_episodes, self.total_frames
        listed = len(self.entries) if has_all else max(self.entries) + 1
        if listed > total_episodes and (is_in_mid_write(root) or read_json(self.file) != self.info):
            # Episodes are being appended. This is the dataset as it was before.
            self.entries = {number: entry for number, entry in self.entries.items() if number < total_episodes}

        listed_frames = sum(entry.length for entry in self.entries.values())
        if has_all and (len(self.entries), listed_frames) != (total_episodes, total_frames):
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

    def feature(self, name: str) -> Feature:
        """A dataset need not declare its index columns."""
        return (
            Feature(INDEX_DTYPES[name], ())
            if name in INDEX_DTYPES and name not in self.features
            else self.features[name]
        )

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
        if self.downloads:
            download_matching(self.folder.root, [_DATA_FILES])
        moved = []
        for file in sorted(self.folder.root.glob(_DATA_FILES)):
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

    def _episode_lists_from_the_last(self) -> Iterator[str]:
        if self.has_a_file_per_episode:
            yield "meta/episodes.jsonl"
            return
        folder, found = self.folder / "meta/episodes", False
        for chunk in _names_from_the_last(folder, "chunk-*"):
            for name in _names_from_the_last(folder / chunk, "file-*.parquet"):
                found = True
                yield f"meta/episodes/{chunk}/{name}"
        if not found:
            yield "meta/episodes/chunk-000/file-000.parquet"  # So that the error names a missing file.

    def _read_entries(self, first_episode: int) -> bool:
        """Returns whether it has read all lists. It stops once it has the whole data file of `first_episode`."""
        entries: dict[int, EpisodeEntry] = {}
        read_entry = self._read_v2_entry if self.has_a_file_per_episode else self._read_v3_entry
        earliest, has_all = first_episode, True
        for name in self._episode_lists_from_the_last():
            if first_episode in entries and entries[earliest].data_file != entries[first_episode].data_file:
                has_all = False
                break
            require_file(self.folder / name)
            self.episode_lists.append(name)
            with reading(file := self.folder.unchanged(name)):
                rows = read_json_lines(file) if self.has_a_file_per_episode else parquet_rows(file, _is_for_reading)
                for row in rows:
                    number = check_count(file, "episode_index", row["episode_index"])
                    if number in entries:
                        raise BadFile(file, f"it lists episode {number} twice")
                    entries[number], earliest = read_entry(file, number, row), min(earliest, number)
        self.episode_lists.reverse()
        self.entries = dict(sorted(entries.items()))
        return has_all

    def listed_columns(self, episodes: Collection[int], is_wanted: Callable[[str], bool]) -> Iterator[Any]:
        """Yields Arrow tables with these episodes' rows of meta/episodes: `episode_index` and the wanted columns."""
        pa, parquet = import_optional("pyarrow", "lerobot"), import_optional("pyarrow.parquet", "lerobot")
        for name in self.episode_lists:
            with reading(file := self.folder.unchanged(name)):
                if self.has_a_file_per_episode:
                    rows = [row for row in read_json_lines(file) if row["episode_index"] in episodes]
                    columns = ["episode_index", *filter(is_wanted, dict.fromkeys(key for row in rows for key in row))]
                    for row in rows:  # Some programs give an episode's only task as it is.
                        row["tasks"] = row["tasks"] if isinstance(row.get("tasks"), list) else []
                    yield pa.table({column: [row.get(column) for row in rows] for column in columns})
                    continue
                with parquet.ParquetFile(file) as table:
                    columns = ["episode_index", *filter(is_wanted, table.schema_arrow.names)]
                    for batch in table.iter_batches(256, columns=columns, use_threads=False):
                        rows = [row for row, n in enumerate(batch["episode_index"].to_pylist()) if n in episodes]
                        if rows:
                            yield pa.Table.from_batches([batch.take(rows)])

    def is_annotation(self, column: str) -> bool:
        """Whether a column of meta/episodes holds something that does not follow from the episode's rows."""
        if column.startswith("videos/") and column.removeprefix("videos/").rpartition("/")[0] not in self.features:
            return True
        return not (column.startswith("stats/") or _LOCATING_COLUMN.fullmatch(column))

    def own_files(self) -> Callable[[str], bool]:
        """Returns a test of whether the metadata names a file. Others in the folder may be anyone's."""
        names = {INFO, STATS, NOTES, *self.episode_lists}
        names |= {TASKS_V2, EPISODES_STATS} if self.has_a_file_per_episode else {TASKS}
        for entry in self.entries.values():
            names |= {entry.data_file, entry.final_obs_file or INFO, *(video.file for video in entry.videos.values())}
        cameras = [re.escape(name) for name, feature in self.features.items() if feature.dtype == "image"]
        image = re.compile(rf"images/({'|'.join(cameras)})/episode[-_]\d+/frame[-_]\d+\.(png|tiff?|jpe?g)")
        return lambda name: name in names or bool(image.fullmatch(name))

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
                start, end = row[f"videos/{camera}/from_timestamp"], row.get(f"videos/{camera}/to_timestamp")
                videos[camera] = VideoSegment(video_file, float(start), end and float(end))
        data_file = self._fill_template("data_path", **indices("data"))
        return EpisodeEntry(length, data_file, videos, FINAL_OBS.format(**indices("data")), row.get(LONGEST_LENGTH))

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


def _names_from_the_last(folder: Path, pattern: str) -> list[str]:
    """A longer name has a larger number."""
    names = fnmatch.filter(os.listdir(folder), pattern) if folder.is_dir() else []
    return sorted(sorted(names), key=len)[::-1]


def _count_rows(file: Path) -> int | None:
    """Returns None for a file that is missing or unreadable."""
    with suppress(BadFile, FileNotFoundError), reading(file):
        return int(import_optional("pyarrow.parquet", "lerobot").read_metadata(file).num_rows)
    return None


def _is_for_reading(column: str) -> bool:
    return column == LONGEST_LENGTH or bool(_LOCATING_COLUMN.fullmatch(column))
