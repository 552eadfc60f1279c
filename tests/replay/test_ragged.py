"""Text and ragged leaves in every kind of buffer."""

import copy
import itertools
import pickle

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.core import layout

from ..support.ragged import assert_entries_fit, obs_of, plain, steps


class Columns(fb.Table):
    def __init__(self, layout, capacity):
        super().__init__(layout, capacity)
        self.columns = {
            key: torch.zeros(capacity, *shape, dtype=dtype) for key, (dtype, shape) in layout.fields.items()
        }

    def write(self, index, rows):
        for key in rows.keys():  # noqa: SIM118
            self.columns[key][index % self.capacity] = rows[key]

    def read(self, index, part):
        return {key: self.columns[key][index % self.capacity] for key in part.keys}


STORAGES = {
    "ram": lambda folder: {},
    "optimized": lambda folder: {"optimize_memory": True},
    "compressed": lambda folder: {"compress": True},
    "memmap": lambda folder: {"memmap_dir": folder},
    "own": lambda folder: {"table": Columns},
}
UNITS = {
    "rows": lambda: None,
    "n-step": lambda: fb.NStep(3),
    "sequences": lambda: fb.Sequences(4, pad=True),
    "episodes": fb.Episodes,
    "offsets": lambda: fb.Offsets({"obs": [-1, 0, 2], "action": 0}),
}
SAMPLERS = {
    "uniform": fb.Uniform,
    "prioritized": fb.Prioritized,
    "recent": lambda: fb.Recent(8),
    "queue": fb.OnlineQueue,
}


def filled(count=30, **options):
    buffer = fb.ReplayBuffer(25, seed=0, **options)
    for item in steps(count=count):
        buffer.add(item)
    return buffer


def assert_same(first, second):
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    assert all(torch.equal(leaf, second[key]) for key, leaf in first.items(True, True))


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("storage", STORAGES)
def test_each_storage_and_unit_gives_each_row_its_entries_also_after_a_load(storage, unit, tmp_path):
    with filled(unit=UNITS[unit](), **STORAGES[storage](tmp_path / "rows")) as buffer:
        assert_same(buffer[:], torch.cat(steps(count=30))[-25:])
        assert_entries_fit(buffer.sample(7))
        assert_entries_fit(buffer.sample((2, 3)))
        assert_same(pickle.loads(pickle.dumps(buffer))[:], buffer[:])
        fb.save(buffer, tmp_path / "saved")
        expected = buffer.sample(9)
        for options in ({}, STORAGES[storage](tmp_path / "other")):
            with fb.ReplayBuffer(25, unit=UNITS[unit](), **options) as loaded:
                fb.load(loaded, tmp_path / "saved")
                assert_same(loaded.sample(9), expected)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_mixer_and_epochs_keep_the_entries(sampler):
    mixer = fb.Mixer([filled(sampler=SAMPLERS[sampler]()), filled(count=7)], [1, 1])
    batch = mixer.sample(16)
    assert_entries_fit(batch)
    assert_entries_fit(mixer.read(batch["index"]))
    mixer.update(batch["index"], {"obs": obs_of(batch["index"].numpy())})
    assert_entries_fit(mixer.sample(16).exclude("action"))
    assert_entries_fit(torch.cat([*fb.Epochs(mixer.buffers[1], 4)]).exclude("action"))


def test_hindsight_relabels_goals_that_are_text():
    buffer = fb.ReplayBuffer(
        9, unit=fb.Hindsight(lambda got, goal, info: (got == goal).float(), strategy="final", ratio=1)
    )
    for step in range(3):
        obs, next_obs = ({"achieved_goal": f"room {at}", "desired_goal": "far away"} for at in (step, step + 1))
        buffer.add_one(obs=obs, next_obs=next_obs, reward=0.0, terminated=False, truncated=step == 2)
    batch = buffer.sample(20)
    assert batch["obs", "desired_goal"].tolist() == ["room 3"] * 20
    assert batch["reward"].tolist() == (batch["index"] == 2).tolist()


ENTRIES = st.lists(
    st.sampled_from([0, 0, 1, 2, 3, 2040, 5000]).map(lambda size: [*range(size)]), min_size=1, max_size=9
)


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "update", "clear", "copy"]), ENTRIES), max_size=12))
def test_adds_updates_and_clears_agree_with_a_list(moves):
    buffer, held = fb.ReplayBuffer(7), [([0], [0])]
    buffer.add({"x": fb.Ragged([[0]]), "next_x": fb.Ragged([[0]])})
    for move, entries in moves:
        if move == "add":
            buffer.add({"x": entries, "next_x": entries[::-1]})
            held = [*held, *zip(entries, entries[::-1])][-7:]
        elif move == "update":
            entries = entries[: len(held)]
            buffer.update(buffer.indices[: len(entries)], {"x": fb.Ragged(entries)})
            held[: len(entries)] = [(new, old[1]) for new, old in zip(entries, held)]
        elif move == "clear":
            buffer.clear()
            held = []
        else:
            buffer = copy.deepcopy(buffer)
        assert [*zip(plain(buffer[:]["x"]), plain(buffer[:]["next_x"]))] == held


