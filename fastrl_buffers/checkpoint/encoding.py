"""Nested Python values as JSON and plain arrays. Only the types named here are ever built from a file.

What JSON has stays as it is. Anything else is an object whose "$" names its kind.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ..core.checks import check_device
from ..core.layout import as_tensor, dtype_name, dtype_named
from .folder import Checkpoint, Draft

MAX_DEPTH = 200
_INLINE = 4096  # Up to this many bytes, an array lies in the JSON and not in a file of its own.
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_KINDS: dict[type, str] = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "path": Path}
_FROM_TEXT |= {"dtype": dtype_named, "device": torch.device}


def encode(value: Any, draft: Draft, name: str, depth: int = 0) -> Any:
    """`name` says where the value lies, for an error."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"{name:.80}... is nested more than {MAX_DEPTH} deep, or holds itself; flatten it")

    def inner(part: Any, key: Any) -> Any:
        return encode(part, draft, f"{name}[{key!r}]", depth + 1)

    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: inner(part, key) for key, part in value.items()}
    if kind in (list, deque, *_SEQUENCES.values()):
        items = [inner(part, i) for i, part in enumerate(value)]
        if kind is deque:
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return items if kind is list else {"$": _KINDS[kind], "items": items}
    if isinstance(value, TensorDictBase):
        device = value.device and str(value.device)
        described: dict[str, Any] = {"size": [*value.batch_size], "device": device, "names": [*value.names]}
        return {"$": "tensordict"} | described | {"leaves": inner(dict(value.items()), ...)}
    if isinstance(value, dict):
        pairs = [[inner(key, key), inner(part, key)] for key, part in value.items()]
        attributes = {"attributes": inner(vars(value), ...)} if kind is OrderedDict else {}  # A module's versions.
        return {"$": _KINDS.get(kind, "dict"), "items": pairs} | attributes
    if isinstance(value, Tensor):
        if value.is_meta:
            raise TypeError(f"{name} is on the meta device and has no data; leave it out")
        tensor = as_tensor(name, value)
        described = {"dtype": dtype_name(tensor.dtype), "shape": [*tensor.shape], "device": str(tensor.device)}
        flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
        return {"$": "tensor"} | described | _stored(flat.view(torch.uint8).numpy(), draft)
    if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        described = {"dtype": inner(dtype_to_descr(value.dtype), ...), "shape": [*value.shape]}
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else np.empty(0, np.uint8)
        return {"$": "scalar" if isinstance(value, np.generic) else "array"} | described | _stored(data, draft)
    if kind is bytes:
        return {"$": "bytes"} | _stored(np.frombuffer(value, np.uint8), draft)
    if kind is torch.dtype:
        return {"$": "dtype", "text": dtype_name(value)}
    if kind in (float, complex, torch.device) or isinstance(value, PurePath):
        return {"$": "path" if isinstance(value, PurePath) else kind.__name__, "text": str(value)}
    remedy = "pass its state_dict()" if hasattr(value, "state_dict") else "convert it"
    remedy = "pass its bit_generator.state" if isinstance(value, np.random.Generator) else remedy
    raise TypeError(
        f"{name} is a {kind.__name__}, but a checkpoint holds only numbers, text, bytes, tensors and arrays of "
        f"numbers, in dicts, lists and tuples; {remedy}"
    )


def _stored(data: np.ndarray, draft: Draft) -> dict[str, str]:
    return {"file": draft.put(data)} if len(data) > _INLINE else {"base64": base64.b64encode(data.data).decode()}


def _device(name: str | None) -> torch.device | None:
    """What was on a device that is not here stays on the host."""
    try:
        return name and (check_device(name) or torch.device("cpu"))  # type: ignore[return-value]
    except ValueError:
        return torch.device("cpu")


def decode(node: Any, checkpoint: Checkpoint) -> Any:
    if isinstance(node, list):
        return [decode(part, checkpoint) for part in node]
    if not isinstance(node, Mapping):
        return node
    node = {key: decode(part, checkpoint) for key, part in node.items()}
    if (kind := node.get("$")) is None:
        return node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](node["items"])
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(node["items"]))
        if kind == "ordered":
            vars(mapping).update(node["attributes"])
        return mapping
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](node["text"])
    if kind == "deque":
        return deque(node["items"], node["maxlen"])
    if kind == "tensordict":
        names = node["names"] if any(node["names"]) else None
        return TensorDict(node["leaves"], node["size"], _device(node["device"]), names)
    if kind not in ("bytes", "tensor", "array", "scalar"):
        raise ValueError(f"it has a value of the unknown kind {kind!r}")
    if "file" in node:
        data = checkpoint.read(node["file"])
    else:
        data = np.frombuffer(base64.b64decode(node["base64"]), np.uint8).copy()
    if kind == "bytes":
        return data.tobytes()
    if kind == "tensor":
        dtype = dtype_named(node["dtype"])
        flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
        return flat.view(node["shape"]).to(_device(node["device"]))
    numpy_dtype = descr_to_dtype(node["dtype"])
    if numpy_dtype.hasobject or math.prod(node["shape"]) * numpy_dtype.itemsize != len(data):
        raise ValueError(f"an array of {numpy_dtype} and the shape {node['shape']} is given {len(data)} bytes")
    array = np.ndarray(node["shape"], numpy_dtype, data)
    return array[()] if kind == "scalar" else array
