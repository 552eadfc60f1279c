"""ShardedBuffer on a real local Ray, against one ReplayBuffer with the same rows."""

import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch

import fastrl_buffers as fb
from fastrl_buffers.checkpoint.describe import describe
from fastrl_buffers.distributed.shard import FirstPriority
from tests.support.streams import episode, to_item, to_rows

pytestmark = pytest.mark.xdist_group("ray")


def numbered(*counts, first=0):
    """Lane i has counts[i] rows, and `x` numbers them all."""
    lanes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return {"env_id": lanes, "x": first + torch.arange(len(lanes))}


def chi_square(drawn, shares):
    expected = len(drawn) * shares / shares.sum()
    return float(((drawn.bincount(minlength=len(shares)) - expected) ** 2 / expected).sum())


def by_x(batch, key):
    return dict(zip(batch["x"].tolist(), batch[key].tolist()))


def lose(buffer, shard):
    ray.kill(buffer._fb_pool._shards[shard], no_restart=False)
    for _ in range(100):
        known = buffer.losses
        buffer.sizes()
        if buffer.losses > known:
            return
        time.sleep(0.1)


@pytest.fixture(scope="module")
def started():
    with fb.ShardedBuffer(90, num_shards=3, sampler=fb.Prioritized(1, eps=0, normalize="buffer"), seed=0) as buffer:
        yield buffer


@pytest.fixture
def buffer(started):
    started.clear()
    return started


@pytest.mark.long
def test_draws_and_weights_over_unequal_shards_are_one_buffers(buffer):
    rows = numbered(30, 8, 2)
    errors = torch.tensor([0.5, 1, 2, 4]).repeat(10) * torch.tensor([1, 3, 20])[rows["env_id"]]
    one = fb.ReplayBuffer(90, sampler=buffer.sampler, seed=0)
    for each in (buffer, one):
        each.add(rows, errors)
    assert buffer.sizes() == [30, 8, 2]
    small = torch.cat([buffer.sample(3)["x"] for _ in range(400)])
    large = buffer.sample(50_000)
    for drawn in (small, large["x"], large["x"][:2000]):
        assert chi_square(drawn, errors) < 72  # The 99.9% point for 39 degrees of freedom.
    evenly_by_shard = errors / torch.zeros(3).index_add(0, rows["env_id"], errors)[rows["env_id"]]
    assert chi_square(small, evenly_by_shard) > 200

    buffer.sampler.beta = 0.7
    expected = by_x(one.sample(50_000), "weight")
    assert by_x(buffer.sample(50_000), "weight") == pytest.approx(expected)
    single = buffer.sample(1)
    assert single["weight"].item() == pytest.approx(expected[single["x"].item()])


@pytest.mark.long
def test_updates_find_their_shard_and_new_rows_get_the_highest_priority_of_any(buffer):
    buffer.sampler.beta = 1
    buffer.add(numbered(2, 2))
    index = by_x(buffer.sample(200), "index")
    buffer.update_priority([index[0], index[3], index[3]], [2.0, 1, 8])
    buffer.add(numbered(1, 0, 1, first=4))
    expected = {0: 1 / 2, 1: 1, 2: 1, 3: 1 / 8, 4: 1 / 8, 5: 1 / 8}
    assert by_x(buffer.sample(999), "weight") == expected

    with pytest.raises(IndexError, match="never issued"):
        buffer.update_priority([index[0], index[3] + 300], [5.0, 5])
    with pytest.raises(ValueError, match="nan"):
        buffer.update_priority([index[0], index[3]], [5.0, torch.nan])
    with pytest.raises(TypeError, match="'x' has dtype"):
        buffer.add(numbered(1, 1) | {"x": torch.ones(2)})
    assert by_x(buffer.sample(999), "weight") == expected

    buffer.update([index[3], index[0]], {"x": torch.tensor([30, 10])})
    assert buffer[:]["x"].tolist() == [10, 1, 4, 2, 30, 5]
    assert (buffer[::-2]["x"].tolist(), buffer[-1]["x"].item(), len(buffer[9:])) == ([5, 2, 1], 5, 0)
    buffer.add(numbered(0, 30, first=100), torch.ones(30))
    buffer.update_priority([index[3]], [1e9])  # It has left.
    assert buffer.sample_numpy(99)["weight"].min() >= 1 / 8


