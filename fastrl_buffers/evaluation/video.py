"""Video: films the first lane of an evaluation."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..core.files import as_path
from ..core.leaves import as_array
from ..core.rows import Rows
from ..datasets.lerobot.video_writers import Codec, VideoEncoder
from ..envs.stepper import Stepper

_CODEC = Codec("h264", "libx264", "yuv420p", {"crf": "20", "preset": "veryfast"})  # Every browser plays it.
_DEFAULT_FPS = 30


def check_video_path(video: Any) -> Path:
    path = as_path("video", video)
    if path.suffix.lower() != ".mp4" or path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"video must be a file that ends in .mp4, in a folder that exists, not {str(path)!r}")
    return path


class Camera:
    """Takes a frame after each step of the first lane: from the rows if they have frames, and else from its env."""

    def __init__(self, stepper: Stepper, encoder: VideoEncoder, env: Any) -> None:
        self._encoder, self._env = encoder, None if stepper.render else env

    def film(self, rows: Rows, lane: int) -> None:
        for place in np.flatnonzero(rows.array("env_id") == lane):
            frame = rows["next_pixels"][place] if self._env is None else self._env.render()
            frame = as_array("the env's frame", frame[0] if isinstance(frame, list | tuple) else frame)
            frame = frame[0] if frame.ndim == 4 else frame
            if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
                raise ValueError(f"video needs uint8 frames [height, width, 3], not {frame.dtype} {list(frame.shape)}")
            height, width, _ = frame.shape  # The codec needs even sizes.
            self._encoder.write_frame(np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))


@contextmanager
def filming(stepper: Stepper, path: Path) -> Iterator[Camera]:
    """The file takes its name only once it is complete."""
    env = next(iter(stepper._fb_saver.envs), None)
    if not stepper.render and getattr(env, "render_mode", None) != "rgb_array":
        raise ValueError("video needs envs made with render_mode='rgb_array', or an AsyncStepper with render=True")
    fps = stepper.rate or getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with closing(VideoEncoder(draft, draft.name, _CODEC, Fraction(fps).limit_denominator(1000))) as encoder:
            yield Camera(stepper, encoder, env)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
