"""evaluate: plays a fixed number of episodes, and leaves a training run as it found it."""

import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.rows import ONE_STEP, Want
from ..core.seeding import Stream, seeded_generator
from ..core.user_code import in_eval_mode
from ..envs.backends.kinds import as_known_env
from ..envs.gym_stepper import GymStepper
from ..envs.make import list_entries, make_envs
from ..envs.multiagent.stepper import TurnLanes
from ..envs.scoring import scoring_of
from ..envs.stepper import Stepper
from ..stages.episode_stats import EpisodeStats
from ..stages.prefetch import not_read_ahead
from .scores import Scorer, not_the_score
from .video import Camera, check_video_path, filming

_TO_AN_EPISODES_END = Want(1024, until_episode_end=True)


def evaluate(
    env: Any,
    policy: Callable[[Any], Any] | None = None,
    episodes: int = 20,
    *,
    video: str | os.PathLike[str] | None = None,
    **options: Any,
) -> TensorDictBase:
    """Plays exactly `episodes` episodes, and returns each one's `return`, `length`, `terminated` and `env_id`.

    The return is the game's own score: that of a RecordEpisodeStatistics, if the env has one. An env that is known to
    clip its rewards is refused. Each lane plays a share that is fixed beforehand, so short episodes are not favoured.
    The policy's modules are in eval mode meanwhile, and the global random generators are put back afterwards.

    Args:
        env: As for GymStepper. Envs that you have made yourself are left open. It may also be any stepper, such as an
            AsyncStepper, or a MultiAgentStepper, whose episodes have an `agent_id` too. A stepper that is training on
            these envs goes on with new episodes, behind a break.
        policy: As for GymStepper. A stepper uses its own, unless one is given.
        video: An .mp4 file to which the first lane's episodes are filmed.
        options: GymStepper's, such as `num_envs`. A `seed` repeats an evaluation, on other episodes than training has
            from that seed. With `info={"success": False}`, the result has each episode's last `success`, and
            `success_once`. Text comes as a Ragged of the last values. If episodes may never end, give `max_steps`.
    """
    episodes = check_int("episodes", episodes)
    path = None if video is None else check_video_path(video)
    if options.pop("render", False) and path is None:
        raise TypeError("render=True would keep no frame; pass video='eval.mp4'")
    with ExitStack() as cleanup:
        cleanup.enter_context(_own_random_numbers(env.seed if isinstance(env, Stepper) else options.get("seed")))
        if isinstance(env, Stepper):
            if options:
                raise TypeError(f"env is a stepper already, so give it {list(options)} when you build it")
            stepper = env
        else:
            stepper = _build_stepper(env, policy, options, path is not None, cleanup)
        cleanup.enter_context(not_read_ahead([stepper, *stepper._fb_other_users().values()]))
        if stepper is env and policy is not None:
            cleanup.callback(setattr, stepper, "policy", stepper.policy)
            stepper.policy = policy
        scorer = Scorer(stepper, episodes)
        camera = None if path is None else cleanup.enter_context(filming(stepper, path))
        cleanup.enter_context(stepper._fb_lent_for_evaluation())
        cleanup.enter_context(in_eval_mode(stepper.policy))
        if isinstance(stepper._fb_backend, TurnLanes):
            stepper._fb_backend.on_first_turn = scorer.on_first_turn
            cleanup.callback(setattr, stepper._fb_backend, "on_first_turn", None)
        _play(stepper, scorer, camera)
    return scorer.scores()


def _build_stepper(env: Any, policy: Any, options: dict[str, Any], renders: bool, cleanup: ExitStack) -> Stepper:
    """`cleanup` closes the envs that are made here."""
    made = cleanup.enter_context(ExitStack())
    envs = make_envs(list_entries(env, options.get("num_envs")), made, renders, as_known_env)
    info = options.get("info") or {}
    if scoring_of(envs).is_recorded and isinstance(info, Mapping):
        options["info"] = {**info, "episode": {**info.get("episode", {}), "r": math.nan}}
    options.setdefault("first_env_id", 0)  # All ranks of a group play the same episodes.
    stepper = GymStepper(envs, policy, **options)
    if stepper._fb_other_users():  # A factory has returned the training run's env.
        made.pop_all()
    return stepper


def _play(stepper: Stepper, scorer: Scorer, camera: Camera | None) -> None:
    stats, first_lane = EpisodeStats(stepper, scorer.on_episode, info=scorer.info_names), scorer.lanes[0]
    may_be_clipped = stepper._fb_saver.scoring.may_clip
    while not scorer.is_done:
        is_filmed = scorer.shares[first_lane] > 0
        try:
            rows = stats.pull(ONE_STEP if camera is not None and is_filmed else _TO_AN_EPISODES_END)
        except StopIteration:
            raise ValueError(
                f"max_steps={stepper.max_steps} ended the run after {len(scorer.played)} of "
                f"{len(scorer.played) + sum(scorer.shares.values())} episodes; raise it, or give the env a TimeLimit"
            ) from None
        stats._fb_catch_up()
        if camera is not None and is_filmed:
            camera.film(rows, first_lane)
        may_be_clipped = may_be_clipped and bool(rows["reward"].abs().max() <= 1)
    if may_be_clipped:
        raise not_the_score("it may have clipped its rewards; make it by gym.make_vec, with reward_clipping=False")
    stepper._fb_backend.info_watch.finish()


@contextmanager
def _own_random_numbers(seed: int | None) -> Iterator[None]:
    """Seeds the global generators, from which policies and some envs draw, and afterwards puts them back."""
    own_seed = int(seeded_generator(seed, Stream.EVALUATION_POLICY).integers(2**32))
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(own_seed)
            random.seed(own_seed)
            np.random.seed(own_seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
