"""Arrays that a stepper shares with its workers. The memory has no name, so it ends with the last process."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

Plan = list[list[tuple[tuple[int, ...], np.dtype]]]  # The shapes and dtypes of each group's arrays.


class Block(NamedTuple):
    """Each array has a row for each lane, which belongs to the lane's worker from a command until its answer.

    The statistics of the envs' normalisers come first, so that they can be shared before the rest has a shape.
    """

    statistics: list[np.ndarray]  # Those after the step, and those to reset from, which only the parent writes.
    action: list[np.ndarray]
    after: list[np.ndarray]  # What is seen after the step.
    first: list[np.ndarray]  # Where that ended an episode, what is seen after the reset.


def empty_block() -> Block:
    return Block([], [], [], [])


def open_memory() -> IO[bytes]:
    return open(os.memfd_create("fastrl_buffers"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _padded(shape: Sequence[int], dtype: np.dtype) -> int:
    return (math.prod(shape) * dtype.itemsize // 64 + 1) * 64


def size_of(plan: Plan) -> int:
    return sum(_padded(*spec) for group in plan for spec in group)


def map_block(descriptor: int, plan: Plan, lanes: slice = slice(None)) -> Block:
    memory, offset = mmap.mmap(descriptor, size_of(plan)), 0
    block = empty_block()
    for arrays, group in zip(block, plan):
        for shape, dtype in group:
            arrays.append(np.ndarray(shape, dtype, memory, offset)[lanes])
            offset += _padded(shape, dtype)
    return block
