"""evaluate."""

import random
import time
from collections import namedtuple
from functools import partial

import ale_py
import av
import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.wrappers import ClipReward, NormalizeObservation, RecordEpisodeStatistics, TimeLimit, TransformReward
from pettingzoo.utils import BaseWrapper
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support.devices import devices
from tests.support.envs import FORMS, Counting, CountingTensors, Party

FACTORIES = [partial(Counting, 1, "terminated"), partial(Counting, 9, rewards=[2])]


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED"])
def test_short_episodes_are_not_favoured(form):
    result = fb.evaluate(FORMS[form](FACTORIES), lambda obs: [0, 0], episodes=5, first_env_id=3)
    wanted = {"return": [1.0] * 3 + [18.0] * 2, "length": [1] * 3 + [9] * 2, "terminated": [True] * 3 + [False] * 2}
    wanted["env_id"] = [3, 3, 3, 4, 4]
    torch.testing.assert_close(result.to_dict(), {key: torch.tensor(column) for key, column in wanted.items()})


@devices
def test_a_tensor_env_and_fewer_episodes_than_lanes(device):
    assert fb.evaluate(CountingTensors(device), episodes=2)["length"].tolist() == [2, 1]


def test_a_stepper_is_reset_and_keeps_its_policy():
    with fb.AsyncStepper(FACTORIES) as workers:
        next(workers)
        for _ in range(2):
            assert fb.evaluate(workers, lambda obs: obs[:, 0] * 0, 4)["length"].tolist() == [1, 1, 9, 9]
        assert workers.policy is None
    assert fb.evaluate(fb.MultiAgentStepper(Party), episodes=4)["return"].tolist() == [2, 2, 6, 6]
    assert fb.evaluate(fb.MultiAgentStepper(Party, joint=True), episodes=1)["return"].tolist() == [[2, 6]]


def test_it_closes_just_the_envs_that_it_made_and_a_seed_repeats_it():
    mine, made = Counting(), Counting()
    fb.evaluate(mine), fb.evaluate(lambda: made)
    assert (mine.closes, made.closes) == (0, 1)
    first, again, other = (fb.evaluate("CartPole-v1", num_envs=4, seed=seed)["return"].tolist() for seed in (0, 0, 9))
    assert first == again != other


def test_max_steps_ends_a_run_whose_episodes_do_not():
    with pytest.raises(ValueError, match="max_steps=5 ended the run after 2 of 20 episodes"):
        fb.evaluate(Counting, max_steps=5)


def recorded(factory=lambda: Counting(3, rewards=[10])):
    return ClipReward(RecordEpisodeStatistics(factory()), -1, 1)


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "async-NEXT_STEP"])
def test_the_score_is_the_recorded_one_and_clipped_rewards_are_refused(form):
    assert fb.evaluate(FORMS[form]([recorded] * 2), episodes=3)["return"].tolist() == [30] * 3
    with pytest.raises(ValueError, match="ClipReward clips rewards; leave that out, or put a RecordEpisodeStatistics"):
        fb.evaluate(FORMS[form]([lambda: RecordEpisodeStatistics(ClipReward(Counting(), -1, 1))] * 2))


def test_a_stepper_is_told_how_to_record_the_score_and_a_time_limit_where_to_go():
    with fb.AsyncStepper(recorded) as stepper, pytest.raises(ValueError, match="build that with info="):
        fb.evaluate(stepper)
    with fb.AsyncStepper(recorded, info={"episode": {"r": float("nan")}}) as stepper:
        assert fb.evaluate(stepper, episodes=1)["return"].item() == 30
    with pytest.raises(ValueError, match="put any TimeLimit inside"):
        fb.evaluate(TimeLimit(recorded(), 2))
    assert fb.evaluate(TimeLimit(RecordEpisodeStatistics(Counting(3)), 2), episodes=1)["return"].item() == 2


def test_space_invaders_gets_the_games_score_under_all_of_sb3s_wrappers_and_in_ales_vector_env():
    def fire(obs):
        return [1]

    gym.register_envs(ale_py)
    options = {"id": "ALE/SpaceInvaders-v5", "repeat_action_probability": 0.0}
    wrapped = fb.evaluate(ClipRewardEnv(EpisodicLifeEnv(Monitor(gym.make(**options)))), fire, 1)
    plain = fb.evaluate(gym.make(**options), fire, 1)
    assert (wrapped["return"].item(), plain["return"].item()) == (285, 285)
    assert abs(wrapped["length"] - plain["length"]) < 5  # Each of SB3's resets takes a step.
    assert fb.evaluate(gym.make_vec(**options, reward_clipping=False), fire, 1)["return"].item() == 285
    with pytest.raises(ValueError, match="make it with reward_clipping=False"):
        fb.evaluate(gym.make_vec(**options), fire, 1)
    with pytest.raises(ValueError, match="make it with episodic_life=False"):
        fb.evaluate(gym.make_vec(**options, reward_clipping=False, episodic_life=True), fire, 1)


