"""A cached index of a checkpoint folder's files, so that a save does not slow down as more checkpoints are kept.

A stray is a data file that no manifest refers to: its last manifest was deleted, or its save never finished.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MANIFEST_NAME = re.compile(r"checkpoint-(?P<number>\d{6,18})\.json")
DATA_FILE_NAME = re.compile(r"data/[0-9a-f]{24}\.bin")
DRAFT_NAME = "checkpoint.partial"  # The name of a manifest until it is committed.
_MAX_CACHED_FOLDERS = 16

Fingerprint = tuple[int, str]  # A data file's size and checksum.
ManifestReader = Callable[[Path], dict[str, Fingerprint] | None]  # Returns its data files, or None if it is damaged.
_Stamp = tuple[int, int, int, int]


def _stamp(status: os.stat_result) -> _Stamp:
    """Returns a value that changes when a file is replaced or written, or when a folder gains or loses a file."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Manifest(NamedTuple):
    number: int
    stamp: _Stamp
    files: tuple[str, ...] | None  # None if the manifest is damaged.


class Inventory:
    """The manifests in one folder, and the data files that they refer to.

    Attributes:
        manifests: Each manifest, by its file name.
        fingerprints: The size and checksum of each data file, by its name.
        names: The name of a data file, by its size and checksum.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifests: dict[str, _Manifest] = {}
        self.fingerprints: dict[str, Fingerprint] = {}
        self.names: dict[Fingerprint, str] = {}
        self._reference_counts: Counter[str] = Counter()
        self._known_strays: list[str] = []  # The files whose last manifest has gone since `delete_strays`.
        self._clean_stamp: _Stamp | None = None  # The stamp of `data/` after `delete_strays`. None asks for a listing.

    def refresh(self, read_manifest: ManifestReader) -> None:
        """Catches up with changes by other processes or the user. It reads only the manifests that have changed."""
        with os.scandir(self._folder) as listing:
            stamps = {file.name: _stamp(file.stat()) for file in listing if MANIFEST_NAME.fullmatch(file.name)}
        if self._clean_stamp != _stamp((self._folder / "data").stat()):
            self.expect_strays()
        for name, manifest in list(self.manifests.items()):
            if manifest.stamp != stamps.get(name) or manifest.files is None:
                self._forget(name)
                self.expect_strays()
        for name in sorted(stamps.keys() - self.manifests.keys()):
            self._remember(name, stamps[name], read_manifest(self._folder / name))
            self.expect_strays()

    def expect_strays(self) -> None:
        """Makes the next `delete_strays` list every data file, since another process may have left some behind."""
        self._clean_stamp = None
        self._known_strays = []

    def add(self, name: str, files: dict[str, Fingerprint]) -> None:
        """Records a manifest that this process has just committed."""
        self._remember(name, _stamp((self._folder / name).stat()), files)

    def keep_newest(self, keep: int) -> None:
        """Deletes the manifests that are older than the newest `keep` undamaged ones."""
        for name in sorted(self.manifests, key=lambda name: self.manifests[name].number, reverse=True):
            if not keep:
                (self._folder / name).unlink(missing_ok=True)
                self._forget(name)
            elif self.manifests[name].files is not None:
                keep -= 1

    def delete_strays(self) -> None:
        """Deletes the data files that no manifest refers to, unless a damaged manifest might refer to them."""
        if any(manifest.files is None for manifest in self.manifests.values()):
            return
        data_folder = self._folder / "data"
        if self._clean_stamp is None:
            candidates = [f"data/{name}" for name in os.listdir(data_folder)]
        else:
            candidates = self._known_strays
        for name in candidates:
            if name not in self.fingerprints and DATA_FILE_NAME.fullmatch(name):
                (self._folder / name).unlink(missing_ok=True)
        (self._folder / DRAFT_NAME).unlink(missing_ok=True)
        self._clean_stamp = _stamp(data_folder.stat())
        self._known_strays = []

    def _remember(self, name: str, stamp: _Stamp, files: dict[str, Fingerprint] | None) -> None:
        number = int(name.removeprefix("checkpoint-").removesuffix(".json"))
        self.manifests[name] = _Manifest(number, stamp, None if files is None else tuple(files))
        for file, fingerprint in (files or {}).items():
            self._reference_counts[file] += 1
            self.fingerprints[file] = fingerprint
            self.names[fingerprint] = file

    def _forget(self, name: str) -> None:
        for file in self.manifests.pop(name).files or ():
            self._reference_counts[file] -= 1
            if not self._reference_counts[file]:
                del self._reference_counts[file]
                fingerprint = self.fingerprints.pop(file)
                if self.names.get(fingerprint) == file:
                    del self.names[fingerprint]
                self._known_strays.append(file)


_cache: dict[Path, Inventory] = {}  # By folder, least recently used first.


@contextmanager
def inventory_of(folder: Path, read_manifest: ManifestReader) -> Iterator[Inventory]:
    """Yields the folder's up-to-date inventory. If the block raises, it may be half updated, and is not cached."""
    folder = folder.resolve()
    inventory = _cache.pop(folder, None) or Inventory(folder)
    inventory.refresh(read_manifest)
    yield inventory
    _cache[folder] = inventory
    for oldest in list(_cache)[:-_MAX_CACHED_FOLDERS]:
        _cache.pop(oldest, None)
