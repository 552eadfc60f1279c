"""Rows on a GPU stay there, and give what they give on the CPU. The torch path also runs on the CPU."""

import pytest
import torch
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from fastrl_buffers.storage import factory, pending_steps
from fastrl_buffers.storage.tensors import TensorTable
from tests.support.devices import cuda
from tests.support.envs import Counting
from tests.support.returns import random_inputs
from tests.support.stages import items, stages
from tests.support.streams import to_rows


@stages
def test_the_table_for_other_devices_gives_the_same_rows(stage, monkeypatch):
    expected = to_rows(stage(items()))
    for module in (pending_steps, factory):
        monkeypatch.setattr(module, "new_table", TensorTable)
    assert to_rows(stage(items())) == expected


@cuda
@stages
def test_stages_keep_rows_on_the_gpu(stage):
    found = list(stage([item.cuda() for item in items()]))
    assert all(leaf.is_cuda for item in found for leaf in item.values())
    for ours, expected in zip(found, stage(items()), strict=True):
        torch.testing.assert_close(ours.cpu().to_dict(), expected.to_dict())


@cuda
def test_gae_on_the_gpu():
    inputs = random_inputs((100, 7))
    found = fb.gae(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(found, tuple(tensor.cuda() for tensor in fb.gae(*inputs)), atol=1e-4, rtol=1e-4)


@cuda
@pytest.mark.parametrize("estimator", [fb.vtrace, fb.retrace])
def test_traces_on_the_gpu(estimator):
    inputs = *random_inputs((100, 7)), torch.randn(100, 7)
    found = estimator(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(found, estimator(*inputs), atol=1e-4, rtol=1e-4, check_device=False)


@cuda
def test_a_recurrent_policy_and_a_prioritized_buffer_on_the_gpu():
    policy = TensorDictModule(
        lambda obs, h: (obs[:, 0].long() % 3, h + obs), ["obs", "hidden"], ["action", "next_hidden"]
    )
    stepper = fb.GymStepper(Counting, policy, num_envs=2, device="cuda", hidden=torch.zeros(1))
    buffer = fb.ReplayBuffer(50, sampler=fb.Prioritized(), device="cuda")
    batch = next(fb.ExperienceReplay(fb.StepMerger(stepper, gamma=1), buffer, 8, warmup=20))
    buffer.update_priority(batch["index"], batch["reward"])
    assert batch["obs"].is_cuda
    assert torch.equal(batch["next_obs"][:, 0] - batch["obs"][:, 0], batch["reward"])


@cuda
@pytest.mark.parametrize("storage_device", ["cpu", "cuda"])
def test_a_source_may_be_overwritten_as_soon_as_it_is_sent(storage_device):
    buffer, x = fb.ReplayBuffer(3, storage_device=storage_device, device="cuda"), torch.tensor([1, 2, 3]).pin_memory()
    buffer.add({"x": x})
    x.zero_()
    rows = buffer[:]
    buffer.add({"x": x})
    assert (rows["x"].is_cuda, rows["x"].tolist()) == (True, [1, 2, 3])
