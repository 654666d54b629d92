"""What the checks of a model forbid, and how a replica tells the scheduler so."""

import msgspec

from prefetch._data.errors import Fault

# A stream that gets this asks for each element only when a reader waits for it, and `infer_many`
# sends its samples again in their order.
NOT_AHEAD = Fault("NotAhead", "this model keeps state, so nothing is computed ahead of its turn")
# A router that gets this sends the call again, in one piece.
NOT_IN_PARTS = Fault(
    "Cut",
    "this model must get each call whole, but a session's rows go to it max_batch at a time; raise "
    "max_batch to the session's number of rows",
)


class Rules(msgspec.Struct, frozen=True):
    """What the engine must do without for one kind of call, since it would change the answer."""

    alone: bool = False  # each call has a pass of its own, and is not cut
    stateful: bool = False  # every call of any kind runs alone, in order and only once
    single_rows: bool = False  # each row has a pass of its own
    uncached: bool = False  # results are neither cached nor shared between equal rows
    unpadded: bool = False  # only samples of equal lengths share a batch

    @property
    def shares_batches(self) -> bool:
        return not (self.alone or self.single_rows)

    @property
    def shares_results(self) -> bool:
        return self.shares_batches and not self.uncached


FREE, ALONE, SINGLE_ROWS = Rules(), Rules(alone=True), Rules(single_rows=True)
IN_ORDER = Rules(alone=True, stateful=True)


class Replan(Exception):
    """A replica hands a batch back, since it breaks these rules. None of its rows has run.

    Rules that are not lasting hold only for the calls in that batch.
    """

    def __init__(self, rules: Rules, lasting: bool = True) -> None:
        self.rules, self.lasting = rules, lasting
