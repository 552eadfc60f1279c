import io
import re
import shutil
import time
from collections import deque

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import fastrl_buffers as fb
from tests.support.datasets import SAMPLES, samples, varied, writers
from tests.support.graphs import GRAPHS, mixed, same
from tests.support.streams import episode, to_item
from tests.support.views import HOSTILE, Page, one_of_each_view


@pytest.mark.parametrize("name", GRAPHS)
def test_showing_a_graph_or_its_buffer_changes_nothing(name):
    def run(show):
        pipe, items = GRAPHS[name](), []
        for _ in range(3):
            for each in (pipe, getattr(getattr(pipe, "source", None), "buffer", None), getattr(pipe, "buffer", None)):
                if show and hasattr(each, "_repr_html_"):
                    assert Page(each).texts
            items += [item] if (item := next(pipe, None)) is not None else []
        return items

    same(run(True), run(False))


def test_a_diagram_has_settings_counts_and_times_from_the_sources_on():
    sources = [fb.GymStepper("CartPole-v1", num_envs=2), fb.GymStepper("CartPole-v1", first_env_id=5)]
    pipe = fb.Minibatcher(fb.Interleave(sources), 7)
    assert "µs" not in Page(pipe).text
    with fb.Timers():
        for _ in range(5):
            next(pipe)
    pattern = r"GymStepper\|num_envs\|2\|steps\|6\|emitted\|3 items\|time\|[1-9].*GymStepper.*→\|Interleave.*size\|7"
    assert re.search(pattern, Page(pipe).text)


def test_a_buffer_shows_keys_bytes_fill_episodes_and_priorities():
    buffer = fb.ReplayBuffer(10, sampler=fb.Prioritized())
    assert "0 of 10 rows" in Page(buffer).text
    steps = to_item(episode([1, 2], "terminated") + episode([3], "truncated", number=1) + episode([4], number=2))
    buffer.add(torch.cat(list(fb.StepMerger([steps]))), [1, 1, 10, 100])
    text = Page(buffer).text
    for part in ("4 of 10 rows", "1 terminated, 1 truncated", "obs|float32 []|16 B", "58 B a row", "rows by priority"):
        assert part in text
    buffer.close()
    assert "closed" in Page(buffer).text
    assert "source 1: 100% of a batch, and 67% once all can be sampled" in Page(mixed().buffer).text


def test_the_viewer_has_each_step_of_one_episode_with_its_frame():
    rows = episode([1, 2], "terminated", lane=4) + episode([5, 6, 7], "truncated", lane=4, number=1) + episode([9])
    steps = to_item(rows)
    steps["pixels"] = (10 * steps["reward"]).byte()[:, None, None, None].expand(-1, 3, 8, 9)
    view = fb.view_episode(list(steps.flip(0).split(2)), 4, 1)
    assert repr(view) == "lane 4, episode_id 1: 3 steps, with the rewards summing to 18"
    page = Page(view)
    frames = page.images("image/png")
    assert [np.asarray(Image.open(io.BytesIO(frame)))[7, 8].tolist() for frame in frames] == [
        [v] * 3 for v in (50, 60, 70)
    ]
    assert "step_id|2|obs|2|action|2|reward|7|truncated|yes" in page.text
    assert "first 1 are shown" in repr(fb.view_episode(fb.fill(steps, fb.ReplayBuffer(9)), max_steps=1))
    assert repr(fb.view_episode([steps[1:], steps])).startswith("lane 4, episode_id 1: 3 steps,")
    assert "a part" in repr(fb.view_episode(steps, 0))
    for options, message in (({"env_id": 1}, "which have 0, 4"), ({"key": "obs"}, "whose images are")):
        with pytest.raises(ValueError, match=message):
            fb.view_episode(steps, **options)
    with pytest.raises(TypeError, match="would advance"):
        fb.view_episode(fb.GymStepper("CartPole-v1"))
    with pytest.raises(TypeError, match=r"mixer\.buffers\[0\]"):
        fb.view_episode(fb.Mixer([fb.fill(steps, fb.ReplayBuffer(9))], [1]))


