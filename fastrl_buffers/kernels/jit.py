"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles `function` on its first call. It releases the GIL, and Ctrl-C cannot stop it halfway.

    numba's cache does not notice changes to other files, so a kernel calls only kernels of its own.
    """
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder is writable.
        return numba.njit(nogil=True, error_model="numpy")(function)
