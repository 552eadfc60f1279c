"""MultiAgentStepper, on mpe2's envs and on one whose agents come and go."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_spread_v4
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Party
from tests.support.streams import by_lane, column, to_rows


def table(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def test_agents_leave_return_and_vanish():
    rows = to_rows(fb.MultiAgentStepper(Party("+x ++t", "+++", " ++++x"), max_steps=11, first_env_id=5))
    keys = ("obs", "next_obs", "terminated", "truncated", "final_obs_missing", "episode_id", "step_id")
    assert {lane: table(own, *keys) for lane, own in by_lane(rows).items()} == {
        5: [(1, 2, 1, 0, 0, 0, 0), (4, 5, 0, 0, 0, 1, 0), (5, 6, 0, 1, 0, 1, 1), (1, 2, 1, 0, 0, 2, 0)],
        6: [(11, 12, 0, 0, 0, 0, 0), (12, 13, 0, 0, 0, 0, 1), (13, 13, 0, 1, 1, 0, 2), (11, 12, 0, 0, 0, 1, 0)],
        7: [(22, 23, 0, 0, 0, 0, 0), (23, 24, 0, 0, 0, 0, 1), (24, 25, 0, 0, 0, 0, 2), (25, 26, 1, 0, 0, 0, 3)],
    }
    assert all(row["agent_id"] == row["env_id"] - 5 for row in rows)


def test_n_step_rows_keep_two_agents_apart():
    lanes = by_lane(to_rows(fb.StepMerger(fb.MultiAgentStepper(Party, max_steps=5), gamma=0.5)))
    assert table(lanes[0], "reward", "discount") == [(1.5, 0), (1, 0)]
    assert table(lanes[1], "reward", "discount") == [(3.5, 0.125), (3, 0.25), (2, 0.5)]


@pytest.mark.parametrize("end", ["x", "t"])
def test_joint_rows_hold_all_agents_and_say_which_are_alive(end):
    rows = to_rows(fb.MultiAgentStepper(Party("+t ++x", f"+++++{end}"), joint=True, max_steps=6, info={"t": -1}))
    cut = end == "t"
    assert table(
        rows, "obs", "next_obs", "alive", "next_alive", "reward", "terminated", "truncated", ("info", "t")
    ) == [
        ([1, 11], [2, 12], [1, 1], [1, 1], [1, 2], 0, 0, [1, 1]),
        ([2, 12], [0, 13], [0, 1], [0, 1], [0, 2], 0, 0, [-1, 2]),
        ([0, 13], [4, 14], [0, 1], [1, 1], [1, 2], 0, 0, [3, 3]),
        ([4, 14], [5, 15], [1, 1], [1, 1], [1, 2], 0, 0, [4, 4]),
        ([5, 15], [6, 16], [1, 1], [0, cut], [1, 2], not cut, cut, [5, 5]),
        ([1, 11], [2, 12], [1, 1], [1, 1], [1, 2], 0, 0, [1, 1]),
    ]
    assert table(rows, "state", "next_state", "episode_id")[4:] == [([4], [5], 0), ([0], [1], 1)]


@pytest.mark.parametrize("texts", [("++x", "+++t"), ("++t", "+++x"), ("++x", "+++")])
def test_joint_advantages_under_alive_are_those_of_the_agents_own_lanes(texts):
    critic = TensorDictModule(lambda obs, alive: obs.sin() * alive, ["obs", "alive"], ["value"])
    (joint,) = fb.AdvantageBuffer(fb.MultiAgentStepper(Party(*texts), joint=True, max_steps=3), critic)
    (lanes,) = fb.AdvantageBuffer(fb.MultiAgentStepper(Party(*texts), max_steps=5), torch.sin)
    torch.testing.assert_close(joint["advantage"][joint["alive"]], lanes["advantage"])
    assert joint["final_obs_missing"].tolist() == [False, False, texts[1] == "+++"]


def test_a_waiting_team_needs_no_allowed_action():
    class Masked(Party):
        def results(self):
            *results, infos = super().results()
            return *results, {name: {"legal": [0, name in self.agents]} for name in infos}

    stepper = fb.MultiAgentStepper([Masked("+t"), Masked("+++t")], joint=True, sync_reset=True, action_mask="legal")
    assert column(islice(stepper, 4), "action") == [[1]] * 6


def test_a_merge_that_sums_the_agents_rewards_must_give_their_discount():
    def team(window, gamma):
        rows = fb.first_last(window, gamma)
        return rows.set("reward", rows["reward"].sum(1)).exclude("discount")

    with pytest.raises(ValueError, match="must give a 'discount' to match"):
        next(fb.StepMerger(fb.MultiAgentStepper(Party, joint=True), merge=team))


def choose(obs):
    return (obs[..., :3].abs().sum(-1) * 1e3).long() % 3


def plain_loop(make, seed, steps):
    """For each step: each agent's obs, action, reward, next obs and truncation, and the states around it."""
    env, found = make(), []
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        state, actions = env.state(), {name: int(choose(torch.from_numpy(obs[name]))) for name in env.agents}
        after, reward, _, cut, _ = env.step(actions)
        each = [(obs[name], actions[name], np.float32(reward[name]), after[name], cut[name]) for name in actions]
        found.append((each, state.tolist(), env.state().tolist()))
        obs = after if env.agents else env.reset()[0]
    return found


