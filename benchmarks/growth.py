"""What a job costs with long sequences or a long history, against the same job with short ones."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tensordict import TensorDict

import fastrl_buffers as fb

from .harness import Table, race

LANES = 8
Job = Callable[[], object]


def steps(start: int, count: int) -> TensorDict:
    """Returns steps of lanes whose episodes never end."""
    place, zeros = torch.arange(start, start + count), torch.zeros(count)
    ids = {"env_id": place % LANES, "episode_id": place * 0, "step_id": place // LANES}
    return TensorDict(
        obs=zeros, next_obs=zeros, reward=zeros, terminated=place < 0, truncated=place < 0, **ids, batch_size=[count]
    )


def stream() -> Iterator[TensorDict]:
    item = steps(0, LANES)
    while True:
        yield item
        item["step_id"] += 1


def adding(length: int) -> Job:
    rows = steps(0, 100_000)
    return lambda: fb.ReplayBuffer(len(rows), unit=fb.Sequences(length, stride=length)).add(rows)


def cutting(stage: Callable[[Iterator[TensorDict], int], fb.Pipe], length: int) -> Job:
    return lambda: list(stage(itertools.islice(stream(), 2000), length))


def saving(folder: Path, kept: int) -> Job:
    buffer, rows = fb.ReplayBuffer(10_000), steps(0, 100)

    def save() -> None:
        buffer.add(rows)
        fb.save(buffer, folder / str(kept), keep=kept)

    for _ in range(150):
        save()
    return save


def main() -> None:
    table = Table("Long against short, in ms", ("job", "short", "long", "ratio", "ceiling"))
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            "add 100,000 rows under `Sequences(L, stride=L)`, for L of 80 and 8,000": map(adding, (80, 8000)),
            "2,000 steps of 8 lanes through `Unroller(L)`, for L of 100 and 2,000": (
                cutting(fb.Unroller, length) for length in (100, 2000)
            ),
            "the same through `FrameSkip(L)`": (cutting(fb.FrameSkip, length) for length in (100, 2000)),
            "save 100 new rows, with 10 and 145 checkpoints kept": (saving(Path(folder), kept) for kept in (10, 145)),
        }
        for name, pair in jobs.items():
            short, long = race(dict(zip(("short", "long"), pair, strict=True))).values()
            verdict = Table.verdict("1.5×", long <= 1.5 * short)
            table.row(name, f"{short / 1000:.1f}", f"{long / 1000:.1f}", f"{long / short:.2f}×", verdict)
