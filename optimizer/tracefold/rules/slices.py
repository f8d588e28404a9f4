"""Taking tensors apart and putting them together."""

from __future__ import annotations

from itertools import groupby, pairwise

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes import families
from tracefold.shapes.dims import InvalidNodeError, static
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known
from tracefold.shapes.rules import ENDLESS

_Cut = tuple[int, int, int, int]
_MOST_PARTS = 64


def _static_cuts(op: Op) -> dict[int, _Cut]:
    return {cut.axis: (cut.axis, *_bounds(cut), cut.step) for cut in families.cuts(op)}


def _bounds(cut: families.Cut) -> tuple[int, int]:
    start, end = known(static([cut.start, cut.end]))
    return start, end


def _only_range(op: Op) -> tuple[int, range]:
    """Return the axis and the indices of a Slice that takes a plain run from one static axis."""
    (axis, start, end, step) = only(_static_cuts(op).values())
    require(step == 1)
    size = only(known(static([op.shape()[axis]])))
    return axis, families.clamp(start, end, 1, size)


@rule("Slice")
def slice_chain(op: Op, b: Rewrite) -> Result:
    """Slice(Slice(x)) -> Slice(x)"""
    inner = b.source(op[0], "Slice", reader=op)
    cuts = _static_cuts(inner)
    for axis, cut in _static_cuts(op).items():
        cuts[axis] = _composed(cuts[axis], cut, inner) if axis in cuts else cut
    require(cuts)
    return b.slice(inner[0], sorted(cuts.values()))


def _composed(first: _Cut, second: _Cut, inner: Op) -> _Cut:
    axis = first[0]
    size = inner.shape()[axis]
    if isinstance(size, int):
        taken = families.clamp(*first[1:], size)
        kept = families.clamp(*second[1:], len(taken))
        require(kept)
        start, last, step = taken[kept[0]], taken[kept[-1]], taken.step * kept.step if len(kept) > 1 else 1
        end = last + (1 if step > 0 else -1)
        return axis, start, end if end >= 0 else -size - 1, step
    require(first[3] == second[3] == 1 and min(*first[1:3], *second[1:3]) >= 0)
    require(max(first[1], second[1]) < ENDLESS // 2)
    return axis, first[1] + second[1], min(first[2], first[1] + second[2]), 1


@rule("Slice", late=True)
def slices_to_split(op: Op, b: Rewrite) -> Result:
    """Slices that part one axis of x between them -> Split(x)"""
    require(2 <= op[0].use_count <= _MOST_PARTS and op.facts_of(op[0]).values is None)
    axis, own = _only_range(op)
    require(own and own.start == 0)
    following: dict[int, tuple[Op, range]] = {}
    for node in op[0].readers():
        other = b.view(node)
        if other is not None and other.type == "Slice" and node.graph is op.node.graph and other[0] is op[0]:
            try:
                other_axis, taken = _only_range(other)
            except (UnknownError, InvalidNodeError):
                continue
            if other_axis == axis and taken:
                following.setdefault(taken.start, (other, taken))
    parts = [(op, own)]
    while parts[-1][1].stop in following:
        parts.append(following[parts[-1][1].stop])
    require(len(parts) > 1 and parts[-1][1].stop == op.shape()[axis])
    pieces = b.split(op[0], axis, [len(taken) for _, taken in parts])
    return {part.out: piece for (part, _), piece in zip(parts, pieces, strict=True)}


@rule("Slice")
def slice_of_concat(op: Op, b: Rewrite) -> Result:
    """Slice(Concat(a, b, ...)) that takes exactly one of them -> that one"""
    inner = b.source(op[0], "Concat")
    axis, taken = _only_range(op)
    require(axis == inner.axis())
    ends = np.cumsum([0, *known(static(inner.shape(value)[axis] for value in inner.inputs))]).tolist()
    runs = zip(inner.inputs, pairwise(ends), strict=True)
    return known(next((value for value, run in runs if run == (taken.start, taken.stop)), None))


@rule("Concat")
def concat_chain(op: Op, b: Rewrite) -> Result:
    """Concat(Concat(a, b), c) -> Concat(a, b, c), on one axis"""
    inputs: list[Value] = []
    for value in op.inputs:
        inner = b.find(value, "Concat", reader=op)
        same = inner is not None and (inner.attr("axis") == op.attr("axis") or inner.axis() == op.axis())
        inputs += inner.inputs if inner is not None and same and len(inner.inputs) <= _MOST_PARTS else [value]
    require(inputs != op.inputs)
    return b.again(op, *inputs)


@rule("Concat")
def concat_empty(op: Op, b: Rewrite) -> Result:
    """Concat(a, empty, b) -> Concat(a, b)"""
    axis = op.axis()
    inputs = [value for value in op.inputs if (op.facts_of(value).shape or ())[axis : axis + 1] != (0,)]
    require(0 < len(inputs) < len(op.inputs))
    return b.again(op, *inputs)


@rule("Concat", late=True)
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
            values = [b.const(np.concatenate([op.weight(value).numpy() for value in values], op.attr("axis")))]
        inputs += values
    return b.again(op, *inputs)


@rule("Concat")
def concat_of_split(op: Op, b: Rewrite) -> Result:
    """Concat of all the pieces of Split(x), in order -> x"""
    inner = b.source(op[0], "Split")
    require(op.inputs == list(inner.node.outputs))
    require(inner.attr("axis", 0) == op.attr("axis") or inner.axis() == op.axis())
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
    """Unsqueeze(Gather(x, i)) that restores the axis -> Gather(x, [i])"""
    inner = b.source(op[0], "Gather", reader=op)
    axis, added = inner.axis(), only(known(op.ints(1, "axes")))
    require(inner.shape(1) == () and added % inner.rank() == axis)
    return b.again(inner, inner[0], b.const(known(inner.ints(1)), np.int64))
