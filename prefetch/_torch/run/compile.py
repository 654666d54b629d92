"""`torch.compile`, made safe beside other threads."""

import builtins
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.tree import Args
from prefetch._system import compat

_MOST_SEEN = 4096
_MOST_CONSTANTS = 8
_MOST_COMPILATIONS = 256
_one_at_a_time = threading.Lock()
_serial = itertools.count()


def _template(call: Callable[..., Any], positional: Any, named: Any) -> Any:
    return call(*positional, **named)


class Compiled:
    """Full batches of warmed-up shapes get code for their exact size, which is the fastest.

    All other sizes share code with a dynamic batch axis, so that warm-up compiles about three times
    rather than once per size.
    """

    def __init__(self, arguments: dict[str, Any], max_batch: int) -> None:
        """`arguments` are for `torch.compile`. Raises `ValueError` if it refuses them."""
        self.records_graphs = arguments.get("mode") in ("reduce-overhead", "max-autotune")
        self.records_graphs |= bool((arguments.get("options") or {}).get("triton.cudagraphs"))
        with _one_at_a_time:  # importing dynamo from two threads is no safer than running it
            compat.prepare_to_compile()
            if self.records_graphs:
                compat.allow_graph_trees_on_all_threads(load=True)
            try:
                self._exact = _compile({"dynamic": False} | arguments)
                self._flexible = _compile(arguments)
            except RuntimeError as error:
                raise ValueError(f"compile: {error}") from error
        self._max_batch = max_batch
        is_static = arguments.get("dynamic") is False
        self._mark_dynamic = None if is_static else compat.dynamic_axis_marker()
        self._seen: set[tuple[bytes, int]] = set()  # the layouts and sizes that need no compiling
        self._warmed: set[bytes] = set()
        self._constants: set[object] = {()}

    def takes(self, layout: Layout) -> bool:
        """Whether such calls run compiled. Each new set of constants may cost a compilation, so
        only the first few do. So would each new text.
        """
        if layout.texts:
            return False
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
        elif size > 1 and self._mark_dynamic:
            for tensor in inputs:
                self._mark_dynamic(tensor, 0)
        if (layout.code, size) in self._seen:
            return function(call, batch.positional, batch.named)
        # Code after a graph break belongs to the model's class, so all engines share its limit on
        # recompilations, and torch's default is too low for that.
        with _one_at_a_time, compat.compile_settings(_MOST_COMPILATIONS):
            output = function(call, batch.positional, batch.named)
        clear_if_full(self._seen, _MOST_SEEN)
        self._seen.add((layout.code, size))
        return output

    def forget_sizes(self) -> None:
        """Call this after an update, when the next pass at any size may compile again."""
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
