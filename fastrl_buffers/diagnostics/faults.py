"""The faults that `audit` knows, with the checks that find them in observations and flags."""

from typing import NamedTuple

import numpy as np

from .step_scan import StepScan


class Fault(NamedTuple):
    """What a check has found."""

    kind: str  # A key of `ADVICE`.
    rows: np.ndarray
    symptom: str


class Advice(NamedTuple):
    cause: str
    fix: str


ADVICE = {
    "autoreset_filler": Advice(
        "A vector env in NEXT_STEP mode spends the step after an episode's end on its reset, and that was recorded.",
        "Drop each lane's row after a flag, or record with GymStepper or Recorder.",
    ),
    "reset_next_obs": Advice(
        "The env was reset within the step, and what it returned was stored as next_obs.",
        "Take next_obs from info['final_obs'] (SB3: 'terminal_observation'), or record with GymStepper or Recorder. "
        "The env must copy that observation before it resets.",
    ),
    "aliased_obs": Advice(
        "The env overwrites one array, and obs was not copied before the step.",
        "Copy each observation as soon as the env returns it.",
    ),
    "interleaved_envs": Advice(
        "Rows of several envs take turns, and nothing tells them apart.",
        "Give each row an int64 'env_id'.",
    ),
    "discontinuous_obs": Advice(
        "Rows are missing or out of order, two envs share an env_id, or obs and next_obs were processed differently.",
        "Give each env its own env_id and each row its step_id, and process both observations alike.",
    ),
    "time_limit_as_terminal": Advice(
        "A time limit was recorded as terminated, as `done` does, so values are not bootstrapped there.",
        "Set truncated and not terminated. All is well if the task itself ends then, and obs shows the time.",
    ),
    "not_finite": Advice(
        "An env, a policy or a normaliser has diverged or divided by zero.",
        "Put a NanGuard right after the stepper, which names the first such step.",
    ),
    "wrong_advantage": Advice(
        "They were computed across envs or episode ends, from one `done` flag, from other rewards, or by a critic "
        "whose dropout or batch norm was in training mode.",
        "Compute them with AdvantageBuffer or gae, from both flags and V of the true next_obs.",
    ),
}


def check_finite(scan: StepScan) -> list[Fault]:
    """Finds each key that holds NaN or inf."""
    return [
        Fault("not_finite", np.concatenate(rows), f"{key!r} holds NaN or inf") for key, rows in scan.not_finite.items()
    ]


def check_observations(scan: StepScan) -> Fault | None:
    """Finds observations that are aliased or do not follow one another. Such rows are unfit for the other checks."""
    same_memory = scan.columns["same_memory"]
    if same_memory.any():
        return Fault("aliased_obs", np.flatnonzero(same_memory), "obs and next_obs are the same memory")
    rows = np.flatnonzero((scan.next_in_lane >= 0) & ~scan.flagged)  # The rows that the lane's next row should follow.
    if scan.shuffled:
        return _check_shuffled_observations(scan, rows)
    return _check_aliasing(scan, rows) or _check_interleaving(scan, rows) or _check_continuity(scan)


def _check_shuffled_observations(scan: StepScan, rows: np.ndarray) -> Fault | None:
    obs, next_obs = scan.columns["obs"], scan.columns["next_obs"]
    ids = scan.marks[["episode_id", "step_id"]]
    next_rows = scan.next_in_lane[rows]
    clashing = rows[(ids[rows] == ids[next_rows]) & (obs[rows] != obs[next_rows])]
    if len(clashing) >= max(3, 0.01 * len(rows)) and not scan.layout.has("index"):
        return Fault("discontinuous_obs", clashing, "the next row has the same lane, episode and step, but another obs")
    if len(rows) >= 20 and (obs == next_obs).all() and (obs != obs[0]).any():
        return Fault("aliased_obs", rows, "next_obs equals obs throughout")
    return None


def _check_aliasing(scan: StepScan, rows: np.ndarray) -> Fault | None:
    obs, next_obs = scan.columns["obs"], scan.columns["next_obs"]
    env_moved = rows[obs[scan.next_in_lane[rows]] != obs[rows]]
    unchanged = next_obs[env_moved] == obs[env_moved]
    if len(env_moved) >= 3 and unchanged.mean() > 0.95:
        return Fault("aliased_obs", env_moved[unchanged], "next_obs equals obs, although the next row's obs differs")
    return None


