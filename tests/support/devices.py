"""Marks and parameters for the tests that need a GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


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
def no_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoHost():
            yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
