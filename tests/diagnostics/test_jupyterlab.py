"""The views in a real JupyterLab, in a narrow window of Chromium. Both listen on loopback only."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack
from importlib.util import find_spec

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from tests.support.views import one_of_each_view

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("jupyterlab")]
CONTROL, RIGHT = "\ue009", "\ue014"  # WebDriver's codes for these keys.
VIEWS = "[...jupyterapp.shell.currentWidget.node.querySelectorAll('.jp-RenderedHTML')]"


def require_tools():
    """With REQUIRE_BROWSER=1, as in CI, a missing tool fails the tests. Otherwise it skips them."""
    found = {"jupyterlab": find_spec("jupyterlab")} | {
        name: shutil.which(name) for name in ("chromium", "chromedriver")
    }
    if missing := [name for name, place in found.items() if not place]:
        stop = pytest.fail if os.environ.get("REQUIRE_BROWSER") == "1" else pytest.skip
        stop(f"it needs {' and '.join(missing)}")


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.2)
    pytest.fail("JupyterLab did not get there in two minutes")


def serve(stack, command, environment):
    """Starts a server on a free port, and returns its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = stack.enter_context(subprocess.Popen([*command, f"--port={port}"], env=environment))
    stack.callback(server.kill)  # JupyterLab can hang after SIGTERM, and has no kernel to stop here.

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_for(is_listening)
    return f"http://127.0.0.1:{port}"


def webdriver(method, url, /, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["value"]


class Lab:
    def __init__(self, session, folder, views):
        self.session, self.folder, self.views = session, folder, views

    def value(self, expression):
        return webdriver("POST", f"{self.session}/execute/sync", script=f"return {expression}", args=[])

    def open(self, name):
        options = {"path": f"{name}.ipynb", "kernelPreference": {"shouldStart": False, "canStart": False}}
        self.value(f"jupyterapp.commands.execute('docmanager:open', {json.dumps(options)}).then(() => null)")
        wait_for(lambda: self.value(f"{VIEWS}.filter(view => view.innerText).length") == self.views)

    def press_on_slider(self, keys):
        [element] = self.value(f"{VIEWS}[0].querySelector('input')").values()
        webdriver("POST", f"{self.session}/element/{element}/value", text=keys)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    require_tools()
    folder = tmp_path_factory.mktemp("lab")
    views = one_of_each_view(folder)
    outputs = [new_output("display_data", {"text/html": str(view._repr_html_())}) for view in views]
    for name in ("trusted", "untrusted"):
        nbformat.write(new_notebook(cells=[new_code_cell(name, outputs=outputs)]), folder / f"{name}.ipynb")
    own_folders = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | own_folders
    trust = [sys.executable, "-c", "from nbformat.sign import main; main()", folder / "trusted.ipynb"]
    subprocess.run(trust, env=environment, check=True)

    token = os.urandom(16).hex()
    server = [sys.executable, "-m", "jupyterlab", folder, "--allow-root", "--no-browser", "--ip=127.0.0.1"]
    server += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    server += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--ServerApp.port_retries=0"]
    flags = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=600,3000"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--no-first-run", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    if os.geteuid() == 0:  # Chromium's sandbox does not start as root.
        flags.append("--no-sandbox")
    capabilities = {"alwaysMatch": {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}}
    with ExitStack() as stack:
        address = serve(stack, server, environment | {"JUPYTER_TOKEN": token})
        driver = serve(stack, ["chromedriver"], environment)
        session = f"{driver}/session/{webdriver('POST', f'{driver}/session', capabilities=capabilities)['sessionId']}"
        stack.callback(webdriver, "DELETE", session)
        webdriver("POST", f"{session}/url", url=f"{address}/lab?token={token}")
        lab = Lab(session, folder, len(views))
        wait_for(lambda: lab.value("Boolean(window.jupyterapp?.shell.currentWidget)"))
        wait_for(lambda: lab.value("!document.querySelector('#jupyterlab-splash')"))
        yield lab


def test_the_sanitiser_changes_nothing_but_the_slider_and_its_hint(lab):
    elements = f"{VIEWS}.flatMap(view => [...view.querySelectorAll(':not(style)')])"
    looks = "each => [each.tagName, each.src, each.style.cssText.replace('image-rendering: pixelated; ', '')]"
    found = {}
    for name in ("trusted", "untrusted"):
        lab.open(name)
        found[name] = lab.value(f"{elements}.map({looks})")
        text = lab.value(f"{VIEWS}.map(view => view.innerText).join()")
        assert ("trust this notebook" in text) == (name == "untrusted")
        assert text.count("step_id\n0\n") == 1
        assert "step_id\n1\n" not in text
        assert "From $5 to $10" in text
        assert lab.value(f"Promise.all({elements}.filter(each => each.src).map(each => each.decode()))")
    assert found["trusted"] == found["untrusted"]


@pytest.mark.parametrize("name", ["trusted", "untrusted"])
def test_no_view_overflows_a_narrow_pane(lab, name):
    lab.open(name)
    for visible, needed in lab.value(f"{VIEWS}.map(view => [view.clientWidth, view.scrollWidth])"):
        assert needed <= visible < 300  # The file browser takes half of the window.


def test_arrow_keys_move_the_slider_and_ctrl_s_saves(lab):
    lab.open("trusted")
    lab.press_on_slider(RIGHT * 3)
    assert "step_id\n3\n" in lab.value(f"{VIEWS}[0].innerText")
    assert lab.value(f"{VIEWS}[0].querySelector('[data-cursor]').style.left") == "100%"
    lab.value("jupyterapp.shell.currentWidget.content.model.setMetadata('note', 'an unsaved change')")
    lab.press_on_slider(CONTROL + "s")
    wait_for(lambda: "an unsaved change" in (lab.folder / "trusted.ipynb").read_text("utf-8"))
