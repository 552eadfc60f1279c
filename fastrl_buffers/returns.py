"""Return estimators on dense, time-first tensors: GAE, V-trace, Retrace and lambda-returns."""

import math
from functools import lru_cache, partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .core.checks import check_float
from .core.leaves import as_dense, not_dense_error
from .core.private_apis import Matcher, tensor_matcher
from .core.ragged import Ragged
from .core.steps import FLAGS
from .kernels.returns import dense_gae, dense_trace
from .kernels.threads import share

_properties = attrgetter("shape", "device", "dtype")
_matchers: dict[int, Matcher] = {}  # By the number of inputs, a fast test for inputs like the last that were checked.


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
    """Computes advantages and value targets by generalised advantage estimation (Schulman et al., 2016).

    The inputs and both results are time-first tensors of one shape `[T, ...]`.

        delta[t]        = reward[t] + gamma * next_value[t] - value[t]     (no next_value if terminated)
        advantage[t]    = delta[t] + gamma * lam * advantage[t + 1]        (no last term at either flag)
        value_target[t] = advantage[t] + value[t]

    `next_value` is V of the true successor: at a truncation, of the final observation. The flags are
    bool. The results are float64 if an input is, and otherwise float32.

    The results are detached, even if an input needs gradients. To train a critic, compare the value target with
    your own `value`. For gradients through the returns themselves, use `lambda_returns`.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    inputs = _checked(reward=reward, value=value, next_value=next_value, terminated=terminated, truncated=truncated)
    reward, value, _, _, _ = inputs
    if not reward.is_cpu or is_dynamo_compiling():
        with torch.no_grad():
            trace = _trace(*_deltas(inputs, gamma, lam))
            return trace, trace + value
    arrays = [*map(Tensor.numpy, inputs)]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    advantage = np.empty(shape, dtype)
    target = np.empty(shape, dtype)
    by_lane = tuple(_as_lanes([*arrays, advantage, target]))
    lane_count = by_lane[0].shape[1]
    share(partial(dense_gae, by_lane, gamma, lam), lane_count, 5 * target.nbytes)  # Five of the arrays hold floats.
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
    """Computes advantages and value targets for actions that an older policy took, by V-trace (Espeholt et al., 2018).

    The inputs and results are time-first, as for `gae`. `log_ratio` is the log-probability of each action under the
    current policy, minus its log-probability when it was taken. With `gae`'s delta, ratio = exp(log_ratio),
    rho = min(ratio, rho_max) and c = min(ratio, c_max):

        error[t]        = rho[t] * delta[t] + gamma * lam * c[t] * error[t + 1]    (no last term at either flag)
        advantage[t]    = rho[t] * (delta[t] + gamma * lam * error[t + 1])         (no last term at either flag)
        value_target[t] = value[t] + error[t]

    The results are detached, even if an input needs gradients. Compare the value target with your own `value`, and
    multiply the advantage by your own log-probabilities.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    rho_max, c_max = check_float("rho_max", rho_max), check_float("c_max", c_max)
    *inputs, log_ratio = _checked(
        reward=reward,
        value=value,
        next_value=next_value,
        terminated=terminated,
        truncated=truncated,
        log_ratio=log_ratio,
    )
    _, value, _, _, _ = inputs
    with torch.no_grad():
        delta, decay = _deltas(inputs, gamma, lam)
        ratio = log_ratio.exp()
        rho = ratio.clamp(max=rho_max)
        c = ratio.clamp(max=c_max)
        error = _trace(rho * delta, _scaled(decay, c))
        delta[:-1] += _scaled(decay[:-1], error[1:])
        return rho * delta, value + error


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
    """Computes targets for `q`, the value of each action that an older policy took, by Retrace (Munos et al., 2016).

    `next_value` is the mean of Q(next_obs, a) under the current policy. The other inputs are as for `vtrace`.

        delta[t]  = reward[t] + gamma * next_value[t] - q[t]                        (no next_value if terminated)
        error[t]  = delta[t] + gamma * lam * min(ratio[t + 1], 1) * error[t + 1]    (no last term at either flag)
        target[t] = q[t] + error[t]

    The result is detached, even if an input needs gradients. To train a critic, compare it with your own `q`.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    *inputs, log_ratio = _checked(
        reward=reward, q=q, next_value=next_value, terminated=terminated, truncated=truncated, log_ratio=log_ratio
    )
    _, q, _, _, _ = inputs
    with torch.no_grad():
        delta, decay = _deltas(inputs, gamma, lam)
        decay[:-1] = _scaled(decay[:-1], log_ratio[1:].clamp(max=0).exp())
        return q + _trace(delta, decay)


def lambda_returns(reward: Tensor, next_value: Tensor, discount: Tensor, lam: float | Tensor = 0.95) -> Tensor:
    """Computes lambda-returns, as Dreamer does on imagined rollouts. The result carries the gradients of all inputs.

    The first three inputs and the result are time-first tensors of one shape `[T, ...]`.

        G[t] = reward[t] + discount[t] * ((1 - lam[t]) * next_value[t] + lam[t] * G[t + 1])
        G[t] = reward[t] + discount[t] * next_value[t]     at the last step

    `discount` is gamma times the probability that the episode goes on, so it may be soft. A tensor `lam` is broadcast
    to that shape. Set it to 0 where an episode is truncated.
    """
    if not isinstance(lam, Tensor):
        lam = check_float("lam", lam, 0, 1)
    _check_shapes(reward=reward, next_value=next_value, discount=discount)
    if type(lam) is Ragged:
        raise not_dense_error("lam", lam.kind)
    if isinstance(lam, Tensor):
        if lam.ndim > reward.ndim or any(
            size not in (1, own) for size, own in zip(lam.shape[::-1], reward.shape[::-1])
        ):
            raise ValueError(f"lam is {list(lam.shape)}, but must broadcast to reward's {list(reward.shape)}")
        lam = lam * torch.ones_like(discount * 1.0)  # It now has the full shape, and is a float.
    if not len(reward):
        return reward + discount * next_value
    later = reward[-1] + discount[-1] * next_value[-1]
    own, decay = (reward + discount * (1 - lam) * next_value).unbind(), (discount * lam).unbind()
    returns = [later]
    for t in range(len(reward) - 2, -1, -1):
        later = torch.addcmul(own[t], decay[t], later)
        returns.append(later)
    return torch.stack(returns[::-1])


def _check_shapes(**named: Tensor) -> None:
    """The inputs must be tensors with the shape and device of `reward`, which needs a dimension for time."""
    reward = named["reward"]
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if type(tensor) is Ragged:
            raise not_dense_error(name, tensor.kind)
        if tensor.shape != reward.shape or tensor.device != reward.device:
            raise ValueError(
                f"{name} is {list(tensor.shape)} on {tensor.device}, but reward is {list(reward.shape)} on "
                f"{reward.device}; all need one shape and device"
            )
    if not reward.ndim:
        raise ValueError("reward is a scalar, but needs a first dimension that is time")


def _checked(**named: Tensor) -> list[Tensor]:
    """Checks the inputs, of which `reward` is the first, and returns them as plain contiguous tensors.

    All have the shape and device of `reward`. The flags are bool, and the others have one float dtype.
    """
    inputs = [*named.values()]
    if is_dynamo_compiling():  # The checks then run once, so they need no cache.
        _check_shapes(**named)
        dtype = _common_dtype(tuple(named), *[(tensor.shape, tensor.device, tensor.dtype) for tensor in inputs])
        return [tensor if tensor.dtype is torch.bool else tensor.detach().to(dtype) for tensor in inputs]
    matches = _matchers.get(len(inputs))
    if matches is None or not matches(*inputs):
        inputs = [*map(as_dense, named, inputs)]
        dtype = _cached_dtype(tuple(named), *map(_properties, inputs))
        inputs = [(tensor if tensor.dtype is torch.bool else tensor.to(dtype)).contiguous() for tensor in inputs]
        _matchers[len(inputs)] = tensor_matcher(inputs)
    return inputs


def _common_dtype(names: tuple[str, ...], *properties: tuple[torch.Size, torch.device, torch.dtype]) -> torch.dtype:
    """Checks the inputs' shapes, devices and dtypes. Returns the float dtype to compute in."""
    shape, device, _ = properties[0]
    if not shape:
        raise ValueError("reward is a scalar, but needs a first dimension that is time")
    for name, (own_shape, own_device, dtype) in zip(names, properties):
        if own_shape != shape or own_device != device:
            raise ValueError(
                f"{name} is {list(own_shape)} on {own_device}, but reward is {list(shape)} on {device}; "
                "all need one shape and device"
            )
        if (dtype is torch.bool) != (name in FLAGS) or dtype.is_complex:
            raise TypeError(f"{name} must be {'bool' if name in FLAGS else 'real'}, not {dtype}; cast it")
    return torch.float64 if any(dtype is torch.float64 for _, _, dtype in properties) else torch.float32


