"""PettingZoo's AEC envs."""

from functools import partial

import pettingzoo
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper, turn_based_aec_to_parallel

import fastrl_buffers as fb
from tests.support.graphs import same
from tests.support.streams import to_rows

tictactoe = partial(pettingzoo.make, "aec", "classic/tictactoe-v3")


@pytest.mark.parametrize("wrap", [lambda env: env, turn_based_aec_to_parallel])
def test_the_losers_last_move_is_paid_its_loss(wrap):
    moves = iter([0, 3, 1, 4, 2])

    def policy(obs):
        move = next(moves)
        return {"action": [move], "note": [10 * move]}

    rows = torch.cat(list(fb.MultiAgentStepper(wrap(tictactoe()), policy, max_steps=5)))
    x, o = (rows[rows["agent_id"] == agent] for agent in range(2))
    keys = "action", "reward", "terminated", "step_id", "note"
    assert [x[key].tolist() for key in keys] == [[0, 1, 2], [0, 0, 1], [0, 0, 1], [0, 1, 2], [0, 10, 20]]
    assert [o[key].tolist() for key in keys] == [[3, 4], [0, -1], [0, 1], [0, 1], [30, 40]]
    stones = [[lane[key, "observation"].flatten(1).sum(1).tolist() for key in ("obs", "next_obs")] for lane in (x, o)]
    assert stones == [[[0, 2, 4], [2, 4, 5]], [[1, 3], [3, 5]]]


@pytest.mark.parametrize("sync_reset", [False, True])
def test_random_games_are_legal_and_sum_to_zero(sync_reset):
    games = {}
    stepper = fb.MultiAgentStepper(tictactoe, num_envs=3, seed=0, max_steps=300, sync_reset=sync_reset)
    for _ in fb.EpisodeStats(
        stepper, lambda e: games.setdefault((e["env_id"] // 2, e["episode_id"]), []).append(e["return"])
    ):
        pass
    assert len(games) > 30
    assert {tuple(returns) for returns in games.values()} == {(1, -1), (-1, 1), (0, 0)}


def test_a_simultaneous_game_has_the_same_rows_by_either_api():
    def rows(make):
        stepper = fb.MultiAgentStepper(
            partial(make, max_cycles=3), lambda obs: obs[:, 2:7].argmax(1), seed=0, max_steps=18
        )
        return sorted(to_rows(stepper), key=lambda row: row["env_id"])

    assert rows(simple_spread_v4.env) == rows(simple_spread_v4.parallel_env)


def test_a_resume_keeps_the_extras_of_moves_that_wait_for_their_result(tmp_path):
    def policy(obs):
        return {"action": obs["action_mask"].argmax(1), "stones": obs["observation"].flatten(1).sum(1)}

    options = {"num_envs": 2, "seed": 0, "max_steps": 30, "resume": "replay", "previous": True}
    first, second = (fb.MultiAgentStepper(tictactoe, policy, **options) for _ in range(2))
    next(first), next(first)
    fb.save(first, tmp_path)
    fb.load(second, tmp_path)
    same(list(second), list(first))


def test_what_cannot_take_turns_is_refused():
    with pytest.raises(TypeError, match="pass the AEC env"):
        fb.MultiAgentStepper(BaseParallelWrapper(turn_based_aec_to_parallel(tictactoe())))
    with pytest.raises(ValueError, match="joint=False"):
        fb.MultiAgentStepper(tictactoe, joint=True)
