"""The pipeline for the CPU, and for every device but CUDA: one batch at a time, start to end."""

import contextlib
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from prefetch._data.layout import Layout
from prefetch._data.rows import Rows, columns, join_into
from prefetch._system.memory import Block, copy_on_write
from prefetch._system.pool import LARGE, Pool
from prefetch._torch import tensors
from prefetch._torch.flight import Output
from prefetch._torch.tensors import RunPass

_LEAST_IN_PLACE = 2 << 20  # bytes; less is quicker copied than mapped


class HostPipeline:
    depth = 1
    device_lock = contextlib.nullcontext()

    def __init__(self, device: torch.device, forward: RunPass, pool: Pool) -> None:
        self._device = None if device.type == "cpu" else device
        self._forward = forward
        self._pool = pool
        self._in_place = True  # until the model is seen to change its input, which is slow there

    def launch(self, parts: list[Rows], count: int, size: int) -> Output:
        """`parts` holds `size` rows, of which the first `count` are real."""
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
            inputs = [torch.from_numpy(np.ndarray((size, *shape), dtype, memory))]
        else:
            inputs = self._inputs_from(parts, layout, size)
        if self._device:
            inputs = [tensor.to(self._device) for tensor in inputs]
            self.drain()
        uploaded = perf_counter()
        output, found = self._forward(layout, inputs, size)
        if self._device:
            self.drain()
        computed = perf_counter()
        if self._in_place and size * layout.row_bytes >= _LEAST_IN_PLACE:
            self._in_place = not any(x.is_inference() or x._version for x in inputs)
        if len(found) == 1 and count == size and size * output.row_bytes < LARGE:
            rows = Rows(output, count, (tensors.read(found[0])[1].tobytes(),))
        else:
            arrays = [tensors.read(tensor)[1][:count] for tensor in found]
            rows = Rows.copied(output, arrays, count, self._pool)
        return Output(rows, uploaded - start, computed - uploaded, perf_counter() - computed)

    def _inputs_from(self, parts: list[Rows], layout: Layout, size: int) -> list[torch.Tensor]:
        described = zip(layout.leaves, layout.storage, layout.sizes, columns(parts), strict=True)
        return [
            tensors.wrap(
                np.ndarray((size, *leaf.shape), dtype, self._input_from(column, size * row_bytes)),
                leaf.dtype,
            )
            for leaf, dtype, row_bytes, column in described
        ]

    def _input_from(self, buffers: Sequence[Any], size: int) -> Any:
        """Memory that the model may keep or change, while the buffers stay good for a retry."""
        whole = len(buffers) == 1 and size >= _LEAST_IN_PLACE and type(buffers[0]) is Block
        if whole and self._in_place and (view := copy_on_write(buffers[0])) is not None:
            return view
        if size < LARGE or (block := self._pool.take(size)) is None:
            return bytearray().join(buffers)
        join_into(block.data, buffers)
        return block

    def drain(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        if self._device and accelerator and self._device.type == accelerator.type:
            torch.accelerator.synchronize(self._device)

    def close(self) -> None:
        """It holds nothing of its own."""
