"""Nothing that a user says is ignored: a setting, a misspelt name, an override, or state that a save cannot carry."""

import inspect
import pickle
import warnings

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.streams import column, episode, to_item, to_items, to_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SPACES = spaces.Box(0, 9, (2,)), spaces.Discrete(2)
DEMOS = {"obs": torch.zeros(4, 2), "next_obs": torch.zeros(4, 2), "action": torch.zeros(4).long()}
NOT_KEPT = {"source", "sources", "env", "demos", "make_pipe", "encoder"}


def stream(count=12):
    return to_items(episode([1] * count, "terminated"))


def zero(obs):
    return torch.zeros(len(obs))


def common(**more):
    """The arguments that steppers share, none at its default."""
    return {"policy": zero, "num_envs": 2, "seed": 3, "max_steps": 9, "first_env_id": 4, "info": {"a": 0}} | more


def examples(tmp_path):
    """For each class, positional arguments that are not kept, and settings that are not at their defaults."""
    buffer = fb.ReplayBuffer(50)
    signal = {"strength": 2.0, "gamma": 0.5, "bootstrap_terminal": False}
    learned = signal | {"hidden": 8, "lr": 0.1, "seed": 1}
    yield fb.GymStepper, ["CartPole-v1"], common(float_dtype=torch.float64, sync_reset=True, resume="replay")
    yield fb.AsyncStepper, ["CartPole-v1"], common(num_workers=2, min_ready=2, timeout=50.0, restart=True)
    yield fb.Recorder, [gym.make("CartPole-v1")], {"first_env_id": 2, "action_from_info": "taken"}
    yield fb.ActionLimits, [], {"low": -1, "high": 1, "mask": [True], "rest": 0.5}
    yield fb.StepMerger, [[]], {"n": 2, "gamma": 0.5, "merge": zero, "stride": 2, "bootstrap_terminal": True}
    yield fb.GymStepper, ["CartPole-v1"], {"previous": True, "obs_history": 2, "action_chunk": 3, "rate": 9.0}
    yield fb.ScaleRewards, [[]], {"gamma": 0.5, "clip": 2.0}
    yield fb.Returns, [[]], {"gamma": 0.5}
    yield fb.UpdateNormalizer, [[]], {"normalizer": fb.Normalizer(1), "key": "state"}
    yield fb.Minibatcher, [[]], {"num_batches": 2, "sequence_length": 4, "cross_episodes": True, "drop_last": True}
    yield fb.FrameSkip, [[]], {"k": 2}
    yield fb.Unroller, [[]], {"length": 2, "batch_size": 3, "cross_episodes": False}
    yield fb.EpisodeStats, [[]], {"on_episode": print, "window": 3}
    rollouts = {"size": 3, "gamma": 0.5, "lam": 0.25, "normalize": True, "critic_batch_size": 2}
    yield fb.AdvantageBuffer, [[]], rollouts | {"critic": zero, "bootstrap_terminal": True}
    yield fb.Minibatcher, [[]], {"batch_size": 2, "epochs": 3, "sequence_length": 4, "seed": 5}
    yield fb.ExperienceReplay, [[]], {"buffer": buffer, "batch_size": 2, "warmup": 3, "steps_per_batch": 0.1}
    yield fb.Store, [[]], {"buffer": buffer, "where": zero}
    yield fb.Batches, [], {"buffer": buffer, "batch_size": 2}
    yield fb.Prefetch, [[]], {"depth": 3}
    yield fb.NanGuard, [[]], {"on_error": "drop", "ignore": ["a"]}
    yield fb.RandomShift, [[]], {"keys": ["obs"], "layout": "HWC", "pad": 1, "seed": 2}
    yield fb.Checkpointer, [[]], {"path": tmp_path, "every": 2, "keep": 3, "extra": dict, "also": [buffer]}
    yield fb.RewardSignals, [[]], {"signals": {"env": fb.Extrinsic()}}
    storage = {"optimize_memory": True, "frame_axis": -1, "memmap_dir": tmp_path, "freeze_when_full": True}
    yield fb.ReplayBuffer, [], storage | {"capacity": 5, "sampler": fb.Prioritized(), "unit": fb.Episodes(), "seed": 1}
    yield fb.Mixer, [], {"buffers": (buffer,), "ratios": (2.0,), "keys": ["obs"]}
    yield fb.Uniform, [], {"replacement": False}
    yield fb.Prioritized, [], {"alpha": 0.1, "beta": 0.2, "eps": 0.3, "normalize": "buffer"}
    yield fb.Sequences, [], {"length": 2, "burn_in": 3, "stride": 4, "cross_episodes": True, "pad": True}
    yield fb.Episodes, [], {"min_length": 2}
    yield fb.Hindsight, [], {"compute_reward": zero, "strategy": "final", "ratio": 0.5, "length": 2}
    yield fb.RateLimiter, [], {"samples_per_insert": 2.0, "band": 3.0, "warmup": 4, "timeout": 5.0}
    yield fb.Extrinsic, [], signal
    yield fb.Curiosity, [SPACES], learned
    yield fb.GAIL, [SPACES, [DEMOS]], learned | {"use_actions": True, "vail": True, "gradient_penalty": 1.0}
    cloning = {"policy": torch.nn.Linear(2, 2), "lr": 0.1, "strength": 2.0, "steps": 3, "batch_size": 4, "seed": 5}
    yield fb.Cloning, [SPACES, [DEMOS]], cloning


