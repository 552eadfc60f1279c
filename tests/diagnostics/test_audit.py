"""Each fault is planted in real steps, and sound streams give no finding."""

from functools import cache

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from mpe2 import simple_spread_v4
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.datasets import SAMPLES, samples
from tests.support.envs import TAXI, Counting
from tests.support.streams import IDS, sizes, streams, to_items

gym.register_envs(ale_py)
ENVS = ["CartPole-v1", "FrozenLake-v1", "fastrl/Endless-v0"]  # Episodes that end, sparse rewards, and only time limits.
MORE_ENVS = [
    *("Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", TAXI, "Blackjack-v1"),
    *("CliffWalking-v1", "Hopper-v5", "ALE/Pong-v5"),
]


def kinds(source, **options):
    return [finding.kind for finding in fb.audit(source, **options).findings]


def critic(obs):
    obs = obs["0"] if isinstance(obs, TensorDict) else obs
    return 3 * obs.reshape(len(obs), -1).float().sum(1).sin() + 1


@cache
def recorded(env, limit=25, count=1200):
    options = {"max_episode_steps": limit} if limit else {}
    return list(fb.GymStepper(lambda: gym.make(env, **options), num_envs=3, seed=0, max_steps=count))


@pytest.mark.parametrize("env", [*ENVS, *(pytest.param(env, marks=pytest.mark.long) for env in MORE_ENVS)])
def test_sound_streams_give_no_finding(env):
    for items in [recorded(env, count=300)] if "Pong" in env else (recorded(env), recorded(env, None)):
        for n, normalize in ((0, False), (0, True), (3, False), (3, True)):
            steps = list(fb.StepMerger(items, n)) if n else items
            rollouts = list(fb.AdvantageBuffer(steps, critic, size=150, gamma=0.99, normalize=normalize))
            bare = [rollout.exclude("value_target") for rollout in rollouts]
            assert [kinds(each) for each in (steps, rollouts, bare, torch.cat(rollouts))] == [[]] * 4
        one_lane = torch.cat(items)[torch.cat(items)["env_id"] == 1]
        assert kinds(one_lane.exclude(*IDS)) == []


def test_agents_samples_experts_and_live_pipes_give_no_finding():
    agents = fb.MultiAgentStepper(simple_spread_v4.parallel_env, seed=0)
    assert (kinds(agents, max_steps=600), agents.steps) == ([], 600)
    buffer = fb.fill(recorded("CartPole-v1"), fb.ReplayBuffer(700))
    rollouts = fb.AdvantageBuffer(recorded("CartPole-v1"), critic, size=300)
    for source in (buffer, fb.Batches(buffer, 64), fb.Minibatcher(rollouts, 64)):
        assert kinds(source, max_steps=2000) == []
    path = torch.tensor([1, 0, 0, 0, 1, 0, 0, 0, 2, 1, 1, 0, 0, 2, 2, 0])  # Always to the goal in 6 steps.
    expert = fb.GymStepper(gym.make("FrozenLake-v1", is_slippery=False), path.__getitem__)
    report = fb.audit(expert, 300)
    assert (report.findings, report.summary["episodes"]) == ([], "50 terminated and 0 truncated, of 6 to 6 steps")
    assert "sparse" in fb.audit(recorded("FrozenLake-v1")).summary["rewards"]


@given(streams(), sizes)
def test_sound_ragged_streams_give_no_finding(stream, sizes):
    items = to_items(stream[0], sizes, without=stream[1])
    assert kinds(items) == kinds(fb.AdvantageBuffer(fb.StepMerger(items), torch.sin)) == []


