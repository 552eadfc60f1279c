"""Kills and full disks at random moments of append, convert and split: all that was acknowledged is there, once."""

import multiprocessing
import os
import random
import resource
import signal
import time
from contextlib import suppress

import pytest

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from fastrl_buffers.datasets.detect_format import read_any
from tests.support.datasets import WRITERS, hidden_in, tagged, tags_in

pytestmark = pytest.mark.long
TRIALS = 50
ALL_TAGS = list(range(8))


def keep_writing(write, first, file_limit, acknowledged):
    """Calls `write` with one number after another, until it is killed or the disk is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, resource.RLIM_INFINITY))
    with suppress(OSError):
        for number in range(first, first + 4):
            if not write(number):
                return
            acknowledged[number - first] = True


def trial(rng, number, write, seconds):
    """Returns the numbers that each writer has acknowledged, and the one that it was stopped at."""
    is_disk_full, writers = number % 4 == 3, []
    for first in range(100 + 8 * number, 108 + 8 * number, 4)[: 1 + number // 4 % 2]:
        limit = int(2 ** rng.uniform(4, 14.5)) if is_disk_full else resource.RLIM_INFINITY
        acknowledged = multiprocessing.RawArray("b", 4)
        child = multiprocessing.Process(target=keep_writing, args=(write, first, limit, acknowledged))
        child.start()
        writers.append((child, first, acknowledged))
    for child, _, _ in writers if not is_disk_full else ():
        time.sleep(rng.uniform(0, seconds))
        os.kill(child.pid, signal.SIGKILL)
    for child, _, _ in writers:
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
    return [(list(range(first, first + sum(done))), first + sum(done)) for _, first, done in writers]


def seconds_of(write):
    write(0)
    start = time.perf_counter()
    write(1)
    return 3 * (time.perf_counter() - start)


def test_appends(tmp_path):
    def write(number):
        return fb.write_lerobot(tagged(number), tmp_path / "set", 10, f"task {number}", append=True, video=True)

    rng, seconds, before = random.Random(0), seconds_of(write), [0, 1]
    for number in range(TRIALS):
        results = trial(rng, number, write, seconds)
        now = tags_in(fb.read_lerobot, tmp_path / "set")
        new, stopped = now[len(before) :], {stopped for _, stopped in results}
        assert (now[: len(before)], len(set(new))) == (before, len(new))
        done = {tag for acknowledged, _ in results for tag in acknowledged}
        assert done <= set(new) <= done | stopped  # A writer that has finished stops at the next one's first tag.
        before = now
    assert (tags_in(fb.read_lerobot, write(2)), hidden_in(tmp_path)) == ([*before, 2], [])
    assert fb.read_lerobot(tmp_path / "set").stats["action", "count"] == 3 * len(before) + 3


def order_for(number):
    return random.Random(number).sample(ALL_TAGS, 7)


@pytest.mark.parametrize(("kind", "to"), [("lerobot video", "lerobot"), ("arrow", "minari"), ("lerobot", "minari")])
def test_converts(kind, to, tmp_path):
    source, target = str(WRITERS[kind][0](tagged(*ALL_TAGS), tmp_path / "set")), str(tmp_path / "out")

    def write(number):
        return not main(
            ["convert", source, target, "--to", to, "--overwrite", "--episodes", *map(str, order_for(number))]
        )

    rng, seconds, before = random.Random(1), seconds_of(write), order_for(1)
    for number in range(TRIALS // 3 + 1):
        results = trial(rng, number, write, seconds)
        last = [order_for(acknowledged[-1]) for acknowledged, _ in results if acknowledged] or [before]
        before = tags_in(read_any, target)
        assert before in [*last, *(order_for(stopped) for _, stopped in results)]
    assert (write(2), tags_in(read_any, target), hidden_in(tmp_path)) == (True, order_for(2), [])


@pytest.mark.parametrize("kind", ["lerobot video", "hdf5"])
def test_splits(kind, tmp_path):
    source = str(WRITERS[kind][0](tagged(*ALL_TAGS), tmp_path / "set"))
    targets = str(tmp_path / "train"), str(tmp_path / "valid")

    def write(number):
        return not main(["split", source, *targets, "--overwrite", "--validation", "0.4", "--seed", str(number)])

    def part(number, which):
        return read_any(source).split(0.4, number)[which].episodes

    rng, seconds, before = random.Random(2), seconds_of(write), [part(1, 0), part(1, 1)]
    for number in range(TRIALS // 2):
        results = trial(rng, number, write, seconds)
        for which, target in enumerate(targets):
            last = [part(done[-1], which) for done, _ in results if done] or [before[which]]
            before[which] = tags_in(read_any, target)
            assert before[which] in [*last, *(part(stopped, which) for _, stopped in results)]
        assert tags_in(read_any, source) == ALL_TAGS
    assert (write(2), hidden_in(tmp_path)) == (True, [])
