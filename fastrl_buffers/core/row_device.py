"""The device of a graph's rows, for the stages that hold some when a checkpoint is loaded."""

from typing import Any

import torch

from .checks import check_device
from .graph import graph_of
from .leaves import CPU


def _stepper_of(stage: Any) -> Any:
    return next((node for node in graph_of(stage) if getattr(node, "_fb_steps_envs", False)), None)


def saved_devices(stage: Any) -> dict[str, str | None]:
    """Returns, for a stage's state, the argument `device` of any stepper upstream, and the device of its simulator."""
    stepper = _stepper_of(stage)
    schema = getattr(getattr(stepper, "_fb_backend", None), "schema", None)
    devices = {"stepper_device": getattr(stepper, "device", None), "env_device": getattr(schema, "env_device", None)}
    return {name: None if device is None else str(device) for name, device in devices.items()}


def device_for_saved_rows(stage: Any, state: dict[str, Any]) -> torch.device | None:
    """Where they must go if the stepper's rows now lie elsewhere than `saved_devices` says. Otherwise None."""
    device, before = saved_devices(stage)["stepper_device"], state.get("stepper_device")
    if device is None and state.get("env_device") is not None:
        now = getattr(_stepper_of(stage), "_fb_env_device", None)
        device, before = state["env_device"] if now is None else str(now), before or state["env_device"]
    return None if device == before else check_device(device) or CPU
