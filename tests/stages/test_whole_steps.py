"""A simulator's steps on a device give the CPU's results, and the host hardly waits for them."""

from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchdata.nodes import Mapper

import fastrl_buffers as fb
from fastrl_buffers.core.devices import widest_float
from tests.support import devices
from tests.support.devices import DEVICE, counting, needs_device, simulated
from tests.support.envs import CountingTensors
from tests.support.simulators import Simulator, policy

pytestmark = needs_device
LANES, STEPS = 8, 24


def steps(device, **options):
    return fb.EpisodeStats(fb.GymStepper(Simulator(device, LANES, **options), policy))


def critic(obs):
    return obs[:, 0] * obs[:, 1]


def on_policy(source, critic=critic, **options):
    rollouts = fb.AdvantageBuffer(source, critic, size=STEPS * LANES, **options)
    return fb.Minibatcher(rollouts, num_batches=4, epochs=5, seed=0)


def replay(source, device, **options):
    buffer = fb.ReplayBuffer(100, storage_device=device, seed=0, **options)
    return fb.ExperienceReplay(source, buffer, 16, steps_per_batch=LANES)


def normalised(source, device):
    norm = fb.Normalizer((3,)).to(device)
    return on_policy(fb.UpdateNormalizer(fb.ScaleRewards(source), norm), lambda obs: critic(norm(obs)), normalize=True)


def prioritized(source, device):
    def update(batch):
        pipe.buffer.update_priority(batch["index"], batch["step_id"] + 1.0)
        return batch

    pipe = replay(source, device, sampler=fb.Prioritized(), unit=fb.NStep(3))
    return Mapper(pipe, update)


OFFSETS = fb.Offsets({"obs": [-2, 0], "action": range(4), "reward": [-1, 1], "next_obs": 2})
# Each has its graph, the batches that 24 steps give, and the most waits in them.
JOBS = {
    "on-policy": (lambda source, device: on_policy(source), 20, 3),
    "normalised": (normalised, 20, 3),
    "uniform": (replay, STEPS, 3),
    "n-step": (lambda source, device: replay(source, device, unit=fb.NStep(3)), STEPS, 3),
    "offsets": (lambda source, device: replay(source, device, unit=OFFSETS), STEPS, 3),
    "merger": (lambda source, device: fb.StepMerger(source), STEPS, STEPS + 1),
    "prioritized": (prioritized, STEPS, STEPS + 1),
}


