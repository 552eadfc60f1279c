"""Copies episodes from LeRobot datasets into another, with all that those hold of them, read by us or not."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...core.files import BadFile, import_optional, reading
from ...core.leaves import Field
from ..draft import Draft
from ..images import encode_png
from ..round_trip_notes import Column, Notes
from ..side_files import Renumbering, SideFiles
from ..statistics import Stats
from .episode_files import EpisodeFiles
from .from_steps import codec_like, describe_feature, image_column, with_index_features
from .info import INDEX_FEATURES, Info
from .metadata import LONGEST_LENGTH
from .new_files import NewEpisode, NewFiles, has_several_splits, split_names
from .reader import LeRobotDataset
from .stats import is_possible, stored_by_episode, stored_totals
from .video_writers import Clip, Codec

_NUMBERS_TASKS = re.compile(r"annotation\..*|.+[._]task_index.*|task_index.+")  # Further features that number tasks.


class Source:
    """A LeRobot reader that is written, and what its dataset holds besides the rows, unless `rows_only` is set.

    Attributes:
        episodes: The numbers of those to write.
        features: The names of those to copy.
        unread: Those of them that the reader's rows lack.
        annotations: By episode, an Arrow table with its row of the further columns of meta/episodes.
        listed_tasks: By episode, the tasks that meta/episodes gives it. There may be more than its rows use.
    """

    def __init__(self, reader: LeRobotDataset, partial: bool, rows_only: bool) -> None:
        self.reader, self.rows_only = reader, rows_only
        self.meta = meta = reader._fb_files.meta
        self.episodes = [n for n in reader.episodes if partial or not (meta.notes and meta.notes.is_partial(n))]
        read, unread = reader.features_to_copy()
        self.unread = [] if rows_only else unread
        self.features = [name for name in meta.features if name in read or name in self.unread]
        self.annotations: dict[int, Any] = {}
        self.listed_tasks: dict[int, list[str]] = {}
        for table in () if rows_only else meta.listed_columns(set(self.episodes), meta.is_annotation):
            numbers, table = table["episode_index"].to_pylist(), table.drop_columns("episode_index")
            if "tasks" in table.column_names:
                self.listed_tasks |= dict(zip(numbers, table["tasks"].to_pylist()))
                table = table.drop_columns("tasks")
            if table.num_columns:
                self.annotations |= {number: table.slice(row, 1) for row, number in enumerate(numbers)}
        # Other programs would take such files for the new dataset's own, though the old one's metadata did not.
        cameras = "|".join(map(re.escape, meta.videos()))
        leftover = re.compile(
            rf"(data|meta/episodes|meta/fastrl_buffers)/chunk-[^/]*/[^/]*\.parquet|videos/({cameras})/chunk-\d+/file-\d+\.mp4"
        )
        is_own = meta.own_files()
        self.side_files = SideFiles(
            meta.folder, lambda n: is_own(n) or bool(leftover.fullmatch(n)), meta.entries, rows_only
        )

    def beyond_rows(self) -> list[str]:
        """Names what only a copy can carry, and a stream of the reader's rows cannot."""
        if self.rows_only or not self.episodes:
            return []
        meta, first = self.meta, self.episodes[0]
        columns = dict.fromkeys(name for table in self.annotations.values() for name in table.column_names)
        lost = [f"the feature {name}" for name in self.unread]
        lost += [f"the column {name} of meta/episodes" for name in columns if name != LONGEST_LENGTH]
        lost += [f"the file {name}" for name in self.side_files.numbered]
        lost += ["the splits in info.json"] if has_several_splits(meta.info) else []
        lost += ["the further columns of its tasks"] if meta.task_details else []
        with closing(self.reader._fb_copy()._fb_files) as files:
            lost += [f"the column {name}" for name in files.undeclared_columns(first)]
            timestamps = files.timestamps(first, files.table(first, []))
            for name in filter(files.is_video, self.features):
                if files.cameras.locate(name, first, timestamps)[0].has_other_streams:
                    lost.append(f"the sound of {name}")
        return lost

    def form(self) -> tuple[Any, ...]:
        return _form(self.meta, self.features)


