"""`pipe.spec`, and who follows whose gamma."""

import pytest
import torch
from gymnasium import spaces
from torchdata.nodes import Mapper

import fastrl_buffers as fb
from tests.support.envs import Counting
from tests.support.stages import Passing


def steps(**options):
    return fb.GymStepper(Counting(50, rewards=[1]), max_steps=100, **options)


def signals(gamma=0.5, **options):
    return fb.RewardSignals(steps(), {"env": fb.Extrinsic(gamma=gamma, **options)})


def zero(obs):
    return torch.zeros(len(obs))


def nstep(source, gamma):
    return fb.ExperienceReplay(source, fb.ReplayBuffer(100, unit=fb.NStep(1, gamma)), 1)


def shown_by_scale(source, gamma):
    scaler = fb.ScaleRewards(source, gamma)
    next(scaler)
    return scaler.gamma


def shown_by_advantages(source, gamma):
    rollout = next(fb.AdvantageBuffer(source, zero, size=2, gamma=gamma, lam=1))
    return ((rollout["advantage"][0] - rollout["reward"][0]) / rollout["reward"][1]).item()


def shown_by_returns(source, gamma):
    episode = next(fb.Returns(source, gamma))
    return ((episode["return_to_go"][-2] - episode["reward"][-2]) / episode["reward"][-1]).item()


