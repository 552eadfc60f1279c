"""Batches: an endless source of samples from a buffer."""

from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.pipe import Pipe
from ..core.setting_property import Setting
from ..replay.protocol import Buffer, check_buffer


class Batches(Pipe):
    """An endless source of samples from `buffer`. Asking for a batch raises an error while the buffer cannot sample."""

    _fb_shown = ("buffer", "_batch_size")

    def __init__(self, buffer: Buffer, batch_size: int) -> None:
        super().__init__()
        self.buffer = check_buffer(buffer)
        self._batch_size = check_int("batch_size", batch_size)

    batch_size = Setting("_batch_size", check_int)

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size}

    def next(self) -> TensorDictBase:
        return self.buffer.sample(self._batch_size)
