"""A Mixer with `pad`, against each entry of its buffers padded by itself."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.core.leaves import flatten, key_path
from tests.support.devices import DEVICE, needs_device

IMAGE = (20, 20, 3)
UNITS = {
    "rows": lambda: None,
    "offsets": lambda: fb.Offsets({"obs": [-1, 0], "next_obs": 0, "action": range(3), "reward": range(2), "task": 0}),
    "sequences": lambda: fb.Sequences(3, burn_in=1, pad=True),
    "episodes": fb.Episodes,
    "n_step": lambda: fb.NStep(2, 0.5),
}


def rows_of(width, cameras, length=4, seed=0, **others):
    """Two episodes. No value of an observation or an action is 0."""
    count, rng = 2 * length, np.random.default_rng(seed)

    def observations():
        images = {name: rng.integers(1, 256, (count, *IMAGE), np.uint8) for name in cameras}
        return images | {"state": 1 + rng.random((count, width + 1), np.float32)}

    return {
        "obs": observations(),
        "next_obs": observations(),
        "action": 1 + rng.random((count, width), np.float32),
        "reward": rng.random(count, np.float32),
        "terminated": np.arange(count) % length == length - 1,
        "truncated": np.zeros(count, np.bool_),
        "step_id": np.arange(count) % length,
        "episode_id": np.arange(count) // length + 2 * seed,
        "env_id": np.zeros(count, np.int64),
        "task": [f"task {seed}"] * count,
        **others,
    }


def buffer_of(rows, **options):
    buffer = fb.ReplayBuffer(len(rows["reward"]), seed=0, **options)
    buffer.add(rows)
    return buffer


def two_robots(unit="rows", **options):
    robots = rows_of(2, ["top"]), rows_of(3, ["top", "wrist"], seed=1)
    return [buffer_of(rows, unit=UNITS[unit](), **options) for rows in robots]


def check(batch, buffers, start_step=None):
    """Compares each entry with the one that its buffer gives alone, of which it takes only the steps in `index`."""
    alone = [
        {entry["index"].reshape(-1)[start_step or 0].item(): flatten(entry[0]) for entry in fb.Epochs(buffer, 1)}
        for buffer in buffers
    ]
    every = [next(iter(entries.values())) for entries in alone]
    keys = {key for entry in every for key in entry}
    marked = {key for key in keys if key_path(key)[0] in ("obs", "next_obs", "action")}
    assert set(flatten(batch)) == {*keys, "source", *(("present", *key_path(key)) for key in marked)}
    for entry in batch.unbind(0):
        serial, source = divmod(~entry["index"].reshape(-1)[start_step or 0].item(), len(buffers))
        own = alone[source][serial]
        assert (entry["source"] == source).all()
        if start_step is not None:
            assert not entry["mask"][len(own["mask"]) :].any()
            entry = entry[: len(own["mask"])]
        for key in keys - marked - {"index"}:
            assert entry[key].tolist() == own[key].tolist()
        for key in marked:
            leaf, present, is_image = entry[key], entry["present", key], key[-1] in ("top", "wrist")
            expected = torch.zeros_like(leaf)
            if key in own:
                expected[..., : own[key].shape[-1]] = own[key]
            assert leaf.shape[-1] == max(each[key].shape[-1] for each in every if key in each)
            assert torch.equal(leaf, expected)
            assert torch.equal(present, expected[..., 0, 0, 0] != 0 if is_image else expected != 0)


ROBOTS = st.tuples(st.integers(1, 4), st.sets(st.sampled_from(["top", "wrist"])).map(sorted), st.integers(1, 3))


@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 8 + 2)
@given(st.lists(ROBOTS, min_size=1, max_size=3), st.integers(1, 5), st.booleans())
def test_each_entry_is_its_buffers_own_with_zeros_beside_it(unit, robots, size, optimize_memory):
    options = {"unit": UNITS[unit](), "optimize_memory": optimize_memory, "frame_axis": None}
    buffers = [buffer_of(rows_of(*robot, seed=i), **options) for i, robot in enumerate(robots)]
    mixer = fb.Mixer(buffers, [1, 2, 0][: len(buffers)], pad=True)
    for batch in (mixer.sample(size), next(fb.Epochs(mixer, size, seed=0)), mixer.sample((2, 1))[:, 0]):
        check(batch, buffers, options["unit"] and options["unit"].start_step)


@pytest.mark.parametrize("unit", ["rows", "offsets"])
def test_images_are_read_straight_into_the_batch_and_batches_share_no_memory(unit):
    buffers = two_robots(unit)
    room = torch.empty(3, *(2,) * (unit == "offsets"), *IMAGE, dtype=torch.uint8)
    assert buffers[0]._fb_internals.sample(3, into={("obs", "top"): room})["obs", "top"] is room
    mixer = fb.Mixer(buffers, [1, 1], pad=True)
    first, second = mixer.sample(4), mixer.sample(4)
    first.exclude("task").apply(torch.Tensor.zero_)
    check(second, buffers)
    check(mixer.sample(4), buffers)


@pytest.mark.parametrize("unit", ["rows", "offsets", "sequences"])
def test_datasets_are_padded_where_they_lie(tmp_path, unit):
    buffers = []
    for number, rows in enumerate([rows_of(2, ["top"]), rows_of(3, ["top", "wrist"], seed=1)]):
        arrays = {"/".join(key_path(key)): leaf for key, leaf in flatten(rows).items() if key[0] != "next_obs"}
        np.savez(tmp_path / f"{number}.npz", **arrays)
        buffers.append(fb.read_arrays(tmp_path / f"{number}.npz", keys=["obs", "task"]).as_buffer(UNITS[unit]()))
    mixer = fb.Mixer(buffers, [1, 1], pad=True)
    for batch in (mixer.sample(6), next(fb.Epochs(mixer, 6))):
        check(batch, buffers, 1 if unit == "sequences" else None)


@needs_device
@pytest.mark.parametrize("where", ["device", "storage_device"])
@pytest.mark.parametrize("first", [0, 1])
def test_buffers_on_a_device_and_on_the_host_are_padded_together(where, first):
    buffers = [two_robots("offsets", **{where: DEVICE})[1], two_robots("offsets")[0]]
    batch = fb.Mixer([buffers[first], buffers[1 - first]], [1, 1], pad=True).sample(4)
    assert {leaf.device.type for leaf in flatten(batch).values()} == {"cpu" if first else DEVICE}
    assert torch.equal((batch["action"] != 0).cpu(), batch["present", "action"].cpu())
    assert torch.equal(batch["obs", "wrist"].cpu()[..., 0, 0, 0] != 0, batch["present", "obs", "wrist"].cpu())


def test_sequences_with_next_obs_keep_the_mark_of_a_made_up_one():
    cut_off = rows_of(1, [], final_obs_missing=np.ones(8, np.bool_))
    buffers = [buffer_of(rows, unit=fb.Sequences(1)) for rows in (cut_off, rows_of(2, []))]
    batch = fb.Mixer(buffers, [1, 1], keys=["next_obs"], pad=True).sample(2)
    assert batch["final_obs_missing"].tolist() == [[True], [False]]


def test_a_running_normalizer_does_not_count_padding():
    norm, batches = fb.Normalizer(3), fb.Epochs(fb.Mixer(two_robots(), [1, 1], pad=True), 4)
    with pytest.raises(ValueError, match=r"has padded 'action'; .* fb\.stats"):
        list(fb.UpdateNormalizer(batches, norm, "action"))
    assert norm.count == 0


def test_rows_that_leave_during_an_epoch_make_a_smaller_batch():
    buffers = two_robots()
    batches = fb.Epochs(fb.Mixer(buffers, [1, 1], pad=True), 8, seed=0)
    next(batches)
    buffers[0].add(rows_of(2, ["top"], length=2, seed=5))
    batch = next(batches)
    assert 4 < len(batch) < 8
    check(batch, buffers)


def test_a_users_own_sample_is_called():
    class Blind(fb.ReplayBuffer):
        def sample(self, batch_size):
            batch = super().sample(batch_size)
            return batch.set(("obs", "top"), torch.full_like(batch["obs", "top"], 7))

    blind = Blind(8)
    blind.add(rows_of(1, ["top"]))
    batch = fb.Mixer([blind, two_robots()[1]], [1, 1], pad=True).sample(2)
    assert (batch["obs", "top"] == 7).flatten(1).all(1).tolist() == [True, False]


def test_keys_may_name_what_only_some_buffers_have():
    units = fb.Offsets({"action": [0, 1]}), fb.Offsets({"action": [0, 1], ("obs", "wrist"): [0]})
    buffers = [buffer_of(rows, unit=unit) for rows, unit in zip((rows_of(2, []), rows_of(3, ["wrist"])), units)]
    mixer = fb.Mixer(buffers, [1, 1], pad=True)
    for keys in (None, [("obs", "wrist")], ["obs", "present", "mask"]):
        batch = mixer.sample(2, keys)
        assert batch["mask", "obs", "wrist"].tolist() == batch["present", "obs", "wrist"].tolist() == [[False], [True]]
        assert ("action" in batch) == (keys is None)
    with pytest.raises(ValueError, match="keys names 'wrist', but"):
        mixer.sample(2, ["wrist"])


def test_missing_text_is_empty_and_a_missing_task_is_no_other_task():
    silent = rows_of(2, [])
    del silent["task"]
    buffers = [buffer_of(rows_of(2, [], seed=i, task_index=np.zeros(8, np.int64))) for i in range(2)]
    buffers[0].tasks, buffers[1].tasks = {0: "task 0"}, {0: "task 1"}
    mixer = fb.Mixer([*buffers, buffer_of(silent)], [1, 1, 1], pad=True)
    batch = mixer.sample(3)
    assert batch["task"].tolist() == ["task 0", "task 1", ""]
    assert [mixer.tasks.get(number) for number in batch["task_index"].tolist()] == ["task 0", "task 1", None]
    assert batch["present", "task"].tolist() == batch["present", "task_index"].tolist() == [True, True, False]


def test_single_steps_are_padded_beside_n_step_rows():
    mixer = fb.Mixer([two_robots()[0], two_robots("n_step")[1]], [1, 1], keys=["action", "reward"], pad=True)
    batch = mixer.sample(20)
    assert (batch["span"][:10].max(), batch["span"].max(), batch["action"].shape) == (1, 2, (20, 3))


def test_an_empty_buffer_counts_from_its_first_rows_on():
    mixer = fb.Mixer([fb.ReplayBuffer(8), two_robots()[0]], [1, 1], pad=True)
    assert mixer.sample(2)["action"].shape == (2, 2)
    mixer.add(rows_of(4, ["wrist"]))
    check(mixer.sample(2), mixer.buffers)


def test_reads_and_updates_find_each_buffers_own_width():
    buffers = two_robots(sampler=fb.Prioritized(alpha=1, eps=0))
    mixer = fb.Mixer(buffers, [1, 1], pad=True)
    index = mixer.indices.flip(0)
    rows = mixer.read(index)
    assert rows["present", "action"].sum(1).tolist() == [3] * 8 + [2] * 8
    mixer.update(index, rows.select("obs", "action").apply(lambda leaf: leaf // 2))
    assert torch.equal(buffers[0][:]["action"], rows["action"][8:, :2].flip(0) // 2)
    assert torch.equal(buffers[1][:]["obs", "wrist"], rows["obs", "wrist"][:8].flip(0) // 2)
    mixer.update_priority(index, torch.arange(16))
    assert mixer.priorities(index).tolist() == list(range(16))
    with pytest.raises(ValueError, match="'nothing'"):
        mixer.update(index, {"nothing": torch.zeros(16)})


def test_a_pickle_and_a_checkpoint_go_on_with_the_same_batches(tmp_path):
    mixer = fb.Mixer(two_robots("offsets"), [1, 2], pad=True)
    mixer.sample(4)
    loaded = fb.Mixer([fb.ReplayBuffer(8, unit=UNITS["offsets"]()) for _ in range(2)], [1, 2], pad=True)
    fb.load(loaded, fb.save(mixer, tmp_path))
    unpickled, batch = pickle.loads(pickle.dumps(mixer)), mixer.sample(4)
    assert (loaded.sample(4) == batch).all()
    assert (unpickled.sample(4) == batch).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": {"top": np.ones((8, 5, 5, 3), np.uint8)}}, r"\('obs', 'top'\) is uint8 .* image_size="),
        ({"action": np.ones((8, 2))}, "'action' is float32 .* but float64 .* float_dtype="),
        ({"action": np.ones(8, np.float32)}, r"'action' .* only widens vectors; store the scalar .* \[:, None\]"),
        ({"obs": np.ones((8, 2))}, "'obs' is a leaf in one buffer, .* rename="),
        ({"reward": np.ones((8, 2), np.float32)}, "'reward' is .* in buffer 0 but .* in buffer 1"),
        ({"terminated": None}, "'terminated' is .* missing in buffer 1"),
        ({"present": np.ones(8)}, "'present'"),
    ],
)
def test_what_zeros_cannot_make_alike_is_named(changes, message):
    rows = {key: leaf for key, leaf in (rows_of(2, ["top"]) | changes).items() if leaf is not None}
    with pytest.raises(ValueError, match=message):
        fb.Mixer([two_robots()[0], buffer_of(rows)], [1, 1], pad=True).sample(2)


def test_without_pad_the_error_names_it():
    with pytest.raises(ValueError, match="pad=True"):
        fb.Mixer(two_robots(), [1, 1]).sample(2)
    with pytest.raises(TypeError, match="pad must be True or False"):
        fb.Mixer(two_robots(), [1, 1], pad=1)
