"""Reading by index and by key: `read`, `shift`, `keys=`, several batches at once, and priorities."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.grid import SAMPLERS, STORAGES, UNITS, assert_equal, fill, new_buffer, seen
from tests.support.streams import episode, ragged, sizes, to_item

pytestmark = [
    pytest.mark.usefixtures("small_frames_are_compressed"),
]
LINKING_UNITS = [name for name in UNITS if name != "rows"]


@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=settings().max_examples // 4)
@given(ragged(least=20), sizes, st.integers(8, 30), st.sampled_from(LINKING_UNITS), st.booleans(), st.data())
def test_read_and_shift_agree_with_the_reference(storage, rows, cut, capacity, unit, mixed, data):
    with new_buffer(storage, capacity, unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut)
        assert buffer.indices == range(held[0]["action"], len(rows))
        reader = fb.Mixer([fb.ReplayBuffer(9, unit=buffer.unit), buffer], [1, 1]) if mixed else buffer
        places = data.draw(st.lists(st.integers(0, len(held) - 1), min_size=6, max_size=6))
        steps = data.draw(st.lists(st.integers(-9, 9), min_size=6, max_size=6))
        index = torch.as_tensor(reader.indices)[places].view(2, 3)
        reached, moved = reader.shift(index, torch.tensor(steps).view(2, 3))

        wanted = [reference.shifted(held, held[place], step) for place, step in zip(places, steps)]
        assert moved.flatten().tolist() == [distance for _, distance in wanted]
        found = reader.read(reached).cpu()
        assert torch.equal(found["index"], reached.cpu())
        for key in held[0]:
            column = torch.tensor([row[key] for row, _ in wanted]).view(2, 3)
            assert_equal(found[key], seen(column) if key in ("obs", "next_obs") else column)
        assert torch.equal(buffer[torch.tensor(places)]["action"].cpu(), torch.tensor(places) + held[0]["action"])


@pytest.mark.grid(1)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
def test_keys_choose_among_the_leaves_of_the_same_sample(storage, unit):
    rows = [row | {"action": i} for i, row in enumerate(episode(range(6), "terminated") + episode([7, 8], number=1))]
    for keys in (["obs"], [("next_obs", "stack"), "reward"], ["action", "weight"]):
        with new_buffer(storage, 9, unit=UNITS[unit][0]) as chosen, new_buffer("ram", 9, unit=UNITS[unit][0]) as whole:
            fill(chosen, rows, [3]), fill(whole, rows, [3])
            batch, wanted = chosen.sample(20, keys=keys).cpu(), whole.sample(20)
            added = set(wanted.keys()) - set(rows[0]) - {"mask"}
            masks = [("mask", key) for key in keys] if "offsets" in unit else ["mask"]
            assert_equal(batch, wanted.select(*keys, *added, *masks, strict=False).to_dict())


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("unit", ["rows", "sequences", "n-step", "offsets"])
def test_several_batches_in_one_call_are_those_of_several_calls(sampler, unit):
    together, apart = (fb.ReplayBuffer(40, sampler=SAMPLERS[sampler], unit=UNITS[unit][0], seed=0) for _ in range(2))
    for buffer in (together, apart):
        fill(buffer, episode(range(30)), [7])
    batches = together.sample((3, 4))
    assert_equal(batches, torch.stack([apart.sample(4) for _ in range(3)]).to_dict())
    assert together.sample_numpy((3, 4))["index"].shape == batches["index"].shape

    for batch in batches:
        apart.update_priority(batch["index"], torch.full((4,), 7.0))
    together.update_priority(batches["index"], torch.full((3, 4), 7.0))
    assert torch.equal(together.priorities(together.indices), apart.priorities(apart.indices))


def numbered(capacity=4, **options):
    buffer = fb.ReplayBuffer(capacity, seed=0, **options)
    buffer.add(to_item(episode(range(6))))
    return buffer


def test_add_gives_the_serial_numbers_that_every_method_takes():
    buffer = fb.ReplayBuffer(4, sampler=fb.Prioritized(alpha=1, eps=0))
    assert (buffer.indices, buffer.nbytes) == (range(0), 0)
    assert buffer.add({"x": torch.arange(3)}) == range(3)
    index = buffer.add({"x": torch.arange(2)})
    assert (index, buffer.indices) == (range(3, 5), range(1, 5))
    buffer.update(index, {"x": [7, 8]})
    buffer.update_priority(index, [2, 3])
    assert buffer.read(buffer.indices)["x"].tolist() == [1, 2, 7, 8]
    assert buffer.priorities(buffer.indices).tolist() == [1, 1, 2, 3]
    assert (buffer.read(4).shape, buffer.read([]).shape, buffer.read(np.int32([[4]])).shape) == ((), (0,), (1, 1))

    frozen = fb.ReplayBuffer(4, freeze_when_full=True)
    assert [list(frozen.add({"x": torch.arange(3)})) for _ in range(3)] == [[0, 1, 2], [3], []]


def test_priorities_are_those_of_the_errors_and_the_highest_can_be_reset():
    buffer = fb.ReplayBuffer(9, sampler=fb.Prioritized(alpha=0.5, eps=1))
    index = buffer.add({"x": [0, 1]}, error=[-99, 3])
    assert buffer.priorities(index).tolist() == [10, 2]
    buffer.update_priority([0], [8])
    before = buffer.add({"x": [2]})
    buffer.update_priority(before, [0])
    unsampled = buffer.add({"x": [3]})
    assert buffer.priorities(unsampled).tolist() == [10]
    buffer.update_priority(unsampled, [0])
    buffer.reset_max_priority()
    buffer.add({"x": [4]})
    assert buffer.priorities(buffer.indices).tolist() == [3, 2, 1, 1, 3]
    assert numbered().priorities([5]).tolist() == [1]


def test_a_mixer_reads_resets_and_counts_in_each_buffer():
    buffers = [fb.ReplayBuffer(9, sampler=fb.Prioritized(alpha=1, eps=0), seed=0) for _ in range(2)]
    buffers[1].add({"x": [10, 11], "y": [0, 0]}, error=[5, 6])
    mixer = fb.Mixer(buffers, [1, 1])
    index = mixer.add({"x": [1], "y": [0]}, error=[9])
    mixer.update_priority(index, [2])
    mixer.reset_max_priority()
    mixer.add({"x": [2], "y": [0]})
    assert mixer.priorities(mixer.indices).tolist() == [2, 2, 5, 6]
    assert mixer.read(mixer.indices.flip(0))["x"].tolist() == [11, 10, 2, 1]
    assert mixer.nbytes == sum(buffer.nbytes for buffer in mixer.buffers) > 4 * 16
    batches = mixer.sample((3, 2), keys=["x"])
    assert (set(batches.keys()), batches["source"].tolist()) == ({"x", "index", "weight", "source"}, [[0, 1]] * 3)
    with pytest.raises(ValueError, match=r"'z'.*buffer 0"):
        mixer.sample(2, keys=["z"])


def test_experience_replay_and_batches_take_keys():
    buffer, steps = fb.ReplayBuffer(99), fb.GymStepper("CartPole-v1", seed=0, max_steps=9)
    for pipe in (fb.ExperienceReplay(steps, buffer, 2, keys=["obs"]), fb.Batches(buffer, 2, keys=["obs"])):
        assert set(next(pipe).keys()) == {"obs", "index", "weight"}
    assert "next_obs" in buffer[:]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda buffer: buffer.read([5, 1]), IndexError, "index 1 has left the buffer"),
        (lambda buffer: buffer.read([6]), IndexError, "index 6 was never issued"),
        (lambda buffer: buffer.read([-1]), IndexError, "index -1 was never issued"),
        (lambda buffer: buffer.read([2.0]), TypeError, "index"),
        (lambda buffer: buffer.priorities([0]), IndexError, "index 0 has left the buffer"),
        (lambda buffer: buffer.shift([0], 1), IndexError, "index 0 has left the buffer"),
        (lambda buffer: buffer.shift([2, 3], [1, 2, 3]), ValueError, "steps"),
        (lambda buffer: buffer.shift([2], 0.5), TypeError, "steps"),
        (lambda buffer: buffer[torch.tensor([4])], IndexError, "4"),
        (lambda buffer: buffer.read([2], keys=["observation"]), ValueError, "'observation'.*'obs'"),
        (lambda buffer: buffer.sample(2, keys=[("obs", "x")]), ValueError, r"\('obs', 'x'\)"),
        (lambda buffer: buffer.sample((1, 2, 3)), ValueError, "batch_size"),
        (lambda buffer: buffer.sample((0, 2)), ValueError, "batch_size"),
        (lambda buffer: numbered().shift([2], 1), ValueError, "give the buffer one, such as unit="),
    ],
)
def test_a_wrong_index_or_key_is_named_and_changes_nothing(call, error, message):
    buffer, twin = numbered(unit=fb.NStep(2)), numbered(unit=fb.NStep(2))
    with pytest.raises(error, match=message):
        call(buffer)
    assert_equal(buffer.sample(9), twin.sample(9).to_dict())


def test_a_shift_of_any_distance_stops_at_the_ends():
    index, moved = numbered(unit=fb.NStep(1)).shift([3, 3], [2**63 - 1, -(2**63)])
    assert (index.tolist(), moved.tolist()) == ([5, 2], [2, -1])


def long_episodes(seed, count, takes_turns):
    """Rows of three lanes with rare ends and breaks. Each has its number as `x`, and that of its unbroken `run`."""
    rng, rows, lanes = np.random.default_rng(seed), [], {lane: [0, 0, lane] for lane in range(3)}
    for x in range(count):
        lane = x % 3 if takes_turns else int(rng.integers(3))
        episode_id, step_id, run = lanes[lane]
        ends, breaks = rng.random(2) < 0.004
        rows.append([x, run, lane, episode_id, step_id, ends])
        following = [episode_id + 1, 0] if ends else [episode_id, step_id + 1 + 2 * breaks]
        lanes[lane] = [*following, 3 + x if ends or breaks else run]
    columns = dict(zip(("x", "run", "env_id", "episode_id", "step_id", "truncated"), np.array(rows).T))
    return columns | {"truncated": columns["truncated"] > 0, "terminated": np.zeros(count, bool)}


@settings(max_examples=20)
@given(st.integers(0, 99), st.booleans(), st.sampled_from([700, 3000]))
def test_long_shifts_agree_with_a_search_while_rows_come_and_go(seed, takes_turns, capacity):
    rows, rng = long_episodes(seed, 2400, takes_turns), np.random.default_rng(seed)
    buffer = fb.ReplayBuffer(capacity, unit=fb.Sequences(2, cross_episodes=True))
    for start, stop in ((0, 500), (500, 501), (501, 1500), (1500, 1800), (1800, 2400)):
        buffer.add({key: column[start:stop] for key, column in rows.items()})
        held = np.array(buffer.indices)
        index, steps = rng.choice(held, 40), rng.integers(-400, 400, 40)
        for row, step, *found in zip(index, steps, *buffer.shift(index, steps)):
            run = held[rows["run"][held] == rows["run"][row]].tolist()
            place = min(max(run.index(row) + step, 0), len(run) - 1)
            assert found == [run[place], place - run.index(row)]


@pytest.mark.parametrize("takes_turns", [True, False])
def test_hindsight_draws_evenly_from_the_rest_of_a_long_episode(takes_turns):
    rows = long_episodes(0, 3000, takes_turns)
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), rows["x"][:, None])
    buffer = fb.ReplayBuffer(3000, unit=fb.Hindsight(lambda got, goal, info: 0.0 * got[:, 0], ratio=1), seed=0)
    buffer.add(rows | {"obs": goals, "next_obs": goals, "reward": np.zeros(3000, np.float32)})
    batch, shares = buffer.sample(4000), []
    for row, goal in zip(batch["x"].tolist(), batch["obs", "desired_goal"][:, 0].tolist()):
        rest = (row + np.flatnonzero(rows["run"][row:] == rows["run"][row])).tolist()
        shares.append((rest.index(goal) + 0.5) / len(rest))
    assert np.histogram(shares, 4, (0, 1))[0] == pytest.approx([1000] * 4, abs=110)
