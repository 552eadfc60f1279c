"""Converts batches to and from the keys and shapes that TorchRL uses. TorchRL itself is not imported."""

import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from ..core.checks import check_bool, check_float
from ..core.leaves import Key, flatten, key_of, key_path, to_tensordict
from ..core.ragged import Ragged, is_text, ragged_of_text

# TorchRL's key for each of ours. It gives these a last dimension of 1.
_UNSQUEEZED_KEYS: dict[Key, Key] = {
    "reward": ("next", "reward"),
    "terminated": ("next", "terminated"),
    "truncated": ("next", "truncated"),
    "advantage": "advantage",
    "value_target": "value_target",
    "value": "state_value",
    "span": "steps_to_next_obs",
    "step_id": "step_count",
    "is_first": "is_init",
}
_TORCHRL_KEYS: dict[Key, Key] = {
    "log_prob": "action_log_prob",
    "weight": "priority_weight",
    "mask": ("collector", "mask"),
    **_UNSQUEEZED_KEYS,
}
_OUR_KEYS = {theirs: ours for ours, theirs in _TORCHRL_KEYS.items()}
# At the top level, TorchRL's flags and reward are those of the step before. The last two follow from other keys.
_REDUNDANT_KEYS = ("done", "terminated", "truncated", "reward", ("next", "done"), ("next", "step_count"))


def to_torchrl(batch: TensorDictBase, *, gamma: float = 0.99) -> TensorDictBase:
    """Returns the batch's tensors under the keys that TorchRL's losses read.

    The `span` of n-step rows becomes `steps_to_next_obs`, and a loss raises its own gamma to that power. So `gamma`
    must be the loss's, which in TorchRL is 0.99 by default. It raises unless the rows' `discount` agrees with that.
    """
    leaves = _leaves(batch)
    if "discount" in leaves and "span" in leaves and "terminated" in leaves:
        _check_discount(leaves, gamma)
    converted: dict[Key, Tensor] = {}
    for key, leaf in leaves.items():
        if key in _UNSQUEEZED_KEYS and leaf.ndim == batch.ndim and type(leaf) is not Ragged:
            leaf = leaf[..., None]
        _add_new(converted, _torchrl_key(key), leaf)
    if ("next", "terminated") in converted and ("next", "truncated") in converted:
        converted["next", "done"] = converted["next", "terminated"] | converted["next", "truncated"]
    return to_tensordict(converted, batch.shape, batch.device)


def from_torchrl(batch: TensorDictBase, *, as_steps: bool = False) -> TensorDictBase:
    """Returns the tensors of a TorchRL batch under this library's keys. It is the inverse of `to_torchrl`.

    With `as_steps`, a collector's `[envs, time]` batch is flattened into an item of steps, with `env_id`. If the batch
    lacks `truncated`, a step is truncated where it is `done` and not `terminated`. Strings become a Ragged of text.
    """
    leaves = _leaves(batch)
    if ("next", "terminated") not in leaves or ("next", "done") not in leaves:
        raise ValueError(f"batch needs ('next', 'terminated') and ('next', 'done'), but has only {list(leaves)}")
    leaves.setdefault(("next", "truncated"), leaves["next", "done"] & ~leaves["next", "terminated"])
    converted: dict[Key, Tensor] = {}
    for key, leaf in leaves.items():
        if key in _REDUNDANT_KEYS:
            continue
        if is_non_tensor(leaf) and is_text(texts := leaf.tolist()):
            leaf = ragged_of_text(texts)
        our_key = _our_key(key)
        if our_key in _UNSQUEEZED_KEYS and leaf.ndim > batch.ndim:
            leaf = leaf.squeeze(-1)
        _add_new(converted, our_key, leaf)
    if "span" in converted and "discount" not in converted:
        raise ValueError(
            "the batch has TorchRL's own n-step rows, whose flags do not tell which end in a terminal state; convert "
            "the steps without its MultiStep, and use a StepMerger"
        )
    if check_bool("as_steps", as_steps) and batch.ndim != 1:
        return _as_steps(converted, batch)
    return to_tensordict(converted, batch.shape, batch.device)


def _leaves(batch: object) -> dict[Key, Tensor]:
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"batch must be a TensorDict, not {type(batch).__name__}")
    return flatten(batch)


def _add_new(leaves: dict[Key, Tensor], key: Key, leaf: Tensor) -> None:
    if key in leaves:
        raise ValueError(f"two keys of the batch would become {key!r}; rename or exclude one")
    leaves[key] = leaf


def _torchrl_key(key: Key) -> Key:
    """Returns TorchRL's key for one of ours. `obs` is "observation", and `next_x` is ("next", "x")."""
    if key in _TORCHRL_KEYS:
        return _TORCHRL_KEYS[key]
    top, *rest = key_path(key)
    name = top.removeprefix("next_")
    if name == "obs":
        name = "observation"
    return key_of(["next", name, *rest] if top.startswith("next_") else [name, *rest])


def _our_key(key: Key) -> Key:
    """Returns our key for one of TorchRL's."""
    if key in _OUR_KEYS:
        return _OUR_KEYS[key]
    parts = key_path(key)
    is_next = parts[0] == "next"
    name, *rest = parts[1:] if is_next else parts
    if name == "observation":
        name = "obs"
    return key_of([f"next_{name}" if is_next else name, *rest])


def _check_discount(leaves: dict[Key, Tensor], gamma: float) -> None:
    """Raises unless the `discount` of n-step rows is what a TorchRL loss will compute from `span` and the flags."""
    discount, terminated = leaves["discount"], leaves["terminated"]
    if discount.shape != terminated.shape or discount[terminated].any():
        raise ValueError("TorchRL's losses take one 'discount' a row, and no bootstrap_terminal; merge without")
    if not discount.allclose(check_float("gamma", gamma, 0, 1) ** leaves["span"] * ~terminated):
        raise ValueError(
            f"gamma={gamma} disagrees with the rows' 'discount'; give to_torchrl, and the loss's "
            "make_value_estimator, the gamma with which they were merged"
        )


def _as_steps(leaves: dict[Key, Tensor], batch: TensorDictBase) -> TensorDictBase:
    """Flattens `[envs, time]` into rows with an `env_id`, and drops the padding."""
    env_ids = torch.arange(batch.shape[:-1].numel(), device=leaves["terminated"].device)
    leaves = {key: leaf.flatten(0, batch.ndim - 1) for key, leaf in leaves.items()}
    leaves.setdefault("env_id", env_ids.repeat_interleave(batch.shape[-1]))
    steps = to_tensordict(leaves, (batch.numel(),), batch.device)
    return steps[leaves["mask"]].exclude("mask") if "mask" in leaves else steps
