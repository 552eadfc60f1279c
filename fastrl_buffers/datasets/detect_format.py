"""Chooses the reader for a path from the files that are there."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .arrays.episode_folder import SUFFIXES, episode_files, is_pattern
from .arrays.reader import read_arrays
from .arrays.sources import holds_arrays
from .arrays.zarr_store import zarr_marker
from .base_reader import Dataset
from .draft import finish_or_undo_write
from .lerobot.info import INFO
from .lerobot.reader import read_lerobot
from .minari.reader import read_minari
from .mlagents.reader import demo_files, read_demo
from .wrong_format import OTHER_FORMAT_REMEDY, enclosing_dataset

_MINARI_METADATA = ("data/metadata.json", "metadata.json")


def is_lerobot(path: Path) -> bool:
    return (path / "meta").is_dir() and not zarr_marker(path)


def read_any(
    name: str,
    episodes: Iterable[int] | None = None,
    follow_links: bool = False,
    layout: str | None = None,
    **options: Any,
) -> Dataset:
    """Opens a dataset of any supported format. A `name` that is no path is taken for a Minari id.

    `options` are those that every reader takes, such as `keys` and `rename`. Only arrays have a `layout`.
    """
    if name.startswith("hf://"):
        return read_lerobot(name, episodes, follow_links=follow_links, **options)
    path = Path(name)
    finish_or_undo_write(path)
    if is_lerobot(path):
        return read_lerobot(path, episodes, follow_links=follow_links, **options)
    if is_pattern(path) or zarr_marker(path):
        return read_arrays(path, episodes, layout=layout, **options)
    if path.suffix in SUFFIXES and not path.exists():
        return read_arrays(path)  # Its error says that the file is missing.
    if path.is_file() and holds_arrays(path) and enclosing_dataset(path.absolute()) is None:
        return read_arrays(path, episodes, layout=layout, **options)
    if path.is_file() or path.suffix == ".demo" or (path.is_dir() and demo_files(path)):
        return read_demo(path, episodes, **options)
    if path.is_dir() and not any((path / file).exists() for file in _MINARI_METADATA):
        if episode_files(path):
            return read_arrays(path, episodes, layout=layout, **options)
        raise FileNotFoundError(
            f"{path} is no dataset: it has no {INFO}, no data/metadata.json and no .demo file; give the folder that "
            f"has one, or for data of another format, {OTHER_FORMAT_REMEDY}"
        )
    return read_minari(name, episodes, follow_links=follow_links, **options)
