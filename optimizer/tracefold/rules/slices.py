"""Taking tensors apart and putting them together."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.rules.sizes import slice_of_sizes
from tracefold.shapes import arguments
from tracefold.shapes.arguments import StaticCut
from tracefold.shapes.dims import Dim, InvalidNodeError, Shape, static
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known, normal_axis
from tracefold.shapes.rules.slices import ENDLESS
from tracefold.weights.blocks import Array

_MOST_PARTS = 64


def _cuts_by_axis(op: Op) -> dict[int, StaticCut]:
    return {cut.axis: cut for cut in arguments.static_cuts(op)}


def _only_range(op: Op) -> tuple[int, range]:
    """Return the axis and the indices of a Slice that takes a plain run from one static axis."""
    cut = only(arguments.static_cuts(op))
    require(cut.step == 1)
    size = only(known(static([op.shape()[cut.axis]])))
    return cut.axis, cut.indices(size)


@rule("Slice")
def slice_chain(op: Op, b: Rewrite) -> Result:
    """Slice(Slice(x)) -> Slice(x)"""
    inner = b.source(op[0], "Slice", reader=op)
    cuts = _cuts_by_axis(inner)
    for axis, cut in _cuts_by_axis(op).items():
        if axis in cuts:
            cuts[axis] = _composed(cuts[axis], cut, inner.shape()[axis])
        else:
            cuts[axis] = cut
    require(cuts)
    return b.slice(inner[0], sorted(cuts.values()))


def _composed(first: StaticCut, second: StaticCut, size: Dim) -> StaticCut:
    """Return the one cut that does what two do to an axis."""
    if isinstance(size, int):
        return _composed_at_size(first, second, size)
    require(first.step == second.step == 1 and min(first.start, first.end, second.start, second.end) >= 0)
    require(max(first.start, second.start) < ENDLESS // 2)
    return StaticCut(first.axis, first.start + second.start, min(first.end, first.start + second.end), 1)


def _composed_at_size(first: StaticCut, second: StaticCut, size: int) -> StaticCut:
    taken = first.indices(size)
    kept = second.indices(len(taken))
    require(kept)
    start, last = taken[kept[0]], taken[kept[-1]]
    if start == last:
        return StaticCut(first.axis, start, start + 1, 1)
    step = first.step * second.step
    if step > 0:
        end = last + 1
    elif last > 0:
        end = last - 1
    else:
        end = -size - 1  # An end of -1 would count from the back.
    return StaticCut(first.axis, start, end, step)


def _slices_by_start(op: Op, b: Rewrite, axis: int) -> dict[int, tuple[Op, range]]:
    """Return the Slices that take a plain run from this axis of the op's input, each with its indices."""
    found: dict[int, tuple[Op, range]] = {}
    for node in op[0].readers():
        other = b.view(node)
        if other is None or other.type != "Slice" or node.graph is not op.node.graph or other[0] is not op[0]:
            continue
        try:
            other_axis, taken = _only_range(other)
        except (UnknownError, InvalidNodeError):
            continue
        if other_axis == axis and taken:
            found.setdefault(taken.start, (other, taken))
    return found


@rule("Slice", late=True)
def slices_to_split(op: Op, b: Rewrite) -> Result:
    """Slices that part one axis of x between them -> Split(x)"""
    require(2 <= op[0].use_count <= _MOST_PARTS and op.facts_of(op[0]).values is None)
    axis, taken = _only_range(op)
    require(taken and taken.start == 0)
    by_start = _slices_by_start(op, b, axis)
    outputs, sizes = [op.out], [len(taken)]
    while taken.stop in by_start:
        following, taken = by_start[taken.stop]
        outputs.append(following.out)
        sizes.append(len(taken))
    require(len(outputs) > 1 and taken.stop == op.shape()[axis])
    return dict(zip(outputs, b.split(op[0], axis, sizes), strict=True))


@rule("Slice")
def slice_of_concat(op: Op, b: Rewrite) -> Result:
    """Slice(Concat(a, b, ...)) that takes exactly one of them -> that one"""
    inner = b.source(op[0], "Concat")
    axis, taken = _only_range(op)
    require(axis == inner.axis())
    sizes = known(static(inner.shape(value)[axis] for value in inner.inputs))
    start = 0
    for value, size in zip(inner.inputs, sizes, strict=True):
        if (start, start + size) == (taken.start, taken.stop):
            return value
        start += size
    raise UnknownError("the Slice does not cut at the seams")


