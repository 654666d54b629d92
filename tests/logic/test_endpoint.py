import socket
import sys

import pytest

from prefetch._data.messages import Cancel
from prefetch._system.pool import Pool
from prefetch._transport import endpoint as endpoints
from prefetch._transport import frames


@pytest.mark.parametrize("urgent", [False, True])
@pytest.mark.parametrize("waiting", [0, 1])
def test_a_message_may_be_sent_at_any_point_of_a_flush(urgent, waiting):
    def send_at(point):
        """Whether the flush had that many lines."""
        lines = iter(range(point, -1, -1))

        def trace(frame, event, _):
            if frame.f_code.co_filename != endpoints.__file__:
                return None
            if event == "line" and next(lines, None) == 0:
                sender.send([Cancel(waiting)], urgent)
            return trace

        near, far = socket.socketpair()
        with near, far:
            near.setblocking(False)
            far.setblocking(False)
            sender = endpoints.Endpoint(near, frames.FROM_ENGINE, Pool(), id, id)
            receiver = endpoints.Endpoint(far, frames.TO_ENGINE, Pool(), id, id)
            sender.send([Cancel(0)] * waiting, False)
            sys.settrace(trace)
            try:
                sender.flush()
            finally:
                sys.settrace(None)
            sent = next(lines, None) is None
            assert sender.flush()
            assert receiver.receive()[0] == list(map(Cancel, range(waiting + sent)))
        return sent

    points = 0
    while send_at(points):
        points += 1
    assert points > 5