FOLLOWERS = {  # Each gives the gamma that its rows show.
    "StepMerger": lambda source, gamma: next(fb.StepMerger(source, 1, gamma=gamma))["discount"].item(),
    "AdvantageBuffer": shown_by_advantages,
    "Returns": shown_by_returns,
    "ScaleRewards": shown_by_scale,
    "NStep": lambda source, gamma: next(nstep(source, gamma))["discount"].item(),
}
BETWEEN = {
    "nothing": lambda pipe: pipe,
    "next": Passing,
    "map": lambda pipe: pipe.map(dict),
    "node": lambda pipe: Mapper(pipe, lambda item: item),
    "datapipe": lambda pipe: pipe.as_datapipe(),
    "Interleave": lambda pipe: fb.Interleave([pipe]),
}


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize(
    ("upstream", "given", "expected"),
    [
        (steps, None, 0.99),
        (steps, 0.9, 0.9),
        (signals, None, 0.5),
        (signals, 0.5, 0.5),
        (signals, 0.9, "disagrees with the RewardSignals's 0.5"),
        (lambda: fb.ScaleRewards(steps(), 0.5, track_only=True), None, 0.5),
        (lambda: fb.ScaleRewards(steps(), 0.99, track_only=True), 0.9, 0.9),
        (lambda: fb.ScaleRewards(steps(), track_only=True), 0.9, "disagrees with the ScaleRewards's 0.99"),
        (lambda: fb.ScaleRewards(signals(), 0.5, track_only=True), 0.9, "disagrees with the RewardSignals's 0.5"),
        (lambda: list(signals()), None, "cannot see the RewardSignals"),
        (lambda: (item for item in signals()), None, "cannot see the RewardSignals"),
        (lambda: list(signals()), 0.9, 0.9),
        (lambda: signals().map(dict, gamma=0.25), None, 0.25),
    ],
)
def test_a_stage_or_unit_takes_the_gamma_that_was_meant_or_raises(follower, upstream, given, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            FOLLOWERS[follower](upstream(), given)
    else:
        assert FOLLOWERS[follower](upstream(), given) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("between", BETWEEN)
def test_the_spec_is_handed_on_and_read_afresh(between):
    source = signals()
    merger = fb.StepMerger(BETWEEN[between](source), 1)
    assert next(merger)["discount"] == 0.5
    source.gamma = 0.25
    assert (next(merger)["discount"], merger.gamma, merger.spec.gamma) == (0.25, 0.25, 0.25)
    assert "gamma=0.25" in repr(merger)


def test_an_n_step_unit_follows_a_gamma_that_is_annealed():
    batches = nstep(source := signals(), None)
    next(batches)
    source.gamma = 0.25
    assert (next(batches)["discount"], batches.spec.gamma) == (0.25, 0.25)


def test_each_stage_says_what_its_stream_is():
    buffer = fb.fill(steps(), fb.ReplayBuffer(100))
    for pipe, expected in [
        (steps(rate=30), ("steps", "time", None, 30)),
        (fb.FrameSkip(steps(rate=30), 3), ("steps", "time", None, 10)),
        (fb.StepMerger(steps(), gamma=0.9), ("merged", "time", 0.9, None)),
        (fb.Unroller(signals(), 4), ("sequences", "time", 0.5, None)),
        (fb.Minibatcher(steps(), 4), ("steps", "shuffled", None, None)),
        (fb.Minibatcher(steps(), 4, sequence_length=2), ("sequences", "shuffled", None, None)),
        (fb.Epochs(buffer, 4), ("steps", "shuffled", None, None)),
        (fb.Batches(buffer, 4), ("steps", "drawn", None, None)),
        (nstep(steps(), 0.9), ("merged", "drawn", 0.9, None)),
        (Passing(steps().as_datapipe().shuffle()), ("steps", "shuffled", None, None)),
        (Passing(list(steps())), (None, None, None, None)),
        (fb.Interleave([steps(rate=10), steps(rate=20)]), ("steps", "time", None, None)),
    ]:
        assert (pipe.spec.kind, pipe.spec.order, pipe.spec.gamma, pipe.spec.fps) == expected, pipe


def test_a_space_that_the_rows_no_longer_fit_is_unknown():
    class Widens(fb.Pipe):
        def next(self):
            item = next(self.source)
            return item.set("obs", item["obs"].expand(-1, 3))

    wide = spaces.Box(0, 99, (3,))
    widen = lambda item: {"obs": item["obs"].expand(-1, 3)}  # noqa: E731
    for pipe, space in [
        (Widens(steps()), None),
        (steps().map(widen), None),
        (steps().map(widen, observation_space=wide), wide),
        (steps().map(lambda item: {"obs": item["obs"].long()}), None),
        (steps().map(lambda item: {"obs": item["obs"] + 1}), Counting().observation_space),
    ]:
        next(fb.NanGuard(pipe))
        assert (pipe.spec.observation_space, pipe.spec.action_space) == (space, Counting().action_space)


def test_a_stage_may_override_its_spec():
    class Flattens(fb.Pipe):
        @property
        def spec(self):
            return super().spec.replace(kind="steps")

        def next(self):
            return next(self.source).reshape(-1).exclude("mask", "is_first")

    assert next(fb.StepMerger(Flattens(fb.Unroller(steps(), 4)), 2, gamma=1))["reward"].tolist() == [2, 2, 2]


def test_a_thinned_dataset_is_written_at_its_own_rate(tmp_path):
    fb.write_lerobot(fb.GymStepper("Pendulum-v1", seed=0, max_steps=200), tmp_path / "a", fps=50, task="Swing up.")
    fb.write_lerobot(fb.FrameSkip(fb.read_lerobot(tmp_path / "a"), 5), tmp_path / "b")
    spec = fb.read_lerobot(tmp_path / "b").spec
    assert (spec.fps, spec.tasks) == (10, {0: "Swing up."})


def test_a_buffer_has_the_tasks_of_the_streams_that_feed_it(tmp_path):
    buffer = fb.ReplayBuffer(99)
    for task, stage, more in (("open", fb.ExperienceReplay, [1]), ("shut", fb.Store, [])):
        arrays = {"observations": torch.full((5, 1), len(buffer)), "actions": torch.zeros(5, 1)}
        fb.write_lerobot(fb.read_arrays(arrays), tmp_path / task, fps=10, task=task)
        list(fb.read_lerobot(tmp_path / task).pipe(stage, buffer, *more))
    assert [buffer.tasks[index] for index in buffer[:]["task_index"].tolist()] == ["open"] * 5 + ["shut"] * 5
