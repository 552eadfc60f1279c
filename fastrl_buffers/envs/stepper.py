"""GymStepper: the source that steps gymnasium envs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase

from .._checks import generator, whole
from ..pipe import Pipe, State
from .actor import Actor
from .single import SingleEnvs
from .vector import VectorEnvs


class GymStepper(Pipe):
    """Steps envs with a policy, and emits one item a step with a row for each real transition.

    Args:
        env: An id, a factory, an env, a list of these, or a `VectorEnv` in any autoreset mode.
        policy: A callable of `obs`, or a TensorDictModule. It gives the actions, or a mapping with
            `action` and extras that ride along. Without one, actions are random.
        num_envs: How many copies of an id or a factory to make. The default is 1.
        seed: A lane is first reset with `seed + env_id`, and later with no seed. It also seeds random actions.
        max_steps: The stream ends with the item that brings it to this many rows or more.
        first_env_id: The `env_id` of the first lane.
        info: `{name: default}` for the entries of each step's info to record as `("info", name)`.
        float_dtype: For float observations, actions and info. None keeps the spaces' own.
        device: Where the policy's input and the rows are put.
        hidden: One lane's initial recurrent state, a tensor or a mapping of them.
        action_from_info: Where a step's info has this entry, it is recorded as the `action`.

    `steps` counts the rows emitted so far. `policy` and `max_steps` may be set between items.
    """

    _shown = ("num_envs", "steps")

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        first_env_id: int = 0,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        hidden: Any = None,
        action_from_info: str | None = None,
    ) -> None:
        super().__init__()
        self.max_steps = None if max_steps is None else whole("max_steps", max_steps)
        self._first_env_id = whole("first_env_id", first_env_id, 0)
        self._seed = None if seed is None else whole("seed", seed, 0)
        self._rng = generator(seed, 3, self._first_env_id)
        settings = {"first_env_id": first_env_id, "info": info, "float_dtype": float_dtype, "device": device}
        settings["action_from_info"] = action_from_info
        with ExitStack() as made:  # Closes the envs made here if an argument turns out to be wrong.
            envs = _open(env, num_envs, made)
            self._envs = VectorEnvs(envs, **settings) if isinstance(envs, VectorEnv) else SingleEnvs(envs, **settings)
            self._actor = Actor(self._envs.ledger, policy, hidden, self._rng)
            made.pop_all()
        self.steps = self._steps_at_reset = 0
        self._next_seed = self._reset_seed()
        self._lost = True  # The envs' state is not the ledger's, so they must start anew.

    num_envs = property(lambda self: self._envs.ledger.count, doc="The number of lanes.")
    observation_space = property(lambda self: self._envs.ledger.observations.space, doc="That of one env.")
    action_space = property(lambda self: self._envs.ledger.actions.space, doc="That of one env.")
    policy = property(lambda self: self._actor.policy, lambda self, policy: self._actor.use(policy))

    def _reset_seed(self) -> int | None:
        """The first lane's seed. A resumed run gets another, or it would repeat its first episodes."""
        if self._seed is None:
            return None
        if self.steps:
            return int(generator(self._seed, 4, self._first_env_id, self.steps).integers(2**30))
        return self._seed + self._first_env_id

    def next(self) -> TensorDictBase:
        if self.max_steps is not None and self.steps - self._steps_at_reset >= self.max_steps:
            raise StopIteration
        envs, ledger, count = self._envs, self._envs.ledger, 0
        while not count:
            lost, self._lost = self._lost, True
            if lost:
                ledger.abandon(ledger.next_episode_ids())
                envs.restart(self._next_seed)
                self._next_seed = None
            envs.reset_waiting()
            self._lost = False

            given, extras = self._actor.act()
            action, for_env = ledger.actions.store(given), ledger.actions.for_env(given)

            self._lost = True
            try:
                result = envs.step(for_env)
            except StopIteration as error:
                raise RuntimeError("env.step raised StopIteration") from error
            rows = envs.record(action, result, extras)
            self._actor.advance(extras)
            self._lost, count = False, rows.batch_size[0]
        self.steps += count
        return rows

    def get_state(self) -> State:
        return {
            "steps": (self.steps, self._steps_at_reset),
            "episode_id": self._envs.ledger.next_episode_ids(),
            "rng": self._rng.bit_generator.state,
        }

    def reset(self, initial_state: State | None = None) -> None:
        """Starts new episodes behind a break: with a new allowance of `max_steps`, or with a state's."""
        ledger = self._envs.ledger
        if initial_state is not None and len(initial_state["episode_id"]) != ledger.count:
            raise ValueError(f"the state is of {len(initial_state['episode_id'])} envs, but num_envs is {ledger.count}")
        super().reset(initial_state)
        self._lost, self._steps_at_reset = True, self.steps
        if initial_state is not None:
            self.steps, self._steps_at_reset = initial_state["steps"]
            self._rng.bit_generator.state = initial_state["rng"]
            self._next_seed = self._reset_seed()
            ledger.abandon(initial_state["episode_id"])

    def close(self) -> None:
        """Closes the envs, also those that were passed in."""
        if not self._closed:
            super().close()
            self._envs.close()


def _open(env: Any, num_envs: int | None, made: ExitStack) -> list[gym.Env[Any, Any]] | VectorEnv[Any, Any, Any]:
    """The envs that the arguments stand for. Those that it makes are registered with `made`."""
    wanted = None if num_envs is None else whole("num_envs", num_envs)
    given = isinstance(env, list | tuple | gym.Env | VectorEnv)
    envs: Any = []
    for entry in env if isinstance(env, list | tuple) else [env] * (1 if given else wanted or 1):
        if isinstance(entry, str | EnvSpec) or (callable(entry) and not isinstance(entry, gym.Env | VectorEnv)):
            entry = entry() if callable(entry) else gym.make(entry)
            made.callback(getattr(entry, "close", lambda: None))
        if not isinstance(entry, gym.Env | VectorEnv):
            raise TypeError(
                f"env must be a gymnasium id, factory, env, list of these or VectorEnv, but gave {type(entry).__name__}"
            )
        envs.append(entry)
    if len(envs) == 1 and isinstance(envs[0], VectorEnv):
        envs, count = envs[0], envs[0].num_envs
    elif not envs or any(isinstance(entry, VectorEnv) for entry in envs):
        raise ValueError("env must stand for one or more single envs, or for exactly one VectorEnv")
    elif (count := len(envs)) != len({id(entry.unwrapped) for entry in envs}):
        raise ValueError("env holds one instance more than once; pass a factory that makes a new env for each lane")
    if wanted not in (None, count):
        raise ValueError(f"num_envs={wanted} copies only an id or a factory, and env has {count}; leave it out")
    return envs