def test_each_setting_reads_back_and_an_assignment_takes_effect_or_warns(tmp_path):
    for kind, arguments, settings in examples(tmp_path):
        made = kind(*arguments, **settings)
        for name in inspect.signature(kind).parameters.keys() - NOT_KEPT:
            value = getattr(made, name)
            assert value == settings.get(name, value), (kind, name)
            if type(value) in (bool, int, float):
                other = not value if type(value) is bool else value + 1 if type(value) is int else value / 2
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    setattr(made, name, other)
                assert getattr(made, name) == (value if caught else other), (kind, name)
        getattr(made, "close", dict)()


@pytest.mark.parametrize("kind", [fb.RayStepper, fb.RayReplay, fb.ShardedBuffer, fb.MultiAgentStepper])
def test_the_classes_that_need_an_extra_have_all_their_settings(kind):
    plain_attributes = {"max_steps", "on_episode", "buffer"}
    assert inspect.signature(kind).parameters.keys() - NOT_KEPT - plain_attributes <= set(dir(kind))


def test_an_advantage_buffer_follows_assigned_settings():
    rollouts = fb.AdvantageBuffer(stream(), zero, size=3, gamma=1, lam=1)
    assert next(rollouts)["advantage"].tolist() == [3, 2, 1]
    rollouts.gamma = 0
    assert next(rollouts)["advantage"].tolist() == [1, 1, 1]
    rollouts.gamma, rollouts.lam, rollouts.size = 1, 0.5, 2
    assert next(rollouts)["advantage"].tolist() == [1.5, 1]


def test_a_minibatcher_and_an_experience_replay_follow_assigned_settings():
    batches = fb.Minibatcher([to_item(episode([1] * 6))] * 2, 6)
    next(batches)
    batches.batch_size, batches.epochs = 4, 2
    assert [len(batch) for batch in batches] == [4, 2, 4, 2]

    batches = fb.Minibatcher([to_item(episode([1] * 6))], 3, epochs=5)
    next(batches)
    batches.epochs = 1
    assert len(list(batches)) == 1

    buffer = fb.ReplayBuffer(100)
    replay = fb.ExperienceReplay(stream(30), buffer, 1, steps_per_batch=4)
    next(replay)
    replay.steps_per_batch, replay.batch_size = 0.5, 3
    assert [(len(next(replay)), len(buffer)) for _ in range(4)] == [(3, 5), (3, 5), (3, 6), (3, 6)]


def test_unfinished_windows_get_a_newly_assigned_length():
    rows = episode(range(12), "terminated")
    merger = fb.StepMerger(to_items(rows), 4, gamma=1)
    first = [next(merger), next(merger)]
    merger.n, merger.gamma = 2, 0.5
    assert to_rows(first + list(merger)) == reference.merged(rows, 4, 1)[:2] + reference.merged(rows, 2, 0.5)[2:]

    unroller = fb.Unroller(to_items(rows, (5,)), 4)
    next(unroller)
    unroller.length = 2
    assert column(list(unroller), "action") == [[4, 5], [6, 7], [8, 9], [10, 11]]


@pytest.mark.parametrize("merged", [False, True])
def test_stages_follow_a_signals_gamma_as_it_changes(merged):
    signal = fb.Extrinsic(gamma=1)
    steps = fb.RewardSignals(stream(), {"env": signal})
    rollouts = fb.AdvantageBuffer(fb.StepMerger(steps, 1) if merged else steps, zero, size=2, lam=1)
    assert next(rollouts)["advantage"].tolist() == [2, 1]
    signal.gamma = 0.5
    assert (next(rollouts)["advantage"].tolist(), rollouts.gamma) == ([1.5, 1], 0.5)


