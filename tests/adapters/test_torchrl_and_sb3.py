"""TorchRL's real losses on our batches, and SB3's real algorithms on our buffer."""

import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer as TheirBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import MultiStep
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate

import fastrl_buffers as fb
from fastrl_buffers.sb3 import ReplayBuffer

close = torch.testing.assert_close
short = partial(gym.make, "CartPole-v1", max_episode_steps=14)


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[32, 32])


def descend(optimiser, losses):
    optimiser.zero_grad()
    sum(value for key, value in losses.items() if key.startswith("loss")).backward()
    optimiser.step()


def test_batches_come_back_from_torchrls_layout_as_they_were():
    steps = fb.GymStepper("Blackjack-v1", lambda obs: {"action": obs["2"], "log_prob": obs["0"] / 1}, max_steps=50)
    rollout = next(fb.AdvantageBuffer(fb.StepMerger(steps), lambda obs: obs["0"] / 1))
    sequences = fb.fill(fb.GymStepper(short, max_steps=50), fb.ReplayBuffer(50, unit=fb.Sequences(4))).sample(3)
    for batch in (rollout, sequences):
        theirs = fb.to_torchrl(batch)
        assert theirs["next", "done"].shape == theirs["next", "reward"].shape == (*batch.shape, 1)
        close(fb.from_torchrl(theirs).to_dict(), batch.to_dict())
    with pytest.raises(ValueError, match=r"gamma=0\.9 disagrees"):
        fb.to_torchrl(next(fb.StepMerger(fb.GymStepper(short))), gamma=0.9)
    with pytest.raises(ValueError, match="would become 'observation'"):
        fb.to_torchrl(sequences.set("observation", sequences["obs"]))


def test_torchrls_own_rollout_becomes_a_sound_stream():
    envs = SerialEnv(2, lambda: GymEnv("CartPole-v1", max_episode_steps=14))
    theirs = envs.rollout(80, break_when_any_done=False)
    steps = fb.from_torchrl(theirs, as_steps=True)
    assert fb.audit(steps).findings == []
    assert sum(map(len, fb.StepMerger([steps]))) == 160
    close(steps[steps["env_id"] == 1]["next_obs"], theirs["next", "observation"][1])
    with pytest.raises(ValueError, match="use a StepMerger"):
        fb.from_torchrl(MultiStep(0.9, 3)(theirs))


@pytest.mark.long
def test_torchrls_dqn_has_our_n_step_targets_and_learns():
    net = mlp(4, 2)
    loss = DQNLoss(QValueActor(net, in_keys=["observation"], action_space="categorical"), action_space="categorical")
    loss.make_value_estimator(gamma=0.9)
    updater, optimiser = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 3e-3)
    rows = torch.cat(list(fb.StepMerger(fb.GymStepper(short, seed=0, max_steps=200), gamma=0.9)))
    assert rows["terminated"].any()
    assert (rows["truncated"] & (rows["span"] < 3)).any()
    q = net(rows["obs"]).gather(1, rows["action"][:, None])[:, 0]
    error = rows["reward"] + rows["discount"] * net(rows["next_obs"]).amax(1) - q
    close(loss(fb.to_torchrl(rows, gamma=0.9))["loss"], error.square().mean())
    assert not loss(fb.to_torchrl(rows.exclude("span")))["loss"].isclose(error.square().mean())

    steps = fb.StepMerger(fb.GymStepper("CartPole-v1", num_envs=8, seed=0, max_steps=3200), gamma=0.9)
    for batch in fb.ExperienceReplay(steps, fb.ReplayBuffer(4000, seed=0), 128, steps_per_batch=8):
        descend(optimiser, loss(fb.to_torchrl(batch, gamma=0.9)))
        updater.step()
    trial = fb.EpisodeStats(fb.GymStepper("CartPole-v1", lambda obs: net(obs).argmax(1), seed=0, max_steps=1000))
    list(trial)
    assert trial.mean_return > 60


