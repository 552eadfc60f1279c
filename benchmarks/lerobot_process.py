"""Calls the functions of `lerobot_side.py` in LeRobot's own environment."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch


class LeRobot:
    def __init__(self, python: str, scratch: Path) -> None:
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub")}
        self._file = scratch / "result.pt"
        command = [python, "-P", str(Path(__file__).with_name("lerobot_side.py")), str(self._file)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process: Any = subprocess.Popen(command, **pipes, env=variables, text=True)

    def call(self, function: str, *arguments: Any) -> Any:
        print(json.dumps([function, arguments], default=str), file=self.process.stdin, flush=True)
        if "done\n" not in self.process.stdout:
            raise RuntimeError(f"LeRobot failed in {function}")
        return torch.load(self._file)


def hwc(images: torch.Tensor) -> torch.Tensor:
    return (images if images.dtype is torch.uint8 else (255 * images).round().byte()).movedim(-3, -1)
