"""Stages by themselves, on recorded steps. The peers get the same steps as numpy arrays."""

import collections
import itertools
from functools import partial

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import fastrl_buffers as fb

from .common import (
    GAMMA,
    RNG,
    Ring,
    as_steps,
    cartpole,
    close,
    consume,
    flat,
    floats,
    recorded,
    repeat,
    stream,
    tensors,
)
from .graphs import with_all_actions
from .timing import job


@job(("custom", 1), ("custom", 8), ("custom", 1024), ("default", 8), ("default", 1024))
def merge(kind, lanes):
    """StepMerger alone, with the docs' custom merge. Peer: a deque of the last 3 steps, vectorised over lanes."""
    items, steps = recorded(lanes)
    merger, window = (
        fb.StepMerger(items, 3, **{"merge": with_all_actions} if kind == "custom" else {}),
        collections.deque(maxlen=3),
    )

    def peer():
        window.append(next(steps))
        first = window[0]
        reward, following, ended = first["reward"].copy(), first["next_obs"].copy(), first["terminated"].copy()
        discount = np.full(lanes, GAMMA, np.float32)
        for step in itertools.islice(window, 1, None):
            goes_on = ~ended
            reward += goes_on * discount * step["reward"]
            np.copyto(following, step["next_obs"], where=goes_on[:, None])
            discount[goes_on] *= GAMMA
            ended |= step["terminated"]
        rows = {"obs": first["obs"].copy(), "action": first["action"].copy(), "next_obs": following, "reward": reward}
        if kind == "custom":
            rows["actions"] = np.stack([step["action"] for step in window], 1)
        return tensors(rows | {"discount": discount * ~ended, "terminated": ended})

    if lanes == 1:
        peer(), peer()
        close(next(merger)["reward"], peer()["reward"])
    return partial(next, merger), peer


@job(8, 1024)
def nan_guard(lanes):
    """Peer: np.isfinite of the four float keys, as VecCheckNan."""
    items, steps = recorded(lanes)

    def peer():
        step = next(steps)
        assert all(np.isfinite(step[key]).all() for key in ("obs", "next_obs", "action", "reward"))

    return partial(next, fb.NanGuard(items)), peer


@job(8, 1024)
def interleave(lanes):
    """Peer: a generator that renumbers `env_id` in a shallow copy of each TensorDict."""
    (first, _), (second, _) = recorded(lanes), recorded(lanes)
    peer = (item.clone(False).set("env_id", item["env_id"] * 2 + 1) for item in recorded(lanes)[0])
    return partial(next, fb.Interleave([first, second])), partial(next, peer)


@job(8, 1024)
def frame_skip(lanes):
    """48 steps through FrameSkip(4). Peer: running sums for each lane, in numpy."""
    items, steps = recorded(lanes, 48)
    obs, action, total, held = floats(lanes, 17), floats(lanes, 6), np.zeros(lanes, np.float32), np.zeros(lanes, int)

    def peer():
        step = next(steps)
        new = (held == 0).nonzero()[0]
        obs[new], action[new], total[new] = step["obs"][new], step["action"][new], 0
        np.add(total, step["reward"], total), np.add(held, 1, held)
        full = ((held == 4) | step["terminated"] | step["truncated"]).nonzero()[0]
        if len(full):
            held[full] = 0
            last = {key: step[key][full] for key in ("next_obs", "terminated", "truncated", "env_id")}
            return tensors(last | {"obs": obs[full], "action": action[full], "reward": total[full]})

    return consume(fb.FrameSkip(items, 4), 12 * lanes), repeat(peer, 48)


@job(8, 1024)
def returns(lanes):
    """50 steps through Returns. Peer: a ring `[time, lanes]`, and scipy's lfilter at each episode's end."""
    from scipy.signal import lfilter

    items, steps = recorded(lanes)
    ring, starts = Ring(64), np.zeros(lanes, int)

    def peer():
        step = next(steps)
        ring.add(**step)
        for lane in (step["terminated"] | step["truncated"]).nonzero()[0]:
            at, starts[lane] = np.arange(starts[lane], ring.count) % 64, ring.count
            episode = {key: column[at, lane] for key, column in ring.columns.items()}
            episode["return_to_go"] = lfilter([1], [1, -GAMMA], episode["reward"][::-1])[::-1].astype(np.float32)
            episode["episode_return"] = np.full(len(at), episode["reward"].sum())
            tensors(episode)

    return consume(fb.Returns(items), 50 * lanes), repeat(peer, 50)


