"""Small envs for the examples, which a CPU learns in minutes. Importing this registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

CELLS, CELL_PIXELS = 9, 9
LIVES, BALLS, POINTS = 3, 10, 5
TASKS = ("Reach the green target.", "Reach the blue target.")
SPEED, NEAR = 0.6, 0.08  # In tables a second, and in tables.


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


def picture(things: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Three things as a red, a green and a blue spot, seen from above at these places on the table."""
    x, y = things.T[:2]
    return (255 * np.exp(-((columns[:, None] - x) ** 2 + (rows[:, None, None] - y) ** 2) / 0.005)).astype(np.uint8)


class Arm(gym.Env[Any, np.ndarray]):
    """A red hand must reach the target that its `task` names, which pays 1 and ends the episode.

    Only the camera shows the green and the blue target, and nothing in an observation tells which is meant. An action
    is the hand's velocity.
    """

    fps, axes, unit = 10, 2, 1.0  # The table is `unit` wide in its states and actions.

    def __init__(self, task: str = TASKS[0]) -> None:
        self._wanted = TASKS.index(task)
        self._hand, self._targets = np.zeros(self.axes), np.zeros((2, self.axes))
        cameras = {name: gym.spaces.Box(0, 255, image.shape, np.uint8) for name, image in self._images().items()}
        state = gym.spaces.Box(0, self.unit, (self.axes,), np.float32)
        self.observation_space = gym.spaces.Dict(cameras | {"state": state})
        self.action_space = gym.spaces.Box(-SPEED * self.unit, SPEED * self.unit, (self.axes,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._hand, self._targets = self.np_random.uniform(0.1, 0.9, self.axes), np.zeros((2, self.axes))
        while np.linalg.norm(self._targets[0] - self._targets[1]) < 0.3:
            self._targets[:, :2] = self.np_random.uniform(0.1, 0.9, (2, 2))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._hand = (self._hand + (action / self.unit).clip(-SPEED, SPEED) / self.fps).clip(0, 1)
        has_arrived = bool(np.linalg.norm(self._hand - self._targets[self._wanted]) < NEAR)
        return self._observe(), float(has_arrived), has_arrived, False, {}

    def expert_action(self) -> np.ndarray:
        """It knows where the target is, and heads straight for it."""
        offset = self._targets[self._wanted] - self._hand
        return (self.unit * SPEED * offset / max(NEAR, float(np.linalg.norm(offset)))).astype(np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        return self._images() | {"state": (self.unit * self._hand).astype(np.float32)}

    def _images(self) -> dict[str, np.ndarray]:
        return {"top": self._picture(np.linspace(0, 1, 24), np.linspace(0, 1, 24))}

    def _picture(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return picture(np.vstack([self._hand, self._targets]), columns, rows)


class Gantry(Arm):
    """Another robot for the same tasks. It counts in millimetres at twice the rate, and must also lower its hand."""

    fps, axes, unit = 20, 3, 1000.0

    def _images(self) -> dict[str, np.ndarray]:
        across, nearby = np.linspace(1, 0, 20), np.linspace(-0.3, 0.3, 16)
        x, y = self._hand[:2]
        return {"front": self._picture(across, across), "wrist": self._picture(x + nearby, y + nearby)}


class Plug(gym.Env[Any, np.ndarray]):
    """A red plug must be lowered into the green socket, and not the blue one. That pays 1 and ends the episode.

    The sockets lie anywhere, and only the cameras show them: one sees the whole table, and one moves with the plug. The
    state is the plug's place, and an action is its move along each axis, in strides.
    """

    stride, clearance, start_height, ceiling = 0.05, 0.05, 0.3, 0.4  # In tables.

    def __init__(self) -> None:
        camera, state = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), gym.spaces.Box(0, 1, (3,), np.float32)
        self.observation_space = gym.spaces.Dict({"top": camera, "wrist": camera, "state": state})
        self.action_space = gym.spaces.Box(-1, 1, (3,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._plug = np.append(self.np_random.uniform(0.15, 0.85, 2), self.start_height)
        self._sockets = np.zeros((2, 3))
        while np.linalg.norm(self._sockets[0] - self._sockets[1]) < 0.2:
            self._sockets[:, :2] = self.np_random.uniform(0.15, 0.85, (2, 2))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._plug = (self._plug + self.stride * action.clip(-1, 1)).clip(0, (1, 1, self.ceiling))
        is_in = bool(np.linalg.norm(self._sockets[0] - self._plug) < self.clearance)
        return self._observe(), float(is_in), is_in, False, {}

    def way_to_socket(self) -> np.ndarray:
        """What a person who watches can see, in strides. It is in no observation."""
        return (self._sockets[0] - self._plug) / self.stride

    def _observe(self) -> dict[str, np.ndarray]:
        things, across, nearby = (
            np.vstack([self._plug, self._sockets]),
            np.linspace(0, 1, 32),
            np.linspace(-1, 1, 32) / 4,
        )
        x, y = self._plug[:2]
        cameras = {"top": picture(things, across, across), "wrist": picture(things, x + nearby, y + nearby)}
        return cameras | {"state": self._plug.astype(np.float32)}


def cartpole_without_velocities(**options: Any) -> gym.Env[Any, Any]:
    """The agent sees the cart's position and the pole's angle, and must remember how they have moved."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(CartPoleEnv(**options), lambda obs: obs[::2].copy(), space)


gym.register("Arm-v0", lambda **options: Arm(**options), max_episode_steps=3 * Arm.fps)
gym.register("Gantry-v0", lambda **options: Gantry(**options), max_episode_steps=3 * Gantry.fps)
gym.register("Plug-v0", lambda **options: Plug(**options), max_episode_steps=40)
gym.register("Catch-v0", stacked_catch)
gym.register("CartPoleNoVelocity-v1", cartpole_without_velocities, max_episode_steps=500, reward_threshold=475)
