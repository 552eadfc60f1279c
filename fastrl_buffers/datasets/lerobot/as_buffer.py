"""A read-only buffer over a LeRobot dataset, whose frames stay in their files."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from ...core.layout import Layout
from ...core.leaves import Key, flatten
from ...core.spec import spec_of
from ...kernels.threads import share
from ...replay.buffer import ReplayBuffer
from ...replay.ring import Ring
from ...storage.allocators import Ram
from ...storage.factory import new_table
from ...storage.serials import Counters
from ...storage.table import Segment, Table
from ..single_pass import batches_of_rows
from .cameras import stacked
from .episode_files import EpisodeFiles

_DECODING_COST = 100  # To decode a byte takes about as long as to copy this many.
_IMAGE_CACHE_BYTES = 256 << 20  # Of encoded images. A parquet file cannot give one without its neighbours.


class DatasetBuffer(ReplayBuffer):
    """The buffer that `as_buffer` returns. It has priorities, but its rows cannot change."""

    def __init__(self, reader: Any, **options: Any) -> None:
        if not reader.rows:
            raise ValueError(f"as_buffer needs some rows, but no episode of {reader.path} is chosen")
        super().__init__(reader.rows, **options)
        self.accept(spec_of(reader).replace(tasks=reader.tasks))
        internals, source = self._fb_internals, DatasetRows(reader)
        internals.settings = internals.settings._replace(source=source)
        ring = Ring.allocate(source.layout, internals.settings, Counters.new(), Ram())
        ring.counters.written = reader.rows
        ring.repair()
        internals.install(ring, ring.counters.array)
        if self.sampler.on_add is not None:
            self.sampler.on_add(ring.starts, np.arange(reader.rows))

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
    """A reader's rows, with a number in place of each frame: `episode * 2**32 + row`. Its pickle is just the reader."""

    def __init__(self, reader: Any) -> None:
        self._reader, own = reader, reader._fb_files
        self._files = EpisodeFiles(own.meta, own.image_size, own.tolerance, reads_ahead=False)
        self._keys_by_camera = reader.keys_by_camera()
        self._first_frames: dict[str, np.ndarray] = {}  # By camera. They show the shape and dtype of all.
        self._timestamps: dict[int, np.ndarray] = {}  # By episode.
        self._images: OrderedDict[tuple[str, int], Any] = OrderedDict()  # Arrow columns, by camera and episode.
        self._image_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        reader = copy.copy(self._reader)
        del reader._fb_tally  # It tells of this process, and is no part of the stored format.
        return DatasetRows, (reader,)

    @cached_property
    def small_columns(self) -> Table:
        with self._reader.with_numbered_frames(self._timestamps) as twin:
            first = twin.pull()
            layout = Layout.of(flatten(first.to_tensordict()))  # Stored buffers have the keys in this order.
            table = new_table(layout, twin.rows)
            for rows in chain([first], batches_of_rows(twin)):
                table.append(layout.adopt(rows))
        return table

    @cached_property
    def layout(self) -> Layout:
        """It decodes the first row's frames, to see their shapes."""
        first = self.small_columns.read(np.arange(1))
        for camera, keys in self._keys_by_camera.items():
            number = first[keys[0]].numpy()
            self._first_frames[camera] = stacked(self._decode(camera, number, self._load_images(camera, number)), 1)
            first |= dict.fromkeys(keys, self._reader.as_leaf(keys[0], self._first_frames[camera]))
        return Layout.of(first)

    def new_table(self, counters: Counters) -> Table:
        return _DatasetTable(self, counters, {"dataset": self._reader._fb_settings()})

    def read(self, serials: np.ndarray, keys: Sequence[Key]) -> dict[Key, Tensor]:
        table = self.small_columns
        leaves = table.read(serials, table.layout.select(keys))
        for camera, camera_keys in self._keys_by_camera.items():
            wanted = [key for key in camera_keys if key in leaves]
            if wanted:
                frames = self._frames(camera, np.stack([leaves[key].numpy().ravel() for key in wanted]))
                for key, own in zip(wanted, frames):
                    leaf = self._reader.as_leaf(camera_keys[0], own)
                    leaves[key] = leaf.reshape(*serials.shape, *leaf.shape[1:])
        return leaves

    def _frames(self, camera: str, numbers: np.ndarray) -> np.ndarray:
        """Decodes each distinct frame once, and each episode's in order."""
        _, *shape = self._first_frames[camera].shape
        frames = np.empty((numbers.size, *shape), self._first_frames[camera].dtype)
        places = np.argsort(numbers.ravel(), kind="stable")
        distinct, starts = np.unique(numbers.ravel()[places], return_index=True)
        targets = np.split(places, starts[1:])
        images = self._load_images(camera, distinct)

        def decode(start: int, stop: int) -> None:
            for place, frame in enumerate(self._decode(camera, distinct[start:stop], images), start):
                for target in targets[place]:
                    frames[target] = frame

        share(decode, len(distinct), _DECODING_COST * len(distinct) * frames[:1].nbytes)
        return frames.reshape(*numbers.shape, *shape)

    def _decode(self, camera: str, numbers: np.ndarray, images: dict[int, Any]) -> Iterator[np.ndarray]:
        """Yields the frames with these rising numbers. `images` has the encoded ones among them."""
        cameras = self._files.cameras
        for place, run in groupby(numbers.tolist(), lambda number: number >> 32):
            episode, own = self._reader.episodes[place], list(run)
            rows = [number % 2**32 for number in own if number not in images]
            if rows:
                yield from cameras.video_frames(camera, episode, self._timestamps[episode], rows)
            for file, cell in map(images.__getitem__, own[len(rows) :]):
                yield cameras.image(file, camera, cell)

    def _load_images(self, camera: str, numbers: np.ndarray) -> dict[int, Any]:
        """For those of these frames that are no video's, the file and the encoded image. No file stays open."""
        files, images = self._files, {}
        try:
            for number in numbers.tolist():
                place, row = divmod(number, 2**32)
                episode = self._reader.episodes[place]
                if row == len(self._timestamps[episode]):
                    file, table = files.final_obs(episode, [camera])
                    images[number] = file, table[camera][0].as_py()
                elif not files.is_video(camera):
                    images[number] = files.data_file(episode), self._image_column(camera, episode)[row].as_py()
        finally:
            files.close_tables()
        return images

    def _image_column(self, camera: str, episode: int) -> Any:
        cache = self._images
        if (camera, episode) not in cache:
            column = cache[camera, episode] = self._files.table(episode, [camera])[camera]
            self._image_bytes += column.nbytes
            while len(cache) > 1 and self._image_bytes > _IMAGE_CACHE_BYTES:
                self._image_bytes -= cache.popitem(last=False)[1].nbytes
        cache.move_to_end((camera, episode))
        return cache[camera, episode]


class _DatasetTable(Table):
    """Its exports are empty, so a checkpoint or a pickle holds no rows. Its `encoding` says which rows those are."""

    def __init__(self, rows: DatasetRows, counters: Counters, encoding: dict[str, Any]) -> None:
        self._rows, self.counters, self.encoding = rows, counters, encoding
        self.layout, self.capacity = rows.layout, rows.small_columns.capacity

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        return self._rows.read(serials, (part or self.layout).keys)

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
