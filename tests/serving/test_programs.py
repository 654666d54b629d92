"""`prefetch serve`, a client without torch, and the examples that use them."""

import contextlib
import http.client
import importlib.metadata
import inspect
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import trustme

import prefetch
from tests.product.support import run
from tests.support import ROOT, SECRET, Probe, Script, sample, until, weights

FACTORY = "tests.serving.test_programs:probe"


def probe():
    print("a factory may print")
    return Probe(), sample(0)


@contextlib.contextmanager
def running(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Script(command, cwd=ROOT, env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            _, err = process.communicate(timeout=60)
        assert "Traceback" not in err


def test_it_says_when_it_is_ready_and_ends_on_sigterm(path):
    flags = "--max-batch 2 --cache 1MB --pad 0 --unpad --methods forward --allow-update"
    with running("-m", "prefetch", "serve", FACTORY, "--listen", path, *flags.split()) as process:
        assert process.stdout.readline() == f"serving {FACTORY} at {path}\n"
        with prefetch.connect(path) as client:
            client.update(weights(2))
            assert client.proxy().forward(sample(1, 3)).tolist() == [2, 2, 2]
            assert client.stats().cache_bytes > 0
    assert process.returncode == 0 and not path.exists()


@pytest.mark.slow
def test_it_serves_tls_from_files(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    flags = (
        "--listen",
        "tcp://127.0.0.1:0",
        "--cert",
        tmp_path / "cert.pem",
        "--key",
        tmp_path / "key.pem",
    )
    with running("-m", "prefetch", "serve", FACTORY, *flags, PREFETCH_SECRET=SECRET) as process:
        address = process.stdout.readline().split()[-1]
        with prefetch.connect(address, secret=SECRET, ssl=context) as client:
            assert client.infer(sample(1))[0] == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_manual_makes_a_certificate_that_both_sides_take(tmp_path, monkeypatch):
    section = (ROOT / "docs/serving.md").read_text().partition("## Beyond loopback")[2]
    commands, code = re.findall(r"^ *```\w+\n(.*?)^ *```", section, re.S | re.M)[:2]
    subprocess.run(["sh", "-ec", textwrap.dedent(commands)], cwd=tmp_path, check=True)
    # Only the addresses change, so that the test stays on loopback.
    code, served = re.subn(r'"tcp://0.0.0.0:7000"', '"tcp://127.0.0.1:0"', textwrap.dedent(code))
    code, dialed = re.subn(r'"tcp://gpu-box:7000"', "server.address", code)
    assert served == dialed == 1 and code.count("tcp://") == 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFETCH_SECRET", SECRET)
    with prefetch.Engine(Probe(), device="cpu") as engine:
        exec(code, names := {"engine": engine, "prefetch": prefetch, "ssl": ssl})
        with names["client"] as client:
            assert client.infer(sample(1))[0] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--listen tcp://127.0.0.1:0", "PREFETCH_SECRET"),
        ("--listen 127.0.0.1:7000", "tcp://"),
        ("--listen tcp://0.0.0.0:7000", "--cert or --plaintext"),
        ("--listen tcp://0.0.0.0:7000 --plaintext", "PREFETCH_SECRET"),
        ("--listen x --cert c --plaintext", "only one"),
        ("--listen x --key k", "needs --cert"),
        ("--listen tcp://127.0.0.1:0 --cert README.md", "no PEM certificate"),
        ("--listen x --pad 0 ids=1", "one FILL"),
    ],
)
def test_a_mistake_gets_a_line_before_the_model_is_loaded(flags, message):
    (line,) = run("-m", "prefetch", "serve", FACTORY, *flags.split(), code=2).stderr.splitlines()
    assert message in line


def test_each_plain_option_has_a_flag():
    options = inspect.signature(prefetch.Engine).parameters.keys()
    text = run("-m", "prefetch", "serve", "--help").stdout
    for name in options - {"model", "forward", "example", "factory"}:
        assert f"--{name.replace('_', '-')}" in text


LIGHT_CLIENT = """
import importlib.util, sys, anyio, numpy as np, prefetch
assert not any(map(importlib.util.find_spec, ["torch", "cloudpickle", "rich"]))
with prefetch.connect(sys.argv[1]) as client, client.frozen() as frozen:
    x = np.ones(2)
    client.update({"scale": np.array(2.0), "shift": np.array(0.0)})
    answers = [
        frozen.infer(x), anyio.run(client.ainfer, x), client.infer_many([x])[0],
        *client.stream([x]), client.proxy()(x), client.submit(x).result(),
        client.chunks().step(x), client.method("step").session(x).step(x),
    ]
    print([int(answer.flat[0]) for answer in answers], client.stats().version)
"""


def test_the_documented_light_packages_are_all_that_a_client_needs(tmp_path):
    names = re.search(r"^pip install (\w[\w ]+)$", (ROOT / "docs/serving.md").read_text(), re.M)[
        1
    ].split()
    for name in names:
        package = importlib.metadata.distribution(name)
        names += [
            re.match(r"[\w-]+", x)[0]
            for x in package.requires or ()
            if "extra" not in x and "exceptiongroup" not in x
        ]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (tmp_path / top).symlink_to(package.locate_file(top))
    (tmp_path / "prefetch").symlink_to(ROOT / "prefetch")
    methods = {"step": lambda model, x, state: (model(x + state), state)}
    with prefetch.Engine(Probe(horizon=4), methods=methods, device="cpu") as engine:
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET, allow_update=True).address
        done = run(
            "-S", "-c", LIGHT_CLIENT, address, cwd=tmp_path, PYTHONPATH="", PREFETCH_SECRET=SECRET
        )
    assert done.stdout == "[1, 2, 2, 2, 2, 2, 2, 4] 1\n"


