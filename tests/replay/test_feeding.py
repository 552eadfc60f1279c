"""A buffer, a Mixer and Epochs beside the streams that feed them."""

import pickle
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.stages import Passing
from tests.support.streams import column, episode, to_item, to_items


def paying(amount, seed, **options):
    def make():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: amount)

    return fb.GymStepper(make, seed=seed, **options)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))
def test_two_steppers_in_one_lane_are_refused_before_any_splice(first_turn, second_turn, num_envs):
    buffer = fb.ReplayBuffer(200, unit=fb.NStep(3, gamma=1), seed=0)
    turns = [(paying(0.0, 0, num_envs=num_envs), first_turn), (paying(9.0, 5, num_envs=num_envs), second_turn)]
    refusal = ""
    try:
        for stepper, steps in turns * 6:
            buffer.add(torch.cat([next(stepper) for _ in range(steps)]))
    except ValueError as error:
        refusal = str(error)
    assert "own first_env_id" in refusal or first_turn != second_turn
    batch = torch.cat(list(fb.Epochs(buffer, 200)))
    assert ((batch["reward"] == 0) | (batch["reward"] == 9 * batch["span"])).all()


@given(
    st.integers(1, 3),
    st.lists(st.integers(1, 9), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 4)), max_size=30),
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.booleans(),
)
@example(2, [9, 9, 9], [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 1), (0, 0, 1)], [1], False)  # In one of two lanes.
@example(1, [9, 9, 9], [(0, 0, 1), (1, 0, 1), (2, 0, 1), (0, 0, 1)], [1], False)  # Among three streams.
@example(1, [9, 2, 9], [(0, 0, 2), (1, 0, 2), (0, 0, 1)], [1], True)  # After the other stream's flag.
@example(1, [9, 9, 9], [(0, 0, 1), (1, 0, 1), (0, 0, 1)], [1, 2], False)  # In an item that has one of the twins.
def test_streams_that_share_lanes_are_refused_just_where_they_would_be_spliced(lanes, lengths, turns, sizes, compress):
    """Each turn gives some steps of one stream in one lane. A row's action names its stream."""
    rows, taken = [], Counter()
    for stream, lane, steps in turns:
        for _ in range(steps):
            time = taken[stream, lane % lanes]
            taken[stream, lane % lanes] += 1
            number, step = divmod(time, lengths[stream])
            row = episode([0] * lengths[stream], "terminated", lane=lane % lanes << 40, number=number)[step]
            obs = 1000.0 * stream + time
            rows.append(row | {"obs": obs, "next_obs": obs + 1, "action": stream})

    last, first_splice = {}, None
    for place, row in enumerate(rows):
        before, last[row["env_id"]] = last.get(row["env_id"]), row
        goes_on = before and (before["episode_id"], before["step_id"] + 1) == (row["episode_id"], row["step_id"])
        if goes_on and before["action"] != row["action"]:
            first_splice = place
            break

    buffer = fb.ReplayBuffer(200, unit=fb.Sequences(2), compress=compress)
    for item in to_items(rows, sizes):
        if first_splice is not None and len(buffer) + len(item) > first_splice:
            held = len(buffer)
            with pytest.raises(ValueError, match=f"env_id {rows[first_splice]['env_id']}.*own first_env_id"):
                buffer.add(item)
            assert len(buffer) == held
            break
        buffer.add(item)


def test_an_open_end_that_has_left_the_buffer_hides_no_splice():
    for lane in range(1, 30):  # Some of these share a bucket with lane 0.
        buffer, first = fb.ReplayBuffer(8, unit=fb.Sequences(2)), episode([0, 0])
        others = episode([0] * 5, lane=-5)
        rows = [*episode([0], lane=lane), *others[:4], first[0], *episode([0], first_obs=9.0)]
        for row in [*rows, *episode([0], lane=lane, number=1), others[4]]:
            buffer.add_one(row)
        with pytest.raises(ValueError, match="own first_env_id"):
            buffer.add_one(first[1])


def test_a_splice_of_images_is_refused_though_they_are_stored_as_jpeg():
    shades = np.add.outer(np.arange(32), np.arange(32))[..., None] * [1, 2, 3]
    frames = torch.tensor(shades + np.random.default_rng(0).integers(9, size=(2, 6, 32, 32, 3)), dtype=torch.uint8)
    first, second = (to_item(episode([0] * 5)).update({"obs": own[:-1], "next_obs": own[1:]}) for own in frames)
    buffer = fb.ReplayBuffer(99, unit=fb.Sequences(2), compress="jpeg")
    buffer.add(first[:3]), buffer.add(second[:3])
    with pytest.raises(ValueError, match="own first_env_id"):
        buffer.add(first[3:])
    assert buffer.add(second[3:]) == range(6, 8)


