"""`python -m fastrl_buffers.distributed.start`: `ray start` without Ray's API server, so that it calls no outside host.

It takes the options of `ray start`. The node has no dashboard, and takes no `ray job` or `ray list` commands.
"""

import argparse
import sys

from ..core.files import import_optional
from .cluster import without_outside_calls


def main() -> None:
    parser = argparse.ArgumentParser("python -m fastrl_buffers.distributed.start", description=__doc__)
    parser.add_argument("--node-ip-address", required=True, help="this machine's address on the cluster's network")
    parser.add_argument("--include-dashboard", default="false", help=argparse.SUPPRESS)
    args, _ = parser.parse_known_args()
    if args.include_dashboard.lower() != "false":
        parser.error("the dashboard needs Ray's API server; leave out --include-dashboard, or use `ray start`")
    scripts = import_optional("ray.scripts.scripts", "ray")
    with without_outside_calls(args.node_ip_address):
        scripts.cli(["start", "--disable-usage-stats", *sys.argv[1:]])


if __name__ == "__main__":
    main()
