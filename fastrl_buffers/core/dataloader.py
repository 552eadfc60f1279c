"""A pipe as a torch DataPipe, and how the workers of a DataLoader, each with a copy of the graph, divide its rows."""

from collections.abc import Iterator

from tensordict import TensorDictBase
from torch.utils.data import IterDataPipe, get_worker_info

from ..system.processes import LoaderWorker
from .checks import check_bool
from .graph import GraphNode, can_repeat, graph_of, is_foreign

_shares_out: bool | None = None  # In a worker, what the last `as_datapipe` has said. It holds for hidden pipes too.


class PipeAsDataPipe(IterDataPipe):
    """The DataPipe that `Pipe.as_datapipe` returns. In a DataLoader's worker, it yields that worker's share."""

    def __init__(self, pipe: GraphNode, share_out: bool = True) -> None:
        self.pipe = pipe
        self.share_out = check_bool("share_out", share_out)

    def __iter__(self) -> Iterator[TensorDictBase]:
        items = iter(self.pipe)
        if get_worker_info() is not None and self.pipe._fb_tally.is_from_another_process:
            self._enter_worker()
        yield from items

    def _enter_worker(self) -> None:
        """Has each source take its share. The DataPipes further upstream then find nothing left to do."""
        global _shares_out
        _shares_out = self.share_out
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