def test_plots_state_the_mean_return_and_the_variance_explained():
    assert repr(fb.plot_returns([1, {"return": 2.0}, 6], window=2)) == "3 episodes; the last 2 average 4"
    assert repr(fb.plot_returns(deque([np.nan, 1, 3]), window=2)).endswith("average 2")
    assert repr(fb.plot_returns(fb.EpisodeStats([]))) == "0 episodes"
    steps = to_item(episode([2, 4, 8], "terminated") + episode([2, 2], "truncated", lane=1) + episode([1], lane=2))
    steps["value"], steps["value_target"] = torch.tensor([[6.0, 8, 8, 7, 10, 99], [0, 0, 0, 0, 10, 0]])
    assert repr(fb.plot_values(steps, 0.5)).endswith("100% of the variance explained, in 5 rows")
    assert "100%" not in repr(fb.plot_values(steps, 0.9))


def rescaled(values):
    values = np.asarray(values, float)
    return (values - values.min(0)) / np.ptp(values, axis=0)


def assert_spikes_are_drawn(drawn, values):
    """`values` are zero but for a few spikes."""
    assert len(drawn) < 1000
    points = rescaled(np.stack([np.arange(len(values)), values], 1))
    for spike in points[np.flatnonzero(values)]:
        assert np.abs(rescaled(drawn) - spike).max(1).min() < 0.01


def test_a_thinned_chart_keeps_every_spike():
    values = np.zeros(5000)
    values[[1001, 2500, 4001]] = 5, -3, 9
    page = Page(fb.plot_returns(values, window=1))
    assert_spikes_are_drawn(page.drawn(0), values)
    assert_spikes_are_drawn(page.drawn(1), values)
    steps = to_item(episode(values.tolist(), "terminated"))
    assert_spikes_are_drawn(Page(fb.view_episode(steps, max_steps=5000)).drawn(), values)


def test_thinned_dots_keep_a_stray_point_between_two_dense_bands():
    steps = to_item(episode(list(range(6000)), "terminated"))
    steps["value"] = 6000 * (torch.arange(6000.0) % 2)
    steps["value"][3001] = 3000
    drawn = rescaled(Page(fb.plot_values(steps, gamma=0)).drawn())
    assert len(drawn) < 1000
    assert (np.abs(drawn - 0.5).max(1) < 0.01).sum() == 1


def test_one_row_of_a_rare_priority_has_a_bar_that_shows():
    buffer = fb.ReplayBuffer(10_000, sampler=fb.Prioritized())
    buffer.add({"obs": torch.zeros(10_000)}, [1] * 9999 + [1000])
    bars = re.findall(r" ([\d.]+)V([\d.]+)", Page(buffer).images("image/svg+xml")[0].decode())
    assert len(bars) == 2
    assert all(float(bottom) - float(top) > 1 for top, bottom in bars)


def test_the_numbers_of_an_axis_differ_where_the_values_are_large_and_close():
    assert "|1000000|1000001|1000002|1000003|" in Page(fb.plot_returns([1e6, 1e6 + 3.5])).text


def test_views_are_made_of_what_jupyterlabs_sanitiser_keeps(tmp_path):
    """test_jupyterlab.py checks the same, and each CSS value too, against JupyterLab itself."""
    kept = {"div": set(), "b": set(), "img": {"src", "alt"}, "input": {"type", "min", "max", "value"}}
    for_the_slider = {"oninput", "onkeydown", "data-step", "data-cursor", "data-fastrl-hint"}
    viewer, *others = map(Page, one_of_each_view(tmp_path))
    for page in (viewer, *others):
        for tag, attributes in page.tags:
            if page is viewer and tag == "style":
                continue
            removed = set(attributes) - kept[tag] - {"class", "hidden", "style", "title"}
            assert removed <= (for_the_slider if page is viewer else set())
    assert "trust this notebook" in viewer.text
    assert ["hidden" in each for _, each in viewer.tags if "data-step" in each] == [False, True, True, True]


