"""Steps with a camera, and edits that make a LeRobot dataset odd."""

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.support.datasets import SAMPLES, edit_json
from tests.support.streams import episode, to_item

G1 = SAMPLES / "lerobot/g1_v2.1"
DATA, MOVIE = "data/chunk-000/file-000.parquet", "videos/observation.images.cam/chunk-000/file-000.mp4"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def moving(episodes=3, length=25):
    rows = [row for i in range(episodes) for row in episode([1] * length, "truncated", number=i, first_obs=30.0 * i)]
    steps = to_item(rows).set("env_id", torch.full((len(rows),), -1))
    return steps.update(
        {key: (2 * steps[key]).byte().view(-1, 1, 1, 1).repeat(1, 32, 48, 3) for key in ("obs", "next_obs")}
    )


def edit_table(path, **columns):
    table = pq.read_table(path)
    for name, values in columns.items():
        table = table.drop_columns(name) if name in table.column_names else table
        table = table if values is None else table.append_column(name, pa.array(values))
    pq.write_table(table, path)


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda value: value.update(changes))


def feature(name, **changes):
    return lambda root: edit_json(root / "meta/info.json", lambda x: x["features"].setdefault(name, {}).update(changes))


def as_another_program_writes(root):
    """Removes our notes."""
    (root / "meta/fastrl_buffers.json").unlink()
    return root


def files_of(root):
    return {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def decoded(path):
    """All frames of a video. It asserts that each packet that is not hidden gives one, without damage."""
    with av.open(str(path)) as file:
        packets = list(file.demux(video=0))
        frames = [frame for packet in packets for frame in packet.decode()]
    assert len(frames) == sum(packet.size > 0 and not packet.is_discard for packet in packets)
    assert not any(frame.is_corrupt for frame in frames)
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
