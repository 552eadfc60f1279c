"""Envs whose values and advantages are known in closed form, for finding bugs in a learner.

`true_value` and `true_advantage` hold for uniformly random actions, which is what GymStepper takes
without a policy. They take arrays or CPU tensors shaped like a batch of steps, and return float64 arrays.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from ..core.checks import check_float, check_int


class _Corridor(gym.Env[np.int64, np.int64]):
    """From a random cell, stay (0) or advance (1). Reaching cell `length` pays 1 and ends the episode."""

    def __init__(self, length: int = 5) -> None:
        self._length = check_int("length", length)
        self.observation_space = spaces.Discrete(self._length + 1)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = self.np_random.integers(self._length)
        return self._cell, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._cell += action == 1
        arrived = bool(self._cell == self._length)
        return self._cell, float(arrived), arrived, False, {}

    def true_value(self, obs: ArrayLike, gamma: float) -> np.ndarray:
        """At d cells from the end, V = q * (gamma * q)**(d - 1) with q = 1 / (2 - gamma). At the end it is 0."""
        distance = self._length - np.asarray(obs)
        q = 1 / (2 - check_float("gamma", gamma, 0, 1))
        return np.where(distance > 0, q * (gamma * q) ** np.maximum(distance - 1, 0), 0.0)

    def true_advantage(self, obs: ArrayLike, action: ArrayLike, gamma: float) -> np.ndarray:
        cell = np.asarray(obs) + np.asarray(action)
        return (cell == self._length) + gamma * self.true_value(cell, gamma) - self.true_value(obs, gamma)


class _Walk(gym.Env[np.ndarray, np.ndarray]):
    """From a random place in [0, 1), walk to the goal at 1 in strides clipped to [0, 1]. Each step pays -1."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (1,))
        self.action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = self.np_random.random(1, np.float32)
        return self._place.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._place = _walk(self._place, action)
        return self._place.copy(), -1.0, bool(self._place[0] >= 1), False, {}

    def true_value(self, obs: ArrayLike, gamma: float) -> np.ndarray:
        """Returns -exp(gamma * d) at distance d > 0, which solves V(d) = -1 + gamma * (the integral of V to d)."""
        distance = 1 - np.asarray(obs).astype(np.float64)[..., 0]
        return np.where(distance > 0, -np.exp(check_float("gamma", gamma, 0, 1) * distance), 0.0)

    def true_advantage(self, obs: ArrayLike, action: ArrayLike, gamma: float) -> np.ndarray:
        return -1 + gamma * self.true_value(_walk(obs, action), gamma) - self.true_value(obs, gamma)


def _walk(place: ArrayLike, stride: ArrayLike) -> np.ndarray:
    return np.minimum(np.asarray(place) + np.asarray(stride).clip(0, 1), 1).astype(np.float32)


class _Endless(gym.Env[np.ndarray, np.int64]):
    """Pays 1 for ever, whatever is done. Only the time limit ends it, which the observation does not show."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (1,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.np_random.random(1, np.float32), 1.0, False, False, {}

    def true_value(self, obs: ArrayLike, gamma: float) -> np.ndarray:
        """Returns 1 / (1 - gamma). A learner that takes the time limit for a terminal state falls short of it."""
        if check_float("gamma", gamma, 0, 1) == 1:
            raise ValueError("gamma must be below 1, or an endless reward has no finite value")
        return np.full(np.shape(obs)[:-1], 1 / (1 - gamma))

    def true_advantage(self, obs: ArrayLike, action: ArrayLike, gamma: float) -> np.ndarray:
        return np.zeros(np.shape(action))


def register() -> None:
    """Registers the three envs with gymnasium, as `fastrl/Corridor-v0` and so on."""
    for name, limit in (("Corridor", None), ("Walk", None), ("Endless", 5)):
        if f"fastrl/{name}-v0" not in gym.registry:
            gym.register(f"fastrl/{name}-v0", f"{__name__}:_{name}", max_episode_steps=limit)
