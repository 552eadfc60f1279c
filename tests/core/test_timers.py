"""The timers' arithmetic is checked on a clock that the test moves."""

import json
import threading

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.core import timers as module
from tests.support.envs import Counting


@pytest.fixture
def wait(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def flat(tree, above=""):
    """(total, count, self) by path."""
    found = {}
    for name, child in tree["children"].items():
        found[above + name] = (child["total"], child["count"], child["self"])
        found |= flat(child, f"{above}{name}/")
    return found


def test_timers_record_a_tree_of_totals_counts_and_self_times(wait, tmp_path):
    @fb.timed("dig")
    def dig(depth):
        """Digs."""
        wait(1)
        return dig(depth - 1) if depth else "gold"

    assert (dig(1), dig.__doc__) == ("gold", "Digs.")
    with fb.Timers() as timers:
        wait(4)
        for _ in range(2):
            with fb.timed("outer"):
                wait(3)
                dig(1)
    dig(0)
    assert flat(timers.to_dict()) == {"outer": (10, 2, 6), "outer/dig": (4, 2, 2), "outer/dig/dig": (2, 2, 2)}
    timers.write_json(tmp_path / "timers.json")
    written = json.loads((tmp_path / "timers.json").read_text("utf-8"))
    children = timers.to_dict()["children"]
    assert written == {"name": "root", "total": 14, "count": 1, "self": 4, "is_parallel": False, "children": children}
    assert str(timers).splitlines()[2].split() == ["outer", "2", "10.000", "6.000", "42.9", "5,000,000"]


def test_exceptions_and_abandoned_scopes_leave_the_tree_right(wait):
    def suspended():
        with fb.timed("generator"):
            yield

    with fb.Timers() as timers:
        with pytest.raises(KeyError), fb.timed("fails"):  # noqa: PT012
            next(held := suspended())
            wait(2)
            raise KeyError
        with fb.timed("after"):
            held.close()
            wait(1)
    assert flat(timers.to_dict()) == {"fails": (2, 1, 0), "fails/generator": (2, 1, 2), "after": (1, 1, 1)}


def test_timers_can_be_started_stopped_and_read_inside_a_scope(wait):
    timers = fb.Timers()
    with fb.timed("before"):
        timers.start()
    with fb.timed("open"):
        wait(2)
        assert flat(timers.to_dict()) == {"open": (2, 1, 2)}
        with fb.Timers() as other:
            wait(5)
    with timers, fb.timed("open"):
        wait(1)
    assert (flat(timers.to_dict()), timers.to_dict()["total"], other.to_dict()["total"]) == ({"open": (3, 2, 3)}, 3, 5)


def test_threads_keep_their_own_nesting_and_are_marked_parallel(wait):
    inside, shared = threading.Barrier(4, lambda: wait(1)), fb.timed("shared")

    def work():
        with shared:
            inside.wait()
            for _ in range(1000):
                with fb.timed("inner"):
                    pass

    with fb.Timers() as timers:
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
    tree = timers.to_dict()
    assert flat(tree) == {
        "shared": (1, 1, 1),
        "shared/inner": (0, 1000, 0),
        "other threads": (3, 3, 0),
        "other threads/shared": (3, 3, 3),
        "other threads/shared/inner": (0, 3000, 0),
    }
    assert (tree["total"], [child["is_parallel"] for child in tree["children"].values()]) == (1, [False, True])


def test_running_timers_time_each_stage_env_and_model_separately(wait):
    class Slow(Counting):
        def reset(self, **options):
            wait(100)
            return super().reset(**options)

        def step(self, action):
            wait(10)
            return super().step(action)

    stepper = fb.GymStepper(Slow, lambda obs: wait(1) or [0], max_steps=4)
    with fb.Timers() as timers:
        list(fb.AdvantageBuffer(fb.Interleave([stepper]), lambda obs: wait(1000) or torch.zeros(len(obs)), size=4))
    found = {path: own for path, (_, _, own) in flat(timers.to_dict()).items() if own}
    below = "AdvantageBuffer/Interleave/GymStepper/"
    expected = {below + "env.reset": 200, below + "env.step": 40, below + "policy": 4}
    assert found == expected | {"AdvantageBuffer/critic": 2000}
