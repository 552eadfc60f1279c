"""Streams with ragged leaves, in which each row's entries follow from its number. So any row can be checked."""

import numpy as np
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

WORDS = ["", "open it", "打开 🚪", "nul\0byte", "\ud800 lone", "<b>\x1b[31m", "é" * 9000]


def units_of(number):
    """Most are short, some are empty, and a few span several pages of the log."""
    length = 3000 if number % 37 == 5 else number % 4
    return (np.arange(2 * length, dtype=np.float32) + number).reshape(length, 2)


def text_of(number):
    return WORDS[number // 3 % len(WORDS)]


def tokens_of(number):
    return np.arange(number, number + number % 3)


def obs_of(numbers):
    numbers = np.asarray(numbers)
    return {
        "number": torch.tensor(numbers),
        "units": fb.Ragged([*map(units_of, numbers.tolist())]),
        "task": fb.Ragged([*map(text_of, numbers.tolist())]),
    }


def steps(lanes=2, count=12, length=5):
    """A list of items, each with one step of all lanes. An episode has `length` steps."""
    items = []
    for time in range(count):
        numbers = 1000 * np.arange(lanes) + time + time // length
        columns = {
            "obs": obs_of(numbers),
            "next_obs": obs_of(numbers + 1),
            "action": fb.Ragged([*map(tokens_of, numbers.tolist())], torch.int64),
            "reward": torch.ones(lanes),
            "terminated": torch.full((lanes,), time % length == length - 1),
            "truncated": torch.zeros(lanes, dtype=torch.bool),
            "env_id": torch.arange(lanes),
            "episode_id": torch.full((lanes,), time // length),
            "step_id": torch.full((lanes,), time % length),
        }
        items.append(TensorDict(columns, [lanes]))
    return items


def plain(ragged):
    """A flat list of strings, or of lists of numbers."""
    return [each if isinstance(each, str) else each.tolist() for each in ragged.reshape(-1).tolist()]


def assert_entries_fit(batch):
    """Checks each ragged leaf against the number beside it."""
    tops = [top for top in ("obs", "next_obs") if top in batch]
    assert tops
    for top in tops:
        numbers = batch[top, "number"].reshape(-1).tolist()
        assert batch[top, "units"].shape == batch[top, "task"].shape == batch[top, "number"].shape
        assert plain(batch[top, "units"]) == [units_of(number).tolist() for number in numbers]
        assert plain(batch[top, "task"]) == [*map(text_of, numbers)]
        if top == "obs" and "action" in batch and batch["action"].shape == batch[top, "number"].shape:
            assert plain(batch["action"]) == [tokens_of(number).tolist() for number in numbers]
