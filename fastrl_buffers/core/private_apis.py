"""Every call into a private API of torch, tensordict or torchdata."""

from threading import Thread
from typing import Any

from torchdata.nodes import BaseNode

from .graph import GraphNode


def stop_threads(node: Any) -> None:
    """Ends the threads of torchdata's Prefetcher, PinMemory and ParallelMapper, which have no `close`."""
    while isinstance(node, BaseNode) and not isinstance(node, GraphNode):
        node = getattr(node, "_it", None)
        if hasattr(node, "_shutdown"):
            node._shutdown()  # It waits only half a second for a step that is under way.
            for thread in vars(node).values():
                if isinstance(thread, Thread) and thread.is_alive():
                    thread.join()
