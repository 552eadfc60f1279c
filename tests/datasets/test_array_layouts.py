"""The same episodes, laid out as each project's own code does, give the same rows through `read_arrays`."""

import ast
import contextlib
import re
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.core.rows import WantEpisodes
from fastrl_buffers.datasets.arrays.layouts import LAYOUTS
from tests.support.arrays import STORES

NO_STEP = -1.0  # The action and reward of a row that is only a final observation.


class Played(NamedTuple):
    seen: np.ndarray  # One more than the actions.
    actions: np.ndarray
    rewards: np.ndarray
    is_terminated: bool


def play(number, length, is_terminated):
    seen = 100.0 * number + np.arange(length + 1)
    return Played(seen, seen[:-1] + 0.25, seen[:-1] + 0.5, is_terminated)


def joined(episodes, **parts):
    return {name: np.concatenate([part(episode) for episode in episodes]) for name, part in parts.items()}


def at_end(episode, value=True, more=0):
    return (np.arange(len(episode.actions) + more) == len(episode.actions) + more - 1) & value


def steps(episodes, obs="observations", action="actions", reward="rewards"):
    return joined(episodes, **{obs: lambda e: e.seen[:-1], action: lambda e: e.actions, reward: lambda e: e.rewards})


def with_final_rows(episodes, obs="observations", action="actions", reward="rewards"):
    parts = {action: lambda e: np.append(e.actions, NO_STEP), reward: lambda e: np.append(e.rewards, NO_STEP)}
    return joined(episodes, **{obs: lambda e: e.seen} | parts)


def flags(episodes, terminated="terminals", truncated="timeouts"):
    parts = {terminated: lambda e: at_end(e, e.is_terminated), truncated: lambda e: at_end(e, not e.is_terminated)}
    return joined(episodes, **parts)


def following(episodes, name="next_observations"):
    return joined(episodes, **{name: lambda e: e.seen[1:]})


def stops(episodes):
    return np.cumsum([len(episode.actions) for episode in episodes])


