"""Hands episodes to minari's storage, in batches, so that a full disk raises and time grows with the episodes alone."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ...system.interrupts import signals_deferred
from .full_disk_guard import GuardedFile

BATCH_BYTES = 16 << 20
EPISODE_OVERHEAD_BYTES = 1 << 16  # What an episode counts for in a batch, besides its rows.


def in_batches(episodes: Iterator[Any], row_bytes: int) -> Iterator[list[Any]]:
    """Groups episodes into batches of about `BATCH_BYTES`, for each of which the file is opened once.

    HDF5's memory grows for as long as its file is open, and Minari rewrites its metadata each time it closes the file.
    """
    batch = []
    nbytes = 0
    for episode in episodes:
        batch.append(episode)
        nbytes += row_bytes * len(episode) + EPISODE_OVERHEAD_BYTES
        if nbytes >= BATCH_BYTES:
            yield batch
            batch.clear()  # The caller still has the list, and must not hold two batches.
            nbytes = 0
    if batch:
        yield batch


def store_episodes(storage: Any, episodes: list[Any], details: list[dict[str, Any]] | None = None) -> None:
    """Appends episodes to minari's storage, each with its further `details`. The caller must store `dataset_size`.

    This is the one use of the private path that minari's HDF5 storage hands to h5py. An open file can take its place.
    """
    with ExitStack() as stack:
        storage.get_size = lambda: 0.0  # minari would measure all the dataset's files again after each episode.
        stack.callback(delattr, storage, "get_size")
        if storage.FORMAT == "hdf5":
            path = storage._file_path
            stack.callback(setattr, storage, "_file_path", path)
            stack.enter_context(signals_deferred())
            storage._file_path = stack.enter_context(GuardedFile(path))
        storage.update_episodes(episodes)
        if details and any(details):
            storage.update_episode_metadata(details, [episode.id for episode in episodes])
