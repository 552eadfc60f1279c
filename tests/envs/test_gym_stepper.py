"""GymStepper's episodes, ids, info and seeds, on every kind of env."""

from functools import partial
from itertools import islice

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics, TransformObservation

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import FORMS, VECTORS, Counting, plain_loop
from tests.support.streams import by_lane, column, to_rows

forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def pairs(rows):
    return [(*row["obs"], *row["next_obs"]) for row in rows]


@forms
@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.filterwarnings("ignore:no step's info has had 'only_at_reset' in")
def test_only_real_transitions_are_emitted(form, end):
    lengths, info = (2, 1, 3), {"t": 0, "only_at_reset": 0, "score": {"final": -1.0}}
    env = form([partial(Counting, length, end) for length in lengths])
    with fb.GymStepper(env, max_steps=30, first_env_id=5, info=info) as stepper:
        lanes = by_lane(to_rows(list(stepper)))
    assert pairs(lanes[5][:3]) == [(10, 11), (11, 12), (20, 21)]
    assert 30 <= stepper.steps == sum(map(len, lanes.values())) < 33
    for lane, length in enumerate(lengths, 5):
        for i, row in enumerate(lanes[lane]):
            number, t = divmod(i, length)
            assert row == {
                "obs": [10 * number + 10 + t],
                "next_obs": [10 * number + 11 + t],
                "action": row["action"],
                "reward": 1,
                "terminated": t == length - 1 and end == "terminated",
                "truncated": t == length - 1 and end == "truncated",
                "env_id": lane,
                "episode_id": number,
                "step_id": t,
                ("info", "t"): t + 1,
                ("info", "only_at_reset"): 0,
                ("info", "score", "final"): 0.5 if t == length - 1 else -1,
            }


@forms
def test_an_int_reward_does_not_fix_the_dtype(form):
    with fb.GymStepper(form([partial(Counting, rewards=(0, 0.75))]), max_steps=4) as stepper:
        items = list(stepper)
    assert column(items, "reward") == [0, 0.75, 0, 0.75]
    assert all(item.shape == item["reward"].shape == (1,) and item["reward"].dtype is torch.float32 for item in items)


@forms
def test_each_lane_is_a_plain_gymnasium_loop_with_its_own_seed(form):
    env = form([partial(gym.make, "CartPole-v1", max_episode_steps=25)] * 2)
    with fb.GymStepper(env, lambda obs: (obs[:, 0] * 1e4).long() % 2, seed=7, first_env_id=3, max_steps=300) as stepper:
        lanes = by_lane(to_rows(stepper))
    assert set(lanes) == {3, 4}
    for lane, rows in lanes.items():
        found = [(row["obs"], row["next_obs"], row["terminated"], row["truncated"]) for row in rows]
        assert found == plain_loop(7 + lane, len(rows))


def test_the_native_cartpole_vector_env_gives_only_real_transitions():
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    rows = to_rows(fb.GymStepper(env, seed=0, max_steps=300))
    runs = reference.runs(rows)
    assert len(runs) == sum(row["step_id"] == 0 for row in rows) > 6
    for run in runs:
        assert max(map(abs, run[0]["obs"])) <= 0.05
        assert [row["next_obs"] for row in run[:-1]] == [row["obs"] for row in run[1:]]
    for row in rows:  # Euler's step for the cart, and the limits that end an episode.
        assert row["next_obs"][0] == pytest.approx(row["obs"][0] + 0.02 * row["obs"][1], abs=1e-6)
        assert row["terminated"] == (abs(row["next_obs"][2]) > np.radians(12))


