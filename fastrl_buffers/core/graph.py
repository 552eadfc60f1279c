"""Walking a graph of stages, from its last stage up to its sources."""

from collections.abc import Callable
from types import GeneratorType
from typing import Any

from torch.utils.data import IterDataPipe
from torchdata.nodes import BaseNode, Loader

GRAPH_TYPES = (BaseNode, Loader, IterDataPipe, GeneratorType)


class GraphNode(BaseNode):
    """A node that lists its own inputs. Every `Pipe` is one, and no foreign node is."""

    def _fb_inputs(self) -> list[Any]:
        raise NotImplementedError


def inputs_of(node: Any) -> list[Any]:
    """What `node` pulls from. Foreign objects have no common name for that, so their attributes are searched."""
    return node._fb_inputs() if isinstance(node, GraphNode) else among_attributes(node, GRAPH_TYPES)


def among_attributes(node: Any, kinds: tuple[type, ...]) -> list[Any]:
    """Its attributes of these kinds, and those in its lists, tuples and dicts."""
    found = []
    for value in getattr(node, "__dict__", {}).values():
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found += [member for member in members if isinstance(member, kinds)]
    return found


def upstream(start: Any, passes: Callable[[Any], bool]) -> list[Any]:
    """`start` and what lies upstream of it, nearest first, looking beyond each node that `passes`."""
    nodes = [start]
    for node in nodes:
        for source in inputs_of(node) if node is start or passes(node) else ():
            if not any(source is seen for seen in nodes):
                nodes.append(source)
    return nodes


def graph_of(pipe: Any) -> list[Any]:
    """The pipe and all that can be seen upstream of it, nearest first."""
    return upstream(pipe, lambda node: True)
