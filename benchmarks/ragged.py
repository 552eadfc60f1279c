"""Sampling entity lists, token sequences and text, and the memory that they take."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import ragged_buffer
import torch
from tensordict import TensorDict
from torchrl.data import LazyStackStorage, ListStorage, ReplayBuffer

import fastrl_buffers as fb

from .harness import Table, race

ROWS = {"entities": 50_000, "tokens": 10_000, "missions": 200_000}
RNG = np.random.default_rng(0)


def lengths(count, mean, most):
    return np.clip(RNG.lognormal(np.log(mean) - 0.32, 0.8, count).round(), 1, most).astype(int)


def columns_of(job, scale=1):
    """A list of entries for each key."""
    rows = ROWS[job] * scale
    if job == "entities":
        states = [RNG.random((size, 16), np.float32) for size in lengths(rows + 1, 26, 256)]
        return {"obs": states[:-1], "next_obs": states[1:]}
    if job == "tokens":
        tokens = [RNG.integers(50_000, size=size) for size in lengths(rows, 1100, 8192)]
        log_probs = [-RNG.random(len(each), np.float32) for each in tokens]
        return {"tokens": tokens, "log_probs": log_probs, "is_reply": [each < -0.3 for each in log_probs]}
    return {"mission": [f"put the red ball next to the box in the room {row // 50:05}" for row in range(rows)]}


def filled(columns):
    count = len(next(iter(columns.values())))
    buffer = fb.ReplayBuffer(count, seed=0)
    for start in range(0, count, 16):
        buffer.add({key: fb.Ragged(entries[start : start + 16]) for key, entries in columns.items()})
    return buffer


def our_sample(columns, size):
    buffer = filled(columns)

    def sample():
        batch = buffer.sample(size)
        return batch, [batch[key].tolist() if key == "mission" else batch[key].flat() for key in columns]

    batch, results = sample()
    for entries, result in zip(columns.values(), results):
        chosen = [entries[index] for index in batch["index"].tolist()]
        assert result == chosen if isinstance(result, list) else np.array_equal(result[0], np.concatenate(chosen))
    return sample


def offsets_of(sizes):
    return torch.from_numpy(np.cumsum([0, *sizes]))


def entities():
    columns = columns_of("entities")
    packed = [ragged_buffer.RaggedBufferF32(16) for _ in columns]
    for peer, entries in zip(packed, columns.values()):
        for entry in entries:
            peer.push(entry)

    def with_lists():
        index = RNG.integers(ROWS["entities"], size=256).tolist()
        chosen = [[entries[row] for row in index] for entries in columns.values()]
        return [(torch.from_numpy(np.concatenate(each)), offsets_of(map(len, each))) for each in chosen]

    def with_package():
        index = RNG.integers(ROWS["entities"], size=256)
        chosen = [peer[index] for peer in packed]
        return [(torch.from_numpy(each.as_array()), torch.from_numpy(each.size1().cumsum())) for each in chosen]

    return {"us": our_sample(columns, 256), "a list and np.concatenate": with_lists, "ragged-buffer": with_package}


def tokens():
    columns, peer = columns_of("tokens"), ReplayBuffer(storage=LazyStackStorage(ROWS["tokens"]))
    for row in zip(*columns.values()):
        peer.add(TensorDict(dict(zip(columns, row)), []))

    def with_torchrl():
        batch = peer.sample(64)
        chosen = [batch.get(key, as_list=True) for key in columns]
        return [(torch.cat(each), offsets_of(map(len, each))) for each in chosen]

    return {"us": our_sample(columns, 64), "TorchRL's LazyStackStorage": with_torchrl}


def missions():
    columns, peer = columns_of("missions"), ReplayBuffer(storage=ListStorage(ROWS["missions"]), collate_fn=list)
    peer.extend(columns["mission"])
    return {"us": our_sample(columns, 256), "TorchRL's ListStorage": lambda: peer.sample(256)}


def resident_share(job):
    """The memory that a new process gains by filling a buffer, over the bytes of the values that it was given."""
    columns = columns_of(job, scale=4)
    filled({key: entries[:100] for key, entries in columns.items()})
    before = psutil.Process().memory_info().rss
    buffer = filled(columns)
    gained = psutil.Process().memory_info().rss - before
    assert len(buffer) == 4 * ROWS[job]
    return gained / sum(getattr(entry, "nbytes", len(entry)) for entries in columns.values() for entry in entries)


FLOORS = {
    "a list and np.concatenate": 2.5,
    "ragged-buffer": 0.7,
    "TorchRL's LazyStackStorage": 4,
    "TorchRL's ListStorage": 2,
}


def main() -> None:
    table = Table("Microseconds a sample", ("job", "ours", "peer", "our speed", "floor"))
    for job in (entities, tokens, missions):
        times = race(job())
        for peer in [*times][1:]:
            table.compare(job.__name__, times["us"], peer, times[peer], FLOORS[peer])

    table = Table("Resident bytes over those of the values", ("job", "ratio", "ceiling"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for job, share in zip(ROWS, processes.map(resident_share, ROWS)):
            table.row(job, f"{share:.2f}×", Table.verdict("1.1×", share <= 1.1))
