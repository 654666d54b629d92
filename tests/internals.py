"""The only way into the package's private parts for tests outside tests/logic.

Those tests are the safety net of any redesign, so they must outlive it unchanged. Each helper here
answers a question that makes sense for any design. When the package changes, mend its body and
keep its meaning. A test of one particular mechanism belongs in tests/logic, and goes with it.
"""

import os
import sys
import traceback
import types

import msgspec

# Limits that are too large to reach in a test, and features that this machine always has.
_SETTINGS = {
    "sessions_per_connection": ["_transport.connection.MOST_SESSIONS"],
    "frozen_handles_per_connection": ["_transport.connection.MOST_FROZEN"],
    "bytes_in_a_frame": ["_transport.connection.LONGEST_FRAME"],
    "bytes_in_a_frame_with_updates": ["_transport.connection.LONGEST_WITH_UPDATES"],
    "bytes_in_a_frame_of_several_messages": ["_transport.frames.HUGE"],
    "bytes_of_unread_replies": [f"_transport.{x}.MOST_UNREAD" for x in ("backlog", "connection")],
    "seconds_that_a_scrape_waits": ["prometheus._PATIENCE"],
    "seconds_for_a_handshake": ["_transport.sockets.PATIENCE"],
    "seconds_for_a_robots_handshake": ["_transport.openpi.PATIENCE"],
    "robots_in_a_handshake": ["_transport.openpi.MOST_HANDSHAKES"],
    "keep_alive": ["_transport.sockets._KEEP_ALIVE"],
    "seconds_of_silence": ["_transport.frames.SILENCE", "_transport.client.SILENCE"],
    "seconds_until_idle_memory_is_freed": ["_system.pool._SHRINK_EVERY"],
    "seconds_to_fill_a_batch": [f"_stream.batcher.{x}" for x in ("_BRIEFLY", "_STALL", "_LONGEST")],
    "seconds_that_readers_stand_back": ["_system.gil._LONGEST_LAUNCH"],
    "seconds_of_the_short_switch_interval": ["_system.gil._SHORT"],
    "has_shared_memory": ["_system.pool.has_memfd", "_transport.handshake.has_memfd"],
    "can_capture_graphs": ["_system.compat.CAN_GRAPH"],
    "seconds_between_tries_at_a_capture": ["_torch.cuda.graphs._PAUSES"],
    "seconds_that_a_capture_holds_up_others": ["_torch.cuda.lock._SHORT_PASS"],
    "seconds_that_a_capture_waits_for_a_pass": ["_torch.cuda.lock._LONGEST_PASS"],
}


def override(monkeypatch, **settings):
    for name, value in settings.items():
        for place in _SETTINGS[name]:
            monkeypatch.setattr(f"prefetch.{place}", value)


# ---- A handle's state


def has_open_calls(handle):
    """Whether the caller's side still keeps anything for a call."""
    channel = handle._channel
    lanes = getattr(channel, "_lanes", None)
    is_idle = channel.calls.is_idle()
    with channel.calls._lock:  # A call stops being open just before its waiter gets the reply.
        return not is_idle or bool(lanes and lanes.tickets)


def is_asleep(handle):
    """Whether the handle's next call will have to wake the thread that takes it."""
    return handle._channel.calls.wake_at == [1]


def lock_of(future):
    return future._condition


def busy_stream_threads(handle):
    """How many threads work for the handle's streams, or are blocked in their sources."""

    def is_feeding(frame):
        frames = [
            x for x, _ in traceback.walk_stack(frame) if x.f_code.co_filename == feeder.__file__
        ]
        buffer = frames and getattr(frames[-1].f_locals.get("self"), "_buffer", None)
        return bool(buffer) and buffer.channel is handle._channel

    from prefetch._stream import feeder

    stacks = sys._current_frames()
    pool = [x for x in handle._channel.service.threads.copy() if x.name == "prefetch-pool"]
    return sum(is_feeding(stacks[x.ident]) for x in pool if x.ident in stacks)


def lone(handle):
    """Returns a handle to another process once a lone blocking call would take the short path."""
    handle.stats()
    if lanes := handle._channel._lanes:
        lanes.keep_one_for_calls()
        handle.stats()  # The engine has taken the lane by then.
    return handle


def is_on_the_short_path(handle):
    """Whether a lone caller's next call would get the fastest way that there is."""
    return bool(handle._channel._lanes.for_calls)