def _check_interleaving(scan: StepScan, rows: np.ndarray) -> Fault | None:
    if "env_id" in scan.columns:
        return None
    jumps = rows[scan.jumps(rows, scan.next_in_lane)]
    if scan.merged:
        jumps = jumps[scan.successor[jumps] < 0]
    if len(jumps) < max(3, 0.2 * len(rows)) or (scan.merged and len(jumps) <= 0.9 * len(rows)):
        return None
    sample = jumps[:1000]
    found_elsewhere = np.isin(scan.columns["next_obs"][sample], scan.columns["obs"][: sample[-1] + 100_000])
    if found_elsewhere.mean() > 0.5:
        return Fault("interleaved_envs", jumps, "an unflagged next_obs is not the next row's obs, but another's")
    return None


def _check_continuity(scan: StepScan) -> Fault | None:
    rows = np.flatnonzero(scan.successor >= 0)
    jumps = rows[scan.jumps(rows, scan.successor)]
    if len(jumps) >= max(3, 0.2 * len(rows)):
        return Fault("discontinuous_obs", jumps, "an unflagged next_obs is not the obs of the step that follows")
    return None


def check_episode_ends(scan: StepScan) -> Fault | None:
    """Finds the two autoreset mistakes, which both make an episode begin with the final `next_obs` of the one before.

    They differ in where the reset lies: in a filler row after the episode's end, or in its last row's `next_obs`.
    """
    last_rows = _ends_joined_to_next_episode(scan)
    if not len(last_rows):
        return None
    first_rows = scan.next_in_lane[last_rows]
    reward = scan.columns.get("reward", np.zeros(scan.count))
    rewarded = (reward != 0).reshape(scan.count, -1).any(1)
    other_rows_are_rewarded = rewarded.sum() > 0.9 * (scan.count - len(first_rows))
    distance = scan.columns["obs_distance"]
    reset_is_in_first_row = np.median(distance[first_rows]) > np.median(distance[last_rows])
    if not rewarded[first_rows].any() and (other_rows_are_rewarded or reset_is_in_first_row):
        symptom = "the row after an episode's end leads from its final observation, with reward 0"
        return Fault("autoreset_filler", first_rows, symptom)
    return Fault("reset_next_obs", last_rows, "an episode's last next_obs is the first obs of the next")


def _ends_joined_to_next_episode(scan: StepScan) -> np.ndarray:
    """Returns the episodes' last rows whose `next_obs` is the next episode's first `obs`, if nearly all are so.

    Terminations and truncations are judged apart, since a loop may get only one of them wrong.
    """
    distance = scan.columns["obs_distance"]
    obs_moves = (distance > 0) | (distance[scan.next_in_lane] > 0)
    checkable = scan.ends_episode & (scan.next_in_lane >= 0) & obs_moves
    sample = scan.columns["obs"][:2000]
    obs_recur = len(np.unique(sample)) < 0.9 * len(sample)  # Then one match may be chance.
    is_joined = np.zeros(scan.count, np.bool_)
    for has_this_flag in (scan.terminated, ~scan.terminated):
        rows = np.flatnonzero(checkable & has_this_flag)
        joined = rows[~scan.jumps(rows, scan.next_in_lane)]
        if len(joined) >= max(5 if obs_recur else 1, 0.9 * len(rows)):
            is_joined[joined] = True
    return np.flatnonzero(is_joined)


def check_time_limits(scan: StepScan, has_fillers: bool) -> Fault | None:
    """Finds a time limit that is flagged as terminal: many episodes end at the greatest length, in different states.

    With `has_fillers`, each episode after a lane's first begins with an autoreset row, which is not counted as a step.
    """
    lengths = scan.episode_length
    if has_fillers:
        lengths = lengths - (scan.marks["episode_id"] > 0)
    longest = lengths.max()
    at_limit = np.flatnonzero(scan.ends_episode & (lengths == longest))
    one_step_shorter = np.count_nonzero(scan.ends_episode & (lengths == longest - 1))
    pile_up = longest >= 5 and len(at_limit) >= (3 if longest >= 10 else 10) + 4 * one_step_shorter
    all_reach_one_goal = "next_obs" in scan.columns and len(np.unique(scan.columns["next_obs"][at_limit])) == 1
    one_goes_on = (~scan.flagged & (lengths == longest)).any()
    if pile_up and scan.terminated[at_limit].all() and not (all_reach_one_goal or one_goes_on):
        symptom = f"episodes are terminated after exactly {longest} steps, and none is longer"
        return Fault("time_limit_as_terminal", at_limit, symptom)
    return None
