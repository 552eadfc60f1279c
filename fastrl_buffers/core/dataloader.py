"""A pipe as a torch DataPipe, and how the workers of a DataLoader, each with a copy of the graph, divide its rows."""

from collections.abc import Iterator

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import Filter

from ..system.processes import LoaderWorker
from .checks import check_bool
from .graph import GraphNode, can_repeat, graph_of, inputs_of, is_foreign
from .settings import or_none

_KNOWN_PACKAGES = ("fastrl_buffers", "torch", "torchdata", "builtins")
_shares_out: bool | None = None  # In a worker, what the last `as_datapipe` has said. It holds for hidden pipes too.


class PipeAsDataPipe(IterDataPipe):
    """The DataPipe that `Pipe.as_datapipe` returns. In a DataLoader's worker, it yields that worker's share."""

    def __init__(self, pipe: GraphNode, share_out: bool | None = None) -> None:
        self.pipe = pipe
        self.share_out = or_none(check_bool)("share_out", share_out)

    def __iter__(self) -> Iterator[TensorDictBase]:
        items = iter(self.pipe)
        if get_worker_info() is not None and self.pipe._fb_tally.is_from_another_process:
            self._enter_worker()
        yield from items

    def _enter_worker(self) -> None:
        """Has each source take its share. The DataPipes further upstream then find nothing left to do."""
        global _shares_out
        nodes = [*graph_of(getattr(get_worker_info(), "dataset", None)), *graph_of(self.pipe)]
        _shares_out = True if self.share_out is None and not any(map(_may_share_out, nodes)) else self.share_out
        worker, tally = loader_worker(), self.pipe._fb_tally
        assert worker is not None
        # What earlier workers have read never came back to the original, which still stands where they began.
        if tally.visits.had_earlier_loop(worker, tally.items) and can_repeat(self.pipe):
            self.pipe.reset()
        for stage in graph_of(self.pipe):
            if not is_foreign(stage) and stage._fb_tally.is_from_another_process:
                if worker.shares_out and worker.number > 0 and stage.source is not None:
                    stage._fb_start()  # The rows that it held when it was copied are left to worker 0.
                stage._fb_wake()


def _may_share_out(node: object) -> bool:
    """Whether a user's own code in this node may keep only one worker's rows. To divide those again would lose some."""
    if isinstance(node, Filter):
        return True
    is_reader = isinstance(node, GraphNode) and not inputs_of(node)
    return not is_reader and type(node).__module__.partition(".")[0] not in _KNOWN_PACKAGES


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
        shares_out=False if filtered else _shares_out,
        filtered=filtered,
    )
