"""How a stepper's envs are saved and restored. By default they begin new episodes; `action_replay.py` is exact."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...core.leaves import as_array
from ...core.pipe import State
from ...core.rows import Rows
from ..backends.base import Backend
from ..backends.kinds import is_envpool, is_pool
from ..lanes import Lanes
from ..policy_runner import PolicyRunner
from ..scoring import scoring_of
from .env_names import EnvNames, names_of
from .env_state import EnvState, bases_of, state_in_workers

FreshSeed = Callable[[], int | None]  # Returns a seed that the run has not used, or None if the run is not seeded.
ResetEnvs = Callable[[np.ndarray | Tensor, int | None], Backend]  # Takes the episode ids and the seed.
_MOST_NAMED = 8  # Lanes in a warning.


class Restored(NamedTuple):
    """The outcome of `EnvSaver.restore`."""

    needs_reset: bool  # False if the envs go on within the saved episodes.
    next_seed: int | None  # For the next reset of all envs.
    restore_note: str | None  # A warning for the user, if an env could not be restored.


def wants_replay(resume: str) -> bool:
    """Checks a stepper's argument `resume`, and returns whether it is "replay"."""
    if resume not in ("restart", "replay"):
        raise ValueError(f"resume must be 'restart' or 'replay', not {resume!r}")
    return bool(resume == "replay")


