"""MultiAgentStepper: the source that steps PettingZoo envs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch

from ...core.checks import check_bool
from ...core.settings import KeptSetting
from ..action_limits import ActionLimits
from ..loop import Stepper
from ..make import check_num_envs, list_entries, make_envs
from ..options import Options
from ..resume.action_replay import RunReplay
from ..resume.env_saver import EnvSaver, wants_replay
from .backend import AgentLanes, JointLanes
from .turns import TurnLanes, as_turn_based


class MultiAgentStepper(Stepper):
    """Steps PettingZoo's envs, with one call of the policy for all agents that act, in all envs.

    In an AEC env, a row runs from an agent's turn to its next turn or its end, with all that it earned between.

    Args:
        env: A factory, an env, or a list of these.
        joint: False gives each agent a lane of its own, with its `agent_id`, and an episode lasts from when the agent
            appears until it leaves. True gives each env a lane: `obs`, `action`, `reward` and info get an agent axis,
            and `alive` says which agents act.
        state: Records `env.state()` as `state` and `next_state`. By default it does so if `joint` is True and the env
            has a `state_space`.

    The other arguments are GymStepper's. Spaces that differ between agents are padded with zeros to the widest, and
    an `action_mask` then marks each agent's own choices. `agents` names the agents in order.
    """

    _fb_backend: AgentLanes | JointLanes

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
        previous: bool = False,
        obs_history: int | None = None,
        action_chunk: int | None = None,
        reset_options: Callable[[int, int], Any] | None = None,
        rate: float | None = None,
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, None, action_mask, render, sync_reset).checked()
        super().__init__(
            policy,
            seed=seed,
            max_steps=max_steps,
            first_env_id=options.first_env_id,
            hidden=hidden,
            limits=limits,
            previous=previous,
            obs_history=obs_history,
            action_chunk=action_chunk,
            reset_options=reset_options,
            rate=rate,
        )
        backend: type[AgentLanes | JointLanes] = JointLanes if check_bool("joint", joint) else AgentLanes
        replay = wants_replay(resume)
        entries = list_entries(env, num_envs)
        if not entries or any(isinstance(entry, str) for entry in entries):
            raise TypeError(f"env must be a factory, such as simple_spread_v4.parallel_env, or envs, not {env!r}")
        with ExitStack() as cleanup:  # Closes the envs made here if an argument turns out to be wrong.
            envs = make_envs(entries, cleanup, render=False, accept=_as_pettingzoo_env)
            if any(takes_turns := [hasattr(each, "agent_iter") for each in envs]):
                if joint or not all(takes_turns):
                    raise ValueError("an AEC env needs joint=False, and no ParallelEnv beside it; see aec_to_parallel")
                backend = TurnLanes
            check_num_envs(num_envs, len(envs))
            state = bool(joint and hasattr(envs[0], "state_space")) if state is None else check_bool("state", state)
            self._fb_use(backend(envs, options, state), RunReplay(envs) if replay else EnvSaver(envs))
            cleanup.pop_all()

    num_envs = KeptSetting("_fb_backend.num_envs", shown=True)
    joint = KeptSetting("_fb_backend.joint")
    state = KeptSetting("_fb_backend.records_state")

    @property
    def agents(self) -> list[Any]:
        """The agents' names, in the order of `agent_id` or of the agent axis."""
        return list(self._fb_backend.padding.names)


def _as_pettingzoo_env(env: Any) -> Any:
    if not getattr(env, "possible_agents", None):
        raise TypeError(f"env must be a PettingZoo env that lists its possible_agents, not {type(env).__name__}")
    return as_turn_based(env)
