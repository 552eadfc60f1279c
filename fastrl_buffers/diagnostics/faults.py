"""The faults that an audit knows, and the checks of observations and flags that find them."""

from collections.abc import Iterator

import numpy as np

from .step_scan import Evidence

Found = tuple[str, np.ndarray, str]  # A kind, the rows, and what was seen in them.
KINDS = {  # The likely cause, and the fix.
    "autoreset_filler": (
        "A vector env in NEXT_STEP mode spends the step after an episode's end on its reset, and that was recorded.",
        "Drop each lane's row after a flag, or record with GymStepper or Recorder.",
    ),
    "reset_next_obs": (
        "The env was reset within the step, and what it returned was stored as next_obs.",
        "Take next_obs from info['final_obs'] (SB3: 'terminal_observation'), or record with GymStepper or Recorder.",
    ),
    "aliased_obs": (
        "The env overwrites one array, and obs was not copied before the step.",
        "Copy each observation as soon as the env returns it.",
    ),
    "interleaved_envs": (
        "Rows of several envs take turns, and nothing tells them apart.",
        "Give each row an int64 'env_id'.",
    ),
    "discontinuous_obs": (
        "Rows are missing or out of order, two envs share an env_id, or obs and next_obs were processed differently.",
        "Give each env its own env_id and each row its step_id, and process both observations alike.",
    ),
    "time_limit_as_terminal": (
        "A time limit was recorded as terminated, as `done` does, so values are not bootstrapped there.",
        "Set truncated and not terminated. All is well if the task itself ends then, and obs shows the time.",
    ),
    "not_finite": (
        "An env, a policy or a normaliser has diverged or divided by zero.",
        "Put a NanGuard right after the stepper, which names the first such step.",
    ),
    "wrong_advantage": (
        "They were computed across envs or episode ends, from one `done` flag, from other rewards, or by a critic "
        "whose dropout or batch norm was in training mode.",
        "Compute them with AdvantageBuffer or gae, from both flags and V of the true next_obs.",
    ),
}


def of_values(seen: Evidence) -> Iterator[Found]:
    for key, rows in seen.not_finite.items():
        yield "not_finite", np.concatenate(rows), f"{key!r} holds NaN or inf"


def of_observations(seen: Evidence) -> Found | None:
    """What makes the order of rows unfit for further checks."""
    obs, next_obs = seen.columns["obs"], seen.columns["next_obs"]
    if seen.columns["shared"].any():
        return "aliased_obs", np.flatnonzero(seen.columns["shared"]), "obs and next_obs are the same memory"
    rows = np.flatnonzero((seen.after >= 0) & ~seen.ended)
    if seen.shuffled:
        marks, after = seen.marks[["episode_id", "step_id"]], seen.after[rows]
        twins = rows[(marks[rows] == marks[after]) & (obs[rows] != obs[after])]
        if len(twins) >= max(3, 0.01 * len(rows)) and not seen.layout.has("index"):
            return "discontinuous_obs", twins, "the next row has the same lane, episode and step, but another obs"
        if len(rows) >= 20 and (obs == next_obs).all() and (obs != obs[0]).any():
            return "aliased_obs", rows, "next_obs equals obs throughout"
        return None
    moved = rows[obs[seen.after[rows]] != obs[rows]]
    if len(moved) >= 3 and (still := next_obs[moved] == obs[moved]).mean() > 0.95:
        return "aliased_obs", moved[still], "next_obs equals obs, although the next row's obs differs"
    if "env_id" not in seen.columns:
        jumps = rows[next_obs[rows] != obs[seen.after[rows]]]
        jumps = jumps[seen.successor[jumps] < 0] if seen.merged else jumps
        first = jumps[:1000]
        many = len(jumps) >= max(3, 0.2 * len(rows)) and (not seen.merged or len(jumps) > 0.9 * len(rows))
        if many and np.isin(next_obs[first], obs[: first[-1] + 100_000]).mean() > 0.5:
            return "interleaved_envs", jumps, "an unflagged next_obs is not the next row's obs, but another's"
    rows = np.flatnonzero(seen.successor >= 0)
    if len(jumps := rows[next_obs[rows] != obs[seen.successor[rows]]]) >= max(3, 0.2 * len(rows)):
        return "discontinuous_obs", jumps, "an unflagged next_obs is not the obs of the step that follows"
    return None


def of_episode_ends(seen: Evidence) -> Iterator[Found]:
    """Both faults make an episode begin with the last one's final next_obs. They differ in where the reset lies."""
    obs, next_obs, distance = (seen.columns[name] for name in ("obs", "next_obs", "distance"))
    known = seen.last & (seen.after >= 0) & ((distance > 0) | (distance[seen.after] > 0))
    by_chance = len(np.unique(obs[:2000])) < 0.9 * len(obs[:2000])  # Observations recur, so one match proves nothing.
    ends = []
    for flagged in (seen.terminated, ~seen.terminated):
        rows = np.flatnonzero(known & flagged)
        joined = rows[next_obs[rows] == obs[seen.after[rows]]]
        if len(joined) >= max(5 if by_chance else 1, 0.9 * len(rows)):
            ends.append(joined)
    if not ends:
        return
    last = np.sort(np.concatenate(ends))
    first, paid = (
        seen.after[last],
        (seen.columns.get("reward", np.zeros(seen.count)) != 0).reshape(seen.count, -1).any(1),
    )
    others_pay = paid.sum() > 0.9 * (seen.count - len(first))
    leaps_late = np.median(distance[first]) > np.median(distance[last])
    if not paid[first].any() and (others_pay or leaps_late):
        yield (
            "autoreset_filler",
            first,
            "the row after an episode's end leads from its final observation, with reward 0",
        )
    else:
        yield "reset_next_obs", last, "an episode's last next_obs is the first obs of the next"


def of_time_limits(seen: Evidence, fillers: bool) -> Iterator[Found]:
    """Episodes pile up at a length that none passes, in states that differ. `fillers` are no steps."""
    lengths = seen.lengths - fillers * (seen.marks["episode_id"] > 0)
    longest = lengths.max()
    at_limit = seen.last & (lengths == longest)
    rows, just_before = np.flatnonzero(at_limit), (seen.last & (lengths == longest - 1)).sum()
    piled = longest >= 5 and len(rows) >= (3 if longest >= 10 else 10) + 4 * just_before
    one_goal = "next_obs" in seen.columns and len(np.unique(seen.columns["next_obs"][rows])) == 1
    passed = (~seen.ended & (lengths == longest)).any()
    if piled and seen.terminated[rows].all() and not (one_goal or passed):
        yield (
            "time_limit_as_terminal",
            rows,
            f"episodes are terminated after exactly {longest} steps, and none is longer",
        )
