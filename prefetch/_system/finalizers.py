"""Not `weakref.finalize`: that runs Python code, and a Ctrl-C that lands there is lost."""

import atexit
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from functools import partial
from itertools import starmap
from operator import call

# The weak references, since one that is itself collected never runs its callback.
_watched: dict[object, object] = {}
atexit.register(_watched.clear)


def when_collected(value: object, *builtins: Callable[[], object]) -> Callable[[], object]:
    """Call these in turn. Returns what calls it off."""
    forget = partial(_watched.pop, key := object(), None)
    # One `next` of this makes all the calls from C, with no Python frame for a signal to land in.
    steps = zip(*[starmap(call, [(step,)]) for step in (*builtins, forget)], strict=True)
    _watched[key] = weakref.ref(value, partial(next, steps))
    return forget


def on_a_thread(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    """A builtin that starts it."""
    return partial(start_new_thread, function, arguments)
