"""A buffer is whole for whoever comes next: after a kill, in a signal handler, in a copy and in a fork."""

import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.kernels.frame_log import PAGE_BYTES
from tests.support.grid import HOSTS, SAMPLERS, UNITS, new_buffer
from tests.support.interrupts import interrupted
from tests.support.ragged import plain, text_of, units_of
from tests.support.streams import to_rows

fork = multiprocessing.get_context("fork")
CAPACITY, WIDTH = 120, 600
# Every unit under the sampler with the most state, and every sampler without a unit and with one.
PAIRS = {*itertools.product(["prioritized"], UNITS), *itertools.product(SAMPLERS, ["rows", "ends"])}
grid = pytest.mark.parametrize(("sampler", "unit"), sorted(PAIRS))


def observed(tag):
    stack = (tag[..., None] + torch.arange(3)).float()[..., None, None].expand(*tag.shape, 3, 2, WIDTH)
    return {"stack": stack, "achieved_goal": tag[..., None].float(), "desired_goal": torch.zeros(*tag.shape, 1)}


def steps(lane, start, count):
    """Episodes of 7 steps. All of a row follows from its `tag`, but for `note` and `echo`, which `update` changes."""
    time = torch.arange(start, start + count)
    tag, note = lane * 10_000 + time % 9_999, torch.zeros(count, 4 * WIDTH)
    ids = {"env_id": torch.full([count], lane), "episode_id": time // 7, "step_id": time % 7}
    flags = {"terminated": time % 7 == 6, "truncated": time < 0}
    own = {"tag": tag, "action": tag, "obs": observed(tag), "next_obs": observed(tag + 1), "reward": tag.float()}
    return own | ids | flags | {"note": note, "echo": note}


def ragged_steps(lane, start, count):
    """Those steps, with entries that follow from the `tag` too, and the text `said`, which follows from the `note`."""
    rows = steps(lane, start, count)
    for key, tags in (("obs", rows["tag"].tolist()), ("next_obs", (rows["tag"] + 1).tolist())):
        rows[key] |= {"units": fb.Ragged([*map(units_of, tags)]), "task": [*map(text_of, tags)]}
    return rows | {"said": [text_of(0)] * count}


def assert_entries_whole(rows):
    for key, tags in (("obs", rows["tag"]), ("next_obs", rows["tag"] + 1)):
        tags = tags.reshape(-1).tolist()
        entries = rows[key, "units"].reshape(-1).tolist()
        assert all(np.array_equal(entry, units_of(tag)) for entry, tag in zip(entries, tags, strict=True))
        assert plain(rows[key, "task"]) == [*map(text_of, tags)]
    assert plain(rows["said"]) == [*map(text_of, rows["note"][..., 0].reshape(-1).long().tolist())]


def steps_for(buffer):
    """The function that makes steps like those that the buffer has had."""
    layout = buffer._fb_internals.layout()
    return ragged_steps if layout and layout.ragged_keys else steps


def work(buffer, lane, rounds=None):
    """Every verb that changes a buffer, with adds of up to more than it holds."""
    start, make_steps = 0, steps_for(buffer)
    for turn, count in itertools.islice(enumerate(itertools.cycle([50, 3, 100, 1, 130])), rounds):
        buffer.add(make_steps(lane, start, count), torch.rand(count) + 1 if turn % 2 else None)
        start += count
        if buffer.can_sample(4):
            buffer.update_priority(buffer.sample(4)["index"], torch.rand(4) + 1)
        note = torch.full((50, 4 * WIDTH), float(turn))
        values = {"note": note, "echo": note} | ({"said": [text_of(turn)] * 50} if make_steps is ragged_steps else {})
        buffer.update(torch.arange(50) + buffer._fb_internals.counters.written - 50, values)
        if turn % 9 == 8:
            buffer.clear()


def assert_whole(buffer, unit):
    """The rows are not torn, and samples are made of just those sequences that the reference finds among them."""
    rows, oldest = buffer[:], buffer._fb_internals.counters.written - len(buffer)
    for key, tag in (("obs", rows["tag"]), ("next_obs", rows["tag"] + 1)):
        assert all(torch.equal(rows[key, name], leaf) for name, leaf in observed(tag).items())
    assert (rows["note"] == rows["echo"][:, -1:]).all()
    assert (rows["echo"] == rows["note"][:, :1]).all()
    if steps_for(buffer) is ragged_steps:
        assert_entries_whole(rows)

    listed = to_rows([rows.select("env_id", "episode_id", "step_id", "terminated", "truncated")]) if len(rows) else []
    starts = UNITS[unit][1]([row | {"index": oldest + i} for i, row in enumerate(listed)])
    assert buffer.can_sample(1) == bool(starts)
    if not starts:
        return
    if not getattr(buffer.sampler, "replacement", True):
        assert buffer.can_sample(len(starts))
        assert not buffer.can_sample(len(starts) + 1)
    batch = buffer.sample(min(len(starts), 40))
    if isinstance(buffer.unit, fb.NStep | fb.Offsets):
        ends = {after[0]["index"]: after[-1]["index"] for _, after in starts}
        last = torch.tensor([ends[start] for start in batch["index"].tolist()])
        if isinstance(buffer.unit, fb.NStep):
            assert torch.equal(batch["next_obs", "stack"], rows["next_obs", "stack"][last - oldest])
        else:
            assert torch.equal(batch["action"][:, -1], rows["action"][last - oldest])
        return
    batch = batch if batch.ndim == 2 else batch[:, None].set("mask", torch.ones(len(batch), 1, dtype=torch.bool))
    expected = [[row["index"] for row in before + after] for before, after in starts]
    assert all(index[mask].tolist() in expected for index, mask in zip(batch["index"], batch["mask"]))
    assert ((batch["weight"] > 0) & (batch["weight"] <= 1)).all()
    for key in ("tag", "note", ("obs", "stack"), ("next_obs", "stack")):
        assert torch.equal(batch[key], rows[key][batch["index"] - oldest])
    if steps_for(buffer) is ragged_steps:
        assert_entries_whole(batch)


@contextmanager
def full_buffer(storage, sampler, unit, is_ragged=False):
    with new_buffer(storage, CAPACITY, sampler=SAMPLERS[sampler], unit=UNITS[unit][0]) as buffer:
        if is_ragged:
            buffer.add(ragged_steps(98, 0, 7))
        work(buffer, 0, rounds=5)  # It also compiles the kernels, so that no fork has to.
        yield buffer


def kill_a_writer(buffer, lane, seconds):
    ours, theirs = fork.Pipe()
    writer = fork.Process(target=lambda: (theirs.send(None), work(buffer, lane)))
    writer.start()
    ours.recv()
    time.sleep(seconds)
    writer.kill()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL


@pytest.mark.long
@grid
@pytest.mark.parametrize("storage", ["memmap", "memmap-pooled", "memmap-compressed"])
def test_only_whole_held_rows_survive_a_kill_at_a_random_point(storage, sampler, unit):
    rng = random.Random(storage + sampler + unit)
    with full_buffer(storage, sampler, unit) as buffer:
        for lane in range(1, 10):
            kill_a_writer(buffer, lane, rng.uniform(0, 0.04))
            assert_whole(buffer, unit)


@pytest.mark.long
def test_only_whole_entries_survive_a_kill_at_a_random_point():
    """It goes on until ten kills have come in the middle of a change."""
    rng, unsettled = random.Random(0), 0
    with full_buffer("memmap", "prioritized", "sequences", is_ragged=True) as buffer:
        for attempt in range(300):
            kill_a_writer(buffer, attempt % 9 + 1, rng.uniform(0, 0.06))
            unsettled += bool(buffer._fb_internals.counters.dirty)
            assert_whole(buffer, "sequences")
            if unsettled == 10:
                break
        assert unsettled == 10
        assert_entries_are_freed(buffer)


def assert_entries_are_freed(buffer):
    """Once empty entries have replaced all others, a log has no more than the pages that they lie in."""
    rows = ragged_steps(97, 0, CAPACITY)
    for key in ("obs", "next_obs"):
        rows[key] |= {"units": fb.Ragged([[]] * CAPACITY), "task": [""] * CAPACITY}
    buffer.add(rows)
    assert max(buffer._fb_internals._ring.table.bytes_of_entries().values()) <= 3 * PAGE_BYTES


@contextmanager
def on_alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda number, frame: handler())
    gc.disable()  # A collector's callback would eat an exception.
    try:
        yield partial(signal.setitimer, signal.ITIMER_REAL)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()


