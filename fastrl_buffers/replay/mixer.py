"""Mixer: several buffers sampled as one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_float, check_keys
from ..core.devices import send, send_floats
from ..core.layout import Layout
from ..core.leaves import CPU, Key, flatten, key_path, keys_under
from ..core.rows import Rows
from ..core.settings import KeptSetting, or_none
from ..core.spec import Spec, joined, per_signal
from ..core.steps import FINAL_OBS_MISSING, MERGED, reads_next, refuse_keys
from ..core.tasks import join_tasks, renumbered
from ..kernels.sumtree import unissued
from . import argument_checks, joining
from .argument_checks import UnknownKey
from .base import Keys, Lookup, to_device
from .buffer import ReplayBuffer
from .joining import JoinedBuffer, Sample, Update
from .n_step import NStep
from .padding import Padding
from .units import Unit, dimensions_under

_MOST_PADDINGS = 64


class _Tasks(NamedTuple):
    """A Mixer's tasks. A text keeps its number for good."""

    texts: Mapping[int, str] = {}
    of_buffers: Sequence[Mapping[int, str]] = ()  # As they were when they were last joined.
    changes: Sequence[dict[int, int]] = ()  # For each buffer, the numbers that are others in the Mixer.


class Mixer(JoinedBuffer):
    """Several buffers that act as one. `add` goes to the first, and each batch is shared out among all by `ratios`.

    A sample's int64 `source` says which buffer each entry came from, and the entries come in that order. If a buffer
    cannot give its share, the others make up for it, so a batch is always full. Where the buffers' keys differ, `keys`
    chooses what to sample. A sample's `index` is the Mixer's own: hand it back to the Mixer's `update_priority` and
    `update`, which find each row's buffer. So is its `task_index`, whose texts are in `tasks`. Where some buffers give
    n-step rows, every reward comes with its `span` and `discount`. Each buffer normalises the `weight` of its own
    entries. Samples are put on the first buffer's device.

    With `pad`, vectors are padded with zeros to the widest of all buffers, and a key that a buffer lacks, such as a
    camera, is filled with zeros. `("present", *key)` marks what is real, for `obs`, `next_obs`, `action` and any other
    key in which the buffers differ. It has the shape of a leaf of vectors, and otherwise one bool for each step.
    """

    _first_arguments: Mapping[str, Any] = {}  # As in Part.
    _fb_tasks = _Tasks()
    _pad = False

    def __init__(
        self,
        buffers: Sequence[ReplayBuffer],
        ratios: Sequence[float],
        *,
        keys: Iterable[Key] | None = None,
        pad: bool = False,
    ) -> None:
        if not (isinstance(buffers, list | tuple) and buffers and all(isinstance(b, ReplayBuffer) for b in buffers)):
            raise TypeError("buffers must be a list of one or more ReplayBuffers")
        if len({buffer.unit and buffer.unit.start_step for buffer in buffers}) > 1:
            raise ValueError("buffers must all give rows, or all sequences with one burn_in; give them alike units")
        self._buffers = tuple(buffers)
        self._pad = check_bool("pad", pad)
        self._fb_paddings: dict[Any, Padding] = {}  # By all that they follow from.
        self._fb_set_keys(keys)
        self._fb_set_ratios(ratios)
        self._first_arguments = {"ratios": list(self._ratios)}
        self._owed: Sequence[float] = [0.0] * len(buffers)  # By buffer, the entries that rounding has cost it so far.

    def _fb_set_keys(self, keys: Iterable[Key] | None) -> None:
        self._keys = or_none(check_keys)("keys", keys)

    def _fb_set_ratios(self, ratios: Sequence[float]) -> None:
        shares = tuple(check_float("ratios", ratio) for ratio in ratios) if isinstance(ratios, Iterable) else ()
        if len(shares) != len(self._buffers) or not any(shares):
            raise ValueError(f"ratios must be {len(self._buffers)} numbers, one for each buffer and not all 0")
        self._ratios = shares

    buffers = KeptSetting("_buffers")
    ratios = KeptSetting("_ratios", _fb_set_ratios)
    keys = KeptSetting("_keys", _fb_set_keys)
    pad = KeptSetting("_pad")

    @property
    def capacity(self) -> int:
        """The sum of the buffers' capacities."""
        return sum(buffer.capacity for buffer in self._buffers)

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    @property
    def nbytes(self) -> int:
        """The bytes that the rows of all buffers take now."""
        return sum(buffer.nbytes for buffer in self._buffers)

    @property
    def _fb_unit(self) -> Unit | None:
        return self._buffers[0].unit

    @property
    def _fb_device(self) -> torch.device | None:
        return self._buffers[0]._fb_device

    # The Mixer's index

    def _fb_held(self) -> list[range]:
        return [range(*buffer._fb_internals.serial_range()) for buffer in self._buffers]

    def _fb_index(self, serials: Any, buffer: int) -> Any:
        """A Mixer's indices are negative, so that no plain buffer takes them by mistake."""
        return ~joining.joint_index(serials, buffer, len(self._buffers))

    def _fb_locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joint = ~index
        if unissued(joint, 2**63 - 1) >= 0 and (index >= 0).any():
            raise IndexError(f"index {index[index >= 0][0]} was never issued by a Mixer; pass its sample's 'index'")
        return joining.split_index(joint, len(self._buffers))

    # Adding

    def accept(self, spec: Spec) -> dict[int, int]:
        """Tells the first buffer what stream it will be fed. An NStep that has no gamma to go by follows it too."""
        changes = self._buffers[0].accept(spec)
        for buffer in self._buffers[1:]:
            if isinstance(buffer.unit, NStep) and buffer.spec.gamma is None:
                buffer.unit.accept(spec.replace(gamma_source=None, bootstrap_terminal=None))
        return changes

    def add(self, steps: Mapping[Any, Any] | Rows, error: Any = None) -> Tensor:
        """Adds to the first buffer, and returns the Mixer's index of the new rows."""
        first = self._buffers[0]
        index = self._fb_added(first.add(steps) if error is None else first.add(steps, error))
        return torch.from_numpy(np.arange(index.start, index.stop, index.step))

    def add_rows(self, rows: Rows) -> range:
        """Adds Rows to the first buffer, as stages do."""
        return self._fb_added(self._buffers[0].add_rows(rows))

    def _fb_added_layout(self) -> Layout | None:
        return self._buffers[0]._fb_internals.layout()

    def _fb_added(self, serials: object) -> range:
        if not isinstance(serials, range):  # A subclass's `add` may return nothing.
            return range(0)
        return range(self._fb_index(serials.start, 0), self._fb_index(serials.stop, 0), -len(self._buffers))

    # Specs and tasks

    @property
    def spec(self) -> Spec:
        """The spec of the rows that its buffers were fed."""
        return self._fb_joined([buffer.spec for buffer in self._buffers])

    @property
    def sample_spec(self) -> Spec:
        """The spec of its samples."""
        specs = [buffer.sample_spec for buffer in self._buffers]
        spec = self._fb_joined(specs)
        return spec.replace(kind="merged") if any(each.kind == "merged" for each in specs) else spec

    def _fb_joined(self, specs: list[Spec]) -> Spec:
        return joined(specs).replace(tasks=dict(self._fb_joined_tasks().texts) or None)

    def _fb_joined_tasks(self) -> _Tasks:
        of_buffers = [buffer._fb_internals.spec.tasks or {} for buffer in self._buffers]
        if of_buffers != self._fb_tasks.of_buffers:
            texts = dict(self._fb_tasks.texts)
            changes = [join_tasks(texts, dict(tasks)) for tasks in of_buffers]
            self._fb_tasks = _Tasks(texts, [*map(dict, of_buffers)], changes)
        return self._fb_tasks

    # Sampling

    def _fb_padding(self, keys: Keys, through_units: bool) -> Padding | None:
        if not self._pad:
            return None
        layouts = [buffer._fb_internals.layout() for buffer in self._buffers]
        purpose = keys, through_units, *layouts
        padding = self._fb_paddings.get(purpose)
        if padding is None:
            if len(self._fb_paddings) > _MOST_PADDINGS:
                self._fb_paddings.clear()
            units = [buffer.unit if through_units else None for buffer in self._buffers]
            padding = self._fb_paddings[purpose] = Padding(layouts, units, keys)
        return padding

    def _fb_shares(self, batch_size: int) -> tuple[list[int], list[float]] | None:
        """As `share_by_ratios`, among the buffers that can give their share. None if no batch can be drawn."""
        ratios = list(self._ratios)
        while any(ratios):
            counts, owed = share_by_ratios(batch_size, ratios, self._owed)
            unable = [i for i, count in enumerate(counts) if count and not self._buffers[i].can_sample(count)]
            if not unable:
                return counts, owed
            ratios[min(unable, key=lambda i: len(self._buffers[i]))] = 0
        return None

    def can_sample(self, batch_size: int | tuple[int, int]) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        return self._fb_shares(argument_checks.check_batch_shape(batch_size)[-1]) is not None

    def _fb_draw_batch(self, batch_size: int, keys: Keys) -> Sample:
        shares = self._fb_shares(batch_size)
        if shares is None:
            reasons = [
                f"buffer {i}: {buffer._fb_internals.why_not_sample()}"
                for i, buffer in enumerate(self._buffers)
                if self._ratios[i]
            ]
            raise ValueError(
                f"cannot sample batch_size={batch_size}: no buffer with a ratio above 0 can give its share "
                f"({'. '.join(reasons)})"
            )
        (counts, owed), reading, samples = shares, _Reading(self, keys, through_units=True), {}
        into = reading.make_room(dict(enumerate(counts)))
        for source, (buffer, count) in enumerate(zip(self._buffers, counts)):
            if count:
                asked = reading.keys_to_ask(source)
                try:
                    if self._pad and getattr(buffer.sample, "__func__", None) is ReplayBuffer.sample:
                        leaves = buffer._fb_internals.sample(count, asked, into=into.get(source))
                    else:  # The `sample` may be a user's own, which cannot be told where to write.
                        leaves = flatten(buffer.sample(count) if asked is None else buffer.sample(count, keys=asked))
                except UnknownKey as error:
                    raise error.of_buffer(source) from None
                samples[source] = reading.as_own(leaves, source)
        leaves = reading.join(samples)
        self._owed = owed
        return leaves

    def _fb_look_up(self, lookup: Lookup) -> Sample:
        reads_keys = lookup.what in ("rows", "entries")
        reading = _Reading(self, lookup.keys if reads_keys else ("index",), through_units=lookup.what == "entries")

        def ask(parts: dict[int, Lookup]) -> Sample:
            answers, into = {}, reading.make_room({source: len(part.index) for source, part in parts.items()})
            for source, part in parts.items():
                internals = self._buffers[source]._fb_internals
                try:
                    leaves = internals.look_up(part._replace(keys=reading.keys_to_ask(source)), into=into.get(source))
                except UnknownKey as error:
                    raise error.of_buffer(source) from None
                if not reads_keys:
                    answers[source] = leaves | {"index": self._fb_index(leaves["index"], source)}
                elif leaves:
                    answers[source] = reading.as_own(leaves, source)
            return reading.join(answers) if reads_keys else joining.concatenate(list(answers.values()))

        return joining.look_up(lookup, *self._fb_locate(lookup.index), ask)

    # Updating

    def reset_max_priority(self) -> None:
        """Calls `reset_max_priority` of each buffer."""
        for buffer in self._buffers:
            buffer.reset_max_priority()

    def _fb_update_all(self, method: str, updates: dict[int, Update]) -> None:
        """The first buffer checks its part as it makes it, and the others do so beforehand."""
        calls: list[tuple[Any, Tensor, Any]] = []
        for source, (serials, values) in updates.items():
            buffer = self._buffers[source]
            if method == "update":
                values = renumbered(values, {new: old for old, new in self._fb_joined_tasks().changes[source].items()})
                if padding := self._fb_padding(tuple(values), through_units=False):
                    values = padding.as_stored(values, source)
            if calls:
                internals = buffer._fb_internals
                (internals.check_value_update if method == "update" else internals.check_priority_update)(
                    serials, values
                )
            tensors = values if method == "update" else torch.from_numpy(values)
            calls.append((getattr(buffer, method), torch.from_numpy(serials), tensors))
        for call, index, tensors in calls:
            call(index, tensors)

    # Checkpoints and pickles

    def _fb_describe(self) -> dict[str, Any]:
        """What a load must find unchanged."""
        return {"kind": "Mixer", **self._first_arguments}

    def _fb_get_state(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "owed": np.array(self._owed), "tasks": dict(self._fb_tasks.texts)}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.ratios, self._owed, self._fb_tasks = (
            state["ratios"],
            state["owed"].tolist(),
            _Tasks(state.get("tasks", {})),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fb_tasks": dict(self._fb_tasks.texts), "_fb_paddings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fb_tasks=_Tasks(state.get("_fb_tasks", {})), _fb_paddings={})

    def __repr__(self) -> str:
        return f"Mixer({list(self._buffers)}, {list(self._ratios)}{', pad=True' if self._pad else ''})"


