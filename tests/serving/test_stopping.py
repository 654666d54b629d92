"""`prefetch serve` answers what it has accepted before SIGTERM ends it."""

import concurrent.futures
import contextlib
import itertools
import os
import signal
import ssl
import types

import pytest
import trustme

import prefetch
from tests.internals import lone
from tests.serving import wire
from tests.serving.test_programs import running
from tests.serving.test_surviving import back
from tests.support import PATIENCE, SECRET, Probe, sample, until, weights

TCP = "tcp://127.0.0.1:0"


class Stepping(Probe):
    def step(self, x, state):
        return self(x + state), state + 1


def gated():
    return Stepping(types.SimpleNamespace(address=os.environ["GATE"])), None


@contextlib.contextmanager
def serving(gate, *flags):
    arguments = "serve", f"{__name__}:gated", "--methods", "step", "--allow-update", *flags
    with running(
        "-m", "prefetch", *arguments, GATE=gate.address, PREFETCH_SECRET=SECRET
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            gate.open()


def refuses(client):
    try:
        client.stats()
    except prefetch.BrokenError as error:
        assert isinstance(error, prefetch.ClosedError) and "shutting down" in str(error)
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["path", "path --isolate", "path --cache 1MB", "tcp", "tls", "tls --isolate"]
)
def test_what_was_accepted_is_answered_and_the_rest_is_refused(kind, gate, path):
    where, *flags = kind.split()
    options = {"secret": SECRET}
    if where == "tls":
        authority, options["ssl"] = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(options["ssl"])
        issued = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        issued.write_to_path(f"{path}.pem")
        flags += ["--cert", f"{path}.pem"]
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        listen = path if where == "path" else TCP
        process, address = stack.enter_context(serving(gate, "--listen", listen, *flags))
        client, early, late, streaming = [
            lone(stack.enter_context(prefetch.connect(address, **options))) for _ in range(4)
        ]
        session = client.method("step").session(sample(0))
        assert session.step(sample(5))[0] == 5
        stream = streaming.stream(map(sample, itertools.count(2000)))
        assert [stream.get()[0] for _ in range(600)] == list(range(2000, 2600))
        until(lambda: stream.ready > 128 and not client.stats().pending)

        calls = [gate.occupy(client, 1), client.submit(sample(2, 2_000_000))]
        calls += [pool.submit(early.infer, sample(3)), pool.submit(session.step, sample(3))]
        until(lambda: client.stats().pending >= 4)
        endless = pool.submit(list, stream)
        process.terminate()
        until(lambda: refuses(client))
        assert not path.exists()

        def cannot_connect():
            with contextlib.suppress(prefetch.BrokenError):
                return prefetch.connect(address, **options).close()
            return True

        until(cannot_connect)
        for refused in lambda: late.infer(sample(9)), lambda: late.update(weights(2)):
            with pytest.raises(prefetch.BrokenError, match="shutting down"):
                refused()
        process.terminate()  # A second one changes nothing.
        gate.open()
        assert [call.result()[-1] for call in calls] == [1, 2, 3, 4]
        assert isinstance(endless.exception(), prefetch.BrokenError)
        assert process.wait(PATIENCE) == 0 and 9 not in gate.seen


@pytest.mark.slow
def test_a_client_moves_to_the_successor_while_its_last_call_runs(gate):
    with (
        serving(gate, "--listen", TCP) as (process, address),
        prefetch.connect(address, secret=SECRET) as client,
        prefetch.Engine(lambda x: -x, device="cpu") as successor,
    ):
        last = gate.occupy(client)
        process.terminate()
        until(lambda: refuses(client))
        successor.serve(address, secret=SECRET)
        back(client)
        assert client.infer(sample(1))[0] == -1
        gate.open()
        assert last.result()[0] == 1000 and process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_an_accepted_update_is_answered_and_a_cancellation_still_counts(gate):
    with serving(gate, "--listen", TCP) as (process, address):
        client, learner = prefetch.connect(address, secret=SECRET), wire.enter(address)[0]
        with client, learner:
            first, cancelled = gate.occupy(client), client.submit(sample(7))
            learner.sendall(wire.frame(["Command", 1, ["Update", False, {}]]))
            learner.sendall(wire.frame(["Command", 2, ["GetStats"]]))
            wire.next_reply(learner, 2)
            client.stats()
            process.terminate()
            until(lambda: refuses(client))
            assert cancelled.cancel() and refuses(client)
            gate.open()
            assert first.result()[0] == 1000
            assert wire.next_reply(learner, 1)[3:5] == [1, None]
        assert process.wait(PATIENCE) == 0 and 7 not in gate.seen


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_a_pass_that_hangs_does_not_keep_it_from_ending(gate, path, flags):
    with serving(gate, "--listen", path, *flags) as (process, _), prefetch.connect(path) as client:
        call = gate.occupy(client)
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert isinstance(call.exception(), prefetch.BrokenError)
        assert "silent" not in str(call.exception())


@pytest.mark.slow
def test_a_signal_to_every_process_loses_no_call(gate, path):
    with serving(gate, "--listen", path, "--isolate") as (process, _):
        with prefetch.connect(path) as client:
            calls = gate.occupy(client, 1), client.submit(sample(2))
            client.stats()
            for pid in gate.pid, process.pid:
                os.kill(pid, signal.SIGTERM)
            until(lambda: refuses(client))
            gate.open()
            assert [call.result()[0] for call in calls] == [1, 2]
        assert process.wait(PATIENCE) == 0
