"""Nothing that a user says is ignored: a setting, a misspelt name or an override."""

import inspect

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


def test_each_setting_reads_back_and_an_assignment_takes_effect_or_raises(tmp_path):
    for kind, arguments, settings in examples(tmp_path):
        made = kind(*arguments, **settings)
        for name in inspect.signature(kind).parameters.keys() - NOT_KEPT:
            value = getattr(made, name)
            assert value == settings.get(name, value), (kind, name)
            if type(value) in (bool, int, float):
                other = not value if type(value) is bool else value + 1 if type(value) is int else value / 2
                try:
                    setattr(made, name, other)
                except (AttributeError, ValueError):
                    other = value
                assert getattr(made, name) == other, (kind, name)
                with pytest.raises((AttributeError, ValueError), match=name):
                    setattr(made, name, "x")
        with pytest.raises(AttributeError, match="has no setting 'other'"):
            made.other = 1
        getattr(made, "close", dict)()


@pytest.mark.parametrize("kind", [fb.RayStepper, fb.RayReplay, fb.ShardedBuffer, fb.MultiAgentStepper])
def test_the_classes_that_need_an_extra_have_all_their_settings(kind):
    assert inspect.signature(kind).parameters.keys() - NOT_KEPT <= set(dir(kind))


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


def test_an_assignment_that_cannot_take_effect_raises_and_keeps_the_old_value():
    unit, rollouts = fb.Sequences(4), fb.AdvantageBuffer(fb.StepMerger([], gamma=0.5), zero)
    for owner, name, value, error, words in [
        (unit, "length", 8, AttributeError, "Sequences.length is fixed.*build a new one with the other length"),
        (rollouts, "lam", 7, ValueError, "lam must be from 0 to 1"),
        (rollouts, "size", "x", ValueError, "size must be an integer"),
        (rollouts, "gamma", 0.9, ValueError, "assign gamma to the StepMerger"),
        (fb.Extrinsic(), "gamma", 9.9, ValueError, "gamma must be from 0 to 1"),
        (fb.ExperienceReplay([], fb.ReplayBuffer(9), 1, warmup=9), "buffer", fb.ReplayBuffer(8), ValueError, "warmup"),
    ]:
        before = getattr(owner, name)
        with pytest.raises(error, match=words):
            setattr(owner, name, value)
        assert getattr(owner, name) == before

    hidden = fb.AdvantageBuffer(list(fb.StepMerger(stream(), gamma=0.5)), zero)
    hidden.gamma = 0.9
    with pytest.raises(ValueError, match="disagrees with merged rows"):
        next(hidden)


def test_a_replay_stage_feeds_the_buffer_that_it_is_assigned():
    replay = fb.ExperienceReplay(stream(), first := fb.ReplayBuffer(9), 1)
    next(replay)
    replay.buffer = second = fb.ReplayBuffer(9)
    assert (next(replay)["step_id"].tolist(), len(first), len(second)) == ([1], 1, 1)


def test_a_checkpoint_restores_a_change_from_batch_size_to_num_batches(tmp_path):
    batches, resumed = (fb.Minibatcher([to_item(episode([1] * 6))], 6) for _ in range(2))
    batches.num_batches = 3
    fb.load(resumed, fb.save(batches, tmp_path))
    assert (resumed.batch_size, [len(batch) for batch in resumed]) == (None, [2, 2, 2])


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


def test_a_misspelt_setting_raises():
    with pytest.raises(AttributeError, match=r"Prioritized has no setting 'betta'.*did you mean 'beta'"):
        fb.Prioritized().betta = 1
    with pytest.raises(AttributeError, match="did you mean 'lam'"):
        fb.AdvantageBuffer(stream(), zero).gae_lambda = 0
    with pytest.raises(AttributeError, match="takes env only when it is built"):
        fb.GymStepper(Counting).env = Counting()
    with pytest.raises(ValueError, match=r"ignore has 'ob'.*did you mean 'obs'"):
        next(fb.NanGuard(stream(), ignore=["ob"]))


def test_what_a_subclass_assigns_takes_effect_and_it_may_have_other_names():
    class Rollouts(fb.AdvantageBuffer):
        def __init__(self, source, gamma=None):
            self.size = 3
            super().__init__(source, zero, size=self.size, gamma=gamma)
            self.gamma, self.lam, self.label = gamma, 0.5, "mine"

        def next(self):
            rollout = super().next()
            self.size -= 1
            return rollout

    rollouts = fb.NanGuard(Rollouts(stream(), gamma=1))
    assert [next(rollouts)["advantage"].tolist() for _ in range(2)] == [[1.75, 1.5, 1], [1.5, 1]]
    assert Rollouts(stream()).gamma == 0.99


def test_a_stage_raises_while_the_gammas_of_its_signals_differ():
    signals = [fb.Extrinsic(gamma=0.5), fb.Extrinsic(gamma=0.5)]
    merger = fb.StepMerger(fb.Interleave([fb.RewardSignals(stream(), {"env": each}) for each in signals]), 1)
    signals[1].gamma = 0.25
    with pytest.raises(ValueError, match="give them the same"):
        next(merger)
    signals[0].gamma = torch.tensor(0.25)
    assert next(merger)["discount"].unique() == 0.25


def test_a_new_n_must_still_fit_the_stride_of_an_advantage_buffer():
    rollouts = fb.AdvantageBuffer(merger := fb.StepMerger(stream(), 2, stride=2), zero)
    merger.n = 3
    with pytest.raises(ValueError, match="stride=2 does not divide n=3"):
        next(rollouts)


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


def test_a_class_that_overrides_a_setting_or_iter_is_refused():
    class Mixin:
        lam = 0.5

    for bases, members, words in [
        ((fb.AdvantageBuffer,), {"gamma": property(lambda self: 0.5)}, "Own overrides the setting gamma"),
        ((Mixin, fb.AdvantageBuffer), {}, "Own overrides the setting lam"),
        ((fb.StepMerger,), {"__iter__": lambda self: iter([])}, "Own overrides __iter__"),
    ]:
        with pytest.raises(TypeError, match=words):
            type("Own", bases, members)


def test_normalising_advantages_raises_if_the_rewards_come_from_signals_outside_the_graph():
    signals = fb.RewardSignals(stream(), {"a": fb.Extrinsic(), "b": fb.Extrinsic(strength=9)})
    with pytest.raises(ValueError, match="cancel the signals' strengths"):
        next(fb.AdvantageBuffer(list(signals), lambda obs: torch.zeros(len(obs), 2), gamma=1, normalize=True))
