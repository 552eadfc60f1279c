"""Compiles the kernels of the usual graphs, by running each for a few steps. numba keeps them on disk."""

from collections.abc import Iterator

import numpy as np
import torch

from .core.pipe import Pipe
from .envs.gym_stepper import GymStepper
from .normalizer import Normalizer
from .replay.buffer import ReplayBuffer
from .replay.n_step import NStep
from .replay.samplers import Prioritized
from .replay.units import Sequences
from .stages.advantage_buffer import AdvantageBuffer
from .stages.episode_stats import EpisodeStats
from .stages.experience_replay import ExperienceReplay
from .stages.minibatcher import Minibatcher
from .stages.nan_guard import NanGuard
from .stages.scale_rewards import ScaleRewards
from .stages.step_merger import StepMerger
from .stages.update_normalizer import UpdateNormalizer

_STEPS = 8000  # With so many, a StepMerger also begins a new log.


def compile_usual_kernels() -> Iterator[str]:
    """Yields the name of each group of kernels once it is compiled."""
    for sampler in (None, Prioritized()):
        _replay(StepMerger(_steps()), ReplayBuffer(1000, sampler=sampler))
    yield "steppers, StepMerger and buffers"

    for unit in (NStep(3), Sequences(4)):
        _replay(_steps(), ReplayBuffer(1000, unit=unit))
    yield "n-step rows and sequences"

    normalizer = Normalizer((4,))
    steps = UpdateNormalizer(ScaleRewards(_steps()), normalizer)
    with Minibatcher(AdvantageBuffer(steps, lambda obs: normalizer(obs)[:, 0], size=256), 64) as batches:
        next(batches)
    yield "rollouts, advantages and normalisation"

    frames = np.zeros((4, 32, 32), np.uint8)
    for buffer in (ReplayBuffer(2), ReplayBuffer(2, optimize_memory=True), ReplayBuffer(2, compress=True)):
        with buffer:
            for _ in range(4):
                buffer.add_one(obs=frames, next_obs=frames, reward=0.0)
            buffer.sample(2)
    yield "single rows and frames"


def _steps() -> Pipe:
    return EpisodeStats(NanGuard(GymStepper("CartPole-v1", num_envs=8, seed=0, max_steps=_STEPS)))


def _replay(rows: Pipe, buffer: ReplayBuffer) -> None:
    with buffer, ExperienceReplay(rows, buffer, 8, steps_per_batch=500) as batches:
        for batch in batches:
            buffer.update_priority(batch["index"], torch.ones(8))
