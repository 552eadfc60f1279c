"""Vector envs that return tensors, as GPU simulators do. Everything stays on their device.

Lanes are chosen by masks and never by positions, which only the host could count. So under SAME_STEP autoreset,
where each lane has a row at each step, nothing waits for the device.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from tensordict import TensorDictBase
from torch import Tensor

from ...core import timers
from ...core.layout import CPU, NUMPY_DTYPES, Key, as_array, as_tensor, to_tensordict
from ...core.steps import FLAGS
from ..info import VectorInfo, lookup
from ..info_warnings import names_in_vector
from ..row_builder import Lanes, RowBuilder
from ..spaces import SpaceCodec, cast, frames, reward_shape, wrong_shape
from .single import five_results

_TORCH_DTYPES = {twin: dtype for dtype, twin in NUMPY_DTYPES.items()}
_FLAG, _REWARD = np.dtype(np.bool_), np.dtype(np.float32)


def place_of(obs: Any) -> torch.device | None:
    """The device of an observation that is made of tensors."""
    while isinstance(obs, Mapping | tuple) and len(obs):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs))
    return obs.device if isinstance(obs, Tensor) else None


def takes_tensors(env: Any) -> bool:
    """For an env that gives tensors: whether they are its own, and not a wrapper's of an env on the host."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return False
    wrappers = []
    while isinstance(env, VectorWrapper):
        wrappers.append(env)
        env = env.env
    converts = any(base.__name__ == "ArrayConversion" for wrapper in wrappers for base in type(wrapper).__mro__)
    return (
        converts or hasattr(inner, "device") or not any(isinstance(each, VectorObservationWrapper) for each in wrappers)
    )


def _shaped(name: Key, value: Any, shape: tuple[int, ...], place: torch.device) -> Tensor:
    tensor = as_tensor(name, value)
    if tensor.shape != shape:
        raise wrong_shape(name, tensor.shape, shape)
    return tensor.to(place)


def _cast(name: Key, tensor: Tensor, dtype: np.dtype) -> Tensor:
    """A contiguous copy. Only on the CPU can floats be checked to be whole numbers."""
    if tensor.is_floating_point() and dtype.kind != "f":
        if tensor.is_cpu:
            return torch.from_numpy(cast(name, as_array(name, tensor), dtype))
        raise TypeError(f"{name!r} is {tensor.dtype}, but needs the dtype {dtype}; cast it")
    return tensor.to(_TORCH_DTYPES[dtype], memory_format=torch.contiguous_format, copy=True)


def _choose(mask: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(mask.view(-1, *[1] * (one.ndim - 1)), one, other) for one, other in zip(chosen, others)]


class _Latch:
    """Tells the host whether a mask on the device has ever held a True. It never waits, so the news may come late."""

    def __init__(self, place: torch.device) -> None:
        self._on_device = torch.zeros((), dtype=torch.bool, device=place)
        with torch.inference_mode(False):  # Or it could not be written outside it.
            self._on_host = torch.zeros((), dtype=torch.bool, device=CPU, pin_memory=place.type == "cuda")
        self._news = self._on_host.numpy()

    def update(self, mask: Tensor) -> bool:
        if not self._news:
            self._on_device = self._on_device | mask.any()
            self._on_host.copy_(self._on_device, non_blocking=True)
        return bool(self._news)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts anew, since its array would not share its tensor's memory."""
        return _Latch, (self._on_device.device,)


class _TensorCodec(SpaceCodec):
    def __init__(self, codec: SpaceCodec, place: torch.device) -> None:
        self.name, self.space, self.leaves, self._place = codec.name, codec.space, codec.leaves, place

    def split(self, batch: Any, count: int) -> list[Any]:
        return [_shaped(leaf.key, self._pick(leaf, batch), (count, *leaf.shape), self._place) for leaf in self.leaves]

    def store(self, arrays: Sequence[Any]) -> list[Any]:
        return [_cast(leaf.key, tensor, leaf.dtype) for leaf, tensor in zip(self.leaves, arrays)]

    def for_env(self, arrays: Sequence[Any]) -> list[Any]:
        return [_cast(leaf.key, tensor, leaf.space.dtype) for leaf, tensor in zip(self.leaves, arrays)]


