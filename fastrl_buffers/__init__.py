"""The data layer of reinforcement learning in PyTorch.

The names in `__all__` are the public API, with `sb3.ReplayBuffer`. All else is private.
"""

from ._torchrl import from_torchrl, to_torchrl
from .checkpoint.api import load, open_buffer, save
from .checkpoint.periodic import Checkpointer
from .datasets.demo import read_demo
from .datasets.fill import fill
from .datasets.lerobot_read import read_lerobot
from .datasets.lerobot_write import write_lerobot
from .datasets.minari_read import read_minari
from .datasets.minari_write import write_minari
from .diagnostics import views as _views
from .diagnostics.audit import audit
from .diagnostics.plots import plot_returns, plot_values, write_scalars
from .diagnostics.viewer import view_episode
from .distributed.limiter import RateLimiter
from .distributed.replay import RayReplay
from .distributed.sharded import ShardedBuffer
from .distributed.stepper import RayStepper
from .envs import debug as _debug
from .envs.agents import MultiAgentStepper
from .envs.limits import ActionLimits
from .envs.parallel import AsyncStepper
from .envs.recorder import Recorder
from .envs.stepper import GymStepper
from .pipe import Pipe
from .replay.buffer import ReplayBuffer
from .replay.hindsight import Hindsight
from .replay.mixer import Mixer
from .replay.samplers import Prioritized, Uniform
from .replay.units import Episodes, Sequences
from .signals.cloning import Cloning
from .signals.curiosity import Curiosity
from .signals.gail import GAIL
from .signals.stage import Extrinsic, RewardSignal, RewardSignals
from .stages.advantage import AdvantageBuffer
from .stages.augment import RandomShift
from .stages.estimators import gae, retrace, vtrace
from .stages.guard import NanGuard
from .stages.interleave import Interleave
from .stages.merger import StepMerger, first_last
from .stages.minibatch import Minibatcher
from .stages.prefetch import Prefetch
from .stages.replay import Batches, ExperienceReplay, Store
from .stages.skip import FrameSkip
from .stages.stats import EpisodeStats
from .stages.unroll import Unroller
from .timers import Timers, timed

__version__ = "0.1.0"
__all__ = [
    "GAIL",
    "ActionLimits",
    "AdvantageBuffer",
    "AsyncStepper",
    "Batches",
    "Checkpointer",
    "Cloning",
    "Curiosity",
    "EpisodeStats",
    "Episodes",
    "ExperienceReplay",
    "Extrinsic",
    "FrameSkip",
    "GymStepper",
    "Hindsight",
    "Interleave",
    "Minibatcher",
    "Mixer",
    "MultiAgentStepper",
    "NanGuard",
    "Pipe",
    "Prefetch",
    "Prioritized",
    "RandomShift",
    "RateLimiter",
    "RayReplay",
    "RayStepper",
    "Recorder",
    "ReplayBuffer",
    "RewardSignal",
    "RewardSignals",
    "Sequences",
    "ShardedBuffer",
    "StepMerger",
    "Store",
    "Timers",
    "Uniform",
    "Unroller",
    "audit",
    "fill",
    "first_last",
    "from_torchrl",
    "gae",
    "load",
    "open_buffer",
    "plot_returns",
    "plot_values",
    "read_demo",
    "read_lerobot",
    "read_minari",
    "retrace",
    "save",
    "timed",
    "to_torchrl",
    "view_episode",
    "vtrace",
    "write_lerobot",
    "write_minari",
    "write_scalars",
]

_debug.register()
_views.register()
