"""The tests that need a second device. It is CUDA, or with SIMULATE_DEVICE=1 that of `simulated_device.py`."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

IS_SIMULATED = bool(os.environ.get("SIMULATE_DEVICE"))
if IS_SIMULATED:
    from tests.support import simulated_device

DEVICE = "sim" if IS_SIMULATED else "cuda"
HAS_DEVICE = IS_SIMULATED or torch.cuda.is_available()
DEVICES = ["cpu", DEVICE] if HAS_DEVICE else ["cpu"]

needs_device = pytest.mark.device  # conftest.py skips these if there is none.
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=needs_device)])


class NoHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in (
            "numpy",
            "__array__",
            "item",
            "tolist",
            "cpu",
            "nonzero",
            "__bool__",
            "__int__",
        )
        return function(*args, **(kwargs or {}))


@contextmanager
def counting():
    """Yields a Counter that afterwards has the "waits", with blocking copies. Only the simulation has "operations"."""
    counted = Counter()
    if IS_SIMULATED:
        simulated_device.counts.clear()
        yield counted
        counted.update(simulated_device.counts)
        counted["waits"] += counted["blocking copies"]
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counted
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counted["waits"] = sum("called a synchronizing" in str(warning.message) for warning in caught)


@contextmanager
def no_waiting(device):
    if device == "cpu":
        with NoHost():
            yield
        return
    with counting() as counted:
        yield
    assert counted["waits"] == 0
