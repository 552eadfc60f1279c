"""`write_lerobot` writes steps as a LeRobot dataset, v3.0, or appends them to one."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from tensordict import TensorDictBase

from ...core.checks import check_bool, check_float
from ...core.files import PathLike, as_path, import_optional, reading
from ...core.iterable_source import spec_behind
from ...core.leaves import as_tensor, to_tensordict
from ...core.ragged import Ragged
from ...core.tasks import tasks_of
from ...core.user_code import call_without_grad
from ..base_reader import Episode
from ..concat import readers_played, require_same_names
from ..draft import Draft, drafting
from ..episode_sorter import EpisodeSorter
from ..replacing import carry_beside_rows, is_unused, make_room, sources_replaced
from ..round_trip_notes import Notes
from ..single_pass import iterate_once, progress_bar, readers_of, told
from ..text import is_text_field
from .copying import Copy, Source, why_not_copied
from .feature_names import plan_columns
from .from_steps import codec_like, columns_to_append, describe_feature, new_episode, with_index_features
from .info import DATA, EPISODES, INFO, VIDEO, Info
from .new_files import NewFiles, last_file_number
from .parquet import parquet_rows
from .reader import LeRobotDataset
from .video_writers import CODECS, Codec

Task = str | Callable[[TensorDictBase], str | Ragged]


class _Job(NamedTuple):
    """The checked arguments of `write_lerobot`."""

    steps: Any
    info: dict[str, Any]  # For info.json: `fps`, `robot_type`, any `features` upstream, and whatever else is carried.
    task: Task | None
    video: bool | str | None
    partial: bool
    progress: bool | None
    old: Info | None  # The dataset that is appended to.

    @property
    def codec(self) -> Codec | None:
        return CODECS[self.video if isinstance(self.video, str) else "lossless"] if self.video else None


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
    if not (isinstance(task, str | None) or callable(task)):
        raise TypeError(f"task must be a string, or a function of a step that returns one, not {task!r}")
    if video not in (None, False, True, "h264", "av1"):
        raise ValueError(f"video must be False, True, 'h264' or 'av1', not {video!r}")
    if not isinstance(robot_type, str | None):
        raise TypeError(f"robot_type must be a string, not {robot_type!r}")
    if check_bool("append", append) and overwrite:
        raise ValueError("append and overwrite exclude each other; give one of them")

    check_bool("partial", partial)
    check_bool("rows_only", rows_only)

    with drafting(path if isinstance(path, Draft) else root) as draft:
        old = _dataset_to_append_to(draft.root) if append and not is_unused(draft.root) else None
        info = _info_for(steps, fps, metadata, robot_type, old)
        if video == "av1" and info["fps"] > 240:
            raise ValueError(f"video='av1' takes an fps of at most 240, not {info['fps']}; pass video='h264'")
        job = _Job(steps, info, task, video, partial, progress, old)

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


def _dataset_to_append_to(root: Path) -> Info:
    if not (root / INFO).is_file():
        raise FileExistsError(f"append adds only to a LeRobot dataset, and {root} has no {INFO}; choose another path")
    old = Info(root, follow_links=False)
    is_usual = old.info.get("data_path") == DATA and old.info.get("video_path") in (None, VIDEO)
    if old.has_a_file_per_episode or not is_usual or _totals_listed(old) != (old.total_episodes, old.total_frames):
        raise ValueError(
            f"append needs v3.0 with LeRobot's own paths, and episodes that are numbered up to info.json's totals, "
            f"which {root} lacks; convert it first, with write_lerobot(read_lerobot(path), new_path), or the "
            "command's convert --to lerobot"
        )
    return old


def _totals_listed(old: Info) -> tuple[int, int]:
    """The episodes and the frames that the dataset has, going by the last episode that meta/episodes lists."""
    number = last_file_number(old.folder.root, EPISODES)
    if number is None:
        return 0, 0
    with reading(file := old.folder / EPISODES.format(**number._asdict())):
        rows = parquet_rows(file, ("episode_index", "dataset_to_index").__contains__)
        return max(((row["episode_index"] + 1, row["dataset_to_index"]) for row in rows), default=(0, 0))


def _info_for(steps: Any, fps: Any, metadata: Any, robot_type: str | None, old: Info | None) -> dict[str, Any]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping such as a reader's, not {type(metadata).__name__}")
    upstream = [each for each in told(steps, "metadata") if each and "features" in each]
    info = {"robot_type": None, **(upstream[0] if upstream else {}), **(metadata or {})}
    if robot_type is not None:
        info["robot_type"] = robot_type
    if fps is None:
        fps, rates = spec_behind(steps).fps, [rate for rate in told(steps, "fps") if rate]
        if fps is None and not rates:
            fps = info.get("fps") or (old and old.fps)
        if not fps:
            cause = f"the streams upstream differ, with {rates}" if rates else "no reader upstream stores it"
            raise TypeError(f"fps must be given, since {cause}")
    rate = Fraction(check_float("fps", fps, 1e-3, 1e4)).limit_denominator(1001)
    info["fps"] = int(rate) if rate.denominator == 1 else float(rate)
    try:
        json.dumps(info)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must hold only text, numbers, lists and dicts ({error})") from None

    robots = {info["robot_type"], old.info.get("robot_type") if old else None}
    if robot_type is None and metadata is None:
        robots |= {each.get("robot_type") for each in upstream}
    if len(robots := robots - {None}) > 1:
        raise ValueError(
            f"the episodes are of the robots {sorted(map(str, robots))}; if they are alike, give one as robot_type"
        )
    _require_same_names(steps, (metadata or {}).get("features", {}), old)
    if old is not None and not abs(info["fps"] - old.fps) < 1e-3:
        raise ValueError(f"fps is {info['fps']}, but the dataset at {old.folder.root} has {old.fps}; write a new one")
    return info if old is None else old.info


def _require_same_names(steps: Any, given: Mapping[str, Any], old: Info | None) -> None:
    """The names that the user has `given` for a feature stand for those of all readers upstream."""
    datasets = []
    if old is not None:
        in_table = [name for name, feature in old.features.items() if feature.dtype not in ("image", "video", None)]
        datasets.append({name: old.info["features"][name].get("names") for name in in_table})
        datasets.append({name: given[name].get("names") for name in in_table if name in given})
    for reader in readers_of(steps):
        if isinstance(reader, LeRobotDataset):
            names = dict(reader._fb_entry_names().values())
            datasets.append({name: own for name, own in names.items() if "names" not in given.get(name, {})})
    require_same_names(datasets, "then give the names as metadata")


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
            texts += _call_for_each_row(task, next(items))
        yield texts


def _write_steps(job: _Job, items: Iterator[Any], draft: Draft) -> None:
    info, old, texts = job.info, job.old, tasks_of(job.steps)
    sorter = EpisodeSorter("write_lerobot", items, ["obs", "pixels"], job.partial)
    if job.task is None and not texts and not is_text_field(sorter.layout.fields.get("task")):
        raise TypeError(
            "task must be given, since the steps have no text 'task', and no reader upstream has their tasks"
        )
    columns = plan_columns(sorter) if old is None else columns_to_append(sorter, old)
    notes = Notes(columns) if old is None else old.notes
    codecs: dict[str, Codec] = {}
    if old is None:
        codec, known = job.codec, info.get("features", {})
        features = {str(c.name): describe_feature(c, info["fps"], codec, known.get(c.name, {})) for c in columns}
        info = info | {"features": with_index_features(features)}
        codecs = {name: codec for name, feature in features.items() if codec and feature["dtype"] == "video"}
    else:
        codecs = {name: codec for name, feature in info["features"].items() if (codec := codec_like(feature))}

    with closing(NewFiles(draft, info, notes, codecs, old)) as out:
        for episode in sorter:
            leaves = notes.record_episode(out.episode_count, episode) if notes else _as_others_store(episode, out)
            task_index = out.tasks.indices_of(_task_of_each_step(episode, job.task, texts))
            out.add(new_episode(leaves, task_index, columns, sorter.obs_keys if notes else None, list(codecs)))
    out.write_metadata()


def _as_others_store(episode: Episode, out: NewFiles) -> dict[Any, Any]:
    """Returns the leaves for another program's dataset, unless that has no place for what they say."""
    for key, name in (("reward", "next.reward"), ("terminated", "next.done")):
        if name not in out.features and episode.leaves[key].any():
            raise ValueError(
                f"the dataset has no feature {name}, so the steps' {key!r} would be lost; write a new dataset, or set "
                "it to zero in a stage"
            )
    if "next.truncated" not in out.features:
        return episode.leaves
    return episode.leaves | {"terminated": episode.leaves["terminated"] | episode.leaves["truncated"]}


