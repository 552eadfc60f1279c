"""The public home of our buffer for Stable-Baselines3. It is a module of its own, since it imports SB3."""

from .adapters.sb3 import ReplayBuffer
from .replay.old_pickles import Record as _Record

__all__ = ["ReplayBuffer"]

ReplayBuffer.__module__ = __name__  # Pickles, and the models that SB3 saves, name the class by this public path.
_Inbox = _Record  # Pickles of version 1 name it.
