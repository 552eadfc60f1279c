"""`memmap_dir`: a buffer's arrays as memory-mapped files, which processes share.

memmap_dir/
  fastrl-buffer-owner.lock   locked by the buffer that owns the folder
  fastrl-buffer-<random>/    a `SharedFolder`: the lock that processes take turns by, and the counters.
                             Its owner keeps the folder itself locked too, which shows that it is alive
    <generation>/            the `MappedFiles` of one ring. A load builds the next generation beside it
"""

import contextlib
import errno
import io
import json
import math
import mmap
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ..core.files import as_path
from ..core.layout import Layout
from .allocators import Allocator, size_text
from .locks import ThreadLock

_PREFIX = "fastrl-buffer-"
ARGUMENTS = "arguments.json"  # The buffer's own, for processes that attach to it.
_claims: dict[Path, tuple[int, ...]] = {}  # For each folder that this process owns, the open files whose locks say so.


class MappedFiles(Allocator):
    """Arrays as the files of the folder `path`. Errors name `memmap_dir`, which is the folder that the user chose."""

    is_shared = True

    def __init__(self, path: Path, memmap_dir: Path) -> None:
        self.path = path
        self._memmap_dir = memmap_dir

    def open(self, name: str) -> int:
        try:
            return os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            raise _files_are_gone(self._memmap_dir) from None

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        """The disk's blocks are taken now, since a write to a mapped page that has none would kill the process."""
        nbytes = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        file = self.open(name)
        size_before = os.fstat(file).st_size
        try:
            if size_before < nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file, size_before, nbytes - size_before)
            elif size_before < nbytes:
                os.ftruncate(file, nbytes)
            return np.ndarray(shape, dtype, mmap.mmap(file, nbytes))
        except OSError as error:
            os.ftruncate(file, size_before)
            message = f"memmap_dir={self._memmap_dir} cannot take a file of {size_text(nbytes)}: {error.strerror}"
            raise OSError(error.errno, message) from error
        finally:
            os.close(file)

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        return self.array(name, (rows, *array.shape[1:]), array.dtype)

    def require_room(self, nbytes: int, what: str, remedy: str) -> None:
        free = shutil.disk_usage(self.path).free
        if nbytes > free:
            raise OSError(
                errno.ENOSPC,
                f"{what} need {size_text(nbytes)}, but memmap_dir={self._memmap_dir} has {free / 1e9:,.1f} GB free; "
                f"{remedy}, or choose another disk",
            )

    def publish_layout(self, layout: Layout) -> None:
        (self.path / "layout.new").write_text(json.dumps(layout.to_json()), "utf-8")
        (self.path / "layout.new").replace(self.path / "layout.json")

    def published_layout(self) -> Layout | None:
        if not (self.path / "layout.json").exists():
            return None
        return Layout.from_json(json.loads((self.path / "layout.json").read_text("utf-8")))

    def protect_files(self) -> None:
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def remove_files(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class SharedFolder:
    """The folder of one buffer's files. A process has one such object for it, however many copies use it.

    Processes take turns by a POSIX lock, which a fork does not inherit, and which ends with its holder.
    """

    _known: ClassVar["weakref.WeakValueDictionary[Path, SharedFolder]"] = weakref.WeakValueDictionary()

    def __init__(self, path: Path) -> None:
        import fcntl  # Windows has none, and needs it for nothing else.

        self.path = path
        self.files = MappedFiles(path, path.parent)  # For what all generations share.
        self.thread_lock = ThreadLock()
        self._fcntl = fcntl
        self._lock_file = self.files.open("lock")
        weakref.finalize(self, os.close, self._lock_file).atexit = False
        self._open_folder = os.open(path, os.O_RDONLY)  # To ask whether the owner still has it locked.
        weakref.finalize(self, os.close, self._open_folder).atexit = False
        self._lanes_file = self.files.open("lanes")  # A process locks the byte at each lane that it has claimed.
        weakref.finalize(self, os.close, self._lanes_file).atexit = False
        self._lane_holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._known[path] = self

    @classmethod
    def claim(cls, memmap_dir: Any, owner: object) -> tuple["SharedFolder", weakref.finalize]:
        """A new folder inside `memmap_dir`, and a function that removes it.

        That function also runs when `owner` is collected, or when its process ends.
        """
        import fcntl

        if not isinstance(memmap_dir, str | os.PathLike) or not os.fspath(memmap_dir):
            raise TypeError(f"memmap_dir must be the path of a folder, not {memmap_dir!r}")
        parent = Path(memmap_dir).expanduser().resolve()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            claim = os.open(parent / f"{_PREFIX}owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise OSError(error.errno, f"memmap_dir={parent} must be a writable folder: {error.strerror}") from error
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(claim)
            raise ValueError(
                f"memmap_dir={parent} is in use by another buffer; close that one, choose another folder, "
                "or share that buffer by passing it to the other process"
            ) from None
        except OSError as error:
            os.close(claim)
            raise OSError(
                error.errno,
                f"memmap_dir={parent} is on a file system without flock ({error.strerror}), by which the buffer's "
                "processes take turns; choose a folder on a local disk, or in /dev/shm",
            ) from error
        if not os.fstat(claim).st_nlink:  # The last owner removed the file while we were locking it.
            os.close(claim)
            return cls.claim(memmap_dir, owner)
        for leftover in parent.glob(f"{_PREFIX}*/lock"):  # An owner that was killed has left these.
            shutil.rmtree(leftover.parent, ignore_errors=True)
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        _claims[path] = claim, (alive := os.open(path, os.O_RDONLY))
        fcntl.flock(alive, fcntl.LOCK_EX)
        remove = weakref.finalize(owner, _remove_claimed, path)
        return cls(path), remove

    @classmethod
    def attach(cls, path: Path) -> "SharedFolder":
        """The folder that another buffer has claimed."""
        return cls._known.get(path) or cls(path)

    @classmethod
    def find(cls, memmap_dir: Any, timeout: float) -> "SharedFolder":
        """The folder that a living buffer has claimed inside `memmap_dir`, or claims within that many seconds."""
        parent, deadline = as_path("memmap_dir", memmap_dir).resolve(), time.monotonic() + timeout
        while True:
            with contextlib.suppress(FileNotFoundError):  # A new owner removes the folders of dead ones.
                for arguments in parent.glob(f"{_PREFIX}*/{ARGUMENTS}"):
                    descriptor = os.open(arguments.parent, os.O_RDONLY)
                    try:
                        if _has_owner(descriptor):
                            return cls.attach(arguments.parent)
                    finally:
                        os.close(descriptor)
            if time.monotonic() >= deadline:
                raise FileNotFoundError(
                    f"no buffer is open in memmap_dir={parent}; start its process, or raise timeout"
                )
            time.sleep(0.05)

    def locked(self) -> io.FileIO:
        """Takes the lock, for `with`. Closing the file releases it, in native code that Ctrl-C cannot cut short."""
        file = io.FileIO(os.dup(self._lock_file), "r+")
        try:
            self.lock()
            return file
        except BaseException:
            file.close()
            raise

    def lock(self) -> None:
        """Takes the lock, if this process does not have it yet, until the next `with locked()` ends."""
        while True:
            try:
                self._fcntl.lockf(self._lock_file, self._fcntl.LOCK_EX)
                return
            except OSError as error:
                # The kernel takes a process's threads for one, and so sees deadlocks where two buffers are shared.
                if error.errno != errno.EDEADLK:
                    raise
            time.sleep(0.001)

    def claim_lane(self, lane: int, holder: object) -> bool:
        """Gives `holder` the lane, unless another living object of this process has it, or another process."""
        try:
            self._fcntl.lockf(self._lanes_file, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB, 1, lane % 2**62)
        except (BlockingIOError, PermissionError):  # POSIX allows either.
            return False
        return self._lane_holders.setdefault(lane, holder) is holder

    def require_present(self) -> None:
        """Raises if the folder or its owner is gone. The files stay mapped, but nobody would find what is added."""
        is_owner = self.path in _claims
        if not is_owner and _has_owner(self._open_folder):  # One call to the system, since every add pays for it.
            return
        if not os.fstat(self._lock_file).st_nlink:
            raise _files_are_gone(self.path.parent)
        if not is_owner:
            raise FileNotFoundError(
                f"the process that owned memmap_dir={self.path.parent} is gone, and the next will remove its files; "
                "after it was restarted, take a copy of the new buffer, or attach again"
            )

    def allocator(self, generation: int) -> MappedFiles:
        """Where the arrays of that generation's ring live."""
        with contextlib.suppress(FileNotFoundError):  # `MappedFiles.open` reports that the folder is gone.
            (self.path / str(generation)).mkdir(exist_ok=True)
        return MappedFiles(self.path / str(generation), self.path.parent)

    def remove_stale_generations(self, current: int) -> None:
        """Removes what killed loads have left: all generations but the current one and those that are protected."""
        for folder in self.path.iterdir():
            if folder.is_dir() and folder.name != str(current):
                with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as opened:
                    descriptor = os.open(folder, os.O_RDONLY)
                    opened.callback(os.close, descriptor)
                    self._fcntl.flock(descriptor, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)


def _has_owner(open_folder: int) -> bool:
    """Whether the owner of a `SharedFolder` is alive. Its lock ends with its process, however that ends."""
    import fcntl

    try:
        fcntl.flock(open_folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _files_are_gone(memmap_dir: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"the files in memmap_dir={memmap_dir} are gone; keep the buffer that made them open "
        "while its copies are in use, and after it was restarted, take a copy of the new one, or attach again"
    )


def _remove_claimed(path: Path) -> None:
    claim = _claims.pop(path, None)
    if claim is not None:  # A fork inherits the finalizer, but not the claim.
        shutil.rmtree(path, ignore_errors=True)
        (path.parent / f"{_PREFIX}owner.lock").unlink(missing_ok=True)
        for descriptor in claim:
            os.close(descriptor)


def _drop_claims_after_fork() -> None:
    """A fork that kept its parent's claims would keep a restarted owner out of the folder."""
    while _claims:
        for descriptor in _claims.popitem()[1]:
            os.close(descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_claims_after_fork)