@pytest.mark.long
@pytest.mark.parametrize("life_loss_info", [False, True])
@pytest.mark.filterwarnings("ignore:.*'episode_frame_number'. is lost")
def test_ales_autoreset_modes_agree(life_loss_info):
    """Under SAME_STEP its `final_obs` is dense, and with `life_loss_info` it ends episodes without a reset."""
    gym.register_envs(ale_py)
    options = {"life_loss_info": life_loss_info, "noop_max": 0, "repeat_action_probability": 0.0}
    found = []
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        env = gym.make_vec("ALE/Breakout-v5", 2, autoreset_mode=mode, img_height=16, img_width=16, **options)
        with fb.GymStepper(env, lambda obs: torch.tensor([1, 1]), seed=0, max_steps=600) as stepper:
            rows = by_lane(to_rows(stepper))[0][:280]
        found.append([(row["obs"], row["next_obs"], row["terminated"], row["step_id"]) for row in rows])
        assert sum(row["terminated"] for row in rows) >= (10 if life_loss_info else 2)
        assert all(row["obs"][1:] == row["next_obs"][:-1] for row in rows)  # The frame stack moves on by one.
    assert found[0] == found[1]


def test_the_mode_of_a_wrapped_env_survives_shared_metadata():
    same_step = SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.SAME_STEP)
    next_step = TransformObservation(SyncVectorEnv([Counting]), lambda obs: obs + 100)
    assert pairs(to_rows(fb.GymStepper(same_step, max_steps=3))) == [(10, 11), (11, 12), (20, 21)]
    SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.DISABLED)
    assert pairs(to_rows(fb.GymStepper(next_step, max_steps=3))) == [(110, 111), (111, 112), (120, 121)]


@pytest.mark.filterwarnings("error")
def test_a_final_obs_that_a_worker_overwrote_is_refused():
    env = gym.vector.AsyncVectorEnv([Counting] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    with fb.GymStepper(env, max_steps=4) as stepper, pytest.raises(ValueError, match="have the env return a copy"):
        list(stepper)
    with fb.GymStepper(VECTORS["async-SAME_STEP"]([Counting]), max_steps=2) as stepper:
        assert pairs(to_rows(stepper)) == [(10, 11), (11, 12)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_wrappers_episode_statistics_reach_the_last_rows(mode):
    env = RecordEpisodeStatistics(SyncVectorEnv([Counting, partial(Counting, 3)], autoreset_mode=mode))
    rows = to_rows(fb.GymStepper(env, max_steps=4, info={"episode": {"r": -1.0}}))
    assert [row["info", "episode", "r"] for row in rows] == [-1, -1, 2, -1]


def test_an_int_in_one_lanes_info_does_not_cut_down_the_floats_of_others():
    """FrozenLake reports `prob` as the int 1 at a reset, and as 1/3 at a step."""
    options = {"info": {"prob": -1.0}, "max_steps": 200, "seed": 0}
    for mode in ("sync", "async"):
        with fb.GymStepper(gym.make_vec("FrozenLake-v1", 3, mode), **options) as stepper:
            rows = to_rows(stepper)
        assert [row["info", "prob"] for row in rows] == pytest.approx([1 / 3] * len(rows))


@pytest.mark.parametrize("env", ["CartPole-v1", gym.spec("CartPole-v1"), partial(gym.make, "CartPole-v1")])
def test_every_way_to_name_an_env_gives_the_same_rows(env):
    def run(env, **options):
        return to_rows(fb.GymStepper(env, max_steps=60, **options))

    expected = run(["CartPole-v1", gym.make("CartPole-v1")], seed=1)
    assert run(env, num_envs=2, seed=1) == expected != run(env, num_envs=2, seed=2)


def test_seeds_apply_once_and_reset_continues_episode_ids():
    env = Counting(length=3)
    stepper = fb.GymStepper(env, seed=4, max_steps=20)
    first = list(stepper)
    stepper.reset()
    second = list(stepper)
    assert env.seeds == [4] + [None] * 13
    assert (column(second, "episode_id")[0], column(second, "step_id")[0], stepper.steps) == (7, 0, 40)
    assert column(first, "action") != column(second, "action")


@forms
def test_a_reset_right_after_an_episodes_end_adds_no_filler_and_skips_no_id(form):
    with fb.GymStepper(form([Counting, partial(Counting, 3)])) as stepper:
        list(islice(stepper, 2))
        stepper.reset()
        rows = to_rows(islice(stepper, 6))
    assert all(row["next_obs"][0] == row["obs"][0] + 1 and row["obs"][0] % 10 == row["step_id"] for row in rows)
    assert by_lane(rows)[0][0]["episode_id"] == by_lane(rows)[1][0]["episode_id"] == 1


@pytest.mark.parametrize("form", [FORMS["list"], *(form for name, form in VECTORS.items() if "sync" in name[:4])])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, StopIteration, OSError])
def test_a_step_that_fails_is_a_break(form, fault):
    stepper = fb.GymStepper(form([partial(Counting, 9), partial(Counting, 9, faults={2: fault})]))
    next(stepper)
    with pytest.raises(RuntimeError if fault is StopIteration else fault):
        next(stepper)
    rows = to_rows([next(stepper)])
    assert pairs(rows) == [(20, 21)] * 2
    assert [(row["episode_id"], row["step_id"]) for row in rows] == [(1, 0)] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_async_worker_that_fails_raises_and_can_be_closed():
    env = gym.vector.AsyncVectorEnv([Counting, partial(Counting, faults={1: OSError("broken")})])
    with fb.GymStepper(env) as stepper, pytest.raises(OSError, match="broken"):
        next(stepper)
    assert not any(process.is_alive() for process in env.processes)


