"""One warm inference thread that keeps results ready for RL, search and control loops.

Importing this package does not import torch.
"""

import logging

from prefetch._api.client import Client, connect
from prefetch._api.engine import Engine
from prefetch._api.future import Future
from prefetch._api.handle import Handle
from prefetch._api.server import Server
from prefetch._api.session import Session
from prefetch._chunks.queue import ActionQueue
from prefetch._data.errors import (
    BrokenError,
    ClosedError,
    EndOfStream,
    Error,
    InputError,
    ModelError,
    OverloadedError,
)
from prefetch._data.stats import Latency, Stats
from prefetch._data.tree import args
from prefetch._stream.stream import Item, Stream

__version__ = "0.3.0"

__all__ = [
    "ActionQueue",
    "BrokenError",
    "Client",
    "ClosedError",
    "EndOfStream",
    "Engine",
    "Error",
    "Future",
    "Handle",
    "InputError",
    "Item",
    "Latency",
    "ModelError",
    "OverloadedError",
    "Server",
    "Session",
    "Stats",
    "Stream",
    "args",
    "connect",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