def without(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def ogbench_file(episodes):
    return without(with_final_rows(episodes), "rewards") | joined(episodes, terminals=lambda e: at_end(e, more=1))


def ogbench_compact(episodes):
    return with_final_rows(episodes) | joined(
        episodes,
        terminals=lambda e: np.append(at_end(e), True),
        valids=lambda e: 1.0 - at_end(e, more=1),
        masks=lambda e: 1.0 - np.append(at_end(e, e.is_terminated), False),
    )


def ogbench_single_task(episodes):
    ends = joined(episodes, terminals=at_end, masks=lambda e: 1.0 - at_end(e, e.is_terminated))
    return steps(episodes) | following(episodes) | ends


def rlds(episodes):
    return with_final_rows(episodes, "observation", "action", "reward") | joined(
        episodes,
        is_first=lambda e: at_end(e, more=1)[::-1],
        is_last=lambda e: at_end(e, more=1),
        is_terminal=lambda e: at_end(e, e.is_terminated, more=1),
        discount=lambda e: np.ones(len(e.seen)),
    )


def stable_baselines(episodes):
    starts = joined(episodes, episode_starts=lambda e: at_end(e)[::-1], episode_returns=lambda e: [e.rewards.sum()])
    return steps(episodes, obs="obs") | starts


def diffusion_policy(episodes):
    return steps(episodes, "data/state", "data/action", "data/reward") | {"meta/episode_ends": stops(episodes)}


def imitation(episodes):
    arrays = joined(episodes, obs=lambda e: e.seen, acts=lambda e: e.actions, rews=lambda e: e.rewards)
    return arrays | {"indices": stops(episodes)[:-1], "terminal": np.ones(len(episodes), bool)}


def grouped(pattern, arrays_of):
    def lay_out(episodes):  # The numbers 0, 5, 10 are in another order as text.
        groups = {pattern.format(5 * number): arrays_of(episode) for number, episode in enumerate(episodes)}
        return {f"{group}/{name}": values for group, arrays in groups.items() for name, values in arrays.items()}

    return lay_out


def stays_on(episode):
    return (np.arange(len(episode.actions)) >= len(episode.actions) - 3) & episode.is_terminated


def robomimic(e):
    return steps([e], "obs/state") | following([e], "next_obs/state") | {"dones": stays_on(e).astype(int)}


def maniskill(e):
    return steps([e]) | {"observations": e.seen, "terminated": stays_on(e), "truncated": at_end(e, False)}


class Form(NamedTuple):
    layout: str
    lay_out: object
    keeps: str  # Which it stores of r(ewards), t(erminations) and f(inal observations).
    is_named: bool = False


FORMS = {
    "own names": Form("steps", lambda es: steps(es) | following(es) | flags(es, "terminated", "truncated"), "rtf"),
    "timeouts alone": Form("steps", lambda es: steps(es) | joined(es, timeouts=at_end), "r"),
    "dones and timeouts": Form("steps", lambda es: steps(es) | flags(es, "dones") | joined(es, dones=at_end), "rt"),
    "ids": Form("steps", lambda es: steps(es) | joined(es, episode_id=lambda e: e.actions // 100), "r"),
    "D4RL": Form("d4rl", lambda es: steps(es) | flags(es), "rt"),
    "D4RL with next": Form("d4rl", lambda es: steps(es) | flags(es) | following(es), "rtf"),
    "D4RL with jumps": Form("d4rl", lambda es: steps(es) | without(flags(es), "timeouts") | following(es), "rtf"),
    "D4RL with dones": Form(
        "d4rl", lambda es: steps(es) | flags(es, truncated="dones") | joined(es, dones=at_end), "rt"
    ),
    "OGBench's file": Form("ogbench", ogbench_file, "f", is_named=True),
    "OGBench, loaded": Form("ogbench", lambda es: without(ogbench_single_task(es), "rewards", "masks"), "f", True),
    "OGBench, compact": Form("ogbench", lambda es: without(ogbench_compact(es), "rewards", "masks"), "f"),
    "OGBench, single task": Form("ogbench", ogbench_single_task, "rtf"),
    "OGBench, compact single task": Form("ogbench", ogbench_compact, "rtf"),
    "RLDS": Form("rlds", rlds, "rtf"),
    "Stable-Baselines": Form("stable_baselines", stable_baselines, "r"),
    "Diffusion Policy": Form("diffusion_policy", diffusion_policy, "r"),
    "episode_ends": Form("diffusion_policy", lambda es: steps(es) | {"episode_ends": stops(es)}, "r"),
    "imitation": Form("imitation", imitation, "rf"),
    "ALOHA": Form("aloha", lambda es: without(steps(es, "observations/qpos", "action"), "rewards"), ""),
    "robomimic": Form("robomimic", grouped("data/demo_{}", robomimic), "rtf"),
    "ManiSkill": Form("maniskill", grouped("traj_{}", maniskill), "rtf"),
    "groups": Form("groups", grouped("episode_{}", lambda e: steps([e]) | flags([e])), "rt"),
}


def wanted_rows(episodes, keeps):
    """Each episode's rows of obs, action, reward, next_obs, terminated, truncated and final_obs_missing."""
    for episode in episodes:
        rows = []
        for t, action in enumerate(episode.actions):
            is_last = t == len(episode.actions) - 1
            is_missing = is_last and "f" not in keeps
            terminated = is_last and episode.is_terminated and "t" in keeps
            reward = episode.rewards[t] if "r" in keeps else 0
            next_obs = episode.seen[t if is_missing else t + 1]
            rows.append((episode.seen[t], action, reward, next_obs, terminated, is_last and not terminated, is_missing))
        if rows:
            yield rows


def rows_of(item):
    leaves = {key if isinstance(key, str) else key[0]: leaf.tolist() for key, leaf in item.items(True, True)}
    leaves.setdefault("final_obs_missing", [False] * len(item))
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "final_obs_missing")
    return list(zip(*(leaves[name] for name in names), strict=True))


def test_every_layout_has_a_form_here():
    assert {form.layout for form in FORMS.values()} == set(LAYOUTS)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4), st.sampled_from(STORES))
def test_every_layout_gives_the_episodes_that_were_played(tmp_path_factory, shapes, store):
    folder = tmp_path_factory.mktemp("layouts")
    for name, form in FORMS.items():
        episodes = [play(number, *shape) for number, shape in enumerate(shapes[: 1 if name == "ALOHA" else None])]
        source = fb.read_arrays(store(form.lay_out(episodes), folder), layout=form.layout if form.is_named else None)
        wanted = list(wanted_rows(episodes, form.keeps))
        assert (source.format, source.rows) == (LAYOUTS[form.layout].title, sum(map(len, wanted))), name
        assert list(map(rows_of, source)) == wanted, name


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=3, max_size=8),
    st.sampled_from(STORES),
    st.integers(2, 30),
    st.integers(0, 8),
)
def test_many_episodes_at_a_time_are_the_same_rows(tmp_path_factory, shapes, store, wanted, dropped):
    folder = tmp_path_factory.mktemp("runs")
    for name, form in FORMS.items():
        episodes = [play(number, *shape) for number, shape in enumerate(shapes[: 1 if name == "ALOHA" else None])]
        source = fb.read_arrays(store(form.lay_out(episodes), folder), layout=form.layout if form.is_named else None)
        source = source.without(source.episodes[1:][dropped:][:1])
        singly, pulls = list(source.without([])), []
        with contextlib.suppress(StopIteration):
            while True:
                pulls.append(source.pull(WantEpisodes(wanted)).to_tensordict())
        assert all(len(item) <= wanted or item["step_id"][1:].all() for item in pulls), name
        assert (torch.cat(pulls) == torch.cat(singly)).all(), name
        assert (fb.fill(source)[:] == torch.cat(singly)).all(), name


