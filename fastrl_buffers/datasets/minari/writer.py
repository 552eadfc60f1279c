"""write_minari: steps as a Minari dataset, through the minari package."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ...core.files import PathLike, as_path, import_optional, new_folder
from ...core.layout import NUMPY_DTYPES, Field, Key, key_path, keys_under, nest
from ...core.steps import FLAGS, next_key
from ...system.interrupts import signals_deferred
from ..episode_sorter import Sorter
from ..round_trip_notes import Column, Notes
from ..single_pass import told
from .full_disk_guard import GuardedFile
from .reader import MOST_ARROW_STEPS, NOTES, space_leaves

_BATCH_BYTES = 16 << 20


def write_minari(
    steps: Any,
    path: PathLike,
    *,
    data_format: str = "hdf5",
    env: Any = None,
    partial: bool = True,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a Minari dataset, which `read_minari` gives back without loss.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its lanes may be interleaved.
        path: The new folder.
        data_format: "hdf5" or "arrow".
        env: An env or an id, whose spaces and spec are stored. By default the spaces are those of the stepper or
            reader upstream, or else Boxes without bounds.
        partial: Keeps episodes that lack their start or their end.
        overwrite: Replaces a dataset that is at `path`, once the new one is complete.
        progress: Whether to show a bar. By default it shows once the work has taken 2 s.
    """
    minari, where = import_optional("minari", "minari"), as_path("path", path)
    if data_format not in ("hdf5", "arrow"):
        raise ValueError(f"data_format must be 'hdf5' or 'arrow', not {data_format!r}")
    import_optional("h5py" if data_format == "hdf5" else "pyarrow", "minari")
    if isinstance(env, str):
        with gym.make(env) as env:
            pass
    if not isinstance(env, gym.Env | None):
        raise TypeError(f"env must be a gymnasium env or its id, not {type(env).__name__}")
    with new_folder(where, overwrite) as draft:
        sorter = Sorter("write_minari", steps, ["obs"], partial, progress)
        notes, tasks = Notes(_columns(sorter)), [each for each in told(steps, "tasks") if each]
        notes.tasks = tasks[0] if len(tasks) == 1 else {}
        if tasks[1:]:
            warnings.warn("the sources number their tasks differently, so no task's text is stored", stacklevel=2)
        both = []
        for top, name in (("obs", "observation_space"), ("action", "action_space")):
            given = told(steps, name) if env is None else [getattr(env, name)]
            both.append(_space(top, sorter.layout.fields, given[0] if len(given) == 1 else None, env is not None))
        storage = import_optional("minari.dataset.minari_storage", "minari").MinariStorage.new(
            draft / "data", *both, env and env.spec, data_format, jpeg_encoding=False
        )
        for batch in _batches(_episodes(sorter, notes, data_format, *both), sorter.layout.width):
            _store(storage, batch)
        # No reader takes a dataset that lacks these.
        names = {"dataset_id": _dataset_id(where), "minari_version": minari.__version__}
        storage.update_metadata(names | {NOTES: notes.to_json()})
    return where


def _batches(episodes: Iterator[Any], width: int) -> Iterator[list[Any]]:
    """HDF5's memory grows for as long as its file is open, and Minari rewrites its metadata each time it closes it."""
    batch, size = [], 0
    for episode in episodes:
        batch.append(episode)
        size += width * len(episode) + (1 << 16)
        if size >= _BATCH_BYTES:
            yield batch
            batch.clear()  # The caller still has the list, and must not hold two batches.
            size = 0
    if batch:
        yield batch


def _store(storage: Any, episodes: list[Any]) -> None:
    """The one use of the private path of minari's HDF5 storage, which it hands to h5py. A file can take its place."""
    if storage.FORMAT != "hdf5":
        storage.update_episodes(episodes)
        return
    file = storage._file_path
    with signals_deferred(), GuardedFile(file) as storage._file_path:
        storage.update_episodes(episodes)
    storage._file_path = file


