"""Records what today's client says, and what it hears: `python -m tests.serving.recording FILE`.

A released recording is never made again, since every later engine must serve that client.
"""

import struct
import sys
from pathlib import Path

import msgspec

import prefetch
from benchmarks.relay import Relay
from tests.support import RAISE, SECRET, Probe, rows, sample, weights


def step(model, x, state):
    return model(x) + state, state + 1


def start_an_engine():
    methods = {"step": step, "named": lambda model, x, gain: {"y": model(x["a"]) * gain}}
    return prefetch.Engine(Probe(), methods=methods, cache="1MB", device="cpu")


def converse(client):
    """With time-outs, which keep all the calls on one connection."""
    client.infer(sample(1), timeout=9)
    client.infer(rows(1, 2), batched=True, key=["one", 2], timeout=9)
    client.method("named").infer(prefetch.args({"a": sample(3)}, gain=2), timeout=9)
    client.submit(sample(RAISE)).exception()
    with client.frozen() as frozen, client.method("step").session(sample(10)) as session:
        client.update(weights(5))
        frozen.infer(sample(1), timeout=9)
        for reset in False, False, True:
            session.step(sample(1), reset=reset, timeout=9)
    client.infer_many([sample(4), sample(5)], timeout=9)
    client.stats()


def frames_in(data):
    while data:
        end = 8 + struct.unpack_from("<Q", data)[0]
        if msgspec.msgpack.decode(data[8:end]):
            yield data[:end]
        data = data[end:]


if __name__ == "__main__":
    with start_an_engine() as engine:
        server = engine.serve("tcp://127.0.0.1:0", secret=SECRET, allow_update=True)
        with Relay(server.address) as relay, prefetch.connect(relay.address, secret=SECRET) as own:
            converse(own)
    sent, received = relay.links[0].sent[74:], relay.links[0].received[43 + 33 :]
    lines = [
        f"{mark} {x.hex()}\n"
        for mark, data in [(">", sent), ("<", received)]
        for x in frames_in(data)
    ]
    Path(sys.argv[1]).write_text("".join(lines))
