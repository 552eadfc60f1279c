"""The public home of our buffer for Stable-Baselines3. It is a module of its own, since it imports SB3."""

from ._compat import upgrade_old_sb3_pickles as _upgrade_old_sb3_pickles
from .adapters.sb3 import ReplayBuffer

__all__ = ["ReplayBuffer"]

_upgrade_old_sb3_pickles(ReplayBuffer)
