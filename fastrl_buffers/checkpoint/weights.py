"""Weights: a checkpoint folder through which a learner hands its model to actors.

A version is a checkpoint without a graph, whose number is its manifest's. Readers do not take the folder's lock, so
neither side waits for the other. A reader locks only the manifest that it is reading, and a publisher spares that one.
"""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..core.files import BadFile, PathLike, as_path, reading
from ..core.leaves import as_tensor
from ..core.state_dicts import named_like, state_dict_of
from ..system.disk import locked
from ..system.escaping import escaped
from .api import begin_call, write_content
from .encoding import decode
from .folder import Checkpoint, drafting, manifests
from .graph import Graph
from .inventory import Manifest
from .mismatches import Origin
from .retention import count_flaws

_KEY = "published_weights"  # The only key of a version's `extra`.
_HEAD_BYTES = 128  # So much of a manifest holds its checksum, which tells it from one of an earlier folder.


class _Loaded(NamedTuple):
    """What a module was given last."""

    by: "Weights"
    version: int
    head: bytes


_loaded: WeakKeyDictionary[nn.Module, _Loaded] = WeakKeyDictionary()


class Weights:
    """A checkpoint folder that holds the newest `state_dict` of one model. A learner publishes it, and actors load it.

    Either side may start first, or be killed at any moment. Neither waits for the other, and an actor never gets part
    of a version. Either's module may be wrapped by `torch.compile` or DistributedDataParallel.

    Args:
        folder: It is made by the first `publish`, and must hold no other checkpoints.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = as_path("folder", folder).absolute()
        if self.folder.is_file():
            raise NotADirectoryError(escaped(f"{self.folder} is a file, but Weights needs a folder of its own"))

    def publish(self, weights: Any) -> int:
        """Writes the weights of a module or a state dict, and returns their version: one more than the folder's last.

        If it raises, as on a full disk, the version before still loads.
        """
        state = {  # A copy, since another thread's update must not come between a tensor's checksum and its write.
            key: as_tensor(key, value).to("cpu", copy=True) if isinstance(value, Tensor) else value
            for key, value in state_dict_of(weights).items()
        }
        call = begin_call(self.folder, None, "save")
        with call.under_way, drafting(self.folder) as draft:
            older = draft.older
            for manifest in older:
                self._require_replaceable(manifest)
            name = secrets.token_hex(8)
            origin = Origin(name, name, by_checkpointer=False, replaces=(), keep=1, flaws=count_flaws(state))
            draft.commit(write_content(Graph([]), {_KEY: state}, draft) | {"origin": origin._asdict()})
            for manifest in older:  # One that is being read is left to a later call.
                with suppress(BlockingIOError), locked(self.folder / manifest.name, wait=False):
                    draft.delete([manifest])
        return older[0].number + 1 if older else 1

    def _require_replaceable(self, manifest: Manifest) -> None:
        file = self.folder / manifest.name
        if manifest.summary is None:
            raise BadFile(file, "it is damaged, so it may be any checkpoint; delete it, or choose another folder")
        if not _holds_weights(Checkpoint(file)):
            raise FileExistsError(_of_another_kind(file))

    def load_into(self, module: nn.Module) -> int:
        """Gives the module the newest version, unless it has that, and returns the version that it then has.

        That is 0 until one is published. Weights that do not fit raise a ValueError, and leave the module unchanged.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"load_into takes the nn.Module that is to get the weights, not {type(module).__name__}")
        held = _loaded.get(module)
        if held is None or held.by is not self:
            held = _Loaded(self, 0, b"")
        news = self._read_unless(held)
        if news is None:
            return held.version
        loaded, state = news
        fitted = _fitted(state, module, self.folder)
        _loaded.pop(module, None)  # After a Ctrl-C in the next line, it has no version.
        module.load_state_dict(fitted)
        _loaded[module] = loaded
        return loaded.version

    def _read_unless(self, held: _Loaded) -> tuple[_Loaded, dict[str, Any]] | None:
        """Returns the newest version and its state dict, or None if there is none but the one that is `held`."""
        while (newest := self._newest()) is not None:
            version, file = newest
            try:
                with locked(file, shared=True, wait=False, create=False):
                    with file.open("rb", buffering=0) as stream:
                        loaded = _Loaded(self, version, stream.read(_HEAD_BYTES))
                    return None if loaded == held else (loaded, _state_in(file))
            except (OSError, BadFile):
                if self._newest() == newest:  # Otherwise it was replaced before it could be locked.
                    raise
        return None

    def _newest(self) -> tuple[int, Path] | None:
        with suppress(FileNotFoundError):  # The folder may be deleted at any moment.
            return max(manifests(self.folder).items(), default=None)
        return None

    def __repr__(self) -> str:
        return f"Weights({str(self.folder)!r})"


def _holds_weights(checkpoint: Checkpoint) -> bool:
    content = checkpoint.content
    has_graph = content["pipes"] or content["buffers"] or content["learners"]
    return not has_graph and isinstance(content["extra"], dict) and list(content["extra"]) == [_KEY]


def _of_another_kind(file: Path) -> str:
    return escaped(f"{file} is a checkpoint that no Weights has published; give Weights a folder of its own")


def _state_in(file: Path) -> dict[str, Any]:
    checkpoint = Checkpoint(file)
    if not _holds_weights(checkpoint):
        raise ValueError(_of_another_kind(file))
    checkpoint.require_files()
    with reading(file, passing=(MemoryError, OSError)):
        return decode(checkpoint.content["extra"][_KEY], checkpoint)


def _fitted(published: dict[str, Any], module: nn.Module, folder: Path) -> dict[str, Any]:
    """Returns what the module is to load. It checks that first, since torch loads all that fits before it raises."""
    own = module.state_dict()  # It also carries the versions of the module's layers.
    state = named_like(published, own)
    for key in (*own, *state):
        there, here = _describe(state, key), _describe(own, key)
        if there != here and not (key in state and key in own and nn.parameter.is_lazy(own[key])):
            raise ValueError(
                escaped(
                    f"{key!r} is {there} in {folder}, but {here} in this {type(module).__name__}; "
                    "publish and load the same kind of module"
                )
            )
    own.update(state)
    return own


def _describe(state: dict[str, Any], key: str) -> str:
    if key not in state:
        return "missing"
    if nn.parameter.is_lazy(state[key]):
        return "a lazy tensor"
    return f"of the shape {list(state[key].shape)}" if isinstance(state[key], Tensor) else "no tensor"
