"""Our buffer for Stable-Baselines3's off-policy algorithms. It is a module of its own, since it imports SB3."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, from_numpy

from ._checks import flag, whole
from ._files import optional
from ._layout import Key, pack
from .kernels.memory import WRITTEN
from .pipe import Pipe
from .replay import buffer
from .stages.merger import StepMerger
from .steps import next_key

if TYPE_CHECKING:
    from stable_baselines3.common import buffers
else:
    buffers = optional("stable_baselines3.common.buffers", "sb3")

__all__ = ["ReplayBuffer"]


class _Drained(Exception):
    pass


class _Inbox(Pipe):
    """SB3 pushes steps, and a stage pulls them. A StopIteration would have it cut its windows short."""

    item: TensorDictBase | None = None

    def next(self) -> TensorDictBase:
        item, self.item = self.item, None
        if item is None:
            raise _Drained
        return item


class ReplayBuffer(buffers.ReplayBuffer):
    """For `replay_buffer_class=`. `optimize_memory_usage` works with time limits, n-step returns and Dict spaces.

    `n_steps`, `gamma`, `frame_axis`, `memmap_dir` and `seed` go in `replay_buffer_kwargs`. `buffer` holds the rows.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_axis: int | None = 0,
        memmap_dir: Any = None,
        seed: int | None = None,
    ) -> None:
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = flag("handle_timeout_termination", handle_timeout_termination)
        if whole("n_steps", n_steps) > 1 and gamma is None:
            raise ValueError(
                "n_steps needs the model's gamma too, which SB3 does not pass; put both in replay_buffer_kwargs"
            )
        self._inbox = _Inbox()
        self._merger = StepMerger(self._inbox, n_steps, gamma=gamma) if n_steps > 1 else None
        options = {"optimize_memory": optimize_memory_usage, "frame_axis": frame_axis, "memmap_dir": memmap_dir}
        seed = int(np.random.randint(2**31)) if seed is None else seed  # SB3 seeds that generator after it builds us.
        self.buffer = buffer.ReplayBuffer(buffer_size, seed=seed, **options)
        shapes: Any = self.obs_shape
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        self._fields = [
            (name, ("obs", name) if name else "obs", (n_envs, *(shapes[name] if name else shapes)), space.dtype)
            for name, space in parts.items()
        ]
        self._lanes, self._ids = torch.arange(n_envs), np.zeros((2, n_envs), np.int64)
        self._seen: list[np.ndarray] = []

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        done, leaves = np.array(done, bool), dict[Key, Tensor]()
        timeout = [self.handle_timeout_termination and info.get("TimeLimit.truncated", False) for info in infos]
        for name, key, shape, dtype in self._fields:
            for each, given in ((key, obs), (next_key(key), next_obs)):
                leaves[each] = from_numpy(np.ascontiguousarray(given[name] if name else given, dtype).reshape(shape))
        action = np.ascontiguousarray(action, self._maybe_cast_dtype(self.action_space.dtype))
        leaves["action"] = from_numpy(action.reshape(self.n_envs, self.action_dim))
        leaves["reward"] = from_numpy(np.array(reward, np.float32))
        leaves["truncated"] = from_numpy(truncated := done & timeout)
        leaves["terminated"], leaves["env_id"] = from_numpy(done & ~truncated), self._lanes
        if self._merger is None:
            self.buffer.add(leaves)
        elif (merged := self._merged(leaves, done)) is not None:
            self.buffer.add(merged)

    def _merged(self, leaves: dict[Key, Tensor], done: np.ndarray) -> TensorDictBase | None:
        """A new `learn` resets the envs with no flag. That shows only in the observations, and is a break."""
        episode, step = self._ids
        for (_, key, _, _), seen in zip(self._fields, self._seen):
            broken = (leaves[key].numpy() != seen).reshape(self.n_envs, -1).any(1) & (step > 0)
            episode, step = episode + broken, step * ~broken
        self._seen = [leaves[next_key(key)].numpy().copy() for _, key, _, _ in self._fields]
        self._ids = np.array([episode + done, (step + 1) * ~done])
        leaves |= {"episode_id": from_numpy(episode), "step_id": from_numpy(step)}
        self._inbox.item = pack(leaves, (self.n_envs,))
        try:
            return next(self._merger)  # type: ignore[arg-type]
        except _Drained:
            return None

    def sample(self, batch_size: int, env: Any = None) -> Any:
        rows = self.buffer._sample(batch_size)
        keys = [key for _, key, _, _ in self._fields]
        obs, next_obs = (self._observed([rows[key] for key in each], env) for each in (keys, map(next_key, keys)))
        reward = rows["reward"] if env is None else from_numpy(self._normalize_reward(rows["reward"].numpy(), env))
        columns = [rows["terminated"].float(), reward, *([rows["discount"]] if "discount" in rows else [])]
        kind = buffers.DictReplayBufferSamples if isinstance(obs, dict) else buffers.ReplayBufferSamples
        device = self.device
        return kind(obs, rows["action"].to(device), next_obs, *(each.view(-1, 1).to(device) for each in columns))

    def _observed(self, leaves: list[Tensor], env: Any) -> Any:
        named = {name: leaf for (name, *_), leaf in zip(self._fields, leaves)}
        if env is not None:
            arrays = {name: leaf.numpy() for name, leaf in named.items()}
            scaled = env.normalize_obs(arrays.get("", arrays))
            named = {name: torch.as_tensor(scaled[name] if name else scaled) for name in named}
        named = {name: leaf.to(self.device) for name, leaf in named.items()}
        return named.get("", named)

    # SB3 sets the first two when it builds a buffer, and the last row's `dones` before a second `learn`.
    pos = property(lambda self: self.buffer._counters.item(WRITTEN) % self.buffer_size // self.n_envs, lambda *_: None)
    full = property(lambda self: len(self.buffer) == self.buffer_size, lambda *_: None)
    dones = property(lambda self: {})

    def size(self) -> int:
        """As in SB3, the rows of one env."""
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()
        if self._merger is not None:
            self._merger.reset()
