"""Finds the datasets of the Hugging Face Hub in LeRobot's cache, and downloads their files into it."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ...core.files import PathLike, import_optional
from .info import INFO

_ID = r"\w[\w.-]*/\w[\w.-]*"
_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")  # LeRobot takes the tag of its format's version, and failing that main.
_PATTERNS_AT_ONCE = 10_000  # huggingface_hub matches them with fnmatch, which keeps only so many compiled.


def is_hub_path(path: PathLike) -> bool:
    """A Path has only one of the two slashes."""
    return str(path).startswith("hf:/")


def is_bare_id(path: PathLike) -> bool:
    return bool(re.fullmatch(_ID, str(path))) and not os.path.lexists(path)


def id_of_snapshot(root: Path) -> str | None:
    """Returns "owner/name" if the folder is one commit of a dataset in a Hugging Face cache."""
    kind, _, name = root.parent.parent.name.partition("--")
    return name.replace("--", "/") if (kind, root.parent.name) == ("datasets", "snapshots") else None


def _lerobot_home() -> Path:
    hugging_face = os.environ.get("HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    return Path(os.environ.get("HF_LEROBOT_HOME", Path(os.path.expandvars(hugging_face), "lerobot"))).expanduser()


def cached_folder(repository: str) -> Path:
    """Returns the folder in which LeRobot has recorded this dataset, or else the one to which it was downloaded."""
    home = _lerobot_home()
    own, cache = home / repository, home / "hub" / f"datasets--{repository.replace('/', '--')}"
    references = [cache / "refs" / revision for revision in _REVISIONS]
    snapshots = [cache / "snapshots" / file.read_text().strip() for file in references if file.is_file()]
    is_old_download = (own / ".cache/huggingface/download").exists()  # LeRobot passes over these.
    for folder in [*snapshots, own] if is_old_download else [own, *snapshots]:
        if (folder / INFO).is_file():
            return folder
    raise FileNotFoundError(
        f"{repository} is no folder, and is not in LeRobot's cache at {home}. Give the folder that holds {INFO}, or "
        f"to download a dataset of the Hugging Face Hub, give 'hf://datasets/{repository}'"
    )


def download_metadata(path: PathLike) -> Path:
    """Returns the folder of the commit that an `hf://` path names. So far it need only hold `meta/`."""
    match = re.fullmatch(rf"hf://?datasets/({_ID})(?:@(.+?))?/?", str(path))
    if match is None:
        raise ValueError(f"path must be 'hf://datasets/owner/name', with or without '@revision', not {str(path)!r}")
    errors, repository = import_optional("huggingface_hub.errors", "hub"), match[1]
    unreachable = None  # From then on only the cache is asked, so that a lost request does not choose the revision.
    for revision in [unquote(match[2])] if match[2] else _REVISIONS:
        try:
            root = _download(_lerobot_home() / "hub", repository, revision, ["meta/*"], unreachable is not None)
        except errors.RevisionNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:
            unreachable = unreachable or error
            continue
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{path}: the Hub has no such dataset that you may read; check the name, and for a private or gated "
                "one, run `hf auth login`"
            ) from error
        if not (root / INFO).is_file():
            raise FileNotFoundError(f"{path} has no {INFO} at {revision}; give a LeRobot dataset, or another @revision")
        return root
    if unreachable is not None:
        raise _not_reached(str(path)) from unreachable
    raise FileNotFoundError(f"{path}: the dataset has no such revision; give a branch, a tag or a commit after the @")


def download_files(root: Path, wanted: Collection[str], known: Iterable[str]) -> None:
    """Adds the `wanted` files to a commit's folder. `known` are all that its metadata names."""
    missing = {PurePosixPath(name) for name in wanted if not (root / name).is_file()}
    if missing:
        # Each pattern is tried on each file of the repository, so a folder that is wanted whole gets just one.
        mixed = {folder for name in known if name not in wanted for folder in PurePosixPath(name).parents}
        patterns = {
            glob.escape(str(file)) if file.parent in mixed else f"{glob.escape(str(file.parent))}/*" for file in missing
        }
        download_matching(root, sorted(patterns))


def download_matching(root: Path, patterns: list[str]) -> None:
    repository = str(id_of_snapshot(root))
    try:
        for start in range(0, len(patterns), _PATTERNS_AT_ONCE):
            _download(root.parents[2], repository, root.name, patterns[start : start + _PATTERNS_AT_ONCE])
    except import_optional("huggingface_hub.errors", "hub").LocalEntryNotFoundError as error:
        raise _not_reached(f"{patterns[0]} of hf://datasets/{repository}") from error


def _download(cache: Path, repository: str, revision: str, patterns: list[str], is_offline: bool = False) -> Path:
    options = {"revision": revision, "cache_dir": cache, "allow_patterns": patterns, "local_files_only": is_offline}
    return Path(import_optional("huggingface_hub", "hub").snapshot_download(repository, repo_type="dataset", **options))


def _not_reached(what: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{what} is not in the cache, and the Hub cannot be reached; check the connection, and unset HF_HUB_OFFLINE"
    )