def test_text_comes_in_each_usual_form():
    buffer = fb.ReplayBuffer(9)
    buffer.add({"task": ["a", "b"], "units": fb.Ragged([[1.0], []])})
    buffer.add({"task": np.array(["c"]), "units": [[2, 3]]})
    buffer.add(TensorDict({"task": ["d", "e"], "units": fb.Ragged([[], []])}, [2]))
    buffer.add_one(task="f", units=np.ones(3, np.float32))
    buffer.add_one(buffer[0])
    assert buffer[:]["task"].tolist() == [*"abcdefa"]
    assert plain(buffer[:]["units"]) == [[1], [], [2, 3], [], [], [1, 1, 1], [1]]
    arrays = buffer.sample_numpy(5)
    assert arrays["task"].tolist() == ["abcdefa"[index] for index in arrays["index"]]
    assert [len(entry) for entry in arrays["units"]] == [[1, 0, 2, 0, 0, 3, 1][index] for index in arrays["index"]]


def test_neither_a_sample_nor_what_was_added_shares_its_memory():
    buffer, given = fb.ReplayBuffer(1), fb.Ragged([[1.0, 2.0]])
    buffer.add({"x": given})
    given.flat()[0].zero_()
    buffer.sample(1)["x"].flat()[0].zero_()
    assert plain(buffer[:]["x"]) == [[1, 2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": fb.Ragged([[1]])}, "'task' is ragged int64 .* store it as text"),
        ({"task": [1.0]}, "'task'"),
        ({"units": torch.ones(1, 2)}, "'units' has a fixed shape"),
        ({"units": fb.Ragged([[[1.0, 2.0]]])}, r"'units' is ragged float32 \[\*, 2\]"),
        ({"units": ["a"]}, "'units' is text"),
        ({"size": fb.Ragged([[1]])}, "'size' is ragged"),
        ({"units": fb.Ragged([torch.ones(300)])}, "'units' has an entry of 1,200 bytes, past the limit"),
    ],
)
def test_an_entry_of_another_kind_is_refused_and_changes_nothing(changes, message, monkeypatch):
    monkeypatch.setattr(layout, "MAX_ENTRY_BYTES", 1000)
    buffer, row = fb.ReplayBuffer(9), {"task": ["a"], "units": fb.Ragged([[1.0]]), "size": [1]}
    buffer.add(row)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(row | changes)
    assert len(buffer) == 1


@pytest.mark.parametrize("key", ["reward", "terminated", "env_id"])
def test_rewards_flags_and_ids_cannot_be_ragged(key):
    with pytest.raises(TypeError, match=f"'{key}' is ragged"):
        fb.ReplayBuffer(9).add({"obs": [1.0], key: fb.Ragged([[1.0]])})


@pytest.mark.parametrize("address", [-16, 8, 1 << 40, 48])
def test_a_damaged_address_is_an_error(address):
    buffer = fb.ReplayBuffer(2)
    buffer.add({"x": fb.Ragged([[1], [-1] * 9])})
    buffer._fb_internals._ring.table._packed.data.view(np.int64)[1] = address
    with pytest.raises(ValueError, match="'x' in the row with index 1 is damaged"):
        buffer[:]


def test_a_damaged_pickle_is_an_error():
    buffer = fb.ReplayBuffer(2)
    buffer.add({"task": ["open the door"]})
    with pytest.raises(ValueError, match="'task' is damaged"):
        pickle.loads(pickle.dumps(buffer).replace(b"open the", b"shut the"))


def test_memory_follows_the_contents_and_is_given_back():
    buffer, process = fb.ReplayBuffer(1000), psutil.Process()
    states = [np.full(10_000, number, np.float32) for number in range(1001)]
    buffer.add({"obs": fb.Ragged(states[:1]), "next_obs": fb.Ragged(states[1:2])})
    for number in range(1, 1000):
        buffer.add_one(obs=states[number], next_obs=states[number + 1])
    assert 40e6 < buffer.nbytes < 41e6  # Each state is stored once.
    full = process.memory_info().rss
    buffer.add({"obs": [[1.0]] * 1000, "next_obs": [[1.0]] * 1000})
    assert buffer.nbytes < 1e5
    assert process.memory_info().rss < full - 35e6


def test_a_save_writes_only_the_new_entries(tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())

    buffer, rng = fb.ReplayBuffer(1000), np.random.default_rng(0)
    buffer.add({"x": fb.Ragged([*rng.random((900, 1000))])})
    fb.save(buffer, tmp_path)
    before = {file for file in tmp_path.rglob("*") if file.is_file()}
    buffer.add({"x": fb.Ragged([*rng.random((10, 1000))])})
    fb.save(buffer, tmp_path)
    assert sum(file.stat().st_size for file in set(tmp_path.rglob("*")) - before if file.is_file()) < size() / 20
    assert torch.equal(fb.open_buffer(tmp_path)[:]["x"], buffer[:]["x"])