def test_an_assignment_that_cannot_take_effect_warns_and_keeps_the_old_value():
    unit, rollouts = fb.Sequences(4), fb.AdvantageBuffer(fb.StepMerger([], gamma=0.5), zero)
    for owner, name, value, words in [
        (unit, "length", 8, "Sequences.length stays 4: .*build a new one with the other length"),
        (rollouts, "lam", 7, "lam must be from 0 to 1"),
        (rollouts, "gamma", 0.9, "assign it to the StepMerger"),
    ]:
        before = getattr(owner, name)
        with pytest.warns(UserWarning, match=words):
            setattr(owner, name, value)
        assert getattr(owner, name) == before

    hidden = fb.AdvantageBuffer(list(fb.StepMerger(stream(), gamma=0.5)), zero)
    hidden.gamma = 0.9
    with pytest.warns(UserWarning, match="the rows' own discount is used"):
        next(hidden)


def test_a_checkpoint_restores_the_settings_that_were_assigned(tmp_path):
    def build():
        steps = fb.RewardSignals(fb.GymStepper("CartPole-v1", seed=0, resume="replay"), {"env": fb.Extrinsic()})
        rollouts = fb.AdvantageBuffer(fb.StepMerger(steps, 2), zero, size=4)
        return fb.ExperienceReplay(rollouts, fb.ReplayBuffer(50, seed=0), 4)

    pipe, resumed = build(), build()
    next(pipe)
    pipe.steps_per_batch, pipe.source.lam, pipe.find(fb.StepMerger).n = 1 / 3, 0.5, 3
    pipe.find(fb.RewardSignals).signals["env"].gamma = 0.25
    next(pipe)
    fb.load(resumed, fb.save(pipe, tmp_path))
    assert (resumed.steps_per_batch, resumed.source.lam, resumed.source.gamma) == (1 / 3, 0.5, 0.25)
    assert all((next(pipe) == next(resumed)).all() for _ in range(30))


def test_a_misspelt_setting_warns():
    with pytest.warns(UserWarning, match="Prioritized has no setting 'betta'.*did you mean 'beta'"):
        fb.Prioritized().betta = 1
    rollouts = fb.AdvantageBuffer(stream(), zero, size=2)
    next(rollouts)
    rollouts.gae_lambda, rollouts.my_label = 0, "mine"
    with pytest.warns(UserWarning, match="did you mean 'lam'") as caught:
        list(rollouts)
    assert len(caught) == 1
    stepper = fb.GymStepper(Counting)
    stepper.env = Counting()
    with pytest.warns(UserWarning, match="takes env only when it is built"):
        next(stepper)
    with pytest.warns(UserWarning, match=r"ignore names \['ob'\]"):
        next(fb.NanGuard(stream(), ignore=["ob"]))


def test_a_subclass_keeps_the_attributes_that_it_sets():
    class Rollouts(fb.AdvantageBuffer):
        def __init__(self, source, gamma=None):
            self.lam = "mine"
            super().__init__(source, zero, size=4, gamma=gamma)
            self.size, self.gamma, self.sise = 4, gamma, 0

    rollouts = Rollouts(stream())
    assert (len(next(rollouts)), rollouts.lam, rollouts.gamma) == (4, "mine", None)


def test_a_subclass_that_counts_under_a_settings_name_warns_once_and_changes_no_setting():
    class Counted(fb.AdvantageBuffer):
        def next(self):
            rollout = super().next()
            self.size += len(rollout)
            return rollout

    rollouts = Counted(stream(), zero, size=4)
    with pytest.warns(UserWarning, match="Counted sets self.size") as caught:
        assert [len(rollout) for rollout in rollouts] == [4, 4, 4]
    assert (len(caught), rollouts.size) == (1, 16)


def test_a_stage_warns_and_keeps_its_gamma_if_its_signals_gammas_are_invalid_or_differ():
    signals = [fb.Extrinsic(gamma=0.5), fb.Extrinsic(gamma=0.5)]
    merger = fb.StepMerger(fb.Interleave([fb.RewardSignals(stream(), {"env": each}) for each in signals]), 1)
    for gammas, words in (((9.9, 9.9), "from 0 to 1"), ((0.5, 0.25), "assign them alike")):
        signals[0].gamma, signals[1].gamma = gammas
        with pytest.warns(UserWarning, match=words):
            assert next(merger)["discount"] == 0.5
    signals[0].gamma = torch.tensor(0.25)
    assert next(merger)["discount"] == 0.25


