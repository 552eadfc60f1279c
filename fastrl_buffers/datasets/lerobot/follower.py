"""`follow_lerobot` reads the episodes of a LeRobot dataset as they are appended."""

import zlib
from bisect import bisect_left
from collections.abc import Container, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

import torch

from ...core.checks import check_bool, check_int
from ...core.files import BadFile, PathLike, as_path
from ...core.leaves import Key
from ...core.pipe import Pipe, State, derived
from ...core.rows import ONE_STEP, Rows, Want
from ...core.settings import KeptSetting, Setting
from ...core.spec import Spec
from ...stages.prefetch import idle
from ...system.escaping import errors_escaped, escaped
from ...system.processes import LoaderWorker
from ..base_reader import ReadPosition
from ..draft import finish_or_undo_write, is_in_mid_write
from ..renaming import Rename
from ..replacing import is_unused
from ..resizing import Fit
from ..wrong_format import wrong_format_error
from .episode_files import EpisodeFiles
from .hub import is_hub_path
from .info import INDEX_FEATURES, INFO, Info
from .metadata import Metadata
from .reader import Done, LeRobotDataset, ReadOptions

_REMEDY = "bring back the dataset that it followed, or begin anew with a new follower and an empty buffer"


def follow_lerobot(
    path: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    wait: bool = True,
    keys: Iterable[Key] | None = None,
    env_id: int = -2,
    follow_links: bool = False,
    rename: Rename | None = None,
    image_size: tuple[int, int] | None = None,
    fit: Fit = "stretch",
    done: Done | None = None,
    tolerance: float | None = None,
    float_dtype: torch.dtype | None = None,
) -> "LeRobotFollower":
    """A source of a growing dataset's episodes, each once and in order. The other arguments are `read_lerobot`'s.

    Args:
        path: The dataset's folder, which need not exist yet.
        episodes: The numbers of the episodes to read when they come, such as `range(100, 10**9)`. By default all.
        wait: Whether it waits for the next episode. Otherwise a loop ends when it has caught up, and the next loop goes
            on from there.
        env_id: The lane of every row. It is not a reader's, so that these episodes can share a buffer with those.
    """
    options = ReadOptions.of(keys, env_id, follow_links, rename, image_size, fit, done, tolerance, float_dtype)
    if is_hub_path(path):
        raise ValueError(f"path must be a folder, since a download does not grow; read {path} with read_lerobot")
    if isinstance(episodes, str) or not isinstance(episodes, Iterable | None):
        raise TypeError(f"episodes must be a list or a range of numbers, not {episodes!r}")
    if episodes is None or isinstance(episodes, range):
        return LeRobotFollower(path, episodes, wait, options)
    return LeRobotFollower(path, {check_int("episodes", number, 0) for number in episodes}, wait, options)


class _Seen(NamedTuple):
    """What it remembers of the episodes that had come at its last look, since a look reads only the newest."""

    episodes: int = 0  # One more than the number of the last.
    checksum: int = 0  # Of the last, by which it knows that the dataset is still the same.
    lacks_final_obs: bool = False
    longest_length: int | None = None


