"""The command `fastrl-buffers`."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__
from .checkpoint.api import open_buffer
from .checkpoint.describe import describe
from .checkpoint.folder import is_checkpoint
from .core.layout import Layout, dtype_name, key_path, leaves_and_count
from .datasets.base_reader import Dataset
from .datasets.detect_format import read_any
from .datasets.lerobot.metadata import Meta
from .datasets.lerobot.writer import write_lerobot
from .datasets.minari.writer import write_minari
from .diagnostics.audit import audit
from .system.escaping import escaped, escaped_lines

_LEROBOT_ONLY = ("fps", "task", "video")


def _open(name: str, args: argparse.Namespace) -> Dataset:
    if is_checkpoint(Path(name)):
        raise ValueError(f"{name} is a checkpoint; give open_buffer's result to write_minari or write_lerobot")
    return read_any(name, args.episodes, args.keys and [tuple(key.split("/")) for key in args.keys], args.follow_links)


def _info(args: argparse.Namespace) -> None:
    lines = []
    for name, fact in describe(Path(args.path)) if is_checkpoint(Path(args.path)) else _describe_dataset(args):
        if isinstance(fact, Layout):
            for key, (dtype, shape) in fact.fields.items():
                lines.append((f"  {'/'.join(key_path(key))}", f"{dtype_name(dtype)} {list(shape)}"))
        else:
            lines.append((name, str(fact)))
    width = max(len(name) for name, _ in lines)
    for name, fact in lines:
        print(escaped(f"{name:{width}}  {fact}".rstrip()))


def _describe_dataset(args: argparse.Namespace) -> list[tuple[str, Any]]:
    listed = None
    if args.episodes is None and (Path(args.path) / "meta").is_dir():  # Often only some episodes were downloaded.
        meta = Meta(Path(args.path), args.follow_links)
        here = [number for number, entry in meta.entries.items() if (meta.folder / entry.data).is_file()]
        if 0 < len(here) < len(meta.entries):
            args.episodes, listed = here, f"of the {len(meta.entries):,} listed; the others' files are missing"
    with _open(args.path, args) as source:
        facts: dict[str, Any] = {"format": source.format, "episodes": f"{len(source.episodes):,} {listed or ''}"}
        facts |= {"rows": f"{source.rows:,}"} | ({"fps": source.fps} if source.fps else {})
        facts |= {f"task {index}": repr(text) for index, text in list(source.tasks.items())[:20]}
        facts |= {"tasks": f"{len(source.tasks):,} in all"} if len(source.tasks) > 20 else {}
        facts |= {"": Layout.of(leaves_and_count(next(source))[0])} if source.episodes else {}
    return list(facts.items())


def _audit(args: argparse.Namespace) -> bool:
    with open_buffer(args.path, args.which) if is_checkpoint(Path(args.path)) else _open(args.path, args) as source:
        report = audit(source, args.max_steps or None)
    print(escaped_lines(repr(report)))
    return bool(report.findings)


def _convert(args: argparse.Namespace) -> None:
    given = [f"--{name}" for name in _LEROBOT_ONLY if getattr(args, name) is not None]
    common = {"overwrite": args.overwrite, "progress": True}
    with _open(args.src, args) as source:
        other = "lerobot" if source.format.startswith("Minari") and not args.data_format else "minari"
        if (args.to or ("lerobot" if given else other)) == "minari":
            if given:
                raise ValueError(f"{given[0]} is only for --to lerobot")
            write_minari(source, args.dst, data_format=args.data_format or "hdf5", **common)
        else:
            if args.data_format:
                raise ValueError("--data-format is only for --to minari")
            if (fps := source.fps if args.fps is None else args.fps) is None:
                raise ValueError(f"a LeRobot dataset needs --fps, which {args.src} does not tell")
            task: Any = Path(args.src).resolve().stem if args.task is None else args.task
            if source.tasks and args.task is None:
                task = lambda step: source.tasks[int(step["task_index"])]  # noqa: E731
            video = args.video == "lossless" or args.video or False
            write_lerobot(source, args.dst, fps=fps, task=task, video=video, **common)
    print(escaped(f"wrote {source.rows:,} rows to {args.dst}"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # It may quote the names that a shell's * has found.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fastrl-buffers", description="Describes and audits datasets and checkpoints, and converts datasets."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    sources = "a LeRobot folder, a Minari folder or id, or a .demo file or a folder of them"
    info = commands.add_parser("info", help="describe a dataset or a checkpoint")
    info.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {sources}")
    info.set_defaults(run=_info)
    check = commands.add_parser("audit", help="look for faults in steps; it exits with 3 if it finds one")
    check.add_argument("path", metavar="PATH", help=f"a checkpoint's folder, {sources}")
    check.add_argument("--max-steps", type=int, default=0, metavar="N", help="read only that many (default: all)")
    check.add_argument(
        "--which", type=int, metavar="N", help="of a checkpoint's buffers, this one; a dataset ignores it"
    )
    check.set_defaults(run=_audit)
    convert = commands.add_parser("convert", help="write a dataset as LeRobot v3.0 or as Minari")
    convert.add_argument("src", metavar="SRC", help=sources)
    convert.add_argument("dst", metavar="DST", help="the new folder")
    convert.set_defaults(run=_convert)
    add = convert.add_argument
    add("--to", choices=("lerobot", "minari"), help="default: as the flags imply, or else minari unless SRC is that")
    add("--fps", type=float, help="lerobot: steps a second (default: SRC's)")
    add("--task", help="lerobot: every step's task (default: SRC's tasks, or its name)")
    add("--video", nargs="?", const="lossless", choices=("lossless", "h264", "av1"), help="lerobot: in place of PNG")
    add("--data-format", choices=("hdf5", "arrow"), help="minari (default: hdf5)")
    add("--overwrite", action="store_true", help="replace a dataset at DST")
    for command in (info, check, convert):
        ignored = "" if command is convert else "; a checkpoint ignores it"
        command.add_argument("--episodes", type=int, nargs="+", metavar="N", help=f"read only these{ignored}")
        command.add_argument("--keys", nargs="+", metavar="KEY", help=f"read only these, such as obs/state{ignored}")
        command.add_argument("--follow-links", action="store_true", help="allow links to outside the dataset's folder")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return 3 if args.run(args) else 0
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"fastrl-buffers: {escaped(_as_flags(str(error)))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _as_flags(message: str) -> str:
    """The library's remedies name arguments."""
    message = re.sub(r"episodes=\[(.*?)\]", lambda match: f"--episodes {match[1].replace(',', '')}", message)
    message = re.sub(r"\bvideo='(\w+)'", r"--video \1", message)
    return re.sub(
        r"\b(overwrite|follow_links|video|keys|which)=(True)?", lambda match: f"--{match[1].replace('_', '-')}", message
    )


if __name__ == "__main__":
    sys.exit(main())