@job(8, 1024)
def unroller(lanes):
    """Unrolls of 20. Peer: np.stack of 20 steps."""
    items, steps = recorded(lanes)

    def peer():
        window = [next(steps) for _ in range(20)]
        return tensors({key: np.stack([step[key] for step in window], 1) for key in window[0]})

    pipe = fb.Unroller(items, 20)
    close(next(pipe)["obs"], peer()["obs"])
    return partial(next, pipe), peer


@job(1, 8, 1024)
def scale_rewards(lanes):
    """Peer: the reward half of SB3's VecNormalize."""
    items, steps = recorded(lanes)
    pipe, norm = fb.ScaleRewards(items), VecNormalize(DummyVecEnv([cartpole]), norm_obs=False)
    norm.returns = np.zeros(lanes)

    def peer():
        step = next(steps)
        norm._update_reward(step["reward"])  # noqa: SLF001
        reward = norm.normalize_reward(step["reward"])
        norm.returns[step["terminated"]] = 0
        return reward

    for _ in range(60):
        close(next(pipe)["reward"], peer())
    return partial(next, pipe), peer


@job(*itertools.product(("call", "update"), (1, 8, 4096)))
def normalizer(what, rows):
    """Peer: the observation half of SB3's VecNormalize."""
    obs, ours, stats = floats(rows, 17), fb.Normalizer((17,)), RunningMeanStd(1e-9, (17,))
    norm, tensor, seen = VecNormalize(DummyVecEnv([cartpole])), torch.from_numpy(obs), floats(100, 17)
    norm.obs_rms = stats
    ours.update(seen), stats.update(seen)
    close(ours(tensor), norm.normalize_obs(obs))
    if what == "call":
        return partial(ours, tensor), lambda: torch.from_numpy(norm.normalize_obs(obs))
    return partial(ours.update, tensor), partial(stats.update, obs)


@job(1, 8)
def normalized_steps(lanes):
    """CartPole with both statistics updated at each step, as in SAC or TD3. Peer: VecNormalize."""
    norm, action = fb.Normalizer((4,)), np.arange(lanes) % 2
    steps = fb.GymStepper("CartPole-v1", lambda obs: (norm(obs), action)[1], num_envs=lanes)
    env = VecNormalize(DummyVecEnv([cartpole] * lanes))
    env.reset()
    return partial(next, fb.UpdateNormalizer(fb.ScaleRewards(steps), norm)), partial(env.step, action)


@job(("rows", 8), ("sequences", 8), ("sequences", 512))
def minibatcher(kind, lanes):
    """4 epochs of a rollout of 128 steps: rows in 64s, or padded sequences of 16 in 4 batches. Peer: indexing."""
    arrays = flat(stream(lanes, 128, 50))
    rollout, columns = as_steps(arrays), tensors(arrays)

    def sequences():
        order = np.argsort(arrays["env_id"], kind="stable")
        starts = np.flatnonzero(arrays["step_id"][order] % 16 == 0)
        spans = np.diff(starts, append=len(order))[:, None]
        rows, mask = order[starts[:, None] + np.minimum(np.arange(16), spans - 1)], np.arange(16) < spans
        for _ in range(4):
            for chosen in np.array_split(RNG.permutation(len(rows)), 4):
                batch = {key: value.take(rows[chosen], 0) for key, value in arrays.items()} | {"mask": mask[chosen]}
                batch["reward"] *= batch["mask"]
                yield tensors(batch)

    def rows():
        for _ in range(4):
            for chosen in torch.randperm(len(rollout)).split(64):
                yield {key: value.index_select(0, chosen) for key, value in columns.items()}

    options = {"batch_size": 64} if kind == "rows" else {"num_batches": 4, "sequence_length": 16}
    pipe, peer = fb.Minibatcher(itertools.repeat(rollout), epochs=4, **options), rows if kind == "rows" else sequences
    shapes = [batch["obs"].shape for batch in peer()]
    assert sum(len(next(pipe)) for _ in shapes) == sum(shape[0] for shape in shapes)
    return repeat(partial(next, pipe), len(shapes)), lambda: collections.deque(peer(), 0)
