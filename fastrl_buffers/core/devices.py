"""Working with a device such as a GPU, without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor

from .layout import as_tensor

_NOTES_PER_READ = 100


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns the values as a tensor on the device. The host does not wait, and may overwrite them at once."""
    tensor = as_tensor("values", values)
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    # A copy from ordinary memory waits for the work that is queued. torch keeps its own copy until it has arrived.
    return (tensor.pin_memory() if device.type == "cuda" else tensor.clone()).to(device, non_blocking=True)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's MPS has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


class LateAlarm:
    """Reports a condition that was found on a device: on CUDA once that has been computed, and else every 100 notes."""

    def __init__(self) -> None:
        self._flag: Tensor | None = None
        self._notes = 0
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None  # Of `_flag`, on its way to the host.

    def note(self, condition: Tensor) -> None:
        self._flag = condition if self._flag is None else self._flag | condition.to(self._flag.device)
        self._notes += 1
        if condition.is_cuda and self._copy is None:
            copy = self._flag.to("cpu", non_blocking=True)
            self._copy = copy, torch.cuda.current_stream(condition.device).record_event()

    def has_gone_off(self, *, wait: bool = False) -> bool:
        """Whether a condition was true, as far as that is known by now. It is reported once."""
        if self._flag is None:
            return False
        if wait or self._flag.is_cpu or (not self._flag.is_cuda and self._notes >= _NOTES_PER_READ):
            has_gone_off, self._flag, self._notes, self._copy = bool(self._flag), None, 0, None
            return has_gone_off
        if self._copy is None or not self._copy[1].query():
            return False
        has_gone_off, self._copy = bool(self._copy[0]), None
        if has_gone_off:
            self._flag = None
        return has_gone_off

    def __reduce__(self) -> tuple[type["LateAlarm"], tuple[()]]:
        """An event cannot be copied, and the original still reports what it has noted."""
        return LateAlarm, ()
