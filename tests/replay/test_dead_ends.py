"""Nothing bootstraps from a row whose final observation is missing, in any stage or buffer."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.devices import DEVICE, devices, needs_device, no_waiting
from tests.support.simulators import IsaacLab, policy
from tests.support.streams import episode, ragged, sizes, to_item, to_items, to_rows


def is_dead_end(row):
    return row["final_obs_missing"] and not row["terminated"]


@st.composite
def marked(draw):
    """A ragged stream in which some rows lack their final observation, mostly at an episode's end."""
    rows = draw(ragged())
    for row in rows:
        is_missing = draw(st.booleans()) if reference.flagged(row) else draw(st.integers(0, 9)) == 0
        row |= {"final_obs_missing": is_missing, "env_reward": 3 * row["reward"]}
        row["next_obs"] = row["obs"] if is_missing else row["next_obs"]
    return rows


def n_step_rows(rows):
    return {row["action"]: (row["reward"], row["span"], row["discount"], row["next_obs"]) for row in rows}


def merged_by_reference(rows, n):
    """A dead end stays in its place, in an episode of its own, so that no window joins the rows on its two sides."""
    apart = [row | {"episode_id": -1 - i} if is_dead_end(row) else row for i, row in enumerate(rows)]
    dead_ends = {row["action"] for row in rows if is_dead_end(row)}
    return n_step_rows(row for row in reference.merged(apart, n, 0.5) if row["action"] not in dead_ends)


def as_sampled(batch):
    rows = to_rows([batch.cpu()])
    assert all(row["env_reward"] == 3 * row["reward"] for row in rows)
    return n_step_rows(rows)


@given(marked(), sizes, st.integers(1, 4), st.booleans())
def test_a_step_merger_leaves_them_out_and_sums_the_env_reward(rows, item_sizes, n, is_custom):
    merge = (lambda window, gamma: fb.first_last(window, gamma)) if is_custom else fb.first_last
    merged = list(fb.StepMerger(to_items(rows, item_sizes), n, gamma=0.5, merge=merge))
    assert (as_sampled(torch.cat(merged)) if merged else {}) == merged_by_reference(rows, n)


SAMPLERS = {
    "uniform": fb.Uniform,
    "prioritized": fb.Prioritized,
    "queue": fb.OnlineQueue,
    "recent": lambda: fb.Recent(99),
}


@given(marked(), sizes, st.sampled_from(list(SAMPLERS)), st.integers(0, 3), st.sampled_from([7, 99]))
def test_a_buffer_keeps_them_and_draws_just_the_others(rows, item_sizes, sampler, n, capacity):
    buffer = fb.ReplayBuffer(capacity, sampler=SAMPLERS[sampler](), unit=fb.NStep(n, 0.5) if n else None, seed=0)
    for item in to_items(rows, item_sizes):
        buffer.add(item)
        buffer.can_sample(1)
    held = rows[-capacity:]
    sound = [row for row in held if not is_dead_end(row)]
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert (len(each), each.can_sample(1)) == (len(held), bool(sound))
        assert len(torch.cat(list(fb.Epochs(each, 5, keys=["obs", "action"])))) == len(held)
        if not sound:
            with pytest.raises(ValueError, match="all have final_obs_missing"):
                each.sample(1)
            continue
        for batch in (each.sample(2000), torch.cat(list(fb.Epochs(each, 5)))):
            assert set(batch["action"].tolist()) == {row["action"] for row in sound}
            if n and capacity > len(rows):
                assert as_sampled(batch) == merged_by_reference(rows, n)


@given(marked(), st.booleans())
def test_their_advantage_is_0_and_earlier_ones_stop_at_their_value(rows, normalize):
    rollout = next(fb.AdvantageBuffer([to_item(rows)], torch.sin, gamma=0.5, lam=0.9, normalize=normalize))
    sound = [row for row in rows if not is_dead_end(row)]
    wanted = torch.tensor([reference.advantage(sound, i, np.sin, 0.5, 0.9) for i in range(len(sound))]).float()
    is_sound = torch.tensor([not is_dead_end(row) for row in rows])
    assert not rollout["advantage"][~is_sound].any()
    assert torch.equal(rollout["value_target"][~is_sound], rollout["value"][~is_sound])
    torch.testing.assert_close((rollout["value_target"] - rollout["value"])[is_sound], wanted, atol=1e-3, rtol=0)
    if normalize and len(sound) > 1 and wanted.std() > 0.1:
        torch.testing.assert_close(
            rollout["advantage"][is_sound], (wanted - wanted.mean()) / wanted.std(), atol=1e-2, rtol=0
        )


def d4rl():
    x = np.arange(10, dtype=np.float32)[:, None]
    return fb.read_arrays({"observations": x, "actions": x, "rewards": np.ones(10), "timeouts": x[:, 0] % 5 == 4})


