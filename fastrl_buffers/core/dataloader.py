"""A pipe as a torch DataPipe, and how the workers of a DataLoader, each with a copy of the graph, divide its items."""

from collections.abc import Iterator
from itertools import islice

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe, get_worker_info

from ..system import processes
from ..system.processes import LoaderWorker
from .graph import GraphNode, graph_of, inputs_of, is_foreign, upstream

_KNOWN_PACKAGES = ("fastrl_buffers", "torch", "torchdata", "builtins")


class PipeAsDataPipe(IterDataPipe):
    """The DataPipe that `Pipe.as_datapipe` returns. In a DataLoader's worker, it yields that worker's share."""

    def __init__(self, pipe: GraphNode) -> None:
        self.pipe = pipe

    def __iter__(self) -> Iterator[TensorDictBase]:
        worker = loader_worker()
        if worker is not None and worker.shares_out and self in _outermost_datapipes():
            yield from _worker_share(self.pipe, worker)
        else:
            yield from self.pipe


def _worker_share(pipe: GraphNode, worker: LoaderWorker) -> Iterator[TensorDictBase]:
    """Returns an iterator over the items of the pipe that belong to this worker."""
    nodes = graph_of(pipe)
    just_copied = [node for node in nodes if not is_foreign(node) and node._fb_process is not processes.current]

    if all(isinstance(node, list | tuple) for node in nodes if not inputs_of(node)):
        # Every source is a list. To divide a list's items would cut lanes apart, so each worker runs the whole graph
        # and keeps a part of its output.
        for node in just_copied:
            if any(isinstance(source, list | tuple) for source in inputs_of(node)):
                node._fb_process = processes.current  # So it does not warn that the workers repeat its list.
        return islice(pipe, worker.number, None, worker.workers)

    # Each source takes its own share. The rows that the stages held when they were copied are left to worker 0.
    if worker.number > 0:
        for node in just_copied:
            if node.source is not None:
                node._fb_start()
    return iter(pipe)


def _outermost_datapipes() -> list[PipeAsDataPipe]:
    """In a DataLoader's worker, returns our DataPipes that feed the loader's dataset with no other pipe between."""
    dataset = getattr(get_worker_info(), "dataset", None)
    if not isinstance(dataset, IterDataPipe):
        return []
    return [node for node in upstream(dataset, through=is_foreign) if isinstance(node, PipeAsDataPipe)]


def _may_pick_rows(node: object) -> bool:
    """Whether the node runs a user's code, which may keep only one worker's rows. To divide those again loses some."""
    package = type(node).__module__.partition(".")[0]
    return package not in _KNOWN_PACKAGES or "Filter" in type(node).__name__


def loader_worker() -> LoaderWorker | None:
    """Describes this process if it is a DataLoader's worker, and otherwise returns None."""
    info = get_worker_info()
    if info is None:
        return None
    # torch does not look inside a pipe, so a sharding filter upstream of one is never applied, and drops nothing.
    nodes = [node for node in graph_of(info.dataset) if getattr(node, "num_of_instances", None) != 1]
    filtered = any(hasattr(node, "apply_sharding") for node in nodes)
    return LoaderWorker(
        number=info.id,
        workers=info.num_workers,
        seed=info.seed,
        epoch_seed=info.seed - info.id,
        shares_out=bool(_outermost_datapipes()) and not filtered and not any(map(_may_pick_rows, nodes)),
        filtered=filtered,
    )
