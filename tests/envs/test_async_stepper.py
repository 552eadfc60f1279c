"""AsyncStepper, with real processes."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting, Echo, Troubled, plain_loop
from tests.support.streams import by_lane, column, to_rows


def gone(pids, seconds=0):
    deadline = time.monotonic() + seconds
    while alive := [pid for pid in pids if psutil.pid_exists(pid) and _running(pid)]:
        if time.monotonic() >= deadline:
            break
        time.sleep(0.05)
    return not alive


def _running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sound(rows, gaps=False):
    """Each row is a real step of a Counting env, under the ids that belong to it. With `gaps`, some may be missing."""
    real = all(row["next_obs"][0] == row["obs"][0] + 1 and row["obs"][0] % 10 == row["step_id"] % 10 for row in rows)
    starts = [(run[0]["env_id"], run[0]["episode_id"]) for run in reference.runs(rows)]
    if gaps:
        origins = {(row["env_id"], row["episode_id"], row["obs"][0] - row["step_id"]) for row in rows}
        places = {(row["env_id"], row["episode_id"], row["step_id"]) for row in rows}
        return real and len(origins) == len(set(starts)) and len(places) == len(rows)
    return real and len(starts) == len(set(starts))


@pytest.mark.parametrize(("workers", "min_ready"), [(1, 1), (2, 1), (3, 2), (5, 1), (5, 5)])
def test_each_lane_is_a_plain_gymnasium_loop(workers, min_ready):
    def policy(obs):
        return {"action": (obs[:, 0] * 1e4).long() % 2, "seen": obs}

    make = partial(gym.make, "CartPole-v1", max_episode_steps=25)
    options = {"num_workers": workers, "min_ready": min_ready, "seed": 7, "first_env_id": 3}
    with fb.AsyncStepper(make, policy, num_envs=5, max_steps=600, **options) as stepper:
        lanes = by_lane(to_rows(list(stepper)))
    assert set(lanes) == {3, 4, 5, 6, 7}
    for lane, rows in lanes.items():
        found = [(row["obs"], row["next_obs"], row["terminated"], row["truncated"]) for row in rows]
        assert found == plain_loop(7 + lane, len(rows))
        assert all(row["seen"] == row["obs"] and row["action"] == int(row["obs"][0] * 1e4) % 2 for row in rows)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("sync_reset", [False, True])
def test_lockstep_gives_gymsteppers_items(workers, sync_reset):
    envs = [partial(Counting, length, rewards=[[1, 2], [0, 0.5]]) for length in (2, 1, 4)]
    options = {"seed": 1, "max_steps": 40, "info": {"score": {"final": -1.0}}, "sync_reset": sync_reset}
    options["action_from_info"] = "t"
    with fb.AsyncStepper(envs, num_workers=workers, min_ready=workers, **options) as stepper:
        assert [to_rows([item]) for item in stepper] == [to_rows([item]) for item in fb.GymStepper(envs, **options)]


def test_nested_spaces_travel_both_ways():
    space = gym.spaces.Dict(a=gym.spaces.Box(-1, 1, (2, 3)), t=gym.spaces.Tuple([gym.spaces.Discrete(3, start=4)]))
    with fb.AsyncStepper(partial(Echo, space), num_envs=3, num_workers=2, max_steps=20) as stepper:
        assert all((item["action"] == item["next_obs"]).all() for item in stepper)


def test_a_slow_env_holds_up_no_other_and_hidden_follows_its_lane(tmp_path):
    def until_released():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    policy = TensorDictModule(lambda h: (h.long() % 3, h + 1), ["hidden"], ["action", "next_hidden"])
    envs = [partial(Troubled, 7, at=2, trouble=until_released), partial(Troubled, 5)]
    with fb.AsyncStepper(envs, policy, hidden=torch.tensor(0.0)) as stepper:
        items = list(islice(stepper, 50))
        assert column(items, "env_id").count(0) <= 1
        (tmp_path / "go").touch()
        while column(items, "env_id").count(0) < 10:
            items.append(next(stepper))
    assert sound(rows := to_rows(items))
    assert all(row["hidden"] == row["step_id"] and row["action"] == row["step_id"] % 3 for row in rows)


def test_waiting_for_workers_blocks_and_does_not_spin():
    with fb.AsyncStepper(partial(Troubled, delay=0.4), num_envs=2, min_ready=2, info={"pid": 0}) as stepper:
        processes = [psutil.Process(pid) for pid in next(stepper)["info", "pid"].tolist()]
        before = time.thread_time() + sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.3)
        next(stepper)
        assert time.thread_time() + sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.15


def test_the_policy_may_change_while_steps_are_under_way():
    with fb.AsyncStepper([partial(Troubled, delay=0.05), Troubled]) as stepper:
        items = list(islice(stepper, 3))
        stepper.policy = lambda obs: {"action": [1] * len(obs), "seen": obs}
        later = list(islice(stepper, 30))
    assert sound(to_rows(items + later))
    assert all(torch.equal(item["seen"], item["obs"]) for item in later[1:])


def explode():
    raise ZeroDivisionError("the physics blew up")


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_what_cannot_be_unpickled():
    raise Stubborn("this", threading.Lock())


@pytest.mark.parametrize(
    ("trouble", "kind"), [(explode, ZeroDivisionError), (raise_what_cannot_be_unpickled, RuntimeError)]
)
def test_an_exception_arrives_with_its_traceback_and_is_a_break(trouble, kind):
    with fb.AsyncStepper([Troubled, partial(Troubled, at=2, trouble=trouble)], min_ready=2, restart=True) as stepper:
        next(stepper)
        with pytest.raises(kind, match=rf"(?s)worker 1 \(env_id 1, .*in {trouble.__name__}"):
            next(stepper)
        assert [(row["obs"], row["episode_id"]) for row in to_rows([next(stepper)])] == [([20], 1)] * 2


@pytest.mark.parametrize(
    ("env", "kind", "message"),
    [
        (explode, ZeroDivisionError, "in explode"),
        ("Missing-v0", gym.error.NameNotFound, "Missing"),
        (lambda: os._exit(3), RuntimeError, "died with exit code 3"),
        (lambda: 5, TypeError, "single gymnasium env"),
        ("Pendulum-v1", ValueError, "env 1 has the spaces"),
    ],
)
def test_an_env_that_cannot_be_made_leaves_no_process(env, kind, message):
    before = set(psutil.Process().children())
    with pytest.raises(kind, match=message):
        fb.AsyncStepper([Counting, env], restart=True)
    assert set(psutil.Process().children()) <= before


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)


def die_behind_a_child():
    if os.fork() == 0:
        time.sleep(4)
    os._exit(0)


LOSSES = {
    "exit": (partial(sys.exit, 3), RuntimeError, "died with exit code 3"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "died by signal 9"),
    "orphan": (die_behind_a_child, RuntimeError, "died with exit code 0"),
    "hang": (hang, TimeoutError, "gave no answer within timeout=1.5 s"),
}


@pytest.mark.long
@pytest.mark.parametrize(("trouble", "kind", "message"), LOSSES.values(), ids=LOSSES)
def test_a_lost_worker_is_named_until_reset(trouble, kind, message):
    envs = [Troubled, Troubled, partial(Troubled, at=3, trouble=trouble), Troubled]
    with fb.AsyncStepper(envs, num_workers=2, timeout=1.5, first_env_id=10) as stepper:
        for _ in range(2):
            with pytest.raises(kind, match=rf"worker 1 \(env_id 12 to 13, pid \d+\) {message}.*restart=True"):
                list(stepper)
        stepper.reset()
        assert sound(to_rows([next(stepper)]))


@pytest.mark.long
@pytest.mark.parametrize("min_ready", [1, 2])
@pytest.mark.parametrize("loss", ["kill", "hang"])
def test_a_lost_worker_is_restarted_behind_a_break(loss, min_ready):
    envs = [partial(Troubled, 10**9, delay=0.002), partial(Troubled, at=4, trouble=LOSSES[loss][0])]
    with fb.AsyncStepper(envs, restart=True, timeout=1.5, min_ready=min_ready, info={"pid": 0}) as stepper:
        rows = []
        with pytest.warns(UserWarning, match="worker 1 .* is restarted"):  # noqa: PT031
            while not rows or (rows[-1]["env_id"], rows[-1]["episode_id"], rows[-1]["step_id"]) != (1, 1, 2):
                rows += to_rows([next(stepper)])
    steady, first, second = reference.runs(sorted(rows, key=lambda row: row["env_id"]))
    assert (len(first), len(second), stepper.restarts, sound(rows)) == (3, 3, 1, True)
    assert not any(map(reference.flagged, first))
    assert gone({row["info", "pid"] for row in steady + first + second})


@pytest.mark.filterwarnings("ignore:.*is restarted")
def test_a_worker_that_never_gets_anywhere_is_given_up():
    with fb.AsyncStepper(partial(Troubled, at=1, trouble=sys.exit), restart=True) as stepper:
        with pytest.raises(RuntimeError, match="3 restarts did not help"):
            next(stepper)
        assert stepper.restarts == 3


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_is_a_break(ctrl_c_in):
    items = []
    with fb.AsyncStepper(partial(Counting, 5), num_envs=4, num_workers=2) as stepper:
        next(stepper), next(stepper), next(stepper)
        for i in range(60):
            with suppress(KeyboardInterrupt):  # The loop is bounded, since Python drops one that comes during a fork.
                ctrl_c_in(0.002 + i * 1e-4)
                for item in islice(stepper, 500):
                    items.append(item)
                ctrl_c_in(0)
            items.append(next(stepper))
    assert sound(rows := to_rows(items), gaps=True)  # An interrupt may take a finished item on its way to us.
    assert sum(not reference.flagged(run[-1]) for run in reference.runs(rows)) > 50


def test_a_state_resumes_behind_a_break():
    with (
        fb.AsyncStepper(partial(Counting, 9), max_steps=5) as one,
        fb.AsyncStepper(partial(Counting, 9), max_steps=5) as other,
    ):
        next(one), next(one)
        other.reset(one.state_dict())
        assert [(row["episode_id"], row["step_id"]) for row in to_rows(other)] == [(1, 0), (1, 1), (1, 2)]


@pytest.mark.long
@pytest.mark.parametrize("how", ["close", "collect"])
def test_closing_closes_the_envs_and_leaves_nothing(how, tmp_path):
    gc.collect()
    before = psutil.Process().num_fds()
    envs = [partial(Troubled, farewell=tmp_path, at=at, trouble=partial(time.sleep, 1000)) for at in (2, None)]
    stepper = fb.AsyncStepper(envs, info={"pid": 0})
    pids = set()
    while len(pids) < 2:
        pids.update(next(stepper)["info", "pid"].tolist())
    next(stepper)
    if how == "close":
        stepper.close()
        stepper.close()
    else:
        del stepper
        gc.collect()
    assert gone(pids)
    assert {int(path.name) for path in tmp_path.iterdir()} == pids
    assert psutil.Process().num_fds() <= before
    assert "memfd:fastrl" not in Path("/proc/self/maps").read_text()


SCRIPT = """
import os, signal, sys, time
import gymnasium as gym
import fastrl_buffers as fb

