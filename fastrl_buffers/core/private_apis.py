"""Every use of a private API of torch, tensordict, torchdata or lz4.

torch's guards and allocator decide which tensors the kernels copy by address, so a change in them could corrupt
memory, and our version range admits versions of torch that do not exist yet. Each is therefore probed once, at first
use. If it is missing or fails the probe, slower public calls take its place.
"""

import ctypes
import multiprocessing.util
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import accumulate, starmap
from operator import attrgetter, mul
from threading import Thread, current_thread
from typing import Any

import lz4.block
import torch
from tensordict import TensorDict
from torch import Tensor
from torchdata.nodes import BaseNode

Matcher = Callable[..., bool]
Allocator = Callable[[], list[Tensor]]
TensorSpec = tuple[tuple[int, ...], torch.dtype]  # A shape and a dtype.


# tensordict. These two are aliases, not wrappers, since they run at every step.

# Builds a TensorDict without the public constructor's checks, which take ten times as long.
unchecked_tensordict = TensorDict._new_unsafe  # noqa: SLF001
# Returns the dict in which a TensorDict keeps its entries. Compared with `items()`, it saves a tenth of an `add`.
inner_dict = attrgetter("_tensordict")


def _from_attributes(entries: Any, batch_size: torch.Size) -> TensorDict:
    built = _new_object(TensorDict)
    built.__dict__ = {"_device": None, "_tensordict": entries, "_batch_size": batch_size, "_td_dim_names": None}
    return built


def _from_constructor(entries: Any, batch_size: torch.Size) -> TensorDict:
    built = unchecked_tensordict({}, batch_size)
    built._tensordict = entries  # noqa: SLF001
    return built


def _quickest_builder() -> Callable[[Any, torch.Size], TensorDict]:
    """To set a TensorDict's attributes is quicker, if tensordict sets just those."""
    example: Any = {"key": 1}, torch.Size([2])
    is_same = vars(_from_constructor(*example)) == vars(_from_attributes(*example))
    return _from_attributes if is_same else _from_constructor


_new_object = object.__new__
# Builds a TensorDict without a device, which takes over a mapping of names to tensors and TensorDicts as its own.
tensordict_around = _quickest_builder()


# torch's grad mode. The public `torch.set_grad_enabled` builds an object, and takes ten times as long.

set_grad_enabled: Callable[[bool], object] = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)  # noqa: SLF001


# torch's tensor subclasses


