"""Allocators say where a buffer's arrays live. This file has the protocol and RAM; `memmap.py` has shared files.

Every array starts as zeros, and zeros are a valid empty state of everything that is kept in one. So a process that
finds the files already there asks for its arrays exactly as their creator did.
"""

import contextlib
import math
import mmap
import os
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..core.layout import Layout

_CACHE_LINE = 64  # Arrays begin at one, so that a link or a family of the sum tree lies in as few lines as it can.


class Allocator(Protocol):
    """Gives out the named arrays of one ring. The methods about files do nothing where there are none."""

    is_shared: bool = False  # Whether other processes may map the same arrays.

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        """An array of that shape. One that is `growing` may get spare rows, which put off the first `grow`."""

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        """The array with more rows, and the same contents. `what` names them in an error."""

    def slab(self, name: str, nbytes: int, what: str) -> np.ndarray:
        """More bytes for a ring that is in use. It raises if there is no room for them, and names `what` needs them."""
        return self.array(name, (nbytes,), np.uint8)

    def give_back(self, slab: np.ndarray, start: int, stop: int) -> None:
        """Lets the system have the memory of a part of a slab, whose contents are no longer needed.

        A file keeps its blocks, since a write to a mapped page that has none would kill the process on a full disk.
        """
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop and hasattr(mmap, "MADV_DONTNEED") and isinstance(slab.base, mmap.mmap):
            slab.base.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def require_room(self, nbytes: int, what: str, remedy: str) -> None:
        """Raises if that many bytes do not fit."""
        return None

    def publish_layout(self, layout: Layout) -> None:
        """Tells other processes the rows' layout, once all arrays are there."""
        return None

    def published_layout(self) -> Layout | None:
        """The layout that some process has published, if any has."""
        return None

    def protect_files(self) -> None:
        """Keeps the files from being removed as stale, for as long as this object and its process live."""
        return None

    def remove_files(self) -> None:
        """Removes the files. The arrays that are mapped stay readable."""
        return None


class SizeCounter(Allocator):
    """For a dry run: it adds up the bytes that are asked for, and gives arrays without rows."""

    nbytes = 0

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        self.nbytes += math.prod(shape) * np.dtype(dtype).itemsize
        return np.zeros((0, *shape[1:]), dtype)

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        return array


class CountingAllocator(Allocator):
    """Adds up the bytes of the arrays that it passes on from another allocator, but for single numbers."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator, self.nbytes = allocator, 0

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        array = self._allocator.array(name, shape, dtype, growing)
        self.nbytes += array.nbytes if array.size > 1 else 0
        return array

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        return self._allocator.grow(name, array, rows, what)


class Ram(Allocator):
    """Arrays in this process's memory. The system gives them pages only as they are filled."""

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, growing: bool = False) -> np.ndarray:
        if growing and 2 * math.prod(shape) * np.dtype(dtype).itemsize < _memory_limit() < math.inf:
            shape = (2 * shape[0], *shape[1:])
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(nbytes + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)

    def grow(self, name: str, array: np.ndarray, rows: int, what: str) -> np.ndarray:
        remedy = "lower capacity, choose a frame_axis along which rows share frames"
        self.require_room(rows * array[:1].nbytes, what, remedy)
        grown = self.array(name, (rows, *array.shape[1:]), array.dtype)
        grown[: len(array)] = array
        return grown

    def slab(self, name: str, nbytes: int, what: str) -> np.ndarray:
        problem = f"{what} need {size_text(nbytes)} more, and memory has run out; lower capacity, or use memmap_dir"
        if nbytes > _memory_available():
            raise MemoryError(problem)
        try:
            return np.ndarray(nbytes, np.uint8, mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise MemoryError(problem) from error

    def require_room(self, nbytes: int, what: str, remedy: str) -> None:
        """Without this check, a buffer that is too large would kill its run hours after the start."""
        limit = _memory_limit()
        if nbytes > limit:
            raise MemoryError(
                f"{what} need {size_text(nbytes)}, but this machine or job has {limit / 1e9:,.1f} GB of memory; "
                f"{remedy}, or use memmap_dir"
            )


def size_text(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB ({nbytes:,} bytes)"


@cache
def _memory_limit() -> float:
    """The machine's memory in bytes, or the job's. Windows tells neither, but refuses to overcommit."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        limits += cgroup_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(limits)


def cgroup_limits(memberships: str, root: Path) -> list[int]:
    """The memory limits of this process's control groups and their parents, by which SLURM, systemd and Docker kill.

    `memberships` has a line "number:controllers:path" for each group. That of cgroup v2 names no controller.
    """
    limits = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = (root / controllers, "memory.limit_in_bytes") if controllers else (root, "memory.max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit.
                limits.append(int((mount / folder / name).read_text()))
    return limits


def _memory_available() -> float:
    """The bytes that this process can still fill. Linux hands out more, and kills the process that uses them."""
    try:
        system, process = Path("/proc/meminfo").read_text().split(), Path("/proc/self/status").read_text().split()
        available, own = system[system.index("MemAvailable:") + 1], process[process.index("RssAnon:") + 1]
    except (OSError, ValueError):
        return math.inf
    return min(1024 * int(available), _memory_limit() - 1024 * int(own))
