import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import prefetch
from tests.product.support import run

VARIANTS = ["inline", "thread per call", "engine", "isolated engine"]
HERE = "tests.product.test_cli"
# A test run that was started in the background passes on an ignored SIGINT.
IN_THE_FOREGROUND = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("prefetch")
"""


def command(*arguments, **options):
    return run("-m", "prefetch", *arguments, **options)


def good():
    print("a factory may print")
    return torch.nn.Linear(3, 2), np.zeros(3)


def failing():
    raise OSError("no checkpoint\nand a second line")


def model_alone():
    return torch.nn.Linear(3, 2)


def wrong_example():
    return torch.nn.Linear(3, 2), np.zeros(5)


class Detector(torch.nn.Module):
    def detect(self, x):
        return [row[row > 0] for row in x]


def detector():
    return Detector(), np.array([1.0, -1, 2])


def sweep():
    return range(1, 9), lambda n: np.ones(n)


def empty_sweep():
    return [], str


def unreadable_sweep():
    return ["absent.jpg"], open


def test_help_and_version():
    assert command("--version").stdout == f"prefetch {prefetch.__version__}\n"
    assert "{demo,tune,serve}" in command("--help").stdout


@pytest.mark.parametrize("arguments", [[], ["dem"], ["demo", "--seconds", "0"], ["tune"]])
def test_bad_arguments_exit_with_2(arguments):
    assert "error:" in command(*arguments, code=2).stderr


def test_demo_as_json():
    report = json.loads(command("demo", "--seconds", 0.1, "--json").stdout)
    assert report["same_results"]
    assert [variant["name"] for variant in report["variants"]] == VARIANTS
    assert all(0 < variant["share_of_ideal"] <= 1 for variant in report["variants"])


@pytest.mark.slow
def test_demo_is_plain_text_when_piped():
    done = command("demo", "--seconds", 0.1)
    assert done.stdout.isascii() and "\x1b" not in done.stdout
    assert all(name in done.stdout for name in [*VARIANTS, "same results", "In-process is right"])
    assert not done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_demo_is_live_on_a_terminal_and_ctrl_c_is_clean(no_color):
    screen, terminal = pty.openpty()
    demo = subprocess.Popen(
        [sys.executable, "-c", IN_THE_FOREGROUND, "demo", "--seconds", "1"],
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color},
    )
    os.close(terminal)
    shown = b""
    while b"isolated engine" not in shown:
        shown += os.read(screen, 4096)
    demo.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):  # how a terminal says that its program has gone
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert demo.wait() == 130
    assert b"cache" in shown and b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back
    assert bool(re.search(rb"\x1b\[(38;|3\dm|9\dm)", shown)) != bool(no_color)


def test_tune_prints_a_line_that_works():
    report = json.loads(command("tune", f"{HERE}:good", "--budget", 4, "--json").stdout)
    assert all(trial["agrees"] and 0 < trial["p50"] <= trial["p99"] for trial in report["trials"])
    model, example = good()
    with eval(report["line"], {"prefetch": prefetch, "model": model, "example": example}) as engine:
        np.testing.assert_allclose(engine.infer(example), model.bias.detach())


@pytest.mark.slow
def test_tune_takes_what_a_model_needs_and_measures_a_sweep():
    flags = "--ragged", "--pad", 0, "--method", "detect", "--sweep", f"{HERE}:sweep"
    report = json.loads(command("tune", f"{HERE}:detector", *flags, "--budget", 6, "--json").stdout)
    assert report["trials"][1]["options"] == {"max_batch": 64, "workers": 2}
    assert all(trial["agrees"] and trial["results_per_second"] for trial in report["trials"])
    names = dict(zip(["model", "example", "source", "prepare"], detector() + sweep(), strict=True))
    with eval(report["line"], names | {"prefetch": prefetch}) as names["engine"]:
        eval(report["warmup"], names)
        assert list(map(len, eval(report["stream"], names))) == list(range(1, 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("good", "must return (source, prepare), got (Linear, ndarray)"),
        ("empty_sweep", "is empty"),
        ("unreadable_sweep", "prepare failed on 'absent.jpg': FileNotFoundError"),
    ],
)
def test_a_wrong_sweep_gets_one_line(factory, cause):
    done = command("tune", f"{HERE}:good", "--sweep", f"{HERE}:{factory}", code=2)
    assert cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("models", "expected package.module:factory"),
        ("my/models.py:make", "try my.models:make"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        (f"{HERE}:absent", "has no 'absent'"),
        (f"{HERE}:failing", "OSError: no checkpoint"),
        (f"{HERE}:model_alone", "must return (model, example), got Linear"),
        (f"{HERE}:wrong_example", "the model fails on its example"),
    ],
)
def test_a_wrong_factory_gets_one_line(target, cause):
    (line,) = command("tune", target, "--budget", 0.01, code=2).stderr.splitlines()
    assert cause in line
