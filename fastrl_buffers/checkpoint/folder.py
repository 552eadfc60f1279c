"""Reads and writes a checkpoint folder: a numbered JSON manifest for each checkpoint, and the data files they share.

A data file is never changed. A save writes the files that are new, syncs them to the disk, and renames its manifest
into place, which commits the checkpoint. Only then does it delete the files that no remaining manifest refers to.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from ..core.files import MAX_JSON, BadFile, check_count, read_json, reading
from ..system.disk import locked, sync_to_disk
from ..system.escaping import errors_escaped, escaped
from .inventory import (
    DATA_FILE_NAME,
    DRAFT_NAME,
    MANIFEST_NAME,
    Contents,
    Fingerprint,
    Inventory,
    Manifest,
    inventory_of,
)
from .mismatches import Summary, is_same_graph, summary_of
from .upgrades import upgrade

FORMAT = "fastrl_buffers checkpoint"
VERSION = 4  # docs/checkpoints.md says what the earlier ones lack.
_LOCK = "checkpoint.lock"  # A save locks this file for itself, and loads share it.
_BLOCK_BYTES = 1 << 19  # Files are read in blocks small enough to be in the CPU's cache when their checksum is taken.
_DAMAGE_REMEDY = "load an older checkpoint, or a copy"


def manifests(folder: Path) -> dict[int, Path]:
    """Returns the folder's manifests by their number, oldest first."""
    if not folder.is_dir():
        return {}
    matches = [MANIFEST_NAME.fullmatch(name) for name in os.listdir(folder)]
    return dict(sorted((int(match["number"]), folder / match.string) for match in matches if match))


def is_checkpoint(path: Path) -> bool:
    """Returns whether `path` is a manifest, or a folder that holds one."""
    return bool(manifests(path) or (path.is_file() and MANIFEST_NAME.fullmatch(path.name)))


