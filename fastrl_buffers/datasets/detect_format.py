"""The reader for a path, whatever its format."""

from pathlib import Path
from typing import Any

from .base_reader import Dataset
from .lerobot.metadata import INFO
from .lerobot.reader import read_lerobot
from .minari.reader import read_minari
from .mlagents.reader import demo_files, read_demo
from .wrong_format import OWN_ARRAYS


def read_any(name: str, episodes: Any = None, keys: Any = None, follow_links: bool = False) -> Dataset:
    where = Path(name)
    if (where / "meta").is_dir():
        return read_lerobot(where, episodes, keys=keys, follow_links=follow_links)
    if where.is_file() or where.suffix == ".demo" or (where.is_dir() and demo_files(where)):
        return read_demo(where, episodes, keys=keys)
    if where.is_dir() and not any((where / marker).exists() for marker in ("data/metadata.json", "metadata.json")):
        raise FileNotFoundError(
            f"{where} is no dataset: it has no {INFO}, no data/metadata.json and no .demo file; give the folder that "
            f"has one, or for data of another format, {OWN_ARRAYS}"
        )
    return read_minari(name, episodes, keys=keys, follow_links=follow_links)
