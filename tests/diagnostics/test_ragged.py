"""The audit and the views, on rows with text and ragged leaves."""

import html
import re

import pytest
import torch

import fastrl_buffers as fb
from tests.support.ragged import WORDS, obs_of, steps


def rows(kind):
    """Their observation is one leaf, which is another at each step."""
    rows = torch.cat(steps(count=60)).exclude("action")
    for top in ("obs", "next_obs"):
        numbers = rows[top, "number"].tolist()
        entries = [f"room {n}" if kind == "text" else [float(n)] * (1 + n % 3) for n in numbers]
        rows = rows.exclude(top).set(top, fb.Ragged(entries))
    return rows.set("truncated", rows["terminated"]).set("terminated", rows["truncated"] & False)


def kinds(steps):
    return [finding.kind for finding in fb.audit(steps).findings]


@pytest.mark.parametrize("kind", ["text", "numbers"])
def test_the_audit_compares_ragged_observations(kind):
    good = rows(kind)
    assert kinds(good) == kinds(good.split(7)) == kinds(fb.fill(good, fb.ReplayBuffer(200))) == []
    assert "observations" not in fb.audit(good, max_steps=9).summary
    assert kinds(good.clone().set("next_obs", good["obs"])) == ["aliased_obs"]
    assert kinds(good.clone().set("next_obs", good["next_obs"].roll(5))) == ["discontinuous_obs"]
    assert kinds(good.exclude("env_id", "episode_id", "step_id")) == ["interleaved_envs"]
    from_reset = torch.where(good["truncated"], good["obs"].roll(-2), good["next_obs"])
    assert kinds(good.clone().set("next_obs", from_reset)) == ["reset_next_obs"]


def test_one_ragged_as_the_task_of_both_observations_is_no_fault():
    good, task = rows("text"), fb.Ragged(["open it"] * 120)
    for top in ("obs", "next_obs"):
        good[top] = {"room": good.pop(top), "task": task}
    assert kinds(good) == []


def test_the_audit_finds_the_rows_of_ragged_values_that_are_not_finite():
    entries = [[1.0] * (row % 3) for row in range(120)]
    entries[4], entries[100] = [1.0, torch.nan, torch.inf], [-torch.inf]
    report = fb.audit(rows("text").set("advantage", fb.Ragged(entries, torch.bfloat16)).split(50))
    assert [(finding.kind, finding.rows) for finding in report.findings] == [("not_finite", [4, 100])]
    assert report.summary["advantages"] == "not checked: they are ragged"


@pytest.mark.parametrize("word", WORDS, ids=range(len(WORDS)))
def test_an_episodes_text_stays_text(word):
    steps_of_lane = torch.cat(steps(lanes=1, count=5))
    steps_of_lane["task"], steps_of_lane["value"] = fb.Ragged([word, *"abcd"]), fb.Ragged([[1.0]] * 5)
    view = fb.view_episode(steps_of_lane)
    markup, shown = view._repr_html_(), repr(word[:300])[1:-1]
    assert f"<div>{html.escape(shown)}" in markup
    assert f"\ntask at first: {shown}" in repr(view)
    assert "[2, 2] 2, 3, 4, 5" in markup
    for text in (markup, repr(view)):
        assert text.replace("\n", "").isprintable()
        assert "é" * 301 not in text
        assert ("(9,000 characters)" in text) == (len(word) == 9000)


def test_a_buffers_card_has_the_kinds_and_the_real_bytes():
    buffer, states = fb.ReplayBuffer(50), [torch.full((2500, 2), float(number)) for number in range(11)]
    buffer.add({"obs": fb.Ragged(states[:-1]), "next_obs": fb.Ragged(states[1:]), "task": ["<b>"] * 10})
    for shown in (buffer, fb.Mixer([buffer], [1])):
        cells = "|".join(re.findall(">([^<]+)<", shown._repr_html_()))
        assert "obs|ragged float32 [*, 2]|220 kB|next_obs|ragged float32 [*, 2]|with obs|task|text|112 B" in cells
        assert "22 kB a row on average, 220 kB in all" in cells
    buffer.clear()
    assert "text" in buffer._repr_html_()


def test_plots_and_scalars_take_ragged_rows_and_name_what_they_cannot_show():
    rollout = torch.cat(steps()).set("value", torch.ones(24))
    assert "in 20 rows" in repr(fb.plot_values(rollout))
    with pytest.raises(TypeError, match="'value' is ragged"):
        fb.plot_values(rollout.set("value", rollout["action"]))
    with pytest.raises(TypeError, match="'returns' is ragged"):
        fb.plot_returns(rollout["action"])
    with pytest.raises(TypeError, match="'units' is ragged"):
        fb.scalars(obs_of([1]))
