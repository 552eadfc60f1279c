"""The package works outside the checkout. Its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fastrl_buffers", source / "fastrl_buffers", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def assert_trains(site, **variables):
    options = {"cwd": site.parent, "env": os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": ""} | variables}
    found = python("-c", "import importlib.util as u; print(u.find_spec('fastrl_buffers').origin)", **options)
    assert Path(found.strip()).parent == site / "fastrl_buffers"
    assert (site / "fastrl_buffers" / "py.typed").exists()
    assert "evaluation return" in python("-m", "fastrl_buffers.examples.ppo", "--steps", 300, **options)


@pytest.mark.long
def test_a_wheel_works_where_nothing_can_be_written(source, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    folders = [init.parent for init in site.rglob("__init__.py")]
    for folder in folders:
        (folder / "__pycache__").touch()  # Permissions do not stop root, but a file in the cache's place does.
        folder.chmod(0o555)
    try:
        assert_trains(site, XDG_CACHE_HOME=str(folders[0] / "__pycache__"))
    finally:
        for folder in folders:
            folder.chmod(0o755)


@pytest.mark.long
def test_a_git_url_works(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    python("-m", "pip", "install", *OFFLINE, "--target", tmp_path / "site", f"git+{source.as_uri()}")
    assert_trains(tmp_path / "site")
