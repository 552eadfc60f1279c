"""A second device, "sim", for a torch that has none. Importing this module installs it, for the rest of the process.

Its tensors lie in ordinary memory, and its operators are the CPU's. It refuses to mix devices, as CUDA does, and counts
what would be a kernel, a wait or a blocking copy there. It has no streams and no pinned memory.
"""

import warnings
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
SIM, CPU = torch.device("sim", 0), torch.device("cpu")
aten = torch.ops.aten

counts = Counter()  # Of "operations", "waits", "blocking copies" and "queued copies".
refused_dtypes = set()

VIEWS = ("as_strided", "view", "_reshape_alias", "unfold")
NO_KERNEL = (
    "set_",
    "view_as_",
    "resize",
    "empty",
    "as_strided",
    "_copy_from",
    "_pin_memory",
    "is_set_to",
    "record_stream",
)
NEED_A_VALUE_ON_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "repeat_interleave")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@contextmanager
def without_float64():
    """As on Apple's MPS."""
    refused_dtypes.add(torch.float64)
    try:
        yield
    finally:
        refused_dtypes.clear()


# One block of memory, seen from either device


def is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def call_cpu_kernel(operator, *arguments, **options):
    return operator._op_dk(torch._C.DispatchKey.CPU, *arguments, **options)


def point_at(shell, tensor):
    """Makes `shell` a view of the tensor's memory, on the shell's own device."""
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), shell.device, memory.nbytes())
    alias.keeps_alive = memory
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return call_cpu_kernel(aten.set_.source_Storage_storage_offset, shell, alias, *geometry)


def on_device(tensor):
    if tensor.dtype in refused_dtypes:
        raise TypeError(f"this device has no {tensor.dtype}")
    return point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def on_host(value):
    if isinstance(value, torch.device):
        return CPU
    return point_at(torch.empty(0, dtype=value.dtype, device=CPU), value) if is_here(value) else value


# Memory


def empty(size, dtype=None, memory_format=None, **placement):
    return on_device(torch.empty(size, dtype=dtype, memory_format=memory_format, device=CPU))


def empty_strided(size, stride, dtype=None, **placement):
    return on_device(torch.empty_strided(size, stride, dtype=dtype, device=CPU))


def resize(tensor, size, memory_format=None):
    return tensor if tensor.shape == tuple(size) else point_at(tensor, torch.empty(size, dtype=tensor.dtype))


def copy(source, target, non_blocking=False):
    if is_here(source) and is_here(target):
        counts["operations"] += 1
    elif target.numel():
        counts["queued copies" if non_blocking else "blocking copies"] += 1
    on_host(target).copy_(on_host(source))
    return target


def copy_many(targets, sources, non_blocking=False):
    """CUDA has one kernel for a list of one dtype."""
    require_here("_foreach_copy_", (targets, sources))
    counts["operations"] += len({tensor.dtype for tensor in (*targets, *sources)})
    for target, source in zip(targets, sources, strict=True):
        on_host(target).copy_(on_host(source))


# All other operators


def require_here(name, values):
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor) and value.ndim and not is_here(value):
            raise RuntimeError(f"{name} expected all tensors on one device, but found sim and cpu")


def count_indexing(name, indexed, indices, *rest):
    if not is_here(indexed):
        raise RuntimeError(f"{name} of a tensor on the cpu needs its indices there too")
    fills_with_a_number = bool(rest) and not is_here(rest[0]) and rest[0].numel() == 1
    for index in filter(torch.is_tensor, indices):
        if not is_here(index):
            counts["blocking copies"] += 1
        elif index.dtype is torch.bool and not fills_with_a_number:
            counts["waits"] += 1


def kernel_for(name, operator):
    takes_tensor = [str(parameter.type) == "Tensor" for parameter in operator._schema.arguments]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)

    def kernel(*arguments, **options):
        if name in INDEXING:
            count_indexing(name, *arguments)
        require_here(name, (arguments[2:] if name in INDEXING else arguments, options))
        counts["waits" if name in NEED_A_VALUE_ON_THE_HOST else "operations"] += 1
        if not takes_numbers:  # The dispatcher hands a wrapped number to Python as a plain one.
            arguments = [
                torch.tensor(value) if is_tensor and isinstance(value, int | float) else value
                for value, is_tensor in zip(arguments, takes_tensor)
            ]
        originals = {}  # An operator may return one of its inputs, and may have resized it.

        def lower(value):
            lowered = on_host(value)
            if is_here(value):
                lowered = lowered if value.numel() else torch.empty(value.shape, dtype=value.dtype)
                originals[id(lowered)] = value, lowered
            return lowered

        def lift(value):
            if id(value) in originals:
                original, _ = originals[id(value)]
                return original if original.shape == value.shape else point_at(original, value)
            return on_device(value) if isinstance(value, torch.Tensor) else value

        has_number = "out" in options and any(isinstance(value, int | float) for value in arguments)
        function = operator.overloadpacket if takes_numbers and has_number else operator
        return tree_map(lift, function(*tree_map(lower, arguments), **tree_map(lower, options)))

    return kernel


def install(library):
    own = {"empty.memory_format": empty, "empty_strided": empty_strided, "resize_": resize}
    own |= {"_copy_from": copy, "_foreach_copy_": copy_many}
    for name in VIEWS:
        own[name] = lambda *arguments, name=name: call_cpu_kernel(getattr(aten, name).default, *arguments)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in VIEWS or name.startswith(NO_KERNEL) or has_kernel(full_name, "PrivateUse1"):
            continue
        if has_kernel(full_name, "CPU") or name in ("convolution", "convolution_backward"):
            own.setdefault(overloaded, kernel_for(name, getattr(getattr(aten, name), overload or "default")))
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in own.items():
            library.impl(name, kernel, "PrivateUse1")


class AnyGenerator(type):
    """Stands in for `torch.Generator`, since the device draws with the CPU's."""

    real = torch.Generator

    def __call__(cls, device=None):
        return cls.real()

    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.real)


def to(tensor, *arguments, real_to=torch.Tensor.to, **options):
    """A copy to the host cannot be queued, since that needs pinned memory."""
    if is_here(tensor):
        options.pop("non_blocking", None)
    return real_to(tensor, *arguments, **options)


torch.Tensor.to = to
torch.sim.synchronize = lambda *device: counts.update(["waits"])
install(LIBRARY := torch.library.Library("aten", "IMPL"))
torch.Generator = AnyGenerator("Generator", (), {})