class _TensorRowBuilder(RowBuilder):
    """Takes over from a ledger on the host. It is given what is seen as copies, for all lanes."""

    def __init__(self, host: RowBuilder, place: torch.device) -> None:
        vars(self).update(vars(host))
        self.place, self.device = place, place if host.options.device is None else host.device or CPU
        self.device = None if self.device == place == CPU else self.device
        self.observations, self.actions = _TensorCodec(host.observations, place), _TensorCodec(host.actions, place)
        with torch.inference_mode(False):  # Or the ids could not be written outside it.
            self._ids, self.waiting = (torch.tensor(array, device=place) for array in (host._ids, host.waiting))
        self.seen = []

    def abandon(self, next_episode_ids: Any) -> None:
        self._ids[1] = torch.as_tensor(next_episode_ids)
        self._ids[2].zero_()
        self.waiting = torch.ones_like(self.waiting)

    def begin(self, lanes: Tensor, seen: Sequence[Tensor]) -> None:
        self.seen = _choose(lanes, seen, self.seen or seen)
        self._ids[1] += lanes & ~self.opening
        self._ids[2] *= ~lanes
        self.waiting = self.waiting & ~lanes

    def rows(self, leaves: list[Tensor], seen: list[Tensor], ended: Tensor, extras: Any, all_real: bool) -> Any:
        """`record`, with the `leaves` between what was seen before and the ids in the order of the keys."""
        if self.seen[0].is_inference() and not torch.is_inference_mode_enabled():
            self.seen = list(map(Tensor.clone, self.seen))  # Or autograd would refuse these rows.
        columns = self._tensors(self._keys, [*self.seen, *leaves, *map(Tensor.clone, self._ids)]) | extras
        real, self.seen = ~self.waiting, list(map(Tensor.clone, seen))
        self._ids[2] += real
        self.waiting = self.waiting | ended
        if not all_real and len(kept := real.nonzero()[:, 0]) < self.count:
            columns = {key: leaf.index_select(0, kept.to(leaf.device)) for key, leaf in columns.items()}
        return to_tensordict(columns, columns["reward"].shape[:1], self.device)


