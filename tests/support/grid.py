"""The grid of samplers, units and storages, and a check of any of them against the reference."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.storage import factory
from fastrl_buffers.storage.tensors import TensorTable
from tests.support import reference
from tests.support.devices import cuda
from tests.support.streams import to_items

SAMPLERS = {
    "uniform": fb.Uniform(),
    "distinct": fb.Uniform(replacement=False),
    "prioritized": fb.Prioritized(alpha=1, beta=1, eps=0, normalize="buffer"),
}


def sequences(length, **options):
    return fb.Sequences(length, **options), partial(reference.sequences, length=length, **options)


def goal_distance(achieved, desired, info):
    return desired[:, 0] - achieved[:, 0]


UNITS = {
    "rows": (None, partial(reference.sequences, length=1)),
    "sequences": sequences(3, burn_in=2, stride=2),
    "crossing": sequences(4, burn_in=1, cross_episodes=True, pad=True),
    "ends": sequences(2, prioritize_ends=True),
    "episodes": (fb.Episodes(2), partial(reference.whole_episodes, min_length=2)),
    "hindsight": (fb.Hindsight(goal_distance, strategy="final", ratio=1), partial(reference.sequences, length=1)),
    "hindsight2": (
        fb.Hindsight(goal_distance, strategy="final", ratio=1, length=2),
        partial(reference.sequences, length=2),
    ),
}
STORAGES = ["ram", "memmap", "ram-pooled", "memmap-pooled", "tensors", pytest.param("cuda", marks=cuda)]


@contextmanager
def new_buffer(storage, capacity, **options):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if storage == "tensors":  # What a GPU uses, on the CPU.
            patch.setattr(factory, "new_packed_table", lambda *arguments: TensorTable(*arguments[:3]))
        options |= {"optimize_memory": "pooled" in storage, "memmap_dir": folder if "memmap" in storage else None}
        with fb.ReplayBuffer(capacity, storage_device="cuda" if storage == "cuda" else "cpu", seed=0, **options) as b:
            yield b


def seen(x):
    """An observation, with a stack of frames, that is a function of the number x."""
    stack = (x[..., None] + torch.arange(3.0))[..., None, None].expand(*x.shape, 3, 2, 3)
    return {"x": x, "stack": stack, "achieved_goal": x[..., None], "desired_goal": 0 * x[..., None]}


def fill(buffer, rows, cut, without=()):
    for item in to_items(rows, cut, without=without):
        item["obs"], item["next_obs"] = seen(item["obs"]), seen(item["next_obs"])
        buffer.add(item, error=item["action"] % 4 + 1)
    return rows[-buffer.capacity :]


def check(buffer, held, starts):
    """`starts` are the reference's. A row's action is its serial number, and gives its priority."""
    assert buffer.can_sample(1) == bool(starts)
    if not starts:
        return
    prioritized, distinct = (buffer.sampler is SAMPLERS[name] for name in ("prioritized", "distinct"))
    assert buffer.can_sample(len(starts) + 1) != distinct
    batch = buffer.sample(len(starts) if distinct else 3000).cpu()
    if batch.ndim == 1:
        batch = batch[:, None].set("mask", torch.ones(len(batch), 1, dtype=torch.bool))
    else:
        assert torch.equal(batch["is_first"], batch["mask"] & (batch["obs", "x"][..., None] == opening(held)).any(-1))

    burn_in, expected, priority = getattr(buffer.unit, "_burn_in", 0), Counter(), {}
    for before, after in starts:
        serials = [row["action"] for row in before + after]
        left, right = burn_in - len(before), batch.shape[1] - burn_in - len(after)
        window = (*serials[:1] * left, *serials, *serials[-1:] * right, *[0] * left, *[1] * len(serials), *[0] * right)
        priority[window] = after[0]["action"] % 4 + 1 if prioritized else 1
        expected[window] += priority[window]
    windows = list(map(tuple, torch.cat([batch["index"], batch["mask"]], 1).tolist()))
    found = Counter(windows)
    assert set(found) <= set(expected)
    for window, share in expected.items():
        mean = len(batch) * share / expected.total()
        assert abs(found[window] - mean) <= (1e-9 if distinct else 5 * mean**0.5 + 2)
    lowest = min(priority.values())
    weights = torch.tensor([lowest / priority[window] for window in windows])
    torch.testing.assert_close(batch["weight"], weights[:, None].expand(batch.shape))

    def column(values):
        return torch.tensor(values)[batch["index"] - held[0]["action"]]

    assert torch.equal(batch["action"], batch["index"])
    goal, reward = torch.zeros(batch.shape), column([row["reward"] for row in held])
    if isinstance(buffer.unit, fb.Hindsight):
        finals = {row["action"]: run[-1]["next_obs"] for run in reference.runs(held) for row in run}
        goal = column([finals[row["action"]] for row in held])
        reward = goal - batch["next_obs", "x"]
    assert torch.equal(batch["reward"], reward * batch["mask"])
    for key in ("obs", "next_obs"):
        whole = seen(column([row[key] for row in held])) | {"desired_goal": goal[..., None]}
        assert all(torch.equal(batch[key, name], leaf) for name, leaf in whole.items())


def opening(held):
    return torch.tensor([row["obs"] for row in held if row["step_id"] == 0])
