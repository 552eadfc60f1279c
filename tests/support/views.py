"""One of each notebook view, and a parser of them."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import torch

import fastrl_buffers as fb
from tests.support.streams import episode, to_item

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

    def images(self, media_type):
        sources = [each["src"].split(",") for tag, each in self.tags if tag == "img"]
        return [base64.b64decode(data) for header, data in sources if header == f"data:{media_type};base64"]

    @property
    def chart_titles(self):
        labels = [each["alt"] for tag, each in self.tags if tag == "img"]
        return [label.removeprefix("A chart of ") for label in labels if label.startswith("A chart of ")]

    def drawn(self, series=0, chart=0):
        """The points of a series in a chart, in pixels, with y upwards."""
        paths = ElementTree.fromstring(self.images("image/svg+xml")[chart])
        outline = [path.get("d") for path in paths if "H" not in path.get("d")][series]  # The others are the grid.
        return np.array(re.findall(r"[ML]([\d.]+) ([\d.]+)", outline), float) * [1, -1]


def one_of_each_view(folder):
    steps = to_item(episode([1, 2, 3, 4], "terminated"))
    steps["value"], steps["pixels"] = steps["reward"], torch.zeros(4, 8, 9, 3, dtype=torch.uint8)
    buffer = fb.fill(steps, fb.ReplayBuffer(9, sampler=fb.Prioritized()))
    path = fb.write_lerobot(steps, folder / "dataset", fps=10, task="From $5 to $10, " + "long" * 40)
    graph = fb.Minibatcher(fb.Interleave([fb.EpisodeStats([steps]), fb.read_lerobot(path)]), 2)
    plots = [fb.view_episode(steps), fb.plot_returns([1, 2, 3]), fb.plot_values(steps)]
    with fb.Timers() as timers:
        next(
            fb.Minibatcher(fb.AdvantageBuffer(fb.EpisodeStats(fb.GymStepper("CartPole-v1")), torch.nn.Linear(4, 1)), 2)
        )
    (norm := fb.Normalizer({"arm.joints": 2})).update({"arm.joints": torch.rand(3, 2)})
    plots += [timers, norm, fb.evaluate("CartPole-v1", episodes=3)]
    return [*plots, fb.read_lerobot(path), graph, buffer, fb.Mixer([buffer], [1]), fb.audit(steps)]
