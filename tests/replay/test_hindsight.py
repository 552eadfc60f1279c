import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

import fastrl_buffers as fb
from tests.support.streams import episode, to_item


def miss(achieved, desired, info):
    return -(achieved != desired).any(1).float()


def reached(achieved, desired, info):
    return (achieved == desired).all(1)


def goal_rows(steps=3, lane=0, first=0.0):
    """The achieved goal counts up from `first`, the desired one is 99, and the stored reward -7."""
    item = to_item(episode([-7] * steps, "truncated", lane=lane, first_obs=first))
    for key in ("obs", "next_obs"):
        item[key] = {"achieved_goal": item[key][:, None], "desired_goal": torch.full((steps, 1), 99.0)}
    return item


def sample(item, compute_reward=miss, **options):
    buffer = fb.ReplayBuffer(20, unit=fb.Hindsight(compute_reward, **{"ratio": 1} | options), seed=0)
    buffer.add(item)
    batch = buffer.sample(6000)
    assert (buffer[:] == item).all()
    assert torch.equal(batch["obs", "desired_goal"], batch["next_obs", "desired_goal"])
    return batch.set("goal", batch["obs", "desired_goal"][..., 0])


def outcomes(batch, *keys):
    return torch.stack([batch[key].float() for key in keys], 1).unique(dim=0).tolist()


def test_the_final_strategy_takes_the_goal_from_the_episodes_last_step():
    batch = sample(goal_rows(), strategy="final", compute_terminated=reached)
    assert outcomes(batch, "step_id", "goal", "reward", "terminated") == [[0, 3, -1, 0], [1, 3, -1, 0], [2, 3, 0, 1]]


@pytest.mark.parametrize(("strategy", "goals"), [("future", [2, 3]), ("episode", [1, 2, 3])])
def test_goals_are_drawn_evenly_from_the_rows_own_episode(strategy, goals):
    item = torch.cat([goal_rows(), goal_rows(lane=1, first=10.0), goal_rows(first=20.0)])[[0, 3, 1, 4, 2, 5, 6, 7, 8]]
    batch = sample(item, strategy=strategy)
    found, counts = batch["goal"][batch["index"] == 2].unique(return_counts=True)
    assert found.tolist() == goals
    assert counts.max() < 1.25 * counts.min()


def test_the_other_rows_stay_as_they_were_stored():
    batch = sample(goal_rows(), ratio=0.8)
    kept = batch["goal"] == 99
    assert kept.float().mean() == pytest.approx(0.2, abs=0.02)
    assert torch.equal(kept, batch["reward"] == -7)
    assert (sample(goal_rows(), lambda *_: 1 / 0, ratio=0)["goal"] == 99).all()


def test_compute_reward_gets_the_steps_info_and_may_use_numpy():
    item = goal_rows().set(("info", "bonus"), torch.tensor([10, 20, 30]))
    batch = sample(item, lambda a, d, info: np.linalg.norm(a - d, axis=-1) + info["bonus"].numpy(), strategy="final")
    assert outcomes(batch, "step_id", "reward") == [[0, 12], [1, 21], [2, 30]]


def test_nested_goals_are_relabelled_leaf_by_leaf():
    item = goal_rows()
    for key in [(top, name) for top in ("obs", "next_obs") for name in ("achieved_goal", "desired_goal")]:
        item[key] = TensorDict({"a": item[key], "b": -item[key][:, 0]}, [3])
    buffer = fb.ReplayBuffer(9, unit=fb.Hindsight(lambda a, d, _: a["b"] - d["b"], strategy="final", ratio=1))
    buffer.add(item)
    assert outcomes(buffer.sample(99), "step_id", ("obs", "desired_goal", "b"), "reward") == [
        [0, -3, 2],
        [1, -3, 1],
        [2, -3, 0],
    ]


def test_one_goal_relabels_a_whole_window():
    batch = sample(goal_rows(), length=2)
    assert outcomes(batch, "step_id", "goal", "reward") == [
        [[0, 1], [2, 2], [-1, 0]],
        [[0, 1], [3, 3], [-1, -1]],
        [[1, 2], [3, 3], [-1, 0]],
    ]


