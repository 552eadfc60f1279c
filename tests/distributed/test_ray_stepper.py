"""RayStepper and RayReplay, on a real local Ray. An actor takes seconds to start, so each test does a lot."""

import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from types import SimpleNamespace

import gymnasium as gym
import psutil
import pytest
import ray
import torch

import fastrl_buffers as fb
from fastrl_buffers.distributed.collector import Beginning, Collector, Order
from fastrl_buffers.storage.pool_choice import FrameOptions
from tests.support.streams import IDS, by_lane, episode, to_items, to_rows

pytestmark = pytest.mark.xdist_group("ray")


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mark = torch.nn.Parameter(torch.zeros(()))

    def act(self, obs):
        extras = {"mark": self.mark.expand(len(obs)), "pid": torch.full((len(obs),), os.getpid())}
        return {"action": (obs[:, 0] * 1e4).long() % 2} | extras


def merged(first_env_id, **options):
    stepper = fb.GymStepper("CartPole-v1", Policy().act, num_envs=2, seed=0, first_env_id=first_env_id, **options)
    return fb.StepMerger(fb.EpisodeStats(stepper))


def without(rows, *keys):
    return [{key: value for key, value in row.items() if key not in keys} for row in rows]


def assert_in_order(rows):
    for lane in by_lane(rows).values():
        places = [(row["episode_id"], row["step_id"]) for row in lane]
        assert places == sorted(set(places))
        for row, after in pairwise(row for row in lane if row["span"] == 1):
            if (after["episode_id"], after["step_id"]) == (row["episode_id"], row["step_id"] + 1):
                assert row["next_obs"] == after["obs"]


@pytest.mark.long
def test_actors_give_the_same_rows_as_local_graphs_despite_a_kill_a_save_and_a_load(tmp_path):
    make_pipe, episodes, own_episodes = partial(merged, max_steps=400, resume="replay"), [], []
    expected = []
    for first_env_id in (0, 1009):
        (pipe := make_pipe(first_env_id)).source.on_episode = own_episodes.append
        expected += to_rows(pipe)
    with fb.RayStepper(make_pipe, num_actors=2, chunk_size=20, on_episode=episodes.append) as pipe:
        with fb.Timers() as timers:
            items = list(islice(pipe, 5))
        workers = timers.to_dict()["children"]["RayStepper"]["children"]["workers"]
        stepper = workers["children"]["StepMerger"]["children"]["EpisodeStats"]["children"]["GymStepper"]
        assert stepper["children"]["env.step"]["count"] >= 50

        fb.save(pipe, tmp_path)
        reported = len(episodes)
        list(islice(pipe, 4))
        fb.load(pipe, tmp_path)
        del episodes[reported:]
        items.append(next(pipe))
        os.kill(int(items[-1]["pid"][0]), signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match=r"actor \d died"):
            items += pipe
        assert (pipe.steps, pipe.restarts, next(pipe, None)) == (800, 1, None)
        assert all(20 <= len(item) < 26 for item in items[:10])
        assert by_lane(without(to_rows(items), "pid", "policy_version")) == by_lane(without(expected, "pid"))
        assert by_lane(episodes) == by_lane(own_episodes)

        pipe.reset()
        assert next(pipe)["episode_id"].min() > 0
        with pytest.raises(ValueError, match="num_actors was 2, and is 3"):
            fb.load(fb.RayStepper(make_pipe, num_actors=3), tmp_path)

        family = psutil.Process().children(recursive=True)
        sockets = [each for process in family if process.is_running() for each in process.net_connections("inet")]
        assert len(sockets) > 10
        addresses = {address.ip for each in sockets for address in (each.laddr, each.raddr) if address}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert not [process for process in family if "dashboard.py" in " ".join(process.cmdline())]
    actors = [process for process in family if process.pid in {row["pid"] for row in to_rows(items)}]
    assert actors
    assert not psutil.wait_procs(actors, 20)[1]