class TensorEnvs:
    """Takes over an env that has just been reset, and has given `obs` and `infos`."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        mode: AutoresetMode,
        host: RowBuilder,
        place: torch.device,
        obs: Any,
        infos: Any,
    ) -> None:
        self.env, self.mode, self.ledger, self._place = env, mode, _TensorRowBuilder(host, place), place
        if "autoreset_mode" not in env.metadata and not hasattr(env.unwrapped, "autoreset_mode"):
            warnings.warn(
                "env declares no autoreset mode, so it counts as NEXT_STEP. If it resets within the step, as most "
                "simulators do, set env.unwrapped.autoreset_mode = AutoresetMode.SAME_STEP",
                stacklevel=2,
            )
        self._defaults = {key: torch.tensor(value, device=place) for key, value in host.info_defaults.items()}
        self._watch_info()
        self._all = torch.ones(host.count, dtype=torch.bool, device=place)
        if mode is AutoresetMode.SAME_STEP:
            self.ledger.reserved = host.reserved | {"final_obs_missing"}
        self.ledger.begin(self._all, self._seen(obs, infos))

    def _watch_info(self) -> None:
        keys = [*self._defaults, *self._action_keys()]
        self._info, self._ended = VectorInfo(self.env), _Latch(self._place)
        self._losses = {key: _Latch(self._place) for key in keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_info" not in state:  # An older pickle.
            self._watch_info()

    def _action_keys(self) -> list[Key]:
        """Where `action_from_info` finds each leaf of an action."""
        if (name := self.ledger.options.action_from_info) is None:
            return []
        return [("info", name, *leaf.route) for leaf in self.ledger.actions.leaves]

    def _seen(self, obs: Any, infos: Any) -> list[Tensor]:
        ledger, options = self.ledger, self.ledger.options
        seen: list[Any] = ledger.observations.store(ledger.observations.split(obs, ledger.count))
        if options.action_mask is not None:
            ledger.choices.require(options.action_mask in infos)
            seen.append(self._mask(infos))
        if options.render:
            with timers.timed("env.render"):
                images: Any = self.env.render()
            seen.append(
                as_tensor("pixels", images if isinstance(images, Tensor) else frames(images)).to(self._place, copy=True)
            )
        return seen

    def _mask(self, infos: Any) -> Tensor:
        allowed = self._all[:, None].expand(-1, self.ledger.choices.size)
        return self._entry(("info", str(self.ledger.options.action_mask)), infos, None, allowed)

    def _entry(self, key: Key, infos: Any, renewed: Tensor | None, default: Tensor) -> Tensor:
        """The step's own entry of the info, or else the `default`, which has a row for each lane."""
        if renewed is not None and self._info.may_lose(key, infos):
            lost = self._among(renewed, key, lookup(infos, key)[1])
            if self._losses[key].update(lost):
                self._info.report_loss(key)
        column = default.clone(memory_format=torch.contiguous_format)
        for source, wanted in self._info.sources(key, infos, renewed, self._all):
            value, present = lookup(source, key)
            if value is not None:
                value = _cast(key, _shaped(key, value, column.shape, self._place), NUMPY_DTYPES[column.dtype])
                (column,) = _choose(self._among(wanted, key, present), [value], [column])
        return column

    def _among(self, lanes: Tensor, key: Key, present: Any) -> Tensor:
        """Those of the lanes that have the entry, by its mask."""
        return lanes if present is True else lanes & _shaped(key, present, lanes.shape, self._place)

    def _reset(self, lanes: Tensor, **arguments: Any) -> None:
        with timers.timed("env.reset"):
            obs, infos = self.env.reset(**arguments)
        self.ledger.begin(lanes, self._seen(obs, infos))

    def _finals(self, final: Any, seen: list[Tensor]) -> list[Any]:
        """Final observations are dense, or as gymnasium has them: an object for each lane, or None."""
        codec = self.ledger.observations
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return codec.store(codec.split(final, self.ledger.count))
        lanes = [i for i, each in enumerate(final) if each is not None]
        leaves = [leaf.clone() for leaf in seen[: len(codec.leaves)]]
        for leaf, given in zip(leaves, codec.stack([final[i] for i in lanes]) if lanes else ()):
            leaf[lanes] = as_tensor("final_obs", given).to(leaf)
        return leaves

    def restart(self, seed: int | None) -> None:
        self._reset(self._all, seed=seed)

    def ready(self) -> None:
        waiting, sync = self.ledger.waiting, self.ledger.options.sync_reset
        if sync and waiting.all():
            self.restart(None)
        elif self.mode is AutoresetMode.DISABLED and waiting.any():
            self._reset(waiting & (not sync), options={"reset_mask": waiting.clone()})

    def step(self, action: list[Tensor], lanes: Lanes) -> Any:
        return self.env.step(self.ledger.actions.nest(action))

    def record(self, action: list[Any], result: Any, extras: dict[Key, Tensor], lanes: Lanes) -> TensorDictBase:
        ledger, options, count = self.ledger, self.ledger.options, self.ledger.count
        obs, reward, *flags, infos = five_results(result)
        reward = as_tensor("reward", reward)
        reward = _cast("reward", _shaped("reward", reward, reward_shape(reward.shape, count), self._place), _REWARD)
        flags = [_cast(name, _shaped(name, value, (count,), self._place), _FLAG) for name, value in zip(FLAGS, flags)]
        ended, renewed = flags[0] | flags[1], None
        after = seen = self._seen(obs, infos)
        final = infos.get("final_obs", infos.get("final_observation")) if isinstance(infos, Mapping) else None
        if self.mode is AutoresetMode.SAME_STEP:
            codec, renewed = ledger.observations, ended
            last = ledger.seen[: len(codec.leaves)] if final is None else self._finals(final, seen)
            after = _choose(ended, last + ([self._mask(infos.get("final_info"))] if ledger.views else []), seen)
            extras = extras | {"final_obs_missing": ended & (final is None)}
        elif final is not None:
            raise ValueError(
                f"env gives final observations in its info, so it resets within the step, but it counts as "
                f"{self.mode.name}; set env.unwrapped.autoreset_mode = AutoresetMode.SAME_STEP"
            )
        info = [self._entry(key, infos, renewed, one.expand(count, *one.shape)) for key, one in self._defaults.items()]
        if options.action_from_info is not None:
            action = [self._entry(key, infos, renewed, leaf) for key, leaf in zip(self._action_keys(), action)]
        if ledger.info_watch.missing:
            names = names_in_vector(infos) | names_in_vector(lookup(infos, ("info", "final_info"))[0])
            ledger.info_watch.see(names, count, self._ended.update(ended))

        opens = ledger.waiting if self.mode is AutoresetMode.NEXT_STEP else renewed
        all_real = self.mode is not AutoresetMode.NEXT_STEP and not options.sync_reset
        rows = ledger.rows([*action, *after, *info, reward, *flags], after, ended, extras, all_real)
        if opens is not None and not options.sync_reset:
            ledger.begin(opens, seen)
        return rows

    def close(self) -> None:
        self.env.close()
        self.ledger.info_watch.finish()