def test_torchrls_sac_finds_the_value_of_an_endless_reward_from_n_step_rows():
    def endless():
        env = gym.make("fastrl/Endless-v0")
        return gym.wrappers.TransformAction(env, lambda action: 0, gym.spaces.Box(-1, 1, (1,)))

    head = TensorDictModule(nn.Sequential(mlp(1, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    q = ValueOperator(mlp(2, 1), in_keys=["observation", "action"])
    loss = SACLoss(actor, q, alpha_init=1e-6, fixed_alpha=True, target_entropy=-1, num_qvalue_nets=1)
    loss.make_value_estimator(gamma=0.75)
    updater, optimiser = SoftUpdate(loss, tau=0.3), torch.optim.Adam(loss.parameters(), 1e-2)
    steps = fb.StepMerger(fb.GymStepper(endless, seed=0, max_steps=150), gamma=0.75)
    for batch in fb.ExperienceReplay(steps, fb.ReplayBuffer(200, seed=0), 32):
        descend(optimiser, loss(batch := fb.to_torchrl(batch, gamma=0.75)))
        updater.step()
    with loss.qvalue_network_params[0].to_module(loss.qvalue_network):
        assert loss.qvalue_network(batch)["state_action_value"].mean().item() == pytest.approx(4, abs=0.2)


def test_torchrls_ppo_learns_from_our_rollouts():
    net, critic = mlp(4, 2), mlp(4, 1)
    options = {"return_log_prob": True, "default_interaction_type": InteractionType.RANDOM}
    head = TensorDictModule(net, ["observation"], ["logits"])
    actor = ProbabilisticActor(head, ["logits"], distribution_class=torch.distributions.Categorical, **options)
    loss = ClipPPOLoss(actor, ValueOperator(critic, in_keys=["observation"]), normalize_advantage=True)
    optimiser = torch.optim.Adam(loss.parameters(), 3e-3)

    def policy(obs):
        action = (distribution := torch.distributions.Categorical(logits=net(obs))).sample()
        return {"action": action, "log_prob": distribution.log_prob(action)}

    stats = fb.EpisodeStats(fb.GymStepper("CartPole-v1", policy, num_envs=8, seed=0, max_steps=6000), window=20)
    batches = fb.Minibatcher(fb.AdvantageBuffer(stats, critic, size=512), 256, epochs=5, seed=0)
    assert loss(fb.to_torchrl(next(batches)))["kl_approx"].abs() < 1e-6
    for batch in batches:
        descend(optimiser, loss(fb.to_torchrl(batch)))
    assert stats.mean_return > 60


def distinct(samples):
    columns = [each.flatten(1).double() for each in samples._replace(discounts=None)[:5]]
    discount = 1 if samples.discounts is None else samples.discounts
    rows = torch.cat([*columns, (1 - samples.dones) * discount], 1)
    return {tuple(row) for row in rows.round(decimals=4).tolist()}


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("normalized", [False, True])
def test_sb3_gets_the_samples_of_its_own_buffers(n, normalized):
    envs, options = DummyVecEnv([short] * 2), {"n_steps": n, "gamma": 0.5} if n > 1 else {}
    envs = VecNormalize(envs, norm_reward=n == 1) if normalized else envs
    samples = []
    for kind in (ReplayBuffer, NStepReplayBuffer if n > 1 else TheirBuffer):
        given = {"replay_buffer_class": kind, "replay_buffer_kwargs": options}
        model = DQN("MlpPolicy", envs, buffer_size=999, optimize_memory_usage=kind is ReplayBuffer, seed=0, **given)
        model.learning_starts = 999
        samples.append(model.learn(200).replay_buffer)
    ours, theirs = (distinct(each.sample(5000, envs if normalized else None)) for each in samples)
    assert ours <= theirs
    assert len(ours) >= 200 - 2 * (n - 1)  # Theirs cuts the newest windows short, and ours lets them wait.


def test_sb3s_dqn_runs_on_dicts_of_pooled_frames_through_a_second_learn_and_a_saved_buffer(tmp_path):
    def make():
        space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), state=short().observation_space)

        def observe(obs):
            return {"image": np.full((36, 36, 1), int(obs[2] * 1e4) % 256, np.uint8), "state": obs}

        return gym.wrappers.TransformObservation(short(), observe, space)

    given = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99}}
    model = DQN("MultiInputPolicy", make(), buffer_size=999, optimize_memory_usage=True, seed=0, **given)
    model.learn(110).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    rows = model.learn(110).replay_buffer.buffer[:]
    assert model._n_updates > 0
    assert (model.replay_buffer.pos, model.replay_buffer.full) == (len(rows), False)
    assert fb.audit(rows).findings == []
    assert ((rows["span"] < 3) & ~rows["terminated"] & ~rows["truncated"]).any()  # The break between the two.
    with pytest.raises(ValueError, match="gamma"):
        DQN("MlpPolicy", short(), replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"n_steps": 3})


