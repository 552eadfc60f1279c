"""AdvantageBuffer's two ways to estimate a rollout. Each returns its values and advantages, as tensors `[rows, K]`."""

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send_floats
from ..core.layout import CPU, Rows, as_array
from ..core.scan import scanned_trace
from ..core.steps import MARKS
from ..core.whole_steps import continues_along
from ..kernels.lanes import successors
from ..kernels.returns import linked_gae
from .critic_values import CriticValues


def estimate_on_host(
    rows: Rows, values: CriticValues, marks: np.ndarray, span: np.ndarray, discount: np.ndarray, lam: float
) -> tuple[Tensor, Tensor]:
    """For any rollout, from its rows' `marks` and `span` `[rows]`, and their `discount` `[rows, K]`."""
    successor = successors(marks, span)
    value = values.of_rows(CPU).numpy()
    next_value = values.of_next_states(value, successor, needed=(discount != 0).any(1))
    reward = as_array("reward", rows.leaves()["reward"]).reshape(rows.count, -1)
    advantage = linked_gae(reward, value, next_value, discount, lam**span, successor)
    return torch.from_numpy(value), torch.from_numpy(advantage)


def estimate_on_device(
    rows: Rows, values: CriticValues, num_lanes: int, gamma: np.ndarray, bootstrap_terminal: np.ndarray, lam: float
) -> tuple[Tensor, Tensor]:
    """For whole steps, where a row's successor can only be `num_lanes` rows on. The two settings are `[K]`."""
    leaves, device = rows.leaves(), rows.layout.device
    usual, if_terminated = send_floats(np.stack([gamma, gamma * bootstrap_terminal]), device)
    discount = torch.where(leaves["terminated"][:, None], if_terminated, usual)
    goes_on = continues_along({key: leaves[key] for key in MARKS.keys}, dim=0, distance=num_lanes)

    value = values.of_rows(device)
    is_discounted = discount != 0
    next_value = values.of_next_states_on_device(value, goes_on, needed=is_discounted.any(1))
    delta = leaves["reward"].view_as(value) - value + torch.where(is_discounted, discount * next_value, 0.0)
    decay = lam * discount
    decay[:-num_lanes].mul_(goes_on[:, None])
    by_step = (-1, num_lanes, value.shape[1])
    return value, scanned_trace(delta.view(by_step), decay.view(by_step)).view_as(value)
