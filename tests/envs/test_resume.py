"""Envs come back from a checkpoint: exactly with resume="replay", or else behind a break."""

import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward
from gymnasium.wrappers import vector as vector_wrappers

import fastrl_buffers as fb
from tests.support.envs import TAXI, VECTORS, Counting, CountingTensors, Hooked, Weather
from tests.support.graphs import same, short_cartpole
from tests.support.streams import by_lane, column, to_rows

pytestmark = pytest.mark.filterwarnings("error:env_id")
gym.register_envs(ale_py)


def resumes_exactly(build, folder, points, more=25):
    with build() as pipe:
        outputs, files = [], {}
        for done in range(max(points) + more):
            if done in points:
                files[done] = fb.save(pipe, folder, keep=99)
            outputs.append(next(pipe))
    for done, file in files.items():
        with build() as fresh, build() as again:
            fb.load(fresh, file)
            same(islice(fresh, 3), outputs[done : done + 3])
            fb.save(fresh, folder / "again")  # The tape must be whole in a run that was resumed.
            fb.load(again, folder / "again")
            same(islice(again, more - 3), outputs[done + 3 : done + more])


REAL = {
    "CartPole": partial(gym.make, "CartPole-v1"),
    "Hopper": partial(gym.make, "Hopper-v5"),
    "Pong": lambda: FrameStackObservation(gym.make("ALE/Pong-v5", max_episode_steps=60), 2),
}


def real(name):
    return fb.StepMerger(fb.GymStepper(REAL[name], num_envs=2, seed=3, max_steps=500, resume="replay"))


def finish(folder):
    for name in REAL:
        fb.load(pipe := real(name), Path(folder, name))
        fb.save([], Path(folder, name, "rest"), list(pipe))


@pytest.mark.long
def test_a_new_process_continues_cartpole_hopper_and_pong_bit_for_bit(tmp_path):
    rests = {}
    for name in REAL:
        pipe = real(name)
        assert min(list(islice(pipe, 150))[-1]["episode_id"]) > 1
        fb.save(pipe, tmp_path / name)
        rests[name] = list(pipe)
    code = f"from tests.envs.test_resume import finish; finish({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
    for name, rest in rests.items():
        same(fb.load(None, tmp_path / name / "rest"), rest)


def normalised():
    return NormalizeReward(NormalizeObservation(short_cartpole()))


ENVS = {
    "unseeded": lambda: ([short_cartpole] * 2, {"seed": None}),
    "sync_reset": lambda: ([short_cartpole, partial(gym.make, "CartPole-v1", 4)], {"sync_reset": True}),
    "masked": lambda: (TAXI, {"action_mask": "action_mask", "info": {"prob": 0.0}}),
    "nested": lambda: ("Blackjack-v1", {"num_envs": 3, "first_env_id": 7}),
    "clipped": lambda: ("Pendulum-v1", {"limits": fb.ActionLimits(), "float_dtype": torch.bfloat16}),
    "normalised": lambda: ([normalised] * 2, {}),
    "native vector": lambda: (gym.make_vec("CartPole-v1", 3), {"seed": None}),
    "normalised vector": lambda: (vector_wrappers.NormalizeReward(gym.make_vec("CartPole-v1", 3)), {}),
    "vector in step": lambda: (gym.make_vec("CartPole-v1", 3, "sync"), {"sync_reset": True}),
    "Atari vector": lambda: (gym.make_vec("ALE/Pong-v5", 2), {}),
}
ENVS |= {name: partial(lambda make: (make([short_cartpole] * 2), {}), make) for name, make in VECTORS.items()}
ENVS |= {f"tensors-{mode.name}": partial(lambda mode: (CountingTensors(mode=mode), {}), mode) for mode in AutoresetMode}


SLOW = [name for name in ENVS if "Atari" in name or "async" in name]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in ENVS])
def test_each_kind_of_env_comes_back(name, tmp_path):
    def build():
        env, options = ENVS[name]()
        return fb.GymStepper(env, resume="replay", **{"seed": 0} | options)

    resumes_exactly(build, tmp_path, (9,) if "Atari" in name else (1, 9, 10, 43))


