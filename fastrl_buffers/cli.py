"""The command `fastrl-buffers`, with its subcommands `info`, `audit` and `convert`."""

import argparse
import re
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NoReturn

from . import __version__
from .checkpoint.api import open_buffer
from .checkpoint.describe import describe
from .checkpoint.folder import is_checkpoint
from .core.layout import Layout, dtype_name, key_path, leaves_and_count
from .datasets.base_reader import Dataset
from .datasets.detect_format import read_any
from .datasets.lerobot.metadata import Metadata
from .datasets.lerobot.writer import Task, write_lerobot
from .datasets.minari.writer import write_minari
from .diagnostics.audit import audit
from .system.escaping import escaped, escaped_lines

_EXIT_OK = 0
_EXIT_ERROR = 1
_EXIT_FINDINGS = 3
_EXIT_INTERRUPTED = 130

_LEROBOT_ONLY_FLAGS = ("fps", "task", "video")
_MOST_TASKS_SHOWN = 20


def _open_dataset(name: str, args: argparse.Namespace) -> Dataset:
    if is_checkpoint(Path(name)):
        raise ValueError(f"{name} is a checkpoint; give open_buffer's result to write_minari or write_lerobot")
    keys = [tuple(key.split("/")) for key in args.keys] if args.keys else None
    return read_any(name, args.episodes, keys, args.follow_links)


# info


def _run_info(args: argparse.Namespace) -> int:
    path = Path(args.path)
    facts = describe(path) if is_checkpoint(path) else _describe_dataset(args)
    lines = []
    for name, fact in facts:
        if isinstance(fact, Layout):
            for key, (dtype, shape) in fact.fields.items():
                lines.append((f"  {'/'.join(key_path(key))}", f"{dtype_name(dtype)} {list(shape)}"))
        else:
            lines.append((name, str(fact)))
    width = max(len(name) for name, _ in lines)
    for name, text in lines:
        print(escaped(f"{name:{width}}  {text}".rstrip()))
    return _EXIT_OK


def _describe_dataset(args: argparse.Namespace) -> list[tuple[str, object]]:
    """Returns the facts to print, by name. Of a LeRobot dataset that is partly downloaded, it describes that part."""
    remark = ""
    if args.episodes is None and (Path(args.path) / "meta").is_dir():
        meta = Metadata(Path(args.path), args.follow_links)
        downloaded = [number for number, entry in meta.entries.items() if (meta.folder / entry.data_file).is_file()]
        if 0 < len(downloaded) < len(meta.entries):
            args.episodes = downloaded
            remark = f"of the {len(meta.entries):,} listed; the others' files are missing"

    with _open_dataset(args.path, args) as source:
        facts: list[tuple[str, object]] = [
            ("format", source.format),
            ("episodes", f"{len(source.episodes):,} {remark}"),
            ("rows", f"{source.rows:,}"),
        ]
        if source.fps:
            facts.append(("fps", source.fps))
        for index, text in islice(source.tasks.items(), _MOST_TASKS_SHOWN):
            facts.append((f"task {index}", repr(text)))
        if len(source.tasks) > _MOST_TASKS_SHOWN:
            facts.append(("tasks", f"{len(source.tasks):,} in all"))
        if source.episodes:
            leaves, _ = leaves_and_count(next(source))
            facts.append(("", Layout.of(leaves)))
    return facts


# audit


def _run_audit(args: argparse.Namespace) -> int:
    source = open_buffer(args.path, args.which) if is_checkpoint(Path(args.path)) else _open_dataset(args.path, args)
    with source:
        report = audit(source, args.max_steps or None)
    print(escaped_lines(repr(report)))
    return _EXIT_FINDINGS if report.findings else _EXIT_OK


# convert


def _run_convert(args: argparse.Namespace) -> int:
    with _open_dataset(args.src, args) as source:
        if _target_format(source, args) == "minari":
            _convert_to_minari(source, args)
        else:
            _convert_to_lerobot(source, args)
    print(escaped(f"wrote {source.rows:,} rows to {args.dst}"))
    return _EXIT_OK


def _given_lerobot_flags(args: argparse.Namespace) -> list[str]:
    return [f"--{name}" for name in _LEROBOT_ONLY_FLAGS if getattr(args, name) is not None]


