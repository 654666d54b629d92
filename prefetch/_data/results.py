"""From a reply to the caller's result, in memory of its own."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefetch._data import leaves, ragged
from prefetch._data import tree as trees
from prefetch._data.layout import Array, Layout, Leaf
from prefetch._data.messages import Part, Reply
from prefetch._data.rows import Rows
from prefetch._data.samples import AS_TENSOR, BATCHED, SINGLE, Form
from prefetch._system.signals import reraise_interruption

_ndarray = np.ndarray

# The results by row, with `None` for each row that has an error; and those errors.
Outcomes = tuple[list[Any], dict[int, BaseException]]


def result_of(reply: Reply | Part, form: Form) -> Any:
    """Or raises the reply's error."""
    rows = reply.rows
    if form is SINGLE and rows is not None and (bare := rows.layout.bare) and bare[0]:
        return _ndarray(bare[0], bare[1], rows.leaves[0]).copy()
    if rows is not None and (layout := rows.layout).fields:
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
    return present(*arrays_of(reply, form), form)


def outcome_of(reply: Reply, form: Form) -> tuple[Any, Exception | None]:
    """The result, or else the call's error. What a signal handler raises is neither."""
    try:
        return result_of(reply, form), None
    except Exception as error:
        reraise_interruption(error)
        return None, error


def arrays_of(reply: Reply | Part, form: Form) -> tuple[Layout, list[Array]]:
    """One new array per leaf, in its storage dtype and with a leading axis of rows."""
    if reply.rows is None:
        raise reply.fault.exception() if reply.fault else RuntimeError("the reply has no rows")
    return reply.rows.layout, [array.copy() for array in reply.rows.arrays()]


def present(layout: Layout, arrays: list[Array], form: Form, own_mappings: bool = False) -> Any:
    """The structure that users get, from arrays as `arrays_of` makes them."""
    if layout.tree == trees.RAGGED:
        elements = [
            trees.unflatten(tree, iter(_values(described, own, form)), own_mappings)
            for tree, described, own in map(ragged.unpack, arrays[0])
        ]
        return elements if form.batched else elements[0]
    if layout.whole or not form.batched:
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


def outcomes_of(reply: Reply, forms: Sequence[Form]) -> Outcomes:
    """One for each form: of the reply's rows, or of all of them if the one form is batched."""
    rows, form = reply.rows, forms[0]
    usual = form is SINGLE or form is AS_TENSOR
    if rows and usual and rows.layout.fields and forms.count(form) == len(forms):
        try:
            return _all_rows(rows, form), {}
        except MemoryError:  # each row then has a try of its own
            pass
    results: list[Any] = []
    errors: dict[int, BaseException] = {}
    for row, form in enumerate(forms):
        part = part_with(reply, row)
        try:
            place = row - part.first
            own = part.rows if form.batched or not part.rows else part.rows.slice(place, place + 1)
            results.append(result_of(Part(row, own, part.version, part.fault), form))
        except Exception as error:
            reraise_interruption(error)
            results.append(None)
            errors[row] = error
    return results, errors


def _all_rows(rows: Rows, form: Form) -> list[Any]:
    """Without a Python call for each row, where the result is an array or a flat dict or tuple."""
    layout, columns = rows.layout, list[Any]()
    for (shape, dtype), data in zip(layout.fields, rows.leaves):  # noqa: B905 (it is slow)
        array = _ndarray((rows.count, *shape), dtype, data)
        if form.tensors:
            columns.append(map(leaves.tensors().wrap, map(np.array, array)))
        else:
            columns.append(map(_ndarray.copy, array) if shape else array)
    if layout.bare:
        return list(columns[0])
    values = zip(*columns, strict=True)
    if layout.flat_dict:
        return list(map(dict, map(zip, itertools.repeat(layout.tree.keys), values)))
    return list(values if layout.flat_tuple else map(layout.build, values))