@pytest.mark.slow
def test_the_control_example_plays_against_a_served_engine(path, tmp_path):
    pytest.importorskip("gymnasium")
    with prefetch.Engine(lambda x: x[:, None, :1].expand(-1, 30, 1)) as engine, engine.serve(path):
        out = run(
            "examples/control.py", "--connect", path, "--ticks", 40, "--png", tmp_path / "c.png"
        ).stdout
        assert engine.stats().rows > 3 and "prefetched:" in out


@contextlib.contextmanager
def service(*flags):
    def ask(route, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
            try:
                link.request("POST" if body else "GET", route, body)
                response = link.getresponse()
                return response.status, response.getheader(
                    "Retry-After"
                ) or response.read().decode()
            except ConnectionError:
                return None, ""

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running("examples/async_service.py", "--port", port, *flags, HUNG_AFTER="2"):
        until(lambda: ask("/health")[0] == 200, 90)
        yield ask


@pytest.mark.slow
def test_the_service_has_several_workers_on_one_engine():
    with service("--workers", 2) as ask:
        workers = set()
        until(lambda: workers.add(json.loads(ask("/health")[1])["worker"]) or len(workers) == 2)
        bodies = [
            "Stack the cups.",
            "{",
            " ",
            "杯子".encode(),
            "x" * 100_000,
            b"\xff",
            "x" * 5_000_000,
        ]
        assert [ask("/score", body)[0] for body in bodies] == [200] * 5 + [400] * 2
        until(lambda: 'prefetch_rows_total{model="scorer"} 5.0' in ask("/metrics")[1])


@pytest.mark.slow
def test_the_service_notices_a_hung_pass(gate, path):
    def forward(probe, x):
        return probe(x if torch.is_tensor(x) else torch.tensor(list(map(json.loads, x))))

    with (
        prefetch.Engine(Probe(gate), forward=forward, device="cpu") as engine,
        engine.serve(path),
        service("--workers", 1, "--engine", path) as ask,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(gate.open)
        gate.occupy(engine)
        until(lambda: "hung" in ask("/health")[1])
        assert (ask("/health")[0], ask("/score", "[1, 2]")) == (503, (503, "1"))
        gate.open()
        until(lambda: ask("/health")[0] == 200)
        assert ask("/score", "[1, 2]") == (200, '{"label":1}')


@pytest.mark.slow
def test_the_service_says_when_to_come_back_while_it_is_overloaded(path):
    def model(texts):
        time.sleep(0.3)
        return np.ones((len(texts), 2))

    with (
        prefetch.Engine(model, max_batch=1, device="cpu") as engine,
        engine.serve(path),
        service("--workers", 1, "--engine", path) as ask,
        ThreadPoolExecutor(20) as pool,
    ):
        engine.infer_many(["a"] * 3)  # so that the engine knows how long such a pass takes
        answers = list(pool.map(ask, ["/score"] * 20, ["[1, 2]"] * 20))
        assert engine.stats().refused > 0
    assert {status for status, _ in answers} == {200, 503}
    assert all(int(seconds) >= 1 for status, seconds in answers if status == 503)
