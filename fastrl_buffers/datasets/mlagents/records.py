"""Decodes the protobuf messages of an ML-Agents demonstration into settings, observations and actions.

Files from ML-Agents 0.9 have an older layout than later ones. Both are read.
"""

import math
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

import numpy as np

from ...core.leaves import Key
from ..images import open_image

# Parses as much of protobuf's wire format as a demonstration needs. Malformed bytes raise ValueError.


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


# Messages


MAX_CHOICES = 1 << 16  # Over all branches of a discrete action.
MAX_CHANNELS = 1 << 10
MAX_DIMENSIONS = 8


# The numbers of the fields in each kind of message. They are plain ints, which are faster to look up than an enum's.


class HeaderField:
    API_VERSION = 1
    RECORD_COUNT = 3


class _BrainField:
    VECTOR_OBS_SIZE = 1
    STACKED_VECTORS = 2
    ACTION_SIZES = 3
    CAMERAS = 4
    IS_CONTINUOUS = 6
    ACTION_SPEC = 9


class _ActionSpecField:
    CONTINUOUS_SIZE = 1
    BRANCH_SIZES = 3


class _CameraField:
    WIDTH = 1
    HEIGHT = 2
    IS_GRAY = 3


class _RecordField:  # In the old layout, a record is the agent's info itself.
    INFO = 1
    ACTION = 2


class _InfoField:
    OLD_VECTOR_OBS = 1
    OLD_CAMERA_OBS = 2
    OLD_ACTION = 4
    REWARD = 7
    DONE = 8
    STEP_LIMIT_REACHED = 9
    ACTION_MASK = 11
    OBSERVATIONS = 13


class _ActionField:
    ALL_AS_FLOATS = 1
    CONTINUOUS = 6
    DISCRETE = 7


class _ObservationField:
    SHAPE = 1
    IS_COMPRESSED = 2
    PNGS = 3
    FLOAT_DATA = 4  # A message, whose field `FLOAT_VALUES` has the numbers.
    CHANNEL_MAPPING = 5
    NAME = 8
    FLOAT_VALUES = 1


class BrainSettings(NamedTuple):
    """The sizes of an agent's actions and observations, which ML-Agents calls its brain parameters."""

    is_old_layout: bool
    continuous_size: int
    branches: list[int]  # The number of choices in each branch of the discrete action.
    vector_obs_size: int  # Only the old layout uses this and `camera_shapes`.
    camera_shapes: list[list[int]]  # Each camera's height, width and channels.

    @classmethod
    def parse(cls, brain: Message, first_record: Message) -> "BrainSettings":
        """Reads the settings. Only a record shows the layout, since a current file may still have old settings."""
        spec = brain.message(_BrainField.ACTION_SPEC)
        action_sizes = brain.ints(_BrainField.ACTION_SIZES)
        if spec.fields:
            continuous_size = spec.integer(_ActionSpecField.CONTINUOUS_SIZE)
            branches = spec.ints(_ActionSpecField.BRANCH_SIZES)
        elif brain.integer(_BrainField.IS_CONTINUOUS):
            continuous_size = sum(action_sizes)
            branches = []
        else:
            continuous_size = 0
            branches = action_sizes
        if continuous_size < 0 or not (continuous_size or branches) or min(branches, default=1) < 1:
            raise ValueError(f"it declares {continuous_size} continuous actions and the branches {branches[:20]}")
        if sum(branches) > MAX_CHOICES:
            raise ValueError(f"its {sum(branches):,} choices are past the limit of {MAX_CHOICES:,}")

        camera_shapes = []
        for camera in map(Message, brain.entries(_BrainField.CAMERAS)):
            channels = 1 if camera.integer(_CameraField.IS_GRAY) else 3
            camera_shapes.append([camera.integer(_CameraField.HEIGHT), camera.integer(_CameraField.WIDTH), channels])
        is_old_layout = bool(first_record.fields.keys() - {_RecordField.INFO, _RecordField.ACTION})
        vector_obs_size = brain.integer(_BrainField.VECTOR_OBS_SIZE) * brain.integer(_BrainField.STACKED_VECTORS)
        return cls(is_old_layout, continuous_size, branches, vector_obs_size, camera_shapes)


