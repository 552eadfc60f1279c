"""Vector envs that return tensors give the rows that the same envs give on the host, and stay on their device."""

import sys
from contextlib import nullcontext
from functools import partial
from itertools import islice
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support.devices import devices, no_waiting
from tests.support.envs import LENGTHS, Counting, CountingTensors
from tests.support.streams import column, to_rows

recurrent = TensorDictModule(
    lambda obs, h, step: ((obs[:, 0].long() + step) % 3, h + obs),
    ["obs", "hidden", "step_id"],
    ["action", "next_hidden"],
)


@devices
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "options", [{}, {"sync_reset": True}, {"action_from_info": "t", "float_dtype": torch.bfloat16}]
)
def test_a_tensor_envs_rows_equal_those_of_an_env_on_the_host(device, mode, options):
    options = options | {"max_steps": 30, "first_env_id": 4, "info": {"t": 0, "none": 0.5}, "hidden": torch.ones(1)}
    host = SyncVectorEnv([partial(Counting, length) for length in LENGTHS], autoreset_mode=mode)
    expected = fb.GymStepper(host, recurrent, **options)
    stepper = fb.GymStepper(env := CountingTensors(device, mode), recurrent, **options)
    for _ in range(2):
        items = list(stepper)
        assert to_rows(item.exclude("final_obs_missing") for item in items) == to_rows(expected)
        assert {leaf.device.type for item in items for leaf in (env.action, *item.values(True, True))} == {device}
        stepper.reset(stepper.state_dict() | {"steps": (0, 0)})
        expected.reset(expected.state_dict() | {"steps": (0, 0)})


@devices
@pytest.mark.parametrize(
    "options",
    [
        {"policy": recurrent, "hidden": torch.ones(1), "info": {"t": 0}},
        {"action_mask": "legal"},
        {"limits": fb.ActionLimits(0, 1)},
    ],
)
def test_under_same_step_autoreset_nothing_goes_to_the_host(device, options):
    env = CountingTensors(device, actions=spaces.Box(-2, 2, (2,)) if "limits" in options else None)
    stepper = fb.GymStepper(env, **options)
    next(stepper)
    with no_waiting(device):
        items = list(islice(stepper, 9))
        stepper.state_dict()
    if "action_mask" in options:
        assert column(items, "action") == column(items, "step_id")
        assert all(torch.equal(item["next_action_mask"].int().argmax(1), (item["step_id"] + 1) % 3) for item in items)
    if "limits" in options:
        assert torch.equal(env.action, items[-1]["action"].clip(0, 1))
        assert min(map(min, column(items, "action"))) < 0


@pytest.mark.parametrize("final", ["final_obs", "final_observation", "nothing"])
def test_a_final_observation_is_used_or_marked_as_missing(final):
    for row in to_rows(fb.GymStepper(CountingTensors(final=final), max_steps=20)):
        assert row["final_obs_missing"] == (row["truncated"] and final == "nothing")
        assert row["next_obs"][0] == row["obs"][0] + (not row["final_obs_missing"])


def test_an_env_that_does_not_declare_its_same_step_autoreset_is_caught():
    env = CountingTensors()
    env.autoreset_mode = AutoresetMode.NEXT_STEP
    stepper = fb.GymStepper(env)
    env.autoreset_mode = AutoresetMode.SAME_STEP
    with pytest.raises(ValueError, match=r"set env\.unwrapped\.autoreset_mode"):
        next(stepper)


@devices
def test_random_actions_fill_any_space_and_follow_the_seed(device):
    box = spaces.Box(np.float32([-1, 2, -np.inf, -np.inf]), np.float32([3, np.inf, -2, np.inf]))
    space = spaces.Tuple([box, spaces.Discrete(3, start=-1), spaces.Box(1, 2, (1,), np.uint8), spaces.MultiBinary(2)])

    def run(seed):
        stepper, given = fb.GymStepper(env := CountingTensors(device, actions=space), seed=seed), []
        for _ in islice(stepper, 50):
            given += zip(*(leaf.cpu().numpy() for leaf in env.action), strict=True)
        assert all(map(space.contains, given))
        return np.array([np.hstack(action) for action in given])

    assert (run(0) == run(0)).all()
    assert (run(0) != run(1)).any(0).all()
    assert [len(set(values)) for values in run(0).T] == [150] * 4 + [3, 2, 2, 2]


def numpy_to_torch(env, **options):
    pytest.importorskip("numpy", "2.1")  # gymnasium's wrapper needs it.
    return gym.wrappers.vector.NumpyToTorch(env, **options)


