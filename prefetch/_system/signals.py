"""Signal handlers run on the main thread, and may raise after any call and at any loop's turn.

So on that thread a change that must be whole is a run of statements with no call in it.
"""

# Python does not notice a signal that lands just as a wait begins. So the main thread waits in
# slices, of this many seconds.
SIGNAL_DELAY = 0.1


def is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or the like, or came from a signal handler.

    A handler is known by its argument: the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    outer = error.__traceback__
    while outer and (inner := outer.tb_next):
        for value in inner.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is outer.tb_frame for argument in arguments):
                return True
        outer = inner
    return False


def reraise_interruption(error: BaseException) -> None:
    """For an `except` clause that could catch a signal handler's `TimeoutError` or the like."""
    if is_interruption(error):
        raise error
