"""A buffer's side of a save and of a load, which takes place where its rows are."""

from pathlib import Path
from typing import Any

from ..replay.buffer import ReplayBuffer
from ..replay.ring import Ring
from . import buffer_entry as buffers
from .buffer_entry import Contents
from .differences import differences
from .folder import Checkpoint, Draft


class BufferSaver:
    """A load is `prepare`, `install` and perhaps `undo`. Wherever it stops, `finish` follows."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._new: Contents | None = None
        self._old: Contents | None = None

    def write(self, draft: Draft) -> dict[str, Any]:
        """The buffer's entry in the manifest."""
        return self._buffer._use(lambda ring: buffers.write(self._buffer, ring, draft))

    def committed(self, file: Path) -> None:
        """What was written is in this manifest. Only a buffer whose shards restore themselves needs to know."""

    def differences(self, name: str, saved: dict[str, Any]) -> list[str]:
        if "shards" in saved:
            return [f"{name} was a ShardedBuffer, and is a ReplayBuffer here"]
        found = list(differences(name, saved["settings"], buffers.settings_of(self._buffer)))
        ring = self._buffer._use(lambda ring: ring)
        if ring is not None and saved["layout"] is not None:
            layouts = buffers.given_layout(saved), ring.layout
            found += differences(name, *({"key": buffers.keys_of(layout)} for layout in layouts))
        return found

    def prepare(self, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        self._new = Contents.read(self._buffer, saved, checkpoint)

    def install(self) -> None:
        if (new := self._new) is None:
            raise RuntimeError("a shard was lost during the load; load again")

        def install(ring: Ring | None) -> None:
            self._old = Contents.of(self._buffer, ring)
            new.install()

        self._buffer._use(install, True)

    def undo(self) -> None:
        if (old := self._old) is not None:
            self._buffer._use(lambda ring: old.install(), True)

    def finish(self) -> None:
        for contents in filter(None, (self._old, self._new)):
            contents.discard()
        self._old = self._new = None


def every_buffer(content: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of a manifest's buffers, with each shard as one."""
    return [part for saved in content["buffers"] for part in saved.get("shards", [saved])]
