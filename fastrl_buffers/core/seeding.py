"""The library's random generators. The library never draws from numpy's or torch's global ones."""

from enum import IntEnum

import numpy as np

from .checks import check_int


class Stream(IntEnum):
    """The purpose of a generator, which keeps objects with the same seed from drawing the same numbers.

    Seeded results depend on these values, so they must not change.
    """

    MINIBATCHES = 1
    SAMPLES = 2
    RANDOM_ACTIONS = 3
    ENV_RESTARTS = 4
    IMAGE_SHIFTS = 5
    WORKER_ENVS = 6
    WORKER_PROCESSES = 7
    RAY_ACTORS = 8
    SHARDS = 9
    LEARNED_SIGNALS = 10
    CLONING = 11
    EPOCHS = 12
    SPLITS = 13
    EVALUATION_ENVS = 14
    EVALUATION_POLICY = 15


def seeded_generator(seed: int | None, stream: Stream, *branch: int) -> np.random.Generator:
    """Returns a generator for the purpose `stream`. With `seed=None`, it is seeded from the operating system.

    `branch` tells apart several generators with the same purpose.
    """
    entropy = None if seed is None else check_int("seed", seed, 0)
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(int(stream), *branch)))