class EnvSaver:
    """Implements `resume="restart"`, and is the base of the other ways to resume.

    After a load the envs begin new episodes. They get back only the state that lasts from one episode to the next,
    such as a normaliser's statistics. The keys of all dicts here and in subclasses are part of the checkpoint format.
    """

    name = "restart"  # The stepper's argument `resume`.
    replays = False  # Whether the stepper must call `log_action` and `log_reward` at each step.
    replays_whole_run = False
    env_names: Sequence[EnvNames] = ({},)

    def __init__(self, envs: Sequence[Any]) -> None:
        self.env_names = names_of(envs)
        self.envs = envs  # Those in this process.
        self.base_envs = [base for env in envs for base in bases_of(env)]
        self.scoring = scoring_of(envs)
        self._env_states = [EnvState(env) for env in envs]
        self._started = False  # Whether the envs have had their first reset.
        self.out_of_reach: list[str] = []  # What has state in other processes, which cannot be saved.
        self._envpool = next((env.unwrapped for env in envs if is_envpool(env)), None)
        self._extra_resets = 0  # The most that any of envpool's lanes has had, beyond one for each episode.
        if not self.replays:  # A replay rebuilds that state, or warns.
            self.out_of_reach = [name for env in envs for name in state_in_workers(env)]

    def stateful_classes(self) -> list[str]:
        """Returns the names of the envs and wrappers whose state is saved."""
        return sorted({name for env_state in self._env_states for name in env_state.class_names()})

    # While the stepper runs

    def before_reset(self, envs: Backend, seed: int | None, fresh_seed: FreshSeed) -> int | None:
        """Is called before all envs are reset with `seed`, and returns the seed to use in its place."""
        self._started = True
        return seed

    def log_action(self, action: Sequence[Any], lanes: Lanes) -> None:
        """Notes the action that the lanes' envs are about to be given."""

    def log_reward(self, rows: Rows, lanes: Lanes) -> None:
        """Notes the rewards in the rows of that step."""

    # Saving

    def save(self, envs: Backend, runner: PolicyRunner, needs_reset: bool, next_seed: int | None) -> State:
        """Returns the part of a stepper's state that `restore` reads."""
        state: State = runner.get_state() if self.replays else {"hidden": {}}
        if self._envpool is not None:
            state["envpool"] = {"seed": self._envpool.config["seed"], "extra_resets": self._extra_resets}
        return state | {
            "episode_id": envs.tracker.next_episode_ids(),
            "replay": self.replays,
            "next_seed": next_seed,
            "envs": self._save_envs(envs, needs_reset),
        }

    def _save_envs(self, envs: Backend, needs_reset: bool) -> State:
        return self.lasting_state()

    def lasting_state(self) -> State:
        """Returns a copy of the state that the envs keep from one episode to the next."""
        return {"carried": [env_state.save(self._started) for env_state in self._env_states]}

    # Restoring

    def require_fit(self, state: State) -> None:
        """Raises, before anything is changed, if the envs cannot go on from this state."""
        pool, seed = self._envpool, state.get("envpool", {}).get("seed")
        if (
            pool is not None
            and is_pool(pool)
            and not self._started
            and state["steps"][0]
            and pool.config["seed"] == seed
        ):
            raise ValueError(
                f"envpool ignores reset(seed=), so with batch_size < num_envs it would play the episodes of "
                f"seed={seed} again; give envpool.make another seed in each resumed run"
            )

    def _skip_played_episodes(self, state: State) -> None:
        """envpool ignores `reset(seed=)`, so a new one is reset until it is past the starts that the run has had."""
        assert self._envpool is not None
        episode_ids = as_array("episode_id", state["episode_id"])
        resets = state.get("envpool", {}).get("extra_resets", 0) + int(episode_ids.max()) + bool(state["steps"][0])
        if not is_pool(self._envpool):
            for _ in range(resets):
                self._envpool.reset()
            self._extra_resets = resets - int(episode_ids.min())

    def restore(
        self, state: State, envs: Backend, runner: PolicyRunner, reset_envs: ResetEnvs, fresh_seed: FreshSeed
    ) -> Restored:
        """Takes the envs to a stepper's state: exactly if they can be replayed, and else to just before a reset."""
        schema = envs.schema
        lanes = range(schema.num_lanes)
        saved_envs = state["envs"]
        steps, _ = state["steps"]
        can_replay = self.replays and "position" in saved_envs
        failed: dict[int, str] = {}  # By lane, why it could not be restored.
        try:
            if can_replay:
                failed = self._replay(saved_envs, envs, reset_envs)
                runner.set_state(state)
            elif self.replays and steps and not state["replay"]:
                failed = dict.fromkeys(lanes, "it was saved without resume='replay'")
        except Exception as error:
            failed = dict.fromkeys(lanes, f"taking its state raised {error!r}")
        if not can_replay or len(failed) == len(lanes):
            try:
                self.load_lasting_state(saved_envs)
            except Exception as error:
                raise ValueError(
                    f"the envs could not take their saved state ({error!r}); build them and their wrappers as they "
                    "were, and have each load_state_dict take what its state_dict gave"
                ) from error

        note = _describe_failures(failed, schema.options.first_env_id) if failed else None
        if can_replay and len(failed) < len(lanes):
            return Restored(needs_reset=False, next_seed=None, restore_note=note)
        if self._envpool is not None and not self._started and not can_replay:
            self._skip_played_episodes(state)
        saved_just_before_a_reset = self.replays and state["replay"] and not can_replay  # So that reset is exact too.
        next_seed = state["next_seed"] if saved_just_before_a_reset else fresh_seed()
        return Restored(needs_reset=True, next_seed=next_seed, restore_note=note)

    def load_lasting_state(self, saved_envs: State) -> None:
        """Gives the envs the state that lasts between episodes. A reset of all of them follows."""
        for env_state, carried in zip(self._env_states, saved_envs["carried"], strict=True):
            env_state.load(carried)

    def _replay(self, saved_envs: State, envs: Backend, reset_envs: ResetEnvs) -> dict[int, str]:
        """Restores the envs and their tracker exactly. Returns, by lane, why that failed."""
        raise NotImplementedError


def _describe_failures(failed: dict[int, str], first_env_id: int) -> str:
    env_ids = [str(first_env_id + lane) for lane in list(failed)[:_MOST_NAMED]]
    if len(failed) > _MOST_NAMED:
        env_ids.append("...")
    cause = next(iter(failed.values()))
    return (
        f"env_id {', '.join(env_ids)} did not come back, and restarts behind a break: {cause}. So it begins a new "
        "episode. Check that it is the env that was saved. An env whose state is more than its np_random needs "
        "state_dict() and load_state_dict(state)"
    )