@pytest.mark.long
def test_rows_carry_their_policy_version_and_a_dead_actors_envs_start_new_episodes():
    policy, items = Policy(), []
    with fb.RayStepper(merged, num_actors=1, chunk_size=8, in_flight=3, max_staleness=4, max_steps=600) as pipe:
        for item in islice(pipe, 30):
            items.append(item)
            assert pipe.version - item["policy_version"].min() <= 4
            for _ in range(1 + 2 * (len(items) % 10 == 0)):
                policy.mark.data += 1
                pipe.publish(policy)
        assert pipe.dropped > 0
        assert any(len(item["policy_version"].unique()) > 1 for item in items)  # Rows waited in the merger.

        policy.mark.data -= 99  # This has no effect, since publish took a copy.
        os.kill(int(items[-1]["pid"][0]), signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="actor 0 died"):
            rows = to_rows([*items, *pipe])
        assert 600 <= len(rows) == pipe.steps < 615
    assert all(row["mark"] == row["policy_version"] for row in rows)
    assert rows[-1]["policy_version"] == 36
    assert_in_order(rows)
    for lane in by_lane(rows).values():
        assert next(row for row in lane if row["pid"] == rows[-1]["pid"])["step_id"] == 0


class Scripted(fb.Pipe):
    """Raises, hangs or passes items on, as the command in a file says. It logs a dot for each chunk."""

    def __init__(self, file, first_env_id):
        self.file = file
        super().__init__(to_items(episode([1] * 500), without=() if file.read_text() == "lane 0" else IDS))

    def next(self):
        command = self.file.read_text()
        if command == "raise":
            raise KeyError("from the env")
        time.sleep(3 * (command == "hang"))
        return next(self.source)

    def get_state(self):
        with self.file.with_suffix(".log").open("a") as log:
            log.write(".")
        return super().get_state()


@pytest.mark.long
def test_faults_in_an_actor_are_raised_in_the_learner_and_lose_no_row(tmp_path):
    (file := tmp_path / "command").write_text("lane 0")
    (log := file.with_suffix(".log")).touch()
    with fb.RayStepper(partial(Scripted, file), num_actors=2, chunk_size=10) as pipe:
        with pytest.raises(ValueError, match=r"both give env_id 0; .* first_env_id"):  # noqa: PT012
            for _ in pipe:
                time.sleep(0.3)
        file.write_text("")
        pipe.reset(fb.RayStepper(merged, num_actors=2).state_dict())
        time.sleep(0.5)
        log.write_text("")
        items = list(islice(pipe, 4))
        time.sleep(1)
        assert len(log.read_text()) <= 4 + 2 * 2  # No more chunks are made than may be in flight.

        def drain():
            while pipe.steps < 1000:
                with suppress(KeyError):  # That of the other actor.
                    items.append(next(pipe))

        file.write_text("raise")
        with pytest.raises(KeyError, match="from the env"):
            items += pipe
        file.write_text("hang")
        pipe.timeout = 1
        with pytest.raises(TimeoutError, match="timeout=1 s"):
            drain()
        file.write_text("")
        pipe.timeout = 60
        drain()
        lanes = by_lane(to_rows(items))
        assert {lane: [row["step_id"] for row in rows] for lane, rows in lanes.items()} == {
            lane: list(range(500)) for lane in (0, 1009)
        }
        pipe.reset()
        pipe.publish(Policy())
        with pytest.raises(TypeError, match="on_weights"):
            next(pipe)


class Flaky(gym.Wrapper):
    def step(self, action):
        if self.np_random.random() < 0.02:
            raise KeyError("by chance")
        return super().step(action)


@pytest.mark.long
def test_a_random_env_error_is_not_replayed_and_an_error_in_on_episode_loses_no_row(tmp_path):
    def make_pipe(first_env_id):
        return fb.EpisodeStats(fb.GymStepper(lambda: Flaky(gym.make("CartPole-v1")), seed=0, resume="replay"))

    rows = errors = 0
    with fb.RayStepper(make_pipe, num_actors=1, chunk_size=30, on_episode=lambda episode: episode["lacking"]) as pipe:
        for _ in range(60):
            try:
                rows += len(next(pipe))
            except KeyError as error:
                errors += "by chance" in str(error)
        assert errors > 3
        assert rows == pipe.steps > 200
        assert pipe.action_space == gym.spaces.Discrete(2)
        with pytest.raises(ValueError, match="must end"):
            fb.write_minari(pipe, tmp_path)


@pytest.mark.long
def test_ray_outlives_the_thread_that_started_it():
    ray.shutdown()
    with fb.Prefetch(fb.RayStepper(partial(merged, max_steps=20), num_actors=1)) as pipe:
        for _ in range(2):
            assert len(to_rows(pipe)) == 20
            pipe.reset()


