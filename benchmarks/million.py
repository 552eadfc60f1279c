"""A million real Atari steps in one compressed buffer, and that buffer beside the peers that also save memory."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cpprb
import numpy as np
import torch
from torchrl import data as torchrl

import fastrl_buffers as fb

from .compression import BATCH, atari, play
from .footprint import resident
from .harness import Table, race

GAME = "MsPacman"  # Its frames compress about as well as the median game's.
CAPACITY, STEPS = 1_000_000, 1_250_000
PEER_ROWS, PIECE = 100_000, 200  # cpprb would take 7 GB for a million.
KEYS = ("obs", "next_obs", "action", "reward", "terminated")
BUFFERS = ("ours, compress", "ours, optimize_memory", "cpprb, stack_compress", "TorchRL, CompressedListStorage")


def million() -> None:
    table = Table(f"{STEPS:,} steps of {GAME} as 3-step rows, capacity {CAPACITY:,}", ("measure", "result", "ceiling"))
    buffer = fb.ReplayBuffer(CAPACITY, compress=True, seed=0)
    memory, _ = play(GAME, buffer, STEPS)
    assert len(buffer) == CAPACITY
    table.row("resident memory, MB", f"{memory / 1e6:,.0f}", Table.verdict("1,000", memory <= 1e9))
    table.row("nbytes, MB", f"{buffer.nbytes / 1e6:,.0f}", "")
    table.row("sample 32, µs", f"{race({'us': partial(buffer.sample, BATCH)})['us']:,.0f}", "")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        fb.save(buffer, folder)
        saved = time.perf_counter()
        loaded = fb.open_buffer(folder)
        table.row("save and load, s", f"{saved - start:.1f}, {time.perf_counter() - saved:.1f}", "")
        table.row("checkpoint, MB", f"{sum(file.stat().st_size for file in Path(folder).rglob('*.*')) / 1e6:,.0f}", "")
    assert (loaded[::499] == buffer[::499]).all()


def lanes_in_turn(source: fb.ReplayBuffer):
    """The source's rows in short runs of one episode, as cpprb needs them, and whether each ends it."""
    ids = source.read(source.indices, ["env_id", "episode_id"])
    episode = ids["env_id"] * 1_000_000 + ids["episode_id"]
    for number in episode.unique():
        pieces = ids["index"][episode == number].split(PIECE)
        for piece in pieces:
            yield source.read(piece, KEYS).exclude("index"), piece is pieces[-1]


def add_to_cpprb(buffer: cpprb.ReplayBuffer, rows, is_last: bool) -> None:
    arrays = {key: leaf.numpy() for key, leaf in rows.items()}
    for row in range(len(rows)):  # Its stack compression takes a step at a time, with the stack as the last axis.
        stacks = {key: np.moveaxis(arrays[key][row], 0, -1) for key in ("obs", "next_obs")}
        buffer.add(**{key: array[row] for key, array in arrays.items()} | stacks)
    if is_last:
        buffer.on_episode_end()


def empty_buffer(name: str, capacity: int):
    """Returns one of `BUFFERS`, and a function that adds rows to it."""
    if name.startswith("cpprb"):
        fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "action": {"dtype": np.int64}, "reward": {}}
        fields["terminated"] = {"dtype": np.bool_}
        stacked = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")
        return stacked, partial(add_to_cpprb, stacked)
    if name.startswith("TorchRL"):
        zipped = torchrl.ReplayBuffer(storage=torchrl.CompressedListStorage(capacity))
        return zipped, lambda rows, is_last: zipped.extend(rows)
    ours = fb.ReplayBuffer(capacity, **{name.removeprefix("ours, "): True})
    return ours, lambda rows, is_last: ours.add(rows)


def filled(name: str, source: fb.ReplayBuffer):
    buffer, add = empty_buffer(name, len(source))
    for rows, is_last in lanes_in_turn(source):
        add(rows, is_last)
    return buffer


def bytes_a_row(name: str, folder: str) -> float:
    """Call it in a new process, whose heap no other buffer has used."""
    source = fb.open_buffer(folder)
    empty_buffer(name, PIECE)[1](*next(lanes_in_turn(source)))  # It loads libraries and kernels.
    before = resident()
    buffer = filled(name, source)
    memory = resident() - before
    del buffer
    return memory / len(source)


def beside_peers() -> None:
    source = fb.ReplayBuffer(PEER_ROWS, compress=True)
    fb.fill(fb.GymStepper(atari(GAME), seed=0, max_steps=PEER_ROWS - 8), source, progress=False)
    count = len(source)
    with tempfile.TemporaryDirectory() as folder:
        fb.save(source, folder)
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            memory = dict(zip(BUFFERS, pool.map(partial(bytes_a_row, folder=folder), BUFFERS)))
    ours, pooled, stacked, zipped = (filled(name, source) for name in BUFFERS)

    places = np.arange(0, count, 997)
    wanted = ours[torch.from_numpy(places)]
    for key in ("obs", "next_obs"):
        assert torch.equal(pooled[torch.from_numpy(places)][key], wanted[key])
        assert np.array_equal(np.moveaxis(stacked._encode_sample(places)[key], -1, 1), wanted[key])  # noqa: SLF001
        assert torch.equal(torch.stack([zipped[int(place)][key] for place in places]), wanted[key])

    times = race({name: partial(each.sample, BATCH) for name, each in zip(BUFFERS, (ours, pooled, stacked, zipped))})
    table = Table(f"{count:,} single steps of {GAME}", ("buffer", "resident bytes a row", "sample 32, µs", "over ours"))
    for name, microseconds in times.items():
        table.row(
            name, f"{memory[name]:,.0f}", f"{microseconds:,.0f}", f"{microseconds / times['ours, compress']:.2f}×"
        )


def main() -> None:
    million()
    beside_peers()
