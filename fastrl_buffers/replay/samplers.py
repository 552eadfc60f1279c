"""Samplers say which rows are drawn: `Sampler`, and the built-in ones that are written with it.

A sampler holds only settings, so one may serve several buffers. What it must remember about a buffer is in that
buffer's `Starts`.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy import empty, ndarray

from ..core.checks import check_bool, check_float, check_int
from ..core.leaves import as_array
from ..core.settings import Setting, is_ours
from ..kernels import sumtree
from ..kernels.sumtree import take_waiting
from .parts import Part, State
from .starts import Drawn, Starts

HOOKS = ("priority_of", "on_add", "on_update_priority")
_INT64, _FLOAT32, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
_NO_PRIORITIES = np.empty(0)


class Sampler(Part):
    """The base class of all samplers. For the easy form, subclass it and write `draw`:

        class Newest(fb.Sampler):
            def draw(self, count, size, rng):
                return rng.integers(max(0, size - 1000), size, count)

    To go by more than age, write `choose`, and any of the following. `index` and `error` are numpy arrays.

    Attributes:
        keeps: For each name, the value with which a new row starts. The buffer keeps such a value for each row, which
            `starts.get(name, index)` reads and `starts.set(name, index, values)` changes.
        on_add: A method `(starts, index)`, which hears of the rows that have just been added.
        on_update_priority: A method `(starts, index, error)`, which hears the errors that `update_priority` and `add`
            are given, for the rows that are still held.
        priority_of: A method `(error)` that returns priorities. The buffer then keeps one for each row in a sum tree,
            by which `starts.draw` draws.
        share_out: A method `(count, totals, rng)`, which says how many entries each shard of a ShardedBuffer chooses,
            given each one's number of starts or sum of priorities.
        distinct: Whether a batch needs as many starts as it has entries.

    If it has the methods `state_dict()` and `load_state_dict(state)`, that state is in checkpoints. A load requires the
    same class, built with the same numbers and texts, but for a `seed` or a `device`.
    """

    keeps: Mapping[str, Any] = MappingProxyType({})
    on_add: Callable[..., object] | None = None
    on_update_priority: Callable[..., object] | None = None
    priority_of: Callable[..., Any] | None = None
    share_out: Callable[..., Any] | None = None
    distinct: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.draw is not Sampler.draw and cls.choose is not Sampler.choose and is_ours(cls.choose):
            raise TypeError(f"{cls.__name__} defines draw, which its base would not call; override choose instead")

    def draw(self, count: int, size: int, rng: np.random.Generator) -> Any:
        """Returns `count` positions from 0, the oldest start, to `size - 1`, or the pair `(positions, weights)`.

        The weights become the sample's `weight`, which is otherwise 1. `rng` is the buffer's seeded generator.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw(count, size, rng), or choose")

    def choose(self, starts: Starts, count: int, rng: np.random.Generator) -> Any:
        """Returns the index of `count` of the buffer's `starts`, or the pair `(index, weights)`. This asks `draw`."""
        places, weights = draw_positions(self, count, len(starts), rng)
        return Drawn((starts.at(places), weights))

    def _fb_outline(self) -> State:
        keeps = [
            [name, first.dtype.str, list(first.shape), first.tobytes().hex()] for name, first in kept_by(self).items()
        ]
        return {"keeps": keeps, "hooks": [name for name in HOOKS if getattr(self, name)]}


