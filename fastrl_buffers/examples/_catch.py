"""Catch: a pixel game with Atari's lives, points and frame stacks, which a CPU learns in minutes."""

from typing import Any

import gymnasium as gym
import numpy as np

CELLS, CELL_PIXELS = 9, 4
LIVES, BALLS, POINTS = 3, 10, 5


class Catch(gym.Env[np.ndarray, np.int64]):
    """Balls fall one by one, and a paddle moves left, stays or moves right. A catch pays 5, and a miss costs a life.

    A game has 10 balls and 3 lives, so the best score is 50. Random play scores about 2.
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


gym.register("Catch-v0", stacked_catch)
