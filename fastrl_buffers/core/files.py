"""Reading untrusted files."""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..system.escaping import errors_escaped, escaped
from ..system.interrupts import signals_deferred
from .checks import check_bool

PathLike = str | os.PathLike[str]
MAX_JSON = 256 << 20  # Bytes.
# The file that marks a folder as a LeRobot or a Minari dataset, and the text that this file must contain.
MARKERS = {"meta/info.json": b'"codebase_version"', "data/metadata.json": b'"minari_version"'}
DATASET_FOLDERS = ("data", "meta", "videos", "images")  # All that a dataset's folder holds.
_LFS_POINTER = b"version https://git-lfs"


def import_optional(module: str, extra: str) -> Any:
    """Imports an optional dependency. If it is missing, the error names the `extra` that installs it."""
    try:
        if module in sys.modules:
            return importlib.import_module(module)
        with signals_deferred():  # An extension that is interrupted while it loads may be broken for good.
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}); install the extra fastrl_buffers[{extra}]") from error


def as_path(name: str, value: object) -> Path:
    """Checks that the argument `name` is a path, and expands a leading `~`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a Path, not {type(value).__name__}")
    return Path(value).expanduser()


class BadFile(ValueError):
    """The error for a file whose content cannot be used. It is pickled as a plain ValueError."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(escaped(f"{path}: {cause}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


@contextmanager
def reading(path: Path, passing: tuple[type[Exception], ...] = (), part: str = "it") -> Iterator[None]:
    """Turns an error inside the block into a `BadFile`, since parsers raise many types of error and name no file.

    The error types in `passing` are raised as they are. `part` says what of the file is being read.
    """
    with errors_escaped():
        try:
            yield
        except Exception as error:
            if isinstance(error, (BadFile, ImportError, FileNotFoundError, PermissionError, *passing)):
                raise
            cause = f"{error} is missing" if type(error) is KeyError else str(error) or type(error).__name__
            raise BadFile(path, f"{part} is cut off, damaged or of another format ({cause}); get it again") from error


def require_file(path: Path, remedy: str = "download the whole dataset") -> Path:
    """Returns `path` if that is a file, and not a Git LFS pointer to one."""
    if not path.is_file():
        raise FileNotFoundError(escaped(f"{path}: this file is missing; {remedy}"))
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise BadFile(path, "it is a Git LFS pointer, not the data; run `git lfs pull` in its repository")
    return path


def read_json(path: Path) -> Any:
    """Returns the value in a JSON file, or the list of values in a JSON Lines file."""
    if require_file(path).stat().st_size > MAX_JSON:
        raise BadFile(path, f"it is larger than the {MAX_JSON >> 20} MiB that metadata may have")
    lines_read = 0
    with reading(path):
        try:
            if path.suffix != ".jsonl":
                return json.loads(path.read_bytes())
            values = []
            for line in path.read_text("utf-8-sig").split("\n"):
                if line.strip():
                    values.append(json.loads(line))
                lines_read += 1
            return values
        except json.JSONDecodeError as error:
            place = f"line {lines_read + error.lineno}, column {error.colno}"
            raise BadFile(path, f"it is cut off or no valid JSON ({error.msg} at {place}); mend it") from None
        except UnicodeDecodeError as error:
            raise BadFile(path, f"it is not UTF-8 ({error}); save it as that") from None


def check_count(path: Path, name: str, value: Any, least: int = 0) -> int:
    """Checks that the entry `name` of the metadata file `path` is a whole number of at least `least`."""
    if type(value) not in (int, float) or not least <= value < 2**62 or value % 1:
        raise BadFile(path, f"{name} must be a whole number of at least {least}, not {value!r:.80}")
    return int(value)


class Folder:
    """A dataset's folder. `folder / relative` gives a path inside it, and refuses a path that leads outside.

    In a Hugging Face cache every file is a link into its repository's `blobs`, or on into the cache's shared `blobs`.
    If the file `marker` is such a link, links into those folders are allowed. With `follow_links`, all links are.
    """

    def __init__(self, root: Path, marker: str, follow_links: bool) -> None:
        self.root = root
        self._follow_links = check_bool("follow_links", follow_links)
        self._homes = [root.resolve()]  # The folders in which its files may really lie.
        marker_folder = Path(os.path.realpath(root / marker)).parent
        if marker_folder.name == "blobs":
            self._homes.append(marker_folder)
        for folder in self._homes[0].parents if (root / marker).is_symlink() else ():
            if folder.name == "snapshots" and folder.parent.name.startswith("datasets--"):
                self._homes += [folder.parent / "blobs", folder.parent.parent / "blobs"]

    def __truediv__(self, relative: str) -> Path:
        if "\0" in relative or Path(relative).anchor or ".." in Path(relative).parts:
            raise BadFile(self.root, f"its metadata names the path {relative!r}, which is outside the dataset's folder")
        path = self.root / relative
        if not self._follow_links and not any(map(Path(os.path.realpath(path)).is_relative_to, self._homes)):
            raise BadFile(path, "it is a link to outside the dataset's folder; if it is yours, pass follow_links=True")
        return path
