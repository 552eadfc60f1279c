"""Our buffer for Stable-Baselines3's off-policy algorithms. It is a module of its own, since it imports SB3."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, from_numpy

from ..core.checks import check_bool, check_int
from ..core.files import import_optional
from ..core.layout import Key, to_tensordict
from ..core.pipe import Pipe
from ..core.steps import next_key
from ..kernels.memory import WRITTEN
from ..replay.buffer import ReplayBuffer as Rows
from ..stages.step_merger import StepMerger

if TYPE_CHECKING:
    from stable_baselines3.common import buffers
else:
    buffers = import_optional("stable_baselines3.common.buffers", "sb3")

_MOST_STAGED, _STAGED_SHARE = 32, 0.005  # Steps wait until there are that many, or that share of the rows held.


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
        self.handle_timeout_termination = check_bool("handle_timeout_termination", handle_timeout_termination)
        if check_int("n_steps", n_steps) > 1 and gamma is None:
            raise ValueError(
                "n_steps needs the model's gamma too, which SB3 does not pass; put both in replay_buffer_kwargs"
            )
        self._inbox = _Inbox()
        self._merger = StepMerger(self._inbox, n_steps, gamma=gamma) if n_steps > 1 else None
        options = {"optimize_memory": optimize_memory_usage, "frame_axis": frame_axis, "memmap_dir": memmap_dir}
        seed = int(np.random.randint(2**31)) if seed is None else seed  # SB3 seeds that generator after it builds us.
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self._buffer = Rows(buffer_size, seed=seed, **options)
        shapes: Any = self.obs_shape
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        self._fields = [
            (name, ("obs", name) if name else "obs", shapes[name] if name else shapes, space.dtype)
            for name, space in parts.items()
        ]
        self._staged: list[tuple[Any, ...]] = []  # The newest steps, which go in together.
        self._episode, self._step = np.zeros((2, n_envs), np.int64)  # Of each env's next row, unless there is a break.
        self._seen: list[np.ndarray] = []  # The newest `next_obs`.

    @property
    def buffer(self) -> Rows:
        """The `fastrl_buffers.ReplayBuffer` with the rows."""
        self._flush()
        return self._buffer

    def _flush(self) -> None:
        if self._staged:
            steps, self._staged = self._staged, []
            self._store(*map(np.array, zip(*steps)))

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        limited = [info.get("TimeLimit.truncated", False) for info in infos]
        seen = [(each[name] if name else each).copy() for name, *_ in self._fields for each in (obs, next_obs)]
        self._staged.append((action.copy(), reward.copy(), done.copy(), limited, *seen))
        if len(self._staged) >= _MOST_STAGED:
            self._flush()

    def _store(self, action: Any, reward: Any, done: Any, limited: Any, *seen: np.ndarray) -> None:
        """Each is `[steps, envs, ...]`."""
        count, done = done.size, done.astype(bool)
        truncated = done & limited & self.handle_timeout_termination
        arrays: dict[Key, np.ndarray] = {"env_id": np.arange(count) % self.n_envs}
        for (_, key, shape, dtype), *pair in zip(self._fields, seen[::2], seen[1::2]):
            for each, given in zip((key, next_key(key)), pair):
                arrays[each] = np.asarray(given, dtype).reshape(count, *shape)
        arrays["action"] = np.asarray(action, self._action_dtype).reshape(count, self.action_dim)
        columns = {"reward": np.asarray(reward, np.float32), "terminated": done ^ truncated, "truncated": truncated}
        columns |= {} if self._merger is None else self._ids(done, seen)
        arrays |= {name: column.reshape(count) for name, column in columns.items()}
        leaves = {key: from_numpy(array) for key, array in arrays.items()}
        if self._merger is None:
            self._buffer.add(leaves)
        else:
            self._inbox.item = to_tensordict(leaves, (count,))
            with suppress(_Drained):
                self._buffer.add(next(self._merger))

    def _ids(self, done: np.ndarray, seen: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
        """A new `learn` resets the envs with no flag. That shows only in the observations, and is a break."""
        opens = np.concatenate([self._step[None] == 0, done[:-1]])
        for obs, next_obs, last in zip(seen[::2], seen[1::2], self._seen or [each[:1] for each in seen[::2]]):
            before = np.concatenate([last, next_obs[:-1]])
            opens |= ((obs != before) & ~(np.isnan(obs) & np.isnan(before))).reshape(*done.shape, -1).any(2)
        time = np.arange(len(done))[:, None]
        step = time - np.maximum.accumulate(np.where(opens, time, -self._step))
        episode = self._episode - (self._step == 0) + opens.cumsum(0)
        self._episode, self._step = episode[-1] + done[-1], (step[-1] + 1) * ~done[-1]
        self._seen = [each[-1:] for each in seen[1::2]]
        return {"episode_id": episode, "step_id": step}

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if len(self._staged) * self.n_envs > _STAGED_SHARE * len(self._buffer):
            self._flush()
        rows = self._buffer._sample(batch_size)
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
