"""Kernels compile whatever state their cache is in, and also inside `torch.compile`."""

import gc
import importlib.util
import os
import resource
import subprocess
import sys
import weakref

import numba
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.kernels import jit


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Imports a kernel that adds `step`, as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file = tmp_path / "adding.py"

    def new_kernel(step=1):
        text = f"from fastrl_buffers.kernels.jit import kernel\n@kernel\ndef add(x: int) -> int: return x + {step}\n"
        if not file.exists() or file.read_text() != text:
            file.write_text(text)
        spec = importlib.util.spec_from_file_location("adding", file)
        monkeypatch.setitem(sys.modules, "adding", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.add

    return new_kernel


def call_with_files_limited_to(size, add):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        return add(0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def is_cached(add):
    return add(0) == 1 and bool(add.stats.cache_hits)


def test_a_kernel_runs_on_a_full_disk_and_is_cached_later(new_kernel):
    assert call_with_files_limited_to(0, new_kernel()) == 1
    assert [is_cached(new_kernel()) for _ in range(2)] == [False, True]


def test_a_half_written_cache_does_not_bring_back_an_older_kernel(new_kernel, tmp_path):
    assert new_kernel(1)(0) == 1
    (index,) = tmp_path.rglob("*.nbi")
    assert call_with_files_limited_to(index.stat().st_size + 100, new_kernel(20)) == 20  # The code does not fit.
    assert new_kernel(20)(0) == 20


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("size", [0, 100])
def test_a_damaged_kernel_cache_is_rebuilt(new_kernel, tmp_path, pattern, size):
    new_kernel()(0)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(file.read_bytes()[:size])
    assert [is_cached(new_kernel()) for _ in range(2)] == [False, True]


def test_a_change_to_any_file_of_kernels_outdates_the_cache(new_kernel, monkeypatch):
    new_kernel()(0)
    assert is_cached(new_kernel())
    monkeypatch.setattr(jit, "_checksum_of_kernels", lambda: 0)
    assert not is_cached(new_kernel())


def compiled(source):
    namespace = {"np": np}
    exec(source, namespace)  # It has no cache.
    return jit.kernel(namespace["function"])


@pytest.mark.parametrize("result", ["values[1:]", "(values[1:], 0)", "((values[1:], 0), 0)"])
def test_a_view_that_a_kernel_returns_keeps_its_array_alive(result):
    values = np.arange(4.0)
    reference, returned = weakref.ref(values), compiled(f"def function(values): return {result}")(values)
    del values
    assert reference() is not None
    while isinstance(returned, tuple):
        returned = returned[0]
    assert type(returned) is np.ndarray
    assert returned.tolist() == [1, 2, 3]


def test_a_kernel_that_returns_numbers_leaves_no_reference_to_its_arguments():
    function = compiled(
        "def function(values, text):\n    assert text[0]\n    return values[1:].copy().sum(), len(text)"
    )
    arguments = np.arange(4.0), bytes([1, 2])
    function(*arguments)
    gc.collect()
    before = [*map(sys.getrefcount, arguments)]
    assert function(*arguments) == (6, 2)
    with pytest.raises(AssertionError):
        function(arguments[0], bytes(2))
    assert [*map(sys.getrefcount, arguments)] == before


FIRST_CALLS = """
import torch
from tensordict import TensorDict
import fastrl_buffers as fb

def replay(reward, *_):
    buffer = fb.ReplayBuffer(50, sampler=fb.Prioritized(), seed=0)
    buffer.add({"x": reward})
    return buffer.sample(4)["x"]

def first_last(reward, value, next_value, terminated, truncated):
    window = TensorDict({"reward": reward, "terminated": terminated, "mask": torch.ones_like(terminated)}, reward.shape)
    return fb.first_last(window, 0.9)["reward"]

def shift(reward, *_):
    return next(fb.RandomShift([TensorDict({"x": reward[None, None]}, [1])], ["x"], layout="CHW", seed=0))["x"]

def traces(*inputs):
    return fb.vtrace(*inputs, inputs[0] / 2)[0] + fb.retrace(*inputs, inputs[0] / 2)

for function in (fb.gae, lambda *inputs: 2 * fb.gae(*inputs)[0], traces, first_last, shift, replay):
    compiled = torch.compile(function, backend="eager")
    for steps in (5, 7):
        inputs = *torch.randn(3, steps, 3), *(torch.rand(2, steps, 3) < 0.2)
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
"""


@pytest.mark.long
def test_a_first_call_inside_torch_compile_gives_the_eager_result():
    done = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_functions_that_a_loss_calls_compile_into_one_graph():
    signals = fb.RewardSignals([], {"a": fb.Extrinsic(gamma=0.5), "b": fb.Extrinsic()})
    flags = torch.tensor([True, False])
    batch = TensorDict(obs=torch.randn(2, 2), terminated=flags, truncated=flags, batch_size=[2])

    def loss(batch):
        return signals.combine(fb.to_torchrl(batch)["observation"] * signals.discount(batch), normalize=True)

    torch.testing.assert_close(torch.compile(loss, fullgraph=True, backend="eager")(batch), loss(batch))


USUAL_RUN = """
import fastrl_buffers as fb
from numba.core import event

with event.install_recorder("numba:compile") as compilations:
    buffer = fb.ReplayBuffer(9999, sampler=fb.Prioritized())
    batch = next(fb.ExperienceReplay(fb.StepMerger(fb.GymStepper("Pendulum-v1", num_envs=2)), buffer, 256, warmup=9000))
    buffer.update_priority(batch["index"], batch["reward"])
    next(fb.Minibatcher(fb.AdvantageBuffer(fb.GymStepper("Pendulum-v1"), lambda obs: obs[:, 0], size=64), 8))
print(sorted({each.data["dispatcher"].py_func.__name__ for _, each in compilations.buffer}))
"""


@pytest.mark.long
def test_after_the_compile_command_the_usual_graphs_compile_nothing(tmp_path):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "capture_output": True, "text": True}
    subprocess.run([sys.executable, "-m", "fastrl_buffers.cli", "compile"], check=True, **options)
    assert subprocess.run([sys.executable, "-c", USUAL_RUN], check=True, **options).stdout == "[]\n"


def test_a_compilation_leaves_the_garbage_collector_as_it_was(new_kernel):
    assert new_kernel(1)(0) == 1
    assert gc.isenabled()
    gc.disable()
    try:
        assert new_kernel(2)(0) == 2
        assert not gc.isenabled()
    finally:
        gc.enable()
