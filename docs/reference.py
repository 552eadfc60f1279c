"""`make api` writes api.md from the docstrings."""

import inspect
import re
from pathlib import Path

import fastrl_buffers as fb
from fastrl_buffers.core.pipe import derived
from fastrl_buffers.core.settings import Setting

PAGE = Path(__file__).with_name("api.md")
TOPICS = {  # Each topic's public names, in the order of the page.
    "Pipes": "Pipe Rows Want Spec",
    "Text and ragged leaves": "Ragged graph",
    "Stepping envs": "GymStepper AsyncStepper MultiAgentStepper Recorder ActionLimits",
    "Scores and logging": "EpisodeStats evaluate scalars write_scalars Progress",
    "Reshaping a stream": "Interleave concat FrameSkip EpisodicLife NanGuard Unroller Minibatcher RandomShift Prefetch",
    "Returns and advantages": "StepMerger first_last AdvantageBuffer Returns Groups gae lambda_returns vtrace retrace",
    "Normalising": "Normalizer UpdateNormalizer ScaleRewards stats",
    "Buffers": "ReplayBuffer Mixer Table",
    "Filling and sampling": "ExperienceReplay Store fill Batches Epochs",
    "Samplers": "Uniform Prioritized Recent OnlineQueue Sampler",
    "Units": "NStep Offsets Sequences Episodes Hindsight Unit",
    "Datasets": "read_lerobot read_minari read_demo read_arrays write_lerobot write_minari Dataset",
    "A robot that learns online": "WriteLeRobot follow_lerobot Weights",
    "Reward signals and imitation": "RewardSignals RewardSignal Extrinsic Curiosity GAIL Cloning",
    "Checkpoints": "save load open_buffer Checkpointer",
    "Ray": "RayStepper ShardedBuffer RayReplay RateLimiter",
    "Diagnostics": "audit view_episode plot_returns plot_values Timers timed",
    "Adapters": "to_torchrl from_torchrl",
}
FOR_THE_PACKAGE = {  # Members that users neither call nor override.
    fb.Rows: "values handles tensors array leaves copies copy with_own_columns shared with_layout are_arrays "
    "followed_by with_columns with_fixed_handles",
    fb.Ragged: "kind numbers host_lengths entries_in_order map_values shape nbytes ndim dtype device is_cpu "
    "requires_grad",
    fb.Table: "append repair export absorb",
}


def signature(name: str, function: object) -> str:
    """Without annotations, which are in the source."""
    given = inspect.signature(function)
    kept = [each.replace(annotation=each.empty) for each in given.parameters.values() if each.name != "self"]
    text = str(given.replace(parameters=kept, return_annotation=given.empty))
    return name + re.sub(r"<object .*?>", "...", re.sub(r"<function (\w+) at \w+>", r"\1", text))


def prose(doc: str) -> str:
    """Its `Args:` as a list."""
    parts = re.split(r"^Args:\n((?:    .*\n?)+)", doc, flags=re.M)
    parts[1::2] = [re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", part, flags=re.M) for part in parts[1::2]]
    return "".join(parts)


def members(cls: type) -> list[str]:
    """Each public method and property is listed under the class of ours that first describes it."""
    lines = []
    for name, member in inspect.getmembers(cls):
        owners = [base for base in cls.__mro__ if name in vars(base)]
        exported = any(base.__name__ in fb.__all__ for base in owners if base is not cls)
        is_described = inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property | derived)
        listed = name[0] != "_" and not exported and is_described and name not in FOR_THE_PACKAGE.get(cls, "").split()
        if listed and not isinstance(member, Setting) and owners[0].__module__.startswith(fb.__name__):
            title = name if isinstance(member, property | derived) else signature(name, member)
            lines.append(f"- `.{title}` {' '.join((member.__doc__ or '').split())}".rstrip())
    return lines


def fixed_settings(cls: type) -> str:
    settings = dict(inspect.getmembers(cls, lambda member: isinstance(member, Setting)))
    names = [f"`{name}`" for name in inspect.signature(cls).parameters if name in settings and settings[name].fixed]
    return f"Fixed once it is built: {', '.join(names)}." if names else ""


def anchors() -> dict[str, str]:
    """Returns the anchor of each topic and name. Of headings that differ only in case, the later gets a number."""
    found: dict[str, str] = {}
    for heading in (heading for topic, names in TOPICS.items() for heading in (topic, *names.split())):
        anchor = heading.lower().replace(" ", "-")
        found[heading] = f"{anchor}-1" if anchor in found.values() else anchor
    return found


def contents() -> str:
    link = {heading: f"[{heading}](#{anchor})" for heading, anchor in anchors().items()}
    rows = [f"| {link[topic]} | {', '.join(link[name] for name in names.split())} |" for topic, names in TOPICS.items()]
    return "\n".join(["| topic | names |", "|---|---|", *rows])


def entry(name: str) -> list[str]:
    value = getattr(fb, name)
    parts = [f"### {name}", f"`{signature(name, value)}`", prose(inspect.getdoc(value))]
    return [*parts, fixed_settings(value), "\n".join(members(value))] if inspect.isclass(value) else parts


def page() -> str:
    parts = [
        "# API reference",
        "`make api` generates this page from the docstrings. All names are in `fastrl_buffers`. A class's arguments "
        "[read back, and can be assigned](pipes.md#settings) unless they are listed as fixed.",
        contents(),
    ]
    for topic, names in TOPICS.items():
        parts += [f"## {topic}", *(part for name in names.split() for part in entry(name))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
