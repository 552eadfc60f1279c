"""Warns of state in a graph that a checkpoint would silently lose."""

import warnings

from torch.nn import Module

from ..core.pipe import Pipe
from ..core.settings import is_ours
from ..replay.buffer import ReplayBuffer
from ..replay.mixer import Mixer
from .graph import Graph


def warn_of_unsaved_state(graph: Graph) -> None:
    """Warns once for each stage, buffer or Mixer whose state a save leaves out. The graph must be paused."""
    for node in (*graph.nodes, *graph.buffers, *graph.mixers):
        unsaved = _unsaved_state(node)
        if unsaved is not None:
            warnings.warn(f"a checkpoint cannot carry {unsaved}", stacklevel=5)


def _unsaved_state(node: object) -> str | None:
    """Returns the words for what a checkpoint would lose of this object, with the remedy, or None."""
    cls = type(node)
    if not isinstance(node, Pipe):
        if isinstance(node, ReplayBuffer | Mixer) and (hasattr(cls, "state_dict") or hasattr(cls, "get_state")):
            return f"the state that {cls.__name__} adds to its base class; put that in extra"
        return None
    if not _is_defined_by_user(cls, "reset") and not isinstance(node, Module) and _has_own_state(node):
        return f"the state of {cls.__name__}, since a load only calls reset(state); extend both get_state and reset"
    return node._fb_unsaved()


def _has_own_state(stage: Pipe) -> bool:
    """Whether a user's stage has state beyond that of the class of ours that it extends."""
    cls = type(stage)
    if _is_defined_by_user(cls, "load_state_dict"):
        return True
    if not (_is_defined_by_user(cls, "get_state") or _is_defined_by_user(cls, "state_dict")):
        return False
    ours = next(base for base in cls.__mro__ if issubclass(base, Pipe) and is_ours(base))
    state = stage.state_dict()
    return not isinstance(state, dict) or state.keys() != ours.get_state(stage).keys()


def _is_defined_by_user(cls: type, method: str) -> bool:
    return hasattr(cls, method) and not is_ours(getattr(cls, method))
