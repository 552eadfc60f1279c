"""Writes a dataset whole or not at all, one writer at a time, and keeps the dataset's folder itself.

    DATASET/.fastrl-buffers.lock      locked by the writer
    DATASET/.fastrl-buffers.draft/
        new/        the files that are being written
        old/        the files that those replace, until the write is complete
        plan.json   the names of the new files, once they begin to move into place

The last file to move is the marker, without which no program opens the dataset, and whose totals say which episodes it
has. If a writer is stopped before that, whoever comes next follows the plan backwards.

Where DATASET does not exist yet, all this lies in a hidden folder beside it, and `new/` is renamed to DATASET.
"""

import errno
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..core.files import MARKERS, BadFile, read_json, reading
from ..system.disk import locked, sync_to_disk
from ..system.escaping import errors_escaped, escaped
from ..system.interrupts import signals_deferred

_LOCK = ".fastrl-buffers.lock"
_CLAIM = ".fastrl-buffers.writing"  # It stands in for the lock on a file system that has none.
_DRAFT = ".fastrl-buffers.draft"
_PLAN = f"{_DRAFT}/plan.json"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_under_way: set[tuple[int, int, Path]] = set()  # The process, the thread and the folder of each write.


class Draft(os.PathLike[str]):
    """The files of one write. It can be given to a writer in place of a path.

    Attributes:
        root: The dataset's folder, which does not change before the draft is complete.
        folder: Where the new files are written, under the names that they will have in `root`.
        removed: The files of `root` that go.
        updated: The files of `root` that a new file may take the place of, while readers go on reading.
    """

    def __init__(self, root: Path, home: Path) -> None:
        self.root, self.folder = root, home / _DRAFT / "new"
        self.removed: set[str] = set()
        self.updated: set[str] = set()
        self._home = home
        self._names: list[str] = []  # Those of the new files, with the marker last.
        self._markers_before = _markers_of(root)

    def __fspath__(self) -> str:
        return str(self.root)

    def require_movable(self, names: set[str]) -> None:
        """Raises unless files of these names can be moved into `root`, and out of it."""
        if self._home != self.root:
            return
        for folder in filter(Path.exists, _folders_of(self.root, names)):
            if not folder.resolve().is_relative_to(self.root) or folder.stat().st_dev != self.root.stat().st_dev:
                raise ValueError(f"{folder} is a link to outside the dataset, or on another disk; write to a new path")
            if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                raise PermissionError(f"{folder} must be a folder that you may write to; or choose another path")

    def prepare(self) -> None:
        """Does all that takes time or is likely to fail, and changes nothing in `root`."""
        names = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]
        self._names = sorted(names, key=MARKERS.__contains__)
        for name in names:
            sync_to_disk(self.folder / name)
        if _markers_of(self.root) != self._markers_before:
            raise FileExistsError(f"{self.root} was changed by another program meanwhile; write again")
        may_go = self.removed | self.updated
        if taken := [name for name in names if name not in may_go and os.path.lexists(self.root / name)]:
            raise FileExistsError(f"{self.root / taken[0]} is in the way; move it, or choose another path")

    def move_all_but_the_marker(self) -> None:
        """`_clear` undoes it."""
        if self._home != self.root:
            _sync_folders(self.folder, self._names)
            return
        root, old, scratch = self.root, self.root / _DRAFT / "old", self.root / _DRAFT / "scratch"
        for name in self.updated.intersection(self._names).difference(MARKERS):
            if os.path.lexists(root / name):
                shutil.copy2(root / name, scratch, follow_symlinks=False)
                _move(scratch, old / name)
        scratch.write_text(json.dumps(self._names), "utf-8")
        sync_to_disk(scratch)
        scratch.rename(root / _PLAN)
        for name in sorted(self.removed, key=MARKERS.__contains__, reverse=True):
            _move(root / name, old / name)
        for name in self._names[:-1]:
            _move(self.folder / name, root / name)
        _sync_folders(root, self._names[:-1])

    def move_the_marker(self) -> Path:
        """Completes the write in one step. It returns the folder in which that step must reach the disk."""
        marker = self._names[-1] if self._home == self.root else ""
        _move(self.folder / marker, self.root / marker)
        return (self.root / marker).parent


def _commit(drafts: list[Draft]) -> None:
    for draft in drafts:
        draft.prepare()
    with signals_deferred():
        for draft in drafts:
            draft.move_all_but_the_marker()
        for folder in [draft.move_the_marker() for draft in drafts]:
            sync_to_disk(folder)
        for draft in drafts:
            _remove_empty_folders(draft.root, draft.removed)


@contextmanager
def drafting(path: Path | Draft) -> Iterator[Draft]:
    """Waits for any other writer of `path`, and yields a draft. It is committed if the block ends without an error."""
    if isinstance(path, Draft):
        yield path
    else:
        with drafting_together([path]) as (draft,):
            yield draft