def _target_format(source: Dataset, args: argparse.Namespace) -> str:
    """Returns the format that --to names or the other flags imply. Otherwise it is Minari, unless the source is."""
    if args.to:
        return args.to
    if _given_lerobot_flags(args):
        return "lerobot"
    return "lerobot" if source.format.startswith("Minari") and not args.data_format else "minari"


def _convert_to_minari(source: Dataset, args: argparse.Namespace) -> None:
    wrong_flags = _given_lerobot_flags(args)
    if wrong_flags:
        raise ValueError(f"{wrong_flags[0]} is only for --to lerobot")
    write_minari(source, args.dst, data_format=args.data_format or "hdf5", overwrite=args.overwrite, progress=True)


def _convert_to_lerobot(source: Dataset, args: argparse.Namespace) -> None:
    if args.data_format:
        raise ValueError("--data-format is only for --to minari")
    fps = source.fps if args.fps is None else args.fps
    if fps is None:
        raise ValueError(f"a LeRobot dataset needs --fps, which {args.src} does not store")
    video = True if args.video == "lossless" else args.video or False
    task = _task_to_write(source, args)
    write_lerobot(source, args.dst, fps=fps, task=task, video=video, overwrite=args.overwrite, progress=True)


def _task_to_write(source: Dataset, args: argparse.Namespace) -> Task:
    if args.task is not None:
        return args.task
    if source.tasks:
        return lambda step: source.tasks[int(step["task_index"])]
    return Path(args.src).resolve().stem


# The command line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # The message may quote file names that a shell's * has expanded to.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fastrl-buffers", description="Describes and audits datasets and checkpoints, and converts datasets."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    datasets = "a LeRobot folder, a Minari folder or id, or a .demo file or a folder of them"

    info = commands.add_parser("info", help="describe a dataset or a checkpoint")
    info.set_defaults(run=_run_info)
    info.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {datasets}")

    check = commands.add_parser("audit", help="look for faults in steps; it exits with 3 if it finds one")
    check.set_defaults(run=_run_audit)
    check.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {datasets}")
    check.add_argument("--max-steps", type=int, default=0, metavar="N", help="read only N steps (default: all)")
    check.add_argument("--which", type=int, metavar="N", help="audit a checkpoint's buffer N; a dataset ignores it")

    convert = commands.add_parser("convert", help="write a dataset as LeRobot v3.0 or as Minari")
    convert.set_defaults(run=_run_convert)
    convert.add_argument("src", metavar="SRC", help=datasets)
    convert.add_argument("dst", metavar="DST", help="the folder to create")
    convert.add_argument(
        "--to",
        choices=("lerobot", "minari"),
        help="default: the format that the other flags imply, or else minari; lerobot if SRC is Minari",
    )
    convert.add_argument("--fps", type=float, help="lerobot: steps a second (default: SRC's)")
    convert.add_argument("--task", help="lerobot: every step's task (default: SRC's tasks, or its name)")
    convert.add_argument(
        "--video",
        nargs="?",
        const="lossless",
        choices=("lossless", "h264", "av1"),
        help="lerobot: store cameras as video in place of PNG",
    )
    convert.add_argument("--data-format", choices=("hdf5", "arrow"), help="minari: the file format (default: hdf5)")
    convert.add_argument("--overwrite", action="store_true", help="replace a dataset at DST")

    for command in (info, check, convert):
        remark = "" if command is convert else "; a checkpoint ignores it"
        command.add_argument("--episodes", type=int, nargs="+", metavar="N", help=f"read only these episodes{remark}")
        command.add_argument("--keys", nargs="+", metavar="KEY", help=f"read only these keys, as in obs/state{remark}")
        command.add_argument("--follow-links", action="store_true", help="allow links to outside the dataset's folder")
    return parser


def _arguments_as_flags(message: str) -> str:
    """Rewrites the Python arguments that an error's remedy names as this command's flags."""
    message = re.sub(r"episodes=\[(.*?)\]", lambda match: f"--episodes {match[1].replace(',', '')}", message)
    message = re.sub(r"\bvideo='(\w+)'", r"--video \1", message)
    return re.sub(
        r"\b(overwrite|follow_links|video|keys|which)=(True)?", lambda match: f"--{match[1].replace('_', '-')}", message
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