def test_info_gives_each_episodes_last_value_and_scalars_their_means():
    scores = fb.evaluate(FACTORIES, episodes=3, info={"t": 0, "score": {"final": 0.0}, "rare": False})
    assert (scores["t"].tolist(), scores["score/final"].tolist()) == ([1, 1, 9], [0.5] * 3)
    numbers = fb.scalars(scores)
    assert (numbers["evaluation/t_once"], numbers["evaluation/rare_once"], numbers["evaluation/terminated"]) == (
        1,
        0,
        2 / 3,
    )
    assert "3 episodes" in scores._repr_html_()
    assert repr(fb.plot_returns(scores)).startswith("3 episodes; the last 3 average 6.667")
    with pytest.raises(ValueError, match="had 'scor' in 2 steps, but 'score' has come"):
        fb.evaluate(Counting, info={"scor": 0.0})


def test_a_seed_gives_other_episodes_than_training_has():
    def first_observations(run):
        seen = set()
        run(lambda obs: seen.update(obs[:, 0].tolist()) or [0] * len(obs))
        return seen

    trained = first_observations(lambda act: list(fb.GymStepper("CartPole-v1", act, num_envs=8, seed=0, max_steps=400)))
    for seed in (0, 1):
        assert not trained & first_observations(lambda act, seed=seed: fb.evaluate("CartPole-v1", act, 2, seed=seed))


class Agent:
    def __init__(self):
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.net[2].eval()

    def act(self, obs):
        assert not any(part.training for part in self.net.modules())
        return self.net(obs) + torch.randn(()) + np.random.rand() + random.random()


def without_gradients(agent):
    act = torch.no_grad()(lambda obs: agent.act(obs))
    return lambda obs: act(obs)


def in_a_namedtuple(agent):
    team = namedtuple("Team", "agent")(agent)
    return lambda obs: team.agent.act(obs)


def named_in_a_comprehension(agent):
    return eval("lambda obs: sum([agent.act(obs) for _ in range(2)])", {"agent": agent})


@pytest.mark.parametrize(
    "form",
    [
        lambda agent: agent.act,
        lambda agent: lambda obs: agent.act(obs),
        lambda agent: partial(Agent.act, agent),
        lambda agent: TensorDictModule(agent.act, ["obs"], ["action"]),
        lambda agent: TensorDictModule(lambda obs: agent.act(obs), ["obs"], ["action"]),
        without_gradients,
        in_a_namedtuple,
        named_in_a_comprehension,
    ],
)
def test_modules_and_global_generators_are_left_as_they_were(form):
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seeded():
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)

    agent, env = Agent(), gym.make("Pendulum-v1", max_episode_steps=3)
    seeded()
    first = fb.evaluate(env, form(agent), 1, seed=0)["return"]
    after = draws()
    assert fb.evaluate(env, form(agent), 1, seed=0)["return"] == first
    seeded()
    assert draws() == after
    assert [part.training for part in agent.net.modules()] == [True, True, True, False]
    assert agent.net[0].num_batches_tracked == 0


@pytest.mark.parametrize("given", ["env", "factory", "stepper"])
def test_a_training_run_on_the_same_env_goes_on_behind_a_break(given):
    env = NormalizeObservation(inner := Counting(9))
    stats = fb.EpisodeStats(stepper := fb.GymStepper(env, seed=0, max_steps=21))
    before = [next(stats) for _ in range(3)]
    count = env.obs_rms.count
    for _ in range(2):
        fb.evaluate({"env": env, "factory": lambda: env, "stepper": stepper}[given], episodes=2)
    assert (env.obs_rms.count, stepper.steps, inner.closes) == (count, 3, 0)
    rows = torch.cat([*before, *stats])
    assert rows["step_id"].tolist() == [0, 1, 2, *range(9), *range(9)]
    assert list(stats.lengths) == [9, 9]


@pytest.mark.parametrize("given", ["env", "stepper"])
def test_a_prefetch_of_the_training_run_waits(given):
    env = TransformReward(Counting(20), lambda reward: time.sleep(0.001) or 1.0)
    stepper = fb.GymStepper(env, lambda obs: [0])
    with stepper.pipe(fb.Prefetch, 8).pipe(fb.Prefetch, 8) as ahead:
        rows = [next(ahead) for _ in range(3)]
        assert fb.evaluate(env if given == "env" else stepper, lambda obs: [1], 2)["return"].tolist() == [20, 20]
        rows = torch.cat(rows + [next(ahead) for _ in range(30)])
    assert (rows["next_obs"] - rows["obs"] == 1).all()
    assert not rows["action"].any()