@contextmanager
def drafting_together(paths: list[Path]) -> Iterator[list[Draft]]:
    """As `drafting`, for datasets that change together. Only a kill between two renames can part them."""
    roots, drafts = [path.resolve() for path in paths], {}
    try:
        with errors_escaped(), ExitStack() as stack:
            for root in sorted(roots):  # All writers take their turns in one order.
                if any((root / marker).is_symlink() for marker in MARKERS):
                    raise ValueError(f"the files of {root} are links, as in a Hugging Face cache; write to a new path")
                home = stack.enter_context(turn_to_write(root))
                stack.callback(_clear, home)
                drafts[root] = Draft(root, home)
                drafts[root].folder.mkdir(parents=True)
            yield [drafts[root] for root in roots]
            _commit(list(drafts.values()))
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        cause = f"{' or '.join(map(str, roots))} was not written ({os.strerror(error.errno)})"
        raise OSError(error.errno, escaped(f"{cause}; make room, or choose another disk")) from error


def finish_or_undo_write(root: Path) -> None:
    """For a reader: waits while a writer moves its files into place, or undoes those moves if it was killed."""
    while (root / _PLAN).exists() and os.access(root, os.W_OK):
        try:
            with _alone_in(root, wait=False):
                _clear(root)
        except BlockingIOError:
            time.sleep(0.005)


def is_in_mid_write(root: Path) -> bool:
    """Whether the folder may hold files of episodes that its marker does not count yet."""
    return (root / _PLAN).exists()


@contextmanager
def turn_to_write(root: Path) -> Iterator[Path]:
    """Yields the folder that is to hold the draft, once no other writer is at work. A killed one's is cleared."""
    if root.exists() and not root.is_dir():
        raise FileExistsError(f"{root} exists, and is no dataset's folder; choose another path")
    own_write = os.getpid(), threading.get_ident(), root
    if own_write in _under_way:
        raise RuntimeError(f"{root} is being written by the call that this one was made from; let that end first")
    beside = root.parent / f".{root.name}.partial"
    _under_way.add(own_write)
    try:
        while True:
            home = beside if beside.exists() or not root.exists() else root
            with ExitStack() as stack:
                if home == beside:
                    beside.mkdir(parents=True, exist_ok=True)
                    stack.callback(_remove_if_empty, beside)
                try:
                    stack.enter_context(_alone_in(home, wait=True))
                except FileNotFoundError:  # The writer before has removed the folder.
                    continue
                _clear(home)
                if home == root or not root.exists():
                    yield home
                    return
    finally:
        _under_way.discard(own_write)


@contextmanager
def _alone_in(home: Path, wait: bool) -> Iterator[None]:
    with locked(home / _LOCK, wait=wait, remove=True) as has_locks, ExitStack() as stack:
        if not has_locks:
            try:
                (home / _CLAIM).touch(exist_ok=False)
            except FileExistsError:
                raise FileExistsError(
                    f"another writer is at work in {home}, or was killed, and this file system has no locks to tell "
                    f"which; if none is running, delete {home / _CLAIM}"
                ) from None
            stack.callback((home / _CLAIM).unlink, missing_ok=True)
        yield


@signals_deferred()  # A second Ctrl-C would leave the draft behind.
def _clear(home: Path) -> None:
    """Removes the draft. If its marker has not moved into place, all that has moved goes back first."""
    new, old, plan = home / _DRAFT / "new", home / _DRAFT / "old", home / _PLAN
    if plan.exists():
        with reading(plan, passing=(OSError,)):
            names = [str(name) for name in read_json(plan)]
            old_names = [file.relative_to(old).as_posix() for file in old.rglob("*") if not file.is_dir()]
            files = [folder / name for folder in (home, new, old) for name in (*names, *old_names)]
            if not all(folder.resolve().is_relative_to(home.resolve()) for folder in {file.parent for file in files}):
                raise BadFile(plan, f"it names files outside the dataset's folder; delete {plan.parent}")
            if (new / names[-1]).exists():
                for name in names:
                    if not (new / name).exists():
                        with suppress(FileNotFoundError):
                            _move(home / name, new / name)
                for name in sorted(old_names, key=MARKERS.__contains__):
                    _move(old / name, home / name)
                _remove_empty_folders(home, set(names))
        plan.unlink()
    shutil.rmtree(home / _DRAFT, ignore_errors=True)


def _markers_of(root: Path) -> list[bytes]:
    return [(root / name).read_bytes() for name in MARKERS if (root / name).is_file()]


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _folders_of(root: Path, names: set[str] | list[str]) -> list[Path]:
    """The folders that hold these files, `root` included. Each comes before the one that holds it."""
    folders = {Path(name).parent for name in names}
    return sorted({root / each for folder in folders for each in (folder, *folder.parents)}, reverse=True)


def _sync_folders(root: Path, names: list[str]) -> None:
    for folder in _folders_of(root, names):
        sync_to_disk(folder)


def _remove_empty_folders(root: Path, names: set[str]) -> None:
    for folder in _folders_of(root, names)[:-1]:
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
