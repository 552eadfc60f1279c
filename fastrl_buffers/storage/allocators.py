"""Where a buffer's arrays live: in RAM, or in memory-mapped files that processes share.

Every array starts as zeros, and zeros are a valid empty state of everything kept in one. So a process
that finds the files already there asks for its arrays exactly as their creator did.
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

from ..core.layout import Layout
from .locks import ThreadLock

_PREFIX = "fastrl-buffer-"
_claims: dict[Path, int] = {}  # For each folder that this process owns, the open file whose lock says so.


class SizeCounter:
    """Only adds up the bytes that are asked for."""

    nbytes = 0

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        self.nbytes += math.prod(shape) * np.dtype(dtype).itemsize
        return np.zeros((0, *shape[1:]), dtype)


class Ram(ThreadLock):
    """Pages are only taken as they are filled, so without `require` a run would die hours after its start."""

    def require(self, nbytes: int, what: str, remedy: str) -> None:
        if nbytes > (limit := _memory_limit()):
            raise MemoryError(
                f"{what} need {_size(nbytes)}, but this machine has {limit / 1e9:,.1f} GB of memory; "
                f"{remedy}, or use memmap_dir"
            )

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        """If it is `growing`, it may get spare rows, which cost nothing until they are used and save a copy."""
        spare = growing and 2 * math.prod(shape) * np.dtype(dtype).itemsize < _memory_limit() < math.inf
        return np.zeros((2 * shape[0], *shape[1:]) if spare else shape, dtype)

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        self.require(rows * array[:1].nbytes, what, "lower capacity, choose a frame_axis along which rows share frames")
        grown = self.array(name, (rows, *array.shape[1:]), array.dtype)
        grown[: len(array)] = array
        return grown

    def announce(self, layout: Layout) -> None:
        pass

    def announced(self) -> Layout | None:
        return None

    def section(self, generation: int) -> "Ram":
        return self

    def hold(self) -> None:
        pass

    def discard(self) -> None:
        pass

    def sweep(self, generation: int) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Ram, ()


class Files:
    """Arrays as the files of one folder, somewhere in the `memmap_dir` that is `home`."""

    def __init__(self, folder: Path, home: Path) -> None:
        self.path, self._home = folder, home

    def _open(self, name: str) -> int:
        try:
            return os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            raise self._gone() from None

    def _gone(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"the files in memmap_dir={self._home} are gone; keep the buffer that made them open "
            "while its copies are in use, and after it was restarted, take a copy of the new one"
        )

    def require(self, nbytes: int, what: str, remedy: str) -> None:
        if nbytes > (free := shutil.disk_usage(self.path).free):
            raise OSError(
                errno.ENOSPC,
                f"{what} need {_size(nbytes)}, but memmap_dir={self._home} has {free / 1e9:,.1f} GB free; "
                f"{remedy}, or choose another disk",
            )

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        """The disk's blocks are taken now: a write to a mapped page that has none would kill the process."""
        nbytes, file = max(1, math.prod(shape) * np.dtype(dtype).itemsize), self._open(name)
        had = os.fstat(file).st_size
        try:
            if had < nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file, had, nbytes - had)
            elif had < nbytes:
                os.ftruncate(file, nbytes)
            return np.ndarray(shape, dtype, mmap.mmap(file, nbytes))
        except OSError as error:
            os.ftruncate(file, had)
            raise OSError(
                error.errno, f"memmap_dir={self._home} cannot take a file of {_size(nbytes)}: {error.strerror}"
            ) from error
        finally:
            os.close(file)

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        return self.array(name, (rows, *array.shape[1:]), array.dtype)

    def announce(self, layout: Layout) -> None:
        """Tells other processes the layout, once all files are there."""
        (self.path / "layout.new").write_text(json.dumps(layout.to_json()), "utf-8")
        (self.path / "layout.new").replace(self.path / "layout.json")

    def announced(self) -> Layout | None:
        if not (self.path / "layout.json").exists():
            return None
        return Layout.from_json(json.loads((self.path / "layout.json").read_text("utf-8")))

    def hold(self) -> None:
        """Keeps `Folder.sweep` from these files, for as long as this object and its process live."""
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class Folder(Files, ThreadLock):
    """A folder of one buffer's files. A process has one such object for it, however many copies use it.

    `with folder.processes` takes a POSIX lock, which is not inherited by a fork and ends with its holder.
    """

    _known: ClassVar["weakref.WeakValueDictionary[Path, Folder]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        import fcntl  # Windows has none, and needs it for nothing else.

        Files.__init__(self, folder, folder.parent)
        ThreadLock.__init__(self)
        self._fcntl = fcntl
        self._door = self._open("lock")
        weakref.finalize(self, os.close, self._door).atexit = False
        self._known[folder] = self

    @classmethod
    def claim(cls, memmap_dir: Any, owner: object) -> tuple["Folder", weakref.finalize]:
        """A new folder inside `memmap_dir`, and what removes it: at the latest when `owner` or its process ends."""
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
        if not os.fstat(claim).st_nlink:  # Its last owner removed it while we took it.
            os.close(claim)
            return cls.claim(memmap_dir, owner)
        for left in parent.glob(f"{_PREFIX}*/lock"):  # By an owner that was killed.
            shutil.rmtree(left.parent, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        _claims[folder] = claim
        remove = weakref.finalize(owner, _remove, folder)
        return cls(folder), remove

    @classmethod
    def attach(cls, folder: Path) -> "Folder":
        return cls._known.get(folder) or cls(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder.attach, (self.path,)

    @property
    def processes(self) -> io.FileIO:
        """Takes the lock, for `with`. Closing the file releases it, in native code that Ctrl-C cannot cut short."""
        door = io.FileIO(os.dup(self._door), "r+")
        try:
            self.lock()
            return door
        except BaseException:
            door.close()
            raise

    def lock(self) -> None:
        """Takes the lock, if this process does not have it yet, until the next `with processes` ends."""
        while True:
            try:
                self._fcntl.lockf(self._door, self._fcntl.LOCK_EX)
                return
            except OSError as error:
                # The kernel takes a process's threads for one, and so sees deadlocks where two buffers are shared.
                if error.errno != errno.EDEADLK:
                    raise
            time.sleep(0.001)

    def require_present(self) -> None:
        """Files that have been removed stay mapped, but nobody who comes later finds what is written to them."""
        if not os.fstat(self._door).st_nlink:
            raise self._gone()

    def sweep(self, generation: int) -> None:
        """Removes the sections that killed loads have left: all but this one, and those that somebody holds."""
        for section in self.path.iterdir():
            if section.is_dir() and section.name != str(generation):
                with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as opened:
                    opened.callback(os.close, descriptor := os.open(section, os.O_RDONLY))
                    self._fcntl.flock(descriptor, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB)
                    shutil.rmtree(section, ignore_errors=True)

    def section(self, generation: int) -> Files:
        """Where one ring's arrays live. A load builds the next beside it."""
        with contextlib.suppress(FileNotFoundError):  # `_open` tells of that.
            (self.path / str(generation)).mkdir(exist_ok=True)
        return Files(self.path / str(generation), self._home)


Allocator = Ram | Files


def _remove(folder: Path) -> None:
    if (claim := _claims.pop(folder, None)) is not None:  # A fork inherits the finalizer, but not the claim.
        shutil.rmtree(folder, ignore_errors=True)
        (folder.parent / f"{_PREFIX}owner.lock").unlink(missing_ok=True)
        os.close(claim)


def _after_fork() -> None:
    """A fork that kept its parent's claims would keep a restarted owner out of the folder."""
    while _claims:
        os.close(_claims.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB ({nbytes:,} bytes)"


def _memory_limit() -> float:
    """The machine's memory in bytes, or its container's. Windows tells neither, but refuses to overcommit."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
