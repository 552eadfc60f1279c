"""The public home of our buffer for Stable-Baselines3. It is a module of its own, since it imports SB3."""

from ._compat import upgrade_old_sb3_pickles as _upgrade_old_sb3_pickles
from .adapters.sb3 import ReplayBuffer

__all__ = ["ReplayBuffer"]

ReplayBuffer.__module__ = __name__  # Pickles, and the models that SB3 saves, name the class by this public path.
_upgrade_old_sb3_pickles(ReplayBuffer)
