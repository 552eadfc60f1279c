"""Scoring: what an env's wrappers and arguments tell of whether its rewards add up to the game's own score."""

import re
from collections.abc import Iterable, Iterator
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
_CHANGERS = ("TransformReward", "RewardWrapper", "VectorRewardWrapper")  # Inside a recorder, they define the score.
_KNOWN = {*_RECORDERS, *_WRAPPER_FLAWS, *_CHANGERS}


class Scoring(NamedTuple):
    """A flaw is a sentence, with its remedy, on why some numbers are not the score. It is None where none is known."""

    is_recorded: bool = False  # Whether a wrapper reports each episode's score in its last info.
    flaw_in_record: str | None = None
    flaw_in_rewards: str | None = None
    spans_lives: bool = False  # Whether the record comes only with the last of several flags.
    may_clip: bool = False  # Whether the env clips by default, and does not tell how it was made.


def scoring_of(envs: Iterable[Any]) -> Scoring:
    return combined(_scoring_of(env, *wrappers) for env in envs for wrappers in _wrappers_by_lane(env))


def combined(scorings: Iterable[Scoring]) -> Scoring:
    """Returns the scoring of several envs together. What holds of one of them holds of all."""
    by_field: Iterable[Any] = zip(*scorings)
    return Scoring(*(next(filter(None, values), values[0]) for values in by_field))


def give_up_games(envs: Iterable[Any]) -> None:
    """Makes the next reset begin a new game, also where SB3's EpisodicLifeEnv would let the old one go on."""
    for env in envs:
        for layer in layers_of(env):
            if _name_of(layer) == _LIVES:
                layer.was_real_done = True
        if isinstance(env.unwrapped, AsyncVectorEnv):
            env.unwrapped.call("set_wrapper_attr", "was_real_done", True)


def _wrappers_by_lane(env: Any) -> Iterator[tuple[list[Any], list[str]]]:
    """Yields the layers that lie in this process, and the names of all layers. The outermost comes first."""
    base, layers = env.unwrapped, layers_of(env)
    if isinstance(base, SyncVectorEnv):
        for single in base.envs:
            of_lane = layers[: layers.index(base) + 1] + layers_of(single)
            yield of_lane, [*map(_name_of, of_lane)]
        return
    texts: Iterable[str] = [""]
    if isinstance(base, AsyncVectorEnv):
        with suppress(AlreadyPendingCallError, ClosedEnvironmentError):  # The env's first reset reports these.
            texts = base.call("__str__")
    for text in texts:
        yield layers, [*map(_name_of, layers), *re.findall(r"<(\w+)", text)]


def _name_of(layer: Any) -> str:
    """Returns the name of its class, or of the nearest base class that is known here."""
    names = [each.__name__ for each in type(layer).__mro__]
    return next((name for name in names if name in _KNOWN), names[0])


def _scoring_of(env: Any, layers: list[Any], names: list[str]) -> Scoring:
    recorder = next((i for i, name in enumerate(names) if name in _RECORDERS), None)
    outside, inside = names[: recorder or 0], names[recorder:]
    own_flaw = _flaw_in_arguments(env, layers)
    changed = next((f"its wrapper {name} changes rewards" for name in outside if name in _CHANGERS), None)
    return Scoring(
        is_recorded=recorder is not None,
        flaw_in_record=own_flaw or _flaw_in_wrappers(inside),
        flaw_in_rewards=own_flaw or _flaw_in_wrappers(names) or changed,
        spans_lives=_LIVES in outside and _LIVES not in inside,
        may_clip=_is_ale_vector_env(env) and env.unwrapped.spec is None,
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
