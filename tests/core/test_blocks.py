"""Pull by demand. The reference is the same graph with a user's stage after each of ours, which pulls step by step."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.kernels.memory import FixedArrays, handles_of
from tests.support.envs import FORMS, Counting
from tests.support.interrupts import interrupted
from tests.support.stages import Passing
from tests.support.streams import to_rows

ENDS = "truncated", "terminated"


def directly(pipe):
    return pipe


def envs_of(lengths, form="list", **options):
    factories = [partial(Counting, n, ENDS[i % 2], (1, 2, -i), **options) for i, n in enumerate(lengths)]
    return FORMS[form](factories)


def policy(obs):
    return {"action": obs[:, 0].long() % 3, "log_prob": -obs[:, 0], "value": obs[:, 0] / 2}


def critic(obs):
    return obs[:, 0] / 2


def steps_of(items):
    return [(row["env_id"], row["episode_id"], row["step_id"]) for row in to_rows(items)]


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    form=st.sampled_from([name for name in FORMS if name.startswith(("list", "sync"))]),
    sync_reset=st.booleans(),
    has_stats=st.booleans(),
    n=st.sampled_from([None, 1, 3]),
    size=st.integers(1, 40),
    steps_per_batch=st.sampled_from([None, 0.5, 1, 4, 7.5, 30]),
    max_steps=st.integers(1, 150),
)
def test_rows_and_the_moments_of_user_code_are_those_of_single_steps(
    lengths, form, sync_reset, has_stats, n, size, steps_per_batch, max_steps
):
    def events_of(between):
        events = []

        def watching(obs):
            events.append(("policy", stepper.steps, obs.tolist()))
            return policy(obs)

        stepper = fb.GymStepper(envs_of(lengths, form), watching, max_steps=max_steps, sync_reset=sync_reset)
        pipe = between(stepper)
        if has_stats:
            pipe = between(fb.EpisodeStats(pipe, lambda episode: events.append((episode, stepper.steps))))
        if n is not None:
            pipe = between(fb.StepMerger(pipe, n))
        buffer = fb.ReplayBuffer(50, seed=0)
        if steps_per_batch is None:
            pipe = fb.AdvantageBuffer(pipe, critic, size=size)
        else:
            pipe = fb.ExperienceReplay(pipe, buffer, 2, warmup=size, steps_per_batch=steps_per_batch)
        for item in pipe:
            events.append((to_rows([item]), stepper.steps, len(buffer)))
        return events, to_rows([buffer[:]])

    assert events_of(directly) == events_of(Passing)


def test_a_stage_that_needs_many_rows_pulls_them_in_few_items():
    stepper = fb.GymStepper(envs_of([5, 7]), policy)
    next(fb.AdvantageBuffer(stepper, critic, size=200))
    assert (stepper.steps, stepper._fb_emitted) == (200, 2)

    stepper = fb.GymStepper(envs_of([5, 7]), policy)
    next(fb.ExperienceReplay(fb.StepMerger(stepper), fb.ReplayBuffer(1000), 2, warmup=1000))
    assert stepper._fb_emitted < stepper.steps / 50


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


ACTS = {
    "len": lambda graph: len(graph.buffer),
    "sample": lambda graph: to_rows([graph.buffer.sample(4)]),
    "clear": lambda graph: graph.buffer.clear(),
    "pickle": lambda graph: len(pickle.loads(pickle.dumps(graph.buffer))),
    "gamma": lambda graph: setattr(graph.source, "gamma", 0.5),
    "n": lambda graph: setattr(graph.source, "n", 1),
    "warmup": lambda graph: setattr(graph, "warmup", 20),
    "steps_per_batch": lambda graph: setattr(graph, "steps_per_batch", 3),
}


@pytest.mark.parametrize("act", ACTS)
@pytest.mark.parametrize("caller", ["policy", "env"])
@pytest.mark.parametrize("step", [30, 130])
def test_a_policy_or_env_that_steps_in_once_in_mid_block_acts_as_on_single_steps(act, caller, step):
    def events_of(between):
        def step_in(who):
            if who == caller and stepper.steps == step and not acted:
                acted.append(ACTS[act](graph))

        acted, envs = [], envs_of([40, 45])
        env_step = envs[1].step
        envs[1].step = lambda action: step_in("env") or env_step(action)
        stepper = fb.GymStepper(envs, lambda obs: step_in("policy") or policy(obs), max_steps=200)
        stats = fb.EpisodeStats(between(stepper))
        buffer = fb.ReplayBuffer(300, seed=0)
        graph = fb.ExperienceReplay(fb.StepMerger(stats), buffer, 2, warmup=100, steps_per_batch=50)
        batches = [(stepper.steps, to_rows([batch])) for batch in graph]
        assert len(acted) == 1
        return acted, batches, to_rows([buffer[:]]), list(stats.returns)

    assert events_of(directly) == events_of(Passing)


def test_a_rollout_ends_at_a_size_that_the_policy_assigns():
    def shrinking(obs):
        if stepper.steps == 10:
            rollouts.size = 32
        return policy(obs)

    stepper = fb.GymStepper(envs_of([50]), shrinking)
    rollouts = fb.AdvantageBuffer(stepper, critic, size=512)
    assert (len(next(rollouts)), stepper.steps) == (32, 32)


def test_a_copy_that_the_policy_makes_in_mid_block_has_the_blocks_rows():
    def copying(obs):
        if stepper.steps == 40 and not copies:
            copies.append(copy.deepcopy(rollouts))
        return policy(obs)

    copies, stepper = [], fb.GymStepper(envs_of([100]), copying)
    rollouts = fb.AdvantageBuffer(stepper, critic, size=64)
    assert to_rows([next(rollouts)]) == to_rows([next(copies[0])])


def test_another_thread_that_uses_the_buffer_ends_the_block():
    def waiting_for_a_thread(obs):
        if stepper.steps == 20:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(len, buffer).result()
        if stepper.steps == 21:
            held.append(buffer._fb_internals.counters.written)
        return policy(obs)

    held, buffer = [], fb.ReplayBuffer(100)
    stepper = fb.GymStepper(envs_of([100]), waiting_for_a_thread)
    next(fb.ExperienceReplay(fb.StepMerger(stepper), buffer, 1, warmup=90))
    assert held == [19]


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
def test_an_error_of_the_policy_in_mid_block_loses_no_row(graph, error):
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
def test_an_error_of_an_env_in_mid_block_keeps_the_steps_before_it(graph):
    stepper = fb.GymStepper(envs_of([50], faults={8: OSError()}), policy, max_steps=30)
    pipe, stored = graph(stepper)
    with pytest.raises(OSError, match=r"^$"):
        next(pipe)
    assert stepper.steps == 7
    assert steps_of(stored(list(pipe))) == [(0, 0, t) for t in range(7)] + [(0, 1, t) for t in range(23)]


@GRAPHS
def test_a_ctrl_c_at_any_line_loses_at_most_the_step_under_way_and_repeats_none(graph):
    list(graph(fb.GymStepper(envs_of([7, 50]), policy, max_steps=60))[0])  # This compiles the kernels.
    for line in itertools.count():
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
        # A rollout that was on its way out of `next` when the Ctrl-C came is lost, as any item would be.
        lost = sum(env.calls for env in envs) - len(rows)
        assert 0 <= lost <= 2 or (graph is rollout_graph and lost == 20), line
    assert line > 100


@GRAPHS
def test_a_state_that_the_policy_takes_in_mid_block_has_the_blocks_rows(graph):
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


def test_extras_that_change_in_mid_block_are_refused_and_the_rows_before_them_stay():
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


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda arrays: pickle.loads(pickle.dumps(arrays))])
def test_a_copy_of_fixed_arrays_has_the_addresses_of_its_own_arrays(copied):
    arrays = FixedArrays([np.zeros(3), np.ones(2)])
    twin = copied(arrays)
    assert twin.handles == handles_of([*twin]) != arrays.handles
