import base64
import io
import re
from collections import deque
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import fastrl_buffers as fb

from .graphs import GRAPHS, mixed, same
from .streams import episode, to_item

HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.texts, self.tags = [], []
        self.feed(shown._repr_html_())
        self.text = "|".join(self.texts)

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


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
    assert "source 1: 67% of a batch" in Page(mixed().buffer).text


def test_the_viewer_has_each_step_of_one_episode_with_its_frame():
    rows = episode([1, 2], "terminated", lane=4) + episode([5, 6, 7], "truncated", lane=4, number=1) + episode([9])
    steps = to_item(rows)
    steps["pixels"] = (10 * steps["reward"]).byte()[:, None, None, None].expand(-1, 3, 8, 9)
    view = fb.view_episode(list(steps.flip(0).split(2)), 4, 1)
    assert repr(view) == "lane 4, episode 1: 3 steps, with the rewards summing to 18"
    page = Page(view)
    frames = [base64.b64decode(each["src"].split(",")[1]) for tag, each in page.tags if tag == "img"]
    assert [np.asarray(Image.open(io.BytesIO(frame)))[7, 8].tolist() for frame in frames] == [
        [v] * 3 for v in (50, 60, 70)
    ]
    assert "step_id|2|obs|2|action|2|reward|7|truncated|yes" in page.text
    assert "first 1 are shown" in repr(fb.view_episode(fb.fill(steps, fb.ReplayBuffer(9)), max_steps=1))
    assert repr(fb.view_episode([steps[1:], steps])).startswith("lane 4, episode 1: 3 steps,")
    assert "a part" in repr(fb.view_episode(steps, 0))
    for options, message in (({"env_id": 1}, "which have 0, 4"), ({"key": "obs"}, "whose images are")):
        with pytest.raises(ValueError, match=message):
            fb.view_episode(steps, **options)
    with pytest.raises(TypeError, match="would advance"):
        fb.view_episode(fb.GymStepper("CartPole-v1"))


def test_plots_of_returns_and_of_values():
    assert repr(fb.plot_returns([1, {"return": 2.0}, 6], window=2)) == "3 episodes; the last 2 average 4"
    assert repr(fb.plot_returns(deque([np.nan, 1, 3]), window=2)).endswith("average 2")
    assert repr(fb.plot_returns(fb.EpisodeStats([]))) == "0 episodes"
    steps = to_item(episode([2, 4, 8], "terminated") + episode([2, 2], "truncated", lane=1) + episode([1], lane=2))
    steps["value"], steps["value_target"] = torch.tensor([[6.0, 8, 8, 7, 10, 99], [0, 0, 0, 0, 10, 0]])
    assert repr(fb.plot_values(steps, 0.5)).endswith("100% of the variance explained, in 5 rows")
    assert "100%" not in repr(fb.plot_values(steps, 0.9))


def test_users_text_stays_text():
    steps = to_item(episode([1, 2], "terminated"))
    steps["obs"] = {HOSTILE: torch.full((2,), torch.nan)}
    stage = type(HOSTILE, (fb.Pipe,), {})(fb.RewardSignals([steps], {HOSTILE: fb.Extrinsic()}))
    for shown in (stage, fb.fill(steps, fb.ReplayBuffer(9)), fb.view_episode(steps), fb.audit(steps)):
        page = Page(shown)
        assert "<script>alert(1)</script>" in page.text
        assert not [tag for tag, attributes in page.tags if tag in ("script", "img") or "onerror" in attributes]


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
