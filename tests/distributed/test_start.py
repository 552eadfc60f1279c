"""The command that starts a node, on loopback. `make cluster` joins two nodes with it."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from fastrl_buffers.distributed import start

pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [([], "required: --node-ip-address"), (["--node-ip-address=127.0.0.1", "--include-dashboard=true"], "leave out")],
)
def test_a_node_needs_its_address_and_has_no_dashboard(options, remedy, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["start", *options])
    with pytest.raises(SystemExit):
        start.main()
    assert remedy in capsys.readouterr().err


def kill_with_children(node):
    for process in [node, *node.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.long
def test_a_head_starts_no_api_server_and_none_of_its_processes_looks_for_its_address():
    options = "--head --node-ip-address=127.0.0.1 --port=0 --num-cpus=0 --object-store-memory=80000000 --block"
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))  # `tmp_path` is too long.
        variables = {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        command = [sys.executable, "-u", "-m", start.__name__, *options.split()]
        node = stack.enter_context(psutil.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True))
        stack.callback(kill_with_children, node)
        assert any("Ray runtime started" in line for line in node.stdout)
        children = node.children()
        programs = {Path(word).name for child in children for word in child.cmdline()}
        assert {"gcs_server", "raylet"} <= programs
        assert "dashboard.py" not in programs
        assert {child.environ()["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] for child in children} == {"0"}
