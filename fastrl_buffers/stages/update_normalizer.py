"""UpdateNormalizer: feeds a stream to a Normalizer, one item behind."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..core.checks import check_keys
from ..core.leaves import Key, key_path, keys_under, nest
from ..core.pipe import Pipe, State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..core.spec import spec_of
from ..normalizer import Normalizer, NotFinite


class UpdateNormalizer(Pipe):
    """Passes items on, and feeds each to `normalizer` when the next is asked for, or the stream ends.

    So a rollout is learned from under the statistics that it was gathered with. `key` names what is fed, and may be the
    top of nested keys. The padding of sequences is left out. A checkpoint of the graph has the normalizer's statistics.
    """

    normalizer = Setting(fixed=True)
    key = Setting(lambda name, key: check_keys(name, [key])[0], fixed=True)

    def __init__(self, source: Iterable[Any], normalizer: Normalizer, key: Key = "obs") -> None:
        super().__init__(source)
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"normalizer must be a Normalizer, not {type(normalizer).__name__}")
        if spec_of(self.source).order == "drawn":
            raise ValueError(
                "UpdateNormalizer would count each row as often as it is drawn from the buffer; put it before the "
                "stage that samples, or behind an Epochs"
            )
        self.normalizer, self.key = normalizer, key
        self._unfed: tuple[dict[Key, Tensor], Tensor | None] | None = None  # The last item's leaves, and their mask.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """It asks for one step at a time, since the policy may use the normalizer."""
        self._feed()
        try:
            rows = self.source.pull(ONE_STEP)
        except StopIteration:
            self.normalizer._fb_report(wait=True, top=key_path(self.key))
            raise
        chosen = keys_under(rows.keys(), self.key)
        if not chosen and rows.keys():
            raise ValueError(f"UpdateNormalizer has key={self.key!r}, but its items have only {list(rows.keys())}")
        if chosen:
            mask = "mask" if rows.layout.time else ("mask", *key_path(self.key))
            copies = {key: rows[key].clone() for key in chosen}  # The consumer may write to the item.
            self._unfed = copies, rows[mask].clone() if mask in rows.layout.fields else None
        return rows

    def _feed(self) -> None:
        if self._unfed is None:
            return
        (leaves, mask), self._unfed = self._unfed, None
        value: Any = nest(leaves)
        for name in key_path(self.key):
            value = value[name]
        try:
            if mask is None:
                self.normalizer.update(value)
            else:
                self.normalizer.update(value, mask)
        except NotFinite as error:
            raise NotFinite(error.args[0], key_path(self.key)) from None

    def _fb_settings(self) -> dict[str, Any]:
        return {"key": list(key_path(self.key))}

    def get_state(self) -> State:
        statistics = {name: value.clone() for name, value in self.normalizer.state_dict().items()}
        return super().get_state() | {"unfed": self._unfed, "statistics": statistics}

    def reset(self, initial_state: State | None = None) -> None:
        """A restart keeps the item that has yet to be fed."""
        super().reset(initial_state)
        if initial_state:
            self.normalizer.load_state_dict(initial_state["statistics"])
            self._unfed = initial_state["unfed"]
