"""Adding to and sampling from a million rows. Each library takes and gives rows in its own format."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb
import flashbax as fbx
import gymnasium as gym
import jax
import numpy as np
import tianshou.data as ts
import torch
import torchrl.data as rl
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict

import fastrl_buffers as fb

from ..harness import Jobs, fastest
from ..rows import BATCH, CAPACITY, EPISODE, check_sample, episodes, filled

OBS, ACTION = gym.spaces.Box(-np.inf, np.inf, (17,)), gym.spaces.Box(-1, 1, (6,))
LENGTH, SEQUENCES = 64, 16
TIANSHOU = {"action": "act", "reward": "rew", "next_obs": "obs_next"}

jax.config.update("jax_cpu_enable_async_dispatch", False)  # It works on the caller's thread, which is faster here.


def filled_cpprb(rows: dict[str, np.ndarray], kind: type = cpprb.ReplayBuffer, **options: Any) -> Any:
    buffer = kind(CAPACITY, {key: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for key, a in rows.items()}, **options)
    buffer.add(**rows)
    return buffer


def filled_torchrl(rows: dict[str, np.ndarray], **options: Any) -> Any:
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(CAPACITY), **options)
    buffer.extend(TensorDict(rows, [CAPACITY]))
    return buffer


def sb3_add(buffer: sb3.ReplayBuffer, rows: dict[str, np.ndarray], start: int) -> Callable[[], None]:
    columns = [rows[key][start : start + 16] for key in ("obs", "next_obs", "action", "reward", "terminated")]
    return partial(buffer.add, *columns, [{}] * 16)


def to_tianshou(rows: dict[str, np.ndarray]) -> ts.Batch:
    return ts.Batch(
        {TIANSHOU.get(key, key): column.copy() for key, column in rows.items()}, done=rows["terminated"].copy()
    )


def from_tianshou(batch: ts.Batch) -> dict[str, np.ndarray]:
    return {key: batch[TIANSHOU.get(key, key)] for key in ("obs", "terminated", *TIANSHOU)}


def filled_tianshou(rows: dict[str, np.ndarray]) -> ts.ReplayBuffer:
    batch = to_tianshou(rows)
    return ts.ReplayBuffer.from_data(
        *(batch[key] for key in ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next"))
    )


class Flashbax:
    """A flashbax buffer with its state and its random key. Each method is compiled, and changes the state in place."""

    def __init__(self, buffer: Any, row: dict[str, np.ndarray], rows: dict[str, np.ndarray]) -> None:
        def sample(state: Any, key: Any) -> Any:
            key, now = jax.random.split(key)
            return key, buffer.sample(state, now)

        self._add, self._sample = jax.jit(buffer.add, donate_argnums=0), jax.jit(sample)
        self._set = jax.jit(lambda *given: buffer.set_priorities(*given), donate_argnums=0)
        self.state, self._key = buffer.init(row), jax.random.PRNGKey(0)
        self.add(rows)

    def add(self, rows: Any) -> None:
        self.state = self._add(self.state, rows)

    def sample(self) -> Any:
        self._key, batch = self._sample(self.state, self._key)
        return batch

    def set_priorities(self, index: Any, error: Any) -> None:
        self.state = self._set(self.state, index, error)


def first(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: column[0] for key, column in rows.items()}


def plain_take(rows: dict[str, np.ndarray], count: int, length: int = 1) -> Callable[[], Any]:
    """Returns one numpy call that copies the bytes of `count` runs of `length` rows, from places drawn beforehand."""
    table = np.ones((CAPACITY // length, length * sum(column[0].nbytes for column in rows.values())), np.uint8)
    places = itertools.cycle(list(np.random.default_rng(0).integers(len(table), size=(4096, count))))
    return lambda: table.take(next(places), 0)


def uniform(rows: dict[str, np.ndarray]) -> tuple[Jobs, Jobs]:
    """Returns jobs that sample 256 rows, and jobs that add 16."""
    ours, cpp, torchrl, tianshou = filled(rows), filled_cpprb(rows), filled_torchrl(rows), filled_tianshou(rows)
    baselines = sb3.ReplayBuffer(CAPACITY, OBS, ACTION, "cpu", n_envs=16)
    for start in range(0, CAPACITY, 16):
        sb3_add(baselines, rows, start)()
    flashbax = Flashbax(fbx.make_item_buffer(CAPACITY, 1, BATCH, add_batches=True), first(rows), rows)
    buffers = {"us": ours, "cpprb": cpp, "SB3": baselines, "TorchRL": torchrl, "Tianshou": tianshou}
    samples: Jobs = {name: partial(buffer.sample, BATCH) for name, buffer in buffers.items()}
    for name, job in samples.items():
        check_sample(rows, from_tianshou(job()[0]) if name == "Tianshou" else job())
    check_sample(rows, flashbax.sample().experience)
    samples |= {"flashbax": flashbax.sample, "limit": plain_take(rows, BATCH)}

    arrays, vector = {key: column[100:116] for key, column in rows.items()}, ts.VectorReplayBuffer(CAPACITY, 16)
    adds: Jobs = {
        "us": partial(ours.add, TensorDict(arrays, [16])),
        "cpprb": partial(cpp.add, **arrays),
        "SB3": sb3_add(baselines, rows, 100),
        "TorchRL": partial(torchrl.extend, TensorDict(arrays, [16])),
        "Tianshou": partial(vector.add, to_tianshou(arrays)),
        "flashbax": partial(flashbax.add, jax.device_put(arrays)),
    }
    for job in adds.values():
        job()
    of_sb3 = (
        baselines.observations,
        baselines.actions,
        baselines.next_observations,
        baselines.dones,
        baselines.rewards,
    )
    for added in (
        ours[-16:],
        {key: column[:16] for key, column in cpp.get_all_transitions().items()},
        tuple(column[0] for column in of_sb3),
        torchrl[:16],
        from_tianshou(vector[:]),
        {key: column[0, :16] for key, column in flashbax.state.experience.items()},
    ):
        assert check_sample(rows, added, 16).tolist() == list(range(100, 116))
    table = np.ones((CAPACITY // 16, sum(column.nbytes for column in arrays.values())), np.uint8)
    block, places = table[0].copy(), itertools.cycle(range(len(table)))
    return samples, adds | {"limit": lambda: table.__setitem__(next(places), block)}


def prioritized(rows: dict[str, np.ndarray]) -> Jobs:
    """Returns jobs that sample 256 rows and update their priorities. flashbax leaves the weights to its caller."""
    ours, tianshou = filled(rows, fb.Prioritized(0.6, 0.4, 1e-6)), ts.PrioritizedReplayBuffer(CAPACITY, 0.6, 0.4)
    cpp = filled_cpprb(rows, cpprb.PrioritizedReplayBuffer, alpha=0.6, eps=1e-6)
    flashbax = Flashbax(fbx.make_prioritised_item_buffer(CAPACITY, 1, BATCH, add_batches=True), first(rows), rows)
    tianshou.update(filled_tianshou(rows))
    errors = np.random.default_rng(1).random(CAPACITY, np.float32) + 0.01
    for update in (ours.update_priority, cpp.update_priorities, tianshou.update_weight, flashbax.set_priorities):
        update(np.arange(CAPACITY), errors)
    us, them, (third, _) = ours.sample(51_200), cpp.sample(51_200, beta=0.4), tianshou.sample(51_200)
    fourth = jax.tree.map(lambda *parts: np.concatenate(parts), *(flashbax.sample() for _ in range(51_200 // BATCH)))
    sound = np.flatnonzero(fourth.probabilities)  # Its float32 tree now and then leads to a row of probability 0.
    assert len(sound) > 51_000
    fourth = jax.tree.map(lambda column: column[sound], fourth)
    for batch, weights in (
        (us, us["weight"].numpy()),
        (them, them["weights"]),
        (from_tianshou(third), third.weight),
        (fourth.experience, fourth.probabilities**-0.4),
    ):
        drawn = errors[check_sample(rows, batch, len(weights))]
        np.testing.assert_allclose(drawn.mean(), np.average(errors, weights=errors**0.6), rtol=0.01)
        np.testing.assert_allclose(weights / weights.max(), (drawn.min() / drawn) ** (0.6 * 0.4), rtol=1e-3)

    array, tensor, of_jax = errors[:BATCH], torch.from_numpy(errors[:BATCH]), jax.device_put(errors[:BATCH])
    jobs: Jobs = {
        "us": lambda: ours.update_priority(ours.sample(BATCH)["index"], tensor),
        "cpprb": lambda: cpp.update_priorities(cpp.sample(BATCH, beta=0.4)["indexes"], array),
        "Tianshou": lambda: tianshou.update_weight(tianshou.sample(BATCH)[1], array),
        "flashbax": lambda: flashbax.set_priorities(flashbax.sample().indices, of_jax),
        "limit": plain_take(rows, BATCH),
    }
    try:
        torchrl = filled_torchrl(rows, sampler=rl.PrioritizedSampler(CAPACITY, 0.6, 0.4, 1e-6))
        torchrl.update_priority(torch.arange(CAPACITY), torch.from_numpy(errors))
        check_sample(rows, torchrl.sample(BATCH))
        jobs["TorchRL"] = lambda: torchrl.update_priority(torchrl.sample(BATCH)["index"], tensor)
    except (ImportError, NameError, RuntimeError) as error:
        print(f"TorchRL's prioritized buffer is not run: {str(error).splitlines()[0][:100]}")
    return jobs


def add_and_sample(
    add: Callable[[Any], Any], sample: Callable[[], Any], form: Any = None, crosses: bool = False
) -> Callable[[], Any]:
    steps = itertools.cycle([form(step) if form else step for step in episodes(EPISODE).split(1)])

    def job() -> Any:
        add(next(steps))
        return sample()

    for _ in range(20):
        rises = np.diff(np.asarray(job()["reward"]).reshape(SEQUENCES, LENGTH))
        assert ((rises % EPISODE if crosses else rises) == 1).all()
    return job


def our_sequences(capacity: int, rows: TensorDict, crosses: bool = False) -> Callable[[], Any]:
    buffer = fb.ReplayBuffer(capacity, unit=fb.Sequences(LENGTH, cross_episodes=crosses), seed=0)
    while len(buffer) < capacity:
        buffer.add(rows)
    return add_and_sample(buffer.add, partial(buffer.sample, SEQUENCES), crosses=crosses)


def sequences() -> tuple[Jobs, Jobs]:
    """Returns jobs that sample sequences within episodes, as TorchRL does, and across them, as flashbax does.

    TorchRL has two ways to find the episodes, and uses the faster one.
    """
    rows, ways = episodes(CAPACITY), []
    for way in ({"end_key": "terminated"}, {"traj_key": "episode_id"}):
        sampler = rl.SliceSampler(slice_len=LENGTH, truncated_key=None, **way)
        buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(CAPACITY), sampler=sampler)
        buffer.extend(rows)
        ways.append(add_and_sample(buffer.extend, partial(buffer.sample, SEQUENCES * LENGTH)))
    arrays = rows.numpy()
    flashbax = Flashbax(
        fbx.make_trajectory_buffer(1, SEQUENCES, LENGTH, 1, LENGTH, max_length_time_axis=CAPACITY),
        jax.device_put(first(arrays)),
        rows[None].numpy(),
    )
    theirs = add_and_sample(
        flashbax.add, lambda: flashbax.sample().experience, lambda step: jax.device_put(step[None].numpy()), True
    )
    limit = plain_take(arrays, SEQUENCES, LENGTH)
    return (
        {"us": our_sequences(CAPACITY, rows), "TorchRL": fastest(ways), "limit": limit},
        {"us": our_sequences(CAPACITY, rows, True), "flashbax": theirs, "limit": limit},
    )
