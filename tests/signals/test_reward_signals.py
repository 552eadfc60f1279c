"""RewardSignals, and the signals that learn."""

import copy
import math
from itertools import islice, repeat

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from tensordict import TensorDict
from torch import nn

import fastrl_buffers as fb
from tests.support.devices import DEVICE, needs_device
from tests.support.envs import Echo
from tests.support.signals import CARTPOLE, points
from tests.support.streams import column, episode, ragged, sizes, to_item, to_items

close = torch.testing.assert_close


class Scaled(fb.RewardSignal):
    def reward(self, steps):
        return steps["obs"].sin() + steps["reward"]


def two():
    return {"env": fb.Extrinsic(gamma=0.5), "own": Scaled(strength=0.25, gamma=0.9, bootstrap_terminal=True)}


def rows_of(env="CartPole-v1", policy=None, count=64, seed=0):
    return torch.cat(list(fb.GymStepper(env, policy, num_envs=4, seed=seed, max_steps=count)))


@pytest.mark.parametrize("merged", [False, True])
def test_a_terminal_row_bootstraps_where_the_signal_says_so(merged):
    signals = {"on": fb.Extrinsic(bootstrap_terminal=True), "off": fb.Extrinsic()}
    steps = fb.RewardSignals(to_items(episode([0], "terminated") + episode([5], number=1)), signals)
    rollout = next(fb.AdvantageBuffer(fb.StepMerger(steps) if merged else steps, lambda obs: 10 * obs.expand(2, -1).T))
    close(rollout["value_target"][0], torch.tensor([9.9, 0]))
    close(steps.discount(rollout), torch.tensor([[0.99, 0], [0.99, 0.99]]))


@given(ragged(), sizes)
def test_k_signals_give_what_k_runs_give(rows, sizes):
    def run(signals, critic):
        steps = fb.RewardSignals(to_items(rows, sizes), signals)
        return steps, next(fb.AdvantageBuffer(fb.StepMerger(steps, 2), critic, size=99))

    steps, both = run(two(), lambda obs: torch.stack([obs.cos(), 2 * obs.cos()], 1))
    each = [run({name: two()[name]}, lambda obs, k=k: k * obs.cos())[1] for k, name in enumerate(two(), 1)]
    for key in ("reward", "discount", "advantage", "value_target"):
        close(both[key], torch.stack([one[key] for one in each], 1))
    close(steps.combine(both["advantage"]), each[0]["advantage"] + each[1]["advantage"])
    plain = fb.StepMerger(to_items(rows, sizes), 2, gamma=0.5)
    close(next(fb.AdvantageBuffer(plain, torch.cos, size=99))["advantage"], each[0]["advantage"])


def test_episode_statistics_count_the_envs_reward_and_scoring_again_starts_from_it():
    item = to_item(episode([1, 2], "truncated"))
    stats = fb.EpisodeStats(fb.RewardSignals(fb.RewardSignals([item], two()), two()))
    scored = next(stats)
    close(scored["reward"], torch.tensor([[1, 0.25], [2, 0.25 * (2 + math.sin(1))]]))
    assert (list(stats.returns), scored["env_reward"].tolist(), item["reward"].tolist()) == ([3], [1, 2], [1, 2])
    advantage = stats.source.combine(torch.tensor([[1.0, 2], [3, 4], [5, 6]]), normalize=True)
    close(advantage, torch.tensor([-1.0, 0, 1]))


def test_replayed_sequences_are_scored_afresh_and_then_merged():
    buffer, signals = fb.ReplayBuffer(9, unit=fb.Sequences(3, pad=True), seed=0), two()
    buffer.add(item := to_item(episode([1, 2, 4, 8], "terminated")))
    batches = fb.RewardSignals(fb.Batches(buffer, 40), signals)
    for signals["own"].strength in (1.0, 3.0):
        batch = next(batches)
        assert not batch["reward"][~batch["mask"]].any()
        found = fb.first_last(batch, batches.gamma, bootstrap_terminal=batches.bootstrap_terminal)
        expected = torch.cat(list(fb.StepMerger(fb.RewardSignals([item], signals))))[found["step_id"]]
        close((found["reward"], found["discount"]), (expected["reward"], expected["discount"]))


