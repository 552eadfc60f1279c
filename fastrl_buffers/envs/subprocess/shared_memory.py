"""The arrays that a stepper shares with its workers. Their memory has no name, so it ends with the last process."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

# For each field of `SharedArrays` in turn, the shapes and dtypes of its arrays. The last fields may be left out.
Plan = list[list[tuple[tuple[int, ...], np.dtype]]]
AFTER_STEP = 0  # In `SharedArrays.statistics`, those that a worker writes after each step.
FOR_RESET = 1  # Those that a worker reads at a reset. Only the parent writes them.
_ALIGNMENT = 64  # Bytes.


class SharedArrays(NamedTuple):
    """Arrays with a row for each lane. A row belongs to the lane's worker from a command until its answer.

    The statistics come first, so that they can be shared before a reset has shown the shapes of the observations.
    """

    statistics: list[np.ndarray]  # Those of the envs' normalisers, in two arrays: AFTER_STEP and FOR_RESET.
    action: list[np.ndarray]
    next_obs: list[np.ndarray]  # The observation after the step.
    first_obs: list[np.ndarray]  # Where the step ended an episode, the observation after the reset.


def no_arrays() -> SharedArrays:
    return SharedArrays([], [], [], [])


def open_memory() -> IO[bytes]:
    """Opens an empty file that has no name, in RAM if the system allows."""
    return open(os.memfd_create("fastrl_buffers"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def size_of(plan: Plan) -> int:
    return sum(_padded_size(shape, dtype) for field in plan for shape, dtype in field)


def map_arrays(descriptor: int, plan: Plan, lanes: slice = slice(None)) -> SharedArrays:
    """Maps the file, and returns these lanes' rows of the arrays in it."""
    memory = mmap.mmap(descriptor, size_of(plan))
    shared = no_arrays()
    offset = 0
    for arrays, field in zip(shared, plan):
        for shape, dtype in field:
            arrays.append(np.ndarray(shape, dtype, memory, offset)[lanes])
            offset += _padded_size(shape, dtype)
    return shared


def _padded_size(shape: Sequence[int], dtype: np.dtype) -> int:
    return (math.prod(shape) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
