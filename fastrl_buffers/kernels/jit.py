"""The decorators that compile kernels with numba. Every use of numba's private API is here."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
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
    """Compiles `function` on its first call. It releases the GIL, and Ctrl-C cannot stop it halfway."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    if compiled is not function:  # NUMBA_DISABLE_JIT leaves it as it is.
        _guard_compilation(compiled)
    returns_tuple_of_arrays = np.ndarray in get_args(function.__annotations__["return"])
    return _interruptible(compiled) if returns_tuple_of_arrays else compiled


def _guard_compilation(dispatcher: Any) -> None:
    """Caches a kernel's code on disk, defers signals while it compiles, and hides its compilation from `torch.compile`.

    It patches private parts of numba's dispatcher. A call to code that is already compiled passes through none of them.
    """
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder is writable.
        dispatcher._cache = _OptionalCache(dispatcher.py_func)  # noqa: SLF001
    compile_for_args = signals_deferred()(dispatcher._compile_for_args)  # noqa: SLF001
    dispatcher._compile_for_args = torch.compiler.disable(compile_for_args)  # noqa: SLF001
    dispatcher.typeof_pyval = torch.compiler.disable(dispatcher.typeof_pyval)


class _OptionalCache(FunctionCache):
    """numba's disk cache for one kernel, changed so that a damaged file or a full disk costs only a compilation.

    numba watches only the kernel's own file. Kernels call those of other files, so this cache watches them all.
    """

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return *super()._index_key(signature, codegen), _checksum_of_kernels()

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
        """Deletes the cache's index. numba writes it before the code, so it may point to an older version's code."""
        with suppress(OSError):
            os.remove(self._cache_file._index_path)  # noqa: SLF001


@cache
def _checksum_of_kernels() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _interruptible(compiled: Callable[..., Any]) -> Any:
    """Wraps a kernel so that a Ctrl-C is raised as itself.

    If one comes while numba builds a tuple of arrays to return, numba reports it as a SystemError.
    """

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    call.compiled = compiled  # type: ignore[attr-defined]
    return call


def for_kernels(function: F) -> F:
    """Returns a kernel in the form in which another kernel can call it."""
    return getattr(function, "compiled", function)


def inlined(function: F) -> F:
    """Compiles a helper of kernels into each place that calls it."""
    return numba.njit(forceinline=True, error_model="numpy")(function)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """`prefetch(address)` starts to load a cache line. It is only a hint, so any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        function_type = ir.FunctionType(
            ir.VoidType(), [pointer.type, cgutils.int32_t, cgutils.int32_t, cgutils.int32_t]
        )
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        for_reading, keep_in_all_caches, is_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [pointer, for_reading, keep_in_all_caches, is_data])
        return context.get_dummy_value()

    return numba.void(numba.int64), emit
