"""Two Ray nodes on this machine, each in a network namespace of its own, with one link between them and no other route.

Everything runs under `unshare`. So it needs no root and changes nothing in the machine's own network, and its
processes, links and files end with it, also after a kill.
"""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import ray

_HEAD, _SECOND, _PORT = "10.0.0.1", "10.0.0.2", 6379
_OWN_PROCESSES = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
_NETWORK = f"""
mount -t tmpfs tmpfs /run
ip netns add second
ip link add to_second type veth peer name to_head netns second
ip address add {_HEAD}/30 dev to_second
ip -n second address add {_SECOND}/30 dev to_head
ip link set lo up
ip link set to_second up
ip -n second link set lo up
ip -n second link set to_head up
exec "$@"
"""


def run_isolated(module: str, trial: Callable[["TwoHosts"], None], variables: Mapping[str, str]) -> int:
    """Calls a function of `module` on a new head node, with these environment variables. Returns its exit status."""
    program = f"import {module} as trials, {__name__} as hosts; trials.{trial.__name__}(hosts.TwoHosts())"
    command = [*_OWN_PROCESSES, "--map-root-user", "--net", "sh", "-ec", _NETWORK, "sh", sys.executable, "-c", program]
    environment = {
        **os.environ,
        "TMPDIR": "/run",
        "RAY_TMPDIR": "/run",
        "RAY_ADDRESS": f"{_HEAD}:{_PORT}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
        **variables,
    }
    return subprocess.run(command, env=environment).returncode


def on_second_node() -> bool:
    return bool(ray.util.get_node_ip_address() == _SECOND)


def has_second_node() -> bool:
    """Whether the head takes the second node to be alive."""
    return any(node["Alive"] and node["NodeManagerAddress"] == _SECOND for node in ray.nodes())


class TwoHosts:
    """Starts both nodes as docs/cluster.md does, and connects to the head. The second has the resource `robot`."""

    def __init__(self) -> None:
        subprocess.run(_start_command(_HEAD, "--head"), check=True, stdout=subprocess.DEVNULL)
        ray.init(logging_level="error", log_to_driver=False)
        self.start_second()

    def start_second(self) -> None:
        start = _start_command(_SECOND, f"--address={_HEAD}:{_PORT}", '--resources={"robot": 1}', "--block")
        # All processes end with the first one, and a shell ends at once.
        command = [*_OWN_PROCESSES, "sh", "-c", '"$@" & wait', "sh", "ip", "netns", "exec", "second", *start]
        self._second = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while not has_second_node():
            if self._second.poll() is not None:
                raise RuntimeError("the second node did not start")
            time.sleep(0.1)

    def kill_second(self) -> None:
        """Kills all processes of the second host at once."""
        self._second.kill()
        self._second.wait()

    def cut_link(self) -> None:
        """Pulls the cable at the second host's end, so that the head hears nothing of it."""
        subprocess.run(["ip", "-n", "second", "link", "set", "to_head", "down"], check=True)

    def mend_link(self) -> None:
        subprocess.run(["ip", "-n", "second", "link", "set", "to_head", "up"], check=True)


def _start_command(address: str, *options: str) -> list[str]:
    small = "--num-cpus=1", "--object-store-memory=200000000", "--include-log-monitor=false"
    return [sys.executable, "-m", "fastrl_buffers.distributed.start", f"--node-ip-address={address}", *small, *options]
