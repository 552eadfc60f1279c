"""WriteLeRobot: each episode reaches the disk, beside the loop."""

import copy
import errno
import json
import multiprocessing
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from itertools import islice

import pytest
import torch
from hypothesis import given, settings

import fastrl_buffers as fb
from fastrl_buffers.datasets.draft import turn_to_write
from tests.support import reference
from tests.support.datasets import assert_same, copy_of, samples, tagged, tags_in, varied
from tests.support.graphs import FLAT
from tests.support.killed_robot import LENGTH, TaggedRobot, kill_at_random, robot_steps
from tests.support.streams import episode, ragged, sizes, to_items, to_rows

KEYS = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "step_id")


def recorded(path, steps=None, **options):
    return fb.WriteLeRobot(steps or robot_steps(), path, **{"fps": 10, "task": "Go."} | options)


def take(pipe, count):
    return list(islice(pipe, count))


def tags(path):
    return tags_in(fb.read_lerobot, path)


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("size", [1, 7])
def test_the_steps_are_passed_on_and_read_back_without_loss(video, size, tmp_path):
    stage = recorded(tmp_path / "live", varied().split(size), video=video)
    assert_same(stage, varied())
    assert stage.saved == 3
    assert_same(fb.read_lerobot(tmp_path / "live"), varied())

    at_once = fb.write_lerobot(varied(), tmp_path / "at once", 10, "Go.", video=video)
    found, wanted = (json.loads((path / "meta/stats.json").read_text()) for path in (tmp_path / "live", at_once))
    for name, stats in found.items():
        moments = [
            [torch.tensor(each[moment]).double() for moment in ("mean", "std")] for each in (stats, wanted[name])
        ]
        torch.testing.assert_close(*moments, equal_nan=True, rtol=1e-3, atol=1e-3)
    assert found.keys() == wanted.keys()


@settings(max_examples=15)
@given(ragged(), sizes)
def test_ragged_lanes_are_sorted_into_episodes(rows, sizes):
    def as_episodes(rows):
        return sorted([[row[key] for key in KEYS] for row in run] for run in reference.runs(rows))

    with tempfile.TemporaryDirectory() as folder:
        assert to_rows(recorded(folder, to_items(rows, sizes))) == to_rows(to_items(rows, sizes))
        assert as_episodes(to_rows(fb.read_lerobot(folder))) == as_episodes(rows)


def test_an_episode_is_saved_before_the_robot_is_reset_and_the_last_one_by_close(tmp_path):
    robot = TaggedRobot()
    with fb.WriteLeRobot(robot_steps(robot, rate=1000), tmp_path / "set", task="Go.") as stage:
        take(stage, LENGTH)
        while not stage.saved:  # No further call is needed.
            time.sleep(0.001)
        assert (tags(tmp_path / "set"), robot.tag) == ([1], 1)
        take(stage, 2)
        stage.flush()
        assert stage.saved == 1
    reader = fb.read_lerobot(tmp_path / "set")
    assert (stage.saved, reader.rows, reader.fps) == (2, LENGTH + 2, 1000)
    assert not list(reader)[1]["truncated"].any()


def test_a_folder_that_is_deleted_in_mid_episode_is_made_again(tmp_path):
    with recorded(tmp_path / "run/set") as stage:
        (tmp_path / "run").rmdir()
        next(stage)
        stage.flush()
    assert tags(tmp_path / "run/set") == [1]


def test_partial_episodes_can_be_left_out(tmp_path):
    list(recorded(tmp_path, robot_steps(max_steps=2 * LENGTH + 1), partial=False))
    assert tags(tmp_path) == [1, 2]


def test_a_jump_within_an_episode_cuts_it_or_raises_and_the_episodes_before_are_kept(tmp_path):
    rows = episode([1] * 2, "terminated") + [row | {"episode_id": 1} for row in episode([1] * 4, "terminated")]
    rows[3]["next_obs"] = 99.0
    list(recorded(tmp_path / "cut", to_items(rows)))
    assert [len(item) for item in fb.read_lerobot(tmp_path / "cut")] == [2, 2, 2]
    stage = recorded(tmp_path / "whole", to_items(rows), partial=False)
    with pytest.raises(ValueError, match="pass partial=True"), stage:
        list(stage)
    assert fb.read_lerobot(tmp_path / "whole").rows == 2


def test_what_the_loop_does_to_an_item_is_not_recorded(tmp_path):
    for item in recorded(tmp_path, robot_steps(max_steps=2 * LENGTH)):
        item.apply_(torch.zeros_like)
    assert tags(tmp_path) == [1, 2]


def break_out(path):
    for item in recorded(path):
        if item["action"] == 3:
            break


def test_a_loop_that_breaks_loses_nothing(tmp_path):
    break_out(tmp_path)
    assert fb.read_lerobot(tmp_path).rows == 2 * LENGTH + 1


