"""The steppers and their options. The peer is mostly a plain loop that writes into a Ring."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb

from .common import RNG, Ring, box, cartpole, close, consume, plain_stepper, repeat, stepper
from .timing import CLEANUP, job, with_workers


class Reporting(gym.Wrapper):
    """CartPole with five numbers and an action mask in its info."""

    INFO = {f"x{i}": 0.5 for i in range(5)} | {"mask": np.ones(2, np.int8)}

    def reset(self, **options):
        return self.env.reset(**options)[0], dict(self.INFO)

    def step(self, action):
        return *self.env.step(action)[:4], dict(self.INFO)


@job(*itertools.product(("callable", "module", "hidden", "info", "mask", "previous", "history"), (1, 8)))
def policy(kind, lanes):
    net, cell, make, after, options = torch.nn.Linear(4, 2), torch.nn.GRUCell(4, 16), cartpole, None, {}
    ours = choose = lambda obs: net(obs).argmax(1)

    def act(obs, done):
        return (choose(obs).numpy(), {})

    state = {"hidden": torch.zeros(lanes, 16), "action": np.zeros(lanes, int), "stack": np.zeros((lanes, 4, 4), "f")}
    if kind in ("module", "previous"):
        ours = TensorDictModule(choose, ["obs"], ["action"])
    if kind == "hidden":

        def recurrent(obs, hidden):
            return ((hidden := cell(obs, hidden))[:, :2].argmax(1), hidden)

        ours, options = (
            TensorDictModule(recurrent, ["obs", "hidden"], ["action", "next_hidden"]),
            {"hidden": torch.zeros(16)},
        )

        def act(obs, done):
            hidden = state["hidden"] * torch.from_numpy(~done)[:, None]
            action, state["hidden"] = recurrent(obs, hidden)
            return action.numpy(), {"hidden": hidden.numpy(), "next_hidden": state["hidden"].numpy()}

    elif kind == "previous":
        options, rewards = {"previous": True}, np.ones(lanes, "f")

        def act(obs, done):
            extras = {"prev_action": state["action"] * ~done, "prev_reward": rewards * ~done, "is_first": done}
            state["action"] = choose(obs).numpy()
            return state["action"], extras

    elif kind == "history":
        ours, options = lambda obs: choose(obs[:, 0]), {"obs_history": 4}

        def act(obs, done):
            stack = state["stack"] = np.concatenate([state["stack"][:, 1:], obs.numpy()[:, None]], 1)
            if done.any():
                stack[done] = stack[done, -1:]
            return ours(torch.from_numpy(stack)).numpy(), {}

    elif kind in ("info", "mask"):
        make, names = lambda: Reporting(cartpole()), ["mask"] if kind == "mask" else [f"x{i}" for i in range(5)]
        options = {"action_mask": "mask"} if kind == "mask" else {"info": dict.fromkeys(names, 0.0)}

        def after(infos):
            return {name: [info[name] for info in infos] for name in names}

    steps, peer = fb.GymStepper(make, ours, num_envs=lanes, seed=0, **options), plain_stepper(make, lanes, act, after)
    for _ in range(30):
        close(next(steps)["next_obs"], peer())
    return partial(next, steps), peer


@job("limits", "chunks")
def pendulum(kind):
    """One Pendulum, with clipped actions or with chunks of 8."""
    make, net, queue = partial(gym.make, "Pendulum-v1"), torch.nn.Linear(3, 1 if kind == "limits" else 8), []

    def act(obs, done):
        if kind == "limits":
            return net(obs).numpy().clip(-2, 2), {}
        if done[0] or not queue:
            queue[:] = net(obs).numpy().reshape(8, 1, 1)
        return queue.pop(0), {}

    options = {"limits": fb.ActionLimits()} if kind == "limits" else {"action_chunk": 8}
    steps = fb.GymStepper(make, net if kind == "limits" else lambda obs: net(obs)[..., None], seed=0, **options)
    peer = plain_stepper(make, 1, act)
    for _ in range(20):
        close(next(steps)["next_obs"], peer())
    return repeat(partial(next, steps), 8), repeat(peer, 8)


@job(*itertools.product(("native", "envpool"), (8, 64, 1024)), ("ale", 8), slow=[("ale", 64)])
def vector(kind, lanes):
    """GymStepper on a vector env. Peer: the bare env, which records nothing, so 1 is the ceiling."""
    if kind == "envpool":
        import envpool

        make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=lanes, num_threads=1, seed=0)
    elif kind == "ale":
        import ale_py

        gym.register_envs(ale_py)
        make = partial(gym.make_vec, "ALE/Pong-v5", lanes, num_threads=1)
    else:
        make = partial(gym.make_vec, "CartPole-v1", lanes)
    action, bare = np.arange(lanes) % 2, make()
    bare.reset()
    CLEANUP.callback(bare.close)
    return partial(next, CLEANUP.enter_context(fb.GymStepper(make(), lambda obs: action))), partial(bare.step, action)


@job(("gymnasium", 2), ("inline", 8))
def async_stepper(peer, lanes):
    """CartPole on 2 workers in lockstep, with their CPU time. Peer: AsyncVectorEnv, or our GymStepper."""
    action = np.arange(lanes) % 2
    options = {"num_envs": lanes, "num_workers": 2, "min_ready": 2, "start_method": "fork"}
    ours = partial(next, CLEANUP.enter_context(fb.AsyncStepper("CartPole-v1", lambda obs: action, **options)))
    if peer == "inline":
        return ours, partial(next, stepper(lanes)), with_workers
    env = gym.vector.AsyncVectorEnv([cartpole] * lanes, context="fork")
    CLEANUP.callback(env.close)
    env.reset()
    return ours, partial(env.step, action), with_workers


@job(1, 8)
def evaluate(lanes):
    """16 episodes of CartPole. Peer: a plain loop, in which finished envs drop out."""
    choose, envs = lambda obs: (obs[:, 2] > 0).long(), [cartpole() for _ in range(lanes)]

    def peer():
        obs, left = {i: env.reset(seed=i)[0] for i, env in enumerate(envs)}, [16 // lanes] * lanes
        totals = [[0.0] for _ in envs]
        while obs:
            for i, action in zip([*obs], choose(torch.from_numpy(np.array([*obs.values()]))).tolist()):
                obs[i], reward, terminated, truncated, _ = envs[i].step(action)
                totals[i][-1] += reward
                if terminated or truncated:
                    left[i] -= 1
                    if left[i]:
                        obs[i], _ = envs[i].reset()
                        totals[i].append(0.0)
                    else:
                        del obs[i]
        return [*itertools.chain(*totals)]

    ours = partial(fb.evaluate, [cartpole() for _ in range(lanes)], choose, 16, seed=0)
    assert abs(ours()["return"].mean() - np.mean(peer())) < 10  # The two play episodes of other seeds.
    return ours, peer


def crowd(agents):
    from pettingzoo import ParallelEnv

    class Crowd(ParallelEnv):
        """An env that costs almost nothing."""

        metadata, possible_agents, spaces = {}, [f"a{i}" for i in range(agents)], (box(8), Discrete(2))
        observation_space, action_space = lambda self, agent: self.spaces[0], lambda self, agent: self.spaces[1]

        def reset(self, seed=None, options=None):
            self.agents, self.age, self.obs = [*self.possible_agents], 0, np.ones(8, np.float32)
            return dict.fromkeys(self.agents, self.obs), {key: {} for key in self.agents}

        def step(self, actions):
            self.age += 1
            results = [dict.fromkeys(self.agents, each) for each in (self.obs, 1.0, self.age == 50, False, {})]
            self.agents = [] if self.age == 50 else self.agents
            return results

    return Crowd()


@job(("spread", 3), ("cheap", 3), ("cheap", 100), ("joint", 100))
def agents(kind, count):
    """One parallel PettingZoo env. Peer: a plain loop that stacks the agents' results into a Ring."""
    from mpe2 import simple_spread_v4

    make = simple_spread_v4.parallel_env if kind == "spread" else partial(crowd, count)
    env, ring, action = make(), Ring(128), np.zeros(count, np.int64)
    obs = np.array([*env.reset(seed=0)[0].values()])

    def peer():
        nonlocal obs
        names = [*env.agents]
        results = env.step(dict(zip(names, action)))[:4]
        following, reward, terminated, truncated = (np.array([each[name] for name in names]) for each in results)
        ring.add(obs=obs, next_obs=following, action=action, reward=reward, terminated=terminated, truncated=truncated)
        obs = following if env.agents else np.array([*env.reset()[0].values()])
        return following

    joint = kind == "joint"
    steps = fb.MultiAgentStepper(make, lambda obs: action[None] if joint else action, seed=0, joint=joint)
    close(next(steps)["next_obs"].reshape(count, -1), peer())
    return partial(next, steps), peer


