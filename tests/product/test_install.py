"""The last commit, installed outside the checkout in each way that the docs name."""

import json
import os
import subprocess
import sys

import pytest

import prefetch
from tests.support import ROOT, Script, slow

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
OUTSIDE["no_proxy"] = ",".join(filter(None, [OUTSIDE.get("no_proxy"), "127.0.0.1"]))
MODEL = """
def make():
    import numpy, torch
    return torch.nn.ReLU(), numpy.zeros(2)
"""
CLIENT = """
import importlib.util, prefetch
assert not importlib.util.find_spec("torch")
print(prefetch.connect("./engine").infer([-1.0, 2.0]).tolist())
"""
ROBOT = """
import numpy, sys
from openpi_client.websocket_client_policy import WebsocketClientPolicy
print(WebsocketClientPolicy(sys.argv[1]).infer(numpy.array([-1.0, 2.0]))["actions"].tolist())
"""


def output(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=OUTSIDE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With a clone, its wheel, an environment that has torch, and a light one with a client."""
    home = tmp_path_factory.mktemp("home")
    (home / "models.py").write_text(MODEL)
    output("git", "clone", ROOT, "clone", cwd=home)
    for name in "full", "light":
        output(sys.executable, "-m", "venv", name, cwd=home)
    output("full/bin/pip", "install", "torch==2.13.0", cwd=home)
    output("full/bin/pip", "wheel", "--no-deps", "./clone", cwd=home)
    output("light/bin/pip", "install", "anyio", "msgspec", "numpy", "xxhash", cwd=home)
    output("light/bin/pip", "install", "--no-deps", "./clone", cwd=home)
    return home


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_the_commands_run(home, source):
    target = next(home.glob("*.whl")) if source == "wheel" else f"git+{(home / 'clone').as_uri()}"
    output("full/bin/pip", "uninstall", "--yes", "torch-prefetch", cwd=home)
    output("full/bin/pip", "install", "torch==2.13.0", target, cwd=home)
    command = home / "full/bin/prefetch"
    assert output(command, "--version", cwd=home) == f"prefetch {prefetch.__version__}\n"
    demo = json.loads(output(command, "demo", "--seconds", "0.1", "--json", cwd=home))
    assert demo["same_results"] and len(demo["variants"]) == 4
    serve = command, "serve", "models:make", "--listen", "./engine", "--isolate"
    with Script(serve, cwd=home, env=OUTSIDE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout.readline().startswith("serving models:make")
        assert output("light/bin/python", "-c", CLIENT, cwd=home) == "[0.0, 2.0]\n"
        server.terminate()
        assert server.wait() == 0


def test_the_extra_serves_openpis_client(home):
    wheel = next(home.glob("*.whl"))
    output("full/bin/pip", "install", "torch==2.13.0", f"{wheel}[openpi]", cwd=home)
    listen = "--listen", "ws://127.0.0.1:0", "--no-secret"
    serve = home / "full/bin/prefetch", "serve", "models:make", *listen
    with Script(serve, cwd=home, env=OUTSIDE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().split()[-1]
        assert output(sys.executable, "-c", ROBOT, address, cwd=home) == "[0.0, 2.0]\n"
        server.terminate()
        assert server.wait() == 0
