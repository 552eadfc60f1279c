"""The state of envs in worker processes comes back from a checkpoint, or the save raises."""

import os
import signal
import time
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import fastrl_buffers as fb
from tests.support.envs import Counting, Hooked, Troubled, Weather
from tests.support.graphs import same
from tests.support.streams import by_lane, column, to_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrl_buffers")


class Telling(gym.Wrapper):
    """Reports how many observations its NormalizeObservation has seen."""

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"seen": int(self.get_wrapper_attr("obs_rms").count)}


def normalised(make=lambda: gym.make("Pendulum-v1")):
    return Telling(NormalizeReward(NormalizeObservation(make())))


def of_bytes():
    """Its statistics begin as float32, and become float64."""
    space = gym.spaces.Box(0, 255, (3,), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: np.uint8(9 * obs + 99), space)
    return normalised(lambda: env)


@pytest.mark.parametrize("envs", [[normalised] * 3, [of_bytes] * 2, [partial(gym.make, "Pendulum-v1"), normalised]])
def test_normalisers_in_workers_come_back_as_those_of_a_gymstepper_do(envs, tmp_path):
    rests = []
    for build in (partial(fb.GymStepper, envs), partial(fb.AsyncStepper, envs, num_workers=2, min_ready=2)):
        with build(seed=0) as stepper, build(seed=0) as fresh, build(seed=0) as again:
            list(islice(stepper, 30))
            fb.save(stepper, tmp_path)
            fb.load(fresh, tmp_path)
            fb.save(fresh, tmp_path)  # The statistics must be whole before the next step, too.
            fb.load(again, tmp_path)
            rests.append(list(islice(again, 5)))
            fb.load(stepper, tmp_path)
            same(islice(stepper, 5), rests[-1])
    same(*rests)


def test_a_state_from_before_the_first_step_takes_the_statistics_back():
    with fb.AsyncStepper(normalised, info={"seen": 0}) as stepper:
        state = stepper.state_dict()
        assert column(list(islice(stepper, 3)), ("info", "seen")) == [2, 3, 4]
        stepper.reset(state)
        assert next(stepper)["info", "seen"] == 2


def test_a_save_does_not_wait_for_a_stuck_worker_and_holds_the_statistics_of_the_rows(tmp_path):
    def build(**trouble):
        envs = [partial(normalised, partial(Troubled, 10**6, **options)) for options in ({}, trouble)]
        return fb.AsyncStepper(envs, info={"seen": 0})

    with build(at=3, trouble=partial(time.sleep, 3600)) as stepper, build() as fresh:
        counts = [0, 0]
        while counts[0] < 9 or counts[1] < 2:
            for lane in next(stepper)["env_id"].tolist():
                counts[lane] += 1
        fb.save(stepper, tmp_path)
        fb.load(fresh, tmp_path)
        rows = []
        while len(by_lane(rows)) < 2:
            rows += to_rows([next(fresh)])
    # Beside the saved steps, each has seen two resets and the new step.
    assert [by_lane(rows)[lane][0]["info", "seen"] for lane in (0, 1)] == [counts[0] + 3, 2 + 3]


def test_a_worker_that_replaces_a_lost_one_keeps_its_statistics():
    make = partial(Troubled, at=4, trouble=lambda: os.kill(os.getpid(), signal.SIGKILL))
    with fb.AsyncStepper(partial(normalised, make), restart=True, info={"seen": 0}) as stepper:  # noqa: SIM117
        with pytest.warns(UserWarning, match="it is restarted"):
            assert column(list(islice(stepper, 5)), ("info", "seen")) == [2, 3, 4, 6, 7]


def test_a_checkpoint_without_statistics_loads_with_a_warning(tmp_path):
    with fb.AsyncStepper(Counting, info={"seen": 0}) as stepper:
        next(stepper)
        fb.save(stepper, tmp_path)
    with fb.AsyncStepper(partial(normalised, Counting), info={"seen": 0}) as fresh:
        with pytest.warns(UserWarning, match="the state has no statistics for"):
            fb.load(fresh, tmp_path)
        assert (next(fresh)["info", "seen"], fresh.steps) == (2, 2)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: fb.AsyncStepper(Hooked), "Hooked"),
        (lambda: fb.GymStepper(AsyncVectorEnv([Weather, Hooked])), "an env or wrapper with load_state_dict"),
        (lambda: fb.GymStepper(AsyncVectorEnv([normalised])), "NormalizeObservation, NormalizeReward"),
    ],
)
def test_a_save_refuses_state_that_it_cannot_reach(build, named, tmp_path):
    with build() as stepper:
        next(stepper)
        with pytest.raises(RuntimeError, match=f"cannot carry the state of {named} in worker processes"):
            fb.save(stepper, tmp_path)
        assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(("make", "resume"), [(partial(gym.make, "Pendulum-v1"), "restart"), (normalised, "replay")])
def test_an_async_vector_env_that_loses_nothing_is_saved(make, resume, tmp_path):
    def build():
        return fb.GymStepper(AsyncVectorEnv([make]), seed=0, resume=resume)

    with build() as stepper, build() as fresh:
        list(islice(stepper, 5))
        fb.save(stepper, tmp_path)
        fb.load(fresh, tmp_path)
        if resume == "restart":
            fb.load(stepper, tmp_path)
        same(islice(fresh, 3), islice(stepper, 3))
