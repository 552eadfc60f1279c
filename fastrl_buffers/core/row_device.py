"""The device of a graph's rows, for the stages that hold some when a checkpoint is loaded."""

from typing import Any

import torch

from .checks import check_device
from .graph import graph_of
from .leaves import CPU


def stepper_device(stage: Any) -> str | None:
    """The argument `device` of the stepper upstream, if there is one."""
    stepper = next((node for node in graph_of(stage) if getattr(node, "_fb_steps_envs", False)), None)
    device = getattr(stepper, "device", None)
    return None if device is None else str(device)


def device_for_saved_rows(stage: Any, state: dict[str, Any]) -> torch.device | None:
    """Where they must go if the stepper has another `device` than was saved as "stepper_device". Otherwise None."""
    device = stepper_device(stage)
    return None if device == state.get("stepper_device") else check_device(device) or CPU
