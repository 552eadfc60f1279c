"""`first_last`, which merges windows of steps into n-step transitions."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ..core.devices import is_recorded
from ..core.layout import Layout, rows_of
from ..core.leaves import Field, Key, flatten, to_tensordict
from ..core.private_apis import inner_dict
from ..core.rows import Rows, as_item
from ..core.spec import ENV_REWARD, REWARDS, Flags, Gamma, check_bootstrap, check_gamma, env_gamma, per_signal
from ..core.steps import FINAL_OBS_MISSING, MERGED, comes_from_last_step, dead_ends, refuse_keys
from ..kernels.memory import handles_of
from ..kernels.merging import FROM_FIRST, FROM_LAST, LEFT_OUT, SUMMED, merge_windows

_OF_WINDOWS = ("mask", "is_first")  # The keys that merged rows do not have.
_MOST_LAYOUTS = 64
_layouts: dict[Any, Layout] = {}  # By the number of keys and of steps, that of the last windows which were sound.


def first_last(window: TensorDictBase, gamma: Gamma, *, bootstrap_terminal: Flags = False) -> TensorDictBase:
    """Merges windows of steps `[windows, n]` into n-step transitions `[windows]`.

    The bool key `mask` marks the k real steps of each window. The flags and every `next_*` key come from the last real
    step, and the other keys from the first. Any `env_reward` is summed as `reward` is. A window stops before a step
    that has `final_obs_missing` and is not terminated, and one that begins with such a step gives no row.

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if terminated and not `bootstrap_terminal`

    With `[K]` rewards, `discount` is `[K]` too, and `gamma` and `bootstrap_terminal` may be given per signal.

    Every real step counts, also those of a burn-in. For a sample of `Sequences(n, burn_in=b)`, pass `batch[:, b:]`.
    """
    gamma, bootstrap_terminal = check_gamma(gamma), check_bootstrap(bootstrap_terminal)
    if (rows := _plain_rows(window)) and (merged := _merged_in_kernel(rows, gamma, bootstrap_terminal)) is not None:
        return merged if window.device is None else merged.to(window.device)
    return _merged_in_torch(window, gamma, bootstrap_terminal)


# On the host


def _plain_rows(window: Any) -> Rows | None:
    """Returns the windows as Rows, if they are sound and on the CPU, and torch need not see what is done to them."""
    if type(window) is not TensorDict:
        return None
    kind = len(inner_dict(window)), window.batch_size[1:]
    layout = _layouts.get(kind)
    if layout is not None and (tensors := layout.usual_tensors(window)) is not None:
        return None if is_recorded(tensors[layout.positions["reward"]]) else Rows(layout, len(tensors[0]), tensors)

    leaves, _ = _checked_window(window)
    if not all(type(leaf) is Tensor and leaf.is_cpu and not is_recorded(leaf) for leaf in leaves.values()):
        return None
    for key, dtype in ((ENV_REWARD, torch.float32), (FINAL_OBS_MISSING, torch.bool)):
        if key in leaves and (leaves[key].dtype is not dtype or leaves[key].ndim > (3 if key == ENV_REWARD else 2)):
            return None
    rows = rows_of(window, layout)
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    _layouts[kind] = rows.layout
    return rows


def _merged_in_kernel(windows: Rows, gamma: Gamma, bootstrap_terminal: Flags) -> TensorDictBase | None:
    merged, roles, places, (gammas, endless) = _plan_for(windows.layout, gamma, bootstrap_terminal)
    count, (n,), tensors = windows.count, windows.layout.time, merged.empty((windows.count,))
    if merge_windows(windows.handles, roles, places, count, n, gammas, endless, handles_of(tensors)):
        return as_item(Rows(merged, count, tensors))
    return None


@lru_cache(maxsize=_MOST_LAYOUTS)
def _plan_for(windows: Layout, gamma: Gamma, bootstrap_terminal: Flags) -> tuple[Any, ...]:
    """Returns the layout of the merged rows, and the arguments of `merge_windows` that follow from these."""
    steps = {key: Field(dtype, shape[1:]) for key, (dtype, shape) in windows.fields.items()}
    roles = []
    for key, field in steps.items():
        role = SUMMED if key in REWARDS else FROM_LAST if comes_from_last_step(key) else FROM_FIRST
        roles.append((LEFT_OUT if key in _OF_WINDOWS else role, field.nbytes))
    kept = {key: field for key, field in steps.items() if key not in _OF_WINDOWS}
    return (
        Layout(kept | {"span": MERGED["span"], "discount": steps["reward"]}),
        np.array(roles, np.int64),
        np.array([windows.positions.get(key, -1) for key in ("mask", "terminated", FINAL_OBS_MISSING)], np.int64),
        per_signal(gamma, bootstrap_terminal, steps["reward"].shape),
    )


# On any device, and with gradients


def _merged_in_torch(window: TensorDictBase, gamma: Gamma, bootstrap_terminal: Flags) -> TensorDictBase:
    leaves, signals = _checked_window(window)
    signal_gamma, signal_bootstraps = per_signal(gamma, bootstrap_terminal, signals)
    mask = leaves.pop("mask")
    leaves.pop("is_first", None)
    if not mask.any(1).all():
        raise ValueError("each window needs a real step, but a row of 'mask' is all False")
    if (is_dead_end := dead_ends(leaves)) is not None and (is_dead_end := is_dead_end & mask).any():
        mask = mask & (is_dead_end.cumsum(1) == 0)
        has_steps = mask.any(1)
        leaves, mask = {key: leaf[has_steps] for key, leaf in leaves.items()}, mask[has_steps]
    count, n = mask.shape

    real_so_far = mask.cumsum(1)  # [windows, n]
    span = real_so_far[:, -1].clone()
    first = (real_so_far == 0).sum(1)
    last = (real_so_far < span[:, None]).sum(1)
    every_window = torch.arange(count, device=mask.device)
    merged = {key: leaf[every_window, last if comes_from_last_step(key) else first] for key, leaf in leaves.items()}

    def powers_of(gamma: np.ndarray) -> Tensor:
        return leaves["reward"].new_tensor(gamma ** np.arange(n + 1)[:, None])  # [n + 1, K]

    for key in filter(leaves.__contains__, REWARDS):
        shape = leaves[key].shape[2:]
        reward = leaves[key].reshape(count, n, shape.numel())  # [windows, n, K]
        discounted = reward * powers_of(env_gamma(signal_gamma, shape.numel()))[real_so_far - 1]
        merged[key] = torch.where(mask[..., None], discounted, 0.0).sum(1).view(count, *shape)
    no_bootstrap = merged["terminated"][:, None] & mask.new_tensor(~signal_bootstraps)  # [windows, K]
    merged["span"] = span
    merged["discount"] = powers_of(signal_gamma)[span].masked_fill(no_bootstrap, 0).view(count, *signals)
    return to_tensordict(merged, span.shape, window.device)


def _checked_window(window: TensorDictBase) -> tuple[dict[Key, Tensor], tuple[int, ...]]:
    """Checks the argument of `first_last`. Returns its leaves, and the shape of one step's reward: `()` or `(K,)`."""
    if not isinstance(window, TensorDictBase) or window.ndim != 2:
        raise ValueError("window must be a TensorDict with the batch_size [windows, n]")
    leaves = flatten(window)
    refuse_keys("first_last", leaves, MERGED)
    signals: tuple[int, ...] = ()
    if "reward" in leaves and leaves["reward"].shape[2:] != (1,):
        signals = tuple(leaves["reward"].shape[2:3])
    for name, dtype, shape in (
        ("mask", torch.bool, window.shape),
        ("terminated", torch.bool, window.shape),
        ("reward", torch.float32, (*window.shape, *signals)),
    ):
        if name not in leaves or leaves[name].dtype is not dtype or leaves[name].shape != shape:
            raise ValueError(f"window needs {name!r} as {dtype} of shape {list(shape)}")
    return leaves, signals
