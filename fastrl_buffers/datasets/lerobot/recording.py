"""Recording: encodes steps as they come, and appends the episodes that have ended to a LeRobot dataset."""

import errno
import gc
import shutil
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...core.leaves import Key
from ...core.steps import next_key
from ...system.escaping import escaped
from ..base_reader import Episode
from ..draft import drafting
from ..episode_sorter import CopiedRows, EpisodeSorter, Leaves, OpenEpisode
from ..images import encode_png
from ..round_trip_notes import Column
from ..statistics import PixelStats
from ..text import require_utf8
from .feature_names import is_camera
from .from_steps import (
    OBS_NAMES,
    EncodedFrames,
    Plan,
    arrow_column,
    as_others_store,
    image_column,
    in_stored_shape,
    write_episodes,
)
from .stats import pixel_stats_as_stored
from .step_tasks import Task, require_tasks, task_of_each_step
from .target import Target, dataset_to_append_to
from .video_index import import_pyav
from .video_writers import Codec, EncodedVideo, FileInMemory, VideoEncoder

_TASKS = ("fastrl_buffers", "tasks")  # The key under which each step's task goes through the sorter.
_METADATA_BYTES = 256 << 10  # The room that an append needs besides its episodes.


@cache
def import_libraries() -> None:
    """Imports all that an append needs, which would otherwise hold up the first episode's end by many steps."""
    import_pyav()
    image_column([encode_png(np.zeros((1, 1, 3), np.uint8))])  # Arrow imports pandas for its first array.
    gc.collect()  # So many new objects make a full collection due, which takes as long as several steps.


class _Camera:
    """Encodes one camera's frames of an episode, in memory. Without a `codec`, each is a PNG."""

    def __init__(self, column: Column, codec: Codec | None, fps: float) -> None:
        self._column, self._stats, self._count = column, PixelStats(channel_axis=2), 0
        self._images: list[bytes] = []
        self._image_bytes, self._file = 0, FileInMemory()
        rate = Fraction(fps).limit_denominator(1001)
        self._video = codec and VideoEncoder(self._file, str(column.name), codec.in_real_time(), rate)

    @property
    def nbytes(self) -> int:
        return self._image_bytes + self._file.nbytes

    def add(self, leaf: np.ndarray) -> None:
        frames = in_stored_shape(self._column, leaf)
        self._stats.add(frames)
        self._count += len(frames)
        for frame in frames:
            if self._video:
                self._video.write_frame(frame)
            else:
                self._images.append(encode_png(frame))
                self._image_bytes += len(self._images[-1])

    def finish(self) -> EncodedFrames:
        stats = pixel_stats_as_stored(self._stats.total())
        if not self._video:
            return EncodedFrames(image_column(self._images), stats)
        self._video.close()
        return EncodedFrames(EncodedVideo(self._file, self._count), stats)


class _EncodedEpisode(OpenEpisode):
    """It keeps no raw frames but the final observation."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._cameras = {
            column.key: _Camera(column, plan.codecs.get(str(column.name)), plan.info["fps"])
            for column in filter(is_camera, plan.columns)
        }
        self._next_keys = [next_key(key) for key in plan.obs_keys]
        self._final_obs: Leaves = {}
        self._table_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._table_bytes + sum(camera.nbytes for camera in self._cameras.values())

    def add(self, piece: Leaves) -> None:
        self._final_obs = {key: piece.pop(key)[-1:] for key in self._next_keys}
        for key, camera in self._cameras.items():
            camera.add(piece.pop(key))
        self._table_bytes += sum(leaf.nbytes for leaf in piece.values())
        super().add(piece)

    def finish(self) -> dict[Key, Any]:
        return super().finish() | self._final_obs | {key: camera.finish() for key, camera in self._cameras.items()}


class Recording:
    """One thread may call `read` and `require_room` while another calls `encode` and `save`.

    Attributes:
        saved: The number of episodes that it has appended.
        is_short_of_room: Whether `require_room` would have raised after the last `save`.
    """

    def __init__(self, owner: str, target: Target, partial: bool) -> None:
        self.saved, self.is_short_of_room = 0, False
        self._needed_bytes = 0
        self._target, self._sorter = target, EpisodeSorter(owner, OBS_NAMES, partial)
        self._plan: Plan | None = None  # Known from the first rows on.
        self._ended: list[tuple[Episode, list[str]]] = []  # They stay until an append has succeeded.
        self._fault: Exception | None = None  # Why it can encode no more.

    @property
    def holds_steps(self) -> bool:
        """Whether it has any that could still be saved."""
        return bool(self._ended or (self._fault is None and self._sorter.open_episodes()))

    def read(self, leaves: dict[Key, Any], count: int, task: Task | None, texts: dict[int, str]) -> CopiedRows:
        """Copies rows. It raises now for any that an append would refuse, which would cost their whole episode.

        `task` and `texts` are as for `task_of_each_step`.
        """
        rows, old = self._sorter.read(leaves, count), self._target.old
        if self._plan is None:
            self._plan = plan = self._target.plan(self._sorter, old)
            self._sorter.open_episode = lambda: _EncodedEpisode(plan)
        require_tasks(task, texts, self._sorter.layout)
        tasks = task_of_each_step(rows.leaves, task, texts)
        require_utf8("task", set(tasks))
        for column in self._plan.columns:
            if column.is_text:
                arrow_column(column, rows.leaves[column.key])
        if old and not old.notes:
            as_others_store(Episode(rows.leaves), self._plan)
        rows.leaves[_TASKS] = np.array(tasks, object)
        return rows

    def encode(self, batch: list[CopiedRows], is_last: bool) -> None:
        """If the batch `is_last`, the episodes that are under way end with it. `save` raises what goes wrong here."""
        try:
            if self._fault is None:
                for episode in chain(self._sorter.sort(batch), self._sorter.finish() if is_last else ()):
                    self._ended.append((episode, episode.leaves.pop(_TASKS).tolist()))
        except Exception as error:
            self._fault = error

    def save(self) -> None:
        """Appends the episodes that have ended, all or none."""
        if self._ended:
            assert self._plan is not None
            root = self._target.root
            with drafting(root) as draft:
                old = dataset_to_append_to(root)
                plan = self._target.plan(self._sorter, old)
                if plan.codecs != self._plan.codecs:
                    raise ValueError(
                        f"another writer has made {root} with another `video`; move it away, and call flush()"
                    )
                write_episodes(draft, plan, old, self._ended)
            self.saved += len(self._ended)
            self._ended.clear()
        if self._fault is not None:
            raise self._fault
        episodes: list[Any] = self._sorter.open_episodes()
        self._needed_bytes = _METADATA_BYTES + 2 * sum(episode.nbytes for episode in episodes)
        self.is_short_of_room = self._free_bytes() < self._needed_bytes

    def require_room(self) -> None:
        """Raises while the episodes that are under way still fit on the disk, but might not for much longer."""
        if (free := self._free_bytes()) < self._needed_bytes:
            cause = f"the disk of {self._target.root} is nearly full, with {free:,} bytes free; make room, and go on"
            raise OSError(errno.ENOSPC, escaped(cause))

    def _free_bytes(self) -> int:
        root = self._target.root
        return shutil.disk_usage(next(filter(Path.exists, (root, *root.parents)))).free
