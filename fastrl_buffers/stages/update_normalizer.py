"""UpdateNormalizer: feeds a stream to a Normalizer, one item behind."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..core import ranks
from ..core.checks import check_bool, check_keys
from ..core.leaves import Key, key_path, keys_under, nest
from ..core.pipe import Pipe, State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..core.spec import spec_of
from ..normalizer import Normalizer, NotFinite


class UpdateNormalizer(Pipe):
    """Passes items on, and feeds each to `normalizer` when the next is asked for, or the stream ends.

    So a rollout is learned from under the statistics that it was gathered with. `key` names what is fed, and may be the
    top of nested keys. The padding of sequences is left out. A checkpoint of the graph has the normalizer's statistics.

    In a `torch.distributed` group it needs `sync`. With True, every rank's normalizer is fed the rows of all ranks,
    which must take equally many items. With False it is fed only its own, and DDP keeps only those of rank 0.
    """

    normalizer = Setting(fixed=True)
    key = Setting(lambda name, key: check_keys(name, [key])[0], fixed=True)
    sync = Setting(or_none(check_bool), fixed=True)

    def __init__(
        self, source: Iterable[Any], normalizer: Normalizer, key: Key = "obs", *, sync: bool | None = None
    ) -> None:
        super().__init__(source)
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"normalizer must be a Normalizer, not {type(normalizer).__name__}")
        if spec_of(self.source).order == "drawn":
            raise ValueError(
                "UpdateNormalizer would count each row as often as it is drawn from the buffer; put it before the "
                "stage that samples, or behind an Epochs"
            )
        self.normalizer, self.key, self.sync = normalizer, key, sync
        self._require_sync_among_ranks()
        # The last item's leaves, and their mask. After Offsets, each leaf may have a mask of its own.
        self._unfed: tuple[dict[Key, Tensor], Tensor | dict[Key, Tensor] | None] | None = None

    def _require_sync_among_ranks(self) -> None:
        if self.sync is None and ranks.world_size() > 1:
            raise ValueError(
                f"UpdateNormalizer runs on {ranks.world_size()} ranks, whose statistics would differ; pass sync=True "
                "to merge the rows of all ranks, or sync=False if each is to count only its own"
            )

    def _fb_wake(self) -> None:
        self._require_sync_among_ranks()  # The group may be younger than this stage.
        super()._fb_wake()

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """It asks for one step at a time, since the policy may use the normalizer."""
        self._feed()
        try:
            rows = self.source.pull(ONE_STEP)
        except StopIteration:
            self.normalizer._fb_report(wait=True, top=key_path(self.key))
            raise
        key = self.key
        chosen = [key] if key in rows.layout.positions else keys_under(rows.keys(), key)
        if not chosen and rows.keys():
            raise ValueError(f"UpdateNormalizer has key={self.key!r}, but its items have only {list(rows.keys())}")
        if rows.layout.has("present") and rows.layout.has("source"):
            _refuse_padding(rows, chosen)
        if chosen:
            copies = {key: rows[key].clone() for key in chosen}  # The consumer may write to the item.
            if rows.layout.ragged_keys:
                self.normalizer._fb_refuse_ragged(_part_at(copies, self.key), key_path(self.key))
            self._unfed = copies, _masks_of(rows, chosen)
        return rows

    def _feed(self) -> None:
        if self._unfed is None:
            return
        (leaves, mask), self._unfed = self._unfed, None
        arguments = [_part_at(leaves, self.key)]
        if mask is not None:
            arguments.append(_part_at(mask, self.key) if isinstance(mask, dict) else mask)
        options: dict[str, Any] = {"sync": True} if self.sync else {}
        try:
            self.normalizer.update(*arguments, **options)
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


def _refuse_padding(rows: Rows, keys: list[Key]) -> None:
    """A Normalizer has one count for all entries of a vector, so it cannot leave out those that a Mixer has padded."""
    for key in keys:
        present = ("present", *key_path(key))
        if present in rows.layout.fields and not rows[present].all():
            raise ValueError(
                f"UpdateNormalizer would count the zeros with which a Mixer has padded {key!r}; build the Normalizer "
                "with from_stats, from fb.stats(batches) or from each reader's stats"
            )


def _masks_of(rows: Rows, keys: list[Key]) -> Tensor | dict[Key, Tensor] | None:
    """Returns a copy of the mask of the real steps: that of sequences, or those that Offsets has given these keys."""
    fields = rows.layout.fields
    if rows.layout.time:
        return rows["mask"].clone() if "mask" in fields else None
    if not rows.layout.has("mask"):
        return None
    masks = {}
    for key in keys:
        path = key_path(key)
        for name in (("mask", *path[:depth]) for depth in range(1, len(path) + 1)):
            if name in fields:
                masks[key] = rows[name].clone()
    return masks or None


def _part_at(leaves: dict[Key, Tensor], key: Key) -> Any:
    if key in leaves:
        return leaves[key]
    part: Any = nest(leaves)
    for name in key_path(key):
        part = part[name]
    return part
