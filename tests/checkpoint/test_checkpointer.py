"""When a Checkpointer saves, and what. test_preemption.py has its signals, and test_runs.py other runs."""

from itertools import islice

import pytest

import fastrl_buffers as fb
from tests.support.graphs import GRAPHS, off_policy, same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_checkpointer_saves_every_so_many_steps_and_keeps_the_last(tmp_path):
    def build():
        return fb.Checkpointer(
            graph := off_policy(), tmp_path, every=20, keep=3, extra=lambda: [graph.count, len(outputs)]
        )

    pipe, outputs = build(), []
    assert pipe.resume() is None
    for output in pipe:
        outputs.append(output)
    files = sorted(tmp_path.glob("*.json"))
    assert [file.name for file in files] == [f"checkpoint-00000{i}.json" for i in (2, 3, 4)]
    for file, least in zip(files, (40, 60, 70)):
        count, done = fb.load(graph := off_policy(), file)
        assert count == done
        assert least <= graph.find(fb.GymStepper).steps <= least + 2
        same(graph, outputs[done:])
    files[2].unlink()
    pipe = build()
    done = pipe.resume()[0]
    same([next(pipe)], [outputs[done]])
    assert len(list(tmp_path.glob("*.json"))) == 2


def test_without_a_stepper_a_checkpointer_counts_items_and_saves_the_buffers_in_also(tmp_path):
    other = fb.ReplayBuffer(99)
    for i, _ in enumerate(islice(fb.Checkpointer(GRAPHS["batches"](), tmp_path, every=4, also=[other]), 11)):
        other.add({"i": [i]})
    assert fb.open_buffer(tmp_path, 1)[:]["i"].tolist() == list(range(8))