@job(1, 32)
def turns(games):
    """A random move in each of some tic-tac-toe games. Peer: a plain AEC loop that closes each agent's transition."""
    import pettingzoo

    make, ring = lambda: pettingzoo.make("aec", "classic/tictactoe-v3").unwrapped, Ring(1024)
    envs, pending = [make() for _ in range(games)], [{} for _ in range(games)]

    def choose(mask):
        return (RNG.random(mask.shape) * mask).argmax(1)

    def look(env, waiting):
        while True:
            if not env.agents:
                env.reset()
            obs, reward, terminated, truncated, _ = env.last()
            if before := waiting.pop(env.agent_selection, None):
                ring.add(
                    obs=before[0]["observation"],
                    mask=before[0]["action_mask"],
                    action=before[1],
                    reward=reward,
                    next_obs=obs["observation"],
                    next_mask=obs["action_mask"],
                    terminated=terminated,
                )
            if not (terminated or truncated):
                return obs
            env.step(None)

    def peer():
        seen = [*map(look, envs, pending)]
        for env, waiting, obs, move in zip(envs, pending, seen, choose(np.array([s["action_mask"] for s in seen]))):
            waiting[env.agent_selection] = obs, move
            env.step(move)

    for env in envs:
        env.reset()
    steps = fb.MultiAgentStepper([make() for _ in range(games)], lambda obs: choose(obs["action_mask"].numpy()))
    return consume(steps, 16 * games), repeat(peer, 16)
