"""A load refuses another env and other arguments, and nothing that is missing or damaged is replaced in silence."""

import pickle
from functools import partial

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from mpe2 import simple_spread_v4

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.checkpoints import stored_run, unpacked
from tests.support.simulators import IsaacLab
from tests.support.streams import episode, to_item

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*CartPole-v0 is out of date")


def wrapped(name):
    return gym.wrappers.TransformReward(gym.make(name), lambda reward: reward)


def save_and_load(saved, loaded, folder):
    with saved, loaded:
        fb.save(saved, folder)
        fb.load(loaded, folder)


STEPPERS = {
    "id": fb.GymStepper,
    "env": lambda name: fb.GymStepper(wrapped(name), resume="replay"),
    "factory": lambda name: fb.GymStepper(partial(wrapped, name), num_envs=2),
    "one of a list": lambda name: fb.GymStepper(["CartPole-v1", name]),
    "sync vector": lambda name: fb.GymStepper(SyncVectorEnv([partial(wrapped, name)])),
    "async vector": lambda name: fb.GymStepper(AsyncVectorEnv([partial(wrapped, name)])),
    "native vector": lambda name: fb.GymStepper(gym.make_vec(name, 2)),
    "workers": lambda name: fb.AsyncStepper(partial(wrapped, name), num_envs=1),
}


@pytest.mark.parametrize("stepper", STEPPERS.values(), ids=STEPPERS)
def test_another_env_with_the_same_spaces_is_refused(stepper, tmp_path):
    with pytest.raises(ValueError, match=r"Stepper's env was CartPole-v0.*, and is CartPole-v1 here"):
        save_and_load(stepper("CartPole-v0"), stepper("CartPole-v1"), tmp_path)


def renamed_game():
    env = simple_spread_v4.parallel_env()
    env.unwrapped.metadata = env.metadata | {"name": "other"}
    return env


@pytest.mark.parametrize(
    ("kind", "saved", "loaded", "message"),
    [
        (fb.GymStepper, lambda: "CartPole-v1", type("Other", (CartPoleEnv,), {}), "CartPoleEnv, and is Other"),
        (fb.GymStepper, IsaacLab, type("Other", (IsaacLab,), {}), "IsaacLab, and is Other"),
        (fb.MultiAgentStepper, simple_spread_v4.parallel_env, renamed_game, "simple_spread_v4, and is other"),
        (fb.GymStepper, *(partial(envpool.make_gymnasium, name) for name in ("Pong-v5", "Qbert-v5")), ".*pong, and"),
    ],
)
def test_envs_without_an_id_are_told_apart(kind, saved, loaded, message, tmp_path):
    with pytest.raises(ValueError, match=f"env was {message}"):
        save_and_load(kind(saved()), kind(loaded()), tmp_path)


@pytest.mark.parametrize(
    "env",
    [
        CartPoleEnv,
        lambda: gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=9),
        lambda: gym.wrappers.RecordEpisodeStatistics(wrapped("CartPole-v1")),
        lambda: gym.make_vec("CartPole-v1", 1, "sync"),
        lambda: gym.make_vec("CartPole-v1", 1, "async"),
        lambda: gym.make_vec("CartPole-v1", 1),
    ],
)
def test_the_same_env_in_another_form_is_accepted(env, tmp_path):
    next(saved := fb.GymStepper("CartPole-v1", seed=0))
    save_and_load(saved, loaded := fb.GymStepper(env(), seed=1), tmp_path)
    assert loaded.steps == 1


class Newest(fb.Sampler):
    def __init__(self, share=0.5, *, seed=None):
        self.share = share

    def draw(self, count, size, rng):
        return np.full(count, size - 1)


class Oldest(fb.Recent):
    def draw(self, count, size, rng):
        return np.zeros(count, int)


def hindsight(**options):
    return fb.Hindsight(lambda got, goal, info: (got == goal)[:, 0].float(), ratio=1, **options)


