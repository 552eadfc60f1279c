"""`write_lerobot` writes steps as a LeRobot dataset, v3.0, or appends them to one."""

import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from tensordict import TensorDictBase

from ...core.checks import check_bool, check_float
from ...core.files import PathLike, as_path, import_optional
from ...core.layout import as_tensor, to_tensordict
from ...core.tasks import tasks_of
from ...core.user_code import call_without_grad
from ...system.escaping import errors_escaped
from ..base_reader import Episode
from ..episode_sorter import EpisodeSorter
from ..new_folder import new_folder
from ..round_trip_notes import Notes
from ..single_pass import known_row_count, progress_bar, told
from .copying import copy_episodes, notes_to_copy, readers_to_copy
from .feature_names import plan_columns
from .from_steps import codec_like, columns_to_append, describe_feature, new_episode
from .metadata import DATA, INDEX_FEATURES, INFO, VIDEO, Metadata
from .new_files import NewFiles
from .reader import LeRobotDataset
from .video_writers import CODECS, Codec

Task = str | Callable[[TensorDictBase], str]


class _Job(NamedTuple):
    """The checked arguments of `write_lerobot`."""

    steps: Any
    info: dict[str, Any]  # For info.json: `fps`, `robot_type`, any `features` upstream, and whatever else is carried.
    task: Task | None
    video: bool | str | None
    partial: bool
    progress: bool | None
    old: Metadata | None  # The dataset that is appended to.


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
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a LeRobot dataset, which `read_lerobot` reads back without loss.

    A LeRobot reader, or a `concat` of such, is copied: its features stay as they are, and no video is encoded again.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its envs may be interleaved.
        path: The folder to create.
        fps: The number of steps a second. The default is that of the reader upstream.
        task: The text of every step's task, or a function that is given one row and returns its task. The default is
            the text of each row's `task_index`, from the reader upstream or the buffer.
        append: Whether to add the episodes to a dataset that is at `path`. It is left whole if that fails.
        metadata: As a reader's, which is the default. It gives the `robot_type`, and the `names` of the `features`.
        video: False stores images as PNG, and True as lossless H.264. "h264" and "av1" are smaller, and lossy. The
            default is PNG, unless the episodes are copied or appended.
        robot_type: The name of the robot, in place of the one in `metadata`.
        partial: Whether to keep episodes that lack their start or their end.
        overwrite: Whether to replace a dataset that is at `path`. That happens once the new one is complete.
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

    with errors_escaped():
        old = _dataset_to_append_to(root) if append and root.is_dir() and any(root.iterdir()) else None
        info = _info_for(steps, fps, metadata, robot_type, old)
        if video == "av1" and info["fps"] > 240:
            raise ValueError(f"video='av1' takes an fps of at most 240, not {info['fps']}; pass video='h264'")
        job = _Job(steps, info, task, video, check_bool("partial", partial), progress, old)
        readers = [] if callable(task) or video is not None else readers_to_copy(steps, old)
        with new_folder(root, overwrite, extends=INFO if old else None) as draft:
            if readers and readers[0].fps == info["fps"]:
                _copy(readers, job, draft)
            else:
                _write_steps(job, draft)
    return root


def _dataset_to_append_to(root: Path) -> Metadata:
    old = Metadata(root, follow_links=False)
    is_usual = old.info["data_path"] == DATA and old.info.get("video_path") in (None, VIDEO)
    if old.has_a_file_per_episode or not is_usual or list(old.entries) != list(range(len(old.entries))):
        raise ValueError(
            f"append needs v3.0 with LeRobot's own paths and numbers, which {root} lacks; convert it first, with "
            "write_lerobot(read_lerobot(path), new_path), or the command's convert --to lerobot"
        )
    return old


def _info_for(steps: Any, fps: Any, metadata: Any, robot_type: str | None, old: Metadata | None) -> dict[str, Any]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping such as a reader's, not {type(metadata).__name__}")
    upstream = [each for each in told(steps, "metadata") if each and "features" in each]
    info = {"robot_type": None, **(upstream[0] if upstream else {}), **(metadata or {})}
    if robot_type is not None:
        info["robot_type"] = robot_type
    if fps is None:
        rates = [rate for rate in told(steps, "fps") if rate] or [info.get("fps") or (old and old.fps)]
        if len(rates) > 1 or not rates[0]:
            cause = f"the readers upstream have {rates}" if rates[0] else "no reader upstream stores it"
            raise TypeError(f"fps must be given, since {cause}")
        fps = rates[0]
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
    if metadata is None:
        _require_same_names([*upstream, *([old.info] if old else [])])
    if old is not None and not abs(info["fps"] - old.fps) < 1e-3:
        raise ValueError(f"fps is {info['fps']}, but the dataset at {old.folder.root} has {old.fps}; write a new one")
    return info if old is None else old.info