class Wide(fb.RewardSignal):
    def reward(self, steps):
        return torch.ones(len(steps), 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda steps: fb.StepMerger(steps, gamma=0.99), r"gamma=0.99 disagrees with the RewardSignals's \(0.5, 0.9\)"),
        (lambda steps: fb.AdvantageBuffer(steps, abs, bootstrap_terminal=False), "bootstrap_terminal=False disagrees"),
        (lambda steps: fb.AdvantageBuffer(steps, abs, normalize=True), "cancel the signals' strengths"),
        (lambda steps: fb.FrameSkip(steps, 2), "before RewardSignals"),
        (lambda steps: next(fb.RewardSignals(fb.StepMerger(steps), two())), "merged rows"),
        (lambda steps: next(fb.RewardSignals(steps, {"wide": Wide()})), r"'wide' must give the shape \[1\]"),
        (lambda steps: fb.RewardSignals(steps, {"env": fb.Extrinsic}), "RewardSignal instance"),
        (lambda steps: steps.combine(torch.ones(2)), r"\[..., 2\]"),
        (lambda steps: fb.Curiosity(steps), "must tell its spaces"),
        (lambda steps: fb.Curiosity(CARTPOLE).reward(next(steps)), r"'obs' of shape \[4\], but got rows of shape \[\]"),
        (lambda steps: fb.Curiosity(CARTPOLE).update(next(fb.StepMerger(steps))), "single steps"),
        (lambda steps: fb.Curiosity(CARTPOLE, encoder=nn.Flatten(0)), "encoder must return"),
        (lambda steps: fb.Extrinsic(gamma=2), "gamma"),
    ],
)
def test_mistakes_in_using_reward_signals_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(fb.RewardSignals(to_items(episode([1, 2, 3, 4])), two()))


LEARNED = {
    "curiosity": lambda env, demos, **options: fb.Curiosity(env, **options),
    "gail": lambda env, demos, **options: fb.GAIL(env, demos, use_actions=True, **options),
    "vail": lambda env, demos, **options: fb.GAIL(env, demos, vail=True, **options),
}
learned = pytest.mark.parametrize("build", LEARNED.values(), ids=LEARNED)
IMAGE = spaces.Box(0, 255, (12, 16, 3), np.uint8)
SPACES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.Dict(camera=IMAGE, more=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())])),
    spaces.Box(0, 1, (2, 64, 64)),
    spaces.Box(0, 255, (8, 8), np.uint8),
]


@learned
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_learned_signals_pay_nothing_until_updated_and_learn_nothing_from_scoring(build, space):
    rows, chance = rows_of(lambda: Echo(space), count=8), torch.get_rng_state()
    signal = build(Echo(space), rows_of(lambda: Echo(space), count=8, seed=9), seed=0)
    signals = fb.RewardSignals([rows], {"it": signal})
    assert next(signals)["reward"].tolist() == [0] * 8
    with torch.no_grad():
        losses = signals.update(rows)
    assert math.isfinite(losses["it/loss"])
    state, reward = copy.deepcopy(signal.networks.state_dict()), signals.score(rows)["reward"]
    assert (reward > 0).all()
    close(signals.score(rows[:3])["reward"], reward[:3])
    close(signal.networks.state_dict(), state, rtol=0, atol=0)
    assert signal.bootstrap_terminal
    assert torch.equal(chance, torch.get_rng_state())


@learned
def test_a_users_encoder_is_trained_and_a_nan_is_refused(build):
    encoder, rows = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout()), rows_of()
    signal, before = build(CARTPOLE, rows, encoder=encoder), encoder[0].weight.clone()
    signal.update(rows)
    assert not torch.equal(encoder[0].weight, before)
    reward = signal.reward(rows)
    with pytest.raises(ValueError, match="NaN"):
        signal.update(rows.clone().set("obs", rows["obs"] / 0))
    close((signal.reward(rows), encoder[1].num_batches_tracked > 0), (reward, torch.tensor(True)))


def test_curiosity_is_half_the_squared_error_and_fades_where_it_has_been():
    rows, signal = rows_of(count=256), fb.Curiosity(CARTPOLE, encoder=nn.Identity(), seed=0, lr=0.01)
    losses = [signal.update(rows) for _ in range(150)]
    assert losses[0]["loss"] == pytest.approx(0.2 * losses[0]["forward"] + 0.8 * losses[0]["inverse"])
    assert losses[-1]["inverse"] < 0.05 < 0.6 < losses[0]["inverse"]

    seen = torch.cat([rows["obs"], rows["next_obs"]])
    before, after = ((seen - seen.mean(0)) / seen.std(0, correction=0)).chunk(2)
    predicted = signal.networks["ahead"](torch.cat([before, nn.functional.one_hot(rows["action"])], 1))
    close(signal.reward(rows), (predicted - after).square().sum(1) / 2, atol=1e-5, rtol=1e-2)
    strange = rows.clone().set("action", 1 - rows["action"])
    assert signal.reward(strange).mean() > 20 * signal.reward(rows).mean()

    strange["final_obs_missing"] = torch.ones(256, dtype=torch.bool)
    assert (signal.update(strange), signal.reward(strange).any()) == ({}, False)


