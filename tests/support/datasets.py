"""What the tests of datasets share: the outside samples, and steps of every kind."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

SAMPLES = Path(__file__).parents[3] / "shared" / "data"
samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the outside samples are not at ../shared/data")

WRITERS = {
    "lerobot": (partial(fb.write_lerobot, fps=10, task="try"), fb.read_lerobot),
    "lerobot video": (partial(fb.write_lerobot, fps=30, task="try", video=True), fb.read_lerobot),
    "hdf5": (fb.write_minari, fb.read_minari),
    "arrow": (partial(fb.write_minari, data_format="arrow"), fb.read_minari),
}
writers = pytest.mark.parametrize(("write", "read"), WRITERS.values(), ids=WRITERS)


def copy_of(sample, folder):
    copy = Path(shutil.copytree(SAMPLES / sample, folder / "copy", copy_function=shutil.copyfile))
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o755)
    return copy


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def varied(size=(6, 9)):
    """Three episodes: one without its start, one of a single step, and one without its end."""

    def values(dtype, *shape, salt=0):
        numbers = (torch.arange(10 * torch.Size(shape).numel()).reshape(10, *shape) * 37 + salt) % 251
        return (numbers / 7 if dtype.is_floating_point else numbers % 2 if dtype is torch.bool else numbers).to(dtype)

    seen = TensorDict(
        {
            "camera": values(torch.uint8, *size, 3),
            "planar": values(torch.uint8, 3, *size, salt=1),
            "stack": values(torch.uint8, 4, 2, 5),
            "pair": {"0": values(torch.int64), "1": values(torch.float64, 1)},
            "half": values(torch.bfloat16, 2),
            "on": values(torch.bool, 3),
        },
        [10],
    )
    seen["pair", "1"][4] = torch.nan
    now = torch.tensor([0, 1, 2, 4, 6, 7, 8])
    pixels = values(torch.uint8, *size, 3, salt=2)
    extras = {
        "action": {"arm": values(torch.float32, 2, 2), "grip": values(torch.int64)},
        "reward": values(torch.float32, 2),
        "log_prob": values(torch.float16),
        "next_hidden": {"h": values(torch.float32, 1, 1)},
        "info": {"score": {"a/b": values(torch.int32)}, "lives": values(torch.uint8, 1)},
        "timestamp": values(torch.float64, salt=3),
        "deep": values(torch.int16, 1, 2, 1, 1, 1, 2),
    }
    steps = TensorDict(extras, [10])[now]
    steps.update({"obs": seen[now], "next_obs": seen[now + 1], "pixels": pixels[now], "next_pixels": pixels[now + 1]})
    return steps.update(
        {
            "terminated": torch.tensor([0, 0, 1, 1, 0, 0, 0]).bool(),
            "truncated": torch.tensor([0, 0, 0, 1, 0, 0, 0]).bool(),
            "env_id": torch.full((7,), -1),
            "episode_id": torch.tensor([0, 0, 0, 1, 2, 2, 2]),
            "step_id": torch.tensor([4, 5, 6, 0, 0, 1, 2]),
        }
    )


def assert_same(source, steps):
    found = torch.cat(list(source)).exclude("task_index")
    torch.testing.assert_close(found.to_dict(), steps.to_dict(), rtol=0, atol=0, equal_nan=True)


def tagged(*tags, length=3):
    """An episode with a camera for each tag, which is its every action, and the shade of its frames."""
    action = torch.tensor(tags, dtype=torch.float32).repeat_interleave(length)
    frames = (action % 251).byte().view(-1, 1, 1, 1).repeat(1, 16, 16, 3)
    is_last = torch.arange(len(action)) % length == length - 1
    flags = {"terminated": is_last, "truncated": torch.zeros_like(is_last)}
    return [TensorDict({"obs": frames, "next_obs": frames, "action": action, "reward": action} | flags, [len(action)])]


def tags_in(read, path):
    """The tag of each episode, once all its rows have been checked."""
    tags = []
    for item in read(path):
        tags.append(int(item["action"][0]))
        assert item["action"].unique().tolist() == [tags[-1]]
        frames = torch.cat(list(item.select("obs", "next_obs").values(True, True)))
        assert frames.unique().tolist() == [tags[-1] % 251]
    return tags


def hidden_in(folder):
    return [str(path.relative_to(folder)) for path in folder.rglob(".*")]
