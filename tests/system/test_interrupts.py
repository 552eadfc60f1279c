"""A Ctrl-C is a KeyboardInterrupt, even if it comes inside a library's finalizer, where Python would drop it."""

import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import h5py
import numpy as np
import pytest

import fastrl_buffers as fb
from fastrl_buffers.kernels.jit import kernel
from fastrl_buffers.system.interrupts import signals_deferred
from tests.support.datasets import assert_same, varied


@contextmanager
def ctrl_c_at(place, skipped=0):
    """Sends a real signal when a function with that name is entered, after it has been `skipped` that often."""
    calls = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == place:
            calls.append(None)
            if len(calls) == skipped + 1:
                signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # What earlier tests left behind has finalizers of the same names, which would take the signal.
    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        gc.enable()
        signal.signal(signal.SIGINT, previous)


# An h5py as old as 3.11 has no finalizer in Python. There the signal comes in another of its frequent calls.
H5PY_FINALIZER = (
    "WeakValueDictionary.__init__.<locals>.remove" if h5py.version.version_tuple >= (3, 16) else "HLObject.id"
)


@pytest.mark.parametrize("place", ["ObjectRef.__del__", "ExecutionEngine._raw_object_cache_notify"])
def test_ctrl_c_during_a_compilation_is_raised_and_the_kernel_still_works(place):
    namespace = {"np": np}
    exec("def total(values: np.ndarray) -> float:\n    return values[0] + values[1]", namespace)  # It has no cache.
    total = kernel(namespace["total"])
    with pytest.raises(KeyboardInterrupt), ctrl_c_at(place):
        total(np.ones(2))
    assert total(np.ones(2)) == 2


def test_ctrl_c_during_an_hdf5_write_is_raised_and_leaves_no_folder(tmp_path):
    fb.write_minari([varied()], tmp_path / "first")
    for skipped in (0, 30, 300):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(H5PY_FINALIZER, skipped):
            fb.write_minari([varied()], tmp_path / "second")
        assert [folder.name for folder in tmp_path.iterdir()] == ["first"]


def test_ctrl_c_while_a_replaced_dataset_is_deleted_leaves_no_stray_folder(tmp_path):
    folder = fb.write_minari([varied()], tmp_path / "set")
    with pytest.raises(KeyboardInterrupt), ctrl_c_at("rmtree"):
        fb.write_minari([varied()], folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]


def test_ctrl_c_during_an_hdf5_read_is_raised(tmp_path):
    fb.write_minari([varied()], tmp_path)
    with ctrl_c_at(H5PY_FINALIZER, skipped=10**9) as calls:
        assert_same(fb.read_minari(tmp_path), varied())
    for skipped in (0, len(calls) // 5, len(calls) // 2):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(H5PY_FINALIZER, skipped):
            list(fb.read_minari(tmp_path))


def test_a_writers_source_is_interrupted_at_once(tmp_path):
    went_on = []

    def steps():
        yield from fb.GymStepper("CartPole-v1", max_steps=600)
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    with pytest.raises(KeyboardInterrupt), ctrl_c_at("nowhere"):
        fb.write_minari(steps(), tmp_path / "set")
    assert not went_on


def test_each_deferred_handler_runs_after_the_outermost_block_and_is_restored():
    events = []

    def note(number, frame):
        events.append(number)

    @signals_deferred()
    def work():
        with signals_deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGUSR1)
        events.append("done")

    previous = signal.signal(signal.SIGUSR1, note)
    try:
        with ctrl_c_at("nowhere"):
            with pytest.raises(KeyboardInterrupt):
                work()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert (events, signal.getsignal(signal.SIGUSR1)) == (["done", signal.SIGUSR1], note)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_deferring_signals_does_nothing_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(signals_deferred()(abs), -1).result() == 1