def _compact_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _byte_view(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(np.uint8)


def _blocks(arrays: Sequence[np.ndarray]) -> Iterator[memoryview]:
    """Yields the memory of contiguous arrays, block by block."""
    for data in map(_byte_view, arrays):
        for start in range(0, len(data), _BLOCK_BYTES):
            yield data[start : start + _BLOCK_BYTES].data


class NewerVersion(BadFile):
    """A manifest is in a later format than this release can read."""


class Checkpoint:
    """One saved checkpoint, whose manifest has been read and verified.

    Attributes:
        file: The manifest's path.
        version: The version of its format.
        content: What the manifest describes: the stages, their state, the buffers and `extra`.
        files: The size and checksum of each data file that `content` names.
        summary: Its run and its graph.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.folder = file.parent
        try:
            manifest = read_json(file)
        except BadFile:
            if file.suffix == ".json":
                raise
            manifest = None  # It is another kind of file, not a damaged manifest.
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise BadFile(file, f"it is no {FORMAT}; give the folder that `save` wrote")
        with reading(file):
            self.version = version = check_count(file, "version", manifest["version"])
            if not 1 <= version <= VERSION:
                raise NewerVersion(file, f"its format version is {version!r}, not {VERSION}; upgrade fastrl_buffers")
            self.content: dict[str, Any] = manifest["content"]
            if xxh3_64(_compact_json(self.content)).hexdigest() != manifest["xxh3"]:
                raise BadFile(file, f"its checksum is wrong, so it is damaged or was edited; {_DAMAGE_REMEDY}")
            self.files: dict[str, Fingerprint] = {}
            for name, (size, checksum) in self.content["files"].items():
                if not DATA_FILE_NAME.fullmatch(name):
                    raise BadFile(file, f"it names {name!r:.80}, which is none of a checkpoint's files")
                self.files[name] = size, checksum
            upgrade(self.content, version)
            self.summary = summary_of(self.content)

    def require_files(self) -> None:
        """Raises unless every data file exists and has the size that the manifest gives it."""
        for name, (size, _) in self.files.items():
            file = self.folder / name
            if not file.is_file():
                raise FileNotFoundError(f"{file}: this file of {self.file.name} is missing; copy the whole folder")
            actual = file.stat().st_size
            if actual != size:
                raise BadFile(file, f"it has {actual:,} bytes, but {self.file.name} expects {size:,}; {_DAMAGE_REMEDY}")

    def read_into(self, name: str, targets: Sequence[np.ndarray]) -> None:
        """Reads a whole data file into contiguous arrays, one after another, and verifies its checksum."""
        size, checksum = self.files[name]
        if sum(target.nbytes for target in targets) != size:
            raise BadFile(self.file, f"its entry for {name} does not fit that file's {size:,} bytes; {_DAMAGE_REMEDY}")
        file = self.folder / name
        digest = xxh3_64()
        with file.open("rb") as stream:
            for block in _blocks(targets):
                digest.update(block[: stream.readinto(block)])
        if digest.hexdigest() != checksum:
            raise BadFile(file, f"its checksum is wrong, so it is damaged; {_DAMAGE_REMEDY}")

    def read(self, name: str) -> np.ndarray:
        """Returns the bytes of a data file, and verifies its checksum."""
        size, _ = self.files[name]
        data = np.empty(size, np.uint8)
        self.read_into(name, [data])
        return data


@contextmanager
def opened(path: Path, is_wanted: Callable[[Checkpoint], bool] | None = None) -> Iterator[Checkpoint]:
    """Opens the checkpoint whose manifest is `path`, or a folder's newest. Saves wait until the block ends.

    In a folder with several graphs, it opens the newest of the first graph that `is_wanted`, if there is such a one.
    """
    if not path.exists():
        raise FileNotFoundError(escaped(f"{path} does not exist; give the folder that `save` wrote"))
    lock = (path if path.is_dir() else path.parent) / _LOCK
    with errors_escaped(), ExitStack() as stack:
        if os.access(lock, os.R_OK):  # Only a save makes that file, so that a load writes nothing.
            stack.enter_context(locked(lock, shared=True))
        files = list(reversed(manifests(path).values())) if path.is_dir() else [path]
        if not files:
            raise FileNotFoundError(f"{path} holds no finished checkpoint; give the folder that `save` wrote")
        checkpoint = next(filter(is_wanted, _newest_of_each_graph(files)), None) or Checkpoint(files[0])
        checkpoint.require_files()
        yield checkpoint


def _newest_of_each_graph(files: list[Path]) -> Iterator[Checkpoint]:
    """Reads manifests, newest first, as far as they are asked for. A damaged one raises, as it may be the one meant."""
    outlines: set[str] = set()
    replaced: set[str] = set()  # A save that was killed may have left the checkpoints that it was to overwrite.
    for file in files:
        checkpoint = Checkpoint(file)
        origin, outline = checkpoint.summary
        if origin.run not in replaced and not any(is_same_graph(outline, newer) for newer in outlines):
            yield checkpoint
        outlines.add(outline)
        replaced.update(origin.replaces)


def _contents_of(manifest: Path) -> Contents:
    """A damaged manifest is no error here, as it must not stop a run from saving."""
    try:
        checkpoint = Checkpoint(manifest)
    except NewerVersion:
        raise
    except (BadFile, FileNotFoundError):
        return {}, None
    return checkpoint.files, checkpoint.summary


def current_manifests(folder: Path) -> list[Manifest]:
    """Returns the manifests of a folder that has been prepared, newest first. It does not wait for a save."""
    with inventory_of(folder, _contents_of) as inventory:
        return inventory.newest_first()


def _new_name() -> str:
    return f"data/{secrets.token_hex(12)}.bin"


class Draft:
    """A checkpoint that is being written. It collects data files, and `commit` adds the manifest.

    A shard makes a draft without an inventory. Such a draft only writes files, which the learner's draft adopts.
    """

    def __init__(self, folder: Path, inventory: Inventory | None = None) -> None:
        if inventory is None:
            with inventory_of(folder, _contents_of) as inventory:
                pass
        self.folder = folder
        self._inventory = inventory
        self._files: dict[str, Fingerprint] = {}  # All that this checkpoint refers to, new or reused.
        self._new_names: dict[Fingerprint, str] = {}  # The files that this draft has written.
        self._ahead: dict[str, Fingerprint] = {}  # The files that were written in case they are reused.
        self._verdicts: dict[str, bool] = {}  # For the older files that have been read again, whether they are whole.
        self._unwritten: dict[str, np.ndarray] | None = None  # The contents of files, inside `writing_afterwards`.

    @cached_property
    def older(self) -> list[Manifest]:
        """The manifests that the folder had before this draft, newest first."""
        return self._inventory.newest_first()

    def has(self, names: Sequence[str]) -> bool:
        """Whether all these data files can be reused. They were written ahead, or are an older checkpoint's."""
        return all(name in self._ahead or self._is_intact(name) for name in names)

    def reuse(self, names: Sequence[str]) -> None:
        """Adds data files that the draft `has` to this checkpoint."""
        self._files |= {name: self._ahead.get(name) or self._inventory.fingerprints[name] for name in names}

    def put_ahead(self, array: np.ndarray) -> str:
        """As `put`, but the file is part of the checkpoint only if it is reused."""
        self._inventory.expect_strays()
        name, self._ahead[name] = self._store([array])
        return name

    @contextmanager
    def writing_afterwards(self) -> Iterator[None]:
        """Inside the block, `put` only copies its arrays. They are written when the block ends."""
        unwritten = self._unwritten = {}
        try:
            yield
        finally:
            self._unwritten = None
        for name, data in unwritten.items():
            self._files[name] = self._store([data], name)[1]

    def _is_intact(self, name: str) -> bool:
        """Returns whether an older manifest names this file. If it may have changed since that one, it is verified."""
        if name not in self._inventory.fingerprints:
            return False
        size, checksum = self._inventory.fingerprints[name]
        try:
            status = (self.folder / name).stat()
        except FileNotFoundError:
            return False
        if status.st_size != size:
            return False
        if max(status.st_mtime_ns, status.st_ctime_ns) < self._inventory.whole_at[name]:
            return True
        if name not in self._verdicts:
            with (self.folder / name).open("rb") as stream:
                self._verdicts[name] = hashlib.file_digest(stream, xxh3_64).hexdigest() == checksum
        return self._verdicts[name]

    def put(self, *arrays: np.ndarray) -> str:
        """Stores the bytes of contiguous arrays as one file, and returns its name. An identical file is reused."""
        if self._unwritten is not None:
            self._unwritten[name := _new_name()] = np.concatenate([_byte_view(array) for array in arrays])
        else:
            name, self._files[name] = self._store(arrays)
        return name

    def _store(self, arrays: Sequence[np.ndarray], own_name: str | None = None) -> tuple[str, Fingerprint]:
        digest = xxh3_64()
        for array in arrays:
            digest.update(_byte_view(array).data)
        fingerprint = sum(array.nbytes for array in arrays), digest.hexdigest()
        name = self._new_names.get(fingerprint) or self._inventory.names.get(fingerprint)
        if own_name or name is None or not self._file_equals(name, arrays):
            name = self._new_names[fingerprint] = own_name or _new_name()
            with (self.folder / name).open("xb") as stream:
                stream.writelines(_byte_view(array).data for array in arrays)
                if hasattr(os, "posix_fadvise"):  # On Linux, this starts the disk's write while the next file is made.
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return name, fingerprint

    def _file_equals(self, name: str, arrays: Sequence[np.ndarray]) -> bool:
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as stream:
            return all(stream.read(len(block)) == block.tobytes() for block in _blocks(arrays)) and not stream.read(1)
        return False

    def synced(self) -> dict[str, Fingerprint]:
        """Syncs the new data files to the disk, and returns all the files that have been put or reused."""
        for name in self._files:
            if name not in self._inventory.fingerprints:
                sync_to_disk(self.folder / name)
        sync_to_disk(self.folder / "data")
        return self._files

    def adopt(self, files: dict[str, Fingerprint]) -> None:
        """Adds the files that another process's draft of this folder has `synced`."""
        for name in files:
            if not (self.folder / name).is_file():
                raise FileNotFoundError(f"{self.folder} is another folder on another node; use a shared file system")
        self._files |= files
        self._inventory.expect_strays()  # That process may have been restarted in the middle of a file.

    def commit(self, content: dict[str, Any]) -> tuple[Path, Summary]:
        """Writes the manifest, and returns its path and its summary."""
        content = content | {"files": self._files}
        checksum = xxh3_64(_compact_json(content)).hexdigest()
        text = _compact_json({"format": FORMAT, "version": VERSION, "xxh3": checksum, "content": content})
        if len(text) > MAX_JSON:
            raise ValueError(f"the state and extra need over {MAX_JSON >> 20} MiB of JSON; keep long lists in arrays")
        summary = summary_of(content)
        draft_file = self.folder / DRAFT_NAME
        draft_file.write_bytes(text)
        self.synced()
        sync_to_disk(draft_file)
        file = self.folder / f"checkpoint-{self.older[0].number + 1 if self.older else 1:06d}.json"
        draft_file.rename(file)
        sync_to_disk(self.folder)
        self._inventory.add(file.name, (self._files, summary))
        return file, summary

    def delete(self, expired: list[Manifest]) -> None:
        self._inventory.delete(expired)


@contextmanager
def prepared(folder: Path) -> Iterator[None]:
    """Makes the folder if it is new. An error of the system's, also in the block, is reworded to name the folder."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(escaped(f"{folder} is a file, but a checkpoint is a folder; choose another path"))
    try:
        if not (folder / "data").is_dir():
            (folder / "data").mkdir(parents=True, exist_ok=True)
            sync_to_disk(folder.resolve().parent)
        yield
    except OSError as error:
        if error.errno is None:
            raise
        message = f"{folder} cannot take the checkpoint ({error.strerror}); the finished checkpoints still load"
        raise OSError(error.errno, escaped(message)) from error


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Locks the folder and yields a draft. However the block ends, files that no manifest refers to are deleted."""
    with prepared(folder), locked(folder / _LOCK):
        try:
            with inventory_of(folder, _contents_of) as inventory:
                inventory.delete_strays()  # The files of a save that was killed may be filling the disk.
                yield Draft(folder, inventory)
                inventory.delete_strays()
        except NewerVersion:
            raise
        except BaseException:
            # The error has dropped the cached inventory, so this one is read from the folder alone.
            with inventory_of(folder, _contents_of) as inventory:
                inventory.expect_strays()
                inventory.delete_strays()
            raise
