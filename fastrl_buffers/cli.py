"""The command `fastrl-buffers`, with its subcommands `info`, `episodes`, `audit`, `convert`, `split` and `compile`."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from . import __version__
from .checkpoint.api import open_buffer
from .checkpoint.describe import describe
from .checkpoint.folder import is_checkpoint
from .core.layout import Layout, leaves_and_count
from .core.leaves import key_path
from .datasets.arrays.layouts import LAYOUTS
from .datasets.base_reader import Dataset
from .datasets.concat import concat
from .datasets.detect_format import is_lerobot, read_any
from .datasets.draft import Draft, drafting_together
from .datasets.lerobot.reader import downloaded_episodes
from .datasets.lerobot.writer import write_lerobot
from .datasets.minari.writer import write_minari
from .datasets.replacing import require_unused
from .datasets.text import is_text_field
from .diagnostics.audit import audit
from .system.escaping import escaped, escaped_lines
from .warm_up import compile_usual_kernels

_EXIT_OK = 0
_EXIT_ERROR = 1
_EXIT_FINDINGS = 3
_EXIT_INTERRUPTED = 130

_LEROBOT_ONLY_FLAGS = ("fps", "task", "video", "append")
_MOST_TASKS_SHOWN = 20


def _open_dataset(name: str, args: argparse.Namespace) -> Dataset:
    if is_checkpoint(Path(name)):
        raise ValueError(f"{name} is a checkpoint; give open_buffer's result to write_minari or write_lerobot")
    keys = [tuple(key.split("/")) for key in args.keys] if args.keys else None
    source = read_any(name, args.episodes, args.follow_links, args.layout, keys=keys, rename=dict(args.rename or ()))
    try:
        return source.without(args.drop) if args.drop else source
    except ValueError as error:
        raise ValueError(str(error).replace("episodes", "--drop", 1)) from None


def _rename_entry(text: str) -> tuple[str, tuple[str, ...]]:
    old, equals, new = text.rpartition("=")
    if not (old and equals and new):
        raise argparse.ArgumentTypeError(f"{text!r} must have the form OLD=NEW, as in state=obs/state")
    return old, tuple(new.split("/"))


def _run_compile(args: argparse.Namespace) -> int:
    for group in compile_usual_kernels():
        print(f"compiled: {group}", flush=True)
    return _EXIT_OK


# info


def _run_info(args: argparse.Namespace) -> int:
    path = Path(args.path)
    facts = describe(path) if is_checkpoint(path) else _describe_dataset(args)
    lines = []
    for name, fact in facts:
        if isinstance(fact, Layout):
            for key, field in fact.fields.items():
                lines.append((f"  {'/'.join(key_path(key))}", str(field)))
        else:
            lines.append((name, str(fact)))
    width = max(len(name) for name, _ in lines)
    for name, text in lines:
        print(escaped(f"{name:{width}}  {text}".rstrip()))
    return _EXIT_OK


def _describe_dataset(args: argparse.Namespace) -> list[tuple[str, object]]:
    """Returns the facts to print, by name. Of a LeRobot dataset that is partly downloaded, it describes that part."""
    remark = ""
    if args.episodes is None and is_lerobot(Path(args.path)):
        downloaded, listed = downloaded_episodes(Path(args.path), args.follow_links)
        if 0 < len(downloaded) < listed:
            args.episodes = downloaded
            remark = f"of the {listed:,} listed; the others' files are missing"

    with _open_dataset(args.path, args) as source:
        facts: list[tuple[str, object]] = [
            ("format", source.format),
            ("episodes", f"{len(source.episodes):,} {remark}"),
            ("rows", f"{source.rows:,}"),
        ]
        if source.fps:
            facts.append(("fps", source.fps))
        if source.metadata.get("robot_type"):
            facts.append(("robot", source.metadata["robot_type"]))
        for index, text in islice(source.tasks.items(), _MOST_TASKS_SHOWN):
            facts.append((f"task {index}", repr(text)))
        if len(source.tasks) > _MOST_TASKS_SHOWN:
            facts.append(("tasks", f"{len(source.tasks):,} in all"))
        if source.episodes:
            leaves, _ = leaves_and_count(next(source))
            facts.append(("", Layout.of(leaves)))
    return facts


# episodes


def _run_episodes(args: argparse.Namespace) -> int:
    with _open_dataset(args.path, args) as source:
        print(f"{'episode':>8} {'length':>8} {'return':>12}  task")
        for row in source.episode_table():
            total = ", ".join(f"{value:g}" for value in np.ravel(row["return"]))
            print(escaped(f"{row['episode']:8} {row['length']:8} {total:>12}  {row['task'] or ''}").rstrip())
    return _EXIT_OK


# audit


def _run_audit(args: argparse.Namespace) -> int:
    source = open_buffer(args.path, args.which) if is_checkpoint(Path(args.path)) else _open_dataset(args.path, args)
    with source:
        report = audit(source, args.max_steps or None)
    print(escaped_lines(repr(report)))
    return _EXIT_FINDINGS if report.findings else _EXIT_OK


# convert and split


def _run_convert(args: argparse.Namespace) -> int:
    if len(args.src) > 1 and (args.episodes or args.drop):
        raise ValueError("--episodes and --drop number the episodes of one SRC; convert the others with --append")
    with ExitStack() as stack:
        sources = [stack.enter_context(_open_dataset(name, args)) for name in args.src]
        is_in_place = sources[0].path.resolve().is_relative_to(Path(args.dst).expanduser().resolve())
        _write(sources, args.dst, args, is_curation=bool(len(sources) > 1 or args.drop or args.append or is_in_place))
    _report(sources, args.dst)
    return _EXIT_OK


def _run_split(args: argparse.Namespace) -> int:
    targets = [Path(args.train).expanduser().resolve(), Path(args.valid).expanduser().resolve()]
    with ExitStack() as stack:
        source = stack.enter_context(_open_dataset(args.src, args))
        pairs = [targets, targets[::-1], *([source.path.resolve(), target] for target in targets)]
        if any(inner.is_relative_to(outer) for inner, outer in pairs):
            raise ValueError(
                "TRAIN and VALID must be two folders apart, and neither may hold SRC; choose new ones for the two parts"
            )
        parts = [stack.enter_context(part) for part in source.split(args.validation, args.seed)]
        drafts = stack.enter_context(drafting_together(targets))
        for target in targets:
            require_unused(target, args.overwrite)
        for part, draft in zip(parts, drafts):
            _write([part], draft, args, is_curation=True)
    _report(parts[:1], args.train)
    _report(parts[1:], args.valid)
    return _EXIT_OK


def _report(sources: list[Dataset], path: str) -> None:
    print(escaped(f"wrote {sum(source.rows for source in sources):,} rows to {path}"))


def _write(sources: list[Dataset], path: str | Draft, args: argparse.Namespace, is_curation: bool) -> None:
    steps = sources[0] if len(sources) == 1 else concat(sources)
    options = {"overwrite": args.overwrite, "rows_only": args.rows_only}
    if _target_format(sources[0], args, is_curation) == "minari":
        if wrong_flags := _given_lerobot_flags(args):
            raise ValueError(f"{wrong_flags[0]} is only for --to lerobot")
        is_copy = all(source.format.startswith("Minari") for source in sources)
        print(
            f"writing Minari, as {args.data_format or (sources[0].format.split()[1] if is_copy else 'hdf5')}",
            flush=True,
        )
        write_minari(steps, path, data_format=args.data_format, **options)
    else:
        if args.data_format:
            raise ValueError("--data-format is only for --to minari")
        if args.fps is None and sources[0].fps is None and not args.append:
            raise ValueError(f"a LeRobot dataset needs --fps, which {sources[0].path} does not store")
        task = (
            args.task
            if args.task is not None or steps.tasks or _has_text_task(sources[0])
            else sources[0].path.resolve().stem
        )
        options["video"] = {"lossless": True, "png": False}.get(args.video, args.video)
        if args.append and (Path(path) / "data/metadata.json").exists():
            raise ValueError(f"--append adds only to LeRobot v3.0, which {path} is not; merge with convert SRC SRC DST")
        is_append = args.append and (Path(path) / "meta").is_dir()
        print("appending to LeRobot v3.0" if is_append else "writing LeRobot v3.0, as a new dataset", flush=True)
        write_lerobot(steps, path, args.fps, task, bool(args.append), **options)


def _has_text_task(source: Dataset) -> bool:
    layout = source._fb_peek_layout()
    return layout is not None and is_text_field(layout.fields.get("task"))


def _given_lerobot_flags(args: argparse.Namespace) -> list[str]:
    return [f"--{name}" for name in _LEROBOT_ONLY_FLAGS if getattr(args, name) is not None]


def _target_format(source: Dataset, args: argparse.Namespace, is_curation: bool) -> str:
    """Returns the format that --to names or the other flags imply. Otherwise only curation keeps the format."""
    if args.to:
        return args.to
    if _given_lerobot_flags(args):
        return "lerobot"
    return (
        "lerobot"
        if source.format.startswith("LeRobot" if is_curation else "Minari") and not args.data_format
        else "minari"
    )


# The command line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # The message may quote file names that a shell's * has expanded to.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fastrl-buffers",
        description="Describes and audits datasets and checkpoints, and converts and curates datasets.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    datasets = "a LeRobot or Minari folder or id, a zarr store, or an .npz, HDF5 or .demo file or a folder of them"

    info = commands.add_parser("info", help="describe a dataset or a checkpoint")
    info.set_defaults(run=_run_info)
    info.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {datasets}")

    check = commands.add_parser("audit", help="look for faults in steps; it exits with 3 if it finds one")
    check.set_defaults(run=_run_audit)
    check.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {datasets}")
    check.add_argument("--max-steps", type=int, default=0, metavar="N", help="read only N steps (default: all)")
    check.add_argument("--which", type=int, metavar="N", help="audit a checkpoint's buffer N; a dataset ignores it")

    table = commands.add_parser("episodes", help="list a dataset's episodes, with their length, return and task")
    table.set_defaults(run=_run_episodes)
    table.add_argument("path", metavar="PATH", help=datasets)

    convert = commands.add_parser("convert", help="write one or more datasets as LeRobot v3.0 or as Minari")
    convert.set_defaults(run=_run_convert)
    convert.add_argument("src", metavar="SRC", nargs="+", help=f"{datasets}; several are merged")
    convert.add_argument("dst", metavar="DST", help="the folder to create")
    convert.add_argument("--append", action="store_true", default=None, help="lerobot: add to a dataset at DST")

    split = commands.add_parser("split", help="write a dataset's episodes as two datasets, for training and validation")
    split.set_defaults(run=_run_split, append=None)
    split.add_argument("src", metavar="SRC", help=datasets)
    split.add_argument("train", metavar="TRAIN", help="the folder to create for most episodes")
    split.add_argument("valid", metavar="VALID", help="the folder to create for the others")
    split.add_argument("--validation", type=float, default=0.1, metavar="SHARE", help="default: %(default)s")
    split.add_argument("--seed", type=int, default=0, help="default: %(default)s")

    commands.add_parser("compile", help="compile the usual kernels, so that a first run starts quickly").set_defaults(
        run=_run_compile
    )

    for command in (convert, split):
        command.add_argument(
            "--to",
            choices=("lerobot", "minari"),
            help="default: what other flags imply; SRC's to merge, drop, split or replace it; else the other",
        )
        command.add_argument("--fps", type=float, help="lerobot: steps a second (default: SRC's)")
        command.add_argument("--task", help="lerobot: every step's task (default: SRC's tasks, or its name)")
        command.add_argument(
            "--video",
            nargs="?",
            const="lossless",
            choices=("lossless", "h264", "av1", "png"),
            help="lerobot: how to encode the cameras (default: copy those of a LeRobot SRC, and else png)",
        )
        command.add_argument("--data-format", choices=("hdf5", "arrow"), help="minari: default: SRC's, or else hdf5")
        command.add_argument("--overwrite", action="store_true", help="replace a dataset that is there")
        command.add_argument(
            "--rows-only", action="store_true", help="let a copy leave out depth videos, annotations and the like"
        )

    for command in (info, check, table, convert, split):
        remark = "; a checkpoint ignores it" if command in (info, check) else ""
        command.add_argument(
            "--drop", type=int, nargs="+", action="extend", metavar="N", help=f"leave out these episodes{remark}"
        )
        command.add_argument(
            "--rename",
            type=_rename_entry,
            nargs="+",
            action="extend",
            metavar="OLD=NEW",
            help=f"as in state=obs/state{remark}",
        )
        command.add_argument("--episodes", type=int, nargs="+", metavar="N", help=f"read only these episodes{remark}")
        command.add_argument(
            "--keys", nargs="+", metavar="KEY", help=f"read only these keys, as in obs/state task{remark}"
        )
        command.add_argument("--layout", choices=LAYOUTS, help="how an .npz, HDF5 or zarr file marks its episodes")
        command.add_argument("--follow-links", action="store_true", help="allow links to outside the dataset's folder")
    return parser


def _rename_as_flag(match: re.Match[str]) -> str:
    flags = ["--rename"]
    for old, new in re.findall(r"'([^']*)': (\(.*?\)|'[^']*')", match[1]):
        key = "/".join(re.findall(r"'([^']*)'", new))
        flags.append(f"{old.replace('its name', 'NAME')}={key}")
    return " ".join(flags)


def _arguments_as_flags(message: str) -> str:
    """Rewrites the Python arguments that an error's remedy names as this command's flags."""
    message = re.sub(r"episodes=\[(.*?)\]", lambda match: f"--episodes {match[1].replace(',', '')}", message)
    message = re.sub(
        r"\b(video|layout|data_format)='(\w+)'", lambda match: f"--{match[1].replace('_', '-')} {match[2]}", message
    )
    message = re.sub(r"rename=\{(.*?)\}", _rename_as_flag, message)
    return re.sub(
        r"\b(overwrite|follow_links|rows_only|video|keys|which)=(True)?",
        lambda match: f"--{match[1].replace('_', '-')}",
        message,
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"fastrl-buffers: {escaped(_arguments_as_flags(str(error)))}", file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
