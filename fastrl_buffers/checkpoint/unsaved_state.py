"""Finds the state of a graph that a checkpoint would lose, so that a save raises in place of losing it."""

from collections.abc import Iterator

from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes import iter as datapipes
from torchdata import nodes
from torchdata.nodes import BaseNode

from ..core.dataloader import PipeAsDataPipe
from ..core.functions import Demux, Filter, Map
from ..core.graph import fills_a_buffer, graph_of, is_foreign, upstream
from ..core.iterable_source import ForeignSource
from ..core.pipe import Pipe
from ..core.settings import is_ours
from ..stages.batches import Batches
from ..stages.epochs import Epochs
from ..stages.interleave import JoinedSources, SourceLanes
from ..stages.window_stage import Windows
from .graph import Graph, is_defined_by_user

# Given the same rows again, these give the same rows again, and change nothing else.
_WITHOUT_CHANCE = (Map, Filter, Windows, JoinedSources, SourceLanes)
# Between two items, these hold no row and have no position of their own.
_HOLDING_NOTHING = (
    PipeAsDataPipe,
    DataLoader,
    datapipes.Mapper,
    datapipes.Filter,
    datapipes.Batcher,
    datapipes.Zipper,
    datapipes.ShardingFilter,
)
_AS_A_STAGE = "write it with pipe.map, pipe.filter or a subclass of Pipe"


def require_all_state(graph: Graph) -> None:
    """Raises if a checkpoint would leave out any of the graph's state. The graph must be paused."""
    for unsaved in _unsaved_state(graph):
        raise RuntimeError(f"a checkpoint cannot carry {unsaved}")


def _unsaved_state(graph: Graph) -> Iterator[str]:
    """Yields the words for each thing that would be lost, with the remedy."""
    for node in graph.nodes:
        if not isinstance(node, Pipe):
            yield from _of_a_torchdata_node(node)
            continue
        yield from _of_a_stage(node)
        if isinstance(node, Demux):
            yield from _of_other_branches(node, graph)
        if isinstance(node.source, ForeignSource):
            yield from _of_hidden_pipes(node.source, graph)
        if isinstance(node, ForeignSource):
            yield from _of_rows_inside(node)
    for buffer in (*graph.buffers, *graph.mixers):
        has_state = is_defined_by_user(buffer, "state_dict")
        if (has_state or is_defined_by_user(buffer, "get_state")) and buffer not in graph.subclasses():
            name = type(buffer).__name__
            yield f"the state that {name} adds to its base class; give it both state_dict() and load_state_dict(state)"
        for part in (getattr(buffer, "sampler", None), getattr(buffer, "unit", None)):
            if hasattr(part, "state_dict") != hasattr(part, "load_state_dict"):
                yield f"the state of {type(part).__name__}; give it both state_dict() and load_state_dict(state)"


def _of_a_stage(stage: Pipe) -> Iterator[str]:
    name = type(stage).__name__
    if not is_defined_by_user(stage, "reset") and _has_own_state(stage):
        yield f"the state of {name}, since a load only calls reset(state); extend both get_state and reset"
    if stage.source is not None and (is_defined_by_user(stage, "get_state") or is_defined_by_user(stage, "reset")):
        if "source" not in stage.state_dict():
            yield f"the stages before {name}; have its get_state return super().get_state() | {{...}}"
        if not stage._fb_tally.resets_its_source:
            yield f"the stages before {name}; have its reset call super().reset(initial_state)"
    if stage._fb_tally.visits.are_under_way() and _has_a_position(stage):
        yield (
            f"the position of this {stage if isinstance(stage, ForeignSource) else name} in a DataLoader's workers; "
            "save between two loops over a loader without persistent_workers, or pass num_workers=0 and read ahead "
            "with a Prefetch"
        )
    if (unsaved := stage._fb_unsaved()) is not None:
        yield unsaved


def _has_own_state(stage: Pipe) -> bool:
    """Whether a user's stage has state beyond that of the class of ours that it extends."""
    if is_defined_by_user(stage, "load_state_dict"):
        return True
    if not (is_defined_by_user(stage, "get_state") or is_defined_by_user(stage, "state_dict")):
        return False
    ours = next(base for base in type(stage).__mro__ if issubclass(base, Pipe) and is_ours(base))
    state = stage.state_dict()
    return not isinstance(state, dict) or state.keys() != ours.get_state(stage).keys()


def _has_a_position(stage: Pipe) -> bool:
    """Whether it is a source that goes on from where it was. Batches draws afresh each time."""
    return not isinstance(stage, Batches) and all(map(is_foreign, graph_of(stage)[1:]))


def _of_other_branches(demux: Demux, graph: Graph) -> Iterator[str]:
    """The rows that wait for a branch are in the demux's state, but not those that later stages have taken."""
    for branch in demux.branches:
        is_saved = any(branch is node for node in graph.nodes)
        if not is_saved and not branch._fb_closed and branch._fb_tally.consumer is not None:
            yield (
                f"the stages after branch {branch.number} of a demux; save a list with the last stage of each branch, "
                "or give the Checkpointer the others as also=[...]"
            )


def _of_hidden_pipes(source: ForeignSource, graph: Graph) -> Iterator[str]:
    """A load runs a generator again from its start. That restores a reader inside it, but no env or buffer."""
    is_also_saved = any(source.hidden_pipe is node for node in graph.nodes)
    if is_also_saved or not all(map(_gives_the_same_again, source.hidden_kinds)):
        yield f"the {type(source.hidden_pipe).__name__} that is hidden inside a {source}; {_AS_A_STAGE}"


def _gives_the_same_again(kind: type) -> bool:
    is_reader = issubclass(kind, Pipe) and bool(kind._fb_repeats) and not issubclass(kind, Epochs)
    return is_reader or (issubclass(kind, _WITHOUT_CHANCE) and is_ours(kind))


def _of_rows_inside(source: ForeignSource) -> Iterator[str]:
    """A load restores the nodes that an iterable pulls from, and so loses what that had taken and not given yet."""
    found = upstream(source.foreign, through=lambda node: not isinstance(node, BaseNode))
    inner = [node for node in found if isinstance(node, BaseNode)]
    for node in found:
        if isinstance(node, (BaseNode, *_HOLDING_NOTHING)) or not any(
            isinstance(each, BaseNode) for each in graph_of(node)
        ):
            continue
        is_torchs = isinstance(node, IterDataPipe) and type(node).__module__.startswith("torch.")
        if is_torchs or (source.rows_inside and all(isinstance(each, Pipe) for each in inner)):
            yield f"the rows that a {type(node).__name__} may hold; {_AS_A_STAGE}"


def _of_a_torchdata_node(node: object) -> Iterator[str]:
    name = type(node).__name__
    if isinstance(node, nodes.IterableWrapper):
        pipes = [each for each in graph_of(node) if isinstance(each, Pipe)]
        if not all(_gives_the_same_again(type(pipe)) for pipe in pipes):
            yield f"the {type(pipes[0]).__name__} inside an {name}; leave that out, since a pipe is a node already"
    has_workers = isinstance(node, nodes.ParallelMapper) and node.num_workers > 0
    if has_workers and not getattr(node, "in_order", True):
        yield f"the position of a {name} whose items overtake each other; pass in_order=True"
    if has_workers or isinstance(node, nodes.Prefetcher | nodes.PinMemory):
        # Such a node's state is of the last item that was taken, and a buffer or another branch has gone on since.
        for stage in graph_of(node):
            if fills_a_buffer(stage) or isinstance(stage, Demux):
                yield f"what a {name} has read ahead through a {type(stage).__name__}; use fb.Prefetch in its place"
