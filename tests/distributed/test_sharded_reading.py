"""Reading by index, users' samplers, the units and compressed frames, in a ShardedBuffer on a real local Ray."""

import pickle

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.distributed import parcels
from fastrl_buffers.distributed.parcels import to_wire
from fastrl_buffers.storage.pool_choice import FrameOptions
from tests.support.graphs import InTurn, same
from tests.support.grid import UNITS, check_entries, fill
from tests.support.pickled import frames
from tests.support.streams import episode

pytestmark = pytest.mark.xdist_group("ray")


def two_lanes():
    """Interleaved rows with episode ends and a break. A row's action is its number."""
    lanes = [
        [*episode([1] * 7, "terminated"), *episode([2] * 9, "truncated", number=1), *episode([3] * 5, number=2)],
        [*episode([4] * 6, number=3), *episode([5] * 15, "terminated", number=5)],
    ]
    rows = [row | {"env_id": lane} for pair in zip(*lanes) for lane, row in enumerate(pair)]
    return [row | {"action": i, "obs": float(i), "next_obs": i + 2.0} for i, row in enumerate(rows)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("unit", "sampler"), [("n-step", fb.Recent(6)), ("offsets, no pad", fb.OnlineQueue(fb.Prioritized()))]
)
def test_samples_epochs_and_lookups_agree_with_the_reference(unit, sampler):
    unit, starts_of = UNITS[unit]
    with fb.ShardedBuffer(30, num_shards=2, sampler=sampler, unit=unit, seed=0) as buffer:
        held = fill(buffer, two_lanes(), [3, 8])
        starts = starts_of(held)
        eligible = sorted(after[0]["action"] for _, after in starts)

        def checked(batch):
            batch["index"] = buffer.read(batch["index"], ["action"])["action"]
            return check_entries(batch, unit, held, starts)

        assert set(checked(buffer.sample(300))) == set(eligible[-6:] if isinstance(sampler, fb.Recent) else eligible)
        assert sorted(start for batch in fb.Epochs(buffer, 7) for start in checked(batch)) == eligible

        one = fb.ReplayBuffer(30, unit=unit)
        fill(one, two_lanes(), [3, 8])
        index = buffer.indices
        serials, steps = buffer.read(index, ["action"])["action"], torch.arange(30) % 9 - 4
        (reached, moved), (wanted, wanted_moved) = buffer.shift(index, steps), one.shift(serials, steps)
        assert torch.equal(moved, wanted_moved)
        same([buffer.read(reached).exclude("index")], [one.read(wanted).exclude("index")])
        assert buffer.sample((2, 3), keys=["reward"]).shape == (2, 3)
        with pytest.raises(ValueError, match="'nothing'"):
            buffer.sample(2, keys=["nothing"])

        fill(buffer, [row | {"episode_id": row["episode_id"] + 9} for row in two_lanes()], [9])
        with pytest.raises(IndexError, match=f"index {index[0]} has left"):
            buffer.read(index[:1])


@pytest.mark.long
def test_compressed_shards_and_a_users_sampler_are_saved(tmp_path):
    rows = torch.cat(frames()).set("env_id", torch.arange(60) // 30)
    with fb.ShardedBuffer(60, num_shards=2, compress=True, sampler=InTurn()) as buffer:
        index = buffer.add(rows)
        same([buffer.read(index).exclude("index")], [rows])
        assert buffer.nbytes < rows["obs"].nbytes / 10
        buffer.sample(7)
        fb.save(buffer, tmp_path)
        with pytest.raises(ValueError, match="your own sampler"):
            fb.open_buffer(tmp_path, 0).sample(1)
        wanted = buffer.sample(60)
        assert sorted(wanted["x"].tolist()) == list(range(60))
        same([wanted.exclude("index", "weight")], [rows[wanted["x"]]])
        buffer.sample(5)
        fb.load(buffer, tmp_path)
        same([buffer.sample(60)], [wanted])


@pytest.mark.long
def test_actors_send_compressed_chunks_straight_to_the_shards():
    def make_pipe(first_env_id):
        return fb.GymStepper("fastrl_buffers.examples._tasks:Catch-v0", seed=0, max_steps=200)

    buffer = fb.ShardedBuffer(200, num_shards=1, compress=True, unit=fb.NStep(2))
    with buffer, fb.RayReplay(fb.RayStepper(make_pipe, num_actors=1, chunk_size=50), buffer, 4) as batches:
        assert {batch["obs"].shape for batch in batches} <= {(4, 4, 81, 81)}
        assert torch.equal(buffer[:]["next_obs"], torch.cat(list(make_pipe(0)))["next_obs"])


@pytest.mark.parametrize("compress", [True, "jpeg"])
def test_a_chunk_travels_in_a_tenth_of_its_bytes_and_loses_nothing(compress):
    rows = dict(torch.cat(frames()))
    message = pickle.dumps(parcels.parcel_of_rows(to_wire(rows), FrameOptions(compress=compress)))
    assert len(message) < rows["obs"].nbytes / 10
    torch.testing.assert_close(parcels.open_parcel(pickle.loads(message)), rows, rtol=0, atol=0)


@pytest.mark.long
def test_fill_pushes_no_row_out_of_the_shard_that_takes_a_lane():
    reader = fb.read_arrays(
        {"observations": torch.arange(8), "actions": torch.arange(8), "timeouts": torch.arange(8) % 2}
    )
    with fb.ShardedBuffer(8, num_shards=2) as buffer:
        episodes = list(reader)
        with pytest.raises(ValueError, match="a shard of buffer has no room for 8 more rows of source after 0,"):
            fb.fill(reader, buffer)
        assert not len(buffer)
        with pytest.raises(ValueError, match="a shard of buffer has no room for 2 more rows of source after 4,"):
            fb.fill(episodes, buffer)
        assert buffer[:]["action"].tolist() == [0, 1, 2, 3]
