"""Saving and loading a buffer of 2 GB, beside plain file I/O and the peers."""

import gc
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchrl.data as rl
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from tensordict import TensorDict

import fastrl_buffers as fb

from .footprint import resident
from .harness import Table
from .peers.buffers import ACTION, OBS
from .rows import make_rows

WIDTH = sum(column.nbytes for column in make_rows(1).values())
ROWS = 2 * 10**9 // WIDTH // 100 * 100
ROUNDS = 11
PART = 100  # Each incremental save follows this fraction of new rows: one in a hundred.
INCREMENTAL_FLOORS = {"uniform": {"SB3": 33, "TorchRL": 20}, "prioritized": {"SB3": 8, "TorchRL": 3.6}}


def seconds(job: Callable[[], Any]) -> float:
    """Times one call.

    First it flushes pending writes, and touches free memory that a virtual machine may have handed back to its host.
    """
    gc.collect()
    os.sync()
    np.ones(3 * ROWS * WIDTH // 2, np.uint8)
    start = time.perf_counter()
    result = job()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def peak_rise(job: Callable[[], Any]) -> float:
    """Returns the bytes by which a job raises peak memory. Linux lets a process reset its high-water mark."""
    resident()  # It hands freed memory back.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    job()
    return peak_memory() - before


def peak_memory() -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


def write_plainly(data: np.ndarray, file: Path) -> None:
    with file.open("wb") as stream:
        stream.write(data.data)
        os.fsync(stream.fileno())


def compare(table: Table, job: str, rounds: list[tuple[float, float]], name: str, floor: float) -> None:
    ours = 1000 * statistics.median(us for us, _ in rounds)
    table.compare(job, ours, name, ours * statistics.median(them / us for us, them in rounds), floor)


def beside_plain_files(table: Table, folder: Path, name: str, buffer: fb.ReplayBuffer) -> tuple[float, float]:
    """Returns the memory that a save and a load need beyond the buffer, as a share of it."""
    fb.save(buffer, folder / "ours")
    data = np.concatenate([np.fromfile(file, np.uint8) for file in folder.glob("ours/data/*")])
    saves, loads = [], []
    for _ in range(ROUNDS):
        shutil.rmtree(folder / "ours")
        (folder / "plain").unlink(missing_ok=True)
        saves += [
            (seconds(lambda: fb.save(buffer, folder / "ours")), seconds(lambda: write_plainly(data, folder / "plain")))
        ]
        loads += [
            (seconds(lambda: fb.open_buffer(folder / "ours")), seconds(lambda: np.fromfile(folder / "plain", np.uint8)))
        ]
    compare(table, f"first save, {name}", saves, "write and fsync", 0.8)
    compare(table, f"load, {name}", loads, "read", 1 / 1.5)

    shutil.rmtree(folder / "ours")
    saving, kept = peak_rise(lambda: fb.save(buffer, folder / "ours")), []
    before, loading = resident(), peak_rise(lambda: kept.append(fb.open_buffer(folder / "ours")))
    held = resident() - before
    assert (kept[0][::997] == buffer[::997]).all()
    return saving / data.nbytes, (loading - held) / data.nbytes


def beside_peers(table: Table, folder: Path, name: str, buffer: fb.ReplayBuffer) -> None:
    """Times a save after 1% new rows. The peers write everything again, and unlike us do not sync it to the disk."""
    part, rows = make_rows(ROWS // PART), buffer[:].numpy()
    torchrl = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(ROWS))
    torchrl.extend(TensorDict(rows, [ROWS]))
    baselines = sb3.ReplayBuffer(ROWS, OBS, ACTION, "cpu", handle_timeout_termination=False)
    arrays = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
    for key, attribute in (arrays | {"terminated": "dones"}).items():
        getattr(baselines, attribute)[:, 0] = rows[key]
    del rows
    jobs = {"SB3": lambda: save_to_pkl(folder / "sb3.pkl", baselines), "TorchRL": lambda: torchrl.dumps(folder / "rl")}
    for job in jobs.values():
        job()
    assert np.array_equal(load_from_pkl(folder / "sb3.pkl").rewards[:, 0], buffer[:]["reward"])
    rounds: dict[str, list[tuple[float, float]]] = {peer: [] for peer in jobs}
    for _ in range(ROUNDS):
        part["reward"] += 1
        buffer.add(part)
        for _ in range(len(part["reward"]) // 256 // 8):  # A learner's updates in that time.
            buffer.update_priority(buffer.sample(256)["index"], torch.rand(256))
        ours = seconds(lambda: fb.save(buffer, folder / "ours"))
        for peer, job in jobs.items():
            rounds[peer].append((ours, seconds(job)))
    assert (fb.open_buffer(folder / "ours")[::997] == buffer[::997]).all()
    for peer in jobs:
        compare(table, f"save after 1% new rows, {name}", rounds[peer], peer, INCREMENTAL_FLOORS[name][peer])


def main() -> None:
    table, memory = Table("Milliseconds for a buffer of 2 GB", ("job", "us", "beside", "ratio", "floor")), {}
    part = make_rows(ROWS // PART)
    for name, sampler in (("uniform", fb.Uniform()), ("prioritized", fb.Prioritized())):
        buffer = fb.ReplayBuffer(ROWS, sampler=sampler, seed=0)
        for _ in range(PART):
            part["reward"] += 1  # No two files are to be alike.
            buffer.add(part, error=torch.rand(ROWS // PART))
        with tempfile.TemporaryDirectory() as folder:
            memory[name] = beside_plain_files(table, Path(folder), name, buffer)
            beside_peers(table, Path(folder), name, buffer)
    table = Table("Peak memory beyond the buffer's", ("buffer", "save", "load", "ceiling"))
    for name, shares in memory.items():
        table.row(name, *(f"{share:.1%}" for share in shares), table.verdict("10%", max(shares) < 0.1))
