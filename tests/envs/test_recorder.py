from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import fastrl_buffers as fb
from tests.support.envs import VECTORS, Counting, copying
from tests.support.streams import column, to_rows

FACTORIES = [partial(Counting, 2), partial(Counting, 3, "terminated")]
OPTIONS = {"first_env_id": 4, "info": {"t": 0}}


def stepper_rows(env, count):
    with fb.GymStepper(env, lambda obs: {"action": obs[:, 0] % 3, "seen": obs}, max_steps=count, **OPTIONS) as stepper:
        return to_rows(stepper)


@pytest.mark.parametrize("form", VECTORS.values(), ids=VECTORS)
def test_a_vector_loop_gives_gymsteppers_rows(form):
    env, items = form([partial(copying, factory) for factory in FACTORIES]), []
    recorder = fb.Recorder(env, **OPTIONS)
    obs, _ = env.reset()
    recorder.reset(obs)
    for _ in range(15):
        action, seen = obs[:, 0].astype(int) % 3, obs.copy()
        obs, _, terminated, truncated, _ = result = env.step(action)
        items.append(recorder.step(action, *result, extras={"seen": seen}))
        if env.autoreset_mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            obs, _ = env.reset(options={"reset_mask": ended})
            recorder.reset(obs, ended)
    env.close()
    assert to_rows(items) == stepper_rows(form(FACTORIES), recorder.steps)


def test_a_single_loop_gives_gymsteppers_rows():
    env, items = Counting(), []
    recorder = fb.Recorder(env, **OPTIONS)
    for _ in range(3):
        obs, _ = env.reset()
        recorder.reset(obs)
        for _ in range(2):
            action, seen = int(obs[0]) % 3, obs.copy()
            items.append(recorder.step(action, *env.step(action), extras={"seen": seen}))
    assert to_rows(items) == stepper_rows(Counting, 6)


def test_a_filler_step_gives_an_item_without_rows_that_stages_skip():
    env, action = VECTORS["sync-NEXT_STEP"]([Counting]), np.zeros(1, int)
    recorder, buffer = fb.Recorder(env), fb.ReplayBuffer(9)
    recorder.reset(env.reset()[0])
    items = [recorder.step(action, *env.step(action)) for _ in range(4)]
    assert [len(item) for item in items] == [1, 1, 0, 1]
    assert column(fb.StepMerger(items), "span") == [2, 1, 1]
    assert len(list(fb.ExperienceReplay(items, buffer, 1))) == len(list(fb.Minibatcher(items, 1))) == len(buffer) == 3


def test_a_forgotten_reset_is_an_error_and_an_early_one_a_break():
    env = Counting()
    recorder = fb.Recorder(env)
    obs, _ = env.reset()
    with pytest.raises(RuntimeError, match=r"call recorder\.reset"):
        recorder.step(0, obs, 0, False, False, {})
    recorder.reset(obs)
    items = [recorder.step(0, *env.step(0))]
    recorder.reset(env.reset()[0])
    items += [recorder.step(0, *env.step(0)) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"call recorder\.reset"):
        recorder.step(0, *env.step(0))
    assert (column(items, "episode_id"), column(items, "step_id")) == ([0, 1, 1], [0, 0, 1])


def test_a_refused_step_can_be_given_again():
    env = Counting()
    recorder = fb.Recorder(env)
    recorder.reset(env.reset()[0])
    result = env.step(0)
    with pytest.raises(ValueError, match="'action' has shape"):
        recorder.step([0, 1], *result)
    assert to_rows([recorder.step(0, *result).select("obs", "step_id")]) == [{"obs": [10], "step_id": 0}]