def test_an_encoder_is_given_floats_scaled_by_all_updates_so_far():
    class Seeing(nn.Module):
        def forward(self, obs):
            self.obs = obs
            return obs["state"]

    space = spaces.Dict(camera=IMAGE, state=spaces.Box(-99, 99, (1,)), choice=spaces.Discrete(3, start=1))
    signal = fb.Curiosity((space, spaces.Discrete(2)), encoder=(encoder := Seeing()))
    for state in (2.0, 8.0):
        obs = {"camera": torch.full((1, *IMAGE.shape), 51).byte(), "state": [[state]], "choice": [3]}
        signal.update(TensorDict(obs=obs, next_obs=obs, action=[0], batch_size=[1]))
    close((encoder.obs["state"][0], encoder.obs["choice"][0]), (torch.ones(1), torch.tensor([0.0, 0, 1])))
    close(encoder.obs["camera"].unique(), torch.tensor([0.2]))


@pytest.mark.parametrize("vail", [False, True])
def test_only_vails_updates_are_noisy(vail):
    rows = points(0)
    signal = fb.GAIL(CARTPOLE, rows[:1], vail=vail, lr=0)
    assert (signal.update(rows)["expert"] != pytest.approx(signal.update(rows)["expert"], abs=1e-5)) == vail


@pytest.mark.parametrize("vail", [False, True])
def test_gail_pays_for_being_like_the_demos(vail):
    signal = fb.GAIL(CARTPOLE, points(1), vail=vail, seed=0, lr=0.003)
    losses = [signal.update(points(-1)) for _ in range(100)]
    assert signal.reward(points(1)).mean() > 3 * signal.reward(points(-1)).mean()
    assert losses[-1]["expert"] > 0.7 > 0.3 > losses[-1]["policy"]
    assert losses[-1]["penalty"] < 0.05
    free = fb.GAIL(CARTPOLE, points(1), vail=vail, seed=0, lr=0.003, gradient_penalty=0)
    assert [free.update(points(-1)) for _ in range(100)][-1]["policy"] < losses[-1]["policy"] * 0.8
    beta = 0
    for each in losses if vail else ():
        assert each["beta"] == pytest.approx(beta := max(beta + 5e-4 * (each["kl"] - 0.5), 1e-7))
    assert not vail or (losses[0]["beta"], beta > 1e-3) == (1e-7, True)


@pytest.mark.parametrize("use_actions", [False, True])
def test_gail_sees_actions_only_if_asked(use_actions):
    signal = fb.GAIL(CARTPOLE, points(0, 1), use_actions=use_actions, seed=0, lr=0.003)
    for _ in range(60):
        signal.update(points(0, 0))
    rows = points(0, 0)
    gain = signal.reward(rows.clone().set("action", rows["action"] + 1)) - signal.reward(rows)
    assert (gain > 0.1).all() if use_actions else not gain.any()


@pytest.mark.parametrize("side", [-1, 1])
def test_gail_learns_either_way_round_in_one_dimension(side):
    rows = TensorDict(obs=side + torch.randn(64, 1) / 4, batch_size=[64])
    signal = fb.GAIL((spaces.Box(-9, 9, (1,)), spaces.Discrete(2)), rows, seed=0)
    for _ in range(40):
        signal.update(-rows)
    assert signal.reward(rows).mean() > 2 * signal.reward(-rows).mean()


def test_gails_reward_and_penalty_are_exact_for_a_known_discriminator():
    signal = fb.GAIL(CARTPOLE, points(0), encoder=nn.Identity())
    signal.networks["body"] = layer = nn.Linear(4, 1)
    layer.weight.data[:] = torch.tensor([3.0, 0, 0, 4])
    losses = signal.update(points(0))
    assert losses["penalty"] == pytest.approx(16)
    assert 160 < losses["loss"] < 170
    layer.weight.data[:] = 0
    for logit, reward in ((0, math.log(2)), (200, 200), (-20, math.exp(-20))):
        layer.bias.data[:] = logit
        assert signal.reward(points(0))[0].item() == pytest.approx(reward, rel=1e-5)


