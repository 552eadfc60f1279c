import gc
import multiprocessing
import signal
import sys
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.devices import HAS_DEVICE, IS_SIMULATED

# The first example of a test may wait for numba, so there is no deadline.
settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.register_profile("simulated", settings.get_profile("quick"), max_examples=32)  # That device is slow.
settings.load_profile("simulated" if IS_SIMULATED else "quick")
torch.set_num_threads(1)
multiprocessing.set_start_method("fork", force=True)  # Importing TorchRL would choose spawn: seconds for each worker.


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and not HAS_DEVICE:
        pytest.skip("needs a CUDA device, or SIMULATE_DEVICE=1")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _stop_ray():
    """Other modules fork, which a process that is connected to Ray must not."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray leaves its own in place.


@pytest.fixture
def small_frames_are_compressed(monkeypatch):
    """The frames of the grid's rows are too small to be worth it."""
    monkeypatch.setattr("fastrl_buffers.storage.pool_choice._LEAST_COMPRESSED", 24)


@pytest.fixture
def ctrl_c_in():
    """Raises a KeyboardInterrupt from a real signal after that many seconds. A collector's callback would eat it."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()
    yield partial(signal.setitimer, signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)
    gc.enable()
