"""Datasets and checkpoints."""

import io
import itertools
import os
import pickle
from functools import cache, partial

import numpy as np
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

from .common import (
    RNG,
    ROWS,
    box,
    cartpole,
    close,
    filled,
    flat,
    floats,
    new_path,
    path,
    plain_stepper,
    repeat,
    stepper,
    stream,
)
from .timing import job


@cache
def d4rl(rows, length):
    import h5py

    arrays, file = flat(stream(1, rows, length)), path(f"d4rl-{rows}-{length}.hdf5")
    names = {
        "observations": "obs",
        "next_observations": "next_obs",
        "actions": "action",
        "rewards": "reward",
        "terminals": "terminated",
        "timeouts": "truncated",
    }
    with h5py.File(file, "w") as out:
        for name, key in names.items():
            out[name] = arrays[key]
    return file


@job((1_000_000, 1000), (50_000, 25))
def read_d4rl(rows, length):
    """fill(read_arrays(file)). Peer: h5py reads each array, which is then the buffer."""
    import h5py

    def peer():
        with h5py.File(d4rl(rows, length)) as file:
            return {name: array[:] for name, array in file.items()}

    close(next(fb.read_arrays(d4rl(rows, length)))["obs"], peer()["observations"][:length])
    return lambda: fb.fill(fb.read_arrays(d4rl(rows, length)), progress=False), peer


@job(300, slow=[1000])
def read_robomimic(demos):
    """Demos of 100 steps and 12 arrays, into one buffer. Peer: h5py and np.concatenate."""
    import h5py

    file = path(f"robomimic{demos}.hdf5")
    arrays = {f"{top}/k{i}": floats(100, 7) for top in ("obs", "next_obs") for i in range(4)}
    arrays |= {
        "actions": floats(100, 7),
        "rewards": floats(100),
        "dones": np.zeros(100, int),
        "states": floats(100, 32),
    }
    with h5py.File(file, "w") as out:
        for demo, (name, array) in itertools.product(range(demos), arrays.items()):
            out[f"data/demo_{demo}/{name}"] = array

    def peer():
        with h5py.File(file) as source:
            groups = [*source["data"].values()]
            return {name: np.concatenate([group[name][()] for group in groups]) for name in arrays}

    return lambda: fb.fill(fb.read_arrays(file), progress=False), peer


@job("stepper", "buffer")
def fill(source):
    """Peer: a plain loop over 8 CartPoles; or a numpy copy of 200,000 rows."""
    if source == "buffer":
        buffer, columns = filled()
        return lambda: fb.fill(buffer, fb.ReplayBuffer(ROWS), progress=False), lambda: [
            v.copy() for v in columns.values()
        ]
    steps, buffer, action = stepper(8, max_steps=1600), fb.ReplayBuffer(ROWS), np.arange(8) % 2
    peer = plain_stepper(cartpole, 8, lambda obs, done: (action, {}))
    return lambda: (steps.reset(), fb.fill(steps, buffer, progress=False)), repeat(peer, 200)


