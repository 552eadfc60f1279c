"""BufferPart: what samplers and units have in common, which is how a checkpoint holds them."""

from collections.abc import Mapping
from typing import Any, Self

from ..core.setting_property import WatchesNames, is_ours


class BufferPart(WatchesNames):
    # The constructor's arguments that may have been replaced since, as JSON. A part that 0.1.0 pickled has none.
    _first_arguments: Mapping[str, Any] = {}

    def _fb_arguments(self) -> dict[str, Any]:
        """The arguments that must be the same for a checkpoint to load, as JSON. Functions are left out."""
        raise NotImplementedError

    def _fb_describe(self) -> dict[str, Any]:
        """Its entry in a manifest. A user's subclass is described as the class of ours that it extends."""
        kind = next(filter(is_ours, type(self).__mro__)).__name__
        return {"kind": kind, **self._first_arguments, **self._fb_arguments()}

    @classmethod
    def _fb_from_saved(cls, arguments: dict[str, Any], state: dict[str, Any]) -> Self:
        """Builds one from the arguments in its entry. Those that an older entry lacks are taken from its state."""
        return cls(**arguments)

    def _fb_get_state(self) -> dict[str, Any]:
        """The settings that users anneal, and any other state. A checkpoint restores them, and shards are sent them."""
        return {}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        """Takes back the result of `_fb_get_state`."""
