"""BufferBase: all that ReplayBuffer, Mixer and ShardedBuffer have in common, and the requests that it makes of them."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_keys
from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import CPU, Key, as_arrays, to_tensordict, with_batch_size
from ..core.rows import Rows
from ..core.settings import HasSettings
from ..core.spec import Spec
from . import argument_checks
from .intake import as_batch, one_row

_is_on_host = attrgetter("is_cpu")
Keys = tuple[Key, ...] | None  # The keys that a user has asked for, or None for all.


def check_chosen_keys(name: str, keys: Iterable[Key] | None) -> Keys:
    return None if keys is None else tuple(check_keys(name, keys))


class Lookup(NamedTuple):
    """A request about some rows. Its answer is leaves with one entry for each row, and their `index`.

    For "entries", each row is read as the start of the buffer's unit, and one that is no longer eligible is left out.
    """

    what: Literal["rows", "entries", "shift", "priorities"]
    index: np.ndarray  # type: ignore[assignment]  # Flat, and as the user knows the rows.
    serials: np.ndarray  # As the buffer that is asked knows them.
    keys: Keys = None
    steps: np.ndarray | None = None

    def part(self, places: np.ndarray, serials: np.ndarray) -> "Lookup":
        """The request for one of several buffers. `serials` has the serial number of each row in its own buffer."""
        steps = None if self.steps is None else self.steps[places]
        return self._replace(index=self.index[places], serials=serials[places], steps=steps)


def _add_through_override(buffer: "BufferBase", rows: Rows) -> Any:
    return buffer.add(rows.to_tensordict())


class BufferBase(HasSettings):
    """The base of our buffers. An `index` is a tensor, array, list, range or number, such as a sample's `index`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Has `add_rows` and `add_one` call an `add` that overrides the one which they go with."""
        super().__init_subclass__(**options)
        nearest = next(vars(base) for base in cls.__mro__ if vars(base).keys() & {"add", "add_rows"})
        if "add_rows" not in nearest:
            cls.add_rows = _add_through_override  # type: ignore[assignment]
        if "add_one" not in next(vars(base) for base in cls.__mro__ if vars(base).keys() & {"add", "add_one"}):
            cls.add_one = BufferBase.add_one  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "add":
            vars(self)["add_rows"] = partial(_add_through_override, self)
            vars(self)["add_one"] = partial(BufferBase.add_one, self)

    # What each kind of buffer defines

    def add(self, steps: Any, error: Any = None) -> Any:
        raise NotImplementedError

    def add_rows(self, rows: Rows) -> Any:
        """Adds Rows, as stages do. It is quicker than `add`, but calls an `add` of yours, with a TensorDict."""
        return self.add(rows)

    def add_one(self, row: Mapping[Any, Any] | None = None, /, *, error: Any = None, **values: Any) -> Any:
        """Adds one row that has no batch dimension, as in `add_one(obs=obs, action=1, reward=0.5)`, or a mapping."""
        batch = as_batch(one_row(row, values), self._fb_added_layout())
        return self.add(batch) if error is None else self.add(batch, error)

    def accept(self, spec: Spec) -> dict[int, int]:
        raise NotImplementedError

    @property
    def spec(self) -> Spec:
        raise NotImplementedError

    @property
    def sample_spec(self) -> Spec:
        raise NotImplementedError

    def _fb_added_layout(self) -> Layout | None:
        """That of the rows which `add` takes, or None if no row has fixed it yet."""
        raise NotImplementedError

    def _fb_sample(self, shape: tuple[int, ...], keys: Keys) -> dict[Key, Tensor]:
        """The leaves of a sample `(batch,)` or `(updates, batch)`."""
        raise NotImplementedError

    def _fb_look_up(self, lookup: Lookup) -> dict[Key, Tensor]:
        raise NotImplementedError

    def _fb_starts(self, keys: Keys) -> np.ndarray:
        """The index of each start that is eligible where these keys are read."""
        raise NotImplementedError

    @property
    def _fb_device(self) -> torch.device | None:
        """Where samples go. None stands for the CPU."""
        raise NotImplementedError

    # What follows from that

    @property
    def tasks(self) -> Mapping[int, str]:
        """The text of each `task_index`, which the buffer takes from what it is fed. Checkpoints keep it."""
        return self.spec.tasks or {}

    def _fb_to_batch(self, leaves: dict[Key, Tensor]) -> TensorDictBase:
        """The leaves as a TensorDict on the device of samples, whose batch size is the shape of their `index`."""
        device = self._fb_device
        if device is not None or not all(map(_is_on_host, leaves.values())):
            leaves = to_device(leaves, device or CPU)
        return to_tensordict(leaves, leaves["index"].shape, device)

    def sample(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> TensorDictBase:
        """Draws exactly `batch_size` entries. Each row has its `index`, and an importance `weight`.

        `batch_size` may be `(updates, batch)`, for independent batches in one call. `keys` names the keys to read, each
        with all that is nested below it. What a sample adds, such as `index`, always comes.
        """
        shape = argument_checks.check_batch_shape(batch_size)
        return self._fb_to_batch(self._fb_sample(shape, check_chosen_keys("keys", keys)))

    def sample_numpy(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> dict[str, Any]:
        """Draws a sample as plain nested dicts of numpy arrays. Float dtypes that numpy lacks become float32."""
        shape = argument_checks.check_batch_shape(batch_size)
        return as_arrays(self._fb_sample(shape, check_chosen_keys("keys", keys)))

    def read(self, index: Any, keys: Iterable[Key] | None = None) -> TensorDictBase:
        """The rows as they are stored, in the shape of `index`, with their `index`. It raises for a row that has left.

        `keys` names the keys to read, each with all that is nested below it.
        """
        array = argument_checks.as_integers("index", index)
        leaves = self._fb_look_up(Lookup("rows", array.ravel(), array.ravel(), check_chosen_keys("keys", keys)))
        return self._fb_to_batch(with_batch_size(leaves, array.shape))

    def shift(self, index: Any, steps: Any) -> tuple[Tensor, Tensor]:
        """Moves each row `steps` steps along its episode, backwards if negative, and stops at an end or a break.

        `steps` is a number, or one for each row. It returns the index of the rows reached, and the signed number of
        steps that each has moved. The buffer needs a unit.
        """
        array, distances = argument_checks.check_shift(index, steps)
        leaves = self._fb_look_up(Lookup("shift", array.ravel(), array.ravel(), steps=distances.ravel()))
        result = self._fb_to_batch(with_batch_size(leaves, array.shape))
        return result["index"], result["moved"]

    def priorities(self, index: Any) -> Tensor:
        """The rows' priorities, (|error| + eps)**alpha, as float64 on the CPU. Without any, they are 1."""
        array = argument_checks.as_integers("index", index)
        return self._fb_look_up(Lookup("priorities", array.ravel(), array.ravel()))["priority"].reshape(array.shape)


# Moving a sample to its device.


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(leaves: dict[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
    """The leaves on `device`. Their sources may be overwritten as soon as this returns.

    To CUDA they go through pinned copies on a side stream, so that the host does not wait for the work that
    is queued. Only there is `non_blocking` safe: torch keeps a pinned block until its transfer is done.
    """
    if device == CPU and all(map(_is_on_host, leaves.values())):
        return leaves
    if device.type != "cuda":
        return {key: send(leaf, device) for key, leaf in leaves.items()}
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side):
        sent = {key: leaf.pin_memory().to(device, non_blocking=True) for key, leaf in leaves.items() if leaf.is_cpu}
    main.wait_stream(side)
    for leaf in sent.values():
        leaf.record_stream(main)
    return {key: sent.get(key, leaf).to(device) for key, leaf in leaves.items()}
