import gc
import multiprocessing
import signal
import sys
from collections import defaultdict
from functools import partial
from itertools import combinations

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.devices import HAS_DEVICE, IS_SIMULATED

# The first example of a test may wait for numba, so there is no deadline.
settings.register_profile("usual", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", settings.get_profile("usual"), max_examples=50)
settings.register_profile("thorough", settings.get_profile("usual"), derandomize=False, max_examples=2000)
settings.register_profile("simulated", settings.get_profile("usual"), max_examples=32)  # That device is slow.
settings.load_profile("simulated" if IS_SIMULATED else "usual")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with Ctrl-C ignored.
multiprocessing.set_start_method("fork", force=True)  # Importing TorchRL would choose spawn: seconds for each worker.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `grid(n)` test, the quick run has each combination of n parameters' values once. The rest are long."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("grid") and not item.get_closest_marker("device"):
            grids[item.function].append(item)
    for cases in grids.values():
        (size,) = cases[0].get_closest_marker("grid").args
        uncovered = {case: set(combinations(values_of(case), size)) for case in cases}
        while any(uncovered.values()):
            covered = uncovered.pop(max(uncovered, key=lambda case: len(uncovered[case])))
            uncovered = {case: left - covered for case, left in uncovered.items()}
        for case in uncovered:
            case.add_marker(pytest.mark.long)


def values_of(case):
    return [(name, repr(value)) for name, value in case.callspec.params.items()]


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
