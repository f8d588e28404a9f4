"""The sizes that must be equal for a node to run. Broadcasting demands no equality, as either size may be 1."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import Op, UnknownError
from tracefold.shapes.rules.joins import binding_sizes

Pairs = list[tuple[Dim, Dim]]


def _matmul(op: Op) -> Pairs:
    left, right = op.shape(0), op.shape(1)
    if len(right) == 1:
        return [(left[-1], right[0])]
    return [(left[-1], right[-2])]


def _gemm(op: Op) -> Pairs:
    if op.rank(0) != 2 or op.rank(1) != 2:
        raise UnknownError
    left, right = op.shape(0), op.shape(1)
    if op.attr("transA"):
        left = left[::-1]
    if op.attr("transB"):
        right = right[::-1]
    return [(left[1], right[0])]


def _conv(op: Op) -> Pairs:
    return [(op.shape(0)[1], op.shape(1)[1] * op.attr("group", 1))]


def _concat(op: Op) -> Pairs:
    shapes, axis = list(map(op.shape, op.inputs)), op.axis()
    others = (index for index in range(op.rank()) if index != axis)
    return [pair for index in others for pair in pairwise(binding_sizes(shapes, axis, index))]


def _reshape(op: Op) -> Pairs:
    return [(dims.product(op.shape()), dims.product(op.shape(op.out)))]


# Op -> what the sizes are, and how to find them.
DEMANDS: dict[str, tuple[str, Callable[[Op], Pairs]]] = {
    "MatMul": ("inner sizes", _matmul),
    "MatMulInteger": ("inner sizes", _matmul),
    "Gemm": ("inner sizes", _gemm),
    "Conv": ("numbers of channels", _conv),
    "Concat": ("sizes", _concat),
    "Reshape": ("numbers of elements", _reshape),
}


def equal_sizes(op: Op) -> Pairs:
    """Return the pairs of sizes that are equal whenever an op of `DEMANDS` runs."""
    _, find = DEMANDS[op.type]
    try:
        return find(op)
    except (UnknownError, ValueError, IndexError):
        return []


def unmet_demand(op: Op) -> str | None:
    """Return why an op of `DEMANDS` cannot run, if two sizes that must be equal never are."""
    what, _ = DEMANDS[op.type]
    for first, second in equal_sizes(op):
        if dims.differ(first, second):
            return f"the {what} {first} and {second} differ"
    return None
