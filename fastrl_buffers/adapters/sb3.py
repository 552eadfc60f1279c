"""Our buffer for Stable-Baselines3's off-policy algorithms. It is a module of its own, since it imports SB3."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..core.checks import check_bool, check_int
from ..core.files import import_optional
from ..core.leaves import Key
from ..core.spec import columns_of_space
from ..core.steps import next_key
from ..replay.buffer import ReplayBuffer as OurReplayBuffer
from ..replay.old_pickles import upgrade_sb3_buffer
from ..replay.samplers import Sampler
from ..storage.pool_choice import Compress
from .sb3_intake import Column, Intake

if TYPE_CHECKING:
    from stable_baselines3.common import buffers
else:
    buffers = import_optional("stable_baselines3.common.buffers", "sb3")

_STAGED_SHARE = 0.005  # A sample may miss the newest steps, but no more than this share of the rows.


class ReplayBuffer(buffers.ReplayBuffer):
    """For `replay_buffer_class=`. `optimize_memory_usage` works with time limits, n-step returns and Dict spaces.

    `n_steps`, `gamma`, `sampler`, `compress`, `frame_axis`, `memmap_dir` and `seed` go in `replay_buffer_kwargs`.
    `buffer` holds the rows.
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
        sampler: Sampler | None = None,
        compress: Compress = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        for leaf in (*columns_of_space(observation_space, ("obs",)), *columns_of_space(action_space, ("action",))):
            if leaf.is_ragged:
                raise TypeError(
                    f"{leaf.key!r} is {'text' if leaf.is_text else 'ragged'}, which SB3's algorithms cannot take; drop "
                    "it or give it a fixed shape with a wrapper, such as gymnasium's FilterObservation"
                )
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = check_bool("handle_timeout_termination", handle_timeout_termination)
        if check_int("n_steps", n_steps) > 1 and gamma is None:
            raise ValueError(
                "n_steps needs the model's gamma too, which SB3 does not pass; put both in replay_buffer_kwargs"
            )
        if isinstance(sampler, Sampler) and (sampler.priority_of or sampler.on_update_priority):
            raise ValueError(f"SB3's algorithms set no priorities, so {sampler} would draw evenly; leave sampler out")
        if seed is None:
            seed = int(np.random.randint(2**31))  # SB3 seeds that generator again after it has built us.
        rows = OurReplayBuffer(
            buffer_size,
            sampler=sampler,
            optimize_memory=optimize_memory_usage,
            compress=compress,
            frame_axis=frame_axis,
            memmap_dir=memmap_dir,
            seed=seed,
        )
        shapes: Any = self.obs_shape
        if isinstance(observation_space, spaces.Dict):
            parts = observation_space.spaces.items()
            observations = [Column(("obs", name), shapes[name], space.dtype) for name, space in parts]
        else:
            observations = [Column("obs", shapes, observation_space.dtype)]
        action = Column("action", (self.action_dim,), self._maybe_cast_dtype(action_space.dtype))
        self._fb_intake = Intake(rows, observations, action, n_envs, n_steps, gamma)

    @property
    def buffer(self) -> OurReplayBuffer:
        """The `fastrl_buffers.ReplayBuffer` with the rows."""
        self._fb_intake.flush(self.handle_timeout_termination)
        return self._fb_intake.rows

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        intake = self._fb_intake
        if len(infos) != self.n_envs:  # `load_replay_buffer` has given this buffer to a model with more or fewer envs.
            intake.change_envs(len(infos), self.handle_timeout_termination)
            self.n_envs = len(infos)
        timed_out = [info.get("TimeLimit.truncated", False) for info in infos]
        observations = [
            (value if key == "obs" else value[key[1]]).copy()
            for key, _, _ in intake.observations
            for value in (obs, next_obs)
        ]
        step = (action.copy(), reward.copy(), done.copy(), timed_out, *observations)
        intake.stage(step, self.handle_timeout_termination)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        intake = self._fb_intake
        if len(intake.staged) * self.n_envs > _STAGED_SHARE * len(intake.rows):
            intake.flush(self.handle_timeout_termination)
        rows = intake.rows._fb_internals.sample(check_int("batch_size", batch_size))
        keys = [column.key for column in intake.observations]
        obs = self._fb_observations({key: rows[key] for key in keys}, env)
        next_obs = self._fb_observations({key: rows[next_key(key)] for key in keys}, env)
        reward = rows["reward"]
        if env is not None:
            reward = torch.from_numpy(self._normalize_reward(reward.numpy(), env))
        columns = [rows["terminated"].float(), reward]
        if "discount" in rows:
            columns.append(rows["discount"])
        kind = buffers.DictReplayBufferSamples if isinstance(obs, dict) else buffers.ReplayBufferSamples
        device = self.device
        return kind(obs, rows["action"].to(device), next_obs, *(column.view(-1, 1).to(device) for column in columns))

    def _fb_observations(self, leaves: dict[Key, Tensor], normalizer: Any) -> Any:
        """Observations as SB3 wants them: one tensor or a dict of them, normalised by a VecNormalize if given."""
        if "obs" in leaves:
            obs = leaves["obs"]
            if normalizer is not None:
                obs = torch.as_tensor(normalizer.normalize_obs(obs.numpy()))
            return obs.to(self.device)
        parts = {key[1]: leaf for key, leaf in leaves.items()}
        if normalizer is not None:
            normalized = normalizer.normalize_obs({name: leaf.numpy() for name, leaf in parts.items()})
            parts = {name: torch.as_tensor(normalized[name]) for name in parts}
        return {name: leaf.to(self.device) for name, leaf in parts.items()}

    # SB3 assigns `pos` and `full` when it builds a buffer, and an entry of `dones` before a second `learn`.
    # Ours follow from the rows, so those assignments are dropped.

    @property
    def pos(self) -> int:
        return self.buffer._fb_internals.counters.written % self.buffer_size // self.n_envs

    @pos.setter
    def pos(self, pos: int) -> None:
        pass

    @property
    def full(self) -> bool:
        return len(self.buffer) == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        pass

    @property
    def dones(self) -> Any:  # type: ignore[override]
        return {}

    def size(self) -> int:
        """As in SB3, the rows of one env."""
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()
        self._fb_intake.drop_open_windows()

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "_fb_intake"}
        return others | {"_fb_pickled": self._fb_intake.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_sb3_buffer(state))
        self._fb_intake = Intake.from_state(vars(self).pop("_fb_pickled"))