@pytest.mark.parametrize("form", ["list", "async-NEXT_STEP", "workers"])
def test_under_sb3s_episodic_life_it_begins_a_game_of_its_own(form):
    def make():
        gym.register_envs(ale_py)
        return EpisodicLifeEnv(Monitor(gym.make("ALE/SpaceInvaders-v5", obs_type="ram")))

    options = {"seed": 0, "info": {"episode": {"r": float("nan")}}, "policy": lambda obs: [1]}
    with (
        fb.AsyncStepper(make, **options) if form == "workers" else fb.GymStepper(FORMS[form]([make]), **options) as run
    ):
        assert sum(next(run)["reward"] for _ in range(200)) > 0
        assert fb.evaluate(run, lambda obs: [0], 1)["return"].item() == 0


def test_state_that_it_could_not_put_back_is_refused():
    env = gym.vector.AsyncVectorEnv([lambda: NormalizeObservation(Counting(9))])
    with fb.GymStepper(env) as stepper:
        fb.evaluate(env, episodes=1), fb.evaluate(env, episodes=1), next(stepper)
        for given in (env, stepper):
            with pytest.raises(ValueError, match="would change the state of NormalizeObservation"):
                fb.evaluate(given)
        assert next(stepper)["step_id"].item() == 1


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "async-NEXT_STEP"])
def test_every_env_is_checked_for_clipping(form):
    with pytest.raises(ValueError, match="ClipReward clips"):
        fb.evaluate(FORMS[form]([Counting, lambda: ClipReward(Counting(), -1, 1)]))


def test_subclasses_and_other_changes_of_a_recorded_score_are_known():
    with pytest.raises(ValueError, match="ClipReward clips"):
        fb.evaluate(type("Mine", (ClipReward,), {})(Counting(), -1, 1))
    with pytest.raises(ValueError, match="build that with info="):
        fb.evaluate(fb.GymStepper(TransformReward(RecordEpisodeStatistics(Counting()), np.sign)))


def test_a_steppers_seed_repeats_its_evaluation_until_it_has_trained_on():
    stepper = fb.GymStepper("CartPole-v1", seed=0)
    first, again, _, later = fb.evaluate(stepper), fb.evaluate(stepper), next(stepper), fb.evaluate(stepper)
    assert first["return"].tolist() == again["return"].tolist() != later["return"].tolist()


def test_two_steppers_on_one_env_splice_no_false_step():
    first, second = fb.GymStepper(env := Counting(9)), fb.GymStepper(env)
    rows = torch.cat([next(stepper) for stepper in (first, first, second, first, second)])
    assert torch.equal(rows["next_obs"], rows["obs"] + 1)


def test_a_player_who_never_moves_still_wins_and_all_returns_add_up_to_0():
    class Folding(BaseWrapper):
        """The first player gives up by choosing the first square."""

        def step(self, action):
            is_first_move = not any(self.unwrapped.board.squares)
            if is_first_move and action == 0 and not any(self.terminations.values()):
                self.unwrapped.terminations = dict.fromkeys(self.agents, True)
                self.unwrapped._cumulative_rewards = dict(zip(self.agents, (-1, 1)))
            else:
                super().step(action)

    stepper = fb.MultiAgentStepper(lambda: Folding(pettingzoo.make("aec", "classic/tictactoe-v3")), seed=0)
    scores = fb.evaluate(stepper, episodes=120)
    first, second = (scores[scores["agent_id"] == agent] for agent in (0, 1))
    assert (second["length"] == 0).any()
    assert torch.equal(first["return"], -second["return"])
    assert fb.scalars(scores)["evaluation/agent_1/return"] == pytest.approx(second["return"].mean().item())


class Painted(Counting):
    render_mode, metadata = "rgb_array", {"render_fps": 5}

    def render(self):
        return np.full((31, 33, 3), 40 * self.t, np.uint8)


def test_a_video_has_the_first_lanes_episodes_and_a_failure_leaves_no_file(tmp_path):
    def frames(name):
        with av.open(tmp_path / name) as video:
            assert video.streams.video[0].average_rate == 5
            return [round(frame.to_ndarray(format="rgb24").mean() / 40) for frame in video.decode()]

    fb.evaluate([Painted(3), Painted(5)], episodes=4, video=tmp_path / "eval.mp4")
    with fb.AsyncStepper(Painted, render=True, rate=5) as stepper:
        fb.evaluate(stepper, episodes=1, video=tmp_path / "workers.mp4")
    assert (frames("eval.mp4"), frames("workers.mp4")) == ([1, 2, 3] * 2, [1, 2])
    with pytest.raises(ValueError, match="max_steps"):
        fb.evaluate(Painted, max_steps=3, video=tmp_path / "failed.mp4")
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        fb.evaluate(Counting, video=tmp_path / "blind.mp4")
    with pytest.raises(TypeError, match="pass video="):
        fb.evaluate(Painted, render=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["eval.mp4", "workers.mp4"]
