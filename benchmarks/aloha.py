"""Shuffled chunks from ALOHA's HDF5 files, by `as_buffer` and by a plain h5py Dataset. And a padded mixture."""

import io
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

import fastrl_buffers as fb

from .harness import Table, race

STEPS, CHUNK, BATCH, CAMERAS = 400, 100, 16, ("top", "wrist")
BATCHES = 12  # In one call. A loader's workers run ahead while the other side is timed, by 4 batches.
EPISODES = 14  # With raw frames they take 10 GB.


def record(folder, kind):
    """As ALOHA's recorder does: a chunk for each raw frame, or JPEG files padded with zeros."""
    rng = np.random.default_rng(0)
    scene = np.asarray(Image.fromarray(rng.integers(256, size=(60, 160, 3), dtype=np.uint8)).resize((1280, 480)))
    frames = np.stack([scene[:, step : step + 640] for step in range(STEPS)])
    if kind == "JPEG":
        files = [io.BytesIO() for _ in frames]
        for frame, file in zip(frames, files):
            Image.fromarray(frame).save(file, "JPEG", quality=50)
        longest = max(file.tell() for file in files)
        frames = np.stack([np.frombuffer(file.getvalue().ljust(longest, b"\0"), np.uint8) for file in files])
    for number in range(EPISODES):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = rng.random((2, STEPS, 14), np.float32)
            for place, camera in enumerate(CAMERAS):
                values = np.roll(frames, 2 * number + place, 0)
                chunks = (1, *frames.shape[1:]) if kind == "raw" else None
                file.create_dataset(f"observations/images/{camera}", data=values, chunks=chunks)


class PlainDataset(Dataset):
    """Each worker keeps its files open."""

    def __init__(self, folder, kind):
        self.folder, self.kind, self.files = folder, kind, {}

    def __len__(self):
        return EPISODES * STEPS

    def __getitem__(self, index):
        number, row = divmod(index, STEPS)
        if number not in self.files:
            file = h5py.File(self.folder / f"episode_{number}.hdf5")
            images = file["observations/images"]
            self.files[number] = file["observations/qpos"], file["action"], {name: images[name] for name in CAMERAS}
        qpos, action, images = self.files[number]
        actions = action[row : row + CHUNK]
        entry = {"qpos": qpos[row], "action": np.pad(actions, ((0, CHUNK - len(actions)), (0, 0)), "edge")}
        for name, frames in images.items():
            is_raw = self.kind == "raw"
            entry[name] = frames[row] if is_raw else np.array(Image.open(io.BytesIO(frames[row])))[..., ::-1].copy()
        return entry


def chunks(table, folder, kind, floor):
    record(folder, kind)
    before = psutil.Process().memory_info().rss
    buffer = fb.read_arrays(folder).as_buffer(fb.Offsets({"obs": 0, "action": range(CHUNK)}), seed=0)
    batch, reference = buffer.sample(BATCH), PlainDataset(folder, kind)
    for entry, index in zip(batch, batch["index"].tolist(), strict=True):
        ours = dict(entry["obs", "images"]) | {"qpos": entry["obs", "qpos"], "action": entry["action"]}
        assert all(np.array_equal(ours[name], values) for name, values in reference[index].items())
    del reference

    dataset = PlainDataset(folder, kind)
    loader = iter(DataLoader(dataset, BATCH, sampler=RandomSampler(dataset, True, 10**9), num_workers=2))
    queued = 4

    def with_loader():
        """It leaves the queue as full as it found it, so that its workers do nothing in our turn."""
        for _ in range(BATCHES):
            next(loader)["top"].view(-1)[::4096].sum()
        while loader._data_queue.qsize() + sum(len(task) == 2 for task in loader._task_info.values()) < queued:  # noqa: SLF001
            time.sleep(0.0005)

    def with_buffer():
        for _ in range(BATCHES):
            buffer.sample(BATCH)["obs", "images", "top"].view(-1)[::4096].sum()

    times = race({"us": with_buffer, "h5py": with_loader})
    table.compare(f"{kind} frames", times["us"] / BATCHES, "h5py, 2 workers", times["h5py"] / BATCHES, floor)
    return psutil.Process().memory_info().rss - before


def robot(folder, kind, cameras, joints):
    """A reader of 10 episodes of 100 frames of 224×224, as raw HDF5 or as LeRobot's video."""
    rng, folder = np.random.default_rng(joints), folder / f"{kind}-{joints}"
    scene = np.asarray(Image.fromarray(rng.integers(256, size=(28, 56, 3), dtype=np.uint8)).resize((448, 224)))
    folder.mkdir()
    for number in range(10):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = rng.random((2, 100, joints), np.float32)
            for camera in cameras:
                file[f"observations/images/{camera}"] = [scene[:, number + step :][:, :224] for step in range(100)]
    reader = fb.read_arrays(folder, fps=30, task=f"move {joints} joints")
    return (
        reader
        if kind == "raw"
        else fb.read_lerobot(fb.write_lerobot(reader, folder / "set", video="av1", progress=False))
    )


def mixture(table, folder, kinds):
    forms = [(("top", "left", "right"), 14), (("top", "left"), 6), (("top",), 28)]
    unit = fb.Offsets({"obs": 0, "action": range(16), "task": 0})
    buffers = [robot(folder, kind, *form).as_buffer(unit, seed=0) for kind, form in zip(kinds, forms)]
    mixer, counts = fb.Mixer(buffers, [4, 2, 2], pad=True), (32, 16, 16)
    batch = mixer.sample(64)
    for number, buffer in enumerate(buffers):
        own = batch[batch["source"] == number]
        alone = buffer.read(~own["index"] // len(buffers), keys=["obs"])["obs"]
        assert len(own) == counts[number]
        assert all(torch.equal(own["obs", "images", name], frames) for name, frames in alone["images"].items())
    times = race({"us": lambda: mixer.sample(64), "alone": lambda: [*map(fb.ReplayBuffer.sample, buffers, counts)]})
    table.at_most(", ".join(kinds), times["us"], "each alone", times["alone"], 1.15)


def main() -> None:
    torch.set_num_threads(2)
    table, grown = Table("Microseconds a batch of 16", ("job", "ours", "peer", "our speed", "floor")), {}
    for kind, floor in (("raw", 2), ("JPEG", None)):
        with tempfile.TemporaryDirectory() as folder:
            grown[kind] = chunks(table, Path(folder), kind, floor)
    print("\nResident MB gained:", {kind: nbytes >> 20 for kind, nbytes in grown.items()})
    table = Table("Microseconds a padded batch of 64", ("datasets", "mixed", "beside", "our time", "ceiling"))
    for kinds in (("raw", "video", "video"), ("raw",) * 3):
        with tempfile.TemporaryDirectory() as folder:
            mixture(table, Path(folder), kinds)
    torch.set_num_threads(1)
