"""The values that `extra` may hold come back from a checkpoint unchanged, and all others are refused."""

import threading
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import fastrl_buffers as fb
from tests.support.devices import devices

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_nested_tensordict_keeps_its_batch_sizes_and_names(tmp_path):
    inner = TensorDict({"x": torch.ones(2, 3)}, [2, 3])
    extra = TensorDict({"inner": inner, "empty": {}}, [2], names=["rows"])
    fb.save([], tmp_path, extra)
    found = fb.load(None, tmp_path)
    assert (repr(found), found.names) == (repr(extra), ["rows"])


def test_each_supported_type_in_extra_loads_as_it_was_saved(tmp_path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2)), np.array(3), np.arange(3000, dtype=">u2")[::2]]
    arrays += [np.ones(2, [("a", "i1"), ("b", "f8", 2)]), np.array(["é", "bc"])]
    tensors = [torch.randn(70, 70).bfloat16().T, torch.tensor(True), torch.empty(0, 3), torch.ones(1).expand(4)]
    tensors += [torch.arange(9)[3::9], torch.nn.Parameter(torch.ones(2, dtype=torch.complex64))]
    plain = [None, True, 2**200, -0.0, float("inf"), 1j, "\ud800é", b"\0" * 5000, (1, [2]), {3}, frozenset("a")]
    plain += [{"$": 1}, {(1, "a"): {0: 1}}, Counter("aab"), OrderedDict(b=1, a=2), deque([1], 3), Path("a/b")]
    plain += [np.float32(0.1), np.bool_(True), torch.Size([2]), torch.int8, torch.device("cuda:3"), float("nan")]
    steps = TensorDict({"a": {"b": torch.ones(2, 3)}}, [2])
    fb.save([], tmp_path, {"arrays": arrays, "tensors": tensors, "plain": plain, "steps": steps})
    extra = fb.load(None, tmp_path)
    assert repr(extra["plain"]) == repr(plain)
    for found, wanted in zip(extra["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    torch.testing.assert_close(extra["tensors"], tensors, rtol=0, atol=0)
    assert repr(extra["steps"]) == repr(steps)


@devices
def test_a_model_its_optimiser_and_torchs_generator_continue_exactly_after_a_load(device, tmp_path):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40)).to(device)
        torch.nn.utils.spectral_norm(model[0])  # It needs the versions that a state dict carries.
        optimiser = torch.optim.Adam(model.parameters())
        return model, optimiser, torch.optim.lr_scheduler.MultiStepLR(optimiser, [4])

    def train(model, optimiser, schedule):
        for _ in range(3):
            optimiser.zero_grad()
            model(torch.randn(5, 40).to(device)).sin().sum().backward()
            optimiser.step()
            schedule.step()
        return model.state_dict()

    train(*(parts := build()))
    fb.save([], tmp_path, ([part.state_dict() for part in parts], torch.get_rng_state()))
    wanted, fresh = train(*parts), build()
    states, rng = fb.load(None, tmp_path)
    assert states[0]["1.weight"].device.type == device
    for part, state in zip(fresh, states):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    torch.testing.assert_close(train(*fresh), wanted, rtol=0, atol=0)


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nn.Linear(1, 1), r"extra\['x'\]\[0\] is a Linear.*pass its state_dict\(\)"),
        (np.random.default_rng(), "pass its bit_generator.state"),
        (np.array([print]), "is a ndarray"),
        (threading.Lock(), "is a lock"),
        (LOOP, "more than 200 deep"),
    ],
)
def test_a_value_that_would_need_pickle_is_refused_and_the_folder_is_unchanged(value, message, tmp_path):
    fb.save([], tmp_path, "before")
    with pytest.raises((TypeError, ValueError), match=message):
        fb.save([], tmp_path, {"large": torch.randn(9999), "x": [value]})
    assert fb.load(None, tmp_path) == "before"
    assert not list(tmp_path.glob("data/*"))
