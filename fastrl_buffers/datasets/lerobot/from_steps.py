"""Turns the episodes of a step stream into LeRobot's features."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import NUMPY_DTYPES
from ...core.files import import_optional
from ...core.leaves import Key
from ...core.steps import FLAGS, next_key
from ..base_reader import Episode
from ..draft import Draft
from ..episode_sorter import EpisodeSorter
from ..images import encode_png
from ..round_trip_notes import Column, Notes
from ..statistics import Stats
from ..text import require_utf8
from .feature_names import is_camera, names_by_key, plan_columns
from .info import INDEX_FEATURES, Info
from .language import LANGUAGE_FIELDS, language_from_texts
from .new_files import NewEpisode, NewFiles
from .parquet import column_from_numpy
from .video_writers import CODECS, Codec

_NEEDING_NO_PLACE = ("reward", "final_obs_missing", *FLAGS)  # Another program's dataset may lack these.
OBS_NAMES = ("obs", "pixels")  # The keys under which observations lie.


class EncodedFrames(NamedTuple):
    """One camera's frames of an episode, which were encoded as they came."""

    stored: Any  # An `EncodedVideo`, or an Arrow column of images.
    stats: Stats


def in_stored_shape(column: Column, values: np.ndarray) -> np.ndarray:
    """Reshapes rows for LeRobot, which has no vectors of one entry, at most five dimensions, and channels last."""
    shape = column.field.shape
    if shape == (1,) or len(shape) > 5:
        return values.reshape(len(values), -1) if math.prod(shape) > 1 else values.reshape(len(values))
    return values.transpose(0, 2, 3, 1) if column.chw else values


def codec_like(feature: Mapping[str, Any]) -> Codec | None:
    """The nearest of our codecs to that of a feature in info.json, or None if it is no video."""
    if feature.get("dtype") != "video":
        return None
    details = feature.get("info") or feature.get("video_info") or {}
    if details.get("video.pix_fmt") == "gbrp" or details.get("video.crf") == 0:
        return CODECS["lossless"]
    return CODECS["av1" if details.get("video.codec") == "av1" else "h264"]


