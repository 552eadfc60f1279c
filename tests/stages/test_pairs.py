"""Each pair of built-in stages, in both orders, is right or is refused when it is built.

The reference for a pair is its second stage on a plain list of the first one's items, taken one at a time. The stages'
own tests hold each of them to a row-by-row reference on such lists.
"""

import itertools
from functools import partial

import pytest
import torch

import fastrl_buffers as fb
from tests.support.envs import VECTORS, Counting
from tests.support.stages import Passing

GAMMA = 0.5


def replay(source, unit=None):
    return fb.ExperienceReplay(source, fb.ReplayBuffer(200, unit=unit, seed=0), 3, steps_per_batch=9)


STAGES = {
    "AdvantageBuffer": lambda source: fb.AdvantageBuffer(source, lambda obs: obs[:, 0] / 4, size=16, gamma=GAMMA),
    "concat": lambda source: fb.concat([source]),
    "demux": lambda source: fb.Pipe.demux(source, 1, lambda item: torch.zeros(len(item), dtype=torch.int64))[0],
    "EpisodeStats": fb.EpisodeStats,
    "EpisodicLife": partial(fb.EpisodicLife, key="action"),
    "ExperienceReplay": replay,
    "ExperienceReplay of NStep": lambda source: replay(source, fb.NStep(2, GAMMA)),
    "ExperienceReplay of Sequences": lambda source: replay(source, fb.Sequences(2)),
    "filter": lambda source: fb.Pipe.filter(source, lambda item: item["step_id"].reshape(len(item), -1)[:, 0] != 6),
    "FrameSkip": partial(fb.FrameSkip, k=2),
    "Groups": lambda source: fb.Groups(fb.Returns(source, GAMMA), 2, "truncated", normalize=True),
    "Interleave": lambda source: fb.Interleave([source]),
    "map": lambda source: fb.Pipe.map(source, lambda item: {"reward": item["reward"] + 1}),
    "Minibatcher": partial(fb.Minibatcher, num_batches=1, seed=0),
    "Minibatcher of sequences": partial(fb.Minibatcher, batch_size=2, sequence_length=2, seed=0),
    "NanGuard": fb.NanGuard,
    "NanGuard that drops": partial(fb.NanGuard, on_error="drop"),
    "Prefetch": fb.Prefetch,
    "Progress": fb.Progress,
    "RandomShift": partial(fb.RandomShift, keys=["image"], layout="CHW", seed=0),
    "Returns": partial(fb.Returns, gamma=GAMMA),
    "RewardSignals": lambda source: fb.RewardSignals(source, {"env": fb.Extrinsic(gamma=GAMMA, strength=2)}),
    "ScaleRewards": partial(fb.ScaleRewards, gamma=GAMMA),
    "StepMerger": partial(fb.StepMerger, n=2, gamma=GAMMA),
    "Store": lambda source: fb.Store(source, fb.ReplayBuffer(200)),
    "Unroller": partial(fb.Unroller, length=3),
    "UpdateNormalizer": lambda source: fb.UpdateNormalizer(source, fb.Normalizer((1,))),
}

