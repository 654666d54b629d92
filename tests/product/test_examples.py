"""Each example, in a short form."""

import re
import signal
import tracemalloc
import types
from functools import partial

import numpy as np
import pytest
import torch

import prefetch
from examples import league, sweep
from tests.product.support import run
from tests.serving.test_programs import running
from tests.support import ROOT, SECRET, until


def example(name, *arguments, **options):
    return run(f"examples/{name}.py", *arguments, **options)


def figures(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]


@pytest.mark.slow
def test_sweep_finds_the_best_setting():
    out = example("sweep", "--images", 2000).stdout
    accuracies = figures(r"accuracy ([\d.]+)", out)
    assert accuracies[-1] == max(accuracies) > accuracies[0] + 0.2
    assert "8,000 images" in out


@pytest.mark.slow
def test_sweep_takes_no_more_memory_for_more_data(tmp_path):
    def peak(images):
        with prefetch.Engine(sweep.make_data(tmp_path, images), max_batch=sweep.BATCH) as engine:
            tracemalloc.start()
            try:
                sweep.accuracy(engine, sweep.Images(tmp_path), sweep.SETTINGS["centred"])
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(40_000) < peak(4000) + 4e6  # the larger data set has 40 MB


@pytest.mark.slow
def test_embed_text_finds_the_paraphrase(tmp_path):
    pytest.importorskip("transformers")
    paragraphs = [
        "The café opens at nine in the morning\nand closes at five.",
        "Tree search expands the most promising move first.",
        "The café is open from nine in the morning until five.",
    ]
    path = tmp_path / "notes.txt"
    path.write_text("\n\n".join(paragraphs), encoding="utf-16", newline="\r\n")
    out = example("embed_text", path).stdout
    assert figures(r"line (\d+): The café", out) == [1, 6]
    assert "1 near-duplicates among 3 paragraphs" in out


@pytest.mark.slow
def test_search_plays_the_same_moves_and_hints_save_passes():
    pytest.importorskip("pyspiel")
    out = example("mcts", "--games", 6, "--simulations", 25, "--moves", 2).stdout
    assert re.findall(r"same moves in (\d+) of", out) == ["6", "1", "1"]
    _, plain, hinted = figures(r"([\d,]+) passes waited for", out)
    assert hinted < plain / 2


@pytest.mark.slow
def test_actor_learner_learns():
    pytest.importorskip("gymnasium")
    out = example("actor_learner", "--goal", 100, "--seconds", 90).stdout
    assert figures(r"mean return (\d+) after", out)[0] >= 100  # random play gets 22


@pytest.mark.slow
def test_muzero_plans_better_once_it_has_learnt():
    out = example("muzero", "--training-steps", 400, "--waves", 8).stdout
    untrained, trained = figures(r"([\d.]+) moves", out)
    assert trained < 0.6 * untrained


@pytest.mark.slow
def test_the_league_learns():
    out = example("league", "--goal", 0.85, "--seconds", 90).stdout
    assert figures(r"(\d+)% right moves after", out)[0] >= 85  # random play gets 50


@pytest.mark.slow
def test_the_league_learns_from_games_that_arrive_late():
    def side(policy):
        state = torch.zeros(1, league.GAMES, league.MEMORY)

        @torch.no_grad()
        def step(sight):
            nonlocal state
            move, state = policy.act(torch.from_numpy(sight).float(), state)
            return [part.numpy() for part in move]

        return types.SimpleNamespace(step=step)

    torch.manual_seed(0)
    np.random.seed(0)
    policy = league.Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    waiting, right = [], []
    for game in range(350):
        waiting.append(league.play([side(policy), side(policy)], game % 2))
        if len(waiting) > 8:
            right.append(league.learn(policy, optimizer, waiting.pop(0)))
    assert np.mean(right[-20:]) >= 0.85


@pytest.mark.slow
def test_control_draws_both_timelines(tmp_path):
    pytest.importorskip("gymnasium")
    out = example("control", "--ticks", 70, "--png", tmp_path / "control.png").stdout
    assert figures(r"blocking: (\d+) steps waited", out)[0] > 0
    assert figures(r"prefetched: \d+ steps waited, (\d+) of 70 ticks missed", out)[0] < 70
    assert (tmp_path / "control.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_control_asks_ahead_and_never_waits_for_a_chunk_that_comes_in_time(monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.syspath_prepend(ROOT / "examples")
    from examples import control

    now = [0.0]  # the loop's clock, which stands still while the model runs

    def look():
        now[0] += 1e-4
        return now[0]

    def sleep(seconds):
        until(lambda: engine.stats().pending == 0)
        now[0] += seconds

    monkeypatch.setattr(control, "time", types.SimpleNamespace(perf_counter=look, sleep=sleep))
    with prefetch.Engine(lambda obs: obs[:, None, :1].expand(-1, control.HORIZON, 1)) as engine:
        blocking = control.control(partial(control.Blocking, engine), 70)
        ahead = control.control(engine.chunks, 70)
    assert (blocking.asked, blocking.waits) == ([0, 30, 60], 2)
    assert (ahead.asked, ahead.waits, ahead.missed) == (list(range(0, 70, 6)), 0, [])
    assert min(ahead.in_hand.values()) == 24


@pytest.mark.slow
def test_openpis_robots_reach_what_their_prompts_name():
    command = "examples/openpi_policy.py", "--listen", "ws://127.0.0.1:0"
    environment = {"PREFETCH_SECRET": SECRET, "no_proxy": "127.0.0.1"}
    with running(*command, **environment) as server:
        address = server.stdout.readline().split()[-1]
        out = example("openpi_robots", "--address", address, "--tasks", 10, **environment).stdout
        assert out == "8 robots reached 80 of 80 goals\n"
        server.send_signal(signal.SIGINT)
        assert figures(r"([\d,]+) observations in", server.stdout.readline())[0] >= 80
        assert server.wait() == 0


@pytest.mark.ray
def test_ray_actors_play_with_updated_weights():
    out = example("ray_actors", "--rounds", 3, "--steps", 30).stdout
    assert figures(r"([\d,]+) steps on 2 replicas, version 3", out)[0] > 0
