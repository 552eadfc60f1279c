"""PackedTable: the usual table, for rows on the host."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Key
from ..core.rows import Rows
from ..kernels import memory
from .serials import Counters, slot_views
from .table import Segment, Table

_THREADS = 4  # This many segments are absorbed at once.


class PackedTable(Table):
    """Each row's keys lie side by side in `data`, uint8 `[capacity, width]`, so a read touches few cache lines.

    It needs no `repair`: each change is one call to a kernel, which Ctrl-C cannot stop halfway.
    """

    def __init__(
        self, layout: Layout, capacity: int, counters: Counters | None = None, data: np.ndarray | None = None
    ) -> None:
        super().__init__(layout, capacity, counters)
        self.data = self.packed_rows = np.empty((capacity, layout.width), np.uint8) if data is None else data

    def append(self, rows: Rows) -> None:
        memory.append(self.data, self.counters.array, rows.layout.columns, rows.handles, rows.count)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        layout = part or self.layout
        tensors = layout.empty(serials.shape)
        memory.gather(self.data, serials if serials.ndim == 1 else serials.ravel(), layout.columns, tensors)
        return dict(zip(layout.keys, tensors))

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        memory.scatter(self.data, serials.reshape(rows.count), rows.layout.columns, rows.values)

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        return [slot_views(self.data, start, stop)]

    def absorb(self, segments: Sequence[Segment]) -> None:
        if len(segments) > 1:
            with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
                list(threads.map(self._absorb_one, segments))
        elif segments:
            self._absorb_one(segments[0])
        self.counters.written += sum(segment.stop - segment.first for segment in segments)

    def _absorb_one(self, segment: Segment) -> None:
        skipped = np.empty((segment.first - segment.start, self.layout.width), np.uint8)
        segment.blobs[0].read_into([skipped, *slot_views(self.data, segment.first, segment.stop)])
