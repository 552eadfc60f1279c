"""The decorators that compile kernels with numba. Every use of numba's private API is here."""

import ctypes
import gc
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.pythonapi import PythonAPI
from numba.core.registry import CPUDispatcher
from numba.core.types.misc import unliteral
from numba.extending import intrinsic

from ..system.interrupts import signals_deferred

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _symbol_for(value: type | None) -> str:
    name = f"fastrl_buffers_{getattr(value, '__name__', value)}"
    binding.add_symbol(name, id(value))
    return name


_NDARRAY = _symbol_for(np.ndarray)


def kernel(function: F) -> F:
    """Compiles `function` on its first call. It releases the GIL, and Ctrl-C cannot stop it halfway."""
    return _Kernel(function, nogil=True)


def kernel_with_gil(function: F) -> F:
    """As `kernel`, for one that reads Python's objects. No other thread runs meanwhile."""
    return _Kernel(function, nogil=False)


def inlined(function: F) -> F:
    """Compiles a helper of kernels into each place that calls it."""
    return _Helper(function, forceinline=True)


class _Kernel(CPUDispatcher):
    """A function that Python calls. A call to code that is already compiled passes through none of these methods."""

    _cache: Any

    def __init__(self, function: Callable[..., Any], nogil: bool) -> None:
        super().__init__(function, targetoptions=_OPTIONS | {"nogil": nogil}, pipeline_class=_KernelCompiler)

    def compile(self, signature: Any) -> Any:
        """The cache is opened only now, since to find a folder for each kernel would slow down the import."""
        if not isinstance(self._cache, _OptionalCache):
            with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder is writable.
                self._cache = _OptionalCache(self.py_func)
        return super().compile(signature)

    @cached_property
    def _as_helper(self) -> "_Helper":
        return _Helper(self.py_func)

    @property
    def _numba_type_(self) -> Any:
        """What another kernel calls in its place."""
        return self._as_helper._numba_type_

    @torch.compiler.disable
    def typeof_pyval(self, value: Any) -> Any:
        return super().typeof_pyval(value)

    @torch.compiler.disable
    def _compile_for_args(self, *arguments: Any) -> Any:
        """The garbage collector rests meanwhile, since it would walk all of torch's objects again and again."""
        was_collecting = gc.isenabled()
        with signals_deferred():
            gc.disable()
            try:
                return _call_with_room_for_frames(super()._compile_for_args, *arguments)
            finally:
                if was_collecting:
                    gc.enable()


def _call_with_room_for_frames(function: Callable[..., Any], *arguments: Any) -> Any:
    """CPython keeps frames in chunks of 16 kB, which it maps and unmaps whenever a call crosses the end of one.

    numba's calls do so 100,000 times. This frame is just over 1 MB, so it gets a chunk of 2 MB, which holds them all.
    """
    return function(*arguments)


_call_with_room_for_frames.__code__ = _call_with_room_for_frames.__code__.replace(co_stacksize=1 << 17)


class _KernelCompiler(Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.targetctx.create_cpython_wrapper = partial(_create_entry, self.state.targetctx)
        self.state.library = _KernelCode(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()


class _KernelCode(JITCodeLibrary):
    """A kernel's code. It is optimised once, as a whole. numba's two earlier passes would gain it nothing."""

    def add_linking_library(self, library: Any) -> None:
        """It takes in each helper once, and also those that its helpers call."""
        if library not in self._linking_libraries:
            super().add_linking_library(library)
            for helper in library.calls if isinstance(library, _HelperCode) else ():
                self.add_linking_library(helper)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout  # noqa: SLF001

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()  # noqa: SLF001
        manager.run(self._final_module, builder)


def _create_entry(context: Any, library: Any, function: Any, *arguments: Any, **options: Any) -> None:
    """Writes the code through which Python calls a kernel."""
    results = getattr(function.restype, "types", [function.restype])  # Those of a tuple.
    # Only if it returns an array can a view of an argument outlive the call. Otherwise none needs to be given an owner.
    needs_owners = not all(
        result == types.none or isinstance(result, types.Number | types.Boolean) for result in results
    )
    entry: Any = context.subtarget(enable_nrt=needs_owners, get_python_api=lambda builder: _Entry(entry, builder))
    type(context).create_cpython_wrapper(entry, library, function, *arguments, **options)


class _Entry(PythonAPI):
    """numba unpickles the class of each array that it returns. That is slow, and turns a Ctrl-C into a SystemError."""

    def serialize_object(self, value: Any) -> Any:
        return value if value is np.ndarray else super().serialize_object(value)

    def unserialize(self, serialized: Any) -> Any:
        if serialized is np.ndarray:
            return self.context.get_c_value(self.builder, cgutils.int8_t, _NDARRAY)
        return super().unserialize(serialized)


class _Helper(CPUDispatcher):
    """A function that only kernels call, and that therefore needs no entry from Python."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        options |= _OPTIONS | {"no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=_HelperCompiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """numba would compile it once more for each constant that it is called with."""
        return super().get_call_template([*map(unliteral, arguments)], keywords)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"only a kernel can call {self.py_func.__name__}")


class _HelperCompiler(Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _HelperCode(self.state.targetctx.codegen(), "helper")


class _HelperCode(JITCodeLibrary):
    """A helper's code. It is optimised and made into machine code only as a part of each kernel that calls it."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)
    calls: tuple[Any, ...] = ()  # The code of the functions that it calls.

    def add_linking_library(self, library: Any) -> None:
        self.calls += (library,)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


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


def c_function(function: Any, arguments: int, returns_float: bool = False) -> Any:
    """Lets kernels call a function of ctypes, whose arguments are pointers or 64-bit integers."""
    name = f"fastrl_buffers_{function.__name__}"
    binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(name, (types.float64 if returns_float else types.int64)(*[types.int64] * arguments))


def address_constant(value: type | None) -> Any:
    """Returns a function that gives kernels the `id` of a class or of None. Cached code is linked to it when loaded."""
    name = _symbol_for(value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.get_c_value(builder, cgutils.int8_t, name), cgutils.intp_t)

    return intrinsic(lambda typing: (types.int64(), emit))