class Record:
    """One moment of a demonstration: an observation, with its action mask, and the action and reward that led to it."""

    def __init__(self, data: bytes, brain: BrainSettings) -> None:
        self._brain = brain
        self._record = Message(data)
        self._info = self._record if brain.is_old_layout else self._record.message(_RecordField.INFO)
        self.done = bool(self._info.integer(_InfoField.DONE))
        self.timed_out = bool(self._info.integer(_InfoField.STEP_LIMIT_REACHED))
        self.has_action_mask = bool(self._info.joined(_InfoField.ACTION_MASK))

    @property
    def reward(self) -> float:
        return float(self._info.floats(_InfoField.REWARD)[-1:].sum())  # The last entry, or 0 if there is none.

    @property
    def has_action(self) -> bool:
        return any(map(len, self._action_parts()))

    @property
    def has_typed_action(self) -> bool:
        """Whether the action has a continuous or a discrete part of its own, and is not one list of floats."""
        fields = () if self._brain.is_old_layout else self._record.message(_RecordField.ACTION).fields
        return _ActionField.CONTINUOUS in fields or _ActionField.DISCRETE in fields

    @property
    def names_its_sensors(self) -> bool:
        """Whether the observations have names, as they do from version 1.9 of Unity's package."""
        entries = self._info.entries(_InfoField.OBSERVATIONS)
        return any(Message(entry).joined(_ObservationField.NAME) for entry in entries)

    def observations(self) -> list[np.ndarray]:
        """Returns the record's observations, without those of size zero."""
        info, brain = self._info, self._brain
        if brain.is_old_layout:
            cameras = zip(info.entries(_InfoField.OLD_CAMERA_OBS), brain.camera_shapes, strict=True)
            observations = [_decode_image(pngs, shape, []) for pngs, shape in cameras]
            vector = info.floats(_InfoField.OLD_VECTOR_OBS)
            observations.append(_check_size("an observation", vector, brain.vector_obs_size))
        else:
            observations = [_decode_observation(Message(entry)) for entry in info.entries(_InfoField.OBSERVATIONS)]
        observations = [observation for observation in observations if observation.size]
        if not observations:
            raise ValueError("a record has no observation")
        return observations

    def action(self) -> dict[Key, np.ndarray]:
        brain = self._brain
        continuous, discrete = self._action_parts()
        _check_size("a continuous action", continuous, brain.continuous_size)
        _check_size("a discrete action", discrete, len(brain.branches))
        if not all(choice in range(size) for choice, size in zip(discrete.tolist(), brain.branches)):
            raise ValueError(f"the action {discrete} is outside the branches {brain.branches}")
        discrete = discrete.astype(np.int64)
        if len(discrete) == 1:
            discrete = discrete.reshape(())
        if brain.continuous_size and brain.branches:
            return {("action", "continuous"): continuous, ("action", "discrete"): discrete}
        return {"action": continuous if brain.continuous_size else discrete}

    def _action_parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the continuous and the discrete part of the action. Older files have both in one list of floats."""
        if self._brain.is_old_layout:
            floats = self._info.floats(_InfoField.OLD_ACTION)
        else:
            action = self._record.message(_RecordField.ACTION)
            if _ActionField.CONTINUOUS in action.fields or _ActionField.DISCRETE in action.fields:
                return action.floats(_ActionField.CONTINUOUS), np.array(action.ints(_ActionField.DISCRETE), np.int64)
            floats = action.floats(_ActionField.ALL_AS_FLOATS)
        return floats[: self._brain.continuous_size], floats[self._brain.continuous_size :]

    def action_mask(self) -> np.ndarray:
        """Returns True for each choice that is allowed. ML-Agents itself marks those that are forbidden."""
        size = sum(self._brain.branches)
        if not self.has_action_mask:
            return np.ones(size, bool)
        return _check_size("an action mask", np.array(self._info.ints(_InfoField.ACTION_MASK)) == 0, size)


def _check_size(name: str, values: np.ndarray, size: int) -> np.ndarray:
    if len(values) != size:
        raise ValueError(f"{name} has {len(values)} values, but {size} are declared")
    return values


def _decode_observation(observation: Message) -> np.ndarray:
    shape = observation.ints(_ObservationField.SHAPE)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an observation has {len(shape)} dimensions, which is past the limit of {MAX_DIMENSIONS}")
    if observation.integer(_ObservationField.IS_COMPRESSED):
        pngs = observation.joined(_ObservationField.PNGS)
        return _decode_image(pngs, shape, observation.ints(_ObservationField.CHANNEL_MAPPING))
    values = observation.message(_ObservationField.FLOAT_DATA).floats(_ObservationField.FLOAT_VALUES)
    return _check_size("an observation", values, math.prod(shape)).reshape(shape)


def _split_pngs(data: bytes) -> Iterator[bytes]:
    """Splits PNG files that follow one another.

    A PNG file is a signature of 8 bytes and then chunks. A chunk has 4 bytes each for its length and its type, then its
    data, then 4 bytes of checksum.
    """
    start = 0
    offset = 8
    while offset < len(data):
        chunk_type = data[offset + 4 : offset + 8]
        offset += 12 + int.from_bytes(data[offset : offset + 4])
        if chunk_type == b"IEND":
            yield data[start:offset]
            start = offset
            offset += 8


def _decode_image(pngs: bytes, shape: list[int], mapping: list[int]) -> np.ndarray:
    """Decodes an image that is stored as PNG files of three channels each. It returns HWC, even if `shape` is CHW.

    `mapping` sends each decoded channel to a channel of the result, or with -1 drops it. Those that meet are averaged.
    """
    images = [open_image(png, "demo") for png in _split_pngs(pngs)]
    size = [images[0].height, images[0].width] if images else None
    if len(shape) != 3 or size not in (shape[:2], shape[1:]) or len({image.size for image in images}) > 1:
        raise ValueError(f"an observation of shape {shape} has images of size {size}")
    channels = shape[2] if size == shape[:2] else shape[0]
    if not 0 < channels <= 3 * len(images) <= MAX_CHANNELS:
        raise ValueError(f"an observation of {channels} channels has {len(images)} images")
    decoded = np.concatenate([np.asarray(image.convert("RGB")) for image in images], 2)
    if not mapping and channels > 1:
        return decoded[..., :channels]
    gray_mapping = [0, 0, 0]
    groups = [np.flatnonzero(np.equal(mapping or gray_mapping, channel)) for channel in range(channels)]
    if not all(map(len, groups)):
        raise ValueError(f"the channel mapping {mapping} does not give {channels} channels")
    return np.stack([decoded[..., group].mean(2).round().astype(np.uint8) for group in groups], 2)
