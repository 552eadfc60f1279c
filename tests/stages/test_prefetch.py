import itertools
import subprocess
import sys
import threading
import time

import pytest

import fastrl_buffers as fb
from tests.support.buffers import assert_whole, steps
from tests.support.envs import Counting
from tests.support.streams import column


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_prefetch_reads_depth_items_ahead_once_the_first_is_asked_for():
    stepper = fb.GymStepper(Counting(99))
    with fb.Prefetch(stepper, 3) as pipe:
        assert stepper.steps == 0
        for taken in (1, 2):
            next(pipe)
            wait_until(lambda: stepper.steps >= taken + 3)  # noqa: B023
            time.sleep(0.05)
            assert stepper.steps == taken + 3


@pytest.mark.parametrize("fault", [OSError("broken"), SystemExit(3)])
def test_a_sources_error_is_raised_in_order_and_does_not_end_the_stream(fault):
    pipe, found = fb.Prefetch(fb.GymStepper(Counting(99, faults={3: fault}), max_steps=4)), []
    with pytest.raises(type(fault)) as raised:
        found.extend(pipe)
    assert raised.value is fault
    assert (column(found, "step_id"), column(pipe, "step_id")) == ([0, 1], [0, 1])


def test_batches_of_an_empty_buffer_raise_and_come_once_it_has_rows():
    buffer = fb.ReplayBuffer(9)
    with fb.Prefetch(fb.Batches(buffer, 2)) as pipe:
        with pytest.raises(ValueError, match="the buffer is empty"):
            next(pipe)
        buffer.add({"x": [5]})
        assert column(itertools.islice(pipe, 20), "x") == [5] * 40
    assert len(buffer) == 1


def test_prefetched_samples_are_whole_while_another_thread_writes():
    buffer = fb.ReplayBuffer(50, sampler=fb.Prioritized(), unit=fb.Sequences(4), optimize_memory=True)
    buffer.add(steps(0, 0, 10, 2000))
    with fb.Prefetch(fb.Batches(buffer, 16)) as pipe:
        for start, batch in zip(range(10, 3000, 10), pipe):
            buffer.add(steps(0, start, 10, 2000))
            buffer.update_priority(batch["index"], batch["obs"][:, 0, 0])
            assert_whole(batch)


def test_ctrl_c_at_any_moment_is_raised_once_and_next_still_works(ctrl_c_in):
    def consume(seconds):
        ctrl_c_in(seconds)
        found.extend(itertools.islice(pipe, 10**6))

    found = []
    with fb.Prefetch(map(int, itertools.count()), 1) as pipe:
        next(pipe)
        for i in range(500):
            with pytest.raises(KeyboardInterrupt):
                consume(0.0005 + i * 1e-6)
            found.append(next(pipe))
    assert all(1 <= later - earlier <= 2 for earlier, later in itertools.pairwise(found))


@pytest.mark.long
def test_no_thread_outlives_its_pipe_or_holds_up_the_exit():
    threads, pipe = set(threading.enumerate()), fb.Prefetch(fb.GymStepper(Counting))
    next(pipe)
    (thread,) = set(threading.enumerate()) - threads
    del pipe
    assert not thread.is_alive()
    code = "import time, fastrl_buffers as fb; p = fb.Prefetch(map(time.sleep, [0, 10**6])); next(p); time.sleep(0.1)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_close_does_not_wait_for_a_long_warmup(ctrl_c_in):
    env = Counting()
    pipe = fb.Prefetch(fb.ExperienceReplay(fb.GymStepper(env), fb.ReplayBuffer(10**6), 1, warmup=10**6))
    ctrl_c_in(0.3)
    with pytest.raises(KeyboardInterrupt), pipe:
        next(pipe)
    assert env.calls < 10**6
    assert env.closes == 1
