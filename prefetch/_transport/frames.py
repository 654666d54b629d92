"""Frames: a length, and a MessagePack list of messages. There is no pickle here, and no I/O."""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, layout_from
from prefetch._data.messages import (
    STEP,
    Command,
    Freeze,
    Info,
    Learner,
    Message,
    Reply,
    Request,
    ToEngine,
    Update,
    Warmup,
)
from prefetch._data.rows import to_msgpack
from prefetch._data.stats import Stats
from prefetch._system.memory import Block

MAX_FRAME = 2**40
HUGE = 64 << 20  # bytes; a frame this long holds one message, which may fail for lack of memory
# Seconds, at a named address. A ping is a frame without messages.
PING_EVERY, SILENCE = 0.5, 5.0
NO_UPDATES = Fault("PermissionError", "this address takes no weights; serve with allow_update=True")
GOING_AWAY = Fault.gone("the engine is shutting down, and takes no more calls")
_LENGTH = struct.Struct("<Q")

Messages = list[Any]


class ProtocolError(Exception):
    """The peer broke the protocol, so its connection ends."""


# ---- What only a socket carries


class Subscribe(Message, frozen=True):
    """Which news the client wants. At first it gets updates, and no logs."""

    updates: bool
    logs: bool


class Welcome(Message, frozen=True):
    """The first message at a named address."""

    info: Info
    version: int
    allow_update: bool


class Updated(Message, frozen=True):
    version: int = 0


class Log(Message, frozen=True):
    level: int
    text: str


class Warned(Message, frozen=True):
    text: str


class Goodbye(Message, frozen=True):
    fault: Fault
    stats: Stats | None


class Returned(Message, frozen=True):
    """The peer has let go of these loans of shared memory."""

    loans: list[int]


class Unmapped(Message, frozen=True):
    """The peer could not map some shared memory, and wants no more of it."""


class Coming(Message, frozen=True):
    """The next frame holds the message with this id, and nothing else."""

    id: int


class Dropped(Message, frozen=True):
    """In place of an announced message, for which one of the two sides had no memory."""

    limit: int = 0  # or which was longer than this


_EITHER_WAY: Any = Returned | Unmapped | Coming | Dropped
TO_ENGINE: Any = list[ToEngine | Subscribe | _EITHER_WAY]
FROM_ENGINE: Any = list[Reply | Welcome | Updated | Log | Warned | Goodbye | _EITHER_WAY]


# ---- Encoding

# The usual case, with a hook that is no Python function. A block makes it raise `AttributeError`.
encode_without_blocks = msgspec.msgpack.Encoder(enc_hook=operator.attrgetter("code")).encode_into


def encode(
    messages: Messages | Message, lend: Callable[[Block], object] = lambda _: None
) -> bytearray:
    """`lend` may return something to stand for a block. Otherwise its bytes go along."""

    def plain(value: Layout | Block) -> object:
        return value.code if isinstance(value, Layout) else lend(value) or value.data

    return to_msgpack(messages, plain)


def framed(body: bytes | bytearray) -> bytes:
    return _LENGTH.pack(len(body)) + body


def framed_apart(messages: Messages) -> bytes:
    """A frame for each message. The largest ones are dropped while memory is short."""
    pieces: list[bytes] = []
    large: dict[int, int] = {}  # sizes, by the place in `pieces`
    dropped = framed(encode([Dropped()]))
    for message in messages:
        try:
            piece = framed(encode([message]))
        except MemoryError:
            piece = dropped
        if isinstance(message, (Request, Command, Reply)):
            pieces.append(framed(encode([Coming(message.id)])))
            large[len(pieces)] = len(piece)
        pieces.append(piece)
    for place in sorted(large, key=large.__getitem__, reverse=True):
        try:
            return b"".join(pieces)
        except MemoryError:
            pieces[place] = dropped
    return b"".join(pieces)


def sendable(reply: Reply) -> Reply:
    """The reply, or else the reason why it can't be encoded."""
    try:
        encode([reply])
    except msgspec.EncodeError as error:
        text = f"the output of one call is too large to send: {error!r}"
        return Reply(reply.id, fault=Fault("ModelError", text, "ValueError"))
    return reply


# ---- Decoding


def decoder(
    kind: Any, borrow: Callable[[int, Any], Any] | None = None, largest_layout: int = MAX_FRAME
) -> Callable[[Any], Any]:
    """Its messages are well typed. Whether their sizes agree is for `is_sound` to say."""
    hook: Any = _layouts_up_to(largest_layout)
    return msgspec.msgpack.Decoder(kind, dec_hook=hook, ext_hook=borrow).decode


@functools.cache
def _layouts_up_to(size: int) -> Callable[[Any, bytes], Layout]:
    @functools.lru_cache(1024)
    def layout(_: Any, code: bytes) -> Layout:
        if len(code) > size:
            raise ValueError(f"a layout of {len(code):,} bytes; the limit is {size:,}")
        return layout_from(code)

    return layout


def is_sound(message: Any) -> bool:
    if type(message) is Request:
        keys, step, initial = message.keys, message.step, message.initial
        if step is not None and len(step) - STEP.size not in (0, message.rows.count):
            return False
        if initial is not None and not (initial.is_sound() and initial.count == 1):
            return False
        if (first := message.first) is not None and not (first.is_sound() and first.count == 1):
            return False
        return message.rows.is_sound() and (keys is None or len(keys) == message.rows.count)
    if type(message) is Reply:
        if message.parts:
            return all(part.rows is None or part.rows.is_sound() for part in message.parts)
        return message.rows is None or message.rows.is_sound()
    match message:
        case Command(_, Warmup(row)):
            return row.is_sound() and row.count == 1
        case Command(_, Update() as update) | Command(_, Freeze(_, _, Update() as update)):
            more = update.learner.tensors if isinstance(update.learner, Learner) else {}
            weights = *update.weights.values(), *more.values()
            return all(weight.is_sound() for weight in weights)
    return True


class Splitter:
    """Finds the frames in a stream of bytes. A long one gets memory only as its bytes arrive."""

    def __init__(self, decode: Callable[[Any], Messages], longest: int = MAX_FRAME) -> None:
        self._decode, self._longest = decode, longest
        self.rest = bytearray()
        self._needed = 0  # bytes in `rest` before there is more to do
        self._to_skip = 0  # of a dropped frame

    def feed(self, data: memoryview) -> Messages:
        """The messages of the frames that are now whole, or `ProtocolError`."""
        if self._to_skip:
            data, self._to_skip = data[self._to_skip :], max(0, self._to_skip - len(data))
        if self.rest:
            try:
                self.rest += data
            except MemoryError:
                if self._needed < _LENGTH.size + HUGE:
                    raise
                self._to_skip, self.rest = self._needed - len(self.rest), bytearray()
                return [Dropped(), *self.feed(data)]
            if len(self.rest) < self._needed:
                return []
            data, self.rest = memoryview(self.rest), bytearray()
        messages: Messages = []
        start, size = 0, len(data)
        while start < size:
            body = end = start + _LENGTH.size
            if body <= size:
                end += _LENGTH.unpack_from(data, start)[0]
            if end > size:
                if end - body > MAX_FRAME:
                    raise ProtocolError(f"an oversized frame of {end - body} bytes")
                if end - body > self._longest:
                    self._to_skip = end - size
                    return [*messages, Dropped(self._longest)]
                self.rest += data[start:]
                self._needed = end - start
                break
            try:
                messages += self._decode(data[body:end])
            except MemoryError:
                if end - body < HUGE:
                    raise
                messages.append(Dropped())
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a malformed message: {error}") from None
            start = end
        return messages