def test_a_new_stepper_may_follow_a_warm_up_though_observations_flicker():
    def flicker(item):
        return {key: item[key] * (torch.rand(len(item), 1) < 0.5) for key in ("obs", "next_obs")}

    torch.manual_seed(0)
    buffer = fb.ReplayBuffer(9999, unit=fb.NStep(3))
    for seed, steps in ((0, 10), (100, 20)):
        for item in paying(0.0, seed, num_envs=32, max_steps=32 * steps).map(flicker):
            buffer.add(item)
    assert len(buffer) == 32 * 30


def test_streams_that_follow_each_other_in_one_lane_are_taken():
    buffer, first = fb.ReplayBuffer(99, unit=fb.NStep(3, gamma=1)), paying(0.0, 0)
    for stepper, steps in [(first, 5), (paying(9.0, 1), 9), (paying(9.0, 1), 12), (first, 5)]:
        for _ in range(steps):
            buffer.add(next(stepper))
    batch = next(fb.Epochs(buffer, 99))
    assert Counter(batch["span"].tolist()) == {1: 4, 2: 4, 3: 23}


@pytest.mark.parametrize(
    "sequences",
    [
        lambda items: fb.Unroller(items, 4),
        lambda items: fb.Minibatcher(items, 1, sequence_length=4, cross_episodes=True),
        lambda items: fb.ExperienceReplay(items, fb.ReplayBuffer(9, unit=fb.Sequences(4)), 1),
    ],
)
def test_a_users_is_first_is_never_overwritten_by_other_values(sequences):
    item = to_item(episode([1] * 4, "terminated"))
    assert next(sequences([item.clone().set("is_first", item["step_id"] == 0)]))["is_first"].sum() == 1
    with pytest.raises(ValueError, match=r"'is_first'.*rename or exclude"):
        next(sequences([item.set("is_first", item["step_id"] == 2)]))


def signals(gamma):
    return fb.RewardSignals(to_items(episode([1] * 4, "truncated")), {"env": fb.Extrinsic(gamma=gamma)})


def discounts(buffer):
    batch = buffer.sample(99)
    return set(batch["discount"][batch["span"] == 2].tolist())


def test_n_step_follows_the_streams_gamma_also_in_a_copy_and_after_a_load(tmp_path):
    buffer = fb.fill(signals(0.5), fb.ReplayBuffer(9, unit=fb.NStep(2)))
    fb.save(buffer, tmp_path)
    fb.load(loaded := fb.ReplayBuffer(9, unit=fb.NStep(2)), tmp_path)
    for each in (buffer, loaded, fb.open_buffer(tmp_path), pickle.loads(pickle.dumps(buffer))):
        assert (each.unit.gamma, each.spec.gamma, discounts(each)) == (0.5, 0.5, {0.25})


def test_n_step_follows_a_signals_gamma_as_it_is_annealed():
    buffer = fb.ReplayBuffer(9, unit=fb.NStep(2))
    batches = fb.ExperienceReplay(steps := signals(0.5), buffer, 99)
    next(batches)
    steps.signals["env"].gamma = 0.25
    assert next(batches)["discount"].min() == 0.0625


def test_n_step_refuses_another_gamma_than_the_streams_and_one_that_is_hidden():
    with pytest.raises(ValueError, match="gamma"):
        fb.Store(signals(0.5), fb.ReplayBuffer(9, unit=fb.NStep(2, 0.9)))
    with pytest.raises(ValueError, match="env_reward"):
        fb.fill(list(signals(0.5)), fb.ReplayBuffer(9, unit=fb.NStep(2))).sample(1)


def of_task(text, rows=4):
    item = to_item(episode([1] * rows, "terminated")).set("task_index", torch.zeros(rows, dtype=torch.int64))
    return Passing([item]).map(lambda item: {}, tasks={0: text})


def test_a_buffer_keeps_the_tasks_of_its_streams_apart():
    buffer = fb.ReplayBuffer(99)
    list(fb.ExperienceReplay(of_task("open"), buffer, 1))
    list(fb.Store(of_task("close", 2), buffer))
    assert [buffer.tasks[index] for index in buffer[:]["task_index"].tolist()] == ["open"] * 4 + ["close"] * 2


def test_a_mixer_keeps_its_buffers_tasks_apart():
    mixer = fb.Mixer([fb.fill(of_task(text), fb.ReplayBuffer(9)) for text in ("open", "close", "open")], [1, 1, 1])
    for batch in (mixer.sample(9), mixer.read(mixer.indices), next(fb.Epochs(mixer, 9))):
        texts = [mixer.tasks[index] for index in batch["task_index"].tolist()]
        assert texts == [("open", "close", "open")[source] for source in batch["source"].tolist()]
    assert fb.Epochs(mixer, 9).spec.tasks == mixer.tasks == {0: "open", 1: "close"}


def test_single_steps_beside_n_step_rows_get_their_own_span_and_discount():
    items = to_items(episode([1] * 3, "terminated"))
    merged, single = fb.fill(fb.StepMerger(items, 3, gamma=0.5), fb.ReplayBuffer(9)), fb.fill(items, fb.ReplayBuffer(9))
    batch = fb.Mixer([merged, single], [1, 1], keys=["obs", "reward"]).sample(200)
    found = zip(*(batch[key].tolist() for key in ("source", "obs", "reward", "span", "discount")), strict=True)
    assert set(found) == {
        *[(0, 0, 1.75, 3, 0), (0, 1, 1.5, 2, 0), (0, 2, 1, 1, 0)],
        *[(1, 0, 1, 1, 0.5), (1, 1, 1, 1, 0.5), (1, 2, 1, 1, 0)],
    }