class Stuck(gym.Wrapper):  # Defined in a __main__ that has no file, as a notebook's is.
    calls = 0
    def step(self, action):
        self.calls += 1
        time.sleep(1000 * (self.calls > 1))
        return *super().step(action)[:4], {"pid": os.getpid()}

gym.register("Stuck-v0", lambda: Stuck(gym.make("CartPole-v1")))
envs = ["Stuck-v0", lambda: Stuck(gym.make("CartPole-v1"))]
stepper = fb.AsyncStepper(envs, min_ready=2, start_method=sys.argv[1], info={"pid": 0})
print(*next(stepper)["info", "pid"].tolist(), flush=True)
if sys.argv[2] == "killed":
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    next(stepper)
"""


@pytest.mark.parametrize(
    ("method", "end"), [("fork", "exits"), ("fork", "killed"), ("spawn", "killed"), ("forkserver", "killed")]
)
@pytest.mark.long
def test_a_cells_factories_work_and_nothing_outlives_the_parent(method, end):
    done = subprocess.run([sys.executable, "-c", SCRIPT, method, end], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0 if end == "exits" else -signal.SIGKILL, "")
    pids = list(map(int, done.stdout.split()))
    assert len(set(pids)) == 2
    assert gone(pids, 10)


def test_workers_timers_merge_into_the_parents():
    with fb.AsyncStepper(partial(Troubled, 3, delay=0.01), num_envs=2, min_ready=2) as stepper:
        next(stepper)
        with fb.Timers() as timers:
            list(islice(stepper, 4))
    wait = timers.to_dict()["children"]["AsyncStepper"]["children"]["wait"]
    workers = wait["children"]["workers"]
    physics = workers["children"]["env.step"]["children"]["physics"]
    assert (physics["count"], workers["children"]["env.reset"]["count"]) == (8, 2)
    assert workers["total"] >= physics["total"] >= 0.08
    assert (wait["is_parallel"], workers["is_parallel"], physics["is_parallel"]) == (False, True, True)
    assert wait["self"] == wait["total"]
    assert "workers (parallel)" in str(timers)


def test_each_worker_has_global_generators_of_its_own_that_follow_the_seed():
    def draws(seed):
        def make():
            return Counting(rewards=[[random.random(), np.random.rand(), torch.rand(()).item()]])

        with fb.AsyncStepper(make, num_envs=3, min_ready=3, seed=seed) as stepper:
            return next(stepper)["reward"]

    assert torch.equal(draws(0), draws(0))
    assert len(torch.cat([draws(0), draws(1), draws(None), draws(None)])[:, 1:].unique()) == 24


def test_a_prefetch_can_be_closed_while_an_env_is_stuck():
    pipe = fb.Prefetch(fb.AsyncStepper(partial(Troubled, at=2, trouble=partial(time.sleep, 60)), info={"pid": 0}))
    pid = int(next(pipe)["info", "pid"])
    time.sleep(0.1)
    (closing := threading.Thread(target=pipe.close)).start()
    closing.join(30)
    assert gone([pid])


def test_the_processes_of_a_crashed_env_go_with_it(tmp_path):
    def crash():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        os._exit(1)

    with fb.AsyncStepper(partial(Troubled, at=1, trouble=crash)) as stepper, pytest.raises(RuntimeError, match="died"):
        next(stepper)
    assert gone([int((tmp_path / "pid").read_text())], 10)


@pytest.mark.parametrize("where", ["_handle_of", "map", "reset"])
def test_ctrl_c_while_a_worker_is_replaced_loses_no_process(where):
    def interrupt(frame, event, argument):
        if where == (frame.f_locals["command"] if frame.f_code.co_name == "send" else frame.f_code.co_name):
            raise KeyboardInterrupt

    before = set(psutil.Process().children())
    with fb.AsyncStepper(partial(Troubled, at=3, trouble=sys.exit)) as stepper:
        with pytest.raises(RuntimeError, match="died"):
            list(stepper)
        stepper.reset()
        sys.settrace(interrupt)  # It is switched off by its own exception.
        with pytest.raises(KeyboardInterrupt):
            next(stepper)
        assert sound(to_rows(islice(stepper, 2)))
    assert set(psutil.Process().children()) <= before
