"""Frames: two lengths, a MessagePack message, and raw bytes. There is no pickle on the wire."""

import struct
from typing import Annotated, Any

import msgspec

from prefetch._values.errors import Fault
from prefetch._values.layout import Bytes
from prefetch._values.port import DIRECT, HINT, GetStats, StartProfile, StopProfile, Update, Warmup
from prefetch._values.stats import Stats
from prefetch._values.tree import MAX_ROWS

MAX_MESSAGE = 2**28
MAX_PAYLOAD = 2**33
SMALL = 16 << 10  # a frame up to this size is joined, and a socket takes all of it or none
_PREFIX = struct.Struct("<IQ")
_BUFFER = 512 << 10
_FIRST_ALLOCATION = 16 << 20  # a longer frame gets memory only as its bytes arrive

Size = Annotated[int, msgspec.Meta(ge=0)]


class WireError(Exception):
    """The peer broke the protocol, so its connection ends."""


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


Messages = list[tuple[Any, Bytes]]  # each with its payload


# ---- To the engine


class Call(Message):
    """The payload is the rows."""

    id: int
    layout: bytes
    rows: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
    priority: Annotated[int, msgspec.Meta(ge=DIRECT, le=HINT)]
    keys: list[bytes] | None


class Cancel(Message):
    id: int


class Promote(Message):
    ids: list[int]


class Weight(Message):
    """Part of the update that the request with this id will ask for. The payload is its values."""

    id: int
    name: str
    dtype: str
    shape: tuple[Size, ...]


class Request(Message):
    id: int
    op: Update | Warmup | GetStats | StartProfile | StopProfile


class ForwardLogs(Message):
    pass


# ---- From the engine


class Answer(Message):
    """The payload is the rows."""

    id: int
    layout: bytes
    version: int


class Failure(Message):
    """Of a call or of a request."""

    id: int
    fault: Fault


class Reply(Message):
    id: int
    value: Stats | int | list[str] | None


class Updated(Message):
    pass


class Log(Message):
    level: int
    text: str


class Goodbye(Message):
    fault: Fault
    stats: Stats


TO_ENGINE = msgspec.msgpack.Decoder(Call | Cancel | Promote | Weight | Request | ForwardLogs)
FROM_ENGINE = msgspec.msgpack.Decoder(Answer | Failure | Reply | Updated | Log | Goodbye)
_encode = msgspec.msgpack.encode


def frame(message: Message, payload: Bytes = b"") -> tuple[Bytes, ...]:
    """The buffers to send. A large payload is not copied."""
    encoded = _encode(message)
    if len(encoded) > MAX_MESSAGE or len(payload) > MAX_PAYLOAD:
        raise ValueError(
            f"too large to send between processes: {len(payload):,} bytes of values and "
            f"{len(encoded):,} of keys, where the limits are {MAX_PAYLOAD:,} and {MAX_MESSAGE:,}"
        )
    head = _PREFIX.pack(len(encoded), len(payload)) + encoded
    return (head + payload,) if len(payload) <= SMALL else (head, payload)


class Decoder:
    """Does no I/O: receive into `space()`, release that view, and pass the count to `received`."""

    def __init__(self, messages: msgspec.msgpack.Decoder[Any]) -> None:
        self._decode = messages.decode
        self._buffer = memoryview(bytearray(_BUFFER))
        self._filled = 0
        self._large: bytearray | None = None  # the body of a frame that has memory of its own
        self._large_sizes = 0, 0

    @property
    def inside_large_frame(self) -> bool:
        """If so, all of `space()` is sure to be filled."""
        return self._large is not None

    def space(self) -> memoryview:
        if self._large is None:
            return self._buffer[self._filled :]
        if self._filled == len(self._large):
            self._large += bytes(min(self._filled, sum(self._large_sizes) - self._filled))
        return memoryview(self._large)[self._filled :]

    def received(self, count: int) -> Messages:
        """The frames that are now whole, or `WireError`."""
        self._filled += count
        try:
            return self._small_frames() if self._large is None else self._large_frame(self._large)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"a malformed message: {error}") from None

    def _small_frames(self) -> Messages:
        frames: Messages = []
        buffer, filled, start = self._buffer, self._filled, 0
        while (body := start + _PREFIX.size) <= filled:
            message, payload = _PREFIX.unpack_from(buffer, start)
            middle, end = body + message, body + message + payload
            if end <= filled:
                frames.append((self._decode(buffer[body:middle]), bytes(buffer[middle:end])))
                start = end
                continue
            if message > MAX_MESSAGE or payload > MAX_PAYLOAD:
                raise WireError(f"an oversized frame of {message} and {payload} bytes")
            if message + payload > 4 * SMALL:
                self._large = bytearray(min(message + payload, _FIRST_ALLOCATION))
                self._large[: filled - body] = buffer[body:filled]
                self._large_sizes, self._filled = (message, payload), filled - body
                return frames
            break
        self._filled = filled - start
        if start and self._filled:
            buffer[: self._filled] = buffer[start:filled]
        return frames

    def _large_frame(self, body: bytearray) -> Messages:
        if self._filled < sum(self._large_sizes):
            return []
        size = self._large_sizes[0]
        message = self._decode(body[:size])
        del body[:size]
        self._large, self._filled = None, 0
        return [(message, body)]
