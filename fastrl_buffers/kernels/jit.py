"""The one way in which kernels are compiled."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, get_args

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from ..system.interrupts import signals_deferred

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles `function` on its first call. It releases the GIL, and Ctrl-C cannot stop it halfway.

    numba's cache does not notice changes to other files, so a kernel calls only kernels of its own.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    if compiled is not function:  # NUMBA_DISABLE_JIT leaves it as it is.
        _guard_compilation(compiled)
    return _interruptible(compiled) if np.ndarray in get_args(function.__annotations__["return"]) else compiled


def _guard_compilation(dispatcher: Any) -> None:
    """The one use of the private parts of numba's dispatcher. A call that is already compiled meets none of them.

    Signals wait for a compilation to end, and `torch.compile` does not trace it.
    """
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder is writable.
        dispatcher._cache = _OptionalCache(dispatcher.py_func)
    dispatcher._compile_for_args = torch.compiler.disable(signals_deferred()(dispatcher._compile_for_args))
    dispatcher.typeof_pyval = torch.compiler.disable(dispatcher.typeof_pyval)


class _OptionalCache(FunctionCache):
    """numba's cache of one kernel, which does without its files if they are damaged or the disk is full."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling raises errors of many kinds.
            self._discard()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:
            self._discard()

    def _discard(self) -> None:
        """numba writes its index first, so that may now point to the code of an older version of the kernel."""
        with suppress(OSError):
            os.remove(self._cache_file._index_path)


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