def why_not_copied(sources: list[Source], fps: float, old: Info | None) -> str | None:
    """Returns None if the episodes can be copied as they are stored, and otherwise what stands in the way."""
    if changes := [name for source in sources for name in source.reader.changing_arguments()]:
        return f"the reader's {changes[0]} changes the rows"
    if any(source.meta.fps != fps for source in sources):
        return "fps changes"
    wanted = sources[0].form() if old is None else _form(old, list(old.features))
    return None if all(source.form() == wanted for source in sources) else "the datasets differ in their features"


def _form(meta: Info, names: list[str]) -> tuple[Any, ...]:
    """What datasets must share to be joined without reading their rows."""
    features: dict[str, Any] = {}
    for name in set(names).difference(INDEX_FEATURES):
        (dtype, shape), entry = meta.features[name], meta.info["features"][name]
        if _is_colour_camera(meta, name):
            features[name] = shape
        else:  # The `info` of a depth video says what its values mean.
            features[name] = dtype or entry["dtype"], shape, None if dtype else entry.get("info")
    return features, meta.notes and {column for column in meta.notes.columns if column.name in names}


def _is_colour_camera(meta: Info, name: str) -> bool:
    return meta.features[name].dtype in ("image", "video") and 3 in meta.features[name].shape[::2]


