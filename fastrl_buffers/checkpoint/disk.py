"""The file system calls that make a save durable, and that keep it apart from other saves and loads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync_to_disk(path: Path) -> None:
    """Waits until a file's bytes, or a folder's list of files, have reached the disk."""
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder, or sync a file that is open read-only.
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def folder_lock(folder: Path, exclusive: bool) -> Iterator[None]:
    """Locks a folder: exclusively for a save, or shared for a load. Without file system locks it does nothing."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a forked child would go on holding it.
        os.close(descriptor)
