"""HIL-SERL (Luo et al., 2024): a robot learns from its cameras as it works, and a person corrects it.

The actor drives the robot, and the learner trains its policy. Start them in either order, in two terminals. They share
only the run's folder, so either may be killed and started again. The actor runs until Ctrl-C.

python -m fastrl_buffers.examples.hil_serl actor
python -m fastrl_buffers.examples.hil_serl learner  # Its evaluation return is the share that the policy solves alone.
python -m fastrl_buffers.examples.hil_serl learner --demos my-demos

In the run's folder, the actor writes `episodes`, and the learner writes `weights` and `checkpoint`. Without --demos,
the learner first records `demos` there, on a simulated robot of its own.
"""

import argparse
import copy
import math
import signal
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples import _tasks  # noqa: F401 - It registers the robot.

ROBOT, TASK, RATE = "Plug-v0", "Put the plug into the green socket.", 10  # The rate is in steps a second.
CAMERAS, JOINTS, ACTIONS = ("top", "wrist"), 3, 3
PATIENCE, TAKEOVER = 3, 4  # After so many steps without progress, the person drives for so many.
DEMO_STEPS, CAPACITY = 200, 100_000

UPDATES, BATCH_SIZE = 2, 64  # The critics learn from each of so many batches, and then the policy from the last.
UPDATES_PER_STEP = 4  # A learner that is further ahead of the robot waits for it.
GAMMA, TAU, LEARNING_RATE, FIRST_ALPHA = 0.9, 0.02, 1e-3, 0.01
SHIFT, CHANNELS, FEATURES, WIDTH = 2, 16, 16, 128  # The shift is in pixels, and the features are each camera's.
PUBLISH_EVERY, SAVE_EVERY, EVALUATION_EPISODES = 50, 200, 100  # The first two count the critics' updates.


class Person(gym.Wrapper[Any, Any, Any, Any]):
    """Stands in for a person with a joystick, who takes over if the plug gets no closer for `patience` steps."""

    def __init__(self, env: gym.Env[Any, Any], patience: int) -> None:
        super().__init__(env)
        self.patience = patience

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.closest, self.steps_astray, self.steps_to_drive = math.inf, 0, 0
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        way = self.get_wrapper_attr("way_to_socket")()
        distance = float(np.linalg.norm(way))
        self.steps_astray = 0 if distance < self.closest - 0.2 else self.steps_astray + 1
        self.closest = min(self.closest, distance)
        if self.steps_astray >= self.patience and not self.steps_to_drive:
            self.steps_to_drive = TAKEOVER
        if not self.steps_to_drive:
            return self.env.step(action)

        self.closest, self.steps_to_drive = distance, self.steps_to_drive - 1
        tremor = self.np_random.normal(0, 0.2, ACTIONS)
        executed = (way / max(1, abs(way).max()) + tremor).clip(-1, 1).astype(np.float32)
        obs, reward, terminated, truncated, info = self.env.step(executed)
        return obs, reward, terminated, truncated, info | {"executed": executed, "intervened": True}


def robot(patience: int, **options: Any) -> fb.GymStepper:
    """Its rows hold the action that was executed, whether it was the policy's or the person's."""
    env = Person(gym.make(ROBOT), patience)
    return fb.GymStepper(env, action_from_info="executed", info={"intervened": False}, **options)


