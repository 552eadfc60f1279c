"""A buffer into a checkpoint, and out of one."""

import secrets
from typing import Any

import numpy as np

from ..core.layout import Layout, dtype_name
from ..kernels.memory import OLDEST, WRITTEN
from ..replay.buffer import ReplayBuffer
from ..replay.ring import COPIES, COUNTERS, GENERATION, Ring
from ..replay.samplers import Prioritized
from ..storage.allocators import Ram
from ..storage.table import TensorTable, batches_of, runs, serial_range
from ..system import processes
from . import encoding as tree
from . import segments as rows
from .folder import Checkpoint, Draft


def settings_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """What a buffer must share with the one that was saved. Where and how it stores its rows may differ."""
    settings: dict[str, Any] = {"capacity": buffer.capacity, "freeze_when_full": buffer._freeze}
    for name, part in (("sampler", buffer.sampler), ("unit", buffer.unit)):
        ours = [kind for kind in type(part).__mro__ if kind.__module__.startswith("fastrl_buffers.")]
        settings[name] = part and {"kind": ours[0].__name__} | part._arguments()
    return settings


def keys_of(layout: Layout) -> dict[str, str]:
    return {repr(key): f"{dtype_name(dtype)} {list(shape)}" for key, (dtype, shape) in layout.fields.items()}


def given_layout(saved: dict[str, Any]) -> Layout:
    """That of the rows as they were added. The ids that a unit has counted for them come last."""
    return Layout.from_json(saved["layout"][: saved["given"]])


def write(buffer: ReplayBuffer, ring: Ring | None, draft: Draft) -> dict[str, Any]:
    """The buffer's entry in the manifest."""
    oldest, written = serial_range(buffer._counters, buffer.capacity)
    beta = buffer.sampler.beta if isinstance(buffer.sampler, Prioritized) else None
    saved: dict[str, Any] = {"settings": settings_of(buffer), "oldest": oldest, "written": written, "beta": beta}
    saved |= {"rng": buffer._rng.bit_generator.state, "layout": None}
    saved["storage"] = {"optimize_memory": buffer._settings.optimize_memory, "frame_axis": buffer._settings.frame_axis}
    if ring is None:
        return saved
    saved |= {"layout": ring.table.layout.to_json(), "given": len(ring.layout.keys)}
    saved |= {"pools": rows.pools_of(ring, buffer._settings.frame_axis), "segments": rows.write(ring, draft)}
    saved["state"] = tree.encode(ring.get_state(), draft, "a buffer's state")
    saved["part"] = part = 1 << max(13, (written - oldest).bit_length() - 6)
    saved["by_row"] = {
        name: [draft.put(*runs(array, start, stop)) for start, stop in batches_of(oldest, written, part)]
        for name, array in ring.draws.by_slot().items()
    }
    rows.remember(ring, draft.folder, saved["segments"])
    return saved


class Contents:
    """All that a buffer holds. A load builds new ones beside the old, so that it can still be called off."""

    def __init__(self, buffer: ReplayBuffer, ring: Ring | None, counters: np.ndarray, rng: Any, beta: Any) -> None:
        """The caller holds the buffer's locks."""
        self._buffer, self._ring, self._counters, self._rng, self._beta = buffer, ring, counters, rng, beta
        self._section = buffer._arena.section(counters.item(GENERATION))
        self._section.hold()

    @classmethod
    def of(cls, buffer: ReplayBuffer, ring: Ring | None) -> "Contents":
        beta = getattr(buffer.sampler, "beta", None)
        return cls(buffer, ring, buffer._counters.copy(), buffer._rng.bit_generator.state, beta)

    @classmethod
    def read(cls, buffer: ReplayBuffer, saved: dict[str, Any], checkpoint: Checkpoint) -> "Contents":
        counters = np.zeros(COUNTERS, np.int64)
        counters[[OLDEST, WRITTEN, GENERATION]] = saved["oldest"], saved["oldest"], secrets.randbits(62)
        counters[COPIES] = buffer._counters[COPIES]

        def make_room(ring: Ring | None) -> Contents:
            buffer._arena.sweep(buffer._counters.item(GENERATION))
            return cls(buffer, None, counters, saved["rng"], saved["beta"])

        contents = buffer._use(make_room)
        try:
            if saved["layout"] is not None:
                contents._ring = _read_ring(buffer, saved, checkpoint, counters)
        except BaseException:
            contents.discard()
            raise
        return contents

    def install(self) -> None:
        buffer = self._buffer
        buffer._rng.bit_generator.state = self._rng
        if isinstance(buffer._arena, Ram):  # A fork that loads goes on with the draws of the run that it resumes.
            buffer._process = processes.current
        if isinstance(buffer.sampler, Prioritized):
            buffer.sampler.beta = self._beta
        if self._ring is not None:
            self._ring.adopt(buffer._counters)
        buffer._counters[:], buffer._ring = self._counters, self._ring

    def discard(self) -> None:
        """Removes their memory-mapped files, unless they are installed."""
        if self._counters[GENERATION] != self._buffer._counters[GENERATION]:
            self._section.discard()


def _read_ring(buffer: ReplayBuffer, saved: dict[str, Any], checkpoint: Checkpoint, counters: np.ndarray) -> Ring:
    settings, (oldest, written) = buffer._settings, (saved["oldest"], saved["written"])
    if not 0 <= oldest <= written <= oldest + buffer.capacity:
        raise ValueError(f"its rows {oldest} to {written} do not fit a capacity of {buffer.capacity}")
    ring = Ring.allocate(given_layout(saved), settings, counters, buffer._arena.section(counters.item(GENERATION)))
    alike = (saved["layout"], saved["pools"]) == (ring.table.layout.to_json(), rows.pools_of(ring, settings.frame_axis))
    rows.read(ring, saved, checkpoint, alike and not isinstance(ring.table, TensorTable))
    counters[WRITTEN] = written
    ring.restore(state := tree.decode(saved["state"], checkpoint))
    for name, array in ring.draws.by_slot().items():
        if name == "counts" and ring.ids_outrun_flags and "origins" not in state:
            continue  # They were saved by a version that did not open an episode after each flag.
        for (start, stop), file in zip(batches_of(oldest, written, saved["part"]), saved["by_row"][name], strict=True):
            checkpoint.read_into(file, runs(array, start, stop))
    ring.draws.repair(oldest, written)
    if alike:
        rows.remember(ring, checkpoint.folder, saved["segments"])
    return ring
