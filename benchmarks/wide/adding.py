"""A user's own loop, which adds rows as they come."""

import itertools
from functools import partial

import cpprb
import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict

import fastrl_buffers as fb

from .common import ROWS, DictEnv, box, cartpole, close, floats, repeat, stream
from .timing import job


@job("one", "numpy", "lists", "mixed", "tensordict", "prioritized", "nstep")
def add1(form):
    """One step, built on the spot from what `env.step` gives. Peer: SB3's add, or cpprb's with priorities."""
    obs, following, action, infos = floats(17), floats(17), floats(6), [{}]
    as_tensor, array = torch.as_tensor, np.array
    forms = {
        "numpy": lambda: {
            "obs": obs[None],
            "next_obs": following[None],
            "action": action[None],
            "reward": array([0.5], np.float32),
            "terminated": array([False]),
            "truncated": array([False]),
        },
        "lists": lambda: {
            "obs": [obs],
            "next_obs": [following],
            "action": [action],
            "reward": [0.5],
            "terminated": [False],
            "truncated": [False],
        },
        "mixed": lambda: {
            "obs": obs[None],
            "next_obs": following[None],
            "action": action[None],
            "reward": [0.5],
            "terminated": [False],
            "truncated": [False],
        },
        "tensordict": lambda: TensorDict(
            obs=as_tensor(obs),
            next_obs=as_tensor(following),
            action=as_tensor(action),
            reward=0.5,
            terminated=False,
            truncated=False,
        ).unsqueeze(0),
    }
    build = forms.get(form, forms["numpy"])
    options = {"prioritized": {"sampler": fb.Prioritized()}, "nstep": {"unit": fb.NStep(3)}}.get(form, {})
    if form == "nstep":
        following = obs  # Without ids, each `next_obs` must be the next `obs`.
    ours = fb.ReplayBuffer(ROWS, **options)
    ours.add(build())
    close(ours[0]["obs"], obs)
    if form == "prioritized":
        fields = {"obs": {"shape": 17}, "next_obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "done": {}}
        add = cpprb.PrioritizedReplayBuffer(ROWS, fields).add
        return lambda: ours.add(build()), lambda: add(obs=obs, next_obs=following, act=action, rew=0.5, done=False)
    peer = (sb3.NStepReplayBuffer if form == "nstep" else sb3.ReplayBuffer)(ROWS, box(17), box(6), "cpu")
    if form == "one":
        return (
            lambda: ours.add_one(
                obs=obs, next_obs=following, action=action, reward=0.5, terminated=False, truncated=False
            ),
            lambda: peer.add(obs, following, action, 0.5, False, infos),
        )
    return lambda: ours.add(build()), lambda: peer.add(obs, following, action, 0.5, False, infos)


@job(16, 1024)
def add_numpy(count):
    """A vector env's arrays. Peer: SB3."""
    rows = {key: value[0] for key, value in itertools.islice(stream(count, 1, 50).items(), 6)}
    ours, peer = fb.ReplayBuffer(ROWS), sb3.ReplayBuffer(ROWS, box(17), box(6), "cpu", n_envs=count)
    arguments = *(rows[key] for key in ("obs", "next_obs", "action", "reward", "terminated")), [{}] * count
    return partial(ours.add, rows), partial(peer.add, *arguments)


@job(1, 8)
def recorder(lanes):
    """CartPole's step, recorded and added. Peer: the same step and SB3's add."""
    mode = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}}
    env, twin = (cartpole() if lanes == 1 else gym.make_vec("CartPole-v1", lanes, **mode) for _ in range(2))
    action, infos = 1 if lanes == 1 else np.arange(lanes) % 2, [{}] * lanes
    record, buffer = fb.Recorder(env), fb.ReplayBuffer(ROWS)
    theirs = sb3.ReplayBuffer(ROWS, box(4), Discrete(2), "cpu", n_envs=lanes)
    record.reset(env.reset(seed=0)[0])
    obs = twin.reset(seed=0)[0]

    def ours():
        result = env.step(action)
        buffer.add(record.step(action, *result))
        if lanes == 1 and (result[2] or result[3]):
            record.reset(env.reset()[0])

    def peer():
        nonlocal obs
        new, reward, terminated, truncated, info = twin.step(action)
        following = new
        if "final_obs" in info:
            following = new.copy()
            for i in info["_final_obs"].nonzero()[0]:
                following[i] = info["final_obs"][i]
        theirs.add(obs, following, np.asarray(action), reward, terminated, infos)
        obs = twin.reset()[0] if lanes == 1 and (terminated or truncated) else new

    repeat(ours, 50)(), repeat(peer, 50)()
    close(buffer[:]["next_obs"], theirs.next_observations[:50].reshape(-1, 4))
    return ours, peer


@job(*itertools.product(("add", "addtd", "sample", "loop"), (5, 50)))
def nested(what, keys):
    """Dict observations: add one row, sample 256, or step 8 envs and do both. Peer: SB3's DictReplayBuffer."""
    lanes = 8 if what == "loop" else 1
    env, action = DummyVecEnv([partial(DictEnv, keys)] * lanes), np.zeros(lanes, np.int64)
    theirs = sb3.DictReplayBuffer(20_000, env.observation_space, env.action_space, "cpu", n_envs=lanes)
    obs, buffer = env.reset(), fb.ReplayBuffer(20_000)
    if what == "loop":

        def peer():
            nonlocal obs
            new, reward, done, infos = env.step(action)
            theirs.add(obs, new, action, reward, done, infos)
            obs = new
            return theirs.sample(256)

        steps = fb.GymStepper(partial(DictEnv, keys), lambda obs: action, num_envs=8)
        return partial(next, fb.ExperienceReplay(steps, buffer, 256, steps_per_batch=8)), peer
    reward, done = floats(1), np.zeros(1, bool)
    row = {"obs": obs, "next_obs": obs, "action": action, "reward": reward, "terminated": done, "truncated": done}
    row = TensorDict(row, [1]) if what == "addtd" else row
    ours, peer = partial(buffer.add, row), partial(theirs.add, obs, obs, action, reward, done, [{}])
    if what == "sample":
        buffer.add(TensorDict(row, [1]).expand(20_000))
        theirs.full = True
        return partial(buffer.sample, 256), partial(theirs.sample, 256)
    return ours, peer
