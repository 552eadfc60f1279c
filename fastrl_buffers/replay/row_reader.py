"""What a unit reads its entries from: `Steps` for one sample, and the `RowReader` of the keys that it is to have."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.checks import check_keys
from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import Field, Key, keys_under
from ..core.spec import Spec
from ..core.steps import BOOL, FLOAT, INT, MARKS
from ..core.whole_steps import continues_along
from ..kernels import links, sampling
from ..kernels.memory import handles_of
from ..kernels.threads import SHARE
from ..storage.table import Into, Table
from ..storage.windows import zero_padding
from .argument_checks import UnknownKey, as_integers, check_shift, require_held
from .linked_rows import LinkedRows

ADDED_TO_ROWS: dict[Key, Field] = {"index": INT, "weight": FLOAT}
ADDED_TO_SEQUENCES: dict[Key, Field] = {"mask": BOOL, "is_first": BOOL} | ADDED_TO_ROWS
_NO_LINKS = np.empty(0, links.LINK)
_NO_COUNTS = np.empty(0, np.int32)
_NO_ROWS = np.empty((0, 0), np.uint8)
_NO_COLUMNS = np.empty((0, 2), np.int64)


class Steps:
    """A buffer's steps, as its unit sees them during one sample. A step is known by its `index`.

    Attributes:
        starts: The index of the starts that the sampler has drawn, as a numpy array `[batch]`.
        weights: Their importance weights.
        rng: The buffer's seeded generator.
        spec: That of the stream which the buffer was fed.
    """

    __slots__ = ("chosen", "into", "oldest", "reader", "rng", "spec", "starts", "weights")

    def __init__(
        self,
        reader: "RowReader",
        oldest: int,
        starts: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        spec: Spec,
    ) -> None:
        self.reader = reader
        self.oldest = oldest
        self.starts = starts
        self.weights = weights
        self.rng = rng
        self.spec = spec
        self.chosen: Tensor | None = None  # On a device, the places of those starts that the sample is to have.
        self.into: Into | None = None  # Where a Mixer would like some of the sample's leaves to be written.

    def read(self, index: Any, keys: Iterable[Key] | None = None) -> dict[Key, Tensor]:
        """Returns a new tensor for each key of these steps, in the shape of `index`. A nested key is a tuple."""
        layout = self.reader.layout
        if keys is not None:  # These may be others than a sample's `keys` have asked for.
            layout = self.reader.table.layout
            chosen = {top: keys_under(layout.keys, top) for top in check_keys("keys", keys)}
            for top, below in chosen.items():
                if not below:
                    raise UnknownKey(top, list(layout.keys))
            layout = layout.select(key for below in chosen.values() for key in below)
        return self.reader.table.read(self._held(index), layout)

    def shift(self, index: Any, distance: Any) -> tuple[np.ndarray, np.ndarray]:
        """Moves each step along its episode, as `ReplayBuffer.shift` does. It returns the index, and the distance."""
        serials, distances = check_shift(self._held(index), distance)
        reached, moved = self.reader.shift(self.oldest, serials.ravel(), distances.ravel())
        return reached.reshape(serials.shape), moved.reshape(serials.shape)

    def sequences(self, before: int, length: int) -> dict[Key, Tensor]:
        """Returns the steps `[batch, before + length]` around each start, just as Sequences gives them."""
        if before < 0 or length < 1:
            raise ValueError(f"before must be at least 0 and length at least 1, not {before} and {length}")
        return self.reader.read_sequences(self.oldest, self.starts, self.weights, before, length)

    def _held(self, index: Any) -> np.ndarray:
        serials = as_integers("index", index)
        require_held(serials.ravel(), serials.ravel(), self.oldest, self.reader.table.counters.written)
        return serials


class RowReader:
    """Reads the keys `layout` of a table's rows. Under a unit, it follows their `links`.

    Attributes:
        parts: What the unit has worked out about these keys beforehand, in `Unit.prepare`.
        unwanted: Those of the keys that the unit needs, and the user has not asked for.
    """

    def __init__(self, table: Table, layout: Layout, linked: LinkedRows | None, unwanted: Iterable[Key] = ()) -> None:
        self.table = table
        self.layout = layout
        self.linked: Any = linked
        self.links = _NO_LINKS if linked is None else linked.links
        self.unwanted = list(unwanted)
        self.parts: Any = None
        self.counts = _NO_COUNTS  # If the buffer may hold dead ends, they have 0 here.
        self.rows = SampleReader(table, layout, ADDED_TO_ROWS)
        self._sequences = SampleReader(table, layout, ADDED_TO_SEQUENCES)

    def shift(self, oldest: int, serials: np.ndarray, steps: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Moves each row up to `steps` steps along its episode. It returns the rows reached, and the signed steps."""
        return self.linked.shift(oldest, serials, np.zeros(len(serials), np.int64) + steps)

    def read_sequences(
        self, oldest: int, starts: np.ndarray, weights: np.ndarray, before: int, length: int
    ) -> dict[Key, Tensor]:
        """A sample `[starts, before + length]` of the steps around each start. The padding has reward 0."""
        count, steps = len(starts), before + length
        arguments = self.links, oldest, starts, weights, before, length
        leaves, is_padded = self._sequences.read(sampling.read_sequences, (count, steps), count * steps, arguments)
        if self.layout.device_or_none is not None:
            leaves["mask"] = send(leaves["mask"], self.layout.device)
        if is_padded:
            zero_padding(leaves)
        return leaves

    def windows_on_device(self, oldest: int, starts: np.ndarray, before: int, length: int) -> "DeviceWindows":
        """For links that only order each lane. The device finds where ends and breaks cut each window short."""
        rows = np.empty((len(starts), before + length), np.int64)
        links.windows(self.links, oldest, starts, before, rows, *np.empty((2, *rows.shape), np.bool_))
        serials: Any = send(rows, self.layout.device)
        marks = self.table.read(serials, self.table.layout.select(MARKS.keys))
        is_joined = continues_along(marks, dim=1, distance=1)
        behind = is_joined[:, :before].flip(1).cumprod(1).sum(1, keepdim=True) if before else None
        return DeviceWindows(serials, behind, is_joined[:, before:].cumprod(1).sum(1, keepdim=True))


class DeviceWindows(NamedTuple):
    """The serial numbers `[starts, time]` around each start, and how many steps `[starts, 1]` on each side are real."""

    serials: Any
    behind: Tensor | None  # None if no window reaches back.
    ahead: Tensor


class SampleReader:
    """Makes the keys `layout` and the keys `added`, of which one is `index`, with one allocation and one kernel.

    A kernel of `kernels.sampling` fills the added keys, and gathers the rows too. If the table's rows are not packed,
    or the sample is large enough for several threads, the table reads them afterwards.
    """

    def __init__(self, table: Table, layout: Layout, added: dict[Key, Field]) -> None:
        self._table = table
        self._layout = layout = layout.select(key for key in layout.keys if key not in added)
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
