"""The pipeline for the CPU, and for every device but CUDA."""

import contextlib
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data.flight import Output
from prefetch._data.layout import TEXT, Layout
from prefetch._data.rows import Rows, columns, join_into, strings_of
from prefetch._system import compat
from prefetch._system.memory import Block, copy_on_write
from prefetch._system.pool import LARGE, Pool
from prefetch._torch.states import States
from prefetch._torch.tensors import RunPass

_LEAST_IN_PLACE = 2 << 20  # bytes; less is quicker copied than mapped


class HostPipeline:
    """Runs one batch at a time, and returns once it has finished."""

    depth = 1
    device_lock = contextlib.nullcontext()

    def __init__(self, device: torch.device, forward: RunPass, pool: Pool) -> None:
        self._device = None if device.type == "cpu" else device
        self._forward = forward
        self._pool = pool
        # A large input is mapped copy-on-write, and not copied. Writing to such a mapping is slow,
        # so this ends once the model is seen to change its input.
        self._in_place = True

    def launch(self, parts: list[Rows], count: int, size: int, states: States | None) -> Output:
        """Runs a batch. `parts` holds `size` rows, of which the first `count` are real."""
        start, layout = perf_counter(), parts[0].layout
        if layout.bare:
            shape, dtype = layout.bare
            buffers: Sequence[Any] = (
                parts[0].leaves if len(parts) == 1 else [part.leaves[0] for part in parts]
            )
            total = size * layout.row_bytes
            memory = (
                bytearray().join(buffers) if total < LARGE else self._input_from(buffers, total)
            )
            inputs: list[Any] = [torch.from_numpy(np.ndarray((size, *shape), dtype, memory))]
        else:
            inputs = self._inputs_from(parts, layout, size)
        if self._device:
            inputs = [x if type(x) is list else x.to(self._device) for x in inputs]
            self.drain()
        uploaded = perf_counter()
        output, found = self._forward(layout, inputs, size, states)
        if self._device:
            self.drain()
        computed = perf_counter()
        if self._in_place and size * layout.row_bytes >= _LEAST_IN_PLACE:
            self._in_place = not any(
                map(compat.may_have_been_written, filter(torch.is_tensor, inputs))
            )
        is_one_tensor = len(found) == 1 and not output.texts
        if is_one_tensor and count == size and size * output.row_bytes < LARGE:
            rows = Rows(output, count, (tensors.read(found[0])[1].tobytes(),))
        else:
            arrays = [(x if type(x) is np.ndarray else tensors.read(x)[1])[:count] for x in found]
            rows = Rows.copied(output, arrays, count, self._pool)
        return Output(rows, uploaded - start, computed - uploaded, perf_counter() - computed)

    def _inputs_from(self, parts: list[Rows], layout: Layout, size: int) -> list[Any]:
        inputs = []
        for index, column in enumerate(columns(parts)):
            dtype, shape = layout.leaves[index]
            if dtype == TEXT:
                inputs.append(strings_of(parts, index))
                continue
            memory = self._input_from(column, size * layout.sizes[index])
            array: Any = np.ndarray((size, *shape), layout.storage[index], memory)
            inputs.append(tensors.wrap(array, dtype))
        return inputs

    def _input_from(self, buffers: Sequence[Any], size: int) -> Any:
        """Joins buffers into memory that the model may keep or change, without spoiling a retry."""
        whole = len(buffers) == 1 and size >= _LEAST_IN_PLACE and type(buffers[0]) is Block
        if whole and self._in_place and (view := copy_on_write(buffers[0])) is not None:
            return view
        if size < LARGE or (block := self._pool.take(size)) is None:
            return bytearray().join(buffers)
        join_into(block.data, buffers)
        return block

    def drain(self) -> None:
        """Waits until an accelerator, such as MPS, has done its work."""
        accelerator = torch.accelerator.current_accelerator()
        if self._device and accelerator and self._device.type == accelerator.type:
            torch.accelerator.synchronize(self._device)

    def close(self) -> None:
        """Does nothing, since this pipeline keeps no memory."""