def test_a_memory_map_lets_go_of_the_pages_of_rows_that_left(tmp_path):
    with fb.ReplayBuffer(40, memmap_dir=tmp_path) as buffer:
        for number in range(40):
            buffer.add({"units": fb.Ragged([torch.full((1 << 18,), float(number))])})
        full = psutil.Process().memory_info().rss
        buffer.clear()
        assert full - psutil.Process().memory_info().rss > 30 << 20
        buffer.add({"units": [[1.0, 2.0]]})
        assert buffer[0]["units"].item().tolist() == [1, 2]


def test_a_damaged_length_is_never_saved(tmp_path):
    with fb.ReplayBuffer(20, memmap_dir=tmp_path / "live") as buffer:
        buffer.add({"units": fb.Ragged([[1, 2], [3, 4]])})
        with next((tmp_path / "live").rglob("*slab0")).open("r+b") as log:
            log.write((48).to_bytes(4, "little"))
        with pytest.raises(ValueError, match="damaged"):
            fb.save(buffer, tmp_path / "saved")


@pytest.mark.parametrize("size", [0, 8, 24, 48])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_damaged_length_is_never_sampled(tmp_path, size, is_loaded):
    with fb.ReplayBuffer(20, memmap_dir=tmp_path / "live") as buffer:
        source = fb.ReplayBuffer(20) if is_loaded else buffer
        source.add({"units": fb.Ragged([[1, 2], [3, 4]])})
        if is_loaded:
            fb.save(source, tmp_path / "saved")
            fb.load(buffer, tmp_path / "saved")
        with next((tmp_path / "live").rglob("*slab0")).open("r+b") as log:
            log.write(size.to_bytes(4, "little"))
        assert buffer[1]["units"].item().tolist() == [3, 4]
        with pytest.raises(ValueError, match="'units' in the row with index 0 is damaged"):
            buffer[:]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_update_takes_the_plain_lists_that_add_takes(is_mixed):
    buffer = fb.ReplayBuffer(4)
    buffer.add({"obs": {"units": fb.Ragged([torch.ones(1)] * 4)}, "task": ["a"] * 4})
    target = fb.Mixer([buffer], [1]) if is_mixed else buffer
    objects = np.array([np.float32([5]), np.float32([6, 7]), np.float32([]), np.float32([8])], object)
    for shape, entries, wanted in (
        ((4,), [[1, 2], [], [3.5], [4]], [[1, 2], [], [3.5], [4]]),
        ((4,), [[1], [2], [3], [4]], [[1], [2], [3], [4]]),
        ((4,), objects, [[5], [6, 7], [], [8]]),
        ((2, 2), [[[1], []], [[2, 3], [4]]], [[1], [], [2, 3], [4]]),
    ):
        texts = np.reshape([str(entry) for entry in wanted], shape).tolist()
        target.update(np.array([*map(int, target.indices)]).reshape(shape), {"obs": {"units": entries}, "task": texts})
        assert [entry.tolist() for entry in buffer[:]["obs", "units"].tolist()] == wanted
        assert buffer[:]["task"].tolist() == [str(entry) for entry in wanted]
    with pytest.raises(ValueError, match=r"'units'\) needs lists of the shape \[4\]"):
        target.update(target.indices, {("obs", "units"): [[1]]})


def test_padding_holds_a_long_entry_once():
    lengths, ends = [1, 100_000, *[2] * 300], torch.arange(302) % 300 == 1
    rows = {"obs": torch.zeros(302), "reward": torch.zeros(302), "terminated": ends, "truncated": ends & False}
    buffer = fb.ReplayBuffer(302, unit=fb.Episodes(), seed=0)
    buffer.add(rows | {"units": fb.Ragged([torch.full((n,), float(row)) for row, n in enumerate(lengths)])})
    batch = buffer.sample(8)
    assert batch["units"].nbytes > 100 << 20 > 100 * batch["units"]._entries.values.nbytes
    for row, entry in zip(batch["index"][batch["mask"]].tolist(), batch["units"][batch["mask"]].tolist(), strict=True):
        assert entry.tolist() == [row] * lengths[row]


def test_many_lanes_share_their_next_obs():
    buffer = fb.ReplayBuffer(8192)
    seen = [fb.Ragged.from_flat(torch.randn(1024 * 100), np.arange(1025) * 100) for _ in range(9)]
    for obs, next_obs in itertools.pairwise(seen):
        buffer.add({"obs": obs, "next_obs": next_obs})
    assert buffer.nbytes < 0.62 * 8192 * 2 * 400


def test_what_sample_numpy_gives_can_be_added():
    buffer = fb.ReplayBuffer(9, seed=0)
    buffer.add({"units": fb.Ragged([[1], [2, 3]])})
    entries = buffer.sample_numpy(3)["units"]
    buffer.add({"units": entries})
    assert [each.tolist() for each in buffer[2:]["units"].tolist()] == [each.tolist() for each in entries]