def test_a_pull_gives_as_many_whole_episodes_as_are_wanted():
    source = fb.read_arrays({"observations": ROW * 1.0, "actions": ROW * 1.0, "episode_ends": [2, 4, 7, 9, 12]})
    wants = WantEpisodes(8), fb.Want(99), WantEpisodes(1)
    assert [len(source.pull(want)) for want in wants] == [7, 2, 3]


@pytest.mark.parametrize("name", ["OGBench's file", "RLDS", "Diffusion Policy", "imitation", "robomimic", "ManiSkill"])
@pytest.mark.parametrize("lengths", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_an_episode_without_steps_is_passed_over(name, lengths):
    form, episodes = FORMS[name], [play(number, length, True) for number, length in enumerate(lengths)]
    source = fb.read_arrays(form.lay_out(episodes), layout=form.layout)
    assert list(map(rows_of, source)) == list(wanted_rows(episodes, form.keeps))


def test_rows_after_the_last_end_are_an_episode():
    episodes = [play(0, 2, False), play(1, 3, False)]
    source = fb.read_arrays(steps(episodes) | {"episode_ends": [2]})
    assert list(map(rows_of, source)) == list(wanted_rows(episodes, "r"))


ROW = np.arange(12)
PLAIN = {"observations": ROW * 1.0, "actions": ROW * 1.0, "rewards": np.ones(12)}
JUMPING = {"next_observations": ROW + 1.0 + (ROW == 7), "terminals": ROW == 3, "masks": ROW != 3}


@pytest.mark.parametrize(
    ("arrays", "terminated"),
    [
        (PLAIN | JUMPING, [3]),
        (PLAIN | JUMPING | {"next_observations": ROW + 1.0, "timeouts": ROW == 7}, [3]),
        (PLAIN | {"episode_starts": [0, 4, 8]}, []),
        (PLAIN | {"step_id": ROW % 4}, []),
        ({"data": {f"episode_{i}": {name: rows[:4] for name, rows in PLAIN.items()} for i in range(3)}}, []),
        (
            {f"traj_{i}": {"obs": ROW[:n], "actions": ROW[:n], "terminals": ROW[:n] == 3} for i, n in ((0, 8), (1, 4))},
            [3, 11],
        ),
    ],
    ids=[
        "masks and a jump",
        "masks and timeouts",
        "starts as rows",
        "step_id",
        "groups in data",
        "traj with terminals",
    ],
)
def test_episodes_of_four_steps_are_found(arrays, terminated):
    rows = torch.cat(list(fb.read_arrays(arrays)))
    assert rows["step_id"].tolist() == [0, 1, 2, 3] * 3
    assert rows["terminated"].nonzero().ravel().tolist() == terminated


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"dones": ROW % 4 == 3, "time_outs": ROW % 4 == 3}, "rename={'time_outs': 'truncated'}"),
        ({"next": {"done": ROW % 4 == 3}}, "rename={'next/done': 'terminated'}"),
        ({"next.done": ROW % 4 == 3}, "rename={'next.done': 'terminated'}"),
        ({"episode_boundaries": [0, 4, 8, 12]}, "looks like ends"),
        ({"episode_ends": [3, 7, 11]}, "add 1"),
    ],
)
def test_what_looks_like_ends_is_refused_with_a_remedy_that_works(more, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fb.read_arrays(PLAIN | more)
    if message.startswith("rename="):
        rename = ast.literal_eval(message.removeprefix("rename="))
        assert [len(item) for item in fb.read_arrays(PLAIN | more, rename=rename)] == [4, 4, 4]


def test_a_damaged_half_written_or_replaced_file_is_refused(tmp_path):
    arrays = PLAIN | {"timeouts": ROW % 4 == 3}
    np.savez(file := tmp_path / "set.npz", **arrays)
    whole = file.read_bytes()
    reader = fb.read_arrays(file)
    for place in (whole.index(np.float64(1).tobytes()), whole.index(b"PK\1\2", whole.index(b"PK\1\2") + 1) + 32):
        file.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            next(fb.read_arrays(file, [0]))
    np.savez(file, **{name: rows[:8] for name, rows in arrays.items()})
    with pytest.raises(ValueError, match="open the dataset anew"):
        next(reader)

    with h5py.File(tmp_path / "set.h5", "w") as crashed:
        for name, rows in arrays.items():
            crashed.create_dataset(name, (100,), rows.dtype, chunks=(4,))[:12] = rows
    with pytest.raises(ValueError, match="only 3 of its 25 chunks were written"):
        fb.read_arrays(tmp_path / "set.h5")
