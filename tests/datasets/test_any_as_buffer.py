"""`as_buffer` of the readers other than LeRobot's, and of a user's own."""

import io
import multiprocessing
import os
import pickle
import tarfile
import tracemalloc
from functools import partial

import h5py
import numpy as np
import psutil
import pytest
import torch
import zarr
from PIL import Image
from torch.utils.data import DataLoader

import fastrl_buffers as fb
from fastrl_buffers.datasets import frames as frames_module
from fastrl_buffers.kernels import threads
from tests.support.arrays import as_hdf5, as_npz, as_plain_npz, as_zarr
from tests.support.datasets import SAMPLES, samples, varied
from tests.support.graphs import STORED, same

LENGTHS = [5, 1, 4]
FRAME = (16, 20, 3)


def pixels(count, seed=0, shape=FRAME):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def encoded(frames, kind):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files):
        Image.fromarray(frame).save(file, kind)
    return [np.frombuffer(file.getvalue(), np.uint8) for file in files]


def aloha(folder, store="raw", lengths=LENGTHS, shape=FRAME, **options):
    for number, steps in enumerate(lengths):
        with h5py.File(folder / f"episode_{2 * number}.hdf5", "w", userblock_size=512 * (store == "userblock")) as file:
            file["observations/qpos"], file["action"] = np.full((steps, 2), number), np.arange(float(steps))
            for seed, camera in enumerate(["top", "wrist"], 2 * number):
                name, frames = f"observations/images/{camera}", pixels(steps, seed, shape)
                if store == "padded JPEG":
                    file[name] = [np.pad(each, (0, 2000 - len(each))) for each in encoded(frames, "JPEG")]
                elif store == "PNG":
                    array = file.create_dataset(name, (steps,), h5py.vlen_dtype(np.uint8))
                    for row, each in enumerate(encoded(frames, "PNG")):
                        array[row] = each
                else:
                    file.create_dataset(name, data=frames, maxshape=(None, *shape) if options else None, **options)
    return fb.read_arrays(folder)


def flat(store, folder, extra_rows=0):
    arrays = {"data/img": pixels(10 + extra_rows), "data/action": np.arange(10.0), "meta/episode_ends": [5, 6, 10]}
    return fb.read_arrays(store(arrays, folder), rename={"img": "obs"})


def robomimic(folder):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, steps in enumerate(LENGTHS):
            group = file.create_group(f"data/demo_{number}")
            group.update({"obs/eye": pixels(steps, number), "next_obs/eye": pixels(steps, 9 + number)})
            group.update({"actions": np.ones(steps), "goal": pixels(steps + 1, 20 + number).astype(">f4")})
    return fb.read_arrays(folder / "demos.hdf5", [2, 0], float_dtype=torch.float16)


