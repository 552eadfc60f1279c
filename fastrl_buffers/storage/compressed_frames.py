"""CompressedFrames: the frames of some rows, as a table has compressed them, on their way to another process."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Key
from ..core.rows import Rows
from .allocators import Ram
from .deduplicated import DeduplicatedTable
from .pool_choice import FrameOptions
from .serials import Counters
from .table import Table


class CompressedFrames(NamedTuple):
    """They go with leaves that hold the numbers of these frames under the `keys`."""

    keys: list[Key]
    layout: list[Any]  # Of the table that exported them, as JSON.
    options: FrameOptions
    blobs: list[np.ndarray]

    @classmethod
    def export(cls, table: Table, options: FrameOptions, leaves: Mapping[Key, Any]) -> "CompressedFrames | None":
        """The frames of leaves from an `undecoded` table, if it has any. It overwrites the leaves' frame numbers."""
        if not (isinstance(table, DeduplicatedTable) and table.undecoded_keys):
            return None
        numbers = {key: leaves[key] for key in table.undecoded_keys if key in leaves}
        return cls(list(numbers), table.layout.to_json(), options, table.export_frames(numbers))

    def decode(self, leaves: Mapping[Key, Any]) -> dict[Key, Tensor]:
        table = DeduplicatedTable(Layout.from_json(self.layout), 1, Counters.new(), Ram(), self.options)
        return table.decode_frames({key: leaves[key] for key in self.keys}, self.blobs)


def undecoded_table_of(rows: Rows, options: FrameOptions) -> Table:
    """A table with just these rows, which reads the numbers of their compressed frames."""
    table = DeduplicatedTable(rows.layout, rows.count, Counters.new(), Ram(), options)
    table.append(rows)
    return table.undecoded()