def _dataset_id(where: Path) -> str:
    """Among Minari's own datasets, the folders above it are its namespace."""
    where, home = where.resolve(), Path(os.getenv("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    parts = where.relative_to(home).parts if home in where.parents else [where.name]
    name = "/".join(re.sub(r"[^-\w]", "_", part) for part in parts)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _columns(sorter: Sorter) -> list[Column]:
    """What Minari has no place for goes among its infos, which are kept flat: its arrow reader cannot nest them."""
    columns: list[Column] = []
    for key, field in sorter.layout.fields.items():
        name = key
        if key in map(next_key, sorter.chained):
            continue
        if key_path(key)[0] not in ("obs", "action", *FLAGS) and (key != "reward" or field.shape):
            flat = re.sub(r"[^\w.-]", "_", ".".join(key[1:] if key_path(key)[0] == "info" != key else key_path(key)))
            while flat in ("", ".") or ("info", flat) in [column.name for column in columns]:
                flat += "_"
            name = ("info", flat)
        elif any("/" in part or part in ("", ".") for part in key_path(key)):
            raise ValueError(f"write_minari cannot store {key!r}, since HDF5 would take it for a path; rename it")
        columns.append(Column(key, name, field))
    return columns


def _space(top: str, fields: Mapping[Key, Field], given: Any, strict: bool) -> spaces.Space[Any]:
    known = {} if given is None else {key: leaf for key, _, leaf in space_leaves(top, given)}
    leaves = {}
    for key in keys_under(fields, top):
        dtype, shape, leaf = NUMPY_DTYPES.get(fields[key].dtype, np.dtype("f4")), fields[key].shape, known.get(key)
        if isinstance(leaf, spaces.Discrete) and (dtype, shape) == (np.int64, ()):
            leaf = spaces.Discrete(int(leaf.n), start=int(leaf.start))
        elif isinstance(leaf, spaces.Box) and leaf.shape == shape and dtype.kind == leaf.low.dtype.kind == "f":
            with np.errstate(over="ignore"):
                leaf = spaces.Box(leaf.low.astype(dtype), leaf.high.astype(dtype), shape, dtype.type)
        elif leaf is None or (leaf.dtype, leaf.shape) != (dtype, shape):
            if strict:
                raise ValueError(f"{key!r} is {dtype} of shape {list(shape)}, but env has {leaf} there; leave env out")
            whole = np.iinfo(dtype) if dtype.kind in "iu" else None
            low, high = (whole.min, whole.max) if whole else (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
            leaf = spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)
        leaves[key] = leaf
    return _joined(nest(leaves)[top])


def _joined(tree: Any) -> spaces.Space[Any]:
    if not isinstance(tree, dict):
        return tree
    places = [str(i) for i in range(len(tree))]
    if tree.keys() == set(places):
        return spaces.Tuple(_joined(tree[place]) for place in places)
    return spaces.Dict({name: _joined(inner) for name, inner in tree.items()})


def _shaped(space: Any, tree: Any) -> Any:
    if isinstance(space, spaces.Tuple):
        return tuple(_shaped(inner, tree[str(i)]) for i, inner in enumerate(space))
    return {name: _shaped(inner, tree[name]) for name, inner in space.items()} if isinstance(tree, dict) else tree


def _lies_in(values: np.ndarray, space: Any) -> bool:
    if isinstance(space, spaces.Discrete):
        return bool(space.start <= values.min() and values.max() < space.start + space.n)
    return not isinstance(space, spaces.Box) or not ((values.min(0) < space.low) | (values.max(0) > space.high)).any()


def _episodes(sorter: Sorter, notes: Notes, kind: str, seen: Any, done: Any) -> Iterator[Any]:
    buffer = import_optional("minari.data_collector", "minari").EpisodeBuffer
    bounds = {key: leaf for key, _, leaf in space_leaves("obs", seen)}
    bounds |= {key: leaf for key, _, leaf in space_leaves("action", done) if leaf.dtype.kind != "f"}  # Never clipped.
    for number, episode in enumerate(sorter):
        if kind == "arrow" and episode.length > MOST_ARROW_STEPS:
            raise ValueError(
                f"an episode has {episode.length:,} steps, but Minari reads only {MOST_ARROW_STEPS:,} back from arrow; "
                "write it as hdf5"
            )
        leaves = notes.take(number, episode)
        for key in [key for key, space in bounds.items() if not _lies_in(leaves[key], space)]:
            warnings.warn(
                f"{key!r} has values outside {bounds.pop(key)}, the space that is stored; pass env=", stacklevel=3
            )
        tree = nest(leaves | {key: np.concatenate([leaves[key], leaves[next_key(key)][-1:]]) for key in sorter.chained})
        infos = {}
        for key, name, field, _ in notes.columns:
            if key_path(name)[0] == "info":
                values = np.concatenate([np.zeros_like(leaves[key][:1]), leaves[key]])  # The first is the reset's.
                infos[name[1]] = values if field.shape else list(values)  # Arrow cannot read a flat array back.
        yield buffer(
            observations=_shaped(seen, tree["obs"]),
            actions=_shaped(done, tree["action"]),
            rewards=leaves["reward"].reshape(episode.length, -1).sum(1) if tree["reward"].ndim > 1 else tree["reward"],
            terminations=leaves["terminated"],
            truncations=leaves["truncated"],
            infos=infos or None,
        )
