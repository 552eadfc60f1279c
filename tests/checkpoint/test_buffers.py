"""Buffers in checkpoints: exact in any storage, and written only as far as they have changed."""

import copy
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.checkpoint import segments
from tests.support.graphs import mixed, same
from tests.support.grid import HOSTS, SAMPLERS, STORAGES, UNITS, fill, new_buffer
from tests.support.streams import episode, sizes, streams, to_item

pytestmark = [
    pytest.mark.usefixtures("small_frames_are_compressed"),
]


def draws(buffer):
    return [buffer[:], *(buffer.sample(2) for _ in range(4) if buffer.can_sample(2))]


@pytest.mark.grid(1)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 12)
@given(streams(), sizes, st.sampled_from(list(SAMPLERS)), st.sampled_from(HOSTS), st.integers(4, 19), st.data())
def test_a_loaded_buffer_goes_on_as_one_that_was_never_saved(storage, unit, stream, cut, sampler, other, size, data):
    (rows, without), options = stream, {"sampler": SAMPLERS[sampler], "unit": UNITS[unit][0]}
    twin = fb.ReplayBuffer(size, seed=0, **options)
    stops = sorted(data.draw(st.lists(st.integers(0, len(rows)), min_size=4, max_size=4)))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "_LEAST_BYTES", 700)  # A few rows.
        fb.save(twin, folder)
        twin = copy.deepcopy(twin)
        for start, stop, kind in zip([0, *stops], [*stops, len(rows)], [storage, storage, other, storage, other]):
            with new_buffer(kind, size, **options) as buffer:
                fb.load(buffer, folder)
                event = data.draw(st.sampled_from(["none", "none", "update", "update", "clear"]))
                for each in (buffer, twin):
                    fill(each, rows[start:stop], cut, without)
                    if event == "update" and len(each):
                        each.update(
                            [max(0, stop - len(each))], {"obs": {"stack": torch.full((1, 3, 2, 3), -stop * 1.0)}}
                        )
                    if event == "clear":
                        each.clear()
                same([item.cpu() for item in draws(buffer)], draws(twin))
                fb.save(buffer, folder)
        same(draws(fb.open_buffer(folder, **options)), draws(twin))


def size_of(folder):
    return sum(files(folder).values())


def files(folder):
    return {file: file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()}


def written_by_save(buffer, folder, extra=None):
    before = files(folder)
    fb.save(buffer, folder, extra)
    return sum(size for file, size in files(folder).items() if file not in before)


def test_size_follows_the_contents(tmp_path):
    buffer = fb.ReplayBuffer(1_000_000)
    buffer.add({"x": torch.randn(1000, 4)})
    assert 16_000 < written_by_save(buffer, tmp_path) < 18_000
    buffer.clear()
    fb.save(buffer, tmp_path)
    assert size_of(tmp_path) < 1700


class Frames:
    """Rows with stacks of four frames of 1,000 bytes, of which each row brings one."""

    def __init__(self):
        self.frames, self.at = torch.randint(256, (30_000, 10, 100), dtype=torch.uint8), 0

    def __call__(self, count):
        stacks = self.frames[self.at : self.at + count + 4].unfold(0, 4, 1).movedim(3, 1)
        self.at += count
        return {"obs": stacks[:-1], "next_obs": stacks[1:], "reward": torch.randn(count)}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_later_save_writes_what_is_new_and_frees_what_has_left(pooled, tmp_path):
    buffer, rows = fb.ReplayBuffer(5000, optimize_memory=pooled, sampler=fb.Prioritized()), Frames()
    extra, whole = torch.randn(100_000), 5000 * (1000 if pooled else 8000)
    buffer.add(rows(5000))
    assert whole < written_by_save(buffer, tmp_path, extra) - extra.nbytes < 1.08 * whole
    assert written_by_save(buffer, tmp_path, extra) < 15_000
    for turn in range(12):
        if turn == 5:
            buffer = fb.open_buffer(tmp_path)
        buffer.add(rows(500))
        buffer.update_priority(buffer.sample(9)["index"], torch.rand(9))
        assert 0.1 * whole < written_by_save(buffer, tmp_path, extra) < 0.125 * whole
        assert size_of(tmp_path) - extra.nbytes < 1.13 * whole
    buffer.update([8000], {"reward": torch.tensor([7.0])})
    assert written_by_save(buffer, tmp_path, extra) < 0.05 * whole
    same([fb.open_buffer(tmp_path)[::7]], [buffer[::7]])
    assert fb.open_buffer(tmp_path)[2000]["reward"] == 7


def test_frequent_saves_do_not_leave_many_files(tmp_path):
    buffer = fb.ReplayBuffer(1000)
    for _ in range(60):
        buffer.add({"x": torch.randn(2, 100)})
        fb.save(buffer, tmp_path)
    assert len(files(tmp_path)) < 9


