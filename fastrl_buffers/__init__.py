"""The data layer of reinforcement learning in PyTorch.

The names in `__all__` are the public API. Modules, and whatever else they hold, are private.
"""

from .envs import debug as _debug
from .envs.recorder import Recorder
from .envs.stepper import GymStepper
from .pipe import Pipe
from .replay.buffer import ReplayBuffer
from .replay.samplers import Prioritized, Uniform
from .stages.advantage import AdvantageBuffer, gae
from .stages.merger import StepMerger, first_last
from .stages.minibatch import Minibatcher
from .stages.replay import ExperienceReplay
from .stages.stats import EpisodeStats

__version__ = "0.1.0"
__all__ = [
    "AdvantageBuffer",
    "EpisodeStats",
    "ExperienceReplay",
    "GymStepper",
    "Minibatcher",
    "Pipe",
    "Prioritized",
    "Recorder",
    "ReplayBuffer",
    "StepMerger",
    "Uniform",
    "first_last",
    "gae",
]

_debug.register()
