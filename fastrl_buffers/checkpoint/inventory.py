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

from .mismatches import Summary

MANIFEST_NAME = re.compile(r"checkpoint-(?P<number>\d{6,18})\.json")
DATA_FILE_NAME = re.compile(r"data/[0-9a-f]{24}\.bin")
DRAFT_NAME = "checkpoint.partial"  # The name of a manifest until it is committed.
_MAX_CACHED_FOLDERS = 16

Fingerprint = tuple[int, str]  # A data file's size and checksum.
Contents = tuple[dict[str, Fingerprint], Summary | None]  # Of a manifest. A damaged one has no files and no summary.
ManifestReader = Callable[[Path], Contents]
_Stamp = tuple[int, int, int, int]


def _stamp(status: os.stat_result) -> _Stamp:
    """Returns a value that changes when a file is replaced or written, or when a folder gains or loses a file."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Manifest(NamedTuple):
    number: int
    name: str
    stamp: _Stamp
    files: tuple[str, ...]
    summary: Summary | None  # None if the manifest is damaged.


class Inventory:
    """The manifests in one folder, and the data files that they refer to.

    Attributes:
        manifests: Each manifest, by its file name.
        fingerprints: The size and checksum of each data file, by its name.
        names: The name of a data file, by its size and checksum.
        whole_at: For each data file, when the newest manifest that refers to it was written, in nanoseconds.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifests: dict[str, Manifest] = {}
        self.fingerprints: dict[str, Fingerprint] = {}
        self.names: dict[Fingerprint, str] = {}
        self.whole_at: dict[str, int] = {}
        self._damaged: set[str] = set()  # The names of such manifests.
        self._reference_counts: Counter[str] = Counter()
        self._known_strays: list[str] = []  # The files whose last manifest has gone since `delete_strays`.
        self._clean_stamp: _Stamp | None = None  # The stamp of `data/` after `delete_strays`. None asks for a listing.

    def refresh(self, read_manifest: ManifestReader) -> None:
        """Catches up with changes by other processes or the user. It reads only the manifests that have changed."""
        stamps = {}
        with os.scandir(self._folder) as listing:
            for file in listing:
                try:
                    if file.name in self.manifests or MANIFEST_NAME.fullmatch(file.name):
                        stamps[file.name] = _stamp(file.stat())
                except FileNotFoundError:
                    continue  # Without the folder's lock, a save may have just deleted it.
        if self._clean_stamp != _stamp((self._folder / "data").stat()):
            self.expect_strays()
        for name, manifest in list(self.manifests.items()):
            if manifest.stamp != stamps.get(name) or name in self._damaged:
                self._forget(name)
                self.expect_strays()
        for name in sorted(stamps.keys() - self.manifests.keys()):
            self._remember(name, stamps[name], read_manifest(self._folder / name))
            self.expect_strays()

    def expect_strays(self) -> None:
        """Makes the next `delete_strays` list every data file, since another process may have left some behind."""
        self._clean_stamp = None
        self._known_strays = []

    def add(self, name: str, contents: Contents) -> None:
        """Records a manifest that this process has just committed."""
        self._remember(name, _stamp((self._folder / name).stat()), contents)

    def newest_first(self) -> list[Manifest]:
        return sorted(self.manifests.values(), reverse=True)

    def delete(self, manifests: list[Manifest]) -> None:
        """Deletes these manifests, oldest first. Their data files are left to `delete_strays`."""
        for manifest in sorted(manifests):
            (self._folder / manifest.name).unlink(missing_ok=True)
            self._forget(manifest.name)

    def delete_strays(self) -> None:
        """Deletes the data files that no manifest refers to, unless a damaged manifest might refer to them."""
        if self._damaged:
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

    def _remember(self, name: str, stamp: _Stamp, contents: Contents) -> None:
        files, summary = contents
        _, _, written_at, _ = stamp
        number = int(name.removeprefix("checkpoint-").removesuffix(".json"))
        self.manifests[name] = Manifest(number, name, stamp, tuple(files), summary)
        if summary is None:
            self._damaged.add(name)
        for file, fingerprint in files.items():
            self._reference_counts[file] += 1
            self.fingerprints[file] = fingerprint
            self.names[fingerprint] = file
            self.whole_at[file] = max(written_at, self.whole_at.get(file, 0))

    def _forget(self, name: str) -> None:
        self._damaged.discard(name)
        for file in self.manifests.pop(name).files:
            self._reference_counts[file] -= 1
            if not self._reference_counts[file]:
                del self._reference_counts[file], self.whole_at[file]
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
