"""Units, samplers and the other ways to read a buffer, and traces."""

import itertools
from functools import partial

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv

import fastrl_buffers as fb

from .common import GAMMA, RNG, ROWS, DictEnv, Ring, box, close, filled, flat, floats, recorded, repeat, stream, tensors
from .timing import job, measure


@job(("add", 16), ("add", 1024), ("addnoids", 16), ("sample", 16), ("sample", 1024))
def sequences(what, lanes):
    """Sequences(64) across episodes, from interleaved lanes. Peer: a numpy ring `[time, lanes]`."""
    steps = ROWS // lanes
    arrays = stream(lanes, steps, 200)
    buffer = fb.ReplayBuffer(ROWS, unit=fb.Sequences(64, cross_episodes=True))
    if what != "sample":
        (items, rows), ring = recorded(lanes, ids=what == "add"), Ring(steps)
        sides = lambda: buffer.add(next(items)), lambda: ring.add(**next(rows))
        for side in sides:  # A first lap takes the page faults.
            repeat(side, steps)()
        return sides
    buffer.add(columns := flat(arrays))

    def peer():
        rows = RNG.integers((steps - 64) * lanes, size=(16, 1)) + np.arange(64) * lanes
        return tensors({key: column.take(rows, 0) for key, column in columns.items()})

    return partial(buffer.sample, 16), peer


