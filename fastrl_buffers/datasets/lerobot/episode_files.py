"""EpisodeFiles: reads the columns and frames of a LeRobot dataset's episodes, under the dataset's own names."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional, reading, require_file
from ..resizing import ImageSize
from .cameras import Cameras, stacked
from .hub import download_files, id_of_snapshot
from .info import INDEX_DTYPES, INDEX_FEATURES, INFO, NOTES
from .language import language_to_texts
from .metadata import EpisodeEntry, Metadata
from .parquet import ParquetCursor, column_to_numpy

TIMES = ""  # The name, which no feature has, of the timestamps in float64.
Columns = dict[str, np.ndarray]
ReadRun = Callable[[list[int]], tuple[Columns, list[int]]]  # It returns the rows of some episodes, and their lengths.
_JOINED_ROWS = 4096
_MOST_EPISODES_LISTED = 12  # In an error message.


class EpisodeFiles:
    """It keeps its last data file open, since the next episode is likely to be in it.

    The arguments are Cameras', except that `image_size` may be a plain tuple, as it is in a pickle.
    """

    def __init__(
        self, meta: Metadata, image_size: tuple[Any, ...] | None, tolerance: float | None, reads_ahead: bool = True
    ) -> None:
        self.meta, self.tolerance = meta, tolerance
        self.image_size = None if image_size is None else ImageSize(*image_size)
        self._reads_ahead = reads_ahead
        self.cameras = Cameras(meta, self.image_size, tolerance, reads_ahead)
        self._cursors: dict[str, tuple[list[str], ParquetCursor]] = {}  # For the data, and for the final observations.
        self._loaded: tuple[int, list[str], Any] | None = None  # The last result of `table`, with its arguments.
        self._read_ahead: dict[str, tuple[list[str], dict[int, Columns]]] = {}  # For both, the last run's episodes.
        self._joins_runs = True
        self._undeclared: tuple[str, list[str]] = "", []  # The last data file's columns that are no features.

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeFiles, (self.meta, self.image_size and tuple(self.image_size), self.tolerance, self._reads_ahead)

    def twin(self, reads_ahead: bool = True) -> "EpisodeFiles":
        """Returns another like this one, which has nothing open."""
        return EpisodeFiles(self.meta, self.image_size, self.tolerance, reads_ahead)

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
        if meta.downloads:
            wanted = {name for number in episodes for name in self._files_of(meta.entries[number], videos)}
            known = (name for entry in meta.entries.values() for name in self._files_of(entry, meta.videos()))
            download_files(meta.folder.root, wanted, chain(known, [INFO]))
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
        meta, repository = self.meta, id_of_snapshot(self.meta.folder.root)
        if meta.downloads:
            return "the Hub lacks it too, so leave its episodes out with episodes=, or its camera with keys="
        complete = [
            str(number)
            for number, entry in meta.entries.items()
            if all((meta.folder / file).is_file() for file in self._files_of(entry, videos))
        ]
        if len(complete) > _MOST_EPISODES_LISTED:
            complete[_MOST_EPISODES_LISTED:] = ["..."]
        remedy = "download it"
        if repository is not None:
            remedy += f" by reading 'hf://datasets/{repository}'"
        if complete:
            remedy += f", or pass episodes=[{', '.join(complete)}] for those that are here"
        if name.endswith(".mp4"):
            remedy += ", or leave the camera out with keys="
        return remedy

    # Reading

    def table(self, number: int, names: list[str]) -> Any:
        """Returns an episode's rows of these features and of the index columns, as an Arrow table."""
        if self._loaded is None or self._loaded[:2] != (number, names):
            self._loaded = number, names, self._table_of_run([number], names)
        return self._loaded[2]

    def _table_of_run(self, run: list[int], names: list[str]) -> Any:
        """As `table`, for episodes that follow one another in a file."""
        meta, file = self.meta, self.data_file(run[0])
        name, lengths = meta.entries[run[0]].data_file, np.array([meta.entries[number].length for number in run])
        with reading(file):
            cursor = self._cursor("data", name, names, meta.rows_in_file[name])
            table = cursor.read(meta.first_row[run[0]], int(lengths.sum()))
            starts = lengths.cumsum() - lengths
            index = {
                "episode_index": np.repeat(run, lengths),
                "frame_index": np.arange(len(table)) - starts.repeat(lengths),
            }
            table = self._with_index_columns(table, run[0], index)
            self._check_index_columns(file, table, index)
            self._check_fps(table, run[0], starts)
        return table

    def _runs(self, episodes: Iterable[int]) -> Iterator[list[int]]:
        """Cuts the episodes into runs that follow one another in a file, and have a few thousand rows at most."""
        meta = self.meta
        run: list[int] = []
        place, rows = None, 0  # Where the run ends, and its length.
        for number in episodes:
            entry = meta.entries[number]
            if run and ((entry.data_file, meta.first_row[number]) != place or rows + entry.length > _JOINED_ROWS):
                yield run
                run, rows = [], 0
            run.append(number)
            place, rows = (entry.data_file, meta.first_row[number] + entry.length), rows + entry.length
        if run:
            yield run

    def joined_tables(self, episodes: list[int], names: list[str]) -> Iterator[tuple[Path, Any]]:
        """Yields the rows of these episodes with their file, many episodes at a time where they follow one another."""
        for run in self._runs(sorted(episodes)):
            yield self.data_file(run[0]), self._table_of_run(run, names)

    def columns(self, number: int, names: list[str], later: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns an episode's rows of features that are no cameras, and its `TIMES`.

        The `later` episodes will be asked for next. Those that follow it in its file are read and decoded with it.
        """

        def read(run: list[int]) -> tuple[dict[str, np.ndarray], list[int]]:
            table, file = self._table_of_run(run, names), self.data_file(number)
            columns = {name: self.decoded(file, table, name) for name in names}
            return columns | {TIMES: self.timestamps(number, table)}, [self.meta.entries[each].length for each in run]

        return self._from_run("data", number, names, later, read)

    def final_columns(self, number: int, names: list[str], later: Iterable[int]) -> dict[str, np.ndarray]:
        """As `columns`, for the one row of `final_obs`."""

        def read(run: list[int]) -> tuple[dict[str, np.ndarray], list[int]]:
            file, table = self.final_obs(number, names, run)
            return {name: self.decoded(file, table, name) for name in names}, [1] * len(run)

        return self._from_run("final obs", number, names, later, read)

    def _from_run(self, role: str, number: int, names: list[str], later: Iterable[int], read: ReadRun) -> Columns:
        held_names, by_episode = self._read_ahead.get(role, ([], {}))
        if held_names != names or number not in by_episode:
            run = next(self._runs(chain([number], later))) if self._joins_runs else [number]
            try:
                columns, lengths = read(run)
            except BadFile:
                if len(run) == 1:
                    raise
                self._joins_runs = False  # The fault may be a later episode's, which is to report it.
                run, (columns, lengths) = [number], read([number])
            by_episode = {
                each: {name: column[stop - length : stop] for name, column in columns.items()}
                for each, length, stop in zip(run, lengths, accumulate(lengths))
            }
            self._read_ahead[role] = names, by_episode
        return by_episode[number]

    def final_obs(self, number: int, names: list[str], run: list[int] | None = None) -> tuple[Path, Any]:
        """Returns the file and the row with the observations after an episode's last action, or those of a `run`."""
        meta, run = self.meta, run or [number]
        entry = meta.entries[number]
        file = meta.folder / str(entry.final_obs_file)
        with reading(file):
            cursor = self._cursor("final obs", str(entry.final_obs_file), names, meta.episodes_in_file[entry.data_file])
            table = cursor.read(meta.index_in_file[number], len(run))
            if table["episode_index"].to_pylist() != run:
                raise BadFile(file, f"it does not belong to this dataset's episodes; remove {NOTES}")
        return file, table

    def decoded(self, file: Path, table: Any, name: str) -> np.ndarray:
        """Returns a column of numbers, text or encoded images as an array."""
        with reading(file, part=name):
            if self.is_camera(name):
                return stacked((self.cameras.image(file, name, cell) for cell in table[name].to_pylist()), len(table))
            dtype, shape = self.meta.feature(name)
            if dtype == "language":
                return language_to_texts(table[name])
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
            batch_size = 16 if any(name in self.meta.features and self.is_camera(name) for name in names) else 1024
            needed = [name for name in names if name not in INDEX_DTYPES]
            self._cursors[role] = names, ParquetCursor(file, needed, INDEX_DTYPES, rows, batch_size)
        return self._cursors[role][1]

    def _with_index_columns(self, table: Any, number: int, index: Columns) -> Any:
        """Some datasets leave out those that follow from the rest."""
        implied = index | {"timestamp": index["frame_index"] / self.meta.fps}
        if len(self.meta.tasks) == 1:
            implied["task_index"] = np.full(len(table), next(iter(self.meta.tasks)))
        for name in INDEX_DTYPES:
            if name not in table.column_names:
                if name not in implied:
                    raise BadFile(self.data_file(number), f"it lacks the column {name}, which every dataset needs")
                table = table.append_column(name, [implied[name]])
        return table

    def _check_index_columns(self, file: Path, table: Any, index: Columns) -> None:
        """Raises unless the table is these episodes' frames in order, with known tasks."""
        meta = self.meta
        for name, wanted in index.items():
            if (differs := column_to_numpy(file, table, name, "int64", ()) != wanted).any():
                number = index["episode_index"].item(differs.argmax())
                length = meta.entries[number].length
                cause = f"the rows that the metadata gives episode {number} are not its {length} frames"
                raise BadFile(file, f"{cause}, going by their {name}")
        task_index = column_to_numpy(file, table, "task_index", "int64", ())
        unknown_tasks = set(np.unique(task_index).tolist()).difference(meta.tasks)
        if unknown_tasks:
            raise BadFile(file, f"it has task_index {min(unknown_tasks)}, which is not in meta/tasks")

    def _check_fps(self, table: Any, number: int, starts: np.ndarray) -> None:
        """Raises unless the episodes that begin at these rows have the declared fps."""
        meta, times = self.meta, self.timestamps(number, table)

        def is_off(interval: Any) -> Any:
            return (interval > 0) & ((interval * meta.fps <= 0.75) | (interval * meta.fps >= 1.33))

        if not is_off(np.diff(times)).any():
            return
        for own_times in np.split(times, starts[1:]):
            if len(own_times) > 1 and is_off(interval := np.median(np.diff(own_times))):
                data_file = meta.entries[number].data_file
                cause = f"its fps is {meta.fps:g}, but the frames in {data_file} are {interval:.4g} s apart"
                raise BadFile(meta.file, cause)

    def close_tables(self) -> None:
        self._loaded, self._read_ahead = None, {}
        while self._cursors:
            self._cursors.popitem()[1][1].close()

    def close(self) -> None:
        """It also lets go of the decoders, whose threads a fork would lack. The next read opens all again."""
        self.close_tables()
        self.cameras = Cameras(self.meta, self.image_size, self.tolerance, self._reads_ahead)
