"""The error for a file that is not a dataset: it says what the file seems to be, and how to load it."""

from pathlib import Path
from typing import NamedTuple

from ..core.files import DATASET_FOLDERS, MARKERS, BadFile
from .arrays.sources import holds_arrays
from .arrays.zarr_store import zarr_marker

OTHER_FORMAT_REMEDY = (
    "give its arrays to read_arrays(), which fill() and write_minari() take; see 'Other formats' in docs/datasets.md"
)


class _FileType(NamedTuple):
    description: str
    how_to_load: str


_UNKNOWN = _FileType("a file", "load it yourself")
_PICKLE = _FileType("a pickle", "if you trust it, load it with pickle")
_TORCH = _FileType("a file of torch's", "load it with torch.load")
_BY_FIRST_BYTES = {
    b"\x93NUMPY": _FileType("a numpy array", "load it with numpy.load"),
    b"PAR1": _FileType("a parquet table", "load it with pyarrow"),
    b"ARROW1": _FileType("an arrow table", "load it with pyarrow"),
}
_BY_SUFFIX = {
    ".pt": _TORCH,
    ".pth": _TORCH,
    ".pkl": _PICKLE,
    ".pickle": _PICKLE,
}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z")


def wrong_format_error(file: Path) -> BadFile:
    """Returns the error for a file that may be intact, but is neither a dataset's folder nor a demonstration."""
    folder = enclosing_dataset(file.absolute())
    if folder is not None:
        return BadFile(file, f"it is only a part of a dataset or a checkpoint; give the folder {folder}")
    if file.suffix.lower() in _ARCHIVE_SUFFIXES and not zarr_marker(file):
        return BadFile(file, f"it is an archive; unpack it and give the dataset in it, or {OTHER_FORMAT_REMEDY}")
    if holds_arrays(file) or zarr_marker(file):
        return BadFile(file, "it holds plain arrays, and is no LeRobot or Minari folder or .demo file; use read_arrays")
    description, how_to_load = _guess_type(file)
    return BadFile(
        file,
        f"it is {description}, not a LeRobot or Minari folder or a .demo file; {how_to_load}, "
        f"and {OTHER_FORMAT_REMEDY}",
    )


def _guess_type(file: Path) -> _FileType:
    with file.open("rb") as stream:
        first_bytes = stream.read(8)
    for signature, file_type in _BY_FIRST_BYTES.items():
        if first_bytes.startswith(signature):
            return file_type
    return _BY_SUFFIX.get(file.suffix.lower(), _UNKNOWN)


def enclosing_dataset(file: Path) -> Path | None:
    """Returns the folder of the dataset or checkpoint that the file belongs to, if there is one."""
    for subfolder in file.parents:
        if subfolder.name in DATASET_FOLDERS:
            folder = subfolder.parent
            if any((folder / marker).is_file() for marker in MARKERS) or any(folder.glob("checkpoint-*.json")):
                return folder
    return None
