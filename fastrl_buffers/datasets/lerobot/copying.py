"""Copies episodes from LeRobot datasets into another: the same features, and the same encoded images and videos."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..concat import Concat
from ..round_trip_notes import Notes
from ..statistics import Stats
from .cameras import stacked
from .episode_files import EpisodeFiles
from .metadata import INDEX_FEATURES, Metadata
from .new_files import NewEpisode, NewFiles
from .reader import LeRobotDataset
from .stored_stats import dataset_stats, episode_stats
from .video_writers import Clip

_RENUMBERED = [name for name in INDEX_FEATURES if name != "timestamp"]


def readers_to_copy(steps: Any, old: Metadata | None) -> list[LeRobotDataset]:
    """Returns the readers that `steps` consists of, if they store the same as each other and as `old`. Else none."""
    sources = steps.sources if isinstance(steps, Concat) else [steps]
    if not all(isinstance(source, LeRobotDataset) and source._fb_features_to_copy() for source in sources):
        return []
    forms = [_form(source._fb_files.meta, source._fb_features_to_copy()) for source in sources]
    wanted = forms[0] if old is None else _form(old, list(old.features))
    return sources if all(form == wanted for form in forms) else []


def _form(meta: Metadata, names: list[str]) -> tuple[Any, ...]:
    features = {name: meta.features[name] for name in names if name not in INDEX_FEATURES}
    return features, meta.fps, meta.notes and {column for column in meta.notes.columns if column.name in names}


def notes_to_copy(reader: LeRobotDataset, names: list[str]) -> Notes | None:
    notes = reader._fb_files.meta.notes
    return notes and Notes([column for column in notes.columns if column.name in names])


def copy_episodes(readers: list[LeRobotDataset], out: NewFiles, task: str | None, partial: bool) -> Iterator[int]:
    """Yields the length of each episode, once it is written."""
    for reader in readers:
        files = reader._fb_copy()._fb_files
        meta, notes = files.meta, files.meta.notes
        own_stats, total_stats = episode_stats(meta), dataset_stats(meta)
        is_whole = len(readers) == 1 and partial and sorted(reader.episodes) == sorted(meta.entries)
        if is_whole and not out.episode_count:
            out.total_stats = {name: stats for name, stats in total_stats.items() if name not in _RENUMBERED}
        try:
            for number in reader.episodes:
                if notes and out.notes:
                    if not partial and (number in notes.first_steps or number in notes.unfinished):
                        continue
                    out.notes.copy_episode(out.episode_count, notes, number)
                length = meta.entries[number].length
                known = {name: stats | {"count": np.array([length])} for name, stats in total_stats.items()}
                out.add(_episode(files, number, list(out.features), task, known | own_stats.get(number, {})))
                yield length
        finally:
            files.close()


def _episode(
    files: EpisodeFiles, number: int, names: list[str], task: str | None, known: dict[str, Stats]
) -> NewEpisode:
    meta, file = files.meta, files.data_file(number)
    names = [name for name in names if name not in INDEX_FEATURES]
    in_table = [name for name in names if not files.is_video(name)]
    table = files.table(number, in_table)
    timestamps = files.timestamps(number, table)
    tasks = [meta.tasks[index] if task is None else task for index in files.decoded(file, table, "task_index").tolist()]

    columns, videos, values, stats = {"timestamp": timestamps.astype(np.float32)}, {}, {}, {}
    values["timestamp"] = columns["timestamp"]
    for name in names:
        if files.is_video(name):
            start = meta.entries[number].videos[name].start_seconds
            videos[name] = Clip(*files.cameras.locate(name, number, timestamps), start)
        elif files.is_camera(name):  # An image may lie in a file of its own, which stays behind.
            columns[name] = files.cameras.embedded(file, name, table[name])
        else:
            columns[name] = table[name]
        if files.is_camera(name) and name in known:
            stats[name] = known[name]
        elif files.is_video(name):
            values[name] = stacked(files.cameras.video_frames(name, number, timestamps), len(table))
        elif meta.feature(name).dtype:
            values[name] = files.decoded(file, table, name)
    final_obs = {}
    if meta.notes:
        noted = [str(column.name) for column in meta.notes.columns]
        observed = [name for name in names if name in noted and name.startswith("observation.")]
        row = files.final_obs(number, observed)[1]
        final_obs = {name: row[name] for name in observed}
    return NewEpisode(tasks, columns, {**videos}, final_obs, values, stats)