def share_by_ratios(count: int, ratios: Sequence[float], owed: Sequence[float]) -> tuple[list[int], list[float]]:
    """Returns how many of `count` entries each buffer gives, and what rounding has then cost each.

    The buffers that are `owed` the most are rounded up, so that in the long run rounding favours none.
    """
    total = sum(ratios)
    exact = [count * ratio / total for ratio in ratios]
    counts = [math.floor(share + 1e-9) for share in exact]
    if left := count - sum(counts):
        claimants = [i for i, share in enumerate(exact) if share - counts[i] > 1e-9]
        for i in sorted(claimants, key=lambda i: -(owed[i] + exact[i] - counts[i]))[:left]:
            counts[i] += 1
    return counts, [before + share - given for before, share, given in zip(owed, exact, counts)]


class _Reading:
    """How one call to a Mixer reads each of its buffers, and makes their leaves alike."""

    def __init__(self, mixer: Mixer, keys: Keys, through_units: bool) -> None:
        self._mixer, self._buffers, self._through_units = mixer, mixer.buffers, through_units
        chosen = keys or mixer.keys
        own = ("source", "present") if mixer.pad else ("source",)
        self._keys = None if chosen is None else tuple(key for key in chosen if key_path(key)[0] not in own)
        if mixer.pad and through_units and self._keys and reads_next(self._keys) and _sequences_lack_final_obs(mixer):
            self._keys += (FINAL_OBS_MISSING,)  # As in one buffer, only it tells a loss which steps must not bootstrap.
        self._padding = mixer._fb_padding(self._keys, through_units)  # noqa: SLF001
        self._images: Sample = {}  # Of the joined sample, if they are made before it is read.
        self._task_changes = mixer._fb_joined_tasks().changes
        self._merged: list[int] = []  # The buffers whose rewards are sums over several steps, if any reward is read.
        if self._keys is None or "reward" in self._keys:
            self._merged = [i for i, buffer in enumerate(self._buffers) if _gives_merged_rows(buffer, through_units)]

    def _keys_of(self, source: int) -> Keys:
        """Returns those of the chosen keys that this buffer must give. Any others are filled in."""
        if self._keys is None or self._padding is None:
            return self._keys
        return tuple(key for key in self._keys if self._padding.has(source, key)) or ("index",)

    def keys_to_ask(self, source: int) -> Keys:
        keys = self._keys_of(source)
        if keys is None or not self._merged:
            return keys
        if source in self._merged:
            return (*keys, *MERGED)
        return (*(key for key in keys if key not in MERGED), "terminated")

    def make_room(self, counts: dict[int, int]) -> dict[int, Sample]:
        """Returns for each buffer its parts of the joined sample's images, so that it can write them just once."""
        if self._padding is None or not self._through_units or self._mixer._fb_device is not None:
            return {}
        self._images, parts = self._padding.empty_images(counts)
        return parts

    def join(self, samples: dict[int, Sample]) -> Sample:
        """Returns one sample with the entries of these, which `as_own` has given."""
        samples = dict(zip(samples, joining.pad_to_one_length(list(samples.values()))))
        if self._padding:
            return self._padding.join(samples, self._images)
        joining.require_alike(samples, ", or if vectors differ in width or cameras are missing, pad=True")
        return joining.concatenate(list(samples.values()))

    def as_own(self, leaves: Sample, source: int) -> Sample:
        """Returns a buffer's leaves as the Mixer gives them. Of what a unit adds, `keys` keeps what all units add."""
        if self._merged and source not in self._merged and "reward" in leaves:
            leaves |= self._as_one_step(leaves, source)
        if self._keys is not None:
            for wanted in self._keys_of(source) or ():
                if not keys_under(leaves, wanted) and self._through_units:
                    raise UnknownKey(wanted, list(leaves)).of_buffer(source)
            added = set.intersection(*(set(buffer.unit.adds if buffer.unit else ()) for buffer in self._buffers))
            kept = [*self._keys, "index", "weight", *sorted(added), *(MERGED if self._merged else ())]
            leaves = {key: leaves[key] for top in kept for key in keys_under(leaves, top)}
        if self._padding is None and ("source" in leaves or tuple in map(type, leaves)):
            refuse_keys("Mixer", leaves, ("source",))
        leaves = renumbered(leaves, self._task_changes[source])
        index = leaves["index"]
        if index.is_cpu:  # numpy takes a fraction of the time for so few numbers.
            serials = index.numpy()
            leaves["source"] = torch.from_numpy(np.full(serials.shape, source, np.int64))
            leaves["index"] = torch.from_numpy(self._mixer._fb_index(serials, source))
        else:
            leaves["source"], leaves["index"] = torch.full_like(index, source), self._mixer._fb_index(index, source)
        return to_device(leaves, self._mixer._fb_device or CPU)

    def _as_one_step(self, leaves: Sample, source: int) -> Sample:
        """Returns the `span` and `discount` of single steps, by the gamma of the buffers with n-step rows."""
        spec = joined([self._buffers[i].sample_spec for i in self._merged])
        reward, shape = leaves["reward"], leaves["index"].shape
        if spec.gamma is None or "terminated" not in leaves or leaves["terminated"].shape != shape:
            raise ValueError(
                f"buffer {self._merged[0]} gives merged rows and buffer {source} single steps, whose 'discount' is "
                f"unknown; give buffer {source} unit=NStep(1, gamma), or fill it through a StepMerger"
            )
        signals = tuple(reward.shape[len(shape) :])
        gamma, bootstraps = per_signal(spec.gamma, spec.bootstrap_terminal or False, signals)
        if_terminated, otherwise = send_floats(np.stack([gamma * bootstraps, gamma]), reward.device).float()
        terminated = send(leaves["terminated"], reward.device)
        discount = torch.where(terminated[..., None], if_terminated, otherwise).view(reward.shape)
        return {"span": torch.ones_like(terminated, dtype=torch.int64), "discount": discount}


def _sequences_lack_final_obs(mixer: Mixer) -> bool:
    layouts = (buffer._fb_internals.layout() for buffer in mixer.buffers if dimensions_under(buffer.unit) > 1)
    return any(layout is not None and layout.has(FINAL_OBS_MISSING) for layout in layouts)


def _gives_merged_rows(buffer: ReplayBuffer, through_unit: bool) -> bool:
    if buffer.unit is not None:
        return through_unit and set(MERGED) <= set(buffer.unit.adds)
    layout = buffer._fb_internals.layout()
    return buffer.spec.kind == "merged" if layout is None else MERGED.keys() <= layout.fields.keys()
