"""Small spaces and demonstrations for the tests of reward signals and cloning."""

import gymnasium as gym
import torch
from tensordict import TensorDict

CARTPOLE = gym.make("CartPole-v1")


def points(centre, action=0):
    return TensorDict(obs=centre + torch.randn(128, 4) / 4, action=torch.full((128,), action), batch_size=[128])
