"""A sampler, a unit and a table as users write them, with the public methods alone."""

import numpy as np
import torch

import fastrl_buffers as fb


class ByError(fb.Sampler):
    """Draws in proportion to each row's last error, as `Prioritized(1, 1, 0, "buffer")` does, without a sum tree."""

    keeps = {"error": 1.0}  # noqa: RUF012

    def on_update_priority(self, starts, index, error):
        starts.set("error", index, np.abs(error))

    def choose(self, starts, count, rng):
        errors = starts.get("error", starts.index)
        places = rng.choice(len(errors), count, p=errors / errors.sum())
        return starts.index[places], errors.min() / errors[places]


class Pairs(fb.Unit):
    """Gives what `Sequences(2)` does, by `shift` and `read`."""

    adds = ("mask", "is_first")
    start_step = 0

    def __init__(self):
        super().__init__(length=2)

    def read(self, steps):
        return steps.sequences(0, 2) | steps.read(np.stack([steps.starts, steps.shift(steps.starts, 1)[0]], 1))


class RowByRow(fb.Table):
    """Keeps the very tensors that it is given, in a dict for each slot."""

    def __init__(self, layout, capacity):
        super().__init__(layout, capacity)
        self.slots = [{} for _ in range(capacity)]

    def write(self, index, rows):
        columns = {key: rows[key] for key in rows.keys()}  # noqa: SIM118
        for place, serial in enumerate(index):
            self.slots[serial % self.capacity] |= {key: column[place] for key, column in columns.items()}

    def read(self, index, part):
        return {key: torch.stack([self.slots[serial % self.capacity][key] for serial in index]) for key in part.keys}
