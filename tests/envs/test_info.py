"""An entry of info is the step's own value, on every kind of env, or an error says why it cannot be."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import islice

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics
from gymnasium.wrappers import vector as vector_wrappers

import fastrl_buffers as fb
from tests.support.devices import devices, no_waiting
from tests.support.envs import VECTORS, Counting, CountingTensors, Party
from tests.support.streams import by_lane, column, to_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_buffers")
SAME_STEP = AutoresetMode.SAME_STEP


def refused(text):
    return pytest.raises(ValueError, match=text)


class Reporting(Counting):
    """Gives the same info at each step and reset."""

    def __init__(self, info, length=2):
        super().__init__(length)
        self.info = info

    def reset(self, **options):
        return super().reset(**options)[0].copy(), self.info

    def step(self, action):
        obs, *results, _ = super().step(action)
        return obs.copy(), *results, self.info


def recorded(env, steps, **options):
    recorder, items = fb.Recorder(env, **options), []
    recorder.reset(env.reset(seed=0)[0])
    while recorder.steps < steps:
        action = env.action_space.sample()
        items.append(recorder.step(action, *env.step(action)))
        if isinstance(env, gym.Env) and items[-1]["truncated"]:
            recorder.reset(env.reset()[0])
    return items


def test_ale_loses_the_last_lives_under_same_step_autoreset_and_next_step_keeps_them():
    gym.register_envs(ale_py)

    def last_lives(mode):
        env = gym.make_vec("ALE/Breakout-v5", 1, autoreset_mode=mode, img_height=16, img_width=16)
        with fb.GymStepper(env, lambda obs: [1], seed=0, max_steps=300, info={"lives": -1}) as stepper:
            return [int(item["info", "lives"]) for item in stepper if item["terminated"]]

    with refused("'lives'.* is lost on each episode's last row.*use NEXT_STEP"):
        last_lives(SAME_STEP)
    assert last_lives(AutoresetMode.NEXT_STEP) == [0, 0]


@pytest.mark.parametrize("options", [{"info": {"bonus": 0}}, {"action_from_info": "bonus"}])
@pytest.mark.parametrize(
    "run", [lambda env, steps, **more: list(fb.GymStepper(env, max_steps=steps, **more)), recorded]
)
def test_an_entry_that_a_vector_wrapper_adds_is_reported_as_lost(run, options):
    class Bonus(VectorWrapper):
        def step(self, action):
            *results, info = self.env.step(action)
            return *results, info | {"bonus": np.array([1]), "_bonus": np.array([True])}

    with refused("'bonus'.* is lost"):
        run(Bonus(SyncVectorEnv([partial(Reporting, {})], autoreset_mode=SAME_STEP)), 6, **options)


@devices
@pytest.mark.parametrize("final_info", [{}, {"final_info": {}}])
def test_a_tensor_env_whose_final_info_lacks_an_entry_is_reported_without_a_wait(device, final_info):
    class Forgetful(CountingTensors):
        def step(self, action):
            *results, info = super().step(action)
            return *results, {"t": info["t"], "final_obs": info["final_obs"]} | final_info

    env = Forgetful(device)
    env.lengths += 3
    stepper = fb.GymStepper(env, info={"t": -1})
    list(islice(stepper, 3))  # No episode has ended, so nothing is lost yet.
    stepper = copy.deepcopy(stepper) if device == "cpu" and final_info else stepper
    with refused("'t'.* is lost"), nullcontext() if device == "cpu" else no_waiting(device):
        list(islice(stepper, 100))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("values", "default", "wanted"),
    [
        ((2.5, None), 0.0, [2.5, 0]),
        ((2, None), -1, [2, -1]),
        ((True, None), False, [True, False]),
        ((True, 3), 0, [1, 3]),
        ((np.ones(2), None), [0.0, 0.0], [[1, 1], [0, 0]]),
        (({"y": 2.5}, None), {"y": 0.0}, [2.5, 0]),
        (({"y": 2.5}, {"y": None}), {"y": 0.0}, [2.5, 0]),
    ],
)
def test_a_sync_vector_env_gives_what_a_list_of_envs_gives(mode, order, values, default, wanted):
    factories = [partial(Reporting, {"x": value}) for value in values[::order]]
    key = ("info", "x", "y") if isinstance(default, dict) else ("info", "x")
    for env in (factories, SyncVectorEnv(factories, autoreset_mode=mode)):
        assert column(list(fb.GymStepper(env, info={"x": default}, max_steps=8)), key) == wanted[::order] * 4


def test_a_none_in_a_sync_vector_env_leaves_the_policys_action():
    env = SyncVectorEnv([partial(Reporting, {"taken": value}) for value in (2, None)])
    assert next(fb.GymStepper(env, lambda obs: [1, 1], action_from_info="taken"))["action"].tolist() == [2, 1]


def test_a_none_in_an_async_vector_env_gives_the_default():
    env = AsyncVectorEnv([partial(Reporting, {"x": value}) for value in (2.5, None)])
    with fb.GymStepper(env, info={"x": 0.0}, max_steps=4) as stepper:
        assert column(list(stepper), ("info", "x")) == [2.5, 0] * 2


def test_a_none_that_gymnasium_has_merged_for_a_recorder_gives_the_default_or_an_error():
    def run(*values, default=0.0):
        env = SyncVectorEnv([partial(Reporting, {"x": value}) for value in values])
        return column(recorded(env, 4, info={"x": default}), ("info", "x"))

    assert run(None, 2.5) == [0, 2.5] * 2
    with refused("'x'.* holds nan.*leave the entry out"):
        run(2.5, None)
    np.testing.assert_equal(run(2.5, None, default=np.nan), [2.5, np.nan] * 2)


def test_a_real_nan_in_a_sync_vector_env_is_kept():
    env = SyncVectorEnv([partial(Reporting, {"x": value}) for value in (2.5, np.nan)])
    np.testing.assert_equal(next(fb.GymStepper(env, info={"x": 0.0}))["info", "x"].tolist(), [2.5, np.nan])


class LikeManiSkill(CountingTensors):
    """Gives its info as ManiSkillVectorEnv does. Only a step reports `paid`, and no entry has a true mask."""

    def __init__(self, device="cpu", arrays=False):
        super().__init__(device)
        self.lengths, self.arrays = torch.tensor([3, 9, 9], device=device), arrays

    def given(self, value):
        if isinstance(value, dict):
            return {name: self.given(entry) for name, entry in value.items()}
        return value.numpy().copy() if self.arrays else value

    def reset(self, **options):
        return self.given(super().reset(**options)[0]), {}

    def step(self, action):
        *results, given = super().step(action)
        info = {"elapsed_steps": given["final_info"]["t"], "paid": given["final_info"]["t"] % 2}
        if self.over.any():
            masks = dict.fromkeys(["_final_info", "_final_obs", "_elapsed_steps"], self.over)
            info = {"elapsed_steps": given["t"], "final_obs": given["final_obs"], "final_info": info} | masks
        return *map(self.given, results), self.given(info)


@pytest.mark.parametrize("arrays", [False, True])
def test_maniskills_final_info_speaks_for_every_lane(arrays):
    options = {"info": {"elapsed_steps": 0, "paid": -1}, "action_from_info": "paid"}
    items = list(fb.GymStepper(LikeManiSkill(arrays=arrays), lambda obs: [2, 2, 2], max_steps=12, **options))
    assert [item["info", "elapsed_steps"].tolist() for item in items[1:]] == [[2, 2, 2], [3, 3, 3], [1, 4, 4]]
    assert items[2]["info", "paid"].tolist() == items[2]["action"].tolist() == [1, 1, 1]


def test_gymnasiums_own_mask_for_elapsed_steps_is_obeyed():
    factories = [partial(Reporting, {"elapsed_steps": 7}, 1), partial(Reporting, {}, 1), partial(Reporting, {}, 9)]
    stepper = fb.GymStepper(SyncVectorEnv(factories, autoreset_mode=SAME_STEP), info={"elapsed_steps": -1})
    assert next(stepper)["info", "elapsed_steps"].tolist() == [7, -1, -1]


def of_vector(form):
    return lambda factories, **options: fb.GymStepper(VECTORS[form](factories), **options)


STEPPERS = {"list": fb.GymStepper, "workers": partial(fb.AsyncStepper, min_ready=2)}
STEPPERS |= {form: of_vector(form) for form in ("sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED", "async-SAME_STEP")}
steppers = pytest.mark.parametrize("make", STEPPERS.values(), ids=STEPPERS)


@steppers
def test_a_misspelt_name_raises_when_an_episode_ends_and_a_rare_one_does_not(make):
    factories = [partial(Reporting, {"success": 1}, 5)] * 2
    with make(factories, info={"sucess": 0}) as stepper:
        while stepper.steps < 6:
            next(stepper)
        with refused("had 'sucess' in .* but 'success' has come"):
            list(islice(stepper, 9))
    with make(factories, info={"crashed": -1}, max_steps=30) as stepper:
        assert set(column(list(stepper), ("info", "crashed"))) == {-1}


@steppers
def test_a_name_that_one_lane_reports_or_that_is_none_has_appeared(make):
    factories = [partial(Reporting, {"taken": None}), partial(Reporting, {"x": 1})]
    with make(factories, info={"x": 0}, action_from_info="taken", max_steps=8) as stepper:
        assert column(list(stepper), ("info", "x")) == [0, 1] * 4


@pytest.mark.parametrize("make", [STEPPERS[name] for name in ("list", "workers", "sync-SAME_STEP")])
def test_a_name_that_comes_at_the_end_of_a_long_episode_is_waited_for(make):
    factories = [lambda: RecordEpisodeStatistics(Counting(1100))] * 2
    with make(factories, info={"episode": {"l": 0}}, max_steps=2200) as stepper:
        assert column(list(stepper), ("info", "episode", "l"))[-3:] == [0, 1100, 1100]


@pytest.mark.long
def test_an_episode_that_never_ends_is_not_waited_for_for_ever():
    with refused("had 'T' in 30,000 steps"):
        list(fb.GymStepper(Counting(10**9), info={"T": 0}, max_steps=30_100))


@pytest.mark.parametrize(
    "run",
    [
        lambda info: list(fb.GymStepper(LikeManiSkill(), info=info, max_steps=300)),
        lambda info: list(fb.MultiAgentStepper(Party, info=info, max_steps=300)),
        lambda info: list(fb.MultiAgentStepper(Party, info=info, max_steps=300, joint=True)),
        lambda info: recorded(Counting(), 300, info=info),
        lambda info: recorded(SyncVectorEnv([Counting] * 8), 300, info=info),
    ],
)
def test_every_source_refuses_a_misspelt_name(run):
    with refused("no step's info has had '(T|Paid)' in .* but '(t|paid)' has come"):
        run({"T": 0, "Paid": 0})


@devices
def test_a_tensor_env_refuses_a_misspelt_name_without_a_wait(device):
    stepper = fb.GymStepper(CountingTensors(device), info={"T": 0}, max_steps=2100)
    with refused("had 'T' in .* but 't' has come"):
        next(stepper)
        with nullcontext() if device == "cpu" else no_waiting(device):
            list(stepper)


def test_the_statistics_of_a_vector_wrapper_are_not_lost():
    env = vector_wrappers.RecordEpisodeStatistics(SyncVectorEnv([Counting] * 2, autoreset_mode=SAME_STEP))
    with fb.GymStepper(env, info={"t": 0, "episode": {"l": 0}}, max_steps=8) as stepper:
        lengths = [row["info", "episode", "l"] for row in by_lane(to_rows(stepper))[0]]
    assert lengths in ([0, 2, 0, 2], [0, 2, 0, 1])  # gymnasium 1.2's wrapper misses a step under SAME_STEP.
