"""The data layer of reinforcement learning in PyTorch.

The names in `__all__` are the public API, with `sb3.ReplayBuffer`. All else is private.
"""

from .adapters.torchrl import from_torchrl, to_torchrl
from .checkpoint.api import load, open_buffer, save
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.weights import Weights
from .core.pipe import Pipe
from .core.ragged import Ragged
from .core.rows import Rows, Want
from .core.spec import Spec
from .core.timers import Timers, timed
from .datasets.arrays.reader import read_arrays
from .datasets.base_reader import Dataset
from .datasets.concat import concat
from .datasets.fill import fill
from .datasets.lerobot.follower import follow_lerobot
from .datasets.lerobot.reader import read_lerobot
from .datasets.lerobot.write_stage import WriteLeRobot
from .datasets.lerobot.writer import write_lerobot
from .datasets.minari.reader import read_minari
from .datasets.minari.writer import write_minari
from .datasets.mlagents.reader import read_demo
from .datasets.stream_stats import stats
from .diagnostics import notebook_reprs as _notebook_reprs
from .diagnostics.audit import audit
from .diagnostics.episode_viewer import view_episode
from .diagnostics.plots import plot_returns, plot_values
from .diagnostics.scalars import scalars, write_scalars
from .distributed.rate_limiter import RateLimiter
from .distributed.ray_replay import RayReplay
from .distributed.ray_stepper import RayStepper
from .distributed.sharded_buffer import ShardedBuffer
from .envs import debug as _debug
from .envs.action_limits import ActionLimits
from .envs.gym_stepper import GymStepper
from .envs.multiagent.stepper import MultiAgentStepper
from .envs.recorder import Recorder
from .envs.subprocess.stepper import AsyncStepper
from .evaluation.play import evaluate
from .graph_batch import graph
from .normalizer import Normalizer
from .replay import old_pickles as _old_pickles
from .replay.buffer import ReplayBuffer
from .replay.hindsight import Hindsight
from .replay.mixer import Mixer
from .replay.n_step import NStep
from .replay.offsets import Offsets
from .replay.samplers import OnlineQueue, Prioritized, Recent, Sampler, Uniform
from .replay.units import Episodes, Sequences, Unit
from .returns import gae, lambda_returns, retrace, vtrace
from .signals.cloning import Cloning
from .signals.curiosity import Curiosity
from .signals.gail import GAIL
from .signals.reward_signals import Extrinsic, RewardSignal, RewardSignals
from .stages.advantage_buffer import AdvantageBuffer
from .stages.batches import Batches
from .stages.episode_returns import Returns
from .stages.episode_stats import EpisodeStats
from .stages.episodic_life import EpisodicLife
from .stages.epochs import Epochs
from .stages.experience_replay import ExperienceReplay
from .stages.first_last import first_last
from .stages.frame_skip import FrameSkip
from .stages.groups import Groups
from .stages.interleave import Interleave
from .stages.minibatcher import Minibatcher
from .stages.nan_guard import NanGuard
from .stages.prefetch import Prefetch
from .stages.progress import Progress
from .stages.random_shift import RandomShift
from .stages.scale_rewards import ScaleRewards
from .stages.step_merger import StepMerger
from .stages.store import Store
from .stages.unroller import Unroller
from .stages.update_normalizer import UpdateNormalizer
from .storage.table import Table

__version__ = "0.2.0"
__all__ = [
    "GAIL",
    "ActionLimits",
    "AdvantageBuffer",
    "AsyncStepper",
    "Batches",
    "Checkpointer",
    "Cloning",
    "Curiosity",
    "Dataset",
    "EpisodeStats",
    "Episodes",
    "EpisodicLife",
    "Epochs",
    "ExperienceReplay",
    "Extrinsic",
    "FrameSkip",
    "Groups",
    "GymStepper",
    "Hindsight",
    "Interleave",
    "Minibatcher",
    "Mixer",
    "MultiAgentStepper",
    "NStep",
    "NanGuard",
    "Normalizer",
    "Offsets",
    "OnlineQueue",
    "Pipe",
    "Prefetch",
    "Prioritized",
    "Progress",
    "Ragged",
    "RandomShift",
    "RateLimiter",
    "RayReplay",
    "RayStepper",
    "Recent",
    "Recorder",
    "ReplayBuffer",
    "Returns",
    "RewardSignal",
    "RewardSignals",
    "Rows",
    "Sampler",
    "ScaleRewards",
    "Sequences",
    "ShardedBuffer",
    "Spec",
    "StepMerger",
    "Store",
    "Table",
    "Timers",
    "Uniform",
    "Unit",
    "Unroller",
    "UpdateNormalizer",
    "Want",
    "Weights",
    "WriteLeRobot",
    "audit",
    "concat",
    "evaluate",
    "fill",
    "first_last",
    "follow_lerobot",
    "from_torchrl",
    "gae",
    "graph",
    "lambda_returns",
    "load",
    "open_buffer",
    "plot_returns",
    "plot_values",
    "read_arrays",
    "read_demo",
    "read_lerobot",
    "read_minari",
    "retrace",
    "save",
    "scalars",
    "stats",
    "timed",
    "to_torchrl",
    "view_episode",
    "vtrace",
    "write_lerobot",
    "write_minari",
    "write_scalars",
]

_debug.register()
_old_pickles.restore_old_names()
_notebook_reprs.register()