@pytest.mark.long
def test_an_actor_that_keeps_dying_is_given_up():
    pipe = fb.RayStepper(lambda first_env_id: os._exit(1), num_actors=1)
    with pipe, pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="actor 0 died 3 times"):
        next(pipe)


class WithError(fb.Pipe):
    scale = 0.0

    def next(self):
        item = next(self.source)
        return item.clone(False).set("error", (item["step_id"] == 3) * self.scale)


@pytest.mark.long
def test_actors_write_straight_to_shards_within_the_limiters_band(tmp_path):
    sampler, limiter = fb.Prioritized(eps=0), fb.RateLimiter(2, band=64, warmup=100)
    buffer = fb.ShardedBuffer(4000, num_shards=2, sampler=sampler, limiter=limiter)
    stepper = fb.RayStepper(
        lambda first_env_id: WithError(merged(first_env_id)),
        num_actors=2,
        chunk_size=16,
        max_steps=900,
        on_weights=lambda pipe, weights: setattr(pipe, "scale", float(weights["scale"])),
    )
    stepper.publish({"scale": torch.tensor(2.0)})
    replay = fb.RayReplay(stepper, buffer, 8, error="error")
    with buffer, fb.Checkpointer(replay, tmp_path, every=300, keep=9) as pipe:
        with pytest.warns(RuntimeWarning, match="died"):  # noqa: PT031
            for count, batch in enumerate(pipe, 1):
                assert batch["step_id"].tolist() == [3] * 8
                assert -64 - 8 <= (stepper.steps - 100) * 2 - 8 * count <= 64 + 2 * 22
                if count == 20:
                    os.kill(int(batch["pid"][0]), signal.SIGKILL)
        assert (stepper.steps - 100) * 2 - 8 * count < -64
        rows = to_rows([buffer[:]])
        assert len(rows) == stepper.steps
        assert_in_order(rows)
        assert [row["env_id"] % 2 for row in rows] == [i for i, size in enumerate(buffer.sizes()) for _ in range(size)]

        first, *others = sorted(tmp_path.glob("checkpoint-*"))
        assert len(others) >= 2
        fb.load(pipe, first)
        assert 300 <= stepper.steps == len(buffer) < 400
        list(pipe)
        assert len(buffer) == stepper.steps >= 900
        assert_in_order(to_rows([buffer[:]]))
        with pytest.raises(RuntimeError, match="RayReplay"):
            next(stepper)
        assert to_rows([fb.fill(buffer)[:]]) == to_rows([buffer[:]])


@pytest.mark.long
def test_a_learner_that_outruns_max_staleness_waits_for_fresh_rows():
    def make_pipe(first_env_id):
        return (time.sleep(0.02) or item for item in fb.GymStepper("CartPole-v1"))

    options = {"chunk_size": 10, "max_staleness": 1, "max_steps": 60, "on_weights": lambda pipe, weights: None}
    stepper = fb.RayStepper(make_pipe, num_actors=1, **options)
    with fb.ShardedBuffer(99, num_shards=1) as buffer, fb.RayReplay(stepper, buffer, 4) as pipe:
        for _ in islice(pipe, 2000):
            stepper.publish({})
        assert len(buffer) == stepper.steps == 60
        assert stepper.dropped > 0


def with_tasks(tasks):
    """Returns a stream with a row for each task, whose reward is the length of the task's text."""
    items = to_items(episode([len(text) for text in tasks.values()]), without=IDS)
    items = [item.set("task_index", torch.tensor([number])) for item, number in zip(items, tasks, strict=True)]
    return fb.NanGuard(items).map(lambda item: item, tasks=tasks)


@pytest.mark.long
def test_rows_keep_their_tasks_in_a_buffer_that_numbers_them_otherwise():
    tasks = {0: {0: "a", 1: "bb"}, 1009: {2: "cccc"}}
    with fb.ShardedBuffer(99, num_shards=1) as buffer:
        buffer.accept(fb.Spec(tasks={0: "bb", 1: "other"}))
        with fb.RayReplay(fb.RayStepper(lambda first: with_tasks(tasks[first]), num_actors=2), buffer, 1) as pipe:
            list(pipe)
        found = sorted((row["reward"], buffer.tasks[row["task_index"]]) for row in to_rows([buffer[:]]))
    assert found == [(1, "a"), (2, "bb"), (4, "cccc")]