@pytest.mark.parametrize("kind", ["gail", "cloning"])
def test_demos_that_do_not_fit_are_refused_at_once(kind):
    def build(demos):
        if kind == "gail":
            return fb.GAIL(CARTPOLE, demos, use_actions=True)
        return fb.Cloning(CARTPOLE, demos, nn.Linear(4, 2))

    source, good = fb.GymStepper("Acrobot-v1", max_steps=10**9), points(0)
    with pytest.raises(ValueError, match=r"demos have 'obs' of shape \[6\], but the env has \[4\]"):
        build(source)
    assert source.steps == 1
    for change, message in (
        ({"action": good["action"] + 2}, "outside its space Discrete"),
        ({"action": good["action"] + 0.5}, "no choices"),
        ({"obs": good["obs"] / 0}, "not finite"),
        ({"obs": {"a": good["obs"], "b": good["action"]}}, r"\[4\], but the demos have .*'a'\): \[4\]"),
    ):
        with pytest.raises(ValueError, match=message):
            build(good.to_dict() | change)
    with pytest.raises(ValueError, match="no rows"):
        build([])
    build({"obs": {"state": good["obs"].double()}, "action": good["action"][:, None]})


def test_a_load_that_fails_leaves_what_was_learned(tmp_path):
    def build(hidden):
        signals = {"a": fb.Curiosity(CARTPOLE), "b": fb.Curiosity(CARTPOLE, hidden=hidden)}
        pipe = fb.RewardSignals([rows_of()], signals)
        pipe.update(rows_of())
        return pipe

    fb.save(build(8), tmp_path)
    reward = (other := build(9)).score(rows_of())["reward"]
    with pytest.raises(RuntimeError, match="size mismatch"):
        fb.load(other, tmp_path)
    close(column(islice(other, 1), "reward"), reward.tolist())


def test_a_signal_that_is_a_module_keeps_its_settings_weights_and_buffer(tmp_path):
    class Own(fb.RewardSignal, nn.Module):
        gamma = 0.5

        def __init__(self):
            super().__init__()
            self.net, self.seen, self.env = nn.Linear(4, 1), fb.ReplayBuffer(99), fb.GymStepper("CartPole-v1")

    first, second = Own(), Own()
    first.strength = 0.1
    first.seen.add(rows_of())
    fb.save(fb.RewardSignals([], {"own": first}), tmp_path)
    fb.load(fb.RewardSignals([], {"own": second}), tmp_path)
    assert (second.gamma, second.strength, len(second.seen)) == (0.5, 0.1, 64)
    close(second.net.weight, first.net.weight)


def test_a_shared_encoder_keeps_its_mode_and_gradients_and_another_thread_scores_between_updates():
    encoder, rows = nn.BatchNorm1d(4), rows_of()
    signals = fb.RewardSignals(repeat(rows), {"it": fb.Curiosity(CARTPOLE, encoder=encoder)})
    with fb.Prefetch(signals, 10**4) as pipe:
        next(pipe)
        for _ in range(60):
            signals.update(rows)
    assert (encoder.training, encoder.weight.grad, encoder.num_batches_tracked) == (True, None, 60)


def test_settings_that_cannot_be_followed_are_not_guessed():
    steps = [fb.RewardSignals([rows_of()], {"env": fb.Extrinsic(gamma=gamma)}) for gamma in (0.5, 0.9)]
    with pytest.raises(ValueError, match="joined streams differ"):
        fb.StepMerger(fb.Interleave(steps))
    scored = list(steps[0])
    for stage in (fb.StepMerger(scored), fb.AdvantageBuffer(scored, lambda obs: obs[:, 0])):
        with pytest.raises(ValueError, match="cannot see the RewardSignals"):
            next(stage)
    with pytest.raises(ValueError, match="before the AdvantageBuffer"):
        next(fb.RewardSignals(fb.AdvantageBuffer([rows_of()], lambda obs: obs[:, 0]), two()))
    mask = torch.tensor([[True, True, True, False]])
    close(
        steps[0].combine(torch.tensor([[1.0, 2, 3, 99]]), normalize=True, mask=mask)[mask], torch.tensor([-1.0, 0, 1])
    )


@needs_device
@learned
def test_a_signal_on_the_gpu_scores_rows_from_either_device_alike(build):
    rows = rows_of(lambda: Echo(SPACES[3]), count=8)
    signals = fb.RewardSignals([rows, rows.to(DEVICE)], {"it": build(Echo(SPACES[3]), rows, device=DEVICE)})
    signals.update(rows)
    here, there = column(signals, "reward")[:8], signals.score(rows.to(DEVICE))["reward"]
    close(there, torch.tensor(here).to(DEVICE))


@pytest.mark.parametrize("name", ["_gradient_step", "_discriminate", "_penalty_weight", "_forward_error"])
@pytest.mark.parametrize("kind", [fb.Curiosity, fb.GAIL])
def test_a_subclass_of_a_learned_signal_may_use_everyday_private_names(kind, name):
    class Mine(kind):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            setattr(self, name, "mine")

    rows = rows_of()
    arguments = (CARTPOLE, rows) if kind is fb.GAIL else (CARTPOLE,)
    assert Mine(*arguments, seed=0).update(rows) == kind(*arguments, seed=0).update(rows)