@pytest.mark.parametrize(
    ("name", "saved", "loaded", "message"),
    [
        ("unit", fb.NStep(3), fb.NStep(1), "n was 3, and is 1"),
        ("unit", fb.NStep(3, [0.9, 0.5]), fb.NStep(3, [0.9, 0.6]), r"gamma was \[0.9, 0.5\]"),
        ("unit", hindsight(compute_terminated=print), hindsight(), "has_compute_terminated was True"),
        ("sampler", fb.Prioritized(), fb.Prioritized(beta=1), "beta was 0.4, and is 1.0"),
        ("sampler", fb.Recent(3), fb.Recent(np.int64(4)), "window was 3, and is 4"),
        ("sampler", fb.OnlineQueue(fb.Recent(3)), fb.OnlineQueue(fb.Recent(4)), "window was 3, and is 4"),
        ("sampler", Newest(), Newest(share=np.inf), "share was 0.5, and is inf"),
        ("sampler", fb.Recent(3), Oldest(3), "class was Recent, and is Oldest"),
    ],
)
def test_a_part_that_was_built_with_other_arguments_is_refused(name, saved, loaded, message, tmp_path):
    fb.save(fb.ReplayBuffer(9, **{name: saved}), tmp_path)
    with pytest.raises(ValueError, match=message):
        fb.load(fb.ReplayBuffer(9, **{name: loaded}), tmp_path)


def test_the_same_arguments_load_however_they_are_written_and_whatever_the_seed(tmp_path):
    fb.save(fb.ReplayBuffer(9, sampler=pickle.loads(pickle.dumps(Newest(0.25, seed=0)))), tmp_path, "loaded")
    assert fb.load(fb.ReplayBuffer(9, sampler=Newest(share=np.float32(0.25), seed=1)), tmp_path) == "loaded"


def test_a_mixer_with_other_ratios_is_refused_and_assigned_ones_are_restored(tmp_path):
    saved, same, other = (fb.Mixer([fb.ReplayBuffer(1), fb.ReplayBuffer(1)], [1, ratio]) for ratio in (2, 2, 3))
    saved.ratios = [1, 3]
    fb.load(same, fb.save(saved, tmp_path))
    assert same.ratios == (1, 3)
    with pytest.raises(ValueError, match=r"Mixer's ratios was \[1.0, 2.0\]"):
        fb.load(other, tmp_path)


def test_an_opened_buffer_saves_the_arguments_that_it_was_first_built_with(tmp_path):
    saved, loaded = (fb.ReplayBuffer(9, sampler=fb.Recent(5), unit=fb.NStep(5)) for _ in range(2))
    saved.unit.n = saved.sampler.window = 2
    fb.load(loaded, fb.save(fb.open_buffer(fb.save(saved, tmp_path / "a")), tmp_path / "b"))
    assert (loaded.unit.n, loaded.sampler.window) == (2, 2)


def test_a_checkpoint_of_the_release_loads_as_it_did_but_is_no_way_round_a_newer_one(tmp_path):
    pipe = stored_run(unpacked("run_v2.tar.xz", tmp_path), n=1, env="CartPole-v0", steps=40)
    pipe.resume()
    assert pipe.source.buffer.unit.n == 3
    list(pipe)
    with pytest.raises(ValueError, match=r"env was CartPole-v0.* n was 1"):
        stored_run(tmp_path).resume()


def goal_rows():
    rows = to_item(episode([0, 0, 0], "truncated"))
    for key in ("obs", "next_obs"):
        rows[key] = {"achieved_goal": rows[key].reshape(3, 1), "desired_goal": torch.full((3, 1), 99.0)}
    return rows


@pytest.mark.parametrize(("name", "part"), [("unit", hindsight()), ("sampler", Newest()), ("sampler", Oldest(2))])
def test_a_buffer_without_its_users_code_gives_its_rows_but_no_sample(name, part, tmp_path, capsys):
    with fb.ReplayBuffer(3, memmap_dir=tmp_path / "rows", seed=0, **{name: part}) as buffer:
        buffer.add(goal_rows())
        fb.save(buffer, tmp_path / "saved")
        for opening in (
            partial(fb.open_buffer, tmp_path / "saved"),
            partial(fb.open_buffer, fb.save(fb.open_buffer(tmp_path / "saved"), tmp_path / "again")),
            partial(fb.ReplayBuffer.attach, tmp_path / "rows"),
        ):
            for without in (opening(), pickle.loads(pickle.dumps(opening()))):
                with pytest.raises(ValueError, match=f"{type(part).__name__}.* as {name}="):
                    without.sample(1)
                assert (without[:] == buffer[:]).all()
                assert len(fb.fill(without, fb.ReplayBuffer(3)).sample(5)) == 5
            found, wanted = opening(**{name: part}).sample(99), buffer.sample(99)
            for key in ("index", ("obs", "desired_goal")):
                assert found[key].unique().tolist() == wanted[key].unique().tolist()
    assert main(["info", str(tmp_path / "saved")]) == 0
    assert f"{type(part).__name__}(" in capsys.readouterr().out
    assert main(["audit", str(tmp_path / "saved")]) in (0, 1)
    assert "finding" in capsys.readouterr().out
