"""Finds the calls that are under way in this thread."""

from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any


def calls_to(functions: Sequence[Callable[..., Any]], frame: FrameType | None) -> Iterator[dict[str, Any]]:
    """The local variables of each call to these functions, from this frame outwards.

    The stack tells for certain which call a signal handler has interrupted, whereas a Ctrl-C could leave a flag set.
    """
    codes = [function.__code__ for function in functions]
    while frame is not None:
        if any(frame.f_code is code for code in codes):
            yield frame.f_locals
        frame = frame.f_back
