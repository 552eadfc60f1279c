"""What a checkpoint folder holds, remembered between saves so that their cost does not grow with those kept."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MANIFEST = re.compile(r"checkpoint-(\d{6,18})\.json")
FILE = re.compile(r"data/[0-9a-f]{24}\.bin")
DRAFT = "checkpoint.partial"
_FOLDERS = 16  # A process remembers this many.
Entry = tuple[int, str]  # A file's size and checksum.
Stamp = tuple[int, int, int, int]  # It changes when a file is replaced or written, or a folder gains or loses one.
Reader = Callable[[Path], dict[str, Entry] | None]  # Gives a manifest's files, or None if it cannot be read.


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Manifest(NamedTuple):
    number: int
    stamp: Stamp
    files: tuple[str, ...] | None  # None if it cannot be read.


class Inventory:
    """The manifests of a folder by name, and the `entries` of the files that they refer to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifests: dict[str, Manifest] = {}
        self.entries: dict[str, Entry] = {}
        self.by_entry: dict[Entry, str] = {}
        self._references: Counter[str] = Counter()
        self._released: list[str] = []  # Files whose last manifest has gone since the last sweep.
        self._swept: Stamp | None = None  # That of `data` when it last held no stray file.

    def refresh(self, read: Reader) -> None:
        """Catches up with other processes and with the user. It reads only the manifests that have changed."""
        with os.scandir(self._folder) as listing:
            stamps = {each.name: _stamp(each.stat()) for each in listing if MANIFEST.fullmatch(each.name)}
        if self._swept != _stamp((self._folder / "data").stat()):
            self.expect_strays()
        for name, known in list(self.manifests.items()):
            if known.stamp != stamps.get(name) or known.files is None:
                self._forget(name)
                self.expect_strays()
        for name in sorted(stamps.keys() - self.manifests.keys()):
            self._remember(name, stamps[name], read(self._folder / name))
            self.expect_strays()

    def expect_strays(self) -> None:
        """Has the next sweep look at every file, since another process may have left some."""
        self._swept, self._released = None, []

    def add(self, name: str, files: dict[str, Entry]) -> None:
        """Notes a manifest that this process has just committed."""
        self._remember(name, _stamp((self._folder / name).stat()), files)

    def keep_newest(self, keep: int) -> None:
        """Deletes the manifests that are older than the newest `keep` that can be read."""
        for name in sorted(self.manifests, key=lambda name: self.manifests[name].number, reverse=True):
            if not keep:
                (self._folder / name).unlink(missing_ok=True)
                self._forget(name)
            elif self.manifests[name].files is not None:
                keep -= 1

    def sweep(self) -> None:
        """Deletes those of our files that no manifest refers to. One that is unreadable may refer to any."""
        if any(manifest.files is None for manifest in self.manifests.values()):
            return
        data, names = self._folder / "data", self._released
        if self._swept is None:
            names = [f"data/{name}" for name in os.listdir(data)]
        for name in names:
            if name not in self.entries and FILE.fullmatch(name):
                (self._folder / name).unlink(missing_ok=True)
        (self._folder / DRAFT).unlink(missing_ok=True)
        self._swept, self._released = _stamp(data.stat()), []

    def _remember(self, name: str, stamp: Stamp, files: dict[str, Entry] | None) -> None:
        number = int(name.removeprefix("checkpoint-").removesuffix(".json"))
        self.manifests[name] = Manifest(number, stamp, None if files is None else tuple(files))
        for file, entry in (files or {}).items():
            self._references[file] += 1
            self.entries[file], self.by_entry[entry] = entry, file

    def _forget(self, name: str) -> None:
        for file in self.manifests.pop(name).files or ():
            self._references[file] -= 1
            if not self._references[file]:
                del self._references[file]
                if self.by_entry.get(entry := self.entries.pop(file)) == file:
                    del self.by_entry[entry]
                self._released.append(file)


_remembered: dict[Path, Inventory] = {}


@contextmanager
def inventory_of(folder: Path, read: Reader) -> Iterator[Inventory]:
    """The folder's inventory as of now. It is remembered only if the block ends well, so none is ever half changed."""
    folder = folder.resolve()
    inventory = _remembered.pop(folder, None) or Inventory(folder)
    inventory.refresh(read)
    yield inventory
    _remembered[folder] = inventory
    for oldest in list(_remembered)[:-_FOLDERS]:
        _remembered.pop(oldest, None)
