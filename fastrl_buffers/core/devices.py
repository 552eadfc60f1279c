"""Working with a device such as a GPU, without making the host wait for it."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .dtypes import SIGNED_DTYPES
from .private_apis import copy_together
from .ragged import Ragged

_CPU = torch.device("cpu")
_NOTES_PER_READ = 100


def as_signed(leaf: Tensor) -> Tensor:
    """Returns a view in which uint16 and wider are signed. torch cannot index those dtypes on every device."""
    return leaf.view(SIGNED_DTYPES[leaf.dtype]) if leaf.dtype in SIGNED_DTYPES and type(leaf) is not Ragged else leaf


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns the values as a tensor on the device. The host does not wait, and may overwrite them at once."""
    tensor = _as_tensor(values)
    if device == _CPU and tensor.is_cpu:
        return tensor
    if type(tensor) is Ragged:
        return tensor.map_values(lambda own: send(own, device))
    if not tensor.is_cpu or device.type in ("cpu", "mps"):  # MPS does not keep the source of a copy alive.
        return tensor.to(device)
    # A copy from ordinary memory waits for the work that is queued. torch keeps a pinned one until it has arrived.
    staged = torch.empty_like(tensor, pin_memory=device.type == "cuda").copy_(tensor)
    return staged.to(device, non_blocking=True)


def as_bytes(tensors: Iterable[Tensor]) -> Tensor:
    """Returns a copy of the tensors' bytes, one after the other. That is one operation on their device."""
    return torch.cat([tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors])


def from_bytes(data: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `as_bytes`, for tensors with the dtypes and shapes of those in `like`."""
    parts = data.split([tensor.nbytes for tensor in like])
    return [part.clone().view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, like)]


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns tensors of one device on the host, for which it waits once."""
    return from_bytes(as_bytes(tensors).cpu(), tensors)


def copy_into(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copies each source into a target of its shape, dtype and device. On CUDA that is one kernel for each dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources):
        own_targets, own_sources = by_dtype.setdefault(target.dtype, ([], []))
        own_targets.append(as_signed(target))
        own_sources.append(as_signed(source))
    for own_targets, own_sources in by_dtype.values():
        copy_together(own_targets, own_sources)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's MPS has no float64."""
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def fit_floats(tensor: Tensor, device: torch.device) -> Tensor:
    """Turns float64 into float32 if the device lacks it. The tensor stays where it is."""
    return tensor.to(widest_float(device)) if tensor.dtype is torch.float64 else tensor


def send_floats(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """As `send`, but float64 becomes float32 for a device that lacks it."""
    return send(fit_floats(_as_tensor(values), device), device)


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    if type(values) is np.ndarray and values.flags.carray:
        return torch.from_numpy(values)
    return values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))


def is_recorded(tensor: Tensor) -> bool:
    """Whether torch is compiling, tracing or differentiating what is done to the tensor, and so must see that."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.overrides.has_torch_function_unary(tensor):
        return True
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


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