def test_a_new_n_must_still_fit_the_stride_of_an_advantage_buffer():
    rollouts = fb.AdvantageBuffer(merger := fb.StepMerger(stream(), 2, stride=2), zero)
    merger.n = 3
    with pytest.raises(ValueError, match="stride=2 does not divide n=3"):
        next(rollouts)


def test_a_buffers_override_with_another_signature_is_worked_around_with_a_warning():
    class Own(fb.ReplayBuffer):
        def add(self, steps):
            super().add(steps)

        def sample(self, batch_size):
            return super().sample(batch_size)["x"], None

    source = fb.ReplayBuffer(5, sampler=fb.Prioritized())
    source.add({"x": [1]})
    with pytest.warns(UserWarning, match="lose their priorities"):
        own = fb.fill(source, Own(5, sampler=fb.Prioritized()))
    with pytest.warns(UserWarning, match="own `sample`"):
        assert fb.Mixer([own, source], [1, 1]).sample(2)["x"].tolist() == [1, 1]


def test_a_stage_may_use_any_private_name():
    names = ["_ready", "_start", "_closed", "_halted", "_starting", "_emitted", "_inputs", "_settings", "_shown"]

    class Counter(fb.Pipe):
        def __init__(self, source):
            super().__init__(source)
            vars(self).update(dict.fromkeys([*names, "_fixed", "_timed", "_halt", "_seconds"], "mine"))

        def next(self):
            return next(self.source)

    with fb.Timers(), fb.Prefetch(stage := Counter(stream())) as pipe:
        assert len(list(pipe)) == 12
        assert "Counter" in repr(pipe) + pipe._repr_html_()
    assert {getattr(stage, name) for name in names} == {"mine"}


def test_a_pickled_stage_keeps_its_own_private_names():
    stage = fb.Prefetch([])
    stage._ready = "mine"
    assert pickle.loads(pickle.dumps(stage))._ready == "mine"


def test_an_override_that_is_never_used_warns():
    with pytest.warns(UserWarning, match="Annealed overrides gamma"):

        class Annealed(fb.AdvantageBuffer):
            gamma = property(lambda self: 0.5)

    class Filtered(fb.StepMerger):
        def __iter__(self):
            return iter([])

    with pytest.warns(UserWarning, match="Filtered overrides __iter__"):
        fb.Prefetch(Filtered([]))


def test_a_mixer_calls_the_methods_that_its_buffers_override():
    class Doubled(fb.ReplayBuffer):
        def sample(self, batch_size):
            batch = super().sample(batch_size)
            return batch.set("x", batch["x"] * 2)

        def update_priority(self, index, error):
            calls.append((index.tolist(), error.tolist()))

        def update(self, index, values):
            super().update(index, {"x": values["x"] + 1})

    calls, buffers = [], [Doubled(5), fb.ReplayBuffer(5)]
    for buffer in buffers:
        buffer.add({"x": [1]})
    mixer = fb.Mixer(buffers, [1, 1])
    batch = mixer.sample(2)
    mixer.update_priority(batch["index"], [3, 4])
    mixer.update(batch["index"], {"x": [10, 10]})
    assert (batch["x"].tolist(), calls, [each[0]["x"] for each in buffers]) == ([2, 1], [([0], [3])], [11, 10])


def test_a_save_warns_of_state_that_it_cannot_carry(tmp_path):
    class Forgetful(fb.Pipe):
        def load_state_dict(self, state):
            self.count = state["count"]

    class Counted(fb.ReplayBuffer):
        def state_dict(self):
            return {"adds": 0}

    inside = (item for item in fb.GymStepper(Counting))
    for target, words in [
        (Forgetful([]), r"state of Forgetful.*reset\(state\)"),
        (Counted(5), "that Counted adds"),
        (fb.StepMerger(inside), "GymStepper inside the generator"),
    ]:
        with pytest.warns(UserWarning, match=words):
            fb.save(target, tmp_path)


def test_normalising_advantages_warns_if_the_rewards_come_from_signals_outside_the_graph():
    signals = fb.RewardSignals(stream(), {"a": fb.Extrinsic(), "b": fb.Extrinsic(strength=9)})
    with pytest.warns(UserWarning, match="cancel the signals' strengths"):
        next(fb.AdvantageBuffer(list(signals), lambda obs: torch.zeros(len(obs), 2), gamma=1, normalize=True))