@pytest.mark.long
def test_actors_cannot_give_one_number_to_two_tasks():
    pipe = fb.RayStepper(lambda first_env_id: with_tasks({0: str(first_env_id)}), num_actors=2)
    with pipe, pytest.raises(ValueError, match=r"task_index 0 is .* in one actor"):
        list(pipe)


@pytest.mark.long
def test_ray_replay_refuses_a_method_that_it_would_not_call():
    class Clipped(fb.RayStepper):
        def next(self):
            return super().next().clamp(-1, 1)

    with fb.ShardedBuffer(9, num_shards=1) as buffer, pytest.raises(TypeError, match=r"would not call Clipped\.next"):
        fb.RayReplay(Clipped(merged, num_actors=1), buffer, 1)


def reusing(first_env_id):
    items = to_items(episode([1, 2, 3, 4]))
    reused = items[0].clone()
    return (reused.update_(item) for item in items)


def test_an_actors_source_may_reuse_its_tensors():
    order = Order(4, 0, None, False, 0, FrameOptions(), Beginning(None, False, None, 0))
    assert Collector(pickle.dumps((reusing, None)), 0).collect(order).leaves["reward"].tolist() == [1, 2, 3, 4]


def test_a_load_forgets_the_actors_failures():
    pipe = fb.RayStepper(merged, num_actors=1)
    state = pipe.state_dict()
    (slot,) = pipe._fb_actors.slots
    slot.failures = slot.deaths = 2
    pipe.reset(state)
    assert (slot.failures, slot.deaths) == (0, 0)


def test_the_record_of_lane_owners_is_bounded_and_still_finds_a_lane_that_two_actors_give():
    actors = fb.RayStepper(merged, num_actors=2, lanes_per_actor=1 << 40)._fb_actors
    first, second = actors.slots
    for start in range(0, 200_000, 1000):
        actors._require_own_lanes(first, SimpleNamespace(lanes=range(start, start + 1000)))
        first.state = b"taken"
    assert len(actors._lane_owners) < 100_000
    with pytest.raises(ValueError, match="both give env_id 0"):
        actors._require_own_lanes(second, SimpleNamespace(lanes=[0]))
    actors._require_own_lanes(second, SimpleNamespace(lanes=[1 << 40]))
    with pytest.raises(ValueError, match="at most lanes_per_actor"):
        actors._require_own_lanes(first, SimpleNamespace(lanes=[1 << 40]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fb.RayStepper(merged(0), num_actors=1), "make_pipe must be callable"),
        (lambda: fb.RayStepper(merged, num_actors=0), "num_actors"),
        (lambda: fb.RayStepper(partial(merged, threading.Lock()), num_actors=1), "make_pipe cannot be sent"),
        (lambda: fb.RayStepper(merged, num_actors=1, ray_options={"max_restarts": 1}), "max_restarts"),
        (lambda: fb.RayStepper(merged, num_actors=1).publish(Policy().act), "weights must be"),
        (lambda: fb.RayReplay(merged(0), None, 1), "source must be a RayStepper"),
        (lambda: fb.RayReplay(fb.RayStepper(merged, num_actors=1), fb.ReplayBuffer(9), 1), "ShardedBuffer"),
        (lambda: fb.ShardedBuffer(3, num_shards=4), "capacity must be at least 4"),
        (lambda: fb.ShardedBuffer(9, num_shards=2, sampler=fb.Uniform), "sampler must be an instance"),
        (lambda: fb.ShardedBuffer(9, num_shards=2, limiter=2), "limiter must be"),
        (lambda: fb.RateLimiter(0, 1), "samples_per_insert"),
    ],
)
def test_bad_arguments_are_named_before_ray_is_started(build, message, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", None)
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_an_actor_refuses_the_state_of_another_env():
    def collect(name, state):
        recipe = ray.cloudpickle.dumps((lambda first_env_id: fb.GymStepper(name), None))
        frames = FrameOptions(False, 0, False)
        return Collector(recipe, 0).collect(Order(1, 0, None, False, 0, frames, Beginning(state, False, None, 0)))

    with pytest.raises(ValueError, match="env was CartPole-v1, and is CartPole-v0"):
        collect("CartPole-v0", collect("CartPole-v1", None).state)
