"""A checkpoint folder: numbered manifests, and the files of bytes that they share.

A file is never changed. A save writes the files that are new, syncs them, and renames its manifest into place,
which is the commit. Only then does it remove what no manifest that is kept refers to.
"""

import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from ..core.files import MAX_JSON, BadFile, check_count, read_json, reading
from ..system.escaping import errors_escaped, escaped
from .inventory import DRAFT, FILE, MANIFEST, Entry, Inventory, inventory_of

FORMAT, VERSION = "fastrl_buffers checkpoint", 1
_PIECE = 1 << 19  # Bytes that are still in the cache when they are summed.
_OLDER = "load an older checkpoint, or a copy"


def manifests(folder: Path) -> dict[int, Path]:
    """By number, oldest first."""
    names = filter(None, map(MANIFEST.fullmatch, os.listdir(folder))) if folder.is_dir() else ()
    return dict(sorted((int(name[1]), folder / name[0]) for name in names))


def is_checkpoint(path: Path) -> bool:
    return bool(manifests(path) or (path.is_file() and MANIFEST.fullmatch(path.name)))


def _text(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _bytes(array: np.ndarray) -> np.ndarray:
    """A flat view, of an array that is contiguous."""
    return array.reshape(-1).view(np.uint8)


def _pieces(arrays: Sequence[np.ndarray]) -> Iterator[Any]:
    for data in map(_bytes, arrays):
        for start in range(0, len(data), _PIECE):
            yield data[start : start + _PIECE].data


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows opens no folders, and syncs no file that is only read.
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _locked(folder: Path, writing: bool) -> Iterator[None]:
    """Keeps a save apart from other saves and from loads, where the file system has locks."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork would hold it beyond the close.
        os.close(descriptor)


class NewerVersion(BadFile):
    pass


class Checkpoint:
    """One manifest. `files` has the size and checksum of each file that `content` names."""

    def __init__(self, file: Path) -> None:
        self.file, self.folder = file, file.parent
        try:
            manifest = read_json(file)
        except BadFile:
            if file.suffix == ".json":
                raise
            manifest = None  # It is another kind of file, not a damaged manifest.
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise BadFile(file, f"it is no {FORMAT}; give the folder that `save` wrote")
        with reading(file):
            if (version := check_count(file, "version", manifest["version"])) != VERSION:
                raise NewerVersion(file, f"its format version is {version!r}, not {VERSION}; upgrade fastrl_buffers")
            self.content: dict[str, Any] = manifest["content"]
            if xxh3_64(_text(self.content)).hexdigest() != manifest["xxh3"]:
                raise BadFile(file, f"its checksum is wrong, so it is damaged or was edited; {_OLDER}")
            self.files: dict[str, Entry] = {}
            for name, (size, checksum) in self.content["files"].items():
                if not FILE.fullmatch(name):
                    raise BadFile(file, f"it names {name!r:.80}, which is none of a checkpoint's files")
                self.files[name] = size, checksum

    def require_files(self) -> None:
        for name, (size, _) in self.files.items():
            if not (file := self.folder / name).is_file():
                raise FileNotFoundError(f"{file}: this file of {self.file.name} is missing; copy the whole folder")
            if (found := file.stat().st_size) != size:
                raise BadFile(file, f"it has {found:,} bytes, but {self.file.name} gives it {size:,}; {_OLDER}")

    def read_into(self, name: str, targets: Sequence[np.ndarray]) -> None:
        """Fills contiguous arrays, one after another, with all of a file."""
        (size, expected), file, digest = self.files[name], self.folder / name, xxh3_64()
        if sum(target.nbytes for target in targets) != size:
            raise BadFile(self.file, f"what it says of {name} does not fit that file's {size:,} bytes; {_OLDER}")
        with file.open("rb") as stream:
            for piece in _pieces(targets):
                digest.update(piece[: stream.readinto(piece)])
        if digest.hexdigest() != expected:
            raise BadFile(file, f"its checksum is wrong, so it is damaged; {_OLDER}")

    def read(self, name: str) -> np.ndarray:
        self.read_into(name, [data := np.empty(self.files[name][0], np.uint8)])
        return data


@contextmanager
def opened(path: Path) -> Iterator[Checkpoint]:
    """A folder's newest checkpoint, or the one whose manifest is `path`. No save removes it meanwhile."""
    if not path.exists():
        raise FileNotFoundError(escaped(f"{path} does not exist; give the folder that `save` wrote"))
    with errors_escaped(), _locked(path if path.is_dir() else path.parent, writing=False):
        found = list(manifests(path).values()) if path.is_dir() else [path]
        if not found:
            raise FileNotFoundError(f"{path} holds no finished checkpoint; give the folder that `save` wrote")
        checkpoint = Checkpoint(found[-1])
        checkpoint.require_files()
        yield checkpoint


def _files_of(manifest: Path) -> dict[str, Entry] | None:
    try:
        return Checkpoint(manifest).files
    except NewerVersion:
        raise
    except BadFile:  # It cannot be loaded, and must not keep a run from saving.
        return None


class Draft:
    """A save that is under way. One that is given no inventory only writes files, for another process to commit."""

    def __init__(self, folder: Path, inventory: Inventory | None = None) -> None:
        if inventory is None:
            with inventory_of(folder, _files_of) as inventory:
                pass
        self.folder, self._inventory, self._old = folder, inventory, inventory.entries
        self._written: dict[Entry, str] = {}
        self._files: dict[str, Entry] = {}

    def reuse(self, names: Sequence[str]) -> bool:
        """Takes over files of older checkpoints, if all are still there."""
        with suppress(FileNotFoundError):
            if all(name in self._old and (self.folder / name).stat().st_size == self._old[name][0] for name in names):
                self._files |= {name: self._old[name] for name in names}
                return True
        return False

    def put(self, *arrays: np.ndarray) -> str:
        """The name of a file with the bytes of these contiguous arrays. It is new unless one has them already."""
        digest = xxh3_64()
        for array in arrays:
            digest.update(_bytes(array).data)
        entry = sum(array.nbytes for array in arrays), digest.hexdigest()
        name = self._written.get(entry) or self._inventory.by_entry.get(entry)
        if name is None or not self._holds(name, arrays):
            name = self._written[entry] = f"data/{secrets.token_hex(12)}.bin"
            with (self.folder / name).open("xb") as stream:
                stream.writelines(_bytes(array).data for array in arrays)
                if hasattr(os, "posix_fadvise"):  # On Linux it sets the disk to work, while the next file is made.
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._files[name] = entry
        return name

    def _holds(self, name: str, arrays: Sequence[np.ndarray]) -> bool:
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as stream:
            return all(stream.read(len(piece)) == piece.tobytes() for piece in _pieces(arrays)) and not stream.read(1)
        return False

    def synced(self) -> dict[str, Entry]:
        """The files that have been put or reused, once they are on the disk."""
        for name in (*(name for name in self._files if name not in self._old), "data"):
            _sync(self.folder / name)
        return self._files

    def adopt(self, files: dict[str, Entry]) -> None:
        """Takes over what another process's draft of this folder has `synced`."""
        for name in files:
            if not (self.folder / name).is_file():
                raise FileNotFoundError(f"{self.folder} is another folder on another node; use a shared file system")
        self._files |= files
        self._inventory.expect_strays()  # That process may have been restarted in the middle of a file.

    def commit(self, content: dict[str, Any], keep: int) -> Path:
        content = content | {"files": self._files}
        checksum = xxh3_64(_text(content)).hexdigest()
        text = _text({"format": FORMAT, "version": VERSION, "xxh3": checksum, "content": content})
        if len(text) > MAX_JSON:
            raise ValueError(f"the state and extra need over {MAX_JSON >> 20} MiB of JSON; keep long lists in arrays")
        (self.folder / DRAFT).write_bytes(text)
        self.synced()
        _sync(self.folder / DRAFT)
        newest = max((manifest.number for manifest in self._inventory.manifests.values()), default=0)
        file = self.folder / f"checkpoint-{newest + 1:06d}.json"
        (self.folder / DRAFT).rename(file)
        _sync(self.folder)
        self._inventory.add(file.name, self._files)
        self._inventory.keep_newest(keep)
        return file


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(escaped(f"{folder} is a file, but a checkpoint is a folder; choose another path"))
    try:
        if not (folder / "data").is_dir():
            (folder / "data").mkdir(parents=True, exist_ok=True)
            _sync(folder.resolve().parent)
        with _locked(folder, writing=True):
            try:
                with inventory_of(folder, _files_of) as inventory:
                    inventory.sweep()  # What a killed save left may fill the disk.
                    yield Draft(folder, inventory)
                    inventory.sweep()
            except NewerVersion:
                raise
            except BaseException:
                with inventory_of(folder, _files_of) as inventory:  # A new one, which goes by the folder alone.
                    inventory.expect_strays()
                    inventory.sweep()
                raise
    except OSError as error:
        if error.errno is None:
            raise
        cause = f"{folder} cannot take the checkpoint ({error.strerror}); those that were finished still load"
        raise OSError(error.errno, escaped(cause)) from error
