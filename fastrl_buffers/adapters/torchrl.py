"""Batches to and from TorchRL's layout. It needs no import of TorchRL."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_float
from ..core.layout import Key, flatten, key_of, key_path, to_tensordict

_NAMES: dict[Key, Key] = {"log_prob": "action_log_prob", "weight": "priority_weight", "mask": ("collector", "mask")}
_COLUMNS: dict[Key, Key] = {  # In TorchRL these have a last dimension of 1.
    **{name: ("next", name) for name in ("reward", "terminated", "truncated")},
    **{name: name for name in ("advantage", "value_target")},
    **{"value": "state_value", "span": "steps_to_next_obs", "step_id": "step_count", "is_first": "is_init"},
}


def _leaves(batch: Any) -> dict[Key, Tensor]:
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"batch must be a TensorDict, not {type(batch).__name__}")
    return flatten(batch)


def _renamed(leaves: dict[Key, Tensor], names: list[Key]) -> dict[Key, Tensor]:
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two keys of the batch would become {twice[0]!r}; rename or exclude one")
    return dict(zip(names, leaves.values()))


def to_torchrl(batch: TensorDictBase, *, gamma: float | None = None) -> TensorDictBase:
    """The same tensors under the keys that TorchRL's losses read, with `span` as `steps_to_next_obs`.

    A loss raises its own gamma to that power. Give it as `gamma`, and merged rows are checked against it.
    """
    leaves, names = _leaves(batch), []
    if "discount" in leaves and "span" in leaves and "terminated" in leaves:
        discount, terminated = leaves["discount"], leaves["terminated"]
        if discount.shape != terminated.shape or discount[terminated].any():
            raise ValueError("TorchRL's losses take one 'discount' a row, and no bootstrap_terminal; merge without")
        if gamma is not None and not discount.allclose(
            check_float("gamma", gamma, 0, 1) ** leaves["span"] * ~terminated
        ):
            raise ValueError(f"gamma={gamma} disagrees with the rows' 'discount'; give the StepMerger the same one")
    for key, leaf in leaves.items():
        top, *rest = key_path(key)
        stem = {"obs": "observation"}.get(top.removeprefix("next_"), top.removeprefix("next_"))
        names.append(_COLUMNS.get(key) or _NAMES.get(key) or key_of([*["next"] * top.startswith("next_"), stem, *rest]))
        leaves[key] = leaf[..., None] if key in _COLUMNS and leaf.ndim == batch.ndim else leaf
    leaves = _renamed(leaves, names)
    if ("next", "terminated") in leaves and ("next", "truncated") in leaves:
        leaves["next", "done"] = leaves["next", "terminated"] | leaves["next", "truncated"]
    return to_tensordict(leaves, batch.shape, batch.device)


def from_torchrl(batch: TensorDictBase, *, as_steps: bool = False) -> TensorDictBase:
    """The inverse. With `as_steps`, a collector's `[envs, time]` becomes an item of steps, with `env_id`.

    Where `truncated` is missing, it is `done` and not `terminated`.
    """
    leaves = _leaves(batch)
    if ("next", "terminated") not in leaves or ("next", "done") not in leaves:
        raise ValueError(f"batch needs ('next', 'terminated') and ('next', 'done'), but has only {list(leaves)}")
    leaves.setdefault(("next", "truncated"), leaves["next", "done"] & ~leaves["next", "terminated"])
    for spare in ("done", "terminated", "truncated", "reward", ("next", "done"), ("next", "step_count")):
        leaves.pop(spare, None)  # Those of the step before, and what follows from the rest.
    ours, names = {theirs: own for own, theirs in (_NAMES | _COLUMNS).items()}, []
    for key, leaf in leaves.items():
        later = key_path(key)[0] == "next"
        top, *rest = key_path(key)[later:]
        names.append(ours.get(key) or key_of([f"{'next_' * later}{'obs' if top == 'observation' else top}", *rest]))
        leaves[key] = leaf.squeeze(-1) if names[-1] in _COLUMNS and leaf.ndim > batch.ndim else leaf
    leaves = _renamed(leaves, names)
    if "span" in leaves and "discount" not in leaves:
        raise ValueError(
            "the batch has TorchRL's own n-step rows, whose flags do not tell which end in a terminal state; convert "
            "the steps without its MultiStep, and use a StepMerger"
        )
    if not check_bool("as_steps", as_steps) or batch.ndim == 1:
        return to_tensordict(leaves, batch.shape, batch.device)
    lanes = torch.arange(batch.shape[:-1].numel(), device=leaves["terminated"].device)
    leaves = {key: leaf.flatten(0, batch.ndim - 1) for key, leaf in leaves.items()}
    leaves.setdefault("env_id", lanes.repeat_interleave(batch.shape[-1]))
    steps = to_tensordict(leaves, (batch.numel(),), batch.device)
    return steps[leaves["mask"]].exclude("mask") if "mask" in leaves else steps