def by_hand(env, mode, count=400):
    """The loop that most people write."""
    envs = gym.make_vec(env, 2, "sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=15)
    obs, rows = envs.reset(seed=0)[0], []
    envs.action_space.seed(0)
    for _ in range(count):
        next_obs, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        row = {"obs": obs, "next_obs": next_obs, "reward": reward, "terminated": terminated, "truncated": truncated}
        rows.append(TensorDict(row | {"env_id": np.arange(2)}, [2]))
        obs = next_obs
    return torch.cat(rows)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_hand_written_loop_has_fillers_or_reset_observations(env):
    for mode, kind, shift in (("NextStep", "autoreset_filler", 2), ("SameStep", "reset_next_obs", 0)):
        rows = by_hand(env, mode)
        (finding,) = fb.audit(rows).findings
        ends = (rows["terminated"] | rows["truncated"])[:-2].nonzero()[:, 0] + shift
        assert finding.kind == kind
        assert set(finding.rows) <= set(ends.tolist())
        assert len(finding.rows) > 0.9 * len(ends)
        assert all(part in finding.message for part in (finding.cause, finding.fix, str(finding.rows[0])))


def test_fillers_do_not_hide_a_time_limit():
    rows = by_hand("Pendulum-v1", "NextStep", 40)
    assert kinds(rows.set("terminated", rows["truncated"])) == ["autoreset_filler", "time_limit_as_terminal"]


def test_aliased_observations_are_found():
    def steps(keep):
        env = Counting(99)
        obs = env.reset()[0]
        for _ in range(20):
            next_obs = env.step(0)[0]
            yield {
                "obs": keep(obs)[None],
                "next_obs": keep(next_obs)[None],
                "terminated": [False],
                "truncated": [False],
            }
            obs = next_obs

    assert kinds(steps(np.copy)) == kinds(list(steps(lambda obs: obs))) == ["aliased_obs"]


def test_envs_that_take_turns_or_share_a_lane_are_found():
    rows = torch.cat(recorded("CartPole-v1"))
    assert kinds(rows.exclude(*IDS)) == kinds(rows.exclude("env_id")) == ["interleaved_envs"]
    assert kinds(rows.clone().set("next_obs", 2 * rows["next_obs"])) == ["discontinuous_obs"]
    assert kinds(rows.clone().set("env_id", 0 * rows["env_id"])) == ["discontinuous_obs"]
    assert kinds(rows.clone().set("next_obs", rows["obs"].clone())[torch.randperm(1200)]) == ["aliased_obs"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", TAXI])
@pytest.mark.parametrize("keeps_truncated", [False, True])
def test_time_limits_that_are_flagged_as_terminal_are_found(env, keeps_truncated):
    rows = torch.cat(recorded(env))
    limits = rows["truncated"].nonzero()[:, 0].tolist()
    rows["terminated"], rows["truncated"] = rows["terminated"] | rows["truncated"], rows["truncated"] & keeps_truncated
    (finding,) = fb.audit(rows).findings
    assert (finding.kind, finding.rows) == ("time_limit_as_terminal", limits)
    assert kinds(fb.StepMerger([rows])) == ["time_limit_as_terminal"]


def test_nan_and_inf_are_found_by_key_up_to_max_steps():
    rows = torch.cat(recorded("Pendulum-v1"))
    rows["action"][7], rows["reward"][[9, 900]] = torch.inf, torch.nan
    found = [(each.kind, each.rows, each.seen[:8]) for each in fb.audit(rows.split(8), max_steps=900).findings]
    assert found == [("not_finite", [7], "'action'"), ("not_finite", [9], "'reward'")]


def mistaken(mistake):
    rows = torch.cat(recorded("CartPole-v1")).view(-1, 3)
    value, next_value = (critic(rows[key].flatten(0, 1)).view(-1, 3) for key in ("obs", "next_obs"))
    reward, terminated, truncated = rows["reward"], rows["terminated"], rows["truncated"]
    inputs, never = [reward, value, next_value, terminated, truncated], torch.zeros_like(terminated)
    changes = {
        "none": {},
        "truncation": {3: terminated | truncated},
        "first observation": {2: value.roll(-1, 0)},
        "runs on": {2: value.roll(-1, 0), 3: never, 4: never},
        "leaks": {2: next_value * ~terminated, 3: never},
        "terminal state": {3: never, 4: terminated | truncated},
        "any gamma": {0: reward + (torch.arange(1200).view(-1, 3) == 100)},
    }
    inputs = [changes.get(mistake, {}).get(i, each) for i, each in enumerate(inputs)]
    inputs = [each.flatten() for each in inputs] if mistake == "follow" else inputs  # Across the envs.
    advantage = fb.gae(*inputs, gamma=0.9, lam=0.8)[0].view(-1, 3)
    target = advantage + value
    advantage = -advantage if mistake == "value_target" else advantage
    return rows.update({"value": value, "advantage": advantage, "value_target": target}).view(-1)


@pytest.mark.parametrize(
    "mistake", ["truncation", "first observation", "runs on", "leaks", "any gamma", "follow", "value_target"]
)
def test_advantages_that_disagree_with_their_rewards_and_values_are_found(mistake):
    rows = mistaken(mistake)
    standardised = (rows["advantage"] - rows["advantage"].mean()) / rows["advantage"].std()
    for each in (rows, rows.exclude("value_target"), rows.exclude("value_target").set("advantage", standardised)):
        (finding,) = fb.audit(each).findings
        assert finding.kind == "wrong_advantage"
        assert mistake in finding.seen or "value_target" not in each
    assert mistake != "any gamma" or finding.rows == [100]


def smooth(mistake, **settings):
    rows = torch.cat(recorded("Pendulum-v1")).view(-1, 3)
    value, next_value = (rows[key][..., 0] - 300 for key in ("obs", "next_obs"))
    flags = [rows["terminated"], rows["truncated"]]
    flags = {"truncation": flags[::-1], "leaks": flags[:1] * 2}.get(mistake, flags)
    advantage, target = fb.gae(rows["reward"], value, next_value, *flags, **settings)
    advantage = {"shifted": advantage.roll(1, 0), "zero": 0 * advantage, "targets": target}.get(mistake, advantage)
    return rows.update({"value": value, "advantage": advantage, "value_target": target}).view(-1)


@pytest.mark.parametrize("mistake", ["truncation", "leaks", "shifted", "zero", "targets"])
def test_mistakes_show_with_a_critic_that_hardly_varies(mistake):
    assert (kinds(smooth(mistake)), kinds(smooth(None))) == (["wrong_advantage"], [])


def test_terminal_states_bootstrap_only_where_that_is_meant():
    rollouts = fb.AdvantageBuffer(recorded("CartPole-v1"), critic, bootstrap_terminal=True)
    assert kinds(rollouts) == []
    assert "terminal state" in fb.audit(mistaken("terminal state")).findings[0].seen


def test_a_cut_rollout_a_zero_critic_and_sequences_are_sound():
    rollouts = list(fb.AdvantageBuffer(recorded("CartPole-v1"), critic, size=300, normalize=True))
    for most in (100, 305, 700):
        assert kinds([rollout.exclude("value_target") for rollout in rollouts], max_steps=most) == []
    sparse = fb.GymStepper("FrozenLake-v1", num_envs=4, seed=0)
    assert kinds(fb.AdvantageBuffer(sparse, torch.zeros_like), max_steps=6000) == []
    report = fb.audit(fb.Minibatcher(rollouts, 8, sequence_length=16))
    assert (report.findings, report.summary["rows"]) == ([], "1,200, in 3 lanes")


def test_right_advantages_tell_their_gamma_also_from_rollouts_of_a_changing_critic():
    report = fb.audit(mistaken("none"))
    assert (report.findings, report.summary["advantages"]) == ([], "fit gamma 0.9, lambda 0.8")
    shifts = iter(range(99))
    rollouts = fb.AdvantageBuffer(recorded("CartPole-v1"), lambda obs: critic(obs) + next(shifts) // 2, size=60)
    assert kinds(torch.cat(list(rollouts))) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no rows"), ("some/path", "needs a reader"), ({"done": [True]}, "'terminated', 'truncated'.*'done'")],
)
def test_what_cannot_be_audited_is_named(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.audit(source)


def test_the_command_takes_datasets_and_checkpoints(tmp_path, capsys):
    fb.write_minari(recorded("CartPole-v1"), tmp_path / "sound-v0")
    fb.save(fb.fill(by_hand("CartPole-v1", "NextStep"), fb.ReplayBuffer(800)), tmp_path / "faulty")
    assert [main(["audit", str(tmp_path / name)]) for name in ("sound-v0", "faulty", "missing")] == [0, 3, 1]
    printed = capsys.readouterr().out
    assert printed.index("No findings\n") < printed.index("1 finding\n\nautoreset_filler")


@samples
def test_other_projects_datasets_are_sound():
    demos, lerobot = SAMPLES.glob("mlagents/*/*.demo"), SAMPLES.glob("lerobot/v*")
    for source in (*map(fb.read_demo, demos), *map(fb.read_lerobot, lerobot)):
        assert kinds(source) == [], source
