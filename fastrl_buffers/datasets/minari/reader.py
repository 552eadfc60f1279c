"""read_minari: Minari datasets, through the minari package."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...core.files import (
    BadFile,
    Folder,
    PathLike,
    as_path,
    check_count,
    import_optional,
    read_json,
    reading,
    require_file,
)
from ...core.layout import Key, key_path
from ...core.steps import FLAGS, next_key
from ...system.escaping import errors_escaped
from ...system.interrupts import signals_deferred
from ..base_reader import Dataset, Episode, pair
from ..round_trip_notes import Notes
from ..wrong_format import foreign_file

NOTES = "fastrl_buffers"  # Our entry in a dataset's metadata.
MOST_ARROW_STEPS = 32_767  # Arrow cuts a longer episode into batches, of which minari reads the first.
_LENGTHS_AT_ONCE = 500  # A Ctrl-C waits for that many to be read.
_MAX_RATIO = 1100  # Deflate cannot shrink data by more.


def read_minari(
    path_or_id: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    env: Any = None,
    follow_links: bool = False,
) -> Dataset:
    """The steps of a Minari dataset in hdf5, arrow or parquet, an episode an item. Nothing is downloaded.

    Args:
        path_or_id: Its folder, or the id of one that is in Minari's own folder.
        episodes: The numbers of those to read. By default all.
        keys: The observations and infos to keep. By default all that are numbers.
        env_id: The lane.
        env: For a dataset that does not store its spaces, an env that has them.
        follow_links: Allows symbolic links to outside the dataset's folder.
    """
    where = as_path("path_or_id", path_or_id)
    with errors_escaped():
        if not where.exists():
            where = import_optional("minari.storage", "minari").get_dataset_path(str(path_or_id))
        if not where.exists():
            raise FileNotFoundError(
                f"{path_or_id} is no folder, and not at {where}; for an id, run `minari download` first"
            )
        if where.is_file():
            raise foreign_file(where)
        return MinariDataset(where, episodes, keys, env_id, env, follow_links)


def space_leaves(top: str, space: spaces.Space[Any], *route: Any) -> Iterator[tuple[Key, tuple[Any, ...], Any]]:
    """Each leaf's key, the subscripts that lead to it, and its space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from space_leaves(top, inner, *route, name)
    else:
        yield (top, *map(str, route)) if route else top, route, space


class MinariDataset(Dataset):
    def __init__(
        self,
        where: Path,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        env_id: int,
        env: Any,
        follow_links: bool,
    ) -> None:
        super().__init__(where, env_id)
        minari = import_optional("minari", "minari")
        data = "." if (where / "metadata.json").is_file() else "data"
        self._folder, self._data = Folder(where, f"{data}/metadata.json", follow_links), data
        file = self._folder / f"{data}/metadata.json"
        meta = read_json(file)
        with reading(file):
            if meta["minari_version"] not in minari.supported_dataset_versions:
                raise BadFile(file, f"its version {meta['minari_version']!r} is unknown to minari {minari.__version__}")
            if (kind := meta["data_format"]) not in ("hdf5", "arrow", "parquet"):
                raise BadFile(file, f"its data_format {kind!r} is unknown; it must be hdf5, arrow or parquet")
            self.format, self._hdf5 = f"Minari {kind}", kind == "hdf5"
            self.observation_space = _space(file, meta, "observation_space", env)
            self.action_space = _space(file, meta, "action_space", env)
            total, steps = (check_count(file, name, meta[name]) for name in ("total_episodes", "total_steps"))
            self._notes = Notes.from_json(file, meta[NOTES]) if NOTES in meta else None
        self._main = require_file(self._folder / f"{data}/main_data.hdf5") if self._hdf5 else file.parent
        self._storage = _open_storage(kind, file.parent, self, bool(meta.get("jpeg_encoding", True)))
        self._lengths: dict[int, int] = {}
        for start in range(0, total, _LENGTHS_AT_ONCE):
            self._lengths |= self._lengths_of(range(start, min(total, start + _LENGTHS_AT_ONCE)))
        if sum(self._lengths.values()) != steps:
            raise BadFile(file, f"it counts {steps} steps, but its {total} episodes have {sum(self._lengths.values())}")
        self._choose_episodes(episodes, self._lengths)
        self.tasks = self._notes.tasks if self._notes else {}
        first = self._leaves(self.episodes[0]) if self.episodes else {}
        self._keys = set(self._choose_keys(keys if first else None, {key: key for key in first}))

    @signals_deferred()
    def _lengths_of(self, numbers: range) -> dict[int, int]:
        lengths = {}
        if self._hdf5:
            with reading(file := self._main), import_optional("h5py", "minari").File(file) as root:
                for number in numbers:
                    steps = _member(file, root, f"episode_{number}").attrs["total_steps"]
                    lengths[number] = check_count(file, "total_steps", int(steps))
        else:
            for number in numbers:
                with reading(file := self._folder / f"{self._data}/{number}/metadata.json"):
                    lengths[number] = check_count(file, "total_steps", read_json(file)["total_steps"])
        return lengths

    def _checked(self, number: int) -> Path:
        """The episode's file, once it is known to hold what it declares, and to point at no other."""
        if self._hdf5:
            with reading(self._main), import_optional("h5py", "minari").File(self._main) as root:
                _check_hdf5(self._main, root, f"episode_{number}")
            return self._main
        folder = self._folder / f"{self._data}/{number}"
        names = [name for name in sorted(os.listdir(folder)) if not name.startswith(("_", ".", "metadata.json"))]
        names = names or [f"part-0.{self._storage.FORMAT}"]
        return [require_file(self._folder / f"{self._data}/{number}/{name}") for name in names][-1]

    def _read(self, number: int, start: int) -> Episode:
        leaves = {key: leaf for key, leaf in self._leaves(number).items() if key in self._keys}
        return self._notes.give(number, leaves) if self._notes else Episode(leaves)

    @signals_deferred()
    def _leaves(self, number: int) -> dict[Key, Any]:
        file, length = self._checked(number), self._lengths[number]
        if self.format == "Minari arrow" and length > MOST_ARROW_STEPS:
            cause = f"it has {length:,} steps, but Minari reads only {MOST_ARROW_STEPS:,} of an episode from arrow"
            raise BadFile(file, f"{cause}; leave it out with episodes=, or record it as hdf5")

        def column(key: Key, values: Any, shape: tuple[int, ...]) -> np.ndarray:
            if (array := np.array(values, copy=None)).shape != shape:
                found = f"episode {number} has {key!r} in the shape {list(array.shape)}"
                raise BadFile(file, f"{found}, but the metadata calls for {list(shape)}")
            return array

        with reading(file):
            (episode,) = self._storage.get_episodes([number])
            leaves: dict[Key, Any] = {}
            for top, name, space, rows in (
                ("obs", "observations", self.observation_space, length + 1),
                ("action", "actions", self.action_space, length),
            ):
                for key, route, leaf in space_leaves(top, space):
                    if not isinstance(leaf, spaces.Text):
                        values = episode[name]
                        for step in route:
                            values = values[step]
                        array = column(key, values, (rows, *leaf.shape))
                        array = array.astype(np.int64) if isinstance(leaf, spaces.Discrete) else array
                        leaves |= pair(key, array) if top == "obs" else {key: array}
            leaves["reward"] = column("reward", episode["rewards"], (length,)).astype(np.float32)
            for key, name in zip(FLAGS, ("terminations", "truncations")):
                leaves[key] = column(key, episode[name], (length,)).astype(np.bool_)
            leaves |= _infos(("info",), episode["infos"] or {}, length)
            return self._restored(leaves, self._notes) if self._notes else leaves

    def _restored(self, stored: dict[Key, Any], notes: Notes) -> dict[Key, Any]:
        leaves = {}
        for column in notes.columns:
            leaves[column.key] = column.restore(stored[column.name])
            if key_path(column.name)[0] == "obs":
                leaves[next_key(column.key)] = column.restore(stored[next_key(column.name)])
        return leaves


