"""Walking a graph of stages, from its last stage up to its sources.

A graph may hold foreign nodes between our pipes: torchdata's nodes, torch's DataPipes, generators or a user's objects.
"""

from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, ClassVar

from torch.utils.data import DataLoader, IterableDataset
from torchdata.nodes import BaseNode, Loader

from .private_apis import dataset_of

# An attribute of these types is a foreign node's input.
GRAPH_TYPES = (BaseNode, Loader, DataLoader, IterableDataset, GeneratorType)


class GraphNode(BaseNode):
    """The base of `Pipe`, by which the modules that `pipe.py` imports tell a pipe from a foreign node."""

    # True for a source whose `reset()` begins a new pass, and False for a stage after which none may begin.
    _fb_repeats: ClassVar[bool | None] = None

    def _fb_inputs(self) -> list[Any]:
        """Returns the nodes or iterables that this node pulls from."""
        raise NotImplementedError


def is_foreign(node: object) -> bool:
    return not isinstance(node, GraphNode)


def inputs_of(node: object) -> list[Any]:
    """Returns what `node` pulls from. Foreign nodes have no common name for that, so their attributes are searched."""
    if isinstance(node, DataLoader):
        return [dataset_of(node)]
    return node._fb_inputs() if isinstance(node, GraphNode) else among_attributes(node, GRAPH_TYPES)


def among_attributes(owner: object, types: tuple[type, ...] = (object,)) -> list[Any]:
    """Returns the objects of these types that `owner` holds, as attributes or in its lists, tuples and dicts."""
    candidates: list[Any] = []
    for value in getattr(owner, "__dict__", {}).values():
        if type(value) is dict:
            candidates += value.values()
        elif type(value) in (list, tuple):
            candidates += value
        else:
            candidates.append(value)
    return [candidate for candidate in candidates if isinstance(candidate, types)]


def upstream(start: object, through: Callable[[Any], bool]) -> list[Any]:
    """Returns `start` and the nodes upstream of it, nearest first. The walk goes past a node if `through(node)`."""
    nodes = [start]
    for node in nodes:  # The list grows as the loop runs.
        if node is start or through(node):
            for source in inputs_of(node):
                if not any(source is visited for visited in nodes):
                    nodes.append(source)
    return nodes


def graph_of(pipe: object) -> list[Any]:
    """Returns the pipe and every node that can be found upstream of it, nearest first."""
    return upstream(pipe, through=lambda node: True)


def fills_a_buffer(node: object) -> bool:
    """Whether it is a stage that takes rows and holds a buffer, other than one that those rows come from."""
    if is_foreign(node) or not inputs_of(node):
        return False
    drawn_from = [held for source in graph_of(node) if not inputs_of(source) for held in among_attributes(source)]
    buffers = [held for held in among_attributes(node) if hasattr(type(held), "add") and hasattr(type(held), "sample")]
    return any(all(buffer is not each for each in drawn_from) for buffer in buffers)


def can_repeat(pipe: object) -> bool:
    """Whether a loop may begin a new pass of this graph: it reads Epochs or readers, and only lists besides."""
    has_passes = False
    for node in graph_of(pipe):
        if isinstance(node, GraphNode):
            repeats = node._fb_repeats
            if repeats is False or fills_a_buffer(node) or not (repeats or inputs_of(node)):
                return False
            has_passes |= bool(repeats)
        elif (isinstance(node, Iterator) and not isinstance(node, BaseNode)) or (
            not isinstance(node, list | tuple) and not inputs_of(node)
        ):
            return False
    return has_passes