class Copy:
    """One copy of `sources` into a new dataset, or onto the end of `old`.

    Args:
        info: For info.json. For a new dataset, its `features` are what the user has given of them.
        codec: With `encodes`, how the cameras are stored. None stands for PNG.
        encodes: Whether the cameras are encoded again, even if they are stored that way already.
    """

    def __init__(
        self, sources: list[Source], info: dict[str, Any], old: Info | None, codec: Codec | None, encodes: bool
    ) -> None:
        self._sources, self._old, self._encodes = sources, old, encodes
        first = sources[0]
        self._cameras = [name for name in first.features if _is_colour_camera(first.meta, name)]
        if old is None:
            self._info: dict[str, Any] = info | {"features": self._features(info, codec), "splits": self._splits()}
            notes = first.meta.notes
            self._notes = notes and Notes([column for column in notes.columns if column.name in first.features])
        else:
            if any(has_several_splits(source.meta.info) and not source.rows_only for source in sources):
                raise ValueError(
                    "an append cannot carry the splits in info.json; pass rows_only=True to leave them out"
                )
            self._info, self._notes = info, old.notes
        features = self._info["features"]
        self._codecs = {name: codec for name in self._cameras if (codec := codec_like(features[name]))}
        rows = (table for source in sources for table in source.annotations.values())
        self._annotation_fields = _common_fields(list({table.schema: None for table in rows}))

    def _features(self, info: dict[str, Any], codec: Codec | None) -> dict[str, Any]:
        first, given = self._sources[0], info.get("features", {})
        own = first.reader.metadata["features"]
        features = {name: own[name] | given.get(name, {}) for name in first.features}
        for name in self._cameras:
            if self._encodes or len({source.meta.features[name].dtype for source in self._sources}) > 1:
                with closing(first.reader._fb_copy()._fb_files) as files:
                    shape = next(files.frames(name, first.episodes[0], np.arange(1))).shape
                kept = {key: value for key, value in features[name].items() if key not in ("info", "video_info")}
                column = Column(name, name, Field(torch.uint8, shape))
                features[name] = kept | describe_feature(column, info["fps"], codec, {})
            elif (details := features[name].get("info") or {}).get("video.pix_fmt") == "gbrp":
                kept = {key: value for key, value in details.items() if key != "video.pix_fmt"}
                features[name]["info"] = kept | {"video.crf": 0}  # As `describe_feature` has it, for LeRobot's sake.
        return with_index_features(features) | {name: own[name] for name in ("timestamp",) if name in own}

    def _splits(self) -> dict[str, str] | None:
        """Gives each split of info.json the new numbers of its episodes."""
        if not any(has_several_splits(source.meta.info) and not source.rows_only for source in self._sources):
            names = {name for source in self._sources for name in split_names(source.meta.info)}
            return {names.pop(): "all"} if len(names) == 1 else None
        members: dict[str, list[int]] = {}
        first = 0
        for source in self._sources:
            splits = source.meta.info["splits"] if has_several_splits(source.meta.info) else {"train": f"0:{2**62}"}
            for name, span in splits.items():
                with reading(source.meta.file, part=f"its split {name}"):
                    numbers = range(*map(int, span.split(":")))
                members.setdefault(name, []).extend(n for n, old in enumerate(source.episodes, first) if old in numbers)
            first += len(source.episodes)
        if scattered := [name for name, own in members.items() if any(b != a + 1 for a, b in pairwise(own))]:
            raise ValueError(
                f"the episodes of the split {scattered[0]!r} would not follow one another, which info.json needs; "
                "copy each split by itself, or pass rows_only=True to leave the splits out"
            )
        return {name: f"{own[0]}:{own[-1] + 1}" if own else "0:0" for name, own in members.items()}

    def write(self, draft: Draft, tasks: Iterator[list[str]] | None) -> Generator[int]:
        """Yields the length of each episode, once it is written. `tasks` has new texts for the readers' episodes."""
        with closing(NewFiles(draft, self._info, self._notes, self._codecs, self._old)) as out:
            task_numbers = [self._take_over_tasks(source, out, tasks is not None) for source in self._sources]
            self._copy_side_files(draft, out, task_numbers)
            self._keep_total_stats(out)
            for source, numbers in zip(self._sources, task_numbers):
                with closing(source.reader._fb_copy()._fb_files) as files:
                    yield from self._copy_episodes(source, files, out, numbers, tasks)
        out.write_metadata()

    def _copy_side_files(self, draft: Draft, out: NewFiles, task_numbers: list[dict[int, int]]) -> None:
        number, row = out.episode_count, out.frame_count
        for source, tasks in zip(self._sources, task_numbers):
            lengths = {old: entry.length for old, entry in source.meta.entries.items()}
            first_rows = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist()))
            keeps_numbers = source.episodes == list(lengths) == list(range(number, number + len(lengths)))
            row_shifts = []
            for old in source.episodes:
                row_shifts.append(row - first_rows[old])
                row += lengths[old]
            renumbering = None if keeps_numbers else Renumbering.of(source.episodes, number, row_shifts, tasks)
            source.side_files.copy_to(draft, renumbering)
            number += len(source.episodes)

    def _take_over_tasks(self, source: Source, out: NewFiles, are_replaced: bool) -> dict[int, int]:
        numbering = [name for name in source.features if _NUMBERS_TASKS.fullmatch(name)]
        numbering = [name for name in numbering if "int" in (source.meta.features[name].dtype or "")]
        numbers = out.tasks.take_over(source.meta) if numbering or not are_replaced else {}
        if numbering and any(old != new for old, new in numbers.items()):
            raise ValueError(
                f"{numbering[0]} of {source.reader.path} holds numbers of tasks, which would be other tasks' in the "
                "new dataset; leave it out with keys="
            )
        return numbers

    def _keep_total_stats(self, out: NewFiles) -> None:
        """A copy of all episodes keeps what stats.json has, as far as it can be right."""
        (source, *others), meta = self._sources, self._sources[0].meta
        if not others and self._old is None and sorted(source.episodes) == list(meta.entries):
            for name, stats in stored_totals(meta).items():
                is_left_out = name in INDEX_FEATURES or (name in meta.features and name not in source.features)
                is_of_all_rows = name in self._cameras or stats["count"][0] == meta.total_frames
                if not is_left_out and is_of_all_rows and is_possible(stats):
                    out.total_stats[name] = stats

    def _copy_episodes(
        self,
        source: Source,
        files: EpisodeFiles,
        out: NewFiles,
        task_numbers: dict[int, int],
        tasks: Iterator[list[str]] | None,
    ) -> Iterator[int]:
        meta, chosen = source.meta, set(source.episodes)
        files.require(source.episodes, source.features)
        cameras = [name for name in source.features if meta.info["features"][name]["dtype"] in ("image", "video")]
        stored_stats = stored_by_episode(meta, chosen, cameras)
        for number in source.reader.episodes:
            texts = next(tasks) if tasks else None
            if number in chosen:
                if meta.notes and out.notes:
                    out.notes.copy_episode(out.episode_count, meta.notes, number)
                episode = self._episode(source, files, number, stored_stats[number])
                if texts is None:
                    task_index = np.array([task_numbers[index] for index in episode.task_index.tolist()], np.int64)
                    used, listed = (
                        {meta.tasks[i] for i in set(episode.task_index.tolist())},
                        source.listed_tasks.get(number),
                    )
                    if isinstance(listed, list) and used < set(listed):
                        episode.annotations["tasks"] = [listed]
                else:
                    task_index = out.tasks.indices_of(texts)
                out.add(episode._replace(task_index=task_index))
                yield len(task_index)

    def _episode(self, source: Source, files: EpisodeFiles, number: int, stats: dict[str, Stats]) -> NewEpisode:
        meta, file, videos_of_source = source.meta, files.data_file(number), source.meta.videos()
        names = [name for name in source.features if name not in INDEX_FEATURES]
        undeclared = [] if source.rows_only else files.undeclared_columns(number)
        table = files.table(number, [name for name in names if name not in videos_of_source] + undeclared)
        timestamps, rows = files.timestamps(number, table), np.arange(len(table))

        columns = {name: table[name] for name in undeclared}
        columns["timestamp"] = timestamps.astype(self._info["features"]["timestamp"]["dtype"])
        videos: dict[str, Any] = {}
        values: dict[str, Any] = {"timestamp": columns["timestamp"]}
        for name in names:
            if files.is_camera(name):
                values[name] = files.frames_in(table, name, number, rows)
            elif meta.features[name].dtype and not meta.features[name].is_text:
                values[name] = files.decoded(file, table, name)

            stored_as = self._info["features"][name]["dtype"]
            if name in self._cameras and (self._encodes or stored_as != meta.features[name].dtype):
                frames = files.frames_in(table, name, number, rows)
                if stored_as == "video":
                    videos[name] = frames
                else:
                    columns[name] = image_column(map(encode_png, frames))
                if name in videos_of_source and not source.rows_only:
                    _require_only_frames(files.cameras.locate(name, number, timestamps)[0])
            elif name in videos_of_source:
                start = meta.entries[number].videos[name].start_seconds
                videos[name] = Clip(*files.cameras.locate(name, number, timestamps), start, not source.rows_only)
            elif files.is_camera(name):  # An image may lie in a file of its own, which stays behind.
                columns[name] = files.cameras.embedded(file, name, table[name])
            else:
                columns[name] = table[name]

        final_obs = None
        if meta.notes and files.has_final_obs(meta.entries[number]):
            noted = [str(column.name) for column in meta.notes.columns]
            observed = [name for name in names if name in noted and name.startswith("observation.")]
            row = files.final_obs(number, observed)[1]
            final_obs = {name: row[name] for name in observed}
        task_index = files.decoded(file, table, "task_index")
        return NewEpisode(task_index, columns, videos, final_obs, values, stats, self._annotations(source, number))

    def _annotations(self, source: Source, number: int) -> dict[str, Any]:
        pa, row = import_optional("pyarrow", "lerobot"), source.annotations.get(number)
        columns = {}
        for field in self._annotation_fields:
            is_there = row is not None and field.name in row.column_names
            columns[field.name] = row[field.name].cast(field.type) if row and is_there else pa.nulls(1, field.type)
        if longest := source.reader.longest_length:  # Which episodes ended at the time limit must not change.
            columns[LONGEST_LENGTH] = [source.meta.entries[number].longest_length or longest]
        return columns


def _common_fields(schemas: list[Any]) -> list[Any]:
    pa = import_optional("pyarrow", "lerobot")
    try:
        return list(pa.unify_schemas(schemas, promote_options="permissive")) if schemas else []
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(
            f"the datasets differ in a column of meta/episodes ({error}); pass rows_only=True to leave it out"
        ) from None


def _require_only_frames(index: Any) -> None:
    if index.has_other_streams:
        cause = "it has sound or other streams beside its frames, which encoding it again would lose"
        raise BadFile(index.path, f"{cause}; leave out video=, or pass rows_only=True")
