"""One pass: from a batch's tensors to what the model returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import Layout, Target
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._data.tree import Args
from prefetch._torch import tensors
from prefetch._torch.compiler import Compiled
from prefetch._torch.frozen import FrozenModels
from prefetch._torch.model import Model
from prefetch._torch.states import States

Call = Callable[..., Any]


class Forward:
    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.frozen = model, FrozenModels(model)
        self.compiled: dict[str, Compiled] = {}  # by the method's name
        self._autocast = options.autocast and tensors.DTYPES[options.autocast]
        self._device = model.device

    def model_for(self, target: Target | None) -> Model:
        return self.frozen.model(target.weights) if target and target.weights else self.model

    def call_for(self, target: Target | None) -> Call:
        if (call := self.model_for(target).calls.get(target.method if target else "")) is None:
            raise Refused(Fault("ValueError", f"the engine has no such method: {target}"))
        return call

    def inputs_from(self, rows: Rows) -> list[torch.Tensor]:
        """In memory of their own, which the model may keep or change."""
        arrays = [x[0, ...] if rows.layout.whole else x for x in rows.arrays()]
        pairs = zip(arrays, rows.layout.leaves, strict=True)
        return [tensors.wrap(x.copy(), leaf.dtype).to(self._device) for x, leaf in pairs]

    def output(
        self,
        layout: Layout,
        inputs: list[torch.Tensor],
        size: int,
        states: States | None = None,
        eager: Call | None = None,
    ) -> Any:
        """`eager` runs in place of the method. With `states`, the output is `(y, new state)`."""
        if layout.casts:
            inputs = tensors.cast(inputs, layout.casts)
        positional, named = (inputs, {}) if layout.bare else layout.arguments(inputs)
        target = layout.target
        call = eager
        if call is None:
            call = self.call_for(target) if target else self.model.calls[""]
        if states:
            state = states.gathered(size, layout.casts[len(inputs) :])
            return states.split(self._call(call, (*positional, state), named), size)
        if self.compiled and eager is None and not (layout.whole or (target and target.weights)):
            compiled = self.compiled[target.method if target else ""]
            if compiled.takes(layout):
                batch = Args(tuple(positional), named)
                return self._call(compiled, (call, batch, layout, inputs, size), {})
        return self._call(call, positional, named)

    def _call(self, call: Call, positional: Sequence[Any], named: Any) -> Any:
        try:
            if not self._autocast:
                return call(*positional, **named)
            # A cached cast would outlive an update, and be baked into a graph.
            with torch.autocast(self._device.type, self._autocast, cache_enabled=False):
                return call(*positional, **named)
        finally:
            if torch.is_grad_enabled():  # the model switched it on, and not off again
                torch.set_grad_enabled(False)
