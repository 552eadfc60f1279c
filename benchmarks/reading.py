"""Ways to read a buffer: Offsets against a plain copy, and the samplers and Epochs against Uniform."""

from functools import partial

import numpy as np
import torch

import fastrl_buffers as fb

from .harness import Jobs, Table, race
from .rows import make_rows

EPISODE_STEPS, ACTIONS = 400, 50
CAMERAS = {(96, 96, 3): (20_000, 64), (480, 640, 3): (1_200, 32)}  # By a frame's shape: the rows, and the batch size.
CAPACITY, BATCH = 1_000_000, 256


def offsets(shape: tuple[int, ...], rows: int, batch_size: int) -> Jobs:
    """A diffusion policy's batch. The plain copy takes its bytes from two arrays, at places that are known already."""
    rng = np.random.default_rng(0)
    images, actions = rng.integers(256, size=(rows, *shape), dtype=np.uint8), rng.random((rows, 14), np.float32)
    step = np.arange(rows) % EPISODE_STEPS
    buffer = fb.ReplayBuffer(rows, unit=fb.Offsets({"obs": [-1, 0], "action": range(ACTIONS)}), seed=0)
    flags = {"terminated": step == EPISODE_STEPS - 1, "truncated": step < 0}
    buffer.add({"obs": images, "next_obs": np.roll(images, -1, 0), "action": actions, "step_id": step} | flags)

    def places(starts: np.ndarray) -> list[np.ndarray]:
        first = (starts - step[starts])[:, None]
        return [
            np.clip(starts[:, None] + steps, first, first + EPISODE_STEPS - 1) for steps in ([-1, 0], range(ACTIONS))
        ]

    def copy(image_rows: np.ndarray, action_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return images.take(image_rows, 0), actions.take(action_rows, 0)

    batch = buffer.sample(batch_size)
    for key, expected in zip(("obs", "action"), copy(*places(batch["index"].numpy()))):
        assert np.array_equal(batch[key], expected)
    prepared = [places(rng.integers(rows, size=batch_size)) for _ in range(1000)]
    return {"us": partial(buffer.sample, batch_size), "copy": lambda: copy(*prepared[rng.integers(1000)])}


def samplers(unit: fb.Sequences | None, batch_size: int) -> Jobs:
    """The queue is given as many new rows for each batch as DreamerV3's, and so is Uniform in the job that it races."""
    rows = make_rows(CAPACITY)
    if unit is not None:
        rows = {key: rows[key] for key in ("obs", "action", "reward")} | marks(0, CAPACITY)
    new_rows = {key: column[:16] for key, column in rows.items()}

    def filled(sampler: object) -> fb.ReplayBuffer:
        buffer = fb.ReplayBuffer(CAPACITY, sampler=sampler, unit=unit, seed=0)
        buffer.add(rows)
        return buffer

    def add_and_sample(buffer: fb.ReplayBuffer) -> object:
        if unit is not None:
            new_rows["step_id"] = new_rows["step_id"] * 0 + buffer.indices.stop // 16
        buffer.add(new_rows)
        return buffer.sample(batch_size)

    uniform, recent, queue = map(filled, (fb.Uniform(), fb.Recent(CAPACITY // 2), fb.OnlineQueue()))
    assert recent.sample(batch_size)["index"].min() >= CAPACITY // 2 - 16 * 64
    assert queue.sample(CAPACITY, keys=["index"] if unit is None else ["mask"])["index"].flatten()[0] == 0
    return {
        "Uniform": fb.Batches(uniform, batch_size).__next__,
        "Recent": fb.Batches(recent, batch_size).__next__,
        "Epochs": fb.Epochs(uniform, batch_size, epochs=None, seed=0).__next__,
        "add, Uniform": partial(add_and_sample, filled(fb.Uniform())),
        "OnlineQueue": partial(add_and_sample, queue),
    }


def marks(first: int, count: int) -> dict[str, torch.Tensor]:
    """Of 16 interleaved lanes, whose episodes do not end."""
    serials, never = torch.arange(first, first + count), torch.zeros(count, dtype=torch.bool)
    ids = {"env_id": serials % 16, "episode_id": serials * 0, "step_id": serials // 16}
    return ids | {"terminated": never, "truncated": never}


def main() -> None:
    table = Table("Microseconds a call", ("job", "us", "against", "our time over theirs", "ceiling"))
    for shape, sizes in CAMERAS.items():
        times = race(offsets(shape, *sizes))
        job = f"Offsets: {sizes[1]} × (2 images of {shape[0]}×{shape[1]}, {ACTIONS} actions)"
        table.at_most(job, times["us"], "a plain copy", times["copy"], 2)
    for what, unit, batch_size in ((f"{BATCH} rows", None, BATCH), ("16 sequences of 16", fb.Sequences(16), 16)):
        times = race(samplers(unit, batch_size))
        for name, against in (("Recent", "Uniform"), ("Epochs", "Uniform"), ("OnlineQueue", "add, Uniform")):
            table.at_most(f"{name}: {what}", times[name], against, times[against], 1.5)