def numbered(start, stop):
    buffer = fb.ReplayBuffer(stop - start)
    buffer.add({"x": torch.arange(start, stop)})
    return buffer


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 4), st.integers(1, 9), st.integers(1, 2))
def test_epochs_keeps_a_mixers_ratios_and_draws_each_buffer_without_replacement(first, second, ratio, size, ranks):
    mixer = fb.Mixer([numbered(0, first), numbered(100, 100 + second)], [ratio, 1])
    runs = [list(fb.Epochs(mixer, size, seed=0, rank=rank, world_size=ranks)) for rank in range(ranks)]
    for batches in runs:
        sources = column(batches, "source")
        assert len(sources) == -(-(first + second) // ranks)
        assert abs(sum(sources) - len(sources) / (ratio + 1)) <= 1
    counts = Counter(x for batches in runs for x in column(batches, "x"))
    for rows in (range(first), range(100, 100 + second)):
        assert max(counts[x] for x in rows) - min(counts[x] for x in rows) <= 1


def test_a_mixer_calls_the_methods_of_a_subclass():
    class Noting(fb.ReplayBuffer):
        def __getattribute__(self, name):
            if name in ("add", "sample", "update_priority", "update"):
                called.append(name)
            return super().__getattribute__(name)

        def add(self, steps, error=None):
            return super().add(steps.exclude("action"), error)

    called, mixer = [], fb.Mixer([Noting(9)], [1])
    batch = next(fb.ExperienceReplay(fb.GymStepper("CartPole-v1"), mixer, 1))
    mixer.update_priority(batch["index"], [1])
    mixer.update(batch["index"], batch.select("obs"))
    assert (called, "action" in batch) == (["add", "sample", "update_priority", "update"], False)


def test_nbytes_counts_links_and_priorities():
    sizes = []
    for options in ({}, {"sampler": fb.Prioritized()}, {"unit": fb.NStep(2)}):
        sizes.append(fb.fill([to_item(episode([1] * 1000))], fb.ReplayBuffer(1000, **options)).nbytes / 1000)
    assert sizes[0] == 46
    assert 8 <= sizes[1] - sizes[0] <= 10
    assert 70 <= sizes[2] - sizes[0] <= 95


def test_updates_of_compressed_frames_give_back_the_memory_of_the_old_ones():
    rng = np.random.default_rng(0)

    def frames(count):
        return {key: rng.integers(0, 256, (count, 1, 32, 32), np.uint8) for key in ("obs", "next_obs")}

    buffer = fb.ReplayBuffer(2000, compress=True)
    buffer.add(wanted := frames(2000))
    for _ in range(40):
        buffer.update(index := rng.choice(2000, 200, replace=False), new := frames(200))
        for key, leaf in new.items():
            wanted[key][index] = leaf
    assert buffer.nbytes < 1.3 * 2 * 2000 * 1024
    assert all(np.array_equal(buffer[:][key], leaf) for key, leaf in wanted.items())


def test_an_attached_copy_follows_the_gamma_that_the_owner_was_fed(tmp_path):
    with fb.ReplayBuffer(9, unit=fb.NStep(2), memmap_dir=tmp_path) as buffer:
        fb.fill(signals(0.5), buffer)
        assert discounts(fb.ReplayBuffer.attach(tmp_path)) == {0.25}


def test_a_gamma_that_is_assigned_to_n_step_holds_also_after_a_load(tmp_path):
    saved, loaded = (fb.ExperienceReplay(signals(0.5), fb.ReplayBuffer(9, unit=fb.NStep(2)), 1) for _ in range(2))
    next(saved)
    saved.buffer.unit.gamma = 0.25
    fb.save(saved, tmp_path)
    fb.load(loaded, tmp_path)
    for batches in (saved, loaded):
        list(batches)
        assert discounts(batches.buffer) == {0.0625}


def test_a_load_refuses_a_stage_that_would_follow_another_gamma_than_was_saved(tmp_path):
    def build(**options):
        return fb.Returns(fb.ScaleRewards(to_items(episode([1], "terminated")), gamma=0.5), **options)

    fb.save(build(gamma=0.9), tmp_path)
    with pytest.raises(ValueError, match=r"Returns's gamma was 0\.9, and is 0\.5 here"):
        fb.load(build(), tmp_path)


def test_a_buffer_drops_a_space_that_its_rows_do_not_fit():
    steps = fb.GymStepper("CartPole-v1").map(lambda item: {key: item[key][:, :2] for key in ("obs", "next_obs")})
    next(fb.Store(steps, buffer := fb.ReplayBuffer(9)))
    assert (buffer.spec.observation_space, buffer.spec.action_space.n) == (None, 2)
