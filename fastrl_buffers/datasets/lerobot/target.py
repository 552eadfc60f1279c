"""Checks what a writer is told of its dataset, and that this fits the dataset to which it appends."""

import json
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from ...core.checks import check_float
from ...core.files import reading
from ...core.iterable_source import spec_behind
from ..concat import require_same_names
from ..draft import turn_to_write
from ..episode_sorter import EpisodeSorter
from ..replacing import is_unused
from ..single_pass import readers_of, told
from .from_steps import Plan, plan_features
from .info import DATA, EPISODES, INFO, VIDEO, Info
from .new_files import last_file_number
from .parquet import parquet_rows
from .reader import LeRobotDataset
from .video_writers import CODECS, Codec


def codec_for(video: Any, fps: float) -> Codec | None:
    """Checks a writer's argument `video`. It returns None for PNG."""
    if video not in (None, False, True, "h264", "av1"):
        raise ValueError(f"video must be False, True, 'h264' or 'av1', not {video!r}")
    if video == "av1" and fps > 240:
        raise ValueError(f"video='av1' takes an fps of at most 240, not {fps}; pass video='h264'")
    return CODECS[video if isinstance(video, str) else "lossless"] if video else None


def dataset_to_append_to(root: Path) -> Info | None:
    """Returns None if there is none yet."""
    if is_unused(root):
        return None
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


def info_for(steps: Any, fps: Any, metadata: Any, robot_type: str | None, old: Info | None) -> dict[str, Any]:
    """Returns the entries for info.json: `fps`, `robot_type`, any `features` upstream, and whatever else is carried."""
    if not isinstance(robot_type, str | None):
        raise TypeError(f"robot_type must be a string, not {robot_type!r}")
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
            cause = f"the streams upstream differ, with {rates}" if rates else "no reader or stepper upstream has one"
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


class Target:
    """The dataset that WriteLeRobot appends to. `old` and `info` are as they were when the stage was built."""

    def __init__(self, path: Path, steps: Any, fps: Any, metadata: Any, robot_type: Any, video: Any) -> None:
        self.root, self._robot_type = path.resolve(), robot_type
        with turn_to_write(self.root):
            self.old = dataset_to_append_to(self.root)
        self.info = info_for(steps, fps, metadata, robot_type, self.old)
        self._codec = codec_for(video, self.info["fps"])

    def plan(self, sorter: EpisodeSorter, old: Info | None) -> Plan:
        """`old` is the dataset as it is now, which another writer may have begun or added to."""
        info = info_for((), self.info["fps"], self.info, self._robot_type, old)
        return plan_features(sorter, info, self._codec, old)
