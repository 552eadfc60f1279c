"""SampleReader: makes the leaves of a sample with one allocation and one kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..core.layout import Field, Key, Layout
from ..kernels.memory import handles_of
from ..kernels.threads import SHARE
from ..storage.table import Table

_NO_ROWS = np.empty((0, 0), np.uint8)
_NO_COLUMNS = np.empty((0, 2), np.int64)


class SampleReader:
    """Reads the keys `layout` of a table's rows, together with the keys `added`, of which one is `index`.

    A kernel of `kernels.sampling` fills the added keys, and gathers the rows too. If the table's rows are not packed,
    or the sample is large enough for several threads, the table reads them afterwards.
    """

    def __init__(self, table: Table, layout: Layout, added: dict[Key, Field]) -> None:
        self._table = table
        self._layout = layout
        self._added = Layout(added)
        self._all = Layout(layout.fields | added)

    def read(
        self, kernel: Callable[..., Any], shape: tuple[int, ...], rows: int, arguments: tuple[Any, ...]
    ) -> tuple[dict[Key, Tensor], Any]:
        """Returns the leaves of a sample of this shape and number of `rows`, and the result of the kernel."""
        layout, packed_rows = self._all, self._table.packed_rows
        if packed_rows is not None and rows * layout.width < SHARE:
            tensors = layout.empty(shape)
            result = kernel(packed_rows, self._layout.columns, handles_of(tensors), *arguments)
            return dict(zip(layout.keys, tensors)), result
        tensors = self._added.empty(shape)
        result = kernel(_NO_ROWS, _NO_COLUMNS, handles_of(tensors), *arguments)
        added = dict(zip(self._added.keys, tensors))
        return self._table.read(added["index"].numpy(), self._layout) | added, result
