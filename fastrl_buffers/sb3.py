"""The public home of our buffer for Stable-Baselines3. It is a module of its own, since it imports SB3."""

from .adapters.sb3 import ReplayBuffer, _Inbox  # noqa: F401 - Old pickles name it.

__all__ = ["ReplayBuffer"]