@pytest.mark.parametrize("module", [simple_spread_v4, simple_adversary_v3, simple_speaker_listener_v4])
def test_both_forms_equal_a_plain_loop_on_mpe2(module):
    make = partial(module.parallel_env, max_cycles=4)
    with (
        fb.MultiAgentStepper(make, choose, num_envs=2, seed=3, state=True) as one,
        fb.MultiAgentStepper(make, choose, num_envs=2, seed=3, joint=True) as other,
    ):
        lanes, joint = (by_lane(to_rows(islice(stepper, 10))) for stepper in (one, other))
    assert (one.num_envs, one.agents) == (2, make().possible_agents)

    def padded(obs):
        return [*obs.tolist(), *[0] * (one.observation_space.shape[0] - len(obs))]

    keys = ("obs", "action", "reward", "next_obs")
    for i in range(2):
        for t, (agents, *states) in enumerate(plain_loop(make, 3 + i, 10)):
            for a, (obs, action, reward, after, cut) in enumerate(agents):
                own, row = lanes[i * len(agents) + a][t], joint[i][t]
                assert [own[key] for key in keys] == [padded(obs), action, reward, padded(after)]
                assert [own[key] for key in keys] == [row[key][a] for key in keys]
                for each in (own, row):
                    assert [each["state"], each["next_state"], each["truncated"]] == [*states, cut]


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("continuous", [False, True])
def test_random_actions_keep_to_each_agents_own_space(joint, continuous):
    """The speaker has 3 actions, and the listener 5."""

    def make():
        env = simple_speaker_listener_v4.parallel_env(continuous_actions=continuous)
        step = env.step

        def checked(actions):
            assert all(env.action_space(name).contains(action) for name, action in actions.items())
            return step(actions)

        env.step = checked
        return env

    actions = torch.cat([item["action"] for item in islice(fb.MultiAgentStepper(make, joint=joint, seed=0), 60)])
    if continuous:
        assert actions.reshape(60, 2, 5).std(0).min() > 0.1
    else:
        assert [set(own.tolist()) for own in actions.reshape(60, 2).T] == [{0, 1, 2}, {0, 1, 2, 3, 4}]


@pytest.mark.parametrize("joint", [False, True])
def test_steps_go_through_replay_sequences_and_stats(joint):
    steps = fb.MultiAgentStepper(partial(simple_spread_v4.parallel_env, max_cycles=5), joint=joint, num_envs=2, seed=0)
    buffer, stats = fb.ReplayBuffer(500, unit=fb.Sequences(5), seed=0), fb.EpisodeStats(steps)
    list(islice(fb.Store(stats, buffer), 20))
    batch = buffer.sample(8)
    assert batch["reward"].shape == ((8, 5, 3) if joint else (8, 5))
    assert torch.equal(batch["next_obs"][:, :-1], batch["obs"][:, 1:])
    for total in batch["reward"].sum(1):
        assert any(np.allclose(total, seen, atol=1e-4) for seen in stats.returns)


def test_a_module_sees_agent_id_and_hidden_restarts_when_an_agent_returns():
    policy = TensorDictModule(lambda i, h: (i, h + 1), ["agent_id", "hidden"], ["action", "next_hidden"])
    rows = to_rows(fb.MultiAgentStepper(Party("++x++x", "+++++t"), policy, hidden=torch.tensor(0), max_steps=20))
    assert all(row["hidden"] == row["step_id"] and row["action"] == row["agent_id"] for row in rows)


@pytest.mark.parametrize("joint", [False, True])
def test_with_sync_reset_a_finished_env_waits(joint):
    stepper = fb.MultiAgentStepper([Party("+x"), Party("+++t")], joint=joint, sync_reset=True)
    assert [item["env_id"].tolist() for item in islice(stepper, 4)] == [[0, 1], [1], [1], [0, 1]]


@pytest.mark.parametrize("joint", [False, True])
def test_masks_and_frames_ride_along(joint):
    class Masked(Party):
        render_mode = "rgb_array"

        def render(self):
            return np.full((2, 2, 3), self.t, np.uint8)

        def results(self):
            *results, _ = super().results()
            return *results, {name: {"legal": [self.t % 2, 1 - self.t % 2]} for name in self.agents}

    items = list(fb.MultiAgentStepper(Masked, joint=joint, action_mask="legal", render=True, max_steps=30))
    for row in to_rows(items):
        assert (row["action"][1] if joint else row["action"]) == 1 - row["step_id"] % 2
        assert (row["pixels"][0][0][0], row["next_pixels"][0][0][0]) == (row["step_id"], row["step_id"] + 1)


def test_reset_is_a_break():
    stepper = fb.MultiAgentStepper(Party)
    items = [next(stepper)]
    stepper.reset()
    items.append(next(stepper))
    assert (len(reference.runs(to_rows(items))), column(items, "obs")) == (4, [1, 11, 1, 11])


class Unlike(Party):
    def action_space(self, agent):
        return spaces.Box(0, 1 + (agent == "a"), (2,))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Unlike, "action spaces .* differ by more than padding"),
        ([Party(), Party("+x")], "env 1 has other agents"),
        (Party(" +x"), "no agent with an observation after its reset"),
    ],
)
def test_wrong_envs_are_named(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(fb.MultiAgentStepper(env))
    with pytest.raises(TypeError, match="goes in a MultiAgentStepper"):
        fb.GymStepper(Party)
