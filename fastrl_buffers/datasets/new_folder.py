"""Writes a dataset's folder atomically."""

import ctypes
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.checks import check_bool
from ..core.files import DATASET_FOLDERS, MARKERS
from ..system.escaping import errors_escaped, escaped
from ..system.interrupts import signals_deferred

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WORKING_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.


@errors_escaped()
def require_free(path: Path, overwrite: bool) -> None:
    """Raises unless `path` is unused or empty, or holds just a dataset and `overwrite` is set."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists; choose another path, or pass overwrite=True to replace a dataset")
    if not any((path / name).is_file() and text in (path / name).read_bytes() for name, text in MARKERS.items()):
        raise FileExistsError(f"{path} is no dataset, so overwrite=True does not replace it; choose another path")
    if others := sorted({entry.name for entry in path.iterdir()} - {*DATASET_FOLDERS, ".DS_Store"}):
        raise FileExistsError(f"{path} also holds {others}, which overwrite=True would delete; choose another path")


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, which no kill can tear. Returns whether the system could."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return rename is not None and not rename(_WORKING_FOLDER, bytes(one), _WORKING_FOLDER, bytes(other), _EXCHANGE)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target)


@signals_deferred()
def _replace(path: Path, draft: Path) -> None:
    """Moves the folder `draft` to `path`. If that fails, the folder that was at `path` is put back."""
    if _exchange(path, draft):
        return
    old = draft.with_suffix(".replaced")
    try:
        if path.exists():
            path.rename(old)
        draft.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(path: Path, overwrite: bool, extends: str | None = None) -> Iterator[Path]:
    """Yields a hidden folder beside `path` to write into. It becomes `path` if the block ends without an error.

    With `extends`, it begins with links to all files in `path`. That names the one which changes with every write.
    """
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    if extends is None:
        require_free(path, check_bool("overwrite", overwrite))
    try:
        if extends is None:
            draft.mkdir(parents=True)
        else:
            before = (path / extends).read_bytes()
            shutil.copytree(path, draft, symlinks=True, copy_function=_link_or_copy)
        old_files = set(draft.rglob("*"))
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            if not file.is_symlink() and (file not in old_files or file.stat().st_nlink == 1):
                with file.open("rb" if os.name == "posix" else "rb+") as written:
                    os.fsync(written.fileno())
        if extends is None:
            require_free(path, overwrite)
        elif (path / extends).read_bytes() != before:
            raise FileExistsError(escaped(f"{path} was changed by another writer meanwhile; append again"))
        _replace(path, draft)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        cause = f"{path} was not written ({os.strerror(error.errno)}); make room, or choose another disk"
        raise OSError(error.errno, escaped(cause)) from error
    finally:
        with signals_deferred():  # A second Ctrl-C would leave the draft behind.
            shutil.rmtree(draft, ignore_errors=True)
