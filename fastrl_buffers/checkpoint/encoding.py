"""Converts nested Python values to JSON and plain arrays, and back. A load builds only the types named here.

Values that JSON can express stay as they are. Any other value becomes a JSON object whose "$" entry, its tag, names
its type. The tags and the other entries are part of the checkpoint format, which docs/checkpoints.md describes.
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
from ..core.leaves import Field, RaggedField, as_tensor, dtype_name, dtype_named
from ..core.ragged import Ragged, bytes_of, ragged_of_bytes
from .folder import Checkpoint, Draft

MAX_DEPTH = 200
_MAX_INLINE_BYTES = 4096  # An array up to this size is stored in the JSON, and a larger one in a file of its own.

# The types, by their tags.
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_PRINTABLES = {"float": float, "complex": complex, "device": torch.device}  # Stored as `str(value)`.
_FROM_TEXT: dict[str, Callable[[str], Any]] = {**_PRINTABLES, "path": Path, "dtype": dtype_named}
_TAGS: dict[type, str] = {cls: tag for types in (_SEQUENCES, _MAPPINGS, _PRINTABLES) for tag, cls in types.items()}


def encode(value: Any, draft: Draft, name: str, depth: int = 0) -> Any:
    """Returns `value` as JSON data, and writes its large arrays to the draft. Errors call the value `name`."""
    cls = type(value)
    if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"{name:.80}... is nested more than {MAX_DEPTH} deep, or holds itself; flatten it")

    def encode_part(part: Any, key: Any = ...) -> Any:
        return encode(part, draft, f"{name}[{key!r}]", depth + 1)

    if cls is dict and all(type(key) is str and key != "$" for key in value):
        return {key: encode_part(part, key) for key, part in value.items()}
    if cls in (list, deque, *_SEQUENCES.values()):
        items = [encode_part(part, i) for i, part in enumerate(value)]
        if cls is list:
            return items
        if cls is deque:
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return {"$": _TAGS[cls], "items": items}
    if isinstance(value, TensorDictBase):
        return {
            "$": "tensordict",
            "size": list(value.batch_size),
            "device": None if value.device is None else str(value.device),
            "names": list(value.names),
            "leaves": encode_part(dict(value.items())),
        }
    if isinstance(value, dict):
        pairs = [[encode_part(key, key), encode_part(part, key)] for key, part in value.items()]
        encoded = {"$": _TAGS.get(cls, "dict"), "items": pairs}
        if cls is OrderedDict:  # A module's state dict keeps its layers' versions in an attribute.
            encoded["attributes"] = encode_part(vars(value))
        return encoded
    if cls is Ragged:
        entries, device = value.entries_in_order(), str(value.device)
        field = RaggedField(value.kind, tuple(value.shape)).to_json()
        parts = {"offsets": encode_part(entries.offsets), **_store_bytes(bytes_of(entries.values), draft)}
        return {"$": "ragged", "field": field, "device": device, **parts}
    if isinstance(value, Tensor):
        return _encode_tensor(value, draft, name)
    if (cls in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else np.empty(0, np.uint8)
        return {
            "$": "scalar" if isinstance(value, np.generic) else "array",
            "dtype": encode_part(dtype_to_descr(value.dtype)),
            "shape": list(value.shape),
            **_store_bytes(data, draft),
        }
    if cls is bytes:
        return {"$": "bytes", **_store_bytes(np.frombuffer(value, np.uint8), draft)}
    if cls is torch.dtype:
        return {"$": "dtype", "text": dtype_name(value)}
    if isinstance(value, PurePath):
        return {"$": "path", "text": str(value)}
    if cls in _PRINTABLES.values():
        return {"$": _TAGS[cls], "text": str(value)}
    raise TypeError(
        f"{name} is a {cls.__name__}, but a checkpoint holds only numbers, text, bytes, tensors and arrays of "
        f"numbers, in dicts, lists and tuples; {_remedy(value)}"
    )


def _encode_tensor(value: Tensor, draft: Draft, name: str) -> dict[str, Any]:
    if value.is_meta:
        raise TypeError(f"{name} is on the meta device and has no data; leave it out")
    tensor = as_tensor(name, value)
    return {
        "$": "tensor",
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "device": str(tensor.device),
        **_store_bytes(bytes_of(tensor), draft),
    }


def _store_bytes(data: np.ndarray, draft: Draft) -> dict[str, str]:
    if len(data) > _MAX_INLINE_BYTES:
        return {"file": draft.put(data)}
    return {"base64": base64.b64encode(data.data).decode()}


def _remedy(unsupported: object) -> str:
    if isinstance(unsupported, np.random.Generator):
        return "pass its bit_generator.state"
    return "pass its state_dict()" if hasattr(unsupported, "state_dict") else "convert it"


def decode(encoded: Any, checkpoint: Checkpoint) -> Any:
    """Rebuilds the value that `encode` was given, reading its large arrays from the checkpoint's files."""
    if isinstance(encoded, list):
        return [decode(part, checkpoint) for part in encoded]
    if not isinstance(encoded, Mapping):
        return encoded
    fields = {key: decode(part, checkpoint) for key, part in encoded.items()}
    tag = fields.get("$")
    if tag is None:
        return fields
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](fields["items"])
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag](dict(fields["items"]))
        if tag == "ordered":
            vars(mapping).update(fields["attributes"])
        return mapping
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](fields["text"])
    if tag == "deque":
        return deque(fields["items"], fields["maxlen"])
    if tag == "tensordict":
        names = fields["names"] if any(fields["names"]) else None
        return TensorDict(fields["leaves"], fields["size"], _available_device(fields["device"]), names)
    if tag == "bytes":
        return _read_bytes(fields, checkpoint).tobytes()
    if tag == "tensor":
        return _decode_tensor(fields, _read_bytes(fields, checkpoint))
    if tag == "ragged":
        field: Any = Field.from_json(*fields["field"])
        ragged = ragged_of_bytes(_read_bytes(fields, checkpoint), fields["offsets"], field.shape, field.kind)
        return ragged.to(_available_device(fields["device"]))
    if tag == "array":
        return _decode_array(fields, _read_bytes(fields, checkpoint))
    if tag == "scalar":
        return _decode_array(fields, _read_bytes(fields, checkpoint))[()]
    raise ValueError(f"it has a value of the unknown kind {tag!r}")


def _read_bytes(fields: dict[str, Any], checkpoint: Checkpoint) -> np.ndarray:
    if "file" in fields:
        return checkpoint.read(fields["file"])
    return np.frombuffer(base64.b64decode(fields["base64"]), np.uint8).copy()


def _decode_tensor(fields: dict[str, Any], data: np.ndarray) -> Tensor:
    dtype = dtype_named(fields["dtype"])
    flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(fields["shape"]).to(_available_device(fields["device"]))


def _decode_array(fields: dict[str, Any], data: np.ndarray) -> np.ndarray:
    dtype = descr_to_dtype(fields["dtype"])
    shape = fields["shape"]
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"an array of {dtype} and the shape {shape} is given {len(data)} bytes")
    return np.ndarray(shape, dtype, data)


def _available_device(name: str | None) -> torch.device | None:
    """Returns the device of that name, or the CPU if this machine has no such device."""
    if name is None:
        return None
    try:
        return check_device(name) or torch.device("cpu")
    except ValueError:
        return torch.device("cpu")