def tensor_without_data(cls: type, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns a tensor of a subclass that has no memory, and answers all of torch's functions itself."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # noqa: SLF001


def call_on_tensor_itself(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls one of torch's functions, and does not let a subclass among the arguments answer it."""
    with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
        return function(*arguments, **keywords)


# torch's tensor guards


def tensor_matcher(examples: list[Tensor]) -> Matcher:
    """Returns a function that says whether its arguments match `examples`, which are plain dense tensors.

    A tensor matches if it has the same class, dtype, device, shape, strides, `requires_grad`, and conjugate and
    negative flags. torch's guards check that seven times faster than Python does.
    """
    return _private_matcher(examples) if _guards_work() else _public_matcher(examples)


def _guards_module() -> Any:
    return torch._C._dynamo.guards  # noqa: SLF001


def _private_matcher(examples: list[Tensor]) -> Matcher:
    return _guards_module().TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _public_matcher(examples: list[Tensor]) -> Matcher:
    expected = [*map(_properties, examples)]
    return lambda *values: [*map(_properties, values)] == expected


def _properties(value: object) -> tuple[object, ...] | None:
    """Returns all that a matcher compares, or None for anything but a plain dense tensor."""
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return None
    return value.dtype, value.device, value.shape, value.stride(), value.requires_grad, value.is_conj(), value.is_neg()


class _TensorSubclass(Tensor):
    """A subclass for the probe, which the guards must tell from a plain tensor."""


@cache
def _guards_work() -> bool:
    """Probes whether the guards accept an equal tensor, and reject one that differs in any single property."""

    def new(rows: int = 3, dtype: torch.dtype = torch.complex64, device: str = "cpu", **options: Any) -> Tensor:
        return torch.empty(rows, 3, dtype=dtype, device=device, **options)

    try:
        matches = _private_matcher([new(), new().imag])
        mismatches = [
            (new(dtype=torch.float64), new().imag),
            (new(rows=2), new().imag),
            (new().T, new().imag),
            (new(device="meta"), new().imag),
            (new().as_subclass(_TensorSubclass), new().imag),
            (new(requires_grad=True), new().imag),
            (new().conj(), new().imag),
            (new(), new().conj().imag),  # The imaginary part of a conjugate has the negative flag.
            (new(), None),
        ]
        return bool(matches(new(), new().imag)) and not any(starmap(matches, mismatches))
    except Exception:  # The API is gone, or takes other arguments.
        return False


# torch's allocator for compiled code


def cpu_allocator(specs: list[TensorSpec]) -> Allocator:
    """Returns a function that makes an uninitialised, contiguous CPU tensor for each shape and dtype in `specs`.

    The allocator of torch's compiled code takes a quarter of the time of `torch.empty`.
    """
    return _private_allocator(specs) if _allocator_works() else _public_allocator(specs)


def _private_allocator(specs: list[TensorSpec]) -> Allocator:
    empty_strided = _guards_module()._empty_strided_cpu  # noqa: SLF001
    arguments = [(shape, _contiguous_strides(shape), dtype) for shape, dtype in specs]
    return lambda: [*starmap(empty_strided, arguments)]


def _public_allocator(specs: list[TensorSpec]) -> Allocator:
    return lambda: [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in specs]


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns for each dimension the product of the sizes after it."""
    return (*accumulate(shape[:0:-1], mul, initial=1),)[::-1] if shape else ()


@cache
def _allocator_works() -> bool:
    """Probes whether the allocator returns the tensors that were asked for, each in memory of its own."""
    specs: list[TensorSpec] = [((5,), torch.bool), ((2, 3, 4), torch.float32), ((), torch.int64)]
    try:
        allocate = _private_allocator(specs)
        tensors = allocate() + allocate()
        return (
            _public_matcher(_public_allocator(specs * 2)())(*tensors)
            and all(tensor.storage_offset() == 0 for tensor in tensors)
            and all(tensor.untyped_storage().nbytes() >= tensor.nbytes for tensor in tensors)
            and len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
        )
    except Exception:  # The API is gone, or takes other arguments.
        return False


# torch's copy of many tensors, and its count of writes


def copy_together(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, in one call. torch's own optimisers rely on it."""
    torch._foreach_copy_(targets, sources)


def writes_to(tensor: torch.Tensor) -> int:
    """A count that rises when the tensor is changed in place. torch keeps none for tensors of inference mode."""
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001


# dynamo's list of files to skip

# The other parts stay traceable, since a loss may call `combine` or `to_torchrl` under `fullgraph=True`.
_UNTRACED_PARTS = (
    "kernels",
    "core.private_apis",
    "core.steps",
    "core.rows",
    "core.ragged",
    "storage",
    "envs",
    "replay",
    "stages",
    "datasets",
    "diagnostics",
)


def _hide_from_torch_compile() -> None:
    """Makes `torch.compile` run the probes, and the parts of the package that call kernels, without tracing them.

    It would trace their numpy calls as torch's. The public `torch.compiler.disable` would slow down every call.
    """
    package = __name__.partition(".")[0]
    with suppress(ImportError, AttributeError):  # Without the list, only calls inside `torch.compile` are at risk.
        from torch._dynamo import trace_rules  # tensordict imports it anyway.

        for part in _UNTRACED_PARTS:
            trace_rules.add(f"{package}.{part}")


_hide_from_torch_compile()


# torchdata's threads


def stop_threads(node: object) -> None:
    """Ends the threads of torchdata's Prefetcher, PinMemory or ParallelMapper, which have no `close`.

    Any other foreign node is left alone.
    """
    while isinstance(node, BaseNode):
        node = getattr(node, "_it", None)
        if node is not None and hasattr(node, "_shutdown"):
            node._shutdown()  # noqa: SLF001
            # The shutdown waits only half a second for a step that is under way.
            for thread in vars(node).values():
                if isinstance(thread, Thread) and thread.is_alive():
                    thread.join()


def dataset_of(loader: Any) -> Any:
    """Returns the dataset that a DataLoader was given. It keeps a DataPipe inside a wrapper of its own."""
    is_wrapped = type(loader.dataset).__name__.endswith("DataPipeSerializationWrapper")
    return loader.dataset._datapipe if is_wrapped else loader.dataset  # noqa: SLF001


def in_torchdata_thread() -> bool:
    """Whether this is the thread in which a Prefetcher, PinMemory or ParallelMapper reads ahead."""
    target = getattr(current_thread(), "_target", None)
    return target is not None and str(getattr(target, "__module__", "")).startswith("torchdata.")


# lz4

_CODEC_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


@cache
def lz4_functions() -> tuple[int, int]:
    """Returns the addresses of the C functions `LZ4_compress_default` and `LZ4_decompress_safe`, for kernels to call.

    The lz4 package's extension exports them, except on Windows. There, callbacks to its public functions stand in.
    """
    try:
        library = ctypes.CDLL(import_module("lz4.block._block").__file__)
        functions = library.LZ4_compress_default, library.LZ4_decompress_safe
    except (ImportError, OSError, AttributeError):
        functions = _compress_in_python, _decompress_in_python  # type: ignore[assignment]
    compress, decompress = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return compress, decompress


@_CODEC_FUNCTION
def _compress_in_python(source: int, target: int, source_size: int, room: int) -> int:
    data = lz4.block.compress(ctypes.string_at(source, source_size), store_size=False)
    if len(data) > room:
        return 0
    ctypes.memmove(target, data, len(data))
    return len(data)


@_CODEC_FUNCTION
def _decompress_in_python(source: int, target: int, source_size: int, room: int) -> int:
    try:
        data = lz4.block.decompress(ctypes.string_at(source, source_size), room)
    except lz4.block.LZ4BlockError:
        return -1
    ctypes.memmove(target, data, len(data))
    return len(data)


def call_with_each_info(vector_env: Any, repair: Callable[[Any], Any], call: Callable[[], Any]) -> Any:
    """Makes a call in which gymnasium's sync or async vector env merges `repair(info)` of each single env's info."""
    attributes = vars(vector_env)

    def add_info(merged: Any, info: Any, lane: int) -> Any:
        del attributes["_add_info"]  # The method calls itself for nested entries.
        merged = vector_env._add_info(merged, repair(info), lane)  # noqa: SLF001
        attributes["_add_info"] = add_info
        return merged

    try:
        attributes["_add_info"] = add_info
        return call()
    finally:
        attributes.pop("_add_info", None)


def finalizer(owner: object, function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    """Returns a call of the function that runs once: when called, when `owner` is collected, or at exit.

    It never runs in a fork. This is the one use of multiprocessing's undocumented `Finalize`. Unlike `atexit`, that is
    sure to run before multiprocessing waits without limit for its children, and also runs in those children.
    """
    return multiprocessing.util.Finalize(owner, function, arguments, exitpriority=10)
