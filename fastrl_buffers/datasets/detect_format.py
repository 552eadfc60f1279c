"""Chooses the reader for a path from the files that are there."""

from collections.abc import Iterable
from pathlib import Path

from ..core.layout import Key
from .base_reader import Dataset
from .lerobot.metadata import INFO
from .lerobot.reader import read_lerobot
from .minari.reader import read_minari
from .mlagents.reader import demo_files, read_demo
from .wrong_format import OTHER_FORMAT_REMEDY

_MINARI_METADATA = ("data/metadata.json", "metadata.json")


def read_any(
    name: str, episodes: Iterable[int] | None = None, keys: Iterable[Key] | None = None, follow_links: bool = False
) -> Dataset:
    """Opens a dataset of any supported format. A `name` that is no path is taken for a Minari id."""
    path = Path(name)
    if (path / "meta").is_dir():
        return read_lerobot(path, episodes, keys=keys, follow_links=follow_links)
    if path.is_file() or path.suffix == ".demo" or (path.is_dir() and demo_files(path)):
        return read_demo(path, episodes, keys=keys)
    if path.is_dir() and not any((path / file).exists() for file in _MINARI_METADATA):
        raise FileNotFoundError(
            f"{path} is no dataset: it has no {INFO}, no data/metadata.json and no .demo file; give the folder that "
            f"has one, or for data of another format, {OTHER_FORMAT_REMEDY}"
        )
    return read_minari(name, episodes, keys=keys, follow_links=follow_links)
