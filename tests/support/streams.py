"""Step streams as lists of plain dicts, and Hypothesis strategies for ragged ones."""

import torch
from hypothesis import strategies as st
from tensordict import TensorDict

IDS = ("env_id", "episode_id", "step_id")
LANES = (0, 1, -1, 7, 1 << 32, 3 << 40, 2**63 - 1, -(2**63))
ENDS = ("terminated", "truncated", "both")
BREAKS = ("dropped", "restarted", "abandoned", "headless")


def episode(rewards, end=None, *, lane=0, number=0, first_obs=0.0):
    """One lane's rows, whose obs counts up from `first_obs`. `end` names the last row's flag."""
    return [
        {
            "obs": first_obs + t,
            "next_obs": first_obs + t + 1,
            "action": t,
            "reward": float(reward),
            "terminated": end == "terminated" and t == len(rewards) - 1,
            "truncated": end == "truncated" and t == len(rewards) - 1,
            "env_id": lane,
            "episode_id": number,
            "step_id": t,
        }
        for t, reward in enumerate(rewards)
    ]


def to_item(rows, without=(), strided=False):
    columns = {key: torch.tensor([row[key] for row in rows]) for key in rows[0] if key not in without}
    if strided:
        columns = {key: column.repeat_interleave(2, 0)[::2] for key, column in columns.items()}
    return TensorDict(columns, [len(rows)])


def to_items(rows, sizes=(1,), **options):
    """The rows cut into items, whose sizes cycle through `sizes`."""
    items, start = [], 0
    while start < len(rows):
        size = sizes[len(items) % len(sizes)]
        items.append(to_item(rows[start : start + size], **options))
        start += size
    return items


def to_rows(items):
    tables = [{key: column.tolist() for key, column in item.items(True, True)} for item in items]
    return [dict(zip(table, values, strict=True)) for table in tables for values in zip(*table.values(), strict=True)]


def column(items, key):
    return [value for item in items for value in item[key].tolist()]


def by_lane(rows):
    lanes = {}
    for row in rows:
        lanes.setdefault(row["env_id"], []).append(row)
    return lanes


@st.composite
def ragged(draw, lanes=LANES, breaks=True, least=1):
    """Interleaved lanes with sparse ids, episodes of any length from 1, and breaks. Each obs is unique."""
    ids = draw(st.lists(st.sampled_from(lanes), min_size=1, max_size=4, unique=True))
    events = ("on",) * 9 + ENDS + (BREAKS if breaks else ())
    steps = st.tuples(st.sampled_from(ids), st.integers(-8, 8), st.sampled_from(events))
    count = draw(st.integers(least, 40))
    state = {lane: (0, draw(st.integers(0, 2)) if breaks else 0, 1000.0 + i) for i, lane in enumerate(ids)}
    rows = []
    for serial, (lane, reward, event) in enumerate(draw(st.lists(steps, min_size=count, max_size=count))):
        number, step, obs = state[lane]
        rows.append(
            {
                "obs": obs,
                "next_obs": 2.0 * serial,
                "action": serial,
                "reward": float(reward),
                "terminated": event in ("terminated", "both"),
                "truncated": event in ("truncated", "both", "headless"),
                "env_id": lane,
                "episode_id": number,
                "step_id": step,
            }
        )
        place = {"on": (number, step + 1), "dropped": (number, step + 2), "restarted": (number, 0)}
        place["abandoned"] = (number + 1, step + 1)  # Only the episode tells of this one.
        place["headless"] = (number + 1, 1)  # The episode ends, and the next one's first row is lost.
        state[lane] = (*place.get(event, (number + 1, 0)), 2.0 * serial + (event != "on"))
    return rows


sizes = st.lists(st.integers(1, 12), min_size=1, max_size=4)
fractions = st.sampled_from([0.0, 0.5, 0.9, 1.0])


@st.composite
def streams(draw):
    """Rows, and the ids that items may leave out without losing anything."""
    without = draw(st.sampled_from([(), (), (), ("env_id",), IDS[1:], ("episode_id",), ("step_id",), IDS]))
    return draw(ragged((0,) if "env_id" in without else LANES, breaks=not set(without) - {"env_id"})), without
