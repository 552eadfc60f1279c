"""`write_lerobot` writes steps as a LeRobot dataset, v3.0, or appends them to one."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ...core.checks import check_bool
from ...core.files import PathLike, as_path, import_optional
from ...core.tasks import tasks_of
from ..concat import readers_played
from ..draft import Draft, drafting
from ..episode_sorter import EpisodeSorter
from ..replacing import carry_beside_rows, make_room, sources_replaced
from ..single_pass import iterate_once, progress_bar
from .copying import Copy, Source, why_not_copied
from .from_steps import OBS_NAMES, plan_features, write_episodes
from .info import Info
from .reader import LeRobotDataset
from .step_tasks import Task, call_for_each_row, check_task, require_tasks, task_of_each_step
from .target import codec_for, dataset_to_append_to, info_for
from .video_writers import Codec


class _Job(NamedTuple):
    """The checked arguments of `write_lerobot`."""

    steps: Any
    info: dict[str, Any]
    task: Task | None
    video: bool | str | None
    codec: Codec | None
    partial: bool
    progress: bool | None
    old: Info | None  # The dataset that is appended to.


def write_lerobot(
    steps: Any,
    path: PathLike,
    fps: float | None = None,
    task: Task | None = None,
    append: bool = False,
    metadata: Mapping[str, Any] | None = None,
    *,
    video: bool | str | None = None,
    robot_type: str | None = None,
    partial: bool = True,
    overwrite: bool = False,
    rows_only: bool = False,
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a LeRobot dataset, which `read_lerobot` reads back without loss.

    A LeRobot reader, or a `concat` of such, is copied with all that its dataset holds, and no video is encoded again.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its envs may be interleaved.
        path: The folder to create.
        fps: The number of steps a second. The default is that of the reader upstream.
        task: The text of every step's task, or a function that is given one row and returns its task. The default is
            the text of each row's `task_index`, from the reader upstream or the buffer, or else the rows' text `task`.
        append: Whether to add the episodes to a dataset that is at `path`. It is left whole if that fails.
        metadata: As a reader's, which is the default. It gives the `robot_type`, and the `names` of the `features`.
        video: False stores images as PNG, and True as lossless H.264. "h264" and "av1" are smaller, and lossy. The
            default is PNG, unless the episodes are copied or appended.
        robot_type: The name of the robot, in place of the one in `metadata`.
        partial: Whether to keep episodes that lack their start or their end.
        overwrite: Whether to replace a dataset that is at `path`. That happens once the new one is complete.
        rows_only: Whether a copy may leave out what the reader's rows lack, such as depth videos and annotations.
        progress: Whether to show a progress bar. By default it shows once the work has taken 2 s.
    """
    import_optional("pyarrow.parquet", "lerobot")
    root = as_path("path", path)
    check_task("task", task)
    if check_bool("append", append) and overwrite:
        raise ValueError("append and overwrite exclude each other; give one of them")

    check_bool("partial", partial)
    check_bool("rows_only", rows_only)

    with drafting(path if isinstance(path, Draft) else root) as draft:
        old = dataset_to_append_to(draft.root) if append else None
        info = info_for(steps, fps, metadata, robot_type, old)
        job = _Job(steps, info, task, video, codec_for(video, info["fps"]), partial, progress, old)

        played = [Source(reader, partial, rows_only) for reader in readers_played(steps, LeRobotDataset)]
        sources = played or (sources_replaced(steps, draft, rows_only) if overwrite else [])
        if old is None:
            make_room(draft, overwrite, [source.side_files for source in sources if source.side_files])
        obstacle = why_not_copied(played, info["fps"], old) if played else "its rows are to take its place"
        if obstacle is None:
            _copy(played, job, draft)
        else:
            for source in sources:
                carry_beside_rows(source, draft, source.beyond_rows(), obstacle)
            with closing(iterate_once("steps", steps, "write_lerobot", progress)) as items:
                _write_steps(job, items, draft)
    return root


def _copy(sources: list[Source], job: _Job, draft: Draft) -> None:
    lengths = [source.meta.entries[number].length for source in sources for number in source.episodes]
    if not lengths:
        raise ValueError("write_lerobot got no whole episode; choose some, or pass partial=True")
    tasks = None if job.task is None else _tasks_of_copied_episodes(sources, job.steps, job.task)
    copy = Copy(sources, job.info, job.old, job.codec, encodes=job.video is not None)
    with progress_bar("write_lerobot", sum(lengths), job.progress) as bar, closing(copy.write(draft, tasks)) as written:
        for rows in written:
            bar.update(rows)


def _tasks_of_copied_episodes(sources: list[Source], steps: Any, task: Task) -> Iterator[list[str]]:
    items = iterate_once("steps", steps, "write_lerobot", False) if callable(task) else iter(())
    for length in (source.meta.entries[number].length for source in sources for number in source.reader.episodes):
        texts = [task] * length if isinstance(task, str) else []
        while len(texts) < length and callable(task):
            texts += call_for_each_row(task, next(items))
        yield texts


def _write_steps(job: _Job, items: Iterator[Any], draft: Draft) -> None:
    sorter, texts = EpisodeSorter("write_lerobot", OBS_NAMES, job.partial), tasks_of(job.steps)
    episodes = sorter.episodes_of(items)
    require_tasks(job.task, texts, sorter.layout)
    with_tasks = ((episode, task_of_each_step(episode.leaves, job.task, texts)) for episode in episodes)
    write_episodes(draft, plan_features(sorter, job.info, job.codec, job.old), job.old, with_tasks)
