"""The grid of samplers, units and storages, and a check of any of them against the reference."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.storage import factory
from fastrl_buffers.storage.tensors import TensorTable
from tests.support import reference
from tests.support.devices import DEVICE, needs_device
from tests.support.own_parts import ByError, Pairs, RowByRow
from tests.support.ragged import plain, text_of, units_of
from tests.support.streams import IDS, to_items


class EverySecond(fb.Sampler):
    """A user's sampler. It draws the even positions, and weighs them by a half."""

    def draw(self, count, size, rng):
        return 2 * rng.integers((size + 1) // 2, size=count), torch.full((count,), 0.5)


SAMPLERS = {
    "uniform": fb.Uniform(),
    "distinct": fb.Uniform(replacement=False),
    "prioritized": fb.Prioritized(alpha=1, beta=1, eps=0, normalize="buffer"),
    "recent": fb.Recent(5),
    "queue": fb.OnlineQueue(),
    "own": EverySecond(),
    "own, by error": ByError(),
}


def sequences(length, **options):
    return fb.Sequences(length, **options), partial(reference.sequences, length=length, **options)


OFFSETS = {"obs": [-1, 0], "action": range(-1, 3), "reward": [2, 0], ("next_obs", "stack"): 1}


def offsets(pad):
    def starts(rows):
        found = reference.sequences(rows, 3, burn_in=1, pad=pad)
        return [(before, after) for before, after in found if pad or before]

    return fb.Offsets(OFFSETS, pad=pad), starts


def goal_distance(achieved, desired, info):
    return desired[:, 0] - achieved[:, 0]


UNITS = {
    "rows": (None, partial(reference.sequences, length=1)),
    "sequences": sequences(3, burn_in=2, stride=2),
    "crossing": sequences(4, burn_in=1, cross_episodes=True, pad=True),
    "ends": sequences(2, prioritize_ends=True),
    "episodes": (fb.Episodes(2), partial(reference.whole_episodes, min_length=2)),
    "hindsight": (
        fb.Hindsight(goal_distance, compute_terminated=False, strategy="final", ratio=1),
        partial(reference.sequences, length=1),
    ),
    "hindsight2": (
        fb.Hindsight(goal_distance, compute_terminated=False, strategy="final", ratio=1, length=2),
        partial(reference.sequences, length=2),
    ),
    "n-step": (fb.NStep(3, 0.5), partial(reference.sequences, length=3, pad=True)),
    "offsets": offsets(pad=True),
    "offsets, no pad": offsets(pad=False),
    "own": (Pairs(), partial(reference.sequences, length=2)),
}
HOSTS = ["ram", "memmap", "ram-pooled", "memmap-pooled", "ram-compressed", "memmap-compressed", "tensors", "own"]
STORAGES = [*HOSTS, pytest.param("device", marks=needs_device)]


@contextmanager
def new_buffer(storage, capacity, **options):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if storage == "tensors":  # What a GPU uses, on the CPU.
            patch.setattr(factory, "new_packed_table", lambda *arguments: TensorTable(*arguments[:3]))
        options |= {"optimize_memory": "pooled" in storage, "compress": "compressed" in storage}
        options |= {"memmap_dir": folder if "memmap" in storage else None}
        options |= {"table": RowByRow if storage == "own" else None}
        with fb.ReplayBuffer(capacity, storage_device=DEVICE if storage == "device" else "cpu", seed=0, **options) as b:
            yield b


def seen(x):
    """An observation, with a stack of frames, that is a function of the number x."""
    stack = (x[..., None] + torch.arange(3.0))[..., None, None].expand(*x.shape, 3, 2, 3)
    return {"x": x, "stack": stack, "achieved_goal": x[..., None], "desired_goal": 0 * x[..., None]}


def entries_seen(x):
    """The ragged leaves of the observation of each number in x, as plain lists."""
    numbers = x.reshape(-1).long().tolist()
    return {"units": [units_of(number) for number in numbers], "task": [*map(text_of, numbers)]}


def seen_with_entries(x):
    return seen(x) | {name: fb.Ragged(entries) for name, entries in entries_seen(x).items()}


def without_entries(batch):
    """Checks the ragged leaves against the `x` beside them, and returns the rest."""
    for top in ("obs",) if ("mask", "obs") in batch.keys(True) else ("obs", "next_obs"):  # OFFSETS leaves one out.
        wanted = entries_seen(batch[top, "x"])
        assert batch[top, "units"].shape == batch[top, "task"].shape == batch[top, "x"].shape
        assert plain(batch[top, "task"]) == wanted["task"]
        assert batch[top, "units"].lengths().reshape(-1).tolist() == [*map(len, wanted["units"])]
        assert np.array_equal(batch[top, "units"].flat()[0], np.concatenate(wanted["units"]))
        batch = batch.exclude((top, "units"), (top, "task"))
    return batch


def fill(buffer, rows, cut, without=(), observe=seen):
    for item in to_items(rows, cut, without=without):
        item["obs"], item["next_obs"] = observe(item["obs"]), observe(item["next_obs"])
        buffer.add(item, error=item["action"] % 4 + 1)
    return rows[-buffer.capacity :]


def name_of(sampler):
    return next(name for name, each in SAMPLERS.items() if repr(each) == repr(sampler))


def check(buffer, held, starts, prepare=lambda batch: batch):
    """`starts` are the reference's. A row's action is its serial number, and gives its priority."""
    assert buffer.can_sample(1) == bool(starts)
    if not starts:
        return
    sampler = name_of(buffer.sampler)
    assert buffer.can_sample(len(starts) + 1) != (sampler == "distinct")
    if sampler == "queue":  # Once it is empty, its fallback draws.
        check_entries(prepare(buffer.sample(len(starts)).cpu()), buffer.unit, held, starts)
    batch = prepare(buffer.sample(len(starts) if sampler == "distinct" else 1000).cpu())
    drawn = check_entries(batch, buffer.unit, held, starts)

    oldest_first = sorted(after[0]["action"] for _, after in starts)
    drawable = {"recent": oldest_first[-5:], "own": oldest_first[::2]}.get(sampler, oldest_first)
    priority = {start: start % 4 + 1 if sampler in ("prioritized", "own, by error") else 1 for start in drawable}
    expected, found = Counter(start for start in drawable for _ in range(priority[start])), Counter(drawn)
    assert set(found) <= set(expected)
    for start, share in expected.items():
        mean = len(batch) * share / expected.total()
        assert abs(found[start] - mean) <= (1e-9 if sampler == "distinct" else 5 * mean**0.5 + 2)
    lowest = 0.5 if sampler == "own" else min(priority.values())
    weights = torch.tensor([lowest / priority[start] for start in drawn])
    assert torch.allclose(batch["weight"].reshape(len(batch), -1), weights[:, None])


def check_entries(batch, unit, held, starts):
    """Each entry is what the reference reads at its start. Returns the serial numbers of those starts."""
    burn_in = getattr(unit, "burn_in", 0)
    drawn = batch["index"].reshape(len(batch), -1)[:, burn_in].tolist()
    windows = {after[0]["action"]: (before, after) for before, after in starts}
    assert set(drawn) <= set(windows)
    places = torch.tensor([*map(list(windows).index, drawn)])
    if isinstance(unit, fb.NStep):
        _check_merged(batch, places, windows, reference.merged(held, unit.n, unit.gamma))
    elif isinstance(unit, fb.Offsets):
        _check_offsets(batch, places, windows)
    else:
        _check_steps(batch, places, windows, unit, held)
    return drawn


def _check_merged(batch, places, windows, merged):
    by_start = {row["action"]: row for row in merged}
    wanted = {key: torch.tensor([by_start[start][key] for start in windows])[places] for key in merged[0]}
    wanted |= {key: seen(wanted[key]) for key in ("obs", "next_obs")}
    assert_equal(batch.exclude("index", "weight", *IDS), {key: wanted[key] for key in wanted if key not in IDS})


def _check_offsets(batch, places, windows):
    def at(key, offsets):
        """The values at the nearest real steps, and whether they are real."""
        values, is_real = [], []
        for before, after in windows.values():
            nearest = [min(max(offset, -len(before)), len(after) - 1) for offset in offsets]
            values.append([[*before, *after][len(before) + offset][key] for offset in nearest])
            is_real.append([offset == real for offset, real in zip(offsets, nearest)])
        return torch.tensor(values)[places], torch.tensor(is_real)[places]

    obs, action, reward, last = (at(key if isinstance(key, str) else key[0], np.ravel(OFFSETS[key])) for key in OFFSETS)
    masks = {"obs": obs[1], "action": action[1], "reward": reward[1], "next_obs": {"stack": last[1][:, 0]}}
    wanted = {"obs": seen(obs[0]), "action": action[0], "reward": reward[0] * reward[1], "mask": masks}
    assert_equal(batch.exclude("index", "weight"), wanted | {"next_obs": {"stack": seen(last[0][:, 0])["stack"]}})


def assert_equal(found, wanted):
    found = found if isinstance(found, torch.Tensor) else found.to_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def _check_steps(batch, places, windows, unit, held):
    if batch.ndim == 1:
        batch = batch[:, None].set("mask", torch.ones(len(batch), 1, dtype=torch.bool))
    else:
        assert torch.equal(batch["is_first"], batch["mask"] & (batch["obs", "x"][..., None] == opening(held)).any(-1))

    burn_in, padded = getattr(unit, "burn_in", 0), []
    for before, after in windows.values():
        serials = [row["action"] for row in before + after]
        left, right = burn_in - len(before), batch.shape[1] - burn_in - len(after)
        padded.append([*serials[:1] * left, *serials, *serials[-1:] * right])
        padded[-1] += [*[0] * left, *[1] * len(serials), *[0] * right]
    assert torch.cat([batch["index"], batch["mask"]], 1).tolist() == [padded[place] for place in places.tolist()]

    def column(values):
        return torch.tensor(values)[batch["index"] - held[0]["action"]]

    assert torch.equal(batch["action"], batch["index"])
    goal, reward = torch.zeros(batch.shape), column([row["reward"] for row in held])
    if isinstance(unit, fb.Hindsight):
        finals = {row["action"]: run[-1]["next_obs"] for run in reference.runs(held) for row in run}
        goal = column([finals[row["action"]] for row in held])
        reward = goal - batch["next_obs", "x"]
    assert torch.equal(batch["reward"], reward * batch["mask"])
    for key in ("obs", "next_obs"):
        whole = seen(column([row[key] for row in held])) | {"desired_goal": goal[..., None]}
        assert all(torch.equal(batch[key, name], leaf) for name, leaf in whole.items())


def opening(held):
    return torch.tensor([row["obs"] for row in held if row["step_id"] == 0])
