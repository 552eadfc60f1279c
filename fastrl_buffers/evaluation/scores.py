"""Scores, the result of `evaluate`, and the Scorer that gathers them from a stepper's episodes."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..core.leaves import Key, key_path
from ..core.ragged import is_text, ragged_of_text
from ..envs.info import single_column
from ..envs.multiagent.backend import Result
from ..envs.stepper import Stepper
from ..stages.episode_info import name_of

RECORD = ("info", "episode", "r")  # The score that RecordEpisodeStatistics reports.
Episode = dict[str, Any]


class Scores(TensorDict):
    """A TensorDict with an entry for each episode. A notebook shows its scores."""


def not_the_score(flaw: str) -> ValueError:
    return ValueError(f"evaluate cannot give the game's own score of this env, since {flaw}")


class Scorer:
    """Gives each lane a share of the episodes that is fixed beforehand, so that short ones are not favoured."""

    def __init__(self, stepper: Stepper, episodes: int) -> None:
        schema, scoring = stepper._fb_backend.schema, stepper._fb_saver.scoring
        self._defaults, self._scoring, self._episodes = schema.info_defaults, scoring, episodes
        self._uses_record = scoring.is_recorded and RECORD in self._defaults and np.isnan(self._defaults[RECORD]).all()
        flaw = scoring.flaw_in_record if self._uses_record else scoring.flaw_in_rewards
        if flaw and scoring.is_recorded and not scoring.flaw_in_record:
            flaw = "the stepper does not record it; build that with info={'episode': {'r': float('nan')}}"
        if flaw:
            raise not_the_score(flaw)

        self.lanes: list[int] = stepper._fb_backend.tracker.env_ids.tolist()
        self.shares = {lane: len(range(place, episodes, len(self.lanes))) for place, lane in enumerate(self.lanes)}
        self.played: list[Episode] = []
        self._agent_ids = schema.lane_labels.get("agent_id")
        self._earlier_steps = dict.fromkeys(self.lanes, 0)  # By lane, those of the game's earlier lives.
        self._earlier_rewards: dict[int, Any] = {}  # By lane, what its agent has earned before its first move.

    @property
    def info_names(self) -> list[Key]:
        return [key_path(key)[1:] for key in self._defaults]

    @property
    def is_done(self) -> bool:
        return len(self.played) == self._episodes

    def on_episode(self, episode: Episode) -> None:
        lane = episode["env_id"]
        episode["return"] = episode["return"] + self._earlier_rewards.pop(lane, 0)
        episode["length"] += self._earlier_steps[lane]
        if self._uses_record:
            record = episode.pop(name_of(RECORD))
            del episode[f"{name_of(RECORD)}_once"]
            if not math.isnan(record):
                episode["return"] = record
            elif self._scoring.spans_lives and episode["terminated"]:
                self._earlier_steps[lane] = episode["length"]
                return
            elif self._scoring.flaw_in_rewards:
                raise not_the_score(
                    "an episode has ended of which its RecordEpisodeStatistics knows nothing; put any TimeLimit inside "
                    "that, and leave its stats_key as it is"
                )
        self._earlier_steps[lane] = 0
        if self.shares[lane]:
            self.shares[lane] -= 1
            self.played.append(episode)

    def on_first_turn(self, slot: int, result: Result) -> None:
        """In a game of turns, an agent may earn something before its first move, and may never get to move."""
        lane, (_, reward, terminated, truncated, info) = self.lanes[slot], result
        self._earlier_rewards[lane] = 0 if reward is None else np.asarray(reward)
        if terminated or truncated:
            episode = {"return": 0.0, "length": 0, "env_id": lane, "terminated": bool(terminated)}
            for key, default in self._defaults.items():
                value = single_column(key, default, [info])[0]
                episode[name_of(key)] = value
                if not is_text(value):
                    episode[f"{name_of(key)}_once"] = value != 0
            self.on_episode(episode)

    def scores(self) -> Scores:
        """Returns the episodes lane by lane."""
        played = sorted(self.played, key=lambda episode: episode["env_id"])
        names = [name for name in played[0] if name != "episode_id"]
        columns = {name: _as_column([episode[name] for episode in played]) for name in names}
        if self._agent_ids is not None:
            agent_of = dict(zip(self.lanes, self._agent_ids.tolist()))
            columns["agent_id"] = torch.tensor([agent_of[episode["env_id"]] for episode in played])
        return Scores(columns, batch_size=[len(played)])


def _as_column(values: list[Any]) -> torch.Tensor:
    if is_text(values):
        return ragged_of_text(values)
    column = torch.from_numpy(np.array(values))
    return column.float() if column.is_floating_point() else column
