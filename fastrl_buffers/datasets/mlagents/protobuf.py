"""Parses as much of protobuf's wire format as a demonstration needs. Malformed bytes raise ValueError."""

from mmap import mmap

import numpy as np

_VARINT, _LENGTH_PREFIXED = 0, 2  # Two of protobuf's wire types.
_FIXED_SIZES = {1: 8, 5: 4}  # The bytes of a value of each of the other wire types.
_MAX_VARINT_BYTES = 10


def read_varint(data: bytes | mmap, offset: int) -> tuple[int, int]:
    """Returns the variable-length integer at `offset`, and the offset after it."""
    value = 0
    for i, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, offset + i + 1
    raise ValueError("a number does not end")


def read_length_prefixed(data: bytes | mmap, offset: int) -> tuple[bytes, int]:
    """Returns the bytes whose length is written at `offset`, and the offset after them."""
    size, offset = read_varint(data, offset)
    if size > len(data) - offset:
        raise ValueError(f"a message declares {size:,} bytes, but {len(data) - offset:,} are left")
    return data[offset : offset + size], offset + size


class Message:
    """A parsed message. Its methods take a field's number, and an absent field reads as zero or as empty."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[bytes]] = {}  # The bytes of each of a field's entries.
        offset = 0
        while offset < len(data):
            tag, start = read_varint(data, offset)
            field, wire_type = tag >> 3, tag & 7
            if wire_type == _LENGTH_PREFIXED:
                value, offset = read_length_prefixed(data, start)
            else:
                is_fixed = wire_type in _FIXED_SIZES
                offset = start + _FIXED_SIZES[wire_type] if is_fixed else read_varint(data, start)[1]
                if not (is_fixed or wire_type == _VARINT) or field == 0 or offset > len(data):
                    raise ValueError(f"field {field} is malformed")
                value = data[start:offset]
            self.fields.setdefault(field, []).append(value)

    def entries(self, field: int) -> list[bytes]:
        return self.fields.get(field, [])

    def joined(self, field: int) -> bytes:
        """Returns a field's entries joined together, which for a repeated field is its packed form."""
        return b"".join(self.entries(field))

    def message(self, field: int) -> "Message":
        return Message(self.joined(field))

    def floats(self, field: int) -> np.ndarray:
        return np.frombuffer(self.joined(field), "<f4")

    def ints(self, field: int) -> list[int]:
        """Returns a repeated field of signed 32-bit integers."""
        data = self.joined(field)
        values = []
        offset = 0
        while offset < len(data):
            value, offset = read_varint(data, offset)
            values.append((value + 2**31) % 2**32 - 2**31)
        return values

    def integer(self, field: int) -> int:
        """Returns a single integer. As in protobuf, the last entry counts."""
        values = self.ints(field)
        return values[-1] if values else 0