class Uniform(Sampler):
    """Draws every row with the same probability. Without `replacement`, the rows of one batch are distinct."""

    replacement = Setting(check_bool, fixed=True, saved=True)

    def __init__(self, replacement: bool = True) -> None:
        self.replacement = replacement
        self.distinct = not replacement

    def choose(self, starts: Starts, count: int, rng: np.random.Generator) -> Any:
        return starts.draw(count, rng, 0.0, self.distinct)

    def share_out(self, count: int, totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.distinct:
            return rng.multivariate_hypergeometric(totals.astype(np.int64), count)
        return _in_proportion(count, totals, rng)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(replacement={self.replacement})"


def _check_normalize(name: str, value: Any) -> str:
    if value not in ("batch", "buffer"):
        raise ValueError(f"{name} must be 'batch' or 'buffer', not {value!r}")
    return str(value)


class Prioritized(Sampler):
    """Prioritized replay (Schaul et al., 2016): draws rows in proportion to their priority, (|error| + eps)**alpha.

    A new row gets the highest priority seen so far, which starts at 1. A sample's `weight` is (N * P)**-beta, where P
    is the row's probability among N rows. It is divided by the largest weight in the batch, or with
    `normalize="buffer"` by the largest that any row of the buffer could have. `beta` can be set at any time, to
    anneal it.
    """

    alpha = Setting(check_float, fixed=True, saved=True)
    beta = Setting(check_float)
    eps = Setting(check_float, fixed=True, saved=True)
    normalize = Setting(_check_normalize, fixed=True, saved=True)

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, normalize: Literal["batch", "buffer"] = "batch"
    ) -> None:
        self.alpha, self.beta, self.eps, self.normalize = alpha, beta, eps, normalize
        self._first_arguments = {**self._first_arguments, "beta": self.beta}

    def priority_of(self, error: np.ndarray) -> np.ndarray:
        priorities = empty(len(error))
        sumtree.to_priorities(error, self.alpha, self.eps, priorities)
        return priorities

    def choose(self, starts: Starts, count: int, rng: np.random.Generator) -> Any:
        return starts.draw(count, rng, self.beta)

    def share_out(self, count: int, totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _in_proportion(count, totals, rng)

    def __repr__(self) -> str:
        arguments = f"alpha={self.alpha}, beta={self.beta}, eps={self.eps}, normalize={self.normalize!r}"
        return f"{type(self).__name__}({arguments})"


class Recent(Sampler):
    """Draws evenly from the newest `window` eligible starts. `window` can be set at any time."""

    window = Setting(check_int)

    def __init__(self, window: int) -> None:
        self.window = window
        self._first_arguments = self._first_arguments or {"argument window": self.window, "class": "Recent"}

    def draw(self, count: int, size: int, rng: np.random.Generator) -> Any:
        places, weights = empty(count, _INT64), empty(count, _FLOAT32)
        sumtree.draw_evenly(max(0, size - self.window), size, rng.random(count), places, weights)
        return Drawn((places, weights))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.window})"


def _check_fallback(name: str, value: Any) -> Sampler:
    if not isinstance(value, Sampler | None) or isinstance(value, OnlineQueue):
        raise TypeError(f"{name} must be an instance such as Uniform() or Prioritized(), not {value!r}")
    return Uniform() if value is None else value


class OnlineQueue(Sampler):
    """Gives each start once as it becomes eligible, oldest first, and fills the rest of a batch from `fallback`.

    `fallback` is any other sampler, by default `Uniform()`. Starts from the queue come first, and have the `weight` 1.
    """

    fallback = Setting(_check_fallback, fixed=True)

    def __init__(self, fallback: Sampler | None = None) -> None:
        self.fallback = fallback
        if "given" in self.fallback.keeps:
            raise ValueError(f"OnlineQueue keeps 'given' for each row, and so does {fallback}; give that another name")

    on_add: Any = property(attrgetter("fallback.on_add"))
    on_update_priority: Any = property(attrgetter("fallback.on_update_priority"))
    priority_of: Any = property(attrgetter("fallback.priority_of"))
    share_out: Any = property(attrgetter("fallback.share_out"))
    distinct: Any = property(attrgetter("fallback.distinct"))
    keeps: Any = property(lambda self: {**self.fallback.keeps, "given": 0})  # As in `take_waiting`.

    def choose(self, starts: Starts, count: int, rng: np.random.Generator) -> Any:
        cursor = starts.earliest_change
        if cursor.item() == starts.written:
            return choose(self.fallback, starts, count, rng)
        given, index, weights = starts.kept("given"), empty(count, _INT64), empty(count, _FLOAT32)
        taken = take_waiting(given, starts.counts, cursor, starts.oldest, starts.written, index, weights)
        if taken < count:
            try:
                index[taken:], weights[taken:] = choose(self.fallback, starts, count - taken, rng)
            except BaseException:  # A user's sampler has failed, so the starts go back into the queue.
                cursor[0] = given[index[:taken] % len(given)] = 0
                raise
        return Drawn((index, weights))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.fallback})"

    def _fb_fixed_arguments(self) -> State:
        return {"fallback": self.fallback._fb_describe()}

    def _fb_get_state(self) -> State:
        own = super()._fb_get_state()
        return self.fallback._fb_get_state() | ({"queue": own} if own else {})

    def _fb_set_state(self, state: State) -> None:
        self.fallback._fb_set_state(state)
        super()._fb_set_state(state.get("queue", {}))


