"""Rows that show whether they are torn, and checks of a buffer that holds them."""

import ale_py
import gymnasium as gym
import torch

import fastrl_buffers as fb


def steps(lane, start, count, width=8):
    k = torch.arange(start, start + count)
    frames = (k * 10 + lane).float()[:, None].repeat(1, width)
    flags = torch.zeros(count, dtype=torch.bool)
    return {"obs": frames, "next_obs": frames + 10, "terminated": flags, "truncated": flags} | {
        "step_id": k,
        "env_id": k * 0 + lane,
    }


def assert_whole(batch):
    expected = (batch["step_id"] * 10 + batch["env_id"])[..., None]
    assert (batch["obs"] == expected).all()
    assert (batch["next_obs"] == expected + 10).all()
    if batch.ndim == 2:
        assert (batch["obs"].diff(dim=1) == 10).all()


def frames_used(buffer):
    return sum(int((pool._references > 0).sum()) for _, pool in buffer._fb_internals._ring.table._groups)


def add_atari_stacks(game, frame_axis, *buffers):
    """Adds the same 3-step rows of random play, which include a truncation, to each buffer."""
    gym.register_envs(ale_py)
    env = gym.make_vec(f"ALE/{game}-v5", 2, max_num_frames_per_episode=800)
    with fb.StepMerger(fb.GymStepper(env, seed=0, max_steps=900)) as items:
        for item in items:
            item.update({key: item[key].movedim(1, frame_axis or 1) for key in ("obs", "next_obs")})
            for buffer in buffers:
                buffer.add(item)