def test_a_step_that_becomes_terminal_ends_its_window():
    batch = sample(goal_rows(), length=3, strategy="episode", compute_terminated=reached)
    merged = fb.first_last(batch, 0.5)
    assert outcomes(merged, "goal", "span", "reward", "discount") == [[1, 1, 0, 0], [2, 2, -1, 0], [3, 3, -1.5, 0]]


@pytest.mark.parametrize(
    ("item", "compute", "message"),
    [
        (goal_rows().exclude(("obs", "desired_goal")), miss, r"needs the key \('obs', 'desired_goal'\)"),
        (to_item(episode([1])), miss, r"needs the key \('next_obs', 'achieved_goal'\)"),
        (goal_rows().set(("obs", "desired_goal"), torch.zeros(3, 2)), miss, "in the dtype and shape of"),
        (goal_rows(), lambda *_: 0.0, r"compute_reward .* must return the shape \[6000\]"),
    ],
)
def test_errors_say_what_is_needed(item, compute, message):
    with pytest.raises(ValueError, match=message):
        sample(item, compute)


class BitFlip(gym.Env):
    """Flip one bit a step until all match the goal (Andrychowicz et al., 2017). Chance almost never does."""

    BITS = 13
    action_space = spaces.Discrete(BITS)
    observation_space = spaces.Dict(achieved_goal=spaces.MultiBinary(BITS), desired_goal=spaces.MultiBinary(BITS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.t = dict(zip(self.observation_space, self.np_random.integers(2, size=(2, self.BITS)))), 0
        return self.obs, {}

    def step(self, action):
        self.obs["achieved_goal"][action] ^= 1
        self.t += 1
        done = np.array_equal(*self.obs.values())
        return self.obs, done - 1.0, done, self.t == self.BITS, {}


def success_after_training(unit):
    net = nn.Sequential(nn.Linear(2 * BitFlip.BITS, 128), nn.ReLU(), nn.Linear(128, BitFlip.BITS))
    optimiser = torch.optim.Adam(net.parameters(), 5e-3, fused=True)

    def q(obs):
        return net(torch.cat([obs["achieved_goal"], obs["desired_goal"]], 1) * 2.0 - 1)

    def explore(obs):
        return torch.where(torch.rand(len(obs)) < 0.2, torch.randint(BitFlip.BITS, obs.shape), q(obs).argmax(1))

    stepper = fb.GymStepper(BitFlip, explore, num_envs=16, seed=0, max_steps=40_000)
    buffer = fb.ReplayBuffer(40_000, unit=unit, seed=0)
    for batch in fb.ExperienceReplay(stepper, buffer, 128, warmup=500, steps_per_batch=16):
        with torch.no_grad():
            target = batch["reward"] + 0.9 * ~batch["terminated"] * q(batch["next_obs"]).amax(1).clamp(max=0)
        optimiser.zero_grad()
        (q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - target).square().mean().backward()
        optimiser.step()
    ends = []
    list(fb.EpisodeStats(fb.GymStepper(BitFlip, lambda obs: q(obs).argmax(1), seed=99, max_steps=1500), ends.append))
    return np.mean([end["terminated"] for end in ends])


@pytest.mark.long
def test_an_agent_learns_to_flip_bits_with_hindsight_and_fails_without():
    assert success_after_training(fb.Hindsight(miss, compute_terminated=reached)) > 0.8
    assert success_after_training(None) < 0.1


def test_rows_may_have_a_mask_of_their_own():
    assert sample(goal_rows().set("mask", torch.zeros(3, 5)))["mask"].shape == (6000, 5)


def test_an_env_that_ends_at_its_goal_needs_compute_terminated():
    item = goal_rows()
    item["terminated"], item["truncated"] = item["truncated"], item["terminated"]
    item["reward"][-1] = 0
    sample(item)  # The last step pays more, but does not reach its goal.
    for key in ("obs", "next_obs"):
        item[key, "desired_goal"][:] = 3
    with pytest.raises(ValueError, match="give Hindsight compute_terminated"):
        sample(item)
    batch = sample(item, compute_terminated=False)
    assert torch.equal(batch["terminated"], batch["step_id"] == 2)