def demos(count, length=100, side=0):
    items = TensorDict(flat(stream(1, count * length, length)), [count * length]).split(length)
    if side:  # Noisy ramps, which PNG hardly shrinks.
        ramp = np.add.outer(np.arange(length + 1), np.add.outer(np.arange(side), np.arange(side)))
        frames = (ramp[..., None] // [1, 2, 3] + RNG.integers(6, size=(*ramp.shape, 3))).astype(np.uint8)
        seen = TensorDict({"top": frames}, [length + 1])
        items = [item.set("obs", seen[:-1]).set("next_obs", seen[1:]) for item in items]
    return items


@cache
def robot(count, side=0):
    fb.write_lerobot(
        demos(count, side=side), path(f"robot{count}-{side}"), fps=10, task="Go.", video=False, progress=False
    )
    return path(f"robot{count}-{side}")


@job(("open", 1000), ("fill", 1000), ("asbuffer", 1000))
def read_lerobot(what, count):
    """State-only episodes of 100 steps. Peer: pyarrow reads the episodes' table, and but for `open` all data too."""
    import pyarrow.parquet as pq

    folder = robot(count)

    def peer():
        table = [pq.read_table(file, use_threads=False) for file in folder.glob("meta/episodes/*/*.parquet")]
        if what == "open":
            return table
        (file,) = folder.glob("data/*/*.parquet")
        table = pq.read_table(file, use_threads=False)
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        arrays = {
            k: (v.flatten() if hasattr(v, "flatten") else v).to_numpy(zero_copy_only=False) for k, v in columns.items()
        }
        obs = arrays["observation.state"].reshape(-1, 17)
        return arrays | {"obs": obs, "next_obs": np.roll(obs, -1, 0)}

    finish = {
        "open": lambda reader: reader,
        "fill": partial(fb.fill, progress=False),
        "asbuffer": lambda reader: reader.as_buffer().sample(1),
    }
    if what == "fill":
        close(next(fb.read_lerobot(folder))["obs"], peer()["obs"][:100])
    return lambda: finish[what](fb.read_lerobot(folder)), peer


@job(20, slow=[600])
def sample_lerobot_png(count):
    """32 entries of one 96x96 PNG each, by as_buffer. Peer: an Arrow column and Pillow, as in LeRobot.

    600 episodes are more than as_buffer's cache holds.
    """
    import pyarrow.parquet as pq
    from PIL import Image

    folder = robot(count, 96)
    buffer = fb.read_lerobot(folder).as_buffer(fb.Offsets({"obs": 0, "action": range(16)}))
    table = pq.read_table(sorted(folder.glob("data/*/*.parquet")))
    images = table[next(name for name in table.column_names if "top" in name)]

    def decode(rows):
        return np.stack([np.asarray(Image.open(io.BytesIO(images[row].as_py()["bytes"]))) for row in rows])

    batch = buffer.sample(4)
    close(next(iter(batch["obs"].values(True, True))), decode(batch["index"].tolist()))
    return partial(buffer.sample, 32), lambda: decode(RNG.integers(len(images), size=32))


@job(200)
def write_lerobot(count):
    """State-only episodes of 100 steps. Peer: pyarrow writes a row group for each, and numpy takes its statistics."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    items = demos(count)

    def peer():
        writer, stats = None, []
        for item in items:
            arrays = {key: value.numpy() for key, value in item.items() if key != "next_obs"}
            stats.append(
                {
                    k: [f(v.astype(float), 0).tolist() for f in (np.min, np.max, np.mean, np.std)]
                    for k, v in arrays.items()
                }
            )
            table = pa.table(
                {
                    k: pa.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1]) if v.ndim > 1 else v
                    for k, v in arrays.items()
                }
            )
            writer = writer or pq.ParquetWriter(new_path(), table.schema)
            writer.write_table(table)
        writer.close()
        pq.write_table(pa.Table.from_pylist(stats), new_path())

    return lambda: fb.write_lerobot(items, new_path(), fps=10, task="Go.", progress=False), peer


@job(100)
def write_minari(count):
    """Episodes of 100 steps. Peer: Minari's own storage."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    items = demos(count)
    keys = {"actions": "action", "rewards": "reward", "terminations": "terminated", "truncations": "truncated"}
    buffers = [
        EpisodeBuffer(
            observations=torch.cat([item["obs"], item["next_obs"][-1:]]).numpy(),
            infos={},
            **{name: item[key].numpy() for name, key in keys.items()},
        )
        for item in items
    ]

    def peer():
        return MinariStorage.new(new_path(), box(17), box(6), data_format="hdf5").update_episodes(buffers)

    return lambda: fb.write_minari(items, new_path(), progress=False), peer


@job("save", "load")
def checkpoint(what):
    """The README's graph with 2,000 rows. Peer: a synced pickle of the same rows and 8 CartPoles."""
    buffer = fb.ReplayBuffer(2000, sampler=fb.Prioritized())
    pipe, folder, file = fb.ExperienceReplay(fb.StepMerger(stepper(8)), buffer, 32, warmup=2000), new_path(), new_path()
    next(pipe)
    state = {key: value.numpy() for key, value in buffer[:].items()}, np.ones(2000), [cartpole() for _ in range(8)]

    def dump():
        with open(file, "wb") as out:
            pickle.dump(state, out), out.flush(), os.fsync(out.fileno())

    fb.save(pipe, folder), dump()
    if what == "save":
        return lambda: (repeat(partial(next, pipe), 8)(), fb.save(pipe, folder)), dump
    return partial(fb.load, pipe, folder), lambda: pickle.loads(file.read_bytes())
