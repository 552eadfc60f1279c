"""EpisodeFiles: reads the columns and frames of a LeRobot dataset's episodes, under the dataset's own names."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional, reading, require_file
from .cameras import Cameras, stacked
from .info import INDEX_DTYPES, INDEX_FEATURES, NOTES
from .metadata import EpisodeEntry, Metadata
from .parquet import ParquetCursor, column_to_numpy

_JOINED_ROWS = 2048
_MOST_EPISODES_LISTED = 12  # In an error message.


class EpisodeFiles:
    """It keeps its last data file open, since the next episode is likely to be in it. The arguments are Cameras'."""

    def __init__(
        self, meta: Metadata, image_size: tuple[int, int] | None, tolerance: float | None, reads_ahead: bool = True
    ) -> None:
        self.meta, self.image_size, self.tolerance = meta, image_size, tolerance
        self._reads_ahead = reads_ahead
        self.cameras = Cameras(meta, image_size, tolerance, reads_ahead)
        self._cursors: dict[str, tuple[list[str], ParquetCursor]] = {}  # For the data, and for the final observations.
        self._loaded: tuple[int, list[str], Any] | None = None  # The last result of `table`, with its arguments.
        self._undeclared: tuple[str, list[str]] = "", []  # The last data file's columns that are no features.

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeFiles, (self.meta, self.image_size, self.tolerance, self._reads_ahead)

    def data_file(self, number: int) -> Path:
        return self.meta.folder / self.meta.entries[number].data_file

    def is_video(self, name: str) -> bool:
        return self.meta.feature(name).dtype == "video"

    def is_camera(self, name: str) -> bool:
        return self.meta.feature(name).dtype in ("image", "video")

    def has_final_obs(self, entry: EpisodeEntry) -> bool:
        """Only the episodes that we wrote have one. LeRobot may have recorded more into the same dataset."""
        return entry.final_obs_file in self._final_obs_files

    @cached_property
    def _final_obs_files(self) -> set[str | None]:
        names = {entry.final_obs_file for entry in self.meta.entries.values()} if self.meta.notes else set()
        return {name for name in names if name and os.path.lexists(self.meta.folder.root / name)}

    # Checks that come before any reading, so that a long run does not fail halfway

    def require(self, episodes: Iterable[int], names: Collection[str]) -> None:
        """Raises unless the metadata and the files are there for these episodes and features."""
        meta, episodes = self.meta, list(episodes)
        videos = [name for name in meta.videos() if name in names]
        meta.require_sound(episodes, videos)
        meta.find_moved_rows(episodes)
        for name in dict.fromkeys(name for number in episodes for name in self._files_of(meta.entries[number], videos)):
            file = meta.folder / name
            require_file(file, "download it" if file.is_file() else self._remedy_for_missing(name, videos))
            meta.folder.unchanged(name)
        meta.folder.unchanged(meta.episode_lists[0])  # Or else the dataset was replaced while it was being opened.

    def _files_of(self, entry: EpisodeEntry, videos: list[str]) -> list[str]:
        files = [entry.data_file]
        if self.has_final_obs(entry):
            files.append(str(entry.final_obs_file))
        return files + [entry.videos[camera].file for camera in videos if camera in entry.videos]

    def _remedy_for_missing(self, name: str, videos: list[str]) -> str:
        meta = self.meta
        complete = [
            str(number)
            for number, entry in meta.entries.items()
            if all((meta.folder / file).is_file() for file in self._files_of(entry, videos))
        ]
        if len(complete) > _MOST_EPISODES_LISTED:
            complete[_MOST_EPISODES_LISTED:] = ["..."]
        remedy = "download it"
        if complete:
            remedy += f", or pass episodes=[{', '.join(complete)}] for those that are here"
        if name.endswith(".mp4"):
            remedy += ", or leave the camera out with keys="
        return remedy

    # Reading

    def table(self, number: int, names: list[str]) -> Any:
        """Returns an episode's rows of these features and of the index columns, as an Arrow table."""
        if self._loaded is None or self._loaded[:2] != (number, names):
            meta, file = self.meta, self.data_file(number)
            entry = meta.entries[number]
            with reading(file):
                cursor = self._cursor("data", entry.data_file, names, meta.rows_in_file[entry.data_file])
                table = self._with_index_columns(cursor.read(meta.first_row[number], entry.length), number)
                self._check_index_columns(file, table, number)
            self._loaded = number, names, table
        return self._loaded[2]

    def joined_tables(self, episodes: list[int], names: list[str]) -> Iterator[tuple[Path, Any]]:
        """Yields the rows of these episodes with their file, many episodes at a time where they follow one another."""
        meta = self.meta
        runs: list[list[int]] = []
        file, stop, rows = None, 0, 0  # Of the last run.
        for number in sorted(episodes):
            entry = meta.entries[number]
            if (entry.data_file, meta.first_row[number]) != (file, stop) or rows > _JOINED_ROWS:
                runs.append([])
                rows = 0
            runs[-1].append(number)
            file, stop, rows = entry.data_file, meta.first_row[number] + entry.length, rows + entry.length
        for run in runs:
            yield self.data_file(run[0]), self._joined_table(run, names)

    def _joined_table(self, run: list[int], names: list[str]) -> Any:
        meta, file, lengths = self.meta, self.data_file(run[0]), [self.meta.entries[number].length for number in run]
        name = meta.entries[run[0]].data_file
        with reading(file):
            table = self._cursor("data", name, names, meta.rows_in_file[name]).read(
                meta.first_row[run[0]], sum(lengths)
            )
            if {*names, "episode_index"} <= set(table.column_names):
                numbers = column_to_numpy(file, table, "episode_index", "int64", ())
                if np.array_equal(numbers, np.repeat(run, lengths)):
                    return table
        # `table` adds the index columns that a file lacks, and says what is wrong with those that it has.
        return import_optional("pyarrow", "lerobot").concat_tables([self.table(number, names) for number in run])

    def final_obs(self, number: int, names: list[str]) -> tuple[Path, Any]:
        """Returns the file and the row with the observations after an episode's last action."""
        meta = self.meta
        entry = meta.entries[number]
        file = meta.folder / str(entry.final_obs_file)
        with reading(file):
            cursor = self._cursor("final obs", str(entry.final_obs_file), names, meta.episodes_in_file[entry.data_file])
            table = cursor.read(meta.index_in_file[number], 1)
            if table["episode_index"].to_pylist() != [number]:
                raise BadFile(file, f"it does not belong to this dataset's episodes; remove {NOTES}")
        return file, table

    def decoded(self, file: Path, table: Any, name: str) -> np.ndarray:
        """Returns a column of numbers or of encoded images as an array."""
        with reading(file, part=name):
            if self.is_camera(name):
                return stacked((self.cameras.image(file, name, cell) for cell in table[name].to_pylist()), len(table))
            dtype, shape = self.meta.feature(name)
            return column_to_numpy(file, table, name, str(dtype), shape)

    def frames(self, camera: str, number: int, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields a camera's frames at these rows of an episode. Each is valid until the next is asked for."""
        return self.frames_in(self.table(number, [] if self.is_video(camera) else [camera]), camera, number, rows)

    def frames_in(self, table: Any, camera: str, number: int, rows: np.ndarray) -> Iterator[np.ndarray]:
        """As `frames`, given the episode's `table`. Nothing is decoded before the first frame is asked for."""
        if self.is_video(camera):
            yield from self.cameras.video_frames(camera, number, self.timestamps(number, table), rows)
        else:
            file, cells = self.data_file(number), table[camera]
            yield from (self.cameras.image(file, camera, cells[row].as_py()) for row in rows.tolist())

    def undeclared_columns(self, number: int) -> list[str]:
        """The columns of an episode's data file that are no features."""
        name = self.meta.entries[number].data_file
        if self._undeclared[0] != name:
            with reading(file := self.meta.folder.unchanged(name)):
                columns = import_optional("pyarrow.parquet", "lerobot").read_schema(file).names
            known = {*self.meta.features, *INDEX_FEATURES, "__index_level_0__"}  # The last is pandas' row number.
            self._undeclared = name, [column for column in columns if column not in known]
        return self._undeclared[1]

    def timestamps(self, number: int, table: Any) -> np.ndarray:
        return column_to_numpy(self.data_file(number), table, "timestamp", "float64", ())

    def _cursor(self, role: str, file_name: str, names: list[str], rows: int) -> ParquetCursor:
        file = self.meta.folder.root / file_name
        if role in self._cursors and (self._cursors[role][0], self._cursors[role][1].path) != (names, file):
            self._cursors.pop(role)[1].close()
        if role not in self._cursors:
            self.meta.folder.unchanged(file_name)
            batch_size = 16 if any(name in self.meta.features and self.is_camera(name) for name in names) else 256
            needed = [name for name in names if name not in INDEX_DTYPES]
            self._cursors[role] = names, ParquetCursor(file, needed, INDEX_DTYPES, rows, batch_size)
        return self._cursors[role][1]

    def _with_index_columns(self, table: Any, number: int) -> Any:
        """Some datasets leave out those that follow from the rest."""
        frames = np.arange(len(table))
        implied = {"frame_index": frames, "timestamp": frames / self.meta.fps, "episode_index": frames * 0 + number}
        if len(self.meta.tasks) == 1:
            implied["task_index"] = frames * 0 + next(iter(self.meta.tasks))
        for name in INDEX_DTYPES:
            if name not in table.column_names:
                if name not in implied:
                    raise BadFile(self.data_file(number), f"it lacks the column {name}, which every dataset needs")
                table = table.append_column(name, [implied[name]])
        return table

    def _check_index_columns(self, file: Path, table: Any, number: int) -> None:
        """Raises unless the table is this episode's frames in order, with known tasks, at the declared fps."""
        meta = self.meta
        for name, wanted in (("episode_index", number), ("frame_index", np.arange(len(table)))):
            if (column_to_numpy(file, table, name, "int64", ()) != wanted).any():
                cause = f"the rows that the metadata gives episode {number} are not its {len(table)} frames"
                raise BadFile(file, f"{cause}, going by their {name}")
        task_index = column_to_numpy(file, table, "task_index", "int64", ())
        unknown_tasks = set(np.unique(task_index).tolist()).difference(meta.tasks)
        if unknown_tasks:
            raise BadFile(file, f"it has task_index {min(unknown_tasks)}, which is not in meta/tasks")
        intervals = np.diff(self.timestamps(number, table))
        interval = np.median(intervals) if len(intervals) else 0
        if interval > 0 and not 0.75 < interval * meta.fps < 1.33:
            data_file = meta.entries[number].data_file
            cause = f"its fps is {meta.fps:g}, but the frames in {data_file} are {interval:.4g} s apart"
            raise BadFile(meta.file, cause)

    def close_tables(self) -> None:
        self._loaded = None
        while self._cursors:
            self._cursors.popitem()[1][1].close()

    def close(self) -> None:
        """It also lets go of the decoders, whose threads a fork would lack. The next read opens all again."""
        self.close_tables()
        self.cameras = Cameras(self.meta, self.image_size, self.tolerance, self._reads_ahead)
