"""From a reply to the caller's result, in memory of its own."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefetch._data import leaves, padding, ragged
from prefetch._data import tree as trees
from prefetch._data.errors import ModelError
from prefetch._data.layout import Array, Layout, Leaf
from prefetch._data.messages import Info, Part, Reply
from prefetch._data.samples import BATCHED, SINGLE, Form
from prefetch._data.tree import Unusable
from prefetch._system.signals import reraise_interruption

_ndarray = np.ndarray


def result_of(reply: Reply | Part, form: Form, info: Info) -> Any:
    """Or raises the reply's error."""
    rows = reply.rows
    if form is SINGLE and rows is not None and (bare := rows.layout.bare) and bare[0]:
        return _ndarray(bare[0], bare[1], rows.leaves[0]).copy()
    if rows is not None and (layout := rows.layout).fields and not form.lengths:
        if form is BATCHED and (bare := layout.bare):
            return _ndarray((rows.count, *bare[0]), bare[1], rows.leaves[0]).copy()
        if not form.batched:
            values: list[Any] = []
            for (shape, dtype), data in zip(layout.fields, rows.leaves):  # noqa: B905 (it is slow)
                array = _ndarray(shape, dtype, data)
                values.append(array.copy() if shape or form.tensors else array[()])
            return layout.build(
                list(map(leaves.tensors().wrap, values)) if form.tensors else values
            )
    return present(*arrays_of(reply, form, info), form)


def outcome_of(reply: Reply, form: Form, info: Info) -> tuple[Any, Exception | None]:
    """The result, or else the call's error. What a signal handler raises is neither."""
    try:
        return result_of(reply, form, info), None
    except Exception as error:
        reraise_interruption(error)
        return None, error


def arrays_of(reply: Reply | Part, form: Form, info: Info) -> tuple[Layout, list[Array]]:
    """One new array per leaf, in its storage dtype and with a leading axis of rows."""
    if reply.rows is None:
        raise reply.fault.exception() if reply.fault else RuntimeError("the reply has no rows")
    layout, arrays = reply.rows.layout, reply.rows.arrays()
    if form.lengths:
        try:
            padding.unpad(info, layout.tree, arrays, form.lengths)
        except Unusable as problem:
            raise ModelError("ValueError", problem.describe("output")) from None
    return layout, [array.copy() for array in arrays]


def present(layout: Layout, arrays: list[Array], form: Form, own_mappings: bool = False) -> Any:
    """The structure that users get, from arrays as `arrays_of` makes them."""
    if layout.tree == trees.RAGGED:
        elements = [
            trees.unflatten(tree, iter(_values(described, own, form)), own_mappings)
            for tree, described, own in map(ragged.unpack, arrays[0])
        ]
        return elements if form.batched else elements[0]
    if not form.batched:
        arrays = [array[0, ...].copy() for array in arrays]
    values = _values(layout.leaves, arrays, form)
    return (
        trees.unflatten(layout.tree, iter(values), True) if own_mappings else layout.build(values)
    )


def _values(described: Sequence[Leaf], arrays: list[Array], form: Form) -> list[Any]:
    values: list[Any] = []
    for array, (dtype, _) in zip(arrays, described, strict=True):
        if form.tensors:
            values.append(leaves.tensors().wrap(array, dtype))
        else:
            array = leaves.widen(array) if dtype == "bfloat16" else array
            values.append(array if array.ndim else array[()])
    return values


# ---- Replies for independent rows


def part_with(reply: Reply, row: int) -> Part:
    if not reply.parts:
        return Part(0, reply.rows, reply.version, reply.fault)
    return reply.parts[bisect.bisect(reply.parts, row, key=lambda part: part.first) - 1]


def reader_of(reply: Reply, forms: Sequence[Form], info: Info) -> Callable[[int], Any]:
    """Returns `read(row)`, which gives that row's result or raises its error."""

    def read(row: int) -> Any:
        part = part_with(reply, row)
        place = row - part.first
        alone = part.rows and part.rows.slice(place, place + 1)
        return result_of(Part(row, alone, part.version, part.fault), forms[row], info)

    rows, form = reply.rows, forms[0]
    if rows is None or not rows.layout.fields or form.lengths or forms.count(form) < len(forms):
        return read
    arrays, build = rows.arrays(), rows.layout.build
    if form is not SINGLE:
        wrap = leaves.tensors().wrap
        return lambda row: build([wrap(array[row, ...].copy()) for array in arrays])
    if rows.layout.bare:
        (only,) = arrays
        return lambda row: only[row].copy()
    return lambda row: build([array[row].copy() for array in arrays])
