"""Other event loops, and other systems as far as taking a feature away can stand for them."""

import importlib.util
import os
import pickle
import sys

import pytest
import trio

import prefetch
from tests.support import HAS_GIL, PATIENCE, Probe, either, output_of, python, sample, script

needs_gevent = pytest.mark.skipif(
    not HAS_GIL and not importlib.util.find_spec("gevent"), reason="no free-threaded build"
)


@pytest.mark.slow
def test_without_unix_the_engine_works_in_process_and_says_what_does_not():
    code = """
        import os, select, socket, sys, sysconfig, time, torch
        import rich.live, rich.table  # which would call Windows itself
        sysconfig.get_config_vars()  # under the real platform's name
        for module, names in [
            (os, "fork register_at_fork memfd_create sched_getaffinity"),
            (select, "poll epoll"),
            (socket, "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL CMSG_LEN SCM_RIGHTS"),
            (time, "pthread_getcpuclockid clock_gettime"),
        ]:
            for name in names.split():
                vars(module).pop(name, None)
        sys.modules["resource"] = sys.modules["fcntl"] = None
        sys.platform = "win32"
        import prefetch
        engine = prefetch.Engine(torch.neg, example=0)
        print(*engine.stream([1, 2]), engine.infer(torch.ones(10**6)).sum().item())
        for attempt in engine.client, lambda: prefetch.Engine(torch.neg, isolate=True):
            try:
                attempt()
            except (RuntimeError, ValueError) as error:
                print(error)
        sys.argv = ["prefetch", "demo", "--seconds", "0.1"]
        import prefetch.__main__
    """
    answers, *lines = output_of(python(code)).splitlines()
    refusals, demo = lines[:2], "\n".join(lines[2:])
    assert "same results" in demo and "this system lacks" in demo and "isolated" not in demo
    assert answers == "-1 -2 -1000000.0"
    assert [each.partition(",")[0] for each in refusals] == [
        "client() needs Unix sockets",
        "isolate=True needs Unix sockets",
    ]


@pytest.mark.slow
def test_a_full_socket_blocks_no_caller_where_only_its_mode_counts():
    """As on macOS, which ignores `MSG_DONTWAIT` on a send and has small buffers and no `memfd`."""
    code = """
        import os, pickle, signal, socket, sys, numpy as np
        socket.MSG_DONTWAIT, sys.platform = 0, "darwin"
        def with_small_buffers(sock, level, option, value, plain=socket.socket.setsockopt):
            sized = (level, option) == (socket.SOL_SOCKET, socket.SO_SNDBUF)
            plain(sock, level, option, 8192 if sized else value)
        socket.socket.setsockopt = with_small_buffers
        client, x = pickle.loads(bytes.fromhex(sys.argv[1])), np.ones(30_000, np.float32)
        client.infer(x)
        os.kill(engine := int(sys.argv[2]), signal.SIGSTOP)
        try:
            futures = [client.submit(x * n) for n in range(50)]
            client.infer(x, timeout=0.01)
        except TimeoutError:
            os.kill(engine, signal.SIGCONT)
        print(sum(future.result()[-1] for future in futures))
    """
    methods = {"pid": lambda _, x: x + os.getpid()}
    with prefetch.Engine(Probe(), methods=methods, device="cpu", isolate=True) as engine:
        pid = engine.method("pid").infer(0)
        assert output_of(python(code, pickle.dumps(engine.client()).hex(), pid)) == "1225.0\n"


@pytest.mark.slow
@needs_gevent
@pytest.mark.parametrize("before", ["", "import torch, prefetch"], ids=["early", "late"])
def test_under_gevent_the_engine_refuses_and_names_a_fix(before):
    code = f"""
        {before}
        from gevent import monkey; monkey.patch_all()
        import prefetch
        for isolate in False, True:
            try:
                prefetch.Engine(abs, isolate=isolate)
            except RuntimeError as error:
                print("gthread" in str(error), "patch_all(thread=False, queue=False)" in str(error))
    """
    assert output_of(python(code)) == "True True\n" * 2


@pytest.mark.slow
@needs_gevent
@pytest.mark.parametrize(
    ("early", "late"),
    [("monkey.patch_all(thread=False, queue=False)", ""), ("", "monkey.patch_all()")],
    ids=["the named fix", "patched after the start"],
)
def test_greenlets_use_an_engine_on_a_real_thread(early, late):
    code = f"""
        from gevent import monkey, joinall, spawn
        {early}
        import threading, torch, prefetch
        ident = monkey.get_original("_thread", "get_ident")
        with prefetch.Engine(lambda x: x * 0 + (ident() % 1000003), example=0) as engine:
            {late}
            def work():
                return engine.infer(0), engine.submit(0).result(), *engine.stream([0, 0])
            greenlets = joinall([spawn(work) for _ in range(8)], raise_error=True)
            (thread,) = {{int(y) for each in greenlets for y in each.value}}
            print(thread != ident() % 1000003, torch.is_grad_enabled(), engine.stats().rows)
    """
    assert output_of(python(code)) == "True True 32\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio breaks asyncio's timeouts")
@either
def test_a_nested_run_may_wait_for_calls_of_its_own_batch(isolate):
    code = """
        import asyncio, nest_asyncio
        nest_asyncio.apply()
        async def leader(others):
            first = await engine.ainfer(0)
            return first + sum(asyncio.run(asyncio.wait_for(asyncio.gather(*others), 20)))
        async def main():
            others = []
            task = asyncio.ensure_future(leader(others))
            others += [asyncio.ensure_future(engine.ainfer(n)) for n in range(1, 8)]
            return await task
        with prefetch.Engine(torch.neg, isolate=isolate) as engine:
            print({int(asyncio.run(main())) for _ in range(20)})
    """
    assert output_of(script(code, isolate)) == "{-28}\n"


def test_trio_before_it_had_in_trio_task(monkeypatch):
    async def calls():
        with trio.fail_after(PATIENCE):
            return await engine.ainfer(sample(1)), await engine.submit(sample(2))

    monkeypatch.delattr(trio.lowlevel, "in_trio_task")
    with prefetch.Engine(Probe(), device="cpu") as engine:
        assert [y[0] for y in trio.run(calls)] == [1, 2]