@devices
def test_gymnasiums_cartpole_as_tensors_feeds_the_other_stages(device):
    def run(wrap):
        env = wrap(gym.make_vec("CartPole-v1", 4, "vector_entry_point"))
        stepper = fb.GymStepper(env, lambda obs: (obs[:, 2] > 0).long(), seed=0, max_steps=400)
        (rollout,) = fb.AdvantageBuffer(fb.StepMerger(fb.NanGuard(stepper)), lambda obs: obs[:, 0])
        return rollout

    found = run(partial(numpy_to_torch, device=device))
    assert found["advantage"].device.type == device
    torch.testing.assert_close(found.cpu().to_dict(), run(lambda env: env).to_dict())


@pytest.mark.parametrize("wrap", [lambda env: env, numpy_to_torch])
@pytest.mark.filterwarnings("ignore:no step's info has had 'x'")
def test_4096_native_envs_take_no_more_lines_of_python_than_64(wrap):
    def lines(count):
        stepper = fb.GymStepper(wrap(gym.make_vec("CartPole-v1", count, "vector_entry_point")), seed=0, info={"x": 0})
        list(islice(stepper, 100))
        seen = []

        def trace(frame, event, argument):
            seen.append(event)
            return trace if "fastrl_buffers" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            list(islice(stepper, 20))
        finally:
            sys.settrace(None)
        return seen.count("line")

    assert 0 < lines(4096) < 1.2 * lines(64)


def test_a_wrapper_that_only_turns_observations_into_tensors_leaves_the_actions_arrays():
    env = gym.wrappers.vector.TransformObservation(gym.make_vec("CartPole-v1", 4), torch.from_numpy)
    plain = fb.GymStepper(gym.make_vec("CartPole-v1", 4), seed=0, max_steps=200)
    assert to_rows(fb.GymStepper(env, seed=0, max_steps=200)) == to_rows(plain)


def test_final_observations_may_be_an_array_of_objects():
    class Objects(CountingTensors):
        def step(self, action):
            *results, info = super().step(action)
            final = np.full(3, None)
            for lane in self.over.nonzero()[:, 0]:
                final[lane] = info["final_obs"][lane]
            return *results, {"final_obs": final}

    found, wanted = (to_rows(fb.GymStepper(make(), seed=0, max_steps=20)) for make in (Objects, CountingTensors))
    assert found == wanted


def test_a_tensor_env_that_declares_no_autoreset_mode_is_refused():
    class Silent(CountingTensors):
        metadata = MappingProxyType({})  # gymnasium's wrappers write into the dict that all classes share.

        def step(self, action):
            return self.obs, self.t, self.over, self.over, {}

    env = Silent()
    del env.autoreset_mode
    with pytest.raises(ValueError, match=r"does not say how it resets; set env.unwrapped.autoreset_mode"):
        next(fb.GymStepper(env))


IN_ANY_MODE = {
    mode.name: lambda mode=mode, **options: fb.GymStepper(CountingTensors(mode=mode), **options)
    for mode in AutoresetMode
}
IN_ANY_MODE["replay"] = lambda **options: fb.GymStepper(CountingTensors(), resume="replay", **options)
IN_ANY_MODE["list"] = partial(fb.GymStepper, [partial(Counting, length) for length in LENGTHS], resume="replay")
IN_ANY_MODE["workers"] = partial(
    fb.AsyncStepper, [partial(Counting, length) for length in LENGTHS], min_ready=3, sync_reset=True
)


@pytest.mark.parametrize("make", IN_ANY_MODE.values(), ids=IN_ANY_MODE)
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.filterwarnings("ignore:env_id", "ignore:no step's info")
def test_steps_resets_and_loads_may_go_in_and_out_of_inference_mode(make, first, tmp_path):
    def run(mode):
        items = []
        with make(policy=recurrent, hidden=torch.ones(1), info={"t": 0, "absent": 0}, seed=0) as stepper:
            events = [None, None, stepper.reset, None, None, stepper.reset]
            events += [partial(fb.save, stepper, tmp_path), *[partial(fb.load, stepper, tmp_path)] * 2, None]
            for i, event in enumerate(events):
                inside = i % 2 != first
                with mode() if inside else nullcontext():
                    if event is not None:
                        event()
                    items.append(next(stepper))
                assert inside or not any(leaf.is_inference() for leaf in items[-1].values(True, True))
        return to_rows(items)

    assert run(torch.inference_mode) == run(nullcontext)
