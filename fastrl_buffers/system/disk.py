"""The file system calls that make a write durable, and that keep writers apart."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)
_lock_files: set[int] = set()  # The descriptors that `locked` has open in this process.


def sync_to_disk(path: Path) -> None:
    """Waits until a file's bytes, or a folder's list of files, have reached the disk.

    Windows, and some shared folders and FUSE mounts, cannot sync a folder. There it does nothing for one.
    """
    is_folder = path.is_dir()
    if is_folder and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in _UNSUPPORTED):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(
    file: Path, *, shared: bool = False, wait: bool = True, create: bool = True, remove: bool = False
) -> Iterator[bool]:
    """Holds a lock on `file` against other threads, processes and, on NFS, hosts.

    The lock ends with the block or with its process, and a fork does not inherit it. The block is given whether the
    file system has locks at all: Windows, and Lustre without `-o flock`, have none.

    Args:
        shared: Whether others may hold shared locks meanwhile.
        wait: Whether to wait for another holder. Otherwise BlockingIOError is raised.
        create: Whether to make the file if there is none. Otherwise FileNotFoundError is raised.
        remove: Whether to delete the file at the end.
    """
    if os.name != "posix":
        yield False
        return
    mode = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0)
    while True:
        with _open_in_this_process(file, mode) as descriptor:
            has_locks = _lock(descriptor, shared, wait)
            if _is_open_as(file, descriptor):  # Otherwise the last holder has removed it while we waited.
                try:
                    yield has_locks
                finally:
                    if remove and descriptor in _lock_files:
                        file.unlink(missing_ok=True)
                return


@contextmanager
def _open_in_this_process(file: Path, mode: int) -> Iterator[int]:
    descriptor, process = os.open(file, mode, 0o666), os.getpid()
    _lock_files.add(descriptor)
    try:
        yield descriptor
    finally:
        if os.getpid() == process:
            _lock_files.discard(descriptor)
            os.close(descriptor)


def _lock(descriptor: int, shared: bool, wait: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _is_open_as(file: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(file.stat(), os.fstat(descriptor))
    return False


def _close_lock_files() -> None:
    """A fork that kept them open would hold its parent's locks, also after that was killed."""
    while _lock_files:
        os.close(_lock_files.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_lock_files)