@pytest.mark.long
def test_an_add_that_ray_repeats_is_made_once(buffer):
    call = buffer._fb_pool._shards[0].call.remote
    rows = {key: leaf.numpy() for key, leaf in numbered(2).items()}
    ray.get([call(token, "add", rows, None, FirstPriority(0, 0.0)) for token in (1, 2, 1)])
    assert len(buffer) == 4


@pytest.mark.long
def test_a_ray_task_writes_to_the_shards_itself(buffer):
    @ray.remote(num_cpus=0)
    def write(copy):
        with copy:
            copy.add({"env_id": torch.arange(6), "x": torch.arange(6)})
            return copy.sample(1)["index"]

    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.update_priority(ray.get(write.remote(buffer)), [1e9])
    assert len(buffer.sample(20)["x"].unique()) == 1
    assert buffer.sizes() == [2, 2, 2]


@pytest.mark.long
def test_save_and_load_cover_it_and_a_lost_shard_is_restored_or_reported(buffer, tmp_path):
    buffer.add(numbered(5, 6, 7), torch.arange(1, 19))
    buffer.sampler.beta = 0.5
    buffer.tasks = {3: "open the drawer"}
    fb.save(buffer, tmp_path)
    files, rows, batch = set(tmp_path.glob("data/*")), to_rows([buffer[:]]), buffer.sample(40)
    buffer.add(numbered(9, 9, 9), torch.ones(27))
    buffer.sampler.beta = 0.1
    buffer.tasks = {}
    fb.load(buffer, tmp_path)
    assert buffer.tasks == fb.open_buffer(tmp_path, 0).tasks == {3: "open the drawer"}
    assert to_rows([buffer[:], buffer.sample(40)]) == [*rows, *to_rows([batch])]
    fb.save(buffer, tmp_path)
    assert set(tmp_path.glob("data/*")) == files
    assert to_rows([fb.open_buffer(tmp_path, i)[:] for i in range(3)]) == rows
    assert dict(describe(tmp_path))["buffer 2"].startswith("7 of 30 rows")
    with pytest.raises(ValueError, match="was a ShardedBuffer"):
        fb.load(fb.ReplayBuffer(90), tmp_path)

    buffer.add(numbered(1, 1, 1, first=50))
    damaged = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-damaged"))
    file = max(damaged.glob("data/*"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(ValueError, match=file.name):
        fb.load(buffer, damaged)
    assert buffer.sizes() == [6, 7, 8]

    old = by_x(buffer.sample(999), "index")[51]
    with pytest.warns(RuntimeWarning, match="shard 1 was lost, and is back at .* with 6 rows"):
        lose(buffer, 1)
    buffer.add(numbered(0, 1, first=60))
    buffer.update([old], {"x": torch.tensor([-1])})  # The new row has the lost one's serial number.
    assert buffer[6:13]["x"].tolist() == [5, 6, 7, 8, 9, 10, 60]
    buffer.update([by_x(buffer.sample(999), "index")[60]], {"x": torch.tensor([-1])})
    assert buffer[12]["x"] == -1

    shutil.rmtree(tmp_path)
    with pytest.warns(RuntimeWarning, match="shard 0 was lost, and is empty now"):
        lose(buffer, 0)
    assert (buffer.sizes(), buffer.losses) == ([0, 7, 8], 2)


@pytest.mark.long
def test_a_shard_that_is_lost_before_any_save_is_reported_and_takes_new_rows():
    with fb.ShardedBuffer(20, num_shards=2) as buffer:
        buffer.add(numbered(2, 3))
        with pytest.warns(RuntimeWarning, match="shard 1 was lost, and is empty now, since the buffer was never saved"):
            lose(buffer, 1)
        assert (buffer.sizes(), buffer.losses) == ([2, 0], 1)
        buffer.add(numbered(0, 1, first=9))
        assert buffer[:]["x"].tolist() == [0, 1, 9]


@pytest.mark.long
def test_sequences_and_pooled_frames_work_since_a_lane_stays_on_one_shard(tmp_path):
    options = {"sampler": fb.Prioritized(1, 1, 0), "unit": fb.Sequences(3, burn_in=1), "optimize_memory": True}
    with fb.ShardedBuffer(200, num_shards=2, memmap_dir=tmp_path, **options) as buffer:
        with pytest.raises(ValueError, match="terminated"):
            buffer.add(numbered(2, 2))
        one = fb.ReplayBuffer(200, **options)
        steps = fb.Store(fb.GymStepper("CartPole-v1", num_envs=3, seed=0, max_steps=90), one)
        assert len(list(fb.ExperienceReplay(steps, buffer, 4, warmup=30, steps_per_batch=6))) == 10

        def sequences(each):
            batch = each.sample(3000)
            each.update_priority(batch["index"], 1 + batch["step_id"][:, 1] + 2 * batch["env_id"][:, 1])
            batch = each.sample(9000).exclude("index")
            starts = (1000 * batch["env_id"] + 100 * batch["episode_id"] + batch["step_id"])[:, 1].tolist()
            return batch[[at for _, at in sorted({start: at for at, start in enumerate(starts)}.items())]].to_dict()

        torch.testing.assert_close(sequences(buffer), sequences(one))
        assert buffer.sizes() == [60, 30]
    assert not list(tmp_path.glob("*/*"))
    with pytest.raises(RuntimeError, match="closed"):
        buffer.sample(1)


@pytest.mark.long
def test_the_limiter_blocks_whichever_side_is_ahead_and_times_out():
    limiter = fb.RateLimiter(2, band=4, warmup=6, timeout=1)
    buffer = fb.ShardedBuffer(1000, num_shards=2, sampler=fb.Uniform(False), unit=fb.Episodes(), limiter=limiter)
    with buffer, ThreadPoolExecutor(1) as thread:

        def add(number, length=1):
            buffer.add(to_item(episode([1] * length, "terminated", lane=int(number > 0), number=number)))

        add(0, 3), add(1, 2)
        with pytest.raises(TimeoutError, match="sample waited 1 s for more adds"):
            buffer.sample(1)
        add(2), add(3, 3)  # The balance is 6.
        with pytest.raises(TimeoutError, match="add waited 1 s for more samples"):
            add(4)
        with pytest.raises(ValueError, match="batch_size=5"):
            buffer.sample(5)
        assert len(buffer) == 9

        waiting = thread.submit(add, 4)
        time.sleep(0.3)
        assert not waiting.done()
        batch = buffer.sample(4)
        waiting.result()
        assert len(set(batch["episode_id"][:, 0].tolist())) == 4
        assert batch["mask"].sum(1).tolist() == [[3, 2, 1, 3, 1][i] for i in batch["episode_id"][:, 0]]

        waiting = thread.submit(lambda: [add(number) for number in range(5, 60)])
        for sampled in range(4, 116, 2):  # Unchecked, samples would be ahead at once.
            buffer.sample(2)
            assert -4 - 2 - 2 <= (len(buffer) - 6) * 2 - (sampled + 2) <= 4 + 2
        waiting.result()
        assert len(pickle.loads(ray.cloudpickle.dumps(buffer))) == 65


@pytest.mark.long
def test_single_rows_and_lists_take_their_columns_dtypes():
    with fb.ShardedBuffer(10, num_shards=2) as buffer:
        first = buffer.add_one(obs=torch.ones(2), reward=0.5)
        later = buffer.add({"obs": [[2.0, 3.0]], "reward": [1]})
        rows = buffer.read(torch.cat([first, later]))
        assert (rows["reward"].dtype, rows["reward"].tolist()) == (torch.float32, [0.5, 1])
        assert rows["obs"].tolist() == [[1, 1], [2, 3]]