@writers
def test_a_reader_shows_its_dataset_and_stays_where_it_is(write, read, tmp_path):
    path = write(varied(), tmp_path / "robot-v0", partial=True)
    with read(path) as reader, fb.Timers() as timers:
        text = Page(reader).text
        deadline = time.monotonic() + 10  # One of pyarrow's threads may close a file a moment after the read.
        while any(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()):
            assert time.monotonic() < deadline, "the view left a file open"
            time.sleep(0.01)
        assert not timers.to_dict()["children"]
        items = [next(reader)]
        assert Page(reader).text.split("|keys|")[1] == text.split("|keys|")[1]
        items += list(reader)
    same([item.apply(torch.nan_to_num) for item in items], [item.apply(torch.nan_to_num) for item in read(path)])
    for part in (
        "robot-v0|",
        "|episodes|3|numbers|0 to 2|rows|7|",
        "|emitted|0 items|",
        "|obs/camera|uint8 [6, 9, 3]|",
    ):
        assert part in text
    assert len(text.split("|keys|")[1].split("|")) == 2 * len([*items[0].keys(True, True)])
    if reader.fps:
        assert f"|fps|{reader.fps:g}|task 0|try|" in text


@samples
def test_a_reader_of_demonstrations_shows_its_keys():
    reader = fb.read_demo(min((SAMPLES / "mlagents").rglob("*.demo")))
    assert "|reward|float32 []|" in Page(reader).text


def test_a_reader_shows_when_it_is_finished_closed_empty_or_unreadable(tmp_path):
    steps = to_item(episode(list(range(30)), "terminated"))
    path = fb.write_lerobot(steps, tmp_path / "dataset", fps=10, task=lambda step: f"count to {step['step_id']}")
    finished, resumed, closed, unreadable = (fb.read_lerobot(path) for _ in range(4))
    list(finished)
    resumed.reset(finished.state_dict())
    closed.close()
    for reader in (finished, resumed, closed):
        assert re.search(r"task 9\|count to 9\|tasks\|30 in all.*\|reward\|float32", Page(reader).text)
    assert list(resumed) == []
    assert "|episodes|0|" in Page(fb.read_lerobot(path, [])).text
    shutil.rmtree(path / "data")
    assert re.search(r"\|rows\|30\|.*cannot be read: .*parquet", Page(unreadable).text)


def test_users_text_stays_text(tmp_path):
    steps = to_item(episode([1, 2], "terminated"))
    steps["obs"] = {HOSTILE: torch.full((2,), torch.nan)}
    stage = type(HOSTILE, (fb.Pipe,), {})(fb.RewardSignals([steps], {HOSTILE: fb.Extrinsic()}))
    path = fb.write_lerobot(to_item(episode([1], "terminated")), tmp_path / "dataset", fps=10, task=HOSTILE)
    reader = fb.read_lerobot(path)
    for shown in (stage, reader, fb.fill(steps, fb.ReplayBuffer(9)), fb.view_episode(steps), fb.audit(steps)):
        page = Page(shown)
        assert "<script>alert(1)</script>" in page.text
        assert not [tag for tag, attributes in page.tags if tag == "script" or "onerror" in attributes]


def test_statistics_and_timers_reach_tensorboard(tmp_path):
    stats = fb.EpisodeStats([to_item(episode([1, 2], "terminated") + episode([9], "truncated", number=1))])
    with SummaryWriter(tmp_path) as writer, fb.Timers() as timers:
        fb.write_scalars(writer, 0, stats)
        next(stats)
        fb.write_scalars(writer, 7, stats, timers, {"gail/loss": 0.5})
    events = EventAccumulator(str(tmp_path)).Reload()
    found = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    assert found.pop("seconds/EpisodeStats").value > 0
    expected = {"episodes/count": 2, "episodes/return": 6, "episodes/length": 1.5, "gail/loss": 0.5}
    assert {tag: each.value for tag, each in found.items() if each.step == 7} == expected
