"""Large gathers and wide GAE are shared among threads."""

import subprocess
import sys
import threading

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.kernels import threads


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.mark.parametrize(("shares", "parts"), [(1, [(0, 10)]), (2, [(0, 5), (5, 10)]), (9, [(0, 3), (3, 6), (6, 10)])])
def test_each_thread_gets_a_part_of_the_job_and_ends_with_it(shares, parts):
    done, before = [], threading.active_count()
    threads.share(lambda *part: done.append(part), 10, shares * threads.SHARE)
    assert (sorted(done), threading.active_count()) == (parts, before)


def test_another_threads_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda start, stop: 1 / (stop - 10), 10, 2 * threads.SHARE)


def test_a_large_sample_holds_the_rows_of_its_index():
    rows = {"obs": torch.randint(256, (50, 30_001), dtype=torch.uint8), "reward": torch.rand(50)}
    buffer = fb.ReplayBuffer(50, seed=0)
    buffer.add(rows)
    batch = buffer.sample(1301)
    assert batch["obs"].nbytes > 3 * threads.SHARE
    assert all(torch.equal(batch[key], rows[key][batch["index"]]) for key in rows)


@pytest.mark.parametrize("lanes", [27, 28, 110_001])
def test_wide_gae_follows_the_recurrence_and_reads_nothing_beyond_an_end(lanes):
    generator = torch.Generator().manual_seed(0)
    reward, value, next_value = torch.randn(3, 9, lanes, generator=generator, dtype=torch.float64)
    terminated, truncated = torch.rand(2, 9, lanes, generator=generator) < 0.2
    next_value[terminated] = torch.nan
    expected, later = torch.empty_like(reward), torch.zeros(lanes)
    for t in reversed(range(9)):
        delta = reward[t] + 0.9 * next_value[t].nan_to_num() - value[t]
        expected[t] = later = delta + 0.9 * 0.8 * (later * ~(terminated[t] | truncated[t]))
    found = fb.gae(reward, value, next_value, terminated, truncated, gamma=0.9, lam=0.8)
    torch.testing.assert_close(found, (expected, expected + value))


@pytest.mark.long
def test_a_job_is_done_after_the_main_thread_has_ended():
    script = (
        "import atexit, torch; from fastrl_buffers.kernels.threads import SHARE, share; torch.set_num_threads(2); "
        "atexit.register(share, print, 10, 2 * SHARE)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert sorted(result.stdout.splitlines()) == ["0 5", "5 10"], result.stderr
