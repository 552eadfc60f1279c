"""What the messages of an ML-Agents demonstration mean. The numbers are those of its protobuf fields."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.layout import Key
from ..images import open_image
from .protobuf import Message

MAX_CHOICES, MAX_CHANNELS = 1 << 16, 1 << 10


class Brain(NamedTuple):
    old: bool  # The layout of 0.9.
    continuous: int
    branches: list[int]
    floats: int  # In the old layout, the size of the vector observation,
    cameras: list[list[int]]  # and each camera's height, width and channels.

    @classmethod
    def of(cls, brain: Message, record: Message) -> "Brain":
        """Only a record tells the layouts apart: files of the current one may still have the old one's settings."""
        spec, sizes = brain.message(9), brain.ints(3)
        if spec.fields:
            continuous, branches = spec.number(1), spec.ints(3)
        else:
            continuous, branches = (sum(sizes), []) if brain.number(6) else (0, sizes)
        if continuous < 0 or not (continuous or branches) or min(branches, default=1) < 1:
            raise ValueError(f"it declares {continuous} continuous actions and the branches {branches[:20]}")
        if sum(branches) > MAX_CHOICES:
            raise ValueError(f"its {sum(branches):,} choices are past the limit of {MAX_CHOICES:,}")
        cameras = [
            [each.number(2), each.number(1), 1 if each.number(3) else 3] for each in map(Message, brain.blobs(4))
        ]
        return cls(
            bool(record.fields.keys() - {1, 2}), continuous, branches, brain.number(1) * brain.number(2), cameras
        )


class Record:
    def __init__(self, body: bytes, brain: Brain) -> None:
        self._brain, self._whole = brain, Message(body)
        self._info = info = self._whole if brain.old else self._whole.message(1)
        self.done, self.timed_out, self.masked = bool(info.number(8)), bool(info.number(9)), bool(info.blob(11))

    @property
    def reward(self) -> float:
        return float(self._info.floats(7)[-1:].sum())

    def observations(self) -> list[np.ndarray]:
        """Those of size zero are left out."""
        info, brain = self._info, self._brain
        if brain.old:
            seen = [_pixels(data, shape, []) for data, shape in zip(info.blobs(2), brain.cameras, strict=True)]
            seen.append(_sized("an observation", info.floats(1), brain.floats))
        else:
            seen = [_observation(Message(entry)) for entry in info.blobs(13)]
        if not (seen := [each for each in seen if each.size]):
            raise ValueError("a record has no observation")
        return seen

    def action(self) -> dict[Key, np.ndarray]:
        """In the old layout, that of the step before."""
        brain, given = self._brain, self._info if self._brain.old else self._whole.message(2)
        if not brain.old and given.fields.keys() & {6, 7}:
            continuous, discrete = given.floats(6), np.array(given.ints(7), np.int64)
        else:
            floats = given.floats(4 if brain.old else 1)
            continuous, discrete = floats[: brain.continuous], floats[brain.continuous :]
        _sized("a continuous action", continuous, brain.continuous)
        _sized("a discrete action", discrete, len(brain.branches))
        if not all(choice in range(size) for choice, size in zip(discrete.tolist(), brain.branches)):
            raise ValueError(f"the action {discrete} is outside the branches {brain.branches}")
        discrete = discrete.astype(np.int64).reshape(-1 if len(discrete) != 1 else ())
        if brain.continuous and brain.branches:
            return {("action", "continuous"): continuous, ("action", "discrete"): discrete}
        return {"action": continuous if brain.continuous else discrete}

    def allowed(self) -> np.ndarray:
        """ML-Agents marks the choices that are forbidden."""
        size = sum(self._brain.branches)
        return (
            _sized("an action mask", np.array(self._info.ints(11)) == 0, size) if self.masked else np.ones(size, bool)
        )


def _sized(name: str, values: np.ndarray, size: int) -> np.ndarray:
    if len(values) != size:
        raise ValueError(f"{name} has {len(values)} values, but {size} are declared")
    return values


def _observation(entry: Message) -> np.ndarray:
    shape = entry.ints(1)
    if len(shape) > 8:
        raise ValueError(f"an observation has {len(shape)} dimensions, which is past the limit of 8")
    if entry.number(2):
        return _pixels(entry.blob(3), shape, entry.ints(5))
    return _sized("an observation", entry.message(4).floats(1), math.prod(shape)).reshape(shape)


def _pngs(data: bytes) -> Iterator[bytes]:
    """PNG files that follow one another. Each is 8 bytes and then chunks: a length, a kind, the data and a sum."""
    start, at = 0, 8
    while at < len(data):
        kind, at = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IEND":
            yield data[start:at]
            start, at = at, at + 8


def _pixels(data: bytes, shape: list[int], mapping: list[int]) -> np.ndarray:
    """HWC, whether `shape` is that or CHW. `mapping` sends each decoded channel to one of the result's, or to -1."""
    images = [open_image(png, "demo") for png in _pngs(data)]
    size = [images[0].height, images[0].width] if images else None
    if len(shape) != 3 or size not in (shape[:2], shape[1:]) or len({image.size for image in images}) > 1:
        raise ValueError(f"an observation of shape {shape} has images of size {size}")
    channels = shape[2] if size == shape[:2] else shape[0]
    if not 0 < channels <= 3 * len(images) <= MAX_CHANNELS:
        raise ValueError(f"an observation of {channels} channels has {len(images)} images")
    decoded = np.concatenate([np.asarray(image.convert("RGB")) for image in images], 2)
    if not mapping and channels > 1:
        return decoded[..., :channels]
    sources = [np.equal(mapping or [0, 0, 0], channel).nonzero()[0] for channel in range(channels)]
    if not all(map(len, sources)):
        raise ValueError(f"the channel mapping {mapping} does not give {channels} channels")
    return np.stack([decoded[..., each].mean(2).round().astype(np.uint8) for each in sources], 2)
