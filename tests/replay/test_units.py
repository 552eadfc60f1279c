"""Sequences and Episodes: the worked cases, and what they refuse. test_grid has the property tests."""

from collections import Counter

import pytest
import torch

import fastrl_buffers as fb
from tests.support import reference
from tests.support.streams import IDS, episode, to_item, to_items, to_rows


def filled(rows, unit, capacity=100, **options):
    buffer = fb.ReplayBuffer(capacity, unit=unit, seed=0, **options)
    for item in to_items(rows, (1, 3)):
        buffer.add(item)
    return buffer


def shares(buffer, key="obs"):
    counts = Counter(map(tuple, buffer.sample(40_000)[key].tolist()))
    return pytest.approx({window: count / 40_000 for window, count in counts.items()}, abs=0.01)


def a_then_b(a, b):
    return episode([1] * a, "truncated") + episode([1] * b, "terminated", number=1, first_obs=10.0)


def test_a_window_never_reaches_into_overwritten_rows():
    assert shares(filled(a_then_b(4, 4), fb.Sequences(3), capacity=6)) == {(10, 11, 12): 0.5, (11, 12, 13): 0.5}


def test_history_that_has_left_is_padding():
    assert shares(filled(episode([1] * 5), fb.Sequences(3, burn_in=1), capacity=3)) == {(2, 2, 3, 4): 1}


def test_episodes_count_by_their_windows_and_a_short_one_is_no_error():
    buffer = filled(a_then_b(3, 5) + episode([1], "truncated", number=2), fb.Sequences(3))
    assert shares(buffer) == dict.fromkeys([(0, 1, 2), (10, 11, 12), (11, 12, 13), (12, 13, 14)], 0.25)


def test_a_sequence_stays_in_its_lane_where_lanes_interleave():
    a, b = episode([1, 1]), episode([1, 1], lane=1, first_obs=10.0)
    assert shares(filled([a[0], b[0], a[1], b[1]], fb.Sequences(2))) == {(0, 1): 0.5, (10, 11): 0.5}


def test_prioritize_ends_gives_an_episodes_late_starts_to_its_last_whole_sequence():
    buffer = filled(episode([1] * 10, "terminated"), fb.Sequences(4, prioritize_ends=True))
    assert shares(buffer) == {tuple(range(t, t + 4)): 0.4 if t == 6 else 0.1 for t in range(7)}


def test_a_burn_in_is_padded_on_the_left_and_a_short_sequence_on_the_right():
    batch = filled(episode([1, 2, 4], "terminated"), fb.Sequences(2, burn_in=2, stride=2, pad=True)).sample(50)
    keys = ("obs", "index", "reward", "mask", "is_first")
    assert {tuple(tuple(sequence[key].tolist()) for key in keys) for sequence in batch} == {
        ((0, 0, 0, 1), (0, 0, 0, 1), (0, 0, 1, 2), (0, 0, 1, 1), (0, 0, 1, 0)),
        ((0, 1, 2, 2), (0, 1, 2, 2), (1, 2, 4, 0), (1, 1, 1, 0), (1, 0, 0, 0)),
    }


def test_crossing_episodes_marks_each_first_step():
    buffer = filled(a_then_b(2, 2), fb.Sequences(3, cross_episodes=True))
    assert shares(buffer) == {(0, 1, 10): 0.5, (1, 10, 11): 0.5}
    assert shares(buffer, "is_first") == {(True, False, True): 0.5, (False, True, False): 0.5}


def test_episodes_are_drawn_evenly_whatever_their_length():
    rows = a_then_b(2, 4) + episode([1], "truncated", number=2) + episode([1] * 5, number=3)
    assert shares(filled(rows, fb.Episodes(min_length=2))) == {(0, 1, 1, 1): 0.5, (10, 11, 12, 13): 0.5}


def test_first_last_on_a_sample_is_n_step():
    rows = episode([1, 2, 4, 8], "terminated") + episode([3, 5], "truncated", number=1, first_obs=10.0)
    merged = fb.first_last(filled(rows, fb.Sequences(3, pad=True)).sample(100), 0.5)
    expected = [row | {"index": i, "weight": 1} for i, row in enumerate(reference.merged(rows, 3, 0.5))]
    assert to_rows([merged]) == [expected[i] for i in merged["index"]]


def test_prioritized_sequences_with_the_stored_hidden_state():
    rows = [row | {"hidden": -row["obs"]} for row in episode([1] * 6)]
    buffer = filled(rows, fb.Sequences(2, burn_in=1, stride=2), sampler=fb.Prioritized(alpha=1, beta=1, eps=0))
    batch = buffer.sample(100)
    assert torch.equal(batch["hidden"][:, 0], -(batch["obs"][:, 1] - 1).clamp(min=0))
    buffer.update_priority(batch["index"], batch["obs"][:, 1])
    assert shares(buffer) == {(1, 2, 3): 1 / 3, (3, 4, 5): 2 / 3}
    assert shares(buffer, "weight") == {(1, 1, 1): 1 / 3, (0.5, 0.5, 0.5): 2 / 3}
    with pytest.raises(ValueError, match="one number for each of 100 rows or sequences"):
        buffer.update_priority(batch["index"], batch["obs"])


def test_latents_are_written_back_but_not_from_the_padding():
    buffer = filled([row | {"latent": 0.0} for row in episode([1] * 3)], fb.Sequences(3, burn_in=2, pad=True))
    batch = buffer.sample(20)
    buffer.update(batch["index"], {"latent": torch.where(batch["mask"], batch["obs"] + 1, -1)})
    assert buffer[:]["latent"].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"'step_id', by which Sequences.* has linked"):
        buffer.update(batch["index"], batch.select("step_id"))