def use_from_a_handler(buffer, unit, folder, copies):
    assert_whole(buffer, unit)
    fb.save(buffer, folder)
    copies.append(copy.deepcopy(buffer))
    buffer.add(steps_for(buffer)(99, 0, 7))


def assert_survived(buffer, unit, folder, copies):
    parts = {"sampler": buffer.sampler, "unit": buffer.unit}
    for each in (buffer, *copies, *[fb.open_buffer(folder, **parts)] * bool(copies)):
        assert_whole(each, unit)
    work(buffer, 50, rounds=3)
    assert_whole(buffer, unit)


@pytest.mark.long
@grid
@pytest.mark.parametrize("storage", HOSTS)
def test_a_buffer_stays_whole_through_signals_at_random_points(storage, sampler, unit, tmp_path):
    survive_signals(storage, sampler, unit, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("storage", ["ram", "memmap-compressed"])
def test_entries_stay_whole_through_signals_at_random_points(storage, tmp_path):
    survive_signals(storage, "prioritized", "sequences", tmp_path, is_ragged=True)


def survive_signals(storage, sampler, unit, tmp_path, is_ragged=False):
    """The handler uses the buffer, raises KeyboardInterrupt, or does both."""
    rng = random.Random(storage + sampler + unit)
    with full_buffer(storage, sampler, unit, is_ragged) as buffer:
        for lane, (uses, raises) in enumerate([(True, False), (False, True), (True, True)] * 2, 1):
            copies = []

            def handler(uses=uses, raises=raises, copies=copies):
                if uses:
                    use_from_a_handler(buffer, unit, tmp_path, copies)
                if raises:
                    raise KeyboardInterrupt

            with on_alarm(handler) as set_alarm, suppress(KeyboardInterrupt):
                set_alarm(rng.uniform(1e-4, 0.01))
                while not copies:
                    work(buffer, lane, rounds=10 if raises else 5)
            assert_survived(buffer, unit, tmp_path, copies)


def at_each_line(call, then):
    """Calls `then()` before each line of the package that `call` runs, as a signal's handler could be."""

    def trace(frame, event, argument):
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            then()
        return trace if "fastrl_buffers" + os.sep in frame.f_code.co_filename else None

    seen = set()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return len(seen)


@pytest.mark.long
@pytest.mark.parametrize(
    "storage", ["ram-pooled", pytest.param("memmap-pooled", marks=pytest.mark.long), "ram-compressed"]
)
def test_a_save_at_any_line_of_an_add_is_whole_and_harms_nothing(storage, tmp_path):
    def save_and_check():
        fb.save(buffer, tmp_path)
        assert_whole(fb.open_buffer(tmp_path), "sequences")

    with new_buffer(storage, 12, sampler=SAMPLERS["prioritized"], unit=UNITS["sequences"][0]) as buffer:
        buffer.add(steps(0, 0, 12))
        assert at_each_line(partial(buffer.add, steps(1, 0, 5), torch.ones(5)), save_and_check) > 100
        for start in range(5, 40, 5):
            buffer.add(steps(1, start, 5))
            assert_whole(buffer, "sequences")


def test_a_change_from_a_handler_is_made_once_the_interrupted_call_is_done():
    buffer, reused, numbers = (
        fb.ReplayBuffer(1000, sampler=fb.Prioritized(), optimize_memory=True),
        torch.zeros(1, 8),
        itertools.count(1),
    )

    def add():
        reused[:] = next(numbers)
        buffer.add({"obs": reused, "next_obs": reused})

    buffer.add({"obs": reused, "next_obs": reused})
    lines = at_each_line(partial(buffer.add, {"obs": -torch.ones(1, 8), "next_obs": -torch.ones(1, 8)}), add)
    assert sorted(buffer[:]["next_obs"][:, 0].tolist()) == list(range(-1, lines + 1))


def test_a_save_or_load_that_would_hang_in_a_handler_is_an_error(tmp_path):
    buffer, outcomes = fb.ReplayBuffer(10), set()
    buffer.add({"x": [1, 2]})
    fb.save(buffer, tmp_path)

    def attempt(verb):
        try:
            verb(buffer, tmp_path)
            outcomes.add("done")
        except RuntimeError as error:
            outcomes.add("refused" if "save_on" in str(error) else error)

    for outer, inner in ((fb.save, fb.save), (fb.save, fb.load), (fb.load, fb.save), (None, fb.load)):
        outcomes.clear()
        at_each_line(partial(outer, buffer, tmp_path) if outer else partial(buffer.sample, 1), partial(attempt, inner))
        assert outcomes == {"done", "refused"}
    assert fb.open_buffer(tmp_path)[:]["x"].tolist() == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize("storage", ["tensors", "memmap"])
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_an_interrupt_at_any_line_tears_no_row(storage, sampler):
    for line in itertools.count():
        with new_buffer(storage, 60, sampler=SAMPLERS[sampler]) as buffer:
            buffer.add(steps(0, 0, 60))
            note = torch.ones(50, 4 * WIDTH)
            if not interrupted(partial(buffer.update, torch.arange(50), {"note": note, "echo": note}), line):
                break
            assert_whole(buffer, "rows")
    assert line > 50


@pytest.mark.long
@pytest.mark.parametrize(("storage", "verb"), [("ram", "add"), ("memmap", "update")])
def test_an_interrupt_at_any_line_tears_no_entry(storage, verb):
    new, note = ragged_steps(1, 0, 5), torch.full((5, 4 * WIDTH), 3.0)
    values = {"note": note, "echo": note, "said": [text_of(3)] * 5}
    for line in itertools.count():
        with new_buffer(storage, 8) as buffer:
            buffer.add(ragged_steps(0, 0, 8))
            change = partial(buffer.add, new) if verb == "add" else partial(buffer.update, torch.arange(5), values)
            if not interrupted(change, line):
                break
            assert_entries_whole(buffer[:])
            buffer.add(new)
            assert_entries_whole(buffer[:])
    assert line > 50


def test_rows_that_a_killed_add_has_dropped_are_not_sampled(tmp_path):
    buffer, rows = fb.ReplayBuffer(500, sampler=fb.Prioritized(), memmap_dir=tmp_path), steps(0, 0, 500)
    buffer.add(rows)
    buffer.sample(1)
    for _ in range(200):
        writer = fork.Process(target=lambda: [(buffer.add(rows), buffer.sample(1)) for _ in itertools.count()])
        writer.start()
        time.sleep(0.05)
        writer.kill()
        writer.join()
        if len(buffer) < 500:
            break
    assert (len(buffer), buffer.can_sample(1)) == (0, False)
    buffer.add(steps(1, 0, 7))
    assert_whole(buffer, "rows")


def test_an_update_that_a_kill_left_half_written_is_finished(tmp_path, monkeypatch):
    def update_and_die():
        def scatter(table, serials, columns, values):
            if table is not buffer._fb_internals._ring.table.data:
                return whole_scatter(table, serials, columns, values)
            whole_scatter(table, serials, columns[:1], values[:1])
            os.kill(os.getpid(), signal.SIGKILL)

        whole_scatter = fb.kernels.memory.scatter
        monkeypatch.setattr(fb.kernels.memory, "scatter", scatter)
        buffer.update([2, 3], {"a": [7, 8], "b": [7, 8]})

    buffer = fb.ReplayBuffer(5, memmap_dir=tmp_path)
    buffer.add({"a": [0] * 5, "b": [0] * 5, "c": [1] * 5})
    (writer := fork.Process(target=update_and_die)).start()
    writer.join()
    assert [buffer[:][key].tolist() for key in "abc"] == [[0, 0, 7, 8, 0], [0, 0, 7, 8, 0], [1] * 5]


@contextmanager
def beside_a_writer(buffer):
    stop = threading.Event()

    def write():
        while not stop.is_set():
            work(buffer, 1, rounds=5)

    (thread := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.long
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize("storage", ["ram", "ram-pooled", "tensors"])
def test_a_copy_is_a_snapshot_while_a_thread_adds(storage, duplicate):
    with full_buffer(storage, "prioritized", "sequences") as buffer, beside_a_writer(buffer):
        for _ in range(8):
            twin = duplicate(buffer)
            assert_whole(twin, "sequences")
            work(twin, 2, rounds=2)
            assert_whole(twin, "sequences")


def test_a_deep_copy_anneals_its_own_sampler():
    buffer = fb.ReplayBuffer(10, sampler=fb.Prioritized(alpha=1, beta=1, eps=0), seed=0)
    buffer.add({"x": [0, 1]}, error=[1, 2])
    twin = copy.deepcopy(buffer)
    twin.sampler.beta = 0
    assert (twin.sample(50)["weight"].min(), buffer.sample(50)["weight"].min()) == (1, 0.5)


def test_a_fork_gets_a_whole_buffer_while_a_thread_adds():
    with full_buffer("ram-pooled", "prioritized", "sequences") as buffer, beside_a_writer(buffer):
        for _ in range(8):
            child = fork.Process(target=assert_whole, args=(buffer, "sequences"), daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0


def own_and_wait(folder, handles):
    """Its copies are a pickle and a fork. The fork adds a row when it is told to, and says how that went."""
    buffer = fb.ReplayBuffer(10, memmap_dir=folder)
    buffer.add({"x": [1]})
    if os.fork():
        signal.pause()
    handles.send(pickle.dumps(buffer))
    handles.poll(60)
    try:
        buffer.add({"x": [2]})
    except FileNotFoundError as error:
        handles.send(str(error))
    os._exit(0)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_copy_cannot_add_once_its_owner_was_killed(tmp_path, restarted):
    ours, theirs = fork.Pipe()
    (owner := fork.Process(target=own_and_wait, args=(tmp_path, theirs))).start()
    twin, attached = pickle.loads(ours.recv()), fb.ReplayBuffer.attach(tmp_path)
    twin.add({"x": [2]})
    owner.kill()
    os.waitpid(owner.pid, 0)
    with fb.ReplayBuffer(10, memmap_dir=tmp_path if restarted else None):
        ours.send(None)
        assert ours.poll(60)
        assert "gone" in ours.recv()
        for each in (twin, attached):
            with pytest.raises(FileNotFoundError, match="take a copy of the new"):
                each.add({"x": [3]})
    assert twin[:]["x"].tolist() == [1, 2]


def test_what_killed_loads_leave_is_removed(tmp_path):
    def load_and_die():
        fb.checkpoint.buffer_saver.BufferSaver.install = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        fb.load(buffer, tmp_path / "saved")

    buffer = fb.ReplayBuffer(100, memmap_dir=tmp_path / "rows")
    buffer.add(steps(0, 0, 100))
    fb.save(buffer, tmp_path / "saved")
    for _ in range(10):
        (loader := fork.Process(target=load_and_die)).start()
        loader.join()
        assert len(list(tmp_path.glob("rows/*/*/rows"))) == 2
    fb.load(buffer, tmp_path / "saved")
    assert len(list(tmp_path.glob("rows/*/*/rows"))) == 1
    assert_whole(buffer, "rows")
