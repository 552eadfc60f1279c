"""`graph` joins the graphs of a batch into one, as the layers of PyTorch Geometric take them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .core.devices import send
from .core.ragged import Ragged


class GraphBatch(NamedTuple):
    """Several graphs as one, in which no edge leads from one to another. The names are those of PyG's `Batch`."""

    x: Tensor  # The nodes' features, `[nodes, ...]`.
    edge_index: Tensor  # int64 `[2, edges]`: the node that each edge leaves, and the one that it enters.
    edge_attr: Tensor | None  # The edges' features `[edges, ...]`, if the graphs have any.
    batch: Tensor  # int64 `[nodes]`: the number of each node's graph.
    ptr: Tensor  # int64 `[graphs + 1]`: graph i has the nodes `ptr[i] : ptr[i + 1]`.

    @property
    def num_graphs(self) -> int:
        return len(self.ptr) - 1


def graph(graphs: Mapping[str, Any]) -> GraphBatch:
    """Joins a batch of values of a Graph space, such as `batch["obs"]`.

    It has the ragged keys `nodes` and `edge_links`, and may have `edges`. The graphs of a batch `[B, T]` are numbered
    in the order of `reshape(-1)`.
    """
    if not isinstance(graphs, Mapping):
        raise TypeError(
            f"graph takes the keys of a Graph space, as in graph(batch['obs']), not {type(graphs).__name__}"
        )
    nodes, links, edges = (graphs.get(key, None) for key in ("nodes", "edge_links", "edges"))
    if not (isinstance(nodes, Ragged) and isinstance(links, Ragged) and isinstance(edges, Ragged | None)):
        raise ValueError(f"graph needs 'nodes' and 'edge_links', each as a Ragged, but was given {list(graphs.keys())}")
    node_counts, edge_counts = nodes.host_lengths().ravel(), links.host_lengths().ravel()
    (x, ptr), pairs = nodes.flat(), links.flat()[0]
    if links.shape != nodes.shape or (len(pairs) and (pairs.shape[1:] != (2,) or pairs.is_floating_point())):
        raise ValueError(f"'edge_links' needs integers [edges, 2] for each graph of 'nodes', but is {links!r}")
    if edges is not None and not np.array_equal(edges.host_lengths().ravel(), edge_counts):
        raise ValueError("'edges' and 'edge_links' must have an entry for each edge, but their lengths differ")

    numbers, pairs = np.arange(len(node_counts)), pairs.reshape(-1, 2).long()
    graph_of_edge = send(numbers.repeat(edge_counts), x.device)
    first, stop = ptr[graph_of_edge], ptr[graph_of_edge + 1]
    edge_index = (pairs.T + first).contiguous()
    if (is_outside := torch.logical_or(edge_index < first, edge_index >= stop).any(0)).any():
        edge = int(is_outside.nonzero()[0])
        raise ValueError(
            f"'edge_links' has {pairs[edge].tolist()} in graph {int(graph_of_edge[edge])}, which has "
            f"{int(stop[edge] - first[edge])} nodes; number each graph's own nodes from 0"
        )
    edge_attr = None if edges is None else edges.flat()[0]
    return GraphBatch(x, edge_index, edge_attr, send(numbers.repeat(node_counts), x.device), ptr)