def assert_close(found, wanted):
    assert {leaf.device.type for batch in found for leaf in batch.values(True, True)} == {DEVICE}
    found, wanted = ([batch.cpu().to_dict() for batch in batches] for batches in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def assert_like_the_cpu(build, count):
    assert_close(*(list(islice(build(device), count)) for device in (DEVICE, "cpu")))


@pytest.mark.parametrize("job", JOBS)
def test_the_host_hardly_waits_and_the_results_are_the_cpus(job):
    build, batches, most_waits = JOBS[job]
    pipe = iter(build(steps(DEVICE), DEVICE))
    found = [next(pipe) for _ in range(batches)]
    with counting() as counted:
        found += [next(pipe) for _ in range(batches)]
    assert counted["waits"] <= most_waits
    assert_close(found, list(islice(build(steps("cpu"), "cpu"), 2 * batches)))


def test_the_count_of_waits_sees_them():
    values = torch.ones(3, device=DEVICE)
    with counting() as counted:
        values.sum().item(), values.cpu(), values[values > 0]
    assert counted["waits"] == 3


@simulated
@pytest.mark.parametrize(("job", "most"), [("on-policy", 26), ("uniform", 47)])
def test_a_step_takes_few_operations_of_ours(job, most):
    """About half of a buffer's go to keeping rows without a final observation out of its batch."""
    build, batches, _ = JOBS[job]
    pipe, env = build(steps(DEVICE), DEVICE), Simulator(DEVICE, LANES)
    list(islice(pipe, batches))
    with counting() as theirs:
        env.step(policy(env.obs))
    with counting() as counted:
        for _ in range(batches):
            next(pipe)
    assert counted["operations"] / STEPS - theirs["operations"] <= most


@simulated
@pytest.mark.parametrize("job", JOBS)
def test_a_device_without_float64_gives_the_same(job):
    build, batches, _ = JOBS[job]
    widest_float.cache_clear()
    try:
        with devices.simulated_device.without_float64():
            assert_like_the_cpu(lambda device: build(steps(device), device), batches)
            assert next(fb.GymStepper(Simulator(DEVICE), lambda obs: torch.zeros(8, 2).double()))["action"].sum() == 0
            next(fb.GymStepper(CountingTensors(DEVICE)))
    finally:
        widest_float.cache_clear()


def test_a_write_to_one_key_of_a_batch_leaves_the_others_and_their_gradients_alone():
    batch, weight = next(on_policy(steps(DEVICE))), torch.ones((), device=DEVICE, requires_grad=True)
    wanted = batch.exclude("advantage").cpu()
    loss = (weight * batch["value"]).sum()
    batch["advantage"].zero_()
    loss.backward()
    torch.testing.assert_close(weight.grad.cpu(), wanted["value"].sum())
    assert_close([batch.exclude("advantage")], [wanted])


def with_gaps(source):
    return (item for number, item in enumerate(source) if number % 5 != 3)


def sometimes_ragged(source):
    return (item[1:] if number % 30 == 29 else item for number, item in enumerate(source))


def with_lost_lives(source):
    return (item.set("terminated", item["terminated"] | (item["step_id"] == 2)) for item in source)


def with_other_next_obs(source):
    return (item.set("next_obs", item["next_obs"] + (item["step_id"] == 1)[:, None]) for item in source)


@pytest.mark.parametrize("job", ["on-policy", "n-step", "offsets"])
@pytest.mark.parametrize("change", [with_gaps, sometimes_ragged, with_lost_lives, with_other_next_obs])
def test_breaks_and_ragged_items_give_the_cpus_results(job, change):
    build, batches, _ = JOBS[job]
    assert_like_the_cpu(lambda device: build(change(steps(device)), device), 2 * batches)


def test_lanes_that_are_renumbered_in_place_stay_apart():
    def two_simulators(device):
        for first, second in zip(steps(device), steps(device)):
            second["env_id"] += LANES
            second["reward"] *= 100
            yield from (first, second)

    assert_like_the_cpu(lambda device: replay(two_simulators(device), device, unit=fb.NStep(3)), 12)


def test_each_signal_has_its_own_discount():
    settings = {"gamma": (0.9, 0.0), "bootstrap_terminal": (True, False)}
    module = TensorDictModule(lambda obs: obs[:, :2], ["obs"], ["value"])
    assert_like_the_cpu(
        lambda device: on_policy(steps(device, signals=(2,)), module, critic_batch_size=50, **settings), 4
    )
    assert_like_the_cpu(lambda device: replay(steps(device, signals=(2,)), device, unit=fb.NStep(3, **settings)), 9)


def test_shift_follows_episodes_and_sampling_goes_on():
    def run(device):
        pipe = replay(steps(device), device, unit=fb.NStep(3))
        batches = list(islice(pipe, 20))
        moves = pipe.buffer.shift(batches[-1]["index"], 5)
        return [*batches, pipe.buffer.read(moves[0]), *islice(pipe, 3)]

    assert_close(run(DEVICE), run("cpu"))


@pytest.mark.parametrize("job", ["on-policy", "n-step"])
def test_a_resume_is_exact_and_waits_no_more(job, tmp_path):
    def build():
        stepper = fb.GymStepper(Simulator(DEVICE, LANES), policy, seed=0, resume="replay")
        return JOBS[job][0](fb.EpisodeStats(stepper), DEVICE)

    first, second = build(), build()
    list(islice(first, 7))
    fb.save(first, tmp_path)
    fb.load(second, tmp_path)
    found, wanted = ([batch.cpu().to_dict() for batch in islice(pipe, 20)] for pipe in (second, first))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert list(second.find(fb.EpisodeStats).returns) == list(first.find(fb.EpisodeStats).returns)


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_statistics_come_over_when_they_are_read_or_due_or_the_stream_ends(context):
    stats, reported = [], ([], [])
    for device, episodes in zip((DEVICE, "cpu"), reported):
        stats.append(
            fb.EpisodeStats(fb.GymStepper(Simulator(device, LANES), policy, max_steps=50 * LANES), episodes.append)
        )
    with context():
        for each in stats:
            for _ in range(10):
                next(each)
    assert not reported[0]
    assert (stats[0].episodes, stats[0].lengths) == (stats[1].episodes, stats[1].lengths)
    for more_steps in (32, 99):
        for each in stats:
            for _ in range(more_steps):
                next(each, None)
        assert reported[0] == reported[1]