_cached_dtype = lru_cache(64)(_common_dtype)


def _as_lanes(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Returns views `[T, lanes]` of arrays `[T, ...]`."""
    shape = arrays[0].shape
    return arrays if len(shape) == 2 else [array.reshape(shape[0], math.prod(shape[1:])) for array in arrays]


def _deltas(inputs: list[Tensor], gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Returns each step's TD error, and its decay: gamma * lam, or 0 where an episode ends."""
    reward, value, next_value, terminated, truncated = inputs
    delta = reward + torch.where(terminated | (gamma == 0), 0.0, gamma * next_value) - value
    return delta, torch.full_like(delta, gamma * lam).masked_fill_(terminated | truncated, 0)


def _scaled(decay: Tensor, later: Tensor) -> Tensor:
    """Returns `decay * later`, but 0 wherever `decay` is 0, even if `later` is NaN."""
    return torch.where(decay == 0, 0.0, decay * later)


def _trace(delta: Tensor, decay: Tensor) -> Tensor:
    """Returns `trace[t] = delta[t] + decay[t] * trace[t + 1]`, on any device."""
    if not delta.is_cpu or is_dynamo_compiling():
        return scanned_trace(delta, decay)
    arrays = [tensor.contiguous().numpy() for tensor in (delta, decay)]
    trace = np.empty_like(arrays[0])
    dense_trace(*_as_lanes([*arrays, trace]))
    return torch.from_numpy(trace)


# The discounted sum of `kernels.returns` in torch, for devices and for `torch.compile`, which skips `kernels`.


def scanned_trace(delta: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    """Computes `trace[t] = delta[t] + decay[t] * trace[t + 1]` in torch, as a parallel scan of log2(T) rounds.

    Before the round with a given `reach`, each step holds the sum of that many deltas, and the product of their
    decays.
    """
    trace = delta.clone()
    decay = decay.clone()
    reach = 1
    while reach < len(trace):
        own = decay[:-reach]
        cut = own == 0
        trace[:-reach].add_((own * trace[reach:]).masked_fill_(cut, 0))
        if 2 * reach < len(trace):
            own.copy_((own * decay[reach:]).masked_fill_(cut | (decay[reach:] == 0), 0))
        reach *= 2
    return trace
