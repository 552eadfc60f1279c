"""Return estimators on dense, time-first tensors: GAE, V-trace and Retrace."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .core.checks import check_float
from .core.layout import as_tensor
from .core.private_apis import tensor_matcher
from .core.steps import FLAGS
from .kernels.returns import dense_gae, dense_trace, scanned_trace
from .kernels.threads import share

_form = attrgetter("shape", "device", "dtype")
_matchers: dict[int, Callable[..., bool]] = {}  # By their number, what tells inputs like the last that were checked.


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets, without gradients, for time-first tensors of one shape `[T, ...]`.

        delta[t]        = reward[t] + gamma * next_value[t] - value[t]     (no next_value if terminated)
        advantage[t]    = delta[t] + gamma * lam * advantage[t + 1]        (no last term at either flag)
        value_target[t] = advantage[t] + value[t]

    `next_value` is V of the true successor: at a truncation, of the final observation. The flags are
    bool. The results are float64 if an input is, and otherwise float32.

    The results are detached, even if an input needs gradients. To train a critic, compare the value target with
    your own `value`. For gradients through the returns themselves, write the recurrence above as a loop in torch.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    inputs = _checked(reward=reward, value=value, next_value=next_value, terminated=terminated, truncated=truncated)
    if not inputs[0].is_cpu:
        with torch.no_grad():
            trace = _trace(*_deltas(inputs, gamma, lam))
            return trace, trace + inputs[1]
    arrays = [*map(Tensor.numpy, inputs)]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    advantage, target = np.empty(shape, dtype), np.empty(shape, dtype)
    lanes = tuple(_as_lanes([*arrays, advantage, target]))
    share(partial(dense_gae, lanes, gamma, lam), lanes[0].shape[1], 5 * target.nbytes)
    return torch.from_numpy(advantage), torch.from_numpy(target)


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_ratio: Tensor,
    *,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`gae` for actions of an older policy: V-trace (Espeholt et al., 2018).

    `log_ratio` is the log-probability of each action now, minus that when it was taken. With `gae`'s delta,
    rho = min(ratio, rho_max) and c = min(ratio, c_max):

        error[t]        = rho[t] * delta[t] + gamma * lam * c[t] * error[t + 1]    (no last term at either flag)
        advantage[t]    = rho[t] * (delta[t] + gamma * lam * error[t + 1])         (the same)
        value_target[t] = value[t] + error[t]

    The results are detached, even if an input needs gradients. Compare the value target with your own `value`, and
    multiply the advantage by your own log-probabilities.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    rho_max, c_max = check_float("rho_max", rho_max), check_float("c_max", c_max)
    steps = {"next_value": next_value, "terminated": terminated, "truncated": truncated, "log_ratio": log_ratio}
    *inputs, log_ratio = _checked(reward=reward, value=value, **steps)
    with torch.no_grad():
        (delta, decay), ratio = _deltas(inputs, gamma, lam), log_ratio.exp()
        rho = ratio.clamp(max=rho_max)
        error = _trace(rho * delta, _scaled(decay, ratio.clamp(max=c_max)))
        delta[:-1] += _scaled(decay[:-1], error[1:])
        return rho * delta, inputs[1] + error


def retrace(
    reward: Tensor,
    q: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_ratio: Tensor,
    *,
    gamma: float = 0.99,
    lam: float = 1.0,
) -> Tensor:
    """Targets for `q`, the value of each action that an older policy took: Retrace (Munos et al., 2016).

    `next_value` is the mean of Q(next_obs, a) under the policy of now. The rest is as for `vtrace`.

        delta[t]  = reward[t] + gamma * next_value[t] - q[t]                        (no next_value if terminated)
        error[t]  = delta[t] + gamma * lam * min(ratio[t + 1], 1) * error[t + 1]    (no last term at either flag)
        target[t] = q[t] + error[t]

    The result is detached, even if an input needs gradients. To train a critic, compare it with your own `q`.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    steps = {"next_value": next_value, "terminated": terminated, "truncated": truncated, "log_ratio": log_ratio}
    *inputs, log_ratio = _checked(reward=reward, q=q, **steps)
    with torch.no_grad():
        delta, decay = _deltas(inputs, gamma, lam)
        decay[:-1] = _scaled(decay[:-1], log_ratio[1:].clamp(max=0).exp())
        return inputs[1] + _trace(delta, decay)


def _checked(**given: Any) -> list[Tensor]:
    """Plain contiguous tensors like `reward` in shape and device: the flags bool, and the rest of one float dtype."""
    inputs, known = [*given.values()], _matchers.get(len(given))
    if known is None or not known(*inputs):
        inputs = [*map(as_tensor, given, inputs)]
        dtype = _common_dtype(tuple(given), *map(_form, inputs))
        inputs = [(tensor if tensor.dtype is torch.bool else tensor.to(dtype)).contiguous() for tensor in inputs]
        _matchers[len(given)] = tensor_matcher(inputs)
    return inputs


@lru_cache(64)
def _common_dtype(names: tuple[str, ...], *forms: tuple[torch.Size, torch.device, torch.dtype]) -> torch.dtype:
    """Checks the inputs' shapes, devices and dtypes. Returns the float dtype that they need."""
    (shape, device, _), floats = forms[0], {dtype for _, _, dtype in forms} - {torch.bool}
    if not shape:
        raise ValueError("reward is a scalar, but needs a first dimension that is time")
    for name, (size, place, dtype) in zip(names, forms):
        if size != shape or place != device:
            raise ValueError(
                f"{name} is {list(size)} on {place}, but reward is {list(shape)} on {device}; "
                "all need one shape and device"
            )
        if (dtype is torch.bool) != (name in FLAGS) or dtype.is_complex:
            raise TypeError(f"{name} must be {'bool' if name in FLAGS else 'real'}, not {dtype}; cast it")
    return torch.float64 if torch.float64 in floats else torch.float32


def _as_lanes(arrays: list[np.ndarray]) -> list[Any]:
    """Views `[T, lanes]`."""
    shape = arrays[0].shape
    return arrays if len(shape) == 2 else [array.reshape(shape[0], math.prod(shape[1:])) for array in arrays]


def _deltas(inputs: list[Tensor], gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Each step's TD error, and the share of the next step's trace that reaches it."""
    reward, value, next_value, terminated, truncated = inputs
    delta = reward + torch.where(terminated | (gamma == 0), 0.0, gamma * next_value) - value
    return delta, torch.full_like(delta, gamma * lam).masked_fill_(terminated | truncated, 0)


def _scaled(decay: Tensor, later: Tensor) -> Tensor:
    """Their product, which is 0 where the trace is cut, whatever lies beyond."""
    return torch.where(decay == 0, 0.0, decay * later)


def _trace(delta: Tensor, decay: Tensor) -> Tensor:
    if not delta.is_cpu:
        return scanned_trace(delta, decay)
    arrays = [tensor.contiguous().numpy() for tensor in (delta, decay)]
    dense_trace(*_as_lanes([*arrays, trace := np.empty_like(arrays[0])]))
    return torch.from_numpy(trace)
