"""Rows on a GPU stay there, and give what they give on the CPU. The torch path also runs on the CPU."""

import pytest
import torch
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from fastrl_buffers.core.devices import copy_into
from fastrl_buffers.signals.networks import _AveragePool
from fastrl_buffers.storage import factory, pending_steps
from fastrl_buffers.storage.tensors import TensorTable
from tests.support.devices import DEVICE, cuda, devices, needs_device
from tests.support.envs import Counting
from tests.support.returns import random_inputs
from tests.support.simulators import Simulator
from tests.support.stages import items, stages
from tests.support.streams import to_rows


@stages
def test_the_table_for_other_devices_gives_the_same_rows(stage, monkeypatch):
    expected = to_rows(stage(items()))
    for module in (pending_steps, factory):
        monkeypatch.setattr(module, "new_table", TensorTable)
    assert to_rows(stage(items())) == expected


@needs_device
@stages
def test_stages_keep_rows_on_the_gpu(stage):
    found = list(stage([item.to(DEVICE) for item in items()]))
    assert all(leaf.device.type == DEVICE for item in found for leaf in item.values())
    for ours, expected in zip(found, stage(items()), strict=True):
        torch.testing.assert_close(ours.cpu().to_dict(), expected.to_dict())


@needs_device
def test_gae_on_the_gpu():
    inputs = random_inputs((100, 7))
    found = fb.gae(*(tensor.to(DEVICE) for tensor in inputs))
    torch.testing.assert_close(found, tuple(tensor.to(DEVICE) for tensor in fb.gae(*inputs)), atol=1e-4, rtol=1e-4)


@needs_device
@pytest.mark.parametrize("estimator", [fb.vtrace, fb.retrace])
def test_traces_on_the_gpu(estimator):
    inputs = *random_inputs((100, 7)), torch.randn(100, 7)
    found = estimator(*(tensor.to(DEVICE) for tensor in inputs))
    torch.testing.assert_close(found, estimator(*inputs), atol=1e-4, rtol=1e-4, check_device=False)


@needs_device
def test_a_recurrent_policy_and_a_prioritized_buffer_on_the_gpu():
    policy = TensorDictModule(
        lambda obs, h: (obs[:, 0].long() % 3, h + obs), ["obs", "hidden"], ["action", "next_hidden"]
    )
    stepper = fb.GymStepper(Counting, policy, num_envs=2, device=DEVICE, hidden=torch.zeros(1))
    buffer = fb.ReplayBuffer(50, sampler=fb.Prioritized(), device=DEVICE)
    batch = next(fb.ExperienceReplay(fb.StepMerger(stepper, gamma=1), buffer, 8, warmup=20))
    buffer.update_priority(batch["index"], batch["reward"])
    assert batch["obs"].device.type == DEVICE
    assert torch.equal(batch["next_obs"][:, 0] - batch["obs"][:, 0], batch["reward"])


@devices
def test_tensors_of_any_dtypes_are_copied_together(device):
    sources = [torch.arange(3).to(dtype).to(device) for dtype in (torch.bool, torch.uint16, torch.half, torch.bool)]
    copy_into(targets := [*map(torch.empty_like, sources)], sources)
    assert [target.tolist() for target in targets] == [source.tolist() for source in sources]


@needs_device
def test_uint16_depth_is_updated_and_shifted():
    def run(device):
        buffer = fb.ReplayBuffer(3, storage_device=device, seed=0)
        buffer.add({"depth": (depth := torch.arange(60_000, 60_048).to(torch.uint16).view(3, 1, 4, 4))})
        buffer.update([2, 0], {"depth": depth[:2].to(device)})
        return next(fb.RandomShift([buffer[:]], ["depth"], layout="CHW", pad=1, seed=0))["depth"].tolist()

    assert run(DEVICE) == run("cpu")


@needs_device
def test_the_signals_pool_any_size_as_the_cpu_does():
    images = torch.randn(2, 3, 10, 7)
    torch.testing.assert_close(_AveragePool(4)(images.to(DEVICE)).cpu(), torch.nn.AdaptiveAvgPool2d(4)(images))


@needs_device
@pytest.mark.parametrize("order", [1, -1])
def test_the_rollout_of_a_checkpoint_moves_to_the_graphs_device(order, tmp_path):
    def build(device):
        rollouts = fb.AdvantageBuffer(fb.GymStepper(Counting, device=device), lambda obs: obs[:, 0], size=8)
        return fb.Prefetch(fb.Minibatcher(rollouts, 2, epochs=3))

    saved_on, loaded_on = ["cpu", DEVICE][::order]
    with build(saved_on) as first, build(loaded_on) as second:
        next(first)
        fb.save(first, tmp_path)
        fb.load(second, tmp_path)
        assert {next(second)["obs"].device.type for _ in range(6)} == {loaded_on}


def test_prefetch_works_under_its_consumers_autocast():
    def products():
        while True:
            yield {"x": torch.ones(1, 2) @ torch.ones(2, 2)}

    with fb.Prefetch(products(), 1) as ahead:
        with torch.autocast("cpu", torch.bfloat16):
            assert next(ahead)["x"].dtype is torch.bfloat16
        assert {next(ahead)["x"].dtype for _ in range(4)} == {torch.bfloat16}


@needs_device
@cuda
def test_prefetch_works_on_its_consumers_stream():
    streams = []
    stepper = fb.GymStepper(Simulator("cuda"), lambda obs: streams.append(torch.cuda.current_stream()) or obs[:, :2])
    with fb.Prefetch(stepper, 1) as ahead:
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                for _ in range(4):
                    next(ahead)
                assert streams[-1] == stream


@needs_device
@cuda
@pytest.mark.parametrize("storage_device", ["cpu", "cuda"])
def test_a_source_may_be_overwritten_as_soon_as_it_is_sent(storage_device):
    buffer, x = fb.ReplayBuffer(3, storage_device=storage_device, device="cuda"), torch.tensor([1, 2, 3]).pin_memory()
    buffer.add({"x": x})
    x.zero_()
    rows = buffer[:]
    buffer.add({"x": x})
    assert (rows["x"].is_cuda, rows["x"].tolist()) == (True, [1, 2, 3])
