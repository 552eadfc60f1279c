"""The library's random generators. It never draws from numpy's or torch's global ones."""

from enum import IntEnum
from typing import Any

import numpy as np

from .checks import check_int


class Stream(IntEnum):
    """Tells apart the generators of objects that are given the same seed. Seeded results depend on these numbers."""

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


def seeded_generator(seed: Any, stream: Stream, *branch: int) -> np.random.Generator:
    """A generator for one purpose. `branch` tells apart several with that purpose, and None seeds it from the OS."""
    entropy = None if seed is None else check_int("seed", seed, 0)
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(int(stream), *branch)))