# What each stage makes, and what it cannot take.
DRAWN = {name for name in STAGES if name.startswith("ExperienceReplay")}
SHUFFLED = {"Minibatcher", "Minibatcher of sequences"}
SEQUENCES = {"Unroller", "Minibatcher of sequences", "ExperienceReplay of Sequences"}
MERGED = {"StepMerger", "ExperienceReplay of NStep"}
NOT_STEPS_IN_ORDER = DRAWN | SHUFFLED | SEQUENCES | MERGED
REFUSES = {
    "AdvantageBuffer": DRAWN | SHUFFLED | SEQUENCES | {"AdvantageBuffer"},
    "concat": SEQUENCES,
    "EpisodeStats": NOT_STEPS_IN_ORDER,
    "EpisodicLife": NOT_STEPS_IN_ORDER | {"AdvantageBuffer", "Groups", "Returns"},
    "ExperienceReplay": SEQUENCES | {"ScaleRewards"},
    "ExperienceReplay of NStep": NOT_STEPS_IN_ORDER | {"ScaleRewards"},
    "ExperienceReplay of Sequences": NOT_STEPS_IN_ORDER | {"ScaleRewards"},
    "FrameSkip": NOT_STEPS_IN_ORDER | {"RewardSignals", "AdvantageBuffer", "Groups"},
    "Groups": NOT_STEPS_IN_ORDER | {"AdvantageBuffer", "Groups", "Returns"},
    "Interleave": SEQUENCES,
    "Minibatcher of sequences": NOT_STEPS_IN_ORDER,
    "Returns": NOT_STEPS_IN_ORDER | {"Returns"},
    "RewardSignals": MERGED | {"ScaleRewards", "AdvantageBuffer", "Groups"},
    "ScaleRewards": NOT_STEPS_IN_ORDER | {"AdvantageBuffer", "Groups"},
    "StepMerger": NOT_STEPS_IN_ORDER,
    "Store": SEQUENCES | {"ScaleRewards"},
    "Unroller": NOT_STEPS_IN_ORDER,
    "UpdateNormalizer": DRAWN,
}


def steps():
    def policy(obs):
        return {"action": obs[:, 0].long() % 3, "image": obs[:, :, None] + torch.arange(9.0).view(3, 3)}

    factories = [partial(Counting, 5, "terminated", (1, -2, 4)), partial(Counting, 7, "truncated", (3, 1))]
    return fb.GymStepper(VECTORS["sync-SAME_STEP"](factories), policy, max_steps=60)


def plain(items):
    return [(item.shape, {key: leaf.tolist() for key, leaf in item.items(True, True)}) for item in items]


@pytest.mark.parametrize("first", STAGES)
def test_each_stage_after_this_one_is_right_or_refused(first):
    items = list(STAGES[first](steps()))
    assert items
    refused = set()
    for second in STAGES:
        try:
            pair = STAGES[second](STAGES[first](steps()))
        except ValueError:
            refused.add(second)
            continue
        if first in DRAWN and second in ("ExperienceReplay", "Store"):  # A `map` between them could drop that key.
            with pytest.raises(ValueError, match="reserves the key 'index'"):
                next(pair)
            continue
        if first == "Groups" and second in ("AdvantageBuffer", "Returns"):  # Here too, a `map` could drop the keys.
            with pytest.raises(ValueError, match=r"reserves the key '(advantage|return_to_go)'"):
                next(pair)
            continue
        with pair, STAGES[second](Passing(items)) as reference:
            found, expected = plain(pair), plain(reference)
        assert found == expected, second
        assert found, second
    assert refused == {second for second, firsts in REFUSES.items() if first in firsts}


@pytest.mark.parametrize("between", sorted(STAGES.keys() - {"EpisodicLife", "Groups", "Returns"}))
def test_a_stage_between_returns_and_groups_leaves_the_advantages_right_or_is_refused(between):
    def groups(stage):
        return fb.Groups(stage(fb.Returns(steps(), GAMMA)), 2, "truncated", baseline="leave_one_out")

    def advantages(pipe):
        with pipe:
            keys = "env_id", "episode_id", "advantage"
            return [sorted(set(zip(*(item[key].tolist() for key in keys)))) for item in pipe]

    if between in NOT_STEPS_IN_ORDER | {"AdvantageBuffer"}:
        with pytest.raises(ValueError, match=r"^Groups "):
            groups(STAGES[between])
    elif between in ("map", "RewardSignals", "ScaleRewards"):
        with pytest.raises(ValueError, match="'reward' was changed after Returns"):
            advantages(groups(STAGES[between]))
    else:
        assert advantages(groups(STAGES[between])) == advantages(groups(lambda source: source)) != []


@pytest.mark.parametrize(("first", "second"), [*itertools.combinations(["StepMerger", "Unroller", "Returns"], 2)])
def test_behind_a_list_a_stage_goes_by_the_keys_of_the_rows(first, second):
    items = list(STAGES[first](steps()))
    with pytest.raises(ValueError, match=r"already merged|one batch dimension"):
        next(STAGES[second](items))
