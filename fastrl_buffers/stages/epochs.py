"""Epochs: a source that goes through a buffer's eligible starts, each once an epoch."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase

from ..core import ranks
from ..core.checks import check_bool, check_int
from ..core.leaves import Key
from ..core.pipe import Pipe, State, derived
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting, or_none
from ..core.spec import Spec
from ..replay.base import BufferBase, Lookup, check_chosen_keys
from ..replay.mixer import Mixer, share_by_ratios
from ..system.processes import LoaderWorker

_NO_STARTS = np.empty(0, np.int64)


class _Mixing(NamedTuple):
    """How far an Epochs has got in each buffer of a Mixer. Each field has an entry for each, or else none."""

    waiting: Sequence[np.ndarray] = ()  # The serial numbers that are left of its current pass.
    passes: Sequence[int] = ()  # How many passes it has begun.
    owed: Sequence[float] = ()  # As in `share_by_ratios`.


def _check_buffer(name: str, buffer: Any) -> BufferBase:
    if not isinstance(buffer, BufferBase):
        raise TypeError(f"{name} must be a ReplayBuffer, a Mixer or a ShardedBuffer, not {type(buffer).__name__}")
    return buffer


class Epochs(Pipe):
    """Gives each eligible start of `buffer` once an epoch, shuffled, and read through the buffer's unit.

    An epoch has the starts that were eligible when it began, less those that leave the buffer before their turn. The
    buffer's sampler is not used, and `weight` is 1. Under a DataLoader, the workers share out the batches. Rows with
    `final_obs_missing` that no sample would have are given if `keys` leaves out `next_obs`.

    Over a Mixer, each batch is shared out by its ratios. Each buffer's starts are given once before any comes again,
    and an epoch has as many entries as all buffers with a ratio above 0 have starts.

    Args:
        batch_size: The size of each batch but an epoch's last.
        epochs: How many epochs there are. With None, it never ends.
        keys: The keys to read, as in `ReplayBuffer.sample`.
        drop_last: Leave out an epoch's last batch if it is smaller than the others.
        seed: The seed for shuffling. All ranks need the same one.
        rank: This process's number among `world_size`. In a `torch.distributed` group, both must be given.
        world_size: How many processes share out each epoch. All get equally many starts, for which up to
            `world_size - 1` are given twice. The state of any rank serves all.

    `epoch` is the number of the last batch's epoch, from 0. `len` counts the batches that a whole loop gives this rank,
    over all epochs, if the buffer stays as it is now.
    """

    buffer = Setting(_check_buffer, fixed=True, shown=True)
    batch_size = Setting(check_int, shown=True, saved=True)
    epochs = Setting(or_none(check_int), shown=True)
    keys = Setting(check_chosen_keys)
    drop_last = Setting(check_bool)
    seed = Setting(fixed=True)
    rank = Setting(fixed=True)
    world_size = Setting(check_int, fixed=True, saved=True)
    _fb_repeats = True

    def __init__(
        self,
        buffer: Any,
        batch_size: int,
        *,
        epochs: int | None = 1,
        keys: Iterable[Key] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__()
        self.buffer, self.batch_size, self.epochs, self.keys = buffer, batch_size, epochs, keys
        self.drop_last, self.seed, self.world_size = drop_last, seed, 1 if world_size is None else world_size
        self.rank = check_int("rank", rank or 0, 0, self.world_size - 1)
        self._knows_its_share = world_size is not None and (rank is not None or world_size == 1)
        self._require_share_among_ranks()
        if seed is None and self.world_size > 1:
            raise ValueError(f"world_size={world_size} needs a seed, the same on all ranks, or their shares overlap")
        self._entropy = secrets.randbits(63) if seed is None else check_int("seed", seed, 0)
        self._shuffles = 0  # The epochs that were ever begun. A restart does not repeat their orders.
        self._worker, self._workers = 0, 1
        self._mixing = _Mixing()
        self._fb_rewind()

    def _require_share_among_ranks(self) -> None:
        if not self._knows_its_share and (count := ranks.world_size()) > 1:
            raise ValueError(
                f"Epochs runs on {count} ranks, which would all get the same rows; to share them out, pass "
                f"rank=torch.distributed.get_rank(), world_size={count} and one seed. For all rows, pass world_size=1"
            )

    def _fb_wake(self) -> None:
        self._require_share_among_ranks()  # The group may be younger than this stage.
        super()._fb_wake()

    @property
    def epoch(self) -> int:
        return max(0, self._epochs_begun - 1)

    @derived
    def spec(self) -> Spec:
        return self.buffer.sample_spec.replace(order="shuffled")

    _fb_way_to_end = "give it epochs=1"

    def _fb_is_endless(self) -> bool:
        return self.epochs is None

    def __len__(self) -> int:
        if self.epochs is None:  # `list` and progress bars take a TypeError to mean that there is no length.
            raise TypeError("an Epochs with epochs=None never ends, so it has no len; give it a number of epochs")
        batches, left = divmod(self._fb_share_of(self._fb_count_starts()), self.batch_size)
        return self.epochs * (batches + bool(left and not self.drop_last))

    def __bool__(self) -> bool:
        """It is true like any other pipe, whatever its length."""
        return True

    def _fb_count_starts(self) -> int:
        buffer = self.buffer
        if not isinstance(buffer, Mixer):
            return len(buffer._fb_starts(self.keys))
        drawn = (each for each, ratio in zip(buffer.buffers, buffer.ratios) if ratio)
        return sum(len(each._fb_starts(self._fb_keys_read())) for each in drawn)

    def _fb_share_of(self, starts: int) -> int:
        """Returns how many of that many starts each rank gets."""
        return -(-starts // self.world_size)

    def _fb_rewind(self) -> None:
        self._order = np.empty(0, np.int64)  # This epoch's starts, for the ranks in turn. It is never written to.
        self._position = 0
        self._size = 0  # This rank's entries in this epoch. Over a Mixer, they are chosen batch by batch.
        self._epochs_begun = 0
        self._batches = 0  # Of all workers together.

    def next(self) -> TensorDictBase:
        while True:
            count = min(self.batch_size, self._size - self._position)
            if count < (self.batch_size if self.drop_last else 1):
                self._fb_begin_epoch()
                continue
            starts, mixing = (
                self._order[self.rank :: self.world_size][self._position : self._position + count],
                self._mixing,
            )
            starts = np.ascontiguousarray(starts)
            if not len(starts):
                starts, mixing = self._fb_mixed_starts(count)
            is_own = self._batches % self._workers == self._worker
            leaves = self.buffer._fb_look_up(Lookup("entries", starts, starts, self.keys)) if is_own else {}
            batch = self.buffer._fb_to_batch(leaves) if leaves else None
            self._position, self._batches, self._mixing = self._position + count, self._batches + 1, mixing
            if batch is not None:
                return batch

    def _fb_begin_epoch(self) -> None:
        if self.epochs is not None and self._epochs_begun >= self.epochs:
            raise StopIteration
        if isinstance(self.buffer, Mixer):
            starts, total = _NO_STARTS, self._fb_count_starts()
        else:
            starts = self.buffer._fb_starts(self.keys)
            total = len(starts)
        if not total:
            raise self._fb_no_starts_error()
        seeded_generator(self._entropy, Stream.EPOCHS, self._shuffles).shuffle(starts)
        share = self._fb_share_of(total)
        if self.drop_last and share < self.batch_size:
            raise ValueError(
                f"drop_last leaves no batch, since batch_size={self.batch_size} is above {share} starts; lower it"
            )
        if self.world_size > 1 and len(starts):
            starts = np.resize(starts, share * self.world_size)
        counts = starts, share, 0, self._epochs_begun + 1, self._shuffles + 1
        self._order, self._size, self._position, self._epochs_begun, self._shuffles = counts

    def _fb_keys_read(self) -> Any:
        """Of a Mixer."""
        return self.keys or self.buffer.keys

    def _fb_no_starts_error(self) -> ValueError:
        return ValueError(
            f"{self.buffer} has no eligible start, so Epochs has nothing to give; add rows first, or if all have "
            "final_obs_missing, leave next_obs out of keys"
        )

    def _fb_mixed_starts(self, count: int) -> tuple[np.ndarray, _Mixing]:
        """Returns this rank's next `count` starts of a Mixer, and how far that takes each buffer."""
        mixer: Any = self.buffer
        buffers, mixing = mixer.buffers, self._mixing
        if not mixing.passes:
            mixing = _Mixing([_NO_STARTS] * len(buffers), [0] * len(buffers), [0.0] * len(buffers))
        waiting, passes = list(mixing.waiting), list(mixing.passes)

        def begin_pass(i: int) -> bool:
            starts = buffers[i]._fb_starts(self._fb_keys_read())
            seeded_generator(self._entropy, Stream.EPOCHS, i, passes[i]).shuffle(starts)
            waiting[i], passes[i] = starts, passes[i] + bool(len(starts))
            return bool(len(starts))

        ratios = [ratio if ratio and (len(waiting[i]) or begin_pass(i)) else 0 for i, ratio in enumerate(mixer.ratios)]
        if not any(ratios):
            raise self._fb_no_starts_error()
        counts, owed = share_by_ratios(count, ratios, mixing.owed)
        index = []
        for i, share in enumerate(counts):
            taken, missing = [_NO_STARTS], share * self.world_size
            while missing and (len(waiting[i]) or begin_pass(i)):
                taken.append(waiting[i][:missing])
                waiting[i], missing = waiting[i][missing:], missing - len(taken[-1])
            index.append(mixer._fb_index(np.concatenate(taken)[self.rank :: self.world_size], i))
        return np.concatenate(index), _Mixing(waiting, passes, owed)

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Every worker shuffles alike, and reads its share of the batches."""
        if self.world_size == 1:  # The workers are new in each loop over a DataLoader, and must not repeat an order.
            self._entropy ^= worker.epoch_seed % 2**63
        if worker.takes_a_share_of("the buffer of an Epochs"):
            self._worker, self._workers = worker.number, worker.workers

    def get_state(self) -> State:
        return super().get_state() | {
            "order_of_all_ranks": self._order,
            "world_size": self.world_size,
            "position": self._position,
            "size": self._size,
            "mixing": [*map(list, self._mixing)],
            "epochs_begun": self._epochs_begun,
            "batches": self._batches,
            "entropy": self._entropy,
            "shuffles": self._shuffles,
        }

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state and (saved := initial_state.get("world_size", self.world_size)) != self.world_size:
            raise ValueError(f"the state is of world_size={saved}, but here that is {self.world_size}; build it alike")
        super().reset(initial_state)
        self._fb_rewind()
        if initial_state:
            self._position = initial_state["position"]
            if "order" in initial_state:  # An older state has only its own rank's starts.
                self._order = initial_state["order"].repeat(self.world_size)
            else:
                self._order = initial_state["order_of_all_ranks"]
            self._size = initial_state.get("size", len(self._order) // self.world_size)  # Older states lack these two.
            self._mixing = _Mixing(*initial_state.get("mixing", ()))
            self._epochs_begun, self._batches = initial_state["epochs_begun"], initial_state["batches"]
            self._entropy, self._shuffles = initial_state["entropy"], initial_state["shuffles"]
