"""Decides which files a write may replace: only those of a dataset, and only if the user has said so."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.checks import check_bool
from .draft import Draft
from .lerobot.info import INFO
from .lerobot.metadata import Metadata
from .minari.episode_files import METADATA, own_files_of_minari
from .side_files import SideFiles, files_in

_MOST_NAMES_LISTED = 8


def is_unused(root: Path) -> bool:
    return next(files_in(root), None) is None


def require_unused(root: Path, overwrite: bool) -> None:
    if not check_bool("overwrite", overwrite) and not is_unused(root):
        raise FileExistsError(f"{root} exists; choose another path, or pass overwrite=True to replace a dataset")


def make_room(draft: Draft, overwrite: bool, carried: Sequence[SideFiles]) -> None:
    """Lists the files that the draft replaces. It raises if there are others, unless the write has `carried` them."""
    root = draft.root
    require_unused(root, overwrite)
    names = set(files_in(root))
    is_own = _own_files(root) if names else names.__contains__
    others = [name for name in sorted(names) if not is_own(name)]
    if foreign := [name for name in others if not any(files.accounts_for(root / name, name) for files in carried)]:
        raise FileExistsError(
            f"{root} also holds {_listed(foreign)}, which are not its dataset's and which overwrite=True would delete; "
            "move those out, or choose another path"
        )
    draft.require_movable(names)
    draft.removed = names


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


def refuse_loss(path: Path, lost: list[str], cause: str) -> None:
    """Raises if a write would leave out anything of the dataset at `path`."""
    if lost:
        raise ValueError(
            f"{path} has {_listed(lost)}, which would be lost, since {cause}; copy the reader as it "
            "is, or pass rows_only=True to write just its rows"
        )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES_LISTED:,} more" if len(names) > _MOST_NAMES_LISTED else ""
    return f"{names[:_MOST_NAMES_LISTED]}{more}"
