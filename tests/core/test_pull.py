"""`pull` and `Want`. The reference is the same graph with a stage between ours that pulls step by step."""

import copy
import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.envs import FORMS, Counting
from tests.support.interrupts import interrupted
from tests.support.stages import Passing
from tests.support.streams import to_rows

ENDS = "truncated", "terminated"


def directly(pipe):
    return pipe


class Clip(fb.Pipe):
    def pull(self, want):
        rows = self.source.pull(want)
        return rows.replace({"reward": rows.numpy("reward").clip(-1, 1)})


ROW_BY_ROW = {
    "pull": Clip,
    "map": lambda pipe: pipe.map(lambda item: {"reward": item["reward"] / 4}),
    "filter": lambda pipe: pipe.filter(lambda item: item["step_id"] != 2),
    "NanGuard": fb.NanGuard,
    "ScaleRewards": fb.ScaleRewards,
    "RewardSignals": lambda pipe: fb.RewardSignals(pipe, {"env": fb.Extrinsic(strength=2)}),
    "concat": lambda pipe: fb.concat([pipe]),
}


def envs_of(lengths, form="list", **options):
    factories = [partial(Counting, n, ENDS[i % 2], (1, 2, -i), **options) for i, n in enumerate(lengths)]
    return FORMS[form](factories)


def policy(obs):
    return {"action": obs[:, 0].long() % 3, "log_prob": -obs[:, 0], "value": obs[:, 0] / 2}


def critic(obs):
    return obs[:, 0] / 2


def steps_of(items):
    return [(row["env_id"], row["episode_id"], row["step_id"]) for row in to_rows(items)]


@settings(max_examples=120)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    form=st.sampled_from([name for name in FORMS if name.startswith(("list", "sync"))]),
    sync_reset=st.booleans(),
    has_stats=st.booleans(),
    stage=st.sampled_from([*ROW_BY_ROW]),
    stride=st.sampled_from([1, 1, 3]),
    n=st.sampled_from([None, 1, 3]),
    size=st.integers(1, 40),
    steps_per_batch=st.sampled_from([None, None, None, 0.5, 7.5]),
    max_steps=st.integers(1, 150),
)
def test_rows_and_the_moments_of_user_code_are_those_of_single_steps(
    lengths, form, sync_reset, has_stats, stage, stride, n, size, steps_per_batch, max_steps
):
    def events_of(between):
        events = []

        def watching(obs):
            events.append(("policy", stepper.steps, obs.tolist()))
            return policy(obs)

        stepper = fb.GymStepper(envs_of(lengths, form), watching, max_steps=max_steps, sync_reset=sync_reset)
        pipe = between(ROW_BY_ROW[stage](between(stepper)))
        if has_stats:
            pipe = between(fb.EpisodeStats(pipe, lambda episode: events.append((episode, stepper.steps))))
        if n is not None:
            pipe = between(fb.StepMerger(pipe, n, stride=min(n, stride)))
        buffer = fb.ReplayBuffer(50, seed=0)
        if steps_per_batch is None or stage == "ScaleRewards":
            pipe = fb.AdvantageBuffer(pipe, critic, size=size)
        else:
            pipe = fb.ExperienceReplay(pipe, buffer, 2, warmup=size, steps_per_batch=steps_per_batch)
        for item in pipe:
            events.append((to_rows([item]), stepper.steps, len(buffer)))
        return events, to_rows([buffer[:]])

    assert events_of(directly) == events_of(Passing)


@pytest.mark.parametrize("stage", ROW_BY_ROW)
def test_a_stage_that_works_row_by_row_hands_demand_on(stage):
    sizes = []
    steps = fb.GymStepper(envs_of([500, 700]), policy, max_steps=300).map(lambda item: sizes.append(len(item)) or item)
    next(fb.AdvantageBuffer(ROW_BY_ROW[stage](steps), critic, size=200))
    assert sizes[:2] == [2, 198]


def test_a_stepper_gives_the_whole_steps_that_are_wanted_and_at_least_one():
    stepper = fb.GymStepper(envs_of([5, 7, 50]), policy)
    wants = fb.Want(), fb.Want(rows=8), fb.Want(rows=99, until_episode_end=True), fb.Want(9)
    assert [len(stepper.pull(want)) for want in wants] == [3, 6, 6, 9]


