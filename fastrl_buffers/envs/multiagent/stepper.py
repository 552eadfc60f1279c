"""MultiAgentStepper: the source that steps PettingZoo envs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch

from ...core.checks import check_bool
from ...core.settings import Setting
from ..action_limits import ActionLimits
from ..loop import Stepper, replays
from ..make import entries, open_each, require_count
from ..resume.action_replay import Restart, RunReplay
from ..row_builder import Options
from .backend import AgentLanes, JointLanes


class MultiAgentStepper(Stepper):
    """Steps envs of PettingZoo's parallel API, with one call of the policy for all agents of all envs.

    Args:
        env: A factory, an env, or a list of these.
        joint: False gives a lane to each agent, with its `agent_id`, and each stay of an agent is an episode.
            True gives a lane to each env: `obs`, `action`, `reward` and info get an agent axis, and `alive` says
            who acts.
        state: Records `env.state()` as `state` and `next_state`. By default, if `joint` and the env has a
            `state_space`.

    The other arguments are GymStepper's. Spaces that differ between agents are padded with zeros to the widest, and
    an `action_mask` then tells each agent's own choices. `agents` names the agents in order.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        joint: bool = False,
        state: bool | None = None,
        num_envs: int | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        first_env_id: int = 0,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        hidden: Any = None,
        action_mask: str | None = None,
        limits: ActionLimits | None = None,
        render: bool = False,
        sync_reset: bool = False,
        resume: Literal["restart", "replay"] = "restart",
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, None, action_mask, render, sync_reset).checked()
        super().__init__(policy, seed, max_steps, options.first_env_id, hidden, limits)
        kind = JointLanes if check_bool("joint", joint) else AgentLanes
        way_back = RunReplay if replays(resume) else Restart
        recipes = entries(env, num_envs)
        if not recipes or any(isinstance(entry, str) for entry in recipes):
            raise TypeError(f"env must be a factory, such as simple_spread_v4.parallel_env, or envs, not {env!r}")
        with ExitStack() as made:
            envs = open_each(recipes, made, False, _check)
            require_count(num_envs, len(envs))
            state = bool(joint and hasattr(envs[0], "state_space")) if state is None else check_bool("state", state)
            self._use(kind(envs, options, state))
            self._resume = way_back(envs)
            made.pop_all()

    num_envs = Setting(lambda self: len(self._envs.envs), shared=True)
    joint = Setting(lambda self: isinstance(self._envs, JointLanes))
    state = Setting(lambda self: "state" in self._envs.ledger.views)
    agents = property(lambda self: list(self._envs.roster.names), doc="The agents, by `agent_id` or along their axis.")


def _check(env: Any) -> None:
    if hasattr(env, "agent_iter"):
        raise TypeError("env has PettingZoo's AEC API; make it with parallel_env(), or wrap it in aec_to_parallel")
    if not getattr(env, "possible_agents", None):
        raise TypeError(
            f"env must be a PettingZoo ParallelEnv that lists its possible_agents, not {type(env).__name__}"
        )
