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
MAX_JSON = 256 << 20  # The bytes of a JSON file, or of one line of a JSON Lines file.
MAX_NESTING = 32  # The levels of a dataset's key.
_MAX_METADATA_NESTING = 100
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
    """Returns the value in a JSON file."""
    if require_file(path).stat().st_size > MAX_JSON:
        raise BadFile(path, f"it is larger than the {MAX_JSON >> 20} MiB that metadata may have")
    with _parsing_json(path):
        return json.loads(path.read_bytes())


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yields the values in a JSON Lines file."""
    with require_file(path).open(encoding="utf-8-sig") as file, _parsing_json(path):
        for number, line in enumerate(iter(lambda: file.readline(MAX_JSON), "")):
            if len(line) == MAX_JSON:
                raise BadFile(path, f"its line {number + 1} is larger than the {MAX_JSON >> 20} MiB that one may have")
            try:
                if line.strip():
                    yield json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                error.lineno += number
                raise


@contextmanager
def _parsing_json(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise BadFile(path, f"it is cut off or no valid JSON ({error.msg} at {place}); mend it") from None
        except UnicodeDecodeError as error:
            raise BadFile(path, f"it is not UTF-8 ({error}); save it as that") from None
        except RecursionError:
            raise BadFile(path, "its values nest past Python's recursion limit; flatten them") from None


def check_nesting(path: Path, metadata: Any) -> Any:
    """Returns the `metadata` that was read from `path`, unless it nests too deep to be copied and shown."""
    level = [metadata]
    for _ in range(_MAX_METADATA_NESTING + 1):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return metadata
        level = [value for container in containers for value in container]
    raise BadFile(path, f"its values nest deeper than the limit of {_MAX_METADATA_NESTING} levels; flatten them")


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
        self.root = root = root.absolute()  # Arrow takes a relative path with a colon for a URL.
        self._stamps: dict[str, tuple[int, int | None]] = {}  # The size and the time of the files in `unchanged`.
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

    def unchanged(self, relative: str) -> Path:
        """As `folder / relative`, but it raises if that file has changed since the first such call."""
        path = self / relative
        if not path.is_file():
            raise FileNotFoundError(escaped(f"{path}: this file is missing; if it was replaced, open the dataset anew"))
        status = path.stat()
        size, time = self._stamps.get(relative, (status.st_size, None))
        if size != status.st_size or time not in (None, status.st_mtime_ns):
            raise BadFile(path, "it was replaced or changed after the dataset was opened; open the dataset anew")
        self._stamps[relative] = size, status.st_mtime_ns
        return path

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled buffer may be opened beside another download of its dataset, whose files have other times."""
        vars(self).update(state, _stamps={name: (size, None) for name, (size, _) in state.get("_stamps", {}).items()})
