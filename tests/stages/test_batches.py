"""Batches: waiting for the buffer, and items of `(updates, batch)`."""

import gc
import multiprocessing
import signal
import threading

import pytest
import torch

import fastrl_buffers as fb


class Watched(fb.ReplayBuffer):
    """A buffer that tells when somebody has found it unable to sample."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.refused = threading.Event()

    def can_sample(self, batch_size):
        able = super().can_sample(batch_size)
        if not able:
            self.refused.set()
        return able


def once_waiting(buffer, action):
    thread = threading.Thread(target=lambda: (buffer.refused.wait(), action()))
    thread.start()
    return thread


def interrupt_the_wait(buffer, pipe):
    main = threading.get_ident()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        once_waiting(buffer, lambda: signal.pthread_kill(main, signal.SIGINT))
        next(pipe)


def test_it_raises_or_times_out():
    buffer = fb.ReplayBuffer(9)
    with pytest.raises(ValueError, match="empty"):
        next(fb.Batches(buffer, 2))
    for seconds in (0, 0.02):
        with pytest.raises(TimeoutError, match=f"wait={seconds} seconds"):
            next(fb.Batches(buffer, (3, 2), wait=seconds))
    for name, value in (("wait", -1), ("wait", "yes"), ("batch_size", (1, 2, 3)), ("batch_size", (0, 2))):
        with pytest.raises((TypeError, ValueError), match=name):
            fb.Batches(buffer, **{"batch_size": 2, name: value})


def test_it_waits_for_another_process(tmp_path):
    def add_one_by_one():
        with fb.ReplayBuffer.attach(tmp_path) as twin:
            go.wait()
            for x in range(4):
                twin.add_one(x=x)

    context = multiprocessing.get_context("fork")
    with Watched(9, sampler=fb.Uniform(replacement=False), memmap_dir=tmp_path) as buffer:
        go = buffer.refused = context.Event()
        actor = context.Process(target=add_one_by_one)
        actor.start()
        assert next(fb.Batches(buffer, (2, 4), wait=True))["x"].sort().values.tolist() == [[0, 1, 2, 3]] * 2
        actor.join()


@pytest.mark.parametrize("prefetches", [0, 1, 2])
def test_ctrl_c_and_close_end_the_wait(prefetches):
    buffer, threads = Watched(9), set(threading.enumerate())
    pipe = fb.Batches(buffer, 2, wait=True)
    for _ in range(prefetches):
        pipe = fb.Prefetch(pipe)
    interrupt_the_wait(buffer, pipe)
    buffer.refused.clear()
    closer = once_waiting(buffer, pipe.close)
    with pytest.raises(RuntimeError, match="closed"):
        next(pipe)
    closer.join()
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "Prefetch"]


@pytest.mark.parametrize("prefetches", [1, 2])
def test_a_waiting_prefetch_is_saved_loaded_and_reset(tmp_path, prefetches):
    buffer = Watched(9)
    pipe = fb.Batches(buffer, 2, wait=True)
    for _ in range(prefetches):
        pipe = fb.Prefetch(pipe)
    with pipe:
        for call in (lambda: fb.save(pipe, tmp_path), lambda: fb.load(pipe, tmp_path), pipe.reset):
            buffer.refused.clear()
            interrupt_the_wait(buffer, pipe)
            call()
        buffer.add_one(x=7)
        assert next(pipe)["x"].tolist() == [7, 7]


def test_a_waiting_prefetch_that_is_dropped_ends_its_thread():
    buffer, threads = Watched(9), set(threading.enumerate())
    interrupt_the_wait(buffer, fb.Prefetch(fb.Batches(buffer, 2, wait=True)))
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "Prefetch"]


def filled(unit):
    """Each image has one lit pixel, in its middle."""
    buffer = fb.ReplayBuffer(40, sampler=fb.Prioritized(alpha=1, eps=0), unit=unit, seed=0)
    images, steps = torch.zeros(40, 1, 9, 9), torch.arange(40)
    images[:, 0, 4, 4] = 1
    flags = {"terminated": steps % 10 == 9, "truncated": steps < 0}
    buffer.add({"obs": images, "next_obs": images, "reward": steps.float(), "note": [*map(str, range(40))], **flags})
    return buffer


@pytest.mark.parametrize("unit", [None, fb.NStep(2, 0.9), fb.Sequences(3), fb.Episodes()], ids=repr)
def test_updates_of_a_mixer_are_shifted_prefetched_and_saved(tmp_path, unit):
    def build():
        mixer = fb.Mixer([filled(unit), filled(unit)], [1, 1])
        return mixer, fb.Prefetch(fb.RandomShift(fb.Batches(mixer, (3, 16)), ["obs"], layout="CHW", seed=0))

    (mixer, pipe), (_, resumed) = build(), build()
    with pipe, resumed:
        item = next(pipe)
        fb.save(pipe, tmp_path)
        fb.load(resumed, tmp_path)
        for _ in range(4):
            assert (next(pipe).exclude("note") == next(resumed).exclude("note")).all()

    assert item.shape[:2] == item["weight"].shape[:2] == (3, 16)
    starts = item if item.ndim == 2 else item[:, :, 0]
    assert starts["source"].tolist() == [[0] * 8 + [1] * 8] * 3
    assert starts["note"].tolist() == mixer.read(starts["index"])["note"].tolist()
    lit = item["obs"].flatten(-3).argmax(-1).view(3, 16, -1)
    assert all(len(batch.unique()) > 8 for batch in lit)
    assert (lit == lit[..., :1])[item.get("mask", torch.ones(3, 16) > 0).view(3, 16, -1)].all()
    errors = -starts["index"].float()
    mixer.update_priority(item["index"], errors)
    assert torch.equal(mixer.priorities(starts["index"]), errors.double())


def test_the_shape_is_part_of_a_checkpoint(tmp_path):
    batches = fb.Batches(filled(None), (3, 4))
    fb.save(batches, tmp_path)
    with pytest.raises(ValueError, match="batch_size"):
        fb.load(fb.Batches(filled(None), 12), tmp_path)
    batches.batch_size = [2, 5]
    fb.save(batches, tmp_path)
    fb.load(resumed := fb.Batches(filled(None), (3, 4)), tmp_path)
    assert next(resumed).shape == (2, 5)


def test_it_does_not_wait_for_a_batch_that_can_never_fit():
    buffer = fb.ReplayBuffer(3, sampler=fb.Uniform(replacement=False))
    with pytest.raises(ValueError, match="batch_size=4 distinct rows never fit"):
        next(fb.Batches(buffer, (2, 4), wait=5))