class LeRobotFollower(Pipe):
    """The source that `follow_lerobot` returns. `episodes_read` counts the episodes that it has given or left out."""

    _fb_shown = ("episodes_read",)
    _fb_way_to_end = "give follow_lerobot wait=False"

    path = Setting(as_path, fixed=True, shown=True)
    wait = Setting(check_bool, shown=True)
    env_id = KeptSetting("_options.env_id", saved=True)

    def __init__(self, path: PathLike, episodes: Container[int] | None, wait: bool, options: ReadOptions) -> None:
        super().__init__()
        self.path, self.wait = path, wait
        self._root, self._chosen, self._options = self.path.absolute(), episodes, options
        self._seen = _Seen()
        self._position = ReadPosition()  # Its `episode` is the dataset's own number.
        self._reader: LeRobotDataset | None = None  # Of the episodes that it has seen and not given yet.
        self._last_info = b""  # info.json, as it was at the last look.
        self._spec = Spec("steps", "time")
        if self._read_info():
            with errors_escaped():
                self._describe(Info(self._root, options.follow_links))

    @property
    def episodes_read(self) -> int:
        return self._position.episode

    @derived
    def spec(self) -> Spec:
        return self._spec

    def pull(self, want: Want = ONE_STEP) -> Rows:
        if self._reader is not None:
            with suppress(BadFile, FileNotFoundError):  # A copy may have taken the dataset's place since the last look.
                return self._pull(want)
            self._close_reader()
            self._last_info = b""
        return self._pull(want)

    def _pull(self, want: Want) -> Rows:
        """Only `_position` says where it is, so a Ctrl-C before that is assigned loses nothing."""
        if self._position.episode == self._seen.episodes:
            self._close_reader()
        while (reader := self._reader or self._look()) is None:
            if not self.wait:
                raise StopIteration
            if self._fb_halted or self._fb_closed:
                raise RuntimeError("this follower is closed; build a new one")
            idle()
        reader.reset({"place": self._position._replace(episode=bisect_left(reader.episodes, self._position.episode))})
        rows = reader.pull(want)
        place = ReadPosition(*reader.get_state()["place"])
        has_more = place.episode < len(reader.episodes)
        self._position = place._replace(episode=reader.episodes[place.episode] if has_more else self._seen.episodes)
        return rows

    def _read_info(self) -> bytes:
        """It reads the file, since NFS may give an old size and time for one that is not opened."""
        if self._root.is_file():
            raise wrong_format_error(self._root)
        try:
            return (self._root / INFO).read_bytes()
        except FileNotFoundError:
            return b""

    def _look(self) -> LeRobotDataset | None:
        """Returns a reader of the episodes that are to be given, if there are any."""
        if self._last_info and self._read_info() == self._last_info:
            return None
        with errors_escaped():
            finish_or_undo_write(self._root)
            info = self._read_info()
            if not info and self._seen.episodes:
                raise FileNotFoundError(escaped(f"{self._root / INFO}: this file is missing; {_REMEDY}"))
            if not (info or is_unused(self._root) or is_in_mid_write(self._root) or self._read_info()):
                raise BadFile(self._root, f"it holds other files, and no {INFO}; give the folder that the actor writes")
            self._reader = self._open_new_episodes() if info else None
        self._last_info = info
        return self._reader

    def _open_new_episodes(self) -> LeRobotDataset | None:
        seen, first = self._seen, self._position.episode
        meta = Metadata(self._root, self._options.follow_links, first_episode=min(first, max(0, seen.episodes - 1)))
        last_seen, last = seen.episodes - 1, max(meta.entries, default=-1)
        if seen.episodes and (last_seen not in meta.entries or _checksum(meta, last_seen) != seen.checksum):
            raise BadFile(self._root, f"its episode {last_seen} is not the one that was followed; {_REMEDY}")
        self._describe(meta)
        new = [number for number in meta.entries if number >= first]
        if not new:
            return None
        chosen = new if self._chosen is None else [number for number in new if number in self._chosen]
        reader = LeRobotDataset(meta, chosen, self._options)
        reader.lacks_final_obs |= seen.lacks_final_obs
        if reader.longest_length is not None:
            reader.longest_length = max(reader.longest_length, seen.longest_length or 0)
        self._seen = _Seen(last + 1, _checksum(meta, last), reader.lacks_final_obs, reader.longest_length)
        if not reader.episodes:
            self._position = self._position._replace(episode=last + 1, row=0)
            return None
        return reader

    def _describe(self, info: Info) -> None:
        self._spec = Spec("steps", "time", fps=info.fps, tasks=info.tasks or None)

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    def _fb_is_endless(self) -> bool:
        return self.wait

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        raise RuntimeError(
            "follow_lerobot cannot run in a DataLoader's worker, since each would give every episode again; pass "
            "num_workers=0, and read ahead with Prefetch"
        )

    def get_state(self) -> State:
        return {"place": tuple(self._position), "seen": tuple(self._seen)}

    def reset(self, initial_state: State | None = None) -> None:
        """Goes to the place in a saved state. Without one it stays where it is, so that no episode comes twice."""
        super().reset(initial_state)
        if initial_state:
            self._close_reader()
            self._last_info = b""
            self._position, self._seen = ReadPosition(*initial_state["place"]), _Seen(*initial_state["seen"])

    def close(self) -> None:
        super().close()
        self._close_reader()


def _checksum(meta: Metadata, number: int) -> int:
    """That of an episode's length, and of its numbers besides frames."""
    checksum = meta.entries[number].length
    with closing(EpisodeFiles(meta, None, None)) as files:
        names = [
            name
            for name, feature in meta.features.items()
            if feature.dtype and not (feature.is_text or files.is_camera(name) or name in INDEX_FEATURES)
        ]
        for column in files.columns(number, names, ()).values() if checksum else ():
            checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum
