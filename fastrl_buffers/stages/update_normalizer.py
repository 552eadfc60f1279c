"""UpdateNormalizer: feeds a stream to a Normalizer, one item behind."""

from collections.abc import Iterable
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from ..core.blocks import Block
from ..core.checks import check_keys
from ..core.layout import Key, as_tensor, flatten, key_path, keys_under, leaves_and_count, nest
from ..core.pipe import Item, RowPipe, State, pull
from ..core.setting_property import Setting
from ..normalizer import Normalizer, NotFinite


class UpdateNormalizer(RowPipe):
    """Passes items on, and feeds each to `normalizer` when the next is asked for, or the stream ends.

    So a rollout is learned from under the statistics that it was gathered with. `key` names what is fed, and may be the
    top of nested keys. The padding of sequences is left out. A checkpoint of the graph has the normalizer's statistics.
    """

    def __init__(self, source: Iterable[Any], normalizer: Normalizer, key: Key = "obs") -> None:
        super().__init__(source)
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"normalizer must be a Normalizer, not {type(normalizer).__name__}")
        self._normalizer = normalizer
        (self._key,) = check_keys("key", [key])
        self._unfed: tuple[dict[Key, Tensor], Tensor | None] | None = None  # The last item's leaves, and their mask.

    normalizer = Setting("_normalizer")
    key = Setting("_key")

    def _fb_next_rows(self, block: Block | None) -> Item:
        self._feed()
        try:
            item = pull(self.source)
        except StopIteration:
            self._normalizer._fb_report(wait=True, top=key_path(self._key))
            raise
        is_sequences = isinstance(item, TensorDictBase) and item.ndim > 1
        leaves = flatten(item) if is_sequences else leaves_and_count(item)[0]
        chosen = keys_under(leaves, self._key)
        if not chosen and leaves:
            raise ValueError(f"UpdateNormalizer has key={self._key!r}, but its items have only {list(leaves)}")
        if chosen:
            mask = leaves.get("mask") if is_sequences else leaves.get(("mask", *key_path(self._key)))
            copies = {key: as_tensor(key, leaves[key]).clone() for key in chosen}  # The consumer may write to the item.
            self._unfed = copies, None if mask is None else mask.clone()
        return item

    def _feed(self) -> None:
        if self._unfed is None:
            return
        (leaves, mask), self._unfed = self._unfed, None
        value: Any = nest(leaves)
        for name in key_path(self._key):
            value = value[name]
        try:
            if mask is None:
                self._normalizer.update(value)
            else:
                self._normalizer.update(value, mask)
        except NotFinite as error:
            raise NotFinite(error.args[0], key_path(self._key)) from None

    def _fb_settings(self) -> dict[str, Any]:
        return {"key": list(key_path(self._key))}

    def get_state(self) -> State:
        statistics = {name: value.clone() for name, value in self._normalizer.state_dict().items()}
        return super().get_state() | {"unfed": self._unfed, "statistics": statistics}

    def reset(self, initial_state: State | None = None) -> None:
        """A restart keeps the item that has yet to be fed."""
        super().reset(initial_state)
        if initial_state:
            self._normalizer.load_state_dict(initial_state["statistics"])
            self._unfed = initial_state["unfed"]
