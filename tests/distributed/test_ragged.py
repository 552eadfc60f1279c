"""Text and ragged leaves through actors and shards, on a real local Ray."""

from itertools import islice

import pytest
import torch

import fastrl_buffers as fb
from tests.support.ragged import assert_entries_fit, obs_of, plain, steps

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.long]


def with_frames(item):
    for top in ("obs", "next_obs"):
        item[top, "frame"] = item[top, "number"].to(torch.uint8)[:, None, None, None].repeat(1, 1, 32, 32)
    return item


def assert_frames_and_entries_fit(batch):
    assert_entries_fit(batch)
    assert (batch["obs", "frame"] == batch["obs", "number"].to(torch.uint8)[..., None, None, None]).all()


def test_shards_add_sample_read_update_and_save_entries_beside_compressed_frames(tmp_path):
    items = [*map(with_frames, steps(lanes=3))]
    with fb.ShardedBuffer(60, num_shards=2, sampler=fb.Prioritized(), unit=fb.Episodes(), compress=True) as buffer:
        index = torch.cat([buffer.add(item) for item in items])
        rows = torch.cat(items)
        assert (buffer.read(index).exclude("index") == rows).all()
        for batch in (buffer.sample(40), buffer.sample((2, 3)), buffer[:], *fb.Epochs(buffer, 9)):
            assert_frames_and_entries_fit(batch)
        assert set(buffer.sample(5, keys=[("obs", "task")])["obs"].keys()) == {"task"}
        with pytest.raises(TypeError, match="'action' is text"):
            buffer.add(items[0].clone().set("action", fb.Ragged(["a", "b", "c"])))

        fb.save(buffer, tmp_path)
        buffer.update(index[:3], {"obs": obs_of([5, 9, 18]), "action": fb.Ragged([[7], [], [8, 9]])})
        assert_entries_fit(buffer.read(index[:3], ["obs"]))
        assert plain(buffer.read(index[:3])["action"]) == [[7], [], [8, 9]]
        fb.load(buffer, tmp_path)
        assert (buffer.read(index).exclude("index") == rows).all()
        assert_frames_and_entries_fit(fb.open_buffer(tmp_path, 1)[:])


def make_pipe(first_env_id):
    items = [with_frames(item).set("env_id", item["env_id"] + first_env_id) for item in steps(count=30)]
    return fb.StepMerger(items, 2)


def test_actors_send_entries_to_the_learner_and_straight_to_shards(tmp_path):
    with fb.RayStepper(make_pipe, num_actors=1, chunk_size=8) as actors:
        items = list(islice(actors, 2))
        fb.save(actors, tmp_path)
        next(actors)
        fb.load(actors, tmp_path)
        assert (torch.cat([*items, *actors]).exclude("policy_version") == torch.cat([*make_pipe(0)])).all()

        actors.reset()
        with fb.ShardedBuffer(60, num_shards=1) as buffer:
            batches = list(fb.RayReplay(actors, buffer, 6))
            assert len(buffer) == 60
            for batch in (batches[0], batches[-1], buffer[:]):
                assert_frames_and_entries_fit(batch)
