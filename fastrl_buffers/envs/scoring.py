"""Scoring: what an env's wrappers and arguments tell of whether its rewards add up to the game's own score."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from .backends.kinds import is_ale, is_envpool
from .resume.env_state import layers_of

# Wrappers are known by their names, which are all that an AsyncVectorEnv tells of those in its workers.
_RECORDERS = ("RecordEpisodeStatistics", "Monitor")  # gymnasium's and SB3's. Both report info["episode"]["r"].
_LIVES = "EpisodicLifeEnv"  # SB3's. It flags each lost life, and its reset lets the game go on.
_WRAPPER_FLAWS = {
    "ClipReward": "clips rewards",
    "ClipRewardEnv": "clips rewards",
    "NormalizeReward": "scales rewards",
    _LIVES: "ends an episode at each lost life",
}


class Scoring(NamedTuple):
    """A flaw is a sentence, with its remedy, on why some numbers are not the score. It is None where none is known."""

    is_recorded: bool = False  # Whether a wrapper reports each episode's score in its last info.
    flaw_in_record: str | None = None
    flaw_in_rewards: str | None = None
    spans_lives: bool = False  # Whether the record comes only with the last of several flags.
    may_clip: bool = False  # Whether the env clips by default, and does not tell how it was made.


def scoring_of(env: Any) -> Scoring:
    base, layers = env.unwrapped, layers_of(env)
    if isinstance(base, SyncVectorEnv):  # Its first env stands for all.
        layers = layers[: layers.index(base.envs[0].unwrapped) + 1]
    names = [type(layer).__name__ for layer in layers]
    if isinstance(base, AsyncVectorEnv):
        with suppress(AlreadyPendingCallError, ClosedEnvironmentError):  # The env's first reset reports these.
            names += re.findall(r"<(\w+)", base.call("__str__")[0])
    recorder = next((i for i, name in enumerate(names) if name in _RECORDERS), None)
    inside = [] if recorder is None else names[recorder:]
    own_flaw = _flaw_in_arguments(env, layers)
    return Scoring(
        is_recorded=recorder is not None,
        flaw_in_record=own_flaw or _flaw_in_wrappers(inside),
        flaw_in_rewards=own_flaw or _flaw_in_wrappers(names),
        spans_lives=_LIVES in names and _LIVES not in inside,
        may_clip=_is_ale_vector_env(env) and base.spec is None,
    )


def _is_ale_vector_env(env: Any) -> bool:
    return is_ale(env) and hasattr(env.unwrapped, "num_envs")


def _flaw_in_wrappers(names: list[str]) -> str | None:
    name = next((name for name in names if name in _WRAPPER_FLAWS), None)
    if name is None:
        return None
    return f"its wrapper {name} {_WRAPPER_FLAWS[name]}; leave that out, or put a RecordEpisodeStatistics inside it"


def _flaw_in_arguments(env: Any, layers: list[Any]) -> str | None:
    base = env.unwrapped
    arguments: dict[str, Any] = {}
    if is_envpool(env):
        arguments = base.config
    elif _is_ale_vector_env(env) and base.spec is not None:
        arguments = {"reward_clipping": True} | base.spec.kwargs
    for layer in layers:
        if type(layer).__name__ == "AtariPreprocessing":
            arguments = {"terminal_on_life_loss": layer.terminal_on_life_loss}
    for name in ("reward_clipping", "reward_clip"):
        if arguments.get(name):
            return f"it clips rewards; make it with {name}=False"
    for name in ("episodic_life", "life_loss_info", "terminal_on_life_loss"):
        if arguments.get(name):
            return f"it ends an episode at each lost life; make it with {name}=False"
    return None