@pytest.mark.parametrize("wrap", [lambda env: env, partial(gym.wrappers.TimeLimit, max_episode_steps=3)])
def test_an_env_with_the_hook_comes_back(wrap, tmp_path):
    resumes_exactly(lambda: fb.GymStepper(wrap(Hooked()), seed=0, resume="replay"), tmp_path, (0, 2, 4, 6, 13))


@pytest.mark.parametrize("hidden", [False, True])
def test_an_env_that_does_not_come_back_is_named_and_restarts_alone(hidden, tmp_path):
    def build():
        return fb.GymStepper([Hooked(hidden), Weather(hidden)], seed=0, first_env_id=5, max_steps=24, resume="replay")

    list(islice(pipe := build(), 6))
    fb.save(pipe, tmp_path)
    with pytest.warns(UserWarning, match=r"^env_id 6 did not come back, and restarts behind a break.*state_dict"):
        fb.load(fresh := build(), tmp_path)
    found, wanted = by_lane(to_rows(fresh)), by_lane(to_rows(pipe))
    assert found[5] == wanted[5]
    assert [(row["episode_id"], row["step_id"]) for row in found[6][:2]] == [(2, 0), (2, 1)]


@pytest.mark.parametrize("vector", [False, True])
def test_an_env_that_raises_in_its_replay_restarts(vector, tmp_path):
    def build(**options):
        make = partial(Counting, 9, **options)
        return fb.GymStepper(gym.vector.SyncVectorEnv([make]) if vector else make, resume="replay")

    list(islice(pipe := build(), 3))
    fb.save(pipe, tmp_path)
    with pytest.warns(UserWarning, match="raised OSError"):
        fb.load(fresh := build(faults={2: OSError}), tmp_path)
    assert column(rows := list(islice(fresh, 2)), "step_id") == [0, 1]
    assert column(rows, "episode_id") == [1, 1]


def test_only_replay_on_both_sides_gives_an_env_its_old_actions(tmp_path):
    for saved, loaded in (("replay", "restart"), ("restart", "replay")):
        list(islice(pipe := fb.GymStepper(Counting(9), resume=saved), 3))
        fb.save(pipe, tmp_path)
        fresh = fb.GymStepper(env := Counting(9), resume=loaded)
        if loaded == "replay":
            with pytest.warns(UserWarning, match="saved without resume='replay'"):
                fb.load(fresh, tmp_path)
        else:
            fb.load(fresh, tmp_path)
        assert (env.calls, env.seeds) == (0, [])
        assert next(fresh)["episode_id"] == 1
    with pytest.raises(ValueError, match="resume must be 'restart' or 'replay'"):
        fb.GymStepper(Counting, resume=True)


def test_envs_that_restart_keep_their_statistics_and_do_not_repeat_their_first_episode(tmp_path):
    envs = [normalised(), normalised()]
    pipe, fresh = (fb.GymStepper(env, seed=0) for env in envs)
    list(islice(pipe, 30))
    fb.save(pipe, tmp_path)
    fb.load(fresh, tmp_path)
    for name in ("obs_rms", "return_rms"):
        np.testing.assert_equal(*(vars(env.get_wrapper_attr(name)) for env in envs))
    next(fresh)
    assert envs[1].unwrapped.np_random_seed != 0


@pytest.mark.parametrize("form", ["list", "sync-DISABLED"])
@pytest.mark.parametrize("event", ["reset", "policy"])
def test_a_save_right_after_a_reset_or_an_interrupted_policy_is_exact(form, event, tmp_path):
    def build():
        return fb.GymStepper(
            VECTORS.get(form, list)([partial(gym.make, "CartPole-v1", 3)] * 2), seed=0, resume="replay"
        )

    list(islice(pipe := build(), 6))
    if event == "reset":
        pipe.reset()
    else:
        pipe.policy = lambda obs: 1 / 0
        with pytest.raises(ZeroDivisionError):
            next(pipe)
        pipe.policy = None
    fb.save(pipe, tmp_path)
    fb.load(fresh := build(), tmp_path)
    same(islice(fresh, 9), islice(pipe, 9))
