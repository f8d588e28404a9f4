"""Batch rules of gathers and scatters. Indices along the batch axis are fine where each example picks from itself."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Value
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.constants import by_example, contents
from tracefold.passes.batching.place import MIXES, Place, RefusedError
from tracefold.passes.batching.registry import Result, batch_rule
from tracefold.passes.batching.rules.layout import view
from tracefold.shapes import dims
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType


@batch_rule("Gather")
def gather(op: Op, b: BatchBuilder) -> Result:
    axis, added = op.axis(), op.rank(1) - 1
    if op[0] not in b.places:
        place = b.place_of(op[1])
        return place.at(axis + place.axis)
    place = b.place_of(op[0])
    is_alone = b.fixed == 1 and op[1] not in b.places
    if is_alone and place.axis == axis and op.shape()[axis] == 1 == dims.product(op.shape(1)):
        return view(op, b)
    if op[1] not in b.places and (place.axis != axis or (is_alone and op.rank() > 1 and not place.is_whole_axis)):
        place = b.clear_of(op, [axis])
        return place if place.axis < axis else place.at(place.axis + added)
    place = _renumber(op, b, [axis], op.shape(1))
    return place.at(axis + place.axis)


@batch_rule("GatherElements ScatterElements")
def elements(op: Op, b: BatchBuilder) -> Result:
    first = next(index for index, value in enumerate(op.inputs) if value in b.places)
    place = b.clear_of(op, [op.axis()], first)
    b.align(op, range(len(op.inputs)), place)
    return place


@batch_rule("GatherND")
def gather_nd(op: Op, b: BatchBuilder) -> Result:
    shared, (*picks, depth) = op.attr("batch_dims", 0), op.shape(1)
    if not isinstance(depth, int):
        raise RefusedError("has indices of an unknown length")
    if shared:
        first = 0 if op[0] in b.places else 1
        place = b.clear_of(op, range(shared, op.rank(first)), first)
        b.align(op, (0, 1), place)
        return place
    if op[0] not in b.places:
        return b.clear_of(op, [len(picks)], 1)
    place = b.place_of(op[0])
    if place.axis >= depth and op[1] not in b.places:
        return place.at(place.axis - depth + len(picks))
    return _renumber(op, b, list(range(depth)), tuple(picks))


@batch_rule("ScatterND")
def scatter_nd(op: Op, b: BatchBuilder) -> Result:
    *picks, depth = op.shape(1)
    if not isinstance(depth, int):
        raise RefusedError("has indices of an unknown length")
    place, of_updates = b.places.get(op[0]), b.places.get(op[2])
    if place is None and of_updates is not None and of_updates.axis >= len(picks):
        place = of_updates.at(of_updates.axis - len(picks) + depth)
    elif place is None:
        place = Place(0, inner=dims.divide(op.shape()[0], b.fixed) or 1)
    b.align(op, [0], place)
    if place.axis >= depth and op[1] not in b.places:
        b.align(op, [2], place.at(place.axis - depth + len(picks)))
    else:
        b.align(op, [2], _renumber(op, b, list(range(depth)), tuple(picks)))
    return b.place_of(op[0])


def _renumber(op: Op, b: BatchBuilder, axes: list[int], picks: Shape) -> Place:
    """Give each example indices into its own part of the data. Return where the examples lie in the indices.

    The indices have the shape `picks`, and but for Gather one more axis, with an entry for each of `axes`.
    """
    if not picks:
        raise RefusedError(MIXES)
    data, shape = b.place_of(op[0]), op.shape(1)
    if b.fixed == 1 and (data.axis not in axes or data.outer != 1):
        data = Place(axes[0], inner=op.shape()[axes[0]])
        b.align(op, [0], data)
    if data.axis not in axes or data.outer != 1:
        raise RefusedError(MIXES)
    steps = [data.inner if axis == data.axis else 0 for axis in axes]
    local, place = _of_one_example(op, b, axes, picks) if b.fixed == 1 else _of_each_example(op, b, axes, picks)
    numbers = b.Range(b.const(0, np.int64), b.Squeeze(b.sizes([b.batch])), b.const(1, np.int64))
    numbers = b.Expand(b.Reshape(numbers, [-1, 1]), b.sizes([1, place.outer * place.inner]))
    numbers = b.unstacked(numbers, place.resized((1,) * len(shape), b.fixed), place)
    op.node.replace_input(1, b.Add(local, b.Mul(numbers, b.sizes(steps))))
    return place


def _of_one_example(op: Op, b: BatchBuilder, axes: list[int], picks: Shape) -> tuple[Value, Place]:
    place = b.clear_of(op, [len(picks)], 1) if op[1] in b.places else Place(0, inner=picks[0])
    indices = b.Cast(b.broadcastable(op[1], op.shape(1), place), to=DataType.INT64)
    return b.Mod(indices, b.sizes([op.shape()[axis] for axis in axes])), place  # Negative ones count from the end.


def _of_each_example(op: Op, b: BatchBuilder, axes: list[int], picks: Shape) -> tuple[Value, Place]:
    """Return one example's indices and their place. They must be constants that pick the same from each example."""
    data, indices = b.place_of(op[0]), contents(b.shapes, op[1]) if op[1] not in b.places else None
    if indices is None or not indices.size:
        raise RefusedError("picks from the batch axis with indices that are not known before the model runs")
    sizes = np.array([op.dims()[axis] for axis in axes])
    steps = np.array([data.inner if axis == data.axis else 0 for axis in axes])
    for axis, size in enumerate(indices.shape[: len(picks)]):
        if size % b.fixed:
            continue
        place = Place(axis, inner=size // b.fixed)
        examples = by_example(indices % sizes, place, b.fixed)
        examples = examples.reshape(len(examples), b.fixed, -1, len(axes))
        local = examples - np.arange(b.fixed)[:, None, None] * steps
        if (local == local[:, :1]).all():
            first = b.const(local[:, 0].reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :]), np.int64)
            return (first if place.is_whole_axis else b.repeated(first, op.shape(1), place)), place
    raise RefusedError(MIXES)