def test_histories_that_part_are_not_mixed_up(tmp_path):
    def add(buffer, value):
        buffer.add({"x": torch.full((1, 20_000), value)})
        return fb.save(buffer, tmp_path, keep=9)

    one = fb.ReplayBuffer(9)
    first, two = add(one, 1), copy.deepcopy(one)
    saved = {(1, 2): add(one, 2), (1, 3): add(two, 3), (1, 2, 4): add(one, 4), (5,): add(fb.ReplayBuffer(9), 5)}
    fb.load(one, first)
    saved[1, 6] = add(one, 6)
    for values, file in saved.items():
        assert tuple(fb.open_buffer(file)[:]["x"][:, 0].tolist()) == values
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(FileNotFoundError, match=r"\.bin: this file of checkpoint-000006.json is missing"):
        fb.load(two, tmp_path)
    assert fb.open_buffer(add(one, 7))[:]["x"][:, 0].tolist() == [1, 6, 7]


def test_a_checkpoint_of_a_memmap_buffer_is_a_snapshot(tmp_path):
    with fb.ReplayBuffer(2, memmap_dir=tmp_path / "scratch") as buffer:
        buffer.add({"x": [1, 2]})
        fb.save(buffer, tmp_path / "saved")
        buffer.add({"x": [3, 4]})
    shutil.rmtree(tmp_path / "scratch")
    for _ in range(2):
        with fb.open_buffer(tmp_path / "saved", memmap_dir=tmp_path / "scratch") as buffer:
            assert buffer[:]["x"].tolist() == [1, 2]
            buffer.add({"x": [5, 6]})


def test_copies_of_a_memmap_buffer_follow_a_load_and_their_updates_are_saved(tmp_path):
    with fb.ReplayBuffer(4, memmap_dir=tmp_path / "scratch") as buffer:
        twin = pickle.loads(pickle.dumps(buffer))
        twin.add({"x": [1, 2]})
        fb.save(buffer, tmp_path / "saved")
        twin.update([0], {"x": [9]})
        fb.save(buffer, tmp_path / "saved")
        twin.add({"x": [3, 4, 5]})
        fb.load(buffer, tmp_path / "saved")
        assert len(twin) == 2
        twin.add({"x": [6]})
        assert twin[:]["x"].tolist() == buffer[:]["x"].tolist() == [9, 2, 6]
        assert len(list(tmp_path.glob("scratch/*/*/rows"))) == 1


def test_buffers_open_without_their_graph(tmp_path):
    next(pipe := mixed())
    fb.save(pipe, tmp_path)
    with pytest.raises(ValueError, match=r"holds 2 buffer\(s\); pass which=, from 0 to 1"):
        fb.open_buffer(tmp_path)
    alone = [fb.ReplayBuffer(9), fb.ReplayBuffer(99)]
    fb.load(alone, tmp_path)
    for i, buffer in enumerate(pipe.buffer.buffers):
        same(draws(fb.open_buffer(tmp_path, i)), wanted := draws(buffer))
        same(draws(alone[i]), wanted)


def test_a_hindsight_buffer_opens_without_its_unit_but_not_with_another(tmp_path):
    buffer = fb.ReplayBuffer(9, unit=UNITS["hindsight2"][0], sampler=fb.Prioritized())
    fill(buffer, episode([1, 2, 3], "truncated"), [2], ("env_id",))
    fb.save(buffer, tmp_path)
    same([fb.open_buffer(tmp_path)[:]], [buffer[:]])
    with pytest.raises(ValueError, match="unit length was 2, and is None here"):
        fb.open_buffer(tmp_path, unit=UNITS["hindsight"][0])


def test_rows_without_ids_may_start_anew_after_a_load(tmp_path):
    buffer, without = fb.ReplayBuffer(9, unit=fb.Sequences(2)), ("env_id", "episode_id", "step_id")
    buffer.add(to_item(episode([0, 0]), without))
    fb.save(buffer, tmp_path)
    buffer = fb.open_buffer(tmp_path)
    buffer.add(to_item(episode([0, 0], first_obs=50.0), without))
    assert set(buffer.sample(99)["obs"][:, 0].tolist()) == {0, 50}


def test_a_buffer_with_other_keys_is_refused(tmp_path):
    saved, other = fb.ReplayBuffer(2), fb.ReplayBuffer(2)
    saved.add({"x": [1]})
    other.add({"x": [1.5]})
    fb.save(saved, tmp_path)
    with pytest.raises(ValueError, match=r"key 'x' was int64 \[\], and is float32 \[\] here"):
        fb.load(other, tmp_path)
    assert other[:]["x"].tolist() == [1.5]
