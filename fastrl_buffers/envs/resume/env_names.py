"""What tells one env from another in a checkpoint. Wrappers, arguments, seeds and render modes do not count."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from ..backends.kinds import IsaacLabEnvs, is_envpool

EnvNames = dict[str, str]  # Those that are known of one env's "id", "class" and "vector class".
_PRINTED_ENV = re.compile(r"<(?P<class>\w+)(?: instance|<(?P<id>[^<> ]+)>)>")  # As gymnasium's `Env.__str__` has it.


def names_of(envs: Iterable[Any]) -> list[EnvNames]:
    """Returns the names of these envs. A vector env that holds single envs has theirs, so it equals a list of them."""
    return [names for env in envs for names in _names_of_base(env.unwrapped)]


def _names_of_base(base: Any) -> list[EnvNames]:
    if isinstance(base, SyncVectorEnv):
        return names_of(base.envs)
    if isinstance(base, IsaacLabEnvs):
        return names_of([base.env])
    if isinstance(base, AsyncVectorEnv):
        return _names_in_workers(base)
    class_name = type(base).__name__
    if is_envpool(base):  # It keeps no id, and all Atari games share one class.
        return [{"vector class": f"{class_name} {base.config.get('task', '')}".strip()}]
    names = {"vector class" if isinstance(base, VectorEnv) else "class": class_name}
    if hasattr(base, "possible_agents"):
        env_id = (getattr(base, "metadata", None) or {}).get("name")
    else:
        env_id = getattr(getattr(base, "spec", None), "id", None)
    return [names | {"id": env_id} if isinstance(env_id, str) else names]


def _names_in_workers(env: AsyncVectorEnv) -> list[EnvNames]:
    """The workers are asked for text, since a spec may hold a function that they could not pickle."""
    with suppress(AlreadyPendingCallError, ClosedEnvironmentError):  # The env's first reset reports these.
        matches = [_PRINTED_ENV.search(text) for text in env.call("__str__")]
        return [{kind: name for kind, name in match.groupdict().items() if name} if match else {} for match in matches]
    return [{}]


def joined(envs: Sequence[EnvNames]) -> dict[str, list[str]]:
    """Returns a stepper's setting `env`: for each kind of name that all its envs have, the distinct names."""
    kinds = [kind for kind in ("id", "class", "vector class") if all(kind in names for names in envs)]
    return {kind: sorted({names[kind] for names in envs}) for kind in kinds}