def test_envs_made_for_a_wrong_call_are_closed():
    made = []
    with pytest.raises(ValueError, match="limits needs Box actions"):
        fb.GymStepper(lambda: made.append(Counting()) or made[-1], limits=fb.ActionLimits(), num_envs=2)
    assert [env.closes for env in made] == [1, 1]


one_env = Counting()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (one_env, {"num_envs": 2}, "num_envs=2 copies only an id or a factory"),
        (lambda: one_env, {"num_envs": 2}, "one instance more than once"),
        ([], {}, "one or more single envs"),
        (lambda: SyncVectorEnv([Counting]), {"num_envs": 2}, "exactly one VectorEnv"),
        (5, {}, "env must be a gymnasium id"),
        (["CartPole-v1", "Pendulum-v1"], {}, "env 1 has the spaces"),
        (DictInfoToList(SyncVectorEnv([Counting])), {"info": {"t": 0}}, "remove the wrapper DictInfoToList"),
        (Counting, {"info": ["t"]}, "info must map names"),
        (Counting, {"info": {"t": None}}, r"\('info', 't'\) must be a tensor"),
        (Counting, {"info": {"t": "none"}}, r"\('info', 't'\) is text, but was given 1"),
        (Counting, {"info": {"t": [0, 0]}}, r"\('info', 't'\) has shape"),
        (Counting, {"info": {"score": {"final": 0}}}, r"'final'\) holds the float64 value 0.5"),
        (partial(Counting, rewards=[[[1, 2]]]), {}, "'reward' has shape"),
        (partial(Counting, rewards=[None]), {}, "'reward' must be a tensor"),
    ],
)
def test_wrong_envs_are_named(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(fb.GymStepper(env, max_steps=4, **options))


@pytest.mark.parametrize("name", ["_phase", "_runner", "_needs_reset", "_reset_envs", "_fresh_seed", "_pending_state"])
def test_a_subclass_may_use_everyday_private_names(name):
    class Curriculum(fb.GymStepper):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            setattr(self, name, "mine")

    def rows(stepper):
        first = to_rows(islice(stepper, 3))
        stepper.reset(stepper.get_state())
        return first + to_rows(islice(stepper, 3))

    stepper = Curriculum("CartPole-v1", seed=0)
    assert rows(stepper) == rows(fb.GymStepper("CartPole-v1", seed=0))
    assert getattr(stepper, name) == "mine"


@pytest.mark.parametrize(("options", "paid_for"), [({}, 2), ({"limits": False}, 9)])
def test_the_env_gets_a_clipped_action_and_the_row_keeps_the_policys(options, paid_for):
    env, taken = gym.make("Pendulum-v1"), []
    env = gym.wrappers.TransformAction(env, lambda action: taken.append(action.item()) or action, env.action_space)
    assert next(fb.GymStepper(env, lambda obs: [[9.0]], **options))["action"].item() == 9
    assert taken == [paid_for]