def mlp(inputs: int, outputs: int) -> nn.Module:
    """LayerNorm keeps a critic from overrating the actions that it has not seen, as in RLPD (Ball et al., 2023)."""
    layers = [nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()]
    layers += [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


def camera_encoder() -> nn.Module:
    layers = [nn.Conv2d(3, CHANNELS, 4, 4), nn.ReLU(), nn.Conv2d(CHANNELS, CHANNELS, 3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(
        *layers, nn.Linear(CHANNELS * 6 * 6, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh()
    )  # For 32×32.


class Policy(nn.Module):
    """All that the actor needs. The critics share its encoders, and they alone train those."""

    size = len(CAMERAS) * FEATURES + JOINTS

    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict({name: camera_encoder() for name in CAMERAS})
        self.head = mlp(self.size, 2 * ACTIONS)

    def features(self, obs: TensorDictBase) -> Tensor:
        seen = [encoder(obs[name].permute(0, 3, 1, 2) / 255) for name, encoder in self.encoders.items()]
        return torch.cat([*seen, 4 * obs["state"] - 2], 1)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action, and its log-probability."""
        mean, log_std = self.head(features).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 1)
        raw = mean + log_std.exp() * noise
        squash = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log(1 - tanh(raw)**2)
        return raw.tanh(), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - squash).sum(1)

    def act(self, obs: TensorDictBase) -> Tensor:
        return self.sample(self.features(obs))[0]

    def best_action(self, obs: TensorDictBase) -> Tensor:
        return self.head(self.features(obs))[:, :ACTIONS].tanh()


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(Policy.size + ACTIONS, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Both estimates, `[batch, 2]`."""
        inputs = torch.cat([features, action], 1)
        return torch.cat([net(inputs) for net in self.nets], 1)


class SAC(nn.Module):
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.policy, self.critics = Policy(), Critics()
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(FIRST_ALPHA)))
        self.register_buffer("updates", torch.tensor(0))
        self.acting: list[Tensor] = [*self.policy.head.parameters(), self.log_alpha]
        trained = [*self.acting, *self.policy.encoders.parameters(), *self.critics.parameters()]
        self.optimiser = torch.optim.Adam(trained, LEARNING_RATE, fused=True)  # It skips those without a gradient.

    def update(self, batches: TensorDictBase) -> None:
        """Learns from `[UPDATES, BATCH_SIZE]` rows. The targets have no entropy bonus, which would drown the reward."""
        for batch in batches.unbind(0):
            with torch.no_grad():
                features = self.policy.features(batch["next_obs"])
                next_value = self.targets(features, self.policy.sample(features)[0]).amin(1)
                target = batch["reward"] + GAMMA * ~batch["terminated"] * next_value  # A truncation bootstraps.
            features = self.policy.features(batch["obs"])
            self.optimiser.zero_grad()
            (self.critics(features, batch["action"]) - target[:, None]).square().mean().backward()
            self.optimiser.step()
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters()):
                slow.detach().lerp_(fast.detach(), TAU)
            self.updates += 1

        features = features.detach()
        action, log_prob = self.policy.sample(features)
        policy_loss = self.log_alpha.detach().exp() * log_prob - self.critics(features, action).mean(1)
        alpha_loss = self.log_alpha * (ACTIONS - log_prob.detach())  # Aims at an entropy of -1 each.
        self.optimiser.zero_grad()
        (policy_loss + alpha_loss).mean().backward(inputs=self.acting)
        self.optimiser.step()


def actor(args: argparse.Namespace) -> None:
    policy, weights = Policy(), fb.Weights(args.run / "weights")
    version = weights.load_into(policy)  # Until the learner has published, the policy is untrained.
    stepper = robot(PATIENCE, policy=policy.act, rate=RATE, seed=args.seed + version)  # New scenes after a restart.
    intervened: deque[bool] = deque(maxlen=10 * RATE)
    with fb.WriteLeRobot(stepper, args.run / "episodes", task=TASK) as writer:
        for step in writer:
            intervened.append(bool(step["info", "intervened"]))
            if step["terminated"] or step["truncated"]:
                version = weights.load_into(policy)
            if stepper.steps % (5 * RATE) == 0:
                print(
                    f"step {stepper.steps:,}: {np.mean(intervened):.0%} of the last {len(intervened)} intervened, "
                    f"{writer.saved:,} episodes saved, weights {version:,}, {stepper.late_steps:,} late steps",
                    flush=True,
                )


def demonstrations(args: argparse.Namespace) -> fb.ReplayBuffer:
    """The actor never touches them, and a dataset is written whole or not at all, so nothing races."""
    path = args.demos or args.run / "demos"
    with robot(patience=0, seed=args.seed + 1_000_000, max_steps=DEMO_STEPS) as person_alone:
        if not args.demos and not path.exists():
            fb.write_lerobot(person_alone, path, RATE, TASK, video=True, partial=False)
        person_alone.rate = RATE  # So `fill` refuses demos of another rate.
        buffer = fb.ReplayBuffer(CAPACITY, optimize_memory=True, seed=args.seed + 1)
        try:
            with fb.read_lerobot(path) as reader:
                return fb.fill(reader, buffer, like=person_alone, defaults={("info", "intervened"): True})
        except (ValueError, OSError) as error:
            raise SystemExit(f"--demos {path}: {error}") from error


def learner(args: argparse.Namespace) -> None:
    sac, weights = SAC(), fb.Weights(args.run / "weights")
    online, demos = fb.ReplayBuffer(CAPACITY, optimize_memory=True, seed=args.seed), demonstrations(args)
    arrivals = fb.follow_lerobot(args.run / "episodes", wait=False)
    halves = fb.Batches(fb.Mixer([online, demos], [1, 1]), (UPDATES, BATCH_SIZE))
    images = [(obs, name) for obs in ("obs", "next_obs") for name in CAMERAS]
    shifted = fb.RandomShift(halves, images, layout="HWC", pad=SHIFT, seed=args.seed)

    # The buffers and the place in the episodes are saved together, so what came after a save is read again, once.
    def state() -> dict[str, Any]:
        return {"sac": sac.state_dict(), "optimiser": sac.optimiser.state_dict(), "torch": torch.get_rng_state()}

    batches = fb.Checkpointer(
        shifted, args.run / "checkpoint", every=SAVE_EVERY // UPDATES, extra=state, also=[arrivals]
    )
    with arrivals, batches:
        if saved := batches.resume():
            sac.load_state_dict(saved["sac"])
            sac.optimiser.load_state_dict(saved["optimiser"])
            torch.set_rng_state(saved["torch"])
        print(f"starting at update {sac.updates:,}, with {len(online):,} steps and {len(demos):,} of demos", flush=True)

        while sac.updates < args.updates:
            for episode in arrivals:
                steps = episode.exclude("task_index")
                online.add(steps)
                demos.add(steps[steps["info", "intervened"]])
            received = online.indices.stop  # It counts those that have left the buffer too.
            if sac.updates >= UPDATES_PER_STEP * received:
                time.sleep(1 / RATE)
                continue

            sac.update(next(batches))
            if sac.updates % PUBLISH_EVERY == 0:
                weights.publish(sac.policy)
            if sac.updates % SAVE_EVERY == 0:
                intervened = online[-10 * RATE :]["info", "intervened"].float()
                print(
                    f"update {sac.updates:,}: {received:,} steps, {intervened.mean():.0%} of the last "
                    f"{len(intervened)} intervened",
                    flush=True,
                )
        fb.save([batches, arrivals], batches.path, state())
    weights.publish(sac.policy)

    episodes = fb.evaluate(ROBOT, sac.policy.best_action, EVALUATION_EPISODES, num_envs=25, seed=args.seed)
    print(f"evaluation return: {episodes['return'].mean():.2f}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=("actor", "learner"))
    parser.add_argument("--run", type=Path, default="plug-run", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--demos", type=Path, metavar="FOLDER", help="learner: a LeRobot dataset with rewards")
    parser.add_argument("--updates", type=int, default=6000, help="learner: when to stop (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.run.is_file():
        parser.error(f"--run {args.run} is a file, but must be a folder")
    if args.updates < 1 or args.seed < 0:
        parser.error("--updates must be at least 1, and --seed at least 0")
    return args


def main() -> None:
    args = parse()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Each of the two processes has one core.
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink to numbers that CPUs are slow on.
    try:
        {"actor": actor, "learner": learner}[args.command](args)
    except FileExistsError as error:  # Such as a second learner in the same folder.
        raise SystemExit(f"--run {args.run}: {error}") from error
    except KeyboardInterrupt:
        print("stopped; the same command resumes the run", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None


if __name__ == "__main__":
    main()
