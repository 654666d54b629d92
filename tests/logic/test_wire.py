import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch._remote import wire
from prefetch._remote.session import Session
from prefetch._values.layout import layout_from
from prefetch._values.port import GetStats
from tests.logic.support import LAYOUTS

SIZES = st.sampled_from([0, 8, wire.SMALL, wire.SMALL + 8, 70_000, 600_000])
CALLS = st.builds(
    lambda id, size: wire.Call(id, LAYOUTS[0].code, size // 8, 0, None, bytes([id]) * size),
    st.integers(0, 255),
    SIZES,
)
OTHERS = st.sampled_from([wire.Cancel(1), wire.Promote([1, 2]), wire.Request(3, GetStats())])
MESSAGES = st.lists(CALLS | OTHERS, max_size=6)
CUTS = st.lists(st.integers(1, 100_000), max_size=20)


def decode(data, cuts=()):
    decoder, messages, cuts, data = wire.Decoder(wire.TO_ENGINE), [], iter(cuts), memoryview(data)
    while data:
        with decoder.space() as space:
            count = min(len(space), len(data), next(cuts, len(data)))
            assert count, "the decoder has no room, so its reader would spin"
            space[:count], data = data[:count], data[count:]
        messages += decoder.received(count)
    return messages


@given(MESSAGES, CUTS)
def test_messages_arrive_whole_however_the_bytes_are_cut(messages, cuts):
    assert decode(b"".join(wire.frames(messages)), cuts) == messages


def framed(message, payload):
    return struct.pack("<IQ", len(message), len(payload)) + message + payload


def damaged(data, changes):
    data = bytearray(data)
    for place, value in changes if data else ():
        data[place % min(len(data), 120)] = value
    return bytes(data)


CHANGES = st.lists(st.tuples(st.integers(0, 119), st.integers(0, 255)), min_size=1, max_size=3)
ANY_BYTES = (
    st.binary()
    | st.builds(framed, st.binary(), st.binary(max_size=3))
    | st.builds(damaged, MESSAGES.map(wire.frames).map(b"".join), CHANGES)
)


class Sink:
    def __init__(self):
        self.jobs = []
        self.send = self.jobs.append
        self.recall = self.cancel = self.promote = lambda _: None


@settings(max_examples=600)
@given(ANY_BYTES, CUTS)
def test_any_bytes_end_in_sound_jobs_or_a_clean_refusal(data, cuts):
    core = Sink()
    with contextlib.suppress(wire.WireError):
        others = Session(core, print).receive(decode(data, cuts))
        assert all(isinstance(message, wire.Message) for message in others)
    assert all(len(job.data) == job.rows * job.layout.row_bytes for job in core.jobs)


@given(st.binary() | st.builds(damaged, st.just(LAYOUTS[1].code), CHANGES))
def test_any_bytes_are_a_layout_or_a_value_error(code):
    with contextlib.suppress(ValueError):
        assert layout_from(code).row_bytes >= 0


@pytest.mark.parametrize("sizes", [(wire.MAX_MESSAGE + 1, 0), (1, wire.MAX_PAYLOAD + 1)])
def test_an_oversized_frame_is_refused_by_its_header(sizes):
    with pytest.raises(wire.WireError, match="oversized"):
        decode(struct.pack("<IQ", *sizes))
