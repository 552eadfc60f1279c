"""A pipe as a torch DataPipe, and how the workers of a DataLoader divide its items."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe, get_worker_info

from ..system import processes
from ..system.processes import LoaderWorker
from .graph import GraphNode, graph_of, inputs_of, upstream


class PipeAsDataPipe(IterDataPipe):
    def __init__(self, pipe: GraphNode) -> None:
        self.pipe = pipe

    def __iter__(self) -> Iterator[TensorDictBase]:
        worker = loader_worker()
        if worker is None or not worker.shares_out or self not in _loaders_datapipes():
            yield from self.pipe
            return
        nodes = graph_of(self.pipe)
        copied = [node for node in nodes if isinstance(node, GraphNode) and node._fb_process is not processes.current]
        if all(isinstance(node, list | tuple) for node in nodes if not inputs_of(node)):
            # To share out the lists' items would cut lanes apart, so each worker runs all of the graph.
            for node in copied:
                if any(isinstance(source, list | tuple) for source in inputs_of(node)):
                    node._fb_process = processes.current
            yield from islice(self.pipe, worker.number, None, worker.workers)
            return
        if worker.number:
            for node in copied:
                if node.source is not None:
                    node._fb_start()  # The rows that it held when it was copied are left to worker 0.
        yield from self.pipe


def _loaders_datapipes() -> list["PipeAsDataPipe"]:
    """In a DataLoader's worker, those of ours that feed its dataset with no other pipe between."""
    dataset = getattr(get_worker_info(), "dataset", None)
    nodes = upstream(dataset, lambda node: not isinstance(node, GraphNode)) if isinstance(dataset, IterDataPipe) else []
    return [node for node in nodes if isinstance(node, PipeAsDataPipe)]


def _may_pick_rows(node: Any) -> bool:
    """Whether it runs a user's code that may keep just one worker's rows. Sharing out twice would lose some."""
    library = type(node).__module__.partition(".")[0] in ("fastrl_buffers", "torch", "torchdata", "builtins")
    return not library or "Filter" in type(node).__name__


def loader_worker() -> LoaderWorker | None:
    """The DataLoader's worker that this process is, if it is one."""
    if (info := get_worker_info()) is None:
        return None
    nodes = graph_of(info.dataset)
    filtered = any(hasattr(node, "apply_sharding") for node in nodes)
    shares_out = bool(_loaders_datapipes()) and not filtered and not any(map(_may_pick_rows, nodes))
    return LoaderWorker(info.id, info.num_workers, info.seed, info.seed - info.id, shares_out, filtered)
