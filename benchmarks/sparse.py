"""`--env benchmarks.sparse:Lake-v0`: the one reward lies 35 steps away, round two rows of holes that end an episode."""

import gymnasium as gym
from gymnasium.envs.toy_text import FrozenLakeEnv

ICE = "F" * 12
MAP = ["S" + ICE[1:], ICE, ICE, "HHHHHHHHHFFF", ICE, ICE, ICE, "FFFHHHHHHHHH", ICE, ICE, ICE[1:] + "G"]

gym.register("Lake-v0", FrozenLakeEnv, 0.9, max_episode_steps=100, kwargs={"desc": MAP, "is_slippery": False})
