"""Decides which files a write may replace: only those of a dataset, and only if the user has said so."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.checks import check_bool
from .draft import Draft
from .lerobot import copying as lerobot
from .lerobot.info import INFO
from .lerobot.metadata import Metadata
from .lerobot.reader import LeRobotDataset
from .minari import copying as minari
from .minari.episode_files import METADATA, own_files_of_minari
from .minari.reader import MinariDataset
from .side_files import RECORD, SideFiles, carried_into, files_in
from .single_pass import readers_of

_MOST_NAMES_LISTED = 8
Source = lerobot.Source | minari.Source


def is_unused(root: Path) -> bool:
    return next(files_in(root), None) is None


def require_unused(root: Path, overwrite: bool) -> None:
    if not check_bool("overwrite", overwrite) and not is_unused(root):
        raise FileExistsError(f"{root} exists; choose another path, or pass overwrite=True to replace a dataset")


def sources_replaced(steps: Any, draft: Draft, rows_only: bool) -> list[Source]:
    """The datasets upstream of `steps`, of either format, whose place the draft would take."""
    sources: list[Source] = []
    for reader in readers_of(steps):
        if isinstance(reader, LeRobotDataset) and reader._fb_files.meta.folder.root.resolve() == draft.root:
            sources.append(lerobot.Source(reader, True, rows_only))
        if isinstance(reader, MinariDataset) and (root := reader._fb_files.root) and root.resolve() == draft.root:
            sources.append(minari.Source(reader, True, rows_only))
    return sources


def make_room(draft: Draft, overwrite: bool, carried: Sequence[SideFiles]) -> None:
    """Lists the files that the draft replaces. It raises if there are others, unless the write has `carried` them."""
    root = draft.root
    require_unused(root, overwrite)
    names = set(files_in(root))
    is_own = _own_files(root) if names else names.__contains__
    was_carried = carried_into(root)
    others = [name for name in sorted(names) if not (is_own(name) or was_carried(name))]
    if foreign := [name for name in others if not any(files.accounts_for(root / name, name) for files in carried)]:
        raise FileExistsError(
            f"{root} also holds {_listed(foreign)}, which are not its dataset's and which overwrite=True would delete; "
            "move those out, or choose another path"
        )
    draft.require_movable(names)
    draft.removed = names | ({RECORD} if (root / RECORD).exists() else set())


def _own_files(root: Path) -> Callable[[str], bool]:
    try:
        if (root / INFO).is_file():
            return Metadata(root, follow_links=True).own_files()
        if (root / METADATA).is_file():
            return own_files_of_minari(root)
    except (ValueError, FileNotFoundError) as error:
        cause = f"{root} is no dataset that can be read, so overwrite=True cannot tell which files are its own"
        raise FileExistsError(f"{cause} ({error}); delete them yourself, or choose another path") from None
    raise FileExistsError(f"{root} is no dataset, so overwrite=True does not replace it; choose another path")


def carry_beside_rows(source: Source, draft: Draft, lost: list[str], cause: str) -> None:
    """For a write of just a source's rows: it copies the side files, and raises if anything else would be `lost`."""
    if lost:
        raise ValueError(
            f"{source.reader.path} has {_listed(lost)}, which would be lost, since {cause}; to write just its rows, "
            "pass rows_only=True"
        )
    if source.side_files:
        source.side_files.copy_to(draft, None)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES_LISTED:,} more" if len(names) > _MOST_NAMES_LISTED else ""
    return f"{names[:_MOST_NAMES_LISTED]}{more}"
