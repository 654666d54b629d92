"""From an ended job to the caller's result."""

from typing import Any

import numpy as np

from prefetch._values import leaves, padding
from prefetch._values.errors import ModelError
from prefetch._values.layout import Array, Layout
from prefetch._values.port import Info, Job
from prefetch._values.tree import Unusable

_ndarray = np.ndarray


def result_of(job: Job, info: Info) -> Any:
    """The job's result in memory of its own; or raises the job's error."""
    layout, data = job.output, job.result
    if layout is not None and layout.fields and not job.lengths:
        if (bare := layout.bare) and not job.tensors:
            shape, dtype = bare
            if job.batched:
                return _ndarray((job.rows, *shape), dtype, data).copy()
            if shape:
                return _ndarray(shape, dtype, data).copy()
        if not job.batched:
            values: list[Any] = []
            for shape, dtype, offset in layout.fields:
                array = _ndarray(shape, dtype, data, offset)
                values.append(array.copy() if shape or job.tensors else array[()])
            return layout.build(list(map(leaves.tensors().wrap, values)) if job.tensors else values)
    layout, arrays = arrays_of(job, info)
    return present(layout, arrays, job.batched, job.tensors)


def arrays_of(job: Job, info: Info) -> tuple[Layout, list[Array]]:
    """One new array per leaf, in its storage dtype and with a leading axis of rows."""
    layout = job.output
    if layout is None:
        raise job.fault.exception() if job.fault else RuntimeError("the job has not ended")
    arrays = layout.unpack(job.result, job.rows)
    if job.lengths:
        try:
            padding.unpad(info, layout.tree, arrays, job.lengths)
        except Unusable as problem:
            raise ModelError("ValueError", problem.describe("output")) from None
    return layout, arrays


def present(layout: Layout, arrays: list[Array], batched: bool, as_tensors: bool) -> Any:
    """The structure that users get, from arrays as `arrays_of` makes them."""
    values: list[Any] = []
    for array, (dtype, _) in zip(arrays, layout.leaves, strict=True):
        if not batched:
            array = array[0, ...].copy()
        if as_tensors:
            values.append(leaves.tensors().wrap(array, dtype))
        else:
            array = leaves.widen(array) if dtype == "bfloat16" else array
            values.append(array if array.ndim else array[()])
    return layout.build(values)
