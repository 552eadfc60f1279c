"""One of each notebook view."""

import torch

import fastrl_buffers as fb
from tests.support.streams import episode, to_item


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