def test_scaled_rewards_do_not_depend_on_the_demand_where_lanes_miss_steps():
    def rewards(between):
        stepper = fb.GymStepper(envs_of([3, 2], "sync-NEXT_STEP"), policy, max_steps=60)
        return to_rows(fb.AdvantageBuffer(between(fb.ScaleRewards(stepper)), critic, size=60))

    assert rewards(directly) == rewards(Passing)


@pytest.mark.parametrize("cross_episodes", [False, True])
def test_an_unroller_takes_no_step_ahead(cross_episodes):
    def unrolls(between):
        stepper = fb.GymStepper(envs_of([5, 7, 3], "sync-NEXT_STEP"), policy, max_steps=90)
        pipe = fb.Unroller(between(stepper), 8, cross_episodes=cross_episodes)
        return [(stepper.steps, to_rows([item.reshape(-1)])) for item in pipe]

    assert unrolls(directly) == unrolls(Passing)


def test_a_stepper_with_a_rate_gives_each_step_as_it_is_taken():
    assert len(fb.GymStepper(envs_of([50]), policy, rate=1000).pull(fb.Want(20))) == 1


def test_rows_wait_in_the_stepper_when_its_policy_raises():
    stepper = fb.GymStepper(envs_of([50]), lambda obs: policy(obs) if stepper.steps != 4 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stepper.pull(fb.Want(10))
    assert stepper.pull(fb.Want(10))["step_id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("n", [None, 3])
@pytest.mark.parametrize("where", ["policy", "on_episode"])
def test_user_code_that_looks_at_the_buffer_sees_every_finished_row(where, n):
    def seen_by(between):
        buffer, seen = fb.ReplayBuffer(100, seed=0), []

        def look(given):
            seen.append(len(buffer))
            return policy(given) if where == "policy" else None

        pipe = fb.GymStepper(envs_of([9, 13]), look if where == "policy" else policy, max_steps=90)
        pipe = between(fb.EpisodeStats(pipe, look if where == "on_episode" else None))
        pipe = pipe if n is None else between(fb.StepMerger(pipe, n))
        list(fb.ExperienceReplay(pipe, buffer, 2, warmup=40, steps_per_batch=16))
        return seen

    assert seen_by(directly) == seen_by(Passing)
    assert len(set(seen_by(directly))) > 5


def test_a_copy_that_the_policy_makes_in_mid_pull_has_the_waiting_rows():
    def copying(obs):
        if stepper.steps == 40 and not copies:
            copies.append(copy.deepcopy(rollouts))
        return policy(obs)

    copies, stepper = [], fb.GymStepper(envs_of([100]), copying)
    rollouts = fb.AdvantageBuffer(stepper, critic, size=64)
    assert to_rows([next(rollouts)]) == to_rows([next(copies[0])])


@pytest.mark.parametrize("unit", [fb.Sequences(32), fb.Episodes(25)])
def test_rows_earn_no_batches_while_a_unit_has_no_eligible_start(unit):
    def moments(between):
        stepper = fb.GymStepper("CartPole-v1", seed=0, max_steps=1500)
        buffer = fb.ReplayBuffer(200, unit=unit, seed=0)
        return [stepper.steps for _ in fb.ExperienceReplay(between(stepper), buffer, 1, steps_per_batch=16)]

    assert moments(directly) == moments(Passing)


def replay_graph(stepper):
    buffer = fb.ReplayBuffer(200, seed=0)
    return fb.ExperienceReplay(stepper, buffer, 1, warmup=20, steps_per_batch=20), lambda _: [buffer[:]]


def merged_replay_graph(stepper):
    return replay_graph(fb.StepMerger(fb.EpisodeStats(stepper), 3))


def rollout_graph(stepper):
    return fb.AdvantageBuffer(fb.EpisodeStats(stepper), critic, size=20), directly


GRAPHS = pytest.mark.parametrize("graph", [replay_graph, merged_replay_graph, rollout_graph])


@GRAPHS
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_of_the_policy_in_mid_pull_loses_no_row(graph, error):
    def rows_of(failing_calls):
        calls = itertools.count()

        def failing(obs):
            if next(calls) in failing_calls:
                raise error
            return policy(obs)

        pipe, stored = graph(fb.GymStepper(envs_of([50, 11]), failing, max_steps=60))
        items, errors = [], 0
        while True:
            try:
                items.append(next(pipe))
            except error:
                errors += 1
            except StopIteration:
                assert errors == len(failing_calls)
                return to_rows(stored(items))

    assert rows_of({5, 6, 17, 25}) == rows_of(set())


@GRAPHS
def test_an_error_of_an_env_in_mid_pull_keeps_the_steps_before_it(graph):
    stepper = fb.GymStepper(envs_of([50], faults={8: OSError()}), policy, max_steps=30)
    pipe, stored = graph(stepper)
    with pytest.raises(OSError, match=r"^$"):
        next(pipe)
    assert stepper.steps == 7
    assert steps_of(stored(list(pipe))) == [(0, 0, t) for t in range(7)] + [(0, 1, t) for t in range(23)]


@pytest.mark.long
@GRAPHS
def test_a_ctrl_c_at_any_line_loses_at_most_the_item_that_is_handed_over_and_repeats_none(graph):
    list(graph(fb.GymStepper(envs_of([7, 50]), policy, max_steps=60))[0])  # This compiles the kernels.
    for line in itertools.count(step=3):
        envs = envs_of([7, 50])
        pipe, stored = graph(fb.GymStepper(envs, policy, max_steps=80))
        items = [next(pipe)]
        if not interrupted(lambda: items.append(next(pipe)), line):  # noqa: B023
            break
        rows = to_rows(stored(items + list(pipe)))
        assert len({(row["env_id"], row["obs"][0]) for row in rows if row["env_id"] == 0}) == sum(
            row["env_id"] == 0 for row in rows
        ), line
        assert all(row["next_obs"][0] - row["obs"][0] == row.get("span", 1) for row in rows), line
        lost = sum(env.calls for env in envs) - len(rows)
        assert 0 <= lost <= (20 if graph is rollout_graph else 2), line
    assert line > 100


@GRAPHS
def test_a_state_that_the_policy_takes_in_mid_pull_has_the_waiting_rows(graph):
    def build(policy):
        stepper = fb.GymStepper("CartPole-v1", policy, num_envs=2, seed=0, max_steps=60, resume="replay")
        return stepper, *graph(stepper)

    def saving(obs):
        if stepper.steps == 12:
            saved.append((pipe.state_dict(), copy.deepcopy(getattr(pipe, "buffer", None))))
        return (obs[:, 2] > 0).long()

    saved = []
    stepper, pipe, stored = build(saving)
    expected = steps_of(stored(list(pipe)))

    state, buffer = saved[0]
    _, resumed, stored = build(lambda obs: (obs[:, 2] > 0).long())
    if buffer is not None:
        resumed.buffer.add(buffer[:])
    resumed.reset(state)
    assert steps_of(stored(list(resumed))) == expected


def test_extras_that_change_in_mid_pull_are_refused_and_the_rows_before_them_stay():
    def changing(obs):
        return policy(obs) | ({"aside": obs} if stepper.steps == 10 else {})

    stepper = fb.GymStepper(envs_of([50]), changing, max_steps=20)
    pipe = fb.AdvantageBuffer(stepper, critic, size=100)
    with pytest.raises(ValueError, match=r"new keys.*aside"):
        next(pipe)
    assert next(pipe)["step_id"].tolist() == [*range(10), *range(11, 20)]


def test_the_policy_may_reuse_the_tensors_that_it_returns():
    action, note = torch.zeros(1, dtype=torch.int64), torch.zeros(1)

    def reusing(obs):
        return {"action": action.copy_(obs[:, 0] % 3), "note": note.copy_(obs[:, 0])}

    rollout = next(fb.AdvantageBuffer(fb.GymStepper(envs_of([50]), reusing), critic, size=30))
    assert rollout["note"].tolist() == list(range(10, 40))
    assert rollout["action"].tolist() == [obs % 3 for obs in range(10, 40)]
