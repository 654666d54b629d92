"""Ray may deliver a caller's two exchanges in either order: a large one takes a slower way.

So a cancellation or a promotion can arrive before its call. Plain state: no Ray, no thread.
"""

from collections import OrderedDict

import msgspec

from prefetch._data.messages import DIRECT, Cancel, Promote, Request
from prefetch._transport.frames import Messages


class Overtaking:
    def __init__(self, most_calls: int) -> None:
        """A caller has `most_calls` open at most, so only that many can be on their way."""
        self._most = 2 * most_calls
        self._cancelled: OrderedDict[int, bool] = OrderedDict()  # by id; `False` if only promoted

    def mend(self, messages: Messages) -> Messages:
        """The messages, with what overtook a call applied to it. Ids are never used twice."""
        kept = []
        for message in messages:
            if type(message) is Request:
                if message.id in self._cancelled:
                    if self._cancelled.pop(message.id):
                        continue
                    message = msgspec.structs.replace(message, priority=DIRECT)
            elif type(message) is Cancel:
                self._cancelled[message.id] = True
            elif type(message) is Promote:
                for number in message.ids:
                    self._cancelled.setdefault(number, False)
            kept.append(message)
        while len(self._cancelled) > self._most:
            self._cancelled.popitem(last=False)
        return kept
