"""BufferSaver: saves and loads one ReplayBuffer, in the process where its rows are."""

import secrets
from copy import deepcopy
from pathlib import Path
from typing import Any

from ..core.spec import Spec
from ..replay.buffer import ReplayBuffer
from ..replay.feeding import restored
from ..replay.internals import BufferInternals
from ..replay.ring import Ring, RingSettings
from ..storage.serials import Counters
from ..system import processes
from .buffer_entry import (
    BufferEntry,
    decode_annealed,
    describe_keys,
    read_ring,
    saved_spec,
    settings_of,
    user_layout,
    write_entry,
)
from .folder import Checkpoint, Draft
from .mismatches import differences
from .segments import write_ahead


class BufferSaver:
    """A save is `write`, and then `committed`. A load is `prepare`, `install` and perhaps `undo`, and always `finish`.

    A load builds the new contents beside the old ones, so that it can be called off until the end.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._internals = buffer._fb_internals
        self._new: _Contents | None = None
        self._old: _Contents | None = None

    def write(self, draft: Draft) -> BufferEntry:
        """Puts the buffer's files into the draft, and returns its entry for the manifest."""
        internals = self._internals
        if internals.folder is None:
            return internals.use(lambda ring: write_entry(self._buffer, ring, draft))
        write_ahead(internals, draft)  # Other processes may be adding, and must not wait for the disk.
        with draft.writing_afterwards():
            return internals.use(lambda ring: write_entry(self._buffer, ring, draft))

    def committed(self, file: Path) -> None:
        """Says which manifest has the entry. Only a buffer whose shards restore themselves needs to know."""

    def differences(self, name: str, entry: BufferEntry) -> list[str]:
        """A sentence for each way in which the buffer differs from the saved one, so that it cannot be loaded."""
        if "shards" in entry:
            return [f"{name} was a ShardedBuffer, and is a ReplayBuffer here"]
        sentences = list(differences(name, entry["settings"], settings_of(self._buffer)))
        ring = self._internals.use(lambda ring: ring)
        if ring is not None and entry["layout"] is not None:
            saved_keys, own_keys = describe_keys(user_layout(entry)), describe_keys(ring.layout)
            sentences += differences(name, {"key": saved_keys}, {"key": own_keys})
        return sentences

    def prepare(self, entry: BufferEntry, checkpoint: Checkpoint) -> None:
        """Reads the saved contents. The buffer does not change yet."""
        internals = self._internals
        counters = Counters.new()
        counters.oldest = counters.written = entry["oldest"]
        counters.copies = internals.counters.copies
        counters.generation = secrets.randbits(62)

        def make_room(ring: Ring | None) -> _Contents:
            if internals.folder is not None:
                internals.folder.remove_stale_generations(internals.counters.generation)
            spec = restored(internals.spec, saved_spec(entry))
            settings = internals.settings.at_rate((entry["settings"]["unit"] or {}).get("fps"))
            annealed = decode_annealed(entry, checkpoint)
            return _Contents(internals, settings, None, counters, entry["rng"], annealed, spec)

        contents = internals.use(make_room)
        try:
            if entry["layout"] is not None:
                contents.ring = read_ring(entry, checkpoint, contents.settings, counters, contents.allocator)
        except BaseException:
            contents.discard()
            raise
        self._new = contents

    def install(self) -> None:
        """Replaces the buffer's contents by those that were prepared."""
        new, internals = self._new, self._internals
        if new is None:
            raise RuntimeError("a shard was lost during the load; load again")

        def install(ring: Ring | None) -> None:
            counters = Counters.new(internals.counters.array.copy())
            annealed = deepcopy(internals.settings.get_state())
            self._old = _Contents(
                internals,
                internals.settings,
                ring,
                counters,
                internals.rng.bit_generator.state,
                annealed,
                internals.spec,
            )
            new.install()

        internals.use(install, True)

    def undo(self) -> None:
        """Puts back the contents that `install` has replaced, if it has."""
        old = self._old
        if old is not None:
            self._internals.use(lambda ring: old.install(), True)

    def finish(self) -> None:
        """Lets go of the contents that are not in use."""
        for contents in (self._old, self._new):
            if contents is not None:
                contents.discard()
        self._old = self._new = None


class _Contents:
    """All of a buffer that a load replaces. It is built and installed inside `BufferInternals.use`."""

    def __init__(
        self,
        internals: BufferInternals,
        settings: RingSettings,
        ring: Ring | None,
        counters: Counters,
        rng_state: Any,
        annealed: dict[str, Any],
        spec: Spec,
    ) -> None:
        self.settings = settings
        self.ring = ring
        self._internals = internals
        self._counters = counters
        self._rng_state = rng_state
        self._annealed = annealed
        self._spec = spec
        self.allocator = internals.allocator(counters.generation)
        self.allocator.protect_files()

    def install(self) -> None:
        internals = self._internals
        internals.rng.bit_generator.state = self._rng_state
        if internals.folder is None:  # A fork that loads goes on with the draws of the run that it resumes.
            internals.rng_process = processes.current
        internals.settings = self.settings
        internals.settings.set_state(self._annealed)
        internals.spec = self._spec
        internals.install(self.ring, self._counters.array)

    def discard(self) -> None:
        """Removes their memory-mapped files, unless these contents are the installed ones."""
        if self._counters.generation != self._internals.counters.generation:
            self.allocator.remove_files()


def every_buffer(content: dict[str, Any]) -> list[BufferEntry]:
    """The entries of a manifest's buffers, where each shard of a ShardedBuffer counts as one."""
    entries = []
    for entry in content["buffers"]:
        entries += [_as_buffer(shard, entry) for shard in entry["shards"]] if "shards" in entry else [entry]
    return entries


def _as_buffer(shard: BufferEntry, whole: BufferEntry) -> BufferEntry:
    """A shard knows neither its ShardedBuffer's spec, nor a sampler that draws in the learner."""
    shared = {name: whole[name] for name in ("tasks", "spec", "annealed") if name in whole}  # Older ones lack some.
    return shard | shared | {"settings": shard["settings"] | {"sampler": whole["sampler"]}}