def _require_same_names(infos: list[Mapping[str, Any]]) -> None:
    """Raises if datasets have the same joints in different orders."""
    first_names: dict[str, list[Any]] = {}
    for info in infos:
        for name, feature in info["features"].items():
            names = feature.get("names")
            if feature.get("dtype") not in ("image", "video") and isinstance(names, list):
                first = first_names.setdefault(name, names)
                if first != names and sorted(map(str, first)) == sorted(map(str, names)):
                    raise ValueError(
                        f"{name} has its entries in the order {first} in one dataset, and {names} in another; "
                        "reorder one's with a stage, and then give the names as metadata"
                    )


def _with_index_features(features: dict[str, Any]) -> dict[str, Any]:
    types = {name: "float32" if name == "timestamp" else "int64" for name in INDEX_FEATURES}
    return features | {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in types.items()}


def _copy(readers: list[LeRobotDataset], job: _Job, draft: Path) -> None:
    names, info = readers[0]._fb_features_to_copy() or [], job.info
    if job.old is None:
        own, given = readers[0].metadata["features"], info.get("features", {})
        features = {name: own[name] | given.get(name, {}) for name in names}
        info = info | {"features": _with_index_features(features)}
    notes = job.old.notes if job.old else notes_to_copy(readers[0], names)
    with closing(NewFiles(draft, info, notes, {}, job.old)) as out:
        before = out.episode_count
        with progress_bar("write_lerobot", known_row_count(job.steps), job.progress) as bar:
            for rows in copy_episodes(readers, out, job.task if isinstance(job.task, str) else None, job.partial):
                bar.update(rows)
    if out.episode_count == before:
        raise ValueError("write_lerobot got no whole episode; choose some, or pass partial=True")
    out.write_metadata()


def _write_steps(job: _Job, draft: Path) -> None:
    info, old, texts = job.info, job.old, tasks_of(job.steps)
    if job.task is None and not texts:
        raise TypeError("task must be given, since no reader upstream has the text of the tasks")
    sorter = EpisodeSorter("write_lerobot", job.steps, ["obs", "pixels"], job.partial, job.progress)
    columns = plan_columns(sorter) if old is None else columns_to_append(sorter, old)
    notes = Notes(columns) if old is None else old.notes
    codecs: dict[str, Codec] = {}
    if old is None:
        codec = CODECS[job.video if isinstance(job.video, str) else "lossless"] if job.video else None
        known = info.get("features", {})
        features = {str(c.name): describe_feature(c, info["fps"], codec, known.get(c.name, {})) for c in columns}
        info = info | {"features": _with_index_features(features)}
        codecs = {name: codec for name, feature in features.items() if codec and feature["dtype"] == "video"}
    else:
        codecs = {name: codec for name, feature in info["features"].items() if (codec := codec_like(feature))}

    with closing(NewFiles(draft, info, notes, codecs, old)) as out:
        for episode in sorter:
            leaves = notes.record_episode(out.episode_count, episode) if notes else _as_others_store(episode, out)
            tasks = _task_of_each_step(episode, job.task, texts)
            out.add(new_episode(leaves, tasks, columns, sorter.obs_keys if notes else [], list(codecs)))
    out.write_metadata()


def _as_others_store(episode: Episode, out: NewFiles) -> dict[Any, Any]:
    """Returns the leaves for another program's dataset, and warns if that has no place for the rewards."""
    if "next.reward" not in out.features and episode.leaves["reward"].any():
        warnings.warn("the dataset has no feature next.reward, so the steps' rewards are left out", stacklevel=4)
    if "next.truncated" not in out.features:
        return episode.leaves
    return episode.leaves | {"terminated": episode.leaves["terminated"] | episode.leaves["truncated"]}


def _task_of_each_step(episode: Episode, task: Task | None, texts: dict[int, str]) -> list[str]:
    if isinstance(task, str):
        return [task] * episode.length
    if task is None:
        indices: list[Any] = episode.leaves["task_index"].tolist() if "task_index" in episode.leaves else [None]
        if unknown := set(indices).difference(texts):
            raise ValueError(f"task must be given, since the task_index {unknown.pop()} of some steps has no text")
        return [texts[index] for index in indices]
    rows = to_tensordict({key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}, (episode.length,))
    found = [call_without_grad("task", task, row) for row in rows.unbind(0)]
    for text in found:
        if not isinstance(text, str):
            raise TypeError(f"task must return a string, not {text!r}")
    return found
