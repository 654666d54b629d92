"""`torch.compile`, made safe beside other threads."""

import builtins
import collections
import contextlib
import getpass
import itertools
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.tree import Args

_MAX_SEEN = 4096
_MOST_CONSTANTS = 8
_MOST_COMPILATIONS = 256
_one_at_a_time = threading.Lock()
_serial = itertools.count()


class _Compilations(threading.local):
    count = 0


_on_this_thread = _Compilations()


def _count(event: Any = None) -> None:
    """Torch 2.7 passes no event."""
    if event is None or event.callback_trigger.name == "DYNAMO":
        _on_this_thread.count += 1


def _name_the_user() -> None:
    """Torch 2.11 names its cache folder after the user, and fails if the uid has no name."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = f"uid_{os.getuid()}"


def _template(call: Callable[..., Any], positional: Any, named: Any) -> Any:
    return call(*positional, **named)


class Compiled:
    """Full batches of warmed-up shapes get code for their exact size, which is the fastest.

    All other sizes share code with a dynamic batch axis, so that warm-up compiles about three times
    rather than once per size.
    """

    def __init__(self, arguments: dict[str, Any], max_batch: int) -> None:
        _name_the_user()
        with _one_at_a_time:  # importing dynamo from two threads is no safer than running it
            from torch._dynamo.callback import callback_handler

            if _count not in callback_handler.start_callbacks:
                callback_handler.register_start_callback(_count)
            if "2.12" <= torch.__version__ < "2.13":
                # As on 2.11, compiled code raises while another thread compiles, unless told to run
                # eagerly. But here the setting is per thread, so `_compiling` can't make it for us.
                torch._dynamo.config.error_on_nested_fx_trace = False
            self.records_graphs = arguments.get("mode") in ("reduce-overhead", "max-autotune")
            self.records_graphs |= bool((arguments.get("options") or {}).get("triton.cudagraphs"))
            if self.records_graphs:
                _allow_graph_trees_on_this_thread()
            try:
                self._exact = _compile({"dynamic": False} | arguments)
                self._flexible = _compile(arguments)
            except RuntimeError as error:
                raise ValueError(f"compile: {error}") from error
        self._max_batch = max_batch
        self._marks = arguments.get("dynamic") is not False
        self._seen: set[tuple[bytes, int]] = set()
        self._warmed: set[bytes] = set()
        self._constants: set[object] = {()}

    @property
    def compilations(self) -> int:
        return _on_this_thread.count

    def takes(self, layout: Layout) -> bool:
        """New constants may each cost a compilation, so only the first few get one."""
        if len(self._constants) < _MOST_CONSTANTS:
            self._constants.add(layout.constants)
        return layout.constants in self._constants

    def __call__(
        self,
        call: Callable[..., Any],
        batch: Args,
        layout: Layout,
        inputs: list[torch.Tensor],
        size: int,
    ) -> Any:
        function = self._flexible
        if size == self._max_batch and layout.code in self._warmed:
            function = self._exact
        elif size > 1 and self._marks:
            for tensor in inputs:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if (layout.code, size) in self._seen:
            return function(call, batch.positional, batch.named)
        with _compiling():
            output = function(call, batch.positional, batch.named)
        clear_if_full(self._seen, _MAX_SEEN)
        self._seen.add((layout.code, size))
        return output

    def forget_sizes(self) -> None:
        """The next pass at any size may compile."""
        self._seen.clear()

    def warm(self, layout: Layout) -> None:
        if layout.code not in self._warmed:
            self._warmed.add(layout.code)
            self._constants.add(layout.constants)
            self._seen.discard((layout.code, self._max_batch))


def _compile(arguments: dict[str, Any]) -> Any:
    """Dynamo keeps compiled code and its limits by code object, so each use gets one of its own."""
    code = _template.__code__.replace(co_name=f"forward_{next(_serial)}")
    scope = {"__name__": __name__, "__builtins__": builtins}
    return torch.compile(types.FunctionType(code, scope), **arguments)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    # Code after a graph break belongs to the model's class, so engines share its limit.
    # On 2.11, compiled calls on other threads raise during a trace unless told to run eagerly.
    with (
        _one_at_a_time,
        torch._dynamo.config.patch(
            recompile_limit=_MOST_COMPILATIONS,
            accumulated_recompile_limit=_MOST_COMPILATIONS,
            error_on_nested_fx_trace=False,
        ),
    ):
        yield


def _allow_graph_trees_on_this_thread() -> None:
    """Torch 2.11 sets this state up only for the thread that first imports the module."""
    from torch._inductor.cudagraph_trees import local

    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers = {}
        local.tree_manager_locks = collections.defaultdict(threading.Lock)
