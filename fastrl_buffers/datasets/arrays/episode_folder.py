"""A dataset with a file of arrays for each episode, as ALOHA records them."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch

from ...core.files import BadFile
from ...core.leaves import Key
from ..base_reader import Dataset, Episode
from .frames import ArrayFrames
from .layouts import EPISODE_NAME

SUFFIXES = (".h5", ".hdf5", ".npz")
_DATE = r"(?:19|20)\d\d-?[01]\d-?[0-3]\d"


def is_pattern(path: Path) -> bool:
    return not path.exists() and any(sign in str(path) for sign in "*?[")


def episode_files(path: Path) -> list[Path]:
    """Returns the files that a pattern matches, or those of arrays in a folder, with episode_2 before episode_10.

    Hidden ones are left out: on some disks macOS adds a `._name` for each file.
    """
    if path.is_dir():
        files = [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != "."]
    else:
        # A folder that exists is meant as it is spelt, also with a "[" in its name.
        folder = next(parent for parent in path.parents if parent.is_dir())
        files = [folder / name for name in glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)]
        files = [file for file in files if file.suffix.lower() in SUFFIXES] or files  # ALOHA keeps videos beside them.
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(file)), file))


def numbered(files: list[Path]) -> dict[int, Path]:
    """Episodes have the numbers in their files' names, and files without one follow the highest.

    If several folders have the same number, the names number each folder's episodes, and not the dataset's.
    """
    named: dict[tuple[Path, int], Path] = {}
    unnamed = []
    for file in files:
        number = _number_in(file.stem)
        if number is None:
            unnamed.append(file)
        elif (other := named.setdefault((file.parent, number), file)) != file:
            remedy = "move one away or give it another number, or give a pattern that matches only one"
            raise BadFile(file, f"it and {other.name} both have the number {number}; {remedy}")
    by_number = {number: file for (_, number), file in named.items()}
    if len(by_number) < len(named):
        return dict(enumerate(files))
    return dict([*sorted(by_number.items()), *enumerate(unnamed, max(by_number, default=-1) + 1)])


def _number_in(name: str) -> int | None:
    """The date in episode_2024-05-31_1200 is none."""
    match = re.fullmatch(rf"{EPISODE_NAME}(?:\D.*)?|(\d+)", name)
    if match is None or (match[1] and re.match(_DATE, name[match.start(1) :])):
        return None
    return int(match[1] or match[2])


class EpisodeFolder(Dataset):
    """Each episode has the rows of the ArraysDataset that `open_file` gives for its file."""

    def __init__(
        self,
        path: Path,
        open_file: Callable[[Path], Any],
        episodes: Iterable[int] | None,
        env_id: int,
        float_dtype: torch.dtype | None,
    ) -> None:
        files = numbered(episode_files(path))
        if not files:
            cause = f"has no {', '.join(SUFFIXES)} file, and is no zarr store" if path.is_dir() else "matches no file"
            remedy = "for the files of all folders below one, give a pattern such as 'folder/**/*.hdf5'"
            raise FileNotFoundError(f"{path} {cause}; {remedy}")
        folder = path if path.is_dir() else os.path.commonpath([file.absolute().parent for file in files.values()])
        super().__init__(folder, env_id=env_id, float_dtype=float_dtype)
        numbers = list(files) if episodes is None else self._checked_episodes(episodes, files)
        self._numbers = list(files)
        self._files = {number: open_file(files[number]) for number in dict.fromkeys(numbers)}
        self._choose_episodes(numbers, {number: file.rows for number, file in self._files.items()})

        first = self._files[self.episodes[0]] if self.episodes else open_file(files[min(files)])
        self.format, self.fps, self.tasks = first.format, first.fps, first.tasks
        self._fb_adds_task = first._fb_adds_task
        self.metadata = {**first.metadata, "files": {number: str(files[number]) for number in self._files}}
        for number in self.episodes:
            _require_like(first, self._files[number], number)

    def without(self, episodes: Iterable[int]) -> Self:
        """It may be given episodes of the folder that it does not read anyway."""
        return super().without(self._files.keys() & set(self._checked_episodes(episodes, set(self._numbers))))

    def reader_of(self, number: int) -> Any:
        """Returns the reader of an episode's file."""
        return self._files[number]

    def name_of(self, key: Key, number: int) -> str:
        """Returns the name of the array that has this episode's rows of a key, in its file."""
        return self._files[number].name_of(key, self._files[number].episodes[0])

    def _read(self, number: int, start: int) -> Episode:
        file = self._files[number]._fb_copy()
        file._fb_numbered = self._fb_numbered
        try:
            return file.read_together(file.episodes[0], len(file.episodes), self._position.episode)
        finally:
            file._fb_close_files()

    def _fb_new_frames(self) -> ArrayFrames:
        return ArrayFrames(self)


def _require_like(first: Any, file: Any, number: int) -> None:
    remedy = f"choose arrays that all have with keys=, or leave episode {number} out with episodes="
    if differing := first.fields.keys() ^ file.fields.keys():
        raise BadFile(file.path, f"of it and {first.path.name}, only one has {min(differing, key=str)!r}; {remedy}")
    for key, field in file.fields.items():
        if field != first.fields[key] or (key in file.cameras) != (key in first.cameras):
            remedy = f"pass image_size=, or {remedy}" if key in file.cameras else remedy
            raise BadFile(file.path, f"its {key!r} is {field}, but {first.fields[key]} in {first.path.name}; {remedy}")
    if not file.can_be_read_together:
        raise BadFile(
            file.path,
            "it holds several episodes; read each such file by itself, and join the readers with concat, or their "
            "buffers with a Mixer",
        )
