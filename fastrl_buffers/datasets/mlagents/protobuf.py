"""As much of protobuf's wire format as a demonstration needs. Malformed bytes raise ValueError."""

import numpy as np

_FIXED = {1: 8, 5: 4}


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and the place after it."""
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise ValueError("a number does not end")


def framed(data: bytes, at: int) -> tuple[bytes, int]:
    """The bytes that follow their length at `at`, and the place after them."""
    size, at = varint(data, at)
    if size > len(data) - at:
        raise ValueError(f"a message declares {size:,} bytes, but {len(data) - at:,} are left")
    return data[at : at + size], at + size


class Message:
    """The bytes of each field, by number. A field that is absent is zero or empty."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            tag, start = varint(data, at)
            if tag & 7 == 2:
                value, at = framed(data, start)
            else:
                at = start + _FIXED[tag & 7] if tag & 7 in _FIXED else varint(data, start)[1]
                if tag & 7 not in (0, *_FIXED) or tag < 8 or at > len(data):
                    raise ValueError(f"field {tag >> 3} is malformed")
                value = data[start:at]
            self.fields.setdefault(tag >> 3, []).append(value)

    def blobs(self, number: int) -> list[bytes]:
        return self.fields.get(number, [])

    def blob(self, number: int) -> bytes:
        """Joined, a repeated field's entries are its packed form."""
        return b"".join(self.blobs(number))

    def message(self, number: int) -> "Message":
        return Message(self.blob(number))

    def floats(self, number: int) -> np.ndarray:
        return np.frombuffer(self.blob(number), "<f4")

    def ints(self, number: int) -> list[int]:
        data, at, values = self.blob(number), 0, []
        while at < len(data):
            value, at = varint(data, at)
            values.append((value + 2**31) % 2**32 - 2**31)
        return values

    def number(self, number: int) -> int:
        return (self.ints(number) or [0])[-1]
