"""Batches: an endless source of samples from a buffer."""

from collections.abc import Iterable
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.layout import Key
from ..core.pipe import Pipe
from ..core.setting_property import Setting
from ..replay.lookups import Keys, check_chosen_keys
from ..replay.protocol import Buffer, check_buffer, sample_from


class Batches(Pipe):
    """An endless source of samples from `buffer`. Asking for a batch raises an error while the buffer cannot sample.

    `keys` names the keys to read, as in `ReplayBuffer.sample`.
    """

    _fb_shown = ("buffer", "_batch_size")
    _fb_keys: Keys = None

    def __init__(self, buffer: Buffer, batch_size: int, *, keys: Iterable[Key] | None = None) -> None:
        super().__init__()
        self.buffer = check_buffer(buffer)
        self._batch_size = check_int("batch_size", batch_size)
        self._fb_keys = check_chosen_keys("keys", keys)

    batch_size = Setting("_batch_size", check_int)
    keys = Setting("_fb_keys", check_chosen_keys)

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size}

    def next(self) -> TensorDictBase:
        return sample_from(self.buffer, self._batch_size, self._fb_keys)
