"""What `serve` returns."""

from prefetch._api.serving import ServedAddress
from prefetch._system.closing import ClosedByWith
from prefetch._system.threads import off_main_thread


class Server(ClosedByWith):
    """Lets other programs `connect` to an engine. Made by `Engine.serve`, and ends with that."""

    def __init__(self, served: ServedAddress, owner: object) -> None:
        self._served, self._owner = served, owner  # which it keeps open

    @property
    def address(self) -> str:
        """For `connect`. It has the real port, where 0 was asked for."""
        return str(self._served.place)

    def close(self) -> None:
        """Stop listening, and end the connections that came this way. The engine goes on."""
        off_main_thread(self._served.close)
        self._owner = None

    def __repr__(self) -> str:
        return f"<prefetch.Server at {self.address}{'' if self._served.is_open else ', closed'}>"
