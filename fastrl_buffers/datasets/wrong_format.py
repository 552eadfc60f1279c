"""What to tell a user who gives a reader a file that is no dataset of its kind."""

from pathlib import Path

from ..core.files import DATASET_FOLDERS, MARKERS, BadFile

OWN_ARRAYS = "give its arrays to fill() or write_minari() as steps; see 'Other formats' in docs/datasets.md"
_FORMATS = {  # By a file's first bytes: what it is, and what loads it.
    b"\x89HDF\r\n\x1a\n": ("an HDF5 file", "load it with h5py"),
    b"\x93NUMPY": ("a numpy array", "load it with numpy.load"),
    b"PAR1": ("a parquet table", "load it with pyarrow"),
    b"ARROW1": ("an arrow table", "load it with pyarrow"),
}
_PICKLE = ("a pickle", "if you trust it, load it with pickle")
_SUFFIXES = {
    ".npz": ("a file of numpy arrays", "load it with numpy.load"),
    ".pt": ("a file of torch's", "load it with torch.load"),
    ".pth": ("a file of torch's", "load it with torch.load"),
    ".pkl": _PICKLE,
    ".pickle": _PICKLE,
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z")


def foreign_file(file: Path) -> BadFile:
    """The error for a file that may well be sound, but is neither a dataset's folder nor a demonstration."""
    if (folder := _folder_around(file.absolute())) is not None:
        return BadFile(file, f"it is only a part of a dataset or a checkpoint; give the folder {folder}")
    if file.suffix.lower() in _ARCHIVES:
        return BadFile(file, f"it is an archive; unpack it and give the dataset in it, or {OWN_ARRAYS}")
    kind, how = _SUFFIXES.get(file.suffix.lower(), ("a file", "load it yourself"))
    with file.open("rb") as stream:
        start = stream.read(8)
    for signature, found in _FORMATS.items():
        if start.startswith(signature):
            kind, how = found
    return BadFile(file, f"it is {kind}, not a LeRobot or Minari folder or a .demo file; {how}, and {OWN_ARRAYS}")


def _folder_around(file: Path) -> Path | None:
    for inner in file.parents:
        folder = inner.parent
        if inner.name in DATASET_FOLDERS and (
            any((folder / marker).is_file() for marker in MARKERS) or any(folder.glob("checkpoint-*.json"))
        ):
            return folder
    return None
