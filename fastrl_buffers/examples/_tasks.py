"""Small envs for the examples, which a CPU learns in minutes. Importing this registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

CELLS, CELL_PIXELS = 9, 9
LIVES, BALLS, POINTS = 3, 10, 5
SIDE, STRIDE = 32, 0.06


class Catch(gym.Env[np.ndarray, np.int64]):
    """A pixel game with Atari's lives and points. Balls fall one by one, and a paddle moves left, stays or moves right.

    A catch pays 5, and a miss costs a life. There are 10 balls and 3 lives, so the best score is 50. Chance scores 2.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (CELLS * CELL_PIXELS,) * 2, np.uint8)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._paddle, self._lives, self._balls = CELLS // 2, LIVES, BALLS
        self._drop_ball()
        return self._screen(), {"lives": self._lives}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), CELLS - 1)
        self._ball_row += 1
        reward = 0.0
        if self._ball_row == CELLS - 1:
            if self._ball_column == self._paddle:
                reward = POINTS
            else:
                self._lives -= 1
            self._balls -= 1
            self._drop_ball()
        return self._screen(), reward, self._lives == 0 or self._balls == 0, False, {"lives": self._lives}

    def _drop_ball(self) -> None:
        self._ball_row, self._ball_column = 0, int(self.np_random.integers(CELLS))

    def _screen(self) -> np.ndarray:
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[self._ball_row, self._ball_column] = cells[-1, self._paddle] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)


def stacked_catch(**options: Any) -> gym.Env[Any, Any]:
    return gym.wrappers.FrameStackObservation(Catch(**options), 4)


class Reach(gym.Env[Any, np.ndarray]):
    """A red hand must reach a green target, which only the camera shows. That pays 1, and ends the episode."""

    def __init__(self) -> None:
        camera = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(image=camera, state=gym.spaces.Box(0, 1, (2,), np.float32))
        self.action_space = gym.spaces.Box(-STRIDE, STRIDE, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(0.1, 0.9, (2, 2)).astype(np.float32)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.hand = (self.hand + action.clip(-STRIDE, STRIDE)).clip(0, 1)
        has_arrived = bool(np.linalg.norm(self.hand - self.target) < STRIDE)
        return self._observe(), float(has_arrived), has_arrived, False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        image, places = np.zeros((SIDE, SIDE, 3), np.uint8), np.linspace(0, 1, SIDE)
        for channel, (x, y) in enumerate((self.hand, self.target)):
            image[..., channel] = 255 * np.exp(-((places - x) ** 2 + (places[:, None] - y) ** 2) / 0.005)
        return {"image": image, "state": self.hand.copy()}


def cartpole_without_velocities(**options: Any) -> gym.Env[Any, Any]:
    """The agent sees the cart's position and the pole's angle, and must remember how they have moved."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(CartPoleEnv(**options), lambda obs: obs[::2].copy(), space)


gym.register("Reach-v0", lambda **options: Reach(**options), max_episode_steps=30)
gym.register("Catch-v0", stacked_catch)
gym.register("CartPoleNoVelocity-v1", cartpole_without_velocities, max_episode_steps=500, reward_threshold=475)
