"""Stand-ins for GPU simulators. Their steps have no branch on a tensor, and they overwrite what they have returned."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Simulator(VectorEnv):
    """Lane i's episodes last `2 + i % 7` steps, and end by turns as terminated and as truncated."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, device="cpu", num_envs=8, width=3, actions=2, signals=()):
        self.num_envs, self.signals = (
            num_envs,
            torch.arange(1.0, 1 + np.prod(signals), dtype=torch.float32).view(signals).to(device),
        )
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (width,))
        self.single_action_space = gym.spaces.Box(-1, 1, (actions,))
        self.lengths = 2 + torch.arange(num_envs, device=device) % 7
        self.t, self.episode = torch.zeros_like(self.lengths), torch.zeros_like(self.lengths)
        self.obs = torch.zeros(num_envs, width, device=device)

    def observe(self):
        return self.obs.copy_((self.lengths + self.episode / 4 + self.t / 32)[:, None])

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = self.t * 0, self.episode * 0
        return self.observe(), {}

    def step(self, action):
        self.t = self.t + 1
        ended, is_even, final = self.t == self.lengths, self.episode % 2 == 0, self.observe().clone()
        reward = (action[:, 0] + self.t).view(-1, *[1] * self.signals.ndim) * self.signals
        self.t, self.episode = self.t * ~ended, self.episode + ended
        return self.observe(), reward, ended & is_even, ended & ~is_even, {"final_obs": final}


class IsaacLab(gym.Env):
    """As ManagerBasedRLEnv: a plain Env of batches, with one `extras` dict whose "log" holds a number for all lanes."""

    is_vector_env = True

    def __init__(self, device="cpu", compute_final_obs=False):
        self.sim, self.compute_final_obs, self.extras = Simulator(device), compute_final_obs, {}
        self.num_envs, self.single_action_space = self.sim.num_envs, self.sim.single_action_space
        self.single_observation_space = gym.spaces.Dict(policy=self.sim.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed=None, options=None):
        return {"policy": self.sim.reset()[0]}, self.extras

    def step(self, action):
        obs, reward, terminated, truncated, info = self.sim.step(action)
        if (terminated | truncated).any():
            self.extras["log"] = {
                "Episode_Reward/alive": reward.mean(),
                "Episode_Termination/fell": terminated.sum().item(),
            }
            if self.compute_final_obs:
                self.extras["final_obs"] = {"policy": info["final_obs"]}
        return {"policy": obs}, reward, terminated, truncated, self.extras


class ManiSkill(Simulator):
    """As ManiSkillVectorEnv, which gives `final_observation` only in a step in which a lane has ended."""

    def step(self, action):
        elapsed = self.t + 1
        obs, reward, terminated, truncated, info = super().step(action)
        ended, outer = terminated | truncated, {"elapsed_steps": self.t.clone()}
        if ended.any():
            outer |= {"final_observation": info["final_obs"], "final_info": {"elapsed_steps": elapsed}}
            outer |= dict.fromkeys(("_final_info", "_final_observation", "_elapsed_steps"), ended)
        return obs, reward, terminated, truncated, outer


def policy(obs):
    return (obs if isinstance(obs, torch.Tensor) else obs["policy"])[:, :2] / 16
