"""Batches: an endless source of samples from a buffer."""

from collections.abc import Iterable

from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.leaves import Key
from ..core.pipe import Pipe, derived
from ..core.settings import Setting
from ..core.spec import Spec
from ..replay.base import check_chosen_keys
from ..replay.protocol import Buffer, check_buffer, sample_from
from .store import sample_spec


class Batches(Pipe):
    """An endless source of samples from `buffer`. Asking for a batch raises an error while the buffer cannot sample.

    `keys` names the keys to read, as in `ReplayBuffer.sample`.
    """

    buffer = Setting(lambda name, buffer: check_buffer(buffer), shown=True)
    batch_size = Setting(check_int, shown=True, saved=True)
    keys = Setting(check_chosen_keys)

    def __init__(self, buffer: Buffer, batch_size: int, *, keys: Iterable[Key] | None = None) -> None:
        super().__init__()
        self.buffer, self.batch_size, self.keys = buffer, batch_size, keys

    @derived
    def spec(self) -> Spec:
        return sample_spec(self.buffer)

    def next(self) -> TensorDictBase:
        return sample_from(self.buffer, self.batch_size, self.keys)
