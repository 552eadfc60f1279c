"""read_lerobot: LeRobot datasets, v2.1 and v3.0."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...core.checks import check_keys
from ...core.files import BadFile, PathLike, as_path, import_optional, reading, require_file
from ...core.layout import Key, key_of, keys_under
from ...core.steps import next_key
from ...system.escaping import errors_escaped
from ..base_reader import Dataset, Episode
from ..images import open_image
from ..wrong_format import foreign_file
from .metadata import BOOKKEEPING, NOTES, OUTCOMES, Entry, Meta
from .parquet import Cursor, to_numpy
from .video import Decoder, channels_of

PIECE_BYTES = 16 << 20  # Of frames. Arrays of this size reuse their memory, and larger ones take new pages.
_SPARE_FRAMES = 2  # A camera may stop a moment after the rest.
_PLACES = {"episode_index": "int64", "frame_index": "int64", "task_index": "int64", "timestamp": "float64"}
_TAKEN = ("reward", "terminated", "truncated", "env_id", "episode_id", "step_id", "obs", "final_obs_missing")


def read_lerobot(
    path: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    follow_links: bool = False,
) -> Dataset:
    """The steps of a LeRobot dataset, v2.1 or v3.0. An item is an episode, or 16 MB of its frames.

    Args:
        path: The folder that holds `meta/info.json`.
        episodes: The numbers of those to read. By default all.
        keys: The features to read besides actions, rewards and tasks, as "observation.state" or ("obs", "state").
            By default all but LeRobot's indices and `timestamp`. Other cameras' files need not exist.
        env_id: The lane.
        follow_links: Allows symbolic links to outside the dataset's folder.
    """
    import_optional("pyarrow.parquet", "lerobot")
    if (where := as_path("path", path)).is_file():
        raise foreign_file(where)
    with errors_escaped():
        return LeRobotDataset(Meta(where, follow_links), episodes, keys, env_id)


def _stream_keys(names: list[str]) -> dict[Key, str]:
    """Dots nest. A feature that has others below it, such as `action` beside `action.arm`, keeps those apart."""
    keys: dict[Key, str] = {}
    for name in names:
        top, *rest = name.split(".")
        parents = [i for i in range(len(rest)) if ".".join([top, *rest[:i]]) in names]
        if parents:
            i = parents[0]
            top, *rest = [*[top, *rest][:i], ".".join([top, *rest][i:])]
        if top == "next" and rest:
            top = f"next_{rest.pop(0)}"
        top = "obs" if top == "observation" else f"lerobot_{top}" if top in (*_TAKEN, "next_obs") else top
        keys[OUTCOMES.get(name) or key_of((top, *rest))] = name
    return keys


class LeRobotDataset(Dataset):
    def __init__(self, meta: Meta, episodes: Iterable[int] | None, keys: Iterable[Key] | None, env_id: int) -> None:
        super().__init__(meta.folder.root, env_id)
        self._meta, self.format, self.fps, self.tasks = meta, f"LeRobot {meta.version}", meta.fps, meta.tasks
        self._open: dict[str, Any] = {}  # The file that was last read, for each camera and kind of table.
        self._choose_episodes(episodes, {number: entry.length for number, entry in meta.entries.items()})
        self._columns = {column.key: column for column in meta.notes.columns} if meta.notes else {}
        names = {key: str(column.name) for key, column in self._columns.items()}
        added = _stream_keys([name for name in meta.features if name not in names.values()])
        names |= {key: name for key, name in added.items() if not any(keys_under([key], own) for own in names)}
        if missing := set(names.values()).difference(meta.features):
            raise BadFile(meta.folder / NOTES, f"it lists {sorted(missing)}, but info.json does not; remove this file")
        asked = None if keys is None else check_keys("keys", keys)
        for name in BOOKKEEPING:
            if name == "task_index" or (name in (asked or ()) and name != "index"):
                names.setdefault(name, name)
            elif names.get(name) == name:
                del names[name]
        readable = {key: name for key, name in names.items() if name in _PLACES or meta.features[name].dtype}
        self._names = {key: names[key] for key in self._choose_keys(asked, readable)}
        self._chained = [*keys_under(self._names, "obs")]
        if meta.notes:
            self._chained += [key for key in keys_under(self._names, "pixels") if names[key].startswith("observation.")]
        self._cameras = [name for name in self._names.values() if self._kind(name) == "video"]
        images = [meta.features[name] for name in self._names.values() if self._kind(name) in ("image", "video")]
        self._piece = 1 + PIECE_BYTES // (1 + sum(math.prod(image.shape) for image in images)) if images else math.inf
        self._loaded: tuple[int, Any] | None = None  # An episode's number, and its rows.
        self._require_files()

    def _kind(self, name: str) -> str | None:
        return self._meta.features[name].dtype if name in self._meta.features else _PLACES[name]

    def _files(self, entry: Entry) -> list[str]:
        finals = [entry.finals] if self._meta.notes and entry.finals else []
        return [entry.data, *finals, *(entry.videos[name][0] for name in self._cameras)]

    def _require_files(self) -> None:
        meta = self._meta
        for name in dict.fromkeys(name for number in self.episodes for name in self._files(meta.entries[number])):
            remedy = ""
            if not (meta.folder / name).is_file():
                here = [
                    number
                    for number, entry in meta.entries.items()
                    if all((meta.folder / each).is_file() for each in self._files(entry))
                ]
                listed = ", ".join([*map(str, here[:12]), *["..."] * (len(here) > 12)])
                remedy = f", or pass episodes=[{listed}] for those that are here" if here else ""
                remedy += ", or leave the camera out with keys=" if name.endswith(".mp4") else ""
            require_file(meta.folder / name, f"download it{remedy}")

    def _reader(self, slot: str, file: Path, make: Callable[[Path], Any]) -> Any:
        if slot in self._open and self._open[slot].path != file:
            self._open.pop(slot).close()
        if slot not in self._open:
            self._open[slot] = make(file)
        return self._open[slot]

    def _release(self) -> None:
        self._loaded = None
        while self._open:
            self._open.popitem()[1].close()

    def _table(self, slot: str, file: Path, names: list[str], rows: int, start: int, count: int) -> Any:
        batch_size = 16 if any(self._kind(name) == "image" for name in names) else 256
        return self._reader(slot, file, lambda file: Cursor(file, names, rows, batch_size)).read(start, count)

    def _rows(self, file: Path, number: int) -> Any:
        meta, entry = self._meta, self._meta.entries[number]
        if self._loaded is None or self._loaded[0] != number:
            names = [name for name in dict.fromkeys([*_PLACES, *self._names.values()]) if name not in self._cameras]
            table = self._table("data", file, names, meta.rows[entry.data], meta.starts[number], entry.length)
            episode, frame, task = (to_numpy(file, table, name, "int64", ()) for name in list(_PLACES)[:3])
            if (episode != number).any() or (frame != np.arange(len(frame))).any():
                raise BadFile(
                    file, f"the rows that the metadata gives episode {number} are not its {len(frame)} frames"
                )
            if unknown := set(np.unique(task).tolist()).difference(self.tasks):
                raise BadFile(file, f"it has task_index {min(unknown)}, which is not in meta/tasks")
            gaps = np.diff(to_numpy(file, table, "timestamp", "float64", ()))
            if len(gaps) and (gap := np.median(gaps)) > 0 and not 0.75 < gap * meta.fps < 1.33:
                raise BadFile(
                    meta.file, f"its fps is {meta.fps:g}, but the frames in {entry.data} are {gap:.4g} s apart"
                )
            self._loaded = number, table
        return self._loaded[1]

    def _read(self, number: int, start: int) -> Episode:
        meta, entry = self._meta, self._meta.entries[number]
        length = int(min(self._piece, entry.length - start))
        goes_on = start + length < entry.length
        with reading(file := meta.folder / entry.data):
            table = self._rows(file, number)[start : start + length + 1]
            times = to_numpy(file, table, "timestamp", "float64", ())
            values = {
                name: self._values(file, table, name) for name in self._names.values() if name not in self._cameras
            }
        for name in self._cameras:
            with reading(video := meta.folder / entry.videos[name][0]):
                decoder = self._reader(f"video {name}", video, Decoder)
                if meta.version == "v2.1" and decoder.count > entry.length + _SPARE_FRAMES:
                    raise BadFile(video, f"it has {decoder.count} frames, but episode {number} has {entry.length}")
                values[name] = decoder.read(entry.videos[name][1], times, meta.features[name].shape)

        finals = self._finals(number) if meta.notes and not goes_on else {}
        leaves: dict[Key, Any] = {}
        for key, name in self._names.items():
            seen = values.pop(name)
            leaves[key] = seen[:length]
            if key in self._chained:
                leaves[next_key(key)] = np.concatenate([seen[1:length], finals.get(name, seen[-1:])])
            for twin in [key, *[next_key(key)] * (key in self._chained)] if key in self._columns else ():
                leaves[twin] = self._columns[key].restore(leaves[twin])
        if meta.notes:
            return meta.notes.give(number, leaves, goes_on)
        return Episode(_with_ends(leaves, np.arange(start, start + length) == entry.length - 1), 0, goes_on)

    def _finals(self, number: int) -> dict[str, np.ndarray]:
        meta, entry = self._meta, self._meta.entries[number]
        names = [self._names[key] for key in self._chained if key in self._columns]
        with reading(file := meta.folder / str(entry.finals)):
            table = self._table(
                "finals", file, ["episode_index", *names], meta.held[entry.data], meta.places[number], 1
            )
            if table["episode_index"].to_pylist() != [number]:
                raise BadFile(file, f"it does not belong to this dataset's episodes; remove {NOTES}")
            return {name: self._values(file, table, name) for name in names}

    def _values(self, file: Path, table: Any, name: str) -> np.ndarray:
        kind, shape = self._kind(name), self._meta.features[name].shape if name in self._meta.features else ()
        if kind not in ("image", "video"):
            return to_numpy(file, table, name, str(kind), shape)
        frames = []
        for cell in table[name].to_pylist():
            image = open_image(cell["bytes"] or require_file(self._meta.folder / cell["path"]).read_bytes(), "lerobot")
            channels = channels_of(file, shape, image.height, image.width)
            if channels == 3 or image.mode not in ("I;16", "I", "F"):  # Those are depths.
                image = image.convert("RGB" if channels == 3 else "L")
            frames.append(np.asarray(image).reshape(image.height, image.width, channels))
        return np.stack(frames)


def _with_ends(leaves: dict[Key, Any], last: np.ndarray) -> dict[Key, Any]:
    """A recording's end is no evidence of a terminal state, and it has no observation after its last action."""
    never = np.zeros_like(last)
    done, cut = (leaves.get(name, never).astype(np.bool_) for name in ("terminated", "truncated"))
    return leaves | {
        "reward": leaves.get("reward", never).astype(np.float32),
        "terminated": done & ~cut,
        "truncated": cut | (last & ~done),
        "final_obs_missing": last,
    }
