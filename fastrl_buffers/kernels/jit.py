"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles `function` on its first call. It releases the GIL, and Ctrl-C cannot stop it halfway.

    numba's cache does not notice changes to other files, so a kernel calls only kernels of its own.
    """
    try:
        compiled = numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder is writable.
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return _interruptible(compiled) if np.ndarray in get_args(function.__annotations__["return"]) else compiled


def _interruptible(compiled: Any) -> Any:
    """numba reports a Ctrl-C that comes while it builds a tuple of arrays as a SystemError. This undoes that."""

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    return call


def inlined(function: F) -> F:
    """A part of a kernel, which is compiled into each place that calls it."""
    return numba.njit(forceinline=True, error_model="numpy")(function)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """`prefetch(address)` starts to load a cache line. It is only a hint, so any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return numba.void(numba.int64), emit