def test_sb3s_dqn_runs_on_compressed_frames_with_a_sampler(tmp_path):
    def train(**options):
        given = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options | {"seed": 0}}
        return DQN("CnnPolicy", "fastrl_buffers.examples._tasks:Catch-v0", buffer_size=90, seed=0, **given).learn(120)

    plain, compressed = train(sampler=fb.Recent(5)), train(sampler=fb.Recent(5), compress=True)
    close(compressed.policy.state_dict(), plain.policy.state_dict(), rtol=0, atol=0)
    compressed.save_replay_buffer(tmp_path / "buffer")
    compressed.load_replay_buffer(tmp_path / "buffer")
    ours = compressed.replay_buffer
    assert ours.buffer.nbytes < plain.replay_buffer.buffer.nbytes / 20
    newest = {row.numpy().tobytes() for row in ours.buffer[-5:]["obs"]}
    assert {row.numpy().tobytes() for row in ours.sample(200).observations} == newest
    with pytest.raises(ValueError, match="SB3's algorithms set no priorities"):
        train(sampler=fb.Prioritized())


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 1)])
def test_sb3_goes_on_with_a_saved_buffer_under_another_number_of_envs(n, before, after, tmp_path):
    def model(envs):
        given = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": n, "gamma": 0.5}}
        return DQN("MlpPolicy", DummyVecEnv([short] * envs), buffer_size=999, train_freq=1, seed=envs, **given)

    model(before).learn(33).save_replay_buffer(tmp_path / "buffer")
    (loaded := model(after)).load_replay_buffer(tmp_path / "buffer")
    rows = loaded.learn(120).replay_buffer.buffer[:]
    assert loaded._n_updates > 0
    assert 153 - after * (n - 1) <= len(rows["obs"].unique(dim=0)) == len(rows) <= 153
    assert [part["env_id"].unique().tolist() for part in (rows[:33], rows[33:])] == [[*range(before)], [*range(after)]]
    assert rows["obs"][33].tolist() not in rows["next_obs"][:33].tolist()
    if n > 1:
        assert rows["episode_id"][:33].max() < rows["episode_id"][33:].min()


def test_a_nan_in_sb3s_observations_is_no_break():
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    buffer = ReplayBuffer(99, space, gym.spaces.Discrete(2), n_steps=3, gamma=0.5)
    for t in range(8):
        obs, next_obs = np.float32([[[t, np.nan]], [[t + 1, np.nan]]])
        buffer.add(obs, next_obs, np.zeros(1, int), np.ones(1), np.zeros(1, bool), [{}])
    assert buffer.buffer[:]["span"].tolist() == [3] * 6


def test_sb3s_sac_learns():
    given = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.99}}
    given |= {
        "policy_kwargs": {"net_arch": [32]},
        "learning_rate": 0.01,
        "ent_coef": 0.01,
        "batch_size": 64,
        "tau": 0.1,
    }
    model = SAC("MlpPolicy", "fastrl/Walk-v0", buffer_size=999, optimize_memory_usage=True, seed=0, **given).learn(400)
    assert model.predict(np.zeros(1, np.float32), deterministic=True)[0] > 0.8


@pytest.mark.long
def test_no_extra_is_imported_with_the_package():
    code = "from fastrl_buffers import *; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"stable_baselines3", "torchrl", "ray", "matplotlib", "minari", "av"} & set(loaded)
