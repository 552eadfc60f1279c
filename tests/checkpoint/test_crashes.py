"""Kills and full disks at seeded moments of `save`, alone and beside a second writer, lose nothing acknowledged."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from collections import Counter

import pytest
import torch

import fastrl_buffers as fb
from tests.support.checkpoints import strays

KEEP, SEEDS = 2, range(60)
UNLIMITED = resource.RLIM_INFINITY


def rows(start, stop):
    return torch.arange(start, stop)[:, None].expand(-1, 32)


class Writer:
    """Goes on with its graph's newest checkpoint, and logs each save that has returned. A capacity is a graph."""

    def __init__(self, folder, capacity, name, log):
        self.folder, self.name, self.log = folder, name, log
        self.buffer = fb.ReplayBuffer(capacity, sampler=fb.Prioritized())
        fb.load(self.buffer, folder)

    def save(self, at_each_call=None):
        written = self.buffer.indices.stop + 300
        self.buffer.add({"x": rows(written - 300, written)})
        extra = {"name": f"{self.name}-{written}", "written": written, "weights": torch.full((2000,), written)}
        sys.setprofile(at_each_call)
        try:
            manifest = fb.save(self.buffer, self.folder, extra, keep=KEEP)
        finally:
            sys.setprofile(None)
        self.log.send((manifest.name, self.buffer.capacity, extra["name"]))


def write_until_the_fault(writer, fault, rng):
    """The fault comes at one of the calls to the system, or to other native code, that a save makes."""

    def count_calls(frame, event, function):
        if event == "c_return" and getattr(function, "__module__", None) in ("posix", "io", "_io", "fcntl"):
            if next(calls) != moment:
                return
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (rng.randrange(20_000), UNLIMITED))

    writer.save()
    calls, moment = itertools.count(), None
    writer.save(count_calls)
    calls, moment = itertools.count(), rng.randrange(next(calls))
    with pytest.raises(OSError, match="cannot take the checkpoint") as caught:  # noqa: PT012
        while True:
            writer.save(count_calls)
    assert caught.value.errno == errno.EFBIG
    resource.setrlimit(resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
    if rng.random() < 0.5:
        writer.save()


def write_until_told(writer, stop):
    while not stop.value:
        writer.save()
        time.sleep(0.001)


def checked_contents(folder):
    """Loads each checkpoint whole, and returns its graph and its name, by its manifest."""
    contents = {}
    for manifest in folder.glob("checkpoint-*.json"):
        buffer, extra = fb.open_buffer(manifest), fb.load(None, manifest)
        written = extra["written"]
        assert (extra["weights"] == written).all()
        assert torch.equal(buffer[:]["x"], rows(max(0, written - buffer.capacity), written))
        contents[manifest.name] = buffer.capacity, extra["name"]
    assert len(set(contents.values())) == len(contents)
    return contents


@pytest.mark.long
def test_60_kills_and_full_disks_lose_no_acknowledged_checkpoint(tmp_path):
    received, log = multiprocessing.Pipe(duplex=False)
    for capacity in (1500, 1600):
        (buffer := fb.ReplayBuffer(capacity, sampler=fb.Prioritized())).add({"x": rows(0, 9)})
        fb.save(buffer, tmp_path, {"name": "first", "written": 9, "weights": torch.tensor(9)}, keep=KEEP)
    acknowledged, counts = checked_contents(tmp_path), Counter()
    for seed in SEEDS:
        fault, second_capacity = ("kill", "full disk")[seed % 2], (None, 1500, None, 1600)[seed // 2 % 4]
        stop = multiprocessing.RawValue("b", False)
        jobs = [(write_until_the_fault, Writer(tmp_path, 1500, f"{seed}a", log), fault, random.Random(seed))]
        if second_capacity:
            jobs.append((write_until_told, Writer(tmp_path, second_capacity, f"{seed}b", log), stop))
        victim, *others = [multiprocessing.Process(target=job, args=rest, daemon=True) for job, *rest in jobs]
        for process in (*others, victim):
            process.start()
        victim.join(60)
        stop.value = True
        for process in others:
            process.join(60)
            assert process.exitcode == 0, seed
        assert victim.exitcode == (-signal.SIGKILL if fault == "kill" else 0), seed

        while received.poll():
            manifest, *saved = received.recv()
            assert manifest not in acknowledged, seed
            acknowledged[manifest] = tuple(saved)
        contents = checked_contents(tmp_path)
        for manifest, (capacity, name) in acknowledged.items():
            newer = sum(other > manifest and graph == capacity for other, (graph, _) in contents.items())
            assert contents.get(manifest) == (capacity, name) or (manifest not in contents and newer >= KEEP), seed
        counts[fault, "two writers" if others else "one writer"] += 1
        counts["left a draft"] += bool(strays(tmp_path))
        counts["left a checkpoint that was not acknowledged"] += max(contents) not in acknowledged

    print(dict(counts), len(acknowledged), "acknowledged")
    assert counts["left a draft"]
    Writer(tmp_path, 1500, "last", log).save()
    assert (len(checked_contents(tmp_path)), strays(tmp_path)) == (2 * KEEP, set())