@job(20, 1000)
def episodes(length):
    """32 whole episodes, of 8 interleaved lanes. Peer: PyMARL's buffer `[episodes, longest]`."""
    buffer = fb.ReplayBuffer(ROWS, unit=fb.Episodes())
    buffer.add(columns := flat(stream(8, ROWS // 8, length)))
    columns["mask"] = np.ones(ROWS, bool)
    columns = {key: value.reshape(-1, length, *value.shape[1:]) for key, value in columns.items()}

    def peer():
        chosen = RNG.integers(ROWS // length, size=32)
        return tensors({key: column.take(chosen, 0) for key, column in columns.items()})

    return partial(buffer.sample, 32), peer


@job((50, 10_000), (50, ROWS), (1000, 10_000), (1000, ROWS))
def hindsight(length, rows):
    """Sample 256, from 4 lanes. Peer: SB3's HerReplayBuffer, whose arrays are filled directly."""

    class Goals(DictEnv):
        def compute_reward(self, achieved, desired, info):
            return -(np.linalg.norm(achieved - desired, axis=1) > 0.5).astype(np.float32)

    sizes, arrays = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}, flat(stream(4, rows // 4, length))
    obs = {key: floats(rows, size) for key, size in sizes.items()}
    unit = fb.Hindsight(lambda achieved, desired, info: -((achieved - desired).norm(dim=1) > 0.5).float())
    buffer, space = fb.ReplayBuffer(rows, unit=unit), Dict({key: box(size) for key, size in sizes.items()})
    buffer.add(arrays | {"obs": obs, "next_obs": obs})
    peer = HerReplayBuffer(rows, space, box(6), DummyVecEnv([partial(Goals, 1)]), "cpu")
    peer.ep_length[:], peer.ep_start[:, 0], peer.full = length, np.arange(rows) // length * length, True
    for key, value in obs.items():
        peer.observations[key][:, 0] = peer.next_observations[key][:, 0] = value
    return partial(buffer.sample, 256), partial(peer.sample, 256)


@job("uniform", "prioritized")
def mixer(kind):
    """256 rows from two buffers. Peer: two numpy gathers and their concatenation; or two of cpprb's, with updates."""
    pairs = [filled(sampler=fb.Prioritized() if kind == "prioritized" else None) for _ in range(2)]
    ours, errors = fb.Mixer([buffer for buffer, _ in pairs], [1, 1]), np.abs(floats(256))

    def joined(parts):
        return tensors({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})

    if kind == "uniform":

        def draw(columns, rows):
            return {key: column.take(rows, 0) for key, column in columns.items()}

        return partial(ours.sample, 256), lambda: joined(
            [draw(each, RNG.integers(ROWS, size=128)) for _, each in pairs]
        )
    fields = {key: {"shape": value.shape[1:] or 1, "dtype": value.dtype} for key, value in pairs[0][1].items()}
    theirs = [cpprb.PrioritizedReplayBuffer(ROWS, fields) for _ in pairs]
    for buffer, (_, columns) in zip(theirs, pairs):
        buffer.add(**columns)

    def peer():
        joined(parts := [buffer.sample(128) for buffer in theirs])
        for buffer, part in zip(theirs, parts):
            buffer.update_priorities(part["indexes"], errors[:128])

    return lambda: ours.update_priority(ours.sample(256)["index"], errors), peer


@job("rows", "sequences")
def update(kind):
    """Overwrites one key of 256 rows, or of 16 sequences of 64. Peer: a numpy assignment."""
    buffer, columns = filled(unit=fb.Sequences(64) if kind == "sequences" else None)
    index = buffer.sample(256 if kind == "rows" else 16)["index"]
    values = torch.ones(*index.shape, 17)
    buffer.update(index, {"obs": values})
    close(buffer.read(index)["obs"], values)
    return partial(buffer.update, index, {"obs": values}), lambda: columns["obs"].__setitem__(
        index.numpy(), values.numpy()
    )


@job("read", "keys", "numpy", "small", "nstep", "distinct")
def sample(kind):
    """Other ways to get 256 rows, or 32. Peer: numpy's take, or SB3's NStepReplayBuffer."""
    options = {"nstep": {"unit": fb.NStep(3)}, "distinct": {"sampler": fb.Uniform(replacement=False)}}.get(kind, {})
    (buffer, columns), count, index = filled(**options), 32 if kind == "small" else 256, torch.randint(ROWS, (256,))
    if kind == "nstep":
        theirs = sb3.NStepReplayBuffer(ROWS, box(17), box(6), "cpu", n_envs=8, n_steps=3)
        theirs.full = True
        return partial(buffer.sample, 256), partial(theirs.sample, 256)
    keys = ["obs", "action"] if kind == "keys" else [*columns]
    draws = {"read": index.numpy, "distinct": partial(RNG.choice, ROWS, count, replace=False)}
    draw, wrap = draws.get(kind, partial(RNG.integers, ROWS, size=count)), dict if kind == "numpy" else tensors
    calls = {
        "read": partial(buffer.read, index),
        "keys": partial(buffer.sample, 256, keys),
        "numpy": partial(buffer.sample_numpy, 256),
    }

    def peer():
        rows = draw()
        return wrap({key: columns[key].take(rows, 0) for key in keys})

    return calls.get(kind, partial(buffer.sample, count)), peer


@job(
    *itertools.product(("vtrace", "retrace", "lambda"), (16, 1024), (32,)), ("vtrace", 128, 4096), ("lambda", 16, 1024)
)
def traces(kind, steps, lanes):
    """Peer: TorchRL's, in the faster of its forms; it has no Retrace, so that is a torch loop. Lambda runs backward."""
    from torchrl.objectives.value import functional as rl

    reward, value, following, log_ratio = torch.randn(4, steps, lanes)
    done, never = torch.rand(steps, lanes) < 0.02, torch.zeros(steps, lanes, dtype=torch.bool)
    following[:-1] = value[1:]

    def theirs(*inputs):
        return [each.T[..., None].contiguous() for each in inputs]

    if kind == "vtrace":
        ours = partial(fb.vtrace, reward, value, following, done, never, log_ratio)
        peer = partial(
            rl.vtrace_advantage_estimate, GAMMA, *theirs(log_ratio, 0 * reward, value, following, reward, done)
        )
        close(ours()[1], peer()[1][..., 0].T)
    elif kind == "retrace":
        ours = partial(fb.retrace, reward, value, following, done, never, log_ratio)

        def peer():
            error, decay = (
                reward + GAMMA * following * ~done - value,
                GAMMA * ~done[:-1] * log_ratio[1:].exp().clamp(max=1),
            )
            for t in reversed(range(steps - 1)):
                error[t].addcmul_(decay[t], error[t + 1])
            return value + error

        close(ours(), peer())
    else:
        discount, inputs = GAMMA * ~done, theirs(following, reward, done)
        reward, _ = reward.clone().requires_grad_(), inputs[1].requires_grad_()
        forms = [
            partial(f, GAMMA, 0.95, *inputs) for f in (rl.td_lambda_return_estimate, rl.vec_td_lambda_return_estimate)
        ]
        close(fb.lambda_returns(reward, following, discount).detach(), forms[0]().detach()[..., 0].T)
        ours, forms = (
            lambda: fb.lambda_returns(reward, following, discount).sum().backward(),
            [lambda f=f: f().sum().backward() for f in forms],
        )
        peer = forms[1] if steps > 16 or measure(*forms)[0] < 1 else forms[0]
    return ours, peer
