"""ShardedBufferSaver: saves and loads a ShardedBuffer, whose shards write and read their own files side by side."""

import secrets
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.buffer_entry import BufferEntry, decode_annealed, encode_annealed, saved_spec, spec_entries
from ..checkpoint.folder import Checkpoint, Draft
from ..checkpoint.mismatches import differences
from ..replay.feeding import restored
from ..replay.ring import RingSettings
from .shard_draws import state_for_shards
from .shard_pool import ShardPool

State = dict[str, Any]


class ShardedBufferSaver:
    """It has the methods of BufferSaver, which documents them."""

    def __init__(self, buffer: Any, pool: ShardPool, settings: RingSettings, rng: np.random.Generator) -> None:
        self._buffer = buffer
        self._pool = pool
        self._settings = settings
        self._rng = rng
        self._before_install: tuple[State, State] | None = None  # The local state, and the coordinator's facts.

    def _local_state(self) -> State:
        annealed = deepcopy(self._settings.get_state())
        return {"rng": self._rng.bit_generator.state, "annealed": annealed, "spec": self._buffer.spec}

    def _set_state(self, local_state: State, facts: State) -> None:
        """Sets all that is not in the shards."""
        self._rng.bit_generator.state = local_state["rng"]
        self._settings.set_state(local_state["annealed"])
        self._buffer._fb_spec = local_state["spec"]
        self._pool.layout = None
        self._pool.call_coordinator("facts", **facts)

    def write(self, draft: Draft) -> BufferEntry:
        self._id = secrets.token_hex(8)  # By this, a shard that restarts finds its buffer's entry.
        facts = self._pool.call_coordinator("facts")
        entry = encode_annealed(self._settings, draft) | {"rng": self._rng.bit_generator.state, "id": self._id}
        entry |= {
            "added": facts["added"],
            "sampled": facts["sampled"],
            **spec_entries(self._buffer.spec),
            "sampler": self._settings.sampler._fb_describe(),
        }
        shards = []
        for shard_entry, files in self._pool.call_all(
            "write", draft.folder.resolve(), state_for_shards(self._settings)
        ):
            draft.adopt(files)
            shards.append(shard_entry)
        return entry | {"layout": facts["layout"], "shards": shards}

    def committed(self, file: Path) -> None:
        self._pool.call_coordinator("facts", checkpoint=(file.resolve(), self._id))

    def differences(self, name: str, entry: BufferEntry) -> list[str]:
        if "shards" not in entry:
            return [f"{name} was a ReplayBuffer, and is a ShardedBuffer here"]
        if len(entry["shards"]) != len(self._pool.statuses):
            return [f"{name}'s num_shards was {len(entry['shards'])}, and is {len(self._pool.statuses)} here"]
        saved = {"sampler": entry["sampler"]}
        if sentences := list(differences(name, saved, {"sampler": self._settings.sampler._fb_describe()})):
            return sentences
        calls = {
            i: ("call_saver", "differences", f"{name}'s shard {i}", shard_entry)
            for i, shard_entry in enumerate(entry["shards"])
        }
        return next(filter(None, self._pool.call(calls).values()), [])

    def prepare(self, entry: BufferEntry, checkpoint: Checkpoint) -> None:
        spec = restored(self._buffer.spec, saved_spec(entry))
        self._entry = entry | {"annealed": decode_annealed(entry, checkpoint), "spec": spec}
        self._manifest = Path(checkpoint.file).resolve()
        self._pool.call({i: ("prepare_load", shard, self._manifest) for i, shard in enumerate(entry["shards"])})

    def install(self) -> None:
        facts = {name: self._entry[name] for name in ("added", "sampled", "layout")}
        facts["checkpoint"] = (self._manifest, self._entry["id"])
        self._before_install = self._local_state(), self._pool.call_coordinator("facts")
        self._set_state(self._entry, facts)
        self._pool.call_all("call_saver", "install")

    def undo(self) -> None:
        if self._before_install is not None:
            self._pool.call_all("call_saver", "undo")
            self._set_state(*self._before_install)

    def finish(self) -> None:
        self._pool.call_all("call_saver", "finish")