def describe_feature(column: Column, fps: float, codec: Codec | None, like: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the column's entry under "features" in info.json. It takes the `names` of a feature that is `like` it."""
    if column.is_text:
        return {"dtype": "language" if column.name in LANGUAGE_FIELDS else "string", "shape": [1], "names": None}
    dtype = NUMPY_DTYPES.get(column.field.dtype, np.dtype(np.float32))
    shape = list(in_stored_shape(column, np.empty((1, *column.field.shape), dtype)).shape[1:])
    if not is_camera(column):
        if codec is not None and len(shape) == 3 and dtype.kind == "f" and 3 in (shape[0], shape[2]):
            warnings.warn(
                f"{column.key!r} is {dtype}, so it is stored as arrays and not as video; give images as uint8",
                stacklevel=5,
            )
        has_names = list(like.get("shape", shape or [1])) == (shape or [1])
        return {"dtype": dtype.name, "shape": shape or [1], "names": like.get("names") if has_names else None}
    feature = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    if codec is None:
        return feature
    height, width, _ = shape
    if codec.pixel_format == "yuv420p" and (height % 2 or width % 2 or min(height, width) < 16):
        raise ValueError(f"lossy video needs even sizes from 16, but {column.key!r} is {shape}; pass video=True")
    info = {
        "video.height": height,
        "video.width": width,
        "video.codec": codec.name,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
        "is_depth_map": False,
    }
    if codec is CODECS["lossless"]:  # LeRobot's tools refuse a dataset that names its pixel format, which is "gbrp".
        info["video.crf"] = 0
    else:
        info["video.pix_fmt"] = codec.pixel_format
    return feature | {"dtype": "video", "info": info}


def with_index_features(features: dict[str, Any]) -> dict[str, Any]:
    types = {name: "float32" if name == "timestamp" else "int64" for name in INDEX_FEATURES}
    return features | {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in types.items()}


def columns_to_append(sorter: EpisodeSorter, old: Info) -> list[Column]:
    """Gives each key its feature in the dataset `old`. It raises unless the steps fill just that dataset's features."""
    planned = {column.key: column for column in plan_columns(sorter)}
    names = {key: name for key, name in names_by_key(old).items() if name not in INDEX_FEATURES}
    if old.notes is None:  # A plain `obs` goes where a new dataset would have it.
        names = {next((c.key for c in planned.values() if c.name == name), key): name for key, name in names.items()}
    where = f"the dataset at {old.folder.root}"
    spare = () if old.notes else _NEEDING_NO_PLACE
    if unread := [name for name in old.videos() if not old.features[name].dtype]:
        raise ValueError(f"{where} has the depth videos {unread}, which steps cannot fill; write a new dataset")
    if missing := [name for key, name in names.items() if key not in planned]:
        raise ValueError(f"{where} has the features {missing}, which the steps lack; they have {list(planned)}")
    if extra := [key for key in planned if key not in names and key not in spare]:
        raise ValueError(f"the steps have the keys {extra}, for which {where} has no feature; exclude them")

    columns = [planned[key]._replace(name=name) for key, name in names.items()]
    noted = {column.key: column for column in old.notes.columns} if old.notes else {}
    for column in columns:
        dtype, shape = old.features[str(column.name)]
        own = describe_feature(column, old.fps, None, {})
        if dtype in ("image", "video"):
            fits = own["dtype"] == "image" and own["shape"] in (list(shape), [*shape[1:], shape[0]])
        else:
            fits = (own["dtype"], own["shape"]) == (dtype, list(shape) or [1])
        if not fits or noted.get(column.key, column) != column:
            found = "text" if column.is_text else f"{column.field.dtype} {list(column.field.shape)}"
            raise ValueError(f"{column.key!r} is {found}, but {where} has {column.name} as {dtype} {list(shape)}")
    return columns


class Plan(NamedTuple):
    """How a dataset stores the steps."""

    info: dict[str, Any]  # For info.json, with the `features`.
    columns: list[Column]
    obs_keys: list[Key]  # Those that have a final value.
    codecs: dict[str, Codec]  # For each feature that is a video.


def plan_features(sorter: EpisodeSorter, info: dict[str, Any], codec: Codec | None, old: Info | None) -> Plan:
    """`codec` is for the cameras of a new dataset. The dataset `old` keeps its own."""
    if old is not None:
        codecs = {name: own for name, feature in info["features"].items() if (own := codec_like(feature))}
        return Plan(info, columns_to_append(sorter, old), sorter.obs_keys, codecs)
    columns, known = plan_columns(sorter), info.get("features", {})
    features = {str(c.name): describe_feature(c, info["fps"], codec, known.get(c.name, {})) for c in columns}
    codecs = {name: codec for name, feature in features.items() if codec and feature["dtype"] == "video"}
    return Plan(info | {"features": with_index_features(features)}, columns, sorter.obs_keys, codecs)


def write_episodes(draft: Draft, plan: Plan, old: Info | None, episodes: Iterable[tuple[Episode, list[str]]]) -> None:
    """Fills the draft. Each episode comes with the task of each of its steps."""
    notes = Notes(plan.columns) if old is None else old.notes
    with closing(NewFiles(draft, plan.info, notes, plan.codecs, old)) as out:
        for episode, tasks in episodes:
            leaves = notes.record_episode(out.episode_count, episode) if notes else as_others_store(episode, plan)
            out.add(_new_episode(leaves, out.tasks.indices_of(tasks), plan, has_final_obs=notes is not None))
    out.write_metadata()


def as_others_store(episode: Episode, plan: Plan) -> dict[Any, Any]:
    """Returns the leaves for another program's dataset, unless that has no place for what they say."""
    for key, name in (("reward", "next.reward"), ("terminated", "next.done")):
        if name not in plan.info["features"] and episode.leaves[key].any():
            raise ValueError(
                f"the dataset has no feature {name}, so the steps' {key!r} would be lost; write a new dataset, or set "
                "it to zero in a stage"
            )
    if "next.truncated" not in plan.info["features"]:
        return episode.leaves
    return episode.leaves | {"terminated": episode.leaves["terminated"] | episode.leaves["truncated"]}


def _new_episode(leaves: dict[Key, Any], task_index: np.ndarray, plan: Plan, has_final_obs: bool) -> NewEpisode:
    """A camera's leaf may be its `EncodedFrames`. Of each `next_` key, only the last row is read."""
    final_obs: dict[str, Any] = {}
    episode = NewEpisode(task_index, {}, {}, final_obs if has_final_obs else None, {}, {}, {})
    for column in plan.columns:
        name, leaf = str(column.name), leaves[column.key]
        if has_final_obs and column.key in plan.obs_keys:
            final_obs[name] = arrow_column(column, in_stored_shape(column, leaves[next_key(column.key)][-1:]))
        if isinstance(leaf, EncodedFrames):
            episode.stats[name], stored = leaf.stats, leaf.stored
        else:
            stored = values = in_stored_shape(column, leaf)
            if not column.is_text:
                episode.values[name] = values
            if name not in plan.codecs:
                stored = arrow_column(column, values)
        (episode.videos if name in plan.codecs else episode.columns)[name] = stored
    return episode


def arrow_column(column: Column, values: np.ndarray) -> Any:
    if column.is_text and column.name in LANGUAGE_FIELDS:
        return language_from_texts(str(column.name), values.tolist())
    if column.is_text:
        require_utf8(column.key, values)
        pa = import_optional("pyarrow", "lerobot")
        return pa.array(values.tolist(), pa.string())
    return image_column(map(encode_png, values)) if is_camera(column) else column_from_numpy(values)


def image_column(images: Iterable[bytes]) -> Any:
    pa = import_optional("pyarrow", "lerobot")
    image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([{"bytes": image, "path": None} for image in images], image_type)
