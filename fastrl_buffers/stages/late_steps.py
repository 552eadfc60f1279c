"""LateSteps: how EpisodeStats counts a simulator's episodes without waiting for the device at each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.devices import as_bytes, fetch, from_bytes
from ..core.layout import Layout, Rows
from ..core.spec import ENV_REWARD
from ..core.steps import MARKS


@dataclass(frozen=True)
class LateSteps:
    """Copies of the marks and rewards of steps that have been passed on, and are still to be counted."""

    on_device: tuple[Tensor, ...] = ()  # The bytes of each step.
    blanks: tuple[Rows, ...] = ()  # For each step, rows on the host with its layout and count, but not its data.

    def __len__(self) -> int:
        return len(self.on_device)

    def with_step(self, rows: Rows) -> "LateSteps":
        """Returns these steps and one more. That takes one operation on the device."""
        leaves = rows.leaves()
        leaves = {key: leaves[key] for key in MARKS.keys} | {"reward": leaves.get(ENV_REWARD, leaves["reward"])}
        if self.blanks and self.blanks[-1].count == rows.count:
            blank = self.blanks[-1]
        else:
            empty = {key: torch.empty_like(leaf, device="cpu") for key, leaf in leaves.items()}
            blank = Layout.of(empty).check(empty, rows.count)
        return LateSteps((*self.on_device, as_bytes(leaves.values())), (*self.blanks, blank))

    def on_host(self) -> list[Rows]:
        """Brings all steps to the host in one copy."""
        steps = fetch(self.on_device) if self.on_device else []
        return [
            Rows(blank.layout, blank.count, from_bytes(data, blank.values)) for data, blank in zip(steps, self.blanks)
        ]