def minari(folder, **options):
    steps = [item.update({("info", "view"): item["obs", "camera"] // 2}) for item in [varied((16, 20))]]
    return fb.read_minari(
        fb.write_minari(steps, folder / "set-v0", **options), rename={("obs", "planar"): ("obs", "p")}
    )


class Own(fb.Dataset):
    """Its images are in memory, or in an HDF5 file from which it reads nothing itself."""

    def __init__(self, folder, is_lazy, **options):
        self.is_lazy, self.reads = is_lazy, []
        with h5py.File(folder / "own.h5", "w") as file:
            file.update({str(number): pixels(steps + 1, number) for number, steps in enumerate(LENGTHS)})
        super().__init__(folder / "own.h5", LENGTHS, rename={"eye": ("obs", "eye")}, **options)
        self.tasks = {0: "left", 1: "right", 2: "up"}

    def read_episode(self, number):
        self.reads.append(number)
        eye, steps = h5py.File(self.path)[str(number)], LENGTHS[number]
        return {"eye": eye if self.is_lazy else eye[:], "action": np.arange(steps), "task_index": [number] * steps}


READERS = {
    "contiguous": aloha,
    "a chunk a frame": partial(aloha, chunks=(1, *FRAME)),
    "longer chunks": partial(aloha, chunks=(3, *FRAME)),
    "deflated": partial(aloha, chunks=(2, *FRAME), compression="gzip"),
    "tiles": partial(aloha, chunks=(2, 8, 8, 1), compression="gzip"),
    "lzf": partial(aloha, chunks=(1, *FRAME), compression="lzf"),
    "userblock": partial(aloha, store="userblock"),
    "padded JPEG": partial(aloha, store="padded JPEG"),
    "PNG": partial(aloha, store="PNG"),
    "flat hdf5": partial(flat, as_hdf5),
    "flat with final rows": partial(flat, as_hdf5, extra_rows=3),
    "npz": partial(flat, as_npz),
    "plain npz": partial(flat, as_plain_npz, extra_rows=1),
    "zarr": partial(flat, as_zarr),
    "zipped zarr": partial(flat, partial(as_zarr, name="set.zarr.zip", zarr_format=2)),
    "robomimic": robomimic,
    "minari": minari,
    "minari arrow": partial(minari, data_format="arrow"),
    "own": partial(Own, is_lazy=False, episodes=[2, 1, 0]),
    "own lazy": partial(Own, is_lazy=True),
    "demo": lambda folder: fb.read_demo(SAMPLES / "mlagents" / "current" / "testhybridvis.demo"),
}
readers = pytest.mark.parametrize("name", [pytest.param(name, marks=[samples] * (name == "demo")) for name in READERS])


@readers
def test_every_row_is_the_readers_and_no_image_is_kept(name, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    reader = READERS[name](tmp_path)
    unit = fb.Offsets({"obs": [-1, 0], "next_obs": 0, "action": range(3)})
    lazy = reader.as_buffer(unit, seed=0)
    rows = torch.cat(list(reader))
    same([lazy[:].exclude("index")], [rows])
    same([lazy.sample(9)], [fb.fill(reader, fb.ReplayBuffer(reader.rows, unit=unit, seed=0)).sample(9)])
    assert lazy.nbytes < reader.rows * np.prod(FRAME) / 2
    assert name in ("npz", "plain npz") or not [f for f in psutil.Process().open_files() if str(tmp_path) in f.path]


@pytest.mark.parametrize("name", ["contiguous", "PNG", "npz", "zarr", "zipped zarr", "minari", "own lazy"])
def test_it_survives_a_fork_and_a_pickle(name, tmp_path):
    buffer = READERS[name](tmp_path).as_buffer(seed=0)
    wanted = buffer[:]
    child = multiprocessing.get_context("fork").Process(target=lambda: same([buffer[:]], [wanted]))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    same([pickle.loads(pickle.dumps(buffer)).sample(5)], [buffer.sample(5)])


def test_dataloader_workers_give_each_row_once(tmp_path):
    buffer = aloha(tmp_path, "PNG").as_buffer()
    rows = torch.cat(list(DataLoader(fb.Epochs(buffer, 2).as_datapipe(), None, collate_fn=torch.clone, num_workers=2)))
    rows = rows[rows["index"].argsort()]
    wanted = buffer[:][~buffer[:]["final_obs_missing"]]
    same([rows.select("obs", "next_obs")], [wanted.select("obs", "next_obs")])


@pytest.mark.parametrize("name", ["contiguous", "PNG", "npz", "zarr", "minari", "own"])
def test_a_file_that_was_replaced_is_noticed(name, tmp_path):
    buffer = READERS[name](tmp_path).as_buffer()
    buffer[:]
    for file in tmp_path.rglob("*"):
        os.utime(file, (1, 1))
    with pytest.raises(ValueError, match=rf"{tmp_path}.*replaced or changed"):
        buffer[:]


@pytest.mark.parametrize("name", ["deflated", "padded JPEG"])
def test_a_damaged_frame_names_its_file(name, tmp_path):
    READERS[name](tmp_path)
    with h5py.File(tmp_path / "episode_4.hdf5", "r+") as file:
        array = file["observations/images/wrist"]
        if name == "deflated":
            packed = array.id.read_direct_chunk((2, 0, 0, 0))[1]
            array.id.write_direct_chunk((2, 0, 0, 0), packed[:500] + bytes(9) + packed[509:])
        else:
            array[2, 700:] = 0
    buffer = fb.read_arrays(tmp_path).as_buffer()
    assert len(buffer[:7]) == 7
    with pytest.raises(ValueError, match=r"episode_4\.hdf5.*images/wrist"):
        buffer[:]


def test_frames_that_were_never_written_are_no_black_ones(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["observations/qpos"], file["action"] = np.ones((4, 2)), np.ones(4)
        file.create_dataset("observations/images/top", (4, *FRAME), np.uint8, chunks=(1, *FRAME))[:3] = pixels(3)
    with pytest.raises(ValueError, match=r"episode_0\.hdf5.*only 3 of its 4 chunks were written"):
        fb.read_arrays(tmp_path)


def test_a_camera_that_was_never_written_or_begins_damaged_is_named(tmp_path):
    aloha(tmp_path, "padded JPEG", lengths=[3])
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/images/wrist"][0] = 0
        file.create_dataset("observations/images/side", (3, *FRAME), np.uint8)
    for camera, cause in (("wrist", "has no sound image in row 0"), ("side", "was never written")):
        with pytest.raises(ValueError, match=rf"episode_0\.hdf5.*{camera} {cause}"):
            fb.read_arrays(tmp_path, keys=[f"observations/images/{camera}"])


def test_one_replaced_array_of_a_zarr_store_is_noticed(tmp_path):
    buffer = flat(as_zarr, tmp_path).as_buffer()
    zarr.open_group(tmp_path / "set.zarr", mode="r+").create_array("data/img", data=pixels(10, 1), overwrite=True)
    with pytest.raises(ValueError, match=r"data/img.*replaced or changed"):
        buffer[:]


def test_a_checkpoint_loads_only_onto_its_own_dataset(tmp_path):
    def buffer_of(name, lengths):
        (tmp_path / name).mkdir()
        return aloha(tmp_path / name, lengths=lengths).as_buffer()

    fb.save(buffer_of("first", [2, 3]), tmp_path / "saved")
    fb.load(buffer_of("copy", [2, 3]), tmp_path / "saved")
    with pytest.raises(ValueError, match="same episodes"):
        fb.load(buffer_of("other", [3, 2]), tmp_path / "saved")


def test_a_task_that_the_rows_lack_has_a_remedy(tmp_path):
    with pytest.raises(ValueError, match="give read_arrays a task="):
        aloha(tmp_path).as_buffer(fb.Offsets({"task": 0}))


def test_an_own_formats_frame_of_another_shape_is_named(tmp_path):
    reader = Own(tmp_path, is_lazy=True)
    with h5py.File(reader.path, "r+") as file:
        del file["2"]
        file["2"] = pixels(5, shape=(1, 20, 3))
    with pytest.raises(ValueError, match=r"own\.h5.*in episode 2, \('obs', 'eye'\) has a frame of uint8\[1, 20, 3\]"):
        reader.as_buffer()[:]


def test_an_own_formats_episodes_are_kept_up_to_a_limit(tmp_path, monkeypatch):
    reader = Own(tmp_path, is_lazy=False)
    for limit, reads in ((1 << 20, []), (1, [0, 1, 2])):
        monkeypatch.setattr(frames_module, "CACHE_BYTES", limit)
        buffer = reader.as_buffer(fb.Offsets({"task": 0}))
        assert buffer[:]["task"].tolist() == ["left"] * 5 + ["right"] + ["up"] * 4
        reader.reads.clear()
        buffer[:]
        assert reader.reads == reads


def test_memory_does_not_grow_with_the_images(tmp_path):
    aloha(tmp_path, lengths=[100] * 4, shape=(96, 128, 3)).as_buffer().sample(2)
    tracemalloc.start()
    buffer = fb.read_arrays(tmp_path).as_buffer()
    for _ in range(50):
        buffer.sample(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 96 * 128 * 3 / 2  # Half of one camera in one episode.


def test_buffers_that_were_pickled_in_version_5_still_open(tmp_path, monkeypatch):
    """The archive has a dataset of each of these kinds, and `buffers.pkl`, which names them by relative paths."""
    with tarfile.open(STORED / "pickled_as_buffer_v5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    old = pickle.loads((tmp_path / "buffers.pkl").read_bytes())
    readers = {
        "folder": fb.read_arrays("aloha", image_size=(8, 8), fit="pad", fps=5, task="wave"),
        "zarr": fb.read_arrays("set.zarr"),
        "minari": fb.read_minari("set-v0"),
        "lerobot": fb.read_lerobot("lerobot", image_size=(8, 8), fit="crop"),
    }
    for name, reader in readers.items():
        new = reader.as_buffer(seed=0)
        same([old[name][:], old[name].sample(4)], [new[:], new.sample(4)])


def test_an_own_format_may_read_each_episode_into_the_same_array(tmp_path):
    class Reusing(fb.Dataset):
        frames = np.empty((3, *FRAME), np.uint8)

        def read_episode(self, number):
            self.frames[:] = number
            return {"obs": self.frames, "action": np.zeros(2)}

    buffer = Reusing(tmp_path, [2, 2]).as_buffer()
    for _ in range(2):
        assert buffer[:]["obs"][:, 0, 0, 0].tolist() == [0, 0, 1, 1]


class OwnFolder(fb.Dataset):
    def __init__(self, folder, mmap_mode, noise=0):
        for number in range(2):
            np.save(folder / f"{number}.npy", pixels(3, number) // 2)
        super().__init__(folder, [2, 2], episodes=[1, 0])
        self.mmap_mode, self.noise, self.reads = mmap_mode, noise, []

    def read_episode(self, number):
        self.reads.append(number)
        frames = np.load(self.path / f"{number}.npy", self.mmap_mode)
        return {"obs": frames + len(self.reads) if self.noise else frames, "action": np.zeros(2)}


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_an_episode_that_was_replaced_in_an_own_folder_is_noticed(tmp_path, mmap_mode):
    buffer = OwnFolder(tmp_path, mmap_mode).as_buffer()
    (tmp_path / "log.txt").write_text("What else happens in the folder is no matter.")
    np.save(tmp_path / "0.npy", pixels(3, 7))
    assert buffer[:2]["obs"].tolist() == (pixels(3, 1)[:2] // 2).tolist()
    with pytest.raises(ValueError, match=rf"{tmp_path}: its episode 0 was replaced or changed"):
        buffer[:]


def test_an_own_format_may_give_other_frames_at_each_read(tmp_path):
    assert len(OwnFolder(tmp_path, None, noise=True).as_buffer()[:]) == 4
