"""`hf://` paths and bare ids, against a server on loopback that answers as huggingface_hub's source expects."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

import fastrl_buffers as fb
from tests.support.datasets import SAMPLES, samples
from tests.support.graphs import same
from tests.support.lerobot import edit_table, files_of, moving

constants = pytest.importorskip("huggingface_hub.constants")
PATH = "hf://datasets/me/robot"


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """It has the one dataset me/robot. `sent` lists the files that were downloaded, except those of `meta/`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.revisions, self.sent, self.requests = {}, {}, [], 0

    def push(self, root, revision="main"):
        files = files_of(root)
        self.revisions[revision] = commit = sha(repr(files).encode())
        self.commits[commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        pattern = r"(?:/api)?/datasets/me/robot(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        if match is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = (unquote(part or "") for part in match.groups())
        commit = hub.revisions.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve":
            hub.sent += [name] * (self.command == "GET" and not name.startswith("meta/"))
            return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{sha(files[name])}"'})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": sha(data)} for name, data in files.items()]
        info = {"id": "me/robot", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads its variables when it is imported, so its constants are set too."""
    with Hub() as server:
        endpoint, home = f"http://127.0.0.1:{server.server_port}", tmp_path / "home"
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_LEROBOT_HOME"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": endpoint, "HF_HOME": home, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.chdir(tmp_path)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def root(hub, tmp_path):
    """Three episodes in files of their own, with two cameras. No two files are alike."""
    steps = moving(3, 2)
    for key in ("obs", "next_obs"):
        steps[key] = {"top": steps[key], "wrist": steps[key] + 1}
    for number, episode in enumerate(steps.split(2)):
        root = fb.write_lerobot(episode, tmp_path / "robot", 5, "x", video=True, append=number > 0)
    (root / "README.md").write_text("A robot.")
    hub.push(root)
    return root


def test_only_the_files_of_the_episodes_and_keys_are_downloaded_and_only_once(hub, root):
    for _ in range(2):
        reader = fb.read_lerobot(PATH, [1], keys=[("obs", "top")])
        same(list(reader), list(fb.read_lerobot(root, [1], keys=[("obs", "top")])))
        wanted = ["data/chunk-000/file-001.parquet", "videos/observation.images.top/chunk-000/file-001.mp4"]
        assert sorted(hub.sent) == wanted
    assert reader.name == "robot"
    same([fb.read_lerobot(Path(PATH)).as_buffer()[:]], [fb.read_lerobot(root).as_buffer()[:]])
    assert sorted(hub.sent) == sorted(name for name in files_of(root) if name.startswith(("data/", "videos/")))
    copy = fb.write_lerobot(fb.read_lerobot(PATH, [2]), "copy")
    same(list(fb.read_lerobot(copy)), list(fb.read_lerobot(root, [2])))


@samples
def test_an_episode_of_a_dataset_that_lerobot_wrote(hub):
    hub.push(sample := SAMPLES / "lerobot/v2.1_mixed")
    same(list(fb.read_lerobot(PATH, [1])), list(fb.read_lerobot(sample, [1])))
    assert {Path(name).stem for name in hub.sent} == {"episode_000001"}


def test_the_revision_is_the_one_that_is_named_or_else_the_one_that_lerobot_takes(hub):
    def push(revision):
        return hub.push(fb.write_lerobot(moving(1, 2), "set", 5, revision, overwrite=True), revision)

    commit = push("refs/pr/1")
    for revision in ("main", "v2.1", "v3.0"):
        push(revision)
        assert fb.read_lerobot(PATH).tasks == fb.read_lerobot("me/robot").tasks == {0: revision}
    assert fb.read_lerobot(f"{PATH}@main").tasks == {0: "main"}
    for revision in (commit, "refs/pr/1", "refs%2Fpr%2F1"):
        assert fb.read_lerobot(f"{PATH}@{revision}").tasks == {0: "refs/pr/1"}


def test_what_was_downloaded_is_read_offline(hub, root, monkeypatch):
    wanted, requests = list(fb.read_lerobot(PATH, [0])), hub.requests
    same(list(fb.read_lerobot("me/robot", [0])), wanted)
    with pytest.raises(FileNotFoundError, match=rf"file-001.*by reading '{PATH}', or pass episodes=\[0\]"):
        fb.read_lerobot("me/robot")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    same(list(fb.read_lerobot(PATH, [0])), wanted)
    for path in (PATH, "hf://datasets/me/other"):
        with pytest.raises(FileNotFoundError, match=r"the Hub cannot be reached|this file is missing"):
            fb.read_lerobot(path)
    assert hub.requests == requests


def test_a_bare_id_finds_what_lerobot_has_recorded_and_never_downloads(hub, root, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=f"give '{PATH}'"):
        fb.read_lerobot("me/robot")
    recorded = shutil.copytree(root, tmp_path / "home/lerobot/me/robot")
    assert fb.read_lerobot("me/robot").path == recorded
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "elsewhere"))
    elsewhere = shutil.copytree(root, tmp_path / "elsewhere/me/robot")
    assert fb.read_lerobot("me/robot").path == elsewhere
    here = shutil.copytree(root, tmp_path / "me/robot")
    assert fb.read_lerobot("me/robot").path == here
    assert not hub.requests


def test_episodes_are_found_where_the_metadata_names_the_wrong_data_file(hub, root):
    wanted = next(fb.read_lerobot(root, [1]))
    for file in root.glob("meta/episodes/*/*"):
        edit_table(file, **{"data/file_index": [0]})
    hub.push(root)
    with pytest.warns(UserWarning, match="names the wrong data file"):
        assert torch.equal(next(fb.read_lerobot(PATH, [1]))["action"], wanted["action"])


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("hf://me/robot", ValueError, "must be 'hf://datasets/owner/name'"),
        ("hf://datasets/me/other", FileNotFoundError, "me/other: the Hub has no such dataset.*hf auth login"),
        (f"{PATH}@nothing", FileNotFoundError, "@nothing: the dataset has no such revision"),
        (f"{PATH}@bare", FileNotFoundError, "has no meta/info.json at bare"),
        (f"{PATH}@holed", FileNotFoundError, r"file-002\.mp4: this file is missing; the Hub lacks it too"),
    ],
)
def test_errors_name_the_path_and_a_remedy(path, error, message, hub, root):
    hub.push(root / "data", "bare")
    next(root.rglob("file-002.mp4")).unlink()
    hub.push(root, "holed")
    with pytest.raises(error, match=message):
        fb.read_lerobot(path)
