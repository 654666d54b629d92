"""Many messages as one bytes object: Ray's cost is per object and per call, not per byte."""

from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._remote import wire

Unpack = Callable[[bytes], list[Any]]

pack = msgspec.msgpack.encode
calls: Unpack = msgspec.msgpack.Decoder(
    list[tuple[wire.Call | wire.Cancel | wire.Promote, bytes]]
).decode
answers: Unpack = msgspec.msgpack.Decoder(list[tuple[wire.Answer | wire.Failure, bytes]]).decode
