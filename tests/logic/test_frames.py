import contextlib
import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch._data.layout import Leaf, layout_from, layout_of
from prefetch._data.messages import STEP, Cancel, Command, GetStats, Promote, Request
from prefetch._data.rows import Rows
from prefetch._data.tree import LEAF, Tree
from prefetch._transport import frames
from tests.logic.support import LAYOUTS, rows_of

REQUESTS = st.builds(
    lambda id, count, step: Request(id, rows_of([id] * count), step=step),
    st.integers(0, 255),
    st.sampled_from([0, 1, 2048, 40_000]),
    st.sampled_from([None, STEP.pack(b"token", 3, 4)]),
)
OTHERS = st.sampled_from([Cancel(1), Promote([1, 2]), Command(3, GetStats())])
MESSAGES = st.lists(REQUESTS | OTHERS, max_size=6)
CUTS = st.lists(st.integers(1, 12) | st.integers(1, 100_000), max_size=20)


def encoded(messages):
    return b"".join(frames.framed(frames.encode(part)) for part in (messages[:2], messages[2:]))


def decode(data, cuts=()):
    splitter = frames.Splitter(frames.decoder(frames.TO_ENGINE))
    messages, cuts, data = [], iter(cuts), memoryview(data)
    while data:
        count = next(cuts, len(data))
        messages += splitter.feed(data[:count])
        data = data[count:]
    return messages


@given(MESSAGES, CUTS)
def test_messages_arrive_whole_however_the_bytes_are_cut(messages, cuts):
    arrived = decode(encoded(messages), cuts)
    assert encoded(arrived) == encoded(messages) and all(map(frames.is_sound, arrived))


def damaged(data, changes):
    data = bytearray(data)
    for place, value in changes if data else ():
        data[place % min(len(data), 120)] = value
    return bytes(data)


CHANGES = st.lists(st.tuples(st.integers(0, 119), st.integers(0, 255)), min_size=1, max_size=3)
ANY_BYTES = (
    st.binary()
    | st.binary().map(frames.framed)
    | st.builds(damaged, MESSAGES.map(encoded), CHANGES)
)


@settings(max_examples=600)
@given(ANY_BYTES, CUTS)
def test_any_bytes_end_in_sound_rows_or_a_clean_refusal(data, cuts):
    with contextlib.suppress(frames.ProtocolError):
        for message in filter(frames.is_sound, decode(data, cuts)):
            assert isinstance(message, msgspec.Struct)
            if isinstance(message, Request):
                assert sum(map(len, message.rows.leaves)) == 8 * message.rows.count


@given(st.binary() | st.builds(damaged, st.just(LAYOUTS[1].code), CHANGES))
def test_any_bytes_are_a_layout_or_a_value_error(code):
    with contextlib.suppress(ValueError):
        assert layout_from(code).row_bytes >= 0


def test_an_oversized_frame_is_refused_by_its_header():
    with pytest.raises(frames.ProtocolError, match="oversized"):
        decode(struct.pack("<Q", frames.MAX_FRAME + 1))


@pytest.mark.parametrize(
    ("dtype", "buffer", "is_sound"),
    [
        ("text", [b"", b"cups"], True),
        ("text", [b"cups"], False),
        ("text", b"ab", False),
        ("text", ["a", "b"], False),
        ("text", [[b"a"], b"b"], False),
        ("uint8", [b"a", b"b"], False),
    ],
)
def test_only_a_leaf_of_text_has_a_list_of_texts(dtype, buffer, is_sound):
    leaves = Leaf("text", ()), Leaf(dtype, ())
    rows = Rows(layout_of(Tree("tuple", (LEAF, LEAF)), leaves), 2, ([b"a", b"b"], buffer))
    (request,) = decode(encoded([Request(1, rows)]))
    assert frames.is_sound(request) is is_sound


def test_a_leaf_of_text_can_not_stand_for_countless_empty_lists():
    with pytest.raises(ValueError, match="empty rows"):
        layout_from(layout_of(LEAF, (Leaf("text", (2**30, 0)),)).code)
