"""`[K]` rewards: each signal gets what the reference gives for it alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.streams import by_lane, column, episode, fractions, ragged, sizes, to_items, to_rows

SCALES = (1.0, -2.0, 0.5)
settings = st.tuples(st.tuples(*[fractions] * 3), st.tuples(*[st.booleans()] * 3))


def with_signals(rows):
    return [row | {"reward": [row["reward"] * scale + k for k, scale in enumerate(SCALES)]} for row in rows]


def alone(rows, k, endless=False):
    """Signal k's rows. To bootstrap at a terminal state is to take it for a truncation."""
    ends = [{"terminated": False, "truncated": reference.flagged(row)} if endless else {} for row in rows]
    return [row | {"reward": row["reward"][k]} | end for row, end in zip(rows, ends, strict=True)]


def critic(obs):
    return obs.sin()[:, None] * torch.tensor(SCALES)


@given(ragged(), sizes, st.integers(1, 4), settings, st.booleans())
def test_each_signals_n_step_rows_match_the_reference(rows, sizes, n, settings, custom):
    rows, (gamma, endless) = with_signals(rows), settings
    merge = (lambda window, gamma: fb.first_last(window, gamma)) if custom else fb.first_last
    found = to_rows(fb.StepMerger(to_items(rows, sizes), n, gamma=gamma, bootstrap_terminal=endless, merge=merge))
    for k in range(3):
        for lane, expected in by_lane(reference.merged(alone(rows, k, endless[k]), n, gamma[k])).items():
            for key in ("reward", "discount"):
                ours = [row[key][k] for row in by_lane(found)[lane]]
                assert ours == pytest.approx([row[key] for row in expected], abs=1e-5)


@given(ragged(), sizes, st.sampled_from([None, 1, 3]), settings, fractions)
def test_each_signals_advantages_match_the_reference(rows, sizes, n, settings, lam):
    rows, (gamma, endless) = with_signals(rows), settings
    options = {"gamma": gamma, "bootstrap_terminal": endless}
    source = to_items(rows, sizes) if n is None else fb.StepMerger(to_items(rows, sizes), n, **options)
    (item,) = fb.AdvantageBuffer(source, critic, lam=lam, **options)
    assert torch.equal(item["value"], critic(item["obs"]))
    for k, scale in enumerate(SCALES):
        own = alone(rows, k, endless[k])
        own = own if n is None else reference.merged(own, n, gamma[k])
        expected = {
            row["action"]: reference.advantage(own, i, lambda obs, scale=scale: np.sin(obs) * scale, gamma[k], lam)
            for i, row in enumerate(own)
        }
        assert item["advantage"][:, k].tolist() == pytest.approx(
            [expected[a] for a in column([item], "action")], abs=1e-3
        )


def test_bootstrap_terminal_keeps_the_discount_of_a_scalar_reward():
    items = to_items(episode([1, 2], "terminated"))
    assert column(fb.StepMerger(items, 2, gamma=0.5, bootstrap_terminal=True), "discount") == [0.25, 0.5]
    (window,) = fb.Minibatcher(to_items(episode([1, 2], "terminated"), [2]), 1, sequence_length=3)
    assert [fb.first_last(window, 0.5, bootstrap_terminal=on)["discount"].item() for on in (True, False)] == [0.25, 0]
    rollouts = fb.AdvantageBuffer(items, lambda obs: obs, gamma=0.5, lam=0, bootstrap_terminal=True)
    assert column(rollouts, "value_target") == [1.5, 3]


def test_each_signal_is_normalized_by_itself():
    (item,) = fb.AdvantageBuffer(to_items(with_signals(episode(range(9)))), critic, normalize=True)
    torch.testing.assert_close(torch.std_mean(item["advantage"], 0), (torch.ones(3), torch.zeros(3)))


@given(ragged(), sizes)
def test_each_signals_episode_returns_match_the_reference(rows, sizes):
    stats = fb.EpisodeStats(to_items(with_signals(rows), sizes))
    list(stats)
    for k in range(3):
        expected = [total for _, total, _ in reference.episodes(alone(with_signals(rows), k))]
        assert [each[k] for each in stats.returns] == expected


def test_sequences_from_replay_merge_at_sample_time():
    rows = with_signals(episode([1, 2, 4], "terminated"))
    buffer = fb.ReplayBuffer(9, unit=fb.Sequences(2, pad=True), seed=0)
    buffer.add(to_items(rows, [3])[0])
    batch = fb.first_last(buffer.sample(32), (0.5, 1, 0))
    found = {row["step_id"]: (row["reward"], row["discount"]) for row in to_rows([batch])}
    assert found == {0: ([2, -4, 2.5], [0.25, 1, 0]), 1: ([4, -10, 3], [0, 0, 0]), 2: ([4, -7, 4], [0, 0, 0])}


def test_the_error_for_a_setting_that_does_not_fit_the_signals_names_it():
    items = to_items(with_signals(episode([1, 2], "terminated")))
    merged = list(fb.StepMerger(items, gamma=0.5))
    for message, build in {
        "gamma=.* is for 2 signals": lambda: fb.StepMerger(items, gamma=[0.5, 0.5]),
        r"bootstrap_terminal=.* shape \[\]": lambda: fb.StepMerger(
            to_items(episode([1])), bootstrap_terminal=[True] * 2
        ),
        r"critic must return the shape \[2, 3\]": lambda: fb.AdvantageBuffer(items, torch.sin),
        "gamma=.* disagrees with the": lambda: fb.AdvantageBuffer(fb.StepMerger(items), critic, gamma=[0.99, 0.99, 1]),
        "terminal=True disagrees with the S": lambda: fb.AdvantageBuffer(
            fb.StepMerger(items), critic, bootstrap_terminal=True
        ),
        "terminal=True disagrees with the 'd": lambda: fb.AdvantageBuffer(merged, critic, bootstrap_terminal=True),
        r"or \[rows, K\]": lambda: fb.StepMerger([items[0].clone().set("reward", torch.ones(1, 2, 2))]),
    }.items():
        with pytest.raises(ValueError, match=message):
            list(build())
