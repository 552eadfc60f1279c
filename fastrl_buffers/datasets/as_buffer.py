"""A read-only buffer over any reader, whose images stay in their files."""

import copy
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn, cast

import numpy as np
from torch import Tensor

from ..core.files import BadFile
from ..core.layout import Layout
from ..core.leaves import Key, flatten, keys_under
from ..core.ragged import bytes_of, values_of
from ..core.rows import ONE_STEP, WantEpisodes
from ..core.settings import is_ours
from ..core.spec import spec_of
from ..kernels.threads import share
from ..replay.buffer import ReplayBuffer
from ..replay.ring import Ring
from ..storage.allocators import Ram
from ..storage.factory import new_table
from ..storage.serials import Counters, batches_of
from ..storage.table import Into, Segment, Table
from .frames import rows_by_place
from .text import names_task

_MOST_PIECES = 32
_ROWS_AT_ONCE = 1 << 14
_BYTES_AT_ONCE = 4 << 20  # Of rows without their images.


class DatasetBuffer(ReplayBuffer):
    """The buffer that `as_buffer` returns. It has priorities, but its rows cannot change."""

    def __init__(self, reader: Any, **options: Any) -> None:
        if not reader.rows:
            raise ValueError(f"as_buffer needs some rows, but no episode of {reader.path} is chosen")
        super().__init__(reader.rows, **options)
        self.accept(spec_of(reader).replace(tasks=reader.tasks))
        internals, source = self._fb_internals, DatasetRows(reader)
        if names_task(self.unit) and not keys_under(source.layout.keys, "task"):
            raise ValueError(
                f"the unit names 'task', but the rows of {reader.path} have none; name its array of text in the "
                "reader's keys=, as in keys=['obs', 'task'], or if it has none, give read_arrays a task="
            )
        internals.settings = internals.settings._replace(source=source)
        ring = Ring.allocate(source.layout, internals.settings, Counters.new(), Ram())
        ring.counters.written = reader.rows
        ring.repair()
        internals.install(ring, ring.counters.array)
        if self.sampler.on_add is not None:
            self.sampler.on_add(ring.starts, np.arange(reader.rows))

    @property
    def _fb_reader(self) -> Any:
        return cast(DatasetRows, self._fb_internals.settings.source).reader

    def add(self, steps: Any, error: Any = None) -> NoReturn:
        _refuse_change()

    def update(self, index: Any, values: Mapping[Any, Any]) -> NoReturn:
        _refuse_change()

    def clear(self) -> NoReturn:
        _refuse_change()


def _refuse_change() -> NoReturn:
    raise TypeError(
        "a buffer from as_buffer is read-only; fill a ReplayBuffer from the reader, or mix the two in a Mixer"
    )


