"""Asks a critic for the values of a rollout's rows, and of the states after them, without asking for a state twice."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from ..core.devices import as_signed, send_floats, widest_float
from ..core.leaves import CPU, Key, as_array, as_tensor, key_of, key_path, keys_under, take_rows, to_tensordict
from ..core.spec import ENV_REWARD
from ..core.steps import find_jumps, is_next
from ..core.user_code import call_without_grad, is_module
from ..kernels.returns import equal_rows


class CriticValues:
    """The values of a rollout, whose rows are `leaves`. Every result is `[rows, K]`, in its device's widest float.

    Args:
        signals: The shape of one row's reward: `()` or `(K,)`.
        batch_size: The most rows that the critic is given in one call.
        policy_values: The values that the policy gave with its actions, if those are to be reused. Then even a module
            with a `forward` of the user's own is taken to read only its `in_keys`.
    """

    def __init__(
        self,
        critic: Callable[[Any], Any],
        leaves: dict[Key, Tensor],
        signals: tuple[int, ...],
        batch_size: int,
        policy_values: Tensor | None,
    ) -> None:
        self._critic = critic
        self._signals = signals
        self._batch_size = batch_size
        self._policy_values = policy_values
        self._count = len(leaves["reward"])

        after_step = {_without_next(key): leaf for key, leaf in leaves.items() if is_next(key)}  # `next_obs` as `obs`.
        if is_module(critic) and "prev_reward" in leaves:
            after_step = _previous_after_step(leaves, getattr(critic, "in_keys", ())) | after_step
        self._before, self._after = leaves, leaves | after_step
        if is_module(critic):
            # A module is given every key. Unless it is known to read only some, all must be equal to share a value.
            trusts_in_keys = policy_values is not None or _reads_only_in_keys(critic)
            in_keys = getattr(critic, "in_keys", ()) if trusts_in_keys else ()
            declared = [key for top in in_keys for key in keys_under(self._after, top)]
            self._input_keys = {*declared, *after_step} if declared else set(self._after)
        else:
            self._before = {key: self._before[key] for key in keys_under(self._before, "obs")}
            self._after = {key: self._after[key] for key in keys_under(self._after, "obs")}
            self._input_keys = set(self._after)

    def of_rows(self, device: torch.device) -> Tensor:
        """Returns V(obs) of every row."""
        if self._policy_values is None:
            return self._values(self._before, torch.arange(self._count, device=device), device)
        error_start = "with reuse_values, 'value' must have"
        return _checked_values(error_start, self._policy_values, self._count, self._signals, device)

    def of_next_states(self, value: np.ndarray, successor: np.ndarray, needed: np.ndarray) -> np.ndarray:
        """Returns V(next_obs) of the rows that the mask `needed` marks. The other rows' entries mean nothing.

        It is the `value` of a row's `successor` where the critic's inputs are the same. The critic is asked for the
        rest, which are the bootstraps.
        """
        linked = np.flatnonzero(needed & (successor >= 0))
        for key in self._input_keys:
            linked = linked[_are_equal(self._after[key], linked, self._before.get(key), successor[linked])]
        is_bootstrap = needed.copy()
        is_bootstrap[linked] = False

        next_value = value[successor]
        bootstraps = torch.from_numpy(np.flatnonzero(is_bootstrap))
        next_value[is_bootstrap] = self._values(self._after, bootstraps, CPU).numpy()
        return next_value

    def of_next_states_on_device(self, value: Tensor, goes_on: Tensor, needed: Tensor) -> Tensor:
        """As `of_next_states`, for whole steps on a device. It waits once, to count the bootstraps.

        `goes_on` marks the rows whose successor is in the next step. It has no entries for the last step.
        """
        linked, lanes = len(goes_on), len(value) - len(goes_on)
        for key in self._input_keys:
            after, before = self._after[key], self._before.get(key)
            if before is None or (before.shape, before.dtype) != (after.shape, after.dtype):
                goes_on = torch.zeros_like(goes_on)
            else:
                is_equal = as_signed(after[:linked]) == as_signed(before[lanes:])
                goes_on = goes_on & (is_equal.flatten(1).all(1) if is_equal.ndim > 1 else is_equal)
        bootstraps = torch.cat([needed[:linked] & ~goes_on, needed[linked:]]).nonzero()[:, 0]
        next_value = torch.cat([value[lanes:], value[:lanes]])
        return next_value.index_copy_(0, bootstraps, self._values(self._after, bootstraps, value.device))

    def _values(self, leaves: dict[Key, Tensor], rows: Tensor, device: torch.device) -> Tensor:
        """Calls the critic on these rows. It is given copies, so that it cannot change the rollout."""
        values = torch.empty((len(rows), *(self._signals or (1,))), dtype=widest_float(device), device=device)
        for start in range(0, len(rows), self._batch_size):
            chosen = rows[start : start + self._batch_size]
            count = len(chosen)
            steps = to_tensordict({key: take_rows(leaf, chosen) for key, leaf in leaves.items()}, (count,))
            result = call_without_grad("critic", self._critic, steps if is_module(self._critic) else steps["obs"])
            if isinstance(result, Mapping):
                if "value" not in result:
                    raise ValueError("critic must write the key 'value'; give the module out_keys=['value']")
                result = result["value"]
            values[start : start + count] = _checked_values("critic must return", result, count, self._signals, device)
        return values


def _checked_values(
    error_start: str, values: Any, count: int, signals: tuple[int, ...], device: torch.device
) -> Tensor:
    """Checks the values of `count` rows, and returns them as `[count, K]`. An error begins with `error_start`."""
    tensor = as_tensor("the critic's result", values)
    if tensor.shape not in ((count, *signals), (count, *signals, 1)):
        wanted = f"{[count, *signals]}, a value for each reward" if signals else f"[{count}] or [{count}, 1]"
        raise ValueError(f"{error_start} the shape {wanted}, not {list(tensor.shape)}")
    return send_floats(tensor.reshape(count, -1), device).to(widest_float(device))


def _reads_only_in_keys(module: Any) -> bool:
    """Whether each part of it that is given a TensorDict runs a `forward` of tensordict's or TorchRL's."""
    parts = [part for part in getattr(module, "modules", list)() if isinstance(part, TensorDictModuleBase)]
    return bool(parts) and all(type(part).forward.__module__.startswith(("tensordict.", "torchrl.")) for part in parts)


def _previous_after_step(leaves: dict[Key, Tensor], in_keys: Iterable[Key]) -> dict[Key, Tensor]:
    """What a stepper's `previous` would give with each row's `next_obs`."""
    if "span" in leaves:
        if any(key_path(key)[0] in ("prev_action", "prev_reward") for key in in_keys):
            raise ValueError(
                "critic reads the previous step, which merged rows lack for 'next_obs'; drop the StepMerger"
            )
        return {}
    after = {key_of(("prev_action", *key_path(key)[1:])): leaves[key] for key in keys_under(leaves, "action")}
    after |= {
        "prev_reward": leaves.get(ENV_REWARD, leaves["reward"]),
        "is_first": torch.zeros_like(leaves["terminated"]),
    }
    return {key: leaf for key, leaf in after.items() if key in leaves}


def _without_next(key: Key) -> Key:
    """Returns "obs" for "next_obs", and likewise for any other key, nested or not."""
    top, *rest = key_path(key)
    return key_of((top.removeprefix("next_"), *rest))


def _are_equal(after: Tensor, rows: np.ndarray, before: Tensor | None, successors: np.ndarray) -> np.ndarray:
    """Marks each `i` for which `after[rows[i]]` is the same as `before[successors[i]]`."""
    if before is None or (before.shape, before.dtype) != (after.shape, after.dtype):
        return np.zeros(len(rows), np.bool_)
    if not after.is_cpu:
        return ~find_jumps(take_rows(after, torch.from_numpy(rows)), take_rows(before, torch.from_numpy(successors)))
    return equal_rows(_bytes_of(after), rows, _bytes_of(before), successors)


def _bytes_of(leaf: Tensor) -> np.ndarray:
    return as_array("obs", leaf).reshape(len(leaf), -1).view(np.uint8)
