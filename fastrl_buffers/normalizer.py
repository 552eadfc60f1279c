"""Normalizer: a module that standardises observations by their running mean and variance."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, distributed, nn

from .core import ranks
from .core.checks import check_float, check_int
from .core.devices import LateAlarm, is_recorded, send_floats, widest_float
from .core.leaves import Key, as_dense, as_tensor, key_of, key_path
from .core.private_apis import Matcher, cpu_allocator, tensor_matcher
from .core.ragged import Ragged
from .core.spec import columns_of_space
from .kernels.moments import EPS, merge_moments, merge_rows, standardise, store_merged

_PIECE = 1 << 22  # An update converts this many numbers to float64 at a time.
_STATS_OF_MODE = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}


class Moments(NamedTuple):
    """The running mean and variance of a stream of batches."""

    mean: Tensor
    var: Tensor  # The mean squared deviation, without Bessel's correction.
    count: Tensor  # type: ignore[assignment]

    def merged(self, batch: "Moments") -> "Moments":
        """The moments of both sets of values together."""
        count = self.count + batch.count
        share = batch.count.to(self.mean.dtype) / count.clamp(min=1)
        return Moments(*merge_moments(self.mean, self.var, batch.mean, batch.var, share), count)

    def is_finite(self) -> Tensor:
        return (self.mean + self.var).isfinite().all()

    def where(self, condition: Tensor, other: "Moments") -> "Moments":
        """These moments if the condition holds, and else the others. It does not wait for a device."""
        return Moments(*(torch.where(condition, own, others) for own, others in zip(self, other)))


class Normalizer(nn.Module):
    """Gives `(x - mean) / sqrt(var + 1e-8)`, clipped. Put it inside the agent, and let the rows stay raw.

    A call never changes the statistics, and `update` does. `mean`, `var` and `count` are in the `state_dict`, and begin
    as 0, 1 and 0. A nested normalizer has them for each leaf, as in `normalizer["state"].mean`. They stay float64
    whatever the agent is cast to. The discrete, binary and text leaves of a space are passed on as they are. Other
    leaves cannot be ragged.

    Args:
        space_or_shape: A gymnasium space, the shape of one observation, or a mapping of these. Values share their
            statistics along a dimension of size 1, so `(3, 1, 1)` suits the channels of images.
        clip: From the first update on, results are held within plus and minus this. None clips nothing.
    """

    mean: Tensor
    var: Tensor
    count: Tensor
    _is_left_alone = False
    _mode = "mean_std"  # Under any other, `mean` is the middle of a range, and `var` the square of half its width.
    _path: tuple[str, ...] = ()  # Of a leaf, within the observation.
    _half_dtype: torch.dtype | None = None  # What its results are cast to, if the agent has been cast to 16 bits.

    def __init__(self, space_or_shape: Any, clip: float | None = 10.0) -> None:
        super().__init__()
        self._parts: dict[str, Normalizer] = {}  # By key. It is empty for a leaf.
        self._alarm = LateAlarm()
        _refuse_ragged_numbers(space_or_shape, ("obs",))
        if isinstance(space_or_shape, spaces.Tuple):
            space_or_shape = dict(enumerate(space_or_shape))
        if isinstance(space_or_shape, Mapping | spaces.Dict) and len(space_or_shape):
            for name, part in space_or_shape.items():
                if isinstance(part, Space) and all(column.is_ragged for column in columns_of_space(part, ("obs",))):
                    continue  # It is empty, or has only text and ragged choices.
                self._parts[str(name)] = part = Normalizer(part)
                self.add_module("_" + quote(str(name)).replace(".", "%2E"), part)  # torch allows no dot in a name.
            if not self._parts:
                raise _no_numbers_error(space_or_shape)
            for path, leaf, _ in self._leaves(None, ()):
                leaf._path = path  # noqa: SLF001
        else:
            shape = _check_shape(space_or_shape)
            self._is_left_alone = _is_discrete(space_or_shape)
            self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
            self.register_buffer("var", torch.ones(shape, dtype=torch.float64))
            self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.clip = clip

    @property
    def clip(self) -> float | None:
        return self._clip

    @clip.setter
    def clip(self, clip: float | None) -> None:
        self._clip = None if clip is None else check_float("clip", clip)
        for part in self._parts.values():
            part.clip = clip

    @classmethod
    def from_stats(cls, stats: Mapping[str, Any], clip: float | None = None, *, mode: str = "mean_std") -> Self:
        """A normalizer with a dataset's statistics, such as `reader.stats["action"]`, or nested ones.

        Args:
            stats: Each leaf needs the two that `mode` uses, and may have a `count`.
            clip: By default it clips nothing, so `inverse` is exact.
            mode: "mean_std" standardises. "min_max" maps `min` and `max` to -1 and 1, and "quantile" does so with
                `q01` and `q99`. Where those quantiles are equal, it takes `min` and `max`. An entry that has no range
                is only shifted to 0.
        """
        if not isinstance(mode, str) or mode not in _STATS_OF_MODE:
            raise ValueError(f"mode must be one of {list(_STATS_OF_MODE)}, not {mode!r}")
        normalizer = cls(_shapes_of(stats, "stats", *_STATS_OF_MODE[mode]), clip)
        for path, leaf, own in normalizer._leaves(stats, (), needs_all=True):
            leaf.mean, leaf.var = _mean_and_var(own, f"stats{list(path) or ''}", mode)
            leaf._mode = mode  # noqa: SLF001
            leaf.count.fill_(max(1, int(as_tensor("count", own.get("count", 1)).max())))
        return normalizer

    def __getitem__(self, key: Key) -> "Normalizer":
        """The normalizer of one part of a nested observation."""
        if isinstance(key, tuple):
            return self[key[0]][key[1:]] if key else self
        if str(key) not in self._parts:
            raise KeyError(f"this Normalizer has no part {key!r}, but only {list(self._parts)}")
        return self._parts[str(key)]

    def forward(self, obs: Any) -> Any:
        """Any dimensions may lead. Integers give float32. Leaves that have no statistics are passed on as they are."""
        if self._parts:
            return self._map(obs, inverse=False)
        if self._is_left_alone:
            return self._checked(obs)
        if arguments := self._kernel_arguments(obs):
            result = torch.empty_like(obs)
            standardise(obs.data_ptr(), *arguments, math.inf if self._clip is None else self._clip, result.data_ptr())
        else:
            mean, std = self._mean_and_std(obs := self._checked(obs))
            result = (obs - mean) / std
            if self._clip is not None:
                result = torch.where(self.count.bool(), result.clamp(-self._clip, self._clip), result)
        if self._half_dtype is not None:
            return result.to(self._half_dtype)
        return result if result.dtype is obs.dtype or not obs.is_floating_point() else result.to(obs.dtype)

    def _kernel_arguments(self, obs: Any) -> tuple[int, int, int, int, int] | None:
        """What `kernels.moments` takes of this leaf, for plain float32 rows on the CPU that nothing is recording."""
        if type(obs) is not Tensor or is_recorded(obs):
            return None
        buffers: Any = self._buffers  # As attributes, they would take longer than the kernel.
        try:
            mean, var, count = buffers["mean"], buffers["var"], buffers["count"]
        except KeyError:  # A user has made one of them a Parameter.
            return None
        matches, rows, size = _matcher_for(obs.shape, mean.shape)
        if not (matches and matches(obs, mean, var, count)):
            return None
        return rows, size, mean.data_ptr(), var.data_ptr(), count.data_ptr()

    def inverse(self, normalised: Any) -> Any:
        """Undoes a call, apart from its clipping. It turns a policy's output into an action."""
        if self._parts:
            return self._map(normalised, inverse=True)
        if self._is_left_alone:
            return self._checked(normalised)
        mean, std = self._mean_and_std(normalised := self._checked(normalised))
        return normalised * std + mean

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """The statistics follow the agent to a device, where they keep its widest float."""
        if self._parts:
            return super()._apply(fn, recurse)
        probe = fn(torch.empty(0, dtype=self._half_dtype or torch.float32, device=self.mean.device))
        self._half_dtype = probe.dtype if probe.dtype in (torch.float16, torch.bfloat16) else None
        widest = widest_float(probe.device)
        for name, dtype in (("mean", widest), ("var", widest), ("count", torch.int64)):
            exact = getattr(self, name).to(dtype)
            moved = fn(exact)
            setattr(self, name, moved if moved.dtype is dtype else exact.to(probe.device))
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **options: Any) -> None:
        """A network that has learned from a discrete leaf's standardised values must go on getting those."""
        super()._load_from_state_dict(state_dict, prefix, *others, **options)
        if self._is_left_alone and state_dict.get(f"{prefix}count", 0) > 0:
            self._is_left_alone = False

    def _mean_and_std(self, like: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
        return self.mean.to(dtype), (self.var + EPS).sqrt().to(dtype)

    def _map(self, obs: Any, inverse: bool) -> Any:
        parts = self._parts_of(obs, (), needs_all=False)
        results = {name: (part.inverse if inverse else part)(value) for name, part, value in parts}
        if isinstance(obs, TensorDictBase):
            return obs.clone(False).update(results)
        if isinstance(obs, Mapping):
            return {name: results.get(str(name), value) for name, value in obs.items()}
        return tuple(results.get(str(place), value) for place, value in enumerate(obs))

    def update(self, obs: Any, mask: Any = None, *, sync: bool = False) -> None:
        """Adds observations to the statistics: all, or those that a bool `mask` over their leading dimensions marks.

        For a nested observation, `mask` may also be nested like it, with a mask for some or all of its leaves.
        With `sync`, every rank of the `torch.distributed` group must make this call, and each adds the rows of all.
        A NaN or an infinity raises, and changes nothing. On a device, that error comes at a later update.
        """
        leaves = [each for each in self._leaves(obs, (), needs_all=True) if not each[1]._is_left_alone]  # noqa: SLF001
        if leaves and (mode := leaves[0][1]._mode) != "mean_std":  # noqa: SLF001
            raise ValueError(
                f"this Normalizer has the fixed range of mode={mode!r}, which update cannot follow; build a new one "
                "from new stats, or leave mode out"
            )
        if not leaves or (mask is None and not (sync and ranks.world_size() > 1) and self._update_in_kernel(leaves)):
            return
        with torch.inference_mode(False), torch.no_grad():
            merged = [
                leaf._merged_with(leaf._checked(value, path), _mask_at(mask, path), sync)  # noqa: SLF001
                for path, leaf, value in leaves
            ]
            are_finite = [moments.is_finite() for moments in merged]
            all_finite = torch.stack(are_finite).all()
            for (_, leaf, _), moments, is_finite in zip(leaves, merged, are_finite):
                leaf._store(moments, all_finite, is_finite)  # noqa: SLF001
        self._fb_report(wait=False)

    @staticmethod
    def _update_in_kernel(leaves: list[tuple[tuple[str, ...], "Normalizer", Any]]) -> bool:
        """Updates all leaves, or returns False and changes nothing. torch then takes the rows, or refuses them."""
        results = []
        for _, leaf, values in leaves:
            arguments = leaf._kernel_arguments(values)  # noqa: SLF001
            if not arguments:
                return False
            merged = np.empty((2, arguments[1]))
            if not merge_rows(values.data_ptr(), *arguments, merged):
                return False
            results.append((*arguments, merged))
        for result in results:
            store_merged(*result)
        return True

    def _store(self, moments: Moments, all_finite: Tensor, is_finite: Tensor) -> None:
        """Writes in place, so that compiled code and captured CUDA graphs see the new statistics."""
        if self.mean.dtype is not moments.mean.dtype:  # Narrower ones have been loaded, or assigned.
            self.mean, self.var = self.mean.to(moments.mean.dtype), self.var.to(moments.var.dtype)
        current = Moments(self.mean, self.var, self.count)
        for buffer, new in zip(current, moments.where(all_finite, current)):
            buffer.copy_(new)
        self._alarm.note(~is_finite)

    def _fb_report(self, *, wait: bool, top: tuple[str, ...] = ("obs",)) -> None:
        """Raises if an update was refused. With `wait`, it asks the device."""
        paths = [path for path, leaf, _ in self._leaves(None, ()) if leaf._alarm.has_gone_off(wait=wait)]  # noqa: SLF001
        if paths:
            raise NotFinite(paths[0], top)

    def _fb_refuse_ragged(self, obs: Any, top: tuple[str, ...]) -> None:
        """Raises if a leaf that it was built for is ragged. `top` leads to the observation."""
        for path, _, value in self._leaves(obs, (), needs_all=True):
            if type(value) is Ragged:
                raise _ragged_error(key_of((*top, *path)), str(value.kind))

    def _merged_with(self, values: Tensor, mask: Tensor | None, sync: bool) -> Moments:
        dtype, shape = widest_float(self.mean.device), self.mean.shape
        leading = values.shape[: values.ndim - len(shape)]
        values = values.reshape(math.prod(leading), *values.shape[len(leading) :])
        if mask is not None:
            if mask.dtype is not torch.bool or mask.shape != leading[: mask.ndim]:
                raise ValueError(f"mask must be bool of the shape {list(leading)}, not {mask.dtype} {list(mask.shape)}")
            mask = mask.flatten().repeat_interleave(math.prod(leading[mask.ndim :])).view(-1, *[1] * len(shape))
        moments = before = Moments(self.mean.to(dtype), self.var.to(dtype), self.count)
        if is_shared := sync and ranks.world_size() > 1:
            moments = Moments(*map(torch.zeros_like, before))
        shared = [0, *(axis + 1 for axis, size in enumerate(shape) if size == 1)]
        rows = max(1, _PIECE // max(1, math.prod(values.shape[1:])))
        for start in range(0, len(values), rows):
            piece = send_floats(values[start : start + rows], self.mean.device).to(dtype)
            is_real = None if mask is None else mask[start : start + rows].to(piece.device)
            moments = moments.merged(_moments_of(piece, is_real, shared))
        return reduce(Moments.merged, _of_all_ranks(moments), before) if is_shared else moments

    def _checked(self, value: Any, path: tuple[str, ...] = ()) -> Tensor:
        if not isinstance(value, Tensor):
            value = as_tensor(key_of(("obs", *path)), value).to(self.mean.device)
        if type(value) is Ragged:
            raise _ragged_error(key_of(("obs", *self._path)), str(value.kind))
        shape = self.mean.shape
        own = value.shape[value.ndim - len(shape) :]
        if own != shape and (len(own) != len(shape) or any(size not in (1, given) for size, given in zip(shape, own))):
            raise ValueError(
                f"{key_of(('obs', *path))!r} has the shape {list(value.shape)}, but this Normalizer is for values that "
                f"end in {list(shape)}; give it just those entries, or build it for these"
            )
        return value

    def _parts_of(self, obs: Any, path: tuple[str, ...], needs_all: bool) -> list[tuple[str, "Normalizer", Any]]:
        if isinstance(obs, tuple | list):
            obs = dict(enumerate(obs))
        values = {str(name): value for name, value in obs.items()} if isinstance(obs, Mapping) else {}
        missing = [name for name in self._parts if name not in values]
        if len(missing) == len(self._parts) or (needs_all and missing):
            raise ValueError(
                f"{key_of(('obs', *path))!r} lacks the keys {missing}, for which this Normalizer was built"
            )
        return [(name, part, values[name]) for name, part in self._parts.items() if name in values]

    def _leaves(
        self, obs: Any, path: tuple[str, ...], needs_all: bool = False
    ) -> Iterator[tuple[tuple[str, ...], "Normalizer", Any]]:
        """The path and the normalizer of each leaf, and with `needs_all` its part of `obs`."""
        if not self._parts:
            yield path, self, obs
            return
        parts = self._parts_of(obs, path, True) if needs_all else [(*item, None) for item in self._parts.items()]
        for name, part, value in parts:
            yield from part._leaves(value, (*path, name), needs_all)  # noqa: SLF001

    def _fb_summary(self) -> dict[str, str]:
        """Returns a line on each leaf's statistics, by its key."""
        return {"/".join(path): leaf._describe() for path, leaf, _ in self._leaves(None, ())}  # noqa: SLF001

    def _describe(self) -> str:
        shape = list(self.mean.shape)
        if self._is_left_alone or self.mean.is_meta or not self.count:
            return f"{shape}, {'left alone' if self._is_left_alone else 'not updated yet'}"
        if self._mode != "mean_std":
            half = (self.var + EPS).sqrt()
            return f"{shape}, {self._mode}, -1 at {_span(self.mean - half)}, 1 at {_span(self.mean + half)}"
        return f"{shape}, mean {_span(self.mean)}, std {_span(self.var.sqrt())}, count {int(self.count):,}"

    def __repr__(self) -> str:
        summary = self._fb_summary()
        if not self._parts:
            return f"{type(self).__name__}({summary['']}, clip={self._clip})"
        lines = "".join(f"  {key!r}: {line}\n" for key, line in summary.items())
        return f"{type(self).__name__}(\n{lines}  clip={self._clip}\n)"


class NotFinite(ValueError):
    """An update was refused. `path` leads to the leaf within the observation, and `top` to the observation."""

    def __init__(self, path: tuple[str, ...], top: tuple[str, ...]) -> None:
        super().__init__(path, top)

    def __str__(self) -> str:
        path, top = self.args
        return (
            f"{key_of((*top, *path))!r} has a NaN or an infinity, so the Normalizer has left those rows out; "
            "a NanGuard finds or drops them"
        )


@lru_cache(maxsize=256)
def _matcher_for(given: tuple[int, ...], shape: tuple[int, ...]) -> tuple[Matcher | None, int, int]:
    """A test for rows of the `given` shape and statistics of this `shape`, and the rows and the size of each."""
    size = math.prod(shape)
    rows = math.prod(given) // size
    if given[len(given) - len(shape) :] != shape or not 0 < rows * size <= _PIECE:
        return None, 0, 0
    dtypes = torch.float32, torch.float64, torch.float64, torch.int64
    with torch.inference_mode(False):
        return tensor_matcher(cpu_allocator([*zip(map(tuple, (given, shape, shape, ())), dtypes)])()), rows, size


def _moments_of(values: Tensor, is_real: Tensor | None, axes: list[int]) -> Moments:
    """Of the real rows, or of all, along the `axes`, of which the first counts the rows."""
    if is_real is None:
        mean = values.mean(axes, keepdim=True)
        var = (values - mean).square().mean(axes, keepdim=True)
        return Moments(mean[0], var[0], values.new_full((), len(values), dtype=torch.int64))
    count = is_real.sum()
    size = (count * math.prod(values.shape[axis] for axis in axes[1:])).clamp(min=1)
    mean = torch.where(is_real, values, 0).sum(axes, keepdim=True) / size
    var = torch.where(is_real, values - mean, 0).square().sum(axes, keepdim=True) / size
    return Moments(mean[0], var[0], count)


def _mask_at(mask: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        mask = mask.get(name, None) if isinstance(mask, Mapping) else mask
    return mask


def _of_all_ranks(own: Moments) -> list[Moments]:
    """Returns each rank's moments, in the order of the ranks."""
    packed = torch.stack([own.mean, own.var, own.count.to(own.mean.dtype).expand_as(own.mean)])
    gathered = [torch.empty_like(packed) for _ in range(ranks.world_size())]
    distributed.all_gather(gathered, packed)
    return [Moments(mean, var, count.flatten()[0].long()) for mean, var, count in gathered]


def _span(values: Tensor) -> str:
    low, high = (f"{bound:.3g}" for bound in values.aminmax())
    return low if low == high else f"{low} to {high}"


def _is_discrete(space: Any) -> bool:
    """Whether its values are choices or bits, such as a mask of actions."""
    if isinstance(space, spaces.Box):
        return space.dtype is not None and space.dtype.kind != "f" and space.low.min() >= 0 and space.high.max() <= 1
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _no_numbers_error(given: Any) -> TypeError:
    return TypeError(f"space_or_shape must be a space of numbers, a shape or a mapping of them, not {given!r}")


def _refuse_ragged_numbers(space: Any, path: tuple[str, ...]) -> None:
    """To pass them on, as text and choices are, would leave them raw where they are expected to be standardised."""
    if isinstance(space, Space):
        for leaf in columns_of_space(space, path):
            is_link = key_path(leaf.key)[-1] == "edge_links"
            if leaf.is_ragged and not (leaf.is_text or is_link or _is_discrete(leaf.space)):
                raise _ragged_error(leaf.key, "ragged")
    elif isinstance(space, Mapping):
        for name, part in space.items():
            _refuse_ragged_numbers(part, (*path, str(name)))


def _ragged_error(key: Key, kind: str) -> TypeError:
    return TypeError(
        f"{key!r} is {kind}, but a Normalizer takes numbers of a fixed shape; build it without that key, which it then "
        "passes on. To standardise ragged numbers, give their flat() values to a Normalizer of one value's shape"
    )


def _check_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape.shape if isinstance(shape, Space) else shape
    if isinstance(sizes, str | Mapping | None):
        raise _no_numbers_error(shape)
    return tuple(check_int("space_or_shape", size) for size in (sizes if isinstance(sizes, tuple | list) else [sizes]))


def _shapes_of(stats: Any, name: str, first: str, second: str) -> Any:
    """Each leaf must have the statistics `first` and `second`."""
    if not isinstance(stats, Mapping) or not stats.keys():
        raise TypeError(f"{name} must be a mapping with {first!r} and {second!r}, such as reader.stats['action']")
    if first in stats and second in stats and not isinstance(stats[first], Mapping):
        return tuple(as_tensor(first, stats[first]).shape)
    if not all(isinstance(part, Mapping) for part in stats.values()):
        raise ValueError(
            f"{name} needs {first!r} and {second!r}, but has {list(stats.keys())}; fb.stats(source) works them out"
        )
    return {key: _shapes_of(part, f"{name}[{key!r}]", first, second) for key, part in stats.items()}


def _pair_of(stats: Any, name: str, mode: str) -> tuple[Tensor, Tensor]:
    """Returns the two statistics that this mode uses."""
    names = _STATS_OF_MODE[mode]
    first, second = (as_dense(each, stats[each]).double() for each in names)
    if first.shape != second.shape or not (first + second).isfinite().all():
        raise ValueError(f"{name} needs a finite {names[0]!r} and {names[1]!r} of one shape")
    if mode != "mean_std" and (first > second).any():
        raise ValueError(f"{name} has a {names[0]!r} above its {names[1]!r}; swap them")
    return first, second


def _mean_and_var(stats: Any, name: str, mode: str) -> tuple[Tensor, Tensor]:
    """Returns what a Normalizer must keep to give the mode's results."""
    if mode == "mean_std":
        mean, std = _pair_of(stats, name, mode)
        return mean.clone(), std.square()
    low, high = _pair_of(stats, name, mode)
    if (
        mode == "quantile" and (low == high).any() and "min" in stats and "max" in stats
    ):  # As for a rarely used gripper.
        least, most = _pair_of(stats, name, "min_max")
        low, high = torch.where(low == high, least, low), torch.where(low == high, most, high)
    half = torch.where(low == high, 1, (high - low) / 2)
    return (low + high) / 2, (half.square() - EPS).clamp(min=0)