def test_fill_keeps_the_mark_or_leaves_the_row_out():
    assert fb.fill(d4rl(), keys=["obs"])[:]["final_obs_missing"].nonzero().flatten().tolist() == [4, 9]
    unmarked = next(d4rl()).exclude("final_obs_missing")
    assert fb.fill(d4rl(), like=unmarked)[:]["obs"].flatten().tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    assert not fb.fill([unmarked], fb.ReplayBuffer(10), like=next(d4rl()))[:]["final_obs_missing"].any()


def test_sequences_have_them_and_first_last_stops_before_them():
    sequences = next(fb.Epochs(fb.fill(d4rl(), fb.ReplayBuffer(10, unit=fb.Sequences(3, pad=True))), 10))
    rows = fb.first_last(sequences, 1)
    assert len(sequences) == 10
    assert dict(zip(rows["index"].tolist(), rows["span"].tolist())) == {0: 3, 1: 3, 2: 2, 3: 1, 5: 3, 6: 3, 7: 2, 8: 1}
    assert torch.equal(rows["next_obs"][:, 0], rows["obs"][:, 0] + rows["span"])


@pytest.mark.parametrize("unit", [None, fb.NStep(2)])
def test_a_checkpoint_a_mixer_shared_files_and_an_update_all_know_of_them(unit, tmp_path):
    def new(**options):
        return fb.ReplayBuffer(10, sampler=fb.Prioritized(), unit=unit, **options)

    fb.save(buffer := fb.fill(d4rl(), new(memmap_dir=tmp_path / "files")), tmp_path / "run")
    fb.load(loaded := new(), tmp_path / "run")
    for each in (loaded, fb.ReplayBuffer.attach(tmp_path / "files"), fb.Mixer([buffer, loaded], [1, 1])):
        assert set(each.sample(999)["obs"].flatten().tolist()) == {0, 1, 2, 3, 5, 6, 7, 8}
    buffer.update([0, 4], {"final_obs_missing": [True, False]})
    assert set(buffer.sample(999)["index"].tolist()) == {1, 2, 3, 4, 5, 6, 7, 8}


def test_the_audit_takes_their_advantage_for_right():
    rollout = next(fb.AdvantageBuffer(isaac_lab(), lambda obs: obs["policy"][:, 0].sin(), size=800))
    assert "wrong_advantage" not in repr(fb.audit(rollout))


def isaac_lab(device="cpu", **options):
    return fb.GymStepper(IsaacLab(device), policy, **options)


@needs_device
def test_advantages_on_a_device_are_the_hosts():
    found, wanted = (
        next(fb.AdvantageBuffer(isaac_lab(device), lambda obs: obs["policy"][:, 0], size=160, normalize=True))
        for device in (DEVICE, "cpu")
    )
    assert (wanted["final_obs_missing"] & wanted["truncated"]).any()
    torch.testing.assert_close(found["advantage"].cpu(), wanted["advantage"])


@needs_device
@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_on_a_device_a_draw_is_swapped_without_a_wait(n, batch_size):
    host, buffer = (
        fb.fill(
            isaac_lab(device, max_steps=80),
            fb.ReplayBuffer(80, unit=fb.NStep(n) if n else None, storage_device=device, seed=0),
        )
        for device in ("cpu", DEVICE)
    )
    with no_waiting(DEVICE):
        batches = [buffer.sample(batch_size) for _ in range(60)]
    every = next(fb.Epochs(host, 80))
    wanted = dict(zip(every["index"].tolist(), every.unbind(0)))
    assert len(wanted) < 80
    for row in torch.cat(batches).cpu().unbind(0)[:300]:
        torch.testing.assert_close(row.to_dict(), wanted[row["index"].item()].to_dict())


@devices
def test_they_do_not_crowd_out_other_rows_by_keeping_the_first_priority(device):
    rows = [row | {"final_obs_missing": row["truncated"]} for row in episode([1] * 9, "truncated")]
    buffer = fb.ReplayBuffer(9, sampler=fb.Prioritized(eps=0), storage_device=device, seed=0)
    buffer.add(to_item(rows))
    buffer.update_priority(torch.arange(8).to(device), torch.tensor([1e-9] + [0.0] * 7).to(device))
    assert set(buffer.sample(64)["index"].tolist()) == {0}


def test_sequences_of_some_keys_keep_the_mark_of_a_missing_final_observation():
    buffer = fb.ReplayBuffer(9, unit=fb.Sequences(2))
    for step in range(2):
        flags = {"terminated": False, "truncated": step == 1, "final_obs_missing": step == 1}
        buffer.add_one(obs=step, next_obs=1, reward=0, **flags)
    assert buffer.sample(1, keys=["obs", "next_obs"])["final_obs_missing"].tolist() == [[False, True]]
    assert "final_obs_missing" not in buffer.sample(1, keys=["obs"])


def test_audit_finds_no_fault_in_standardised_advantages_beside_such_rows():
    rows = torch.cat(list(fb.GymStepper(gym.make("Pendulum-v1", max_episode_steps=5), seed=0, max_steps=600)))
    rows["final_obs_missing"] = rows["truncated"].clone()
    rollout = next(fb.AdvantageBuffer([rows], lambda obs: obs.sum(1), size=600, normalize=True))
    assert not fb.audit(rollout).findings