def refuse_short_paths(monkeypatch):
    """Engines in this process refuse them from now on. The list gains an item for each refusal."""
    refusals = []

    def refuse(*_):
        refusals.append(None)
        raise OSError

    monkeypatch.setattr("prefetch._transport.engine_lanes.slots_in", refuse)
    return refusals


def record_sent_requests(monkeypatch):
    """A list that gains the rows of each request that takes the general path to another process."""
    from prefetch._data.messages import Request
    from prefetch._transport.client import SocketChannel

    counts, post = [], SocketChannel.post

    def recording(own, message, waiter=None):
        if type(message) is Request:
            counts.append(message.rows.count)
        post(own, message, waiter)

    monkeypatch.setattr(SocketChannel, "post", recording)
    return counts


def private_address(client):
    """The socket's path and the key with which an `engine.client()` connects."""
    return client._to.address.name, client._to.key


# ---- Shared memory


def shared_memory(handle):
    """The descriptors of the memory that the handle puts its large samples in."""
    return {
        segment.descriptor
        for shelf in handle._channel.pool._shelves.values()
        for segment, _ in [*shelf.leases.copy(), *shelf.without_pages.copy()]
    }


def starve_the_inbox(monkeypatch):
    """As on a busy machine, the thread that empties it runs only when a caller waits for it."""
    from prefetch._calls import channel
    from prefetch._calls.admission import OpenCalls
    from prefetch._calls.waiting_room import RoomQuery

    def take_if_waited_for(calls, fault):
        is_waited_for = any(type(each) is RoomQuery for _, each, _ in calls.inbox.copy())
        return take(calls, fault) if is_waited_for else []

    take = OpenCalls.take
    monkeypatch.setattr(OpenCalls, "take", take_if_waited_for)
    monkeypatch.setattr(channel, "_CATCHING_UP", None)


def loan(start, size, sealed):
    """The descriptor of a new shared page, and the leaf that lends these bytes of it."""
    from prefetch._system.memory import Segment, memfd
    from prefetch._transport.sharing import LOAN

    segment = Segment.shared(4096, 1)
    descriptor = os.dup(segment.descriptor) if sealed else memfd("may shrink")
    os.ftruncate(descriptor, 4096)
    place = LOAN.pack(0, os.fstat(descriptor).st_ino, 4096, start, size)
    return descriptor, msgspec.msgpack.Ext(0, place)


# ---- Watching this process


def record_frame_sizes(monkeypatch):
    """A list that gains the size of each frame that is sent over a socket."""
    from prefetch._transport import frames

    sizes, framed = [], frames.framed
    monkeypatch.setattr(frames, "framed", lambda body: sizes.append(len(body)) or framed(body))
    return sizes


def make_copies_traceable(monkeypatch):
    """Large copies go to memory that `tracemalloc` sees."""
    monkeypatch.setattr("prefetch._system.pool.Pool.take", lambda *_: None)


def refuse_memory_for_results(monkeypatch):
    """Copying a batch's results off a GPU raises `MemoryError`."""

    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr("prefetch._torch.cuda.slot.Rows", types.SimpleNamespace(copied=refuse))


def record_decoded_bytes(monkeypatch):
    """A list that gains whatever is taken from a socket to be decoded."""
    from prefetch._transport.frames import Splitter

    seen, feed = [], Splitter.feed
    monkeypatch.setattr(Splitter, "feed", lambda own, x: seen.append(bytes(x)) or feed(own, x))
    return seen


def before_each_cpu_batch(monkeypatch, hook):
    """The hook runs once a batch's calls are chosen, and before their samples are read."""
    from prefetch._torch.run.host import HostPipeline

    launch = HostPipeline.launch

    def hooked(*arguments):
        hook()
        return launch(*arguments)

    monkeypatch.setattr(HostPipeline, "launch", hooked)


def an_engine_waits_for_the_device():
    """Whether one waits for another's capture to end, or for its turn to capture."""
    import torch

    from prefetch._torch.cuda.lock import lock_of

    return bool(lock_of(torch.device("cuda", torch.cuda.current_device()))._changed._waiters)


def registry_pid(ray_engine):
    import ray

    registry = ray_engine._channel._registry
    return ray.get(registry.__ray_call__.remote(lambda _: os.getpid()))


def sessions_on_ray(ray_engine):
    """How many sessions its replicas keep."""
    import ray

    def count(replica):
        return len(replica._core._state._sessions._sessions)

    return sum(ray.get([x.__ray_call__.remote(count) for x in ray_engine._actors.replicas]))
