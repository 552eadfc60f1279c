"""What the examples share that is no algorithm: the command line, checkpoints and the report."""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import fastrl_buffers as fb
from fastrl_buffers.examples import _tasks  # noqa: F401 - It registers the examples' own envs.

EVALUATION_STEP_LIMIT = 10_000  # For envs that have no time limit of their own.


def parse(
    description: str | None,
    actions: tuple[type, ...],
    env: str = "CartPole-v1",
    steps: int = 100_000,
    offline: bool = False,
    workers: bool = False,
    video: bool = True,
    eval_episodes: int = 20,
    more: Callable[[argparse.ArgumentParser], None] | None = None,
) -> argparse.Namespace:
    """Reads the command line, refuses at once what would fail later, and seeds torch."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default=env, help="a gymnasium id (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=steps, help="env steps to train for (default: %(default)s)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the learning curve, as .png, .svg or .pdf")
    parser.add_argument("--log", type=Path, metavar="FILE", help="save each episode's last step and return, as CSV")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save the run there, and resume it if it is")
    parser.add_argument("--save-every", type=int, default=5000, metavar="STEPS", help="default: %(default)s")
    parser.add_argument(
        "--eval-episodes",
        type=int,
        default=eval_episodes,
        metavar="N",
        help="to play at the end (default: %(default)s)",
    )
    if video:
        parser.add_argument("--video", type=Path, metavar="FILE", help="film those episodes, as .mp4")
    parser.set_defaults(video=None)
    if offline:
        parser.add_argument("--offline", type=int, default=0, metavar="ROWS", help="mix in this many fixed rows")
    if workers:
        parser.add_argument("--workers", type=int, default=0, metavar="N", help="step the envs in up to N processes")
    if more:
        more(parser)
    args = parser.parse_args()
    if workers and args.workers < 0:
        parser.error("--workers must be at least 0")
    if offline and args.offline < 0:
        parser.error("--offline must be at least 0")
    if min(args.steps, args.save_every) < 1 or min(args.seed, args.eval_episodes) < 0:
        parser.error("--steps and --save-every must be at least 1, and --seed and --eval-episodes at least 0")
    if args.checkpoint and args.checkpoint.is_file():
        parser.error(f"--checkpoint {args.checkpoint} is a file, but must be a folder")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: install the extra fastrl_buffers[plot]")
    if args.plot and not (args.plot.suffix.lower() in (".png", ".svg", ".pdf") and args.plot.parent.is_dir()):
        parser.error(f"--plot {args.plot} must end in .png, .svg or .pdf, and lie in a folder that exists")
    if args.video and not (args.video.suffix.lower() == ".mp4" and args.video.parent.is_dir()):
        parser.error(f"--video {args.video} must end in .mp4, and lie in a folder that exists")
    if args.video and importlib.util.find_spec("av") is None:
        parser.error("--video needs PyAV: pip install av")
    if args.log and not args.log.parent.is_dir():
        parser.error(f"--log {args.log} must lie in a folder that exists")
    if args.env.startswith("ALE/") and importlib.util.find_spec("ale_py") is None:
        parser.error(f"--env {args.env} needs ALE: install the extra fastrl_buffers[atari]")
    try:
        with make_env(args.env) as made:
            if args.video and "rgb_array" not in made.metadata.get("render_modes", ()):
                parser.error(f"--env {args.env} renders no frames for --video")
            if not isinstance(made.action_space, actions):
                kinds = " or ".join(kind.__name__ for kind in actions)
                parser.error(f"--env {args.env} has the actions {made.action_space}, but this example needs {kinds}")
    except (gym.error.Error, ImportError) as error:
        parser.error(f"--env {args.env}: {error}")
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The networks are so small that more threads only add overhead.
    return args


def make_env(env_id: str, **options: Any) -> gym.Env[Any, Any]:
    """The env with vectors for observations."""
    env = gym.make(env_id, **options)
    if not (isinstance(env.observation_space, gym.spaces.Box) and len(env.observation_space.shape) == 1):
        env = gym.wrappers.FlattenObservation(env)
    return env


class Run:
    """A stepper's learning curve and checkpoints. `stats` passes the steps on, unless they are in Ray actors."""

    def __init__(self, stepper: fb.GymStepper | fb.AsyncStepper | fb.RayStepper, args: argparse.Namespace) -> None:
        self._stepper, self._args = stepper, args
        self._curve: list[tuple[int, float]] = []
        if isinstance(stepper, fb.RayStepper):
            stepper.on_episode = self._on_episode
        else:
            self.stats = fb.EpisodeStats(stepper, self._on_episode)

    def _on_episode(self, episode: dict[str, Any]) -> None:
        self._curve.append((self._stepper.steps, episode["return"]))

    @contextmanager
    def resumable(self, batches: fb.Pipe, also: Sequence[Any] = (), **parts: Any) -> Iterator[fb.Pipe]:
        """With --checkpoint, the graph is saved with the `parts`, which have state dicts, and goes on from there."""
        folder = self._args.checkpoint
        pipe = batches if folder is None else self._resumed(batches, also, parts)
        try:
            with fb.Progress(pipe, self._args.env) as shown:
                yield shown
        except FileExistsError as error:
            raise SystemExit(f"--checkpoint {error}") from error
        except KeyboardInterrupt:
            self._save_curve()
            advice = "the same command resumes from any save" if folder else "--checkpoint FOLDER would save a run"
            print(f"stopped at step {self._stepper.steps:,}; {advice}", file=sys.stderr)
            raise SystemExit(128 + signal.SIGINT) from None

    def _resumed(self, batches: fb.Pipe, also: Sequence[Any], parts: dict[str, Any]) -> fb.Pipe:
        def extra() -> dict[str, Any]:
            states = {name: part.state_dict() for name, part in parts.items()}
            return states | {"torch": torch.get_rng_state(), "curve": np.array(self._curve)}

        pipe = fb.Checkpointer(batches, self._args.checkpoint, every=self._args.save_every, extra=extra, also=also)
        try:
            saved = pipe.resume()
        except (ValueError, OSError) as error:
            raise SystemExit(f"--checkpoint {error}") from error
        if saved is not None:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            torch.set_rng_state(saved["torch"])
            self._curve = saved["curve"].tolist()
            print(f"resumed at step {self._stepper.steps:,}")
        return pipe

    @property
    def done(self) -> float:
        """The share of the run that is done."""
        return min(1, self._stepper.steps / self._args.steps)

    def finish(self, policy: Callable[[Any], Any], env: Any = None, **options: Any) -> None:
        """Saves the curve if that was asked for, and prints the policy's mean return on new episodes of `env`."""
        self._save_curve()
        if env is None:
            env = make_env(self._args.env, render_mode="rgb_array") if self._args.video else make_env(self._args.env)
            env = gym.wrappers.TimeLimit(env, EVALUATION_STEP_LIMIT)
        goal = getattr(env.unwrapped.spec, "reward_threshold", None)  # For the mean of 20 training episodes.
        for (step, _), mean in list(zip(self._curve, self._means()))[19:]:
            if goal is not None and mean >= goal:
                print(f"solved at step {step:,.0f}")
                break
        if self._curve:
            last = self._curve[-100:]
            print(f"training return: {np.mean(last, 0)[1]:.1f}, over the last {len(last)} episodes")
        with closing(env):
            if count := self._args.eval_episodes:
                print(f"playing {count} episodes to evaluate; --eval-episodes sets how many", file=sys.stderr)
                episodes = fb.evaluate(env, policy, count, seed=self._args.seed, video=self._args.video, **options)
                print(f"evaluation return: {episodes['return'].mean():.1f}")

    def _save_curve(self) -> None:
        if self._args.plot:
            self._plot()
        if self._args.log:
            curve = np.reshape(self._curve, (-1, 2))
            np.savetxt(self._args.log, curve, "%.10g", ",", header="step,return", comments="")

    def _means(self) -> list[float]:
        returns = np.array(self._curve).reshape(-1, 2)[:, 1]
        return [returns[max(0, i - 19) : i + 1].mean() for i in range(len(returns))]

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        steps, returns = np.array(self._curve).reshape(-1, 2).T
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(steps, returns, ".", color="C0", alpha=0.25, label="episode")
        axes.plot(steps, self._means(), color="C0", label="mean of the last 20")
        axes.set(title=self._args.env, xlabel="env steps", ylabel="return in training")
        axes.legend()
        figure.savefig(self._args.plot, dpi=120)
