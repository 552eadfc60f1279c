"""Every sampler with every unit, storage and memory option, against the row-by-row reference."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.replay import ring
from fastrl_buffers.storage.table import TensorTable
from tests.stages.test_devices import cuda
from tests.support import reference
from tests.support.streams import ragged, sizes, streams, to_items

pytestmark = pytest.mark.filterwarnings("ignore:the steps of env_id")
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
            patch.setattr(ring, "PackedTable", lambda *arguments: TensorTable(*arguments[:3]))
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


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30))
def test_every_combination(sampler, unit, storage, rows, cut, capacity):
    with new_buffer(storage, capacity, sampler=SAMPLERS[sampler], unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut)
        check(buffer, held, UNITS[unit][1](held))


@settings(max_examples=settings().max_examples * 3)
@given(streams(), sizes, st.integers(5, 45), st.sampled_from(list(SAMPLERS)), st.data())
def test_every_setting_of_sequences(stream, cut, capacity, sampler, data):
    numbers = {"length": st.integers(1, 5), "burn_in": st.integers(0, 3), "stride": st.integers(1, 3)}
    options = data.draw(st.fixed_dictionaries(numbers | {"pad": st.booleans(), "prioritize_ends": st.booleans()}))
    options["cross_episodes"] = not options["prioritize_ends"] and data.draw(st.booleans())
    if options["pad"] and options["prioritize_ends"]:
        capacity = 45  # Late starts leave with the window that they were moved to, which the reference forgets.
    unit, starts = sequences(**options)
    buffer = fb.ReplayBuffer(capacity, sampler=SAMPLERS[sampler], unit=unit, seed=0)
    held = fill(buffer, stream[0], cut, stream[1])
    check(buffer, held, starts(held))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(1, 15))
def test_update_and_clear(sampler, storage, rows, cut, cleared):
    unit, starts = UNITS["crossing"]
    with new_buffer(storage, 12, sampler=SAMPLERS[sampler], unit=unit) as buffer:
        fill(buffer, rows[:cleared], cut)
        buffer.clear()
        assert not buffer.can_sample(1)
        held = fill(buffer, rows[cleared:], cut)
        changed = np.array([len(rows) - 1, 0, len(rows) - 3, len(rows) - 1])
        buffer.update(changed, {"next_obs": seen(torch.tensor([-1.0, -2, -3, -4]))})
        held = [*held[:-3], held[-3] | {"next_obs": -3.0}, held[-2], held[-1] | {"next_obs": -4.0}]
        check(buffer, held, starts(held))