def _open_storage(kind: str, folder: Path, dataset: Dataset, jpeg: bool) -> Any:
    """The one use of minari's private storage classes. Its public loader calls `gym.make` on what a file names."""
    storage = import_optional("minari.dataset._storages", "minari").get_minari_storage(kind)
    return storage(folder, dataset.observation_space, dataset.action_space, jpeg_encoding=jpeg)


def _space(file: Path, meta: Mapping[str, Any], name: str, env: Any) -> spaces.Space[Any]:
    if name not in meta:
        if not hasattr(env, name):
            raise BadFile(file, f"it has no {name}, and making the env that it names would run its code; pass env=")
        return getattr(env, name)

    def checked(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("type") == "Box" and not np.shape(entry["low"]) == np.shape(entry["high"]) == (*entry["shape"],):
            raise BadFile(file, f"its {name} declares the shape {entry['shape']}, but its bounds have another")
        return entry

    return import_optional("minari.serialization", "minari").deserialize_space(
        json.loads(meta[name], object_hook=checked)
    )


def _member(file: Path, group: Any, name: str) -> Any:
    link = group.get(name, getlink=True)
    if not isinstance(link, import_optional("h5py", "minari").HardLink):
        cause = "is missing, though the metadata counts it" if link is None else "is a link, which may leave the file"
        raise BadFile(file, f"its {name} {cause}")
    return group[name]


def _check_hdf5(file: Path, group: Any, name: str, seen: set[Any] | None = None) -> None:
    member, seen = _member(file, group, name), set() if seen is None else seen
    if hasattr(member, "keys"):
        if member.id in seen:
            raise BadFile(file, f"its {member.name} is a link to a group that was read before")
        seen.add(member.id)
        for inner in member:
            _check_hdf5(file, member, inner, seen)
    elif member.external or member.is_virtual:
        raise BadFile(file, f"its {member.name} lies in another file, which may be outside the dataset's folder")
    elif member.nbytes > _MAX_RATIO * min(member.id.get_storage_size(), file.stat().st_size):
        raise BadFile(file, f"its {member.name} declares {member.nbytes:,} bytes, which the file does not hold")


def _infos(key: tuple[str, ...], values: Any, length: int) -> dict[Key, np.ndarray]:
    """Those that are numbers, one a step. Of T+1, the first is the reset's."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and len(values) and isinstance(values[0], Mapping):
        values = {name: [entry[name] for entry in values] for name in values[0]}  # Arrow's nested infos.
    if isinstance(values, Mapping):
        return {k: leaf for name, inner in values.items() for k, leaf in _infos((*key, name), inner, length).items()}
    if isinstance(values, list):
        return _infos(key, np.array(values), length)
    array = np.asarray(values)
    fits = array.dtype.kind in "biuf" and array.shape[:1] in ((length,), (length + 1,))
    return {key: array[-length:]} if fits else {}