def test_rows_need_only_their_flags():
    buffer = fb.ReplayBuffer(9, unit=fb.Sequences(2))
    buffer.add({"x": [0, 1, 2, 3], "terminated": [False, True, False, False], "truncated": [False] * 4})
    assert shares(buffer, "x") == {(0, 1): 0.5, (2, 3): 0.5}
    assert set(buffer[:].keys()) == {"x", "terminated", "truncated"}


def test_many_short_lived_lanes_beside_a_long_one():
    buffer, long = fb.ReplayBuffer(64, unit=fb.Sequences(3)), episode([1] * 500)
    for t, row in enumerate(long):
        buffer.add(to_item([row, *(episode([1], lane=7 * t + k)[0] for k in range(1, 8))]))
    assert set(buffer.sample(500)["obs"][:, 0].tolist()) == set(range(492, 498))


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (fb.Sequences(5), r"needs 5 consecutive step\(s\) of one episode \(or pad=True\)"),
        (fb.Episodes(), "needs a whole episode"),
    ],
)
def test_no_eligible_start_says_what_is_needed(unit, message):
    buffer = filled(episode([1] * 4), unit)
    assert not buffer.can_sample(1)
    with pytest.raises(ValueError, match=message):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (next(fb.StepMerger([to_item(episode([1] * 5))])), "already merged.*first_last"),
        (to_item(episode([1]) + episode([1], first_obs=9.0), IDS), "'env_id'"),
        (to_item(episode([1]), ["truncated"]), "Sequences needs the key 'truncated'"),
        (to_item([episode([1])[0] | {"mask": 1}]), "reserves the key 'mask'"),
        (to_item([episode([1])[0] | {"step_id": 0.0}]), "'step_id' as torch.int64"),
    ],
)
def test_rows_that_a_unit_cannot_use_change_nothing(item, message):
    buffer = fb.ReplayBuffer(9, unit=fb.Sequences(1))
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(item)
    buffer.add(to_item(episode([7])))
    assert buffer.sample(1)["reward"].tolist() == [[7]]


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="capacity=3 is too small"):
        fb.ReplayBuffer(3, unit=fb.Sequences(4))
    with pytest.raises(ValueError, match="prioritize_ends"):
        fb.Sequences(4, prioritize_ends=True, cross_episodes=True)


def test_an_index_may_have_its_burn_in_cut_off_but_no_more():
    rows = [row | {"latent": 0.0} for row in episode([1] * 10)]
    buffer = filled(rows, fb.Sequences(4, burn_in=2, stride=8, pad=True), sampler=fb.Prioritized(eps=0))
    batch = buffer.sample(50)[:, 2:]
    buffer.update(batch["index"], {"latent": torch.where(batch["mask"], 1.0, -9.0)})
    buffer.update_priority(batch["index"], batch["obs"][:, 0])
    assert buffer[:]["latent"].tolist() == [1, 1, 1, 1, 0, 0, 0, 0, 1, 1]
    assert shares(buffer) == {(6, 7, 8, 9, 9, 9): 1}
    with pytest.raises(ValueError, match="index has 3 steps"):
        buffer.update_priority(batch["index"][:, 1:], torch.ones(50))


@pytest.mark.parametrize("turn", [1, 2, 7])
@pytest.mark.parametrize("unit", [fb.Sequences(2), fb.NStep(3)])
def test_two_steppers_that_take_turns_in_one_lane_are_refused(unit, turn):
    def items(*lanes):
        steppers = [fb.GymStepper("Pendulum-v1", first_env_id=lane) for lane in lanes]
        return [torch.cat([next(stepper) for _ in range(turn)]) for stepper in steppers * 2]

    for sharing in (items(0, 0), [torch.cat(items(0, 0))]):
        with pytest.raises(ValueError, match=r"env_id 0.* first_env_id"):
            fb.fill(sharing, fb.ReplayBuffer(99, unit=unit))
    assert len(fb.fill(items(0, 1), fb.ReplayBuffer(99, unit=unit))) == 4 * turn


def test_a_writer_that_resumes_from_an_earlier_step_leaves_a_break():
    rows, buffer = episode(range(6)), fb.ReplayBuffer(99, unit=fb.Sequences(2))
    buffer.add(to_item(rows[:5] + rows[2:]))
    assert buffer.shift(buffer.indices, 9)[0].tolist() == [4] * 5 + [8] * 4


def test_without_ids_the_rest_of_a_cleared_episode_is_no_whole_one():
    buffer, item = fb.ReplayBuffer(9, unit=fb.Episodes()), to_item(a_then_b(4, 2), IDS)
    buffer.add(item[:2])
    buffer.clear()
    buffer.add(item[2:])
    assert shares(buffer) == {(10, 11): 1}


def test_a_sample_that_is_large_enough_for_threads_has_the_same_steps():
    def sample(width):
        buffer = fb.ReplayBuffer(60, unit=fb.Sequences(8, burn_in=2, pad=True), seed=0)
        steps = torch.arange(60)
        flags = {"terminated": steps % 13 == 12, "truncated": steps < 0}
        buffer.add({"image": steps.byte()[:, None].repeat(1, width), "reward": steps + 1.0} | flags)
        batch = buffer.sample(30)
        return {key: leaf[..., -1].tolist() if key == "image" else leaf.tolist() for key, leaf in batch.items()}

    assert sample(100_000) == sample(1)
