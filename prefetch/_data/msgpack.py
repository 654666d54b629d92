"""MessagePack for values that may be large."""

from collections.abc import Callable
from typing import Any

import msgspec


def encode(value: Any, hook: Callable[[Any], Any] | None = None) -> bytearray:
    """Or `MemoryError`. Where memory runs out, msgspec's own `encode` crashes the process."""
    data = bytearray()
    msgspec.msgpack.Encoder(enc_hook=hook).encode_into(value, data)
    return data