def _in_proportion(count: int, totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.bincount(rng.choice(len(totals), count, p=totals / totals.sum()), minlength=len(totals))


def prioritized_in(sampler: Sampler) -> Prioritized | None:
    """Returns the Prioritized that the sampler is, or falls back on."""
    inner = sampler.fallback if isinstance(sampler, OnlineQueue) else sampler
    return inner if isinstance(inner, Prioritized) else None


# How a buffer calls a sampler. Whatever a user's code returns is checked here, before any kernel is given it.


def kept_by(sampler: Sampler) -> dict[str, np.ndarray]:
    """Returns the sampler's `keeps`, with each value as an array."""
    name = f"{type(sampler).__name__}.keeps"
    if not isinstance(sampler.keeps, Mapping) or not all(isinstance(key, str) for key in sampler.keeps):
        raise TypeError(f"{name} must map names to the value of a new row, as in {{'error': 0.0}}")
    if taken := sampler.keeps.keys() & {"priorities", "counts"}:
        raise ValueError(f"{name} has {min(taken)!r}, which the buffer uses itself; choose another name")
    return {key: as_array(f"{name}[{key!r}]", first).copy() for key, first in sampler.keeps.items()}


def priorities_for(sampler: Sampler, errors: np.ndarray) -> np.ndarray:
    """Returns the priorities of these errors, which are none if the sampler has none. All errors must be finite."""
    priorities, priority_of = _NO_PRIORITIES, sampler.priority_of
    if priority_of is not None:
        priorities = priority_of(errors)
        if type(priorities) is not ndarray or priorities.dtype is not _FLOAT64:
            priorities = as_array("the result of priority_of", priorities).astype(_FLOAT64)
        if priorities.shape != errors.shape:
            raise ValueError(f"priority_of must return {len(errors)} priorities, not {list(priorities.shape)}")
    bad = sumtree.first_bad(errors, priorities)
    if bad >= 0:
        raise ValueError(
            f"error[{bad}] is {errors[bad]}, which gives no finite priority of 0 or more, so nothing was changed; "
            "check the loss for NaN and inf"
        )
    return priorities


def choose(sampler: Sampler, starts: Starts, count: int, rng: np.random.Generator) -> Drawn:
    """Returns the result of the sampler's `choose`."""
    chosen = sampler.choose(starts, count, rng)
    if type(chosen) is Drawn and len(chosen[0]) == count:
        return chosen
    index, weights = _as_arrays(sampler, "choose", chosen, count)
    eligible = starts.among(index)
    if len(eligible) < count:
        raise IndexError(
            f"{type(sampler).__name__}.choose returned the index {np.setdiff1d(index, eligible)[0]}, which is no "
            "eligible start; choose among starts.index"
        )
    return Drawn((index.copy(), weights))


def choose_batches(sampler: Sampler, starts: Starts, count: int, rng: np.random.Generator, batches: int) -> Drawn:
    """As `choose`, for independent batches, one after the other."""
    indices, weights = zip(*(choose(sampler, starts, count, rng) for _ in range(batches)))
    return Drawn((np.concatenate(indices), np.concatenate(weights)))


def draw_positions(sampler: Sampler, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the result of the sampler's `draw`, as int64 positions and as weights that are the caller's to keep."""
    drawn = sampler.draw(count, size, rng)
    is_checked = type(drawn) is Drawn and len(drawn[0]) == count
    places, weights = drawn if is_checked else _as_arrays(sampler, "draw", drawn, count)
    if (bad := sumtree.unissued(places, size)) >= 0:
        raise IndexError(
            f"{type(sampler).__name__}.draw returned the position {places[bad]}, but positions go from 0 to "
            f"size - 1 = {size - 1}"
        )
    return places, weights


def _as_arrays(sampler: Sampler, method: str, result: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` int64 numbers, which may be the sampler's own array, and new float32 weights."""
    numbers, weights = result, None
    if isinstance(result, tuple) and len(result) == 2 and (type(result[0]) is ndarray or np.ndim(result[0])):
        numbers, weights = result
    if not (type(numbers) is ndarray and numbers.dtype is _INT64 and numbers.shape == (count,)):
        name = f"{type(sampler).__name__}.{method}"
        what = "positions" if method == "draw" else "indices"
        numbers = as_array(f"the {what} from {name}", numbers)
        if numbers.dtype.kind not in "iu":
            raise TypeError(f"{name} must return integer {what}, not {numbers.dtype}")
        if numbers.shape != (count,):
            raise ValueError(f"{name} must return count={count} {what}, not the shape {list(numbers.shape)}")
        if numbers.max() > np.iinfo(_INT64).max:
            raise IndexError(f"{name} returned the position {numbers.max()}, which is out of range")
        numbers = numbers.astype(_INT64)
    if weights is None:
        return numbers, np.ones(count, _FLOAT32)
    if not (type(weights) is ndarray and weights.dtype is _FLOAT32 and weights.shape == (count,)):
        name = f"{type(sampler).__name__}.{method}"
        weights = as_array(f"the weights from {name}", weights)
        if weights.shape != (count,) or weights.dtype.kind not in "fiu":
            raise ValueError(f"{name} must return {count} real weights, not {weights.dtype} {list(weights.shape)}")
        weights = weights.astype(_FLOAT64)
    checked = empty(count, _FLOAT32)
    if (bad := sumtree.copy_weights(weights, checked)) >= 0:
        raise ValueError(
            f"{type(sampler).__name__}.{method} returned the weight {weights[bad]}, but each must be finite and at "
            "least 0"
        )
    return numbers, checked
