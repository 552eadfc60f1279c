"""The contract, row by row and in plain Python. It shares no code with the package."""

from tests.support.streams import by_lane


def flagged(row):
    return row["terminated"] or row["truncated"]


def runs(rows):
    """Each lane's rows, cut wherever one does not continue the one before."""
    found = []
    for lane in by_lane(rows).values():
        for before, row in zip([None, *lane], lane, strict=False):
            expected = before and not flagged(before) and (before["episode_id"], before["step_id"] + 1)
            if expected != (row["episode_id"], row["step_id"]):
                found.append([])
            found[-1].append(row)
    return found


def windows(rows, n, stride=1):
    return [run[i : i + n] for run in runs(rows) for i in range(len(run)) if run[i]["step_id"] % stride == 0]


def merged(rows, n, gamma, stride=1):
    """n-step rows, lane by lane."""
    return [
        window[0]
        | {key: window[-1][key] for key in ("next_obs", "terminated", "truncated")}
        | {
            "reward": sum(gamma**i * row["reward"] for i, row in enumerate(window)),
            "span": len(window),
            "discount": 0.0 if window[-1]["terminated"] else gamma ** len(window),
        }
        for window in windows(rows, n, stride)
    ]


def advantage(rollout, i, value, gamma, lam):
    row = rollout[i]
    span, discount = row.get("span", 1), row.get("discount", 0.0 if row["terminated"] else gamma)
    delta = row["reward"] + discount * value(row["next_obs"]) - value(row["obs"])
    step = row["step_id"]
    for j, later in enumerate(rollout):
        if j > i and later["env_id"] == row["env_id"] and not flagged(row):
            if later["episode_id"] != row["episode_id"] or later["step_id"] <= step:
                break
            step = later["step_id"]
            if step == row["step_id"] + span:
                return delta + discount * lam**span * advantage(rollout, j, value, gamma, lam)
    return delta


def episodes(rows):
    """Whole episodes as (lane, return, length), in the order in which they end."""
    whole = [run for run in runs(rows) if run[0]["step_id"] == 0 and flagged(run[-1])]
    whole.sort(key=lambda run: rows.index(run[-1]))
    return [(run[0]["env_id"], sum(row["reward"] for row in run), len(run)) for run in whole]


def chains(rows, cross):
    """The runs, with each that ends in a flag joined to the next of its lane if that starts at step 0."""
    found = []
    for run in runs(rows):
        last = found and found[-1][-1]
        if cross and last and last["env_id"] == run[0]["env_id"] and flagged(last) and run[0]["step_id"] == 0:
            found[-1] += run
        else:
            found.append(run)
    return found


def sequences(rows, length, burn_in=0, stride=1, cross_episodes=False, pad=False, prioritize_ends=False):
    """For each eligible start, the real steps before it and those from it on."""
    found = []
    for chain in chains(rows, cross_episodes):
        for start, row in enumerate(chain):
            if prioritize_ends and flagged(chain[-1]) and len(chain) >= length:
                start = min(start, len(chain) - length)
            if row["step_id"] % stride == 0 and (pad or start + length <= len(chain)):
                found.append((chain[max(0, start - burn_in) : start], chain[start : start + length]))
    return found


def whole_episodes(rows, min_length=1):
    return [([], run) for run in runs(rows) if run[0]["step_id"] == 0 and flagged(run[-1]) and len(run) >= min_length]


def shifted(rows, row, steps):
    """The row that lies `steps` steps along this row's run, or else the run's end, and the steps to it."""
    run = next(run for run in runs(rows) if row in run)
    place = min(max(run.index(row) + steps, 0), len(run) - 1)
    return run[place], place - run.index(row)