class DatasetRows:
    """A reader's rows, with a number in place of each frame. Its pickle is just the reader."""

    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self._frames = reader._fb_new_frames()
        self._first_frames: dict[Any, np.ndarray] = {}  # By camera. They show the shape and dtype of all.

    def __reduce__(self) -> tuple[Any, ...]:
        reader = copy.copy(self.reader)
        del reader._fb_tally  # It tells of this process, and is no part of the stored format.
        return DatasetRows, (reader,)

    @cached_property
    def small_columns(self) -> Table:
        twin = self._frames.numbered_reader()
        try:
            first = twin.pull()
            layout = Layout.of(flatten(first.to_tensordict()))  # Stored buffers have the keys in this order.
            table = new_table(layout, twin.rows)
            table.append(layout.adopt(first))
            want = WantEpisodes(1 + _BYTES_AT_ONCE // layout.nbytes) if is_ours(type(twin)) else ONE_STEP
            while table.counters.written < twin.rows:
                table.append(layout.adopt(twin.pull(want)))
        finally:
            twin._fb_close_files()
            self._frames.close_files()
        return table

    @cached_property
    def layout(self) -> Layout:
        """It fetches the first row's frames, to see their shapes."""
        first = self.small_columns.read(np.arange(1))
        try:
            for camera, keys in self._frames.keys_by_camera.items():
                (self._first_frames[camera],) = map(np.array, self._fetch(camera, first[keys[0]].numpy()))
                first |= dict.fromkeys(keys, self._as_leaf(keys[0], self._first_frames[camera][None]))
        finally:
            self._frames.close_files()
        return Layout.of(first)

    def new_table(self, counters: Counters) -> Table:
        return _DatasetTable(self, counters, {"dataset": self.reader._fb_settings(), "checksum": self.checksum})

    @cached_property
    def checksum(self) -> str:
        """That of the actions and of the episodes' lengths. It tells apart datasets of as many episodes and rows."""
        table, checksum = self.small_columns, 0
        for key in ("step_id", *sorted(keys_under(table.layout.keys, "action"), key=str)):
            for start, stop in batches_of(0, table.capacity, _ROWS_AT_ONCE):
                leaf = table.read(np.arange(start, stop), table.layout.select([key]))[key]
                checksum = zlib.crc32(bytes_of(values_of(leaf)).data, checksum)
        return f"{checksum:08x}"

    def read(self, serials: np.ndarray, keys: Sequence[Key], into: Into) -> dict[Key, Tensor]:
        table = self.small_columns
        leaves = table.read(serials, table.layout.select(keys))
        try:
            for camera, camera_keys in self._frames.keys_by_camera.items():
                wanted = [key for key in camera_keys if key in leaves]
                if wanted:
                    frames = [self._empty_frames(camera, key, serials.size, into) for key in wanted]
                    self._fetch_into(frames, camera, np.stack([leaves[key].numpy().ravel() for key in wanted]))
                    for key, own in zip(wanted, frames):
                        leaf = self._as_leaf(camera_keys[0], own)
                        leaves[key] = leaf.reshape(*serials.shape, *leaf.shape[1:])
        finally:
            self._frames.close_files()
        return leaves

    def _as_leaf(self, key: Key, frames: np.ndarray) -> Tensor:
        return self.reader._fb_with_float_dtype(key, self._frames.as_leaf(key, frames))

    def _empty_frames(self, camera: Any, key: Key, count: int, into: Into) -> np.ndarray:
        """Returns an array for that many frames. It is the one in `into`, if the leaf is just the frames."""
        first = self._first_frames[camera]
        if key in into and (into[key].numpy().dtype, self.layout.fields[key].shape) == (first.dtype, first.shape):
            return into[key].numpy().reshape(count, *first.shape)
        return np.empty((count, *first.shape), first.dtype)

    def _fetch_into(self, frames: list[np.ndarray], camera: Any, numbers: np.ndarray) -> None:
        """Fetches each distinct frame once, and each episode's in order. `numbers` has a row for each array."""
        first, count = self._first_frames[camera], numbers.shape[1]
        places = np.argsort(numbers.ravel(), kind="stable")
        distinct, starts = np.unique(numbers.ravel()[places], return_index=True)
        targets = np.split(places, starts[1:])

        # A thread takes the next piece when it is free, since frames differ in cost. Neighbours stay in one piece.
        gaps = np.flatnonzero(np.diff(distinct, prepend=-2) > 1)
        pieces = iter([*pairwise([*gaps[:: 1 + len(gaps) // _MOST_PIECES].tolist(), len(distinct)])])

        def fetch(*_: int) -> None:
            for start, stop in pieces:
                for place, frame in enumerate(self._fetch(camera, distinct[start:stop]), start):
                    for target in targets[place]:
                        frames[target // count][target % count] = frame

        share(fetch, len(gaps), self._frames.cost(camera) * len(distinct) * first.nbytes)

    def _fetch(self, camera: Any, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the frames with these rising numbers."""
        first = self._first_frames.get(camera)
        for place, rows in rows_by_place(numbers):
            episode = self.reader.episodes[place]
            for frame in self._frames.read(camera, episode, rows):
                if first is not None and (frame.shape != first.shape or frame.dtype != first.dtype):
                    raise BadFile(
                        self._frames.file_of(episode),
                        f"in episode {episode}, {self._frames.keys_by_camera[camera][0]!r} has a frame of "
                        f"{frame.dtype}{list(frame.shape)}, but the first is {first.dtype}{list(first.shape)}; "
                        "leave the episode out with episodes=",
                    )
                yield frame


class _DatasetTable(Table):
    """Its exports are empty, so a checkpoint or a pickle holds no rows. Its `encoding` says which rows those are."""

    def __init__(self, rows: DatasetRows, counters: Counters, encoding: dict[str, Any]) -> None:
        self._rows, self.counters, self.encoding = rows, counters, encoding
        self.layout, self.capacity = rows.layout, rows.small_columns.capacity

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        return self._rows.read(serials, (part or self.layout).keys, {})

    def read_into(self, serials: np.ndarray, part: Layout, into: Into) -> dict[Key, Tensor]:
        return self._rows.read(serials, part.keys, into)

    def append(self, rows: Any) -> NoReturn:
        _refuse_change()

    def write(self, serials: np.ndarray, rows: Any) -> NoReturn:
        _refuse_change()

    @property
    def nbytes(self) -> int:
        return self._rows.small_columns.nbytes

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        return []

    def absorb(self, segments: Sequence[Segment]) -> None:
        self.counters.written += sum(segment.stop - segment.first for segment in segments)