def _task_of_each_step(episode: Episode, task: Task | None, texts: dict[int, str]) -> list[str]:
    if isinstance(task, str):
        return [task] * episode.length
    if task is None:
        return _tasks_in(episode.leaves, texts)
    rows = to_tensordict({key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}, (episode.length,))
    return _call_for_each_row(task, rows)


def _tasks_in(leaves: dict[Any, Any], texts: dict[int, str]) -> list[str]:
    """Returns the text of each row's `task_index`, or else its `task`. Where it has both, they must agree."""
    own = leaves["task"].tolist() if "task" in leaves and leaves["task"].dtype == object else None
    if own is not None and not (texts and "task_index" in leaves):
        return own
    indices: list[Any] = leaves["task_index"].tolist() if "task_index" in leaves else [None]
    if unknown := set(indices).difference(texts):
        raise ValueError(f"task must be given, since the task_index {unknown.pop()} of some steps has no text")
    for index, text in zip(indices, own or ()):
        if text != texts[index]:
            raise ValueError(
                f"a step has the task {text!r:.80}, but its task_index stands for {texts[index]!r:.80}; exclude one "
                "of the two keys"
            )
    return [texts[index] for index in indices]


def _call_for_each_row(task: Callable[[TensorDictBase], str | Ragged], rows: TensorDictBase) -> list[str]:
    results = [call_without_grad("task", task, row) for row in rows.unbind(0)]
    found = [result.tolist() if type(result) is Ragged else result for result in results]
    for text in found:
        if not isinstance(text, str):
            raise TypeError(f"task must return a string, not {text!r}")
    return found