@pytest.mark.long
def test_a_script_that_raises_loses_nothing(tmp_path):
    script = f"""
from tests.datasets.test_write_stage import *
stage = recorded({str(tmp_path)!r})
take(stage, 2 * LENGTH + 1)
raise KeyError("the robot fell over")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("KeyError: 'the robot fell over'\n")
    assert fb.read_lerobot(tmp_path).rows == 2 * LENGTH + 1


def in_a_fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_a_fork_or_a_copy_does_not_write_the_originals_episode(tmp_path):
    with recorded(tmp_path) as stage:
        take(stage, LENGTH + 2)
        stage.flush()
        in_a_fork(stage.close)
        copy.copy(stage).flush()
        assert tags(tmp_path) == [1]
    assert tags(tmp_path) == [1, 2]


def test_a_full_queue_slows_the_loop_and_drops_nothing(tmp_path):
    steps = robot_steps(max_steps=20 * LENGTH)
    stage = recorded(tmp_path, steps, max_queued_bytes=30_000)
    loop = threading.Thread(target=list, args=[stage])
    with turn_to_write(tmp_path.resolve()):  # As another writer would.
        loop.start()
        while stage._thread is None or stage._thread.queued_bytes <= 30_000 or steps.steps < LENGTH:
            time.sleep(0.001)
        loop.join(0.2)
        assert steps.steps < 4 * LENGTH
    loop.join()
    assert tags(tmp_path) == [*range(1, 21)]


def fill_the_disk_and_make_room(path):
    steps = robot_steps()
    stage = recorded(path, steps)
    take(stage, LENGTH)
    stage.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match=r"was not written .* make room"):
        list(stage)
    taken = steps.steps
    for call in (stage.__next__, stage.flush):
        with pytest.raises(OSError, match="was not written"):
            call()
    assert (steps.steps, stage.saved, tags(path)) == (taken, 1, [1])

    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    take(stage, LENGTH - taken % LENGTH)
    stage.close()
    assert [len(item) for item in fb.read_lerobot(path)] == [LENGTH] * stage.saved
    assert tags(path) == [*range(1, steps.steps // LENGTH + 1)]


def test_episodes_that_could_not_be_written_wait_until_there_is_room(tmp_path):
    in_a_fork(fill_the_disk_and_make_room, tmp_path)


def record_until_the_disk_is_nearly_full(path):
    def noise(item):
        frames = torch.stack([torch.randint(256, (64, 64, 3), generator=torch.manual_seed(n)) for n in numbers(item)])
        return {"obs": frames[:1].byte(), "next_obs": frames[1:].byte()}

    def numbers(item):
        return [100 * int(item["action"]) + int(item["step_id"]) + later for later in (0, 1)]

    steps = robot_steps()
    stage = recorded(path, steps.map(noise), max_queued_bytes=1)
    with pytest.raises(OSError, match=r"is nearly full, .* make room") as caught, stage:
        list(stage)
    assert caught.value.errno == errno.ENOSPC
    assert fb.read_lerobot(path).rows == steps.steps > 5 * LENGTH


@pytest.mark.long
def test_a_disk_that_fills_is_reported_while_all_steps_still_fit(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=3m tmpfs {tmp_path} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    script = f"from {__name__} import *; record_until_the_disk_is_nearly_full({str(tmp_path / 'set')!r})"
    subprocess.run([*mount, sys.executable, "-c", script], check=True)


def test_the_task_is_that_of_the_moment_and_a_step_waits_if_its_function_raises(tmp_path):
    texts = iter(["a", None, "b"])
    with recorded(tmp_path, task="first") as stage:
        take(stage, LENGTH - 2)
        stage.task = lambda row: next(texts)
        next(stage)
        with pytest.raises(TypeError, match="task must return a string"):
            next(stage)
        assert next(stage)["terminated"]
    (item,) = fb.read_lerobot(tmp_path, keys=["obs", "task"])
    assert item["task"].tolist() == ["first"] * (LENGTH - 2) + ["a", "b"]


def test_a_readers_tasks_and_fps_are_kept(tmp_path):
    fb.write_lerobot(tagged(1, 2), tmp_path / "old", 25, lambda row: f"task {row['action']:.0f}")
    list(fb.WriteLeRobot(fb.read_lerobot(tmp_path / "old", [1]), tmp_path / "new"))
    reader = fb.read_lerobot(tmp_path / "new")
    assert (reader.tasks, reader.fps) == ({0: "task 2"}, 25)


@pytest.mark.parametrize("video", [False, True, "h264", "av1"])
def test_it_appends_in_the_datasets_own_form_and_takes_turns_with_another(video, tmp_path):
    fb.write_lerobot(tagged(40), tmp_path, 10, "Go.", video=video)
    stages = [recorded(tmp_path, tagged(*own)[0].split(1)) for own in ((10, 20), (110, 120))]
    list(fb.Interleave(stages))
    items = list(fb.read_lerobot(tmp_path))
    assert sorted(int(item["action"][0]) for item in items) == [10, 20, 40, 110, 120]
    assert all((item["obs"] - item["action"].view(-1, 1, 1, 1)).abs().max() <= 3 for item in items)
    assert (tmp_path / "videos").exists() == bool(video)


def test_another_writer_that_began_the_dataset_in_another_form_costs_no_episode(tmp_path):
    stage = recorded(tmp_path / "set", tagged(1))
    fb.write_lerobot(tagged(9), tmp_path / "set", 10, "Go.", video=False)
    with pytest.raises(ValueError, match="another writer has made"):
        list(stage)
    (tmp_path / "set").rename(tmp_path / "other")
    stage.flush()
    assert tags(tmp_path / "set") == [1]


@samples
def test_it_appends_to_another_programs_dataset(tmp_path):
    root = copy_of("lerobot/v3.0_mixed", tmp_path)
    before = list(fb.read_lerobot(root))
    list(fb.WriteLeRobot(before[:1], root, task="again"))
    *_, added = fb.read_lerobot(root)
    assert torch.equal(added["action"], before[0]["action"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fps": 20}, ValueError, "fps is 20, but the dataset"),
        ({"video": "vp9"}, ValueError, "video must be"),
        ({"task": 3}, TypeError, "task must be a string"),
        ({"max_queued_bytes": 0}, ValueError, "max_queued_bytes"),
        ({"steps": fb.StepMerger(robot_steps())}, ValueError, "before the StepMerger"),
    ],
)
def test_bad_arguments_raise_before_the_robot_moves(options, error, message, tmp_path):
    fb.write_lerobot(tagged(1), tmp_path, 10, "Go.")
    with pytest.raises(error, match=message):
        recorded(tmp_path, **options)


def test_steps_that_an_append_would_refuse_raise_at_the_first(tmp_path):
    with pytest.raises(TypeError, match="fps must be given"):
        recorded(tmp_path, fps=None)
    with pytest.raises(TypeError, match="task must be given"):
        next(recorded(tmp_path, task=None))
    with pytest.raises(ValueError, match="lone surrogate"):
        next(recorded(tmp_path, task="\ud800"))
    fb.write_lerobot(tagged(1), tmp_path, 10, "Go.")
    with pytest.raises(ValueError, match="but the dataset at"):
        next(recorded(tmp_path, fb.GymStepper("CartPole-v1")))
    assert tags(tmp_path) == [1]


def test_the_episodes_that_ended_before_a_checkpoint_are_on_the_disk(tmp_path):
    with recorded(tmp_path / "set") as stage:
        take(stage, 2 * LENGTH + 1)
        fb.save(stage, tmp_path / "run")
        assert tags(tmp_path / "set") == [1, 2]
        fb.load(stage, tmp_path / "run")
        take(stage, LENGTH)
    assert (tags(tmp_path / "set"), stage.saved) == ([1, 2, 3, 4], 4)
    with pytest.raises(RuntimeError, match="which of a reader's rows a WriteLeRobot has written"):
        fb.save(recorded(tmp_path / "copy", fb.read_arrays(FLAT)), tmp_path / "other run")


def flush_in_a_signal_handler(path):
    def flush(*_):
        stage.flush()
        calls.append(signal.setitimer(signal.ITIMER_REAL, 3e-4 if len(calls) < 200 else 0))

    stage, calls = recorded(path, fb.GymStepper("Pendulum-v1")), []
    next(stage)
    signal.signal(signal.SIGALRM, flush)
    flush()
    while len(calls) <= 200:
        next(stage)
    stage.close()
    assert fb.read_lerobot(path).rows == stage.source.steps


def test_a_signal_handler_may_flush(tmp_path):
    in_a_fork(flush_in_a_signal_handler, tmp_path)


def test_a_child_process_that_never_closes_it_loses_nothing(tmp_path):
    kept = []
    in_a_fork(lambda: kept.append(recorded(tmp_path)) or take(kept[0], LENGTH + 2))
    assert fb.read_lerobot(tmp_path).rows == LENGTH + 2


def test_its_thread_ends_with_the_stream_which_may_then_go_on(tmp_path):
    before, steps = set(threading.enumerate()), robot_steps(max_steps=LENGTH)
    stage = recorded(tmp_path, steps, task=None)
    with pytest.raises(TypeError, match="task must be given"):
        next(stage)
    stage.task = "Go."
    assert len(list(stage)) == LENGTH
    steps.max_steps = 2 * LENGTH
    list(stage)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert (stage.saved, fb.read_lerobot(tmp_path).rows) == (2, 2 * LENGTH)


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1])
def test_kills_of_the_actor_and_of_the_learner_lose_and_repeat_nothing(seed, tmp_path):
    episodes, _ = kill_at_random(tmp_path, 8, seed)
    assert episodes > 0