def _have_same_axis(first: Op, second: Op) -> bool:
    """Return whether two ops work along one axis. Equal attributes show that without a known rank."""
    return first.attr("axis", 0) == second.attr("axis", 0) or first.axis() == second.axis()


@rule("Concat")
def concat_chain(op: Op, b: Rewrite) -> Result:
    """Concat(Concat(a, b), c) -> Concat(a, b, c), on one axis"""
    inputs: list[Value] = []
    for value in op.inputs:
        inner = b.find(value, "Concat", reader=op)
        if inner is not None and _have_same_axis(inner, op) and len(inner.inputs) <= _MOST_PARTS:
            inputs += inner.inputs
        else:
            inputs.append(value)
    require(inputs != op.inputs)
    return b.again(op, *inputs)


def _is_empty_along(shape: Shape | None, axis: int) -> bool:
    return shape is not None and axis < len(shape) and shape[axis] == 0


@rule("Concat")
def concat_empty(op: Op, b: Rewrite) -> Result:
    """Concat(a, empty, b) -> Concat(a, b)"""
    axis = op.axis()
    inputs = [value for value in op.inputs if not _is_empty_along(op.facts_of(value).shape, axis)]
    require(0 < len(inputs) < len(op.inputs))
    return b.again(op, *inputs)


def _concatenated(op: Op, constants: list[Value]) -> Array:
    """Join some inputs of a Concat. onnxruntime takes an empty one of any shape, and numpy does not."""
    arrays = [op.weight(value).numpy() for value in constants]
    axis = normal_axis(op.attr("axis"), arrays[0].ndim)
    layouts = {(array.dtype, array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}
    require(len(layouts) == 1)
    return np.concatenate(arrays, axis)


@rule("Concat", late=True, on_weights=True)
def concat_constants(op: Op, b: Rewrite) -> Result:
    """Concat(x, constant, constant) -> Concat(x, constant), for small constants"""

    def is_small(value: Value) -> bool:
        weight = op.constant_of(value)
        return weight is not None and weight.dtype in PLAIN and weight.nbytes * len(op.inputs) <= SLACK

    runs = [(small, list(values)) for small, values in groupby(op.inputs, is_small)]
    require(any(small and len(values) > 1 for small, values in runs))
    inputs: list[Value] = []
    for small, values in runs:
        if small and len(values) > 1:
            inputs.append(b.const(_concatenated(op, values)))
        else:
            inputs += values
    return b.again(op, *inputs)


@rule("Concat")
def concat_of_split(op: Op, b: Rewrite) -> Result:
    """Concat of all the pieces of Split(x), in order -> x"""
    inner = b.source(op[0], "Split")
    require(op.inputs == list(inner.node.outputs))
    require(_have_same_axis(inner, op))
    return inner[0]


@rule("Split")
def split_of_concat(op: Op, b: Rewrite) -> Result:
    """Split(Concat(a, b, ...)) at the seams -> a, b, ..."""
    inner = b.source(op[0], "Concat")
    require(inner.axis() == op.axis() and list(map(op.shape, inner.inputs)) == list(map(op.shape, op.node.outputs)))
    return {old: new for old, new in zip(op.node.outputs, inner.inputs, strict=True) if old.use_count}


@rule("Squeeze")
def squeezed_slice(op: Op, b: Rewrite) -> Result:
    """Squeeze(Slice(x)) that takes one index of one axis -> Gather(x)"""
    inner = b.source(op[0], "Slice", reader=op)
    axis, taken = _only_range(inner)
    shape = inner.shape()
    require(len(taken) == 1 and op.shape(op.out) == shape[:axis] + shape[axis + 1 :])
    return b.Gather(inner[0], np.int64(taken.start), axis=axis or None)


@rule("Unsqueeze")
def unsqueezed_gather(op: Op, b: Rewrite) -> Result:
    """Unsqueeze(Gather(x, i)) that restores the axis -> Gather(x, [i]), or a Slice if x holds sizes"""
    inner = b.source(op[0], "Gather", reader=op)
    axis, added = inner.axis(), only(known(op.ints(1, "axes")))
    require(inner.shape(1) == () and added % inner.rank() == axis)
    index = only(known(inner.ints(1)))
    sizes = inner.facts_of(inner[0]).values
    if sizes is not None and inner.rank() == 1:
        return slice_of_sizes(b, inner[0], normal_axis(index, len(sizes)), 1)
    return b.again(inner, inner[0], [index])
