"""The settings that torch keeps for each thread, and that a thread which works for another must take over."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


def current_stream() -> torch.cuda.Stream | None:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


class ThreadSettings(NamedTuple):
    stream: torch.cuda.Stream | None  # None until CUDA is in use.
    autocast: list[tuple[str, torch.dtype]]  # For each kind of device on which it is enabled.

    @classmethod
    def current(cls) -> Self:
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(current_stream(), [(kind, torch.get_autocast_dtype(kind)) for kind in enabled])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.stream is None and not self.autocast:
            return function(*arguments)
        with ExitStack() as entered:
            if self.stream is not None:
                entered.enter_context(torch.cuda.stream(self.stream))
            for kind, dtype in self.autocast:
                entered.enter_context(torch.autocast(kind, dtype))
            return function(*arguments)

    def wait_for(self, earlier: "ThreadSettings") -> None:
        """Makes work under these settings come after what was queued under the `earlier` ones."""
        if self.stream is not None:
            self.stream.wait_stream(earlier.stream or torch.cuda.default_stream(self.stream.device))
